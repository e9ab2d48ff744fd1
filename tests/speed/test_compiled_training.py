"""ppo_fast.py's compiled steps, their check against eager, and bfloat16."""

import copy
import math
import re

import pytest
import torch
from harness import assert_same, curves, saved

COMPILED = dict(compile=True, target_kl=0.02)  # the same in every test, so that it is compiled once


@pytest.fixture
def stays_compiled(capfd):
    yield
    assert not re.findall(".*(?:eager|traced again).*", capfd.readouterr().err)


compiles = pytest.mark.usefixtures("stays_compiled")


@compiles
@pytest.mark.parametrize("hidden_sizes", [(16,), (16, 24, 8)])  # Muon turns a tall step and a wide one
def test_compiled_training_reaches_the_reference_s_weights(reference, fast, hidden_sizes):
    flags = dict(learning_rate=0.01, total_timesteps=320, hidden_sizes=hidden_sizes)
    reference.train(**flags, target_kl=COMPILED["target_kl"])
    fast.train(**flags, **COMPILED, run_dir="fast")
    assert curves("fast")["update/optimizer_steps"] == curves()["update/optimizer_steps"]
    assert {stopped for _, stopped in curves()["update/early_stopped"]} == {0, 1}
    assert_same(saved("fast/latest.pt")["agent"], saved()["agent"], 1e-4)


@compiles
def test_the_compiled_step_obeys_a_new_learning_rate_and_rejects_bad_gradients(fast):
    (agent, optimizer, batch, args), update = fast.learner(), fast.compiled_update()
    start = copy.deepcopy(agent.state_dict())
    fast.learn(agent, optimizer, batch, args, update)
    moved, moments = copy.deepcopy([agent.state_dict(), optimizer.state_dict()["state"]])
    assert not torch.equal(moved["log_std"], start["log_std"])
    metrics = fast.learn(agent, optimizer, batch._replace(returns=batch.returns * math.inf), args, update)
    assert metrics["update/rejected_steps"] == 4
    assert_same(optimizer.state_dict()["state"], moments)
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    assert fast.learn(agent, optimizer, batch, args, update)["update/optimizer_steps"] == 4
    assert_same(agent.state_dict(), moved)


@compiles
def test_the_compiled_policy_has_fresh_noise_and_current_weights_wherever_they_lie(fast):
    (_, envs, agent), (_, twins, _) = fast.build(), fast.build()
    player = fast.kit.player.Player(fast.collect_rollout, fast.Agent)
    for noise in torch.randn(3, 8, 4, 2):
        agent.actor[-1].bias.data = agent.actor[-1].bias.data + 0.1
        assert_same(player(agent, envs, noise), fast.collect_rollout(agent, twins, noise), 1e-5)
    assert player.sample.programs


def test_no_step_of_a_wrong_formula_is_kept(reference, fast, monkeypatch, capfd):
    monkeypatch.setitem(fast.kit.compiler.transcript.FORMULAS, "tanh_backward", "grad_output * (1 - output)")
    reference.train(activation="tanh")
    fast.train(activation="tanh", compile=True, run_dir="fast")
    assert_same(saved("fast/latest.pt")["agent"], saved()["agent"], 1e-5)
    assert re.search("backward runs eager .* differs from eager in the gradient of", capfd.readouterr().err)


@compiles
def test_a_narrow_policy_and_kinks_raise_no_false_alarm(fast):
    flags = dict(init_std=1e-4, activation="relu", clip_vloss=True, hidden_sizes=(64, 64), num_steps=64)
    fast.train(**flags, compile=True, total_timesteps=256 * 30)


def test_without_a_compiler_it_warns_once_and_trains(fast, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(UserWarning, match="compile") as warned:
        assert fast.train(compile=True, num_workers=2)["status"] == "finished"
    assert sum("compile" in str(warning.message) for warning in warned) == 1


@compiles
@pytest.mark.parametrize("compile", [False, True])
def test_bfloat16_makes_no_false_kl(fast, reference, monkeypatch, compile):
    monkeypatch.setattr(fast.module, "has_bf16", lambda on_gpu: True)  # any CPU can emulate it
    flags = dict(hidden_sizes=(64, 64), learning_rate=0.05, desired_kl=None, init_std=0.01)
    fast.train(**flags, run_dir="start")  # a new actor's means are near 0, which would hide the rounding
    flags |= dict(checkpoint="start/latest.pt", learning_rate=0.0, total_timesteps=160)
    half, full = fast.train(**flags, bf16=True, compile=compile), fast.train(**flags, run_dir="full")
    assert max(kl for _, kl in curves()["losses/mean_kl_divergence"]) < 1e-5
    assert half["train"]["losses/value_loss"] != pytest.approx(full["train"]["losses/value_loss"], rel=1e-5)
    args = reference.parse_args(["--checkpoint", "run/latest.pt", "--evaluate"])
    assert reference.evaluate_checkpoint(args) == half["eval"]


@pytest.mark.parametrize("name", ["bf16", "cudagraphs", "capture_rollout"])
def test_a_flag_that_the_hardware_cannot_serve_says_so(fast, monkeypatch, name):
    monkeypatch.setattr(fast.module, "has_bf16", lambda on_gpu: False)
    with pytest.warns(UserWarning, match=f"--{name.replace('_', '-')} is off"):
        fast.train(**{name: True})


@compiles
@pytest.mark.parametrize("activation", ["tanh", "relu", "elu", "silu", "rms-elu"])
def test_the_script_s_own_functions_need_only_our_c(reference, fast, activation, capfd):
    flags = dict(activation=activation, clip_vloss=True, ent_coef=0.01, actor_obs=("policy", "critic.time"))
    reference.train(**flags, num_steps=24)
    fast.train(**flags, num_steps=24, compile=True, run_dir="fast")
    assert not re.search("eager|torch runs", capfd.readouterr().err)
    assert_same(saved("fast/latest.pt")["agent"], saved()["agent"], 1e-5)


@pytest.mark.parametrize("flags", [{}, dict(mirror=True, disc_loss="bce", disc_frames=3)], ids=["plain", "mirror"])
def test_amp_is_compiled_by_default_and_reaches_eager_s_weights(amp, flags, capfd, monkeypatch):
    flags |= dict(num_envs=16, total_timesteps=2048, hidden_sizes=(32,), disc_hidden_sizes=(32, 16), eval_episodes=0)
    names, build = set(), amp.kit.compiler.c_backend.build
    monkeypatch.setattr(amp.kit.compiler.c_backend, "build", lambda *a: names.add(a[2]) or build(*a))
    amp.module.train(amp.Args(**flags, run_dir="eager", compile=False, cuda=False))
    assert not names
    amp.module.train(amp.Args(**flags, run_dir="run", cuda=False))
    assert names == {"sample", "policy", "value", "backward", "take_step", "discriminator_backward", "style_reward"}
    assert not re.search("eager|torch runs", capfd.readouterr().err)
    ours, theirs = saved(), saved("eager/latest.pt")
    assert_same((ours["agent"], ours["motion_prior"]["net"]), (theirs["agent"], theirs["motion_prior"]["net"]), 2e-3)


@pytest.mark.parametrize("fault", [None, "a value that changes", "rows that mix", "a buffer that it changes"])
def test_a_pass_over_a_whole_batch_gives_eager_s_result(fast, fault):
    def function(net, x):
        net.calls += fault == "a buffer that it changes"
        return (net(x) * factor - x.mean() * (fault == "rows that mix")).tanh()

    net = torch.nn.Linear(16, 4)
    net.calls = torch.tensor(0.0) if fault == "a buffer that it changes" else 0
    compiled, twin = fast.kit.compiler.RowByRow(function), copy.deepcopy(net)
    with torch.no_grad():
        for i in range(5):
            factor, x = i if fault == "a value that changes" else 1, torch.randn(64, 64, 16) + torch.rand(64, 1, 1)
            assert_same(compiled(net, x), function(twin, x), 1e-5)
            assert_same(compiled(net, x[:40]), function(twin, x[:40]), 1e-5)
    assert compiled.is_eager == bool(fault) and net.calls == twin.calls


def test_batched_tasks_train_as_gymnasium_s_do_and_say_so(fast, capsys, monkeypatch):
    flags, played, play = dict(env_id="Hopper-v5", num_steps=32, total_timesteps=384, num_workers=2), [], fast.play
    monkeypatch.setattr(fast.module, "play", lambda agent, envs, *rest: played.append(envs) or play(agent, envs, *rest))
    fast.train(**flags)
    assert "batched_mujoco" in capsys.readouterr().out and type(played[0]) is fast.Envs
    fast.train(**flags, batch_envs=False, run_dir="plain")
    assert_same(saved()["agent"], saved("plain/latest.pt")["agent"], 1e-5)
    fast.train(**flags, env_wrappers='{"ClipAction": {}}', run_dir="wrapped")
    fast.train(**flags, env_kwargs={"width": 64}, run_dir="other")
    assert "batched_mujoco" not in capsys.readouterr().out


@pytest.mark.parametrize("num_workers", [1, 2])
def test_a_rollout_on_the_cpu_is_not_recorded_and_says_so(fast, capfd, num_workers):
    with fast.start_envs(args := fast.args(num_workers=num_workers)) as (envs, _):
        collect = fast.kit.workers.Collector(fast.collect_rollout, capture=True, cudagraphs=True, compile=False)
        envs.reset(0)
        for noise in torch.randn(2, 8, 4, 2):
            assert collect(fast.Agent(envs.layout, envs.action_space, args), envs, noise).rewards.isfinite().all()
    assert capfd.readouterr().err.count("--capture-rollout is off") == 1
