"""How long the README's command takes to its first update, with an empty compile cache and a full one, and its memory.

So too with the last release, and with four usual edits.

    python benchmark/first_start.py --repeats 3
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmark.provenance import check_writable, publish
from benchmark.time_to_policy import CACHE_VARIABLES
from benchmark.watch import ROOT, Trace, exit_with, released_tree, watch
from ppo_kit.sweep.tables import table

EDITS = ["categorical_critic", "layer_norm", "gru", "beta_policy"]


def edited(name: str, folder: str) -> Path:
    path, patch = Path(folder, f"with_{name}.py"), ROOT / "examples" / "edits" / f"{name}.patch"
    subprocess.run(["patch", "--silent", "--output", path, ROOT / "ppo_fast.py", patch], check=True)
    return path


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
    with tempfile.TemporaryDirectory() as folder:
        scripts = {"ppo_fast.py": ROOT / "ppo_fast.py", "the last release's": released_tree() / "ppo_fast.py"}
        scripts |= {f"with {name}.patch": edited(name, folder) for name in EDITS}
        starts: dict[str, list[list[float]]] = {name: [] for name in scripts}
        for name, script in [*scripts.items()] * args.repeats:
            cache = tempfile.mkdtemp(dir=folder)
            starts[name].append([min(run_until(script, 1, cache).updates.values()) for _ in ("empty", "full")])
        whole = run_until(ROOT / "ppo_fast.py", 10**6, tempfile.mkdtemp(dir=folder))
    times = {name: list(map(statistics.median, zip(*each, strict=True))) for name, each in starts.items()}
    stock = times["ppo_fast.py"][0]
    rows = [[name, f"{empty:.1f} ({empty / stock:.2f}x)", f"{full:.1f}"] for name, (empty, full) in times.items()]
    results = table(["Seconds to the end of the first update", "Empty cache", "Full cache"], rows)
    memory = (
        f"1 M steps take {max(whole.updates.values()):.0f} s from an empty cache. The largest process peaks at "
        f"{whole.peak_mb:.0f} MB, and all processes' peaks add up to {whole.total_mb:.0f} MB."
    )
    publish(f"{results}\n\n{memory}", ["benchmark/first_start.py", *argv], args.out)
    return 0


if __name__ == "__main__":
    exit_with(main)
