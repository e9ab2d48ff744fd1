"""Finds and builds Gymnasium's envs, and tells a user's slip from a bug in the env. It needs no torch."""

import contextlib
import functools
import importlib
import json
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym

from ppo_kit.errors import KitError

warn_once = functools.cache(warnings.warn)


def import_named(module: str, option: str) -> Any:
    """A module that `option` names, from the installed packages or the working directory."""
    if re.search(r"[/\\]|^\.|\.py$", module):
        raise KitError(f"{option}: name a module, not a file, as in my_module:Name, and run from its folder.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # an installed command does not have it
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the user's module is there, and fails
        raise KitError(f"{option}: no module '{module}' here. Run from its folder, or install it.") from None


def find_spec(env_id: str) -> gym.envs.registration.EnvSpec:
    warnings.filterwarnings("ignore", ".*settotalmass")  # about Gymnasium's own models: nothing a user can mend
    with contextlib.suppress(ImportError):  # MuJoCo's warnings once each, not at every time and into MUJOCO_LOG.TXT
        mujoco = importlib.import_module("mujoco")
        mujoco.set_mju_user_warning(lambda text: warn_once(re.sub(r" at DOF \d+| Time = .*", "", text)))
    module, _, name = env_id.rpartition(":")
    if module:
        import_named(module, f"--env-id {env_id}")
    try:
        return gym.spec(name)
    except gym.error.Error as error:
        hint = "For an env of your own, write module:Env-v0. ManiSkill's, mjlab's and EnvPool's need --env-backend."
        raise KitError(f"--env-id {env_id}: {error} {hint}") from None


def read_object(text: str, option: str) -> dict[str, Any]:
    """The JSON object that a flag holds."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(pairs) > len(dict(pairs)):
            raise KitError(f"{option} {text} has a name twice.")
        return dict(pairs)

    with contextlib.suppress(json.JSONDecodeError):
        if isinstance(found := json.loads(text, object_pairs_hook=without_repeats), dict):
            return found
    raise KitError(f"""{option} {text} will not do: it must be a JSON object, such as '{{"name": 1}}'.""")


def arguments(args: Any) -> dict[str, Any]:
    """--env-kwargs, and --motions too for an env that is registered with an argument of that name."""
    kwargs, motions = json.loads(args.env_kwargs), getattr(args, "motions", ())
    if not motions or "motions" not in find_spec(args.env_id).kwargs:
        return kwargs
    if "motions" in kwargs:
        raise KitError("Give the clips with --motions or in --env-kwargs, not both.")
    return kwargs | {"motions": list(motions)}


def construct(build: Callable, env_id: str, kwargs: dict[str, Any]) -> Any:
    """`build(**kwargs)`, where those come from --env-kwargs."""
    try:
        return build(**kwargs)
    except (gym.error.Error, ImportError, OSError) as error:
        raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        if not isinstance(error, gym.error.Error) and not raised_in.is_relative_to(Path(gym.__file__).parent):
            raise
        raise KitError(f"--env-id {env_id} with --env-kwargs {json.dumps(kwargs, default=str)}: {error}") from None
    except TypeError as error:
        if unknown := [key for key in kwargs if f"unexpected keyword argument '{key}'" in str(error)]:
            raise KitError(f"--env-kwargs: {env_id} takes no '{unknown[0]}'. Respell it or drop it.") from None
        raise


def make(env_id: str, disable_env_checker: bool = True, **kwargs: Any) -> Any:
    """`gym.make`, with messages that name the flag to mend."""
    return construct(
        functools.partial(gym.make, find_spec(env_id), disable_env_checker=disable_env_checker), env_id, kwargs
    )
