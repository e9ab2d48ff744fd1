"""Start a trainer in a process of its own, follow its TensorBoard file, and stop it once enough is known."""

import atexit
import contextlib
import functools
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from ppo_kit.cores import start_on, usable_cores
from ppo_kit.sweep.events import EVENT_FILES

ROOT = Path(__file__).resolve().parents[1]
RELEASE = "c3e5a18"  # the last one


@functools.cache
def released_tree() -> Path:
    """The project as it was at RELEASE, from this checkout's history. A script there imports the packages beside it."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        raise TrainerFailed(archive.stderr.decode())
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return Path(folder)


class TrainerFailed(Exception):
    """The trainer ended with an error. The message is the end of its output."""


@dataclass
class Trace:
    run_dir: Path
    updates: dict[int, float] = field(default_factory=dict)  # env steps -> seconds from the start of the process
    returns: dict[int, float] = field(default_factory=dict)  # env steps -> mean return of the episodes that ended
    learning: list[float] = field(default_factory=list)  # our scripts' time/update
    peak_mb: float = 0.0  # of the largest process
    total_mb: float = 0.0  # the sum of all processes' peaks, which counts shared pages again for each


def steady_rate(updates: dict[int, float]) -> tuple[float, float]:
    """Steps/s and the seconds that they cover. Warm-up lasts to the first update that ends 0.5 s after the first."""
    first = min(updates.values(), default=0.0)
    steady = [(step, seconds) for step, seconds in updates.items() if seconds >= first + 0.5]
    if len(steady) < 2:
        return 0.0, 0.0
    (first_step, start), (last_step, end) = steady[0], steady[-1]
    return (last_step - first_step) / (end - start), end - start


def peak_mb(process: psutil.Process) -> float:
    """Linux's high-water mark of resident memory; elsewhere, the present value."""
    with contextlib.suppress(psutil.Error, OSError):
        if mark := psutil.LINUX and re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            return int(mark[1]) / 1024
        return process.memory_info().rss / 2**20
    return 0.0


def stop(process: subprocess.Popen[bytes]) -> list[float]:
    """End the process and its descendants, and return the peak memory of each."""
    if process.poll() is not None:
        return [0.0]
    parent = psutil.Process(process.pid)
    family = [parent, *parent.children(recursive=True)]
    peaks = list(map(peak_mb, family))
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(3)
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
    return peaks


class Trainer(contextlib.ExitStack):
    """`command`, in an empty folder, until this is closed. It must log to ./run."""

    def __init__(self, command: list[str], cores: list[int] | None = None, env: dict[str, str] | None = None) -> None:
        super().__init__()
        env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))} | (env or {})
        folder = self.enter_context(tempfile.TemporaryDirectory())
        self.log = self.enter_context(Path(folder, "log.txt").open("w+", errors="replace"))
        self.trace, self.started = Trace(Path(folder, "run")), time.time()  # a pause moves the start
        self.loader: LegacyEventFileLoader | None = None
        self.process = start_on(
            cores or usable_cores(), command, env, cwd=folder, stdout=self.log, stderr=subprocess.STDOUT
        )
        self.callback(self.stop)

    def stop(self) -> None:
        peaks = stop(self.process)
        self.trace.peak_mb, self.trace.total_mb = max(peaks), sum(peaks)

    def read(self, time_limit: float = math.inf) -> None:
        """Bring `trace` up to date."""
        if not self.loader and (path := next(self.trace.run_dir.glob(EVENT_FILES), None)):
            self.loader = LegacyEventFileLoader(str(path))
        for event in self.loader.Load() if self.loader else []:
            for value in event.summary.value:
                self.trace.learning += [value.simple_value] * (value.tag == "time/update")
                if value.tag.startswith("charts/") and event.wall_time - self.started <= time_limit:
                    self.trace.updates.setdefault(event.step, event.wall_time - self.started)
                    if value.tag == "charts/episodic_return":
                        self.trace.returns[event.step] = value.simple_value

    def check(self) -> None:
        if status := self.process.poll():
            self.log.seek(0)
            raise TrainerFailed("\n".join(self.log.read().splitlines()[-15:]) or f"exit status {status}")

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """It and its workers stand still, and so does its clock."""
        self.check()
        family = [parent := psutil.Process(self.process.pid), *parent.children(recursive=True)]
        with contextlib.ExitStack() as stack:
            for member in family:
                member.suspend()
                stack.callback(member.resume)
            since = time.time()
            self.read()
            yield
            self.started += time.time() - since


def watch(
    command: list[str],
    enough: Callable[[Trace], object],
    time_limit: float,
    cores: list[int] | None = None,
    env: dict[str, str] | None = None,
) -> Trace:
    """Run `command` until `enough(trace)`, the time limit or its end."""
    with Trainer(command, cores, env) as trainer:
        while True:
            time.sleep(0.2)
            status = trainer.process.poll()
            trainer.read(time_limit)
            if enough(trainer.trace) or status == 0 or time.time() - trainer.started > time_limit:
                return trainer.trace
            trainer.check()


def in_turns(starts: list[Callable[[], Trainer]], seconds: float, between: Callable[[], object] = tuple) -> list[Trace]:
    """Run the trainers by turns of half a second, until each has had `seconds` after its warm-up.

    The speed of shared cores swings by a third within seconds, and this way it touches all alike.
    """
    with contextlib.ExitStack() as stack:
        trainers, pauses = [], []
        for start in starts:
            trainers.append(trainer := stack.enter_context(start()))
            while len(trainer.trace.updates) < 5:  # it has compiled, and has all the rollouts that it reuses
                time.sleep(0.2)
                trainer.check()
                trainer.read()
            pauses.append(stack.enter_context(contextlib.ExitStack()))
            pauses[-1].enter_context(trainer.paused())
            trainer.trace.updates, trainer.trace.learning = {}, []
        while min(steady_rate(each.trace.updates)[1] for each in trainers) < seconds:
            for trainer, pause in zip(trainers, pauses, strict=True):
                pause.close()
                time.sleep(0.5)
                pause.enter_context(trainer.paused())
            between()
    return [each.trace for each in trainers]


def exit_with(main: Callable[[], int]) -> None:
    """Run a benchmark so that Ctrl-C or SIGTERM unwinds it, which stops the trainer being watched."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _frame: sys.exit(128 + received))
    sys.exit(main())
