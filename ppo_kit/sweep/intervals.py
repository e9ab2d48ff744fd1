"""95% confidence intervals over seeds, each as (centre, half-width). One seed gives no width: NaN."""

import math

import numpy as np
from scipy import stats


def mean_interval(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Student's t interval on the mean along the first axis."""
    mean = samples.mean(axis=0)
    if len(samples) < 2:
        return mean, mean * math.nan
    return mean, stats.t.ppf(0.975, len(samples) - 1) * samples.std(axis=0, ddof=1) / math.sqrt(len(samples))


def difference_interval(a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
    """Welch's interval on mean(a) - mean(b). Runs that share a seed diverge at once, so they are not paired."""
    difference = float(a.mean() - b.mean())
    if min(len(a), len(b)) < 2:
        return difference, math.nan
    if a.var() + b.var() == 0:
        return difference, 0.0
    return difference, stats.ttest_ind(a, b, equal_var=False).confidence_interval(0.95).high - difference
