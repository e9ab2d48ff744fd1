"""Copies of a robot that perform clips. Shapes: N copies, J driven joints, B bodies."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from amp_kit.legged.base import Legged
from amp_kit.legged.practice import Practice
from amp_kit.legged.routine import Clip, Routine, base_columns, frames_before, read_clip, routine_for
from amp_kit.preview import find_problems
from ppo_kit.errors import KitError

HUMANOID = str(Path(__file__).with_name("humanoid.toml"))
MAX_FRAMES = 200_000  # of all clips and laps together: over an hour at 50 Hz
MAX_HEIGHT_GAP, MAX_TURN = 0.3, 1.0  # in standing heights, and in radians: beyond these it has failed
MAX_IMBALANCE = 0.3  # in standing heights: beyond this a training episode ends too, or twice this with confidence


class Gap(NamedTuple):
    """The robot less the clip. Vectors are in the frame of the clip's base, with the robot turned to its heading."""

    bodies: np.ndarray  # (N, B, 3) from the base
    heights: np.ndarray  # of the base and each foot
    centre: np.ndarray  # of mass, from the middle of the feet
    velocity: np.ndarray  # of that centre
    balance: np.ndarray  # the capture point: where the feet would have to be for that centre to come to rest
    spin: np.ndarray
    turn: np.ndarray  # the axis of the rotation from the clip's base to the robot's, times its sine
    pose: np.ndarray
    rate: np.ndarray
    angle: np.ndarray  # (N,) of that rotation


class Performers(Legged):
    TASK = "track"
    sensed = {
        "spin_error": (3, 0.2, "the base's angular velocity in its own frame, less the clip's `spin`"),
        "turn_error": (3, 0.05, "(M32 - M23, M13 - M31, M21 - M12) / 2, where M = clip's orientation^-1 x the base's"),
        "pose_error": (None, 0.01, "the joints' positions, less the clip's `pose`"),
        "rate_error": (None, 1.0, "the joints' velocities, less the clip's `rate`"),
        "last_action": (None, 0.0, "the policy's last output; zeros at the start"),
    }

    def __init__(self, num_envs: int, motions: Sequence[str] = (), laps: int | None = None, **kwargs: Any) -> None:
        if not kwargs.keys() & {"description", "model"}:
            kwargs["description"] = HUMANOID
        super().__init__(num_envs, **kwargs)
        if not isinstance(motions, list | tuple) or not all(isinstance(path, str) for path in motions):
            raise KitError(f"motions is {motions!r}: it must be a list of files")
        if laps is not None and (type(laps) is not int or laps < 1):
            raise KitError(f"laps is {laps!r}: it must be a whole number, 1 or more")
        model, robot, self.laps = self.model, self.robot, laps or 2
        self.marks = np.searchsorted(self.bodies, [robot.root, *robot.feet])  # among the bodies
        self.clips = [read_clip(path, model, self.dt) for path in motions]
        if laps and self.clips and not any(clip.loops for clip in self.clips):
            raise KitError("laps is for a clip that loops, and none of these does: convert it with --loop")
        if (total := sum(len(clip.qpos) * (self.laps if clip.loops else 1) for clip in self.clips)) > MAX_FRAMES:
            raise KitError(f"the clips and their laps last {total:,} steps, and may last {MAX_FRAMES:,}")

        standing = Clip("", np.tile(robot.standing, (2, 1)), False)  # `convert` needs the robot before there is a clip
        routines = [routine_for(self, clip, self.laps) for clip in self.clips or [standing]]
        self.routine = Routine(*map(np.concatenate, zip(*routines, strict=True)))
        lengths = np.array([len(routine.time) for routine in routines])
        starts = lengths.cumsum() - lengths
        self.spans = np.c_[starts, starts + frames_before(self.dt), starts + lengths - 1]  # stand, clip, last frame
        self.frame, self.goal = np.zeros((2, num_envs), int)  # where each copy is, and where its episode ends
        self.practice: Practice | None = None
        self.trial: tuple[int, int] | None = None
        self.is_aided = True

    def practise(self, share: float, weights: Sequence[float]) -> Practice:
        """For training: short episodes, of which `share` start within a clip. Others go from stand to stand."""
        self.practice = Practice(self.spans, self.dt, share, np.array(weights or [1.0] * len(self.spans)))
        return self.practice

    def try_clip(self, clip: int, whole: bool = False, aided: bool = True) -> None:
        """For scoring: every episode is this clip, from first frame to last, or `whole`, from stand to stand. Unless
        `aided`, the clip's poses go straight to the servos, and actions count for nothing."""
        start, first, last = self.spans[clip]
        self.trial = (start, last) if whole else (first, first + len(self.clips[clip].qpos) - 1)
        self.is_aided = aided

    def problems(self) -> list[str]:
        """What in the clips the robot cannot do, and when."""
        found = [
            (clip.name, find_problems(self.model, clip.qpos, 1 / self.dt, self.speed_limits)) for clip in self.clips
        ]
        return [f"{name}: {line}" for name, lines in found for line in lines or ["within the robot's limits"]]

    def begin(self, copy: int, rng: np.random.Generator) -> None:
        if not self.clips:
            raise KitError("this task needs clips to perform: give ppo_amp.py --motions FILE.npz")
        if self.practice:
            frame = self.practice.draw(rng)
            goal = min(frame + self.practice.length, self.spans[self.practice.owner[frame], 2])
        else:
            clip = copy if self.num_envs >= len(self.spans) else rng.integers(len(self.spans))  # none is left out
            frame, goal = self.trial or self.spans[clip % len(self.spans), ::2]
        self.frame[copy], self.goal[copy] = frame, goal
        self.put(copy, self.randomize(copy, rng, self.routine.qpos[frame]), self.routine.qvel[frame])
        self.centre_velocity[copy] = self.routine.travel[frame]
        if self.practice:  # or these short episodes would seldom see a push
            self.next_push[copy] *= rng.random()
        self.last_action[copy], self.last_target[copy] = 0, self.aim(frame, 0)

    def targets(self, actions: np.ndarray) -> np.ndarray:
        return self.aim(self.frame, actions)

    def aim(self, frame: Any, actions: Any) -> np.ndarray:
        """Motors take a target, which stays within the joint's limits, and a torque. Our servos take both as one."""
        target, torque = self.routine.target[frame], self.routine.torque[frame]
        if not self.is_aided:
            return self.within_limits(self.routine.given[frame][..., self.columns])
        return self.within_limits(target + self.robot.action_scale * actions) + torque / self.robot.stiffness

    def judge(self) -> np.ndarray:
        self.frame = np.minimum(self.frame + 1, self.goal)
        self.gap = gap = self.compare()
        error = np.linalg.norm(gap.bodies + self.routine.moved[self.frame], axis=2).mean(1)  # from the clip as given
        failed = (np.abs(gap.heights[:, 0]) > MAX_HEIGHT_GAP * self.height) | (gap.angle > MAX_TURN)
        self.info = {"log": {"tracking_error": error.mean()}}
        if self.practice:
            # A beginner learns nothing from the rest of a fall. Later it needs room, and pushes, to learn to step.
            confidence = self.info["log"]["confidence"] = self.practice.confidence
            self.next_push -= 2 * confidence
            limit = MAX_IMBALANCE * self.height * (1 + confidence)
            limit += 0.5 * self.toppling * self.routine.pace[self.frame]  # a vigorous move has more leeway
            failed |= np.linalg.norm(gap.balance, axis=1) > limit
            self.practice.count(self.frame, failed)
            self.info["log"]["failures_per_clip"] = self.practice.hazard.sum() / len(self.spans)
        else:
            drift = self.xpos[:, self.robot.root, :2] - self.routine.places[self.frame, 0, :2]
            self.info |= dict(tracking_error=error, drift=np.hypot(*drift.T), clip_time=self.routine.time[self.frame])
            self.info["success"] = self.out_of_time() & ~failed
        return failed

    def out_of_time(self) -> np.ndarray:
        return self.frame == self.goal

    def compare(self) -> Gap:
        clip, root = self.routine, self.robot.root
        wanted, places = clip.rotation[self.frame], clip.places[self.frame]
        relative = self.xmat[:, root] @ wanted.transpose(0, 2, 1)
        yaw = np.arctan2(relative[:, 1, 0] - relative[:, 0, 1], relative[:, 0, 0] + relative[:, 1, 1])
        cos, sin = np.cos(yaw)[:, None], np.sin(yaw)[:, None]
        x, y, z = wanted.transpose(1, 0, 2)
        facing = np.stack([cos * x - sin * y, sin * x + cos * y, z], 1)  # the clip's base, at the robot's heading
        own = self.xpos[:, self.bodies]
        feet, wanted_feet = own[:, self.marks[1:]].mean(1), places[:, self.marks[1:]].mean(1)
        ours = np.stack([self.centre - feet, self.centre_velocity], 1) @ facing
        theirs = np.stack([clip.centre[self.frame] - wanted_feet, clip.travel[self.frame]], 1) @ wanted
        centre, velocity = (ours - theirs).transpose(1, 0, 2)
        spin, turn, pose, rate, _ = self.errors(slice(None))
        return Gap(
            bodies=(own - own[:, :1]) @ facing - (places - places[:, :1]) @ wanted,
            heights=own[:, self.marks, 2] - places[:, self.marks, 2],
            centre=centre,
            velocity=velocity,
            balance=centre + self.toppling * velocity,
            spin=spin,
            turn=turn,
            pose=pose,
            rate=rate,
            angle=np.arccos(((np.trace(relative, axis1=1, axis2=2) - 1) / 2).clip(-1, 1)),
        )

    def errors(self, copies: slice) -> tuple[np.ndarray, ...]:
        """The terms of `sensed`."""
        clip, frame = self.routine, self.frame[copies]
        relative = clip.rotation[frame].transpose(0, 2, 1) @ self.xmat[copies, self.robot.root]
        turn = (relative - relative.transpose(0, 2, 1))[:, [2, 0, 1], [1, 2, 0]] / 2
        pose, rate = self.data.qpos[copies] - clip.qpos[frame], self.data.qvel[copies] - clip.qvel[frame]
        return rate[:, self.angular], turn, pose[:, self.columns], rate[:, self.dofs], self.last_action[copies]

    def sense(self, copies: slice) -> np.ndarray:
        return np.concatenate(self.errors(copies), 1)

    def observe(self) -> dict[str, np.ndarray]:
        gap, cue = self.compare(), self.routine.cue[self.frame]
        ends = gap.bodies[:, np.searchsorted(self.bodies, self.ends)].reshape(self.num_envs, -1)
        whole = gap.heights, gap.centre, gap.velocity, gap.spin, gap.turn
        difference = np.concatenate([ends, *whole, gap.pose, gap.rate], 1)
        unseen = self.touching, self.dynamics
        return {
            "policy": np.concatenate([self.frames.reshape(self.num_envs, -1), cue], 1),
            "critic": np.concatenate([difference, self.last_action, cue, *unseen], 1),
            "amp": difference,
        }

    @property
    def deployment(self) -> dict[str, Any]:
        clips, stems = [], [Path(clip.name).stem for clip in self.clips]
        names = [stem if stems.count(stem) == 1 else f"{stem}-{i}" for i, stem in enumerate(stems, start=1)]
        for name, clip, (start, first, last) in zip(names, self.clips, self.spans.tolist(), strict=False):
            part = Routine(*(table[start : last + 1] for table in self.routine))
            laps = self.laps if clip.loops else 1
            tables = dict(
                height=part.places[:, 0, 2] - self.floor,
                orientation=part.qpos[:, base_columns(self.model)[1]],
                spin=part.qvel[:, self.angular],
                pose=part.qpos[:, self.columns],
                rate=part.qvel[:, self.dofs],
                target=part.target,
                torque=part.torque,
                cue=part.cue,
            )
            about = dict(name=name, frames=len(part.time), loops=clip.loops, laps=laps)
            about |= dict(first=first - start, last=first - start + len(clip.qpos) - 1)
            clips.append(about | {key: as_text(table) for key, table in tables.items()})
        return super().deployment | {"clips": clips}


def as_text(table: np.ndarray) -> str:
    """Little-endian float32 in base64. Rounded, it is the same on every machine."""
    return base64.b64encode((table.round(5) + 0.0).astype("<f4").tobytes()).decode()
