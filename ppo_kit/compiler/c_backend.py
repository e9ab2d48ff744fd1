"""Our back end: a function's operations become one file of plain C.

torch's own compiler takes half a minute over PPO's few hundred small operations, and spends as long between them as
in them. So it gets only the functions that use an operation which is not written out here.
"""

import ctypes
import functools
import platform
import subprocess
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ppo_kit.compiler import cache, kernels
from ppo_kit.compiler.schedule import LEAST_WORK, Chain, extents, fuse, row_window, schedule, without_unused
from ppo_kit.compiler.simplify import Simplify
from ppo_kit.compiler.transcript import C_TYPES, Operation, Transcript, Unsupported, is_known, is_whole

__all__ = ["Unsupported", "build"]
PRELUDE, RUNTIME = (Path(__file__).with_name(name).read_text() for name in ("prelude.c", "runtime.c"))


def build(function: Callable[[], list[Tensor]], inputs: Sequence[Tensor], name: str, threads: int) -> Callable:
    """Run `function` once. What it did with `inputs` is then done with any tensors like them."""
    with Transcript(inputs) as transcript, Simplify(is_known):
        outputs: list[Tensor] = []
        for x in function():  # each must be a new buffer, and the whole of it
            taken = [transcript.view(each).buffer for each in (*inputs, *outputs)]
            is_own = transcript.view(x).buffer not in (*taken, *transcript.constants) and is_whole(x)
            outputs.append(x if is_own else x.clone(memory_format=torch.contiguous_format))
    results = [transcript.view(x).buffer for x in outputs]
    outside = {*range(len(inputs)), *results, *transcript.constants}  # the other buffers are ours to lay out
    phases = schedule(without_unused(transcript.operations, outside))
    source, memory = write_source(phases, transcript.buffers, outside)
    try:
        runtime, library = load_runtime(), load(PRELUDE + source, name)
    except subprocess.CalledProcessError as error:
        raise Unsupported(f"a compiler like gcc: {cache.compiler()} failed") from error
    run = functools.partial(library.run, runtime.share, runtime.product, threads)
    return caller(run, inputs, outputs, results, memory | transcript.constants, len(transcript.buffers))


def caller(
    run: Callable,
    inputs: Sequence[Tensor],
    outputs: list[Tensor],
    results: list[int],
    memory: dict[int, Any],
    size: int,
) -> Callable:
    table = (ctypes.c_void_p * size)(*(memory[i].data_ptr() if i in memory else 0 for i in range(size)))
    kinds, blanks = [(x.shape, x.dtype) for x in inputs], [torch.empty_like(x) for x in outputs]
    given: list[Any] = [None] * len(inputs)  # most inputs are the same tensors at every call

    def call(*xs: Tensor, keep_alive: object = memory) -> list[Tensor]:
        for i, x in enumerate(xs):
            if x is not given[i]:
                if (x.shape, x.dtype) != kinds[i]:
                    raise ValueError(f"Input {i} was compiled for {kinds[i]}, not for {x.shape, x.dtype}.")
                given[i] = x.contiguous()
        table[: len(given)] = list(map(Tensor.data_ptr, given))  # anew, since `x.data = ...` moves a tensor
        made = list(map(torch.empty_like, blanks))
        for buffer, x in zip(results, made, strict=True):
            table[buffer] = x.data_ptr()
        if run(table):
            raise IndexError("An index is out of range.")
        return made

    return call


def write_source(
    phases: list[list[Chain]], buffers: list[tuple[int, torch.dtype]], outside: set[int]
) -> tuple[str, dict[int, Tensor]]:
    """The C after the prelude, and the memory of each buffer that it needs for itself."""
    types = {i: C_TYPES.get(dtype, "Index") for i, (_, dtype) in enumerate(buffers)}
    groups = {id(chain): fuse(chain.operations) for phase in phases for chain in phase}
    uses = Counter(buffer for chain in groups.values() for group in chain for buffer in buffers_of(group))
    memory = Memory(buffers, uses)
    loops: dict[str, int] = {}
    chains: list[str] = []
    calls = []
    for phase in phases:
        memory.begin_phase(phase)
        tasks = []
        for chain in phase:
            lines = []
            for group in groups[id(chain)]:
                ways = Counter(view.buffer for view in {view for each in group for view in each.views})
                ours = buffers_of(group) - outside
                local = {buffer for buffer in ours if uses[buffer] == ways[buffer] == 1 and group[0].kind == "each"}
                memory.use(ours - local)
                if group[0].kind == "mm":
                    lines.append(kernels.product(group[0], bool(chain.rows)))
                else:
                    text, given = kernels.kernel(group, types, local, bool(chain.rows))
                    pointers = "".join(f", p[{buffer}]" for buffer in given)
                    lines.append(f"loop{loops.setdefault(text, len(loops))}(first, last{pointers});")
            cuts = [chain.rows * i // chain.pieces for i in range(chain.pieces + 1)]
            tasks += [(i / chain.pieces, len(chains), cuts[i], cuts[i + 1]) for i in range(chain.pieces)]
            chains.append(f"static void chain{len(chains)}(void **p, Index first, Index last) {{\n" + "\n".join(lines))
        listed = ", ".join(f"{{chain{number}, {first}, {last}}}" for _, number, first, last in sorted(tasks))
        threads = "threads" if sum(chain.work for chain in phase) >= 2 * LEAST_WORK else 1
        calls.append(f"{{ static const Task tasks[] = {{{listed}}}; share(tasks, {len(tasks)}, p, {threads}); }}\n")
    source = "".join(f"LOOP loop{number}{text}" for text, number in loops.items())
    source += "".join(f"{chain}\n}}\n" for chain in chains)
    source += "int run(Share *share, Product *given, int threads, void **p) {\nproduct = given, bad_index = 0;\n"
    return source + "".join(calls) + "return bad_index;\n}\n", memory.places


def buffers_of(group: list[Operation]) -> set[int]:
    return {view.buffer for each in group for view in each.views}


class Memory:
    """Gives buffers their places. One is used again as soon as no other thread can need it, and so stays in cache."""

    def __init__(self, buffers: list[tuple[int, torch.dtype]], uses: Counter[int]) -> None:
        self.buffers, self.left = buffers, uses.copy()
        self.places: dict[int, Tensor] = {}
        self.free: dict[tuple[int, int | None], list[Tensor]] = defaultdict(list)  # by bytes and owner; 0 is anyone

    def begin_phase(self, phase: list[Chain]) -> None:
        """A chain owns a buffer if no other uses it in this phase, and each piece keeps to its own share of it."""
        for size, owner in [key for key in self.free if key[1] != 0]:
            self.free[size, 0] += self.free.pop((size, owner))
        self.owners: dict[int, int | None] = {}
        for chain in phase:
            for view, sizes in (extent for each in chain.operations for extent in extents(each)):
                size, dtype = self.buffers[view.buffer]
                by_rows = not chain.rows or row_window(view, sizes) == (size / dtype.itemsize / chain.rows, 0)
                is_owned = by_rows and self.owners.get(view.buffer, id(chain)) == id(chain)
                self.owners[view.buffer] = id(chain) if is_owned else None

    def use(self, buffers: set[int]) -> None:
        for buffer in sorted(buffers - self.places.keys()):
            size, owner = self.buffers[buffer][0], self.owners[buffer]
            free = (owner and self.free[size, owner]) or self.free[size, 0]
            self.places[buffer] = free.pop() if free else torch.empty(size, dtype=torch.uint8)
        for buffer in sorted(buffers):
            self.left[buffer] -= 1
            if not self.left[buffer]:
                self.free[self.buffers[buffer][0], self.owners[buffer]].append(self.places[buffer])


@functools.cache
def load_runtime() -> ctypes.CDLL:
    return load("#define RUNTIME\n" + PRELUDE + RUNTIME, "the runtime")


def load(source: str, name: str) -> Any:
    flags = ["-x", "c", "-O2", "-march=native", "-fopenmp-simd", "-shared", "-fPIC", "-pthread", "-fno-strict-aliasing"]
    flags += ["-fno-fast-math", "-fno-math-errno", "-fno-trapping-math"]  # some compilers have fast maths by default
    if "g++" in cache.compiler().replace("clang++", ""):
        flags += ["-fno-thread-jumps", "-fno-tree-pre"]  # they make branches
    if platform.machine() == "x86_64":
        flags += ["-mprefer-vector-width=512"]

    def compile_into(folder: str) -> Path:
        command = [cache.compiler(), *flags, "-", "-lm", "-o", str(library := Path(folder, "graph.so"))]
        subprocess.run(command, input=source.encode(), capture_output=True, check=True)
        return library

    return cache.load((source, flags), name, compile_into, ctypes.PyDLL)
