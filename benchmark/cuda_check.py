"""Check ppo_fast.py on a GPU against the CPU, then time it eager, compiled, as CUDA graphs, and with the
whole rollout in one. Then train, resume, evaluate and export with every script and example edit.

    python benchmark/cuda_check.py

It needs `patch`, but no MuJoCo. `--device cpu` tries the check itself, without graphs.
"""

import argparse
import contextlib
import copy
import dataclasses
import functools
import io
import json
import math
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import ppo_fast as ppo
from benchmark import cuda_runs
from ppo_kit.sweep.tables import table

MODES = {"eager": (False, False), "compiled": (True, False), "graphs": (True, True), "rollout": (True, True)}


def settings(device: str, mode: str, **flags: object) -> ppo.Args:
    compiled, graphs = MODES[mode]
    task = {"env_id": "benchmark.batched_task:SwingUp-v0", "env_kwargs": json.dumps({"device": device})}
    args = ppo.Args(cuda=device == "cuda", compile=compiled, cudagraphs=graphs, eval_episodes=0, save_model=False)
    args.capture_rollout, args.num_workers = mode == "rollout", 1
    return dataclasses.replace(args, **task | {"num_steps": 16, "num_minibatches": 4, "update_epochs": 5} | flags)  # type: ignore[arg-type]


def count_waits(function: Callable[[], object], device: str) -> int:
    """How often it waits for the GPU."""
    set_mode = torch.cuda.set_sync_debug_mode if device == "cuda" else lambda mode: None
    with warnings.catch_warnings(record=True, action="always") as caught:
        set_mode("warn")
        function()
        set_mode("default")
    return sum("synchroniz" in str(warning.message) for warning in caught or [])


def close(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return torch.allclose(ours.cpu(), theirs.cpu(), atol=1e-4, rtol=1e-3)


def weights_of(agent: ppo.Agent) -> torch.Tensor:
    return torch.nn.utils.parameters_to_vector(agent.parameters()).detach()


def check(device: str, mode: str) -> dict[str, bool]:
    """One minibatch is the whole batch here, so that the devices' different permutations do not matter."""
    small = {"num_envs": 64, "num_minibatches": 1, "target_kl": 0.05}
    plain, args = settings("cpu", "eager", **small), settings(device, mode, **small)
    with ppo.start_envs(args) as (envs, _):
        cpu_agent = ppo.Agent(envs.layout, envs.action_space, plain)
        agent = copy.deepcopy(cpu_agent).to(device)
        collector, _, update = ppo.speed_up(agent, args)
        collect = functools.partial(collector, agent, envs)
        cpu_optimizer = torch.optim.Adam(ppo.parameter_groups(cpu_agent), args.learning_rate, eps=1e-5, fused=True)
        optimizer = ppo.kit.adam.Adam(ppo.parameter_groups(agent), lr=args.learning_rate, eps=1e-5)
        envs.reset(1)
        *_, first = [collect(ppo.draw_noise(agent, 16, 64)) for _ in range(2)]  # built before the weights move
        batch = ppo.make_batch(agent, [first], args)
        cpu_batch = ppo.make_batch(cpu_agent, [ppo.Rollout(*(x.cpu() for x in first))], plain)
        results = {"advantages match the CPU's": close(batch.advantages, cpu_batch.advantages)}
        ppo.update(cpu_agent, cpu_optimizer, cpu_batch, plain)
        update(agent, optimizer, batch, args)
        results["weights match the CPU's"] = close(weights_of(agent), weights_of(cpu_agent))
        played = collect(noise := ppo.draw_noise(agent, 16, 64))
        _, actions, _ = cpu_agent.sample(played.obs.flatten(0, 1).cpu(), noise.flatten(0, 1).cpu())
        results["the policy follows the weights and the noise"] = close(played.actions.flatten(0, 1), actions)
        results["a rollout goes on from the last"] = close(played.obs[0], first.final_obs[-1])
        lengths = (16, 16) if mode == "rollout" else (4, 16)  # a recording has one length
        waits = [count_waits(functools.partial(collect, noise[:length]), device) for length in lengths]
        results["no step of a rollout is waited for"] = waits[0] == waits[1]

    def is_frozen(batch: ppo.Batch, tag: str, expected: int) -> bool:
        before, (measured, _) = weights_of(agent), update(agent, optimizer, batch, args)
        return ppo.update_metrics(measured, batch, optimizer, args)[tag] == expected and before.equal(weights_of(agent))

    far, infinite = batch._replace(log_probs=batch.log_probs - 1), batch._replace(returns=batch.returns * math.inf)
    results["a KL over the target stops"] = is_frozen(far, "update/early_stopped", 1)
    results["an infinite gradient is rejected"] = is_frozen(infinite, "update/rejected_steps", 5)
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    results["a learning rate of 0 freezes"] = is_frozen(batch, "update/optimizer_steps", 5)
    unstopped = dataclasses.replace(args, target_kl=None)
    update(agent, optimizer, batch, unstopped)
    longer = [dataclasses.replace(unstopped, update_epochs=epochs) for epochs in (5, 5, 9, 9)]
    waits = [count_waits(functools.partial(update, agent, optimizer, batch, each), device) for each in longer]
    results["without a target, no minibatch is waited for"] = waits[1] == waits[3]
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


def outcome(name: str, device: str) -> str:
    try:
        cuda_runs.run(name, device)
    except (Exception, SystemExit) as error:
        return f"FAILED: {error}"
    return "ok"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--modes", nargs="+", choices=MODES, help="default: all that the device has")
    parser.add_argument("--runs", nargs="*", choices=cuda_runs.RUNS, default=cuda_runs.RUNS, help="default: all")
    parser.add_argument("--num-envs", type=int, default=4096, help="for the timing (default: 4096)")
    parser.add_argument("--updates", type=int, default=50, help="timed updates in each mode (default: 50)")
    args = parser.parse_args(argv)
    modes = args.modes or list(MODES)[: None if args.device == "cuda" else 2]
    needs_gpu = args.device == "cuda" or {"graphs", "rollout"} & set(modes)
    if needs_gpu and not (args.device == "cuda" and torch.cuda.is_available()):
        parser.error("this needs a GPU. `--device cpu` tries the check itself, without graphs")
    if args.updates < 1 or args.num_envs < 1:
        parser.error("--updates and --num-envs must be 1 or more")
    with warnings.catch_warnings(), contextlib.redirect_stderr(notes := io.StringIO()):
        warnings.filterwarnings("error", ".*is off")  # falling back would pass the checks and prove nothing
        checks = [check(args.device, mode) for mode in modes]
        rates = [steps_per_second(args.device, mode, args.num_envs, args.updates) for mode in modes]
        outcomes = {name: outcome(name, args.device) for name in args.runs}
    if fallbacks := [line for line in notes.getvalue().splitlines() if "eager" in line or "is off" in line]:
        print(*fallbacks, sep="\n")
    rows = [[name, *("ok" if each[name] else "FAILED" for each in checks)] for name in checks[0]]
    rows.append(["steps/s", *(f"{rate:,.0f} ({rate / rates[0]:.1f}x)" for rate in rates)])
    hardware = torch.cuda.get_device_name() if args.device == "cuda" else "CPU"
    print(table([f"{hardware}, torch {torch.__version__}", *modes], rows))
    if outcomes:
        print("", table(["Trains, resumes, evaluates and exports", ""], list(map(list, outcomes.items()))), sep="\n")
    is_sound = all(all(each.values()) for each in checks) and all(each == "ok" for each in outcomes.values())
    return int(bool(fallbacks) or not is_sound)


if __name__ == "__main__":
    sys.exit(main())
