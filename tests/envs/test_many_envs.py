"""Envs that would stay in step, and copies that blow up."""

import pytest
from harness import assert_same, curves, saved

CLOCKS = dict(env_id="odd_envs:Clocks-v0", num_envs=64, num_steps=5, eval_episodes=0)


@pytest.mark.parametrize(("stagger", "spread"), [(True, 29), (False, 0)])
def test_first_episodes_are_staggered_and_only_whole_ones_are_logged(script, stagger, spread):
    script.train(**CLOCKS, stagger=stagger, total_timesteps=320 * 30)
    logged = curves()
    assert logged["env/spread"][-1][1] == pytest.approx(spread, abs=4)  # that of ages spread evenly up to 100
    assert {x for tag in ("return", "length") for _, x in logged[f"charts/episodic_{tag}"]} == {100}


def test_single_batched_and_shared_out_envs_are_staggered_alike(reference, fast):
    flags = dict(env_id="HalfCheetah-v5", total_timesteps=160, eval_episodes=0)
    reference.train(**flags)
    reference.train(**flags, stagger=False, run_dir="in step")
    fast.train(**flags, num_workers=2, run_dir="fast")
    assert_same(saved("fast/latest.pt")["agent"], saved()["agent"], 1e-4)
    assert not saved("in step/latest.pt")["agent"]["actor_norm.mean"].allclose(saved()["agent"]["actor_norm.mean"])


def test_an_env_that_cannot_be_reset_singly_is_left_in_step_and_says_so(reference, capfd):
    reference.train(**CLOCKS, env_kwargs={"is_deaf": True}, total_timesteps=320 * 25)
    assert capfd.readouterr().err.count("not staggered") == 1
    assert {x for _, x in curves()["charts/episodic_length"]} == {100}


@pytest.mark.parametrize("ends_by", ["terminated", "truncated"])
def test_an_env_may_end_a_copy_that_has_blown_up(script, ends_by):
    with pytest.warns(UserWarning, match="ended an episode with a NaN") as warned:
        result = script.train(**CLOCKS, env_kwargs={"ends_by": ends_by}, total_timesteps=320 * 8)
    assert len(warned) == 1 and (result["status"], result["train"]["charts/blown_up"]) == ("finished", 1)
    assert result["train"]["update/rejected_steps"] == 0


@pytest.mark.parametrize("line", ["envs.envs = envs.envs[::-1]", "envs = Passing(envs)"])
def test_a_change_to_the_envs_in_train_is_refused_with_workers_and_obeyed_without(fast, edit, line):
    passing = "class Passing:\n    def __init__(self, envs):\n        self.inner = envs\n\n"
    passing += "    def __getattr__(self, name):\n        return getattr(self.inner, name)\n\n\n"
    anchor = "scale_rewards = RewardScaler"
    edited = edit(fast, ("def train(", f"{passing}def train("), (anchor, f"{line}\n        {anchor}"))
    assert "belongs in `make_envs`" in edited.refusal(num_workers=2)
    assert edited.train()["status"] == "finished"
