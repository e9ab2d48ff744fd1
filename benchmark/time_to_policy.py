"""Seconds from starting a trainer's process to a HalfCheetah-v5 training return of 1,443, CleanRL's after 1 M steps.

    python benchmark/time_to_policy.py --time-limit 300

One rule for all: the clock stops at the first update after which the mean of the latest 16 episodes reaches the
target. Envs that run side by side end their episodes together, so with more than 16 envs all of those count.
Short untimed runs come first: they fill the compile caches and find each peer's better thread count.
"""

import argparse
import math
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmark.peers import MODULES, Settings, is_installed
from benchmark.provenance import check_writable, publish
from benchmark.watch import ROOT, Trace, TrainerFailed, exit_with, steady_rate, watch
from ppo_kit.cores import usable_cores
from ppo_kit.sweep.manifest import read_summary
from ppo_kit.sweep.tables import table

ENV_ID = "HalfCheetah-v5"
EPISODES = 16
WARM_UP_LIMIT = 600  # seconds
CACHE_VARIABLES = ["XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"]  # ppo_fast's, Inductor's, and its headers'

# github.com/DLR-RM/rl-baselines3-zoo, hyperparams/ppo.yml, "HalfCheetah". SBX's README sends its users there too.
ZOO = Settings(
    "sb3", ENV_ID, num_envs=1, num_steps=512, num_minibatches=8, update_epochs=20,
    hidden_sizes=(256, 256), activation="relu", init_std=math.exp(-2),
    algorithm={
        "learning_rate": 2.0633e-5, "gamma": 0.98, "gae_lambda": 0.92, "clip_range": 0.1,
        "ent_coef": 0.000401762, "vf_coef": 0.58096, "max_grad_norm": 0.8,
    },
)  # fmt: skip
# github.com/leggedrobotics/rsl_rl at 96dd4929, examples/hyperparams/ppo.py, "HalfCheetah". That is an older interface:
# the epochs and the first learning rate, which adapts from then on, are the present defaults.
RSL_RL = Settings(
    "rsl_rl", ENV_ID, num_envs=32, num_steps=16, num_minibatches=6, update_epochs=5,
    hidden_sizes=(256, 256), activation="tanh", init_std=0.3397,
    algorithm={
        "desired_kl": 0.02765, "gamma": 0.9683, "lam": 0.8, "clip_param": 0.3,
        "entropy_coef": 0.009393, "value_loss_coef": 0.2671, "max_grad_norm": 5.0,
    },
    vector_env="envpool" if is_installed("envpool") else "sync",
)  # fmt: skip
PEERS = {
    "sb3": ZOO,
    "sbx": replace(ZOO, peer="sbx"),
    "rsl_rl": RSL_RL,
    "rl_games": Settings("rl_games", ENV_ID, num_envs=64, own_config=True),
}
SOURCES = {
    "ppo_fast": "defaults, `--target-kl 0.02`",
    "ppo_fast_cold": "the same, with an empty compile cache",
    "sb3": "RL Baselines3 Zoo, tuned for HalfCheetah",
    "sbx": "RL Baselines3 Zoo, tuned for HalfCheetah",
    "rsl_rl": "its `examples/hyperparams/ppo.py`, tuned for HalfCheetah",
    "rl_games": "its `configs/mujoco/halfcheetah_envpool.yaml`",
}


def step_reached(returns: dict[int, float], num_envs: int, target: float) -> int | None:
    """The first logged step at which the latest EPISODES or more, `num_envs` to a value, average `target`."""
    steps, values, window = list(returns), list(returns.values()), math.ceil(EPISODES / num_envs)
    ends = range(window, len(values) + 1)
    return next((steps[end - 1] for end in ends if statistics.fmean(values[end - window : end]) >= target), None)


def command(peer: Settings | None, seed: int) -> list[str]:
    if peer:
        return replace(peer, seed=seed).command()
    flags = f"--env-id {ENV_ID} --target-kl 0.02 --seed {seed} --no-cuda --run-dir run"
    return [sys.executable, str(ROOT / "ppo_fast.py"), *flags.split()]


def fastest_form(peer: Settings, env: dict[str, str]) -> Settings:
    """On one thread or two; rl_games, which compiles by default, with and without."""
    forms = [replace(peer, threads=threads) for threads in (1, 2)[: len(usable_cores())]]
    forms += [replace(peer, compile=True)] * (peer.peer == "rl_games")

    def rate(form: Settings) -> float:
        trace = watch(form.command(), lambda trace: steady_rate(trace.updates)[1] >= 2, WARM_UP_LIMIT, env=env)
        return steady_rate(trace.updates)[0]

    return max(forms, key=rate)


def time_one(peer: Settings | None, seed: int, target: float, limit: float, env: dict[str, str]) -> tuple[float, int]:
    """Seconds and env steps to the target, for a peer or else ppo_fast. Infinite seconds: it did not get there."""
    step = None

    def arrived(trace: Trace) -> int | None:
        nonlocal step
        settings = vars(peer) if peer else read_summary(trace.run_dir).get("args")
        step = step_reached(trace.returns, settings["num_envs"], target) if settings else None
        return step

    trace = watch(command(peer, seed), arrived, limit, env=env)
    return (trace.updates[step], step) if step else (math.inf, max(trace.updates, default=0))


def time_seeds(trainer: str, seeds: list[int], target: float, time_limit: float) -> list[tuple[float, int]]:
    """Stops early when half of the seeds have missed the limit, since the median then has too."""
    results: list[tuple[float, int]] = []
    with tempfile.TemporaryDirectory() as caches:
        env = {"JAX_COMPILATION_CACHE_DIR": caches, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        peer = fastest_form(PEERS[trainer], env) if trainer in PEERS else None
        if trainer == "ppo_fast":
            watch(command(None, 0), lambda trace: len(trace.updates) > 1, WARM_UP_LIMIT)
        for seed in seeds:
            if trainer == "ppo_fast_cold":
                env = dict.fromkeys(CACHE_VARIABLES, tempfile.mkdtemp(dir=caches))
            seconds, steps = time_one(peer, seed, target, time_limit, env)
            results.append((seconds, steps))
            print(f"{trainer}, seed {seed}: {duration(seconds, time_limit)}, {steps:,} steps", file=sys.stderr)
            if 2 * sum(math.isinf(seconds) for seconds, _ in results) >= len(seeds):
                break
    return results


def duration(seconds: float, time_limit: float) -> str:
    return f"more than {time_limit:g} s" if math.isinf(seconds) else f"{seconds:.1f} s"


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trainers", nargs="+", choices=SOURCES, default=list(SOURCES), help="default: all")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], metavar="SEED", help="default: 1 2 3")
    parser.add_argument("--target", type=float, default=1443.0, help="the training return to reach (default: 1443)")
    parser.add_argument(
        "--time-limit", type=float, default=600.0, help="seconds before a run is stopped (default: 600)"
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write the Markdown here")
    args = parser.parse_args(argv)
    if not args.time_limit > 0 or min(args.seeds) < 1:
        parser.error("--time-limit must be above 0, and --seeds 1 or more")
    check_writable(args.out)

    rows = []
    for trainer in args.trainers:
        cells = ["not installed", "", ""]
        try:
            if is_installed(*MODULES.get(trainer, [])):
                times, steps = zip(*time_seeds(trainer, args.seeds, args.target, args.time_limit), strict=True)
                each = ", ".join(duration(seconds, args.time_limit) for seconds in times)
                median = duration(statistics.median(times), args.time_limit)
                cells = [median, each, ", ".join(f"{count / 1000:.0f}k" for count in steps)]
        except TrainerFailed as error:
            print(f"{trainer} failed:\n{error}", file=sys.stderr)
            cells[0] = "failed"
        rows.append([trainer, *cells, SOURCES[trainer]])
    caption = f"From the start of the process to a mean return of {args.target:,g} over {EPISODES} {ENV_ID} episodes."
    results = table(["Trainer", "Median", "Each seed", "Env steps", "Settings"], rows)
    publish(f"{caption}\n\n{results}", ["benchmark/time_to_policy.py", *argv], args.out)
    return int(any(row[1] == "failed" for row in rows))


if __name__ == "__main__":
    exit_with(main)
