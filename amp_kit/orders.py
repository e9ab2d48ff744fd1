"""Works out what robots' files leave unsaid: the order of unnamed joints, and of a quaternion's numbers.

Each reading is played on the model. One is detected only if a measure clearly favours it and none the other.
"""

from dataclasses import replace
from typing import Any

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from amp_kit.clip import robot_joints
from amp_kit.models import BALL, FREE, robot_root
from amp_kit.motion import JointMotion
from amp_kit.robot import joint_columns, joint_keys, root_joints
from ppo_kit.errors import KitError

SAMPLES = 300  # frames that are played
# A measure is clearly worse when it exceeds the other reading's times the first number, plus the second.
CLEARLY = {
    "joint limits": (5, 0.05),  # radians beyond them, summed over the joints
    "the file's body positions": (3, 0.005),  # metres from the model's
    "uprightness": (1, 0.35),  # radians of tilt
    "the floor": (2, 0.15),  # metres from it to the lowest body
    "the stance foot": (2, 0.1),  # metres a second at which the lowest body slides
}


def measure(motion: JointMotion, model: mujoco.MjModel, mapping: dict[str, Any]) -> dict[str, float]:
    """How badly a reading fits the model, by the measures of CLEARLY."""
    columns = joint_columns(motion, model, mapping, [])
    joints = [joint for joint in columns if model.jnt_type[joint] not in (FREE, BALL)]
    pose = motion.pose[:, [columns[joint] for joint in joints]]
    low, high = np.where(model.jnt_limited[joints, None], model.jnt_range[joints], [-np.inf, np.inf]).T

    data, root = mujoco.MjData(model), robot_root(model)
    mujoco.mj_kinematics(model, data)
    origin, rest = data.xpos[root].copy(), data.xmat[root].reshape(3, 3).copy()
    bodies = np.flatnonzero(model.body_rootid == model.body_rootid[root])

    def place(frame: int) -> np.ndarray:
        data.qpos[model.jnt_qposadr[joints]] = pose[frame]
        mujoco.mj_kinematics(model, data)
        return motion.root[frame] + (data.xpos[bodies] - origin) @ rest @ motion.turn[frame].T

    stride = min(max(1, round(motion.fps / 20)), len(pose) - 1)  # long enough to pass over doubled frames
    frames = np.unique(np.linspace(0, len(pose) - 1 - stride, SAMPLES).astype(int))
    now, later = (np.array([place(frame) for frame in frames + shift]) for shift in (0, stride))
    lowest = np.arange(len(frames)), now[..., 2].argmin(1)
    measures = {
        "joint limits": np.abs(pose - np.clip(pose, low, high)).sum(1).mean(),
        "uprightness": np.arccos(np.clip(motion.turn[:, 2] @ rest[2], -1, 1)).mean(),
        "the floor": np.abs(now[lowest][:, 2]).mean(),
        "the stance foot": np.median(np.linalg.norm((later - now)[lowest], axis=1)) * motion.fps / stride,
    }
    if motion.bodies is not None:  # they have no names, so each is compared with the model's body that fits it best
        tracks = motion.bodies[frames, :SAMPLES].swapaxes(0, 1)
        gaps = [np.linalg.norm(now - track[:, None], axis=2).mean(0).min() for track in tracks]
        measures["the file's body positions"] = np.mean(gaps)
    return measures


def favours(ours: dict[str, float], theirs: dict[str, float]) -> list[str]:
    """The measures by which one reading is clearly the better."""
    return [name for name in ours if theirs[name] > CLEARLY[name][0] * ours[name] + CLEARLY[name][1]]


def misfit(measures: dict[str, float]) -> bool:
    """Whether the joints are further off than a careless retargeting would put them."""
    return measures["joint limits"] > 0.15 or measures.get("the file's body positions", 0) > 0.05


def reread(motion: JointMotion, order: str) -> JointMotion:
    """The motion with its quaternions' numbers taken in this order."""
    if order == motion.quaternions:
        return motion
    stored = Rotation.from_matrix(motion.turn).as_quat(scalar_first=motion.quaternions == "wxyz")
    return replace(motion, turn=Rotation.from_quat(stored, scalar_first=order == "wxyz").as_matrix(), quaternions=order)


def in_isaac_order(motion: JointMotion, model: mujoco.MjModel) -> JointMotion:
    """Names the columns as Isaac Lab orders joints: all that are one link from the root, then two, and so on."""
    depth = np.zeros(model.nbody, int)
    for body in range(1, model.nbody):
        depth[body] = depth[model.body_parentid[body]] + (model.body_jntnum[body] > 0)
    joints = sorted(joint_columns(motion, model, {}, []), key=lambda joint: depth[model.jnt_bodyid[joint]])
    return replace(motion, names=[joint_keys(model)[joint] for joint in joints])


def right_first(model: mujoco.MjModel) -> list[int] | None:
    """A quadruped's joints as Unitree orders them: front right, front left, rear right, rear left, each from the hip
    down. None unless it has four such legs of three."""
    data, root = mujoco.MjData(model), robot_root(model)
    mujoco.mj_kinematics(model, data)
    joints = sorted({*robot_joints(model)} - {*root_joints(model)})
    if len(joints) != 12:
        return None
    legs = np.reshape(joints, (4, 3))
    hips = data.xanchor[legs[:, 0]] @ data.xmat[root].reshape(3, 3)
    is_front, is_left = (hips - hips.mean(0))[:, :2].T > 1e-3
    corners = 2 * ~is_front + is_left
    return legs[corners.argsort()].ravel().tolist() if len(set(corners)) == 4 else None


def settle_joints(
    motion: JointMotion, model: mujoco.MjModel, mapping: dict[str, Any], order: str | None, notes: list[str]
) -> JointMotion:
    """The motion, with names if its columns are not in the model's order. `order` is --joint-order."""
    if order and (mapping or motion.exponential):
        raise KitError("--joint-order goes with neither --mapping nor a file of rotation vectors")
    legs, is_unsaid = right_first(model), not (order or mapping or motion.names)
    if order == "right-first" or (is_unsaid and motion.legs == "right-first"):
        if not legs or motion.pose.shape[1] < len(legs):
            raise KitError("legs in the order FR, FL, RR, RL are for a model with four legs of three joints each")
        notes.append("joints: the first 12 are taken as the legs FR, FL, RR, RL")
        return replace(motion, pose=motion.pose[:, : len(legs)], names=[joint_keys(model)[joint] for joint in legs])
    if is_unsaid and motion.legs == "unknown" and legs and (legs != sorted(legs) or motion.pose.shape[1] > len(legs)):
        raise KitError(
            "a quadruped's legs come in either order, and the wrong one moves much like the right one. For FR, FL, "
            "RR, RL, as in AMP_for_hardware and Unitree's SDK, say --joint-order right-first. Or --joint-order model"
        )
    if order:
        motion = replace(motion, names=None)
        return in_isaac_order(motion, model) if order == "isaac-lab" else motion
    if mapping or motion.names is not None or motion.exponential:
        return motion

    def fit(reading: JointMotion) -> dict[str, float]:
        """By the measures that tell joints apart, whichever way the quaternions are meant."""
        both = [measure(reread(reading, way), model, {}) for way in ("xyzw", "wxyz")]
        return {name: min(m[name] for m in both) for name in both[0] if name.endswith(("limits", "positions"))}

    isaac = in_isaac_order(motion, model)
    ours, theirs = fit(motion), fit(isaac)
    if (reasons := favours(theirs, ours)) and not favours(ours, theirs) and not misfit(theirs):
        notes.append(
            f"warning: the joints' order looks wrong for the model, by {' and '.join(reasons)}, so they are taken in "
            "Isaac Lab's, which fits. Confirm that with --joint-order isaac-lab, or give --joint-order model"
        )
        return isaac
    if misfit(ours) and np.abs(motion.pose).max() < 4 * np.pi:  # beyond that, the check for degrees names the cause
        raise KitError(
            "the joints' order looks wrong, or the clip is for another robot: it does not fit in the model's order. "
            "Try --joint-order isaac-lab, give each joint's column with --mapping, or insist with --joint-order model"
        )
    return motion


def settle_quaternions(
    motion: JointMotion, model: mujoco.MjModel, mapping: dict[str, Any], order: str | None, notes: list[str]
) -> JointMotion:
    """The motion with its root turned as the file means it. `order` is xyzw, wxyz or None to detect."""
    if not (usual := motion.quaternions) or not root_joints(model):
        if order:
            raise KitError("--quaternions is not needed: the file has none, or the model's root does not move")
        return motion
    first = order or usual
    second = "wxyz" if first == "xyzw" else "xyzw"
    ours, theirs = (measure(reread(motion, way), model, mapping) for way in (first, second))
    pro, contra = (", ".join(favours(*pair)) for pair in ((ours, theirs), (theirs, ours)))
    if order or not motion.either_order:
        notes.append(f"quaternions: {first}")
        if contra and not pro and not order:
            raise KitError(f"the quaternions look like {second}, by {contra}. Say which they are, with --quaternions")
        if contra and not pro:
            notes.append(f"warning: the quaternions look like {second}, by {contra}: try --quaternions {second}")
    elif bool(pro) != bool(contra):
        first = first if pro else second
        notes.append(f"quaternions: {first} (detected by {pro or contra}; --quaternions overrides it)")
    else:
        raise KitError(
            "files like this have xyzw or wxyz quaternions, and this motion does not tell which. The wrong order may "
            f"turn the robot round, so say with --quaternions xyzw or --quaternions wxyz. The usual one is {first}"
        )
    return reread(motion, first)
