"""Builds the MuJoCo environment that a command names, and reads a clip through it."""

import contextlib
import itertools
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np

from amp_kit.features import MotionEnv, velocity_between
from ppo_kit import registry
from ppo_kit.errors import KitError


def make_env(env_id: str, env_kwargs: str = "{}") -> Any:
    """The unwrapped env, which has `model` and `dt`, found and built as the trainer does it."""
    env = registry.make(env_id, **registry.read_object(env_kwargs, "--env-kwargs")).unwrapped
    if not isinstance(getattr(env, "model", None), mujoco.MjModel):
        raise KitError(f"--env-id {env_id} is not a MuJoCo environment: it has no `model`")
    return env


def in_key_order(value: Any) -> np.ndarray:
    return (
        np.concatenate([in_key_order(value[key]) for key in sorted(value)])
        if isinstance(value, dict)
        else np.ravel(value)
    )


def features_of(qpos: np.ndarray, env_id: str, env_kwargs: str) -> dict[str, Any]:
    """What the discriminator sees of each frame but the first, which has no velocity, under a motion file's keys."""
    with contextlib.closing(make_env(env_id, env_kwargs)) as sim:
        has_amp_key = isinstance(sim.observation_space, gym.spaces.Dict) and "amp" in sim.observation_space.keys()
        env: Any = MotionEnv(sim, has_amp_key) if hasattr(sim, "reset_model") else sim
        rows = []
        if not hasattr(env, "draw_start"):
            raise KitError(f"--features: {env_id} cannot be posed. It needs to be a MujocoEnv, or to have `draw_start`")
        for before, after in itertools.pairwise(qpos):
            state = after, velocity_between(sim.model, before, after, sim.dt)
            env.draw_start = lambda _, state=state: state
            rows.append(in_key_order(env.reset(seed=0)[0]["amp" if has_amp_key else 1]))
    names = env.features.names if getattr(env, "features", None) else getattr(sim, "amp_names", None)
    return {"features": np.array(rows, np.float32)} | ({"feature_names": names} if names else {})
