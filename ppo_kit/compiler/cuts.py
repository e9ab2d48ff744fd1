"""Decides which operations are cut into pieces of rows, so that threads can share them.

A sum over the rows, such as a weight's gradient, becomes a sum for each piece and then a sum of those. The cuts depend
on sizes alone, so the result does not depend on the number of threads.
"""

import math
from collections.abc import Callable, Iterator

from ppo_kit.compiler.transcript import REDUCTIONS, Operation, View

LEAST_ROWS = 32
LEAST_WORK = 2**13  # in elementwise operations; less is cut only to stay with the rows that it reads
PIECE = 128  # rows, at least, of the many that a large minibatch has
STEP = 258  # rows that go through a chain at a time, which stay in a core's cache
MOST_PIECES = 32


def pieces(rows: int) -> int:
    return min(max(rows // PIECE, 2), MOST_PIECES) if rows else 1


def work(operation: Operation) -> int:
    return math.prod(operation.shape) // (8 if operation.kind in ("mm", "outer") else 1)


def extents(operation: Operation) -> Iterator[tuple[View, tuple[int, ...]]]:
    """Each view, the results' first, with the sizes that go with its strides. The first size is of the rows."""
    (out, *operands), shape = operation.views, operation.shape
    if operation.kind == "mm":
        (m, n, k), (a, b) = shape, operands
        yield from [(out, (m, n)), (a, (m, k)), (b._replace(strides=(0, *b.strides)), (m, k, n))]
    elif operation.kind == "index":
        table = operands[0]._replace(strides=(0, *operands[0].strides))
        yield from [(out, shape), (table, (shape[0], int(operation.formula), *shape[1:])), (operands[1], shape[:1])]
    else:
        yield from ((view, shape) for view in operation.views)


def forms(operation: Operation) -> list[Operation]:
    """The operation, and the same with more and more of its first axes taken as one."""
    found = [operation]
    while operation.kind not in ("mm", "index") and len(shape := found[-1].shape) > 1:
        views = found[-1].views
        if 1 not in shape[:2] and any(view.strides[0] != shape[1] * view.strides[1] for view in views):
            break
        views = [view._replace(strides=(view.strides[shape[1] > 1], *view.strides[2:])) for view in views]
        found.append(operation._replace(shape=(shape[0] * shape[1], *shape[2:]), views=views))
    return found


def as_outer(product: Operation) -> Operation:
    """A product as a sum, over its inner axis, of outer products."""
    (m, n, k), (out, a, b) = product.shape, product.views
    strides = (0, n, 1), (a.strides[1], a.strides[0], 0), (b.strides[0], 0, b.strides[1])
    return Operation("outer", (k, m, n), [x._replace(strides=s) for x, s in zip((out, a, b), strides, strict=True)])


def in_two_stages(operation: Operation, new_buffer: Callable[[int], int]) -> list[Operation]:
    """A sum over the rows, each piece into a place of its own, and the sum of those."""
    (out, *operands), (rows, *rest) = operation.views, operation.shape
    count, size = pieces(rows), math.prod(n for n, stride in zip(rest, out.strides[1:], strict=True) if stride)
    parts = out._replace(buffer=new_buffer(count * size), offset=0)
    if operation.kind == "sum":
        total = Operation("sum", (count, size), [out._replace(strides=(0, 1)), parts._replace(strides=(size, 1))])
        return [operation._replace(views=[parts, *operands], rows=rows), total]
    (m, n), strides = rest, out.strides[1:]
    if n < min(m, 32):  # the product's kernel wants many columns
        swapped = [view._replace(strides=(view.strides[0], *view.strides[:0:-1])) for view in operands[::-1]]
        operation, operands, strides = operation._replace(shape=(rows, n, m)), swapped, (1, m)
        parts = parts._replace(strides=(0, m, 1))
    terms = [View(parts.buffer, i * size, strides) for i in range(count)]
    formula = " + ".join(f"x{i + 1}" for i in range(count))
    total = Operation("each", (m, n), [out._replace(strides=(n, 1)), *terms], formula)
    is_cut = m >= LEAST_ROWS and size >= LEAST_WORK
    return [operation._replace(views=[parts, *operands], rows=rows), total._replace(rows=m * is_cut)]


def cut(operations: list[Operation], new_buffer: Callable[[int], int]) -> list[Operation]:
    made: dict[int, tuple[int, int]] = {}  # the rows, and their stride, of each buffer that a cut operation has written
    found: list[Operation] = []

    def follows(form: Operation) -> bool:
        read = [(view, sizes) for view, sizes in extents(form) if sizes]
        return any(made.get(view.buffer) == (sizes[0], view.strides[0]) for view, sizes in read)

    def can_be_cut(form: Operation) -> bool:
        if not form.shape or form.shape[0] < LEAST_ROWS or form.kind == "torch":
            return False
        if form.kind == "outer":  # the pieces' sums must be smaller than what they are sums of
            return math.prod(form.shape[1:]) * pieces(form.shape[0]) <= form.shape[0] * sum(form.shape[1:])
        return bool(form.views[0].strides[0]) or form.kind == "sum"

    for operation in operations:
        options = [operation, as_outer(operation)] if operation.kind == "mm" else forms(operation)
        options = list(filter(can_be_cut, options))
        chosen = next(filter(follows, options), None)
        if not chosen and options and work(operation) >= LEAST_WORK:
            chosen = options[0] if operation.kind == "mm" else max(options, key=lambda form: len(form.shape) == 2)
        if not chosen:
            found.append(operation)
        elif chosen.kind in ("outer", *REDUCTIONS) and not chosen.views[0].strides[0]:
            found += in_two_stages(chosen, new_buffer)
        else:
            found.append(chosen._replace(rows=chosen.shape[0]))
        last = found[-1]
        made[last.views[0].buffer] = last.rows, last.views[0].strides[0] if last.rows else 0
    return found
