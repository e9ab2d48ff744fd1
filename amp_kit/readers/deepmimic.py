"""DeepMimic's humanoid clips: JSON with 44 numbers a frame, Y up, wxyz, each joint relative to its parent."""

import math

import numpy as np
from scipy.spatial.transform import Rotation, Slerp

from amp_kit.geometry import about, facing
from amp_kit.motion import SEGMENTS, BodyMotion, check_length, field, frame_rate, numbers, rotations
from ppo_kit.errors import KitError

# Each segment's parent and first column. Column 0 is the frame's duration, and 1 to 3 are the root's position.
COLUMNS = {
    "pelvis": (None, 4),
    "torso": ("pelvis", 8),
    "head": ("torso", 12),
    "right_thigh": ("pelvis", 16),
    "right_shin": ("right_thigh", 20),
    "right_foot": ("right_shin", 21),
    "right_upper_arm": ("torso", 25),
    "right_lower_arm": ("right_upper_arm", 29),
    "left_thigh": ("pelvis", 30),
    "left_shin": ("left_thigh", 34),
    "left_foot": ("left_shin", 35),
    "left_upper_arm": ("torso", 39),
    "left_lower_arm": ("left_upper_arm", 43),
}
WIDTH = 44
TO_Z_UP = Rotation.from_euler("x", 90, degrees=True)
SLACK = 0.9  # some of DeepMimic's own quaternions are far from unit length
LOOP_SECONDS = 4.0
SEAM_SECONDS = 0.2  # on each side of a loop's seam, over which the gap between its two ends is closed


def read_frames(record: dict) -> tuple[np.ndarray, bool]:
    """The (T, 44) frames, and whether they loop."""
    rows = field(record, "Frames")
    for index, row in enumerate(rows if isinstance(rows, list) else []):
        if isinstance(row, list) and len(row) != WIDTH:
            raise KitError(f"frame {index} has {len(row)} numbers; only DeepMimic's humanoid, with {WIDTH}, is read")
    loop = record.get("Loop", "none")
    if loop not in ("wrap", "none"):
        raise KitError(f"`Loop` is {loop!r:.40}: it must be wrap or none")
    return numbers(record, "Frames", None, WIDTH), loop == "wrap"


def seam_shares(times: np.ndarray) -> np.ndarray:
    """How much of the gap between a cycle's ends each frame takes: from -1/2 at the start, through 0, to 1/2."""
    width = min(SEAM_SECONDS, times[-1] / 2)
    return (np.clip(1 - (times[-1] - times) / width, 0, 1) - np.clip(1 - times / width, 0, 1)) / 2


def close_loop(turns: Rotation, carry: Rotation, times: np.ndarray) -> Rotation:
    """Bends both ends of a cycle until its last frame is `carry` times its first."""
    gap = (turns[-1].inv() * carry * turns[0]).as_rotvec()
    return turns * Rotation.from_rotvec(seam_shares(times)[:, None] * gap)


def repeat(motion: BodyMotion, carry: np.ndarray, cycles: int) -> BodyMotion:
    """Cycles end to end, each starting where the last stopped and turned by `carry`."""
    roots, poses = [motion.root], [motion.pose]
    for _ in range(cycles - 1):
        roots.append((roots[-1] - roots[-1][0]) @ carry.T + roots[-1][-1])
        poses.append(carry @ poses[-1])
    root, pose = (np.concatenate([parts[0], *(part[1:] for part in parts[1:])]) for parts in (roots, poses))
    return BodyMotion(motion.fps, root, pose, loops=True)


def read_deepmimic(record: dict, notes: list[str]) -> BodyMotion:
    frames, loops = read_frames(record)
    durations = frames[:-1, 0]
    if not (valid := (durations > 1e-4) & (durations <= 1)).all():
        raise KitError(f"frame {valid.argmin()} lasts {durations[valid.argmin()]} s: it must be above 0 and at most 1")
    stored = np.r_[0, np.cumsum(durations)]
    steps = round(stored[-1] / np.median(durations))
    check_length(steps + 1)
    times = np.linspace(0, stored[-1], steps + 1)  # durations may differ from frame to frame
    fps = frame_rate(steps / stored[-1])
    notes.append(f"format: DeepMimic, {len(frames)} frames at {fps:g} fps, Y up, metres")

    root = np.column_stack([np.interp(times, stored, column) for column in TO_Z_UP.apply(frames[:, 1:4]).T])
    world: dict[str, Rotation] = {}
    carry = np.eye(3)
    for segment, (parent, column) in COLUMNS.items():
        if segment.endswith(("shin", "lower_arm")):
            turns = Rotation.from_rotvec(frames[:, column, None] * [0, 0, 1])
        else:
            turns = rotations(frames[:, column : column + 4], f"the rotation of {segment}", True, SLACK)
        turns = Slerp(stored, TO_Z_UP * turns * TO_Z_UP.inv())(times)
        if loops and parent is None:
            first, last = facing(turns[[0, -1]].as_matrix())
            bend = float(np.angle(last * first.conjugate()))
            carry = about("z", bend if abs(bend) > 0.2 else 0.0)  # less is a straight clip's imperfect seam
        if loops:
            turns = close_loop(turns, Rotation.identity() if parent else Rotation.from_matrix(carry), times)
        world[segment] = world[parent] * turns if parent else turns
    motion = BodyMotion(fps, root, np.stack([world[segment].as_matrix() for segment in SEGMENTS], axis=1))
    if not loops:
        return motion
    root[:, 2] -= np.linspace(0, root[-1, 2] - root[0, 2], len(root))
    cycles = math.ceil(LOOP_SECONDS / times[-1] - 0.01)
    notes.append(f"loop: a cycle of {times[-1]:.2f} s, played {cycles} times with its seam closed")
    return repeat(motion, carry, cycles)
