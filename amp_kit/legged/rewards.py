"""The reward terms that a description's `[rewards]` can weigh. Each takes the task after a step, and gives (N,)."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ppo_kit.errors import KitError


def action_rate(task: Any) -> np.ndarray:
    return np.square(task.last_action - task.action_before).mean(1)


def speed(task: Any) -> np.ndarray:
    tolerance = 0.15 * np.maximum(1, np.square(task.command[:, :2]).sum(1))  # so that a fast command still pulls
    return np.exp(-np.square(task.miss[:, :2]).sum(1) / tolerance)


def turning(task: Any) -> np.ndarray:
    return np.exp(-np.square(task.miss[:, 2]) / 0.25)


def near(errors: np.ndarray, tolerance: float) -> np.ndarray:
    """1 without error, and 1/2 where the root mean square is `tolerance`. Unlike a Gaussian, it pulls from afar."""
    return 1 / (1 + np.square(errors).reshape(len(errors), -1).mean(1) / tolerance**2)


def bodies(task: Any) -> np.ndarray:
    return near(task.gap.bodies, 0.04 * task.height)


def heights(task: Any) -> np.ndarray:
    return near(task.gap.heights, 0.04 * task.height)


def joints(task: Any) -> np.ndarray:
    return near(task.gap.pose, 0.15)


def orientation(task: Any) -> np.ndarray:
    return near(task.gap.turn, 0.1)


def velocity(task: Any) -> np.ndarray:
    return near(task.gap.velocity, 0.25 * task.height**0.5)


def balance(task: Any) -> np.ndarray:
    """An action moves the capture point at once, where the fall that it foretells is a second away."""
    return near(task.gap.balance, 0.05 * task.height)


SHARED: dict[Callable, float] = {action_rate: 0}
WEIGHTS: dict[str, dict[Callable, float]] = {
    "walk": {speed: 0.7, turning: 0.3} | SHARED,
    "track": {bodies: 0.25, balance: 0.2, heights: 0.15, joints: 0.1, orientation: 0.15, velocity: 0.15} | SHARED,
}


def weighted_terms(task: str, given: dict[str, float]) -> dict[str, tuple[float, Callable]]:
    """The task's terms that count, with `given` in place of their own weights."""
    terms = {term.__name__: (given.get(term.__name__, weight), term) for term, weight in WEIGHTS[task].items()}
    for name in given.keys() - terms.keys():
        raise KitError(f"rewards: this task has no term {name!r}. It has {', '.join(terms)}")
    if not any(weight for weight, _ in terms.values()):
        raise KitError("rewards: every weight is 0")
    return {name: (weight, term) for name, (weight, term) in terms.items() if weight}
