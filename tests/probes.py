"""Probe environments. Each has one difficulty, and an answer that can be worked out on paper."""

import os
import time

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from gymnasium.vector import AutoresetMode


def box(*shape, dtype=np.float32):
    return Box(-np.inf, np.inf, shape, dtype)


class Reach(gym.Env):
    """Five steps of: see a target, and be rewarded for an action near it. Only the critic sees the time."""

    dt = 0.1

    def __init__(self, low=-1.0, high=1.0, dtype="float32", size=2, fault=None, at=0, pause=0.0, use_global_rng=False):
        self.action_space = Box(low, high, (size,), np.dtype(dtype))
        critic = Dict(target=box(size, dtype=dtype), time=box(1))
        self.observation_space = Dict(policy=box(size, dtype=dtype), critic=critic, amp=box(1))
        self.fault, self.at, self.pause, self.use_global_rng, self.steps = fault, at, pause, use_global_rng, 0

    def observe(self):
        rng = np.random if self.use_global_rng else self.np_random
        self.target = rng.uniform(-0.5, 0.5, self.action_space.shape)
        return {"policy": self.target, "critic": {"target": self.target, "time": [self.t]}, "amp": [self.target[0]]}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.t, self.steps = self.t + 1, self.steps + 1
        reward, obs = -float(np.square(action - self.target).sum()), self.observe()
        fault = self.fault if self.steps == self.at else None
        if self.pause and self.steps > self.at:
            open("paused", "w").close()
            time.sleep(self.pause)
        if fault == "observation":
            obs["critic"]["time"] = [np.nan]
        if fault == "bug" or fault == "worker bug" and torch.multiprocessing.parent_process():
            raise ZeroDivisionError("a bug in the env")
        if fault == "NaN on the last rank" and os.environ["RANK"] == "1":
            reward = np.nan
        if fault == "last rank dies" and os.environ["RANK"] == "1":
            os._exit(3)
        return (
            obs,
            {"reward": np.inf, "NaN": np.nan}.get(fault, reward),
            False,
            self.t == 5,
            {"is_success": reward > -0.1},
        )


class TwoStates(gym.Env):
    """Starts in A or B. A leads to B with reward 0, B stays with reward 1, and time is up after one step."""

    dt, action_space, observation_space = 0.1, Box(-1, 1, (1,)), Dict(amp=box(1))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.in_b = float(self.np_random.integers(2))
        return {"amp": [self.in_b]}, {}

    def step(self, action):
        return {"amp": [1.0]}, self.in_b, False, True, {}


class Choose(TwoStates):
    action_space = Discrete(2)


class Recall(gym.Env):
    """Five steps of: see a target, and be rewarded for an action near the one before."""

    action_space, observation_space = Box(-1, 1, (1,)), box(1)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.targets = [0.0, self.np_random.uniform(-0.5, 0.5)]
        return np.float32(self.targets[-1:]), {}

    def step(self, action):
        reward = -(float(action[0] - self.targets[-2]) ** 2)
        self.targets.append(self.np_random.uniform(-0.5, 0.5))
        return np.float32(self.targets[-1:]), reward, False, len(self.targets) == 7, {}


class Costly(gym.Env):
    """Ten steps of an effort from 0 to 1. It is also the cost, and its square root is the reward."""

    action_space, observation_space = Box(0, 1, (1,)), box(1)

    def reset(self, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.t]), float(action[0]) ** 0.5, False, self.t == 10, {"cost": action[0]}


class Count(gym.Env):
    """Observes 0, 1, 2, 3, always in the same array, and ends there. Each step is worth 1."""

    action_space, observation_space = Box(-1, 1, (1,)), box(1)

    def __init__(self, length=3, use_torch=False):
        self.length, self.obs = length, torch.zeros(1) if use_torch else np.zeros(1, np.float32)

    def reset(self, seed=None, options=None):
        self.obs[:] = 0
        return self.obs, {}

    def step(self, action):
        assert type(action) is type(self.obs)
        self.obs += 1
        return self.obs, 1.0, False, bool(self.obs[0] == self.length), {}


class ShortOrLong(Count):
    """Every other instance has episodes of 10 steps, the rest of 100."""

    made = 0

    def __init__(self):
        ShortOrLong.made += 1
        super().__init__(10 if self.made % 2 else 100)


class BatchedCount(gym.vector.VectorEnv):
    """Count, natively vectorized in torch. Like GPU simulators, it writes over every tensor that it returned."""

    single_action_space, single_observation_space = Count.action_space, Count.observation_space

    def __init__(self, num_envs, mode=None, final_key=None, partial_reset=False):
        self.num_envs, self.final_key, self.partial_reset = num_envs, final_key, partial_reset
        self.metadata = {"autoreset_mode": AutoresetMode(mode)} if mode else {}
        self.same_step = mode in (None, "SameStep")
        self.obs, self.reward, self.done = torch.zeros(num_envs, 1), torch.ones(num_envs), torch.zeros(num_envs).bool()

    def reset(self, seed=None, options=None):
        which = options["reset_mask"] if options and self.partial_reset else slice(None)
        self.obs[which], self.done[which] = 0, False
        return self.obs, {}

    def step(self, actions):
        assert isinstance(actions, torch.Tensor) and actions.shape == (self.num_envs, 1)
        resetting = self.done & (not self.same_step)
        self.obs += 1
        self.obs[resetting], self.reward[:] = 0, ~resetting
        self.done[:] = self.obs[:, 0] == 3
        info = {self.final_key: self.obs.clone()} if self.final_key else {}
        if self.same_step:
            self.obs[self.done] = 0
        return self.obs, self.reward, torch.zeros_like(self.done), self.done, info


class Shaped(gym.Env):
    """Random observations of the space that `kind` names, and actions in a 2 x 3 array."""

    action_space = Box(0, 4, (2, 3))
    kinds = {
        "tuple": Tuple([Box(0, 1, (2,)), Discrete(3), Box(0, 1, (2, 2))]),
        "nested": Dict(b=Dict(y=box(1), x=box(2)), a=box(3)),
        "privileged": Dict(state=box(2), privileged_state=box(5)),
        "actor": Dict(actor=box(2), critic=box(5), other=box(1)),
        "camera": Dict(pixels=Box(0, 255, (8, 8, 3), np.uint8), joints=box(2)),
    }

    def __init__(self, kind):
        self.observation_space = self.kinds[kind]

    def reset(self, seed=None, options=None):
        self.last = self.observation_space.sample()
        return self.last, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.reset()[0], 0.0, False, False, {}


class Wide(gym.vector.VectorEnv):
    """It costs nothing until it is reset."""

    dt, single_action_space, single_observation_space = 0.1, Count.action_space, Dict(amp=box(1), rest=box(10_000))

    def __init__(self, num_envs):
        self.num_envs, self.metadata = num_envs, {}


def synced(num_envs, mode, wrapped=False):
    if wrapped:
        singles = [lambda: gym.wrappers.TransformObservation(Count(), np.copy, None)] * num_envs
        return gym.vector.VectorWrapper(gym.vector.SyncVectorEnv(singles, autoreset_mode=mode))
    return gym.vector.SyncVectorEnv([Count] * num_envs, autoreset_mode=mode, copy=False)


for env in (Reach, TwoStates, Choose, Recall, Costly, Count, ShortOrLong, Shaped):
    gym.register(f"{env.__name__}-v0", env)
gym.register("Batched-v0", vector_entry_point=BatchedCount)
gym.register("Both-v0", lambda **_: Count(), vector_entry_point=BatchedCount)
gym.register("Synced-v0", vector_entry_point=synced)
gym.register("Wide-v0", vector_entry_point=Wide)
