"""How long the README's command takes to its first update, with an empty compile cache and a full one, and its memory.

python benchmark/first_start.py --repeats 3
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmark.provenance import check_writable, publish
from benchmark.time_to_policy import CACHE_VARIABLES
from benchmark.watch import ROOT, Trace, exit_with, released_script, watch
from ppo_kit.sweep.tables import table


def run_until(script: Path, steps: int, cache: str) -> Trace:
    flags = "--env-id HalfCheetah-v5 --target-kl 0.02 --no-cuda --run-dir run --total-timesteps 2000000".split()
    env = dict.fromkeys(CACHE_VARIABLES, cache)
    return watch([sys.executable, str(script), *flags], lambda x: max(x.updates, default=0) >= steps, 900, env=env)


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=1, help="starts of each script; the median is shown")
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write the Markdown here")
    args = parser.parse_args(argv)
    if args.repeats < 1:
        parser.error("--repeats must be 1 or more")
    check_writable(args.out)
    scripts = {"released": released_script(), "ppo_fast": ROOT / "ppo_fast.py"}
    starts: dict[str, list[list[float]]] = {name: [] for name in scripts}
    with tempfile.TemporaryDirectory() as folder:
        for name, script in [*scripts.items()] * args.repeats:
            cache = tempfile.mkdtemp(dir=folder)
            starts[name].append([min(run_until(script, 1, cache).updates.values()) for _ in ("empty", "full")])
        short, long = (run_until(scripts["ppo_fast"], steps, cache).peak_mb for steps in (10**5, 10**6))
    rows = [[name, *(f"{statistics.median(x):.1f}" for x in zip(*starts[name], strict=True))] for name in scripts]
    results = table(["Seconds to the end of the first update", "Empty cache", "Full cache"], rows)
    memory = f"ppo_fast's largest process peaks at {short:.0f} MB over 100,000 steps, and at {long:.0f} MB over 1 M."
    publish(f"{results}\n\n{memory}", ["benchmark/first_start.py", *argv], args.out)
    return 0


if __name__ == "__main__":
    exit_with(main)
