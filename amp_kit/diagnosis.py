"""How far a policy's motion is from the clips, and a warning when the discriminator has won."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Normal, kl_divergence


def fit(features: Tensor, weights: Tensor, scale: Tensor) -> Normal:
    """A Gaussian for each feature. A floor, of 1% of the first deviation, is for what a clip holds still."""
    mean, floor = weights @ features, 0.01 / scale.where(scale > 0, 1)
    return Normal(mean, (weights @ (features - mean).square() + floor.square()).sqrt(), validate_args=False)


class Diagnosis:
    def __init__(self, motions: Any, args: Any) -> None:
        self.motions, self.has_warned = motions, not args.style_weight
        self.clips: Any = None
        self.names = motions.names or [f"amp[{i}]" for i in range(motions.windows.shape[-1])]
        self.recent_kls: list[float] = []

    def __call__(self, windows: Tensor, scale: Tensor, metrics: dict[str, float]) -> dict[str, float]:
        self.clips = self.clips or fit(self.motions.windows[:, -1], self.motions.chances, scale.cpu())
        policy = fit(windows[:, -1].cpu(), torch.full((len(windows),), 1 / len(windows)), scale.cpu())
        kls = kl_divergence(policy, self.clips)
        gaps = kls.minimum(kl_divergence(self.clips, policy))  # the lesser of the two ways forgives mere jitter

        # A discriminator is right nearly always even when all goes well. It has won if the policy comes no nearer.
        self.recent_kls = [*self.recent_kls[-99:], kls.sum().item()]
        is_stuck = len(self.recent_kls) == 100 and sum(self.recent_kls[50:]) > 0.8 * sum(self.recent_kls[:50])
        is_beaten = metrics["accuracy_policy"] > 0.98 and (gaps.max() > 6 or metrics["style_reward"] < 0.05)
        if is_stuck and is_beaten and not self.has_warned:
            self.has_warned, worst = True, gaps.argsort(descending=True)[:3].tolist()
            culprits = [f"{self.names[i]} ({spread(policy, i)} against {spread(self.clips, i)})" for i in worst]
            warnings.warn(
                "The discriminator is saturated, so the style reward says little. The policy is given away by: "
                f"{'; '.join(culprits)}. Check the clips for an offset, a sign or a unit.",
                stacklevel=1,
            )
        return {"policy_expert_kl": self.recent_kls[-1]}


def spread(features: Normal, i: int) -> str:
    return f"{features.mean[i]:.2f} +- {features.stddev[i]:.2f}"
