"""A task for dog.xml: go forward at a given speed. To make it yours, change the file, the start and the reward."""

import math
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.mujoco import MujocoEnv


class Dog(MujocoEnv):
    metadata = {"render_modes": ["human", "rgb_array", "depth_array"], "render_fps": 40}

    def __init__(self, speed: float = 0.6, **kwargs: Any) -> None:
        model = str(Path(__file__).with_name("dog.xml").resolve())
        super().__init__(model, frame_skip=5, observation_space=None, camera_name="track", **kwargs)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self._get_obs().shape, np.float64)
        self.speed = speed
        self.init_qpos[7:] = self.model.actuator_ctrlrange.mean(axis=1)  # standing, in the middle of each range

    def _get_obs(self) -> np.ndarray:
        """Read from the simulator, not from a copy: ppo_amp.py may have put the body in a pose of the clip."""
        return np.concatenate([self.data.qpos[2:], self.data.qvel])

    def reset_model(self) -> np.ndarray:
        self.set_state(self.init_qpos, self.np_random.normal(0, 0.05, self.model.nv))
        return self._get_obs()

    def step(self, action: np.ndarray) -> Any:
        before = self.data.qpos[0]
        self.do_simulation(action, self.frame_skip)
        speed = (self.data.qpos[0] - before) / self.dt
        reward = math.exp(-4 * (speed - self.speed) ** 2)  # in [0, 1], like the style reward
        return self._get_obs(), reward, bool(self.data.qpos[2] < 0.15), False, {}


gym.register("Dog-v0", entry_point=f"{__name__}:Dog", max_episode_steps=400)
