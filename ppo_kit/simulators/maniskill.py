"""--env-backend maniskill."""

import json
import os
from typing import Any

import gymnasium as gym
import torch

from ppo_kit import ranks, registry
from ppo_kit.errors import KitError
from ppo_kit.vector import VectorEnvs


class EndOnFailure(gym.Wrapper):
    """ManiSkill terminates on success too, which would cost the policy the rewards that follow it."""

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated & info.get("fail", False), truncated, info


class Scene(VectorEnvs):
    """All envs in one scene on the GPU."""

    def __init__(self, env: Any, layout: Any, reconfigures: bool) -> None:
        super().__init__(env, layout, None if reconfigures else self.reset_these, resets_itself=True)

    def reset(self, seed: int, **options: Any) -> None:
        """Without `reconfigure`, some tasks keep the objects that they drew from seeds of their own."""
        super().reset(seed, options={"reconfigure": True})

    def reset_these(self, mask: torch.Tensor) -> Any:
        return self.env.reset(options={"env_idx": mask.nonzero()[:, 0]})[0]


def make_task(args: Any, **options: Any) -> Any:
    try:
        return EndOnFailure(registry.make(args.env_id, **json.loads(args.env_kwargs) | options))
    except RuntimeError as error:
        if not str(error).startswith("vk::"):
            raise
        raise KitError(
            f"--env-backend maniskill needs a Vulkan device, even to train without pictures ({error}). "
            "With no GPU, install mesa-lavapipe from conda-forge and set VK_ICD_FILENAMES to its lvp_icd.*.json."
        ) from None


def make(script: Any, args: Any, num_envs: int, extra: dict[str, Any]) -> Any:
    from mani_skill.utils.wrappers import CPUGymWrapper
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    if args.cuda and torch.cuda.is_available() and not extra:
        backend = f"physx_cuda:{os.environ.get('LOCAL_RANK', 0)}" if ranks.world_size() > 1 else "physx_cuda"
        task = make_task(args, num_envs=num_envs, sim_backend=backend)
        if num_envs > 1 and task.unwrapped.reconfiguration_freq and "fail" in task.unwrapped.evaluate():
            raise KitError(
                "ManiSkill cannot reconfigure one env of many, and in this task one can fail alone. "
                "Take reconfiguration_freq out of --env-kwargs."
            )
        env = ManiSkillVectorEnv(task, ignore_terminations=True)  # or it would refuse any reconfiguration_freq
        env.ignore_terminations = False
        return Scene(env, script.Layout(env.single_observation_space, args), task.unwrapped.reconfiguration_freq)
    envs = [CPUGymWrapper(make_task(args, sim_backend="physx_cpu", **extra)) for _ in range(num_envs)]  # one env each
    return script.Envs(envs, script.Layout(envs[0].observation_space, args))
