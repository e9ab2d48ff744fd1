"""Which joint of a model is the mirror image of which."""

from collections.abc import Sequence

import mujoco
import numpy as np

from ppo_kit.errors import KitError

MIRROR = np.array([1, -1, 1])


def twin_joints(model: mujoco.MjModel, joints: list[int], sides: Sequence[str] = ()) -> dict[int, tuple[int, int]]:
    """For each hinge and slide of `joints`, its twin across Y and the sign between their motions. Twins are found by
    their places and axes at rest or, given the two words for the `sides`, by their names."""
    data, slide = mujoco.MjData(model), mujoco.mjtJoint.mjJNT_SLIDE.value
    mujoco.mj_kinematics(model, data)
    anchors, twins = data.xanchor - data.xanchor[joints[0]] * [0, 1, 0], {}
    names = np.array([model.joint(joint).name for joint in range(model.njnt)])
    for joint in (joint for joint in joints if model.jnt_type[joint] >= slide):
        alignment = data.xaxis @ (data.xaxis[joint] * (MIRROR if model.jnt_type[joint] == slide else -MIRROR))
        distance = np.linalg.norm(anchors - anchors[joint] * MIRROR, axis=1)
        distance[joint] += 1e-6  # a planar robot's two legs may lie at one place
        if sides:
            one, other = sides if sides[0] in names[joint] else sides[::-1]
            distance = np.where(names == names[joint].replace(one, other), 0, np.inf)
        distance[(model.jnt_type != model.jnt_type[joint]) | (np.abs(alignment) < 0.98)] = np.inf
        twin = joints[distance[joints].argmin()]
        if distance[twin] > 0.03:
            raise KitError(f"mirroring needs a model that is symmetric in Y, and {names[joint]} has no twin")
        twins[joint] = twin, int(np.sign(alignment[twin]))
    return twins
