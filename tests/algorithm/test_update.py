"""Minibatches, the early stop and rejected steps."""

import copy
import math

import pytest
import torch
from harness import assert_same, curves, saved, summary


def intercept(script, monkeypatch, change):
    """Pass each minibatch's (number, batch, loss, metrics) through `change`, which returns the loss."""
    real, batches = script.ppo_loss, []

    def ppo_loss(agent, batch, args):
        loss, metrics = real(agent, batch, args)
        batches.append(batch)
        return change(len(batches) - 1, loss, metrics), metrics

    monkeypatch.setattr(script.module, "ppo_loss", ppo_loss)
    return batches


@pytest.mark.parametrize(
    ("target", "kls", "epochs", "steps", "measured"),
    [(0.2, [0.15, 0.18, 0.19], 1, 3, 3), (0.1, [0.05, 0.12, 0.08], 4, 1, 2)],
)
def test_the_kl_is_tested_before_each_step_and_a_stop_ends_both_loops(
    script, monkeypatch, target, kls, epochs, steps, measured
):
    def scripted(i, loss, metrics):
        metrics["approx_kl"] = torch.tensor(kls[i])
        return loss

    agent, optimizer, batch, args = script.learner(target_kl=target, num_minibatches=3, update_epochs=epochs)
    batches = intercept(script, monkeypatch, scripted)
    metrics = script.learn(agent, optimizer, batch, args)
    assert len(batches) == measured
    assert metrics["update/optimizer_steps"] == optimizer.state_dict()["state"][0]["step"] == steps
    assert metrics["losses/approx_kl"] == pytest.approx(sum(kls[:measured]) / measured)
    assert metrics["update/early_stopped"] == (steps < measured)
    if steps < measured:
        where = [metrics[f"update/stop_{what}"] for what in ("epoch", "minibatch", "kl")]
        assert where == pytest.approx([0, 1, 0.12])


def test_every_sample_is_used_once_an_epoch_in_a_new_order(script, monkeypatch):
    agent, optimizer, batch, args = script.learner(num_envs=5, num_steps=13, num_minibatches=8)
    batches = intercept(script, monkeypatch, lambda i, loss, metrics: loss)
    metrics = script.learn(agent, optimizer, batch, args)
    epochs = [torch.cat([b.actions[:, 0] for b in batches[i : i + 8]]).tolist() for i in (0, 8)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(batch.actions[:, 0].tolist()) and epochs[0] != epochs[1]
    assert {len(b.actions) for b in batches} == {8, 9}
    assert all(map(math.isfinite, metrics.values()))


def test_without_learning_the_ratio_is_one_from_the_first_update_on(script):
    script.train(learning_rate=0.0, desired_kl=None)
    logged = curves()
    for tag in ("approx_kl", "mean_kl_divergence", "clipfrac"):
        assert [abs(value) < 1e-6 for _, value in logged[f"losses/{tag}"]] == [True] * 3


def test_an_infinite_gradient_leaves_weights_and_adam_alone(script, monkeypatch):
    agent, optimizer, batch, args = script.learner(num_minibatches=1, update_epochs=1)
    intercept(script, monkeypatch, lambda i, loss, metrics: loss * math.inf if i == 1 else loss)
    states, rejected = [], []
    for _ in range(3):
        rejected.append(script.learn(agent, optimizer, batch, args)["update/rejected_steps"])
        states.append(copy.deepcopy([agent.state_dict(), optimizer.state_dict()["state"]]))
    assert rejected == [0, 1, 0]
    assert_same(states[1], states[0])
    assert not torch.equal(states[2][0]["log_std"], states[1][0]["log_std"])


def test_gradients_that_stay_infinite_end_the_run(script, monkeypatch):
    intercept(script, monkeypatch, lambda i, loss, metrics: loss * math.inf)
    assert "Gradients were not finite" in script.refusal(total_timesteps=3200)
    assert summary()["status"] == "failed"


@pytest.mark.parametrize(("flags", "ceiling"), [({}, 10.0), ({"max_std": 0.8}, 0.8)])
def test_an_entropy_bonus_cannot_drive_the_deviation_up_without_end(script, flags, ceiling):
    script.train(ent_coef=100.0, learning_rate=0.5, desired_kl=None, anneal_lr=False, total_timesteps=320, **flags)
    assert_same(saved()["agent"]["log_std"].exp(), torch.tensor([ceiling, ceiling]), 1e-5)


def test_a_deviation_that_starts_above_its_ceiling_is_refused(script):
    assert "--max-std" in script.refusal(init_std=0.6, max_std=0.5)


def test_a_saved_run_takes_a_ceiling_below_the_deviation_that_it_began_with(script):
    script.train(init_std=0.6)
    script.train(init_std=0.6, max_std=0.3, total_timesteps=192)
    assert saved()["agent"]["log_std"].exp().max() < 0.3001


def test_without_a_kl_goal_the_rate_decays_linearly(script):
    script.train(learning_rate=4e-4, desired_kl=None, total_timesteps=128)
    assert [lr for _, lr in curves()["charts/learning_rate"]] == pytest.approx([4e-4, 3e-4, 2e-4, 1e-4])


def test_early_stops_lower_the_rate_although_they_cap_the_kl(script):
    script.train(learning_rate=9e-3, desired_kl=1.0, target_kl=1e-5)
    assert [lr for _, lr in curves()["charts/learning_rate"]] == pytest.approx([9e-3, 6e-3, 4e-3])
    assert [group["lr"] for group in saved()["optimizer"]["param_groups"]] == pytest.approx([4e-3, 3e-3])


def test_the_critic_learns_at_its_own_rate(script):
    agent, optimizer, batch, args = script.learner()
    before = copy.deepcopy(agent.state_dict())
    optimizer.param_groups[0]["lr"] = 0.0
    script.learn(agent, optimizer, batch, args)
    moved = {name.split(".")[0] for name, value in agent.state_dict().items() if not torch.equal(value, before[name])}
    assert moved == {"critic"}


@pytest.mark.parametrize(("scale_lr", "shares"), [(True, [1, 1 / 2, 3 / 32]), (False, [1, 1, 1])])
def test_a_wide_or_narrowing_actor_layer_learns_more_slowly(script, scale_lr, shares):
    flags = dict(hidden_sizes=(128, 64), num_minibatches=1, update_epochs=1, learning_rate=0.01, max_grad_norm=1e9)
    agent, optimizer, batch, args = script.learner(**flags, scale_lr=scale_lr, muon=False)
    before = copy.deepcopy(agent.state_dict())
    script.learn(agent, optimizer, batch, args)
    steps = {name: (x - before[name]).abs().max().item() / 0.01 for name, x in agent.named_parameters()}
    assert [steps.pop(f"actor.{i}.weight") for i in (0, 2, 4)] == pytest.approx(shares, rel=0.05)
    assert list(steps.values()) == pytest.approx([1] * len(steps), rel=0.05)  # Adam's first step is its rate


def test_muon_turns_the_steps_between_both_networks_hidden_layers_and_no_others(script):
    def steps(muon):
        agent, optimizer, batch, args = script.learner(
            hidden_sizes=(8, 8, 8), num_minibatches=1, update_epochs=1, muon=muon
        )
        before = copy.deepcopy(agent.state_dict())
        script.learn(agent, optimizer, batch, args)
        return {name: x.detach() - before[name] for name, x in agent.named_parameters()}

    adam, muon = steps(False), steps(True)
    turned = {name for name in adam if not torch.equal(adam[name], muon[name])}
    assert turned == {f"{net}.{i}.weight" for net in ("actor", "critic") for i in (2, 4)}
    assert all((adam[name] * muon[name]).sum() > 0 for name in turned)


def test_muon_does_not_magnify_weight_decay(script):
    args, _, agent = script.build(hidden_sizes=(32, 32), muon=True)
    optimizer = torch.optim.AdamW(script.parameter_groups(agent), lr=0.01, weight_decay=0.5)
    before = (weight := agent.critic[2].weight).detach().clone()
    weight.grad = torch.randn(32, 1).sign() * torch.randn(32).sign()  # one direction, so the others are magnified
    script.scaled_step(agent, optimizer, args)
    assert 1 - ((weight * before).sum() / before.square().sum()).item() == pytest.approx(0.005, abs=0.003)


def test_a_new_metric_is_one_line(script, monkeypatch):
    intercept(script, monkeypatch, lambda i, loss, metrics: loss + 0 * metrics.setdefault("mine", torch.tensor(7.0)))
    assert script.train()["train"]["losses/mine"] == 7
