"""What ppo_fast.py adds on one machine: the compiler, workers and bfloat16."""

import math
import os
import signal

import psutil
import pytest
import torch
from harness import assert_same, curves, finish, gone, saved, summary, wait_for

COMPILED = dict(compile=True, target_kl=0.02)  # the same in every test, so that it is compiled once
compiles = pytest.mark.filterwarnings("error:.*eager")


@compiles
def test_compiled_training_reaches_the_reference_s_weights(reference, fast):
    flags = dict(learning_rate=0.01, total_timesteps=320)
    reference.train(**flags, target_kl=COMPILED["target_kl"])
    fast.train(**flags, **COMPILED, run_dir="fast")
    assert curves("fast")["update/optimizer_steps"] == curves()["update/optimizer_steps"]
    assert {stopped for _, stopped in curves()["update/early_stopped"]} == {0, 1}
    assert_same(saved("fast/latest.pt")["agent"], saved()["agent"], 1e-4)


@compiles
def test_the_compiled_step_obeys_a_new_learning_rate_and_rejects_bad_gradients(fast):
    agent, optimizer, batch, args = fast.learner(**COMPILED, learning_rate=3e-4)  # no update stops early
    start = optimizer.weights.clone()
    fast.update(agent, optimizer, batch, args)
    moved, moments = optimizer.weights.clone(), optimizer.state_dict()["state"]
    assert not torch.equal(moved, start)
    metrics = fast.update(agent, optimizer, batch._replace(returns=batch.returns * math.inf), args)
    assert metrics["update/rejected_steps"] == 4
    assert_same(optimizer.state_dict()["state"], moments)
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    assert fast.update(agent, optimizer, batch, args)["update/optimizer_steps"] == 4
    assert_same(optimizer.weights, moved)


@compiles
def test_the_compiled_policy_has_fresh_noise_and_current_weights(fast):
    args, envs, agent = fast.build(**COMPILED)
    with fast.Workers(agent, envs, args, seed=0) as workers:
        first = workers.collect_rollout(fast.draw_noise(agent, 8, 4))
        agent.actor[-1].bias.data += 0.5
        second = workers.collect_rollout(fast.draw_noise(agent, 8, 4))
    assert len((first.actions - first.means).unique()) == first.actions.numel()
    assert (second.means - first.means).mean().item() == pytest.approx(0.5, abs=0.02)


def test_the_cache_key_sees_every_edit_but_not_the_data(fast):
    def key(function):
        inputs = [torch.randn(3), torch.randn(3)]
        with fast.Fingerprint(inputs) as fingerprint:
            fingerprint.add(function(*inputs))
        return fingerprint.hash.hexdigest()

    one, two = torch.ones(3), torch.full((3,), 2.0)
    edits = [lambda a, b: a - b, lambda a, b: b - a, lambda a, b: a * 2, lambda a, b: a * 3]
    edits += [lambda a, b: a * one, lambda a, b: a * two, lambda a, b: (a + b, a), lambda a, b: (a + b, b)]
    assert len(set(map(key, edits * 2))) == len(edits)


def test_without_a_compiler_it_warns_once_and_trains(fast, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(UserWarning, match="compile") as warned:
        assert fast.train(compile=True, num_workers=2)["status"] == "finished"
    assert sum("compile" in str(warning.message) for warning in warned) == 1


def test_a_loss_that_branches_on_data_runs_eager_rather_than_wrong(fast, monkeypatch):
    loss = fast.ppo_loss
    monkeypatch.setattr(fast.module, "ppo_loss", lambda *a: loss(*a) if a[1].returns.sum() < 1e9 else None)
    with pytest.warns(UserWarning, match="runs eager"):
        assert fast.update(*fast.learner(compile=True))["update/optimizer_steps"] == 4


def test_workers_do_not_share_the_global_random_stream(fast):
    args, envs, agent = fast.build(num_workers=4, env_kwargs={"use_global_rng": True})
    with fast.Workers(agent, fast.make_envs(args, 1), args, seed=0) as workers:
        assert len(workers.collect_rollout(fast.draw_noise(agent, 2, 4)).obs[0, :, 0].unique()) == 4


@pytest.mark.parametrize("victim", ["worker", "trainer"])
def test_no_process_outlives_the_other(fast, victim):
    process = fast.start(num_workers=3, total_timesteps=10**9, save_interval=1)
    wait_for(lambda: summary()["num_updates"], process)
    workers = psutil.Process(process.pid).children()
    assert len(workers) == 2
    os.kill(workers[0].pid if victim == "worker" else process.pid, signal.SIGKILL)
    assert ("An env worker died" in finish(process, None)) == (victim == "worker")
    wait_for(lambda: all(map(gone, workers)))


def test_a_bug_in_a_worker_s_env_keeps_its_traceback(fast, capfd):
    assert "An env worker died" in fast.refusal(num_workers=2, env_kwargs={"fault": "worker bug", "at": 3})
    assert "ZeroDivisionError: a bug in the env" in capfd.readouterr().err


@compiles
@pytest.mark.parametrize("compile", [False, True])
def test_bfloat16_makes_no_false_kl(fast, reference, monkeypatch, compile):
    monkeypatch.setattr(fast.module, "has_bf16", lambda device: True)  # any CPU can emulate it
    flags = dict(hidden_sizes=(64, 64), learning_rate=0.05, desired_kl=None, init_std=0.01)
    fast.train(**flags, run_dir="start")  # a new actor's means are near 0, which would hide the rounding
    flags |= dict(checkpoint="start/latest.pt", learning_rate=0.0, total_timesteps=160)
    half, full = fast.train(**flags, bf16=True, compile=compile), fast.train(**flags, run_dir="full")
    assert max(kl for _, kl in curves()["losses/mean_kl_divergence"]) < 1e-5
    assert half["train"]["losses/value_loss"] != pytest.approx(full["train"]["losses/value_loss"], rel=1e-5)
    args = reference.parse_args(["--checkpoint", "run/latest.pt", "--evaluate"])
    assert reference.evaluate_checkpoint(args, torch.device("cpu"))["eval"] == half["eval"]


@pytest.mark.parametrize("name", ["bf16", "cudagraphs", "capture_rollout"])
def test_a_flag_that_the_hardware_cannot_serve_says_so(fast, monkeypatch, name):
    monkeypatch.setattr(fast.module, "has_bf16", lambda device: False)
    with pytest.warns(UserWarning, match=f"--{name.replace('_', '-')} is off"):
        fast.train(**{name: True})
