"""A function that is traced when it is called, and never trusted: each round of calls is checked against eager."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ppo_kit import ranks
from ppo_kit.compiler import c_backend
from ppo_kit.compiler.check import compare
from ppo_kit.compiler.program import Program
from ppo_kit.compiler.scan import Untraceable
from ppo_kit.compiler.state import Snapshot, State, is_holder
from ppo_kit.cores import count_threads
from ppo_kit.streams import note

MAX_RETRACES = 2  # after which a function runs eager
MAX_PROGRAMS = 8  # for as many shapes of its arguments
SPOT_CHECKS = 997  # calls between checks in the middle of a round; a prime, so that they fall on every minibatch


def leaves_of(data: Sequence[Any]) -> list[Any]:
    """As tree_leaves, but quick for tensors and flat tuples of them."""
    leaves = []
    for each in data:
        if isinstance(each, Tensor):
            leaves.append(each)
        else:
            is_flat = isinstance(each, tuple) and all(isinstance(x, Tensor) for x in each)
            leaves += each if is_flat else tree_leaves(each)
    return leaves


class Compiled:
    """Stands for `function`, whose arguments are modules, optimizers, dataclasses of flags, and trees of tensors.

    Call `passes()` after each round of calls, such as an update. That checks the round's last call. A trace's first
    call is checked too, and until it has passed once, every seventh.
    """

    def __init__(
        self, function: Callable, compile: bool = True, cudagraphs: bool = False, bf16: bool = False, threads: int = 1
    ) -> None:
        self.function, self.name, self.tolerance = function, function.__name__, 5e-2 if bf16 else 1e-4
        self.compile, self.cudagraphs, self.threads = compile, cudagraphs, threads
        self.programs: dict[Any, Program] = {}
        self.state: State | None = None
        self.arguments: Sequence[Any] = ()  # of the last call in this round
        self.calls = self.retraces = 0
        self.is_eager, self.is_new, self.is_proven = not (compile or cudagraphs), False, False
        self.has_spot_checks = True
        self.difference: str | None = None

    def __call__(self, *arguments: Any) -> Any:
        self.arguments, self.calls = arguments, self.calls + 1
        if self.calls > 1 and (run := self.prepare()):  # what the function makes on its first call is there to trace
            if self.is_new or (self.has_spot_checks and self.calls % (SPOT_CHECKS if self.is_proven else 7) == 0):
                self.check(run)
            if not self.difference:
                return run()
        return self.function(*arguments)

    def passes(self) -> bool:
        """Whether this round's compiled calls did what eager would have. If not, the next round has a new trace."""
        if self.arguments and self.programs and (run := self.prepare()):
            self.check(run)
            self.is_proven = True
        difference, self.difference, self.state, self.arguments = self.difference, None, None, ()
        if difference:
            self.start_over(f"it differs from eager in {difference} (does it read a Python value that changes?)")
        return not difference

    def prepare(self) -> Callable[[], Any] | None:
        """The compiled form of the last call, or None where that is to run eager."""
        if self.is_eager or self.difference:
            return None
        holders: list[Any] = []
        data: list[Any] = []
        for x in self.arguments:
            (holders if not isinstance(x, Tensor | tuple) and is_holder(x) else data).append(x)
        if self.state is None or not all(map(operator.is_, holders, self.state.holders)):
            self.state = State(holders)
            self.layout = hash(self.state.kinds)
        leaves = leaves_of(data)
        key = self.layout, *[(x.shape, x.dtype) if isinstance(x, Tensor) else repr(x) for x in leaves]
        if key not in self.programs:
            self.trace(key, self.state)
        elif not self.programs[key].accepts(self.state):
            self.start_over("a flag that it reads in Python has changed")
        else:
            return functools.partial(self.programs[key], leaves)
        return self.prepare()

    def check(self, run: Callable[[], Any]) -> None:
        assert self.state
        self.is_new = False
        self.difference = compare(run, functools.partial(self.function, *self.arguments), self.state, self.tolerance)

    def trace(self, key: Any, state: State) -> None:
        try:
            if len(self.programs) == MAX_PROGRAMS:
                raise Untraceable("its arguments keep changing their sizes or plain values")
            self.programs[key] = Program(self.function, self.arguments, state, self.build)
            self.is_new, self.is_proven = True, False
        except Untraceable as error:
            self.give_up(str(error))
        except Exception as error:  # if the fault is in the function, running it will show where
            self.give_up(f"it did not compile: {error!r}")

    def build(self, flat: Callable[[], list[Tensor]], inputs: list[Tensor], written: list[int], trial: Any) -> Callable:
        name = self.name
        if inputs[0].is_cpu and not self.cudagraphs:
            try:
                with trial():
                    return c_backend.build(flat, inputs, name, self.threads)
            except c_backend.Unsupported as error:
                name += f" with torch's compiler (ours lacks {error})"
        from ppo_kit.compiler import torch_backend  # which takes seconds

        with trial():
            return torch_backend.build(flat, inputs, written, name, self.compile, self.cudagraphs)

    def start_over(self, reason: str) -> None:
        self.programs, self.retraces = {}, self.retraces + 1
        if self.retraces > MAX_RETRACES:
            self.give_up(reason)
        else:
            note(f"{self.name} is traced again, as {reason}.")

    def give_up(self, reason: str) -> None:
        self.is_eager = True
        note(f"{self.name} runs eager and slower, as {reason}.")


def checked(update: Callable, functions: dict[str, Callable], **options: bool) -> Callable:
    """`update`, which is given the compiled form of each of `functions` under its name. If one of them fails its check,
    on any rank, the update is undone and made again."""
    compiled = {name: Compiled(each, **options, threads=count_threads()) for name, each in functions.items()}

    def checked_update(*arguments: Any) -> Any:
        while True:
            before = Snapshot(State([x for x in arguments if is_holder(x)]))
            rng, gpu_rng = torch.get_rng_state(), torch.cuda.is_initialized() and [torch.cuda.get_rng_state()]
            result = update(*arguments, **compiled)
            if all(ranks.gather(all([each.passes() for each in compiled.values()]))):
                return result
            before.restore()
            torch.set_rng_state(rng)
            if gpu_rng:
                torch.cuda.set_rng_state(*gpu_rng)

    return checked_update
