"""Puts a human's motion on the 2D or 3D humanoid, and measures what was lost."""

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from amp_kit.floor import clear_swing_feet, clearances, floor_level, planted, solid_geoms
from amp_kit.geometry import angle_between, inverse, start_at_origin, straighten, twist
from amp_kit.hinges import compose, fit_hinges
from amp_kit.motion import LIMBS, SEGMENTS, BodyMotion
from amp_kit.skeleton import FEET, body_xml

# How much a segment's X, Y and Z axes matter. A limb lies along Z and a foot along X.
LIMB_WEIGHTS, FOOT_WEIGHTS = np.array([0.05, 0.05, 1.0]), np.array([1.0, 0.3, 0.3])


def is_humanoid(model: mujoco.MjModel) -> bool:
    """Whether a model has the bodies and joints of the 2D or the 3D humanoid."""

    def names(m: mujoco.MjModel) -> list[tuple[str, str]]:
        return [(m.joint(i).name, m.body(m.jnt_bodyid[i]).name) for i in range(m.njnt)]

    scene = '<mujoco><compiler angle="radian"/><worldbody>{}</worldbody></mujoco>'
    return any(names(model) == names(mujoco.MjModel.from_xml_string(scene.format(body_xml(p)))) for p in (True, False))


def fit_segments(model: mujoco.MjModel, pose: np.ndarray, fps: float, qpos: np.ndarray) -> None:
    """Fills the rotations of `qpos` from the root outward.

    Each joint starts from what its parent really reached, so a limit met at the hip does not also misdirect the shin.
    """
    reached = {"world": np.broadcast_to(np.eye(3), (len(qpos), 3, 3))}
    for body in sorted((model.body(segment) for segment in SEGMENTS), key=lambda body: body.id):
        parent, target = reached[model.body(body.parentid[0]).name], pose[:, SEGMENTS.index(body.name)]
        joints = np.flatnonzero(model.jnt_bodyid == body.id)
        hinges = joints[model.jnt_type[joints] == mujoco.mjtJoint.mjJNT_HINGE.value]
        if len(hinges):
            axes = "".join("xyz"[i] for i in model.jnt_axis[hinges].argmax(1))
            limits = np.where(model.jnt_limited[hinges, None], model.jnt_range[hinges], [-np.inf, np.inf])
            weights = FOOT_WEIGHTS if body.name in FEET else LIMB_WEIGHTS
            angles = fit_hinges(inverse(parent) @ target, axes, limits, fps, weights)
            qpos[:, model.jnt_qposadr[hinges]] = angles
            reached[body.name] = parent @ compose(axes, angles)[0]
        elif len(joints):  # the free root
            qpos[:, 3:7] = quaternion_track(target)
            reached[body.name] = target
        else:
            reached[body.name] = parent


def quaternion_track(turn: np.ndarray) -> np.ndarray:
    """MuJoCo's quaternions, with no change of sign from one frame to the next."""
    quaternions = Rotation.from_matrix(turn).as_quat(canonical=True, scalar_first=True)
    quaternions[1:] *= np.cumprod(np.where((quaternions[1:] * quaternions[:-1]).sum(1) < 0, -1, 1))[:, None]
    return quaternions


def limb_errors(
    model: mujoco.MjModel, qpos: np.ndarray, pose: np.ndarray, planar: bool, notes: list[str]
) -> dict[str, float]:
    """The mean angle between the source's limbs and the simulator's. In 2D, the source is seen from the side."""
    data, bodies = mujoco.MjData(model), [model.body(limb).id for limb in LIMBS]
    wanted = pose[..., 2][:, [SEGMENTS.index(limb) for limb in LIMBS]]
    got = np.empty_like(wanted)
    for frame, values in enumerate(qpos):
        data.qpos[:] = values
        mujoco.mj_kinematics(model, data)
        got[frame] = data.xmat[bodies, 2::3]
    misses = np.degrees(angle_between(wanted * [1, not planar, 1], got)).mean(0)
    errors = {"limb_degrees": float(misses.mean())}
    notes.append(
        f"limb directions: {misses.mean():.1f} degrees off on average and {misses.max():.1f} in the worst limb"
    )
    if planar:
        errors["limb_degrees_3d"] = float(np.degrees(angle_between(wanted, got)).mean())
        notes[-1] += f"; {errors['limb_degrees_3d']:.1f} counting the sideways lean that a plane cannot hold"
    return errors


def twist_errors(model: mujoco.MjModel, qpos: np.ndarray, bearings: np.ndarray, notes: list[str]) -> dict[str, float]:
    """How far the torso is turned from the source's line of the shoulders, and the feet from its toes."""
    data, bodies = mujoco.MjData(model), [model.body(name).id for name in ("torso", *FEET)]
    got = np.empty((len(qpos), 3, 3, 3))
    for frame, values in enumerate(qpos):
        data.qpos[:] = values
        mujoco.mj_kinematics(model, data)
        got[frame] = data.xmat[bodies].reshape(3, 3, 3)
    torso, *feet = (np.abs(np.angle(twist(got[:, i], bearings[:, i], i == 0), deg=True)).mean() for i in range(3))
    notes.append(f"twist: the torso is {torso:.1f} degrees off on average, and the feet {np.mean(feet):.1f}")
    return {"torso_degrees": float(torso), "feet_degrees": float(np.mean(feet))}


def stance_errors(heights: np.ndarray, still: np.ndarray, notes: list[str]) -> dict[str, float]:
    """The distance from the floor of the stance foot: the one that is still, or of two that are, the nearer."""
    still = still & (heights < heights.min(1, keepdims=True) + 0.2)  # not one that pauses at the top of a kick
    gaps = np.where(still, np.abs(heights), np.inf).min(1)[still.any(1)]
    if not len(gaps):
        return {}
    notes.append(f"stance foot: {100 * gaps.mean():.1f} cm from the floor on average, {100 * gaps.max():.1f} at most")
    return {"stance_mean": float(gaps.mean()), "stance_max": float(gaps.max())}


def retarget(motion: BodyMotion, model: mujoco.MjModel, notes: list[str]) -> tuple[np.ndarray, dict[str, float]]:
    """The humanoid's qpos, and the errors that remain: limbs, torso and feet in degrees, stance foot in metres."""
    planar, fps = model.jnt_type[0] != mujoco.mjtJoint.mjJNT_FREE.value, motion.fps
    root, back = (straighten if planar else start_at_origin)(motion.root, motion.pose[:, 0], fps)
    pose = back[..., None, :, :] @ motion.pose
    qpos = np.tile(model.qpos0, (len(root), 1))
    height = 1 if planar else 2
    qpos[:, : height + 1] = root[:, ::2] if planar else root
    qpos[:, height] -= np.median(root[:, 2])  # the recording's floor may be anywhere
    fit_segments(model, pose, fps, qpos)
    if planar:
        clear_swing_feet(model, qpos, root, fps)

    geoms = solid_geoms(model)
    heights, centres = clearances(model, qpos, geoms)
    still = planted(centres, root, fps)
    level = floor_level(heights, still, fps)
    qpos[:, height] -= level
    heights -= level[:, None]

    feet = [geoms.index(model.geom(foot).id) for foot in FEET]
    if (bearings := motion.bearings) is None:
        axes = [motion.pose[:, SEGMENTS.index(name), :, int(name == "torso")] for name in ("torso", *FEET)]
        bearings = np.stack(axes, axis=1)
    errors = limb_errors(model, qpos, pose, planar, notes) | twist_errors(model, qpos, bearings @ inverse(back), notes)
    errors |= stance_errors(heights[:, feet], still[:, feet], notes)
    if (rise := np.ptp(level)) > 0.3:
        notes.append(f"warning: the floor moves by {rise:.2f} m and was levelled: stairs, or a wrong --up?")
    return qpos, errors
