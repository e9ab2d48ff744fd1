"""A dry run of a function, which finds the inputs that it uses and whatever a trace could not repeat."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Untraceable(Exception):
    """The message goes on from "it runs eager, as ..."."""


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds, to tell it to look away


def named_arguments(op: Any, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = {each.name: each.default_value for each in op._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def targets_of(op: Any, given: dict[str, Any]) -> list[Tensor]:
    """The arguments that it changes in place."""
    return tensors_in([given[x.name] for x in op._schema.arguments if x.alias_info and x.alias_info.is_write])


class Scan(Mode):
    """Follows which of `inputs` each tensor comes from. The first `num_flags` stand for floats.

    A trace keeps whatever Python reads from a tensor as a constant. That is right if it came from flags alone, as long
    as those keep their values: they end up in `read`.
    """

    def __init__(self, inputs: Sequence[Tensor], num_flags: int, may_draw: bool) -> None:
        super().__init__()
        self.may_draw = may_draw  # from torch's own generator
        self.flags = set(range(num_flags))
        self.inputs = {x.untyped_storage(): i for i, x in enumerate(inputs)}
        self.sources: Any = weakref.WeakKeyDictionary({storage: {i} for storage, i in self.inputs.items()})
        self.used: set[int] = set()
        self.written: set[int] = set()
        self.read: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        given, name = named_arguments(op, args, kwargs or {}), op.overloadpacket.__name__
        sources: set[int] = set()
        for x in tensors_in(given) if name != "lift_fresh" else []:
            if x.requires_grad and x.is_leaf and x.untyped_storage() not in self.sources:
                raise Untraceable("it uses weights that are neither the agent's nor its optimizer's")
            sources |= self.sources.get(x.untyped_storage(), {-1})  # -1: from outside, such as a global
        self.used |= sources

        is_masked = name == "index" and any(x.dtype == torch.bool for x in tensors_in(given["indices"]))
        if is_masked or (torch.Tag.dynamic_output_shape in op.tags and name != "index"):
            raise Untraceable(f"the size of a result depends on the data, in {name}")
        if torch.Tag.nondeterministic_seeded in op.tags:
            if given.get("generator") or not self.may_draw:
                raise Untraceable(f"it draws random numbers, in {name}")
            sources.add(-1)
        if torch.Tag.data_dependent_output in op.tags:
            if not sources <= self.flags:
                raise Untraceable("it reads a tensor's value in Python (torch.where can often take the place of `if`)")
            self.read |= sources

        targets = targets_of(op, given)
        for storage in (x.untyped_storage() for x in targets):
            if storage not in self.sources:
                raise Untraceable("it changes a tensor that is not the agent's (make it a buffer)")
            self.written |= {self.inputs[storage]} if storage in self.inputs else set()
        result = op(*args, **kwargs or {})
        if not op.is_view or name == "lift_fresh":
            for storage in (x.untyped_storage() for x in tensors_in([result, targets])):
                self.sources[storage] = sources
        return result
