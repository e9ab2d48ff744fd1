"""One robot as an ordinary env, for videos, wrappers and the kit's commands. It is a batch of one."""

from functools import cached_property
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer

from amp_kit.legged.base import Legged
from amp_kit.legged.build import build
from amp_kit.legged.ghost import Stage
from amp_kit.legged.task import Robots
from amp_kit.legged.track import Performers


class Robot(gym.Env):
    metadata = {"render_modes": ["human", "rgb_array"]}  # noqa: RUF012
    batched: type[Legged] = Robots
    passed_on: tuple[str, ...] = ("dt", "amp_names", "mirror", "deployment", "speed_limits")

    def __init__(self, render_mode: str | None = None, **description: Any) -> None:
        self.robots: Any = self.batched(1, **description)
        self.robots.draw_start = lambda rng: self.draw_start(rng)
        self.draw_start: Any = lambda _: None
        self.observation_space = self.robots.single_observation_space
        self.action_space = self.robots.single_action_space
        self.render_mode, self.metadata = render_mode, self.metadata | {"render_fps": 1 / self.dt}
        if render_mode:
            self.mujoco_renderer = MujocoRenderer(*self.scene(), width=320, height=240, camera_name="track")

    def __getattr__(self, name: str) -> Any:
        if name not in self.passed_on:
            raise AttributeError(name)
        return getattr(self.robots, name)

    @cached_property
    def model(self) -> mujoco.MjModel:
        """With the meshes that are only for show, which the batch's lacks."""
        return build(self.robots.description, visuals=True).model

    @cached_property
    def _data(self) -> mujoco.MjData:
        return mujoco.MjData(self.model)

    @property
    def data(self) -> mujoco.MjData:
        """A copy of the state: writing to it does not move the robot."""
        self._data.qpos[:], self._data.qvel[:] = self.robots.data.qpos[0], self.robots.data.qvel[0]
        return self._data

    def scene(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        """What is filmed, brought up to date."""
        mujoco.mj_fwdPosition(self.model, self.data)
        return self.model, self._data

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        return self._observation(self.robots.reset(seed=seed, options=options)[0]), {}

    def step(self, action: np.ndarray) -> Any:
        rewards, terminated = self.robots.advance(np.reshape(action, (1, -1)))  # its own `step` would reset it
        self.robots.steps += 1
        if self.render_mode == "human":
            self.render()
        info = {key: x if key == "log" else x[0] for key, x in self.robots.info.items()}
        obs, truncated = self._observation(self.robots.observe()), self.robots.out_of_time()
        return obs, float(rewards[0]), bool(terminated[0]), bool(truncated[0]), info

    def render(self) -> Any:
        if not self.render_mode:
            return None
        self.scene()
        return self.mujoco_renderer.render(self.render_mode)

    def close(self) -> None:
        if self.render_mode:
            self.mujoco_renderer.close()

    @staticmethod
    def _observation(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {key: rows[0] for key, rows in batch.items()}


class Performer(Robot):
    batched = Performers
    passed_on = ("dt", "deployment", "speed_limits", "clips", "practise", "try_clip", "problems")
    video_seconds = 60

    @cached_property
    def stage(self) -> Stage:
        return Stage(self.robots)

    def scene(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        robots = self.robots
        return self.stage.show(robots.data.qpos[0], robots.routine.given[robots.frame[0]])
