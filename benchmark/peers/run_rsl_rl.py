"""rsl_rl, with its own logging and its check for NaNs switched off."""

import numpy as np
import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

from benchmark.peers import Settings
from benchmark.peers.envs import make_vector_env
from benchmark.peers.progress import Progress


class Env(VecEnv):
    def __init__(self, settings: Settings) -> None:
        self.envs, self.takes_tensors = make_vector_env(settings), settings.vector_env == "native"
        self.space = self.envs.single_action_space
        self.num_envs, self.num_actions = settings.num_envs, self.space.shape[0]
        self.device, self.cfg = "cpu", settings
        self.obs = self.envs.reset(seed=1000 * settings.seed)[0]
        self.returns = np.zeros(self.num_envs)
        self.progress = Progress(settings.num_envs, settings.num_steps)

    def get_observations(self) -> TensorDict:
        return TensorDict({"policy": torch.as_tensor(self.obs, dtype=torch.float32)}, [self.num_envs])

    def step(self, actions: torch.Tensor) -> tuple[TensorDict, torch.Tensor, torch.Tensor, dict]:
        sent = actions if self.takes_tensors else actions.numpy().clip(self.space.low, self.space.high)
        self.obs, *outcome, _ = self.envs.step(sent)
        rewards, terminated, truncated = map(torch.as_tensor, outcome)
        dones = terminated | truncated
        self.returns += rewards.numpy()
        self.progress.step(self.returns[dones.numpy()].tolist())
        self.returns[dones.numpy()] = 0
        return self.get_observations(), rewards.float(), dones, {"time_outs": truncated & ~terminated}


def train(settings: Settings) -> None:
    torch.manual_seed(settings.seed)
    network = {
        "class_name": "MLPModel",
        "hidden_dims": settings.hidden_sizes,
        "activation": settings.activation,
        "obs_normalization": True,
    }
    config = {
        "num_steps_per_env": settings.num_steps,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "check_for_nan": False,
        "torch_compile_mode": "default" if settings.compile else None,
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution", "init_std": settings.init_std}},
        "critic": network,
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": settings.update_epochs,
            "num_mini_batches": settings.num_minibatches,
            "use_mixed_precision": settings.bf16,
            **(settings.algorithm or {}),
        },
    }
    OnPolicyRunner(Env(settings), config).learn(10**9)
