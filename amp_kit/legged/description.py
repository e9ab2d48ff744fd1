"""A robot's description file: reading it, and checking each key's kind. docs/own-robot.md says what they mean."""

import dataclasses
import difflib
import fnmatch
import importlib.util
import math
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ppo_kit.errors import KitError

MAX_BYTES, MAX_HISTORY = 2**20, 100
COMMANDS = ("forward", "sideways", "turn")
WALKING: tuple[str, ...] = (*COMMANDS, "standing", "single_axis", "command_interval", "averaging", "suit_clips")
WALKING += ("cadence", "lift", "terrain", "curriculum", "height_scan")  # the keys of that task alone
TASKS = ("walk", "track", "edition1")  # a table of this name holds keys for that task alone
# The walking task of runs that were saved in format 1. It lies under the file's keys, and [edition1] stands for [walk].
EDITION_1: dict[str, Any] = dict(forward=[0, 1], sideways=[-0.2, 0.2], turn=[-0.5, 0.5], standing=0, single_axis=0)
EDITION_1 |= dict(command_interval=1e9, cadence=0, clip_targets=False, suit_clips=False, adapt_urdf=False)
EDITION_1 |= dict(averaging=0, curriculum=False)
EDITION_1["rewards"] = dict.fromkeys(["swing", "contacts", "marching", "footing", "upright", "height", "posture"], 0)
EDITION_1["rewards"] |= dict(speed=0.7, turning=0.3, action_rate=0, foot_slip=0, impact=0, alive=0)
TERRAINS = ("rough", "slope", "steps")
HUMANOID = "amp_kit:humanoid"  # a `model` that is built, not read
PerJoint = float | dict[str, float]  # one number for all, or patterns of joint names; a later pattern wins
Range = float | Sequence[float]  # a number, or [low, high] to draw from in each episode


@dataclasses.dataclass(frozen=True)
class Description:
    model: str
    package: str | None = None
    adapt_urdf: bool = True
    control_period: float = 0.02
    physics_step: float | None = None
    history: int = 1
    feet: Sequence[str] = ()
    sides: Sequence[str] = ()

    stiffness: PerJoint = dataclasses.field(default_factory=dict)
    damping: PerJoint = dataclasses.field(default_factory=dict)
    torque_limit: PerJoint = dataclasses.field(default_factory=dict)
    speed_limit: PerJoint = dataclasses.field(default_factory=dict)
    armature: PerJoint = dataclasses.field(default_factory=dict)
    default_pose: PerJoint = dataclasses.field(default_factory=dict)
    action_scale: PerJoint = dataclasses.field(default_factory=dict)
    clip_targets: bool = True

    rewards: dict[str, float] = dataclasses.field(default_factory=dict)
    forward: Range = (-0.5, 1.0)
    sideways: Range = (-0.3, 0.3)
    turn: Range = (-0.8, 0.8)
    standing: float | None = None
    single_axis: float = 0.5
    command_interval: Range = (3.0, 6.0)
    averaging: float = 0.2
    suit_clips: bool = True
    cadence: float | None = None
    lift: float | None = None

    terrain: dict[str, float] = dataclasses.field(default_factory=dict)
    curriculum: bool = True
    height_scan: str = "critic"

    randomize: bool = True
    friction: Range = (0.4, 1.2)
    mass: Range = (0.9, 1.1)
    gains: Range = (0.9, 1.1)
    latency: Range = (0.0, 0.01)
    noise: float = 1.0
    push: float = 0.5
    push_interval: Range = (3.0, 8.0)

    def span(self, key: str) -> tuple[float, float]:
        value = getattr(self, key)
        return (value[0], value[1]) if isinstance(value, Sequence) else (value, value)

    @property
    def is_urdf(self) -> bool:
        return self.adapt_urdf and self.model.lower().endswith(".urdf")

    @property
    def standing_share(self) -> float:
        has_zero = all(low <= 0 <= high for low, high in map(self.span, COMMANDS))
        return 0.15 * has_zero if self.standing is None else self.standing

    def per_joint(self, key: str, joints: list[str], defaults: Any) -> np.ndarray:
        values, given = np.array(np.broadcast_to(defaults, len(joints)), float), getattr(self, key)
        for pattern, value in (given if isinstance(given, dict) else {"*": given}).items():
            values[matching(key, pattern, joints)] = value
        return values


def matching(key: str, pattern: str, names: list[str]) -> list[int]:
    if not (found := [i for i, name in enumerate(names) if name == pattern or fnmatch.fnmatchcase(name, pattern)]):
        raise KitError(f"{key}: {pattern!r} matches none of {', '.join(filter(None, names))}")
    return found


def _number(x: Any, least: float = -1e9) -> bool:
    return isinstance(x, int | float) and not isinstance(x, bool) and least <= x <= 1e9


def _range(least: float) -> Callable[[Any], bool]:
    def holds(x: Any) -> bool:
        pair = x if isinstance(x, list | tuple) else (x, x)
        return len(pair) == 2 and all(_number(end, least) for end in pair) and pair[0] <= pair[1]

    return holds


def _per_joint(least: float) -> Callable[[Any], bool]:
    return lambda x: all(_number(each, least) for each in (x.values() if isinstance(x, dict) else [x]))


def _words(x: Any) -> bool:
    return isinstance(x, list | tuple) and all(isinstance(word, str) and word for word in x)


def _terrain(x: Any) -> bool:
    return isinstance(x, dict) and all(kind in TERRAINS and _number(x[kind], 0) and x[kind] <= 1 for kind in x)


_ABOVE_0, _TABLE = math.ulp(0), 'or a table of them such as {"*_knee" = 1.0}'
_KINDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "model": (lambda x: _words([x]) and "\0" not in x, "the path of an MJCF or URDF file"),
    "package": (lambda x: isinstance(x, str) and x.isidentifier(), "the name of a Python package"),
    "control_period physics_step": (lambda x: _number(x, 1e-5) and x <= 1, "seconds, from 0.00001 to 1"),
    "history": (lambda x: type(x) is int and 1 <= x <= MAX_HISTORY, f"a whole number from 1 to {MAX_HISTORY}"),
    "feet": (_words, 'a list of body names, such as ["*_foot"]'),
    "sides": (lambda x: _words(x) and len(set(x)) == len(x) in (0, 2), 'two words, such as ["left", "right"]'),
    "stiffness torque_limit speed_limit action_scale": (_per_joint(_ABOVE_0), f"a number above 0, {_TABLE}"),
    "damping armature": (_per_joint(0), f"a number, 0 or more, {_TABLE}"),
    "default_pose": (_per_joint(-1e9), f"a number, {_TABLE}"),
    "rewards": (lambda x: isinstance(x, dict) and all(map(_number, x.values())), "a table of weights"),
    "forward sideways turn": (_range(-1e3), "a number or [low, high]"),
    "standing single_axis": (lambda x: _number(x, 0) and x <= 1, "a share, from 0 to 1"),
    "cadence": (
        lambda x: _number(x, 0) and (x == 0 or 0.1 <= x <= 10),
        "cycles a second, 0.1 to 10, or 0 for no clock",
    ),
    "lift": (lambda x: _number(x, 1e-3), "metres, 0.001 or more"),
    "terrain": (_terrain, "a table of rough, slope or steps, each from 0 up to 1, such as {steps = 0.08}"),
    "height_scan": (lambda x: x in ("critic", "actor", "none"), '"critic", "actor" or "none"'),
    "randomize adapt_urdf clip_targets suit_clips curriculum": (lambda x: isinstance(x, bool), "true or false"),
    "friction mass gains push_interval command_interval": (_range(_ABOVE_0), "a number or [low, high], above 0"),
    "latency": (_range(0), "seconds, as a number or [low, high]"),
    "noise push averaging": (lambda x: _number(x, 0), "a number, 0 or more"),
}
KINDS = {key: kind for keys, kind in _KINDS.items() for key in keys.split()}


def overlaid(keys: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    keys = {key: x for key, x in keys.items() if not (key == "package" and "model" in overrides)}
    for key, new in overrides.items():
        if isinstance(new, dict) and key in keys:  # its patterns come after those that are there
            old = keys[key] if isinstance(keys[key], dict) else {"*": keys[key]}
            new = {pattern: x for pattern, x in old.items() if pattern not in new} | new
        keys[key] = new
    return keys


def read_description(path: str | None, task: str = "walk", /, **overrides: Any) -> Description:
    """The file's keys, then its table for `task`, then `overrides`. `model` becomes a path from the working folder."""
    keys: dict[str, Any] = {}
    if path is not None:
        try:
            if Path(path).stat().st_size > MAX_BYTES:
                raise ValueError(f"it is over {MAX_BYTES >> 20} MB")
            keys = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise KitError(f"cannot read the description {path} as TOML in UTF-8: {error}") from None
    folder = Path(path).parent if path and "model" not in overrides else Path()
    tables = {name: keys.pop(name, {}) for name in TASKS}
    if not all(isinstance(table, dict) for table in tables.values()):
        raise KitError(f"{', '.join(TASKS)} must be tables, such as [track]")
    for key in WALKING if task == "track" else ():
        if key in tables[task] | overrides:
            raise KitError(f"{key} is for walking on command. Here the clip says where to go")
        keys.pop(key, None)
    if "edition" in overrides:
        if overrides.pop("edition") != 1 or task != "walk":
            raise KitError("edition can only be 1, for the walking task of a run that was saved in format 1")
        task, keys = "edition1", overlaid(EDITION_1, keys)
    keys = overlaid(overlaid(keys, tables[task]), overrides)
    for key, value in keys.items():
        if key not in KINDS:
            near = difflib.get_close_matches(key, KINDS, n=1)
            raise KitError(f"a description has no key {key!r}: " + (f"use {near[0]}" if near else ", ".join(KINDS)))
        holds, wanted = KINDS[key]
        if not holds(value):
            raise KitError(f"{key} is {repr(value)[:200]}: it must be {wanted}")
    if "model" not in keys:
        raise KitError("""name a description with a `model`: --env-kwargs '{"description": "my_robot.toml"}'""")
    if "package" in keys:
        found = importlib.util.find_spec(keys["package"])  # which runs none of it
        if not found or not found.submodule_search_locations:
            raise KitError(f"the model is in a package that is not installed: pip install {keys['package']}")
        folder = Path(next(iter(found.submodule_search_locations)))
    if keys["model"] != HUMANOID:
        keys["model"] = str(folder / keys["model"])
    return Description(**keys)
