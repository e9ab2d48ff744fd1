"""Changes to a clip's timing and handedness: doubled frames, loops, trimming and mirroring."""

import math
from dataclasses import replace

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from amp_kit.clip import robot_joints
from amp_kit.motion import JointMotion, Motion, take
from amp_kit.readers.deepmimic import LOOP_SECONDS, close_loop, seam_shares
from amp_kit.twins import MIRROR as MIRROR
from amp_kit.twins import twin_joints
from ppo_kit.errors import KitError


def drop_repeats(motion: Motion, notes: list[str]) -> Motion:
    """Keeps one of each frame in a recording that holds every frame twice, or more often."""
    track = np.c_[motion.root, motion.pose.reshape(len(motion.root), -1)]
    changes = np.flatnonzero(np.abs(np.diff(track, axis=0)).max(1) > 1e-9)
    gaps = np.diff(changes)
    repeats = int(np.gcd.reduce(gaps)) if len(gaps) >= 3 else 1
    if repeats == 1 or np.median(gaps) != repeats or motion.fps / repeats < 10:
        return motion
    notes.append(f"dropped: repeated frames (each is held {repeats} times), which leaves {motion.fps / repeats:g} fps")
    return take(motion, slice(int(changes[0]) % repeats, None, repeats))


def repeat_loop(motion: JointMotion, notes: list[str]) -> JointMotion:
    """A cycle, played end to end if it is short, provided that its ends meet: some tools mark every clip as a loop."""
    times = np.arange(len(motion.root)) / motion.fps
    cycles = math.ceil(LOOP_SECONDS / times[-1] - 0.01)
    if not motion.loops:
        return motion
    turns, track = Rotation.from_matrix(motion.turn), np.c_[motion.root[:, 2], motion.pose]
    if (gap := max(np.abs(track[0] - track[-1]).max(), (turns[0].inv() * turns[-1]).magnitude())) > 0.3:
        notes.append(f"loop: it is said to be one, but its ends are {gap:.2f} apart, so it is played once")
        return replace(motion, loops=False)
    track = track + np.outer(seam_shares(times), track[0] - track[-1])
    turn = close_loop(turns, Rotation.identity(), times).as_matrix()
    cycle, frame = np.divmod(np.arange(cycles * (len(times) - 1) + 1), len(times) - 1)
    path = motion.root[frame, :2] + np.outer(cycle, motion.root[-1, :2] - motion.root[0, :2])
    notes.append(f"loop: a cycle of {times[-1]:.2f} s, played {cycles} times with its seam closed")
    return replace(motion, root=np.c_[path, track[frame, 0]], turn=turn[frame], pose=track[frame, 1:], bodies=None)


def trim(motion: Motion, start: float, end: float | None) -> Motion:
    """The frames from `start` to `end` seconds."""
    times = np.arange(len(motion.root)) / motion.fps
    kept = np.flatnonzero((times >= start - 1e-9) & (times <= (np.inf if end is None else end) + 1e-9))
    if start < 0 or len(kept) < 2:
        span = f"--start {start:g}" + ("" if end is None else f" and --end {end:g}")
        raise KitError(f"with {span}, two frames must remain of a clip that runs from 0 to {times[-1]:.2f} s")
    return replace(take(motion, slice(kept[0], kept[-1] + 1)), loops=motion.loops and len(kept) == len(times))


def mirror_qpos(model: mujoco.MjModel, qpos: np.ndarray) -> np.ndarray:
    """The clip with left and right exchanged. Joints are paired by their places and axes at rest, not by name."""
    joints, mirrored = robot_joints(model), qpos.copy()
    for joint, (twin, sign) in twin_joints(model, joints).items():
        address, other = model.jnt_qposadr[[joint, twin]]
        mirrored[:, address] = model.qpos0[address] + sign * (qpos[:, other] - model.qpos0[other])
    for joint in joints:  # a converted clip holds ball joints at rest
        if model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_FREE.value:
            mirrored[:, model.jnt_qposadr[joint] + np.arange(7)] *= [1, -1, 1, 1, -1, 1, -1]
    return mirrored
