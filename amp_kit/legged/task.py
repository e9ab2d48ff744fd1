"""Copies of a robot, each told a forward, sideways and turning speed. Shapes: N copies, J driven joints, F feet."""

from functools import cached_property
from typing import Any

import mujoco
import numpy as np

from amp_kit.legged.base import ACTION_LIMIT, Legged, Sensed
from amp_kit.legged.commands import Coverage, draw_command
from amp_kit.legged.description import COMMANDS
from amp_kit.legged.gait import SWERVING, Stride, choose_gait
from amp_kit.legged.terrain import SCAN, Terrain
from amp_kit.twins import MIRROR, twin_joints
from ppo_kit.errors import KitError

JOLT, JOLT_FADES = 0.25, 0.3  # m/s that an accelerometer adds up along the floor, forgetting over so many seconds
SETTLING = 1.2  # seconds for which a robot steps on the spot after such a jolt, and before it comes to a stand
SCAN_NOISE = 0.01
DRILL = 3  # times as many pushes, for a copy whose last episode lasted through some


class Robots(Legged):
    TASK = "walk"

    def __init__(self, num_envs: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(num_envs, *args, **kwargs)
        wanted, self.has_clock = self.description, "clock" in self.sensed
        if not self.has_clock and self.terms.keys() & {"swing", "contacts"}:
            raise KitError("with a cadence of 0 there is no clock, so the rewards swing and contacts must be 0 too")
        self.strides: list[tuple[float, Stride]] = []  # of the clips, with their speeds
        self.gait = choose_gait(wanted, self.robot, self.strides)
        self.terrain = Terrain(self) if wanted.terrain else None
        self.scanned = wanted.height_scan if wanted.terrain or wanted.height_scan == "actor" else "none"
        self.coverage: Coverage | None = None  # ppo_amp.py sets it

        self.command, self.style_share = np.zeros((num_envs, 3)), np.ones(num_envs)
        self.next_command, self.phase = np.zeros((2, num_envs))  # in steps; in cycles
        self.miss = np.zeros((num_envs, 3))  # the speeds less the command, over about `averaging` seconds
        self.is_practising, self.is_drilled = np.zeros((2, num_envs), bool)  # under the curriculum; with more pushes
        self.unsettled = np.zeros(num_envs)  # seconds that are left of SETTLING
        self.jolt, self.last_velocity = np.zeros((2, num_envs, 2))  # of the base, along the floor
        self.lasted = np.zeros(num_envs)  # seconds of the episode
        self.asked, self.done = np.zeros((2, num_envs))  # how much of its commands, for the terrain's curriculum
        self.has_fallen, self.scan_noise = np.zeros(num_envs, bool), np.zeros((num_envs, len(SCAN)))

    @property
    def sensed(self) -> Sensed:
        clock = "sin and cos of 2 pi x a phase that gains the cadence each second; then 1 to step, or 0 to stand"
        terms: Sensed = {
            "angular_velocity": (3, 0.2, "rad/s, in the base's frame"),
            "projected_gravity": (3, 0.05, "the unit vector that points down, in the base's frame"),
            "command": (3, 0.0, "forward m/s, leftward m/s and anticlockwise rad/s"),
            "joint_positions": (None, 0.01, "less default_pose"),
            "joint_velocities": (None, 1.0, "a second"),
            "last_action": (None, 0.0, "the policy's last output; zeros at the start"),
        }
        return terms if self.description.cadence == 0 else terms | {"clock": (3, 0.0, clock)}

    def walk_like(self, strides: list[tuple[float, Stride]]) -> None:
        self.strides, self.gait = strides, choose_gait(self.description, self.robot, strides)

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint keeps it, so that its policy gets the same clock without the clips."""
        return {"strides": [(speed, tuple(stride)) for speed, stride in self.strides]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The strides of this run's own clips are not replaced by a checkpoint's."""
        self.walk_like(self.strides or [(speed, Stride(*stride)) for speed, stride in state["strides"]])

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:  # so an evaluation, which has one episode for each seed, knows no curriculum
            self.asked[:] = self.lasted[:] = 0
            if self.terrain:
                self.terrain.restart()
        return super().reset(seed=seed, options=options)

    def features_at(self, states: Any) -> np.ndarray:
        if self.terrain:
            self.terrain.patterns[:] = 0  # clips are on a flat floor
        return super().features_at(states)

    def begin(self, copy: int, rng: np.random.Generator) -> None:
        wanted = self.description
        self.tell(copy, rng)
        from_clip = self.place(copy, rng, self.randomize(copy, rng, self.robot.standing))
        holding = (self.data.qpos[copy, self.columns] - self.default_pose) / self.robot.action_scale
        self.last_action[copy] = holding.clip(-ACTION_LIMIT, ACTION_LIMIT) * from_clip
        self.last_target[copy] = self.targets(self.last_action[copy])
        self.phase[copy], self.unsettled[copy] = rng.random() if self.has_clock else 0, 0
        self.jolt[copy], self.last_velocity[copy] = 0, self.data.qvel[copy, self.linear][:2]
        if from_clip and self.has_clock:
            self.go_on(copy)
        self.miss[copy] = -self.command[copy] * (not from_clip)
        self.is_practising[copy] = wanted.curriculum and self.lasted[copy] > 0
        self.is_drilled[copy] = self.is_practising[copy] and self.lasted[copy] > np.mean(wanted.push_interval)
        self.lasted[copy] = 0
        if self.terrain:
            if self.asked[copy]:
                self.terrain.grade(copy, not self.has_fallen[copy] and self.done[copy] > 0.6 * self.asked[copy])
            self.asked[copy] = self.done[copy] = 0
            self.terrain.draw(copy, rng, self.xpos[copy, self.robot.root, :2])

    def go_on(self, copy: int) -> None:
        """A copy that starts in a clip's stride is told its speed, and its clock is set by how its feet swing."""
        qpos, qvel, ahead = (
            self.data.qpos[copy].copy(),
            self.data.qvel[copy].copy(),
            self.xmat[copy, self.robot.root, :, 0],
        )
        mujoco.mj_integratePos(self.model, earlier := qpos.copy(), qvel, -self.dt)
        reach = []
        for pose in (earlier, qpos):
            self.put(copy, pose, qvel)
            reach.append((self.soles[copy] - self.xpos[copy, self.robot.root]) @ ahead - self.robot.stance[:, 0])
        ranges = np.array([self.description.span(key) for key in COMMANDS]).T
        self.tell(copy, self.rngs[copy], np.clip([qvel[self.linear] @ ahead, 0, 0], *ranges))
        rate = 2 * np.pi * self.gait.cadence(self.command[copy])
        swings = (reach[1] - reach[0]) / self.dt + 1j * rate * reach[1]  # each turns once a cycle, from its foot's top
        self.phase[copy] = np.angle(swings @ np.exp(2j * np.pi * self.gait.phases)) / (2 * np.pi) % 1

    def tell(self, copy: int, rng: np.random.Generator, command: np.ndarray | None = None) -> None:
        """Give a copy its next command."""
        self.command[copy] = draw_command(self.description, rng) if command is None else command
        low, high = self.description.span("command_interval")
        self.next_command[copy] = self.steps[copy] + (rng.uniform(low, high) if low < high else low) / self.dt
        if self.coverage:
            self.style_share[copy] = self.coverage.share(self.command[copy])

    def targets(self, actions: np.ndarray) -> np.ndarray:
        return self.within_limits(self.default_pose + self.robot.action_scale * actions)

    def advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rewards, self.has_fallen = super().advance(actions)
        # Only now, so that the step was judged by the command that the policy saw.
        for copy in np.flatnonzero(self.steps >= self.next_command).tolist():
            before = self.sense(slice(copy, copy + 1))[0]
            self.tell(copy, self.rngs[copy])
            self.frames[copy, -1] += self.sense(slice(copy, copy + 1))[0] - before
        if self.scanned == "actor":
            widest = SCAN_NOISE * self.description.noise * self.description.randomize
            self.scan_noise = np.array([rng.uniform(-widest, widest, len(SCAN)) for rng in self.rngs])
        return rewards, self.has_fallen.copy()

    def judge(self) -> np.ndarray:
        """Also, for each foot: its `clearance` above the ground, and the `arc` that the clock asks of it, 0 to 1."""
        root, gait, travel = self.robot.root, self.gait, self.travel()
        self.miss += (travel - self.command - self.miss) * self.dt / (self.dt + self.description.averaging)
        self.clearance = self.soles[..., 2] - self.ground(self.soles)
        self.next_push -= (DRILL - 1) * self.is_drilled * self.command.any(1)
        self.lasted += self.dt
        cadence = gait.cadence(self.command)
        self.phase = (self.phase + self.dt * cadence) % 1
        self.is_stepping = self.steps_now(slice(None))  # as the policy was told
        self.feel_jolts()
        airborne = np.minimum(gait.airborne, gait.longest_swing * cadence)[:, None]
        from_top = np.abs((self.phase[:, None] - gait.phases + 0.5) % 1 - 0.5) / airborne
        self.arc = self.is_stepping[:, None] * (from_top < 0.5) * np.cos(np.pi * from_top)

        self.info = dict(command=self.command.copy(), velocity_error=travel - self.command, foot_heights=self.clearance)
        self.info["steps_taken"] = (self.flight > 0).sum(1)
        if self.terrain:
            self.terrain.follow(self.xpos[:, root, :2])
            self.asked += np.square(self.command[:, :2]).sum(1)
            self.done += (self.command * travel)[:, :2].sum(1)
            self.info["log"] = {f"level_{kind}": levels.mean() for kind, levels in self.terrain.levels.items()}
        return self.fallen() | (self.base_height() < 0.5 * self.height) | (self.xmat[:, root, 2, 2] < 0.5)

    def steps_now(self, copies: slice) -> np.ndarray:
        return self.command[copies].any(1) | (self.unsettled[copies] > 0)

    def feel_jolts(self) -> None:
        """A policy that stands does not find the steps that catch a push, and one that finds them never stands. So
        this rule decides, from what a real controller has too."""
        velocity = self.data.qvel[:, self.linear][:, :2]
        self.jolt = self.jolt * np.exp(-self.dt / JOLT_FADES) + velocity - self.last_velocity
        self.last_velocity[:] = velocity
        is_jolted = ~self.is_stepping & (np.hypot(*self.jolt.T) > JOLT)
        is_jolted &= self.was_pushed | ~self.is_practising  # or training's noise would spare it learning to stand
        self.unsettled = np.where(self.command.any(1) | is_jolted, SETTLING, self.unsettled - self.dt).clip(0)

    def ground(self, points: np.ndarray) -> np.ndarray:
        """(N, K): its height under (N, K, 2 or 3)."""
        if not self.terrain:
            return np.full(points.shape[:2], self.floor)
        return self.terrain.heights(slice(None), points[..., :2])

    def base_height(self) -> np.ndarray:
        """(N,) above the ground under the feet."""
        return self.xpos[:, self.robot.root, 2] - self.ground(self.soles).mean(1)

    def facing(self) -> np.ndarray:
        """(N,) the base's heading, as a complex number of length 1."""
        base = self.xmat[:, self.robot.root]
        return np.exp(1j * np.arctan2(base[:, 1, 0], base[:, 0, 0]))

    def travel(self) -> np.ndarray:
        """(N, 3): the speeds that `command` asks for, as they were over the last step."""
        along = self.mean_qvel[:, self.linear] @ [1, 1j, 0] / self.facing()
        return np.c_[
            along.real, along.imag, (self.xmat[:, self.robot.root, 2] * self.mean_qvel[:, self.angular]).sum(1)
        ]

    def scan(self) -> np.ndarray:
        """(N, points): how far the ground is below the base, less the standing height."""
        base = self.xpos[:, self.robot.root]
        points = base[:, :2] @ [[1], [1j]] + self.facing()[:, None] * (self.robot.tread * SCAN @ [1, 1j])
        return base[:, 2:] - self.ground(np.stack([points.real, points.imag], -1)) - self.height

    def sense(self, copies: slice) -> np.ndarray:
        qpos, qvel, down = self.data.qpos[copies], self.data.qvel[copies], -self.xmat[copies, self.robot.root, 2]
        terms = [qvel[:, self.angular], down, self.command[copies]]
        terms += [qpos[:, self.columns] - self.default_pose, qvel[:, self.dofs], self.last_action[copies]]
        if self.has_clock:
            angle = 2 * np.pi * self.phase[copies]
            terms.append(np.c_[np.sin(angle), np.cos(angle), self.steps_now(copies)])
        return np.concatenate(terms, 1)

    def observe(self) -> dict[str, np.ndarray]:
        root, velocity = self.robot.root, self.mean_qvel
        base = self.xmat[:, root]
        vectors = np.concatenate([velocity[:, None, self.linear], self.xpos[:, self.ends] - self.xpos[:, [root]]], 1)
        unseen = np.c_[self.floor + self.base_height(), (vectors @ base).reshape(self.num_envs, -1)]
        joints = self.data.qpos[:, self.columns] - self.default_pose, velocity[:, self.dofs]
        actor = [self.frames.reshape(self.num_envs, -1)]
        critic = [self.sense(slice(None)), unseen, self.touching, self.dynamics]
        if self.has_clock:
            critic += [self.soles[..., 2] - self.ground(self.soles), self.miss]
            critic.append(np.c_[self.unsettled, self.style_share, self.is_drilled])
        if self.scanned != "none":
            critic.append(scan := self.scan())
            actor += [scan + self.scan_noise] * (self.scanned == "actor")
        return {
            "policy": np.concatenate(actor, 1),
            "critic": np.concatenate(critic, 1),
            "amp": np.concatenate([unseen, velocity[:, self.angular], -base[:, 2], *joints], 1),
            "style_share": self.style_share[:, None].copy(),
        }

    @property
    def amp_names(self) -> list[str]:
        vectors = ["base velocity", *(self.model.body(end).name for end in self.ends), "base spin", "gravity"]
        joints = [f"{joint} {what}" for what in ("offset", "velocity") for joint in self.joint_names]
        return ["base height", *(f"{vector} {axis}" for vector in vectors for axis in "xyz"), *joints]

    @property
    def deployment(self) -> dict[str, Any]:
        told: dict[str, Any] = {"command_ranges": [self.description.span(key) for key in COMMANDS]}
        told["stands"] = self.description.standing_share > 0
        if self.has_clock:
            told |= dict(cadence=self.gait.cadences.tolist(), swerving=SWERVING)
            told |= dict(jolt=JOLT, jolt_fades=JOLT_FADES, settling=SETTLING)
        if self.scanned == "actor":
            told["scan_points"] = (self.robot.tread * SCAN).round(4).tolist()
        return super().deployment | told

    @cached_property
    def mirror(self) -> dict[str, tuple[list[int], list[int]]]:
        """For each key and the action, the order and the signs that exchange left and right."""
        model, robot = self.model, self.robot
        twins = twin_joints(model, [model.body_jntadr[robot.root], *robot.joints], self.description.sides)
        order, signs = np.array([(robot.joints.index(twin), sign) for twin, sign in twins.values()]).T
        offsets = self.default_pose - model.qpos0[self.columns]
        same = {key: (x, x[order]) for key in ("stiffness", "damping", "action_scale") for x in [getattr(robot, key)]}
        for key, (ours, theirs) in (same | {"default_pose": (offsets, signs * offsets[order])}).items():
            for i in np.flatnonzero(~np.isclose(ours, theirs, rtol=1e-2, atol=1e-3))[:1]:
                raise KitError(f"mirroring needs a symmetric {key}, and {self.joint_names[i]}'s is not")
        data = mujoco.MjData(model)
        mujoco.mj_kinematics(model, data)
        places = (data.xpos - data.xpos[robot.root]) @ data.xmat[robot.root].reshape(3, 3)

        def twins_of(bodies: Any) -> np.ndarray:
            return np.linalg.norm(places[bodies, None] * MIRROR - places[bodies], axis=2).argmin(1)

        def joined(*parts: tuple[Any, Any]) -> tuple[list[int], list[int]]:
            starts = np.cumsum([0, *(len(order) for order, _ in parts)])
            orders = [start + np.array(order) for start, (order, _) in zip(starts, parts, strict=False)]
            return np.concatenate(orders).tolist(), [int(x) for o, s in parts for x in np.broadcast_to(s, len(o))]

        vector, spin, joints = (range(3), MIRROR), (range(3), -MIRROR), (order, signs)
        ends = (3 * twins_of(self.ends)[:, None] + range(3)).ravel(), np.tile(MIRROR, len(self.ends))
        frame = joined(spin, vector, (range(3), [1, -1, -1]), joints, joints, joints)
        unseen, feet = joined(([0], 1), vector, ends), (twins_of(robot.feet), 1)
        scan = [(np.arange(len(SCAN)).reshape(-1, 3)[:, ::-1].ravel(), 1)] * (self.scanned != "none")
        rhythm: list[Any] = []
        if self.has_clock:
            apart = set((self.gait.phases[feet[0]] - self.gait.phases) % 1)
            if apart not in ({0}, {0.5}):
                raise KitError("mirroring needs a gait whose left and right feet move together, or half a cycle apart")
            sign = 1 if apart == {0} else -1
            frame, rhythm = joined(frame, (range(3), [sign, sign, 1])), [feet, (range(3), [1, -1, -1]), (range(3), 1)]
        return {
            "policy": joined(*[frame] * self.description.history, *scan * (self.scanned == "actor")),
            "critic": joined(frame, unseen, feet, (range(4), 1), *rhythm, *scan),
            "style_share": joined(([0], 1)),
            "amp": joined(unseen, spin, vector, joints, joints),
            "action": joined(joints),
        }
