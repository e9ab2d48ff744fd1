"""Plays rollouts in one process's envs, with the policy compiled."""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ppo_kit.compiler import Compiled, graphs


def weights_of(agent: Any) -> list[Tensor]:
    return [x.detach() for x in itertools.chain(agent.parameters(), agent.buffers())]


class Player:
    """`collect(agent, envs, noise)`, where the agent's `sample` is compiled. It is checked before each rollout."""

    def __init__(self, collect: Callable, kind: type, capture: bool = False, **options: Any) -> None:
        self.collect, self.capture = collect, capture
        self.sample = Compiled(kind.sample, **options | ({"cudagraphs": False} if capture else {}))  # type: ignore[attr-defined]
        self.sample.has_spot_checks = False  # nothing changes during a rollout, and a recording must not wait
        self.inputs: tuple[Any, ...] = ()  # of some earlier step
        self.replay: Callable | None = None

    def __call__(self, agent: Any, envs: Any, noise: Tensor, cut: Tensor | None = None) -> Any:
        policy = copy.copy(agent)  # with the same weights
        policy.sample = functools.partial(self.sample, agent)
        collect = functools.partial(self.collect, policy, envs)
        if self.inputs:
            self.sample.arguments, retraces = (agent, *self.inputs), self.sample.retraces
            if not self.sample.passes() or self.sample.retraces > retraces:
                self.replay = None
            elif self.capture and not self.replay and cut is None:
                self.replay = graphs.capture_rollout(collect, envs, noise)
                self.capture = self.replay is not None
        if self.replay and cut is None:
            return self.replay(noise)
        rollout, self.replay = collect(noise, cut), None  # the env's state may now lie elsewhere
        self.inputs = tree_map_only(Tensor, torch.clone, tuple(self.sample.arguments[1:]))
        return rollout
