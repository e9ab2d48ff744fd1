"""Vector envs for the peers. All reset within the step that ends an episode and give `info["final_obs"]`."""

from typing import Any

import gymnasium as gym
import numpy as np

import batched_mujoco
from benchmark.peers import Settings
from ppo_kit.cores import usable_cores


class Pool:
    """EnvPool, with a thread on every core and without its reset step."""

    def __init__(self, settings: Settings) -> None:
        import envpool

        self.num_envs = settings.num_envs
        self.pool = envpool.make_gymnasium(
            settings.env_id, num_envs=self.num_envs, num_threads=len(usable_cores()), seed=1000 * settings.seed
        )
        self.single_observation_space, self.single_action_space = self.pool.observation_space, self.pool.action_space

    def reset(self, seed: int | None = None) -> Any:
        return self.pool.reset()  # EnvPool takes its seed at construction

    def step(self, actions: np.ndarray) -> tuple:
        obs, rewards, terminated, truncated, _ = self.pool.step(actions)
        final_obs, ended = obs.copy(), np.flatnonzero(terminated | truncated).astype(np.int32)
        if len(ended):
            obs[ended] = self.pool.reset(ended)[0]
        return obs, rewards, terminated, truncated, {"final_obs": final_obs}


def make_batched(settings: Settings) -> Any:
    """Our batched_mujoco, with a thread on every core."""
    return batched_mujoco.make(settings.env_id, settings.num_envs, num_threads=len(usable_cores()))


def make_vector_env(settings: Settings) -> Any:
    if settings.vector_env == "envpool":
        return Pool(settings)
    if settings.vector_env == "batched":
        return make_batched(settings)
    if settings.vector_env == "native":
        return gym.make_vec(settings.env_id, settings.num_envs, device="cpu")
    mode = {"sync": "sync", "subprocess": "async"}[settings.vector_env]
    return gym.make_vec(
        settings.env_id, settings.num_envs, mode, {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    )
