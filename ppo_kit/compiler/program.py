"""One trace of a function, and how its arguments become the flat list of tensors that a back end takes."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from ppo_kit.compiler.scan import Scan, Untraceable
from ppo_kit.compiler.state import Snapshot, State, is_holder


def as_tensor(flag: float, device: torch.device) -> Tensor:
    return torch.tensor(flag, dtype=torch.float32, device=device)


class TensorFactors(TorchFunctionMode):
    """`weight.add_(step, alpha=-lr)` would read the rate in Python, and hold it as a constant."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = dict(kwargs or {})
        name, key = function.__name__.removesuffix("_"), "alpha" if "alpha" in kwargs else "value"
        if name in ("add", "sub", "addcmul", "addcdiv") and isinstance(kwargs.get(key), Tensor) and len(args) > 1:
            factor = kwargs.pop(key).expand_as(args[0])  # a scalar would take the other's precision, such as bfloat16
            args = args[0], factor * args[1], *args[2:]
        return function(*args, **kwargs)


class Program:
    """One trace of a function. Its inputs are the float flags, the state's tensors and the data that it uses."""

    def __init__(
        self, function: Callable, arguments: Sequence[Any], state: State, build: Callable, is_ours: Callable
    ) -> None:
        self.function, self.arguments, self.state = function, arguments, state
        self.values, places = state.values(), state.places()
        for slot in state.slots:
            if slot.name.startswith("the gradient") and slot.get() is not None:
                slot.put(slot.get().clone())  # one of autograd's may be a view, whose layout the next will not have
        self.before = Snapshot(state)
        slots = {id(x): (i, x) for i, x in reversed(list(enumerate(self.before.found))) if x is not None}
        leaves, self.data_spec = tree_flatten([x for x in arguments if not is_holder(x)])
        self.data = [x.clone(memory_format=torch.contiguous_format) if isinstance(x, Tensor) else x for x in leaves]
        tensors = {("slot", i): x for i, x in sorted(slots.values(), key=operator.itemgetter(0))}
        tensors |= {("data", i): x for i, x in enumerate(self.data) if isinstance(x, Tensor)}
        device, self.may_draw = (first := next(iter(tensors.values()))).device, is_ours(first)

        self.flags = {i: as_tensor(self.values[i], device) for i, (*_, may) in enumerate(places) if may}
        try:
            scan = self.scan(tensors)
        except Untraceable:
            raise
        except Exception:  # something takes a float, and no tensor in its place
            self.flags = {i: x for i, x in self.flags.items() if places[i][1] == "lr"}
            scan = self.scan(tensors)
        names = [*(("flag", i) for i in self.flags), *tensors]
        written = {names[i] for i in scan.written}
        used = [names[i] for i in sorted(scan.used - scan.read - {-1})]
        self.ignored = self.flags.keys() - {names[i][1] for i in scan.read}  # flags that may change without a new trace
        self.flags = {i: self.flags[i] for kind, i in used if kind == "flag"}
        self.slots, self.leaves = ([i for kind, i in used if kind == wanted] for wanted in ("slot", "data"))

        inputs = [*self.flags.values(), *(tensors[name] for name in used[len(self.flags) :])]
        self.run = build(self.flat, inputs, [i for i, name in enumerate(used) if name in written], self.trial)
        self.is_repeatable = not {*self.emptied} & {*self.slots}  # not if it uses up a gradient, say
        self.bind(state)
        del self.arguments, self.data, self.before  # they are as large as a batch

    def scan(self, tensors: dict[Any, Tensor]) -> Scan:
        with self.trial(), Scan([*self.flags.values(), *tensors.values()], len(self.flags), self.may_draw) as scan:
            outputs = self.flat()
            scan.used |= {scan.inputs[x.untyped_storage()] for x in outputs if x.untyped_storage() in scan.inputs}
            if changed := self.before.changed_attributes():
                raise Untraceable(f"it sets the attribute {changed[0]}, which is no tensor (make it a buffer)")
        return scan

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """Tensors stand in for the float flags, and afterwards the state is as it was."""
        places = self.state.places()
        try:
            for i, x in self.flags.items():
                places[i][0][places[i][1]] = x
            yield
        finally:
            for i in self.flags:
                places[i][0][places[i][1]] = self.values[i]
            self.before.restore()

    def flat(self) -> list[Tensor]:
        """The function's results, then the tensors that it has put in slots."""
        data = iter(tree_unflatten(self.data, self.data_spec))
        with TensorFactors():
            result = self.function(*(x if is_holder(x) else next(data) for x in self.arguments))
        results, self.result_spec = tree_flatten(result)
        if not all(isinstance(x, Tensor) for x in results):
            raise Untraceable("it returns something that is no tensor")
        self.is_tuple = type(result) is tuple and len(result) == len(results)  # these three are quick to build again
        self.is_one = isinstance(result, Tensor)
        self.keys = list(result) if type(result) is dict and len(result) == len(results) else None
        found = [slot.get() for slot in self.state.slots]
        replaced = [i for i, x in enumerate(found) if x is not self.before.found[i]]
        self.filled = [i for i in replaced if found[i] is not None]
        self.emptied = [i for i in replaced if found[i] is None]
        return [x.detach() for x in (*results, *(found[i] for i in self.filled))]

    def bind(self, state: State) -> None:
        self.state, self.getters = state, [state.slots[i].get for i in self.slots]
        self.accepted: list[dict] | None = None

    def accepts(self, state: State) -> bool:
        """Take the flags as they are now. False if one has changed that the trace holds as a constant."""
        if state is not self.state:
            self.bind(state)
        if state.flags == self.accepted:
            return True
        if (values := state.values()) != self.values:
            changed = [i for i, (x, old) in enumerate(zip(values, self.values, strict=False)) if x != old]
            if len(values) != len(self.values) or not all(i in self.ignored and values[i] is not None for i in changed):
                return False
            self.values = values
            for i in self.flags.keys() & changed:
                self.flags[i].fill_(values[i])
        self.accepted = [flags.copy() for flags in state.flags]
        return True

    def __call__(self, leaves: list[Any]) -> Any:
        outputs = self.run(*self.flags.values(), *map(operator.call, self.getters), *[leaves[i] for i in self.leaves])
        count, slots = self.result_spec.num_leaves, self.state.slots
        for i, x in zip(self.filled, outputs[count:], strict=True):
            slots[i].put(x)
        for i in self.emptied:
            slots[i].put(None)
        if self.is_tuple:
            return tuple(outputs[:count])
        if self.is_one:
            return outputs[0]
        if self.keys:
            return dict(zip(self.keys, outputs, strict=False))
        return tree_unflatten(outputs[:count], self.result_spec)
