"""Motion features for any of Gymnasium's MuJoCo envs, and starts from a clip."""

import functools
import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np

from amp_kit.models import BALL, FREE, QPOS_WIDTH, SLIDE, robot_root


class MujocoFeatures:
    """Motion features for any MuJoCo body, blind to where it is and which way it faces: everything is measured in the
    root's frame. They are height, the up direction, joint angles, velocities and the positions of the limbs' ends."""

    def __init__(self, model: Any) -> None:
        self.model, self.data = model, mujoco.MjData(model)  # its own: the env's is left alone
        self.root = robot_root(model)
        bodies = np.flatnonzero(model.body_rootid == model.body_rootid[self.root])
        ours, at_root = np.isin(model.jnt_bodyid, bodies), model.jnt_bodyid == self.root
        travels = at_root & np.isin(model.jnt_type, (FREE, SLIDE))
        angles = ours & ~(at_root & travels.any())  # a root that travels has its pose in the height and up direction
        self.angles = np.repeat(angles, QPOS_WIDTH[model.jnt_type])
        self.balls = model.jnt_qposadr[model.jnt_type == BALL]
        linear = travels[model.dof_jntid] & (np.arange(model.nv) < model.jnt_dofadr[model.dof_jntid] + 3)
        self.rates = ours[model.dof_jntid] & ~linear
        free = model.jnt_type[model.dof_jntid[linear]] == FREE
        self.linear, self.axes = linear, np.eye(3) if free.any() else model.jnt_axis[model.dof_jntid[linear]]
        self.ends = bodies[~np.isin(bodies, model.body_parentid)]

        joints = np.array([model.joint(j).name or f"joint {j}" for j in range(model.njnt)])
        self.names = ["root height", *(f"root {what} {axis}" for what in ("up", "velocity") for axis in "xyz")]
        self.names += [f"{joint} angle" for joint in np.repeat(joints, QPOS_WIDTH[model.jnt_type])[self.angles]]
        self.names += [f"{joint} velocity" for joint in joints[model.dof_jntid][self.rates]]
        self.names += [f"{model.body(end).name or end} {axis}" for end in self.ends for axis in "xyz"]

    def __call__(self, qpos: np.ndarray, qvel: np.ndarray) -> np.ndarray:
        data = self.data
        data.qpos[:] = qpos
        for start in self.balls:
            data.qpos[start : start + 4] *= math.copysign(1, qpos[start])  # q and -q are one rotation
        mujoco.mj_kinematics(self.model, data)
        position, frame = data.xpos[self.root], data.xmat[self.root].reshape(3, 3)
        velocity, ends = qvel[self.linear] @ self.axes @ frame, (data.xpos[self.ends] - position) @ frame
        return np.concatenate(
            [position[2:], frame[2], velocity, data.qpos[self.angles], qvel[self.rates], ends.ravel()]
        )


def velocity_between(model: Any, before: np.ndarray, after: np.ndarray, dt: float) -> np.ndarray:
    """Clips have no velocities but these. So the policy's are measured alike, or the difference would give it away."""
    mujoco.mj_differentiatePos(model, qvel := np.empty(model.nv), dt, before, after)
    return qvel


class MotionEnv(gym.Wrapper):
    """A MuJoCo env that can start from a given state. Without an `amp` key, it observes (its own, default features)."""

    def __init__(self, env: gym.Env, has_amp_key: bool) -> None:
        super().__init__(env)
        sim: Any = env.unwrapped
        self.sim, self.features = sim, None if has_amp_key else MujocoFeatures(sim.model)
        self.draw_start: Callable[[np.random.Generator], Any] = lambda _: None
        self.own_reset, sim.reset_model = sim.reset_model, self.reset_model  # beneath the user's wrappers

    def reset_model(self) -> Any:
        """A clip's state replaces the first one that the env sets, so that a history which it then fills is right."""
        sim = self.sim
        start = functools.cache(lambda: self.draw_start(sim.np_random))  # drawn once, after the env's own draws

        def set_state(*own: Any, **named: Any) -> None:
            del sim.set_state  # the env's own method again
            sim.set_state(*own, **named)
            if start():
                sim.set_state(*start())

        sim.set_state = set_state
        obs = self.own_reset()
        vars(sim).pop("set_state", None)
        if not start() or np.array_equal(np.r_[sim.data.qpos, sim.data.qvel], np.concatenate(start())):
            return obs
        sim.set_state(*start())  # the env wrote its state in another way, or moved on from it
        return sim._get_obs()

    def with_features(self, obs: Any, qvel: np.ndarray) -> tuple[Any, np.ndarray]:
        assert self.features
        return obs, self.features(self.sim.data.qpos, qvel)

    def reset(self, **kwargs: Any) -> Any:
        obs, info = self.env.reset(**kwargs)
        return self.with_features(obs, self.sim.data.qvel) if self.features else obs, info

    def step(self, action: Any) -> Any:
        if not self.features:
            return self.env.step(action)
        before = self.sim.data.qpos.copy()
        obs, *rest = self.env.step(action)
        return self.with_features(obs, velocity_between(self.sim.model, before, self.sim.data.qpos, self.sim.dt)), *rest
