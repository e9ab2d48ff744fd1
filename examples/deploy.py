"""Drives a robot in plain MuJoCo from an exported policy and the robot's MJCF, with nothing else of this project.

    python deploy.py policy.onnx robot.xml --command 0.5 0 0

It does what a real controller does: read the sensors, ask the policy, and hold its targets with a PD loop of its own.
No real robot has run it.
"""

import argparse
import json
import warnings
from collections import deque
from typing import Any

import mujoco
import numpy as np
import onnxruntime


def load_model(path: str, physics_step: float) -> mujoco.MjModel:
    """The robot on a floor, without its actuators: the torques are ours."""
    spec = mujoco.MjSpec.from_file(path)
    if not any(geom.type == mujoco.mjtGeom.mjGEOM_PLANE for geom in spec.geoms):
        spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1], contype=-1, conaffinity=-1)
    model = spec.compile()
    model.opt.timestep = physics_step
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ACTUATION.value
    return model


def drive(policy: str, mjcf: str, command: list[float], seconds: float, physics_step: float) -> dict[str, Any]:
    session = onnxruntime.InferenceSession(policy)
    meta = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    if "joint_names" not in meta or [part["key"] for part in meta["obs_layout"]] != ["policy"]:
        raise SystemExit(f"{policy} is not from amp_kit:Robot-v0 or G1-v0, without wrappers or --actor-obs")
    if not all(low <= x <= high for x, (low, high) in zip(command, meta["command_ranges"], strict=True)):
        warnings.warn(f"the policy was trained only on commands within {meta['command_ranges']}", stacklevel=1)
    kp, kd, default, scale = (np.array(meta[key]) for key in ("stiffness", "damping", "default_pose", "action_scale"))
    limit = np.array([np.inf if x is None else x for x in meta["torque_limit"]])
    substeps = max(1, round(meta["control_period"] / physics_step))
    model = load_model(mjcf, meta["control_period"] / substeps)
    data = mujoco.MjData(model)
    joints = [model.joint(int(name[1:]) if name.startswith("#") else name) for name in meta["joint_names"]]
    angles, rates = [joint.qposadr[0] for joint in joints], [joint.dofadr[0] for joint in joints]
    base = data.joint(model.body_jntadr[model.body_rootid[joints[0].bodyid[0]]])  # the free joint
    data.qpos[angles], base.qpos[2:] = default, [meta["standing_height"], 1, 0, 0, 0]

    action, rotation, velocities, fell = np.zeros(len(joints)), np.zeros((3, 3)), [], False
    frames: deque[np.ndarray] = deque(maxlen=meta["history"])
    while data.time < seconds and not fell:
        mujoco.mju_quat2Mat(rotation.ravel(), base.qpos[3:])
        terms = {
            "angular_velocity": base.qvel[3:],  # a gyroscope's reading
            "projected_gravity": -rotation[2],
            "command": command,
            "joint_positions": data.qpos[angles] - default,
            "joint_velocities": data.qvel[rates],
            "last_action": action,
        }
        frame = np.concatenate([terms[term["name"]] for term in meta["observation_terms"]])
        frames.extend([frame] * (1 if frames else meta["history"]))  # oldest first; the first frame fills them all
        action = session.run(["actions"], {"obs": np.concatenate(frames, dtype=np.float32)[None]})[0][0]

        target = default + scale * action
        for _ in range(substeps):
            torque = kp * (target - data.qpos[angles]) - kd * data.qvel[rates]
            data.qfrc_applied[rates] = torque.clip(-limit, limit)
            mujoco.mj_step(model, data)

        along = complex(*base.qvel[:2]) * np.exp(-1j * np.arctan2(rotation[1, 0], rotation[0, 0]))
        velocities.append([along.real, along.imag, rotation[2] @ base.qvel[3:]])
        fell = bool(base.qpos[2] < meta["standing_height"] / 2 or rotation[2, 2] < 0.5)
    return {"seconds": round(data.time, 2), "fell": fell, "velocity": np.mean(velocities, 0).round(3).tolist()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("policy", help="the ONNX file")
    parser.add_argument("mjcf", help="the robot's model")
    parser.add_argument("--command", type=float, nargs=3, default=[0.5, 0, 0], help="forward, leftward, turning")
    parser.add_argument("--seconds", type=float, default=20.0)
    parser.add_argument("--physics-step", type=float, default=0.001, help="seconds between torques")
    print(json.dumps(drive(**vars(parser.parse_args()))))
