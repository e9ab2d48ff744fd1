"""Humanoid tasks and motion-capture tools for AMP. Importing the package registers its two environments."""

import gymnasium as gym

from amp_kit.synthetic import synthetic_walk

__all__ = ["synthetic_walk"]

gym.register("Humanoid2D-v0", entry_point="amp_kit.humanoid:Humanoid2D", max_episode_steps=300)
gym.register("Humanoid3D-v0", entry_point="amp_kit.humanoid:Humanoid3D", max_episode_steps=300)
