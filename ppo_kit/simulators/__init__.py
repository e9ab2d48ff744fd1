"""Chooses where envs come from, if not from `gym.make`. Each simulator has a file here, with one function, `make`."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

from ppo_kit import registry, vector
from ppo_kit.errors import KitError
from ppo_kit.script import Script
from ppo_kit.simulators import stock

PACKAGES = {"envpool": "envpool", "maniskill": "mani_skill", "mjlab": "mjlab", "batched": "batched_mujoco"}
MAX_SINGLE_ENVS = 2**14
SKIPS = "would skip your edit to `Envs`, `Layout.write` or the end of `make_envs`. Move it to `collect_rollout`."


def make(names: dict[str, Any], args: Any, num_envs: int, wrappers: list[Callable], extra: dict[str, Any]) -> Any:
    """Envs with the methods of the script's `Envs`, or None where the script is to build ordinary ones."""
    script, backend = Script(names), getattr(args, "env_backend", "gymnasium")
    is_edited = stock.is_edited(script.__file__, script.Envs)
    if backend != "gymnasium":
        if wrappers:
            raise KitError(f"--env-wrappers go around single envs, which --env-backend {backend} does not give.")
        if not importlib.util.find_spec(PACKAGES[backend]):
            raise KitError(f"--env-backend {backend} needs a package: pip install {PACKAGES[backend]}")
        if is_edited:
            raise KitError(f"--env-backend {backend} {SKIPS}")
        return importlib.import_module(f"{__name__}.{backend}").make(script, args, num_envs, extra)
    spec = registry.find_spec(args.env_id)
    if spec.vector_entry_point and not (wrappers or extra):
        if is_edited and not spec.entry_point:
            raise KitError(f"--env-id {args.env_id} has only a vector form, which {SKIPS}")
        if not is_edited and (envs := vector.make(args, num_envs, script.Layout)):
            return envs
    if not spec.entry_point:
        raise KitError(f"--env-id {args.env_id} has no single form, which --env-wrappers and rendering need.")
    if num_envs > MAX_SINGLE_ENVS:
        raise KitError(f"--num-envs may be {MAX_SINGLE_ENVS:,} a process at most, for an env without a vector form.")
    return None
