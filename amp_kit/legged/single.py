"""One robot as an ordinary env, for videos, wrappers and the kit's commands. It is a batch of one."""

import copy
import pickle
from functools import cached_property
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer
from gymnasium.envs.registration import load_env_creator

from amp_kit.legged.build import build
from amp_kit.legged.ghost import Stage
from amp_kit.legged.task import Robots
from amp_kit.legged.terrain import SHOWN, tiles_of
from amp_kit.legged.track import Performers
from ppo_kit.errors import KitError

STATE = mujoco.mjtState.mjSTATE_INTEGRATION


class Robot(gym.Env):
    """Its batch is of the `vector_entry_point` that it is registered with, so that a subclass of the task is the one
    that is filmed and scored. Gymnasium tells it that only after making it."""

    metadata = {"render_modes": ["human", "rgb_array"]}  # noqa: RUF012
    batched: Any = Robots
    passed_on: tuple[str, ...] = ("dt", "amp_names", "mirror", "deployment", "speed_limits", "coverage", "introduction")

    def __init__(self, render_mode: str | None = None, **description: Any) -> None:
        self.render_mode, self.description, self._spec = render_mode, description, None
        self.draw_start: Any = lambda _: None

    @property
    def spec(self) -> Any:
        return self._spec

    @spec.setter
    def spec(self, spec: Any) -> None:
        self._spec, entry = spec, spec.vector_entry_point or self.batched
        self.batched = load_env_creator(entry) if isinstance(entry, str) else entry
        self.metadata = self.metadata | {"render_fps": 1 / self.robots.dt}
        if hasattr(self.robots, "state_dict"):
            self.state_dict, self.load_state_dict = self.robots.state_dict, self.robots.load_state_dict

    @cached_property
    def robots(self) -> Any:
        robots = self.batched(1, **self.description)
        robots.draw_start = lambda rng: self.draw_start(rng)
        return robots

    def __getattr__(self, name: str) -> Any:
        if name in ("observation_space", "action_space"):
            return getattr(self.robots, f"single_{name}")
        if name == "mujoco_renderer" and self.render_mode:
            self.mujoco_renderer = MujocoRenderer(*self.scene(), width=320, height=240, camera_name="track")
            return self.mujoco_renderer
        if name not in self.passed_on:
            raise AttributeError(name)
        return getattr(self.robots, name)

    @cached_property
    def model(self) -> mujoco.MjModel:
        """Before any randomization, and only to be read."""
        return copy.copy(self.robots.model)

    @cached_property
    def data(self) -> mujoco.MjData:
        """From its first use it is computed in full after each step, and what is written to its state takes effect."""
        self._own_model, data = self.robots.batch.get_model(0), mujoco.MjData(self.robots.model)
        self._read_state(data)
        return data

    def _read_state(self, data: mujoco.MjData) -> None:
        self.robots.batch.get_model(0, self._own_model)
        self.robots.batch.get_data(0, data)
        warm_start = data.qacc_warmstart.copy()
        for stage in (mujoco.mj_forward, mujoco.mj_rnePostConstraint, mujoco.mj_subtreeVel):
            stage(self._own_model, data)
        data.qacc_warmstart[:] = warm_start  # so that looking changes nothing

    @cached_property
    def model_for_show(self) -> mujoco.MjModel:
        """With the meshes that the batch's lacks."""
        return build(self.robots.description, visuals=True).model

    @cached_property
    def _data_for_show(self) -> mujoco.MjData:
        return mujoco.MjData(self.model_for_show)

    def scene(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        """What is filmed, brought up to date."""
        model, data = self.model_for_show, self._data_for_show
        if terrain := self.robots.terrain:
            tiles = tiles_of(model)
            model.geom_pos[tiles], model.geom_quat[tiles], model.geom_size[tiles] = terrain.lay(np.array([0]), SHOWN)
        data.qpos[:] = self.robots.data.qpos[0]
        for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight):
            stage(model, data)
        return model, data

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        return self._observation(self.robots.reset(seed=seed, options=options)[0]), {}

    def step(self, action: np.ndarray) -> Any:
        robots = self.robots
        if "model" in vars(self) and not robots.steps[0] and pickle.dumps(self.model) != pickle.dumps(robots.model):
            raise KitError("a change to the robot's `model` would have no effect. Change its description instead")
        if "data" in vars(self):
            if (self.data.qpos != robots.data.qpos[0]).any():  # it was put there, and has not travelled
                robots.put(0, self.data.qpos, self.data.qvel)
            mujoco.mj_getState(self._own_model, self.data, robots.batch.state[0], STATE)
        rewards, terminated = robots.advance(np.reshape(action, (1, -1)))  # its own `step` would reset it
        robots.steps += 1
        if self.render_mode == "human":
            self.render()
        info = {key: x if key == "log" else x[0] for key, x in robots.info.items()}
        obs, truncated = self._observation(robots.observe()), robots.out_of_time()
        return obs, float(rewards[0]), bool(terminated[0]), bool(truncated[0]), info

    def render(self) -> Any:
        if not self.render_mode:
            return None
        self.scene()
        return self.mujoco_renderer.render(self.render_mode)

    def close(self) -> None:
        if "mujoco_renderer" in vars(self):
            self.mujoco_renderer.close()

    def _observation(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if "data" in vars(self):
            self._read_state(self.data)
        return {key: rows[0] for key, rows in batch.items()}


class Performer(Robot):
    batched = Performers
    passed_on = ("dt", "deployment", "speed_limits", "clips", "practise", "try_clip", "problems", "introduction")
    video_seconds = 60

    @cached_property
    def stage(self) -> Stage:
        return Stage(self.robots)

    def scene(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        robots = self.robots
        return self.stage.show(robots.data.qpos[0], robots.routine.given[robots.frame[0]])


def task_of(env: Any) -> Any:
    """The batch behind a robot's env of either form. Any other env is given back unwrapped."""
    return env.unwrapped.robots if isinstance(env.unwrapped, Robot) else env.unwrapped
