"""From a motion-capture file to a clip for one model."""

from dataclasses import dataclass, replace
from typing import Any

import mujoco
import numpy as np

from amp_kit.bones import body_motion
from amp_kit.edits import drop_repeats, mirror_qpos, repeat_loop, trim
from amp_kit.motion import JointMotion, frame_rate
from amp_kit.orders import settle_joints, settle_quaternions
from amp_kit.preview import find_problems
from amp_kit.readers import locate, read_bytes, read_motion
from amp_kit.readers.bvh import Skeleton
from amp_kit.readers.mimickit import humanoid_motion, is_mimickit_humanoid
from amp_kit.retarget import is_humanoid, retarget
from amp_kit.robot import map_joints
from ppo_kit.errors import KitError


@dataclass(frozen=True)
class Conversion:
    fps: float
    qpos: np.ndarray  # (T, nq)
    loops: bool
    notes: list[str]  # what was detected, what was changed and what error remains, for people
    errors: dict[str, float]  # of a retargeting, as `retarget` gives them


def convert_motion(
    source: str,
    model: mujoco.MjModel,
    mapping: dict[str, Any] | None = None,
    start: float = 0.0,
    end: float | None = None,
    mirror: bool = False,
    up: str | None = None,
    fps: float | None = None,
    quaternions: str | None = None,
    joint_order: str | None = None,
    as_human: bool = False,
    loop: bool = False,
    speed_limits: dict[int, float] | None = None,
) -> Conversion:
    """Reads a file or `deepmimic:NAME` and puts it on the model. Raises KitError for whatever is wrong with it."""
    notes: list[str] = []
    errors: dict[str, float] = {}
    human = is_humanoid(model)
    try:
        motion = read_motion(read_bytes(locate(source)), human, notes, fps)
        if fps is not None and frame_rate(fps) != motion.fps:
            raise KitError(f"--fps is for files that do not say their rate, and this one says {motion.fps:g}")
        if loop and not (isinstance(motion, JointMotion) or getattr(motion, "loops", False)):
            raise KitError("--loop is for a robot's joints; this file is retargeted")
        if not human and not isinstance(motion, JointMotion):
            raise KitError(
                "BVH and DeepMimic clips go onto amp_kit:Humanoid2D-v0 or amp_kit:Humanoid3D-v0 only, or Track-v0"
            )
        if isinstance(motion, Skeleton):
            motion = body_motion(motion, mapping or {}, up, notes, as_human)
        elif up or as_human:
            raise KitError("--up is for BVH files, as is --as-human; this format has a fixed up axis and body")
        elif mapping and not isinstance(motion, JointMotion):
            raise KitError("--mapping is not needed for this file, whose joints are fixed")
        elif human and not mapping and isinstance(motion, JointMotion) and is_mimickit_humanoid(motion):
            motion = humanoid_motion(repeat_loop(replace(motion, loops=motion.loops or loop), notes))
        if isinstance(motion, JointMotion):
            motion = settle_joints(drop_repeats(motion, notes), model, mapping or {}, joint_order, notes)
            motion = settle_quaternions(motion, model, mapping or {}, quaternions, notes)
            if loop:  # the part that is kept is the cycle
                motion = repeat_loop(replace(trim(motion, start, end), loops=True), notes)
            else:
                motion = trim(repeat_loop(motion, notes), start, end)
            qpos = map_joints(motion, model, mapping or {}, notes)
        elif quaternions or joint_order:
            raise KitError("--quaternions and --joint-order are for a robot's joints; this file is retargeted")
        else:
            motion = trim(drop_repeats(motion, notes), start, end)
            qpos, errors = retarget(motion, model, notes)
        if mirror:
            qpos = mirror_qpos(model, qpos)
            notes.append("mirrored: left and right are exchanged")
    except KitError as error:
        raise KitError(f"{source}: {error}") from None
    notes += find_problems(model, qpos, motion.fps, speed_limits) or ["no limit violations and no floor penetration"]
    seconds = (len(qpos) - 1) / motion.fps
    speed = np.linalg.norm(np.diff(motion.root[:, :2], axis=0), axis=1).sum() / seconds
    notes.append(f"clip: {len(qpos)} frames at {motion.fps:g} fps, {seconds:.2f} s, mean speed {speed:.2f} m/s")
    return Conversion(motion.fps, qpos, motion.loops, notes, errors)
