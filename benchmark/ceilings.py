"""What no trainer can beat: the steps/s of the env alone and of its physics alone, on every core, unsynchronized."""

import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np

from batched_mujoco.native import stop_profiler
from ppo_kit.cores import usable_cores


def env_steps(env_id: str, num_envs: int) -> Iterator[int]:
    """Gymnasium's sync vector env under random actions."""
    envs = gym.make_vec(env_id, num_envs, "sync", {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP})
    envs.reset(seed=1)
    for actions in itertools.cycle([envs.action_space.sample() for _ in range(997)]):
        envs.step(actions)
        yield num_envs


def physics_steps(env_id: str, num_envs: int) -> Iterator[int]:
    """`mj_step` replaying the env's own random episodes, so that it meets the same contacts, with the profiler off."""
    env = gym.make(env_id)
    stop_profiler()
    body: Any = env.unwrapped
    episodes: list[tuple[np.ndarray, np.ndarray, list]] = []
    while sum(len(actions) for *_, actions in episodes) < 1000:
        env.reset(seed=len(episodes))
        episodes.append((body.data.qpos.copy(), body.data.qvel.copy(), actions := [env.action_space.sample()]))
        while not any(env.step(actions[-1])[2:4]):
            actions.append(env.action_space.sample())
    model, data, controls, substeps = body.model, body.data, body.data.ctrl, body.frame_skip
    for data.qpos[:], data.qvel[:], actions in itertools.cycle(episodes):
        for controls[:] in actions:
            mujoco.mj_step(model, data, substeps)
        yield len(actions)


def rate_on(
    core: int, source: Callable[[str, int], Iterator[int]], env_id: str, num_envs: int, seconds: float
) -> float:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [core])
    mujoco.set_mju_user_warning(lambda message: None)  # else one deprecation notice a model, and a log file
    steps, count = source(env_id, num_envs), 0
    next(steps)  # builds the envs
    started = time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        count += next(steps)
    return count / elapsed


def readings(
    source: Callable[[str, int], Iterator[int]], env_id: str, num_envs: int, seconds: float
) -> Iterator[float]:
    cores = usable_cores()[:num_envs]
    jobs = [(core, source, env_id, num_envs // len(cores), seconds) for core in cores]
    with multiprocessing.get_context("spawn").Pool(len(cores)) as pool:
        while True:
            yield sum(pool.starmap(rate_on, jobs))
