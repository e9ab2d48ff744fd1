"""torch's back end: one graph for a function, backward pass and all. On a CPU it becomes a library, kept on disk."""

import importlib
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from ppo_kit.compiler import cache, graphs
from ppo_kit.compiler.simplify import Simplify

OPTIONS = {"cpp.vec_isa_ok": True, "aot_inductor.precompile_headers": False}  # both shorten a first compile


def build(
    function: Callable[[], list[Tensor]],
    inputs: Sequence[Tensor],
    written: list[int],
    name: str,
    compile: bool,
    cudagraphs: bool,
) -> Callable:
    def traced(*_: Tensor) -> list[Tensor]:  # the tracer knows the inputs wherever the function finds them
        with Simplify():
            return [x.clone(memory_format=torch.contiguous_format) for x in function()]

    def copies() -> list[Tensor]:
        return [x.detach().clone() for x in inputs]

    fast_tanh: Any = {torch.ops.aten.tanh.default: lambda x: 2 * torch.sigmoid(2 * x) - 1}
    graph = make_fx(traced, fast_tanh)(*inputs)
    run: Callable = graph
    for node in graph.graph.nodes:
        node.meta.clear()  # the compiler works out shapes itself, and trips over the tracer's notes
    if compile:
        run = (
            compile_ahead(graph, copies(), name)
            if inputs[0].is_cpu
            else torch.compile(graph, fullgraph=True, dynamic=False)
        )

    @torch.no_grad()
    def call(*xs: Tensor) -> list[Tensor]:
        return run(*(x.detach().contiguous() for x in xs))

    call(*copies())  # torch.compile works at the first call: fail here, where eager can take over
    return graphs.capture(call, inputs, written) if cudagraphs else call


def compile_ahead(graph: Any, examples: list[Tensor], name: str) -> Callable:
    def compile_into(_: str) -> Path:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            inductor = importlib.import_module("torch._inductor")
            options = {key: x for key, x in OPTIONS.items() if key in inductor.list_options()}
            return Path(inductor.aot_compile(graph, tuple(examples), options=options))

    def open_library(path: str) -> Any:
        return torch._C._aoti.AOTIModelContainerRunnerCpu(path, 1)  # type: ignore[call-arg]

    constants = [getattr(graph, node.target).tolist() for node in graph.graph.nodes if node.op == "get_attr"]
    kinds = [(x.shape, x.dtype) for x in examples]
    key = graph.code, constants, kinds, torch.__version__, torch.get_num_threads(), OPTIONS
    runner = cache.load(key, name, compile_into, open_library)
    return lambda *xs: runner.run(xs)
