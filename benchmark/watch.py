"""Start a trainer in a process of its own, follow its TensorBoard file, and stop it once enough is known."""

import atexit
import contextlib
import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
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


def watch(
    command: list[str],
    enough: Callable[[Trace], object],
    time_limit: float,
    cores: list[int] | None = None,
    env: dict[str, str] | None = None,
) -> Trace:
    """Run `command` in an empty folder until `enough(trace)`, the time limit or its end. It must log to ./run."""
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))} | (env or {})
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log.txt").open("w+", errors="replace") as log:
        trace, loader, started = Trace(Path(folder, "run")), None, time.time()
        process = start_on(cores or usable_cores(), command, env, cwd=folder, stdout=log, stderr=subprocess.STDOUT)
        try:
            while True:
                time.sleep(0.2)
                status = process.poll()
                if not loader and (path := next(trace.run_dir.glob(EVENT_FILES), None)):
                    loader = LegacyEventFileLoader(str(path))
                for event in loader.Load() if loader else []:
                    for value in event.summary.value:
                        trace.learning += [value.simple_value] * (value.tag == "time/update")
                        if value.tag.startswith("charts/") and event.wall_time - started <= time_limit:
                            trace.updates.setdefault(event.step, event.wall_time - started)
                            if value.tag == "charts/episodic_return":
                                trace.returns[event.step] = value.simple_value
                if enough(trace) or status == 0 or time.time() - started > time_limit:
                    return trace
                if status is not None:
                    log.seek(0)
                    raise TrainerFailed("\n".join(log.read().splitlines()[-15:]) or f"exit status {status}")
        finally:
            peaks = stop(process)
            trace.peak_mb, trace.total_mb = max(peaks), sum(peaks)


def exit_with(main: Callable[[], int]) -> None:
    """Run a benchmark so that Ctrl-C or SIGTERM unwinds it, which stops the trainer being watched."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _frame: sys.exit(128 + received))
    sys.exit(main())
