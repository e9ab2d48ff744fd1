"""Builds the MuJoCo environment that a command names."""

import json
import os
import sys
from typing import Any

import gymnasium as gym
import mujoco

from amp_kit.errors import KitError


def make_env(env_id: str, env_kwargs: str = "{}") -> Any:
    """The unwrapped env, which has `model` and `dt`. `module:Env-v0` is looked for in the working directory too."""
    try:
        kwargs = json.loads(env_kwargs)
    except ValueError:
        kwargs = None
    if not isinstance(kwargs, dict):
        raise KitError(f"""--env-kwargs {env_kwargs} must be a JSON object, such as '{{"speed": 1.5}}'""")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    module, colon, name = env_id.partition(":")
    if colon and (":" in name or not all(part.isidentifier() for part in module.split("."))):
        raise KitError(f"--env-id {env_id} must look like Env-v0 or module:Env-v0")
    try:
        env: Any = gym.make(env_id, disable_env_checker=True, **kwargs).unwrapped
    except gym.error.Error as error:
        raise KitError(f"--env-id {env_id}: {error}") from None
    except ModuleNotFoundError as error:
        missing = getattr(error.__cause__, "name", None)
        if not missing or not f"{module}.".startswith(f"{missing}."):
            raise  # the user's module exists, and one of its own imports fails
        raise KitError(f"--env-id {env_id}: no module {module} is installed or in the working directory") from None
    except (TypeError, OSError) as error:
        if not kwargs or (isinstance(error, TypeError) and "keyword argument" not in str(error)):
            raise
        raise KitError(f"--env-kwargs {env_kwargs}: {error}") from None
    if not isinstance(getattr(env, "model", None), mujoco.MjModel):
        raise KitError(f"--env-id {env_id} is not a MuJoCo environment: it has no `model`")
    return env
