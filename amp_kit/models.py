"""Facts about MuJoCo models that the trainer and the tools must agree on."""

from typing import Any

import numpy as np

FREE, BALL, SLIDE, HINGE = range(4)  # MuJoCo's joint types
QPOS_WIDTH = np.array([7, 4, 1, 1])


def robot_root(model: Any) -> int:
    """The robot's base body, in a scene that may hold other things. The robot is the tree with driven joints, or else
    with the most. Its base is the body that travels, or the top of the tree if the robot is fixed in place."""
    driven, trees = model.actuator_trnid[model.actuator_trntype == 0, 0], model.body_rootid[model.jnt_bodyid]
    top = trees[driven[0]] if len(driven) else np.bincount(trees).argmax()
    first = model.jnt_bodyid[trees == top][0]
    undriven = np.setdiff1d(np.flatnonzero(model.jnt_bodyid == first), driven)
    return int(first if SLIDE in model.jnt_type[undriven] else top)  # a free joint is always at the top
