"""The vector env that a batched task subclasses. Shapes: N copies; nq positions, nv velocities, nu actuators."""

import gc
import os
import sys
from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import seeding
from gymnasium.vector.utils import batch_space

from batched_mujoco.native import ContactForces, stop_profiler

if TYPE_CHECKING:
    import mujoco

if sys.platform != "win32":
    # A fork must not collect its parent's garbage: freeing a batch joins threads that the fork lacks, and aborts it.
    os.register_at_fork(after_in_child=gc.freeze)

CONTACT_FIELDS = ("friction", "margin", "gap", "solref", "solimp")  # which a listed pair has for itself


class BatchedEnv(gym.vector.VectorEnv):
    """N copies of `model`, stepped by one call into MuJoCo. A task defines `start`, `advance` and `observe`.

    `data` holds live (N, ...) arrays under MjData's names: qpos, qvel, act, ctrl, qfrc_applied and xfrc_applied, which
    may be written, and the derived fields named in `outputs`. `state` is qpos and qvel side by side, (N, nq + nv).
    """

    def __init__(
        self,
        model: "mujoco.MjModel",
        num_envs: int,
        num_threads: int = 1,
        max_episode_steps: int | None = None,
        frame_skip: int = 1,
        outputs: Sequence[str] = (),
    ) -> None:
        import mujoco.batch

        counts = dict(num_envs=num_envs, num_threads=num_threads, frame_skip=frame_skip)
        if max_episode_steps is not None:
            counts["max_episode_steps"] = max_episode_steps
        for name, count in counts.items():
            if not isinstance(count, int | np.integer) or count < 1:
                raise ValueError(f"{name} must be a positive integer, not {count!r}.")
        self.model, self.num_envs, self.frame_skip = model, num_envs, frame_skip
        self.max_episode_steps = max_episode_steps
        self.dt = model.opt.timestep * frame_skip
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
        self.single_action_space = gym.spaces.Box(*model.actuator_ctrlrange.astype(np.float32).T)

        # Only contact forces need an MjData for each copy. One for each thread is a little faster.
        self.batch = mujoco.batch.Batch(model, num_envs, num_threads, persistent="cfrc_ext" in outputs)
        fields = ("qpos", "qvel", "act", "ctrl", "qfrc_applied", "xfrc_applied", *outputs)
        self.data = SimpleNamespace(**{name: self.batch.bind(name) for name in fields})
        self._contacts = ContactForces(self.batch) if "cfrc_ext" in outputs else None
        if self._contacts:
            self.data.cfrc_ext = self.data.cfrc_ext.copy()  # our own, so that a reset can clear it
        self.state = self.batch.state[:, 1 : 1 + model.nq + model.nv]  # a row begins with the time
        self.steps = np.zeros(num_envs, np.int64)  # taken in each copy's episode
        self.rngs: list[np.random.Generator] = []  # one for each copy, so that no copy depends on the others
        self._has_outputs = bool(outputs)
        self._rest = self.batch.state[0].copy()
        stop_profiler()

    def start(self, copy: int, rng: np.random.Generator) -> None:
        """Begin an episode in one copy, which is at the model's default state: write its row of `data`."""
        raise NotImplementedError

    def advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Call `simulate`, and return new arrays of the rewards and of which copies terminated, (N,) each."""
        raise NotImplementedError

    def observe(self) -> Any:
        """A new (N, D) array, or a dict of them. It must change nothing: a step that resets a copy calls it twice."""
        raise NotImplementedError

    def out_of_time(self) -> np.ndarray:
        """(N,) which episodes the task itself truncates, before `max_episode_steps`."""
        return np.zeros(self.num_envs, bool)

    def simulate(self, ctrl: np.ndarray) -> None:
        """Hold the (N, nu) controls for `frame_skip` physics steps."""
        self.data.ctrl[:] = ctrl
        self.batch.step(nstep=self.frame_skip)
        if self._contacts:
            self.data.cfrc_ext[:] = self._contacts.measure()

    def set_parameters(self, copies: Sequence[int] | None = None, **fields: Any) -> None:
        """Give `copies` (ascending; None for all) their own values of MjModel's fields, which last across resets."""
        if self.model.npair and not self.model.geom_contype.any():
            for name in (name for name in CONTACT_FIELDS if f"geom_{name}" in fields and f"pair_{name}" not in fields):
                raise ValueError(f"This model's contacts are listed pairs, so set pair_{name}, not geom_{name}.")
        for name, values in fields.items():
            self.batch.expand(name)[slice(None) if copies is None else list(copies)] = values
        self.batch.set_const(copies)  # what MuJoCo derives from them, such as the masses of subtrees

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start every copy, or those of `options["reset_mask"]`. An integer seeds copy i with `seed + i`."""
        options = dict(options or {})
        mask = np.asarray(options.pop("reset_mask", np.ones(self.num_envs, bool)))
        if options or mask.shape != (self.num_envs,) or mask.dtype != bool:
            raise ValueError(f"The only option of reset is reset_mask, an array of {self.num_envs} booleans.")
        if not self.rngs and not mask.all():
            raise gym.error.ResetNeeded("The first reset must start every copy.")
        if seed is None or isinstance(seed, int | np.integer):
            seed = [None if seed is None else seed + i for i in range(self.num_envs)]
        if len(seed) != self.num_envs:
            raise ValueError(f"Got {len(seed)} seeds for {self.num_envs} copies.")
        self.rngs = self.rngs or [np.random.default_rng() for _ in seed]
        for copy, its_seed in enumerate(seed):
            if mask[copy] and its_seed is not None:
                self.rngs[copy], _ = seeding.np_random(int(its_seed))
        self._restart(mask.nonzero()[0])
        return self.observe(), {}

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """`info["final_obs"]` is where each action led, for every copy; `info["_final_obs"]` marks those then reset."""
        if not self.rngs:
            raise gym.error.ResetNeeded("Call reset before step.")
        actions = np.asarray(actions)
        if actions.shape != self.action_space.shape:
            raise ValueError(f"Actions must have shape {self.action_space.shape}, not {actions.shape}.")
        rewards, terminated = self.advance(actions)
        self.steps += 1
        truncated = self.out_of_time() | (self.steps >= (self.max_episode_steps or np.inf))
        done = terminated | truncated
        obs = final_obs = self.observe()
        ended = done.nonzero()[0]
        if ended.size:
            self._restart(ended)
            obs = self.observe()
        return obs, rewards, terminated, truncated, {"final_obs": final_obs, "_final_obs": done}

    # These three are made on first use, by when a subclass has set up what it observes and how it acts.
    @cached_property
    def single_observation_space(self) -> gym.Space:  # type: ignore[override]
        return _unbounded_space(self.observe())

    @cached_property
    def observation_space(self) -> gym.Space:  # type: ignore[override]
        return batch_space(self.single_observation_space, self.num_envs)

    @cached_property
    def action_space(self) -> gym.Space:  # type: ignore[override]
        return batch_space(self.single_action_space, self.num_envs)

    def _restart(self, copies: np.ndarray) -> None:
        for copy in copies.tolist():
            self.batch.state[copy] = self._rest  # what Batch.reset does, for a small part of its cost
            self.batch.warning[copy] = 0  # MuJoCo prints a warning only while its count is zero
            self.steps[copy] = 0
            if self._contacts:
                self.data.cfrc_ext[copy] = 0
            self.start(copy, self.rngs[copy])
        if self._has_outputs:
            self.batch.forward(copies.astype(np.int32))


def _unbounded_space(obs: Any) -> gym.Space:
    if isinstance(obs, dict):
        return gym.spaces.Dict({name: _unbounded_space(group) for name, group in obs.items()})
    return gym.spaces.Box(-np.inf, np.inf, obs.shape[1:], obs.dtype)
