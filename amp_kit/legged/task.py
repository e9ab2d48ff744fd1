"""Copies of a robot, each told a forward, sideways and turning speed. Shapes: N copies, J driven joints, H frames."""

from functools import cached_property
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np

from amp_kit.bodies import Bodies
from amp_kit.legged.build import build
from amp_kit.legged.description import read_description
from amp_kit.twins import MIRROR, twin_joints
from ppo_kit.errors import KitError

ACTION_LIMIT = 4.0  # a joint's target is its default + action_scale * action
COMMANDS = ("forward", "sideways", "turn")
SENSED = {  # one frame of what the actor sees: each term's noise at its widest, and what it is
    "angular_velocity": (0.2, "rad/s, in the base's frame"),
    "projected_gravity": (0.05, "the unit vector that points down, in the base's frame"),
    "command": (0.0, "forward m/s, leftward m/s and anticlockwise rad/s"),
    "joint_positions": (0.01, "less default_pose"),
    "joint_velocities": (1.0, "a second"),
    "last_action": (0.0, "the policy's last output; zeros at the start"),
}


class Robots(Bodies):
    def __init__(
        self,
        num_envs: int,
        num_threads: int | None = None,
        max_episode_steps: int | None = None,
        description: str | None = None,
        **overrides: Any,
    ) -> None:
        self.description = wanted = read_description(description, **overrides)
        self.robot = robot = build(wanted)
        super().__init__(model := robot.model, num_envs, num_threads, max_episode_steps, robot.frame_skip)
        if wanted.randomize and wanted.span("latency")[1] > wanted.control_period:
            raise KitError(f"latency is {wanted.latency}: it must be within control_period, {wanted.control_period} s")
        self.single_action_space = gym.spaces.Box(-ACTION_LIMIT, ACTION_LIMIT, (model.nu,), np.float32)
        self.columns, self.dofs = model.jnt_qposadr[robot.joints], model.jnt_dofadr[robot.joints]
        self.default_pose, self.joint_names = robot.standing[self.columns], [model.joint(j).name for j in robot.joints]
        first = model.body_dofadr[robot.root]
        self.linear, self.angular = slice(first, first + 3), slice(first + 3, first + 6)
        bodies = np.flatnonzero(model.body_rootid == robot.root)
        self.ends = bodies[~np.isin(bodies, model.body_parentid)]
        self.floor = model.geom_pos[model.sensor_objid[0], 2]
        self.height = robot.standing[model.jnt_qposadr[model.body_jntadr[robot.root]] + 2] - self.floor

        self.sizes = dict(zip(SENSED, [3, 3, 3, model.nu, model.nu, model.nu], strict=True))
        widest = np.repeat([noise for noise, _ in SENSED.values()], list(self.sizes.values()))
        self.noise = widest * wanted.noise * wanted.randomize
        self.frames = np.zeros((num_envs, wanted.history, len(widest)))  # oldest first
        self.command, self.last_action = np.zeros((num_envs, 3)), np.zeros((num_envs, model.nu))
        self.dynamics = np.zeros((num_envs, 4))  # friction, mass, gains and latency as drawn, for the critic
        self.next_push = np.full(num_envs, np.inf)  # in steps

    def start(self, copy: int, rng: np.random.Generator) -> None:
        wanted, qpos = self.description, self.robot.standing.copy()
        self.command[copy] = [rng.uniform(*wanted.span(key)) for key in COMMANDS]
        if wanted.randomize:
            self.randomize(copy, rng)
            qpos[self.columns] += rng.uniform(-0.02, 0.02, len(self.columns))
        from_clip = self.place(copy, rng, qpos)
        holding = (self.data.qpos[copy, self.columns] - self.default_pose) / self.robot.action_scale
        self.last_action[copy] = holding.clip(-ACTION_LIMIT, ACTION_LIMIT) * from_clip
        self.frames[copy] = self.sense(slice(copy, copy + 1)) + rng.uniform(-self.noise, self.noise)

    def randomize(self, copy: int, rng: np.random.Generator) -> None:
        model, span = self.model, self.description.span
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

    def advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        for copy in np.flatnonzero(self.steps >= self.next_push):
            rng = self.rngs[copy]
            self.data.qvel[copy, self.linear][:2] += rng.uniform(-1, 1, 2) * self.description.push
            self.next_push[copy] += rng.uniform(*self.description.span("push_interval")) / self.dt

        actions = actions.clip(-ACTION_LIMIT, ACTION_LIMIT)
        arrived = (np.arange(self.frame_skip) + 0.5) * self.model.opt.timestep > self.dynamics[:, 3:]  # (N, substeps)
        in_force = np.where(arrived[..., None], actions[:, None], self.last_action[:, None])
        self.batch.rollout(self.frame_skip, self.default_pose + self.robot.action_scale * in_force)
        self.last_action[:] = actions
        self.measure()
        noise = self.noise * (2 * np.array([rng.random(len(self.noise)) for rng in self.rngs]) - 1)
        self.frames[:, :-1], self.frames[:, -1] = self.frames[:, 1:], self.sense(slice(None)) + noise

        error = np.square(self.travel() - self.command)
        tolerance = 0.15 * np.maximum(1, np.square(self.command[:, :2]).sum(1))  # so that a fast command still pulls
        rewards = 0.7 * np.exp(-error[:, :2].sum(1) / tolerance) + 0.3 * np.exp(-error[:, 2] / 0.25)
        root = self.robot.root
        down = (self.xpos[:, root, 2] - self.floor < 0.5 * self.height) | (self.xmat[:, root, 2, 2] < 0.5)
        unstable = self.batch.warning.reshape(self.num_envs, -1).any(1)
        return rewards, self.fallen() | down | unstable

    def travel(self) -> np.ndarray:
        """(N, 3): the speeds that `command` asks for, as they were over the last step."""
        base, (vx, vy, _) = self.xmat[:, self.robot.root], self.mean_qvel[:, self.linear].T
        heading = np.arctan2(base[:, 1, 0], base[:, 0, 0])
        cos, sin = np.cos(heading), np.sin(heading)
        return np.c_[cos * vx + sin * vy, cos * vy - sin * vx, (base[:, 2] * self.mean_qvel[:, self.angular]).sum(1)]

    def sense(self, copies: slice) -> np.ndarray:
        """A frame of SENSED, without its noise."""
        qpos, qvel, down = self.data.qpos[copies], self.data.qvel[copies], -self.xmat[copies, self.robot.root, 2]
        joints = qpos[:, self.columns] - self.default_pose, qvel[:, self.dofs], self.last_action[copies]
        return np.concatenate([qvel[:, self.angular], down, self.command[copies], *joints], 1)

    def observe(self) -> dict[str, np.ndarray]:
        root, velocity = self.robot.root, self.mean_qvel
        base = self.xmat[:, root]
        vectors = np.concatenate([velocity[:, None, self.linear], self.xpos[:, self.ends] - self.xpos[:, [root]]], 1)
        unseen = np.c_[self.xpos[:, root, 2], (vectors @ base).reshape(self.num_envs, -1)]
        joints = self.data.qpos[:, self.columns] - self.default_pose, velocity[:, self.dofs]
        return {
            "policy": self.frames.reshape(self.num_envs, -1).copy(),
            "critic": np.concatenate(
                [self.sense(slice(None)), unseen, self.data.sensordata[:, 1:] > 0, self.dynamics], 1
            ),
            "amp": np.concatenate([unseen, velocity[:, self.angular], -base[:, 2], *joints], 1),
        }

    @property
    def amp_names(self) -> list[str]:
        vectors = ["base velocity", *(self.model.body(end).name for end in self.ends), "base spin", "gravity"]
        joints = [f"{joint} {what}" for what in ("offset", "velocity") for joint in self.joint_names]
        return ["base height", *(f"{vector} {axis}" for vector in vectors for axis in "xyz"), *joints]

    @property
    def deployment(self) -> dict[str, Any]:
        """What a controller needs beside the policy. The scripts write it into the ONNX file."""
        robot = self.robot
        terms = [{"name": name, "size": size, "meaning": SENSED[name][1]} for name, size in self.sizes.items()]
        return {
            "base": self.model.body(robot.root).name,
            "standing_height": round(float(self.floor + self.height), 4),
            "feet": [self.model.body(foot).name for foot in robot.feet],
            "command_ranges": [self.description.span(key) for key in COMMANDS],
            "joint_names": self.joint_names,
            "stiffness": robot.stiffness.tolist(),
            "damping": robot.damping.tolist(),
            "torque_limit": [limit if limit < np.inf else None for limit in robot.torque_limit.tolist()],
            "default_pose": self.default_pose.tolist(),
            "action_scale": robot.action_scale.tolist(),
            "control_period": self.description.control_period,
            "history": self.description.history,
            "observation_terms": terms,
        }

    @cached_property
    def mirror(self) -> dict[str, tuple[list[int], list[int]]]:
        """For each key and the action, the order and the signs that exchange left and right."""
        model, robot = self.model, self.robot
        twins = twin_joints(model, [model.body_jntadr[robot.root], *robot.joints], self.description.sides)
        order, signs = np.array([(robot.joints.index(twin), sign) for twin, sign in twins.values()]).T
        offsets = self.default_pose - model.qpos0[self.columns]
        same = {key: (x, x[order]) for key in ("stiffness", "damping", "action_scale") for x in [getattr(robot, key)]}
        for key, (ours, theirs) in (same | {"default_pose": (offsets, signs * offsets[order])}).items():
            for i in np.flatnonzero(~np.isclose(ours, theirs, rtol=1e-2, atol=1e-3))[:1]:
                raise KitError(f"mirroring needs a symmetric {key}, and {self.joint_names[i]}'s is not")
        data = mujoco.MjData(model)
        mujoco.mj_kinematics(model, data)
        places = (data.xpos - data.xpos[robot.root]) @ data.xmat[robot.root].reshape(3, 3)

        def twins_of(bodies: Any) -> np.ndarray:
            return np.linalg.norm(places[bodies, None] * MIRROR - places[bodies], axis=2).argmin(1)

        def joined(*parts: tuple[Any, Any]) -> tuple[list[int], list[int]]:
            starts = np.cumsum([0, *(len(order) for order, _ in parts)])
            orders = [start + np.array(order) for start, (order, _) in zip(starts, parts, strict=False)]
            return np.concatenate(orders).tolist(), [int(x) for o, s in parts for x in np.broadcast_to(s, len(o))]

        vector, spin, joints = (range(3), MIRROR), (range(3), -MIRROR), (order, signs)
        ends = (3 * twins_of(self.ends)[:, None] + range(3)).ravel(), np.tile(MIRROR, len(self.ends))
        frame = joined(spin, vector, (range(3), [1, -1, -1]), joints, joints, joints)
        unseen = joined(([0], 1), vector, ends)
        return {
            "policy": joined(*[frame] * self.description.history),
            "critic": joined(frame, unseen, (twins_of(robot.feet), 1), (range(4), 1)),
            "amp": joined(unseen, spin, vector, joints, joints),
            "action": joined(joints),
        }
