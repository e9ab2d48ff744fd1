"""The departures from textbook PPO: reuse of rollouts, calmer steps and the normalized activation."""

import copy
import dataclasses

import pytest
import torch
from harness import assert_same, saved


def two_rollouts(script, shift, **flags):
    """The second is of a policy whose first action has moved by `shift`. The reward is that action."""
    args, envs, agent = script.build(reuse=2, gamma=0.0, init_std=0.5, **flags)
    for weight in (*agent.critic[-1].parameters(), agent.actor[-1].weight):
        weight.data.zero_()
    recent = []
    for mean in (0.0, shift):
        agent.actor[-1].bias.data[0] = mean
        rollout = script.rollout(args, envs, agent)
        recent.append(rollout._replace(rewards=rollout.actions[..., 0]))
    return args, agent, recent[-1], script.make_batch(agent, recent, args)


def test_old_samples_are_weighted_to_look_like_the_present_policy_s(script):
    args, agent, _, batch = two_rollouts(script, 0.1, num_envs=20, num_steps=400)
    old = (batch.rho * batch.advantages).view(400, 2, 20)[:, 0]
    assert batch.actions.view(400, 2, 20, -1)[:, 0, :, 0].mean() == pytest.approx(0, abs=0.02)
    assert old.mean() == pytest.approx(0.1, abs=0.02)
    metrics = script.ppo_loss(agent, batch, args)[1]
    assert metrics["approx_kl"] < 1e-7 and metrics["mean_kl_divergence"] < 1e-7  # the last update's move is not counted


def test_no_old_sample_counts_more_than_twice_and_the_newest_count_as_without_reuse(script):
    args, agent, rollout, batch = two_rollouts(script, 1.0, num_steps=100)
    advantages = batch.advantages.clone().requires_grad_()
    loss, _ = script.ppo_loss(agent, batch._replace(advantages=advantages), dataclasses.replace(args, norm_adv=False))
    weights = -len(advantages) * torch.autograd.grad(loss, advantages)[0].view(100, 2, 4)
    assert weights[:, 0].max() == pytest.approx(2) and weights[:, 0].min() < 0.1
    assert (batch.returns / batch.actions[:, 0]).max() == pytest.approx(1, abs=1e-4)  # and in a return at most once
    alone = script.make_batch(agent, [rollout], args)
    assert_same([x.unflatten(0, (100, 2, 4))[:, 1].flatten(0, 1) for x in batch], list(alone), 1e-5)


@pytest.mark.parametrize("shift", [0.1, 1.0])
def test_a_constant_in_the_advantages_leaves_the_gradient_as_it_is(script, shift):
    args, agent, _, batch = two_rollouts(script, shift, num_steps=100)
    batches = [batch._replace(advantages=batch.advantages + constant) for constant in (0, 5)]
    plain, moved = (torch.autograd.grad(script.ppo_loss(agent, x, args)[0], agent.actor[-1].bias) for x in batches)
    assert_same(moved, plain, 1e-4)


def test_the_sampled_kls_estimate_the_exact_one_under_reuse(script):
    args, agent, _, batch = two_rollouts(script, 0.4, num_envs=40, num_steps=400)
    agent.actor[-1].bias.data[0] += 0.2
    logged = script.ppo_loss(agent, batch, args)[1]
    for name in ("approx_kl", "old_approx_kl"):
        assert logged[name].item() == pytest.approx(logged["mean_kl_divergence"].item(), rel=0.1)


def test_the_critic_s_targets_take_the_longer_trace_and_the_advantages_their_own(script):
    args, envs, agent = script.build()
    rollout = script.rollout(args, envs, agent)
    short, long, both, floor = (
        script.make_batch(agent, [rollout], dataclasses.replace(args, gae_lambda=actor, value_lambda=critic))
        for actor, critic in [(0.2, 0.0), (0.9, 0.0), (0.2, 0.9), (0.9, 0.2)]
    )
    assert not torch.allclose(short.returns, long.returns)
    assert_same([both.advantages, both.returns], [short.advantages, long.returns])
    assert_same(list(floor), list(long))


def test_an_update_sees_the_last_few_rollouts_and_always_as_many_samples(script, monkeypatch):
    numbers, seen, make_batch = {}, [], script.make_batch

    def spy(agent, recent, args):
        seen.append([numbers.setdefault(each.actions.sum().item(), len(numbers)) for each in recent])
        return make_batch(agent, recent, args)

    monkeypatch.setattr(script.module, "make_batch", spy)
    script.train(reuse=3, total_timesteps=160)
    assert seen == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4]]


@pytest.mark.parametrize(
    ("num_envs", "reuse", "rollouts"), [(1, None, 4), (1024, None, 2), (4096, None, 1), (4096, 3, 3)]
)
def test_large_rollouts_are_not_reused_unless_that_is_asked_for(script, num_envs, reuse, rollouts):
    assert script.args(num_envs=num_envs, num_steps=16, reuse=reuse).num_rollouts == rollouts


def moved(script, advantages=1.0, **flags):
    """An update's metrics, and the weights after it."""
    agent, optimizer, batch, args = script.learner(**{"learning_rate": 0.003, "update_epochs": 20} | flags)
    metrics = script.learn(agent, optimizer, batch._replace(advantages=advantages * batch.advantages), args)
    return metrics, copy.deepcopy(agent.state_dict())


def test_the_kl_in_the_loss_shortens_an_update(script):
    free, held = (moved(script, kl_coef=weight)[0]["update/last_kl"] for weight in (0.0, 20.0))
    assert held < free / 3


def test_with_a_floor_faint_advantages_hardly_move_the_policy(script):
    calm = dict(kl_coef=0.5, std_bonus=0.0)
    kls = {
        (size, floor): moved(script, size, adv_floor=floor, **calm)[0]["update/last_kl"]
        for size in (10.0, 1e-3)
        for floor in (0.0, 0.05)
    }
    assert kls[1e-3, 0.0] == pytest.approx(kls[10.0, 0.0], rel=0.05) == pytest.approx(kls[10.0, 0.05], rel=0.2)
    assert kls[1e-3, 0.05] < kls[1e-3, 0.0] / 10


def test_the_std_bonus_is_the_entropy_bonus_over_the_number_of_actions(script):
    plain, bonus, entropy = (
        moved(script, **{"std_bonus": 0.0} | flags)[1] for flags in ({}, {"std_bonus": 0.6}, {"ent_coef": 0.3})
    )
    assert_same(bonus, entropy, 1e-5)
    assert (bonus["log_std"] > plain["log_std"]).all()


def test_the_normalized_activation_ignores_a_row_s_size_and_the_other_rows(script):
    net, x = script.mlp([5, 16, 2], "rms-elu", last_gain=1.0), torch.randn(3, 5)
    assert_same(net(x * torch.tensor([[1.0], [30.0], [0.5]]))[:2], net(x[:2]), 1e-4)


def test_a_checkpoint_s_own_flags_build_its_network_whatever_the_defaults(script):
    script.train(activation="elu")
    checkpoint = saved()
    older = {name: x for name, x in checkpoint["args"].items() if name not in ("reuse", "kl_coef")}
    envs = script.make_envs(args := script.Args(**older), 1)
    agent = script.Agent(envs.layout, envs.action_space, args)
    agent.load_state_dict(checkpoint["agent"])
    assert_same(agent(checkpoint["run"]["example"][0]), checkpoint["run"]["example"][1])


@pytest.mark.parametrize("flags", [{"reuse": 0}, {"reuse": 10**7}, {"kl_coef": -1.0}, {"adv_floor": float("nan")}])
def test_a_value_that_makes_no_sense_is_refused(script, flags):
    assert f"--{next(iter(flags)).replace('_', '-')} " in script.refusal(**flags)
