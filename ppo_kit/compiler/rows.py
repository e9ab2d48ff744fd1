"""Functions that are called once on a whole batch, where a whole check would cost all that compiling saves."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ppo_kit.compiler import c_backend
from ppo_kit.compiler.compiled import Compiled
from ppo_kit.compiler.scan import Untraceable
from ppo_kit.cores import count_threads

LEAST_NUMBERS = 2**15  # in the inputs; fewer gain nothing
CHECKED_NUMBERS = 2**11


class RowByRow(Compiled):
    """Stands for a function that treats each row of its tensors alone, and changes nothing. It is compiled for the
    shapes of its first call, on a CPU. Every call's last rows are checked, and if they differ the result is eager's."""

    def __init__(self, function: Callable) -> None:
        super().__init__(function, threads=count_threads())
        self.shapes: list[torch.Size] = []
        self.has_spot_checks = False

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        self.shapes = self.shapes or [x.shape for x in tensors]
        size = sum(x.numel() for x in tensors if x.is_cpu)
        is_plain = not (self.is_eager or named or torch.is_grad_enabled()) and [x.shape for x in tensors] == self.shapes
        if size < LEAST_NUMBERS or not is_plain:
            return self.function(*arguments, **named)

        result, last = super().__call__(*arguments), slice(-max(1, len(tensors[0]) * CHECKED_NUMBERS // size), None)
        if self.programs and not self.difference:
            expected = self.function(*(x[last] if isinstance(x, Tensor) else x for x in arguments))
            if not all(map(agree, tree_leaves(result), tree_leaves(expected))):
                self.difference, result = "its last rows, taken alone", self.function(*arguments)
        self.arguments = ()  # so that it is not checked in full
        self.passes()
        return result

    def build(self, flat: Callable[[], list[Tensor]], inputs: list[Tensor], written: list[int], trial: Any) -> Callable:
        if written:
            raise Untraceable("it changes a tensor")
        with trial():
            return c_backend.build(flat, inputs, self.name, self.threads)

    def give_up(self, reason: str) -> None:
        self.is_eager = True  # which costs little here, and is not worth a line

    start_over = give_up


def agree(whole: Tensor, part: Tensor) -> bool:
    ours = whole if whole.shape == part.shape else whole[-len(part) :]
    return ours.shape == part.shape and bool((ours - part).abs().max() <= 1e-4 * (1 + part.abs().max()))


def with_methods(function: Callable, names: list[str], compile: bool = True) -> Callable:
    """`function(agent, ...)`, in which these methods of the agent are `RowByRow`."""
    methods: dict[str, RowByRow] = {}

    def with_compiled_methods(agent: Any, *rest: Any, **named: Any) -> Any:
        twin = copy.copy(agent)  # with the same weights
        for name in filter(functools.partial(hasattr, type(agent)), names):
            methods[name] = methods.get(name) or RowByRow(getattr(type(agent), name))
            setattr(twin, name, functools.partial(methods[name], agent))
        return function(twin, *rest, **named)

    return with_compiled_methods if compile else function
