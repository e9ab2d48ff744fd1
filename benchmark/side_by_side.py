"""Today's scripts beside the last release's, on the same work, in turns.

    python benchmark/side_by_side.py --repeats 3 --g1-clip walk.npz

The fixed workload is throughput.py's. The G1's row needs the `g1` extra and a clip that `amp_kit convert` has written.

On shared cores, a neighbour slows a run by up to a third for seconds on end, and never speeds it up. So a reading is
the time within which the quickest fifth of a run's updates end, and the best of the repeats counts, on either side.
"""

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmark.ceilings import ceiling, physics_steps
from benchmark.peers import Settings
from benchmark.provenance import check_writable, publish
from benchmark.throughput import TIME_LIMIT, script_command
from benchmark.watch import ROOT, Trace, exit_with, released_tree, steady_rate, watch
from ppo_kit.cores import usable_cores
from ppo_kit.sweep.tables import table

ENDLESS = f"--total-timesteps {10**10} --eval-interval 0 --no-cuda --run-dir run".split()
G1_FLAGS = "--init-std 0.18 --gamma 0.985 --desired-kl 0.1 --std-bonus 0.2 --mirror --style-weight 0.55".split()

Measure = Callable[[Path], tuple[float, float]]  # for the project in this folder: a rate, and one to divide it by


def measures(seconds: float, g1_clip: Path | None) -> dict[str, Measure]:
    def follow(command: list[str], cores: list[int] | None = None) -> Trace:
        return watch(command, lambda trace: steady_rate(trace.updates)[1] >= seconds, TIME_LIMIT, cores)

    def steps_per_second(command: list[str]) -> float:
        steps, times = np.diff(list(follow(command).updates.items())[3:], axis=0).T  # the first reuse fewer rollouts
        return np.quantile(steps / times, 0.8)

    def command(tree: Path, script: str, *flags: str) -> list[str]:
        return [sys.executable, str(tree / script), *flags, *ENDLESS]

    def rate(script: str, *flags: str) -> Measure:
        return lambda tree: (steps_per_second(command(tree, script, *flags)), 1)

    def fixed(tree: Path, script: str = "ppo_fast", env_id: str = "HalfCheetah-v5") -> tuple[float, float]:
        return steps_per_second(script_command(script, Settings("", env_id), tree)), 1

    def share_of_physics(tree: Path, env_id: str) -> tuple[float, float]:
        return 100 * fixed(tree, env_id=env_id)[0], ceiling(physics_steps, env_id, Settings.num_envs, 1)

    def gain_of_a_core(tree: Path) -> tuple[float, float]:
        two, one = (follow(command(tree, "ppo_fast.py"), usable_cores()[:count]).learning for count in (2, 1))
        return 1 / np.quantile(two, 0.2), 1 / np.quantile(one, 0.2)

    found: dict[str, Measure] = {
        "HalfCheetah with the defaults, steps/s": rate("ppo_fast.py"),
        "The fixed workload, steps/s": fixed,
        "The same on Gymnasium's own envs, steps/s": functools.partial(fixed, script="ppo_fast_gymnasium"),
        "`time/update` on one core over two, with the defaults": gain_of_a_core,
        "Ant, the fixed workload, % of the physics alone": functools.partial(share_of_physics, env_id="Ant-v5"),
        "Humanoid, likewise": functools.partial(share_of_physics, env_id="Humanoid-v5"),
        "`ppo_amp.py`, 3D humanoid, steps/s": rate("ppo_amp.py", "--env-id", "amp_kit:Humanoid3D-v0"),
    }
    if g1_clip:
        robot = "--env-id", "amp_kit:G1-v0", "--motions", str(g1_clip.resolve())
        found["`ppo_amp.py`, G1 with `--mirror`, steps/s"] = rate("ppo_amp.py", *robot, *G1_FLAGS)
    return found


def summarize(readings: list[tuple[float, float]]) -> tuple[float, str]:
    """The figure, and its text with each repeat's own."""
    figure = np.divide(*np.max(readings, axis=0))
    best, *each = (f"{x:,.{2 * int(figure < 10)}f}" for x in (figure, *(x / y for x, y in readings)))
    return figure, f"{best} ({'; '.join(each)})" if len(each) > 1 else best


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", metavar="TEXT", default="", help="take only the measures whose name holds this")
    parser.add_argument("--g1-clip", type=Path, metavar="FILE", help="a clip for amp_kit:G1-v0")
    parser.add_argument("--repeats", type=int, default=1, help="readings of each side")
    parser.add_argument("--seconds", type=float, default=4.0, help="length of a reading after warm-up (default: 4)")
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write the Markdown here")
    args = parser.parse_args(argv)
    chosen = {name: each for name, each in measures(args.seconds, args.g1_clip).items() if args.only in name}
    if args.repeats < 1 or not 0 < args.seconds <= TIME_LIMIT / 2:
        parser.error(f"--repeats must be 1 or more, and --seconds above 0 and at most {TIME_LIMIT // 2}")
    if not chosen or (args.g1_clip and not args.g1_clip.is_file()):
        parser.error("--only must be part of a measure's name, and --g1-clip a file")
    check_writable(args.out)

    rows = []
    for name, measure in chosen.items():
        pairs = [(measure(released_tree()), measure(ROOT)) for _ in range(args.repeats)]
        (before, theirs), (now, ours) = (summarize(list(side)) for side in zip(*pairs, strict=True))
        rows.append([name, theirs, ours, f"{now / before:.2f}x"])
        print(*rows[-1], sep=" | ", file=sys.stderr)
    results = table(["Measure", "The last release", "Today", "Ratio"], rows)
    caption = "The quickest fifth of a run's updates: the best of the repeats, and in brackets each one."
    publish(f"{caption}\n\n{results}", ["benchmark/side_by_side.py", *argv], args.out)
    return 0


if __name__ == "__main__":
    exit_with(main)
