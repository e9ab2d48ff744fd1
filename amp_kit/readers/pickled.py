"""Pickled robot formats, each a dict, Z up, metres, radians: amp-rsl-rl's npy; GMR's, legged_lab's, MimicKit's pkl."""

import io
from dataclasses import replace

import numpy as np

from amp_kit.motion import JointMotion, numbers, places, rate_of, rotations, strings
from amp_kit.readers.foreign import RESAVE, check_keys
from amp_kit.readers.mimickit import read_mimickit
from amp_kit.readers.unpickle import load_plain
from ppo_kit.errors import KitError

# The keys of the root's position, the root's rotation, the joint positions and the joint names.
LAYOUTS = {
    "amp-rsl-rl": ("root_position", "root_quaternion", "joint_positions", "joints_list"),
    "GMR": ("root_pos", "root_rot", "dof_pos", "dof_names"),
}


def npy_payload(content: bytes) -> bytes:
    """The pickle that follows the header of an npy file of objects."""
    file = io.BytesIO(content)
    try:
        old = np.lib.format.read_magic(file) == (1, 0)
        shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)
    except Exception as error:  # the header goes through Python's tokenizer, which has errors of its own
        raise KitError(f"the npy header is cut off or damaged ({error})") from None
    if not dtype.hasobject:
        raise KitError(f"the npy holds a bare array of shape {shape}, which does not say what it is: {RESAVE}")
    return file.read()


def read_pickled(content: bytes, notes: list[str], fps: float | None = None) -> JointMotion:
    record = load_plain(npy_payload(content) if content.startswith(b"\x93NUMPY") else content)
    if not isinstance(record, dict):
        raise KitError(f"the pickle holds a {type(record).__name__}, which is none of the formats read: {RESAVE}")
    layouts = [["frames", "loop_mode"], *(keys[:3] for keys in LAYOUTS.values())]
    if record and all(isinstance(clip, dict) for clip in record.values()):  # clips by name, as PHC and ASAP save them
        check_keys([*list(record)[:3], *next(iter(record.values()))], layouts)
    check_keys(record, layouts)
    mimickit = "frames" in record and "loop_mode" in record
    motion = read_mimickit(record, notes, fps) if mimickit else read_layout(record, notes, fps)
    return replace(motion, loops=isinstance(record.get("loop_mode"), int) and record["loop_mode"] == 1)


def read_layout(record: dict, notes: list[str], fps: float | None) -> JointMotion:
    layout = max(LAYOUTS, key=lambda name: sum(key in record for key in LAYOUTS[name]))
    root_key, turn_key, pose_key, names_key = LAYOUTS[layout]
    gmr = layout == "GMR"
    lab = gmr and "loop_mode" in record and record.get("key_body_pos") is not None
    if record.get(names_key) is None and "joint_names" in record:
        names_key = "joint_names"
    names = None if gmr and record.get(names_key) is None else strings(record, names_key)
    pose = numbers(record, pose_key, None, None if names is None else len(names))
    root = numbers(record, root_key, len(pose), 3)
    turn = rotations(numbers(record, turn_key, len(pose), 4), f"`{turn_key}`", scalar_first=lab).as_matrix()
    bodies, fps = places(record, "key_body_pos", len(pose)) if lab else None, rate_of(record, fps)
    layout, order = ("legged_lab", "wxyz") if lab else (layout, "xyzw")
    notes.append(f"format: {layout}, {pose.shape[1]} joints, {len(pose)} frames at {fps:g} fps, Z up, metres")
    return JointMotion(fps, root, turn, pose, names, quaternions=order, either_order=gmr, bodies=bodies)
