"""Turns a BVH skeleton of any proportions, unit, axes and rest pose into the rotations of the humanoid's segments.

Limbs follow the bones' directions, so a rest pose with splayed legs or raised arms does no harm. The pelvis, torso,
head and feet follow their joints' rotations, measured from a pose in which the skeleton stands upright.
"""

import re
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from amp_kit.geometry import about, angle_between, frame, inverse, twist, unit
from amp_kit.joint_names import ROLES, find_joints
from amp_kit.motion import SEGMENTS, BodyMotion
from amp_kit.readers.bvh import Skeleton
from amp_kit.skeleton import SHIN, SIDES, THIGH
from ppo_kit.errors import KitError

Points = dict[str, np.ndarray]  # by role
CHAINS = {("hip", "knee", "ankle"): ("thigh", "shin"), ("shoulder", "elbow", "wrist"): ("upper_arm", "lower_arm")}
UNITS = {"metres": 1.0, "decimetres": 0.1, "CMU units": 0.056444, "inches": 0.0254, "centimetres": 0.01, "mm": 0.001}
UP_AXES = {
    prefix + name: sign * np.eye(3)[i] for i, name in enumerate("xyz") for prefix, sign in (("", 1), ("neg-", -1))
}


def middle(at: Points, part: str) -> np.ndarray:
    return (at[f"left_{part}"] + at[f"right_{part}"]) / 2


def nearest_axis(vector: np.ndarray) -> str:
    return max(UP_AXES, key=lambda name: UP_AXES[name] @ vector)


def identify(skeleton: Skeleton, mapping: dict[str, Any], notes: list[str]) -> dict[str, int]:
    """The joint of each role. The pelvis is where the legs meet, and the torso where the arms do."""
    names = [joint.name for joint in skeleton.joints]
    index = find_joints(names, mapping, notes)
    for side in SIDES:
        for upper, lower in (pair for parts in CHAINS for pair in pairwise(f"{side}_{part}" for part in parts)):
            if index[upper] not in skeleton.chain(index[lower])[:-1]:
                raise KitError(f"{names[index[lower]]} ({lower}) is not below {names[index[upper]]} ({upper})")
    for segment, part in (("pelvis", "hip"), ("torso", "shoulder")):
        left, right = index[f"left_{part}"], index[f"right_{part}"]
        shared = set(skeleton.chain(left)) & set(skeleton.chain(right))
        if not shared or shared & {left, right}:
            raise KitError(f"{names[left]} and {names[right]} must branch from one joint to be the two {part}s")
        index[segment] = max(shared)
    return {"head": index["torso"]} | index


def count_leading_poses(at: Points, leg: float) -> int:
    """The frames of a T-pose, or another still pose, from which the recording starts with a jump."""
    steps = np.linalg.norm(np.diff([at[role] for role in ROLES], axis=1), axis=2).mean(0) / leg
    first = int((steps > 1e-4).argmax())
    later = steps[first + 1 : first + 11]
    return first + 1 if len(later) and steps[first] > max(0.08, 3 * later.max()) else 0


def find_up(at: Points, rest: Points) -> str:
    """The axis along which the body stands, in motion or at rest. If they differ, the one with the flatter floor."""
    spines = [(middle(pose, "shoulder") - middle(pose, "ankle")).reshape(-1, 3).mean(0) for pose in (at, rest)]
    moving, resting = map(nearest_axis, spines)
    lowest = [np.min([at[role] @ UP_AXES[axis] for role in ROLES], axis=0) for axis in (moving, resting)]
    return resting if 3 * lowest[1].std() < lowest[0].std() else moving


def uprightness(at: Points) -> np.ndarray:
    """1 where both legs are straight and in line with the trunk."""
    trunk = unit(middle(at, "shoulder") - middle(at, "hip"))
    bones = [at[f"{side}_{a}"] - at[f"{side}_{b}"] for side in SIDES for a, b in (("hip", "knee"), ("knee", "ankle"))]
    return np.min([(unit(bone) * trunk).sum(-1) for bone in bones], axis=0)


def on_all_fours(at: Points) -> bool:
    """Whether, for much of the clip, arms and legs point the same way and across the trunk."""
    trunk = unit(middle(at, "shoulder") - middle(at, "hip"))
    legs, arms = unit(middle(at, "ankle") - middle(at, "hip")), unit(middle(at, "wrist") - middle(at, "shoulder"))
    across = np.maximum(np.abs((legs * trunk).sum(1)), np.abs((arms * trunk).sum(1))) < 0.7
    return bool(np.mean(across & ((legs * arms).sum(1) > 0.5)) > 0.4)


def toe_offset(skeleton: Skeleton, ankle: int) -> np.ndarray:
    """The longest bone that starts at an ankle, in its frame; zero if there is none."""
    offsets = [np.asarray(joint.offset) for joint in skeleton.joints if joint.parent == ankle]
    return max([np.zeros(3), *offsets], key=lambda offset: float(offset @ offset))


def untwist(segment: np.ndarray, bearing: np.ndarray, axis: int) -> np.ndarray:
    """Turns a segment about its own Z by a constant, so that its X (0) or Y (1) axis follows a bearing on average."""
    return segment @ about("z", float(np.angle(twist(segment, bearing, axis).mean())))


def limb_rotations(joints: list[np.ndarray], usual_axis: np.ndarray, sign: int) -> tuple[np.ndarray, np.ndarray]:
    """The two segments between three joints. Their Y axis is the one that they bend about; straight, `usual_axis`."""
    upper, lower = unit(joints[0] - joints[1]), unit(joints[1] - joints[2])
    bend = sign * np.cross(upper, lower)
    trust = np.clip((unit(bend) * usual_axis).sum(1) + 0.5, 0, 1)  # none in a joint that is bent backward
    axis = bend * (trust * np.linalg.norm(bend, axis=1))[:, None] + 0.03 * usual_axis
    first = frame(axis, upper)
    return first, frame(first[..., 1], lower)


def level_foot(foot: np.ndarray, ankle: np.ndarray, fps: float) -> np.ndarray:
    """Tilts a foot by a constant so that it lies flat while its ankle is low and still."""
    speed = np.linalg.norm(np.gradient(ankle, axis=0), axis=1) * fps
    planted = (speed < 0.25) & (ankle[:, 2] < np.percentile(ankle[:, 2], 5) + 0.02)
    if planted.sum() < 0.1 * fps:
        return foot
    up = np.median(foot[planted, 2], axis=0)  # the world's Z axis in the foot's frame
    if angle_between(up, np.array([0, 0, 1])) > 0.6 or not up.any():
        return foot
    return foot @ frame(np.array([0, 1, 0]), up)


def body_motion(
    skeleton: Skeleton, mapping: dict[str, Any], up: str | None, notes: list[str], as_human: bool = False
) -> BodyMotion:
    """`up` is a key of UP_AXES, or None to detect it."""
    index = identify(skeleton, mapping, notes)
    placed = dict(zip(index, skeleton.place(list(index.values())), strict=True))
    at, turn = ({role: pair[i] for role, pair in placed.items()} for i in (0, 1))
    lengths = {
        (a, b): np.linalg.norm(at[a] - at[b], axis=1)
        for a, b in [("left_hip", "right_hip"), ("left_shoulder", "left_hip")]
        + [pair for side in SIDES for parts in CHAINS for pair in pairwise(f"{side}_{part}" for part in parts)]
    }
    for (a, b), length in lengths.items():
        if length.min() < 1e-6:
            joints = " and ".join(skeleton.joints[index[role]].name for role in (a, b))
            raise KitError(f"{joints} are at one place in frame {length.argmin()}, so they cannot be {a} and {b}")
    leg = sum(np.median(length) for (_, b), length in lengths.items() if b.endswith(("knee", "ankle"))) / 2
    scale = (THIGH + SHIN) / leg

    if skip := count_leading_poses(at, leg):
        notes.append(f"dropped: {skip} leading frame{'s' * (skip > 1)} of a T-pose")
        at, turn = ({role: array[skip:] for role, array in arrays.items()} for arrays in (at, turn))
    has_tail = any(re.search(r"(^|[\W_])tail[\W_]?\d*$", joint.name[-200:].lower()) for joint in skeleton.joints)
    if (on_all_fours(at) or has_tail) and not as_human:
        raise KitError(
            "this body goes on all fours or has a tail, and an animal's clip would become a crouching human. "
            "Retarget it onto a robot of its own kind, or if it is a person's, add --as-human"
        )
    rest = {role: skeleton.rest(joint) for role, joint in index.items()}
    up_axis = up or find_up(at, rest)
    unit_name = min(UNITS, key=lambda name: abs(np.log(scale / UNITS[name])))
    notes.append(f"up axis: {up_axis}" + ("" if up else " (detected; --up overrides it)"))
    notes.append(f"unit: nearest to {unit_name}; legs of {leg:.4g} are scaled by {scale:.4g} to the humanoid's")

    # The reference is the rest pose if that stands upright, as a T-pose does, and else the most upright frame.
    if upright := uprightness(rest) > 0.85:
        reference, reference_turn = rest, dict.fromkeys(index, np.eye(3))
        spine = middle(rest, "shoulder") - middle(rest, "ankle")
        if angle_between(spine, UP_AXES[nearest_axis(spine)]) < 0.2:
            spine = UP_AXES[nearest_axis(spine)]
    else:
        best = int(uprightness(at).argmax())
        reference, reference_turn = ({role: array[best] for role, array in arrays.items()} for arrays in (at, turn))
        spine = middle(reference, "shoulder") - middle(reference, "ankle")
        notes.append(f"rest pose: not upright, so frame {best + skip} stands in for it")
    standing = frame(reference["left_hip"] - reference["right_hip"], spine)

    def follow(role: str, bone: tuple[str, str] | None = None) -> np.ndarray:
        """The rotation of a segment fixed to a joint. In the reference it stands, or is swung from there to `bone`."""
        start = standing
        if bone:
            swing = Rotation.align_vectors(unit(reference[bone[0]] - reference[bone[1]]), standing[:, 2])[0]
            start = swing.as_matrix() @ standing
        return turn[role] @ (reference_turn[role].T @ start)

    pose = {"pelvis": follow("pelvis"), "torso": follow("torso"), "head": follow("head")}
    for side in SIDES:
        for parts, limbs in CHAINS.items():
            a, b, c = (f"{side}_{part}" for part in parts)
            pair = limb_rotations([at[a], at[b], at[c]], follow(a, (a, b))[..., 1], 1 if "knee" in b else -1)
            pose |= {f"{side}_{limb}": rotation for limb, rotation in zip(limbs, pair, strict=True)}
        pose[f"{side}_foot"] = follow(f"{side}_ankle", (f"{side}_knee", f"{side}_ankle"))

    bearings = {"torso": unit(at["left_shoulder"] - at["right_shoulder"])}
    for side in SIDES:
        toe, foot = toe_offset(skeleton, index[f"{side}_ankle"]), f"{side}_foot"
        bearings[foot] = unit(turn[f"{side}_ankle"] @ toe) if toe.any() else pose[foot][..., 0]
    if not upright:  # the frame that stands in for a rest pose may well be twisted
        for segment, bearing in (bearings | {"head": bearings["torso"]}).items():
            pose[segment] = untwist(pose[segment], bearing, axis=0 if segment.endswith("foot") else 1)

    to_z_up = inverse(frame(np.roll(UP_AXES[up_axis], 1), UP_AXES[up_axis]))
    pose = {segment: to_z_up @ rotation for segment, rotation in pose.items()}
    for side in SIDES:
        pose[f"{side}_foot"] = level_foot(pose[f"{side}_foot"], scale * at[f"{side}_ankle"] @ to_z_up.T, skeleton.fps)
    root = scale * middle(at, "hip") @ to_z_up.T
    poses = np.stack([pose[segment] for segment in SEGMENTS], axis=1)
    return BodyMotion(skeleton.fps, root, poses, np.stack(list(bearings.values()), axis=1) @ to_z_up.T)
