"""The C of one loop over a group of operations. Its buffers are parameters, so that like loops are written once."""

from ppo_kit.compiler.transcript import Operation, View

SIMD = '_Pragma("omp simd")'


def nest(group: list[Operation], views: list[View], is_cut: bool) -> tuple[list[tuple[str, str]], list[list[int]]]:
    """The start and end of each loop, and every view's stride along it. Axes that lie end to end share a loop."""
    kind, shape = group[0].kind, group[0].shape
    loops: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(shape):
        strides = [view.strides[axis] for view in views]
        if loops and loops[-1][1] == [size * stride for stride in strides] and (kind != "index" or len(loops) > 1):
            size *= loops.pop()[0]
        loops += [(size, strides)] * (size > 1 or kind == "index")
    loops = loops or [(1, [0] * len(views))]
    bounds = [("0", str(size)) for size, _ in loops]
    if is_cut:
        each = loops[0][0] // shape[0]
        bounds[0] = f"first * {each}", f"last * {each}"
    return bounds, [strides for _, strides in loops]


def kernel(group: list[Operation], types: dict[int, str], local: set[int]) -> tuple[str, list[int]]:
    """A function's text from its parameters on, and the buffers to call it with. `local` ones become variables.

    If it is cut, it works on the rows from `first` up to `last`.
    """
    kind, _, (out, *operands), limit, is_cut, *_ = group[0]
    buffers = list(dict.fromkeys(view.buffer for each in group for view in each.views))
    names = {buffer: f"{'v' if buffer in local else 'b'}{i}" for i, buffer in enumerate(buffers)}
    views = list(dict.fromkeys(view for each in group for view in each.views[: 2 if kind == "index" else None]))
    bounds, strides = nest(group, views, bool(is_cut))
    heads = [f"for (Index i{i} = {start}; i{i} < {end}; i{i}++)" for i, (start, end) in enumerate(bounds)]
    *outer, inner = heads

    def at(view: View) -> str:
        indices = ["row" if kind == "index" and view != out and not i else f"i{i}" for i in range(len(heads))]
        terms = [f"{index} * {each[views.index(view)]}" for index, each in zip(indices, strides, strict=True)]
        return names[view.buffer] + ("" if view.buffer in local else f"[{view.offset} + {' + '.join(terms)}]")

    if kind == "index":
        rows = operands[1]
        row = f"Index row = checked_row({names[rows.buffer]}[{rows.offset} + i0 * {rows.strides[0]}], {limit});"
        rest = " ".join([*heads[1:-1], SIMD, inner]) if outer else ""
        body = f"{heads[0]} {{ {row} {rest} {at(out)} = {at(operands[0])}; }}"
    elif kind == "sum" and strides[-1] == [0, 1] and types[operands[0].buffer] == "float":
        start, end = bounds[-1]
        total = f"Index i{len(outer)} = {start}; {at(out)} += sum_of(&{at(operands[0])}, {end} - {start});"
        body = f"{' '.join(outer)} {{ {total} }}"
    else:
        lines = [f"float {names[buffer]};" for buffer in buffers if buffer in local]
        for each in group:  # with every operand loaded first, a choice between them needs no branch
            loads = " ".join(f"float x{i} = {at(view)};" for i, view in enumerate(each.views) if i or kind != "each")
            formula = {"each": each.formula, "sum": "x0 + x1", "amax": "greater(x0, x1)"}[kind]
            truth = " != 0" * (types[each.views[0].buffer] != "float")
            lines.append(f"{{ {loads} {at(each.views[0])} = ({formula}){truth}; }}")
        is_independent = kind == "each" or strides[-1][0]
        body = f"{' '.join(outer)} {{ {SIMD if is_independent else ''} {inner} {{\n" + "\n".join(lines) + "\n} }"
    given = [buffer for buffer in buffers if buffer not in local]
    parameters = "".join(f", {types[buffer]} *restrict {names[buffer]}" for buffer in given)
    return f"(Index first, Index last{parameters}) {{\n{body}\n}}\n", given


def product(operation: Operation, pointers: dict[int, str]) -> str:
    """The call of the runtime's matrix product."""
    (_, a, b), count = operation.views, "last - first" if operation.rows else operation.shape[0]
    c_at, a_at, b_at = (f"(float *){pointers[view.buffer]} + {view.offset}" for view in operation.views)
    left = f"{a_at} + first * {a.strides[0]}"
    if operation.kind == "outer":
        _, m, n = operation.shape
        right = f"{b_at} + first * {b.strides[0]}, {b.strides[0]}, {b.strides[2]}"
        return f"product({m}, {n}, {count}, {left}, {a.strides[1]}, {a.strides[0]}, {right}, {c_at}, first > start);"
    _, n, k = operation.shape
    right = f"{b_at}, {b.strides[0]}, {b.strides[1]}"
    return f"product({count}, {n}, {k}, {left}, {a.strides[0]}, {a.strides[1]}, {right}, {c_at} + first * {n}, 0);"
