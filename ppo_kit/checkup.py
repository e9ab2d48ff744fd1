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
from ppo_kit.export import check_replaceable
from ppo_kit.files import check_writable
from ppo_kit.flags import IN_THE_RUN
from ppo_kit.vector import any_actions


def check_env(script: Any, envs: Any, args: Any) -> None:
    """The contract is tried on a second instance, unless there may be none."""
    name, state = f"--env-id {args.env_id}", env_state.save(envs)
    if isinstance(envs.action_space, gym.spaces.Box):
        check_bounds(envs.action_space, name)
    for wrapper in {type(x).__name__ for x in env_state.layers(envs.envs)} & {
        "NormalizeObservation",
        "NormalizeReward",
    }:
        harm = "Its statistics are not saved, so evaluation and export would be wrong, as would the returns"
        raise KitError(f"{name} is wrapped in {wrapper}. {harm}. Take it off: --norm-obs and --norm-reward do its job.")
    if not args.eval_episodes and len(envs.envs) == 1:
        return
    with contextlib.ExitStack() as stack:
        try:
            trial = stack.enter_context(script.own_envs(args, 2 if isinstance(envs, script.Envs) else 1))
        except Exception as error:
            raise KitError(f"{name}: evaluation needs a second instance ({error!r}). Add --eval-episodes 0.") from None
        env_state.load(trial, state)
        if isinstance(trial, script.Envs):
            try_one_step(first := script.Envs(trial.envs[:1], trial.layout), name)
            is_apart = len(envs.envs) == 1 and args.num_envs == 1 and not args.eval_interval
            if (
                trial.envs[1:]
                and not is_apart
                and shares_a_simulator(script, first, script.Envs(trial.envs[1:], trial.layout))
            ):
                raise KitError(
                    f"{name}: its instances disturb one another, as with pybullet's default client. Give each its own "
                    "simulator, or add --num-envs 1 --eval-interval 0."
                )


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


def shares_a_simulator(script: Any, one: Any, other: Any) -> bool:
    """Whether `other`'s step changes what a seeded step gives in `one`, although that repeats when it is alone."""

    def outcome(is_disturbed: bool) -> torch.Tensor:
        script.seed_everything(0)
        one.reset(0)
        if is_disturbed:
            other.reset(1)
            other.step(any_actions(other))
        script.seed_everything(1)
        step = one.step(any_actions(one))
        return torch.cat([step["final_obs"].flatten(), step["rewards"]]).nan_to_num()

    one, other = other, one  # the first has been stepped already
    disturbed, alone = outcome(is_disturbed=True), outcome(is_disturbed=False)
    return not alone.equal(disturbed) and alone.equal(outcome(False)) and disturbed.equal(outcome(True))


def check_bounds(space: gym.spaces.Box, name: str) -> None:
    low, high = np.ravel(space.low).astype(float), np.ravel(space.high).astype(float)
    if stuck := np.flatnonzero(low == high).tolist():
        problem = f"{name}: actions {stuck} have equal bounds, so they cannot move. A servo needs a ctrlrange."
        if len(stuck) == len(low):
            raise KitError(f"{problem} Bounds that are far from 0 may also be equal in float32 alone.")
        warnings.warn(problem, stacklevel=1)
    if lost := np.flatnonzero((low < high) & (high / 2 - low / 2 < 5e-7 * np.abs(low))).tolist():
        raise KitError(
            f"{name}: float32 cannot hold actions {lost}, whose bounds are narrow for their size. Shift them."
        )


def check_precision(rows: np.ndarray, layout: Any) -> None:
    """Refuse observations, given in float64, whose changes the networks would not see.

    A resting body's last digits are lost too, and are not missed. So it takes a large offset, or that all is lost.
    """
    rows = rows[np.isfinite(rows).all(1)]
    if len(rows) < 2:
        return
    size, spread = np.abs(rows.mean(0)), rows.std(0)
    varies = (spread > 1e-15 * size) & (rows != rows.astype(np.float32)).any(0)
    is_seen = spread > np.maximum(2e-7 * size, 1e-12)
    for columns in layout.columns.values():
        for i in np.arange(len(size))[columns][(varies & ~is_seen)[columns]]:
            if not is_seen[columns].any() or (size[i] > 100 and spread[i] > 1e-12 * size[i]):
                raise KitError(
                    f"Observation '{layout.keys[i]}' varies by {spread[i]:.2g} around {rows[0, i]:.9g}, which float32 "
                    "cannot hold. Subtract its offset or change its unit, in the env or in a wrapper."
                )


def check_outputs(script: Any, agent: Any, args: Any) -> None:
    for name, package in (("export", "onnxscript"), ("capture_video", "imageio_ffmpeg"), ("track", "wandb")):
        if getattr(args, name) and not importlib.util.find_spec(package):
            raise KitError(f"{script.flag(name, True)} needs a package: pip install {package.replace('_', '-')}")
    if args.export and args.export != IN_THE_RUN:
        check_replaceable(Path(args.export))
        check_writable(Path(args.export))
    if args.capture_video:
        try:
            video.film(script, agent, args, {}, seconds=0)
        except Exception as error:
            raise KitError(
                f"--capture-video cannot film {args.env_id}: {error}. The env needs render_mode='rgb_array' and, for "
                "MuJoCo without a display, EGL (apt install libegl1 libgl1-mesa-dri). Or drop the flag."
            ) from None


def find_spike(rollout: Any, parts: dict[str, Any]) -> str | None:
    """Name the first value that the normalizers have left out, and that is a hundred times further out still."""
    agent, scaler = parts["agent"], parts["reward_scaler"]
    is_shared = agent.layout.columns["actor"] == agent.layout.columns["critic"]
    for group, norm in (("actor", agent.actor_norm), ("critic", agent.critic_norm))[: 2 - is_shared]:
        values = agent.layout.select(rollout.final_obs, group)
        reach = torch.stack([values.amax((0, 1)) - norm.mean, norm.mean - values.amin((0, 1))]) * norm.scale
        if reach.max() > 1e4:
            is_far = ((values - norm.mean) * norm.scale).abs() > 1e4
            for step, env, column in (is_far & (values != norm.without_spikes(values))).nonzero()[:1].tolist():
                key = agent.layout.keys[agent.layout.columns[group]][column]
                return f"The observation '{key}' of env {env} is {values[step, env, column]:g} at step {step}"
    for step, env in ((rollout.rewards - scaler.center).abs() > 100 * scaler.limit).nonzero()[:1].tolist():
        return f"The reward of env {env} is {rollout.rewards[step, env]:g} at step {step}"
    return None


def find_nan(rollout: Any, layout: Any) -> str | None:
    """Name the first number that is not finite, in an episode that went on."""
    for values, is_excused in (
        (rollout.final_obs, rollout.done[..., None]),
        (rollout.obs, False),
        (rollout.rewards, rollout.done),
    ):
        for step, env, *column in (~(values.isfinite() | is_excused)).nonzero()[:1].tolist():
            what = f"observation '{layout.keys[column[0]]}'" if column else "reward"
            return f"The {what} of env {env} is not finite at step {step}"
    return None
