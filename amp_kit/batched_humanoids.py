"""The batched forms of `Humanoid2D-v0` and `Humanoid3D-v0`. Copy i, seeded with s, plays the single form's s + i."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from amp_kit import humanoid
from amp_kit.bodies import Bodies, count_contacts
from amp_kit.skeleton import FEET, HANDS
from amp_kit.synthetic import walk_on
from batched_mujoco.pairs import compile_with_pairs


class Humanoids2D(Bodies):
    planar = True

    def __init__(
        self,
        num_envs: int,
        num_threads: int | None = None,
        max_episode_steps: int | None = None,
        speed: float | Sequence[float] = 1.0,
        **filming: Any,
    ) -> None:
        """`filming` is the single env's, such as `width`: videos are made with that form."""
        if filming:
            humanoid.Humanoid2D(**filming).close()  # it refuses what it does not know
        spec = humanoid.build_spec(self.planar)
        count_contacts(spec, "floor", [spec.bodies[1].name, *FEET])
        super().__init__(compile_with_pairs(spec), num_envs, num_threads, max_episode_steps, humanoid.SUBSTEPS)
        self.speed_range, self.speed = humanoid.command_range("speed", speed), np.zeros(num_envs)
        self.amp_names = humanoid.feature_names(self.model, self.planar)
        self.mirror = humanoid.mirror_of(self.model, self.planar)
        self._ends = [self.model.body(name).id for name in HANDS + FEET]

    def default_motion(self) -> dict[str, Any]:
        return walk_on(self.model)

    def start(self, copy: int, rng: np.random.Generator) -> None:
        self.speed[copy], qpos = rng.uniform(*self.speed_range), self.model.qpos0.copy()
        qpos[-self.model.nu :] += rng.uniform(-0.02, 0.02, self.model.nu)
        self.place(copy, rng, qpos)

    def advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.simulate(actions)
        self.measure()
        return humanoid.closeness(self._squared_error(*self.mean_qvel[:, :2].T), self.speed), self.fallen()

    def observe(self) -> Any:
        return humanoid.planar_observation(*self._state(), self.speed)

    def _squared_error(self, vx: np.ndarray, vy: np.ndarray) -> np.ndarray:
        return (vx - self.speed) ** 2

    def _state(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        return self.data.qpos, self.data.qvel, self.mean_qvel, self.xpos[:, self._ends] - self.xpos[:, 1:2]


class Humanoids3D(Humanoids2D):
    planar = False

    def __init__(self, num_envs: int, heading: float | Sequence[float] = 0.0, **kwargs: Any) -> None:
        super().__init__(num_envs, **kwargs)
        self.heading_range, self.heading = humanoid.command_range("heading", heading), np.zeros(num_envs)

    def start(self, copy: int, rng: np.random.Generator) -> None:
        self.heading[copy] = rng.uniform(*self.heading_range)
        super().start(copy, rng)

    def observe(self) -> Any:
        return humanoid.free_observation(*self._state(), self.speed, self.heading)

    def _squared_error(self, vx: np.ndarray, vy: np.ndarray) -> np.ndarray:
        return (vx - self.speed * np.cos(self.heading)) ** 2 + (vy - self.speed * np.sin(self.heading)) ** 2
