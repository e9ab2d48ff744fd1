"""Start processes on chosen cores."""

import os
import subprocess
from itertools import pairwise
from typing import Any


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def share_cores(cores: list[int], workers: int) -> list[list[int]]:
    """Neighbouring cores for each worker, in shares that differ by at most one. Surplus workers double up."""
    edges = [len(cores) * worker // workers for worker in range(workers + 1)]
    return [cores[low : max(high, low + 1)] for low, high in pairwise(edges)]


def start_on(
    cores: list[int], command: list[str], env: dict[str, str] | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """Start `command` on `cores`, in a session of its own so that it gets only the signals that we pass on."""
    pin, ours = getattr(os, "sched_setaffinity", lambda pid, cores: None), usable_cores()
    # macOS has no affinity, so a share is a limit on threads. Elsewhere that would override the scripts' own choice.
    is_limited = not hasattr(os, "sched_setaffinity") and len(cores) < len(ours)
    env = os.environ | ({"OMP_NUM_THREADS": str(len(cores))} if is_limited else {}) | (env or {})
    pin(0, cores)  # the child inherits the mask, so it never runs an instruction elsewhere
    try:
        return subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, start_new_session=True, **options)
    finally:
        pin(0, ours)
