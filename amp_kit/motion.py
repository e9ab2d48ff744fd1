"""What the readers return, and the checks that they share. Metres, radians, Z up; T frames; rotations are matrices."""

from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from scipy.spatial.transform import Rotation

from amp_kit.loading import MAX_MOTION_BYTES, MAX_MOTION_FPS, MAX_MOTION_FRAMES, QUATERNION_SLACK
from amp_kit.skeleton import SIDES
from ppo_kit.errors import KitError

MAX_BYTES, MAX_FRAMES = MAX_MOTION_BYTES, MAX_MOTION_FRAMES
MAX_VALUE = 1e9  # beyond any length or angle in any unit, and far from overflow

LIMBS = tuple(f"{side}_{limb}" for side in SIDES for limb in ("thigh", "shin", "upper_arm", "lower_arm"))
SEGMENTS = ("pelvis", "torso", "head", *LIMBS, "right_foot", "left_foot")


@dataclass(frozen=True)
class BodyMotion:
    """A human's motion, scaled to the humanoid's legs."""

    fps: float
    root: np.ndarray  # (T, 3), midway between the hip joints
    pose: np.ndarray  # (T, segment, 3, 3), each of SEGMENTS in the world; the identity is standing with arms down
    bearings: np.ndarray | None = None  # (T, 3, 3), if bones give them: to the left shoulder, the right and left toes
    loops: bool = False  # whether the last frame is the first again, further on


@dataclass(frozen=True)
class JointMotion:
    """A robot's motion."""

    fps: float
    root: np.ndarray  # (T, 3)
    turn: np.ndarray  # (T, 3, 3), the root in the world
    pose: np.ndarray  # (T, J), joint positions
    names: list[str] | None  # of the J columns
    exponential: bool = False  # columns NAME_x, NAME_y and NAME_z, or unnamed ones of a body, are a rotation vector
    quaternions: str | None = None  # xyzw or wxyz: how the file's were read to give `turn`
    either_order: bool = False  # files of this layout come with both
    bodies: np.ndarray | None = None  # (T, any, 3), where the file says that some of the robot's bodies are
    loops: bool = False
    legs: str | None = None  # of a quadruped's unnamed columns: "right-first", or "unknown" if files come either way


Motion = TypeVar("Motion", BodyMotion, JointMotion)


def take(motion: Motion, frames: slice) -> Motion:
    """Some of the frames. A slice with a step lowers the frame rate."""
    arrays: dict[str, Any] = {key: x[frames] for key, x in vars(motion).items() if isinstance(x, np.ndarray)}
    return replace(motion, fps=motion.fps / (frames.step or 1), **arrays)


def field(record: dict, key: str) -> Any:
    if key not in record:
        raise KitError(f"`{key}` is missing; the file has {', '.join(map(str, list(record)[:20])) or 'nothing'}")
    return record[key]


def numbers(record: dict, key: str, *shape: int | None) -> np.ndarray:
    """`record[key]` as finite floats of a shape whose first axis is the frames. None stands for any size."""
    value = field(record, key)
    try:
        array = np.asarray(value)
    except (ValueError, OverflowError, MemoryError):
        raise KitError(f"`{key}` has rows of unequal length, or of more than numbers") from None
    if array.dtype.kind not in "fiu":
        raise KitError(f"`{key}` must hold numbers only")
    if array.ndim != len(shape) or any(n not in (None, m) for n, m in zip(shape, array.shape, strict=True)):
        wanted = ", ".join("any" if n is None else str(n) for n in shape)
        raise KitError(f"`{key}` has shape {array.shape}, where ({wanted}) is needed")
    check_length(len(array))
    with np.errstate(invalid="ignore", over="ignore"):
        array = array.astype(float)
    bad = np.argwhere(~(np.abs(array) < MAX_VALUE))
    if len(bad):
        raise KitError(f"`{key}` holds {array[tuple(bad[0])]} at frame {bad[0][0]}, column {bad[0][1]}")
    return array


def strings(record: dict, key: str) -> list[str]:
    """`record[key]` as a list of distinct names."""
    value = field(record, key)
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(value, list | tuple) or not all(isinstance(name, str | bytes) for name in value):
        raise KitError(f"`{key}` must be a list of names")
    names = [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in value]
    if len(set(names)) < len(names):
        raise KitError(f"`{key}` names a joint or body twice: {', '.join(names[:100])}")
    return names


def frame_rate(value: Any) -> float:
    """A plausible rate, made whole where it comes from a rounded frame time such as 0.008333."""
    value = value.item() if isinstance(value, np.ndarray | np.generic) and value.size == 1 else value
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1 <= value <= MAX_MOTION_FPS:
        raise KitError(f"the frame rate is {value!r:.40}: it must be a number from 1 to {MAX_MOTION_FPS:,} per second")
    return float(round(value) if abs(value - round(value)) < 5e-4 * value else value)


def rate_of(record: dict, given: float | None) -> float:
    """The file's frame rate, or else the one given for it."""
    if record.get("fps") is None and given is None:
        raise KitError("the file does not say its frame rate: give --fps (LAFAN1's is 30)")
    return frame_rate(given if record.get("fps") is None else record["fps"])


def places(record: dict, key: str, frames: int) -> np.ndarray:
    """`record[key]` as the (T, bodies, 3) positions of at least one body."""
    array = numbers(record, key, frames, None, 3)
    if not array.size:
        raise KitError(f"`{key}` has no body")
    return array


def check_length(frames: int) -> None:
    if frames < 2:
        raise KitError(f"a clip needs at least 2 frames, and this has {frames}")
    if frames > MAX_FRAMES:
        raise KitError(f"{frames:,} frames are more than the limit of {MAX_FRAMES:,}: split the recording")


def rotations(quaternions: np.ndarray, what: str, scalar_first: bool, slack: float = QUATERNION_SLACK) -> Rotation:
    """(T, 4) quaternions, whose lengths must be within `slack` of 1."""
    length = np.linalg.norm(quaternions, axis=1)
    frame = int(np.abs(length - 1).argmax())
    if abs(length[frame] - 1) > slack:
        raise KitError(f"{what} at frame {frame} is no unit quaternion: its length is {length[frame]:.3g}")
    return Rotation.from_quat(quaternions, scalar_first=scalar_first)
