"""Today's scripts beside the last release's, by turns of half a second.

    python benchmark/side_by_side.py

The fixed workload is throughput.py's.
"""

import argparse
import functools
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmark.ceilings import physics_steps, readings
from benchmark.peers import Settings
from benchmark.provenance import check_writable, publish
from benchmark.throughput import script_command
from benchmark.watch import ROOT, Trainer, exit_with, in_turns, released_tree, steady_rate
from ppo_kit.cores import usable_cores
from ppo_kit.sweep.tables import table

ENDLESS = f"--total-timesteps {10**10} --eval-interval 0 --no-cuda --run-dir run".split()

Command = Callable[[Path], list[str]]  # for the project in this folder


def script(name: str, *flags: str) -> Command:
    return lambda tree: [sys.executable, str(tree / name), *flags, *ENDLESS]


def fixed(name: str = "ppo_fast", env_id: str = "HalfCheetah-v5") -> Command:
    return functools.partial(script_command, name, Settings("", env_id))


def both(command: Command, cores: list[int] | None = None) -> list[Callable[[], Trainer]]:
    return [functools.partial(Trainer, command(tree), cores) for tree in (released_tree(), ROOT)]


def rates(command: Command, seconds: float, **options: Callable) -> list[float]:
    return [steady_rate(trace.updates)[0] for trace in in_turns(both(command), seconds, **options)]


def shares_of_physics(env_id: str, seconds: float) -> list[float]:
    source, alone = readings(physics_steps, env_id, Settings.num_envs, 0.5), []
    found = rates(fixed(env_id=env_id), seconds, between=lambda: alone.append(next(source)))
    return [100 * rate / statistics.fmean(alone) for rate in found]


def gains_of_a_core(seconds: float) -> list[float]:
    starts = [start for count in (1, 2) for start in both(script("ppo_fast.py"), usable_cores()[:count])]
    times = [statistics.median(trace.learning) for trace in in_turns(starts, seconds / 2)]
    return [one / two for one, two in zip(times[:2], times[2:], strict=True)]


def measures() -> dict[str, Callable[[float], list[float]]]:
    """Each takes the seconds to run for, and gives the last release's figure and today's."""
    humanoid = script("ppo_amp.py", "--env-id", "amp_kit:Humanoid3D-v0", "--disc-frames", "2")  # as the release
    return {
        "HalfCheetah with the defaults, steps/s": functools.partial(rates, script("ppo_fast.py")),
        "The fixed workload, steps/s": functools.partial(rates, fixed()),
        "The same on Gymnasium's own envs, steps/s": functools.partial(rates, fixed("ppo_fast_gymnasium")),
        "`time/update` on one core over two, with the defaults": gains_of_a_core,
        "Ant, the fixed workload, % of the physics alone": functools.partial(shares_of_physics, "Ant-v5"),
        "Humanoid, likewise": functools.partial(shares_of_physics, "Humanoid-v5"),
        "`ppo_amp.py`, 3D humanoid, steps/s": functools.partial(rates, humanoid),
    }


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", metavar="TEXT", default="", help="take only the measures whose name holds this")
    parser.add_argument("--seconds", type=float, default=15.0, help="for each side, after warm-up (default: 15)")
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write the Markdown here")
    args = parser.parse_args(argv)
    chosen = {name: each for name, each in measures().items() if args.only in name}
    if not args.seconds >= 2:
        parser.error("--seconds must be 2 or more")
    if not chosen:
        parser.error("--only must be part of a measure's name")
    check_writable(args.out)

    rows = []
    for name, measure in chosen.items():
        before, now = measure(args.seconds)
        rows.append([name, *(f"{x:,.{2 * (x < 10)}f}" for x in (before, now)), f"{now / before:.2f}x"])
        print(*rows[-1], sep=" | ", file=sys.stderr)
    results = table(["Measure", "The last release", "Today", "Ratio"], rows)
    caption = "Both sides of a row run by turns of half a second, so compare only within a row."
    publish(f"{caption}\n\n{results}", ["benchmark/side_by_side.py", *argv], args.out)
    return 0


if __name__ == "__main__":
    exit_with(main)
