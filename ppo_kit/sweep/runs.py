"""Find the runs under a folder, ours and CleanRL's, and reduce each to a few numbers."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ppo_kit.sweep.events import EVENT_FILES, Series, read_events
from ppo_kit.sweep.labels import completed, settings_of, tell_apart
from ppo_kit.sweep.manifest import LOG, MANIFEST, Job, read_manifest, read_summary

RETURN = "charts/episodic_return"
WINDOW = 0.05  # "final" values and the curves average over this share of a run's steps
CLEANRL_FOLDER = re.compile(r"(?P<env_id>.+?)__(?P<exp_name>.+)__(?P<seed>\d+)__\d+")


@dataclass
class Run:
    folder: Path
    env_id: str
    variant: str
    seed: int | None
    status: str
    returns: Series | None  # the training return, smoothed
    metrics: dict[str, float]  # NaN where the run did not log it
    flags: dict[str, str] = field(default_factory=dict)  # those that can change a result
    curves: dict[str, Series | None] = field(default_factory=dict)  # every tag; smoothed if asked for, or else None

    def curve(self, tag: str) -> Series | None:
        return self.returns if tag == RETURN else self.curves.get(tag)


def smooth(series: Series | None) -> Series | None:
    """Replace each value by the mean over the WINDOW of steps that ends there."""
    if series is None:
        return None
    steps, seconds, values = np.array(series)[:, series.steps.argsort(kind="stable")]
    starts, ends = np.searchsorted(steps, steps - WINDOW * steps[-1]), np.arange(1, len(steps) + 1)
    bounds = np.column_stack([starts, ends]).ravel()  # a running total would carry one NaN to the end
    return Series(steps, seconds, np.add.reduceat(np.append(values, 0), bounds)[::2] / (ends - starts))


def load_run(folder: Path, job: Job | None = None, variant: str | None = None, tags: Sequence[str] = ()) -> Run:
    summary = read_summary(folder)
    scalars, texts = read_events(folder)
    returns, kl = smooth(scalars.get(RETURN)), smooth(scalars.get("losses/mean_kl_divergence"))
    metrics: dict[str, Any] = {
        "steps": max((series.steps.max() for series in scalars.values()), default=0),
        "eval_return": (summary.get("eval") or {}).get("episodic_return"),
        "train_return": returns.values[-1] if returns else None,
        "seconds": summary.get("elapsed_s", max((series.seconds[-1] for series in scalars.values()), default=None)),
        "epochs": scalars["update/epochs"].values.mean() if "update/epochs" in scalars else None,
        "final_kl": kl.values[-1] if kl else None,
    }
    if job:
        status = summary.get("status", "no result" if (folder / LOG).exists() else "missing")
        args: dict[str, Any] = summary.get("args", {}) | {"env_id": job.env_id, "exp_name": variant, "seed": job.seed}
    elif summary:
        args, status = summary.get("args", {}), summary.get("status", "unknown")
    else:  # CleanRL: a table of flags in the event file, and one evaluation episode per "step" after training
        named = CLEANRL_FOLDER.fullmatch(folder.resolve().name)
        table = re.findall(r"^\|(\w+)\|(.*)\|$", texts.get("hyperparameters/text_summary", ""), re.MULTILINE)
        args = (named.groupdict() if named else {}) | dict(table)
        last_update = int(args.get("total_timesteps", 0)) - int(args.get("batch_size", 0))
        status = "finished" if scalars and metrics["steps"] > last_update else "unfinished"
        if "eval/episodic_return" in scalars:
            metrics["eval_return"] = scalars["eval/episodic_return"].values.mean()
    return Run(
        folder=folder,
        env_id=args.get("env_id", "unknown"),
        variant=args.get("exp_name") or folder.name,
        seed=int(args["seed"]) if "seed" in args else None,
        status=status,
        returns=returns,
        metrics={name: math.nan if value is None else float(value) for name, value in metrics.items()},
        flags=settings_of(args),
        curves={tag: smooth(series) if tag in tags else None for tag, series in scalars.items()},
    )


def find_runs(root: Path, tags: Sequence[str] = ()) -> list[Run]:
    """Every run that a sweep under `root` planned, started or not, then every other folder with an event file."""
    planned = {
        path.parent / job.name: job for path in sorted(root.rglob(MANIFEST)) for job in read_manifest(path.parent)
    }
    name_sweeps = len({folder.parent for folder in planned}) > 1  # two sweeps may use one variant name
    name_scripts = len({Path(job.script).stem for job in planned.values()}) > 1
    runs, by_command = [], defaultdict(list)
    for folder, job in planned.items():
        label = [folder.parent.relative_to(root).as_posix()] * name_sweeps + [Path(job.script).stem] * name_scripts
        runs.append(run := load_run(folder, job, "/".join([*label, job.variant]), tags))
        by_command[run.env_id, run.variant, *job.flags].append(run)
    for siblings in by_command.values():
        recorded = {name: value for run in siblings for name, value in run.flags.items()}
        for run in siblings:
            run.flags = completed(run.flags, recorded)
    others = {path.parent for path in root.rglob(EVENT_FILES)} - set(planned)
    runs += [load_run(folder, tags=tags) for folder in sorted(others)]
    for run, name in zip(runs, tell_apart([(run.env_id, run.variant, run.flags) for run in runs]), strict=True):
        run.variant = name
    return runs
