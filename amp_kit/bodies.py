"""What the batched humanoids and robots share: starts from a clip, and measuring a step as a clip's is measured."""

from collections.abc import Callable, Sequence
from typing import Any

import mujoco
import numpy as np

from batched_mujoco import BatchedEnv
from ppo_kit.cores import cpu_quota, usable_cores
from ppo_kit.errors import KitError


def count_contacts(spec: mujoco.MjSpec, floor: str, bodies: Sequence[str], forces: Sequence[str] = ()) -> None:
    """Replaces the sensors by one for each of `bodies`, which counts the ground's contacts with it and all below it,
    and then one for each of `forces`, which sums their force. The ground is all geoms of the floor's body."""
    for sensor in list(spec.sensors):
        spec.delete(sensor)
    ground = dict(objtype=mujoco.mjtObj.mjOBJ_BODY, objname=spec.geom(floor).parent.name)
    for names, kind in ((bodies, [1, 0, 1]), (forces, [2, 3, 1])):
        for body in names:
            between = ground | dict(reftype=mujoco.mjtObj.mjOBJ_XBODY, refname=body)
            spec.add_sensor(type=mujoco.mjtSensor.mjSENS_CONTACT, intprm=kind, **between)


class Bodies(BatchedEnv):
    """Copies of one body on a floor, whose sensors are `count_contacts` of its root and then of its feet.

    A subclass calls `place` or `put` in `start`, and `measure` after it simulates. They leave these up to date, as
    MuJoCo's own fields are not after a step: `xpos`, `xmat` and `mean_qvel`, the velocity since the last pose.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        num_envs: int,
        num_threads: int | None,
        max_episode_steps: int | None,
        frame_skip: int,
    ) -> None:
        if num_threads is None:
            num_threads = max(1, int(min(len(usable_cores()), cpu_quota(), num_envs // 4)))
        if type(num_threads) is not int or num_threads < 1:
            raise KitError(f"num_threads is {num_threads!r}: it must be a whole number, 1 or more")
        super().__init__(model, num_envs, num_threads, max_episode_steps, frame_skip, outputs=["sensordata"])
        self.draw_start: Callable[[np.random.Generator], Any] = lambda _: None  # ppo_amp.py sets it
        self.xpos, self.xmat = np.zeros((num_envs, model.nbody, 3)), np.zeros((num_envs, model.nbody, 3, 3))
        self.mean_qvel, self._before = np.zeros((num_envs, model.nv)), self.data.qpos.copy()
        self._counters = np.count_nonzero(model.sensor_dim == 1)
        self._scratch = mujoco.MjData(model)
        self._fields = self._scratch.qpos, self._scratch.xpos, self._scratch.xmat.reshape(-1, 3, 3)

    def place(self, copy: int, rng: np.random.Generator, qpos: np.ndarray) -> bool:
        """Put a copy at rest at `qpos`, unless `draw_start` gives a state. Returns whether it did."""
        drawn = self.draw_start(rng)
        self.put(copy, *drawn or (qpos, 0))
        return bool(drawn)

    def put(self, copy: int, qpos: np.ndarray, qvel: np.ndarray | float) -> None:
        self.data.qpos[copy] = self._before[copy] = qpos
        self.data.qvel[copy] = self.mean_qvel[copy] = qvel
        self._locate(copy)

    def features_at(self, states: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        """The `amp` key in each of these. The copies need a reset afterwards."""
        rows = []
        for first in range(0, len(states), self.num_envs):
            for copy, state in enumerate(states[first : first + self.num_envs]):
                Bodies.put(self, copy, *state)  # and nothing that a task adds to it
            rows.append(self.observe()["amp"].astype(np.float32))
        return np.concatenate(rows)[: len(states)]

    def measure(self) -> None:
        for copy, (velocity, before, after) in enumerate(
            zip(self.mean_qvel, self._before, self.data.qpos, strict=True)
        ):
            mujoco.mj_differentiatePos(self.model, velocity, self.dt, before, after)
            self._locate(copy)
        self._before[:] = self.data.qpos

    def fallen(self) -> np.ndarray:
        """Whether anything but a foot touches the floor."""
        counts = self.data.sensordata[:, : self._counters]
        return counts[:, 0] > counts[:, 1:].sum(1)

    def _locate(self, copy: int) -> None:
        qpos, xpos, xmat = self._fields
        qpos[:] = self.data.qpos[copy]
        mujoco.mj_kinematics(self.model, self._scratch)
        self.xpos[copy], self.xmat[copy] = xpos, xmat
