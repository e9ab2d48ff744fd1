"""A checkpoint's policy: what describes it, whether a script has the same one, and `load_policy`.

Calling an agent gives the env's action. One with a memory takes more arguments, which are None or zeros at an episode's
start, and returns their next values after the action.
"""

import contextlib
import copy
import functools
import json
import operator
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ppo_kit import env_state
from ppo_kit.checkpoints import spaces_of
from ppo_kit.env_state import layers
from ppo_kit.errors import KitError
from ppo_kit.script import Script
from ppo_kit.vector import flatten


@contextlib.contextmanager
def deployed(agent: Any) -> Iterator[None]:
    modes = {module: module.training for module in agent.modules()}
    try:
        with torch.no_grad():
            yield agent.eval()
    finally:
        for module, mode in modes.items():
            module.training = mode


def describe_space(space: Any) -> Any:
    """An array's space as plain data, which `build_space` builds it from again."""
    fields = {name: getattr(space, name) for name in ("low", "high", "n", "nvec", "start") if hasattr(space, name)}
    return {name: np.asarray(value).tolist() for name, value in fields.items()} | {"dtype": str(space.dtype)}


def build_space(described: dict[str, Any]) -> gym.Space:
    fields: Any = {name: np.array(x, described["dtype"])[()] for name, x in described.items() if name != "dtype"}
    if "low" in fields:
        return gym.spaces.Box(**fields, shape=fields["low"].shape, dtype=described["dtype"])
    discrete = gym.spaces.MultiDiscrete if "nvec" in fields else gym.spaces.Discrete
    return discrete(**fields) if "start" in fields else gym.spaces.MultiBinary(described["n"])


def interface(agent: Any) -> str:
    """The spaces, so that the policy can be built again without its env."""
    seen = {
        key: (path, describe_space(leaf))
        for key, (path, leaf) in agent.layout.leaves.items()
        if key in agent.layout.keys
    }
    return json.dumps([seen, describe_space(agent.action_space)])


def example(agent: Any, actor_obs: Tensor) -> tuple[Tensor, Tensor]:
    """A few observations and their actions: they show whether a reader has the writer's policy."""
    with deployed(agent):
        actor_obs = actor_obs.to(next(agent.parameters()).device, copy=True)
        return actor_obs, tree_leaves(agent(actor_obs))[0].float()


def deployment(envs: Any, args: Any) -> dict[str, Any]:
    """What the env has for a robot's controller, such as its gains, unless wrappers change what that means."""
    given = getattr(list(layers(envs.envs[:1]))[-1], "deployment", {})
    if given and json.loads(args.env_wrappers) and not are_transparent(envs):
        if args.export:
            lacks = "so the export lacks the robot's gains, limits and observation terms"
            warnings.warn(f"--env-wrappers change the observations or the actions, {lacks}.", stacklevel=1)
        return {}
    return json.loads(json.dumps(given), parse_constant=lambda _: None)


def are_transparent(envs: Any) -> bool:
    """Whether actions and observations go through the first env's wrappers as they are, as through one for rewards."""
    env, state, inside, outside = envs.envs[0], env_state.save(envs), [], []
    step, rng = env.unwrapped.step, np.random.default_rng(0)
    space, inner = env.action_space, env.unwrapped.action_space
    bounds = np.clip([space.low, space.high], inner.low, inner.high).clip(-1e3, 1e3)  # where a clipping one shows

    def watched(action: np.ndarray) -> Any:
        result = step(action)
        inside.extend(copy.deepcopy(tree_leaves((action, result[0]))))
        return result

    env.reset(seed=0)
    with mock.patch.object(env.unwrapped, "step", watched):
        for action in np.array([*rng.uniform(-0.5, 0.5, (3, *space.shape)), *bounds], np.float32):
            outside += copy.deepcopy(tree_leaves((action, env.step(action.copy())[0])))
    env_state.load(envs, state)
    return len(inside) == len(outside) and all(map(np.array_equal, inside, outside))


def compare_deployment(saved: dict[str, Any], path: Path, now: dict[str, Any]) -> None:
    then, now = (told.get("description", {}) | told for told in (saved["run"].get("deployment", {}), now))
    changed = [key for key, x in then.items() if key not in ("description", "clips") and now.get(key, x) != x]
    changed += ["clip"] * any(clip not in then.get("clips", [clip]) for clip in now.get("clips", ()))
    if changed:
        warnings.warn(f"{path} was trained with another {', '.join(changed)} than the env has now.", stacklevel=1)


def compare(agent: Any, saved: dict[str, Any], path: Path, advice: str | None) -> None:
    """Refuse an agent, loaded from `saved`, that does not act as the trained one did. Without `advice`, only warn."""
    run = saved["run"]
    if "example" not in run:
        return
    (obs, actions), space = run["example"], build_space(json.loads(run["interface"])[1])
    ours, tolerance = example(agent, obs)[1].cpu(), 1e-6 * actions.abs().max()
    if isinstance(space, gym.spaces.Box):  # the env's bounds may have changed, and clip otherwise
        spaces = space, agent.action_space
        low, high = np.maximum(*(x.low for x in spaces)), np.minimum(*(x.high for x in spaces))
        ours, actions = (torch.from_numpy(x.numpy().clip(low, high)) for x in (ours, actions))
        unit = agent.to_env.scale.max().item() if hasattr(getattr(agent, "to_env", None), "scale") else 1
        tolerance += 1e-3 * unit
    if ours.shape != actions.shape or (ours - actions).abs().max() > tolerance:
        problem = f"This script computes other actions than the one that wrote {path}."
        problem += f" If it was edited, use the run's own copy: {path.parent / run.get('script', '*.py')}"
        if advice:
            raise KitError(f"{problem}\n{advice}")
        warnings.warn(problem, stacklevel=1)


def load(names: dict[str, Any], path: Path) -> Callable:
    """`load_policy`: observations as the env gives them, one or a batch, to the env's actions."""
    script = Script(names)
    saved = script.load_checkpoint(path)
    args = script.Args(**{name: x for name, x in saved["args"].items() if name in script.Args.__annotations__})
    with torch.random.fork_rng(devices=[]):
        if "interface" in saved["run"] and "spaces" in saved:
            (seen, actions), spaces = json.loads(saved["run"]["interface"]), saved["spaces"]
            found, action_space = (
                {key: (route, build_space(x)) for key, (route, x) in seen.items()},
                build_space(actions),
            )
        else:  # only the env can say what it is for
            with script.own_envs(args, 1) as envs:
                found, action_space, spaces = envs.layout.leaves, envs.action_space, spaces_of(envs)
        groups = {group: spaces[f"{group} observations"] for group in ("actor", "critic")}
        args.actor_obs, args.critic_obs = map(tuple, groups.values())
        layout = script.Layout(gym.spaces.Dict({key: leaf for key, (_, leaf) in found.items()}), args)
        layout.keys, layout.parts, layout.groups = [], [], {}  # in the saved order, in which "10" comes after "9"
        layout.add_group("actor", list(args.actor_obs))
        layout.add_group("critic", list(args.critic_obs))
        agent = script.Agent(layout, action_space, args).eval()
        script.restore({"agent": agent}, path, args, [])
    compare(agent, saved, path, "Import load_policy from that, or give it to amp_kit with --script.")
    parts = layout.parts[: len(args.actor_obs)]  # the actor's come first

    @torch.no_grad()
    def policy(obs: Any, *memory: Any) -> Any:
        is_bare = len(parts) == 1 and isinstance(obs, Tensor | np.ndarray)  # the actor's one key, by itself
        values = {
            key: functools.reduce(operator.getitem, [] if is_bare else found[key][0], obs) for key in args.actor_obs
        }
        arrays = {key: x.numpy(force=True) if isinstance(x, Tensor) else np.array(x) for key, x in values.items()}
        key, first = next(iter(values.items()))
        is_one = arrays[key].ndim <= len(found[key][1].shape or ())
        rows = flatten(layout, {key: x[None] if is_one else x for key, x in arrays.items()}, parts)
        memory = tree_map(lambda x: x if x is None else torch.as_tensor(x).cpu()[None if is_one else ...], memory)
        result = tree_map_only(Tensor, lambda x: x[0 if is_one else ...], agent(rows, *memory))
        if isinstance(first, Tensor):
            return tree_map_only(Tensor, lambda x: x.to(first.device), result)
        actions, *memory = tree_map_only(Tensor, Tensor.numpy, result if isinstance(result, tuple) else (result,))
        return (actions.astype(action_space.dtype)[()], *memory) if memory else actions.astype(action_space.dtype)[()]

    return policy
