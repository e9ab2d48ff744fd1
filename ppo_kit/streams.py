"""The terminal's side of a run: signals, and output that nobody reads any more."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

RARE_SIGNALS = ["SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK"]  # left alone if set, as by nohup


def note(text: str) -> None:
    """A line of its own, beside the progress bar."""
    tqdm.write(text, file=sys.stderr, nolock=True)


class Signals(contextlib.AbstractContextManager):
    """The first request to stop leaves the program from wherever it is. Later ones cannot cut its last save short."""

    def __init__(self, wait: bool = False) -> None:
        self.received, self.wait = 0, wait  # while it waits, a signal takes effect only in `leave_if_asked`

    def __enter__(self) -> "Signals":
        rare = [x for x in signal.Signals if x.name in RARE_SIGNALS and signal.getsignal(x) == signal.SIG_DFL]
        is_main = threading.current_thread() is threading.main_thread()
        self.before = {x: signal.signal(x, self.handle) for x in (signal.SIGINT, signal.SIGTERM, *rare) if is_main}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self.before.items():
            signal.signal(number, handler)

    def handle(self, number: int, _: object) -> None:
        is_first, self.received = not self.received, self.received or number
        if is_first and not self.wait:
            self.leave_if_asked()

    def leave_if_asked(self) -> None:
        if self.received:
            sys.exit(128 + self.received)


class Output:
    """A stream. When nobody reads it any more, as after `| head`, the run ends as it would on SIGTERM."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            print(text, end="", file=self.stream, flush=True)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
            signal.raise_signal(signal.SIGTERM)
        return len(text)


@contextlib.contextmanager
def guarded_output() -> Iterator[None]:
    out, err = Output(sys.stdout), Output(sys.stderr)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):  # type: ignore[type-var]
        yield
