"""Scores a policy that performs clips: how often it gets through them, how closely, and where it fails."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from amp_kit.legged.hardware import Meter
from amp_kit.legged.single import task_of
from ppo_kit import policy as policies

MAX_COPIES = 256


def score_performance(script: Any, args: Any, episodes: int) -> dict[str, Any]:
    """The means over the clips, and under `clips` each one's own, with the times of its failures."""
    path = Path(args.checkpoint)
    with script.own_envs(args, min(episodes, MAX_COPIES)) as envs:
        agent = script.Agent(envs.layout, envs.action_space, args)
        saved = script.restore({"agent": agent}, path, args, script.NETWORK_FLAGS)
        policies.compare(agent, saved, path, "Give that to amp_kit with --script.")
        policies.compare_deployment(saved, path, policies.deployment(envs, args))
        clips, meter = [], Meter()
        for number, clip in enumerate(envs.envs[0].unwrapped.clips):
            own, whole, control = (
                try_out(script, agent, envs, args, episodes, clip=number, **trial)
                for trial in ({}, {"whole": True, "meter": meter}, {"aided": False})
            )
            scores = {"clip": clip.name} | own
            scores |= {f"whole_{key}": whole[key] for key in ("completion", "failure_times")}
            clips.append(scores | {f"control_{key}": control[key] for key in ("completion", "tracking_error")})
    numbers = [key for key, value in clips[0].items() if isinstance(value, float)]
    means = {key: float(np.mean([clip[key] for clip in clips])) for key in numbers}
    if len(clips) == 1:
        return clips[0] | {"episodes": episodes, "hardware": meter.report()}
    return means | {"episodes": episodes, "clips": clips, "hardware": meter.report()}


def try_out(
    script: Any, agent: Any, envs: Any, args: Any, episodes: int, meter: Meter | None = None, **trial: Any
) -> dict[str, Any]:
    for task in map(task_of, envs.envs):
        task.try_clip(**trial)
        task.meter = meter
    keys, rows = ("success", "drift", "clip_time", "tracking_error"), []
    for seed in range(-(-episodes // envs.num_envs)):
        last, errors, steps = torch.zeros(len(keys), envs.num_envs), 0, 0
        for _, playing in script.play(agent, envs, args, {}, seed):
            last = torch.stack([envs.info(key) for key in keys]).where(playing, last)
            errors, steps = errors + last[-1] * playing, steps + playing
        rows.append(torch.vstack([last[:-1], errors, steps]))  # type: ignore[list-item]
    success, drift, ended, error, length = torch.cat(rows, 1)[:, :episodes].double()
    return {
        "completion": success.mean().item(),
        "tracking_error": (error.sum() / length.sum()).item(),
        "drift": drift.mean().item(),
        "failure_times": sorted(ended[success == 0].round(decimals=2).tolist()),
    }
