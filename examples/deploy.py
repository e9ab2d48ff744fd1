"""Runs an exported policy in plain MuJoCo, with nothing else of this project.

    python deploy.py walker.onnx robot.xml --command 0.5 0 0
    python deploy.py dancer.onnx

It does what a real controller does: read the sensors, ask the policy, and hold its targets with a PD loop of its own.
No real robot has run it.
"""

import argparse
import base64
import json
import warnings
from collections import deque
from typing import Any

import mujoco
import numpy as np
import onnxruntime


class Robot:
    """The simulated hardware, standing in its default pose. A real one's drivers would take this class's place."""

    def __init__(self, meta: dict[str, Any], mjcf: str | None, physics_step: float) -> None:
        if not (mjcf or meta.get("mjcf")):
            raise SystemExit("this policy does not carry its robot's model: name the MJCF file too")
        spec = mujoco.MjSpec.from_file(mjcf) if mjcf else mujoco.MjSpec.from_string(meta["mjcf"])
        if not any(geom.type == mujoco.mjtGeom.mjGEOM_PLANE for geom in spec.geoms):
            spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1], contype=-1, conaffinity=-1)
        self.model = model = spec.compile()
        self.substeps = max(1, round(meta["control_period"] / physics_step))
        model.opt.timestep = meta["control_period"] / self.substeps
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ACTUATION.value  # the torques are ours
        self.data, self.height = mujoco.MjData(model), meta["standing_height"]
        self.kp, self.kd = np.array(meta["stiffness"]), np.array(meta["damping"])
        self.limit = np.array([np.inf if x is None else x for x in meta["torque_limit"]])
        joints = [model.joint(int(name[1:]) if name.startswith("#") else name) for name in meta["joint_names"]]
        self.columns, self.dofs = [joint.qposadr[0] for joint in joints], [joint.dofadr[0] for joint in joints]
        self.base = self.data.joint(model.body_jntadr[model.body_rootid[joints[0].bodyid[0]]])  # the free joint
        self.data.qpos[self.columns], self.base.qpos[2:] = meta["default_pose"], [self.height, 1, 0, 0, 0]

    def sense(self) -> tuple[np.ndarray, ...]:
        """The IMU's orientation as a matrix, its gyroscope's reading, and the joints' positions and velocities."""
        return matrix(self.base.qpos[3:]), self.base.qvel[3:], self.data.qpos[self.columns], self.data.qvel[self.dofs]

    def hold(self, target: np.ndarray, feedforward: Any = 0) -> None:
        """For one control period."""
        for _ in range(self.substeps):
            torque = self.kp * (target - self.data.qpos[self.columns]) - self.kd * self.data.qvel[self.dofs]
            self.data.qfrc_applied[self.dofs] = (torque + feedforward).clip(-self.limit, self.limit)
            mujoco.mj_step(self.model, self.data)

    def is_down(self) -> bool:
        return bool(self.base.qpos[2] < self.height / 2 or matrix(self.base.qpos[3:])[2, 2] < 0.5)


class Policy:
    def __init__(self, path: str) -> None:
        self.session = onnxruntime.InferenceSession(path)
        self.meta = {key: json.loads(text) for key, text in self.session.get_modelmeta().custom_metadata_map.items()}
        if "joint_names" not in self.meta or [part["key"] for part in self.meta["obs_layout"]] != ["policy"]:
            raise SystemExit(f"{path} is not from amp_kit:Robot-v0 or Track-v0, without wrappers or --actor-obs")
        self.frames: deque[np.ndarray] = deque(maxlen=self.meta["history"])
        self.action = np.zeros(len(self.meta["joint_names"]))

    def offsets(self, terms: dict[str, Any], cue: Any = ()) -> np.ndarray:
        """What to add to the joints' targets."""
        terms = terms | {"last_action": self.action}
        frame = np.concatenate([terms[term["name"]] for term in self.meta["observation_terms"]])
        self.frames.extend([frame] * (1 if self.frames else self.meta["history"]))  # the first frame fills them all
        obs = np.concatenate([*self.frames, cue], dtype=np.float32)
        self.action = self.session.run(["actions"], {"obs": obs[None]})[0][0]
        return self.meta["action_scale"] * self.action


def matrix(quaternion: np.ndarray) -> np.ndarray:
    mujoco.mju_quat2Mat(flat := np.zeros(9), quaternion.astype(float))
    return flat.reshape(3, 3)


def walk(policy: Policy, robot: Robot, command: list[float], seconds: float) -> dict[str, Any]:
    default, ranges, velocities = np.array(policy.meta["default_pose"]), policy.meta["command_ranges"], []
    if not all(low <= x <= high for x, (low, high) in zip(command, ranges, strict=True)):
        warnings.warn(f"the policy was trained only on commands within {ranges}", stacklevel=1)
    while robot.data.time < seconds and not robot.is_down():
        rotation, spin, pose, rate = robot.sense()
        terms = dict(angular_velocity=spin, projected_gravity=-rotation[2], command=command)
        robot.hold(default + policy.offsets(terms | dict(joint_positions=pose - default, joint_velocities=rate)))
        along = complex(*robot.base.qvel[:2]) * np.exp(-1j * np.arctan2(rotation[1, 0], rotation[0, 0]))
        velocities.append([along.real, along.imag, rotation[2] @ robot.base.qvel[3:]])
    return {"fell": robot.is_down(), "velocity": np.mean(velocities, 0).round(3).tolist()}


def perform(policy: Policy, robot: Robot, clip: dict[str, Any], laps: int) -> dict[str, Any]:
    """From a stand, through the clip, to a stand. It gives up if the base is a radian off, as training does."""
    names = "orientation", "spin", "pose", "rate", "target", "torque", "cue"
    rows = {name: np.frombuffer(base64.b64decode(clip[name]), "<f4").reshape(clip["frames"], -1) for name in names}
    first, last = clip["first"], clip["last"]
    order = [*range(last), *list(range(first, last)) * (laps - clip["laps"]), *range(last, clip["frames"])]

    errors: list[float] = []
    expected, anchor = None, np.eye(3)
    for frame in order:
        rotation, spin, pose, rate = robot.sense()
        if frame != expected:  # at the start, and at each further lap, the clip is turned to go on from there
            ours = rotation if expected is None else anchor @ matrix(rows["orientation"][expected])
            turn = ours @ matrix(rows["orientation"][frame]).T
            yaw = np.arctan2(turn[1, 0] - turn[0, 1], turn[0, 0] + turn[1, 1])
            anchor = matrix(np.array([np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)]))
        off, expected = (anchor @ matrix(rows["orientation"][frame])).T @ rotation, frame + 1
        if (np.trace(off) - 1) / 2 < np.cos(1):
            return {"fell": True, "joint_error": round(float(np.mean(errors)), 3)}
        terms = dict(spin_error=spin - rows["spin"][frame], turn_error=(off - off.T)[[2, 0, 1], [1, 2, 0]] / 2)
        terms |= dict(pose_error=pose - rows["pose"][frame], rate_error=rate - rows["rate"][frame])
        target = rows["target"][frame] + policy.offsets(terms, rows["cue"][frame])
        robot.hold(target.clip(*np.transpose(policy.meta["joint_limits"])), rows["torque"][frame])
        errors.append(np.abs(terms["pose_error"]).mean())
    return {"fell": robot.is_down(), "joint_error": round(float(np.mean(errors)), 3)}


def drive(
    policy: str,
    mjcf: str | None = None,
    command: list[float] | None = None,
    seconds: float | None = None,
    physics_step: float = 0.001,
    clip: str | None = None,
    laps: int | None = None,
) -> dict[str, Any]:
    brain = Policy(policy)
    robot, clips = Robot(brain.meta, mjcf, physics_step), brain.meta.get("clips")
    if (command or seconds) if clips else (clip or laps):
        raise SystemExit("--command and --seconds are for a policy that walks, and --clip and --laps for a performer")
    if not clips:
        result = walk(brain, robot, command or [0.5, 0, 0], seconds or 20)
    elif not (chosen := next((each for each in clips if clip in (None, each["name"])), None)):
        raise SystemExit(f"--clip must be one of {[each['name'] for each in clips]}")
    elif laps is not None and not (chosen["loops"] and laps >= chosen["laps"]):
        raise SystemExit(f"--laps is for a clip that loops, and must be {chosen['laps']} or more")
    else:
        result = perform(brain, robot, chosen, laps or chosen["laps"])
    return {"seconds": round(robot.data.time, 2)} | result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("policy", help="the ONNX file")
    parser.add_argument("mjcf", nargs="?", help="the robot's model, in place of the one that a performer carries")
    parser.add_argument("--command", type=float, nargs=3, help="forward, leftward, turning (default: 0.5 0 0)")
    parser.add_argument("--seconds", type=float, help="how long to walk (default: 20)")
    parser.add_argument("--clip", help="the name of the clip to perform (default: the first)")
    parser.add_argument("--laps", type=int, help="how often to play a clip that loops (default: as in training)")
    parser.add_argument("--physics-step", type=float, default=0.001, help="seconds between torques")
    print(json.dumps(drive(**vars(parser.parse_args()))))
