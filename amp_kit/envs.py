"""Builds the MuJoCo environment that a command names."""

from typing import Any

import gymnasium as gym
import mujoco

import ppo_amp
from amp_kit.errors import KitError, trainer_errors


def make_env(env_id: str, env_kwargs: str = "{}") -> Any:
    """The unwrapped env, which has `model` and `dt`, found and built as the trainer does it."""
    args = ppo_amp.Args(env_id=env_id, env_kwargs=env_kwargs)
    with trainer_errors():
        ppo_amp.check_args(args)
        env = ppo_amp.construct(gym.make, args, ppo_amp.find_spec(env_id), disable_env_checker=True).unwrapped
    if not isinstance(getattr(env, "model", None), mujoco.MjModel):
        raise KitError(f"--env-id {env_id} is not a MuJoCo environment: it has no `model`")
    return env
