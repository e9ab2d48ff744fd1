import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ppo_kit.sweep.ranking import interquartile_mean, iqm_interval, probability_of_improvement


def tasks(*rows):
    return [np.array(row, float) for row in rows]


def test_the_iqm_ignores_the_outer_quarters():
    assert interquartile_mean(tasks([-1e9, 1, 2, 3], [4, 11, 12, 1e9])) == pytest.approx(5)


@given(st.integers(1, 6), st.integers(1, 9), st.integers(0, 99))
def test_with_equal_seeds_the_iqm_is_scipys_trimmed_mean(num_tasks, num_runs, seed):
    scores = np.random.default_rng(seed).normal(size=(num_tasks, num_runs))
    assert interquartile_mean(list(scores)) == pytest.approx(stats.trim_mean(scores, 0.25, axis=None))


def test_a_task_with_more_seeds_weighs_no_more():
    assert interquartile_mean(tasks([0] * 2, [1] * 30)) == pytest.approx(0.5)


def test_the_bootstrap_resamples_runs_and_not_tasks():
    assert iqm_interval(tasks([0, 0], [1, 1], [2, 2], [9, 9])) == pytest.approx((1.5, 1.5, 1.5))


def test_the_interval_is_that_of_scipys_stratified_bootstrap():
    scores = list(np.random.default_rng(1).normal([[0], [1], [3]], size=(3, 12)))
    expected = stats.bootstrap(
        scores, lambda *rows, axis: stats.trim_mean(np.concatenate(rows, axis), 0.25, axis), method="percentile", rng=0
    )
    assert iqm_interval(scores)[1:] == pytest.approx(tuple(expected.confidence_interval), abs=0.03)


def test_one_seed_gives_no_interval():
    assert math.isnan(iqm_interval(tasks([1, 2], [3])).low)
    assert math.isnan(probability_of_improvement(tasks([1, 2]), tasks([3])).high)


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        (tasks([3, 4]), tasks([1, 2]), (1, 1, 1)),
        (tasks([1, 1]), tasks([1, 1]), (0.5, 0.5, 0.5)),
        (tasks([3, 4], [0, 1, 2]), tasks([1, 2], [900, 901]), (0.5, 0.5, 0.5)),
        (tasks([0] * 8 + [2] * 8), tasks([1, 1]), (0.5, 4 / 16, 12 / 16)),  # the quantiles of Binomial(16, 1/2)
    ],
)
def test_the_probability_of_improvement_in_cases_known_by_hand(ours, theirs, expected):
    assert probability_of_improvement(ours, theirs) == pytest.approx(expected)


@given(*[st.lists(st.integers(0, 5), min_size=1, max_size=8)] * 2)
def test_the_probability_of_improvement_is_the_mann_whitney_statistic(x, y):
    expected = stats.mannwhitneyu(x, y).statistic / len(x) / len(y)
    assert probability_of_improvement(tasks(x), tasks(y)).value == pytest.approx(expected)
