"""An edit to a copy of a script works or is refused: the patches in examples/edits/, then edits made by hand."""

import dataclasses
import json
import math
import shutil
import subprocess
import uuid
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from harness import ROOT, assert_same, curves, saved
from onnx.reference import ReferenceEvaluator

from amp_kit.__main__ import main as kit

EDITS = ROOT / "examples" / "edits"
FOLD = "= THE FOLD ="
SHORT = dict(learning_rate=0.01, total_timesteps=192)
ALSO_FAST = {"annealed_entropy": dict(ent_coef=0.1), "adamw": dict(weight_decay=0.1), "state_dependent_std": {}}

pytestmark = pytest.mark.filterwarnings("error:.*(eager|other actions|compile is off)")
eager_and_compiled = pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])


@pytest.fixture
def edit(load, tmp_path, monkeypatch):
    """(script, a patch's name or pairs of old and new text) -> an edited copy of it."""
    monkeypatch.syspath_prepend(tmp_path)  # a spawned worker imports the copy

    def edit(script, *changes):
        path = Path(shutil.copy(script.path, tmp_path / f"my_ppo_{uuid.uuid4().hex[:8]}.py"))
        for change in changes:
            if isinstance(change, str):
                twin = EDITS / f"{change}.fast.patch"
                patch = twin if twin.exists() and hasattr(script, "FlatAdam") else EDITS / f"{change}.patch"
                subprocess.run(["patch", "--fuzz=0", "--force", path], input=patch.read_bytes(), check=True)
            else:
                top, rest = path.read_text().split(FOLD)
                assert top.count(change[0]) == 1
                path.write_text(top.replace(*change) + FOLD + rest)
        assert path.read_text().split(FOLD)[1] == script.path.read_text().split(FOLD)[1]
        return load(path)

    return edit


def before(anchor, indent, *lines):
    return anchor, f"\n{' ' * indent}".join([*lines, anchor])


def in_the_script(*lines):
    return before("def train(", 0, *lines)


def in_the_agent(*lines):
    return before("self.log_std = ", 8, *lines)


def in_the_loop(*lines):
    return before("batch = batch_with_reuse(", 16, *lines)


def in_the_loss(*lines):
    return before("with torch.no_grad():\n        approx_kl", 4, *lines)


def weights(script, folder, **flags):
    script.train(**SHORT | flags, run_dir=folder)
    return saved(f"{folder}/latest.pt")["agent"]


def assert_differ(ours, theirs):
    assert max((ours[name] - theirs[name]).abs().max() for name in {"actor.0.weight", "log_std"} & set(ours)) > 1e-3


def slow_path_notes(capfd):
    return [line for line in capfd.readouterr().err.splitlines() if "runs eager" in line]


@pytest.fixture
def follows(reference, fast, edit, capfd):
    """Asserts that changes have an effect, and the same in both scripts. Gives the weights of the fast one."""

    def follows(*changes, compile, notes=0):
        expected = weights(edit(reference, *changes), "edited")
        assert_differ(expected, weights(reference, "unedited"))
        assert_same(found := weights(edit(fast, *changes), "fast", compile=compile), expected, 1e-4)
        assert len(slow_path_notes(capfd)) == notes
        return found

    return follows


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


# ---------------------------------------------------- The patches -----------------------------------------------------

LEARNED = -0.15  # on Reach, where doing nothing scores -0.83


@pytest.mark.parametrize("name", [*ALSO_FAST, "beta_policy", "rnd"])
def test_a_patched_reference_learns_resumes_evaluates_and_exports(name, reference, edit, capfd):
    script, flags = edit(reference, name), dict(num_steps=32, update_epochs=4, total_timesteps=4096)
    unedited = weights(reference, "unedited", ent_coef=0.1)
    assert_differ(weights(script, "edited", **dict(ent_coef=0.1) | ALSO_FAST.get(name, {})), unedited)
    weights(script, "run", **flags)
    assert resume_evaluate_and_export(script, capfd) > LEARNED


@pytest.mark.parametrize("name", ALSO_FAST)
def test_a_patched_fast_script_does_the_same_compiled_and_with_two_workers(name, reference, fast, edit, capfd):
    script, flags = edit(fast, name), dict(compile=True, num_workers=2)
    expected = weights(edit(reference, name), "reference", **ALSO_FAST[name])
    assert_same(weights(script, "run", **flags, **ALSO_FAST[name]), expected, 1e-4)
    assert len(slow_path_notes(capfd)) == (name == "adamw")  # another optimizer says so in exactly one line
    weights(script, "run", **flags, **ALSO_FAST[name], total_timesteps=4096)
    assert resume_evaluate_and_export(script, capfd) > LEARNED


def test_discrete_actions_solve_cartpole(reference, edit, capfd):
    script = edit(reference, "discrete_actions")
    script.main(["--run-dir", "run", "--no-cuda"])  # the default seed and budget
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
    batch = script.make_batch(agent, rollout, rollout.rewards, args)
    _, logged = script.ppo_loss(agent, batch, args)
    stretch = 2 * math.log(2) * (name == "beta_policy")  # its two samples are in [0, 1], its entropy over [-1, 1]
    assert logged["entropy"].item() == pytest.approx(stretch - batch.log_probs.mean().item(), abs=0.05)
    assert logged["approx_kl"] < 1e-6
    agent.actor[-1].bias.data[-1] += 0.5
    _, logged = script.ppo_loss(agent, batch, args)
    assert logged["mean_kl_divergence"].item() == pytest.approx(logged["approx_kl"].item(), rel=0.25)
    if name == "beta_policy":
        std = script.rollout_metrics(rollout, script.Episodes(), envs)["charts/action_std"]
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
    assert agent.sample(envs.obs, 0)[3].std(0).min() > 1e-3
    agent.set_std(0.1)
    assert_same(agent.sample(envs.obs, 0)[3].exp(), torch.full((4, 2), 0.1), 1e-6)


def test_rnd_resumes_its_predictor_and_pays_more_for_what_is_new(reference, edit):
    script = edit(reference, "rnd")
    script.train(total_timesteps=3200)
    first = saved()["rnd"]
    script.train(total_timesteps=3232)
    assert_same(saved()["rnd"]["target.0.weight"], first["target.0.weight"])
    assert saved()["rnd_optimizer"]["state"][0]["step"] == 202
    losses = [value for _, value in curves()["losses/rnd_loss"]]
    assert losses[-1] < losses[0] / 2
    rnd, obs = script.RND(3, script.args()), torch.randn(8, 4, 3)
    rnd.load_state_dict(first)
    bonus = rnd.bonus(torch.cat([obs, obs + 5]), torch.ones(16, 4, dtype=torch.bool))
    assert bonus[8:].mean() > 2 * bonus[:8].mean()


# --------------------------------------------------- Edits by hand ----------------------------------------------------

DECAY = '{"params": actor}', '{"params": actor, "weight_decay": 0.1}'
PULL = "mean.square().mean()"


@eager_and_compiled
def test_a_flag_annealed_in_the_loop_is_obeyed(follows, compile):
    follows(in_the_loop("args.clip_coef *= 0.3"), compile=compile)
    assert saved("fast/latest.pt")["args"]["clip_coef"] == 0.2


@eager_and_compiled
def test_weight_decay_in_a_parameter_group_is_obeyed(follows, compile):
    follows(DECAY, compile=compile)


@eager_and_compiled
def test_frozen_weights_stay_and_logdet_and_an_annealed_buffer_keep_the_fast_path(follows, compile):
    """Four edits in one loss, as each new loss is a compile."""
    found = follows(
        ("math.log(args.init_std)))", "math.log(args.init_std)), requires_grad=False)"),
        in_the_agent(
            "self.target = copy.deepcopy(self.actor).requires_grad_(False)",
            "self.register_buffer('start', self.actor[0].weight.detach().clone())",
            "self.register_buffer('pull', torch.tensor(1.0))",
        ),
        in_the_loss(
            "loss = loss + agent.pull * (mean - agent.target(batch.actor_obs)).square().mean()",
            "loss = loss - 0.1 * torch.logdet(mean.T @ mean + torch.eye(2))",
        ),
        in_the_loop("agent.pull *= 0.5"),
        compile=compile,
    )
    assert_same(found["log_std"], torch.full((2,), math.log(0.4)))
    assert_same(found["target.0.weight"], found["start"])


@pytest.mark.parametrize("holder", ["agent.pull", "PULLS[0]"], ids=["attribute", "global"])
def test_a_python_value_that_changes_every_update_is_obeyed_on_the_slow_path(follows, holder):
    start = in_the_script("PULLS = [1.0]"), in_the_agent("self.pull = 1.0")
    changes = in_the_loss(f"loss = loss + {holder} * {PULL}"), in_the_loop(f"{holder} *= 0.5")
    follows(*start, *changes, compile=True, notes=1)


def test_a_loss_that_branches_on_a_flag_still_compiles(follows):
    flag = before("vf_coef: float", 4, "my_coef: float = 1.0")
    follows(flag, in_the_loss("if args.my_coef > 0:", f"    loss = loss + args.my_coef * {PULL}"), compile=True)


def test_a_sweep_over_coefficients_compiles_once(fast, monkeypatch):
    keys, cached = [], fast._cached
    monkeypatch.setattr(fast.module, "_cached", lambda key, *rest: keys.append(key) or cached(key, *rest))
    other = dict(ent_coef=0.1, clip_coef=0.1, vf_coef=1.0, max_grad_norm=1.0, learning_rate=0.02, target_kl=1.0)
    assert_differ(weights(fast, "one", compile=True), weights(fast, "other", compile=True, **other))
    assert len(keys) == 4 and len(set(keys)) == 2  # the policy and the update, twice


@eager_and_compiled
def test_update_stops_at_the_target_kl_that_it_is_given(reference, fast, compile):
    def steps(script, **flags):
        agent, optimizer, batch, args = script.learner(learning_rate=0.01, update_epochs=8, **flags)
        return script.update(agent, optimizer, batch, dataclasses.replace(args, target_kl=0.003))

    ours, theirs = steps(fast, compile=compile), steps(reference)
    assert ours["update/early_stopped"] == 1 and ours["update/optimizer_steps"] == theirs["update/optimizer_steps"]


@pytest.mark.parametrize("flags", [dict(compile=True), dict(num_workers=2)], ids=["compiled", "workers"])
def test_a_changing_value_in_the_policy_is_refused_and_the_advice_works(reference, fast, edit, flags):
    changes = (
        in_the_agent("self.heat = 1.0"),
        ("noise * log_std.exp()", "noise * log_std.exp() * self.heat"),
        in_the_loop("agent.heat *= 0.5"),
    )
    script = edit(fast, *changes)
    assert "--no-compile --num-workers 1" in script.refusal(**flags)
    assert_same(weights(script, "fast"), weights(edit(reference, *changes), "reference"), 1e-4)


@pytest.mark.parametrize(
    "change",
    [
        before("scale_rewards = RewardScaler", 8, "agent.actor[0].weight.register_hook(torch.zeros_like)"),
        ('{"params": actor}', '{"params": actor, "amsgrad": True}'),
        ('{"params": actor}', '{"params": actor[:2]}'),
    ],
    ids=["hook", "option", "no group"],
)
def test_what_flat_adam_cannot_serve_is_refused_and_the_advice_works(follows, fast, edit, change):
    assert "one of torch.optim's" in edit(fast, change).refusal()
    follows("adamw", change, compile=False, notes=1)


def test_weight_decay_added_to_the_script_survives_resuming_an_unedited_run(script, edit):
    script.train(**SHORT)
    shutil.copytree("run", "edited")
    assert_differ(
        weights(edit(script, DECAY), "edited", total_timesteps=384), weights(script, "run", total_timesteps=384)
    )
    assert saved("edited/latest.pt")["optimizer"]["param_groups"][0]["weight_decay"] == 0.1


def test_it_trains_without_the_normalizers_update(script, edit):
    found = weights(edit(script, before("self.actor_norm.update(", 8, "return")), "run")
    assert saved()["num_updates"] == 6 and found["actor_norm.count"] == 0


OTHER_FORWARD = "return self.to_env(mean)", "return self.to_env(mean + 0.1)"


def test_evaluating_an_edited_policy_with_the_stock_script_names_the_run_s_own_copy(script, edit):
    (edited := edit(script, OTHER_FORWARD)).train()
    with pytest.warns(UserWarning, match=f"other actions.*run/{edited.path.name}"):
        script.main(["--checkpoint", "run/latest.pt", "--evaluate"])
    assert Path("run", edited.path.name).read_text() == edited.path.read_text()


def test_so_does_scoring_it(amp, edit):
    (edited := edit(amp, OTHER_FORWARD)).train(env_id=amp.Args.env_id, motions=(), eval_episodes=0)
    with pytest.warns(UserWarning, match=f"other actions.*run/{edited.path.name}"):
        kit(["score", "--checkpoint", "run/latest.pt", "--episodes", "1", "--seconds", "1"])


@pytest.mark.parametrize("compile", [False, True])
def test_a_buffer_that_the_loss_assigns_to_keeps_its_value(follows, compile):
    follows(
        in_the_agent("self.register_buffer('ema', torch.tensor(0.0))"),
        in_the_loss("agent.ema = 0.9 * agent.ema + value_loss.detach()", "loss = loss - agent.ema * entropy"),
        compile=compile,
    )


def test_a_global_that_changes_within_an_update_is_followed(follows):
    follows(
        in_the_script("WEIGHT = [0.0]"),
        before("order = torch.randperm", 8, "WEIGHT[0] = float(epoch)"),
        in_the_loss("loss = loss - WEIGHT[0] * entropy"),
        compile=True,
        notes=1,
    )


def test_a_loss_that_needs_its_gradient_or_a_whole_minibatch_trains(follows):
    follows(
        in_the_loss(
            "(slope,) = torch.autograd.grad(policy_loss, mean, create_graph=True)",
            "loss = loss + 100 * slope.view(4, 16, 2).square().sum()",
        ),
        compile=True,
    )
