"""Motion files of every format, written from known humanoid poses, so that a conversion has a known answer."""

import functools
import io
import json
import os
import pickle
from pathlib import Path

import joblib
import mujoco
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from amp_kit import synthetic_walk
from amp_kit.convert import convert_motion
from amp_kit.humanoid import build_model

MODEL, PLANAR = build_model(planar=False), build_model(planar=True)
FPS = 30
BODIES = [MODEL.body(i).name for i in range(1, MODEL.nbody)]
HINGES = [MODEL.joint(i).name for i in range(1, MODEL.njnt)]
Y_UP = Rotation.from_matrix([[0, 1, 0], [0, 0, 1], [1, 0, 0]]).as_matrix()  # and Z forward, as in CMU's files
LIMBS = {"thigh": "UpLeg", "shin": "Leg", "foot": "Foot", "upper_arm": "Arm", "lower_arm": "ForeArm", "hand": "Hand"}
NAMES = {"pelvis": "Hips", "torso": "Spine", "head": "Head"} | {
    f"{side}_{limb}": side.title() + name for side in ("left", "right") for limb, name in LIMBS.items()
}

# A hopping leg with a free root, and joints that no humanoid has.
ROBOT = """<mujoco><compiler angle="radian"/><worldbody><geom type="plane" size="0 0 1"/>
<body name="base" pos="0 0 0.6"><freejoint name="base"/><geom size="0.1"/>
  <body pos="0 0.1 0"><joint name="a" axis="1 0 0" range="-1 1"/><geom name="paw" pos="0 0 -0.5" size="0.05"/></body>
  <body pos="0 -0.1 0"><joint name="b" axis="1 0 0" range="-1 1"/><geom pos="0 0 -0.5" size="0.05"/></body>
  <body pos="-0.1 0 0"><joint name="tail" axis="0 1 0" range="-1 1"/><geom size="0.02"/></body>
</body></worldbody></mujoco>"""


def sample(name):
    """A real file, or a clip in pybullet; skips the test without it."""
    if name.startswith("deepmimic:"):
        pytest.importorskip("pybullet_data")
        return name
    if "MOCAP_SAMPLES" not in os.environ:
        pytest.skip("MOCAP_SAMPLES is not set")
    return str(Path(os.environ["MOCAP_SAMPLES"]) / name)


@functools.cache
def limp():
    """The synthetic walk with one arm raised and the chest turned, so that left differs from right."""
    qpos = synthetic_walk("Humanoid3D-v0")["qpos"][:146:2].copy()
    for joint, angle in {"left_shoulder_x": 0.6, "left_elbow": -0.7, "chest_z": 0.3, "neck_y": 0.2}.items():
        qpos[:, MODEL.joint(joint).qposadr[0]] += angle
    qpos.flags.writeable = False
    return qpos


def hop():
    """A clip for ROBOT."""
    qpos = np.zeros((20, 10))
    qpos[:, 0], qpos[:, 7:] = np.linspace(0, 1, 20), np.linspace([0, 0.1, 0.2], [0.3, 0.5, 0.7], 20)
    qpos[:, 2], qpos[:, 3:7] = 0.56, Rotation.from_rotvec([0, 0.2, 0]).as_quat(scalar_first=True)
    return qpos


def kinematics(qpos, model=MODEL):
    """Each body's (T, 3) positions and (T, 3, 3) rotations."""
    data, positions, turns = mujoco.MjData(model), [], []
    for pose in qpos:
        data.qpos[:] = pose
        mujoco.mj_kinematics(model, data)
        positions.append(data.xpos.copy())
        turns.append(data.xmat.reshape(-1, 3, 3).copy())
    names = [model.body(i).name for i in range(model.nbody)]
    return tuple(dict(zip(names, np.swapaxes(array, 0, 1), strict=True)) for array in (positions, turns))


def parent(body):
    return MODEL.body(MODEL.body(body).parentid[0]).name


def bvh(qpos=None, order="ZXY", unit=0.01, axes=Y_UP, names=NAMES, rest=None, toes=0.0):
    """`rest` gives bodies a world rotation in the rest pose, which changes the offsets but not the motion."""
    positions, turns = kinematics(limp() if qpos is None else qpos)
    rest = {body: np.eye(3) for body in turns} | (rest or {})
    world = {body: axes @ turns[body] @ rest[body].T @ axes.T for body in turns}
    lines, columns = ["HIERARCHY"], [positions["pelvis"] @ axes.T / unit]

    def write(body):
        root = body == "pelvis"
        offset = np.zeros(3) if root else axes @ rest[parent(body)] @ MODEL.body(body).pos / unit
        channels = [f"{axis}position" for axis in "XYZ" * root] + [f"{axis}rotation" for axis in order]
        lines.extend([f"{'ROOT' if root else 'JOINT'} {names[body]}", "{", "OFFSET " + " ".join(map(str, offset))])
        lines.append(f"CHANNELS {len(channels)} {' '.join(channels)}")
        local = world[parent(body)].swapaxes(1, 2) @ world[body]
        columns.append(Rotation.from_matrix(local).as_euler(order, degrees=True, suppress_warnings=True))
        children = [child for child in BODIES if parent(child) == body]
        for child in children:
            write(child)
        end = axes @ rest[body] @ [toes * body.endswith("foot"), 0, 0] / unit
        lines.extend(
            ["}"] if children else ["End Site", "{", "OFFSET " + " ".join(f"{x:g}" for x in end + 0), "}", "}"]
        )

    write("pelvis")
    rows = [" ".join(f"{value:.6f}" for value in row) for row in np.hstack(columns)]
    return "\n".join([*lines, "MOTION", f"Frames: {len(rows)}", "Frame Time: 0.033333", *rows, ""])


def deepmimic(qpos=None, loop="none"):
    positions, turns = kinematics(limp() if qpos is None else qpos)
    x, y, z = positions["pelvis"].T
    columns = [np.r_[np.full(len(x) - 1, 1 / FPS), 0], x, z, -y]
    limbs = [f"{side}_{limb}" for side in ("right", "left") for limb in list(LIMBS)[:5]]
    for body in ("pelvis", "torso", "head", *limbs):
        local = Rotation.from_matrix(turns[parent(body)].swapaxes(1, 2) @ turns[body])
        x, y, z, w = local.as_quat().T
        columns += [-local.as_rotvec()[:, 1]] if body.endswith(("shin", "lower_arm")) else [w, x, z, -y]
    return json.dumps({"Loop": loop, "Frames": np.column_stack(columns).tolist()}, indent=1)


def isaaclab(**changes):
    """With that format's traps: doubled frames, exponential maps, and soles below the floor."""
    qpos = np.repeat(limp(), 2, axis=0)
    positions, turns = kinematics(qpos)
    angles = {}
    for joint in HINGES:
        body = MODEL.body(MODEL.joint(joint).bodyid[0]).name
        vector = Rotation.from_matrix(turns[parent(body)].swapaxes(1, 2) @ turns[body]).as_rotvec()
        angles[joint] = vector[:, "xyz".index(joint[-1]) if joint[-2] == "_" else 1]
    record = {
        "fps": 2 * FPS,
        "dof_names": sorted(angles),
        "dof_positions": np.column_stack([angles[joint] for joint in sorted(angles)]),
        "body_names": BODIES,
        "body_positions": np.stack([positions[body] for body in BODIES], 1) - [0, 0, 0.05],
        "body_rotations": np.stack([Rotation.from_matrix(turns[b]).as_quat(scalar_first=True) for b in BODIES], 1),
    }
    return npz(**record | changes)


def amp_rsl_rl(qpos=None, names=HINGES, **changes):
    """Lists of rows, with the columns reversed."""
    qpos = limp() if qpos is None else qpos
    record = {
        "joints_list": names[::-1],
        "joint_positions": list(qpos[:, :6:-1]),
        "root_position": qpos[:, :3].tolist(),
        "root_quaternion": list(qpos[:, [4, 5, 6, 3]]),
        "fps": np.float64(FPS),
    }
    file = io.BytesIO()
    np.save(file, record | changes)
    return file.getvalue()


def gmr(qpos=None, **changes):
    qpos = limp() if qpos is None else qpos
    record = {"fps": FPS, "root_pos": qpos[:, :3], "root_rot": qpos[:, [4, 5, 6, 3]], "dof_pos": qpos[:, 7:]}
    return pickle.dumps(record | {"local_body_pos": None} | changes)


def dumped(value, **options):
    file = io.BytesIO()
    joblib.dump(value, file, **options)
    return file.getvalue()


def npz(**arrays):
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def by_joblib(qpos=None, **changes):
    return dumped(pickle.loads(gmr(qpos)) | {"dof_names": np.array(HINGES, object)} | changes)


def in_isaac_order(qpos):
    """The joints' columns, level by level of the humanoid's tree."""
    levels = "chest right_hip left_hip neck right_shoulder left_shoulder right_knee left_knee right_elbow left_elbow"
    stems = [*levels.split(), "right_ankle", "left_ankle"]
    return qpos[:, [7 + i for stem in stems for i, hinge in enumerate(HINGES) if hinge.startswith(stem)]]


def legged_lab(qpos=None):
    qpos = limp() if qpos is None else qpos
    ends = np.stack([kinematics(qpos)[0][body] for body in ("left_foot", "right_foot", "left_hand")], 1)
    return gmr(qpos, root_rot=qpos[:, 3:7], dof_pos=in_isaac_order(qpos), loop_mode=0, key_body_pos=ends)


def mjlab(qpos=None, **changes):
    qpos = limp() if qpos is None else qpos
    positions, turns = kinematics(qpos)
    record = {
        "fps": [float(FPS)],
        "joint_pos": qpos[:, 7:],
        "body_pos_w": np.stack([positions[body] for body in BODIES], 1),
        "body_quat_w": np.stack([Rotation.from_matrix(turns[b]).as_quat(scalar_first=True) for b in BODIES], 1),
    }
    return npz(**record | changes)


def mimickit(qpos=None, loop_mode=0):
    """For its own humanoid, whose arms rest outstretched."""
    positions, turns = kinematics(limp() if qpos is None else qpos)
    for body in (body for body in BODIES if body.endswith("arm")):
        turns[body] = turns[body] @ Rotation.from_euler("x", 90 if "right" in body else -90, degrees=True).as_matrix()
    columns = [positions["pelvis"]]
    for body in (body for body in BODIES if not body.endswith("hand")):
        vector = Rotation.from_matrix(turns[parent(body)].swapaxes(1, 2) @ turns[body]).as_rotvec()
        columns.append(vector[:, 1] if body.endswith("shin") else vector[:, 2] if "lower" in body else vector)
    return pickle.dumps({"loop_mode": loop_mode, "fps": FPS, "frames": np.column_stack(columns)})


def table(qpos=None):
    qpos = limp() if qpos is None else qpos
    rows = np.c_[qpos[:, :3], qpos[:, [4, 5, 6, 3]], qpos[:, 7:]]
    return "".join(",".join(f"{value:.6f}" for value in row) + "\n" for row in rows)


# By the name that the report gives each.
WRITERS = {"BVH": bvh, "DeepMimic": deepmimic, "Isaac Lab": isaaclab, "amp-rsl-rl": amp_rsl_rl, "GMR": gmr}
WRITERS |= {"GMR, 28": by_joblib, "legged_lab": legged_lab, "mjlab": mjlab, "MimicKit": mimickit, "CSV": table}


def convert(folder, content, model=MODEL, **options):
    """Converts through a file whose name says nothing of its format."""
    path = folder / "motion.dat"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return convert_motion(str(path), model, **options)
