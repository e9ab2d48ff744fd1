"""ppo_fast.py's training return beside that of SBX's SAC, which gets the wall-clock time that our run took.

    python benchmark/against_sac.py --out benchmark/results/sac.md

Each clock starts with its process. Both sides have warm compile caches and our batched envs.
"""

import argparse
import math
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmark.peers import Settings, is_installed
from benchmark.provenance import check_writable, publish
from benchmark.watch import ROOT, Trace, exit_with, watch
from ppo_kit.cores import usable_cores
from ppo_kit.sweep.curves import STYLE, colours_of, draw_seeds
from ppo_kit.sweep.events import Series
from ppo_kit.sweep.tables import table

OURS = "ppo_fast"
SAC = Settings("sac", "", num_steps=100, vector_env="batched")
PEERS = {
    # github.com/DLR-RM/rl-baselines3-zoo, hyperparams/sac.yml, for the MuJoCo tasks. It makes the most of a sample.
    "SAC, the zoo's settings": replace(SAC, num_envs=1, algorithm={"learning_starts": 10_000}),
    # Fewer gradient steps for each sample, at a higher rate, make more of a second.
    "SAC, set for speed": replace(
        SAC, num_envs=8, algorithm={"learning_starts": 5_000, "learning_rate": 1e-3, "n_steps": 3, "policy_delay": 2}
    ),
}
SLICES = 20  # a curve has a point for each such share of the time in which episodes ended


def in_slices(trace: Trace, duration: float) -> Series:
    steps = np.array(list(trace.returns))
    seconds, returns = np.array([trace.updates[step] for step in steps]), np.array(list(trace.returns.values()))
    slices = np.minimum(seconds / duration * SLICES, SLICES - 1).astype(int)
    means = [np.array([x[slices == k].mean() for k in np.unique(slices)]) for x in (steps, seconds, returns)]
    return Series(steps=means[0], seconds=means[1], values=means[2])


def race(env_id: str, seed: int, steps: int, env: dict[str, str]) -> dict[str, Series]:
    flags = f"--env-id {env_id} --target-kl 0.02 --seed {seed} --total-timesteps {steps} --no-cuda --run-dir run"
    traces = {OURS: watch([sys.executable, str(ROOT / "ppo_fast.py"), *flags.split()], lambda _: False, math.inf)}
    duration = max(traces[OURS].updates.values())
    for name, peer in PEERS.items():
        command = replace(peer, env_id=env_id, seed=seed, threads=len(usable_cores())).command()
        traces[name] = watch(command, lambda _: False, duration, env=env)
        if not traces[name].returns:
            raise SystemExit(f"error: {name} ended no episode of {env_id} in time. Raise --total-timesteps.")
    return {name: in_slices(trace, duration) for name, trace in traces.items()}


def warm_up(env_id: str, env: dict[str, str]) -> None:
    ours = [sys.executable, str(ROOT / "ppo_fast.py"), *f"--env-id {env_id} --no-cuda --run-dir run".split()]
    for command in [ours, *(replace(peer, env_id=env_id).command() for peer in PEERS.values())]:
        watch(command, lambda trace: max(trace.updates, default=0) > 10_200, 600, env=env)


@rc_context(STYLE)
def plot(curves: dict[str, dict[str, list[Series]]], path: Path) -> None:
    colours = colours_of([OURS, *PEERS])
    figure = Figure(figsize=(max(7, 3.6 * len(curves)), 3.3), layout="constrained")
    for panel, (env_id, trainers) in zip(
        figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True
    ):
        for name, seeds in trainers.items():
            draw_seeds(panel, seeds, "seconds", colours[name])
        panel.set(title=env_id, xlabel="wall-clock time (s)", ylabel="training return", xlim=(0, None))
        panel.grid()
    lines = [Line2D([], [], color=colour, linewidth=2) for colour in colours.values()]
    figure.legend(lines, list(colours), loc="outside lower center", ncols=len(colours), frameon=False)
    figure.savefig(path)


def rows_of(env_id: str, trainers: dict[str, list[Series]]) -> list[list[str]]:
    def last(seeds: list[Series], column: str) -> str:
        return "; ".join(f"{getattr(curve, column)[-1]:,.0f}" for curve in seeds)

    return [
        [env_id, name, *(last(seeds, x) for x in ("values", "steps", "seconds"))] for name, seeds in trainers.items()
    ]


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--env-ids", nargs="+", default=["HalfCheetah-v5", "Hopper-v5"], help="of batched_mujoco")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], metavar="SEED", help="default: 1 2 3")
    parser.add_argument("--total-timesteps", type=int, default=1_000_000, help="ours, which sets the time for all")
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write the Markdown here, and a .png beside it")
    args = parser.parse_args(argv)
    if not is_installed("sbx"):
        parser.error("SBX is not installed: pip install -r benchmark/requirements.txt")
    check_writable(args.out)

    curves: dict[str, dict[str, list[Series]]] = {env_id: {} for env_id in args.env_ids}
    with tempfile.TemporaryDirectory() as cache:
        env = {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        for env_id in curves:
            warm_up(env_id, env)
            for seed in args.seeds:
                for name, curve in race(env_id, seed, args.total_timesteps, env).items():
                    curves[env_id].setdefault(name, []).append(curve)
    rows = [row for env_id, trainers in curves.items() for row in rows_of(env_id, trainers)]
    results = table(["Task", "Trainer", "Training return", "Env steps", "Seconds"], rows)
    if args.out:
        plot(curves, figure := args.out.with_suffix(".png"))
        results += f"\n\n![Training return over wall-clock time]({figure.name})"
    caption = (
        "Each seed, as a mean over the last twentieth of the time in which an episode ended. "
        "SAC ends few episodes in that time, so its last policy is somewhat better than its figure."
    )
    publish(f"{caption}\n\n{results}", ["benchmark/against_sac.py", *argv], args.out)
    return 0


if __name__ == "__main__":
    exit_with(main)
