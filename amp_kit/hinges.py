"""Fits the angles of one or three hinges to a track of rotations, within limits and without flips.

Euler angles are exact wherever they are within the limits and steady. Around the other frames, Gauss-Newton steps
trade the fit against the hinges' speed. Frames are coupled only to their neighbours, so the cost is linear in time.
"""

import warnings

import numpy as np
from scipy.linalg import solveh_banded
from scipy.ndimage import gaussian_filter1d, maximum_filter1d
from scipy.spatial.transform import Rotation

from amp_kit.geometry import about, inverse

ITERATIONS = 20
SMOOTHING_SECONDS = 0.05  # how long a flip is spread over
SPARE_SPEED = 5.0  # rad/s: a hinge flips if it is this much faster than twice the rotation that it follows
TOP_SPEED = 40.0  # rad/s: anything faster is a glitch in the recording, and is smoothed like a flip


def compose(axes: str, angles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (T, 3, 3) rotation of hinges in series, and their (T, 3, hinge) axes in the parent's frame."""
    rotation, directions = np.broadcast_to(np.eye(3), (len(angles), 3, 3)), []
    for axis, angle in zip(axes, angles.T, strict=True):
        directions.append(rotation[..., "xyz".index(axis)])
        rotation = rotation @ about(axis, angle)
    return rotation, np.stack(directions, axis=-1)


def closed_form(target: np.ndarray, axes: str, limits: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each frame's own best angles: of the equivalent ones, those least outside the limits."""
    if len(axes) == 1:
        i, j = (("xyz".index(axes) + step) % 3 for step in (1, 2))
        weighted = target * weights
        options = np.arctan2(weighted[:, j, i] - weighted[:, i, j], weighted[:, i, i] + weighted[:, j, j])[
            None, :, None
        ]
    else:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about gimbal lock, which the refinement deals with
            angles = Rotation.from_matrix(target).as_euler(axes.upper())
        options = np.stack([angles, np.pi + angles * [1, -1, 1]])
    if not np.isfinite(limits).all():
        return np.unwrap(options[0], axis=0)
    centre = limits.mean(1)
    options = (options - centre + np.pi) % (2 * np.pi) - np.pi + centre
    excess = np.abs(options - np.clip(options, *limits.T)).sum(2)
    return options[excess.argmin(0), np.arange(len(target))]


def newton_step(
    angles: np.ndarray, target: np.ndarray, axes: str, limits: np.ndarray, weights: np.ndarray, drag: np.ndarray
) -> np.ndarray:
    """Lowers sum(weights * |column - target's column|^2) + sum(drag * |change to the next frame|^2)."""
    frames, hinges = angles.shape
    rotation, directions = compose(axes, angles)
    torque = np.cross(rotation, target, axis=1) @ weights
    pull = np.pad(drag[:, None] * np.diff(angles, axis=0), ((1, 1), (0, 0)))
    descent = np.einsum("tij,ti->tj", directions, torque) + np.diff(pull, axis=0)
    curvature = inverse(directions) @ (weights.sum() * np.eye(3) - rotation * weights @ inverse(rotation)) @ directions
    held = ((angles <= limits[:, 0]) & (descent < 0)) | ((angles >= limits[:, 1]) & (descent > 0))

    bands = np.zeros((hinges + 1, frames, hinges))  # the diagonal, and those below it
    for band in range(hinges):
        bands[band, :, : hinges - band] = np.diagonal(curvature, -band, 1, 2)
    bands[0] += (np.r_[drag, 0] + np.r_[0, drag])[:, None] + 0.03 + 1e9 * held
    bands[hinges, :-1] = -drag[:, None]
    step = solveh_banded(bands.reshape(hinges + 1, -1), descent.ravel(), lower=True).reshape(frames, hinges)
    return np.clip(angles + np.clip(step, -0.5, 0.5), *limits.T)


def fit_hinges(target: np.ndarray, axes: str, limits: np.ndarray, fps: float, weights: np.ndarray) -> np.ndarray:
    """The (T, hinge) angles that follow (T, 3, 3) rotations. `weights` says how much each of their columns matters."""
    free = closed_form(target, axes, limits, weights)
    angles = np.clip(free, *limits.T)
    allowed = 2 * np.linalg.norm(np.diff(target, axis=0), axis=(1, 2)) / np.sqrt(2) + SPARE_SPEED / fps
    allowed = np.minimum(allowed, TOP_SPEED / fps)
    reach = 2 * round(0.15 * fps) + 1

    def flips() -> np.ndarray:
        return np.r_[np.abs(np.diff(angles, axis=0)).max(1) > allowed, False]

    flipped = flips()
    troubled = np.flatnonzero(maximum_filter1d(flipped | (angles != free).any(1), 3 * reach))
    for _ in range(ITERATIONS if len(troubled) else 0):
        flipped |= flips()
        near = gaussian_filter1d(maximum_filter1d(flipped, reach).astype(float), reach / 6)
        drag = (SMOOTHING_SECONDS * fps) ** 2 * near[troubled[:-1]] * (np.diff(troubled) == 1)
        before = angles[troubled]
        angles[troubled] = newton_step(before, target[troubled], axes, limits, weights, drag)
        if np.abs(angles[troubled] - before).max() < 1e-3:
            break
    return angles
