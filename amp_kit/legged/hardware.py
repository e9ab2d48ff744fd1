"""What a policy asks of the motors and the feet, added up over the steps that `score` plays. Shapes: J joints."""

import collections
from typing import Any

import numpy as np

RECORDED = "actuator_force", "qvel", "sensordata"  # at every physics step, since peaks are brief


class Meter:
    """A task whose `meter` this is calls `add` after each step."""

    def __init__(self) -> None:
        self.peaks: dict[str, Any] = collections.defaultdict(float)
        self.sums: dict[str, Any] = collections.defaultdict(float)
        self.counts: dict[str, int] = collections.defaultdict(int)

    def add(self, task: Any, recorded: dict[str, np.ndarray], target_moves: np.ndarray) -> None:
        self.task, robot = task, task.robot
        torques, speeds = (np.abs(np.concatenate(x)) for x in (recorded["actuator_force"], recorded["qvel"]))
        forces = np.linalg.norm(task.forces_in(np.concatenate(recorded["sensordata"])), axis=2).ravel()
        for name, rows in dict(torque=torques, speed=speeds[:, task.dofs], force=forces).items():
            self.peaks[name] = np.maximum(self.peaks[name], rows.max(0))
        for name, rows in dict(
            torque=torques**2,
            saturated=torques > 0.99 * robot.torque_limit,
            action_rate=(target_moves.ravel() / task.dt) ** 2,
            foot_slip=task.slip[task.planted],
            impact_speed=task.landing_speed[task.flight > 0],
        ).items():
            self.sums[name] += rows.sum(0)
            self.counts[name] += len(rows)

    def report(self) -> dict[str, Any]:
        """A share is of the joint's own limit, for the joint where it is greatest. Without limits there is none."""
        task, robot = self.task, self.task.robot
        means = {name: total / max(1, self.counts[name]) for name, total in self.sums.items()}
        columns = dict(
            torque_peak=self.peaks["torque"],
            torque_rms=np.sqrt(means["torque"]),
            torque_limit=robot.torque_limit,
            saturated=means["saturated"],
            speed_peak=self.peaks["speed"],
            speed_limit=robot.speed_limit,
        )
        report: dict[str, Any] = {}
        for name in ("torque_peak", "torque_rms", "speed_peak"):
            limits = columns[f"{name.split('_')[0]}_limit"]
            worst = (shares := columns[name] / limits).argmax()
            is_known = np.isfinite(limits).any()
            report[name] = {"share": rounded(shares[worst]), "joint": task.joint_names[worst]} if is_known else None
        return report | {
            "action_rate": rounded(np.sqrt(means["action_rate"])),
            "foot_slip": rounded(means["foot_slip"]),
            "impact_speed": rounded(means["impact_speed"]),
            "impact_force": rounded(self.peaks["force"] / task.weight),
            "joints": {
                joint: {name: rounded(column[i]) for name, column in columns.items()}
                for i, joint in enumerate(task.joint_names)
            },
        }


def rounded(number: float) -> float | None:
    return round(float(number), 3) if np.isfinite(number) else None
