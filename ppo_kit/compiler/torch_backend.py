"""torch's back end, for a GPU: one graph for a function, backward pass and all."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from ppo_kit.compiler import graphs
from ppo_kit.compiler.simplify import Simplify


def build(
    function: Callable[[], list[Tensor]], inputs: Sequence[Tensor], written: list[int], compile: bool, cudagraphs: bool
) -> Callable:
    def traced(*_: Tensor) -> list[Tensor]:  # the tracer knows the inputs wherever the function finds them
        with Simplify():
            return [x.clone(memory_format=torch.contiguous_format) for x in function()]

    def copies() -> list[Tensor]:
        return [x.detach().clone() for x in inputs]

    graph = make_fx(traced)(*inputs)
    for node in graph.graph.nodes:
        node.meta.clear()  # the compiler works out shapes itself, and trips over the tracer's notes
    run = torch.compile(graph, fullgraph=True, dynamic=False) if compile else graph

    @torch.no_grad()
    def call(*xs: Tensor) -> list[Tensor]:
        return run(*(x.detach().contiguous() for x in xs))

    call(*copies())  # torch.compile works at the first call: fail here, where eager can take over
    return graphs.capture(call, inputs, written) if cudagraphs else call
