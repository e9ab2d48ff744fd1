"""Learning curves: one panel an env, one colour a variant, the mean over seeds inside its 95% band."""

import math
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from ppo_sweep.events import Series
from ppo_sweep.intervals import mean_interval
from ppo_sweep.runs import Run

AXIS_LABELS = {"steps": "environment steps", "seconds": "wall-clock time (s)"}


def mean_curve(curves: list[Series], axis: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Grid, mean and half-width from where every run has a return. A run that ends sooner keeps its last value."""
    xs = [getattr(curve, axis) for curve in curves]
    grid = np.linspace(max(x[0] for x in xs), max(x[-1] for x in xs), 200)
    return grid, *mean_interval(np.array([np.interp(grid, x, c.values) for x, c in zip(xs, curves, strict=True)]))


def plot_curves(groups: dict[tuple[str, str], list[Run]], axis: str, path: Path) -> None:
    env_ids = list(dict.fromkeys(env_id for env_id, _ in groups))
    variants = list(dict.fromkeys(variant for _, variant in groups))
    palette = colormaps["tab10" if len(variants) <= 10 else "tab20"]
    colours = {variant: palette(index % palette.N) for index, variant in enumerate(variants)}
    columns = min(3, len(env_ids))
    rows = math.ceil(len(env_ids) / columns)
    figure = Figure(figsize=(max(6.4, 4.2 * columns), 3.2 * rows + 0.6), layout="constrained")
    panels = {env_id: figure.add_subplot(rows, columns, index + 1) for index, env_id in enumerate(env_ids)}
    legend = {variant: Line2D([], [], color=colour) for variant, colour in colours.items()}
    for (env_id, variant), runs in groups.items():
        panel, colour = panels[env_id], colours[variant]
        if finished := [run.returns for run in runs if run.returns and run.status == "finished"]:
            grid, mean, half_width = mean_curve(finished, axis)
            panel.plot(grid, mean, color=colour, marker="o" if grid[0] == grid[-1] else None)
            panel.fill_between(grid, mean - half_width, mean + half_width, color=colour, alpha=0.18, linewidth=0)
        for curve in [run.returns for run in runs if run.returns and run.status != "finished"]:
            panel.plot(getattr(curve, axis), curve.values, color=colour, linestyle=":", linewidth=1)
            legend["an unfinished run"] = Line2D([], [], color="grey", linestyle=":")
    for env_id, panel in panels.items():
        runs = [run for (group_env, _), group in groups.items() if group_env == env_id for run in group]
        done = sum(run.status == "finished" for run in runs)
        panel.set_title(env_id + (f" ({done} of {len(runs)} runs)" if done < len(runs) else ""), parse_math=False)
        panel.set(xlabel=AXIS_LABELS[axis], ylabel="training return", xlim=(0, None))
        if axis == "steps":
            panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    box = figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=columns + 2, frameon=False)
    for text in box.get_texts():
        text.set_parse_math(False)
    figure.savefig(path, dpi=110)
