"""--mirror: an env's left and right, checked."""

import json
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor, nn

from ppo_kit.errors import KitError
from ppo_kit.policy import are_transparent


class Mirror(nn.Module):
    """Exchanges left and right. The env's `mirror` has, for each observation key and for "action", an order and signs:
    the image of x is signs * x[order]."""

    def __init__(self, envs: Any, args: Any) -> None:
        super().__init__()
        if json.loads(args.env_wrappers) and not are_transparent(envs):
            raise KitError("These --env-wrappers change the observations or the actions, so they need --no-mirror.")
        try:
            given = getattr(envs.envs[0].unwrapped, "mirror", {})
        except gym.error.Error as error:
            raise KitError(f"--mirror: {error}") from None
        low, high = (torch.tensor(x).float().flatten() for x in (envs.action_space.low, envs.action_space.high))
        for group, sizes in (envs.layout.groups | {"action": {"action": len(low)}}).items():
            orders: list[Tensor] = []
            signs = []
            for key, size in sizes.items():
                order, sign = map(torch.as_tensor, given.get(key, ([], [])))
                whole = sorted(order.tolist()) == list(range(size)) and sign.shape == (size,)
                if not (whole and order[order].tolist() == list(range(size)) and (sign * sign[order] == 1).all()):
                    wanted = f"an order and signs for the {size} numbers of '{key}', which undo themselves"
                    raise KitError(f"--mirror: the env's `mirror` needs {wanted}.")
                orders.append(order + sum(len(x) for x in orders))
                signs.append(sign)
            matrix = torch.eye(sum(sizes.values()))[:, torch.cat(orders)] * torch.cat(signs).float()
            self.register_buffer(group, matrix.contiguous())
        images = self("action", bounds := torch.stack([low, high]).nan_to_num())
        if not (images.amin(0).allclose(bounds[0]) and images.amax(0).allclose(bounds[1])):
            raise KitError("--mirror: the bounds of the actions differ between left and right.")

    def forward(self, group: str, x: Tensor) -> Tensor:
        return x @ getattr(self, group).to(x.device)

    def normalized(self, group: str, x: Tensor, norm: Any) -> Tensor:
        """For an x that has been through `norm`, whose statistics need not be symmetric."""
        return norm(self(group, (x / norm.scale).nan_to_num() + norm.mean if norm.enabled else x))
