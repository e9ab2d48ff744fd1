"""Sorts operations into chains that threads can work on side by side.

Nearly all of a loss treats each row of a minibatch alone. Such operations form a chain, which is cut into pieces of a
few rows, and a thread takes a piece through the whole chain while it is in that core's cache. Threads meet only between
phases, where rows are mixed. The cuts depend on sizes alone, so the result does not depend on the number of threads.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator

from ppo_kit.compiler.transcript import Operation, View

LEAST_ROWS = 32  # in a piece
LEAST_WORK = 2**13  # in a piece, counted in elementwise operations


@dataclasses.dataclass
class Chain:
    rows: int  # of each of its operations, or 0 if it cannot be cut
    operations: list[Operation]

    @property
    def work(self) -> int:
        return sum(math.prod(each.shape) // (8 if each.kind == "mm" else 1) for each in self.operations)

    @property
    def pieces(self) -> int:
        """A product lays out its right-hand matrix anew for each piece, so they are not small."""
        most = max(self.rows // 512, 4 if self.rows >= 512 else 2)
        return max(1, min(most, self.rows // LEAST_ROWS, self.work // LEAST_WORK))


def extents(operation: Operation) -> Iterator[tuple[View, tuple[int, ...]]]:
    """Each view, the result's first, with the sizes that go with its strides. The first size is of the rows."""
    (out, *operands), shape = operation.views, operation.shape
    if operation.kind == "mm":
        (m, n, k), (a, b) = shape, operands
        yield from [(out, (m, n)), (a, (m, k)), (b._replace(strides=(0, *b.strides)), (m, k, n))]
    elif operation.kind == "index":
        table = operands[0]._replace(strides=(0, *operands[0].strides))
        yield from [(out, shape), (table, (shape[0], int(operation.formula), *shape[1:])), (operands[1], shape[:1])]
    else:
        yield from ((view, shape) for view in operation.views)


def reach(sizes: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def overlap(a: View, a_sizes: tuple[int, ...], b: View, b_sizes: tuple[int, ...]) -> bool:
    return a.offset <= b.offset + reach(b_sizes, b.strides) and b.offset <= a.offset + reach(a_sizes, a.strides)


def row_window(view: View, sizes: tuple[int, ...]) -> tuple[int, int] | None:
    """(stride, first): row i lies within the stride elements from (first + i) * stride on. None if rows interleave."""
    stride = view.strides[0] if sizes else 0
    is_within = stride and view.offset % stride + reach(sizes[1:], view.strides[1:]) < stride
    return (stride, view.offset // stride) if is_within else None


def rows_of(operation: Operation) -> int:
    is_cut = operation.shape and operation.shape[0] >= LEAST_ROWS and operation.views[0].strides[0]
    return operation.shape[0] if is_cut else 0


def without_unused(operations: list[Operation], kept: set[int]) -> list[Operation]:
    needed, found = set(kept), []
    for operation in reversed(operations):
        if operation.views[0].buffer in needed:
            needed.update(view.buffer for view in operation.views)
            found.append(operation)
    return found[::-1]


def schedule(operations: list[Operation]) -> list[list[Chain]]:
    """Phases, each a list of chains that have nothing to do with one another."""
    phases: list[int] = []
    leaders = list(range(len(operations)))  # of each operation's chain, as a union-find forest
    touches: dict[int, list[tuple]] = defaultdict(list)  # by buffer: (operation, view, sizes, whether it writes)

    def leader(i: int) -> int:
        while leaders[i] != i:
            leaders[i] = i = leaders[leaders[i]]
        return i

    for i, operation in enumerate(operations):
        rows = rows_of(operation)
        earlier: dict[int, bool] = {}  # operation -> whether it may be in the same chain
        for place, (view, sizes) in enumerate(extents(operation)):
            for j, other, other_sizes, writes in touches[view.buffer]:
                if j != i and (writes or not place) and overlap(view, sizes, other, other_sizes):
                    window = row_window(view, sizes)
                    row_by_row = window and window == row_window(other, other_sizes)
                    row_by_row = row_by_row or (view, sizes) == (other, other_sizes) and any(view.strides[:1])
                    may_join = rows == rows_of(operations[j]) and (not rows or bool(row_by_row))
                    earlier[j] = earlier.get(j, True) and may_join
            touches[view.buffer].append((i, view, sizes, not place))
        phases.append(max((phases[j] + (not may_join) for j, may_join in earlier.items()), default=0))
        for j in earlier:
            if phases[j] == phases[i]:
                leaders[leader(j)] = i

    chains: list[dict[int, Chain]] = [{} for _ in range(max(phases, default=-1) + 1)]
    for i, operation in enumerate(operations):
        chains[phases[i]].setdefault(leader(i), Chain(rows_of(operation), [])).operations.append(operation)
    return [list(phase.values()) for phase in chains]


def fuse(operations: list[Operation]) -> list[list[Operation]]:
    """Neighbouring elementwise operations share a loop, unless one needs elements that another has yet to reach."""
    groups: list[list[Operation]] = []
    for operation in operations:
        joined, shape = [*groups[-1], operation] if groups else [], operation.shape
        views = {view for each in joined for view in each.views}
        if {(each.kind, each.shape) for each in joined} == {("each", shape)} and not any(
            view.buffer == out.buffer and view != out and overlap(view, shape, out, shape)
            for out in (each.views[0] for each in joined)
            for view in views
        ):
            groups[-1] = joined
        else:
            groups.append([operation])
    return groups
