"""Puts the loops of a schedule together into one file of C, and gives each buffer its place in memory."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from ppo_kit.compiler import kernels
from ppo_kit.compiler.cuts import LEAST_WORK, STEP, extents, pieces, work
from ppo_kit.compiler.schedule import Phase, fuse, row_window
from ppo_kit.compiler.transcript import C_TYPES, Operation


def buffers_of(operations: Iterable[Operation]) -> set[int]:
    return {view.buffer for each in operations for view in each.views}


class Source:
    """`text` follows the prelude. `memory` has the buffers that are neither `outside` nor in a thread's scratch."""

    def __init__(self, phases: list[Phase], buffers: list[tuple[int, torch.dtype]], outside: set[int]) -> None:
        self.buffers, self.outside = buffers, outside
        self.types = {i: C_TYPES.get(dtype, "Index") for i, (_, dtype) in enumerate(buffers)}
        self.loops: dict[str, int] = {}
        self.chains: list[str] = []
        self.memory: dict[int, Tensor] = {}
        self.scratch_bytes = 0
        users = [[*phase.chains, phase.by_torch] for phase in phases]
        self.users = Counter(buffer for each in itertools.chain(*users) for buffer in buffers_of(each))
        self.in_scratch: set[int] = set()
        cases = [f"case {i}: {self.write_phase(phase)}\n" for i, phase in enumerate(phases)]
        self.allocate([buffers_of(itertools.chain(*each)) - outside - self.in_scratch for each in users])
        self.text = "".join(f"LOOP loop{number}{text}" for text, number in self.loops.items()) + "".join(self.chains)
        self.text += f"enum {{ SCRATCH = {self.scratch_bytes // 64} }};\n"
        self.text += "RUN {\nproduct = given, bad_index = 0;\nfor (; phase < end; phase++) switch (phase) {\n"
        self.text += "".join(cases) + "}\nreturn bad_index;\n}\n"

    def write_phase(self, phase: Phase) -> str:
        tasks = []
        for chain in phase.chains:
            tasks += [f"{{chain{len(self.chains)}, {piece}}}" for piece in range(pieces(chain[0].rows))]
            self.chains.append(f"CHAIN(chain{len(self.chains)}) {{\n{self.write_chain(chain)}\n}}\n")
        listed = ", ".join(tasks)  # chain by chain, so that a network's weights tend to stay with one core
        threads = "threads" if sum(map(work, itertools.chain(*phase.chains))) >= 4 * LEAST_WORK else 1
        call = f"static const Task tasks[] = {{{listed}}}; share(tasks, {len(tasks)}, p, SCRATCH, {threads});"
        return f"{{ {call} }} break;" if tasks else "break;"

    def write_chain(self, chain: list[Operation]) -> str:
        rows, groups = chain[0].rows, fuse(chain)
        uses = Counter(buffer for group in groups for buffer in buffers_of(group))
        own, left, scratch = self.own_buffers(chain), uses.copy(), Scratch()
        pointers, setup, lines = {buffer: f"p[{buffer}]" for buffer in uses}, [], []
        for each in chain:
            if rows and not each.views[0].strides[0]:  # each piece has a sum of its own
                size = self.buffers[buffer := each.views[0].buffer][0] // pieces(rows)
                pointers[buffer] = f"AT(p[{buffer}], piece * {size})"
                setup += [f"memset({pointers[buffer]}, 0, {size});"] * (each.kind == "sum")
        for group in groups:
            ways = Counter(view.buffer for view in {view for each in group for view in each.views})
            ours = buffers_of(group) & own.keys()
            local = {buffer for buffer in ours if uses[buffer] == ways[buffer] == 1 and group[0].kind == "each"}
            for buffer in sorted(ours - local - scratch.places.keys()):
                offset = scratch.take(buffer, own[buffer] * (min(math.ceil(rows / pieces(rows)), STEP) or 1))
                pointers[buffer] = f"AT(scratch, {offset} - first * {own[buffer]})"
            if group[0].kind in ("mm", "outer"):
                lines.append(kernels.product(group[0], pointers))
            else:
                text, given = kernels.kernel(group, self.types, local)
                listed = "".join(f", {pointers[buffer]}" for buffer in given)
                lines.append(f"loop{self.loops.setdefault(text, len(self.loops))}(first, last{listed});")
            left.subtract(ours)
            scratch.give_back(buffer for buffer in sorted(ours - local) if not left[buffer])
        self.in_scratch |= own.keys()
        self.scratch_bytes = max(self.scratch_bytes, scratch.size)
        loop = f"STEPS({rows}, {pieces(rows)}, {STEP})" if rows else "Index first = 0, last = 0;"
        return "\n".join([*setup, f"{loop} {{", *lines, "}"])

    def own_buffers(self, chain: list[Operation]) -> dict[int, int]:
        """The bytes in a row of each buffer that only this chain uses, and in which a row keeps to its own share."""
        rows = chain[0].rows
        own = {buffer for buffer in buffers_of(chain) - self.outside if self.users[buffer] == 1}
        for view, sizes in (extent for each in chain for extent in extents(each)):
            size, dtype = self.buffers[view.buffer]
            if rows and row_window(view, sizes) != (size / dtype.itemsize / rows, 0):
                own.discard(view.buffer)
        return {buffer: self.buffers[buffer][0] // (rows or 1) for buffer in own}

    def allocate(self, needed: list[set[int]]) -> None:
        """A buffer's memory is used again after its last phase."""
        last = {buffer: i for i, buffers in enumerate(needed) for buffer in buffers}
        free: dict[int, list[Tensor]] = defaultdict(list)
        for i, buffers in enumerate(needed):
            for buffer in sorted(buffers - self.memory.keys()):
                size = self.buffers[buffer][0]
                self.memory[buffer] = free[size].pop() if free[size] else torch.empty(size, dtype=torch.uint8)
            for buffer in sorted(buffers):
                free[self.buffers[buffer][0]] += [self.memory[buffer]] * (last[buffer] == i)


class Scratch:
    """A thread's memory for one chain. The place that was given back last is taken first, as it is still in cache."""

    def __init__(self) -> None:
        self.size = 0
        self.places: dict[int, tuple[int, int]] = {}  # bytes and offset
        self.free: dict[int, list[int]] = defaultdict(list)

    def take(self, buffer: int, size: int) -> int:
        if not self.free[size]:
            self.free[size].append(self.size)
            self.size += (size // 64 + 1) * 64  # a line apart, so that like rows do not meet in one set of the cache
        self.places[buffer] = size, self.free[size].pop()
        return self.places[buffer][1]

    def give_back(self, buffers: Iterable[int]) -> None:
        for size, offset in map(self.places.__getitem__, buffers):
            self.free[size].append(offset)
