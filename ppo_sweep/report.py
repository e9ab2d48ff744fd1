"""Tables and learning curves for the runs under a folder: a sweep, single runs or CleanRL's `runs/`.

    python benchmark/report.py runs/stop --baseline plain

Prints the tables and writes report.md, runs.csv, curves_steps.png and curves_seconds.png.
"""

import argparse
import csv
import math
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from ppo_sweep.curves import AXIS_LABELS, plot_curves
from ppo_sweep.intervals import difference_interval, mean_interval
from ppo_sweep.runs import WINDOW, Run, find_runs
from ppo_sweep.tables import table

Groups = dict[tuple[str, str], list[Run]]  # by env and variant
WITH_INTERVALS = {"eval_return": "Evaluation return", "train_return": "Training return", "seconds": "Time (s)"}
MEANS_ONLY = {"epochs": "Epochs", "final_kl": "Final KL"}
LEGEND = (
    "Means over the finished runs, ± the half-width of a 95% Student's t interval. Training return and KL are "
    f"averaged over the last {WINDOW:.0%} of a run's steps; epochs, the number completed per update, over all of it."
)


def samples(runs: list[Run], metric: str) -> np.ndarray:
    values = np.array([run.metrics[metric] for run in runs if run.status == "finished"])
    return values[~np.isnan(values)]


def format_interval(centre: float, half_width: float, sign: str = "") -> str:
    """Four digits of the larger part, and no more decimals than that for the other."""
    size = np.nanmax([abs(centre), half_width, 1e-3])
    decimals = max(0, 3 - math.floor(math.log10(size))) if math.isfinite(size) else 0
    return f"{centre:{sign},.{decimals}f}" + ("" if math.isnan(half_width) else f" ± {half_width:,.{decimals}f}")


def results_table(groups: Groups) -> str:
    rows = []
    for (env_id, variant), runs in groups.items():
        finished = sum(run.status == "finished" for run in runs)
        row = [env_id, variant, f"{finished}/{len(runs)}"]
        for metric in WITH_INTERVALS | MEANS_ONLY:
            values = samples(runs, metric)
            if not len(values):
                row.append("-")
                continue
            mean, half_width = map(float, mean_interval(values))
            cell = format_interval(mean, half_width) if metric in WITH_INTERVALS else f"{mean:.3g}"
            row.append(cell + (f" (n={len(values)})" if len(values) < finished else ""))
        rows.append(row)
    return table(["Env", "Variant", "Runs", *(WITH_INTERVALS | MEANS_ONLY).values()], rows)


def differences_table(groups: Groups, baseline: str) -> str:
    rows = []
    for (env_id, variant), runs in groups.items():
        if variant != baseline:
            pairs = [(samples(runs, m), samples(groups.get((env_id, baseline), []), m)) for m in WITH_INTERVALS]
            cells = [format_interval(*difference_interval(a, b), "+") if len(a) and len(b) else "-" for a, b in pairs]
            rows.append([env_id, f"{variant} - {baseline}", *cells])
    return table(["Env", "Difference", *WITH_INTERVALS.values()], rows)


def render(groups: Groups, baseline: str, root: Path) -> str:
    parts = [results_table(groups), LEGEND]
    if any(variant != baseline for _, variant in groups):
        parts += [differences_table(groups, baseline), "Welch's 95% interval on the difference of the means."]
    if unfinished := [run for runs in groups.values() for run in runs if run.status != "finished"]:
        rows = [[str(run.folder.relative_to(root)), run.status, f"{run.metrics['steps']:,.0f}"] for run in unfinished]
        parts += ["These runs are not in the means:", table(["Run", "Status", "Steps"], rows)]
    return "\n\n".join(parts)


def write_csv(groups: Groups, path: Path) -> None:
    runs = [run for group in groups.values() for run in group]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["env_id", "variant", "seed", "status", *runs[0].metrics])
        for run in runs:
            numbers = [
                "" if math.isnan(v) else f"{v:.0f}" if abs(v) >= 1e4 else f"{v:.4g}" for v in run.metrics.values()
            ]
            writer.writerow([run.env_id, run.variant, run.seed, run.status, *numbers])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dir", type=Path, help="searched for runs at any depth")
    parser.add_argument("--baseline", metavar="VARIANT", help="what the others are compared with (default: the first)")
    parser.add_argument("--out", type=Path, metavar="DIR", help="where the report goes (default: beside the runs)")
    args = parser.parse_args(argv)

    runs = find_runs(args.dir)
    if not runs:
        raise SystemExit(f"error: no runs under {args.dir}: it holds neither a sweep.json nor TensorBoard event files")
    env_ids, variants = list(dict.fromkeys(r.env_id for r in runs)), list(dict.fromkeys(r.variant for r in runs))
    if args.baseline is not None and args.baseline not in variants:
        raise SystemExit(f"error: --baseline {args.baseline}: no such variant. Choose from {', '.join(variants)}.")
    groups: Groups = defaultdict(list)
    for run in sorted(runs, key=lambda run: (env_ids.index(run.env_id), variants.index(run.variant), run.seed or 0)):
        groups[run.env_id, run.variant].append(run)

    text = render(groups, args.baseline or variants[0], args.dir)
    print(text, flush=True)
    out = args.out or args.dir
    pictures = "".join(f"\n\n![Training return over {label}](curves_{axis}.png)" for axis, label in AXIS_LABELS.items())
    try:
        out.mkdir(parents=True, exist_ok=True)
        (out / "report.md").write_text(text + pictures + "\n", encoding="utf-8")
        write_csv(groups, out / "runs.csv")
        for axis in AXIS_LABELS:
            plot_curves(groups, axis, out / f"curves_{axis}.png")
    except OSError as error:
        raise SystemExit(f"error: cannot write the report: {error}. Choose another --out.") from None
    print(f"\nWrote report.md, runs.csv and the curves to {out}", file=sys.stderr)


if __name__ == "__main__":
    main()
