"""An operation that our back end has no C for. torch runs it, between two phases, on the same buffers."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from ppo_kit.compiler.scan import tensors_in


@dataclasses.dataclass
class Place:
    buffer: int
    dtype: torch.dtype
    offset: int
    layout: tuple  # sizes and strides

    def within(self, memory: dict[int, Any]) -> Tensor:
        whole = memory[self.buffer]
        storage, start = (whole.untyped_storage(), whole.storage_offset()) if isinstance(whole, Tensor) else (whole, 0)
        return torch.empty(0, dtype=self.dtype).set_(storage, start + self.offset, *self.layout)


class TorchCall:
    def __init__(self, op: Any, arguments: tuple, results: list[Place]) -> None:
        self.op, self.results = op, results
        self.leaves, self.spec = tree_flatten(arguments)

    def __call__(self, memory: dict[int, Any]) -> None:
        args, kwargs = tree_unflatten([x.within(memory) if type(x) is Place else x for x in self.leaves], self.spec)
        for place, x in zip(self.results, tensors_in(self.op(*args, **kwargs)), strict=True):
            place.within(memory).copy_(x)
