"""A humanoid under PD control that is told to move at a speed: `Humanoid2D-v0` and `Humanoid3D-v0`.

Action: joint targets in radians, at 30 Hz. Observation: `amp`, the body's state without its position and heading,
`command` and `velocity`. Velocities in `amp` are means over the last step, which is all that a clip can give; those
in `velocity` are of the instant.
Reward: in [0, 1], for the commanded velocity. Anything but a foot on the floor ends the episode.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np
from gymnasium import spaces
from gymnasium.envs.mujoco import MujocoEnv

from amp_kit.skeleton import FEET, HANDS, body_xml
from amp_kit.synthetic import walk_on
from ppo_kit.errors import KitError

CONTROL_RATE, SUBSTEPS = 30, 4

# Stiffness (N m / rad), damping (N m s / rad) and torque limit (N m) of each joint's hinges.
GAINS = {
    "chest": (1000, 60, 200),
    "neck": (100, 8, 50),
    "hip": (500, 40, 200),
    "knee": (500, 25, 150),
    "ankle": (400, 20, 90),
    "shoulder": (400, 20, 100),
    "elbow": (300, 12, 60),
}
# Centre (a mid-walk pose) and half-width of each hinge's targets in radians, for the right side.
TARGETS = {
    "chest_x": (0.0, 0.6),
    "chest_y": (0.0, 0.8),
    "chest_z": (0.0, 0.6),
    "neck_x": (0.0, 0.5),
    "neck_y": (0.0, 0.5),
    "neck_z": (0.0, 0.5),
    "hip_x": (0.0, 0.8),
    "hip_y": (-0.25, 1.6),
    "hip_z": (0.0, 0.8),
    "knee": (0.45, 1.8),
    "ankle_x": (0.0, 0.6),
    "ankle_y": (0.0, 1.2),
    "ankle_z": (0.0, 0.6),
    "shoulder_x": (-0.2, 1.0),
    "shoulder_y": (0.0, 1.6),
    "shoulder_z": (0.0, 1.0),
    "elbow": (-0.4, 1.7),
}

SCENE = """
<mujoco model="humanoid">
  <compiler angle="radian"/>
  <option timestep="{timestep}" integrator="implicitfast"><flag island="disable"/></option>
  <visual>
    <headlight ambient="0.45 0.45 0.45" diffuse="0.35 0.35 0.35" specular="0 0 0"/>
    <quality shadowsize="0" offsamples="0" numslices="14" numstacks="8" numquads="1"/>
  </visual>
  <default>
    <geom contype="1" conaffinity="0" friction="1"/>
  </default>
  <asset>
    <texture type="skybox" builtin="gradient" rgb1="0.6 0.75 0.9" rgb2="1 1 1" width="32" height="32"/>
    <texture name="floor" type="2d" builtin="checker" rgb1="0.42 0.46 0.5" rgb2="0.56 0.6 0.64" width="64" height="64"/>
    <material name="floor" texture="floor" texuniform="true" texrepeat="1 1" specular="0"/>
  </asset>
  <worldbody>
    <light directional="true" dir="-0.3 0.5 -1" diffuse="0.5 0.5 0.5" specular="0 0 0" castshadow="false"/>
    <geom name="floor" type="plane" size="0 0 1" material="floor" contype="0" conaffinity="1"/>
    {body}
  </worldbody>
</mujoco>"""
SIDE_CAMERA = '<camera name="track" mode="trackcom" pos="0 -2.7 0.3" xyaxes="1 0 0 0 0.12 1"/>'
OBLIQUE_CAMERA = '<camera name="track" mode="trackcom" pos="1.2 -2.4 0.5" xyaxes="2 1 0 -0.09 0.18 1"/>'


def build_model(planar: bool) -> mujoco.MjModel:
    """The skeleton on a floor, with one position servo for each hinge below the root."""
    return build_spec(planar).compile()


def build_spec(planar: bool) -> mujoco.MjSpec:
    body = body_xml(planar, SIDE_CAMERA if planar else OBLIQUE_CAMERA)
    spec = mujoco.MjSpec.from_string(SCENE.format(timestep=1 / (CONTROL_RATE * SUBSTEPS), body=body))
    for joint in spec.joints:
        if joint.name.startswith("root"):
            continue
        hinge = joint.name.removeprefix("right_").removeprefix("left_")
        stiffness, damping, torque = GAINS[hinge.split("_")[0]]
        centre, half_width = TARGETS[hinge]
        if joint.name.startswith("left_") and hinge.endswith(("_x", "_z")):
            centre = -centre
        # At its torque limit a servo's damping is integrated explicitly, which is stable only if the joint's inertia
        # exceeds damping * timestep / 2. Rotor inertia provides that about the thin axes of the limbs.
        joint.armature = 0.6 * damping * spec.option.timestep
        servo = spec.add_actuator(name=joint.name, target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
        servo.set_to_position(kp=stiffness, kv=damping)
        servo.forcerange = (-torque, torque)
        servo.ctrlrange = (centre - half_width, centre + half_width)
    return spec


def command_range(name: str, value: Any) -> tuple[float, float]:
    """A number or [low, high], as (low, high)."""
    pair = list(value) if isinstance(value, list | tuple | np.ndarray) else [value, value]
    numbers = all(isinstance(x, int | float | np.number) and not isinstance(x, bool) and math.isfinite(x) for x in pair)
    if len(pair) != 2 or not numbers or pair[0] > pair[1]:
        raise KitError(f"{name} is {value!r}: give a finite number, or [low, high] with low <= high")
    return float(pair[0]), float(pair[1])


def feature_names(model: mujoco.MjModel, planar: bool) -> list[str]:
    """What each number in `amp` is."""
    axes, tilts, spins = ("xz", "y", "y") if planar else ("xyz", "xy", "xyz")
    root = ["height", *(f"tilt {a}" for a in tilts), *(f"velocity {a}" for a in axes), *(f"spin {a}" for a in spins)]
    hinges = [model.actuator(i).name for i in range(model.nu)]
    joints = [f"{hinge} {what}" for what in ("angle", "velocity") for hinge in hinges]
    return [f"root {name}" for name in root] + joints + [f"{end} {a}" for end in HANDS + FEET for a in axes]


# The next three take one body's arrays, or a batch of them. `ends` are the hands and feet from the root, (..., 4, 3).


def planar_observation(qpos: Any, qvel: Any, mean_qvel: Any, ends: Any, speed: Any) -> dict[str, np.ndarray]:
    """`amp`: height, tilt, root velocity (3), joint angles (11), joint velocities (11), hands and feet (8)."""
    pitch = qpos[..., 2:3] - math.tau * np.round(qpos[..., 2:3] / math.tau)
    flat = ends[..., ::2].reshape(*qpos.shape[:-1], -1)
    amp = np.concatenate((qpos[..., 1:2], pitch, mean_qvel[..., :3], qpos[..., 3:], mean_qvel[..., 3:], flat), -1)
    return {"amp": amp, "command": np.array((speed,)).T, "velocity": qvel.copy()}


def free_observation(qpos: Any, qvel: Any, mean_qvel: Any, ends: Any, speed: Any, heading: Any) -> dict[str, Any]:
    """`amp`: height, tilt (2), root velocity (6), joint angles (28), joint velocities (28), hands and feet (12)."""
    height, w, x, y, z = qpos[..., 2:7].T
    vx, vy, vz, wx, wy, wz = mean_qvel[..., :6].T
    # The root's rotation is a turn about Z by `yaw` after a tilt about a level axis, the quaternion (a, b, c, 0).
    half = np.arctan2(z, w)
    yaw, cos, sin = 2 * half, np.cos(half), np.sin(half)
    a, b, c = cos * w + sin * z, cos * x + sin * y, cos * y - sin * x
    # MuJoCo's angular velocity is in the root's frame: tilting it gives the heading's.
    tx, ty, tz = 2 * c * wz, -2 * b * wz, 2 * (b * wy - c * wx)
    spin = (wx + a * tx + c * tz, wy + a * ty - b * tz, wz + a * tz + b * ty - c * tx)
    cos, sin = np.cos(yaw), np.sin(yaw)
    root = np.array((height, 2 * b, 2 * c, cos * vx + sin * vy, cos * vy - sin * vx, vz, *spin)).T
    dx, dy, dz = ends.T
    flat = np.array((cos * dx + sin * dy, cos * dy - sin * dx, dz)).T.reshape(*qpos.shape[:-1], -1)
    amp = np.concatenate((root, qpos[..., 7:], mean_qvel[..., 6:], flat), -1)
    command = np.array((speed, np.cos(heading - yaw), np.sin(heading - yaw))).T
    return {"amp": amp, "command": command, "velocity": qvel[..., 3:].copy()}


def closeness(squared_error: Any, speed: Any) -> Any:
    """The tolerance grows with the speed, so that a standing body still feels the pull of a fast command."""
    return np.exp(-2.0 * squared_error / np.maximum(1.0, speed**2))


def mirror_of(model: mujoco.MjModel, planar: bool) -> dict[str, tuple[list[int], list[int]]]:
    """For each key and the action, the order and the signs that exchange left and right."""

    def by_name(names: list[str], flipped: str) -> tuple[list[int], list[int]]:
        twins = [re.sub("left|right", lambda side: "left" if side[0] == "right" else "right", name) for name in names]
        return [names.index(twin) for twin in twins], [-1 if re.search(flipped, name) else 1 for name in names]

    hinges = [model.actuator(i).name for i in range(model.nu)]
    root = ["x", "z", "pitch"] if planar else ["spin_x", "spin_y", "spin_z"]
    return {
        "amp": by_name(feature_names(model, planar), r"(_|tilt |spin )[xz]\b|(velocity|hand|foot) y"),
        "command": by_name(["speed"] if planar else ["speed", "cos", "sin"], "sin"),
        "velocity": by_name(root + hinges, "_[xz]$"),
        "action": by_name(hinges, "_[xz]$"),
    }


class Humanoid2D(MujocoEnv):
    """The humanoid in the X-Z plane: 11 actuators. `speed` in m/s is a number, or [low, high] drawn per episode."""

    metadata = {"render_modes": ["human", "rgb_array", "depth_array"], "render_fps": CONTROL_RATE}  # noqa: RUF012
    planar = True

    def __init__(self, speed: float | Sequence[float] = 1.0, width: int = 320, height: int = 240, **kwargs: Any):
        kwargs.pop("num_threads", None)  # the batched form's
        self.speed_range = command_range("speed", speed)
        self.speed = self.speed_range[0]
        kwargs.setdefault("camera_name", None if "camera_id" in kwargs else "track")
        super().__init__(__file__, SUBSTEPS, None, width=width, height=height, **kwargs)  # the model is built, not read
        # Views into the simulator's memory: looking them up costs more than reading them.
        self._qpos, self._qvel, self._ctrl, self._xpos = self.data.qpos, self.data.qvel, self.data.ctrl, self.data.xpos
        self._before, self._mean_qvel = self._qpos.copy(), self._qvel.copy()
        self._ends = np.array([self.model.body(name).id for name in HANDS + FEET])
        self._feet = {self.model.geom(name).id for name in FEET}
        self.observation_space = spaces.Dict(
            {key: spaces.Box(-np.inf, np.inf, value.shape, np.float64) for key, value in self._get_obs().items()}
        )

    @property
    def amp_names(self) -> list[str]:
        return feature_names(self.model, self.planar)

    @property
    def mirror(self) -> dict[str, tuple[list[int], list[int]]]:
        return mirror_of(self.model, self.planar)

    def default_motion(self) -> dict[str, Any]:
        """The clip that the trainer takes when it is given none."""
        return walk_on(self.model)

    def _initialize_simulation(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        model = build_model(self.planar)
        model.vis.global_.offwidth, model.vis.global_.offheight = self.width, self.height
        return model, mujoco.MjData(model)

    def reset_model(self) -> Any:
        self.speed = self.np_random.uniform(*self.speed_range)
        qpos = self.init_qpos.copy()
        qpos[-self.model.nu :] += self.np_random.uniform(-0.02, 0.02, self.model.nu)
        self.set_state(qpos, self.init_qvel)
        return self._get_obs()

    def set_state(self, qpos: np.ndarray, qvel: np.ndarray) -> None:
        super().set_state(qpos, qvel)
        self._mean_qvel[:] = qvel

    def step(self, action: np.ndarray) -> Any:
        data, qpos = self.data, self._qpos
        self._before[:] = qpos
        self._ctrl[:] = action
        mujoco.mj_step(self.model, data, SUBSTEPS)
        mujoco.mj_kinematics(self.model, data)  # mj_step leaves the body positions one substep behind qpos
        mujoco.mj_differentiatePos(self.model, self._mean_qvel, 1 / CONTROL_RATE, self._before, qpos)
        reward = self._reward(*self._mean_qvel[:2].tolist())
        fallen = not self._feet.issuperset(data.contact.geom2.tolist())  # geom1 is always the floor
        if self.render_mode == "human":
            self.render()
        return self._get_obs(), reward, fallen, False, {}

    def _reward(self, vx: float, vy: float) -> float:
        """From the root's mean velocity over the step. In the plane, the second coordinate is the height."""
        return float(closeness((vx - self.speed) ** 2, self.speed))

    def _get_obs(self) -> dict[str, np.ndarray]:
        ends = self._xpos.take(self._ends, 0) - self._xpos[1]
        return planar_observation(self._qpos, self._qvel, self._mean_qvel, ends, self.speed)


class Humanoid3D(Humanoid2D):
    """The free humanoid: 28 actuators. `heading`, in radians from +X, is a number or [low, high] like `speed`."""

    planar = False

    def __init__(self, speed: float | Sequence[float] = 1.0, heading: float | Sequence[float] = 0.0, **kwargs: Any):
        self.heading_range = command_range("heading", heading)
        self.heading = self.heading_range[0]
        super().__init__(speed, **kwargs)

    def reset_model(self) -> Any:
        self.heading = self.np_random.uniform(*self.heading_range)
        return super().reset_model()

    def _reward(self, vx: float, vy: float) -> float:
        along_x, along_y = self.speed * math.cos(self.heading), self.speed * math.sin(self.heading)
        return float(closeness((vx - along_x) ** 2 + (vy - along_y) ** 2, self.speed))

    def _get_obs(self) -> dict[str, np.ndarray]:
        ends = self._xpos.take(self._ends, 0) - self._xpos[1]
        return free_observation(self._qpos, self._qvel, self._mean_qvel, ends, self.speed, self.heading)
