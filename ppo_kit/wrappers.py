"""--env-wrappers."""

import functools
import json
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from ppo_kit.errors import KitError
from ppo_kit.registry import import_named


def named_by(args: Any) -> list[Callable[[gym.Env], gym.Env]]:
    """Innermost first."""
    return [functools.partial(wrap, path, kwargs) for path, kwargs in json.loads(args.env_wrappers).items()]


def wrap(path: str, kwargs: dict[str, Any], env: gym.Env) -> gym.Env:
    module, _, name = path.rpartition(":")
    source = import_named(module or "gymnasium.wrappers", f"--env-wrappers {path}")
    try:
        if not issubclass(getattr(source, name), gym.Wrapper):  # a checkpoint may name it, so nothing else is run
            raise TypeError("it is not a gymnasium.Wrapper")
        return getattr(source, name)(env, **kwargs)
    except (AttributeError, TypeError, ValueError, AssertionError, gym.error.Error) as error:
        raise KitError(f"--env-wrappers {path} with {json.dumps(kwargs)}: {error}") from None
