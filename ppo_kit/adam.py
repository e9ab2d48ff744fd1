"""torch's fused Adam without `torch.optim`, whose first use imports torch's compiler: half of ppo_fast.py's start."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ppo_kit.errors import KitError

DEFAULTS = dict(lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, fused=True)
MOMENTS = ("exp_avg", "exp_avg_sq", "step")


class Adam:
    """It calls the kernel that `torch.optim.Adam(..., fused=True)` calls, and saves and loads as that does."""

    def __init__(self, groups: Iterable[dict[str, Any]], **options: Any) -> None:
        self.defaults = DEFAULTS | options
        self.param_groups: list[Any] = [self.defaults | each | {"params": list(each["params"])} for each in groups]
        if unknown := set().union(*self.param_groups) - {*DEFAULTS, "params", "name"}:
            raise KitError(f"The kit's Adam lacks the option {unknown.pop()}. In `train`, build one of torch.optim's.")
        self.state = {
            weight: dict(
                step=weight.new_zeros(()), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight)
            )
            for group in self.param_groups
            for weight in group["params"]
        }
        self.found_inf: Tensor | None = None  # 1 if the next step is to be skipped

    def zero_grad(self) -> None:
        for weight in self.state:
            weight.grad = None

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                means, squares, steps = ([self.state[weight][name] for weight in weights] for name in MOMENTS)
                options = {name: group[name] for name in ("lr", "eps", "weight_decay")}
                options |= dict(beta1=group["betas"][0], beta2=group["betas"][1], amsgrad=False, maximize=False)
                gradients, skip = [weight.grad for weight in weights], self.found_inf
                torch._foreach_add_(steps, 1)
                torch._fused_adam_(weights, gradients, means, squares, [], steps, **options, found_inf=skip)
                if skip is not None:
                    torch._foreach_sub_(steps, [skip] * len(steps))

    def state_dict(self) -> dict[str, Any]:
        numbers = itertools.count()
        groups = [group | {"params": [next(numbers) for _ in group["params"]]} for group in self.param_groups]
        return {"state": dict(enumerate(self.state.values())), "param_groups": groups}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for ours, theirs in zip(self.param_groups, saved["param_groups"], strict=True):
            if len(ours["params"]) != len(theirs["params"]):
                raise ValueError("a parameter group has another size")
            ours["lr"] = theirs["lr"]
        for i, state in enumerate(self.state.values()):
            for name in MOMENTS:  # torch keeps nothing for a weight that never had a gradient
                state[name].copy_(saved["state"][i][name] if i in saved["state"] else torch.tensor(0))
