"""Whole runs on probe envs."""

import math

import probes
import pytest
import torch
from harness import assert_same, curves, saved, summary


def test_values_bootstrap_from_the_true_final_observation(script):
    flags = dict(env_id="probes:TwoStates-v0", gamma=0.5, norm_reward=False, update_epochs=4, activation="tanh")
    script.train(**flags, learning_rate=0.02, desired_kl=None, total_timesteps=1280)
    *_, agent = script.build(**flags)
    agent.load_state_dict(saved()["agent"])
    assert_same(agent.critic(agent.critic_norm(torch.tensor([[0.0], [1.0]]))).flatten(), torch.tensor([1.0, 2.0]), 0.05)


def test_the_policy_learns_and_every_tag_is_logged(script):
    result = script.train(num_steps=32, total_timesteps=3200, learning_rate=3e-3, gamma=0.0, init_std=0.3)
    assert result == summary() | {"args": result["args"]} and result["status"] == "finished"
    assert result["eval"]["episodic_return"] > -0.1  # doing nothing scores -0.83
    assert result["eval"]["success_rate"] == 1
    assert (result["global_step"], result["num_updates"]) == (3200, 25)
    tags = {
        "charts": "episodic_return episodic_length learning_rate SPS action_std success_rate",
        "losses": "policy_loss value_loss entropy bound_loss approx_kl old_approx_kl mean_kl_divergence clipfrac "
        "explained_variance grad_norm",
        "update": "epochs optimizer_steps early_stopped rejected_steps",
        "eval": "episodic_return episodic_length",
        "time": "rollout update",
    }
    assert (
        {f"{group}/{tag}" for group in tags for tag in tags[group].split()} <= curves().keys() == result["train"].keys()
    )


@pytest.mark.parametrize("bound", [math.inf, 0.1])
def test_float64_spaces_train_with_or_without_bounds(script, bound):
    script.train(env_kwargs={"low": -bound, "high": bound, "dtype": "float64"})
    assert all(x.isfinite().all() for x in saved()["agent"].values())


def test_neighbouring_seeds_share_no_env(script, monkeypatch):
    firsts, reset = set(), probes.Reach.reset

    def spy(env, seed=None, options=None):
        result = reset(env, seed)
        firsts.update([tuple(env.target)] * (seed is not None))
        return result

    monkeypatch.setattr(probes.Reach, "reset", spy)
    for seed in range(1, 6):
        script.train(seed=seed, num_envs=8, run_dir=f"run{seed}", eval_episodes=0)
    assert len(firsts) == 40 + 2  # and the two that are tried before training


def test_one_seed_gives_one_result_however_often_it_is_evaluated(script):
    for name, flags in {"a": {}, "b": {"eval_interval": 1}, "c": {"seed": 2}}.items():
        script.train(run_dir=name, env_kwargs={"use_global_rng": True}, **flags)
    assert_same(saved("a/latest.pt")["agent"], saved("b/latest.pt")["agent"])
    assert not torch.equal(saved("a/latest.pt")["agent"]["log_std"], saved("c/latest.pt")["agent"]["log_std"])


def test_the_other_scripts_reach_the_reference_s_weights(reference, fast, amp):
    flags = vars(reference.args(env_id="Hopper-v5", num_steps=33, num_minibatches=5, update_epochs=4, eval_episodes=0))
    flags |= dict(total_timesteps=700, target_kl=0.01, learning_rate=3e-3, ent_coef=0.01)
    probes.np.savez("clip.npz", fps=30, qpos=[[0, 1.25, 0, 0, 0, 0]] * 5)
    reference.train(**flags)
    fast.train(**flags | dict(run_dir="fast"))
    fast.train(**flags | dict(run_dir="workers", num_workers=3))
    amp.train(**flags | dict(run_dir="amp", motions=("clip.npz",), motion_reset_prob=0.0))
    assert any(stopped for _, stopped in curves()["update/early_stopped"])
    for name in ("fast", "workers", "amp"):
        assert_same(saved(f"{name}/latest.pt")["agent"], saved()["agent"], 1e-3)
        assert_same(saved(f"{name}/latest.pt")["optimizer"]["state"], saved()["optimizer"]["state"], 1e-3)


@pytest.mark.parametrize(("fault", "named"), [("observation", "observation 'critic.time'"), ("reward", "reward")])
def test_a_non_finite_number_is_named_and_never_saved(script, fault, named):
    message = script.refusal(env_kwargs={"fault": fault, "at": 19}, save_interval=1)
    assert f"{named} of env 0" in message and "step 2 " in message and "global step 32" in message
    assert all(x.isfinite().all() for part in ("agent", "reward_scaler") for x in saved()[part].values())


def test_a_bug_in_the_env_keeps_its_traceback(script):
    with pytest.raises(ZeroDivisionError):
        script.main(script.argv(env_kwargs={"fault": "bug", "at": 3}))
    assert summary()["status"] == "failed"
