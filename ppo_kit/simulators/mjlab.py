"""--env-backend mjlab."""

import json
from typing import Any

import gymnasium as gym
import torch

from ppo_kit.errors import KitError
from ppo_kit.vector import VectorEnvs


def configure(config: Any, settings: dict[str, Any], above: str = "") -> None:
    """Set fields of nested dataclasses and dicts, named by dots or by nested objects."""
    for path, value in settings.items():
        fields = config if isinstance(config, dict) else getattr(config, "__dict__", {})
        name, _, rest = (path, "", "") if path in fields else path.partition(".")  # a key may be a pattern with dots
        if name not in fields:
            raise KitError(f"--env-kwargs: the task has no '{above}{name}'. There it has: {', '.join(fields)}.")
        if rest or isinstance(value, dict) and value and fields[name]:  # {} empties a field, as in `curriculum`
            configure(fields[name], {rest: value} if rest else value, f"{above}{name}.")
        else:
            fields[name] = tuple(value) if isinstance(fields[name], tuple) and isinstance(value, list) else value


def as_gym(space: Any) -> Any:
    """mjlab's spaces only look like Gymnasium's."""
    if hasattr(space, "spaces"):
        return gym.spaces.Dict({key: as_gym(part) for key, part in space.spaces.items()})
    return gym.spaces.Box(space.low, space.high, space.shape)


def make(script: Any, args: Any, num_envs: int, extra: dict[str, Any]) -> VectorEnvs:
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import list_tasks, load_env_cfg

    if args.env_id not in list_tasks():
        raise KitError(f"--env-id {args.env_id}: mjlab has no such task. It has {', '.join(list_tasks())}.")
    config = load_env_cfg(args.env_id)
    configure(config, json.loads(args.env_kwargs) | {"auto_reset": False, "scene.num_envs": num_envs})
    device = f"cuda:{torch.cuda.current_device()}" if args.cuda and torch.cuda.is_available() else "cpu"
    env = ManagerBasedRlEnv(config, device=device, **extra)
    env.state_dict = lambda: {"common_step_counter": env.common_step_counter}  # its curricula go by this
    env.load_state_dict = vars(env).update

    def reset_done(done: torch.Tensor) -> Any:  # a reset begins a new log, in the very dict that the step returned
        log, (obs, info) = env.extras["log"], env.reset(env_ids=done.nonzero()[:, 0])
        info["log"] = log | info["log"]
        return obs

    env.single_action_space = as_gym(env.single_action_space)
    return VectorEnvs(env, script.Layout(as_gym(env.single_observation_space), args), reset_done)
