"""Many copies of a MuJoCo model as one Gymnasium vector env (env.py), and Gymnasium's v5 tasks on it (tasks.py).

MuJoCo is imported only once it is needed, because importing it settles which OpenGL backend the process uses.
"""

import dataclasses
import importlib.util
from typing import Any

import gymnasium as gym

from batched_mujoco.env import BatchedEnv
from batched_mujoco.tasks import TASKS

__all__ = ["BatchedEnv", "make", "supports"]


def supports(env_id: str, **env_kwargs: Any) -> bool:
    """Whether `make` can build the very task that `gym.make(env_id, **env_kwargs)` would."""
    return _obstacle(env_id, env_kwargs) is None


def make(
    env_id: str, num_envs: int, num_threads: int = 1, fixed_contacts: bool = False, **env_kwargs: Any
) -> BatchedEnv:
    """`num_envs` copies of `gym.make(env_id, **env_kwargs)`, each reset within the step that ends its episode.

    With `fixed_contacts` it plays the same episodes faster, but `set_parameters` must change pairs, and not geoms.
    """
    if obstacle := _obstacle(env_id, env_kwargs):
        raise ValueError(f"{env_id} cannot be batched: {obstacle}.")
    spec = gym.spec(env_id)
    kwargs = spec.kwargs | env_kwargs
    limit = kwargs.pop("max_episode_steps", None)
    if limit is None:
        limit = spec.max_episode_steps
    elif limit == -1:  # gym.make's word for no time limit
        limit = None
    env = TASKS[env_id](num_envs, num_threads, limit, fixed_contacts, **kwargs)
    env.spec = dataclasses.replace(spec, max_episode_steps=limit, kwargs=kwargs)
    return env


def _obstacle(env_id: str, env_kwargs: dict[str, Any]) -> str | None:
    """Why there is no batched form, or None where there is one."""
    if env_id not in TASKS:
        return f"the batched tasks are {', '.join(TASKS)}"
    task, spec = TASKS[env_id], gym.registry.get(env_id)
    entry_point = f"gymnasium.envs.mujoco.{task.module}:{task.__name__}Env"
    if spec is None or spec.entry_point != entry_point or spec.additional_wrappers:
        return "the id is no longer registered as Gymnasium's own task"
    if lacking := (spec.kwargs | env_kwargs).keys() - {"max_episode_steps", *task.options()}:
        return f"it lacks {', '.join(sorted(lacking))}, and takes max_episode_steps, {', '.join(task.options())}"
    if not (importlib.util.find_spec("mujoco") and importlib.util.find_spec("mujoco.batch")):
        return "mujoco.batch is missing, which needs MuJoCo 3.17 or later"
    return None
