"""The servos' targets that would play a clip if nothing went wrong. The policy has only the corrections to learn."""

from typing import Any

import mujoco
import numpy as np
from scipy.ndimage import gaussian_filter1d

from amp_kit.floor import clearances, solid_geoms


def servo_targets(task: Any, qpos: np.ndarray, qvel: np.ndarray) -> np.ndarray:
    """(F, J), each for the step after its frame. A servo's torque is stiffness * (target - angle) - damping * rate."""
    robot, dt = task.robot, task.dt
    qacc = gaussian_filter1d(qvel, 0.05 / dt, axis=0, order=1, mode="nearest") / dt
    torques = needed_torques(task, qpos, qvel, qacc).clip(-robot.torque_limit, robot.torque_limit)
    torques = gaussian_filter1d(torques, 0.03 / dt, axis=0, mode="nearest")
    import os
    torques *= float(os.environ.get("FF", 1))
    targets = qpos[:, task.columns] + (torques + robot.damping * qvel[:, task.dofs]) / robot.stiffness
    return (targets + np.r_[targets[1:], targets[-1:]]) / 2


def needed_torques(task: Any, qpos: np.ndarray, qvel: np.ndarray, qacc: np.ndarray) -> np.ndarray:
    """Inverse dynamics. The floor gives the least wrenches that move the base, mostly through the lowest bodies."""
    model, data, geoms = task.model, mujoco.MjData(task.model), solid_geoms(task.model)
    heights, centres = clearances(model, qpos, geoms)
    base, owners = slice(task.linear.start, task.angular.stop), model.geom_bodyid[geoms]
    ease = np.repeat([1, 0.05 * task.height], 3) ** 2  # a foot bears a force far better than a torque
    forces, torques = np.empty(model.nv), np.empty((len(qpos), len(task.dofs)))
    for frame, above in enumerate((heights - heights.min(1, keepdims=True)) / task.height):
        data.qpos[:], data.qvel[:], data.qacc[:] = qpos[frame], qvel[frame], qacc[frame]
        for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_comVel):
            stage(model, data)
        mujoco.mj_rne(model, data, True, forces)
        forces += model.dof_armature * qacc[frame] + model.dof_damping * qvel[frame]

        touching = np.unique(owners[above < 0.05])
        jacobians, weights = np.empty((len(touching), 6, model.nv)), []
        for body, jacobian in zip(touching, jacobians, strict=True):
            sole = centres[frame, owners == body].mean(0)
            sole[2] = task.floor
            mujoco.mj_jac(model, data, jacobian[:3], jacobian[3:], sole, body)
            weights.append(ease * np.exp(-np.square(above[owners == body].min() / 0.02)))
        stacked, scale = jacobians.reshape(-1, model.nv), np.sqrt(np.ravel(weights))
        wrenches = scale * np.linalg.lstsq(stacked[:, base].T * scale, forces[base])[0]
        torques[frame] = (forces - wrenches @ stacked)[task.dofs]
    return torques
