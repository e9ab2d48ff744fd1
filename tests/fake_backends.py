"""As much of ManiSkill and mjlab as ppo_fast.py touches. Each test that uses one also runs on the real package."""

import dataclasses
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable

import gymnasium as gym
import torch
from probes import box


def install(monkeypatch, name, **contents):
    """Until the test ends, importing `name` gives a module with these contents."""
    for each in (name.partition(".")[0], name):
        monkeypatch.setitem(
            sys.modules, each, importlib.util.module_from_spec(importlib.machinery.ModuleSpec(each, None))
        )
    vars(sys.modules[name]).update(contents)


class ManiSkillTask(gym.Env):
    """A batch of one, which terminates on whatever `evaluate` reports and is truncated after 50 steps."""

    observation_space = single_observation_space = action_space = single_action_space = box(1)

    def __init__(self, sim_backend, render_backend, num_envs=1, reconfiguration_freq=0):
        self.num_envs, self.reconfiguration_freq = num_envs, reconfiguration_freq

    def evaluate(self):
        return {}

    def reset(self, seed=None, options=None):
        self.elapsed_steps = torch.zeros(1)
        return self.elapsed_steps[None], {}

    def step(self, action):
        self.elapsed_steps = self.elapsed_steps + 1
        info, no = self.evaluate(), torch.tensor([False])
        terminated = info.get("success", no) | info.get("fail", no)
        return self.elapsed_steps[None], torch.ones(1), terminated, self.elapsed_steps >= 50, info


class CPUGymWrapper(gym.Wrapper):
    def reset(self, seed=None, options=None):
        return self.env.reset()[0][0].numpy(), {}

    def step(self, action):
        *tensors, info = self.env.step(action)
        return *(x[0].numpy() for x in tensors), {key: x.item() for key, x in info.items()}


class ManiSkillVectorEnv(gym.vector.VectorEnv):
    single_observation_space = single_action_space = box(1)

    def __init__(self, env, ignore_terminations=False):
        self.env, self.num_envs, self.ignore_terminations = env, env.unwrapped.num_envs, ignore_terminations
        assert ignore_terminations or self.num_envs == 1 or not env.unwrapped.reconfiguration_freq

    def reset(self, seed=None, options=None):
        return self.env.reset(seed=seed, options=options)

    def step(self, actions):
        obs, reward, terminated, truncated, info = self.env.step(actions)
        terminated = terminated & (not self.ignore_terminations)
        if terminated | truncated:
            obs, info = self.reset()[0], {"final_observation": obs, "final_info": info}
        return obs, reward, terminated, truncated, info


def maniskill(monkeypatch):
    install(monkeypatch, "no_vulkan")
    install(monkeypatch, "mani_skill.utils.wrappers", CPUGymWrapper=CPUGymWrapper)
    install(monkeypatch, "mani_skill.vector.wrappers.gymnasium", ManiSkillVectorEnv=ManiSkillVectorEnv)
    spec = gym.envs.registration.EnvSpec("PushCube-v1", ManiSkillTask, disable_env_checker=True)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    return ManiSkillTask


@dataclasses.dataclass
class Scene:
    num_envs: int = 1


@dataclasses.dataclass
class Term:
    params: dict
    func: Callable | None = None
    weight: float = 1.0


@dataclasses.dataclass
class MjlabConfig:
    scene: Scene
    rewards: dict
    events: dict
    episode_length_s: float = 50.0
    scale_rewards_by_dt: bool = True
    auto_reset: bool = True


def load_env_cfg(name):
    slider = Term({"position_range": (-0.1, 0.1), "velocity_range": (-0.01, 0.01)})
    return MjlabConfig(Scene(), {"smooth_reward": Term({})}, {"reset_slider": slider})


class MjlabEnv:
    """`step` and `reset` return the one `extras`, and each begins a new log in it."""

    single_observation_space, single_action_space = gym.spaces.Dict(actor=box(1), critic=box(1)), box(1)

    def __init__(self, cfg, device):
        assert not cfg.auto_reset
        self.cfg, self.num_envs, self.common_step_counter, self.extras = cfg, cfg.scene.num_envs, 0, {}
        self.steps = torch.zeros(self.num_envs)

    def observe(self):
        cart = self.steps[:, None] + self.cfg.events["reset_slider"].params["position_range"][0]
        return {"actor": cart, "critic": cart}

    def reset(self, seed=None, env_ids=slice(None)):
        self.extras["log"] = {"Episode_Termination/time_out": len(self.steps[env_ids])}
        self.steps[env_ids] = 0
        return self.observe(), self.extras

    def step(self, actions):
        self.extras["log"] = {}
        self.steps += 1
        self.common_step_counter += 1
        reward = sum((term.weight * term.func(self) for term in self.cfg.rewards.values()), 0 * self.steps)
        time_out = self.steps >= 20 * self.cfg.episode_length_s
        return self.observe(), reward, torch.zeros_like(time_out), time_out, self.extras

    def close(self):
        pass


def mjlab(monkeypatch):
    install(monkeypatch, "mjlab.envs", ManagerBasedRlEnv=MjlabEnv)
    install(
        monkeypatch, "mjlab.tasks.registry", list_tasks=lambda: ["Mjlab-Cartpole-Balance"], load_env_cfg=load_env_cfg
    )
