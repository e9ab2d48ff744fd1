"""A clip as a whole performance: from the default stand into it, and back. Shapes: F frames, J joints, B bodies."""

import dataclasses
import functools
import hashlib
import pickle
import sys
import weakref
from typing import Any, NamedTuple

import mujoco
import numpy as np
from scipy.ndimage import find_objects, gaussian_filter1d, label, maximum_filter1d
from scipy.spatial.transform import Rotation

from amp_kit.floor import clearances, solid_geoms
from amp_kit.legged.dynamics import balanced, feedforward
from amp_kit.loading import check_frames, fit_qpos, read_motion

STAND_BEFORE, TRANSITION, STAND_AFTER = 0.4, 1.2, 1.0  # seconds
LOOK_AHEAD = 0.2, 0.5  # seconds
CLOCKS = 0.4 * 2.0 ** np.arange(6)  # periods in seconds. They tell apart the moments at which a clip looks alike.


class Routine(NamedTuple):
    """A row for each control step."""

    given: np.ndarray  # the clip's own qpos, before it is balanced
    moved: np.ndarray  # (F, B, 3) how far that has moved the bodies, in the base's frame
    qpos: np.ndarray
    qvel: np.ndarray
    rotation: np.ndarray  # (F, 3, 3) of the base
    places: np.ndarray  # (F, B, 3) of the robot's bodies, the base first
    centre: np.ndarray  # (F, 3) of mass
    travel: np.ndarray  # (F, 3) its velocity over the step before
    pace: np.ndarray  # its greatest speed about then
    target: np.ndarray  # (F, J) for the servos, before the policy's correction
    torque: np.ndarray  # (F, J) that they add to their own
    cue: np.ndarray  # (F, any) what the policy is told of this moment and the next
    time: np.ndarray  # seconds from the clip's first frame; negative before it


class Clip(NamedTuple):
    name: str
    qpos: np.ndarray  # a row for each control step
    loops: bool


def read_clip(path: str, model: mujoco.MjModel, dt: float) -> Clip:
    clip = read_motion(path)
    if loops := bool(np.any(clip.get("loops", False))):  # stretched by under half a step, so that it ends on one
        _, times, _ = check_frames(path, clip, "qpos", dt)
        clip["fps"] = np.array((len(times) - 1) / (round(times[-1] / dt) * dt))
    return Clip(path, fit_qpos(path, clip, model, dt), loops)


def frames_before(dt: float) -> int:
    return round(STAND_BEFORE / dt) + round(TRANSITION / dt)


@dataclasses.dataclass(frozen=True)
class Order:
    """Equal where the routine would be: for the same model, description, clip and laps."""

    key: bytes
    task: Any = dataclasses.field(compare=False)
    clip: Clip = dataclasses.field(compare=False)
    laps: int


def routine_for(task: Any, clip: Clip, laps: int) -> Routine:
    """It takes seconds to make one, and each evaluation builds its envs anew."""
    key = hashlib.sha256(pickle.dumps((task.model, task.description, clip.qpos, clip.loops))).digest()
    return remembered(Order(key, weakref.proxy(task), clip, laps))


@functools.lru_cache(maxsize=256)
def remembered(order: Order) -> Routine:
    return make_routine(order.task, order.clip, order.laps)


def make_routine(task: Any, clip: Clip, laps: int) -> Routine:
    model, dt = task.model, task.dt
    if (seconds := len(clip.qpos) * dt) > 60:
        print(f"Preparing the {seconds:.0f} s of {clip.name}, which takes about a quarter as long", file=sys.stderr)
    danced = with_true_flights(task, above_the_floor(model, clip.qpos, dt))
    if clip.loops:
        danced = repeated(model, danced, laps)
    before, after = to_a_stand(task, danced[::-1], STAND_BEFORE), to_a_stand(task, danced, STAND_AFTER)
    given = np.concatenate([before[::-1], danced, after])
    qpos = balanced(task, given, velocities(task, given))
    qvel = velocities(task, qpos)
    rotation, places, centre = locate(task, qpos)
    moved = places - locate(task, given)[1]
    travel = gaussian_filter1d(np.diff(centre, axis=0, prepend=centre[:1]) / dt, 0.03 / dt, axis=0)
    pace = maximum_filter1d(np.linalg.norm(travel, axis=1), 2 * round(0.3 / dt) + 1)
    servos = np.array([qpos[:, task.columns], feedforward(task, qpos, qvel)])
    target, torque = (servos + np.concatenate([servos[:, 1:], servos[:, -1:]], 1)) / 2  # for the middle of the step

    frames, lap = np.arange(len(qpos)) - len(before), len(clip.qpos) - 1
    on_the_clock = frames - lap * np.clip(frames // lap, 0, laps - 1) * clip.loops  # every lap reads the same
    angles = 2 * np.pi * np.clip(on_the_clock * dt, -TRANSITION, lap * dt + TRANSITION)[:, None] / CLOCKS
    cue = np.concatenate([describe(task, qpos, qvel, rotation, places), np.sin(angles), np.cos(angles)], 1)
    return Routine(
        given=given,
        moved=(moved - moved[:, :1]) @ rotation,
        qpos=qpos,
        qvel=qvel,
        rotation=rotation,
        places=places,
        centre=centre,
        travel=travel,
        pace=pace,
        target=target,
        torque=torque,
        cue=cue,
        time=frames * dt,
    )


def describe(task: Any, qpos: np.ndarray, qvel: np.ndarray, rotation: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Each frame and what follows it, seen from its own base: nothing here depends on where the clip takes place."""
    marks = places[:, task.marks]
    parts = [qpos[:, task.columns], qvel[:, task.dofs], qvel[:, task.angular], rotation[:, 2], marks[..., 2]]
    parts.append(qvel[:, None, task.linear] @ rotation)
    for seconds in LOOK_AHEAD:
        later = np.minimum(np.arange(len(qpos)) + round(seconds / task.dt), len(qpos) - 1)
        parts.append((marks[later] - marks[:, :1]) @ rotation)
        parts.append(rotation.transpose(0, 2, 1) @ rotation[later, :, :2])
    return np.concatenate([part.reshape(len(qpos), -1) for part in parts], 1)


def locate(task: Any, qpos: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The base's rotation, the bodies' places and the centre of mass in each pose."""
    data, positions, rotations = mujoco.MjData(task.model), [], []
    for pose in qpos:
        data.qpos[:] = pose
        mujoco.mj_kinematics(task.model, data)
        positions.append(data.xpos.copy())
        rotations.append(data.xmat.reshape(-1, 3, 3).copy())
    xpos, xmat = np.array(positions), np.array(rotations)
    return xmat[:, task.robot.root], xpos[:, task.bodies], task.centre_of(xpos, xmat)


def displacements(model: mujoco.MjModel, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """(F, nv): the velocities that lead from each start to its end in a second."""
    found = np.empty((len(starts), model.nv))
    for row, start, end in zip(found, starts, ends, strict=True):
        mujoco.mj_differentiatePos(model, row, 1, start, end)
    return found


def velocities(task: Any, qpos: np.ndarray) -> np.ndarray:
    steps = displacements(task.model, qpos[:-1], qpos[1:]) / task.dt
    return (np.r_[steps[:1], steps] + np.r_[steps, steps[-1:]]) / 2


def lowest(model: mujoco.MjModel, qpos: np.ndarray) -> np.ndarray:
    return clearances(model, qpos, solid_geoms(model))[0].min(1)


def above_the_floor(model: mujoco.MjModel, qpos: np.ndarray, dt: float) -> np.ndarray:
    """Raised where it sinks in: an episode that began there would be thrown into the air."""
    depth, qpos = np.maximum(-lowest(model, qpos), 0), qpos.copy()
    lift = gaussian_filter1d(maximum_filter1d(depth, 2 * round(0.06 / dt) + 1), 0.04 / dt)
    qpos[:, base_columns(model)[0].start + 2] += lift
    return qpos


def with_true_flights(task: Any, qpos: np.ndarray) -> np.ndarray:
    """In the air, the centre of mass is put on the parabola from take-off to landing. A clip's often swerves, which
    no policy can follow. What is far from any parabola, such as a clip that hovers, is left as it is."""
    centre, qpos = locate(task, qpos)[2], qpos.copy()
    for (air,) in find_objects(label(lowest(task.model, qpos) > 0.04 * task.height)[0]):
        if air.start and air.stop < len(qpos):
            times = np.arange(1, air.stop - air.start + 2)[:, None] * task.dt
            since, left, ends = times[:-1], times[-1] - times[:-1], centre[[air.start - 1, air.stop]]
            parabola = (left * ends[0] + since * ends[1]) / times[-1] - task.model.opt.gravity * since * left / 2
            if np.abs(shift := parabola - centre[air]).max() < 0.3 * task.height:
                qpos[air, base_columns(task.model)[0]] += shift
    return qpos


def base_columns(model: mujoco.MjModel) -> tuple[slice, slice]:
    """Of qpos: the base's position, and its quaternion."""
    first = model.jnt_qposadr[model.body_jntadr[model.sensor_refid[0]]]  # the first sensor is the base's
    return slice(first, first + 3), slice(first + 3, first + 7)


def heading(quaternion: np.ndarray) -> Rotation:
    """The part of a rotation that is about the vertical."""
    return Rotation.from_euler("z", 2 * np.arctan2(quaternion[3], quaternion[0]))


def repeated(model: mujoco.MjModel, qpos: np.ndarray, laps: int) -> np.ndarray:
    """Each lap goes on from the place and the heading at which the last one ended."""
    position, quaternion = base_columns(model)
    turn, parts = heading(qpos[-1, quaternion]) * heading(qpos[0, quaternion]).inv(), [qpos]
    for _ in range(laps - 1):
        last, lap = parts[-1], parts[-1].copy()
        lap[:, position][:, :2] = (turn.apply(last[:, position] - last[0, position]) + last[-1, position])[:, :2]
        turned = turn * Rotation.from_quat(last[:, quaternion], scalar_first=True)
        lap[:, quaternion] = turned.as_quat(scalar_first=True)
        parts.append(lap)
    return np.concatenate([qpos, *(lap[1:] for lap in parts[1:])])


def to_a_stand(task: Any, qpos: np.ndarray, hold: float) -> np.ndarray:
    """The frames after the last of `qpos`, in which its motion dies away and the default pose takes over.

    The feet may slide in them. It is for the policy to find the steps.
    """
    model, dt, edge, stand = task.model, task.dt, qpos[-1], task.robot.standing.copy()
    position, quaternion = base_columns(model)
    velocity = displacements(model, qpos[-2:-1], qpos[-1:])[0] / dt
    stand[quaternion] = heading(edge[quaternion]).as_quat(scalar_first=True)
    feet_now, feet_then = locate(task, np.array([edge, stand]))[1][:, task.marks[1:]].mean(1)
    stand[position][:2] += (feet_now - feet_then + 0.4 * velocity[task.linear])[:2]

    count = round(TRANSITION / dt)
    times = np.arange(1, count + 1)[:, None] * dt
    progress = times / times[-1]
    share, coasted = progress**2 * (3 - 2 * progress), velocity * 0.2 * -np.expm1(-times / 0.2)
    moves = (1 - share) * coasted + share * displacements(model, edge[None], stand[None])
    frames = np.tile(edge, (count, 1))
    for frame, move in zip(frames, moves, strict=True):
        mujoco.mj_integratePos(model, frame, move, 1)
    gaps = lowest(model, frames)
    frames[:, position.start + 2] -= np.minimum(gaps, gaps * np.minimum(times[:, 0] / 0.3, 1))  # onto the floor
    return np.concatenate([frames, np.tile(frames[-1], (round(hold / dt), 1))])
