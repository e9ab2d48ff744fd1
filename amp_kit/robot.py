"""Puts a robot's motion on any MuJoCo model, joint by joint."""

from typing import Any

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from amp_kit.clip import joint_names, robot_joints
from amp_kit.geometry import inverse, start_at_origin, straighten
from amp_kit.hinges import closed_form, fit_hinges
from amp_kit.loading import check_radians
from amp_kit.models import BALL, FREE, HINGE, SLIDE, robot_root
from amp_kit.motion import JointMotion
from amp_kit.retarget import quaternion_track
from ppo_kit.errors import KitError


def root_joints(model: mujoco.MjModel) -> list[int]:
    """The joints of the robot's root if they let it travel: a free joint, or a planar robot's undriven slides."""
    driven = model.actuator_trnid[model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT.value, 0]
    joints = np.setdiff1d(np.flatnonzero(model.jnt_bodyid == robot_root(model)), driven).tolist()
    return joints if any(model.jnt_type[j] in (FREE, SLIDE) for j in joints) else []


def match_columns(motion: JointMotion, names: list[str], mapping: dict[str, Any], notes: list[str]) -> list[int | None]:
    """The file's column for each of the model's joints; None where the mapping holds one still."""
    width = motion.pose.shape[1]
    if unknown := [key for key in mapping if key not in names]:
        raise KitError(f"--mapping has the key {unknown[0]!r}, but the model's joints are {', '.join(names)}")
    if motion.names is None and not mapping:
        if width != len(names):
            raise KitError(
                f"the file has {width} unnamed columns and the model {len(names)} joints below its root "
                f"({', '.join(names)}): give each joint's column number with --mapping"
            )
        notes.append("joints: the file's columns are taken in the model's order (see --joint-order and --mapping)")
        return list(range(width))
    known: dict[Any, int | None] = {None: None, **{i: i for i in range(width)}}
    folded = [name.casefold() for name in motion.names or []]
    known |= {name: folded.index(name.casefold()) for name in names if folded.count(name.casefold()) == 1}
    known |= {name: i for i, name in enumerate(motion.names or [])}
    if missing := [name for name in names if mapping.get(name, name) not in known]:
        has = ", ".join(motion.names[:200]) if motion.names else f"the unnamed columns 0 to {width - 1}"
        raise KitError(
            f"the file has no column for the model's {', '.join(missing)}; it has {has}. "
            "Give each a name, a column number, or null to hold it still, with --mapping"
        )
    columns = [known[mapping.get(name, name)] for name in names]
    unused = [motion.names[i] if motion.names else str(i) for i in range(width) if i not in columns]
    notes.append(f"joints: {sum(column is not None for column in columns)} matched")
    if unused:
        notes.append(f"not used: {', '.join(unused[:200])}")
    return columns


def joint_keys(model: mujoco.MjModel) -> list[str]:
    """What a file or a mapping calls each joint."""
    return [name or f"#{joint}" for joint, name in enumerate(joint_names(model))]


def joint_columns(
    motion: JointMotion, model: mujoco.MjModel, mapping: dict[str, Any], notes: list[str]
) -> dict[int, int]:
    """The file's column for each joint that it moves. Other things in the scene are among them only if named."""
    keys = joint_keys(model)
    named = [joint for joint, key in enumerate(keys) if key in mapping or key in (motion.names or [])]
    joints = sorted({*robot_joints(model), *named} - {*root_joints(model)})
    columns = match_columns(motion, [keys[joint] for joint in joints], mapping, notes)
    return {joint: column for joint, column in zip(joints, columns, strict=True) if column is not None}


def rotation_vectors(motion: JointMotion, model: mujoco.MjModel, columns: dict[int, int]) -> dict[str, list[int]]:
    """The columns of each: those named NAME_x, NAME_y and NAME_z, or without names, those of a body's three hinges."""
    if names := motion.names:
        stems = [name[:-2] for name in names if name.endswith("_x")]
        triples = {s: [names.index(f"{s}_{axis}") for axis in "xyz" if f"{s}_{axis}" in names] for s in stems}
    else:
        triples = {}
        for joint, column in sorted(columns.items(), key=lambda pair: pair[1]):
            if model.jnt_type[joint] == HINGE:
                body = model.body(model.jnt_bodyid[joint])
                triples.setdefault(body.name or f"body {body.id}", []).append(column)
    return {stem: triple for stem, triple in triples.items() if len(triple) == 3}


def unfold_exponential_maps(
    motion: JointMotion, model: mujoco.MjModel, columns: dict[int, int], qpos: np.ndarray
) -> None:
    """Replaces each rotation vector in `qpos` by the angles of the model's hinges for it."""
    for stem, triple in rotation_vectors(motion, model, columns).items():
        joints = [joint for joint, column in columns.items() if column in triple]
        if not joints:
            continue
        directions = model.jnt_axis[joints]
        axes = "".join("xyz"[i] for i in np.abs(directions).argmax(1))
        if len(joints) == 2 or len(set(axes)) < len(axes) or np.abs(directions).max(1).min() < 0.99:
            raise KitError(f"{stem} is a ball joint in the file: the model needs 1 or 3 hinges along X, Y or Z for it")
        signs = np.sign(directions.sum(1))
        limits = np.where(model.jnt_limited[joints, None], model.jnt_range[joints], [-np.pi, np.pi]) * signs[:, None]
        target = Rotation.from_rotvec(motion.pose[:, triple]).as_matrix()
        qpos[:, model.jnt_qposadr[joints]] = signs * fit_hinges(target, axes, np.sort(limits), motion.fps, np.ones(3))


def place_root(motion: JointMotion, model: mujoco.MjModel, joints: list[int], qpos: np.ndarray) -> None:
    """Fills in the root's joints, with the path starting at the origin along +X."""
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    body = robot_root(model)
    rest = data.xmat[body].reshape(3, 3)
    turn = motion.turn @ inverse(rest)
    slides, hinges = ([j for j in joints if model.jnt_type[j] == kind] for kind in (SLIDE, HINGE))
    planar = len(slides) > 0 and np.abs(data.xaxis[slides, 1]).max() < 0.5
    root, back = (straighten if planar else start_at_origin)(motion.root, turn, motion.fps)
    if model.jnt_type[joints[0]] == FREE:
        first = model.jnt_qposadr[joints[0]]
        qpos[:, first : first + 7] = np.c_[root, quaternion_track(back @ motion.turn)]
        return
    qpos[:, model.jnt_qposadr[slides]] += (root - data.xpos[body] * [0, 0, 1]) @ data.xaxis[slides].T
    axes = "".join("xyz"[i] for i in np.abs(data.xaxis[hinges]).argmax(1))
    if len(slides) + len(hinges) < len(joints) or len(set(axes)) != len(axes) or len(axes) == 2:
        raise KitError("the model's root must be a free joint, or slides with one or three hinges along X, Y and Z")
    if hinges:
        angles = closed_form(back @ turn, axes, np.full((len(axes), 2), np.inf), np.ones(3))
        qpos[:, model.jnt_qposadr[hinges]] += angles * np.sign(data.xaxis[hinges].sum(1))


def map_joints(motion: JointMotion, model: mujoco.MjModel, mapping: dict[str, Any], notes: list[str]) -> np.ndarray:
    names, root, columns = joint_keys(model), root_joints(model), joint_columns(motion, model, mapping, notes)
    qpos = np.tile(model.qpos0, (len(motion.pose), 1))
    for joint, column in columns.items():
        if model.jnt_type[joint] in (FREE, BALL):
            raise KitError(f"{names[joint]} is a ball or free joint, which one column cannot drive: map it to null")
        qpos[:, model.jnt_qposadr[joint]] = motion.pose[:, column]
    if motion.exponential and rotation_vectors(motion, model, columns):
        unfold_exponential_maps(motion, model, columns, qpos)
        notes.append("joints: the _x, _y, _z exponential maps were turned into hinge angles")
    for joint in columns:
        if model.jnt_type[joint] == HINGE and model.jnt_limited[joint]:
            check_radians(names[joint], qpos[:, model.jnt_qposadr[joint]], *model.jnt_range[joint])
    if root:
        place_root(motion, model, root, qpos)
        data = mujoco.MjData(model)
        mujoco.mj_kinematics(model, data)
        if (motion.turn[:, 2] @ data.xmat[robot_root(model), 6:]).mean() < 0:
            notes.append("warning: the root is mostly upside down: is the file Z up, and is --quaternions right?")
    else:
        notes.append("root: the model is fixed to the world, so the file's root is not used")
    return qpos
