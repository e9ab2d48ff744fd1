"""Turns clips into what ppo_amp.py learns from, by putting their poses into its envs."""

import itertools
import json
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from amp_kit.loading import check_features, default_motion, fit_qpos, read_motion
from ppo_kit.env_state import layers
from ppo_kit.errors import KitError

MAX_STARTS = 2048  # of a clip's frames, evenly spread: each is tried with a step
State = tuple[np.ndarray, np.ndarray]  # qpos and qvel


def prepare(envs: Any, args: Any) -> None:
    """Let Gymnasium's MuJoCo envs start from a given state, and give them an `amp` key if they have none."""
    layout, env = envs.layout, envs.envs[0]
    if json.loads(args.env_wrappers):
        bare = type(layout)(env.unwrapped.observation_space, type(args)())
        wrapped, own = ([each.leaves[key][1].shape for key in each.under("amp")] for each in (layout, bare))
        if (own and wrapped != own) or any(getattr(layer, "num_repeats", 1) > 1 for layer in layers([env])):
            raise KitError("--env-wrappers repeats actions or changes the 'amp' key, so no clip could match a policy.")
    if isinstance(env, gym.Env) and hasattr(env.unwrapped, "reset_model"):
        from amp_kit.features import MotionEnv

        envs.envs = [MotionEnv(env, has_amp_key=bool(layout.under("amp"))) for env in envs.envs]
        if features := envs.envs[0].features:
            layout.parts = [((0, *path), leaf, columns) for path, leaf, columns in layout.parts]
            layout.leaves["amp"] = (1,), gym.spaces.Box(-np.inf, np.inf, (len(features.names),))


def start_with(envs: Any, draw_start: Callable[[np.random.Generator], State | None]) -> None:
    for layer in layers(envs.envs):
        if "draw_start" in dir(layer):
            layer.draw_start = draw_start


def takes_qpos(env: Any) -> bool:
    if hasattr(env, "own_reset"):  # a MotionEnv
        return hasattr(env.unwrapped, "_get_obs")
    return hasattr(env.unwrapped, "draw_start") and hasattr(env.unwrapped, "model")


def feature_names(envs: Any) -> list[str] | None:
    env = envs.envs[0]
    return env.features.names if getattr(env, "features", None) else getattr(env.unwrapped, "amp_names", None)


def placed(envs: Any, states: list[State]) -> Iterator[None]:
    """Resets the envs to one batch of the states after another."""
    for first in range(0, len(states), envs.num_envs):
        waiting = [states[i % len(states)] for i in range(first, first + envs.num_envs)]
        start_with(envs, lambda _, waiting=waiting: waiting.pop(0) if waiting else None)  # type: ignore[misc]
        envs.reset(seed=0)
        if waiting:
            raise KitError("The env's reset must call `draw_start` once for each env, in their order.")
        yield
    start_with(envs, lambda _: None)


def pose_clip(envs: Any, qpos: np.ndarray) -> tuple[np.ndarray, list[State]]:
    """Put each frame but the first into the simulator, and read it as the policy's states are read."""
    from amp_kit.features import velocity_between

    sim = envs.envs[0].unwrapped
    states = [(after, velocity_between(sim.model, before, after, sim.dt)) for before, after in itertools.pairwise(qpos)]
    if hasattr(sim, "features_at") and envs.envs == [sim]:  # a reset, with its randomization, takes ten times as long
        return sim.features_at(states), states
    rows = [envs.layout.select(envs.obs, "amp").numpy(force=True) for _ in placed(envs, states)]
    return np.concatenate(rows)[: len(states)], states


def find_starts(envs: Any, name: str, states: list[State]) -> list[State]:
    """Those that do not end an episode on its first step."""
    space, states = envs.action_space, states[:: -(-len(states) // MAX_STARTS)]
    low, high = np.nan_to_num([space.low, space.high]) / 2
    idle = torch.tensor(np.where(np.isfinite(space.high - space.low), high + low, 0)).float()
    steps = [envs.step(idle.expand(envs.num_envs, *space.shape)) for _ in placed(envs, states)]
    ended = torch.cat([step["terminated"] for step in steps])[: len(states)].tolist()
    envs.log.clear()
    if any(ended):
        bad = f"{sum(ended)} of {len(states)} frames"
        warnings.warn(f"{name}: {bad} end an episode at once, so none starts there.", stacklevel=1)
    return [state for state, is_over in zip(states, ended, strict=True) if not is_over]


def suit_commands(envs: Any, args: Any, poses: list[np.ndarray], clips: list[dict[str, Any]]) -> None:
    """A described robot takes its stride from the clips. They get `suits`, a weight for each frame, and the robot
    learns under which commands they apply."""
    from amp_kit.legged.commands import Coverage
    from amp_kit.legged.gait import TRAVELLING, clip_stride, travel_of
    from amp_kit.legged.single import task_of

    task, coverage = task_of(envs.envs[0]), None
    found = filter(None, (clip_stride(task.robot, qpos, task.dt) for qpos in poses))
    strides = [(speed, stride) for speed, stride in found if speed > TRAVELLING]
    if task.description.suit_clips:
        coverage = Coverage([travel_of(task.robot, qpos, task.dt) for qpos in poses], task.dt, args.mirror)
        weights = coverage.weights(task.description, args.motions, args.motion_weights or 1)
        for clip, suits in zip(clips, weights, strict=True):
            clip["suits"] = suits
    for each in map(task_of, envs.envs):
        each.coverage = coverage
        each.walk_like(strides)


def load_clips(envs: Any, args: Any, dt: float) -> list[dict[str, Any]]:
    """Each of --motions, checked, with its `fps` and `features`, and if it has poses the `starts` for episodes."""
    env, size, clips = envs.envs[0], sum(envs.layout.groups["amp"].values()), []
    if hasattr(env.unwrapped, "practise"):  # it performs the clips, and its features are its difference from them
        print(*env.unwrapped.problems(), sep="\n")
        practice = env.unwrapped.practise(args.motion_reset_prob, args.motion_weights)
        for each in envs.envs[1:]:  # single envs count their failures together, as a batch's copies do
            each.unwrapped.robots.practice = practice
        return [{"fps": 1 / dt, "features": np.zeros((args.disc_frames, size))} for _ in env.unwrapped.clips]
    poses = []
    for name, clip in [(path, read_motion(path)) for path in args.motions] or [default_motion(env)]:
        if "qpos" in clip and takes_qpos(env):
            poses.append(fit_qpos(name, clip, env.unwrapped.model, dt))
            features, states = pose_clip(envs, poses[-1])
            starts = find_starts(envs, name, states) if args.motion_reset_prob else []
            clips.append({"fps": 1 / dt, "features": features, "starts": starts})
        elif "qpos" in clip and "features" not in clip:
            needs = "a MujocoEnv with _get_obs(), or an env with `model` and `draw_start`"
            raise KitError(f"{name}: qpos needs {needs}. Give a 'features' clip (convert --features).")
        else:
            clips.append(check_features(name, clip, feature_names(envs), size, dt))
    if hasattr(env.unwrapped, "coverage") and len(poses) == len(clips):
        suit_commands(envs, args, poses, clips)
    return clips
