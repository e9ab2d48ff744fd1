"""Without reuse, today's code learns what the first release did. It logs what every release did."""

import pytest
import releases
from harness import ROOT, curves
from releases import RELEASES, command_line, name_of

DEPARTURES = "reuse kl_coef adv_floor std_bonus desired_kl scale_lr bound_coef activation muon".split()


@pytest.mark.parametrize("case", releases.PLAIN)
def test_a_seeded_run_reaches_the_first_release_s_weights(script, case):
    RELEASES[0].bring("features.npz")
    script.module.train(script.Args(**RELEASES[0].flags(name_of(script), case), muon=False, value_lambda=0.0))
    RELEASES[0].assert_reached(name_of(script), case)


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_run_logs_the_released_tags(script, release):
    release.bring("features.npz")
    summary = script.module.train(script.Args(**release.flags(name_of(script), "adaptive")))
    logged = release.recorded(f"{name_of(script)}/outputs")["logged"]
    assert set(logged["tags"]) <= set(curves()) and set(logged["summary"]) <= set(summary)


def test_the_documented_line_of_flags_gives_textbook_ppo(script):
    line, name = (
        (ROOT / "docs" / "algorithm.md").read_text().split("## Textbook PPO")[1].split("```")[1],
        name_of(script),
    )
    words = line[line.index("--") :].replace("\\\n", "").split()
    words += ["--smooth-coef", "0", "--disc-frames", "2"] * (name == "ppo_amp")
    agent, _, batch, args = script.learner(**{k: vars(script.parse_args(words))[k] for k in DEPARTURES})
    agent.actor[-1].bias.data += 2  # beyond the bounds, and far from the policy that made the data
    loss, logged = script.ppo_loss(agent, batch, args)
    assert loss.item() == pytest.approx((logged["policy_loss"] + args.vf_coef * logged["value_loss"]).item())
    assert (args.desired_kl, args.scale_lr, args.muon, args.activation) == (None, False, False, "tanh")

    RELEASES[0].bring("features.npz")
    script.main([*words, *command_line(releases.CASES[name]["annealed"])])  # flags that knew of no other departure
    RELEASES[0].assert_reached(name, "annealed")
