"""Plays a checkpoint's policy and keeps the body's poses, to score them or to save them as a clip."""

import collections
import contextlib
import importlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np

from amp_kit.driving import TRACED, command_errors, score_driving
from amp_kit.envs import make_env
from amp_kit.legged.hardware import Meter
from amp_kit.legged.single import task_of
from amp_kit.loading import default_motion, fit_qpos, load_motion
from amp_kit.models import robot_root
from amp_kit.performance import score_performance
from amp_kit.scoring import pose_error, swing
from ppo_kit import env_state
from ppo_kit import policy as policies
from ppo_kit.errors import KitError
from ppo_kit.script import import_script

GAIT_SECONDS = 10.0
SETTLE_SECONDS = 1.0  # an episode starts at rest: this much of it is not yet a gait
MAX_SECONDS, MAX_EPISODES = 3600, 10_000


class Episode(NamedTuple):
    qpos: np.ndarray  # (T, nq), from the end of the first second, or all of an episode that is over by the second
    fell: bool
    trace: dict[str, np.ndarray]  # such keys of `info` as TRACED names and the env has, for all of the episode


class Playback(NamedTuple):
    flags: dict[str, Any]
    model: mujoco.MjModel
    fps: float
    episodes: list[Episode]
    task: Any  # the env, or the batch behind a described robot's


def open_checkpoint(checkpoint: str, script_path: Path | None, env_kwargs: str | None) -> tuple[Any, Any]:
    """The script that plays it, and its flags."""
    script = import_script(script_path) if script_path else importlib.import_module("ppo_amp")
    args = script.parse_args(["--checkpoint", checkpoint, *(["--env-kwargs", env_kwargs] if env_kwargs else [])])
    args.eval_sample = False  # the kit plays the mean action
    script.check_args(args)
    script.set_up_torch(args)
    return script, args


def check_amounts(episodes: int, seconds: float, seed: int) -> None:
    if not (1 <= episodes <= MAX_EPISODES and 0 < seconds <= MAX_SECONDS and 0 <= seed < 2**32):
        raise KitError(f"give 1 to {MAX_EPISODES} --episodes, 0 to {MAX_SECONDS} --seconds and a --seed of 0 or more")


def score_checkpoint(
    script: Any, args: Any, motions: tuple[str, ...], episodes: int, seconds: float | None, seed: int
) -> dict[str, Any]:
    """As a performance, if the env performs the clips, or else as a gait."""
    length = GAIT_SECONDS if seconds is None else seconds
    check_amounts(episodes, length, seed)
    with contextlib.closing(make_env(args.env_id, args.env_kwargs)) as env:
        performs = hasattr(env, "try_clip")
    if not performs:
        return score_playback(play(script, args, episodes, length, seed), motions)
    if seconds is not None:
        raise KitError("--seconds is for a gait. A performance lasts as long as its clip")
    args.seed, args.motions = seed, motions or getattr(args, "motions", ())
    return score_performance(script, args, episodes)


def play(script: Any, args: Any, episodes: int, seconds: float, seed: int) -> Playback:
    """The mean action, from the env's own start, until the episode ends or `seconds` are up."""
    check_amounts(episodes, seconds, seed)
    checkpoint = args.checkpoint
    saved, policy = script.load_checkpoint(checkpoint), script.load_policy(checkpoint)
    with contextlib.closing(script.make_envs(args, 1, max_episode_steps=-1)) as envs:  # single, with no time limit
        env, sim = envs.envs[0], envs.envs[0].unwrapped
        if not isinstance(getattr(sim, "model", None), mujoco.MjModel):
            raise KitError(f"{checkpoint} is for {args.env_id}, which is not a MuJoCo environment")
        env_state.load(envs, saved["run"]["env"])
        policies.compare_deployment(saved, Path(checkpoint), policies.deployment(envs, args))
        if hasattr(task := task_of(env), "meter"):
            task.meter = Meter()
        played = [play_episode(env, policy, seconds, script.derive_seed(seed, i)) for i in range(episodes)]
        return Playback(saved["args"] | vars(args), sim.model, 1 / sim.dt, played, task)


def play_episode(env: Any, policy: Callable, seconds: float, seed: int) -> Episode:
    (obs, _), sim = env.reset(seed=seed), env.unwrapped
    memory: list[Any] = []
    poses, trace, fell = [sim.data.qpos.copy()], collections.defaultdict(list), False
    is_over = False
    while not (fell or is_over) and len(poses) <= math.ceil(seconds / sim.dt - 1e-6):
        result = policy(obs, *memory)
        action, *memory = result if isinstance(result, tuple) else [result]
        obs, _, fell, is_over, info = env.step(action)
        poses.append(sim.data.qpos.copy())
        for key in info.keys() & TRACED:
            trace[key].append(np.array(info[key]))
    settle = round(SETTLE_SECONDS / sim.dt)
    first = settle if len(poses) > 2 * settle else 0
    return Episode(np.array(poses[first:]), bool(fell), {key: np.array(rows) for key, rows in trace.items()})


def distance_travelled(model: mujoco.MjModel, qpos: np.ndarray) -> float:
    """Along the floor, by the root, from the first pose to the last."""
    data, places = mujoco.MjData(model), []
    for pose in qpos[[0, -1]]:
        data.qpos[:] = pose
        mujoco.mj_kinematics(model, data)
        places.append(data.xpos[robot_root(model), :2].copy())
    return float(np.linalg.norm(places[1] - places[0]))


def score_playback(playback: Playback, motions: tuple[str, ...]) -> dict[str, Any]:
    """Against `motions`, or else against the clips that the policy was trained on, if a robot had any."""
    flags, model, fps, episodes, task = playback
    clips = [load_motion(path, model, 1 / fps) for path in motions or flags.get("motions", ())]
    is_robot = hasattr(task, "gait")
    if not (clips or is_robot):
        with contextlib.closing(make_env(flags["env_id"], flags["env_kwargs"])) as env:
            clips = [fit_qpos(*default_motion(env), model, 1 / fps)]
    steps = [len(episode.qpos) - 1 for episode in episodes]
    scores: dict[str, Any] = {
        "speed": sum(distance_travelled(model, e.qpos) for e in episodes) * fps / sum(steps),
        "fall_rate": sum(e.fell for e in episodes) / len(episodes),
        "episodes": len(episodes),
        "swing": float(np.average([swing(model, e.qpos) for e in episodes], weights=steps)),
    }
    if clips:
        errors = [pose_error(model, e.qpos, clips, fps) for e in episodes]
        scores["pose_error"] = float(np.average(errors, weights=steps))
        scores["clip_swing"] = float(np.mean([swing(model, clip) for clip in clips]))
    scores |= command_errors(episodes, round(SETTLE_SECONDS * fps))
    return scores | score_driving(task, episodes, clips, round(SETTLE_SECONDS * fps)) if is_robot else scores
