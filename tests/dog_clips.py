"""A clip that the example dog can perform without having learned anything."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
from harness import ROOT
from scipy.spatial.transform import Rotation

from amp_kit.clip import save_clip

DOG = str(ROOT / "examples" / "dog" / "dog.toml")
ON_THE_DOG = ["--env-id", "amp_kit:Track-v0", "--env-kwargs", json.dumps({"description": DOG})]


def write_clip(path="bow.npz", seconds=1.0, turn=0.0, place=(0, 0), edit=lambda qpos: None, **more):
    """The dog stands and rocks a little."""
    dog = gym.make_vec("Track-v0", 1, description=DOG)
    times = np.arange(round(50 * seconds) + 1) / 50
    qpos = np.tile(dog.robot.standing, (len(times), 1))
    qpos[:, dog.columns[::2]] += 0.1 * np.sin(2 * np.pi * times)[:, None]
    qpos[:, :2], qpos[:, 3:7] = place, Rotation.from_euler("z", turn).as_quat(scalar_first=True)
    edit(qpos)
    save_clip(Path(path), dog.model, qpos, 50, **more)
    return path
