"""Pose error: how near a motion is to a clip, without a discriminator.

It is the mean distance between root-relative body positions, heading removed, after dynamic time warping (Peng et al.
2021). The warp is limited to between half and double speed, since without a limit a frozen pose would score 0.
"""

import mujoco
import numpy as np
from scipy.spatial.distance import cdist

from amp_kit.geometry import about, facing
from amp_kit.models import robot_root
from ppo_kit.errors import KitError


def body_positions(model: mujoco.MjModel, qpos: np.ndarray) -> np.ndarray:
    """(T, body, 3): the robot's root and all below it, relative to it and its heading."""
    data, root = mujoco.MjData(model), robot_root(model)
    bodies = np.flatnonzero((model.body_rootid == model.body_rootid[root]) & (np.arange(model.nbody) >= root))
    mujoco.mj_kinematics(model, data)
    rest = data.xmat[root].reshape(3, 3).copy()
    positions, turns = np.empty((len(qpos), len(bodies), 3)), np.empty((len(qpos), 3, 3))
    for frame, pose in enumerate(qpos):
        data.qpos[:] = pose
        mujoco.mj_kinematics(model, data)
        positions[frame], turns[frame] = data.xpos[bodies] - data.xpos[root], data.xmat[root].reshape(3, 3)
    return positions @ about("z", np.angle(facing(turns @ rest.T)))


def warped_distance(window: np.ndarray, clip: np.ndarray) -> float:
    """The least mean distance over the window's frames, starting and ending anywhere in the clip.

    From one frame of the window to the next, the clip advances by 1 or 2 frames, or waits, but not twice in a row.
    """
    costs = sum(cdist(window[:, body], clip[:, body]) for body in range(window.shape[1])) / window.shape[1]
    advanced, waited = np.zeros(len(clip)), np.full(len(clip), np.inf)
    before = np.full(len(clip) + 2, np.inf)
    for frame, cost in enumerate(np.asarray(costs)):
        before[2:] = np.minimum(advanced, waited)
        if frame:
            advanced, waited = np.minimum(before[1:-1], before[:-2]), advanced
        advanced, waited = advanced + cost, waited + cost
    return float(np.minimum(advanced, waited).min() / len(window))


def pose_error(model: mujoco.MjModel, qpos: np.ndarray, clips: list[np.ndarray], fps: float) -> float:
    """In metres: the mean, over one-second windows of `qpos`, of each window's distance to the nearest of the clips.

    All arrays are (T, nq) at `fps`. Windows shrink to fit a shorter motion or clip, and the last ends with the motion.
    """
    if not clips or min(len(array) for array in (qpos, *clips)) == 0:
        raise KitError("the pose error needs a motion and at least one clip, none of them empty")
    motion, references = body_positions(model, qpos), [body_positions(model, clip) for clip in clips]
    size = max(1, min(round(fps), len(motion), *map(len, references)))
    starts = np.linspace(0, len(motion) - size, -(-len(motion) // size)).round().astype(int)
    return float(np.mean([min(warped_distance(motion[i : i + size], clip) for clip in references) for i in starts]))


def swing(model: mujoco.MjModel, qpos: np.ndarray) -> float:
    """In metres: how far the bodies stray from their mean places about the root. A shuffle has little of a walk's."""
    return float(np.linalg.norm(body_positions(model, qpos).std(axis=0), axis=-1).mean())
