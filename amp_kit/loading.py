"""Reads a motion file, checks it, and fits it to a model: its joints' order, and its steps."""

import math
import warnings
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.spatial.transform import Rotation, Slerp

from amp_kit.models import BALL, FREE, HINGE, QPOS_WIDTH, robot_root
from ppo_kit.errors import KitError

KEYS = ["fps", "qpos", "joint_names", "loops", "features", "feature_names"]
MAX_MOTION_BYTES, MAX_MOTION_FRAMES = 2**30, 1_000_000  # in one file; nine hours at 30 frames a second
MAX_MOTION_FPS, QUATERNION_SLACK = 10_000, 0.2  # the slack is in length: Gymnasium's own resets are 0.1 off


def default_motion(env: Any) -> tuple[str, dict[str, Any]]:
    """A name and a clip for when there are no --motions: what the env's `default_motion()` gives, as a file's keys."""
    if not hasattr(env.unwrapped, "default_motion"):
        raise KitError("This env has no clip of its own. Give --motions FILE.npz.")
    return "(the env's own clip)", env.unwrapped.default_motion()


def read_motion(path: str) -> dict[str, np.ndarray]:
    """The arrays of a motion file. Pickles are refused, so nothing in it can run."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_MOTION_BYTES:
                raise KitError(f"{path} holds more than {MAX_MOTION_BYTES >> 30} GB. Cut it into clips.")
        with np.load(path, allow_pickle=False) as file:
            return {key: file[key] for key in KEYS if key in file}
    except KitError:
        raise
    except Exception as error:
        raise KitError(
            f"{path} is not a readable .npz of plain arrays ({error}). "
            "`python -m amp_kit convert` makes one from other formats."
        ) from None


def check_frames(name: str, clip: dict[str, Any], key: str, dt: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A clip's frames, their times, and the times of the env's steps along it."""
    if key not in clip or "fps" not in clip:
        raise KitError(f"{name} needs 'fps' and '{key}'. `python -m amp_kit convert` reads other layouts.")
    frames, fps = np.asarray(clip[key]), np.ravel(clip["fps"])
    if fps.shape != (1,) or fps.dtype.kind not in "fiu" or not 1 <= fps[0] <= MAX_MOTION_FPS:
        raise KitError(f"{name}: fps is {clip['fps']}. Give frames a second, from 1 to {MAX_MOTION_FPS:,}.")
    if frames.ndim != 2 or frames.dtype.kind not in "fiu":
        raise KitError(f"{name}: '{key}' is {frames.dtype} {frames.shape}, not one row of numbers a frame.")
    if len(bad := np.argwhere(~np.isfinite(frames))):
        frame, column = bad[0]
        raise KitError(f"{name}: '{key}' is {frames[frame, column]} at frame {frame}, column {column}.")
    steps = math.floor((len(frames) - 1) / float(fps[0]) / dt + 1e-6) + 1
    if not 3 <= steps <= MAX_MOTION_FRAMES:
        raise KitError(f"{name} lasts {steps} of the env's steps. A clip needs 3 to {MAX_MOTION_FRAMES:,}.")
    times = np.arange(len(frames)) / float(fps[0])
    return frames.astype(float), times, np.minimum(np.arange(steps) * dt, times[-1])


def in_model_order(name: str, qpos: np.ndarray, joint_names: Any, model: Any) -> np.ndarray:
    """Sort a clip's columns into the model's order. The names may leave out a leading free joint."""
    ours = [model.joint(j).name for j in range(model.njnt)]
    theirs = ours if joint_names is None else np.ravel(joint_names).astype(str).tolist()
    if model.jnt_type[0] == FREE and ours[0] not in theirs and len(theirs) < len(ours):
        theirs = [ours[0], *theirs]
    if theirs != ours and (sorted(theirs) != sorted(ours) or len(set(theirs)) < len(theirs)):
        missing, extra = [j for j in ours if j not in theirs], [j for j in theirs if j not in ours]
        raise KitError(
            f"{name} must name each joint of the model once. It lacks {missing} and has {extra} besides. "
            "Convert it for this --env-id."
        )
    if qpos.shape[1] != model.nq:
        raise KitError(f"{name} has {qpos.shape[1]} columns of qpos, but the model has {model.nq}.")
    if theirs == ours:
        return qpos
    widths = [QPOS_WIDTH[model.jnt_type[ours.index(joint)]] for joint in theirs]
    columns = dict(zip(theirs, np.split(qpos, np.cumsum(widths)[:-1], axis=1), strict=True))
    return np.hstack([columns[joint] for joint in ours])


def looks_like_xyzw(root: np.ndarray, times: np.ndarray) -> bool:
    """Whether a free joint's (T, 7) is more upright, and faces more where it goes, with the scalar read last."""
    velocity = np.gradient(root[:, :3], times, axis=0)
    travel = velocity / np.maximum(np.linalg.norm(velocity, axis=1, keepdims=True), 0.3)

    def sense(scalar_first: bool) -> float:
        rotation = Rotation.from_quat(root[:, 3:], scalar_first=scalar_first)
        upright, forward = rotation.apply([0, 0, 1])[:, 2], (rotation.apply([1, 0, 0]) * travel).sum(1)
        return np.mean(upright + forward + 0.6 * np.cos(rotation.magnitude() / 2))

    return sense(scalar_first=False) > sense(scalar_first=True) + 0.5


def check_radians(joint: str, angles: np.ndarray, low: float, high: float) -> float:
    """The angle that is farthest from the middle of a hinge's range."""
    worst = angles.flat[np.abs(angles - (low + high) / 2).argmax()]
    if not low - math.pi <= worst <= high + math.pi:
        raise KitError(f"{joint} reaches {worst:.1f}, which cannot be radians. Is the clip in degrees?")
    return worst


def fit_qpos(name: str, clip: dict[str, Any], model: Any, dt: float) -> np.ndarray:
    """Check a clip against the model, and give its qpos in the model's order, one row for each step of the env."""
    qpos, times, steps = check_frames(name, clip, "qpos", dt)
    qpos, columns = in_model_order(name, qpos, clip.get("joint_names"), model), []
    for j, values in enumerate(np.split(qpos, model.jnt_qposadr[1:], axis=1)):
        joint, kind = f"{name}: joint '{model.joint(j).name or j}'", model.jnt_type[j]
        if kind == HINGE and model.jnt_limited[j]:
            low, high = model.jnt_range[j]
            worst = check_radians(joint, values, low, high)
            if not low - 0.3 <= worst <= high + 0.3:
                warnings.warn(f"{joint} reaches {worst:.2f}, outside its range {low:.2f} to {high:.2f}.", stacklevel=1)
        elif kind == HINGE:
            values = np.unwrap(values, axis=0)  # a wheel that passes pi has not jumped
        if kind != BALL:
            columns.append(make_interp_spline(times, values[:, :3], k=1)(steps))
        if kind in (FREE, BALL):
            lengths = np.linalg.norm(values[:, -4:], axis=1)
            if len(bad := np.flatnonzero(np.abs(lengths - 1) > QUATERNION_SLACK)):
                frame = bad[0]
                raise KitError(
                    f"{joint} needs a unit quaternion, but its length is {lengths[frame]:.2f} at frame {frame}."
                )
            if kind == FREE and model.jnt_bodyid[j] == robot_root(model) and looks_like_xyzw(values, times):
                warnings.warn(f"{joint} has quaternions that look like xyzw. MuJoCo's order is wxyz.", stacklevel=1)
            rotations = Slerp(times, Rotation.from_quat(values[:, -4:], scalar_first=True))(steps)
            columns.append(rotations.as_quat(canonical=True, scalar_first=True))
    return np.hstack(columns)


def load_motion(path: str, model: Any, dt: float) -> np.ndarray:
    return fit_qpos(path, read_motion(path), model, dt)


def check_features(
    name: str, clip: dict[str, Any], names: Sequence[str] | None, size: int, dt: float
) -> dict[str, Any]:
    """A clip of features, if it is for an env with these."""
    frames, *_ = check_frames(name, clip, "features", dt)
    if frames.shape[1] != size:
        raise KitError(f"{name} has {frames.shape[1]} features, but the env's 'amp' has {size}.")
    checked = {"fps": clip["fps"], "features": frames}
    if names and (theirs := np.ravel(clip.get("feature_names", names)).astype(str).tolist()) != list(names):
        if sorted(theirs) != sorted(set(names)):
            raise KitError(
                f"{name} must name each of the env's amp_names once. It lacks {sorted({*names} - {*theirs})[:5]}."
            )
        checked["feature_names"] = theirs
    return checked
