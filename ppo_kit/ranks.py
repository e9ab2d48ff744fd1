"""torchrun: several processes learn as one. With a single process, all of this does nothing."""

import contextlib
import datetime
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ppo_kit import env_state
from ppo_kit.errors import KitError
from ppo_kit.streams import Signals

PATIENCE = datetime.timedelta(days=1)  # the others wait while rank 0 evaluates; a dead rank is torchrun's to notice


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


@contextlib.contextmanager
def join(device: torch.device) -> Iterator[None]:
    """torchrun describes the job in the environment."""
    with contextlib.ExitStack() as stack:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            if device.type == "cuda":
                local_rank = int(os.environ.get("LOCAL_RANK", 0))
                if max(local_rank + 1, int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > torch.cuda.device_count():
                    raise KitError("There are more ranks than GPUs here. Lower --nproc-per-node, or add --no-cuda.")
                torch.cuda.set_device(local_rank)
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
            stack.callback(dist.destroy_process_group)
        yield


@torch.no_grad()
def average(tensors: Sequence[Tensor]) -> None:
    """Replace each by its mean over the ranks: the same to the last bit, so that all decide alike from it."""
    flat = torch.cat([x.flatten() for x in tensors])
    if world_size() <= 4 and flat.is_cpu:  # among a few, gloo gathers in half the time that it takes to reduce
        dist.all_gather(parts := [torch.empty_like(flat) for _ in range(world_size())], flat)
        flat = torch.stack(parts).mean(0)
    else:
        dist.all_reduce(flat.div_(world_size()))
    parts = [part.view_as(x) for part, x in zip(flat.split([x.numel() for x in tensors]), tensors, strict=True)]
    torch._foreach_copy_(list(tensors), parts)


def gather(value: Any) -> list[Any]:
    """Every rank's value, rank 0's first."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def stop_together(signals: Signals) -> None:
    """Ranks must stop together or wait for one another for ever, so they stop only where they compare notes."""
    if number := max(gather(signals.received)):
        signals.received = number
        signals.leave_if_asked()


def follow_rank_0(attended: Any, script: Any) -> None:
    """Start every rank from rank 0's state, which only it need be able to read, with random numbers of its own."""
    if world_size() == 1:
        return
    run, names = attended.run, ("global_step", "num_updates", "last_move", "env_state", "finished")
    counters, parts = {name: getattr(run, name) for name in names}, {k: x.state_dict() for k, x in run.parts.items()}
    try:
        counters, parts = gather((counters, tree_map_only(Tensor, Tensor.cpu, parts)))[0]
    except RuntimeError as error:
        raise KitError(f"Another rank stopped before training: see its message. ({error})") from None
    vars(run).update(counters)
    for name, part in run.parts.items():
        part.load_state_dict(parts[name])
    env_state.load(attended.envs, run.env_state)
    script.seed_everything(script.derive_seed(run.args.seed, 3, run.num_updates, rank()))


class Follower:
    """The run as the other ranks see it: they count along, while rank 0 logs, evaluates and saves."""

    finished = True  # so there is no closing evaluation to make

    def __init__(self, run: Any, signals: Signals) -> None:
        self.run, self.signals = run, signals
        self.summary: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.run, name)

    @property
    def has_budget(self) -> bool:
        return not self.run.finished and self.run.has_budget

    def is_due(self, interval: int) -> bool:
        return False

    def end_rollout(self, rollout: Any) -> Any:
        stop_together(self.signals)
        return self.run.end_rollout(rollout)

    def end_update(self, move: Any, metrics: dict[str, float]) -> None:
        run = self.run
        run.global_step, run.num_updates, run.last_move = (
            run.global_step + run.args.batch_size,
            run.num_updates + 1,
            move,
        )
