"""Cart-pole swing-up for thousands of envs at once, in torch. It costs so little that a run measures the trainer.

    python ppo_fast.py --env-id benchmark.batched_task:SwingUp-v0 --num-envs 4096 --num-steps 16

The pole starts hanging. A step pays up to 1 for holding it upright, still and near the middle of the rail.
An episode is terminated when the cart leaves the rail, and truncated after 500 steps (10 s).
"""

import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

GRAVITY = 9.81
CART_MASS, POLE_MASS = 1.0, 0.1
HALF_POLE = 0.5  # from the hinge to the centre of a uniform rod
MAX_FORCE = 10.0
HALF_RAIL = 3.0
DT = 0.02


def advance(state: Tensor, force: Tensor) -> Tensor:
    """One semi-implicit Euler step. The rows of `state` (4, N) are x, angle from upright, and their rates."""
    x, angle, speed, spin = state
    sin, cos, mass = angle.sin(), angle.cos(), CART_MASS + POLE_MASS
    push = (force + POLE_MASS * HALF_POLE * spin.square() * sin) / mass
    spin_rate = (GRAVITY * sin - cos * push) / (HALF_POLE * (4 / 3 - POLE_MASS / mass * cos.square()))
    speed = speed + DT * (push - POLE_MASS * HALF_POLE / mass * spin_rate * cos)
    spin = spin + DT * spin_rate
    return torch.stack([x + DT * speed, angle + DT * spin, speed, spin])


def observe(state: Tensor) -> Tensor:
    x, angle, speed, spin = state
    return torch.stack([x, angle.cos(), angle.sin(), speed, spin], dim=1)


class SwingUp(VectorEnv):
    """Tensors in and out, all on `device`. `step` never waits for the device: it resets with a mask."""

    episode_steps = 500
    state: Tensor
    age: Tensor

    def __init__(self, num_envs: int = 1, device: str | torch.device | None = None) -> None:
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, "render_modes": []}
        self.num_envs = num_envs
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.single_observation_space = gym.spaces.Box(-np.inf, np.inf, (5,), np.float32)
        self.single_action_space = gym.spaces.Box(-1.0, 1.0, (1,), np.float32)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.generator = torch.Generator(self.device)
        self.generator.seed()
        self.hanging = torch.tensor([[0.0], [math.pi], [0.0], [0.0]], device=self.device)

    def first_states(self) -> Tensor:
        return self.hanging + 0.2 * (torch.rand(4, self.num_envs, generator=self.generator, device=self.device) - 0.5)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict[str, Any]]:
        if options and "reset_mask" in options:
            mask = options["reset_mask"]
            self.state, self.age = torch.where(mask, self.first_states(), self.state), self.age.masked_fill(mask, 0)
            return observe(self.state), {}
        if seed is not None:
            self.generator.manual_seed(int(seed))
        self.state = self.first_states()
        self.age = torch.zeros(self.num_envs, dtype=torch.int32, device=self.device)
        return observe(self.state), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        effort = torch.as_tensor(actions, dtype=torch.float32, device=self.device)[:, 0].clamp(-1, 1)
        state, age = advance(self.state, MAX_FORCE * effort), self.age + 1
        final_obs = observe(state)
        x, cos, _, _, spin = final_obs.T
        reward = (1 + cos) / 2 * (0.5 + 0.5 / (1 + x.square())) * (0.5 + 0.5 / (1 + 0.1 * spin.square()))
        terminated, truncated = x.abs() > HALF_RAIL, age >= self.episode_steps
        done = terminated | truncated
        self.state, self.age = torch.where(done, self.first_states(), state), age.masked_fill(done, 0)
        return observe(self.state), reward, terminated, truncated, {"final_obs": final_obs, "_final_obs": done}


gym.register("SwingUp-v0", vector_entry_point=f"{__name__}:SwingUp")
