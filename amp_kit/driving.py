"""Scores a policy that follows commands: how closely for each kind of them, and with what stride."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from amp_kit.legged.commands import KINDS, kind_of
from amp_kit.legged.gait import TRAVELLING, clip_stride, measure_stride

TRACED = {"velocity_error", "command", "foot_heights", "steps_taken"}
Spell = dict[str, np.ndarray]  # the part of an episode's trace that is under one command


def spells_of(episode: Any) -> list[Spell]:
    trace = episode.trace
    commands = trace.get("command", np.zeros_like(trace["velocity_error"]))
    ends = [0, *np.flatnonzero(np.diff(commands, axis=0).any(1)) + 1, len(commands)]
    return [{key: rows[start:end] for key, rows in trace.items()} for start, end in itertools.pairwise(ends)]


def settled(episodes: Sequence[Any], settle: int) -> Iterator[Spell]:
    """Each spell of over twice `settle` steps, without the first `settle`. An episode with none counts whole."""
    for episode in episodes:
        spells = spells_of(episode)
        long = [spell for spell in spells if len(spell["velocity_error"]) >= 2 * settle]
        yield from [{key: rows[settle:] for key, rows in spell.items()} for spell in long] or spells[:1]


def mean_errors(spells: list[Spell]) -> dict[str, float]:
    forward, sideways, turn = np.transpose([spell["velocity_error"].mean(0) for spell in spells])
    return {"speed_error": float(np.hypot(forward, sideways).mean()), "turn_error": float(np.abs(turn).mean())}


def command_errors(episodes: Sequence[Any], settle: int) -> dict[str, float]:
    """How far the mean velocity under a command is from it, on average: along the floor, and in turning."""
    return mean_errors(list(settled(episodes, settle))) if "velocity_error" in episodes[0].trace else {}


def score_driving(task: Any, episodes: Sequence[Any], clips: list[np.ndarray], settle: int) -> dict[str, Any]:
    spells = list(settled(episodes, settle))
    kinds: dict[str, dict[str, float]] = {}
    falls = [kind_of(episode.trace["command"][-1]) for episode in episodes if episode.fell]
    for kind in KINDS:
        own = [spell for spell in spells if kind_of(spell["command"][0]) == kind]
        if own or kind in falls:
            kinds[kind] = {"count": len(own), "falls": falls.count(kind)}
        if own:
            steps = np.concatenate([spell["steps_taken"] for spell in own]).mean() / task.dt
            kinds[kind] |= mean_errors(own) | {"steps_a_second": float(steps)}
    return strides(task, spells, clips) | {"commands": kinds, "hardware": task.meter.report()}


def strides(task: Any, spells: list[Spell], clips: list[np.ndarray]) -> dict[str, float]:
    """While it is told to go mostly forward; and of the clip that is nearest to each such command in speed."""
    forward = [spell for spell in spells if (told := spell["command"][0])[0] > 2 * max(TRAVELLING, *np.abs(told[1:]))]
    found = {"": [measure_stride(spell["foot_heights"], task.dt) for spell in forward]}
    if theirs := list(filter(None, (clip_stride(task.robot, qpos, task.dt) for qpos in clips))):
        speeds = np.array([speed for speed, _ in theirs])
        found["clip_"] = [theirs[np.abs(speeds - spell["command"][0, 0]).argmin()][1] for spell in forward]
    return {
        whose + name: float(np.median([getattr(stride, name) for stride in each]))
        for whose, each in found.items()
        for name in ("cadence", "lift")
        if each
    }
