"""Builds the MuJoCo environment that a command names, and reads a clip through it."""

import contextlib
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np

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


def features_of(qpos: np.ndarray, env_id: str, env_kwargs: str) -> dict[str, Any]:
    """What the discriminator sees of each frame but the first, which has no velocity, under a motion file's keys."""
    args = ppo_amp.Args(env_id=env_id, env_kwargs=env_kwargs)
    with trainer_errors(), contextlib.closing(ppo_amp.make_single_envs(args, 1)) as envs:
        ppo_amp.add_amp_group(envs, args)
        features = ppo_amp.pose_clip(envs.env, envs.layout, qpos)[0].numpy()
        default = getattr(envs.env, "features", None)
        names = default.names if default else getattr(envs.env.unwrapped, "amp_names", None)
    return {"features": features} | ({"feature_names": names} if names else {})
