"""Find the cores and GPUs that we may use, and start processes on chosen cores."""

import contextlib
import math
import os
import random
import subprocess
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def cpu_quota(root: Path = Path("/")) -> float:
    """The cores' worth of time that our cgroup and those above it allow, as `docker run --cpus` sets it."""
    quotas = [math.inf]
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # version 1, or 2
            for folder in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
                with contextlib.suppress(OSError, ValueError):  # no such controller, or a quota of "max"
                    texts = [(root / "sys/fs/cgroup" / controllers / folder / name).read_text() for name in files]
                    quota, period = map(int, " ".join(texts).split())
                    quotas.append(quota / period if quota > 0 else math.inf)
    return min(quotas)


def allotted_cores() -> list[int]:
    """As many usable cores as the quota pays for, from a random place lest every container on a host take the first."""
    cores = usable_cores()
    count = math.ceil(min(cpu_quota(), len(cores)))
    first = count * random.randrange(len(cores) // count)
    return cores[first : first + count]


def visible_gpus() -> list[str]:
    """Their names for CUDA_VISIBLE_DEVICES. Where that is set, CUDA reads it up to the first -1."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return list(takewhile(lambda name: name and not name.startswith("-"), map(str.strip, chosen.split(","))))
    try:
        command = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=60).split()
    except (OSError, subprocess.SubprocessError):
        return []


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


def count_cores() -> int:
    """This process's share of the cores that it may use, among the ranks on its machine."""
    return max(1, math.ceil(min(len(usable_cores()), cpu_quota())) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def count_threads() -> int:
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(limit)) if limit.isdigit() else count_cores()
