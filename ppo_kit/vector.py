"""A natively vectorized env, with the methods of the scripts' `Envs`."""

import collections
import contextlib
import copy
import functools
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ppo_kit import env_state, registry
from ppo_kit.errors import KitError
from ppo_kit.streams import note

NUMBERS = Tensor, np.ndarray, np.generic, int, float


def flatten(layout: Any, obs: Any, parts: Any = None, dtype: str = "float32") -> Tensor:
    """Copy a batch of observations into an (N, D) tensor, on the device where it is."""
    columns = []
    for path, leaf, place in parts or layout.parts:
        values = functools.reduce(operator.getitem, path, obs)
        if not isinstance(leaf, gym.spaces.Box):
            values = [gym.spaces.flatten(leaf, value) for value in values]
        columns.append((values if isinstance(values, Tensor) else np.asarray(values)).reshape(len(values), -1))
        if (size := columns[-1].shape[1]) != (declared := place.stop - place.start):
            raise KitError(f"Observation '{layout.keys[place.start]}' has size {size}, and its space {declared}.")
    if any(isinstance(x, Tensor) for x in columns):
        return torch.cat([torch.as_tensor(x, dtype=getattr(torch, dtype)) for x in columns], dim=1)
    return torch.from_numpy(np.concatenate(columns, axis=1, dtype=dtype))


def as_floats(value: Any) -> Tensor:
    """A copy, because envs write over what they have returned. NumPy's are kept in float64."""
    if isinstance(value, Tensor):
        return value.to(torch.promote_types(value.dtype, torch.float32), copy=True)
    return torch.from_numpy(np.array(value, np.float64))


class VectorEnvs:
    """`reset_some(mask)` resets those envs, where that can be done. Unless the env resets itself within the step, that
    is how every episode is begun."""

    def __init__(self, env: Any, layout: Any, reset_some: Callable | None = None, resets_itself: bool = False) -> None:
        self.envs, self.layout, self.reset_some, self.resets_itself = [env], layout, reset_some, resets_itself
        self.num_envs, self.action_space, self.has_warned = env.num_envs, env.single_action_space, False
        self.has_noted = False
        self.unread: dict[str, list[Tensor]] = collections.defaultdict(list)  # of info["log"], left on their device
        self.logged: dict[str, np.ndarray] = {}

    @property
    def env(self) -> Any:
        return self.envs[0]

    @property
    def exact_obs(self) -> np.ndarray:
        return flatten(self.layout, self.given_obs, dtype="float64").numpy(force=True)

    def reset(self, seed: int, **options: Any) -> None:
        obs, _ = self.env.reset(seed=seed, **options)
        self.obs, self.in_torch = flatten(self.layout, obs), isinstance(tree_leaves(obs)[0], Tensor)

    def step(self, actions: Tensor, cut: Tensor | None = None) -> dict[str, Tensor]:
        before = self.obs
        given = actions.to(before.device) if self.in_torch else actions.cpu().numpy().astype(self.action_space.dtype)
        if cut is not None and not self.reset_some:
            self.cut_by_its_clock(cut)
        self.given_obs, rewards, terminated, truncated, info = self.env.step(given)
        self.obs = final_obs = flatten(self.layout, self.given_obs)
        if (count := math.prod(np.shape(rewards))) != self.num_envs:  # else it would be broadcast
            raise KitError(f"The env gave {count} rewards for {self.num_envs} envs. It must give one for each.")
        rewards, terminated, truncated = self.column(rewards), self.flags(terminated), self.flags(truncated)
        done = self.done = terminated | truncated
        self.last_info = info

        if self.resets_itself:
            final_obs = self.final_obs(info, before)
        to_reset = None if self.resets_itself else done
        if cut is not None and self.reset_some:
            cut = cut.to(done.device) & ~done
            truncated, to_reset = truncated | cut, cut if to_reset is None else to_reset | cut
        if self.reset_some and to_reset is not None and to_reset.any():
            kept = {key: copy.deepcopy(x) for key, x in info.items() if isinstance(x, NUMBERS)}
            self.last_info = kept | {"final_info": info.get("final_info")}
            fresh = flatten(self.layout, self.reset_some(to_reset if self.in_torch else to_reset.numpy()))
            self.obs = self.obs.index_put((to_reset,), fresh[to_reset] if len(fresh) == len(to_reset) else fresh)
        for each in (info.get("final_info"), info):
            if isinstance(each, dict) and isinstance(each.get("log"), dict):
                self.read_log(each["log"])
        return dict(final_obs=final_obs, rewards=rewards, terminated=terminated, truncated=truncated)

    def final_obs(self, info: dict[str, Any], before: Tensor) -> Tensor:
        """Where the actions led, in an env that has already begun its next episodes."""
        given = info.get("final_obs", info.get("final_observation"))
        if isinstance(given, np.ndarray) and given.dtype == object:  # Gymnasium's form: None where not done
            final_obs = self.obs.clone()
            for i in self.done.nonzero()[:, 0].tolist():
                self.layout.write(final_obs.numpy()[i], given[i])
            return final_obs
        if given is self.given_obs:
            return self.obs
        if given is None and not self.has_warned and self.done.any():
            self.has_warned = True
            warnings.warn("The env gives no info['final_obs'], so timeouts bootstrap from V(s_t).", stacklevel=1)
        return torch.where(self.done[:, None], before if given is None else flatten(self.layout, given), self.obs)

    def cut_by_its_clock(self, cut: Tensor) -> None:
        """Isaac Lab's envs cannot be reset singly, but time out by a counter that can be set."""
        sim = getattr(self.env, "unwrapped", self.env)
        if hasattr(sim, "episode_length_buf"):
            sim.episode_length_buf[cut] = sim.max_episode_length
        elif not self.has_noted:
            self.has_noted = True
            note("First episodes are not staggered, as the env ignores reset(options={'reset_mask': mask}).")

    def column(self, value: Any) -> Tensor:
        return as_floats(value).to(self.obs.device).reshape(-1).expand(self.num_envs)

    def flags(self, value: Any) -> Tensor:
        is_plain = isinstance(value, np.ndarray) and value.shape == (self.num_envs,) and self.obs.is_cpu
        return torch.from_numpy(value > 0) if is_plain else self.column(value) > 0

    def info(self, key: str, synonym: str | None = None) -> Tensor:
        """(N,) a number from the last step's `info`, or NaN where an env gave none."""

        def read(info: dict[str, Any]) -> Tensor:
            name = key if key in info else synonym
            if name not in info:
                return self.obs.new_full((self.num_envs,), math.nan)
            values = self.column(info[name]).float()
            return values.where(self.column(info[f"_{name}"]) > 0, math.nan) if f"_{name}" in info else values

        final = self.last_info.get("final_info")  # where an env was reset, the rest of `info` is of its new episode
        return read(final).where(self.done, read(self.last_info)) if isinstance(final, dict) else read(self.last_info)

    def read_log(self, log: dict[Any, Any]) -> None:
        for key, value in log.items():
            if isinstance(value, np.ndarray) and f"_{key}" in log:  # Gymnasium's mask of the envs that gave one
                value = value[log[f"_{key}"]]
            with contextlib.suppress(TypeError, ValueError):  # it is no number
                if not str(key).startswith("_"):
                    value = as_floats(value).flatten()
                    self.unread[key].append(value)

    @property
    def log(self) -> dict[str, np.ndarray]:
        """The numbers in info["log"] since this was last cleared."""
        for key, parts in self.unread.items():
            self.logged[key] = np.concatenate([self.logged.get(key, []), torch.cat(parts).numpy(force=True)])
        self.unread.clear()
        return self.logged

    def close(self) -> None:
        self.env.close()


def make(args: Any, num_envs: int, make_layout: Callable) -> VectorEnvs | None:
    """The env's `vector_entry_point`, or None if its single form is the safer one."""
    spec = registry.find_spec(args.env_id)
    env = registry.construct(functools.partial(gym.make_vec, spec, num_envs), args.env_id, registry.arguments(args))
    layout = make_layout(env.single_observation_space, args)
    mode, modes = env.metadata.get("autoreset_mode"), gym.vector.AutoresetMode
    if type(env) is gym.vector.SyncVectorEnv:  # its own reset would write over a final observation that is reused
        env.autoreset_mode = mode = modes.DISABLED
    # GPU simulators do not declare their mode, and reset within the step.
    resets_itself = (mode is None and spec.entry_point is None) or mode in (modes.SAME_STEP, modes.SAME_STEP.value)
    envs = VectorEnvs(env, layout, lambda mask: env.reset(options={"reset_mask": mask})[0], resets_itself)
    if num_envs == 1:  # then every reset is a partial one
        envs.reset_some = lambda mask: env.reset()[0]
    elif (resets_itself or mode is not None) and not heeds_the_mask(envs):
        envs.reset_some = None
    if resets_itself or (mode is not None and envs.reset_some):
        return envs
    env.close()
    if spec.entry_point is None:
        raise KitError(
            f"--env-id {args.env_id} resets on the step after an episode ends, which would put false transitions in "
            "the data. Give it reset(options={'reset_mask': mask}), same-step resets or a single-env entry_point."
        )
    return None


def heeds_the_mask(envs: VectorEnvs) -> bool:
    """Whether resetting the first env leaves the others alone."""
    assert envs.reset_some
    state = env_state.save(envs)
    with warnings.catch_warnings(action="ignore"):
        envs.reset(seed=0)
        envs.step(any_actions(envs))
    envs.log.clear()
    envs.has_warned, mask = False, torch.arange(envs.num_envs, device=envs.obs.device) == 0
    try:
        fresh = flatten(envs.layout, envs.reset_some(mask if envs.in_torch else mask.numpy()))
    except (TypeError, KeyError, AssertionError, NotImplementedError):  # it takes no such option
        return False
    finally:
        env_state.load(envs, state)
    return torch.equal(fresh[1:], envs.obs[1:])


def any_actions(envs: Any) -> Tensor:
    envs.action_space.seed(0)
    return torch.tensor(np.stack([envs.action_space.sample()] * envs.num_envs))
