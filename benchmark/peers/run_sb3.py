"""Stable-Baselines3, and SBX, which shares its interface."""

import math
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecMonitor, VecNormalize

from benchmark.peers import Settings
from benchmark.peers.envs import make_vector_env
from benchmark.peers.progress import Progress


class PoolVecEnv(VecEnv):
    def __init__(self, pool: Any) -> None:
        self.pool = pool
        super().__init__(pool.num_envs, pool.single_observation_space, pool.single_action_space)

    def reset(self) -> np.ndarray:
        return self.pool.reset(seed=self._seeds[0])[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> tuple:
        obs, rewards, terminated, truncated, info = self.pool.step(self.actions)
        dones = terminated | truncated
        infos: list[dict] = [{} for _ in dones]
        for i in np.flatnonzero(dones):
            infos[i] = {"terminal_observation": info["final_obs"][i], "TimeLimit.truncated": not terminated[i]}
        return obs, rewards, dones, infos

    def get_attr(self, attr_name: str, indices: Any = None) -> list:
        return [getattr(self.pool, attr_name, None)] * self.num_envs

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs

    def close(self) -> None:
        getattr(self.pool, "pool", self.pool).close()

    set_attr = env_method = None  # type: ignore[assignment]  # abstract in VecEnv; a pool has no env objects to reach


def make_envs(settings: Settings) -> VecEnv:
    if settings.vector_env in ("envpool", "batched"):
        return PoolVecEnv(make_vector_env(settings))
    makers: list = [partial(gym.make, settings.env_id)] * settings.num_envs
    return DummyVecEnv(makers) if settings.vector_env == "sync" else SubprocVecEnv(makers, start_method="fork")


def train(settings: Settings) -> None:
    algorithm = settings.algorithm or {}
    envs = VecNormalize(VecMonitor(make_envs(settings)), gamma=algorithm.get("gamma", 0.99))  # forks before JAX starts
    ppo: Any
    if settings.peer == "sbx":
        import flax.linen
        import sbx

        ppo, activation = sbx.PPO, getattr(flax.linen, settings.activation)
    else:
        ppo, activation = PPO, {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[settings.activation]
    model = ppo(
        "MlpPolicy",
        envs,
        n_steps=settings.num_steps,
        batch_size=settings.num_envs * settings.num_steps // settings.num_minibatches,
        n_epochs=settings.update_epochs,
        policy_kwargs={
            "net_arch": list(settings.hidden_sizes),
            "activation_fn": activation,
            "log_std_init": math.log(settings.init_std),
            "ortho_init": False,
        },
        seed=settings.seed,
        device="cpu",
        **algorithm,
    )
    learn_until_stopped(model, Progress(settings.num_envs, settings.num_steps))


def learn_until_stopped(model: Any, progress: Progress) -> None:
    def on_step(variables: dict, _globals: dict) -> bool:
        progress.step(info["episode"]["r"] for info in variables["infos"] if "episode" in info)
        return True

    model.learn(10**12, callback=on_step, log_interval=None)
