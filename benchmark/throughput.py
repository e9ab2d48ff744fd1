"""Steps/s of our scripts and of other trainers on the same work: whole loop, on the CPU, warm-up left out.

    python benchmark/throughput.py                       # MuJoCo: 16 envs x 128 steps, 8 minibatches, 10 epochs
    python benchmark/throughput.py --workload batched    # a torch task: 4,096 envs x 16 steps, 4 minibatches, 5 epochs
    python benchmark/throughput.py --workload ranks      # that task on one core, and on two one-core torchrun ranks

Each peer tries its vector envs, thread counts and speed options, one change at a time, and keeps what is faster.
`PEER_batched` is that peer on our batched_mujoco, and `ppo_fast_gymnasium` adds --no-batch-envs.
"""

import argparse
import socket
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import gymnasium as gym

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmark.ceilings import env_steps, physics_steps, readings
from benchmark.peers import MODULES, Settings, is_installed
from benchmark.provenance import check_writable, cpu_info, publish
from benchmark.watch import ROOT, Trace, TrainerFailed, exit_with, steady_rate, watch
from ppo_kit.cores import usable_cores
from ppo_kit.sweep.tables import table

TRAINERS = {
    "mujoco": [
        *("ppo_continuous", "ppo_fast", "ppo_fast_gymnasium", "sb3", "sbx", "rsl_rl", "rl_games", "rltools"),
        *("sb3_batched", "sbx_batched", "rsl_rl_batched", "env_alone", "physics_alone"),
    ],
    "batched": ["ppo_fast", "rsl_rl"],
    "ranks": ["one_rank", "two_ranks"],
}
CEILINGS = {"env_alone": env_steps, "physics_alone": physics_steps}
BATCHED = Settings("", "benchmark.batched_task:SwingUp-v0", 1, 4096, 16, 4, 5, activation="elu", vector_env="native")
PLAIN_PPO = " --reuse 1 --kl-coef 0 --adv-floor 0 --std-bonus 0"  # the peers have none of these
TIME_LIMIT = 600  # for one measurement, compiling included


@dataclass
class Row:
    task: str
    settings: Settings  # `peer` names any trainer here, ours included
    rates: list[float] = field(default_factory=list)
    peak_mb: float = 0.0
    problem: str = ""


def script_command(script: str, settings: Settings, tree: Path = ROOT) -> list[str]:
    flags = (
        f"--num-envs {settings.num_envs} --num-steps {settings.num_steps} --num-minibatches {settings.num_minibatches} "
        f"--update-epochs {settings.update_epochs} --hidden-sizes {' '.join(map(str, settings.hidden_sizes))} "
        f"--activation {settings.activation} --target-kl None --total-timesteps {10**10} "
        "--eval-interval 0 --eval-episodes 0 --no-cuda --run-dir run"
    )
    flags += " --bf16" * settings.bf16 + ' --env-kwargs {"device":"cpu"}' * (settings.vector_env == "native")
    flags += " --no-batch-envs" * script.endswith("_gymnasium") + PLAIN_PPO
    flags += " --no-muon" * (tree == ROOT)  # the last release has none
    path = tree / f"{script.removesuffix('_gymnasium')}.py"
    return [sys.executable, str(path), "--env-id", settings.env_id, *flags.split()]


def on_two_ranks(command: list[str], cores: list[int]) -> list[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} --no-python"
    pin = f'GLOO_SOCKET_IFNAME=lo exec taskset -c $((LOCAL_RANK ? {cores[1]} : {cores[0]})) "$@"'
    return [sys.executable, *torchrun.split(), "sh", "-c", pin, "sh", *command]


def measure(settings: Settings, seconds: float, to_beat: float = 0.0) -> tuple[float, float]:
    """Steps/s and peak MB. A run that is well behind `to_beat` is cut short."""
    trainer, cores = settings.peer, usable_cores()
    if trainer in CEILINGS:
        return next(readings(CEILINGS[trainer], settings.env_id, settings.num_envs, seconds)), 0.0
    if trainer in MODULES:
        command = settings.command()
    elif trainer.endswith("_batched"):
        command = replace(settings, peer=trainer.removesuffix("_batched"), vector_env="batched").command()
    elif trainer == "one_rank":
        command, cores = script_command("ppo_fast", settings), cores[:1]
    elif trainer == "two_ranks":
        command = on_two_ranks(script_command("ppo_fast", settings), cores)
    else:
        command = script_command(trainer, settings)

    def enough(trace: Trace) -> bool:
        rate, covered = steady_rate(trace.updates)
        return covered >= seconds or (covered >= seconds / 4 and rate < 0.9 * to_beat)

    trace = watch(command, enough, TIME_LIMIT, cores)
    if not enough(trace):
        raise TrainerFailed(f"too few updates within {TIME_LIMIT} s")
    return steady_rate(trace.updates)[0], trace.peak_mb


def options(settings: Settings) -> list[dict]:
    """What the trainer may try. The first changes are the likeliest winners, so that the others are cut short."""
    native_bf16 = {"avx512_bf16", "amx_bf16", "bf16"} & {*cpu_info("flags").split(), *cpu_info("Features").split()}
    threads = len(usable_cores())
    if settings.vector_env == "native":
        changes: list[dict] = [{"threads": threads}, {"threads": 1}, {"compile": True}]
        changes = changes if settings.peer in MODULES else [{}]
        return changes + [{"bf16": True}] * bool(native_bf16 and settings.peer in TRAINERS["batched"])
    if settings.peer == "rltools":  # it steps single envs itself, and multiplies with MKL or with its own loops
        return [{}, {"threads": min(2, threads)}, {"algorithm": {"enable_blas": False}}]
    if settings.peer == "rl_games":
        return [{"vector_env": "envpool"}, {"threads": min(2, threads)}, {"compile": True}]
    if settings.peer.endswith("_batched"):
        return [{"vector_env": "batched"}, {"threads": min(2, threads)}]
    if settings.peer not in MODULES:
        return [{}]
    vector_envs = ["envpool"] * is_installed("envpool") + ["sync", "subprocess"]
    return [{"vector_env": name} for name in vector_envs] + [{"threads": min(2, threads)}]


def describe(settings: Settings) -> str:
    words = [f"{settings.vector_env} env", f"{settings.threads} thread" + "s" * (settings.threads > 1)]
    return ", ".join(
        words * (settings.peer.removesuffix("_batched") in MODULES)
        + ["compiled"] * settings.compile
        + ["bfloat16"] * settings.bf16
        + ["no BLAS"] * ("enable_blas" in (settings.algorithm or {}))
    )


def take_reading(row: Row, run: Callable[..., tuple[float, float]]) -> None:
    """The first reading also settles the row's settings. An option that fails only loses."""
    best, tried = (0.0, 0.0), []
    for change in [{}] if row.rates else options(row.settings):
        if (settings := replace(row.settings, **change)) in tried:
            continue
        tried.append(settings)
        print(f"{row.task}: {settings.peer} {describe(settings)}", end=" ... ", file=sys.stderr, flush=True)
        try:
            reading = run(settings, to_beat=best[0])
        except TrainerFailed as error:
            print(f"failed:\n{error}", file=sys.stderr)
            continue
        print(f"{reading[0]:,.0f} steps/s", file=sys.stderr)
        if reading > best:
            best, row.settings = reading, settings
    if best[0]:
        row.rates.append(best[0])
        row.peak_mb = max(row.peak_mb, best[1])
    else:
        row.problem = "failed"


def render(rows: list[Row]) -> str:
    """The ratio is to the task's fastest peer as it comes, or to one rank."""
    medians = [0.0 if row.problem else statistics.median(row.rates) for row in rows]
    reference: dict[str, tuple[float, str]] = {}
    for row, rate in zip(rows, medians, strict=True):
        if rate and row.settings.peer in [*MODULES, "one_rank"]:
            reference[row.task] = max(reference.get(row.task, (0.0, "")), (rate, row.settings.peer))
    lines = []
    for row, rate in zip(rows, medians, strict=True):
        cells = [row.problem, "", "", ""]
        if rate:
            spread = f" ({min(row.rates):,.0f} to {max(row.rates):,.0f})" if len(row.rates) > 1 else ""
            ratio = f"{rate / reference[row.task][0]:.2f}x {reference[row.task][1]}" if row.task in reference else ""
            cells = [f"{rate:,.0f}{spread}", ratio, f"{row.peak_mb:,.0f}" * bool(row.peak_mb), describe(row.settings)]
        lines.append([row.task, row.settings.peer, *cells])
    return table(["Task", "Trainer", "Steps/s", "Ratio", "Peak MB a process", "Best settings"], lines)


def tasks(args: argparse.Namespace) -> dict[str, Settings]:
    if args.workload == "mujoco":
        return {env_id: Settings("", env_id) for env_id in args.env_ids or ["HalfCheetah-v5"]}
    widths = [(64, 64), (256, 256, 256)] if args.workload == "batched" else [(64, 64)]
    return {f"SwingUp-v0, {'-'.join(map(str, sizes))}": replace(BATCHED, hidden_sizes=sizes) for sizes in widths}


def parse_args(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", choices=TRAINERS, default="mujoco")
    parser.add_argument("--env-ids", nargs="+", metavar="ENV_ID", help="for mujoco (default: HalfCheetah-v5)")
    parser.add_argument("--trainers", nargs="+", metavar="NAME", help=f"default: all of the workload's, {TRAINERS}")
    parser.add_argument("--repeats", type=int, default=1, help="readings of each trainer; the median is shown")
    parser.add_argument("--seconds", type=float, default=4.0, help="length of a reading after warm-up (default: 4)")
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write the Markdown here")
    args = parser.parse_args(argv)
    if unknown := set(args.trainers or []) - set(TRAINERS[args.workload]):
        parser.error(f"--trainers {' '.join(unknown)}: choose from {', '.join(TRAINERS[args.workload])}")
    if args.repeats < 1 or not 0 < args.seconds <= TIME_LIMIT / 2:
        parser.error(f"--repeats must be 1 or more, and --seconds above 0 and at most {TIME_LIMIT // 2}")
    if args.env_ids and args.workload != "mujoco":
        parser.error("--env-ids applies to --workload mujoco only")
    if args.workload == "ranks" and (len(usable_cores()) < 2 or sys.platform != "linux"):
        parser.error("--workload ranks needs Linux and two cores")
    for env_id in args.env_ids or []:
        if env_id not in gym.registry or "envs.mujoco" not in str(gym.spec(env_id).entry_point):
            parser.error(f"--env-ids {env_id}: name one of Gymnasium's MuJoCo tasks, such as Walker2d-v5")
    check_writable(args.out)
    return args


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    args = parse_args(argv)
    rows = [
        Row(
            task,
            replace(settings, peer=trainer),
            problem="" if is_installed(*MODULES.get(trainer.removesuffix("_batched"), [])) else "not installed",
        )
        for task, settings in tasks(args).items()
        for trainer in args.trainers or TRAINERS[args.workload]
    ]
    for row in rows * args.repeats:  # in turns, so that a drift in the machine's speed touches all alike
        if not row.problem:
            take_reading(row, partial(measure, seconds=args.seconds))
    work = rows[0].settings
    networks = f"64-64 {work.activation}" if args.workload == "mujoco" else work.activation
    caption = (
        f"{work.num_envs:,} envs x {work.num_steps} steps, {work.num_minibatches} minibatches, "
        f"{work.update_epochs} epochs, separate {networks} actor and critic, no early stop."
    )
    publish(f"{caption}\n\n{render(rows)}", ["benchmark/throughput.py", *argv], args.out)
    return int(any(row.problem == "failed" for row in rows))


if __name__ == "__main__":
    exit_with(main)
