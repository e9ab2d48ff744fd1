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


def leaves_of(argument: Any) -> tuple[list[Any], int]:
    """The leaves of an argument that is no holder, and a hash of what a trace takes for granted about them."""
    leaves = tree_leaves(argument)
    return leaves, hash(tuple((x.shape, x.dtype) if isinstance(x, Tensor) else repr(x) for x in leaves))


def is_frozen(argument: Any) -> bool:
    return isinstance(argument, Tensor | None) or (isinstance(argument, tuple) and all(map(is_frozen, argument)))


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
        self.known: dict[int, tuple] = {}  # this round's arguments, by id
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
            if all(program.is_repeatable for program in self.programs.values()):
                self.check(run)
            else:
                self.is_new = True  # so the next round's first call is checked instead
            self.is_proven = True
        difference, self.difference, self.state, self.arguments = self.difference, None, None, ()
        self.known = {}
        if difference:
            self.start_over(f"it differs from eager in {difference} (does it read a Python value that changes?)")
        return not difference

    def prepare(self) -> Callable[[], Any] | None:
        """The compiled form of the last call, or None where that is to run eager."""
        if self.is_eager or self.difference:
            return None
        holders, leaves = [], []
        kinds: list[Any] = []
        for x in self.arguments:
            if type(x) is Tensor:  # this runs at every step and minibatch, so the usual cases come first
                leaves.append(x)
                kinds.append((x.shape, x.dtype))
            elif (known := self.known.get(id(x)) or self.look_at(x))[1] is None:
                holders.append(x)
            else:
                leaves += known[1]
                kinds.append(known[2])
        if self.state is None or not all(map(operator.is_, holders, self.state.holders)):
            self.state = State(holders)
            self.layout = hash(self.state.kinds)
        key = self.layout, *kinds
        if not (program := self.programs.get(key)):
            self.trace(key, self.state)
        elif not program.accepts(self.state):
            self.start_over("a flag that it reads in Python has changed")
        else:
            return functools.partial(program, leaves)
        return self.prepare()

    def look_at(self, argument: Any) -> tuple:
        """The argument; and unless it is a holder, its leaves and their kinds. A whole batch is looked at once."""
        found = (argument, None, None) if is_holder(argument) else (argument, *leaves_of(argument))
        if len(self.known) < 8 and (found[1] is None or is_frozen(argument)):
            self.known[id(argument)] = found
        return found

    def check(self, run: Callable[[], Any]) -> None:
        assert self.state
        self.is_new = False
        self.difference = compare(run, functools.partial(self.function, *self.arguments), self.state, self.tolerance)

    def trace(self, key: Any, state: State) -> None:
        try:
            if len(self.programs) == MAX_PROGRAMS:
                raise Untraceable("its arguments keep changing their sizes or plain values")
            self.programs[key] = Program(self.function, self.arguments, state, self.build, self.is_ours)
            self.is_new, self.is_proven = True, False
        except Untraceable as error:
            self.give_up(str(error))
        except c_backend.Unsupported as error:
            self.give_up(f"our compiler lacks {error}")
        except Exception as error:  # if the fault is in the function, running it will show where
            self.give_up(f"it did not compile: {error!r}")

    def build(self, flat: Callable[[], list[Tensor]], inputs: list[Tensor], written: list[int], trial: Any) -> Callable:
        with trial():
            if self.is_ours(inputs[0]):
                library = c_backend.build(flat, inputs, self.name, self.threads)
                if library.left_to_torch:
                    note(f"{self.name} is compiled, but for {', '.join(library.left_to_torch)}, which torch runs.")
                return library
            from ppo_kit.compiler import torch_backend  # which takes seconds

            return torch_backend.build(flat, inputs, written, self.compile, self.cudagraphs)

    def is_ours(self, x: Tensor) -> bool:
        return x.is_cpu and not self.cudagraphs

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
            gpu_rng = torch.cuda.is_initialized() and [torch.cuda.get_rng_state()]
            result = update(*arguments, **compiled)
            if all(ranks.gather(all([each.passes() for each in compiled.values()]))):
                return result
            before.restore()
            if gpu_rng:
                torch.cuda.set_rng_state(*gpu_rng)

    return checked_update
