"""Writes down the operations that run inside it, as formulas in C on numbered buffers, or else as calls of torch."""

import re
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ppo_kit.compiler.scan import Mode, named_arguments, targets_of, tensors_in
from ppo_kit.compiler.torch_call import Place, TorchCall

FORMULAS = {  # torch's name -> C, in the names of its arguments
    "add": "self + alpha * other",
    "sub": "self - alpha * other",
    "rsub": "other - alpha * self",
    "mul": "self * other",
    "div": "self / other",
    "neg": "-self",
    "reciprocal": "1 / self",
    "abs": "fabsf(self)",
    **dict.fromkeys(["sgn", "sign"], "(self > 0) - (self < 0)"),
    "addcmul": "self + value * tensor1 * tensor2",
    "lerp": "fabsf(weight) < .5f ? self + weight * (end - self) : end - (end - self) * (1 - weight)",
    "sqrt": "sqrtf(self)",
    "rsqrt": "1 / sqrtf(self)",
    "pow": "exponent == 2 ? self * self : exponent == 1 ? self : power(self, exponent)",
    "exp": "exp_less(self, 0)",
    "expm1": "exp_less(self, 1)",
    "log": "logf(self)",
    "log1p": "log1pf(self)",
    "lgamma": "lgammaf(self)",
    "digamma": "digamma(self)",
    "polygamma": "trigamma(self)",
    "xlogy": "self == 0 && other == other ? 0 : self * logf(other)",
    "sin": "sinf(self)",
    "cos": "cosf(self)",
    "erf": "erff(self)",
    "eq": "self == other",
    "ne": "self != other",
    "lt": "self < other",
    "le": "self <= other",
    "gt": "self > other",
    "ge": "self >= other",
    "isnan": "self != self",
    "logical_and": "(self != 0) & (other != 0)",
    "bitwise_and": "(self != 0) & (other != 0)",
    "logical_or": "(self != 0) | (other != 0)",
    "bitwise_or": "(self != 0) | (other != 0)",
    "logical_not": "self == 0",
    "bitwise_not": "self == 0",
    "where": "condition != 0 ? self : other",
    "masked_fill": "mask != 0 ? value : self",
    "minimum": "lesser(self, other)",
    "maximum": "greater(self, other)",
    "clamp_min": "greater(self, min)",
    "clamp_max": "lesser(self, max)",
    "nan_to_num": "self != self ? 0 : self > FLT_MAX ? FLT_MAX : self < -FLT_MAX ? -FLT_MAX : self",
    "relu": "self < 0 ? 0 : self",
    "threshold_backward": "self <= threshold ? 0 : grad_output",
    "elu": "self > 0 ? self : exp_less(self, 1)",
    "elu_backward": "grad_output * (self_or_result > 0 ? 1 : exp_less(self_or_result, 0))",
    "tanh": "hyperbolic(self)",
    "tanh_backward": "grad_output * (1 - output * output)",
    "sigmoid": "logistic(self)",
    "sigmoid_backward": "grad_output * output * (1 - output)",
    "silu": "self * logistic(self)",
    "silu_backward": "grad_output * logistic(self) * (1 + self * (1 - logistic(self)))",
    "copy": "src",
    "fill": "value",
    "scalar_tensor": "s",
    **dict.fromkeys(["clone", "_to_copy"], "self"),
    **dict.fromkeys(["full", "full_like", "new_full"], "fill_value"),
    **dict.fromkeys(["zero", "zeros", "zeros_like", "new_zeros"], "0"),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], "1"),
}
REDUCTIONS = {"sum": "0", "amax": "-INFINITY"}  # and what each starts from
ALLOCATIONS = ["empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"]
VIEWS = ["_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "transpose", "t", "squeeze", "unsqueeze", "detach"]
PLAIN = dict(
    alpha=1, beta=1, scale=1, input_scale=1, is_result=False, n=1
)  # of the arguments that a formula leaves out
NO_MATHS = ["self", "size", "dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"]
C_TYPES = {torch.float32: "float", torch.bool: "unsigned char"}


class Unsupported(Exception):
    """The message names what our back end lacks."""


class View(NamedTuple):
    """Where a tensor's elements are, broadcast to the shape of the operation that uses it."""

    buffer: int
    offset: int
    strides: tuple[int, ...]


class Operation(NamedTuple):
    kind: str  # "each", "mm", "outer", "index", "torch" or one of REDUCTIONS
    shape: tuple[int, ...]  # of the loops; for mm (m, n, k)
    views: list[View]  # the result's, then the operands'
    formula: str = ""  # with x1, x2, ... for the operands; for an index, its limit
    rows: int = 0  # if it is cut into pieces
    results: int = 1  # how many of the views it writes
    call: TorchCall | None = None


def is_known(name: str) -> bool:
    return name.removesuffix("_") in (*FORMULAS, *REDUCTIONS, *ALLOCATIONS, *VIEWS, "mm", "index")


def literal(number: float) -> str:
    return f"(float){float(number)!r}".replace("nan", "NAN").replace("inf", "INFINITY")


class Transcript(Mode):
    """A view costs nothing: it is only strides. A tensor that was neither given nor computed is a constant."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.numbers: Any = weakref.WeakKeyDictionary()  # of the storages that are alive
        self.buffers: list[tuple[int, torch.dtype]] = []  # bytes and type
        self.constants: dict[int, Any] = {}
        self.operations: list[Operation] = []
        self.elus: dict[tuple[View, tuple], View] = {}  # from input to result, while neither has been written over
        for i, x in enumerate(inputs):
            if self.number(x, is_new=True) != i or not is_whole(x):
                raise Unsupported("weights that are views")
        self.random_state = self.new_buffer(1)  # each draw writes to it, which keeps them all, and in order

    def new_buffer(self, floats: int) -> int:
        self.buffers.append((4 * floats, torch.float32))
        return len(self.buffers) - 1

    def number(self, x: Tensor, is_new: bool = False) -> int:
        if (storage := x.untyped_storage()) not in self.numbers:
            self.constants |= {} if is_new else {len(self.buffers): storage}
            self.numbers[storage] = len(self.buffers)
            self.buffers.append((storage.nbytes(), x.dtype))
        return self.numbers[storage]

    def view(self, x: Tensor, shape: Sequence[int] | None = None) -> View:
        strides = [stride * (size > 1) for size, stride in zip(x.shape, x.stride(), strict=True)]
        return View(self.number(x), int(x.storage_offset()), (0,) * (len(shape or x.shape) - x.ndim) + (*strides,))

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = op.overloadpacket.__name__.removesuffix("_")
        if name == "lift_fresh":  # torch.tensor(...) is new at each call, so what is written to it must not last
            with self:
                return args[0].clone()
        given = named_arguments(op, args, kwargs or {})
        taken = {self.number(x) for x in tensors_in(given)}
        result = op(*args, **kwargs or {})
        made = [x for x in tensors_in(result) if self.number(x, is_new=True) not in taken]
        if not (op.is_view or name in (*VIEWS, *ALLOCATIONS) or op.namespace == "profiler"):
            is_plain = isinstance(result, Tensor) and all(map(self.is_plain, tensors_in([given, result])))
            if not (is_plain and is_known(name) and "out" not in given and self.note(name, given, result)):
                self.note_call(op, (args, kwargs or {}), result, targets_of(op, given) + made)
        return result

    def is_plain(self, x: Tensor) -> bool:
        return x.dtype == self.buffers[self.number(x)][1] and x.numel() > 0 and not x.is_neg()

    def note_call(self, op: Any, arguments: tuple, result: Any, written: list[Tensor]) -> None:
        if not written:
            raise Unsupported(str(op))
        if any(x.is_neg() or x.is_conj() or x.is_sparse for x in tensors_in(arguments)):
            raise Unsupported(f"{op} on a lazy or sparse tensor")

        def place(x: Tensor) -> Place:
            return Place(self.number(x), x.dtype, int(x.storage_offset()), (x.shape, x.stride()))

        buffers = [*map(self.number, written), *[self.random_state] * (torch.Tag.nondeterministic_seeded in op.tags)]
        views = [View(buffer, 0, (1,)) for buffer in (*buffers, *map(self.number, tensors_in(arguments)))]
        call = TorchCall(op, tree_map_only(Tensor, place, arguments), list(map(place, tensors_in(result))))
        self.operations.append(Operation("torch", (2**62,), views, results=len(buffers), call=call))
        self.forget_elus(*buffers)

    def forget_elus(self, *written: int) -> None:
        self.elus = {key: y for key, y in self.elus.items() if key[0].buffer not in written and y.buffer not in written}

    def note(self, name: str, given: dict[str, Any], result: Tensor) -> bool:
        if result.dtype not in C_TYPES:
            return False
        out, shape = self.view(result), tuple(result.shape)
        x: Any = given.get("self")
        if name == "index":
            if len(rows := given["indices"]) > 1 or rows[0].dtype != torch.int64 or rows[0].ndim != 1:
                return False
            self.operations.append(Operation(name, shape, [out, self.view(x), self.view(rows[0])], str(len(x))))
        elif any(isinstance(each, Tensor) and each.dtype not in C_TYPES for each in given.values()):
            return False
        elif name == "mm":
            self.operations.append(Operation(name, (*shape, x.shape[1]), [out, self.view(x), self.view(given["mat2"])]))
        elif name in REDUCTIONS:
            if result.dtype != torch.float32:
                return False
            reduced, kept = [i % max(x.ndim, 1) for i in given.get("dim") or range(x.ndim)], iter(out.strides)
            strides = (
                out.strides if given.get("keepdim") else [0 if i in reduced else next(kept) for i in range(x.ndim)]
            )
            self.operations.append(Operation("each", shape, [out], REDUCTIONS[name]))
            self.operations.append(Operation(name, tuple(x.shape), [out._replace(strides=(*strides,)), self.view(x)]))
        else:
            return self.note_formula(name, given, out, shape)
        return True

    def note_formula(self, name: str, given: dict[str, Any], out: View, shape: tuple[int, ...]) -> bool:
        formula, views = FORMULAS[name], [out]
        for key, value in given.items():
            if re.search(rf"\b{key}\b", formula):
                views += [self.view(value, shape)] if isinstance(value, Tensor) else []
                text = f"x{len(views) - 1}" if isinstance(value, Tensor) else f"({literal(value)})"
                formula = re.sub(rf"\b{key}\b", text, formula)
            elif key not in NO_MATHS and value != PLAIN.get(key):
                return False
        if any(view.buffer == out.buffer and view != out for view in views):  # it might read what it has just written
            copies = [view if view == out else self.copy(view, shape) for view in views[1:]]
            views = [out, *copies]
        if name == "elu_backward" and (output := self.elus.get((views[-1], shape))):  # e^x is the ELU's result plus 1
            formula, views = "x1 * (x2 > 0 ? 1 : x2 + 1)", [*views[:2], output]
        self.forget_elus(out.buffer)
        self.elus |= {(views[1], shape): out} if name == "elu" and views[1] != out else {}
        self.operations.append(Operation("each", shape, views, formula))
        return True

    def copy(self, view: View, shape: tuple[int, ...]) -> View:
        self.number(blank := torch.empty(shape, dtype=self.buffers[view.buffer][1]), is_new=True)
        copy = self.view(blank)
        self.operations.append(Operation("each", shape, [copy, view], "x1"))
        return copy


def is_whole(x: Tensor) -> bool:
    return x.is_contiguous() and x.nbytes == x.untyped_storage().nbytes()
