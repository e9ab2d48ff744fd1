"""A synthetic walk: textbook gait angles played on the humanoid, with the root placed so that the stance foot holds."""

from typing import Any

import numpy as np

from ppo_kit.errors import KitError

SPEED, CYCLES, FRAMES_PER_CYCLE = 1.0, 4, 72  # m/s

# Degrees about each hinge of the right side, by percent of the gait cycle from that side's heel strike: the
# usual curves of adult walking, moved by a few degrees so that this body's feet roll on the floor without sliding.
GAIT = {
    "hip_y": {0: -19, 12: -16, 30: 0, 50: 12, 60: 6, 72: -12, 87: -26},
    "knee": {0: 6, 14: 16, 38: 6, 50: 13, 60: 36, 72: 64, 86: 34, 96: 7},
    "ankle_y": {0: -1, 7: 3, 19: -5, 30: -9, 42: -14, 51: -13, 63: 5, 76: -3, 87: -5},
    "shoulder_y": {0: 18, 25: 3, 50: -12, 75: 3},
    "elbow": {0: -15, 25: -23, 50: -33, 75: -23},
    "shoulder_x": {0: -8, 50: -8},
}


def synthetic_walk(env_id: str) -> dict[str, Any]:
    """A few cycles of a 1 m/s walk for `Humanoid2D-v0` or `Humanoid3D-v0`: `fps`, `qpos` and `joint_names`."""
    from amp_kit.humanoid import build_model  # here, so that importing the package stays cheap

    name = env_id.rpartition(":")[2]
    if name not in ("Humanoid2D-v0", "Humanoid3D-v0"):
        raise KitError(f"the synthetic walk is for amp_kit's Humanoid2D-v0 and Humanoid3D-v0, not for {env_id}")
    return walk_on(build_model(planar=name == "Humanoid2D-v0"))


def walk_on(model: Any) -> dict[str, Any]:
    """The walk for either humanoid's model."""
    import mujoco
    from scipy.interpolate import CubicSpline
    from scipy.ndimage import gaussian_filter1d

    names = [model.joint(i).name for i in range(model.njnt)]
    planar = "root_pitch" in names

    percent = np.arange(FRAMES_PER_CYCLE) * 100 / FRAMES_PER_CYCLE
    cycle = np.tile(model.qpos0, (FRAMES_PER_CYCLE, 1))
    for hinge, keys in GAIT.items():
        curve = CubicSpline([*keys, 100], np.radians([*keys.values(), keys[0]]), bc_type="periodic")
        if f"right_{hinge}" in names:
            cycle[:, model.joint(f"right_{hinge}").qposadr[0]] = curve(percent)
            cycle[:, model.joint(f"left_{hinge}").qposadr[0]] = curve(percent + 50) * (-1 if "_x" in hinge else 1)

    data = mujoco.MjData(model)
    soles = np.empty((FRAMES_PER_CYCLE, 4, 3))  # heel and toe of each foot
    for frame, pose in enumerate(cycle):
        data.qpos[:] = pose
        mujoco.mj_kinematics(model, data)
        for side, foot in enumerate(("right_foot", "left_foot")):
            corners = model.geom(foot).size * [[-1, 0, -1], [1, 0, -1]]
            soles[frame, 2 * side : 2 * side + 2] = (
                data.geom(foot).xpos + corners @ data.geom(foot).xmat.reshape(3, 3).T
            )

    # The root moves forward as fast as the lowest corners move back, and down until they touch.
    lowest = soles[..., 2].min(1)
    backward = soles[..., 0] - np.roll(soles[..., 0], -1, 0)
    load = np.exp((lowest[:, None] - soles[..., 2]) / 0.003) * (backward > 0)
    advance = gaussian_filter1d((backward * load).sum(1) / load.sum(1), 1, mode="wrap")
    cycle[:, 1 if planar else 2] -= gaussian_filter1d(lowest, 1.5, mode="wrap")
    qpos = np.tile(cycle, (CYCLES, 1))
    qpos[1:, 0] = np.cumsum(np.tile(advance, CYCLES))[:-1]
    return {"fps": float(SPEED / advance.mean()), "qpos": qpos, "joint_names": names}
