"""Finds out before training, and not after, whether the env keeps its contract and the outputs can be made."""

import contextlib
import importlib.util
import re
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from ppo_kit import env_state, video
from ppo_kit.errors import KitError
from ppo_kit.files import check_writable
from ppo_kit.vector import any_actions


def check_env(script: Any, envs: Any, args: Any) -> None:
    """The contract is tried on a second instance, unless there may be none."""
    name, state = f"--env-id {args.env_id}", env_state.save(envs)
    if isinstance(envs.action_space, gym.spaces.Box):
        check_bounds(envs.action_space, args)
    for wrapper in {type(x).__name__ for x in env_state.layers(envs.envs)} & {
        "NormalizeObservation",
        "NormalizeReward",
    }:
        harm = "whose statistics are not saved, and under which returns are not the task's. Take it off"
        warnings.warn(f"{name} is wrapped in {wrapper}, {harm}: this script normalizes by itself.", stacklevel=1)
    if not args.eval_episodes and len(envs.envs) == 1:
        return
    with contextlib.ExitStack() as stack:
        try:
            trial = stack.enter_context(script.own_envs(args, 1))
        except Exception as error:
            raise KitError(f"{name}: evaluation needs a second instance ({error!r}). Add --eval-episodes 0.") from None
        env_state.load(trial, state)
        if isinstance(trial, script.Envs):
            try_one_step(trial, name)


def try_one_step(envs: Any, name: str) -> None:
    try:
        result = envs.envs[0].reset()
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise ValueError("reset has no two values to unpack")
        envs.reset(0)
        envs.step(any_actions(envs))
    except (TypeError, ValueError) as error:
        if not re.search("values to unpack|keyword argument '(seed|options)'", str(error)):
            raise
        raise KitError(
            f"{name}: {error}. reset(*, seed=None, options=None) must return (obs, info), and step(action) "
            "must return (obs, reward, terminated, truncated, info)."
        ) from None


def check_bounds(space: gym.spaces.Box, args: Any) -> None:
    name, reach = f"--env-id {args.env_id}", np.ravel(space.high / 2 - space.low / 2)
    if stuck := np.flatnonzero(reach == 0).tolist():
        problem = f"{name}: actions {stuck} have equal bounds, so they cannot move. A servo needs a ctrlrange."
        if len(stuck) == len(reach):
            raise KitError(problem)
        warnings.warn(problem, stacklevel=1)
    widest = reach[reach < 5e8].max(initial=0)
    if widest >= 50 and (noise := getattr(args, "init_std", 0) * widest) > 2:
        fix = f"""--env-wrappers '{{"ClipAction": {{}}}}' or --init-std {max(0.4 / widest, 1e-4):.2g}"""
        warnings.warn(f"{name}: its bounds make the noise {noise:.0f} wide. If they mean none: {fix}", stacklevel=1)


def check_outputs(script: Any, agent: Any, args: Any) -> None:
    for name, package in (("export", "onnxscript"), ("capture_video", "imageio_ffmpeg"), ("track", "wandb")):
        if getattr(args, name) and not importlib.util.find_spec(package):
            raise KitError(f"{script.flag(name, True)} needs a package: pip install {package.replace('_', '-')}")
    if args.export:
        check_writable(Path(args.export))
    if args.capture_video:
        try:
            video.film(script, agent, args, {}, seconds=0)
        except Exception as error:
            raise KitError(
                f"--capture-video cannot film {args.env_id}: {error}. The env needs render_mode='rgb_array' and, for "
                "MuJoCo without a display, EGL (apt install libegl1 libgl1-mesa-dri). Or drop the flag."
            ) from None


def find_spike(script: Any, rollout: Any, layout: Any) -> str | None:
    """Name the first value that normalizers leave out and that is large in any usual units."""
    for values, least in ((rollout.final_obs, 1e4), (rollout.rewards[..., None], 1e3)):
        if torch.stack(values.aminmax()).abs().max() > least:
            norm = script.RunningNorm(values.shape[-1], least_spike=least).to(values.device)
            for step, env, column in (values != norm.without_spikes(values)).nonzero()[:1].tolist():
                what = f"observation '{layout.keys[column]}'" if values is rollout.final_obs else "reward"
                return f"The {what} of env {env} is {values[step, env, column]:g} at step {step}"
    return None
