"""The example dog, and a clip that it can perform without having learned anything."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
from harness import ROOT
from scipy.spatial.transform import Rotation

from amp_kit.clip import save_clip

DOG = str(ROOT / "examples" / "dog" / "dog.toml")
ON_THE_DOG = ["--env-id", "amp_kit:Track-v0", "--env-kwargs", json.dumps({"description": DOG})]


def robots(count=2, env_id="Robot-v0", seed=0, **keys):
    envs = gym.make_vec(env_id, count, **({"description": DOG} if env_id == "Robot-v0" else {}) | keys)
    envs.reset(seed=seed)
    return envs


def hold(envs, steps, action=0.0):
    return [envs.step(np.full(envs.action_space.shape, action)) for _ in range(steps)]


def write_walk(path="walk.npz", speed=0.6, cadence=1.5, legs=(0, 0.5, 0.5, 0), turning=0.0):
    """The dog glides along, and bends each knee once a cycle, at its phase in `legs`."""

    def walk(qpos):
        times = np.arange(len(qpos)) / 50
        place = np.cumsum(speed * np.exp(1j * turning * times) / 50)
        qpos[:, 0], qpos[:, 1] = place.real, place.imag
        qpos[:, 3:7] = Rotation.from_euler("z", turning * times[:, None]).as_quat(scalar_first=True)
        bend = 0.3 * np.cos(2 * np.pi * (cadence * times[:, None] - legs)).clip(0)
        qpos[:, 7::2], qpos[:, 8::2] = 0.7 + bend, -1.4 - 2 * bend

    return write_clip(path, seconds=6, edit=walk)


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
