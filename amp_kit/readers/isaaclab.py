"""The npz formats, of joint positions and world poses of bodies, Z up, metres, wxyz: Isaac Lab's AMP clips, which
name both, and mjlab's and BeyondMimic's, which need not."""

import io
import zipfile

import numpy as np

from amp_kit.motion import (
    MAX_BYTES,
    SEGMENTS,
    BodyMotion,
    JointMotion,
    field,
    numbers,
    places,
    rate_of,
    rotations,
    strings,
)
from amp_kit.readers.foreign import check_keys
from amp_kit.skeleton import SHIN, THIGH
from ppo_kit.errors import KitError

KEYS = ("fps", "dof_names", "body_names", "dof_positions", "body_positions", "body_rotations")
MJLAB_KEYS = ("joint_pos", "body_pos_w", "body_quat_w")


def read_arrays(content: bytes) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size <= MAX_BYTES:
            with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
                names, wanted = arrays.files, (*KEYS, *MJLAB_KEYS, "joint_names")
                record = {key: np.asarray(arrays[key]) for key in wanted if key in arrays}
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have errors of their own
        raise KitError(f"the npz is cut off, damaged or holds pickled objects ({error})") from None
    if size > MAX_BYTES:
        raise KitError(f"the npz unpacks to more than the limit of {MAX_BYTES >> 20} MB: split the recording")
    if "qpos" in names or "features" in names:
        raise KitError("this is already a motion file: pass it to --motions, or to `preview`")
    layouts = KEYS[1:], MJLAB_KEYS
    check_keys(names, layouts)
    for key in max(layouts, key=lambda keys: sum(key in names for key in keys) / len(keys)):
        field(dict.fromkeys(names), key)
    return record


def read_mjlab(record: dict, fps: float, notes: list[str]) -> JointMotion:
    names = strings(record, "joint_names") if "joint_names" in record else None
    pose = numbers(record, "joint_pos", None, None if names is None else len(names))
    bodies = places(record, "body_pos_w", len(pose))
    quaternions = numbers(record, "body_quat_w", len(pose), bodies.shape[1], 4)
    turn = rotations(quaternions[:, 0], "the root's rotation", scalar_first=True).as_matrix()
    notes.append(
        f"format: mjlab or BeyondMimic, {pose.shape[1]} joints, {len(pose)} frames at {fps:g} fps, Z up, metres"
    )
    return JointMotion(fps, bodies[:, 0], turn, pose, names, quaternions="wxyz", either_order=True, bodies=bodies)


def read_isaaclab(content: bytes, human: bool, notes: list[str], fps: float | None = None) -> BodyMotion | JointMotion:
    record = read_arrays(content)
    fps = rate_of(record, fps)
    if not all(key in record for key in KEYS[1:]):
        return read_mjlab(record, fps, notes)
    bodies, joints = strings(record, "body_names"), strings(record, "dof_names")
    if not bodies:
        raise KitError("`body_names` is empty, but its first body is needed as the root")
    angles = numbers(record, "dof_positions", None, len(joints))
    positions = numbers(record, "body_positions", len(angles), len(bodies), 3)
    quaternions = numbers(record, "body_rotations", len(angles), len(bodies), 4)
    notes.append(f"format: Isaac Lab, {len(joints)} joints, {len(angles)} frames at {fps:g} fps, Z up, metres")

    def turn(body: str) -> np.ndarray:
        return rotations(quaternions[:, bodies.index(body)], f"the rotation of {body}", scalar_first=True).as_matrix()

    def at(body: str) -> np.ndarray:
        return positions[:, bodies.index(body)]

    amp_humanoid = set(SEGMENTS) <= set(bodies)
    if not (human and amp_humanoid):
        return JointMotion(
            fps, positions[:, 0], turn(bodies[0]), angles, joints, exponential=amp_humanoid, quaternions="wxyz"
        )
    # That humanoid's bodies have the frames of ours, so their rotations say all that its exponential maps do.
    leg = np.linalg.norm(np.diff([at("left_thigh"), at("left_shin"), at("left_foot")], axis=0), axis=2).sum(0).mean()
    if leg < 1e-6:
        raise KitError("left_thigh, left_shin and left_foot are at one place in `body_positions`")
    root = (at("left_thigh") + at("right_thigh")) / 2 * (THIGH + SHIN) / leg
    return BodyMotion(fps, root, np.stack([turn(segment) for segment in SEGMENTS], axis=1))
