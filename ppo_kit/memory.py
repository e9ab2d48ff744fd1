"""Refuses sizes that cannot fit in memory, before they are allocated."""

import contextlib
import itertools
import math
import os
from pathlib import Path
from typing import Any

import torch

from ppo_kit.errors import KitError


def capacity(on_gpu: bool) -> float:
    """Bytes: the machine's, or its container's."""
    if on_gpu:
        return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError):  # on Windows
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # no such controller, or a limit of "max"
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def needs(args: Any, obs_size: int) -> dict[str, int]:
    """The least numbers that training holds at once, by the flags that set them."""
    samples = args.batch_size * args.num_rollouts // int(os.environ.get("WORLD_SIZE", 1))
    widths, disc = args.hidden_sizes, getattr(args, "disc_hidden_sizes", ())
    weights = [sum(a * b for a, b in itertools.pairwise([obs_size, *sizes])) for sizes in (widths, disc)]
    found = {
        "--hidden-sizes": 2 * 8 * weights[0],  # of two networks: weights, gradients, moments and their snapshots
        "--num-envs x --num-steps x --reuse": samples * (5 * obs_size + 3 * max(widths, default=0) + 16),
    }
    if hasattr(args, "disc_batch_size"):
        found["--disc-hidden-sizes"] = 8 * weights[1]
        found["--disc-batch-size"] = args.disc_batch_size * (4 * sum(disc) + 2 * args.disc_steps * args.disc_frames)
    return found


def check(args: Any, obs_size: int = 1, on_gpu: bool = False) -> None:
    found, limit = needs(args, obs_size), capacity(on_gpu)
    if not args.evaluate and (total := 4 * sum(found.values())) > limit:
        raise KitError(
            f"This run would take at least {total / 1e9:,.0f} GB of memory, and there are {limit / 1e9:,.0f}. "
            f"Most of it is for {max(found, key=found.__getitem__)}."
        )
