"""RLtools, whose C++ steps one Python env after another. Its evaluation is switched off."""

import itertools
from typing import Any

import gymnasium as gym
import numpy as np
import rltools

from benchmark.peers import Settings
from benchmark.peers.progress import Progress


def train(settings: Settings) -> None:
    seeds = itertools.count(1000 * settings.seed)

    def make_env() -> Any:
        env = gym.make(settings.env_id, disable_env_checker=True)
        env.reset(seed=next(seeds))
        space: Any = env.action_space
        return env if (space.high == 1).all() else gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))

    network = dict(
        HIDDEN_DIM=settings.hidden_sizes[0],
        NUM_LAYERS=len(settings.hidden_sizes) + 1,
        ACTIVATION_FUNCTION={"tanh": "FAST_TANH"}.get(settings.activation, settings.activation.upper()),
    )
    module = rltools.PPO(
        make_env,
        enable_evaluation=False,
        TOTAL_STEP_LIMIT=10**10,
        N_ENVIRONMENTS=settings.num_envs,
        ON_POLICY_RUNNER_STEPS_PER_ENV=settings.num_steps,
        BATCH_SIZE=settings.num_envs * settings.num_steps // settings.num_minibatches,
        N_EPOCHS=settings.update_epochs,
        INITIAL_ACTION_STD=settings.init_std,
        NORMALIZE_OBSERVATIONS=True,
        **{f"{part}_{name}": value for part in ("ACTOR", "CRITIC") for name, value in network.items()},
        **settings.algorithm or {},
    )
    state, progress = module.State(settings.seed), Progress(settings.num_envs * settings.num_steps, 1)
    while not state.step():  # a rollout and an update
        progress.step([])
