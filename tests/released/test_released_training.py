"""From one seed and the same flags, today's code learns what the release learned."""

import pytest
import released_cases as cases
from harness import ROOT, curves, saved
from released_cases import CASES, assert_reaches, bring, name_of
from released_loops import LOOPS

DEPARTURES = "reuse kl_coef adv_floor std_bonus desired_kl scale_lr bound_coef activation".split()


@pytest.fixture
def name(script):
    bring("features.npz")
    return name_of(script)


@pytest.mark.parametrize("case", cases.PLAIN)
def test_a_seeded_run_reaches_the_released_weights(script, name, case):
    script.module.train(cases.as_released(script, CASES[name][case]))
    assert_reaches(name, case)
    assert any(stopped for _, stopped in curves()["update/early_stopped"]) == (case != "unstopped")


@pytest.mark.parametrize("case", ["adaptive", "resumed"])
def test_a_loop_written_against_the_release_learns_evaluates_and_saves(script, name, case):
    if case == "resumed":
        bring(f"{name}/run", "run")
    args = cases.as_released(script, cases.resumed(name) if case == "resumed" else CASES[name][case])
    summary = LOOPS[name](script.module, args)
    assert_reaches(name, case)
    assert summary["status"] == "finished"
    assert summary["global_step"] == saved()["global_step"] == args.total_timesteps
    assert curves()["mine/reward"][-1][0] == args.total_timesteps
    evaluations = curves()["eval/episodic_return"]
    assert evaluations[0][0] == cases.SAVED_AT * cases.BATCH
    assert evaluations[-1] == (args.total_timesteps, pytest.approx(summary["eval"]["episodic_return"]))
    assert saved("run/best.pt")["run"]["eval"]["episodic_return"] == pytest.approx(max(x for _, x in evaluations))


def test_the_documented_line_of_flags_gives_textbook_ppo(script, name):
    line = (ROOT / "docs" / "algorithm.md").read_text().split("## Textbook PPO")[1].split("```")[1]
    words = line[line.index("--") :].replace("\\\n", "").split()
    words += ["--smooth-coef", "0"] * (name == "ppo_amp")
    agent, _, batch, args = script.learner(**{k: vars(script.parse_args(words))[k] for k in DEPARTURES})
    agent.actor[-1].bias.data += 2  # beyond the bounds, and far from the policy that made the data
    loss, logged = script.ppo_loss(agent, batch, args)
    assert loss.item() == pytest.approx((logged["policy_loss"] + args.vf_coef * logged["value_loss"]).item())
    assert (args.desired_kl, args.scale_lr, args.activation) == (None, False, "tanh")

    sizes = CASES[name]["annealed"]  # flags that the release had, which knew nothing of the other departures
    script.main([*words, *cases.command_line(sizes)])
    assert_reaches(name, "annealed")
