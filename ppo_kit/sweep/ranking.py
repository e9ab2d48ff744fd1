"""Rank variants across tasks, after Agarwal et al. (2021), "Deep RL at the Edge of the Statistical Precipice".

Scores are a list with an array for each task. Its last axis holds the runs, and any before it hold resamples.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ppo_kit.sweep.runs import Run

RESAMPLES = 2000


class Estimate(NamedTuple):
    value: float
    low: float  # of a 95% interval; NaN where a task has a single run
    high: float


class Scale(NamedTuple):
    metric: str
    zero: float
    one: float


class Standing(NamedTuple):
    variant: str
    scored: int
    planned: int
    iqm: Estimate
    beats_baseline: Estimate | None
    beats_next: Estimate | None


def interquartile_mean(scores: list[np.ndarray]) -> np.ndarray:
    """The mean without the best and the worst quarter of the runs, rounded down. Every task weighs the same."""
    values = np.concatenate(scores, axis=-1)
    weights = np.concatenate([np.full(task.shape[-1], 1 / task.shape[-1] / len(scores)) for task in scores])
    order, cut = values.argsort(axis=-1), len(weights) // 4 / len(weights)
    kept = np.diff(weights[order].cumsum(axis=-1).clip(cut, 1 - cut), prepend=cut)
    return (np.take_along_axis(values, order, axis=-1) * kept).sum(axis=-1) / kept.sum(axis=-1)


def estimate(value: float, resampled: np.ndarray, scores: list[np.ndarray]) -> Estimate:
    low, high = np.percentile(resampled, [2.5, 97.5]) if min(map(len, scores)) > 1 else (math.nan, math.nan)
    return Estimate(float(value), float(low), float(high))


def iqm_interval(scores: list[np.ndarray]) -> Estimate:
    """By the stratified bootstrap: the runs are drawn again within each task."""
    rng = np.random.default_rng(0)
    resamples = [rng.choice(task, (RESAMPLES, len(task))) for task in scores]
    return estimate(float(interquartile_mean(scores)), interquartile_mean(resamples), scores)


def probability_of_improvement(ours: list[np.ndarray], theirs: list[np.ndarray]) -> Estimate:
    """That on a task drawn at random, a run of ours beats one of theirs. A tie counts half."""
    rng = np.random.default_rng(0)
    chances, resampled = [], []
    for x, y in zip(ours, theirs, strict=True):
        wins = (np.sign(x[:, None] - y) + 1) / 2
        x_shares, y_shares = (rng.multinomial(n, np.full(n, 1 / n), RESAMPLES) / n for n in wins.shape)
        chances.append(wins.mean())
        resampled.append((x_shares @ wins * y_shares).sum(axis=1))
    return estimate(float(np.mean(chances)), np.mean(resampled, axis=0), ours + theirs)


def returns_of(runs: list[Run], metric: str) -> np.ndarray:
    values = np.array([run.metrics[metric] for run in runs if run.status == "finished"])
    return values[np.isfinite(values)]


def task_scales(runs: list[Run]) -> dict[str, Scale]:
    """For each task, 0 is the untrained policy and 1 the best run. Where most runs learned nothing, 0 is the worst."""
    scales = {}
    for env_id in dict.fromkeys(run.env_id for run in runs):
        task = [run for run in runs if run.env_id == env_id]
        metric = max(["eval_return", "train_return"], key=lambda name: len(returns_of(task, name)))
        if len(returns := returns_of(task, metric)):
            untrained = float(np.median([run.returns.values[0] for run in task if run.returns] or [math.inf]))
            zero = untrained if untrained < np.median(returns) else returns.min()
            scales[env_id] = Scale(metric, zero, returns.max())
    return scales


def normalized_scores(runs: list[Run], scales: dict[str, Scale]) -> list[np.ndarray]:
    return [
        (returns_of([run for run in runs if run.env_id == env_id], metric) - zero) / (one - zero or 1)
        for env_id, (metric, zero, one) in scales.items()
    ]


def rank(runs: list[Run], scales: dict[str, Scale], baseline: str) -> list[Standing]:
    """The variants that have a score on every task, the best first."""
    by_variant = defaultdict(list)
    for run in runs:
        by_variant[run.variant].append(run)
    scores = {name: normalized_scores(group, scales) for name, group in by_variant.items()}
    iqms = {name: iqm_interval(tasks) for name, tasks in scores.items() if tasks and all(map(len, tasks))}
    order = sorted(iqms, key=lambda name: -iqms[name].value)

    def beats(name: str, other: str | None) -> Estimate | None:
        return probability_of_improvement(scores[name], scores[other]) if other in iqms and other != name else None

    return [
        Standing(
            variant=name,
            scored=sum(map(len, scores[name])),
            planned=len(by_variant[name]),
            iqm=iqms[name],
            beats_baseline=beats(name, baseline),
            beats_next=beats(name, following),
        )
        for name, following in zip(order, [*order[1:], None], strict=False)
    ]
