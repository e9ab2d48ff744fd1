"""MimicKit's clips: `frames` of root position 3, root rotation vector 3, then the joints in the character's order.

Z up, metres. Where a body has three hinges, their columns are one rotation vector.
"""

import numpy as np
from scipy.spatial.transform import Rotation

from amp_kit.geometry import about
from amp_kit.motion import SEGMENTS, BodyMotion, JointMotion, numbers, rate_of

# Its humanoid has our proportions. Each segment's parent, in the order of the columns.
PARENTS = {
    "torso": "pelvis",
    "head": "torso",
    "right_upper_arm": "torso",
    "right_lower_arm": "right_upper_arm",
    "left_upper_arm": "torso",
    "left_lower_arm": "left_upper_arm",
    "right_thigh": "pelvis",
    "right_shin": "right_thigh",
    "right_foot": "right_shin",
    "left_thigh": "pelvis",
    "left_shin": "left_thigh",
    "left_foot": "left_shin",
}


def read_mimickit(record: dict, notes: list[str], fps: float | None = None) -> JointMotion:
    frames, blank = record["frames"], np.zeros(0, int)
    if isinstance(frames, np.ndarray) and frames.ndim == 2 and frames.dtype.kind == "f" and len(frames):
        blank = 6 + np.flatnonzero(np.isnan(frames[:, 6:]).all(0))  # as the neck is in a published walk
        frames = frames.copy()
        frames[:, blank] = 0
    frames, fps = numbers({"frames": frames}, "frames", None, None), rate_of(record, fps)
    turn = Rotation.from_rotvec(numbers({"frames": frames[:, :6]}, "frames", None, 6)[:, 3:]).as_matrix()
    notes.append(f"format: MimicKit, {frames.shape[1] - 6} joints, {len(frames)} frames at {fps:g} fps, Z up, metres")
    if len(blank):
        notes.append(f"warning: columns {blank[:20].tolist()} of `frames` are NaN throughout, and are held at 0")
    return JointMotion(fps, frames[:, :3], turn, frames[:, 6:], None, exponential=True)


def is_mimickit_humanoid(motion: JointMotion) -> bool:
    return motion.exponential and motion.names is None and motion.pose.shape[1] == 28


def humanoid_motion(motion: JointMotion) -> BodyMotion:
    """A clip of MimicKit's humanoid, which rests in a T-pose and bends its elbows about Z."""
    world, column = {"pelvis": motion.turn}, 0
    for segment, parent in PARENTS.items():
        if segment.endswith(("shin", "lower_arm")):
            turn, width = about("y" if segment.endswith("shin") else "z", motion.pose[:, column]), 1
        else:
            turn, width = Rotation.from_rotvec(motion.pose[:, column : column + 3]).as_matrix(), 3
        world[segment], column = world[parent] @ turn, column + width
    for arm in (segment for segment in world if segment.endswith("arm")):
        world[arm] = world[arm] @ about("x", np.pi / 2 if arm.startswith("left") else -np.pi / 2)
    pose = np.stack([world[segment] for segment in SEGMENTS], axis=1)
    return BodyMotion(motion.fps, motion.root, pose, loops=motion.loops)
