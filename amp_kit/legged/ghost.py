"""A scene to film, with the clip as a ghost beside the robot."""

from typing import Any

import mujoco
import numpy as np

from amp_kit.legged.build import build
from amp_kit.legged.routine import base_columns

COLOUR = 0.3, 0.9, 0.6, 0.55
APART = 1.3  # standing heights between the two


class Stage:
    def __init__(self, task: Any) -> None:
        spec, twin = (build(task.description, visuals=True).spec for _ in range(2))
        camera = spec.camera("track")
        twin.delete(twin.camera("track"))
        ghost = spec.worldbody.add_frame().attach_body(twin.bodies[task.robot.root], "ghost/")
        for geom in ghost.find_all("geom"):
            geom.material, geom.rgba = "", COLOUR
        camera.mode, camera.alt.type = mujoco.mjtCamLight.mjCAMLIGHT_TRACK, mujoco.mjtOrientation.mjORIENTATION_XYAXES
        camera.alt.xyaxes, self.aside = [1, 2, 0, -0.2, 0.1, 1], APART * task.height * np.array([1, 2]) / 5**0.5
        camera.pos, camera.fovy = np.array([3.2, -1.6, 0.85]) * task.height + [*self.aside / 2, 0], 45
        self.model, self.position = spec.compile(), base_columns(task.model)[0].start
        self.data, self.joints = mujoco.MjData(self.model), robot_columns(task.model, task.robot.root)

    def show(self, qpos: np.ndarray, wanted: np.ndarray) -> tuple[mujoco.MjModel, mujoco.MjData]:
        """The ghost keeps its place beside the robot, however far that has drifted."""
        ghost = wanted[self.joints]
        ghost[:2] = qpos[self.position : self.position + 2] + self.aside
        self.data.qpos[:] = np.r_[qpos, ghost]
        for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight):
            stage(self.model, self.data)
        return self.model, self.data


def robot_columns(model: mujoco.MjModel, root: int) -> np.ndarray:
    """Those of qpos that are the robot's."""
    widths = np.diff(np.r_[model.jnt_qposadr, model.nq])
    return np.flatnonzero(np.repeat(model.body_rootid[model.jnt_bodyid] == root, widths))
