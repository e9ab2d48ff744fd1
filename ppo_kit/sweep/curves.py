"""The report's figures. Curves have a panel for each env and a colour for each variant."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from ppo_kit.sweep.events import Series
from ppo_kit.sweep.intervals import mean_interval
from ppo_kit.sweep.ranking import Standing
from ppo_kit.sweep.runs import RETURN, Run

AXIS_LABELS = {"steps": "environment steps", "seconds": "wall-clock time (s)"}
FEW_SEEDS = 5  # up to this many are each drawn; more get a band
STYLE: Any = {
    "text.parse_math": False,  # names are text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.alpha": 0.3,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "savefig.dpi": 150,
    "savefig.bbox": "tight",
}


def mean_curve(curves: list[Series], axis: str, until: float = math.inf) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Grid, mean and half-width from where every run has a value. A run that ends sooner keeps its last."""
    xs = [getattr(curve, axis) for curve in curves]
    grid = np.linspace(max(x[0] for x in xs), min(until, max(x[-1] for x in xs)), 200)
    return grid, *mean_interval(np.array([np.interp(grid, x, c.values) for x, c in zip(xs, curves, strict=True)]))


def draw_seeds(panel: Axes, curves: list[Series], axis: str, colour: Any) -> None:
    """The mean, only where every seed has data. Its band never leaves the range of the seeds."""
    xs = [getattr(curve, axis) for curve in curves]
    start, end = max(x[0] for x in xs), min(x[-1] for x in xs)
    has_band = len(curves) > FEW_SEEDS and start < end
    alpha, width = (0.35, 0.7) if start <= end else (1, 1)  # one run may compile for longer than another lasts
    for x, curve in zip(xs, curves, strict=True):
        shown = x >= end if has_band else slice(None)
        marker = "." if len(x) == 1 else None
        panel.plot(x[shown], curve.values[shown], color=colour, alpha=alpha, linewidth=width, marker=marker)
    if start <= end:
        grid, mean, half_width = mean_curve(curves, axis, until=end)
        panel.plot(grid, mean, color=colour, linewidth=2, marker="o" if start == end else None, zorder=3)
    if has_band:
        seeds = np.array([np.interp(grid, x, curve.values) for x, curve in zip(xs, curves, strict=True)])
        low, high = np.clip([mean - half_width, mean + half_width], seeds.min(axis=0), seeds.max(axis=0))
        panel.fill_between(grid, low, high, color=colour, alpha=0.2, linewidth=0)


def colours_of(variants: list[str]) -> dict[str, Any]:
    palette = colormaps["tab10" if len(variants) <= 10 else "tab20"]
    return {variant: palette(index % palette.N) for index, variant in enumerate(dict.fromkeys(variants))}


def save(figure: Figure, path: Path, formats: Sequence[str]) -> None:
    for each in [path, *(path.with_suffix(f".{suffix}") for suffix in formats)]:
        figure.savefig(each)


@rc_context(STYLE)
def plot_curves(
    groups: dict[tuple[str, str], list[Run]], axis: str, path: Path, tag: str = RETURN, formats: Sequence[str] = ()
) -> None:
    env_ids = list(dict.fromkeys(env_id for env_id, _ in groups))
    colours = colours_of(list(dict.fromkeys(variant for _, variant in groups)))
    columns = 2 if len(env_ids) == 4 else min(3, len(env_ids))
    rows = math.ceil(len(env_ids) / columns)
    legend = {variant: Line2D([], [], color=colour, linewidth=2) for variant, colour in colours.items()}
    width = max(5.5, 3.6 * columns)
    legend_columns = max(1, min(len(legend), int(width / (0.6 + 0.07 * max(map(len, legend))))))
    figure = Figure(figsize=(width, 3 * rows + 0.25 * math.ceil(len(legend) / legend_columns)), layout="constrained")
    for index, env_id in enumerate(env_ids):
        panel = figure.add_subplot(rows, columns, index + 1)
        done = planned = 0
        for variant, colour in colours.items():
            runs = groups.get((env_id, variant), [])
            done, planned = done + sum(run.status == "finished" for run in runs), planned + len(runs)
            curves = [(run.status, curve) for run in runs if (curve := run.curve(tag))]
            if finished := [curve for status, curve in curves if status == "finished"]:
                draw_seeds(panel, finished, axis, colour)
            for curve in [curve for status, curve in curves if status != "finished"]:
                panel.plot(getattr(curve, axis), curve.values, color=colour, linestyle=":", linewidth=1)
                legend["an unfinished run"] = Line2D([], [], color="grey", linestyle=":")
        panel.set_title(env_id + (f" ({done} of {planned} runs)" if done < planned else ""))
        panel.set(xlabel=AXIS_LABELS[axis], xlim=(0, None))
        if index % columns == 0:
            panel.set_ylabel("training return" if tag == RETURN else tag)
        panel.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        if axis == "steps":
            panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.grid()
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=legend_columns, frameon=False)
    save(figure, path, formats)


@rc_context(STYLE)
def plot_ranking(standings: list[Standing], variants: list[str], path: Path, formats: Sequence[str] = ()) -> None:
    """The interquartile means of `variants` with their intervals, in the colours of the curves."""
    colours = colours_of(variants)
    shown = [standing for standing in standings if standing.variant in colours]
    size = 4 + 0.08 * max(map(len, variants)), 0.8 + 0.3 * len(shown)
    figure = Figure(figsize=size, layout="constrained")
    panel = figure.add_subplot()
    for row, standing in enumerate(shown):
        panel.plot([standing.iqm.low, standing.iqm.high], [row, row], color=colours[standing.variant], linewidth=2)
        panel.plot(standing.iqm.value, row, "o", color=colours[standing.variant])
    panel.set_yticks(range(len(shown)), [standing.variant for standing in shown])
    panel.set(xlabel="IQM of the normalized return", ylim=(len(shown) - 0.5, -0.5))
    panel.grid(axis="x")
    save(figure, path, formats)
