"""What a function's arguments hold: the tensors of modules and optimizers, and the flags of dataclasses."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

TORCH_OWN = frozenset(vars(nn.Module()))


def is_optimizer(argument: Any) -> bool:
    return hasattr(argument, "param_groups")


def is_holder(argument: Any) -> bool:
    return isinstance(argument, nn.Module) or is_optimizer(argument) or dataclasses.is_dataclass(argument)


class Slot(NamedTuple):
    """A place that holds a tensor. A function may change the tensor in place, or put another there."""

    name: str
    get: Callable[[], Any]
    put: Callable[[Any], None]


class State:
    """The slots and the plain values of some holders, as they are when it is made."""

    def __init__(self, holders: Sequence[Any]) -> None:
        self.holders = holders
        self.dicts: list[dict[Any, Any]] = []  # all in which a function may put something
        self.flags: list[dict[str, Any]] = []  # those with values that a trace may take as inputs
        self.slots: list[Slot] = []
        for holder in holders:
            if isinstance(holder, nn.Module):
                for prefix, module in holder.named_modules():
                    for entries in (module._parameters, module._buffers, vars(module)):
                        self.add(entries, prefix + "." * bool(prefix))
            elif not is_optimizer(holder):
                self.flags.append(vars(holder))
        if any(map(is_optimizer, holders)):
            held = (x for holder in holders if not dataclasses.is_dataclass(holder) for x in vars(holder).values())
            members = (each for x in (*holders, *held) for each in (x if type(x) in (list, tuple) else [x]))
            self.add_optimizers(list(dict.fromkeys(filter(is_optimizer, members))))
        found = [slot.get() for slot in self.slots]
        self.kinds = tuple(x if x is None else (x.shape, x.dtype, x.requires_grad) for x in found)

    def add(self, entries: dict[str, Any], prefix: str) -> None:
        self.dicts.append(entries)
        for key, x in entries.items():
            if key not in TORCH_OWN and isinstance(x, Tensor):
                get, put = functools.partial(entries.get, key), functools.partial(entries.__setitem__, key)
                self.slots.append(Slot(prefix + key, get, put))

    def add_optimizers(self, optimizers: list[Any]) -> None:
        """Those that are given, and those that the agent or another optimizer holds; and every weight's gradient."""
        groups = {id(group): group for optimizer in optimizers for group in optimizer.param_groups}
        self.flags += groups.values()
        names = {x: slot.name for slot in self.slots if (x := slot.get()).is_leaf and x.requires_grad}
        for weight in (weight for group in groups.values() for weight in group["params"] if weight not in names):
            names[weight] = "a weight"
            self.add({"a weight": weight}, "")
        for weight, name in names.items():
            get, put = functools.partial(getattr, weight, "grad"), functools.partial(setattr, weight, "grad")
            self.slots.append(Slot(f"the gradient of {name}", get, put))
        for state in (optimizer.state for optimizer in optimizers if hasattr(optimizer, "state")):
            self.dicts.append(state)
            for weight, entries in state.items():
                self.add(entries, f"{names.get(weight)}'s ")

    def values(self) -> list[Any]:
        return [x for flags in self.flags for key, x in flags.items() if key != "params"]

    def places(self) -> list[tuple[dict[str, Any], str, bool]]:
        """Where each of `values` is, and whether a tensor may stand in for it. An optimizer takes one only as `lr`."""
        return [
            (flags, key, isinstance(x, float) and ("params" not in flags or key == "lr"))
            for flags in self.flags
            for key, x in flags.items()
            if key != "params"
        ]


class Snapshot:
    """A state's contents, and the CPU's random state, to be put back after a trial."""

    def __init__(self, state: State) -> None:
        self.state, self.dicts = state, [entries.copy() for entries in state.dicts]
        self.found = [slot.get() for slot in state.slots]
        self.random_state = torch.get_rng_state()
        with torch.no_grad():
            self.values = [x if x is None else x.clone() for x in self.found]

    @torch.no_grad()
    def restore(self) -> None:
        torch.set_rng_state(self.random_state)
        for entries, before in zip(self.state.dicts, self.dicts, strict=True):
            entries.clear()
            entries.update(before)
        for slot, x in zip(self.state.slots, self.found, strict=True):
            if slot.get() is not x:
                slot.put(x)
        if tensors := [x for x in self.found if x is not None]:
            torch._foreach_copy_(tensors, [x for x in self.values if x is not None])

    def changed_attributes(self) -> list[str]:
        """The entries that have been set since, and are in no slot."""
        return [
            str(key)
            for entries, before in zip(self.state.dicts, self.dicts, strict=True)
            for key, x in entries.items()
            if x is not before.get(key) and not isinstance(before.get(key), Tensor)
        ]
