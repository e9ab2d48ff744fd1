"""Known answers and properties of the formulas."""

import math
import types

import pytest
import torch
from harness import assert_same, played
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal, kl_divergence

seeds = st.integers(0, 2**31)


def column(*values):
    return torch.tensor(values)[:, None]


def gae(script, rewards, values, next_values, terminated, truncated, gamma, gae_lambda, traces=None):
    rollout = types.SimpleNamespace(rewards=rewards, terminated=terminated, done=terminated | truncated)
    traces = torch.ones_like(values) if traces is None else traces
    return script.compute_gae(rollout, values, next_values, gae_lambda * traces, gamma)


@pytest.mark.parametrize(("terminated", "truncated", "expected"), [(0, 1, 5.5), (1, 0, 1.0), (1, 1, 1.0)])
def test_only_a_timeout_bootstraps_from_the_final_observation(script, terminated, truncated, expected):
    flags = column(bool(terminated)), column(bool(truncated))
    advantages = gae(script, column(1.0), column(2.0), column(5.0), *flags, 0.9, 0.95)
    assert advantages.item() == pytest.approx(expected - 2)


def test_gae_worked_out_on_paper(script):
    no, timeout, zero = column(False, False, False), column(False, True, False), column(0.0, 0.0, 0.0)
    advantages = gae(script, column(1.0, 2.0, 4.0), zero, column(0.0, 6.0, 2.0), no, timeout, 0.5, 0.5)
    assert advantages.flatten().tolist() == [2.25, 5.0, 5.0]


@given(seeds, st.integers(0, 6), st.booleans())
def test_nothing_after_an_episode_s_end_changes_its_advantages(script, seed, end, by_timeout):
    torch.manual_seed(seed)
    data, flags = torch.randn(3, 8, 2), torch.zeros(2, 8, 2).bool()
    flags[int(by_timeout), end] = True
    before = gae(script, *data, *flags, 0.9, 0.8)
    data[:, end + 1 :] += 1
    after = gae(script, *data, *flags, 0.9, 0.8)
    assert_same(after[: end + 1], before[: end + 1])


@given(seeds, st.integers(0, 11))
def test_an_action_that_the_policy_would_no_longer_take_hides_what_followed_it(script, seed, step):
    rewards, values, next_values, ends = torch.randn(4, 12, 3, generator=torch.Generator().manual_seed(seed))
    traces, rest = torch.ones(12, 3), (values, next_values, ends > 1.5, ends < -1.5, 0.9, 0.8)
    traces[step] = 0
    plain, richer = (gae(script, x, *rest, traces) for x in (rewards, rewards + (torch.arange(12) >= step)[:, None]))
    assert_same(richer[:step], plain[:step])
    assert (richer[step:] > plain[step:]).all()


@given(seeds)
def test_gaussians_agree_with_torch_distributions(script, seed):
    torch.manual_seed(seed)
    mean_a, log_a, mean_b, log_b, x = torch.randn(5, 4, 3).double()
    a, b = Normal(mean_a, log_a.exp()), Normal(mean_b, log_b.exp())
    assert_same(script.gaussian_kl(mean_a, log_a, mean_b, log_b), kl_divergence(a, b).sum(-1), 1e-9)
    assert_same(script.gaussian_log_prob(x, mean_a, log_a), a.log_prob(x).sum(-1), 1e-9)


def test_a_narrow_gaussian_has_no_kl_with_itself(script):
    mean, log_std = torch.randn(6), torch.full((6,), math.log(0.01))
    assert script.gaussian_kl(mean, log_std, mean, log_std) == 0


@given(seeds, st.lists(st.integers(1, 40), min_size=1, max_size=5))
def test_a_normalizer_reads_the_moments_of_all_it_saw_however_they_came(script, seed, sizes):
    torch.manual_seed(seed)
    data, norm = 100 + 5 * torch.randn(sum(sizes), 3), script.RunningNorm(3)
    for chunk in data.split(sizes):
        norm.update(chunk)
    assert_same((norm.mean, norm.var), (data.mean(0), data.var(0, correction=0)), 1e-3)
    assert norm(torch.tensor([1e9, -1e9, 1e9])).tolist() == [10, -10, 10]


def test_the_reward_scaler_s_return_starts_over_with_the_episode_and_not_with_the_rollout(script):
    scaler, ones = script.RewardScaler(0.9), torch.ones(4, 1)
    scaler.update(played(ones, column(False, False, True, False)))
    assert_same(scaler(ones).float(), ones / column(1, 1.9, 2.71, 1).std(correction=0), 1e-5)
    scaler.update(played(ones[:1], column(False)))
    assert_same(scaler(ones).float(), ones / column(1, 1.9, 2.71, 1, 1.9).std(correction=0), 1e-5)
    (off := script.RewardScaler(0.9, enabled=False)).update(played(50 * ones, ones < 0))
    assert_same(off(50 * ones), 50 * ones)


@pytest.mark.parametrize(
    ("lr", "kl", "stopped_at", "expected"),
    [
        (3e-4, 0.021, None, 2e-4),
        (3e-4, 0.019, None, 3e-4),
        (3e-4, 0.006, None, 3e-4),
        (3e-4, 0.004, None, 4.5e-4),
        (3e-4, 0.01, 0.4, 2e-4),  # an early stop counts as too high
        (3e-4, 0.001, 0.6, 3e-4),  # a late one at least does not raise the rate
        (1e-5, 1.0, None, 1e-5),
        (9e-3, 0.0, None, 1e-2),
    ],
)
def test_the_learning_rate_follows_the_kl(script, lr, kl, stopped_at, expected):
    assert script.adapt_lr(lr, 0.01, kl, stopped_at) == pytest.approx(expected)


def test_a_ratio_past_the_clip_gives_no_gradient_unless_that_would_help_it_back(script):
    agent, _, batch, args = script.learner(
        norm_adv=False, vf_coef=0.0, bound_coef=0.0, clip_coef=0.2, std_bonus=0.0, kl_coef=0.0
    )
    for advantage, expected in ((1.0, -1.2), (-1.0, 2.0)):
        doubled = batch._replace(log_probs=batch.log_probs - math.log(2), advantages=torch.full((32,), advantage))
        loss, metrics = script.ppo_loss(agent, doubled, args)
        assert (loss.item(), metrics["clipfrac"].item()) == pytest.approx((expected, 1), abs=1e-5)
        assert torch.autograd.grad(loss, agent.log_std)[0].any() == (advantage < 0)


@pytest.mark.parametrize(("clip", "expected"), [(True, 0.32), (False, 0.0)])
def test_a_value_that_jumped_to_its_target_is_charged_as_if_clipped(script, clip, expected):
    agent, _, batch, args = script.learner(clip_vloss=clip, clip_coef=0.2)
    _, metrics = script.ppo_loss(agent, batch._replace(values=batch.values - 1, returns=batch.values), args)
    assert metrics["value_loss"].item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("bound", "expected"), [(1.0, 8.0), (math.inf, 0.0)])
def test_means_are_charged_only_outside_real_bounds(script, bound, expected):
    agent, _, batch, args = script.learner(env_kwargs={"low": -bound, "high": bound})
    assert script.ppo_loss(agent, batch, args)[1]["bound_loss"] == 0
    agent.actor[-1].bias.data[:] = torch.tensor([3.0, -3.0])
    assert script.ppo_loss(agent, batch, args)[1]["bound_loss"].item() == pytest.approx(expected, abs=0.1)


@given(seeds, st.integers(1, 40), st.integers(1, 40), st.floats(-6, 0))
def test_a_step_is_evened_out_and_keeps_its_directions_and_about_its_length(script, seed, rows, columns, size):
    torch.manual_seed(seed)
    left, values, right = torch.linalg.svd(torch.randn(rows, columns), full_matrices=False)
    step = 10**size * left @ torch.logspace(0, -1.3, len(values)).diag() @ right  # twenty times apart
    evened = left.T @ script.orthogonalized(step) @ right.T / step.norm()
    assert_same(evened, evened.diagonal().diag(), 1e-3)
    assert 0 < evened.diagonal().max() < 2 * evened.diagonal().min() and 0.6 < evened.norm() < 1.3
    assert not script.orthogonalized(0 * step).any()
