"""The reward terms that a description's `[rewards]` can weigh. Each takes the task after a step, and gives (N,)."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ppo_kit.errors import KitError
from ppo_kit.registry import import_named


def near(errors: np.ndarray, tolerance: float) -> np.ndarray:
    """1 without error, and 1/2 where the root mean square is `tolerance`. Unlike a Gaussian, it pulls from afar."""
    return 1 / (1 + np.square(errors).reshape(len(errors), -1).mean(1) / tolerance**2)


# ----------------------------------------------------- Any task -----------------------------------------------------


def action_rate(task: Any) -> np.ndarray:
    return np.square(task.last_action - task.action_before).mean(1)


def torque(task: Any) -> np.ndarray:
    return np.square(task.data.actuator_force).sum(1)


def power(task: Any) -> np.ndarray:
    return np.abs(task.data.actuator_force * task.data.qvel[:, task.dofs]).sum(1)


def joint_speed(task: Any) -> np.ndarray:
    return np.square(task.data.qvel[:, task.dofs]).sum(1)


def joint_limits(task: Any) -> np.ndarray:
    (low, high), pose = task.limits, task.data.qpos[:, task.columns]
    return np.maximum(np.abs(pose - (low + high) / 2) - 0.45 * (high - low), 0).sum(1)


def foot_slip(task: Any) -> np.ndarray:
    return (task.slip * task.planted).sum(1)


def impact(task: Any) -> np.ndarray:
    return np.square(task.landing_speed).sum(1)


def air_time(task: Any) -> np.ndarray:
    """Negative for a step of under a quarter of a second, and no greater beyond half a second."""
    return ((task.flight > 0) * (np.minimum(task.flight, 0.5) - 0.25)).sum(1)


def alive(task: Any) -> np.ndarray:
    return np.ones(task.num_envs)


# ------------------------------------------------------ Walking -------------------------------------------------------


def speed(task: Any) -> np.ndarray:
    tolerance = 0.15 * np.maximum(1, np.square(task.command[:, :2]).sum(1))  # so that a fast command still pulls
    return np.exp(-np.square(task.miss[:, :2]).sum(1) / tolerance)


def turning(task: Any) -> np.ndarray:
    return np.exp(-np.square(task.miss[:, 2]) / 0.25)


def swing(task: Any) -> np.ndarray:
    return near(task.clearance - task.gait.lift * task.arc, 0.2 * task.gait.lift)


def contacts(task: Any) -> np.ndarray:
    """A foot cannot rise before the weight is off it, so that counts as it shifts."""
    full_load = 2 * task.weight / len(task.robot.feet)
    relief = (1 - task.foot_forces[..., 2] / full_load).clip(0, 1)
    return np.where(task.arc > 0, relief**2, task.touching).mean(1) ** 3


def marching(task: Any) -> np.ndarray:
    """The two above are flat where a foot is far up that should be down, so a robot that has begun would never stop."""
    return ~task.is_stepping * task.clearance.clip(0).sum(1) / task.gait.lift


def footing(task: Any) -> np.ndarray:
    """The feet's middle belongs under the centre of mass, and ahead of that where it goes faster than it is told."""
    lean = (task.centre + task.toppling * task.centre_velocity - task.soles.mean(1)) @ [1, 1j, 0] / task.facing()
    return near(np.abs(lean - task.toppling * task.command @ [1, 1j, 0]), 0.1 * task.height)


def upright(task: Any) -> np.ndarray:
    return near(task.xmat[:, task.robot.root, 2, :2], 0.1)


def height(task: Any) -> np.ndarray:
    return near(task.base_height() - 0.97 * task.height, 0.06 * task.height)


def posture(task: Any) -> np.ndarray:
    return near(task.data.qpos[:, task.columns] - task.default_pose, 0.25)


# ----------------------------------------------------- Performing -----------------------------------------------------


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


SHARED: dict[Callable, float] = dict.fromkeys(
    [action_rate, torque, power, joint_speed, joint_limits, foot_slip, impact, air_time, alive], 0
)
WALKING = {speed: 0.33, turning: 0.2, swing: 0.25, contacts: 0.3, footing: 0.1}
WALKING |= {marching: -0.6, upright: 0.08, height: 0.03, posture: 0.05}
PERFORMING = {bodies: 0.25, balance: 0.2, heights: 0.15, joints: 0.1, orientation: 0.15, velocity: 0.15}
WEIGHTS: dict[str, dict[Callable, float]] = {
    "walk": WALKING | SHARED | {action_rate: -0.15, foot_slip: -0.04, impact: -0.05, alive: -0.35},
    "track": PERFORMING | SHARED,
}


def own_term(name: str) -> Callable:
    """A checkpoint may name it, so it has to be a function written in that module, and not one of Python's."""
    module, _, attribute = name.partition(":")
    is_allowed = module and module.partition(".")[0] not in sys.stdlib_module_names
    function = getattr(import_named(module, f"rewards: {name}"), attribute, None) if is_allowed else None
    if not (inspect.isfunction(function) and function.__module__ == module):
        raise KitError(f"rewards: {name} must be a function that a module of yours defines, as in my_module:my_term")

    def term(task: Any) -> np.ndarray:
        values = np.asarray(function(task), float)
        if values.shape != (task.num_envs,):
            raise KitError(f"rewards: {name} gave the shape {values.shape}. It must give one number for each copy")
        return values

    return term


def weighted_terms(task: str, given: dict[str, float]) -> dict[str, tuple[float, Callable]]:
    """The task's terms that count, with `given` in place of their own weights."""
    terms = {term.__name__: (given.get(term.__name__, weight), term) for term, weight in WEIGHTS[task].items()}
    for name in [name for name in given if name not in terms]:
        if ":" not in name:
            raise KitError(f"rewards: this task has no term {name!r}. It has {', '.join(terms)}, and module:function")
        terms[name] = given[name], own_term(name)
    if not any(weight for weight, _ in terms.values()):
        raise KitError("rewards: every weight is 0")
    return {name: (weight, term) for name, (weight, term) in terms.items() if weight}
