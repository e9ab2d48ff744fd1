"""Runs an exported policy in plain MuJoCo, with nothing else of this project.

    python deploy.py walker.onnx --command 0.5 0 0
    python deploy.py walker.onnx scene.xml --script commands.txt
    python deploy.py dancer.onnx

It does what a real controller does: read the sensors, ask the policy, and hold its targets with a PD loop of its own.
No real robot has run it.
"""

import argparse
import base64
import json
import re
import warnings
from collections import deque
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
import onnxruntime


class Robot:
    """The simulated hardware, standing in its default pose. A real one's drivers would take this class's place."""

    def __init__(self, meta: dict[str, Any], mjcf: str | None, physics_step: float) -> None:
        if not (mjcf or meta.get("mjcf")):
            raise SystemExit("this policy does not carry its robot's model: name the MJCF file too")
        if mjcf and mjcf.lower().endswith(".urdf"):
            raise SystemExit("the policy carries the model that was made of its URDF: name none, or an MJCF scene")
        spec = mujoco.MjSpec.from_file(mjcf) if mjcf else mujoco.MjSpec.from_string(meta["mjcf"])
        if not any(geom.type == mujoco.mjtGeom.mjGEOM_PLANE for geom in spec.geoms):
            spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1], contype=-1, conaffinity=-1)
        self.model = model = spec.compile()
        model.geom_size[model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE.value, :2] = 0  # endless for `ground` too
        self.substeps = max(1, round(meta["control_period"] / physics_step))
        model.opt.timestep = meta["control_period"] / self.substeps
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ACTUATION.value  # the torques are ours
        self.data, self.height = mujoco.MjData(model), meta["standing_height"]
        self.kp, self.kd = np.array(meta["stiffness"]), np.array(meta["damping"])
        self.limit = np.array([np.inf if x is None else x for x in meta["torque_limit"]])
        joints = [model.joint(name_or_number(name)) for name in meta["joint_names"]]
        self.columns, self.dofs = [joint.qposadr[0] for joint in joints], [joint.dofadr[0] for joint in joints]
        model.geom_group[:] = model.body_weldid[model.geom_bodyid] > 0  # the ground is group 0, for `ground`
        root = model.body_rootid[joints[0].bodyid[0]]
        self.base = self.data.joint(model.body_jntadr[root])  # the free joint
        self.is_raised = (model.body_rootid == root) & ("feet" in meta)  # the bodies that must stay off the ground
        feet = [model.body(name_or_number(name)).id for name in meta.get("feet", ())]
        for body in np.flatnonzero(self.is_raised)[1:]:
            self.is_raised[body] = body not in feet and self.is_raised[model.body_parentid[body]]
        self.data.qpos[:] = model.key_qpos[0] if model.nkey else model.qpos0  # for the joints that have no motor
        self.data.qpos[self.columns], self.base.qpos[2:] = meta["default_pose"], [self.height, 1, 0, 0, 0]
        self.height -= self.ground(complex(*self.base.qpos[:2]))
        model.dof_armature[self.dofs] = meta.get("armature", model.dof_armature[self.dofs])

    def sense(self) -> tuple[np.ndarray, ...]:
        """The IMU's orientation as a matrix, its gyroscope's reading, and the joints' positions and velocities."""
        return matrix(self.base.qpos[3:]), self.base.qvel[3:], self.data.qpos[self.columns], self.data.qvel[self.dofs]

    def hold(self, target: np.ndarray, feedforward: Any = 0) -> None:
        """For one control period. The base's mean `acceleration` in it is along the floor: a real robot turns its
        accelerometer's readings by the IMU's orientation, and keeps X and Y."""
        before = self.base.qvel[:2].copy()
        for _ in range(self.substeps):
            torque = self.kp * (target - self.data.qpos[self.columns]) - self.kd * self.data.qvel[self.dofs]
            self.data.qfrc_applied[self.dofs] = (torque + feedforward).clip(-self.limit, self.limit)
            mujoco.mj_step(self.model, self.data)
        self.acceleration = (self.base.qvel[:2] - before) / (self.substeps * self.model.opt.timestep)

    def ground(self, place: complex) -> float:
        """Its height there, seen from just above the base. A real robot has this from its depth camera's map."""
        mujoco.mj_kinematics(self.model, self.data)
        eye, groups = np.array([place.real, place.imag, self.base.qpos[2] + self.height]), np.eye(6, dtype=np.uint8)[0]
        return eye[2] - mujoco.mj_ray(self.model, self.data, eye, [0, 0, -1], groups, True, -1, None)

    def altitude(self) -> float:
        return self.base.qpos[2] - self.ground(complex(*self.base.qpos[:2]))

    def is_down(self) -> bool:
        """As in training: low, tilted, or on the ground with more than its feet."""
        pairs = self.model.geom_bodyid[self.data.contact.geom]
        touches = self.is_raised[pairs[(self.model.body_weldid[pairs] == 0).any(1)]].any()
        return bool(touches or self.altitude() < 0.5 * self.height or matrix(self.base.qpos[3:])[2, 2] < 0.5)


class Policy:
    def __init__(self, path: str) -> None:
        try:
            self.session = onnxruntime.InferenceSession(path)
        except Exception as error:  # its errors have no class in common
            raise SystemExit(f"{path} is no ONNX file: --export policy.onnx writes one. {error}") from None
        self.meta = {key: json.loads(text) for key, text in self.session.get_modelmeta().custom_metadata_map.items()}
        if "joint_names" not in self.meta or [part["key"] for part in self.meta["obs_layout"]] != ["policy"]:
            raise SystemExit(f"{path} is not from amp_kit:Robot-v0 or Track-v0, without wrappers or --actor-obs")
        self.frames: deque[np.ndarray] = deque(maxlen=self.meta["history"])
        self.action = np.zeros(len(self.meta["joint_names"]))

    def targets(self, pose: np.ndarray, terms: dict[str, Any], rest: Any) -> np.ndarray:
        """For the joints: `pose`, and what the policy adds to it. `rest` follows the history in its input."""
        terms = terms | {"last_action": self.action}
        frame = np.concatenate([terms[term["name"]] for term in self.meta["observation_terms"]])
        self.frames.extend([frame] * (1 if self.frames else self.meta["history"]))  # the first frame fills them all
        obs = np.concatenate([*self.frames, rest], dtype=np.float32)
        self.action = self.session.run(["actions"], {"obs": obs[None]})[0][0]
        targets = pose + self.meta["action_scale"] * self.action
        if self.meta.get("clip_targets"):
            low, high = np.array(self.meta["joint_limits"], float).T  # null, for no limit, becomes NaN
            targets = np.fmin(np.fmax(targets, low), high)
        return targets


def name_or_number(name: str) -> str | int:
    return int(name[1:]) if name.startswith("#") else name


def matrix(quaternion: np.ndarray) -> np.ndarray:
    mujoco.mju_quat2Mat(flat := np.zeros(9), quaternion.astype(float))
    return flat.reshape(3, 3)


def read_script(path: str) -> np.ndarray:
    """A line for each command: seconds, forward, leftward, turning. # starts a comment."""
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
        rows = np.loadtxt([re.sub("[,;]", " ", line) for line in lines], ndmin=2)
    except (OSError, ValueError) as error:
        raise SystemExit(f"--script {path} must be UTF-8, with four numbers on each line: {error}") from None
    if rows.shape[1] != 4 or not np.isfinite(rows).all() or (rows[:, 0] <= 0).any():
        raise SystemExit(f"--script {path} needs on each line: seconds above 0, forward, leftward, turning")
    return rows


class Clock:
    """It tells the policy which foot's turn it is, and whether to step at all."""

    def __init__(self, meta: dict[str, Any]) -> None:
        self.meta, self.phase, self.unsettled, self.jolt = meta, 0.0, 0.0, np.zeros(2)

    def read(self, command: np.ndarray) -> list[float]:
        is_stepping = float(command.any() or self.unsettled > 0)
        return [np.sin(2 * np.pi * self.phase), np.cos(2 * np.pi * self.phase), is_stepping]

    def tick(self, command: np.ndarray, acceleration: np.ndarray) -> None:
        meta, dt = self.meta, self.meta["control_period"]
        straight, on_the_spot = np.interp(command[0], *np.transpose(meta["cadence"])), meta["cadence"][0][1]
        swerve = min(np.hypot(command[1], command[2] / 2) / meta["swerving"], 1)
        self.phase += dt * (straight + swerve * max(on_the_spot - straight, 0))
        self.jolt = self.jolt * np.exp(-dt / meta["jolt_fades"]) + dt * acceleration
        is_jolted = self.unsettled <= 0 and np.hypot(*self.jolt) > meta["jolt"]
        self.unsettled = meta["settling"] if command.any() or is_jolted else self.unsettled - dt


def walk(policy: Policy, robot: Robot, script: np.ndarray) -> dict[str, Any]:
    """A command beyond those of training is cut down to them, as a joystick's must be. Zero may always mean "stand"."""
    meta, results = policy.meta, []
    clock = Clock(meta) if "cadence" in meta else None
    default, (low, high) = np.array(meta["default_pose"]), np.transpose(meta["command_ranges"])
    points = np.reshape(meta.get("scan_points", []), (-1, 2)) @ [1, 1j]
    for end, asked in zip(script[:, 0].cumsum(), script[:, 1:], strict=True):
        command, velocities = asked.clip(low, high) if asked.any() or not meta.get("stands") else asked, []
        if (command != asked).any():
            warnings.warn(f"the policy was trained only on commands within {meta['command_ranges']}", stacklevel=1)
        while robot.data.time < end - 1e-9 and not robot.is_down():
            rotation, spin, pose, rate = robot.sense()
            facing = np.exp(1j * np.arctan2(rotation[1, 0], rotation[0, 0]))
            terms = dict(angular_velocity=spin, projected_gravity=-rotation[2], command=command)
            terms |= dict(joint_positions=pose - default, joint_velocities=rate)
            if clock:
                terms["clock"] = clock.read(command)
            x, y, z = robot.base.qpos[:3]
            scan = [z - robot.ground(place) - robot.height for place in complex(x, y) + facing * points]
            robot.hold(policy.targets(default, terms, scan))
            if clock:
                clock.tick(command, robot.acceleration)
            along = complex(*robot.base.qvel[:2]) / facing
            velocities.append([along.real, along.imag, rotation[2] @ robot.base.qvel[3:]])
        if velocities:
            results.append({"command": command.tolist(), "velocity": np.mean(velocities, 0).round(3).tolist()})
    ending = {"fell": robot.is_down(), "position": robot.base.qpos[:3].round(2).tolist()}
    return ending | (results[0] if len(script) == len(results) == 1 else {"commands": results})


def perform(policy: Policy, robot: Robot, clip: dict[str, Any], laps: int) -> dict[str, Any]:
    """From a stand, through the clip, to a stand. It gives up where training does: too far off in height or turn."""
    names = "height", "orientation", "spin", "pose", "rate", "target", "torque", "cue"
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
        if (np.trace(off) - 1) / 2 < np.cos(1) or abs(robot.altitude() - rows["height"][frame, 0]) > 0.3 * robot.height:
            return {"fell": True, "joint_error": round(float(np.mean(errors)), 3)}
        terms = dict(spin_error=spin - rows["spin"][frame], turn_error=(off - off.T)[[2, 0, 1], [1, 2, 0]] / 2)
        terms |= dict(pose_error=pose - rows["pose"][frame], rate_error=rate - rows["rate"][frame])
        robot.hold(policy.targets(rows["target"][frame], terms, rows["cue"][frame]), rows["torque"][frame])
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
    script: str | None = None,
) -> dict[str, Any]:
    if not (physics_step > 0 and (seconds is None or seconds > 0) and np.isfinite(command or 0).all()):
        raise SystemExit("--physics-step and --seconds must be above 0, and --command finite")
    brain = Policy(policy)
    try:
        robot, clips = Robot(brain.meta, mjcf, physics_step), brain.meta.get("clips")
    except (KeyError, IndexError, ValueError) as error:
        raise SystemExit(f"{mjcf} is no MJCF file with this policy's robot: {error}") from None
    if (command or seconds or script) if clips else (clip or laps):
        raise SystemExit("--command, --seconds and --script are for a walker, and --clip and --laps for a performer")
    if script and (command or seconds):
        raise SystemExit("--script has its own commands and seconds")
    if not clips:
        rows = read_script(script) if script else np.array([[seconds or 20, *(command or [0.5, 0, 0])]])
        result = walk(brain, robot, rows)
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
    parser.add_argument(
        "mjcf", nargs="?", help="the robot's model, or a scene with it, in place of the one in the file"
    )
    parser.add_argument("--command", type=float, nargs=3, help="forward, leftward, turning (default: 0.5 0 0)")
    parser.add_argument("--seconds", type=float, help="how long to walk (default: 20)")
    parser.add_argument("--script", help="a text file, with on each line: seconds, forward, leftward, turning")
    parser.add_argument("--clip", help="the name of the clip to perform (default: the first)")
    parser.add_argument("--laps", type=int, help="how often to play a clip that loops (default: as in training)")
    parser.add_argument("--physics-step", type=float, default=0.001, help="seconds between torques")
    print(json.dumps(drive(**vars(parser.parse_args()))))
