"""What envs and their wrappers keep in `state_dict()`, such as a curriculum's level."""

import copy
import io
from collections.abc import Iterable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from ppo_kit.errors import KitError

WRAPPERS = gym.Wrapper, gym.vector.VectorWrapper


def layers(envs: Iterable[Any]) -> Iterator[Any]:
    """Each env, and every wrapper and env inside it."""
    for env in envs:
        yield env
        if isinstance(env, WRAPPERS):
            yield from layers([env.env])
        elif isinstance(env, gym.vector.SyncVectorEnv):
            yield from layers(env.envs)


def keepers(envs: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    for layer in layers(envs):
        if hasattr(type(layer), "load_state_dict") or "load_state_dict" in vars(layer):  # and does not just pass it on
            yield type(layer).__name__ if isinstance(layer, WRAPPERS) else "env", layer


def save(envs: Any) -> dict[str, Any]:
    """A copy, as a checkpoint can hold it. The first env speaks for all."""
    if not (firsts := dict(reversed(list(keepers(envs.envs[:1]))))):
        return {}
    state = {name: layer.state_dict() for name, layer in firsts.items()}
    try:
        state = tree_map_only(np.generic, np.generic.item, tree_map_only(np.ndarray, torch.tensor, state))
        torch.save(state, buffer := io.BytesIO())
        return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True, map_location="cpu")
    except Exception:
        raise KitError("The env's state_dict() may hold only numbers, text, arrays, lists and dicts.") from None


def load(envs: Any, state: dict[str, Any]) -> None:
    envs.loaded_state = state  # workers pass it on to their shares
    for name, layer in keepers(envs.envs) if state else ():
        if name in state:
            layer.load_state_dict(like(layer.state_dict(), copy.deepcopy(state[name])))


def like(own: Any, saved: Any) -> Any:
    """An array comes back as the kind that the env has under that key."""
    if isinstance(own, dict) and isinstance(saved, dict):
        return {key: like(own.get(key), x) for key, x in saved.items()}
    if isinstance(saved, torch.Tensor):
        return saved.numpy() if isinstance(own, np.ndarray) else saved.to(getattr(own, "device", "cpu"))
    return saved
