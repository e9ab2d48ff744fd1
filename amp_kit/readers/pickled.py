"""The two pickled robot formats, amp-rsl-rl's npy and GMR's pkl: a dict, Z up, metres, radians, xyzw."""

import io

import numpy as np

from amp_kit.errors import KitError
from amp_kit.motion import JointMotion, field, frame_rate, numbers, rotations, strings
from amp_kit.readers.unpickle import load_plain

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
        raise KitError(f"the npy holds a bare array of shape {shape}, where amp-rsl-rl's holds a dict")
    return file.read()


def read_pickled(content: bytes, notes: list[str]) -> JointMotion:
    record = load_plain(npy_payload(content) if content.startswith(b"\x93NUMPY") else content)
    if not isinstance(record, dict):
        raise KitError(f"the pickle holds a {type(record).__name__}, where amp-rsl-rl's and GMR's hold a dict")
    layout = max(LAYOUTS, key=lambda name: sum(key in record for key in LAYOUTS[name]))
    root_key, turn_key, pose_key, names_key = LAYOUTS[layout]
    names = None if layout == "GMR" and record.get(names_key) is None else strings(record, names_key)
    pose = numbers(record, pose_key, None, None if names is None else len(names))
    root = numbers(record, root_key, len(pose), 3)
    turn = rotations(numbers(record, turn_key, len(pose), 4), f"`{turn_key}`", scalar_first=False)
    fps = frame_rate(field(record, "fps"))
    notes.append(f"format: {layout}, {pose.shape[1]} joints, {len(pose)} frames at {fps:g} fps, Z up, metres, xyzw")
    return JointMotion(fps, root, turn.as_matrix(), pose, names)
