"""Gymnasium's v5 MuJoCo tasks, on its own model files.

A task's dataclass fields are the kwargs that it takes, with Gymnasium's names and defaults. Random numbers are drawn in
Gymnasium's order, so that a seed gives the same start states.
"""

from dataclasses import KW_ONLY, dataclass, fields
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
from numpy import inf, ndarray
from numpy.random import Generator

from batched_mujoco.env import BatchedEnv
from batched_mujoco.pairs import compile_with_pairs

Range = tuple[float, float]


def _squares(x: ndarray) -> ndarray:
    """The sum of the squares of each row. A matrix product would round differently for different numbers of rows."""
    return np.add.reduce(x * x, axis=1)


def _clip(x: ndarray, low: float, high: float) -> ndarray:
    return np.minimum(np.maximum(x, low), high)  # np.clip costs twice as much on small arrays


def _all(x: ndarray) -> ndarray:
    return np.logical_and.reduce(x, axis=1)  # likewise np.all


def _flat(x: ndarray) -> ndarray:
    return x.reshape(len(x), -1)


@dataclass(eq=False)
class Task(BatchedEnv):
    module: ClassVar[str]  # where gymnasium.envs.mujoco has the original
    xml: ClassVar[str]
    outputs: ClassVar[tuple[str, ...]] = ()

    num_envs: int
    num_threads: int
    max_episode_steps: int | None
    fixed_contacts: bool = False
    _: KW_ONLY
    frame_skip: int = 5

    def __post_init__(self) -> None:
        import mujoco

        path = str(Path(gym.__file__).parent / "envs/mujoco/assets" / self.xml)
        model = compile_with_pairs(path) if self.fixed_contacts else mujoco.MjModel.from_xml_path(path)
        if model.ntree == 1:  # one jointed body is one island: the search for more is wasted
            model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_ISLAND)
        super().__init__(model, self.num_envs, self.num_threads, self.max_episode_steps, self.frame_skip, self.outputs)

    @classmethod
    def options(cls) -> list[str]:
        return [field.name for field in fields(cls) if field.kw_only]

    def never(self) -> ndarray:
        """`terminated`, for a task that only the time limit ends."""
        return np.zeros(self.num_envs, bool)


@dataclass(eq=False, kw_only=True)
class _NoisyStart(Task):
    """Starts near the model's default pose, and nearly at rest."""

    gaussian_velocities: ClassVar[bool] = False

    reset_noise_scale: float = 0.1

    def start(self, copy: int, rng: Generator) -> None:
        scale, nq, nv = self.reset_noise_scale, self.model.nq, self.model.nv
        if self.gaussian_velocities:
            self.data.qpos[copy] += rng.uniform(-scale, scale, nq)
            self.data.qvel[copy] += scale * rng.standard_normal(nv)
        else:
            self.state[copy] += rng.uniform(-scale, scale, nq + nv)


@dataclass(eq=False, kw_only=True)
class _Body(_NoisyStart):
    """Sees its positions and velocities, usually without its place on the floor."""

    floor_coordinates: ClassVar[int] = 2

    exclude_current_positions_from_observation: bool = True
    ctrl_cost_weight: float = 0.1

    def seen_state(self) -> ndarray:
        return (
            self.state[:, self.floor_coordinates :] if self.exclude_current_positions_from_observation else self.state
        )

    def observe(self) -> ndarray:
        return self.seen_state().copy()


@dataclass(eq=False, kw_only=True)
class _Runner(_Body):
    """Is paid for its speed along x, and charged for its effort."""

    forward_reward_weight: float = 1.0

    def x(self) -> ndarray:
        return self.state[:, 0]

    def run(self, actions: ndarray) -> ndarray:
        """Simulate, and return the reward for speed."""
        before = self.x().copy()
        self.simulate(actions)
        return self.forward_reward_weight * ((self.x() - before) / self.dt)

    def cost(self, actions: ndarray) -> ndarray:
        return self.ctrl_cost_weight * _squares(actions)

    def advance(self, actions: ndarray) -> tuple[ndarray, ndarray]:
        return self.run(actions) - self.cost(actions), self.never()


@dataclass(eq=False, kw_only=True)
class _UprightRunner(_Runner):
    """Is also paid for staying healthy, and its episode ends when it is not."""

    healthy_reward: float = 1.0
    terminate_when_unhealthy: bool = True

    def healthy(self) -> ndarray:
        raise NotImplementedError

    def advance(self, actions: ndarray) -> tuple[ndarray, ndarray]:
        for_speed = self.run(actions)
        healthy = self.healthy()
        rewards = for_speed + self.healthy_reward * healthy - self.cost(actions)
        return rewards, ~healthy if self.terminate_when_unhealthy else self.never()


@dataclass(eq=False, kw_only=True)
class HalfCheetah(_Runner):
    module, xml = "half_cheetah_v5", "half_cheetah.xml"
    floor_coordinates, gaussian_velocities = 1, True


@dataclass(eq=False, kw_only=True)
class Swimmer(_Runner):
    module, xml = "swimmer_v5", "swimmer.xml"

    frame_skip: int = 4
    ctrl_cost_weight: float = 1e-4


@dataclass(eq=False, kw_only=True)
class Walker2d(_UprightRunner):
    module, xml = "walker2d_v5", "walker2d_v5.xml"
    floor_coordinates = 1

    frame_skip: int = 4
    ctrl_cost_weight: float = 1e-3
    reset_noise_scale: float = 5e-3
    healthy_z_range: Range = (0.8, 2.0)
    healthy_angle_range: Range = (-1.0, 1.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.low, self.high = np.transpose(self.healthy_ranges()).copy()

    def healthy_ranges(self) -> list[Range]:
        """One for each column of the state from the height on, as far as any is limited."""
        return [self.healthy_z_range, self.healthy_angle_range]

    def healthy(self) -> ndarray:
        limited = self.state[:, 1 : 1 + len(self.low)]
        return _all((self.low < limited) & (limited < self.high))

    def observe(self) -> ndarray:
        positions = self.seen_state()[:, : -self.model.nv]
        return np.concatenate([positions, _clip(self.data.qvel, -10.0, 10.0)], axis=1)


@dataclass(eq=False, kw_only=True)
class Hopper(Walker2d):
    module, xml = "hopper_v5", "hopper.xml"

    healthy_z_range: Range = (0.7, inf)
    healthy_angle_range: Range = (-0.2, 0.2)
    healthy_state_range: Range = (-100.0, 100.0)  # of everything after the height

    def healthy_ranges(self) -> list[Range]:
        (low, high), (low_angle, high_angle) = self.healthy_state_range, self.healthy_angle_range
        angle = max(low, low_angle), min(high, high_angle)
        return [self.healthy_z_range, angle] + [(low, high)] * (self.state.shape[1] - 3)


@dataclass(eq=False, kw_only=True)
class Ant(_UprightRunner):
    module, xml = "ant_v5", "ant.xml"
    outputs, gaussian_velocities = ("xpos", "cfrc_ext"), True

    ctrl_cost_weight: float = 0.5
    contact_cost_weight: float = 5e-4
    contact_force_range: Range = (-1.0, 1.0)
    healthy_z_range: Range = (0.2, 1.0)
    include_cfrc_ext_in_observation: bool = True

    def x(self) -> ndarray:
        return self.data.xpos[:, 1, 0]  # the torso's

    def contact_forces(self) -> ndarray:
        return _clip(_flat(self.data.cfrc_ext), *self.contact_force_range)

    def cost(self, actions: ndarray) -> ndarray:
        return super().cost(actions) + self.contact_cost_weight * _squares(self.contact_forces())

    def healthy(self) -> ndarray:
        (low, high), z = self.healthy_z_range, self.state[:, 2]
        return _all(np.isfinite(self.state)) & (low <= z) & (z <= high)

    def observe(self) -> ndarray:
        if not self.include_cfrc_ext_in_observation:
            return super().observe()
        return np.concatenate([self.seen_state(), self.contact_forces()[:, 6:]], axis=1)  # without the world's


@dataclass(eq=False, kw_only=True)
class _Human(_Body):
    """What the two humanoids see, and the squares for which they are charged."""

    outputs = ("subtree_com", "cinert", "cvel", "qfrc_actuator", "cfrc_ext")

    reset_noise_scale: float = 1e-2
    include_cinert_in_observation: bool = True
    include_cvel_in_observation: bool = True
    include_qfrc_actuator_in_observation: bool = True
    include_cfrc_ext_in_observation: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        optional = [  # live views, without the world's body or the root's six degrees of freedom
            (self.include_cinert_in_observation, _flat(self.data.cinert)[:, 10:]),
            (self.include_cvel_in_observation, _flat(self.data.cvel)[:, 6:]),
            (self.include_qfrc_actuator_in_observation, self.data.qfrc_actuator[:, 6:]),
            (self.include_cfrc_ext_in_observation, _flat(self.data.cfrc_ext)[:, 6:]),
        ]
        self.seen = [self.seen_state(), *(part for included, part in optional if included)]

    def observe(self) -> ndarray:
        return np.concatenate(self.seen, axis=1)

    def effort(self) -> ndarray:
        return self.ctrl_cost_weight * _squares(self.data.ctrl)  # not the actions: an unstable step zeroes ctrl

    def impact(self, weight: float, limits: Range) -> ndarray:
        return _clip(weight * _squares(_flat(self.data.cfrc_ext)), *limits)


@dataclass(eq=False, kw_only=True)
class Humanoid(_Human, _UprightRunner):
    module, xml = "humanoid_v5", "humanoid.xml"

    reset_noise_scale: float = 1e-2
    forward_reward_weight: float = 1.25
    contact_cost_weight: float = 5e-7
    contact_cost_range: Range = (-inf, 10.0)
    healthy_reward: float = 5.0
    healthy_z_range: Range = (1.0, 2.0)

    def x(self) -> ndarray:
        return self.data.subtree_com[:, 1, 0]  # the whole body's centre of mass

    def cost(self, actions: ndarray) -> ndarray:
        return self.effort() + self.impact(self.contact_cost_weight, self.contact_cost_range)

    def healthy(self) -> ndarray:
        (low, high), z = self.healthy_z_range, self.state[:, 2]
        return (low < z) & (z < high)


@dataclass(eq=False, kw_only=True)
class HumanoidStandup(_Human):
    module, xml = "humanoidstandup_v5", "humanoidstandup.xml"

    impact_cost_weight: float = 5e-7
    impact_cost_range: Range = (-inf, 10.0)

    def advance(self, actions: ndarray) -> tuple[ndarray, ndarray]:
        self.simulate(actions)
        for_height = self.state[:, 2] / self.model.opt.timestep
        rewards = for_height - self.effort() - self.impact(self.impact_cost_weight, self.impact_cost_range) + 1
        return rewards, self.never()


@dataclass(eq=False, kw_only=True)
class InvertedPendulum(_NoisyStart):
    module, xml = "inverted_pendulum_v5", "inverted_pendulum.xml"

    frame_skip: int = 2
    reset_noise_scale: float = 1e-2

    def advance(self, actions: ndarray) -> tuple[ndarray, ndarray]:
        self.simulate(actions)
        upright = _all(np.isfinite(self.state)) & (abs(self.state[:, 1]) <= 0.2)
        return upright.astype(float), ~upright

    def observe(self) -> ndarray:
        return self.state.copy()


@dataclass(eq=False, kw_only=True)
class InvertedDoublePendulum(_NoisyStart):
    module, xml = "inverted_double_pendulum_v5", "inverted_double_pendulum.xml"
    outputs, gaussian_velocities = ("site_xpos", "qfrc_constraint"), True

    healthy_reward: float = 10.0

    def advance(self, actions: ndarray) -> tuple[ndarray, ndarray]:
        self.simulate(actions)
        tip, spin = self.data.site_xpos[:, 0], self.data.qvel[:, 1:] ** 2
        fallen = tip[:, 2] <= 1
        off_top = 0.01 * tip[:, 0] ** 2 + (tip[:, 2] - 2) ** 2
        return self.healthy_reward * ~fallen - off_top - (1e-3 * spin[:, 0] + 5e-3 * spin[:, 1]), fallen

    def observe(self) -> ndarray:
        cart, angles = self.data.qpos[:, :1], self.data.qpos[:, 1:]
        velocities, rail = _clip(self.data.qvel, -10.0, 10.0), _clip(self.data.qfrc_constraint[:, :1], -10.0, 10.0)
        return np.concatenate([cart, np.sin(angles), np.cos(angles), velocities, rail], axis=1)


@dataclass(eq=False, kw_only=True)
class Reacher(Task):
    module, xml = "reacher_v5", "reacher.xml"
    outputs = ("xpos",)

    frame_skip: int = 2
    reward_dist_weight: float = 1.0
    reward_control_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.tip, self.target = (self.data.xpos[:, self.model.body(name).id] for name in ("fingertip", "target"))

    def start(self, copy: int, rng: Generator) -> None:
        self.data.qpos[copy, :2] += rng.uniform(-0.1, 0.1, 4)[:2]  # the target's two are drawn and dropped
        while np.linalg.norm(target := rng.uniform(-0.2, 0.2, 2)) >= 0.2:
            pass
        self.data.qpos[copy, 2:] = target
        self.data.qvel[copy, :2] = rng.uniform(-0.005, 0.005, 4)[:2]

    def advance(self, actions: ndarray) -> tuple[ndarray, ndarray]:
        self.simulate(actions)
        miss = np.sqrt(_squares(self.tip - self.target))
        return -self.reward_dist_weight * miss - self.reward_control_weight * _squares(actions), self.never()

    def observe(self) -> ndarray:
        angles, target, miss = self.data.qpos[:, :2], self.data.qpos[:, 2:], self.tip - self.target
        return np.concatenate([np.cos(angles), np.sin(angles), target, self.data.qvel[:, :2], miss[:, :2]], axis=1)


@dataclass(eq=False, kw_only=True)
class Pusher(Task):
    module, xml = "pusher_v5", "pusher_v5.xml"
    outputs = ("xpos",)

    reward_near_weight: float = 0.5
    reward_dist_weight: float = 1.0
    reward_control_weight: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        bodies = (self.model.body(name).id for name in ("tips_arm", "object", "goal"))
        self.hand, self.puck, self.goal = (self.data.xpos[:, body] for body in bodies)

    def start(self, copy: int, rng: Generator) -> None:
        while np.linalg.norm(from_goal := rng.uniform([-0.3, -0.2], [0.0, 0.2])) <= 0.17:
            pass
        self.data.qpos[copy, 7:9] = from_goal
        self.data.qvel[copy, :7] = rng.uniform(-0.005, 0.005, 11)[:7]  # the puck's and the goal's are dropped

    def advance(self, actions: ndarray) -> tuple[ndarray, ndarray]:
        self.simulate(actions)
        reach = self.reward_near_weight * np.sqrt(_squares(self.puck - self.hand))
        miss = self.reward_dist_weight * np.sqrt(_squares(self.puck - self.goal))
        return -miss - self.reward_control_weight * _squares(actions) - reach, self.never()

    def observe(self) -> ndarray:
        return np.concatenate([self.data.qpos[:, :7], self.data.qvel[:, :7], self.hand, self.puck, self.goal], axis=1)


TASKS: dict[str, type[Task]] = {
    "Ant-v5": Ant,
    "HalfCheetah-v5": HalfCheetah,
    "Hopper-v5": Hopper,
    "Humanoid-v5": Humanoid,
    "HumanoidStandup-v5": HumanoidStandup,
    "InvertedDoublePendulum-v5": InvertedDoublePendulum,
    "InvertedPendulum-v5": InvertedPendulum,
    "Pusher-v5": Pusher,
    "Reacher-v5": Reacher,
    "Swimmer-v5": Swimmer,
    "Walker2d-v5": Walker2d,
}
