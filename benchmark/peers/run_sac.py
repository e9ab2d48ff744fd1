"""SBX's Soft Actor-Critic. `Settings.algorithm` holds its arguments, and `num_steps` is only how often it logs."""

import sbx
from stable_baselines3.common.vec_env import VecMonitor

from benchmark.peers import Settings
from benchmark.peers.progress import Progress
from benchmark.peers.run_sb3 import learn_until_stopped, make_envs


def train(settings: Settings) -> None:
    envs = VecMonitor(make_envs(settings))
    model = sbx.SAC("MlpPolicy", envs, seed=settings.seed, device="cpu", **(settings.algorithm or {}))
    learn_until_stopped(model, Progress(settings.num_envs, settings.num_steps))
