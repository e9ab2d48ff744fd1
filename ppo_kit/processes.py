"""A worker process that cannot hang its trainer, and cannot outlive it."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import cloudpickle
import gymnasium as gym

from ppo_kit.errors import KitError


def serve(pipe: Any, trainer: int) -> None:
    """Run the function that the trainer sends, if it sends one.

    A worker leads a process group, so that the terminal's signals pass it by and its env's children end with it.
    """

    def follow_trainer() -> None:
        while os.getppid() == trainer and (parent := multiprocessing.parent_process()) and parent.is_alive():
            time.sleep(0.2)
        os.killpg(0, signal.SIGKILL) if sys.platform != "win32" else os._exit(1)

    if sys.platform != "win32":
        os.setpgid(0, 0)
        os.set_inheritable(pipe.fileno(), False)  # the pipe must break when we die, whatever our children do
        os.register_at_fork(after_in_child=pipe.close)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=follow_trainer, daemon=True).start()
    try:
        if job := pipe.recv():
            cloudpickle.loads(job)(pipe)
    except KeyboardInterrupt:
        pass
    except gym.error.Error as error:
        sys.exit(f"error: {error}")


class Process(contextlib.AbstractContextManager):
    """Runs `serve`. No wait for it outlasts its life."""

    def __init__(self, method: str) -> None:
        context: Any = multiprocessing.get_context(method)
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, os.getpid()))
        self.is_busy, self.is_spawned, self.deadline = False, method == "spawn", 0.0
        self.process.start()
        theirs.close()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            raise KitError(
                "An env worker died: its traceback is above, unless it crashed or was killed (out of memory?). "
                "--num-workers 1 steps all envs in this process."
            ) from None

    def send(self, message: Any) -> None:
        self.is_busy = True
        with self.watching():
            self.pipe.send(message)

    def receive(self) -> Any:
        with self.watching():
            while not self.pipe.poll(0.5):
                if not self.process.is_alive():
                    raise EOFError
            message, self.is_busy = self.pipe.recv(), False
        return message

    def ask_to_stop(self) -> None:
        if not self.deadline:
            self.deadline = time.monotonic() + 5
            with contextlib.suppress(OSError):
                if self.is_busy and self.process.is_alive():
                    os.kill(self.process.pid, signal.SIGINT)
                else:
                    self.pipe.send(None)

    def close(self) -> None:
        """Let it close its envs, then end whatever is left."""
        if not self.pipe.closed:
            self.ask_to_stop()
            while self.process.is_alive() and time.monotonic() < self.deadline:  # `join` waits for its children too
                time.sleep(0.005)
            with contextlib.suppress(OSError, AttributeError):  # the group is empty, or this is Windows
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()
            self.process.join()
            self.pipe.close()

    def __exit__(self, *_: object) -> None:
        self.close()
