"""--env-backend envpool."""

import difflib
import functools
import json
from typing import Any

import envpool
import numpy as np

from ppo_kit import registry
from ppo_kit.cores import count_cores
from ppo_kit.errors import KitError
from ppo_kit.vector import VectorEnvs


class EnvPool:
    """EnvPool as a vector env. It takes its seed when it is built, so a reset builds it again."""

    def __init__(self, args: Any, num_envs: int) -> None:
        if args.env_id not in envpool.list_all_envs():
            close = difflib.get_close_matches(args.env_id, envpool.list_all_envs(), cutoff=0)
            raise KitError(f"--env-backend envpool has no --env-id {args.env_id}. Try {', '.join(close)}.")
        sizes = dict(num_envs=num_envs, num_threads=min(num_envs, count_cores()))
        self.make, self.kwargs = (
            functools.partial(envpool.make_gymnasium, args.env_id),
            json.loads(args.env_kwargs) | sizes,
        )
        self.pool, self.num_envs = registry.construct(self.make, args.env_id, self.kwargs), num_envs
        self.single_observation_space, self.single_action_space = self.pool.observation_space, self.pool.action_space

    def reset(self, seed: int) -> Any:
        self.pool.close()
        self.pool = self.make(**self.kwargs | {"seed": seed})
        return self.pool.reset()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pool, name)


def make(script: Any, args: Any, num_envs: int, extra: dict[str, Any]) -> VectorEnvs:
    if extra:
        raise KitError("EnvPool cannot render safely")
    env = EnvPool(args, num_envs)
    layout = script.Layout(env.single_observation_space, args)
    return VectorEnvs(env, layout, lambda done: env.pool.reset(done.nonzero()[0].astype(np.int32))[0])
