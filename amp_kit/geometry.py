"""Vector and heading helpers on arrays whose first axis is the frames."""

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.transform import Rotation


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def frame(left: np.ndarray, up: np.ndarray) -> np.ndarray:
    """The rotation whose Z axis is `up` and whose Y axis is as near to `left` as that allows."""
    up = unit(up)
    forward = unit(np.cross(left, up) + 1e-9 * np.cross([0.36, 0.48, 0.8], up))  # defined even if they are parallel
    return np.stack([forward, np.cross(up, forward), up], axis=-1)


def inverse(rotation: np.ndarray) -> np.ndarray:
    return rotation.swapaxes(-1, -2)


def about(axis: str, angle: np.ndarray | float) -> np.ndarray:
    """Rotations about "x", "y" or "z"."""
    return Rotation.from_rotvec(np.multiply.outer(angle, np.eye(3)["xyz".index(axis)])).as_matrix()


def angle_between(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.arctan2(np.linalg.norm(np.cross(a, b), axis=-1), (a * b).sum(-1))


def facing(rotation: np.ndarray) -> np.ndarray:
    """The turn about Z as a complex number. It shrinks to 0 upside down, where a heading has no meaning."""
    return (rotation[..., 0, 0] + rotation[..., 1, 1] + 1j * (rotation[..., 1, 0] - rotation[..., 0, 1])) / 2


def twist(rotation: np.ndarray, bearing: np.ndarray, axis: int) -> np.ndarray:
    """The turn about a frame's own Z from its X (0) or Y (1) axis to a bearing, as a complex number."""
    local = np.einsum("tij,ti->tj", rotation, bearing)
    return (local[:, 0] + 1j * local[:, 1]) / 1j**axis


def start_at_origin(root: np.ndarray, turn: np.ndarray, fps: float) -> tuple[np.ndarray, np.ndarray]:
    """The root's path moved to start at the origin heading along +X, and the rotation that does it.

    The heading is the direction of travel over the first two seconds if the body faces roughly that way.
    """
    heading = np.angle(facing(turn[: round(fps)]).mean())
    travel = complex(*(root[: round(2 * fps) + 1][-1] - root[0])[:2])
    if abs(travel) > 0.3 and np.cos(np.angle(travel) - heading) > 0.85:
        heading = np.angle(travel)
    back = about("z", -heading)
    return (root - root[0] * [1, 1, 0]) @ back.T, back


def straighten(root: np.ndarray, turn: np.ndarray, fps: float) -> tuple[np.ndarray, np.ndarray]:
    """The root's path unrolled along +X, and the (T, 3, 3) rotations that take each frame's heading out."""
    back = about("z", -np.angle(gaussian_filter1d(facing(turn), 0.25 * fps, mode="nearest")))
    forward = np.r_[0, np.cumsum((back[1:, 0] * np.diff(root, axis=0)).sum(1))]
    return np.c_[forward, np.zeros(len(root)), root[:, 2]], back
