"""Our back end: a function's operations become one file of plain C.

torch's own compiler takes half a minute over PPO's few hundred small operations, and spends as long between them as
in them. An operation that we have no C for is left to torch, alone.
"""

import array
import ctypes
import functools
import itertools
import operator
import platform
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ppo_kit.compiler import cache
from ppo_kit.compiler.cuts import cut
from ppo_kit.compiler.schedule import Phase, schedule, without_unused
from ppo_kit.compiler.simplify import Simplify
from ppo_kit.compiler.source import Source
from ppo_kit.compiler.transcript import Transcript, Unsupported, is_known, is_whole

__all__ = ["Unsupported", "build"]
PRELUDE, RUNTIME = (Path(__file__).with_name(name).read_text() for name in ("prelude.c", "runtime.c"))


def build(function: Callable[[], list[Tensor]], inputs: Sequence[Tensor], name: str, threads: int) -> "Library":
    """Run `function` once. What it did with `inputs` is then done with any tensors like them."""
    with Transcript(inputs) as transcript, Simplify(is_known):
        outputs: list[Tensor] = []
        taken = set(range(len(inputs)))
        for x in function():  # each must be a new buffer, and the whole of it
            is_own = transcript.number(x) not in (*taken, *transcript.constants) and is_whole(x)
            outputs.append(x if is_own else x.clone(memory_format=torch.contiguous_format))
            taken.add(transcript.number(outputs[-1]))
    outside = {*taken, *transcript.constants, transcript.random_state}  # the other buffers are ours to lay out
    phases = schedule(cut(without_unused(transcript.operations, outside), transcript.new_buffer))
    source = Source(phases, transcript.buffers, outside)
    try:
        runtime, library = load_runtime(), load(PRELUDE + source.text, name)
    except subprocess.CalledProcessError as error:
        raise Unsupported(f"a compiler like gcc: {cache.compiler()} failed") from error
    run = functools.partial(library.run, runtime.share, runtime.product, threads)
    results = {transcript.number(x): torch.empty_like(x) for x in outputs}
    return Library(run, phases, inputs, results, source.memory | transcript.constants, len(transcript.buffers))


class Library:
    """Calls the C with a table of all its buffers' addresses."""

    def __init__(
        self,
        run: Callable,
        phases: list[Phase],
        inputs: Sequence[Tensor],
        results: dict[int, Tensor],
        memory: dict[int, Any],
        size: int,
    ) -> None:
        self.run, self.results, self.memory = run, results, memory
        self.table = array.array("Q", (memory[i].data_ptr() if i in memory else 0 for i in range(size)))
        self.address = ctypes.c_void_p(self.table.buffer_info()[0])
        self.kinds = [(x.shape, x.dtype) for x in inputs]
        self.given: list[Any] = [None] * len(inputs)  # most are the same tensors at every call
        ends = [i + 1 for i, phase in enumerate(phases) if phase.by_torch or i + 1 == len(phases)]
        calls = [[each.call for each in phases[end - 1].by_torch if each.call] for end in ends]
        self.stretches = list(zip([0, *ends], ends, calls, strict=False))
        self.left_to_torch = sorted({call.op.overloadpacket.__name__ for each in calls for call in each})

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        given, table = self.given, self.table
        for i in itertools.compress(itertools.count(), map(operator.is_not, inputs, given)):
            x = inputs[i]
            if (x.shape, x.dtype) != self.kinds[i]:
                raise ValueError(f"Input {i} was compiled for {self.kinds[i]}, not for {x.shape, x.dtype}.")
            given[i] = x.contiguous()
        table[: len(given)] = array.array("Q", map(Tensor.data_ptr, given))  # anew, since `x.data = ...` moves a tensor
        made = list(map(torch.empty_like, self.results.values()))
        for buffer, x in zip(self.results, made, strict=True):
            table[buffer] = x.data_ptr()
        for first, end, calls in self.stretches:
            if self.run(self.address, first, end):
                raise IndexError("An index is out of range.")
            if calls:
                self.call_torch(calls, made)
        return made

    def call_torch(self, calls: list[Any], made: list[Tensor]) -> None:
        memory = self.memory | dict(enumerate(self.given)) | dict(zip(self.results, made, strict=True))
        for call in calls:
            call(memory)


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

    return cache.load((source, flags), name, compile_into)
