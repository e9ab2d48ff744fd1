"""Writes trot.pkl, a synthetic trot for the dog in GMR's layout. It stands in for your retargeted motion capture."""

import pickle
from pathlib import Path

import numpy as np

FPS, SECONDS, SPEED, PERIOD = 60, 4, 0.6, 0.5
LIMB, HIP_HEIGHT, FOOT_RADIUS, LIFT = 0.18, 0.295, 0.022, 0.06
PHASES = {"front_right": 0.0, "rear_left": 0.0, "front_left": 0.5, "rear_right": 0.5}  # diagonal legs move together


def leg_angles(phase: np.ndarray) -> list[np.ndarray]:
    """Hip and knee, for a foot that stands still through the first half of a stride and swings in the second."""
    reach, swing = SPEED * PERIOD / 4, np.clip(2 * phase - 1, 0, 1)
    ahead = reach * np.where(phase < 0.5, 1 - 4 * phase, -np.cos(np.pi * swing))
    below = HIP_HEIGHT - FOOT_RADIUS - LIFT * np.sin(np.pi * swing) ** 2
    bend = np.arccos(np.hypot(ahead, below) / (2 * LIMB))
    return [bend - np.arctan2(ahead, below), -2 * bend]


if __name__ == "__main__":
    times = np.arange(SECONDS * FPS) / FPS
    clip = {
        "fps": FPS,
        "root_pos": np.outer(times, [SPEED, 0, 0]) + [0, 0, HIP_HEIGHT],
        "root_rot": np.tile([0.0, 0.0, 0.0, 1.0], (len(times), 1)),
        "dof_names": [f"{leg}_{joint}" for leg in PHASES for joint in ("hip", "knee")],
        "dof_pos": np.column_stack([x for shift in PHASES.values() for x in leg_angles((times / PERIOD + shift) % 1)]),
    }
    Path("trot.pkl").write_bytes(pickle.dumps(clip))
