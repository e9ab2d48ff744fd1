"""Check ppo_fast.py on a GPU against the CPU, then time it eager, compiled, as CUDA graphs, and with the
whole rollout in one.

    python benchmark/cuda_check.py

It needs neither MuJoCo nor anything newer than torch 2.7. `--device cpu` tries the check itself, without graphs.
"""

import argparse
import copy
import dataclasses
import json
import math
import sys
import tempfile
import warnings
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import ppo_fast as ppo
from benchmark.tables import table

MODES = {"eager": (False, False), "compiled": (True, False), "graphs": (True, True), "rollout": (True, True)}


def settings(device: str, mode: str, **flags: object) -> ppo.Args:
    compiled, graphs = MODES[mode]
    task = {"env_id": "benchmark.batched_task:SwingUp-v0", "env_kwargs": json.dumps({"device": device})}
    args = ppo.Args(cuda=device == "cuda", compile=compiled, cudagraphs=graphs, eval_episodes=0, save_model=False)
    args.capture_rollout, args.num_workers = mode == "rollout", 1
    return dataclasses.replace(args, **task | {"num_steps": 16, "num_minibatches": 4, "update_epochs": 5} | flags)  # type: ignore[arg-type]


def count_waits(agent: ppo.Agent, optimizer: ppo.FlatAdam, batch: ppo.Batch, args: ppo.Args) -> int:
    """How often an update waits for the GPU."""
    set_mode = torch.cuda.set_sync_debug_mode if batch.actions.is_cuda else lambda mode: None
    with warnings.catch_warnings(record=True, action="always") as caught:
        set_mode("warn")
        ppo.update(agent, optimizer, batch, args)
        set_mode("default")
    return sum("synchroniz" in str(warning.message) for warning in caught or [])


def check(device: str, mode: str) -> dict[str, bool]:
    """One minibatch is the whole batch here, so that the devices' different permutations do not matter."""
    small = {"num_envs": 64, "num_minibatches": 1, "target_kl": 0.05}
    plain, args = settings("cpu", "eager", **small), settings(device, mode, **small)
    ppo.seed_everything(1)
    envs = ppo.make_envs(plain, 64)
    envs.reset(1)
    cpu_agent = ppo.Agent(envs.layout, envs.action_space, plain)
    agent = copy.deepcopy(cpu_agent).to(device)
    cpu_optimizer, optimizer = ppo.FlatAdam(cpu_agent, plain), ppo.FlatAdam(agent, args)
    rollout = ppo.collect_rollout(cpu_agent, envs, ppo.draw_noise(cpu_agent, 16, 64))
    cpu_batch = ppo.make_batch(cpu_agent, rollout, rollout.rewards, plain)
    moved = ppo.Rollout(*(x.to(device) for x in rollout))
    batch = ppo.make_batch(agent, moved, moved.rewards, args)

    def close(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
        return torch.allclose(ours.cpu(), theirs, atol=1e-4, rtol=1e-3)

    def frozen(batch: ppo.Batch, tag: str, expected: int) -> bool:
        before = optimizer.weights.clone()
        return ppo.update(agent, optimizer, batch, args)[tag] == expected and torch.equal(optimizer.weights, before)

    results = {"advantages match the CPU's": close(batch.advantages, cpu_batch.advantages)}
    with ppo.Workers(agent, ppo.make_envs(args, 64), args, seed=1) as workers:
        first = workers.collect_rollout(ppo.draw_noise(agent, 16, 64))  # the policy is built before the weights move
        ppo.update(cpu_agent, cpu_optimizer, cpu_batch, plain)
        ppo.update(agent, optimizer, batch, args)
        results["weights match the CPU's"] = close(optimizer.weights, cpu_optimizer.weights)
        noise = ppo.draw_noise(agent, 16, 64)
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("error")  # raises if a step waits for the device
        played = workers.collect_rollout(noise)
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    means = cpu_agent.actor(cpu_agent.actor_norm(played.obs.cpu()))
    results["the policy follows the weights"] = close(played.means, means)
    results["a rollout goes on from the last"] = close(played.obs[0], first.final_obs[-1].cpu())
    results["the noise is fresh"] = not torch.equal(*(played.actions - played.means)[:2])
    far, infinite = batch._replace(log_probs=batch.log_probs - 1), batch._replace(returns=batch.returns * math.inf)
    results["a KL over the target stops"] = frozen(far, "update/early_stopped", 1)
    results["an infinite gradient is rejected"] = frozen(infinite, "update/rejected_steps", 5)
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    results["a learning rate of 0 freezes"] = frozen(batch, "update/optimizer_steps", 5)
    waits = [
        count_waits(agent, optimizer, batch, dataclasses.replace(args, target_kl=None, update_epochs=n)) for n in (2, 6)
    ]
    results["without a target, no minibatch is waited for"] = waits[0] == waits[1]
    return results


def steps_per_second(device: str, mode: str, num_envs: int, updates: int) -> float:
    """The whole training loop, after five updates of warm-up."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with tempfile.TemporaryDirectory() as folder:
        ppo.train(
            settings(device, mode, num_envs=num_envs, total_timesteps=(5 + updates) * 16 * num_envs, run_dir=folder)
        )
        first, *_, last = EventAccumulator(folder).Reload().Scalars("charts/SPS")[4:]
    return (last.step - first.step) / (last.wall_time - first.wall_time)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--modes", nargs="+", choices=MODES, help="default: all that the device has")
    parser.add_argument("--num-envs", type=int, default=4096, help="for the timing (default: 4096)")
    parser.add_argument("--updates", type=int, default=50, help="timed updates in each mode (default: 50)")
    args = parser.parse_args(argv)
    modes = args.modes or list(MODES)[: None if args.device == "cuda" else 2]
    if (
        args.device == "cuda"
        and not torch.cuda.is_available()
        or args.device == "cpu"
        and {"graphs", "rollout"} & set(modes)
    ):
        parser.error("this needs a GPU. `--device cpu` tries the check itself, without graphs")
    if args.updates < 1 or args.num_envs < 1:
        parser.error("--updates and --num-envs must be 1 or more")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*eager")  # falling back would pass the checks and prove nothing
        checks = [check(args.device, mode) for mode in modes]
        rates = [steps_per_second(args.device, mode, args.num_envs, args.updates) for mode in modes]
    rows = [[name, *("ok" if each[name] else "FAILED" for each in checks)] for name in checks[0]]
    rows.append(["steps/s", *(f"{rate:,.0f} ({rate / rates[0]:.1f}x)" for rate in rates)])
    hardware = torch.cuda.get_device_name() if args.device == "cuda" else "CPU"
    print(table([f"{hardware}, torch {torch.__version__}", *modes], rows))
    return int(not all(all(each.values()) for each in checks))


if __name__ == "__main__":
    sys.exit(main())
