"""Whatever a user changes in ppo_fast.py, it reaches the weights that the same change reaches in the reference."""

import dataclasses
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
from edited_runs import SHORT, assert_differ, slow_path_notes, weights
from harness import assert_same, saved

from amp_kit.__main__ import main as kit
from ppo_kit.simulators import stock

pytestmark = pytest.mark.filterwarnings("error:.*(other actions|compile is off)")


def before(anchor, indent, *lines):
    return anchor, f"\n{' ' * indent}".join([*lines, anchor])


def in_the_script(*lines):
    return before("def train(", 0, *lines)


def in_the_agent(*lines):
    return before("self.log_std = ", 8, *lines)


def in_the_loop(*lines):
    return before("batch = make_batch(", 16, *lines)


def in_the_loss(*lines):
    return before("metrics = dict(\n        policy_loss", 4, *lines)


@pytest.fixture
def follows(reference, fast, edit, capfd):
    """Asserts that changes have an effect, and the same in both scripts. Gives the weights of the fast one."""

    def follows(*changes, notes=0, **flags):
        flags |= dict(clip_coef=10.0)  # else rounding now and then puts a sample on the clip's other side
        expected = weights(edit(reference, *changes), "edited", **flags)
        assert_differ(expected, weights(reference, "unedited", **flags))
        assert_same(found := weights(edit(fast, *changes), "fast", compile=True, **flags), expected, 1e-4)
        assert len(slow_path_notes(capfd)) == notes
        return found

    return follows


DECAY = '{"params": actor}', '{"params": actor, "weight_decay": 0.1}'
PULL = "mean.square().mean()"


def test_a_flag_annealed_in_the_loop_is_obeyed(follows):
    follows(in_the_loop("args.kl_coef *= 3"))
    assert saved("fast/latest.pt")["args"]["kl_coef"] == 0.5


def test_weight_decay_in_a_parameter_group_is_obeyed(follows):
    follows(DECAY)


def test_frozen_weights_stay_and_an_annealed_buffer_keep_the_fast_path(follows):
    found = follows(
        ("math.log(args.init_std)))", "math.log(args.init_std)), requires_grad=False)"),
        in_the_agent(
            "self.target = copy.deepcopy(self.actor).requires_grad_(False)",
            "self.register_buffer('start', self.actor[0].weight.detach().clone())",
            "self.register_buffer('pull', torch.tensor(1.0))",
        ),
        in_the_loss("loss = loss + agent.pull * (mean - agent.target(batch.actor_obs)).square().mean()"),
        in_the_loop("agent.pull *= 0.5"),
    )
    assert_same(found["log_std"], torch.full((2,), math.log(0.5)))
    assert_same(found["target.0.weight"], found["start"])


@pytest.mark.parametrize("holder", ["agent.pull", "PULLS[0]"], ids=["attribute", "global"])
def test_a_python_value_that_changes_every_update_is_obeyed_on_the_slow_path(follows, holder):
    start = in_the_script("PULLS = [1.0]"), in_the_agent("self.pull = 1.0")
    changes = in_the_loss(f"loss = loss + {holder} * {PULL}"), in_the_loop(f"{holder} *= 0.5")
    follows(*start, *changes, notes=1)


def test_a_loss_that_branches_on_a_flag_still_compiles(follows):
    flag = before("vf_coef: float", 4, "my_coef: float = 1.0")
    follows(flag, in_the_loss("if args.my_coef > 0:", f"    loss = loss + args.my_coef * {PULL}"))


def test_a_sweep_over_coefficients_compiles_once(fast, monkeypatch):
    keys, load = [], fast.kit.compiler.cache.load
    monkeypatch.setattr(fast.kit.compiler.cache, "load", lambda key, *rest: keys.append(key[0]) or load(key, *rest))
    first, before = weights(fast, "one", compile=True), set(keys)
    other = dict(ent_coef=0.1, clip_coef=0.1, vf_coef=1.0, learning_rate=0.02, target_kl=1.0, seed=2)
    assert_differ(first, weights(fast, "other", compile=True, **other))
    assert set(keys) == before


def test_update_stops_at_the_target_kl_that_it_is_given(reference, fast):
    def steps(script, update):
        agent, optimizer, batch, args = script.learner(learning_rate=0.01, update_epochs=8)
        return script.learn(agent, optimizer, batch, dataclasses.replace(args, target_kl=0.003), update)

    ours, theirs = steps(fast, fast.compiled_update()), steps(reference, None)
    assert ours["update/early_stopped"] == 1 and ours["update/optimizer_steps"] == theirs["update/optimizer_steps"]


def test_a_changing_value_in_the_policy_is_obeyed_in_one_process_and_refused_with_workers(follows, fast, edit):
    changes = (
        in_the_agent("self.heat = 1.0"),
        ("noise * log_std.exp()", "noise * log_std.exp() * self.heat"),
        in_the_loop("agent.heat *= 0.5"),
    )
    follows(*changes, notes=1)
    assert "--num-workers 1" in edit(fast, *changes).refusal(num_workers=2)


@pytest.mark.parametrize(
    "change",
    [
        before("scale_rewards = RewardScaler", 8, "agent.actor[0].weight.register_hook(torch.zeros_like)"),
        ('{"params": actor}', '{"params": actor[:2]}'),
    ],
    ids=["hook", "no group"],
)
def test_hooks_on_gradients_and_weights_in_no_group_are_obeyed(follows, change):
    follows(change)


def test_weight_decay_beside_muon_stays_compiled(follows):
    follows("adamw", hidden_sizes=(16, 16))


def test_an_option_that_the_kit_s_adam_lacks_is_refused_and_the_advice_works(follows, fast, edit):
    change = '{"params": actor}', '{"params": actor, "maximize": True}'
    assert "one of torch.optim's" in edit(fast, change).refusal()
    follows("adamw", change)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_a_second_optimizer_that_the_first_holds_is_compiled_with_it(reference, fast, edit, capfd):
    """torch's Muon works in bfloat16, so rounding is coarse."""
    changes = (
        ('{"params": actor}', '{"params": [x for x in actor if x is not agent.actor[0].weight]}'),
        before("scale_rewards = RewardScaler", 8, "optimizer.muon = torch.optim.Muon([agent.actor[0].weight], 0.01)"),
        in_the_loop("optimizer.muon.param_groups[0]['lr'] *= 0.5"),
        before("for weight in actor if args.scale_lr", 4, "optimizer.muon.step()", "optimizer.muon.zero_grad()"),
    )
    expected = weights(edit(reference, *changes), "edited")
    assert_same(weights(edit(fast, *changes), "fast", compile=True), expected, 1e-3)
    assert "eager" not in capfd.readouterr().err


def test_an_operation_that_has_no_c_is_named_and_the_rest_stays_compiled(follows):
    follows(in_the_loss("loss = loss + mean.cumsum(0).sort(0).values[0].sum()"), notes=1)


def test_an_optimizer_that_is_not_fused_steps_eager(follows):
    other = "optimizer = torch.optim.RMSprop(parameter_groups(agent), args.learning_rate)"
    follows(before("scale_rewards = RewardScaler", 8, other), notes=1)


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


def test_evaluating_an_edited_policy_with_the_stock_script_is_refused_and_names_the_run_s_own_copy(script, edit):
    (edited := edit(script, OTHER_FORWARD)).train()
    command = ["--checkpoint", "run/latest.pt", "--evaluate", "--export", "policy.onnx"]
    assert re.search(f"(?s)other actions.*run/{edited.path.name}.*--edited-policy", script.refusal(*command))
    assert not Path("policy.onnx").exists()
    with pytest.warns(UserWarning, match="other actions"):
        script.main([*command[:3], "--edited-policy"])
    assert Path("run", edited.path.name).read_text() == edited.path.read_text()


def test_so_does_scoring_it_until_it_is_given_that_copy(amp, edit):
    (edited := edit(amp, OTHER_FORWARD)).train(env_id=amp.Args.env_id, motions=(), eval_episodes=0)
    with pytest.raises(SystemExit, match=f"(?s)other actions.*run/{edited.path.name}.*--script"):
        kit(command := ["score", "--checkpoint", "run/latest.pt", "--episodes", "1", "--seconds", "1"])
    kit([*command, "--script", f"run/{edited.path.name}"])


def test_a_buffer_that_the_loss_assigns_to_keeps_its_value(follows):
    follows(
        in_the_agent("self.register_buffer('ema', torch.tensor(0.0))"),
        in_the_loss("agent.ema = 0.9 * agent.ema + value_loss.detach()", "loss = loss - agent.ema * entropy"),
    )


def test_a_global_that_changes_within_an_update_is_followed(follows):
    follows(
        in_the_script("WEIGHT = [0.0]"),
        before("order = torch.randperm", 8, "WEIGHT[0] = float(epoch)"),
        in_the_loss("loss = loss - WEIGHT[0] * entropy"),
        notes=1,
    )


def test_a_loss_that_needs_its_gradient_or_a_whole_minibatch_trains(follows):
    follows(
        in_the_loss(
            "(slope,) = torch.autograd.grad(policy_loss, mean, create_graph=True)",
            "loss = loss + 100 * slope.view(4, 16, 2).square().sum()",
        ),
    )


LOSSES_THAT_A_TRACE_CAN_MISREAD = {
    "a sum into a new tensor": ([], ["total = torch.tensor(0.0)", f"total += {PULL}", "loss = loss + total"], [], 0),
    "a new tensor scaled in place": (
        [],
        ["w = torch.tensor([1.0, 2.0])", "w /= 3", "loss = loss + (w * mean).square().mean()"],
        [],
        0,
    ),
    "an annealed flag in a list": (
        [],
        [f"loss = loss + torch.tensor([args.vf_coef, 1.0])[0] * {PULL}"],
        ["args.vf_coef *= 0.5"],
        1,
    ),
    "data in a list": ([], [f"loss = loss + torch.tensor([batch.returns.abs().mean(), 1.0])[0] * {PULL}"], [], 1),
    "a global that chooses a tensor": (
        ["CHOICE = [0]"],
        ["loss = loss + (mean[:, 0] - (batch.returns if CHOICE[0] % 2 else batch.values)).square().mean()"],
        ["CHOICE[0] += 1"],
        1,
    ),
    "a mask that is replaced": (
        ["MASK = [torch.tensor([1.0, 0.0])]"],
        ["loss = loss + (MASK[0] * mean).mean()"],
        ["MASK[0] = MASK[0].flip(0)"],
        1,
    ),
    "a backward pass that reads an annealed value": (
        [
            "SCALE = [1.0]",
            "class Reverse(torch.autograd.Function):",
            "    forward = staticmethod(lambda ctx, x: x.clone())",
            "    backward = staticmethod(lambda ctx, slope: -SCALE[0] * slope)",
        ],
        ["loss = loss + Reverse.apply(mean).mean()"],
        ["SCALE[0] *= 0.5"],
        1,
    ),
    "a global tensor that it changes": (
        ["SEEN = torch.zeros(())"],
        [f"loss = loss + SEEN.add_(0.1).clone() * {PULL}"],
        [],
        1,
    ),
    "a count in Python": (
        [],
        ["agent.count = getattr(agent, 'count', 0) + 1", f"loss = loss + agent.count * {PULL}"],
        [],
        1,
    ),
    "a branch on the data": (
        [],
        ["if batch.actions[0, 0] > 0:", f"    loss = loss + 9 * {PULL}"],
        [],
        1,
    ),
    "random numbers": ([], ["loss = loss + (mean * torch.randn_like(mean)).mean()"], [], 1),
}


@pytest.mark.parametrize("name", LOSSES_THAT_A_TRACE_CAN_MISREAD)
def test_a_loss_that_a_trace_can_misread_gives_eager_s_weights(follows, name):
    top, loss, loop, notes = LOSSES_THAT_A_TRACE_CAN_MISREAD[name]
    follows(in_the_script(*top), in_the_loss(*loss), in_the_loop(*loop), notes=notes)


@pytest.mark.parametrize(
    "change",
    [
        "[]",
        "[lambda env: (env.unwrapped.model.body_mass.put(1, 9), env)[1]]",
        "[lambda env: setattr(env.unwrapped, '_ctrl_cost_weight', 0.0) or env]",
        "[lambda env: gym.wrappers.TransformReward(env, abs)]",
    ],
)
def test_the_batched_task_stands_in_only_for_the_env_that_the_script_builds(fast, edit, capfd, change):
    edit(fast, before("if kit and (vector := ", 4, f"wrappers += {change}")).train(env_id="Hopper-v5", eval_episodes=0)
    assert ("Training on batched_mujoco's" in capfd.readouterr().out) == (change == "[]")


def test_an_adam_that_is_not_fused_learns_as_the_fused_one(fast, edit):
    plain = "optimizer = torch.optim.Adam(parameter_groups(agent), args.learning_rate, eps=1e-5)"
    found = weights(edit(fast, before("scale_rewards = RewardScaler", 8, plain)), "edited", compile=True)
    assert_same(found, weights(fast, "unedited"), 1e-4)


@pytest.mark.parametrize("env_id", ["Hopper-v5", "amp_kit:Humanoid2D-v0"])
def test_an_edit_to_the_script_s_envs_is_not_skipped_by_a_vector_form(script, edit, env_id):
    edited = edit(script, before("self.exact_obs, next_obs = ", 8, "rewards += 1000"))
    flags = dict(motions=()) if "motions" in script.flags else {}
    if env_id.startswith("amp_kit") or not flags:
        assert edited.train(env_id=env_id, eval_episodes=0, **flags)["train"]["charts/reward_per_step"] > 900
    assert "would skip your edit" in edited.refusal(env_id="benchmark.cuda_runs:StyledSwingUp-v0", run_dir="vector")


def test_the_scripts_count_as_unedited(script):
    """After a change to their code for single envs, add this fingerprint to UNEDITED."""
    assert stock.fingerprint(script.path.read_text()) in stock.UNEDITED


def test_a_global_that_a_rollout_reads_reaches_the_workers(fast, edit):
    bonus = before('step["success"] = ', 8, 'step["rewards"] = step["rewards"] + BONUS[0]')
    script = edit(fast, in_the_script("BONUS = [0]"), bonus, in_the_loop("BONUS[0] += 1000"))
    assert script.train(num_workers=2)["train"]["charts/reward_per_step"] == pytest.approx(2000, abs=10)
