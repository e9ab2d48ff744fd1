"""A wrapper of one's own: Pendulum without its angular velocity, which a stack of frames then makes up for.

python ppo_fast.py --env-id Pendulum-v1 --total-timesteps 250000 \\
    --env-wrappers '{"examples.hide_velocity:HideVelocity": {}, "FrameStackObservation": {"stack_size": 4}}'
"""

import gymnasium as gym
import numpy as np


class HideVelocity(gym.ObservationWrapper):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = gym.spaces.Box(-1, 1, (2,))

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation[:2]  # the cosine and the sine of the angle
