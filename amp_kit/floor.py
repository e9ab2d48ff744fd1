"""How far a body is above the floor, and the lift that puts the supporting foot on it."""

import mujoco
import numpy as np
from scipy.ndimage import gaussian_filter1d, grey_opening, maximum_filter1d

from amp_kit.models import robot_root
from amp_kit.skeleton import FEET, SHIN, SIDES, THIGH


def solid_geoms(model: mujoco.MjModel) -> list[int]:
    """The robot's geoms that move and collide."""
    collides = (model.geom_contype | model.geom_conaffinity) != 0
    collides[np.r_[model.pair_geom1, model.pair_geom2]] = True
    moves = (model.body_weldid != 0) & (model.body_rootid == model.body_rootid[robot_root(model)])
    return np.flatnonzero(collides & moves[model.geom_bodyid]).tolist()


def find_floor(model: mujoco.MjModel) -> int | None:
    planes = np.flatnonzero(model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE.value)
    return int(planes[0]) if len(planes) else None


def clearances(model: mujoco.MjModel, qpos: np.ndarray, geoms: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Each geom's (T, G) signed distance to the floor plane, and its (T, G, 3) centre."""
    data, floor = mujoco.MjData(model), find_floor(model)
    heights, centres = np.empty((len(qpos), len(geoms))), np.empty((len(qpos), len(geoms), 3))
    for frame, pose in enumerate(qpos):
        data.qpos[:] = pose
        mujoco.mj_kinematics(model, data)
        heights[frame] = [mujoco.mj_geomDistance(model, data, floor, geom, 1e6, None) for geom in geoms]
        centres[frame] = data.geom_xpos[geoms]
    return heights, centres


def planted(centres: np.ndarray, root: np.ndarray, fps: float) -> np.ndarray:
    """(T, G): which geoms are nearly still, compared with the pace of the body."""
    pace = gaussian_filter1d(np.linalg.norm(np.gradient(root[:, :2], axis=0), axis=1), 0.3 * fps, mode="nearest") * fps
    return np.linalg.norm(np.gradient(centres, axis=0), axis=2) * fps < 0.15 + 0.2 * pace[:, None]


def floor_level(heights: np.ndarray, still: np.ndarray, fps: float) -> np.ndarray:
    """The (T,) height of the floor in a recording: the lowest point's while it bears weight, bridged over flights."""
    lowest = heights.min(1)
    window = round(1.5 * fps) | 1  # longer than any jump
    above = lowest - grey_opening(np.pad(lowest, window, mode="reflect"), window)[window:-window]
    resting = (still & (heights < lowest[:, None] + 0.03)).any(1)
    contact = np.flatnonzero((above < 0.01) | (resting & (above < 0.12)))
    level = np.minimum(np.interp(np.arange(len(lowest)), contact, lowest[contact]), lowest)
    return gaussian_filter1d(level, 0.03 * fps, mode="nearest")


def clear_swing_feet(model: mujoco.MjModel, qpos: np.ndarray, root: np.ndarray, fps: float) -> None:
    """Bends a leg of the planar humanoid where its moving foot hangs lower than the planted one.

    People clear the floor partly by rolling the pelvis and swinging the leg outward, and a plane has neither.
    """
    heights, centres = clearances(model, qpos, [model.geom(foot).id for foot in FEET])
    still = planted(centres, root, fps)
    dip = heights[:, ::-1] - heights
    dip = np.where(still[:, ::-1] & ~still & (dip < 0.06), np.maximum(dip - 0.012, 0), 0)
    spread = maximum_filter1d(dip, 2 * round(0.035 * fps) + 1, axis=0)
    for side, lift in zip(SIDES, gaussian_filter1d(spread, 0.035 * fps, axis=0).T, strict=True):
        columns = [model.joint(f"{side}_{joint}").qposadr[0] for joint in ("hip_y", "knee", "ankle_y")]
        frames = np.flatnonzero(lift > 1e-4)
        hip, knee, _ = qpos[frames][:, columns].T
        # The ankle from the hip, as a complex number whose real part points down and whose angle is the hinges'.
        thigh = np.exp(1j * (qpos[frames, model.joint("root_pitch").qposadr[0]] + hip))
        ankle = thigh * (THIGH + SHIN * np.exp(1j * knee)) - lift[frames]
        bent = np.arccos(np.clip((np.abs(ankle) ** 2 - THIGH**2 - SHIN**2) / (2 * THIGH * SHIN), -1, 1))
        swing = np.angle(ankle / (thigh * (THIGH + SHIN * np.exp(1j * bent))))
        qpos[np.ix_(frames, columns)] += np.c_[swing, bent - knee, knee - bent - swing]
        qpos[:, columns] = np.clip(qpos[:, columns], *model.jnt_range[columns].T)  # planar: one column for each joint
