"""What physics asks of a clip: a lean that the feet can hold, and the torques that would then play it.

Shapes: F frames, J driven joints.
"""

import itertools
from typing import Any

import mujoco
import numpy as np
from scipy.ndimage import convolve1d, gaussian_filter1d
from scipy.optimize import nnls

from amp_kit.floor import clearances, solid_geoms

MAX_SHIFT = 0.1  # of the centre of mass, in standing heights
CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))
PUSHES = np.array(
    [[0.4, 0, 1], [-0.4, 0, 1], [0, 0.4, 1], [0, -0.4, 1]]
)  # the edges of a cone that is safe from slipping


def feedforward(task: Any, qpos: np.ndarray, qvel: np.ndarray) -> np.ndarray:
    """(F, J): what the joints need, and what their servos' damping takes away at the clip's speed."""
    robot = task.robot
    torques = inverse_dynamics(task, qpos, qvel)[0].clip(-robot.torque_limit, robot.torque_limit)
    return gaussian_filter1d(torques, 0.03 / task.dt, axis=0, mode="nearest") + robot.damping * qvel[:, task.dofs]


def balanced(task: Any, qpos: np.ndarray, qvel: np.ndarray) -> np.ndarray:
    """A person's clip leans where a robot's feet would tip. This moves the centre of mass back over them, by bending
    the joints with the feet in place. The ends stay as they are.

    An inverted pendulum's centre of pressure moves by e if its mass does by e smoothed with exp(-|t| / toppling).
    """
    model, data, qpos = task.model, mujoco.MjData(task.model), qpos.copy()
    reach = round(4 * task.toppling / task.dt)
    kernel = np.exp(-np.abs(np.arange(-reach, reach + 1)) * task.dt / task.toppling)
    shifts = convolve1d(inverse_dynamics(task, qpos, qvel)[1], kernel / kernel.sum(), axis=0, mode="constant")
    from_the_ends = np.minimum(np.arange(len(qpos)), np.arange(len(qpos))[::-1]) * task.dt
    shifts = shifts.clip(-MAX_SHIFT * task.height, MAX_SHIFT * task.height) * (from_the_ends[:, None] - 0.4).clip(0, 1)

    free, jacobians = np.r_[task.linear, task.dofs], np.zeros((1 + 2 * len(task.robot.feet), 3, model.nv))
    costs = np.diag(np.r_[[0.01] * 3, [0.05 * task.height] * len(task.dofs)])
    for pose, shift in zip(qpos, shifts, strict=True):
        data.qpos[:] = pose
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        mujoco.mj_jacSubtreeCom(model, data, jacobians[0], task.robot.root)
        for foot, moved, turned in zip(task.robot.feet, jacobians[1::2], jacobians[2::2], strict=True):
            mujoco.mj_jacBody(model, data, moved, turned, foot)
        jacobians[0, 2] = 0  # the height may give
        system, move = np.r_[jacobians.reshape(-1, model.nv)[:, free], costs], np.zeros(model.nv)
        move[free] = np.linalg.solve(system.T @ system, system[:2].T @ shift)
        mujoco.mj_integratePos(model, pose, move, 1)
    return qpos


def inverse_dynamics(task: Any, qpos: np.ndarray, qvel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The floor pushes on what is nearest to it, and moves the base as the clip does as far as it can. Returns the
    joints' torques, and (F, 2) the way from the centre of pressure that the clip needs to the one that it can have."""
    qacc = gaussian_filter1d(qvel, 0.05 / task.dt, axis=0, order=1, mode="nearest") / task.dt
    model, data, geoms = task.model, mujoco.MjData(task.model), np.array(solid_geoms(task.model))
    heights = clearances(model, qpos, geoms.tolist())[0]
    base, worth = slice(task.linear.start, task.angular.stop), np.repeat([1, 1 / task.height], 3)  # forces, torques
    forces, torques, misses = np.empty(model.nv), np.empty((len(qpos), len(task.dofs))), np.empty((len(qpos), 2))
    weight = 9.81 * model.body_subtreemass[task.robot.root]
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
        left = forces - amounts @ effects
        lever = data.xpos[task.robot.root] - [*data.subtree_com[task.robot.root, :2], task.floor]
        x, y, _ = data.xmat[task.robot.root].reshape(3, 3) @ left[task.angular] + np.cross(lever, left[task.linear])
        is_grounded = heights[frame].min() < 0.04 * task.height
        torques[frame], misses[frame] = left[task.dofs], is_grounded * np.array([y, -x]) / weight
    return torques, misses


def sole(model: mujoco.MjModel, data: mujoco.MjData, geom: int) -> np.ndarray:
    """The four lowest corners, in rising order, of a box that lies well within the geom."""
    centre, size = model.geom_aabb[geom].reshape(2, 3)
    corners = data.geom_xpos[geom] + (centre + 0.6 * size * CORNERS) @ data.geom_xmat[geom].reshape(3, 3).T
    return corners[corners[:, 2].argsort()[:4]]
