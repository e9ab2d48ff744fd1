"""The patches in examples/edits/."""

import json
import math

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from edited_runs import assert_differ, slow_path_notes, weights
from harness import assert_same, curves, saved
from onnx.reference import ReferenceEvaluator

ALSO_FAST = dict(annealed_entropy=dict(ent_coef=0.1), adamw=dict(weight_decay=0.1), state_dependent_std={}, rnd={})

pytestmark = pytest.mark.filterwarnings("error:.*(eager|other actions|compile is off)")


def resume_evaluate_and_export(script, capfd):
    """Takes the run in run/ one update further, then deploys it in every way. Gives its evaluation return."""
    steps, args = saved()["global_step"], script.parse_args(["--run-dir", "run"])
    script.main(["--run-dir", "run", "--total-timesteps", str(steps + args.batch_size)])
    assert f"Resuming at step {steps}" in capfd.readouterr().out
    assert saved()["global_step"] == steps + args.batch_size

    script.main(["--checkpoint", "run/latest.pt", "--evaluate", "--eval-episodes", "16", "--export", "policy.onnx"])
    score = json.loads(capfd.readouterr().out.splitlines()[-1])["episodic_return"]

    env, policy = gym.make(args.env_id, disable_env_checker=True), script.load_policy("run/latest.pt")
    obs, done, seen, actions, total = env.reset(seed=0)[0], False, [], [], 0
    while not done:
        seen.append(obs["policy"] if isinstance(obs, dict) else obs)
        actions.append(policy(obs))
        obs, reward, terminated, truncated, _ = env.step(actions[-1])
        done, total = terminated or truncated, total + reward
    (exported,) = ReferenceEvaluator("policy.onnx").run(None, {"obs": np.array(seen, np.float32)})
    np.testing.assert_allclose(exported, np.array(actions), atol=1e-5, strict=True)
    return min(score, total)


LEARNED = -0.15  # on Reach, where doing nothing scores -0.83


@pytest.mark.parametrize("name", [*ALSO_FAST, "beta_policy"])
def test_a_patched_reference_learns_resumes_evaluates_and_exports(name, reference, edit, capfd):
    script, flags = edit(reference, name), dict(num_steps=32, update_epochs=4, total_timesteps=4096)
    unedited = weights(reference, "unedited", ent_coef=0.1)
    assert_differ(weights(script, "edited", **dict(ent_coef=0.1) | ALSO_FAST.get(name, {})), unedited)
    weights(script, "run", **flags)
    assert resume_evaluate_and_export(script, capfd) > LEARNED


@pytest.mark.parametrize("name", ["layer_norm", "categorical_critic", "beta_policy"])
def test_a_usual_edit_learns_on_the_fast_path_and_as_the_reference_does(name, reference, fast, edit, capfd):
    script, flags = edit(fast, name), dict(num_steps=32, update_epochs=4, learning_rate=0.003)
    expected = weights(edit(reference, name), "reference", **flags, total_timesteps=384)
    assert_same(weights(script, "short", **flags, compile=True, total_timesteps=384), expected, 1e-3)
    assert script.train(**flags, compile=True, total_timesteps=6400)["eval"]["episodic_return"] > LEARNED
    assert [line for line in slow_path_notes(capfd) if "but for _sample_dirichlet, which" not in line] == []


@pytest.mark.parametrize("name", ALSO_FAST)
def test_a_patched_fast_script_does_the_same_compiled_and_with_two_workers(name, reference, fast, edit, capfd):
    script, flags = edit(fast, name), dict(compile=True, num_workers=2)
    expected = weights(edit(reference, name), "reference", **ALSO_FAST[name])
    assert_same(weights(script, "run", **flags, **ALSO_FAST[name]), expected, 1e-4)
    assert not slow_path_notes(capfd)


def test_discrete_actions_solve_cartpole(reference, edit, capfd):
    script = edit(reference, "discrete_actions")
    script.main(["--run-dir", "run", "--no-cuda", "--total-timesteps", "50000"])
    assert resume_evaluate_and_export(script, capfd) >= 475


@pytest.mark.parametrize("name", ["beta_policy", "discrete_actions"])
def test_a_policy_that_is_no_gaussian_has_none_of_its_flags_or_metrics(name, reference, edit):
    script = edit(reference, name)
    assert not {"init_std", "bound_coef"} & vars(script.args()).keys()
    env_id = "CartPole-v1" if name == "discrete_actions" else "Pendulum-v1"
    tags = script.train(env_id=env_id)["train"]
    assert "losses/bound_loss" not in tags and ("charts/action_std" in tags) == (name == "beta_policy")


@pytest.mark.parametrize("name", ["state_dependent_std", "beta_policy", "discrete_actions"])
def test_a_new_distribution_s_entropy_and_kl_agree_with_its_samples(name, reference, edit):
    script = edit(reference, name)
    env_id = "CartPole-v1" if name == "discrete_actions" else "probes:Reach-v0"
    args, envs, agent = script.build(env_id=env_id, num_envs=32, num_steps=128)
    agent.actor[-1].bias.data[0] += 1
    rollout = script.rollout(args, envs, agent)
    batch = script.make_batch(agent, [rollout], args)
    _, logged = script.ppo_loss(agent, batch, args)
    stretch = 2 * math.log(2) * (name == "beta_policy")  # its two samples are in [0, 1], its entropy over [-1, 1]
    assert logged["entropy"].item() == pytest.approx(stretch - batch.log_probs.mean().item(), abs=0.05)
    assert logged["approx_kl"] < 1e-6
    agent.actor[-1].bias.data[-1] += 0.5
    _, logged = script.ppo_loss(agent, batch, args)
    assert logged["mean_kl_divergence"].item() == pytest.approx(logged["approx_kl"].item(), rel=0.25)
    if name == "beta_policy":
        std = script.update_metrics([logged], batch, torch.optim.SGD(agent.parameters()), args)["charts/action_std"]
        assert std == pytest.approx((2 * rollout.actions).std((0, 1)).mean().item(), rel=0.05)


def test_a_policy_refuses_the_actions_that_it_cannot_serve(reference, edit):
    assert "needs bounds" in edit(reference, "beta_policy").refusal(env_kwargs={"low": -1e30, "high": 1e30})
    assert "Discrete actions" in edit(reference, "discrete_actions").refusal()


def test_a_beta_policy_takes_wide_bounds_and_leaves_a_nan_for_the_run_to_report(reference, edit):
    script = edit(reference, "beta_policy")
    assert script.train(env_kwargs={"low": -100, "high": 100})["status"] == "finished"
    _, envs, agent = script.build()
    assert agent.sample(envs.obs * math.nan, None)[0].isfinite().all()


def test_the_entropy_bonus_goes_on_falling_after_a_resume(reference, edit):
    script = edit(reference, "annealed_entropy")
    script.train(ent_coef=0.4, total_timesteps=64)
    script.main(["--run-dir", "run", "--total-timesteps", "128"])
    assert [value for _, value in curves()["charts/ent_coef"]] == pytest.approx([0.4, 0.2, 0.2, 0.1])


def test_a_state_dependent_deviation_varies_until_it_is_set(reference, edit):
    script = edit(reference, "state_dependent_std")
    _, envs, agent = script.build()
    agent.load_state_dict(weights(script, "run"))
    assert agent.policy(obs := torch.randn(4, 2))[1].std(0).min() > 1e-3
    agent.set_std(0.1)
    assert_same(agent.policy(obs)[1].exp(), torch.full((4, 2), 0.1), 1e-6)


def test_rnd_resumes_its_predictor_and_pays_more_for_what_is_new(reference, edit):
    script = edit(reference, "rnd")
    script.train(total_timesteps=3200)
    first = saved()["rnd"]
    script.train(total_timesteps=3232)
    assert_same(saved()["rnd"]["target.0.weight"], first["target.0.weight"])
    assert saved()["rnd_optimizer"]["state"][0]["step"] == 2 * (101 + 1)  # and the rollout that primed
    losses = [value for _, value in curves()["losses/rnd_loss"]]
    assert losses[-1] < losses[0] / 2
    rnd, obs = script.RND(3, script.args()), torch.randn(8, 4, 3)
    rnd.load_state_dict(first)
    bonus = rnd.error(torch.cat([obs, obs + 5]))
    assert bonus[8:].mean() > 2 * bonus[:8].mean()


def test_a_gru_learns_what_only_a_memory_can_and_plays_alike_in_onnx_and_python(reference, fast, edit, capfd):
    """Doing nothing scores -0.33, and no policy without a memory does better."""
    flags = dict(env_id="probes:Recall-v0", num_steps=32, gru_steps=4, gru_size=16, gamma=0.5, learning_rate=0.005)
    expected, script = weights(edit(reference, "gru"), "reference", **flags, total_timesteps=384), edit(fast, "gru")
    flags |= dict(compile=True, num_workers=2)
    assert_same(weights(script, "short", **flags, total_timesteps=384), expected, 1e-4)
    assert script.train(**flags, total_timesteps=12_800, export="policy.onnx")["eval"]["episodic_return"] > -0.03
    assert not slow_path_notes(capfd)

    env, policy = gym.make("probes:Recall-v0"), script.load_policy("run/latest.pt")
    session, hidden, remembered, total = onnxruntime.InferenceSession("policy.onnx"), np.zeros((1, 16), "f4"), None, 0
    obs, _ = env.reset(seed=0)
    for _ in range(5):
        (action,), hidden = session.run(["actions", "next_hidden"], {"obs": obs[None], "hidden": hidden})
        same, remembered = policy(obs, remembered)
        np.testing.assert_allclose(same, action, atol=1e-5)
        obs, reward, *_ = env.step(action)
        total += reward
    assert total > -0.05


def test_the_lagrangian_keeps_an_episode_s_cost_to_its_limit_also_after_a_resume(reference, fast, edit, capfd):
    """Without the limit, an episode would cost 10."""
    flags = dict(env_id="probes:Costly-v0", cost_limit=3.0, num_steps=40, gamma=0.0)
    expected, script = (
        weights(edit(reference, "lagrangian"), "reference", **flags, total_timesteps=480),
        edit(fast, "lagrangian"),
    )
    flags |= dict(compile=True, num_workers=2)
    assert_same(weights(script, "short", **flags, total_timesteps=480), expected, 1e-4)
    script.train(**flags, total_timesteps=16_000, anneal_lr=False)
    script.main(["--run-dir", "run", "--total-timesteps", "32000"])
    costs = [cost for _, cost in curves()["charts/episodic_cost"]]
    assert max(costs) > 4 and np.mean(costs[100:]) == pytest.approx(3, abs=0.3) and not slow_path_notes(capfd)
    assert "info['cost']" in script.refusal(run_dir="free")
    assert "--no-batch-envs" in script.refusal(env_id="Hopper-v5", run_dir="batched")
