"""batched_mujoco's forms of Gymnasium's MuJoCo tasks, which ppo_fast.py trains on."""

import contextlib
import ctypes
import json
import math
import pickle
import sys
import warnings
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

import batched_mujoco
from ppo_kit import registry
from ppo_kit.env_state import layers
from ppo_kit.errors import KitError
from ppo_kit.simulators import stock


def can_serve(script: Any, args: Any) -> bool:
    """Whether it has the very task that the script builds from these flags, whatever an edit to `make_envs` adds."""
    kwargs = json.loads(args.env_kwargs)
    registry.find_spec(args.env_id)
    if stock.is_edited(script.__file__, script.Envs) or not batched_mujoco.supports(args.env_id, **kwargs):
        return False
    with script.own_envs(args, 2) as envs, warnings.catch_warnings(action="ignore"):
        with registry.make(args.env_id, disable_env_checker=True, **kwargs) as plain:
            return type(envs) is script.Envs and all(describe(env) == describe(plain) for env in envs.envs)


def describe(env: Any) -> list[Any]:
    """The class and the plain attributes of the env and of each wrapper, and the model."""
    found: list[Any] = [pickle.dumps(getattr(env.unwrapped, "model", None))]
    for layer in layers([env]):
        plain = {
            name: x for name, x in vars(layer).items() if isinstance(x, int | float | tuple | np.ndarray | gym.Space)
        }
        found += [type(layer), list(vars(layer)), repr(plain)]
    return found


def stop_profiler() -> None:
    """MuJoCo's Python bindings leave it on, and it reads the clock dozens of times a step."""
    with contextlib.suppress(KeyError, OSError, ValueError):
        ctypes.c_void_p.in_dll(ctypes.CDLL(sys.modules["mujoco._functions"].__file__), "mjcb_time").value = None


class BatchedEnvs:
    """These tasks are known to keep the contract, so a step needs none of VectorEnvs' care."""

    def __init__(self, env: Any, layout: Any) -> None:
        self.envs, self.layout = [env], layout
        self.num_envs, self.action_space = env.num_envs, env.single_action_space
        self.log: dict[str, list[float]] = {}
        self.no_success = torch.full((env.num_envs,), math.nan)

    def reset(self, seed: int) -> None:
        self.obs = torch.from_numpy(self.envs[0].reset(seed=seed)[0].astype(np.float32))

    def step(self, actions: Tensor, cut: Tensor | None = None) -> dict[str, Tensor]:
        obs, rewards, terminated, truncated, info = self.envs[0].step(actions.numpy(force=True))
        if cut is not None and (mask := cut.numpy() & ~(terminated | truncated)).any():
            obs, truncated = self.envs[0].reset(options={"reset_mask": mask})[0], truncated | mask
        self.obs = torch.from_numpy(obs.astype(np.float32))
        return dict(
            final_obs=self.obs if info["final_obs"] is obs else torch.from_numpy(info["final_obs"].astype(np.float32)),
            rewards=torch.from_numpy(rewards.astype(np.float64, copy=False)),
            terminated=torch.from_numpy(terminated),
            truncated=torch.from_numpy(truncated),
        )

    def info(self, key: str, synonym: str | None = None) -> Tensor:
        if key != "success":
            raise KitError(f"The script reads info['{key}'], which batched_mujoco does not give. Add --no-batch-envs.")
        return self.no_success

    def close(self) -> None:
        self.envs[0].close()


def make(script: Any, args: Any, num_envs: int, extra: dict[str, Any]) -> BatchedEnvs:
    registry.find_spec(args.env_id)
    env = batched_mujoco.make(args.env_id, num_envs, fixed_contacts=True, **json.loads(args.env_kwargs))
    return BatchedEnvs(env, script.Layout(env.single_observation_space, args))
