"""Compares what a compiled function does with what its eager form does, from the same state."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ppo_kit.compiler.state import Snapshot, State

ROUNDING = 1e-6  # of a tensor's size: what a few operations in float32 may lose
NUDGE = 1e-3


class Effects:
    """All that one call returns or leaves in the state, end to end in one vector. The state is put back."""

    def __init__(self, call: Callable[[], Any], before: Snapshot) -> None:
        try:
            result = call()
            named = [(f"its {name}", x, x) for name, x in parts_of(result)]
            for slot, found, value in zip(before.state.slots, before.found, before.values, strict=True):
                x = slot.get()
                named.append((slot.name, x, value if x is found else x))
            self.plain = [(name, x) for name, x, _ in named if not isinstance(x, Tensor)]
            named = [each for each in named if isinstance(each[1], Tensor) and each[1].numel()]
            self.names, self.sizes = [name for name, *_ in named], np.array([x.numel() for _, x, _ in named])
            self.values, self.starts = as_vector([x for _, x, _ in named]), [start for *_, start in named]
            self.is_new = np.array([x is start for _, x, start in named])
        finally:
            before.restore()

    def norms(self, vector: np.ndarray) -> np.ndarray:
        return np.sqrt(np.add.reduceat(np.square(vector, dtype=np.float64), self.sizes.cumsum() - self.sizes))


def parts_of(result: Any) -> list[tuple[str, Any]]:
    pairs = result.items() if isinstance(result, dict) else [("result", result)]
    return [(name, x) for name, part in pairs for x in ([part] if isinstance(part, Tensor) else tree_leaves(part))]


@torch.no_grad()
def as_vector(tensors: list[Tensor]) -> np.ndarray:
    if not all(x.is_cpu for x in tensors):
        device = next(x.device for x in tensors if not x.is_cpu)
        tensors = [x.to(device) for x in tensors]
    flat = torch._utils._flatten_dense_tensors(tensors)
    return flat.to(torch.float32, copy=len(tensors) == 1).numpy(force=True)


def first_difference(ours: Effects, theirs: Effects, tolerance: float, slack: Any = 0.0) -> str | None:
    """A tensor that is changed in place is measured against its change, and any other against its size."""
    if (ours.plain, ours.names, ours.sizes.tolist()) != (theirs.plain, theirs.names, theirs.sizes.tolist()):
        return "the form of its result"
    with np.errstate(all="ignore"):
        gaps, sizes = theirs.norms(ours.values - theirs.values), theirs.norms(theirs.values)
        changes = np.where(theirs.is_new, sizes, theirs.norms(theirs.values - as_vector(theirs.starts)))
        floors = np.where(theirs.sizes == 1, ROUNDING, ROUNDING / 100)  # a mean near 0 is a sum of terms that are not
        agree = gaps <= tolerance * changes + ROUNDING * sizes + floors + slack
        if not np.isfinite(sizes).all():
            agree = np.where(np.isfinite(sizes), agree, ~np.isfinite(ours.norms(ours.values)))
    return None if agree.all() else theirs.names[agree.argmin()]


def compare(compiled: Callable[[], Any], eager: Callable[[], Any], state: State, tolerance: float) -> str | None:
    """The name of something on which they differ, or None. The state ends as it began.

    Rounding alone can put a sample on the other side of a clip, or be magnified by a narrow policy. So a difference
    counts only if it is still there with all weights nudged, and is large beside what that nudge does.
    """
    before = Snapshot(state)
    theirs = Effects(eager, before)
    if not first_difference(Effects(compiled, before), theirs, tolerance):
        return None
    try:
        generator = torch.Generator().manual_seed(0)
        for x in (x.detach() for x in before.found if x is not None and x.requires_grad):
            x *= 1 + NUDGE * torch.randn(x.shape, generator=generator).to(x.device)
        nudged = Snapshot(state)
        again = Effects(eager, nudged)
        slack = np.nan_to_num(again.norms(again.values - theirs.values) / 100, posinf=0)
        return first_difference(Effects(compiled, nudged), again, tolerance, slack)
    finally:
        before.restore()
