"""The torques that would play a clip if nothing went wrong. The policy has only the corrections to learn."""

import itertools
from typing import Any

import mujoco
import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import nnls

from amp_kit.floor import clearances, solid_geoms

CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))
PUSHES = np.array(
    [[0.4, 0, 1], [-0.4, 0, 1], [0, 0.4, 1], [0, -0.4, 1]]
)  # the edges of a cone that is safe from slipping


def feedforward(task: Any, qpos: np.ndarray, qvel: np.ndarray) -> np.ndarray:
    """(F, J): what the joints need, and what their servos' damping takes away at the clip's speed."""
    robot, dt = task.robot, task.dt
    qacc = gaussian_filter1d(qvel, 0.05 / dt, axis=0, order=1, mode="nearest") / dt
    torques = needed_torques(task, qpos, qvel, qacc).clip(-robot.torque_limit, robot.torque_limit)
    torques = gaussian_filter1d(torques, 0.03 / dt, axis=0, mode="nearest")
    return torques + robot.damping * qvel[:, task.dofs]


def needed_torques(task: Any, qpos: np.ndarray, qvel: np.ndarray, qacc: np.ndarray) -> np.ndarray:
    """Inverse dynamics. The floor pushes on what is nearest to it, and moves the base as the clip does as far as it
    can: a clip often leans where no foot could hold it."""
    model, data, geoms = task.model, mujoco.MjData(task.model), np.array(solid_geoms(task.model))
    heights = clearances(model, qpos, geoms.tolist())[0]
    base, worth = slice(task.linear.start, task.angular.stop), np.repeat([1, 1 / task.height], 3)  # forces, torques
    forces, torques = np.empty(model.nv), np.empty((len(qpos), len(task.dofs)))
    for frame, above in enumerate((heights - heights.min(1, keepdims=True)) / task.height):
        data.qpos[:], data.qvel[:], data.qacc[:] = qpos[frame], qvel[frame], qacc[frame]
        for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_comVel):
            stage(model, data)
        mujoco.mj_rne(model, data, True, forces)
        forces += model.dof_armature * qacc[frame] + model.dof_damping * qvel[frame]

        pushes, costs = [], []
        for geom, lowest in zip(geoms[above < 0.06], above[above < 0.06], strict=True):
            for point in (corners := sole(model, data, geom)):
                mujoco.mj_jac(model, data, jacobian := np.empty((3, model.nv)), None, point, model.geom_bodyid[geom])
                height = lowest + (point[2] - corners[0, 2]) / task.height
                pushes.append(PUSHES @ jacobian)
                costs += [0.2 + (height / 0.025) ** 2] * len(PUSHES)
        effects = np.concatenate(pushes)
        system = np.r_[(effects[:, base] * worth).T, np.diag(costs)]
        amounts = nnls(system, np.r_[forces[base] * worth, np.zeros(len(costs))])[0]
        torques[frame] = (forces - amounts @ effects)[task.dofs]
    return torques


def sole(model: mujoco.MjModel, data: mujoco.MjData, geom: int) -> np.ndarray:
    """The four lowest corners, in rising order, of a box that lies well within the geom."""
    centre, size = model.geom_aabb[geom].reshape(2, 3)
    corners = data.geom_xpos[geom] + (centre + 0.7 * size * CORNERS) @ data.geom_xmat[geom].reshape(3, 3).T
    return corners[corners[:, 2].argsort()[:4]]
