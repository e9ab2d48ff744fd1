"""Isaac Lab's AMP clips: an npz of joint positions and world poses of bodies, Z up, metres, wxyz."""

import io
import zipfile

import numpy as np

from amp_kit.errors import KitError
from amp_kit.motion import MAX_BYTES, SEGMENTS, BodyMotion, JointMotion, field, frame_rate, numbers, rotations, strings
from amp_kit.skeleton import SHIN, THIGH

KEYS = ("fps", "dof_names", "body_names", "dof_positions", "body_positions", "body_rotations")


def read_arrays(content: bytes) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size <= MAX_BYTES:
            with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
                names, record = arrays.files, {key: arrays[key] for key in KEYS if key in arrays}
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have errors of their own
        raise KitError(f"the npz is cut off, damaged or holds pickled objects ({error})") from None
    if size > MAX_BYTES:
        raise KitError(f"the npz unpacks to more than the limit of {MAX_BYTES >> 20} MB: split the recording")
    if "qpos" in names or "features" in names:
        raise KitError("this is already a motion file: pass it to --motions, or to `preview`")
    for key in KEYS:
        field(dict.fromkeys(names), key)
    return record


def read_isaaclab(content: bytes, human: bool, notes: list[str]) -> BodyMotion | JointMotion:
    record = read_arrays(content)
    fps, bodies, joints = frame_rate(record["fps"]), strings(record, "body_names"), strings(record, "dof_names")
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
        return JointMotion(fps, positions[:, 0], turn(bodies[0]), angles, joints, exponential=amp_humanoid)
    # That humanoid's bodies have the frames of ours, so their rotations say all that its exponential maps do.
    leg = np.linalg.norm(np.diff([at("left_thigh"), at("left_shin"), at("left_foot")], axis=0), axis=2).sum(0).mean()
    if leg < 1e-6:
        raise KitError("left_thigh, left_shin and left_foot are at one place in `body_positions`")
    root = (at("left_thigh") + at("right_thigh")) / 2 * (THIGH + SHIN) / leg
    return BodyMotion(fps, root, np.stack([turn(segment) for segment in SEGMENTS], axis=1))
