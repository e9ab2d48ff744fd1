"""Sorts operations into chains that threads can work on side by side.

Nearly all of a loss treats each row of a minibatch alone. Such operations form a chain, and a thread takes a few rows
through the whole of it while they are in that core's cache. Threads meet only between phases, where rows are mixed.
"""

import dataclasses
from collections import defaultdict

from ppo_kit.compiler.cuts import extents
from ppo_kit.compiler.transcript import Operation, View


@dataclasses.dataclass
class Phase:
    chains: list[list[Operation]]  # which have nothing to do with one another
    by_torch: list[Operation]  # these come after the chains


def reach(sizes: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def overlap(a: View, a_sizes: tuple[int, ...], b: View, b_sizes: tuple[int, ...]) -> bool:
    return a.offset <= b.offset + reach(b_sizes, b.strides) and b.offset <= a.offset + reach(a_sizes, a.strides)


def row_window(view: View, sizes: tuple[int, ...]) -> tuple[int, int] | None:
    """(stride, first): row i lies within the stride elements from (first + i) * stride on. None if rows interleave."""
    stride = view.strides[0] if sizes else 0
    is_within = stride and view.offset % stride + reach(sizes[1:], view.strides[1:]) < stride
    return (stride, view.offset // stride) if is_within else None


def without_unused(operations: list[Operation], kept: set[int]) -> list[Operation]:
    needed, found = set(kept), []
    for operation in reversed(operations):
        if any(view.buffer in needed for view in operation.views[: operation.results]):
            needed.update(view.buffer for view in operation.views)
            found.append(operation)
    return found[::-1]


def dependencies(operations: list[Operation]) -> list[dict[int, bool]]:
    """For each operation, the earlier ones that it must follow, and whether that takes a new phase."""
    found: list[dict[int, bool]] = []
    touches: dict[int, list[tuple]] = defaultdict(list)  # by buffer: (operation, view, sizes, whether it writes)
    for i, operation in enumerate(operations):
        found.append({})
        for place, (view, sizes) in enumerate(extents(operation)):
            for j, other, other_sizes, writes in touches[view.buffer]:
                if j != i and (writes or place < operation.results) and overlap(view, sizes, other, other_sizes):
                    window = row_window(view, sizes)
                    row_by_row = window and window == row_window(other, other_sizes)
                    row_by_row = row_by_row or (view, sizes) == (other, other_sizes) and any(view.strides[:1])
                    may_join = operation.rows == operations[j].rows and (not operation.rows or row_by_row)
                    may_follow = operation.kind == "torch" or (may_join and operations[j].kind != "torch")
                    found[i][j] = found[i].get(j, False) or not may_follow
            touches[view.buffer].append((i, view, sizes, place < operation.results))
    return found


def schedule(operations: list[Operation]) -> list[Phase]:
    """What is cut comes as late as it can, so that a network's forward pass is in one chain with its backward pass."""
    earlier, phases = dependencies(operations), list[int]()
    for before in earlier:
        phases.append(max((phases[j] + waits for j, waits in before.items()), default=0))
    latest: dict[int, int] = {}
    for i in reversed(range(len(operations))):
        phases[i] = latest.get(i, phases[i]) if operations[i].rows else phases[i]
        for j, waits in earlier[i].items():
            latest[j] = min(latest.get(j, phases[i]), phases[i] - waits)

    leaders = list(range(len(operations)))  # of each operation's chain, as a union-find forest

    def leader(i: int) -> int:
        while leaders[i] != i:
            leaders[i] = i = leaders[leaders[i]]
        return i

    for i, before in enumerate(earlier):
        for j in before:
            if phases[j] == phases[i] and operations[i].kind != "torch":
                leaders[leader(j)] = i
    chains: dict[int, list[Operation]] = defaultdict(list)
    found = [Phase([], []) for _ in range(max(phases, default=-1) + 1)]
    for i, operation in enumerate(operations):
        (found[phases[i]].by_torch if operation.kind == "torch" else chains[leader(i)]).append(operation)
    for i, chain in chains.items():
        found[phases[i]].chains.append(chain)
    return found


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
