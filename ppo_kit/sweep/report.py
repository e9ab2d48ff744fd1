"""Tables, a ranking and learning curves for the runs under a folder: a sweep, single runs or CleanRL's `runs/`.

    ppo-report runs/stop --baseline plain --tags charts/learning_rate --formats pdf

Prints the tables and writes report.md, runs.csv and the figures.
"""

import argparse
import csv
import math
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from ppo_kit.sweep.curves import AXIS_LABELS, plot_curves, plot_ranking
from ppo_kit.sweep.intervals import difference_interval, mean_interval
from ppo_kit.sweep.labels import varying
from ppo_kit.sweep.ranking import Estimate, Scale, Standing, rank, task_scales
from ppo_kit.sweep.runs import RETURN, WINDOW, Run, find_runs
from ppo_kit.sweep.tables import as_cell, as_text, table

Groups = dict[tuple[str, str], list[Run]]  # by env and variant
WITH_INTERVALS = {"eval_return": "Evaluation return", "train_return": "Training return", "seconds": "Time (s)"}
MEANS_ONLY = {"epochs": "Epochs", "final_kl": "Final KL"}
LEGEND = (
    "Means over the finished runs, ± the half-width of a 95% Student's t interval. Training return and KL are "
    f"averaged over the last {WINDOW:.0%} of a run's steps; epochs, the number completed per update, over all of it."
)
RANKING_LEGEND = (
    "IQM: the mean of the middle half of the normalized returns, over all tasks. P: the chance that a run beats one of "
    "the other variant's on a task. In brackets, 95% stratified bootstrap intervals: too narrow if the runs are few."
)
MOST_PLOTTED = 10


def group_runs(runs: list[Run]) -> Groups:
    """Envs and variants in the order in which they first come, and seeds in theirs."""
    env_ids, variants = (
        {name: index for index, name in enumerate(dict.fromkeys(names))}
        for names in ([run.env_id for run in runs], [run.variant for run in runs])
    )
    groups: Groups = defaultdict(list)
    for run in sorted(runs, key=lambda run: (env_ids[run.env_id], variants[run.variant], run.seed or 0)):
        groups[run.env_id, run.variant].append(run)
    return groups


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
        row = [as_text(env_id), as_text(variant), f"{finished}/{len(runs)}"]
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
            rows.append([as_text(env_id), as_text(f"{variant} - {baseline}"), *cells])
    return table(["Env", "Difference", *WITH_INTERVALS.values()], rows)


def format_estimate(estimate: Estimate | None, digits: int) -> str:
    if estimate is None:
        return "-"
    value, low, high = (f"{number:.{digits}f}" for number in estimate)
    return value if math.isnan(estimate.low) else f"{value} [{low}, {high}]"


def ranking_table(standings: list[Standing], baseline: str) -> str:
    rows = [
        [str(place), as_text(each.variant), f"{each.scored}/{each.planned}", format_estimate(each.iqm, 3)]
        + [format_estimate(chance, 2) for chance in (each.beats_baseline, each.beats_next)]
        for place, each in enumerate(standings, 1)
    ]
    return table(["Rank", "Variant", "Runs", "IQM", f"P(beats {as_text(baseline)})", "P(beats the next)"], rows)


def scales_table(scales: dict[str, Scale]) -> str:
    rows = [
        [as_text(env_id), WITH_INTERVALS[metric], *(format_interval(end, math.nan) for end in ends)]
        for env_id, (metric, *ends) in scales.items()
    ]
    return table(["Env", "Ranked by", "Normalized to 0", "Normalized to 1"], rows)


def cautions(groups: Groups, standings: list[Standing]) -> list[str]:
    """What a reader of the tables would otherwise take for granted."""
    notes = []
    flags: dict[str, list[dict[str, str]]] = defaultdict(list)
    for (env_id, variant), runs in groups.items():
        flags[variant] += [run.flags for run in runs]
        [(seed, count)] = Counter(run.seed for run in runs).most_common(1)
        if count > 1 and seed is not None:
            notes.append(f"{count} runs of {variant} on {env_id} have the seed {seed}, so they are not independent.")
    ranked = {standing.variant for standing in standings}
    for variant in flags if len(flags) > 1 else []:
        if variant not in ranked:
            notes.append(f"{variant} is not ranked: it lacks a finished run with a return on some task.")
        elif names := varying(flags[variant]):
            notes.append(f"{variant} is ranked as one variant, but its tasks differ in {', '.join(names)}.")
    return [f"Note: {as_text(note)}" for note in notes]


def render(groups: Groups, baseline: str, root: Path) -> str:
    parts = [results_table(groups), LEGEND]
    if any(variant != baseline for _, variant in groups):
        parts += [differences_table(groups, baseline), "Welch's 95% interval on the difference of the means."]
    if unfinished := [run for runs in groups.values() for run in runs if run.status != "finished"]:
        rows = [[as_text(folder_of(run, root)), run.status, f"{run.metrics['steps']:,.0f}"] for run in unfinished]
        parts += ["These runs are not in the means:", table(["Run", "Status", "Steps"], rows)]
    return "\n\n".join(parts)


def folder_of(run: Run, root: Path | None) -> str:
    return (run.folder.relative_to(root) if root else run.folder).as_posix()


def write_csv(groups: Groups, path: Path, root: Path | None = None) -> None:
    runs = [run for group in groups.values() for run in group]
    flags = varying(run.flags for run in runs)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        header = ["env_id", "variant", "seed", "status", *runs[0].metrics, "folder"]
        names = [name.replace("-", "_") for name in flags]
        writer.writerow(header + [as_cell(f"flag_{name}" if name in header else name) for name in names])
        for run in runs:
            numbers = [
                "" if math.isnan(v) else f"{v:.0f}" if abs(v) >= 1e4 else f"{v:.4g}" for v in run.metrics.values()
            ]
            texts = [folder_of(run, root), *(run.flags.get(name, "") for name in flags)]
            identity = [as_cell(run.env_id), as_cell(run.variant), run.seed, run.status]
            writer.writerow([*identity, *numbers, *map(as_cell, texts)])


def write_figures(groups: Groups, standings: list[Standing], baseline: str, args: argparse.Namespace) -> list[str]:
    """Returns the paragraphs of Markdown that show them."""
    variants = list(dict.fromkeys(variant for _, variant in groups))
    by_merit = list(dict.fromkeys([baseline, *(standing.variant for standing in standings), *variants]))
    chosen = args.plot or by_merit[:MOST_PLOTTED]
    shown = {key: runs for key, runs in groups.items() if key[1] in chosen}
    parts = [f"The figures show {len(chosen)} of {len(variants)} variants."] if len(shown) < len(groups) else []
    if len(standings) > 1 and any(standing.variant in chosen for standing in standings):
        plotted = list(dict.fromkeys(variant for _, variant in shown))
        plot_ranking(standings, plotted, args.out / "ranking.png", args.formats)
        parts.append("![The ranking](ranking.png)")
    for tag in dict.fromkeys([RETURN, *args.tags]):
        stem, title = ("curves", "Training return") if tag == RETURN else (re.sub(r"\W", "_", f"curves_{tag}"),) * 2
        for axis, label in AXIS_LABELS.items():
            plot_curves(shown, axis, args.out / f"{stem}_{axis}.png", tag, args.formats)
            parts.append(f"![{title} over {label}]({stem}_{axis}.png)")
    return parts


def fixed_scale(text: str) -> tuple[str, float, float]:
    env_id, _, ends = text.rpartition("=")
    try:
        zero, one = map(float, ends.split(":"))
        if -math.inf < zero < one < math.inf:
            return env_id, zero, one
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not ENV_ID=LOW:HIGH, as in Hopper-v5=0:3000")


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    many: dict = {"nargs": "+", "action": "extend", "default": []}
    add("dir", type=Path, help="searched for runs at any depth")
    add("--baseline", metavar="VARIANT", help="what the others are compared with (default: the first)")
    add("--scale", **many, type=fixed_scale, metavar="ENV_ID=LOW:HIGH", help="the returns that rank as 0 and 1")
    add("--tags", **many, metavar="TAG", help="logged tags to plot, beside the training return")
    add("--plot", **many, metavar="VARIANT", help=f"(default: the baseline and the best, {MOST_PLOTTED} in all)")
    add("--formats", **many, choices=["png", "pdf", "svg"], help="of the figures; PNG is always written")
    add("--out", type=Path, metavar="DIR", help="where the report goes (default: beside the runs)")
    args = parser.parse_args(argv)
    args.out = args.out or args.dir
    return args


def require_known(flag: str, given: list[str], kind: str, known: list[str]) -> None:
    for name in given:
        if name not in known:
            raise SystemExit(f"error: {flag} {name}: no such {kind}. Choose from {', '.join(dict.fromkeys(known))}.")


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    runs = find_runs(args.dir, args.tags)
    if not runs:
        raise SystemExit(f"error: no runs under {args.dir}: it holds neither a sweep.json nor TensorBoard event files")
    groups, scales = group_runs(runs), task_scales(runs)
    variants = [run.variant for run in runs]
    baseline = variants[0] if args.baseline is None else args.baseline
    require_known("--baseline", [baseline], "variant", variants)
    require_known("--plot", args.plot, "variant", variants)
    require_known("--tags", args.tags, "tag", [tag for run in runs for tag in run.curves])
    require_known("--scale", [env_id for env_id, _, _ in args.scale], "env with a return", list(scales))
    scales |= {env_id: scales[env_id]._replace(zero=zero, one=one) for env_id, zero, one in args.scale}

    standings = rank(runs, scales, baseline)
    parts = [render(groups, baseline, args.dir)]
    if len(standings) > 1:
        parts += [ranking_table(standings, baseline), RANKING_LEGEND, scales_table(scales)]
    parts += cautions(groups, standings)
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        write_csv(groups, args.out / "runs.csv", args.dir)
        page = "\n\n".join(parts + write_figures(groups, standings, baseline, args))
        (args.out / "report.md").write_text(page.replace("$", r"\$") + "\n", encoding="utf-8")  # GitHub's maths
    except OSError as error:
        raise SystemExit(f"error: cannot write the report: {error}. Choose another --out.") from None
    finally:
        print("\n\n".join(parts), flush=True)
    print(f"\nWrote report.md, runs.csv and the figures to {args.out}", file=sys.stderr)
