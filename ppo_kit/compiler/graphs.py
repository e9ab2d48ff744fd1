"""CUDA graphs: of a compiled function, and of a whole rollout."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ppo_kit.env_state import layers


def record(function: Callable[[], Any], generators: Sequence[torch.Generator] = ()) -> Callable[[], Any]:
    """A replay repeats the operations on the places that they had, and none of the Python."""
    graph = torch.cuda.CUDAGraph()
    for generator in generators:
        graph.register_generator_state(generator)
    with torch.cuda.graph(graph):
        outputs = function()

    def replay() -> Any:
        graph.replay()
        return outputs

    return replay


def warm_up(function: Callable[[], Any]) -> None:
    """Compilers and libraries must set themselves up outside a recording, and on a stream of their own."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            function()
    torch.cuda.current_stream().wait_stream(stream)


def capture(function: Callable, inputs: Sequence[Tensor], written: list[int]) -> Callable:
    """`function` as a graph that works on `inputs` where they lie. Other tensors are copied there, and back."""
    places = [x.detach() for x in inputs]
    warm_up(lambda: function(*places))
    replay = record(lambda: function(*places))
    copied: dict[int, tuple[Tensor, int]] = {}  # so that a batch is copied once, and not for each minibatch

    @torch.no_grad()
    def call(*xs: Tensor) -> list[Tensor]:
        nonlocal copied
        moved = {i: (x, x._version) for i, x in enumerate(xs) if x.data_ptr() != places[i].data_ptr()}
        new = [
            i
            for i, (x, version) in moved.items()
            if i not in copied or x is not copied[i][0] or version != copied[i][1]
        ]
        if new:
            torch._foreach_copy_([places[i] for i in new], [xs[i] for i in new])
        copied = moved
        outputs = [x.clone() for x in replay()]
        if changed := [i for i in written if i in moved]:
            torch._foreach_copy_([xs[i] for i in changed], [places[i] for i in changed])
        return outputs

    return call


def capture_rollout(collect: Callable[[Tensor], Any], envs: Any, example: Tensor) -> Callable[[Tensor], Any] | None:
    """`collect(noise)` as one graph, if replaying it gives what stepping does. That takes an env that never waits for
    the device, and whose state is the tensors and generators among its attributes."""
    holders, noise = [vars(each) for each in (envs, *layers(envs.envs))], example.clone()
    before = [holder.copy() for holder in holders]
    tensors = [(holder, name, x) for holder in holders for name, x in holder.items() if isinstance(x, Tensor)]
    generators = [x for holder in holders for x in holder.values() if isinstance(x, torch.Generator)]
    generators += [torch.cuda.default_generators[noise.get_device()]] if noise.is_cuda else []
    values, states = [x.clone() for *_, x in tensors], [x.get_state() for x in generators]

    def play() -> Any:  # a replay reads the first state's places, so the last state must go back there
        rollout, lasts = collect(noise), [holder[name].clone() for holder, name, _ in tensors]
        for (holder, name, place), last in zip(tensors, lasts, strict=True):
            holder[name] = place.copy_(last)
        return rollout

    def plain(holder: dict[str, Any]) -> list[Any]:
        return [x for x in tree_leaves(holder) if isinstance(x, int | float)]

    def rewind() -> None:
        for holder, attributes in zip(holders, before, strict=True):
            holder.update(attributes)
        torch._foreach_copy_([x for *_, x in tensors], values)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)

    try:
        expected = [collect(noise)]
        with contextlib.ExitStack() as stack:
            if noise.is_cuda:  # a wait for the device must fail here: a recording that fails leaves CUDA unusable
                torch.cuda.set_sync_debug_mode("error")
                stack.callback(torch.cuda.set_sync_debug_mode, "default")
            expected.append(collect(noise))
        if envs.log or list(map(plain, holders)) != list(map(plain, before)):
            raise RuntimeError("the env counts or logs in Python")
        rewind()
        replay = record(play, generators[: len(generators) - noise.is_cuda])
        rewind()
        for rollout in expected:
            torch.testing.assert_close(replay(), rollout, equal_nan=True, msg="a replay differs from the env's steps")
    except Exception as error:
        warnings.warn(f"--capture-rollout is off, and the env runs eager: {error}", stacklevel=1)
        return None
    finally:
        rewind()
        envs.log.clear()

    def collect_by_replay(fresh: Tensor) -> Any:
        noise.copy_(fresh)
        return tree_map_only(Tensor, Tensor.clone, replay())

    return collect_by_replay
