"""The rhythm of a gait: measured from the feet's heights, and taken from the clips or else from the robot's size.

Shapes: T steps, F feet.
"""

from typing import NamedTuple

import mujoco
import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.spatial.transform import Rotation

from amp_kit.legged.build import Build
from amp_kit.legged.description import Description

SLOWEST, FASTEST = 0.4, 5.0  # cycles a second
TRAVELLING = 0.15  # m/s, beyond which a clip goes somewhere
SWERVING = 0.2  # m/s to the side, or twice that in rad/s, at which a clip's cadence no longer counts
HASTE = 1.15  # over a clip's cadence. A robot is less steady than a person, and its next step must not be far off.


class Stride(NamedTuple):
    cadence: float  # cycles a second, in each of which every foot steps once
    lift: float  # how high a foot swings
    airborne: float  # for what share of the cycle
    phases: list[float]  # when each foot is highest, in cycles after the first


class Gait(NamedTuple):
    cadences: np.ndarray  # rows of a forward command and its cadence, to interpolate between
    lift: float
    airborne: float
    longest_swing: float  # seconds. On one foot a robot topples, so it takes a slow stride's extra time on both.
    phases: np.ndarray

    def cadence(self, commands: np.ndarray) -> np.ndarray:
        """Told to turn or to step aside, it steps at least as quickly as it does on the spot, as a person does."""
        straight, on_the_spot = np.interp(commands[..., 0], *self.cadences.T), self.cadences[0, 1]
        swerve = np.minimum(np.hypot(commands[..., 1], commands[..., 2] / 2) / SWERVING, 1)
        return straight + swerve * np.maximum(on_the_spot - straight, 0)


def measure_stride(heights: np.ndarray, dt: float) -> Stride:
    """From the feet's (T, F) heights, by the frequency at which they rise and fall the most."""
    count = len(heights) + round(100 / dt)  # padded, for a resolution of a hundredth of a cycle a second
    waves = np.fft.rfft((heights - heights.mean(0)) * np.hanning(len(heights))[:, None], count, axis=0)
    rates = np.fft.rfftfreq(count, dt)
    peak = (np.square(np.abs(waves)).sum(1) * (rates >= SLOWEST) * (rates <= FASTEST)).argmax()
    low, high = np.percentile(heights, [20, 97], axis=0)
    aloft = (heights > (low + high) / 2).mean()
    phases = np.angle(waves[peak, 0] * waves[peak].conj()) / (2 * np.pi) % 1
    return Stride(
        float(rates[peak]), float((high - low).mean()), float(np.clip(1.6 * aloft, 0.42, 0.7)), phases.tolist()
    )


def travel_of(robot: Build, qpos: np.ndarray, dt: float) -> np.ndarray:
    """(T - 1, 3): a clip's forward, sideways and turning speeds, over the second around each step."""
    base = qpos[:, robot.model.jnt_qposadr[robot.model.body_jntadr[robot.root]] + np.arange(7)]
    heading = np.unwrap(np.angle(Rotation.from_quat(base[:, 3:], scalar_first=True).apply([1, 0, 0]) @ [1, 1j, 0]))
    along = np.diff(base[:, :2] @ [1, 1j]) * np.exp(-1j * heading[1:])
    return uniform_filter1d(np.c_[along.real, along.imag, np.diff(heading)] / dt, max(1, round(1 / dt)), axis=0)


def sole_heights(robot: Build, qpos: np.ndarray) -> np.ndarray:
    data, heights = mujoco.MjData(robot.model), np.empty((len(qpos), len(robot.feet)))
    positions, upward, feet = data.xpos[:, 2], data.xmat[:, 6:], np.array(robot.feet)
    for frame, pose in enumerate(qpos):
        data.qpos[:] = pose
        mujoco.mj_kinematics(robot.model, data)
        heights[frame] = positions[feet] + (upward[feet] * robot.soles).sum(1)
    return heights


def clip_stride(robot: Build, qpos: np.ndarray, dt: float) -> tuple[float, Stride] | None:
    """Its forward speed and its stride while it travels, or in a minute of that. None if it stays where it is."""
    travel = travel_of(robot, qpos, dt)
    frames = np.flatnonzero(np.hypot(*travel[:, :2].T) > TRAVELLING)
    if len(frames) < len(travel) / 2:
        return None
    frames = frames[: round(60 / dt)]
    return float(np.median(travel[frames, 0])), measure_stride(sole_heights(robot, qpos[frames]), dt)


def choose_gait(description: Description, robot: Build, clips: list[tuple[float, Stride]]) -> Gait:
    """From the speeds and strides of clips that go forward. Without one, a biped walks and a quadruped trots."""
    height, (x, y, _) = robot.height, robot.stance.T
    rank = ((y[:, None] * y > 0) & (x[:, None] < x)).sum(1)  # from the front, on its own side
    phases = ((rank + (y > 0)) % 2) / 2
    own = Stride(0.36 * (9.81 / height) ** 0.5, 0.1 * height**0.5, 0.45, ((phases - phases[0]) % 1).tolist())

    knots = {0.0: own.cadence} | {round(speed, 3): HASTE * stride.cadence for speed, stride in clips}
    if clips:  # beyond the fastest, a person's cadence goes with the root of the speed
        slowest, fastest = sorted(knots)[1], max(knots)
        knots |= {slowest / 2: knots[slowest], 4 * fastest: 2 * knots[fastest]}
    if description.cadence:
        knots = {0.0: description.cadence}
    strides = [stride for _, stride in clips] or [own]
    lift = np.mean([stride.lift for stride in strides]) + 0.6 * description.terrain.get("steps", 0)
    beats = 2 if len(x) == 2 else 4  # of a cycle, on one of which each foot steps
    return Gait(
        cadences=np.array(sorted(knots.items())).round(3),
        lift=description.lift or round(float(lift), 3),
        airborne=float(np.mean([stride.airborne for stride in strides])),
        longest_swing=1.4 * (height / 9.81) ** 0.5,
        phases=np.multiply(beats, strides[0].phases).round() / beats % 1,
    )
