"""Copies of a robot, each told a forward, sideways and turning speed. Shapes: N copies, J driven joints."""

from functools import cached_property
from typing import Any

import mujoco
import numpy as np

from amp_kit.legged.base import ACTION_LIMIT, Legged
from amp_kit.legged.description import COMMANDS
from amp_kit.twins import MIRROR, twin_joints
from ppo_kit.errors import KitError


class Robots(Legged):
    TASK = "walk"
    SENSED = {
        "angular_velocity": (3, 0.2, "rad/s, in the base's frame"),
        "projected_gravity": (3, 0.05, "the unit vector that points down, in the base's frame"),
        "command": (3, 0.0, "forward m/s, leftward m/s and anticlockwise rad/s"),
        "joint_positions": (None, 0.01, "less default_pose"),
        "joint_velocities": (None, 1.0, "a second"),
        "last_action": (None, 0.0, "the policy's last output; zeros at the start"),
    }

    def __init__(self, num_envs: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(num_envs, *args, **kwargs)
        self.command = np.zeros((num_envs, 3))

    def begin(self, copy: int, rng: np.random.Generator) -> None:
        self.command[copy] = [rng.uniform(*self.description.span(key)) for key in COMMANDS]
        from_clip = self.place(copy, rng, self.randomize(copy, rng, self.robot.standing))
        holding = (self.data.qpos[copy, self.columns] - self.default_pose) / self.robot.action_scale
        self.last_action[copy] = holding.clip(-ACTION_LIMIT, ACTION_LIMIT) * from_clip
        self.last_target[copy] = self.targets(self.last_action[copy])

    def targets(self, actions: np.ndarray) -> np.ndarray:
        return self.default_pose + self.robot.action_scale * actions

    def judge(self) -> np.ndarray:
        self.miss = self.info["velocity_error"] = self.travel() - self.command
        root = self.robot.root
        down = (self.xpos[:, root, 2] - self.floor < 0.5 * self.height) | (self.xmat[:, root, 2, 2] < 0.5)
        return self.fallen() | down

    def travel(self) -> np.ndarray:
        """(N, 3): the speeds that `command` asks for, as they were over the last step."""
        base, (vx, vy, _) = self.xmat[:, self.robot.root], self.mean_qvel[:, self.linear].T
        heading = np.arctan2(base[:, 1, 0], base[:, 0, 0])
        cos, sin = np.cos(heading), np.sin(heading)
        return np.c_[cos * vx + sin * vy, cos * vy - sin * vx, (base[:, 2] * self.mean_qvel[:, self.angular]).sum(1)]

    def sense(self, copies: slice) -> np.ndarray:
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
        return super().deployment | {"command_ranges": [self.description.span(key) for key in COMMANDS]}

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
