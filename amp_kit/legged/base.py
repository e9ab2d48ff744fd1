"""What a robot's tasks share: its description, servos, randomization, sensors and reward terms.

Shapes: N copies, J driven joints, F feet.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from amp_kit.bodies import Bodies
from amp_kit.legged.build import build, standalone_xml
from amp_kit.legged.description import read_description
from amp_kit.legged.hardware import RECORDED, Meter
from amp_kit.legged.live import LiveData
from amp_kit.legged.rewards import weighted_terms
from ppo_kit.errors import KitError

ACTION_LIMIT = 4.0
LEAST_FLIGHT = 0.05  # seconds: a foot that is off the ground for less has bounced, and not stepped
Sensed = dict[str, tuple[int | None, float, str]]  # a frame's terms: size (None: J), widest noise, meaning


class Legged(Bodies):
    """A task defines `sensed`, `begin`, `targets`, `judge`, `sense` and `observe`."""

    TASK: ClassVar[str]  # as description.py and rewards.py know it

    def __init__(
        self,
        num_envs: int,
        num_threads: int | None = None,
        max_episode_steps: int | None = None,
        description: str | None = None,
        **overrides: Any,
    ) -> None:
        self.description = wanted = read_description(description, self.TASK, **overrides)
        self.robot = robot = build(wanted)
        super().__init__(model := robot.model, num_envs, num_threads, max_episode_steps, robot.frame_skip)
        if wanted.randomize and wanted.span("latency")[1] > wanted.control_period:
            raise KitError(f"latency is {wanted.latency}: it must be within control_period, {wanted.control_period} s")
        self.data = LiveData(self.batch, **vars(self.data))
        self.single_action_space = gym.spaces.Box(-ACTION_LIMIT, ACTION_LIMIT, (model.nu,), np.float32)
        self.columns, self.dofs = model.jnt_qposadr[robot.joints], model.jnt_dofadr[robot.joints]
        self.default_pose, self.joint_names = robot.standing[self.columns], [model.joint(j).name for j in robot.joints]
        first = model.body_dofadr[robot.root]
        self.linear, self.angular = slice(first, first + 3), slice(first + 3, first + 6)
        self.bodies = np.flatnonzero(model.body_rootid == robot.root)
        self.ends = self.bodies[~np.isin(self.bodies, model.body_parentid)]
        self.floor, self.height, self.weight = robot.floor, robot.height, 9.81 * model.body_subtreemass[robot.root]
        self.limits = np.where(model.jnt_limited[robot.joints, None], model.jnt_range[robot.joints], [-1e9, 1e9]).T
        self.speed_limits = dict(zip(robot.joints, robot.speed_limit.tolist(), strict=True))
        self.terms: dict[str, tuple[float, Callable]] = weighted_terms(self.TASK, wanted.rewards)

        self.sizes = {name: size or model.nu for name, (size, _, _) in self.sensed.items()}
        widest = np.repeat([noise for _, noise, _ in self.sensed.values()], list(self.sizes.values()))
        self.noise = widest * wanted.noise * wanted.randomize
        self.frames = np.zeros((num_envs, wanted.history, len(widest)))  # oldest first
        self.last_action, self.action_before, self.last_target = np.zeros((3, num_envs, model.nu))
        self.dynamics = np.zeros((num_envs, 4))  # friction, mass, gains and latency as drawn, for the critic
        self.next_push = np.full(num_envs, np.inf)  # in steps
        self.info: dict[str, Any] = {}  # of the last step
        self.meter: Meter | None = None

        self.shares = model.body_mass * (model.body_rootid == robot.root) / model.body_subtreemass[robot.root]
        self.toppling = (self.height / 9.81) ** 0.5  # seconds
        self.centre, self.centre_velocity = np.zeros((2, num_envs, 3))  # of mass; over the last step
        self.soles, self.sole_velocity = np.zeros((2, num_envs, len(robot.feet), 3))
        self.aloft = np.zeros((num_envs, len(robot.feet)))  # seconds for which each foot has been off the ground

    @property
    def sensed(self) -> Sensed:
        raise NotImplementedError

    def begin(self, copy: int, rng: np.random.Generator) -> None:
        """Call `randomize` and `place`, and set the copy's `last_action` and `last_target`."""
        raise NotImplementedError

    def targets(self, actions: np.ndarray) -> np.ndarray:
        """(N, J): what the servos are told."""
        raise NotImplementedError

    def judge(self) -> np.ndarray:
        """After a step: work out what the reward terms and `info` need, and return which copies have failed."""
        raise NotImplementedError

    def sense(self, copies: slice) -> np.ndarray:
        """A frame of `sensed`, without its noise."""
        raise NotImplementedError

    def start(self, copy: int, rng: np.random.Generator) -> None:
        self.begin(copy, rng)
        self.frames[copy] = self.sense(slice(copy, copy + 1)) + rng.uniform(-self.noise, self.noise)

    def put(self, copy: int, qpos: np.ndarray, qvel: np.ndarray | float) -> None:
        super().put(copy, qpos, qvel)
        self.centre[copy], self.soles[copy] = self.centre_of(self.xpos[copy], self.xmat[copy]), self.find_soles(copy)
        self.centre_velocity[copy], self.sole_velocity[copy], self.aloft[copy] = self.mean_qvel[copy, self.linear], 0, 0

    def centre_of(self, xpos: np.ndarray, xmat: np.ndarray) -> np.ndarray:
        """The centre of mass, with the masses that the model has before any randomization."""
        return self.shares @ (xpos + np.einsum("...bij,bj->...bi", xmat, self.model.body_ipos))

    def within_limits(self, targets: np.ndarray) -> np.ndarray:
        return targets.clip(*self.limits) if self.description.clip_targets else targets

    def find_soles(self, copies: Any) -> np.ndarray:
        feet = self.robot.feet
        turned = np.einsum("...fij,fj->...fi", self.xmat[copies][..., feet, :, :], self.robot.soles)
        return self.xpos[copies][..., feet, :] + turned

    @property
    def touching(self) -> np.ndarray:
        """(N, F)"""
        return self.data.sensordata[:, 1 : 1 + len(self.robot.feet)] > 0

    @property
    def foot_forces(self) -> np.ndarray:
        """(N, F, 3) of the ground on each foot, in the world's frame."""
        return self.forces_in(self.data.sensordata)

    def forces_in(self, sensordata: np.ndarray) -> np.ndarray:
        return sensordata[:, 1 + len(self.robot.feet) :].reshape(len(sensordata), -1, 3)

    def measure(self) -> None:
        """Also, for each foot: whether it was `planted` through the step, its `slip` along the floor, and if it has
        just landed, the seconds of its `flight` and its `landing_speed`."""
        super().measure()
        before, self.centre = self.centre, self.centre_of(self.xpos, self.xmat)
        self.centre_velocity = (self.centre - before) / self.dt
        touching, falling, before = self.touching, -self.sole_velocity[..., 2], self.soles
        self.soles = self.find_soles(slice(None))
        self.sole_velocity = (self.soles - before) / self.dt
        self.planted, self.slip = touching & (self.aloft == 0), np.linalg.norm(self.sole_velocity[..., :2], axis=2)
        self.flight = self.aloft * touching * (self.aloft > LEAST_FLIGHT)
        self.landing_speed = (self.flight > 0) * np.maximum(falling, -self.sole_velocity[..., 2]).clip(0)
        self.aloft = ~touching * (self.aloft + self.dt)

    def randomize(self, copy: int, rng: np.random.Generator, qpos: np.ndarray) -> np.ndarray:
        """Draw a copy's dynamics for an episode. Returns `qpos` with a little noise in the joints."""
        model, span, qpos = self.model, self.description.span, qpos.copy()
        if not self.description.randomize:
            return qpos
        friction, masses = rng.uniform(*span("friction")), rng.uniform(*span("mass"), model.nbody)
        stiffer, damper = rng.uniform(*span("gains"), (2, model.nu))
        fields = {name: getattr(model, name).copy() for name in ("geom_friction", "pair_friction", "actuator_biasprm")}
        fields["geom_friction"][:, 0] = fields["pair_friction"][:, :2] = friction
        fields["actuator_biasprm"][:, 1:3] *= np.c_[stiffer, damper]
        fields["actuator_gainprm"] = model.actuator_gainprm * stiffer[:, None]
        fields |= dict(body_mass=model.body_mass * masses, body_inertia=model.body_inertia * masses[:, None])
        self.set_parameters([copy], **fields)
        mass = np.average(masses, weights=model.body_mass)
        self.dynamics[copy] = friction, mass, stiffer.mean(), rng.uniform(*span("latency"))
        self.next_push[copy] = rng.uniform(*span("push_interval")) / self.dt
        qpos[self.columns] += rng.uniform(-0.02, 0.02, len(self.columns))
        return qpos

    def advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.was_pushed = self.steps >= self.next_push
        for copy in np.flatnonzero(self.was_pushed):
            rng = self.rngs[copy]
            self.data.qvel[copy, self.linear][:2] += rng.uniform(-1, 1, 2) * self.description.push
            self.next_push[copy] += rng.uniform(*self.description.span("push_interval")) / self.dt

        self.action_before[:], self.last_action[:] = self.last_action, actions.clip(-ACTION_LIMIT, ACTION_LIMIT)
        targets = self.targets(self.last_action)
        arrived = (np.arange(self.frame_skip) + 0.5) * self.model.opt.timestep > self.dynamics[:, 3:]  # (N, substeps)
        controls = np.where(arrived[..., None], targets[:, None], self.last_target[:, None])
        recorded = self.batch.rollout(self.frame_skip, controls, record=RECORDED if self.meter else ())
        self.measure()
        if self.meter:
            self.meter.add(self, recorded, targets - self.last_target)
        self.last_target[:] = targets
        failed = self.judge() | self.batch.warning.reshape(self.num_envs, -1).any(1)  # or gone unstable

        noise = self.noise * (2 * np.array([rng.random(len(self.noise)) for rng in self.rngs]) - 1)
        self.frames[:, :-1], self.frames[:, -1] = self.frames[:, 1:], self.sense(slice(None)) + noise
        rewards = np.array([weight * term(self) for weight, term in self.terms.values()])
        self.info["log"] = self.info.get("log", {}) | dict(zip(self.terms, rewards.mean(1).tolist(), strict=True))
        return rewards.sum(0), failed

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        obs, rewards, terminated, truncated, info = super().step(actions)
        return obs, rewards, terminated, truncated, info | self.info

    @property
    def introduction(self) -> str:
        """What was found or guessed, for a run to print."""
        told = self.deployment
        spans = [f"{key} {min(told[key]):.3g} to {max(told[key]):.3g}" for key in ("stiffness", "damping", "armature")]
        return f"The robot stands {self.height:.2f} m high on {', '.join(told['feet'])}, with {', '.join(spans)}"

    @property
    def deployment(self) -> dict[str, Any]:
        """What a controller needs beside the policy. The scripts write it into the ONNX file."""
        robot = self.robot
        terms = [{"name": name, "size": size, "meaning": self.sensed[name][2]} for name, size in self.sizes.items()]
        told = {
            "base": self.model.body(robot.root).name,
            "standing_height": round(float(self.floor + self.height), 4),
            "feet": [self.model.body(foot).name for foot in robot.feet],
            "joint_names": self.joint_names,
            "stiffness": robot.stiffness.tolist(),
            "damping": robot.damping.tolist(),
            "torque_limit": listed(robot.torque_limit),
            "armature": self.model.dof_armature[self.dofs].tolist(),
            "speed_limit": listed(robot.speed_limit),
            "joint_limits": [listed(limits) for limits in self.limits.T],
            "clip_targets": self.description.clip_targets,
            "default_pose": self.default_pose.tolist(),
            "action_scale": robot.action_scale.tolist(),
            "control_period": self.description.control_period,
            "history": self.description.history,
            "history_order": "frame by frame, oldest first: all terms of one frame, then all of the next",
            "observation_terms": terms,
            "mjcf": standalone_xml(self.description),
        }
        rest = {key: x for key, x in vars(self.description).items() if key not in (*told, "model", "package")}
        return told | {"description": rest}


def listed(limits: np.ndarray) -> list[float | None]:
    return [limit if abs(limit) < 1e9 else None for limit in limits.tolist()]
