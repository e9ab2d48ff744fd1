"""BVH: a tree of joints, then one line of channel values per frame. Every message gives the line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from scipy.spatial.transform import Rotation

from amp_kit.motion import MAX_VALUE, check_length, frame_rate
from ppo_kit.errors import KitError

MAX_JOINTS = 1000
CHANNELS = [axis + kind for kind in ("position", "rotation") for axis in "xyz"]
Lines = Iterator[tuple[int, str]]


@dataclass
class Joint:
    name: str  # empty for an End Site
    parent: int  # -1 for a root
    offset: np.ndarray | None = None
    channels: dict[str, int] = field(default_factory=dict)  # each channel's column, in the file's order


@dataclass(frozen=True)
class Skeleton:
    """A BVH file as it is stored: its own unit and axes, and degrees."""

    fps: float
    joints: list[Joint]
    values: np.ndarray  # (T, channels)

    def chain(self, index: int) -> list[int]:
        """The joints from the root down to this one."""
        chain = []
        while index >= 0:
            chain.append(index)
            index = self.joints[index].parent
        return chain[::-1]

    def rest(self, index: int) -> np.ndarray:
        """Where a joint is when no joint is turned."""
        return np.sum([np.asarray(self.joints[i].offset) for i in self.chain(index)], axis=0)

    def place(self, wanted: list[int]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Forward kinematics: the (T, 3) positions and (T, 3, 3) rotations of the wanted joints."""
        frames = len(self.values)
        placed = {-1: (np.zeros((frames, 3)), np.tile(np.eye(3), (frames, 1, 1)))}
        needed = {i for index in wanted for i in self.chain(index)}
        last_child = {self.joints[i].parent: i for i in sorted(needed)}
        for index in sorted(needed):
            joint = self.joints[index]
            position, rotation = placed[joint.parent]
            if last_child[joint.parent] == index and joint.parent not in wanted:
                del placed[joint.parent]
            offset = np.tile(np.asarray(joint.offset), (frames, 1))
            turns = {}
            for channel, column in joint.channels.items():
                if channel.endswith("position"):
                    offset[:, "xyz".index(channel[0])] = self.values[:, column]
                else:
                    turns[channel[0].upper()] = column
            position = position + np.einsum("tij,tj->ti", rotation, offset)
            if turns:
                angles = self.values[:, list(turns.values())]
                rotation = rotation @ Rotation.from_euler("".join(turns), angles, degrees=True).as_matrix()
            placed[index] = position, rotation
        return [placed[index] for index in wanted]


def floats(words: list[str], line: int) -> list[float]:
    try:
        return [float(word) for word in words]
    except ValueError as error:
        word = str(error).partition(": ")[2][:40]
        hint = ": write decimal points, and separate numbers by spaces" if "," in word else ""
        raise KitError(f"line {line}: {word} is not a number{hint}") from None


def statements(lines: Lines) -> Lines:
    """The header's statements, one at a time, even where braces share a line with them."""
    line = 0
    for line, text in lines:
        yield from ((line, part.strip()) for part in re.split(r"([{}])", text) if part.strip())
    raise KitError(f"line {line}: the file ends before its frames begin; it is cut off")


def read_hierarchy(header: Lines) -> list[Joint]:
    while "hierarchy" not in next(header)[1].lower():
        pass
    joints: list[Joint] = []
    current, columns = -1, 0
    while True:
        line, text = next(header)
        keyword, *words = text.lower().split()
        if keyword == "motion" and current < 0 and joints:
            return joints
        if keyword in (("root",) if current < 0 else ("joint", "end")) and words:
            if len(joints) == MAX_JOINTS:
                raise KitError(f"line {line}: the skeleton has more than {MAX_JOINTS} joints")
            joints.append(Joint("" if keyword == "end" else text.split(None, 1)[1], current))
            current = len(joints) - 1
            if next(header)[1] != "{":
                raise KitError(f"line {line}: a {{ must follow {text[:60]!r}")
        elif current < 0:
            raise KitError(f"line {line}: found {text[:60]!r} where ROOT or MOTION belongs")
        elif keyword == "offset":
            joints[current].offset = offset = np.array(floats(words, line))
            if len(words) != 3 or not (np.abs(offset) < MAX_VALUE).all():
                raise KitError(f"line {line}: an OFFSET is three finite numbers, not {text[:60]!r}")
        elif keyword == "channels" and not joints[current].channels:
            names = words[1:]
            if words[:1] != [str(len(names))] or len(set(names) & set(CHANNELS)) != len(names):
                raise KitError(
                    f"line {line}: CHANNELS takes a count and as many of {', '.join(CHANNELS)}: {text[:100]!r}"
                )
            joints[current].channels = {name: columns + i for i, name in enumerate(names)}
            columns += len(names)
        elif keyword == "}" and joints[current].offset is not None:
            current = joints[current].parent
        else:
            name = joints[current].name or "an End Site"
            raise KitError(f"line {line}: found {text[:60]!r} in {name}, which needs OFFSET, CHANNELS, children and }}")


def read_setting(header: Lines, label: str) -> tuple[int, float]:
    line, text = next(header)
    key, _, value = text.partition(":")
    if key.lower().split() != label.lower().split():
        raise KitError(f"line {line}: found {text[:60]!r} where `{label}:` belongs")
    return line, floats([value.strip()], line)[0]


def read_bvh(text: str, notes: list[str]) -> Skeleton:
    lines = ((i, line) for i, line in enumerate(text.splitlines(), 1) if line.strip())
    header = statements(lines)
    joints = read_hierarchy(header)
    owners = [f"{joint.name} {channel}" for joint in joints for channel in joint.channels]
    columns = [column for joint in joints for column in joint.channels.values()]
    count_line, count = read_setting(header, "Frames")
    line, seconds = read_setting(header, "Frame Time")
    try:
        fps = frame_rate(1 / seconds if seconds else 0)
    except KitError as error:
        raise KitError(f"line {line}: Frame Time is {seconds} s, so {error}") from None

    rows = list(lines)
    if len(rows) > 1:
        check_length(len(rows))
    values = []
    for line, row in rows:
        value = np.array(floats(row.split(), line))
        if len(value) != len(columns):
            cause = "; the file is cut off" if line == rows[-1][0] and len(value) < len(columns) else ""
            raise KitError(f"line {line}: {len(value)} values for the skeleton's {len(columns)} channels{cause}")
        if not (finite := np.abs(value) < MAX_VALUE).all():
            column = int(finite.argmin())
            raise KitError(f"line {line}: {owners[columns.index(column)]} is {value[column]}")
        values.append(value)
    if len(rows) != count:
        raise KitError(
            f"line {count_line}: `Frames:` says {count:.10g}, but {len(rows)} follow, ending at line {line}; "
            "the file is cut off, or the count is wrong"
        )
    check_length(len(rows))
    notes.append(f"format: BVH, {sum(bool(j.name) for j in joints)} joints, {len(rows)} frames at {fps:g} fps")
    return Skeleton(fps, joints, np.array(values))
