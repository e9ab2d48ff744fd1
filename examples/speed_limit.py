"""A cost for going too fast, on Gymnasium's MuJoCo tasks that run. It is what examples/edits/lagrangian.patch limits.

python my_ppo.py --env-id HalfCheetah-v5 --env-wrappers '{"examples.speed_limit:SpeedLimit": {"limit": 2.0}}'
"""

from typing import Any

import gymnasium as gym


class SpeedLimit(gym.Wrapper):
    """info["cost"] is 1 in each step at over `limit` metres a second."""

    def __init__(self, env: gym.Env, limit: float) -> None:
        super().__init__(env)
        self.limit = limit

    def step(self, action: Any) -> Any:
        *rest, info = self.env.step(action)
        return *rest, info | {"cost": float(info["x_velocity"] > self.limit)}
