"""Envs as people write them: each has one of the faults or habits that real simulators have."""

import multiprocessing
import os
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict
from probes import box


class Aim(gym.Env):
    """Twenty steps of: see a target, and pay the squared gap to it. An episode is worth about -1.7 unlearned."""

    dt, metadata = 0.1, {"render_modes": ["human"], "render_fps": 10}

    def __init__(self, fault=None, at=0, spike=1e6, scale=1.0, offset=0.0, wakes=0, bound=1.0, speed=1.0, **rest):
        self.action_space = Box(-np.float32(bound), np.float32(bound), (1,))
        self.observation_space = Dict(target=box(1), command=box(3), amp=box(1))
        self.fault, self.at, self.spike, self.steps = fault, at, spike, 0
        self.scale, self.offset, self.wakes, self.speed = scale, offset, wakes, speed
        self.render_mode = rest.get("render_mode")

    def observe(self):
        self.target = self.np_random.uniform(-0.5, 0.5)
        shown = self.offset + self.scale * self.target * (self.steps >= self.wakes)
        return {"target": np.float32([shown]), "command": np.float32([self.speed, 0, 0.64]), "amp": np.float32([0])}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe() if self.fault == "old reset" else (self.observe(), {})

    def step(self, action):
        self.t, self.steps = self.t + 1, self.steps + 1
        reward, obs = -(float(action[0] - self.target) ** 2), self.observe()
        fault = self.fault if self.steps >= self.at else None
        if self.steps == self.at and fault == "observation":
            obs["target"][:] = self.spike
        if self.steps == self.at and fault == "reward":
            reward = -self.spike
        if fault == "short":
            obs["command"] = 1.0
        if fault == "four values":
            return obs, reward, False, {}
        reward = np.array([reward]) if fault == "reward array" else reward
        info = {"log": {"gap": 2.0, "note": "text"} | ({"last": self.t} if self.t == 20 else {})}
        info |= {"age": self.t} | ({"at_the_end": 7} if self.t == 20 else {})
        return obs, reward, False, self.t == 20 and fault != "endless", info | {"is_success": np.bool_(self.t == 20)}


class NoSeed(Aim):
    def reset(self):
        return super().reset()


class Lonely(gym.vector.SyncVectorEnv):
    """A simulator that allows one instance."""

    alive, dt = False, Aim.dt

    def __init__(self, num_envs):
        if Lonely.alive:
            raise RuntimeError("a simulation context already exists")
        super().__init__([Aim] * num_envs, autoreset_mode="SameStep")
        Lonely.alive = True

    def close(self):
        Lonely.alive = False


class Curriculum(Aim):
    """Its level rises with every step, and is what a step pays."""

    level = 0

    def step(self, action):
        obs, _, *rest = super().step(action)
        self.level += np.int64(1)
        return obs, float(self.level), *rest

    def state_dict(self):
        return {"level": self.level, "seen": np.zeros(2)} | ({"rng": self.np_random} if self.fault == "object" else {})

    def load_state_dict(self, state):
        assert isinstance(state["seen"], np.ndarray)
        self.level = state["level"]


class Harder(Curriculum):
    def step(self, action):
        obs, reward, *rest = Aim.step(self, action)
        self.level += 1
        return obs, reward + 10 * (self.level < 150), *rest


class Shared(Aim):
    """All instances have one target, as if they drove one simulator."""

    world = {}
    target = property(lambda self: self.world["target"], lambda self, target: self.world.update(target=target))


class Units(gym.Env):
    """Aim, where the observation, the reward and the action each have a unit and an offset. info["log"] has the gap."""

    dt = 0.1

    def __init__(self, obs=(1, 0), reward=(1, 0), action=(1, 0), bounds=(-1, 1), fee=0.0):
        self.obs, self.reward, self.action, self.fee = obs, reward, action, fee
        low, high = (action[1] + action[0] * np.float64(bound) for bound in bounds)
        self.action_space = Box(low, high, (1,), np.float64)
        self.observation_space = Dict(target=box(1, dtype=np.float64), amp=box(1))

    def observe(self):
        self.target = self.np_random.uniform(-0.5, 0.5)
        return {"target": [self.obs[1] + self.obs[0] * self.target], "amp": [0.0]}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        effort = (action[0] - self.action[1]) / self.action[0]
        gap = abs(effort - self.target)
        reward = -self.fee * effort**2 if self.fee else self.reward[1] - self.reward[0] * gap
        return self.observe(), reward, False, False, {"log": {"gap": gap}}


class Ticket(Units):
    """A positive action costs 1, and wins 3,000 once in 300."""

    def step(self, action):
        reward = (action[0] > 0) * (3000 * (self.np_random.random() < 1 / 300) - 1)
        return self.observe(), self.reward[0] * reward, False, False, {"log": {"plays": action[0] > 0}}


class Clocks(gym.vector.VectorEnv):
    """Each copy observes its age, up to 100. At the 30th step, the first copy ends an episode with NaNs."""

    dt, metadata = 0.1, {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    single_action_space, single_observation_space = Box(-1, 1, (1,)), Dict(amp=box(1))

    def __init__(self, num_envs, ends_by=None, is_deaf=False):
        self.num_envs, self.ends_by, self.is_deaf, self.ages = num_envs, ends_by, is_deaf, np.zeros(num_envs)

    def reset(self, seed=None, options=None):
        self.ages[options["reset_mask"] if options and not self.is_deaf else ...] = 0
        self.steps = getattr(self, "steps", 0) if options else 0
        return {"amp": self.ages.copy()}, {}

    def step(self, actions):
        self.ages, self.steps = self.ages + 1, self.steps + 1
        final, rewards = self.ages.copy(), np.ones(self.num_envs)
        ends = {"terminated": self.ages < 0, "truncated": self.ages == 100}
        if self.ends_by and self.steps == 30:
            final[0] = rewards[0] = np.nan
            ends[self.ends_by][0] = True
        self.ages[ends["terminated"] | ends["truncated"]] = 0
        info = {"final_obs": {"amp": final}, "log": {"spread": self.ages.std()}}
        return {"amp": self.ages.copy()}, rewards, *ends.values(), info


class Parent(Aim):
    """Has a child process, which `close` terminates and waits for. Every child's id is left in a file."""

    def __init__(self, forks=False, **rest):
        super().__init__(**rest)
        if forks:
            self.child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
            self.child.start()
        else:
            self.child = subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        Path(f"child-{self.child.pid}").touch()

    def step(self, action):
        if self.fault == "worker dies" and self.steps == self.at and multiprocessing.parent_process():
            os._exit(3)
        return super().step(action)

    def close(self):
        self.child.terminate()
        self.child.wait() if isinstance(self.child, subprocess.Popen) else self.child.join()
        Path(f"closed-{self.child.pid}").touch()


class Halve(gym.RewardWrapper):
    def __init__(self, env, by=2):
        super().__init__(env)
        self.by = by

    def reward(self, reward):
        return reward / self.by


class NewStep(gym.Wrapper):
    def step(self, action):
        obs, reward, done, info = self.env.step(action)
        return obs, reward, done, False, info


class OneReward(gym.vector.VectorRewardWrapper):
    def rewards(self, rewards):
        return rewards.sum()


def vectorized(num_envs, mode="SameStep"):
    env = gym.vector.SyncVectorEnv([Aim] * num_envs, autoreset_mode=mode)
    env.dt = Aim.dt
    return gym.vector.VectorWrapper(env)


for env in (Aim, NoSeed, Curriculum, Harder, Shared, Parent):
    gym.register(f"{env.__name__}-v0", env)
gym.register("Lonely-v0", vector_entry_point=Lonely)
gym.register("VectorAim-v0", vector_entry_point=vectorized)
gym.register("OneReward-v0", vector_entry_point=lambda num_envs: OneReward(vectorized(num_envs)))
gym.register("Clocks-v0", vector_entry_point=Clocks)
for env in (Units, Ticket):
    gym.register(f"{env.__name__}-v0", env, max_episode_steps=20)
