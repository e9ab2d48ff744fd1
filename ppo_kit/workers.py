"""Training's envs for ppo_fast.py: this rank's share of them, spread over worker processes."""

import contextlib
import copy
import dataclasses
import gc
import itertools
import json
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from tqdm import TMonitor

from ppo_kit import env_state, ranks, registry
from ppo_kit.cores import count_cores, count_threads, usable_cores
from ppo_kit.errors import KitError
from ppo_kit.player import Player, weights_of
from ppo_kit.processes import Process
from ppo_kit.script import Script
from ppo_kit.simulators import batched
from ppo_kit.streams import note


def needs_threads(args: Any) -> bool:
    """A fork has none of its parent's threads, and an env that counts on one would wait for ever."""
    is_stock = str(getattr(gym.registry.get(args.env_id), "entry_point", "")).startswith("gymnasium.")
    threads = [x for x in threading.enumerate() if not isinstance(x, TMonitor)]
    return len(threads) > 1 and not (is_stock and not json.loads(args.env_wrappers))


def can_fork(args: Any) -> bool:
    is_plain = sys.platform == "linux" and args.env_backend == "gymnasium"
    return is_plain and not torch.cuda.is_initialized() and not needs_threads(args)


def count_workers(args: Any, device: torch.device, forks: bool) -> int:
    """The processes that step envs, this one included. Batched envs use the cores in their own way."""
    if args.num_workers:
        return args.num_workers
    if args.env_backend != "gymnasium":
        return count_cores() if args.env_backend == "maniskill" and device.type == "cpu" else 1
    if registry.find_spec(args.env_id).vector_entry_point and not json.loads(args.env_wrappers):
        return 1
    if sys.platform == "linux" and not forks and count_cores() > 1:
        note(
            "This program has threads or has used CUDA, so it cannot fork workers. --num-workers N spawns them instead."
        )
        return 1
    return count_cores()


@contextlib.contextmanager
def start(names: dict[str, Any], args: Any) -> Iterator[tuple[Any, torch.device]]:
    """Workers are forked before the env's module is imported: a fork would break a thread or a connection of its."""
    script, forks = Script(names), can_fork(args)
    with contextlib.ExitStack() as stack:
        gc.freeze()  # or each full collection would walk all of torch, and copy its pages into the workers
        stack.callback(gc.unfreeze)
        spare = min(args.num_workers or count_cores(), args.num_envs) - 1 if forks and not args.check else 0
        processes = [stack.enter_context(Process("fork")) for _ in range(spare)]
        device = script.set_up_torch(args)
        torch.set_num_threads(min(torch.get_num_threads(), count_threads()))
        stack.enter_context(ranks.join(device))
        num_envs, left_over = divmod(args.num_envs, ranks.world_size())
        if left_over:
            raise KitError(
                f"--num-envs {args.num_envs} will not do: it must be a multiple of the {ranks.world_size()} ranks."
            )
        if 2 * args.num_minibatches > num_envs * args.num_steps * args.num_rollouts:
            raise KitError(f"--num-minibatches {args.num_minibatches} is more than half of a rank's samples.")

        count = min(count_workers(args, device, forks), num_envs)
        while len(processes) >= count:
            processes.pop().close()
        if args.batch_envs and args.env_backend == "gymnasium" and batched.can_serve(script, args):
            print(
                f"Training on batched_mujoco's {args.env_id} (--no-batch-envs for Gymnasium's, which evaluation plays)"
            )
            args = dataclasses.replace(args, env_backend="batched")
        shares = [len(share) for share in torch.arange(num_envs).tensor_split(count)]
        envs = stack.enter_context(contextlib.closing(script.make_envs(args, shares[0])))
        batched.stop_profiler()
        try:
            yield Workers(script, args, envs, shares, processes, stack) if count > 1 else envs, device
        finally:
            for process in processes:  # all at once, and not as each is waited for
                process.ask_to_stop()


class Collector:
    """Stands for `collect_rollout`. The policy is compiled, and goes to where the envs are."""

    def __init__(self, collect: Callable, capture: bool = False, **options: bool) -> None:
        self.collect, self.options = collect, options | dict(capture=capture)
        self.player: Player | None = None

    def __call__(self, agent: Any, envs: Any, noise: Tensor, cut: Tensor | None = None) -> Any:
        is_shared = type(envs) is Workers
        device = torch.device("cpu") if is_shared else envs.obs.device
        policy = agent if device == noise.device else copy.deepcopy(agent).to(device)
        if not self.player:
            if self.options["capture"] and device.type == "cpu":
                note("--capture-rollout is off: it needs a torch env on the GPU, and one worker.")
            self.options |= dict(capture=False, cudagraphs=False) if device.type == "cpu" else {}
            self.player = Player(self.collect, type(agent), threads=1 if is_shared else count_threads(), **self.options)
        if is_shared:
            rollout = envs.collect(self.player, self.options, policy, noise.to(device), cut)
        else:
            rollout = self.player(policy, envs, noise.to(device), cut)
        return tree_map_only(Tensor, lambda x: x.to(noise.device), rollout)


class Workers:
    """The first share of the envs is here, and the others in worker processes. Each plays a whole rollout with its own
    copy of the policy, because meeting at every step would cost all that it gains."""

    REFUSAL = "Workers build their own envs, so a change to `envs` belongs in `make_envs`. Or add --num-workers 1."

    def __init__(
        self,
        script: Any,
        args: Any,
        share: Any,
        shares: list[int],
        processes: list[Process],
        stack: contextlib.ExitStack,
    ) -> None:
        vars(self).update(script=script, args=args, share=share, shares=shares, processes=processes, stack=stack)
        vars(self).update(layout=share.layout, action_space=share.action_space, num_envs=sum(shares))
        vars(self).update(log={}, seed=None, cores=None, sent={})

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("__") else KitError(self.REFUSAL)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("log", "seed", "cores"):
            raise KitError(self.REFUSAL)
        vars(self)[name] = value

    def reset(self, seed: int) -> None:
        self.share.reset(seed)
        self.seed: int | None = seed  # the others get it with their next noise

    def start(self, options: dict[str, bool], policy: Any) -> None:
        if (folder := str(Path(self.script.__file__).parent)) not in sys.path:
            sys.path.append(folder)  # a spawned worker imports the script by name, also one that was loaded by its path
        while len(self.processes) < len(self.shares) - 1:
            self.processes.append(self.stack.enter_context(Process("spawn")))
        functions = {name: getattr(self.script, name) for name in ("make_envs", "collect_rollout", "seed_everything")}
        specs = {name: spec for name, spec in gym.registry.items() if name == self.args.env_id}
        state = getattr(self.share, "loaded_state", {})
        for process, share, seed in zip(self.processes, self.shares[1:], self.seeds(), strict=True):
            job = Job(functions, specs if process.is_spawned else {}, self.args, policy, options, share, seed, state)
            process.send(cloudpickle.dumps(job))
        # Linux wakes a process on the core of the one that wrote to it, and there they would take turns.
        self.cores = usable_cores() if sys.platform == "linux" and len(self.shares) == len(usable_cores()) else []
        for process, core in zip(self.processes, self.cores[1:], strict=False):
            os.sched_setaffinity(process.process.pid, [core])

    def seeds(self) -> list[Any]:
        return [None if self.seed is None else self.seed + first for first in itertools.accumulate(self.shares[:-1])]

    def collect(self, player: Player, options: dict[str, bool], policy: Any, noise: Tensor, cut: Tensor | None) -> Any:
        if self.cores is None:
            self.start(options, policy)
        noises = [x.contiguous() for x in noise.split(self.shares, dim=1)]
        cuts: Any = [None] * len(self.shares) if cut is None else cut.split(self.shares)
        weights, seeds, self.seed = [x.numpy() for x in weights_of(policy)], self.seeds(), None
        news = changed_globals(self.script.make_envs.__globals__, self.sent)
        with self.on_one_core():
            for process, seed, theirs, their_cut in zip(self.processes, seeds, noises[1:], cuts[1:], strict=True):
                process.send((seed, theirs.numpy(), their_cut if cut is None else their_cut.numpy(), weights, news))
            columns, spec = tree_flatten(player(policy, self.share, noises[0], cuts[0]))
            parts, logs = [columns], [self.share.log]
            for process in self.processes:
                columns, log, example = process.receive()
                compare(policy, *example)
                parts.append([torch.from_numpy(x) for x in columns])
                logs.append(log)
        keys = dict.fromkeys(key for log in logs for key in log)
        self.log = {key: np.concatenate([log.get(key, []) for log in logs]) for key in keys}
        self.share.log.clear()
        return tree_unflatten([torch.cat(xs, dim=1) for xs in zip(*parts, strict=True)], spec)

    @contextlib.contextmanager
    def on_one_core(self) -> Iterator[None]:
        """The other cores are the workers' during a rollout."""
        with contextlib.ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
            if self.cores:
                stack.callback(os.sched_setaffinity, 0, self.cores)
                os.sched_setaffinity(0, self.cores[:1])
            yield


def changed_globals(names: dict[str, Any], sent: dict[str, bytes]) -> dict[str, bytes]:
    """Those of the script that are plain data, and differ from `sent`, which is brought up to date. An edit may anneal
    one that a rollout reads."""

    def is_plain(x: Any) -> bool:
        if type(x) is Tensor:
            return x.is_cpu and not x.requires_grad
        return isinstance(x, int | float | str | None | np.ndarray | np.generic)

    kinds = int, float, str, list, tuple, dict, np.ndarray, np.generic, Tensor, type(None)
    found = {name: x for name, x in names.items() if isinstance(x, kinds) and not name.startswith("__")}
    pickled = {name: cloudpickle.dumps(x) for name, x in found.items() if all(map(is_plain, tree_leaves(x)))}
    news = dict(pickled.items() - sent.items())
    sent |= news
    return news


@torch.no_grad()
def probe(agent: Any, inputs: Any) -> tuple[Any, list[np.ndarray]]:
    """Inputs of `sample` and its outputs, as arrays. If it draws random numbers, they are always the same."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        outputs = [x.numpy(force=True) for x in tree_leaves(agent.sample(*inputs))]
    return tree_map_only(Tensor, lambda x: x.numpy(force=True), inputs), outputs


def compare(agent: Any, inputs: Any, outputs: list[np.ndarray]) -> None:
    """A worker's copy of the policy gets its weights and buffers, and none of its other attributes."""
    _, ours = probe(agent, tree_map_only(np.ndarray, torch.from_numpy, inputs))
    if not all(
        np.allclose(x, y, rtol=0, atol=1e-5 * np.nan_to_num(np.abs(x * 1.0)).max(), equal_nan=True)
        for x, y in zip(ours, outputs, strict=True)
    ):
        raise KitError(
            "`Agent.sample` reads a value that has changed, which the workers' copies of the policy cannot see. "
            "Keep it in a buffer of the agent, or add --num-workers 1."
        )


@dataclasses.dataclass
class Job:
    """A worker's life: noise and weights in, a whole rollout out."""

    functions: dict[str, Callable]  # of the script
    specs: dict[str, Any]  # a spawned worker lacks what a notebook has registered
    args: Any
    agent: Any
    options: dict[str, Any]
    num_envs: int
    seed: int
    env_state: dict[str, Any]

    def __call__(self, pipe: Any) -> None:
        script = Script(self.functions)
        gym.registry.update(self.specs | gym.registry)
        torch.set_num_threads(1)
        script.seed_everything(self.seed)
        with contextlib.closing(script.make_envs(self.args, self.num_envs)) as envs:
            batched.stop_profiler()
            env_state.load(envs, self.env_state)
            player = Player(script.collect_rollout, type(self.agent), **self.options)
            while (request := pipe.recv()) is not None:
                seed, noise, cut, weights, news = request
                script.make_envs.__globals__.update({name: pickle.loads(x) for name, x in news.items()})
                if seed is not None:
                    envs.reset(seed)
                torch._foreach_copy_(weights_of(self.agent), [torch.from_numpy(x) for x in weights])
                rollout = player(
                    self.agent, envs, torch.from_numpy(noise), cut if cut is None else torch.from_numpy(cut)
                )
                columns = [x.numpy(force=True) for x in tree_leaves(rollout)]
                pipe.send((columns, dict(envs.log), probe(self.agent, player.inputs)))
                envs.log.clear()
