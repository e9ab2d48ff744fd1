"""Spikes, and inputs that never vary or vary oddly."""

import math
import warnings

import numpy as np
import onnxruntime
import pytest
import torch
from harness import assert_same, played, saved
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

AIM = dict(env_id="odd_envs:Aim-v0", num_steps=32, total_timesteps=3840, learning_rate=3e-3, gamma=0.5, init_std=0.3)
LEARNED = -0.15  # doing nothing scores -1.7


def assert_finite(checkpoint):
    numbers = [x for x in tree_leaves(checkpoint) if isinstance(x, float | torch.Tensor)]
    assert all(torch.as_tensor(x).isfinite().all() for x in numbers)


@pytest.mark.parametrize(
    ("fault", "named", "spike", "at", "where"),
    [
        ("observation", "observation 'target'", 1e6, 100, "step 3 of the rollout that began at global step 256"),
        ("observation", "observation 'target'", 1e20, 5, "step 4 of the rollout that began at global step 0"),
        ("reward", "reward", 1e6, 5, "step 4 "),
        ("reward", "reward", 1e20, 100, "step 3 "),
    ],
)
def test_a_spike_is_named_once_and_learning_goes_on(script, fault, named, spike, at, where):
    with pytest.warns(UserWarning, match=f"{named} of env 0 .* at {where}") as warned:
        result = script.train(**AIM, env_kwargs={"fault": fault, "at": at, "spike": spike}, eval_episodes=0)
    assert len(warned) == 1 and result["status"] == "finished"
    assert_finite(saved())
    assert saved()["agent"]["actor_norm.var"].max() < 0.1 and saved()["reward_scaler"]["norm.var"] < 0.1
    args = script.parse_args(["--checkpoint", "run/latest.pt", "--env-kwargs", "{}", "--eval-episodes", "2"])
    assert script.evaluate_checkpoint(args)["episodic_return"] > LEARNED


@pytest.mark.parametrize("kwargs", [{"scale": 3e-4}, {"offset": 1800, "scale": 1}, {"wakes": 50 * 8}])
def test_a_tiny_a_far_and_a_late_input_are_learned_from(reference, kwargs):
    flags = AIM | (dict(num_steps=8, total_timesteps=8000) if "wakes" in kwargs else {})
    with warnings.catch_warnings(action="error"):
        result = reference.train(**flags, env_kwargs=kwargs, eval_episodes=0)
    args = reference.parse_args(["--checkpoint", "run/latest.pt", "--eval-episodes", "2"])
    args.env_kwargs = args.env_kwargs.replace("400", "0")
    assert reference.evaluate_checkpoint(args)["episodic_return"] > LEARNED, result


def test_an_input_that_never_varied_is_not_magnified(script):
    script.train(**AIM | dict(total_timesteps=1280))
    policy, obs = script.load_policy("run/latest.pt"), {"target": [0.3], "amp": [0]}
    same, nudged = (policy(obs | {"command": [speed, speed - 1, 0.64 * speed]}) for speed in (1, 1.001))
    assert 0 < abs(nudged - same) < 1e-3


def test_nor_is_it_in_onnx(reference):
    reference.train(**AIM | dict(total_timesteps=1280), export="policy.onnx")
    rows = np.float32([[0, speed, speed - 1, 0.64 * speed, 0.3] for speed in (1, 1.001)])
    ((same, nudged),) = onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": rows})
    assert 0 < abs(nudged - same) < 1e-3


@given(st.integers(0, 2**31), st.integers(1, 40), st.integers(4, 9), st.floats(4, 30), st.booleans())
def test_one_bad_value_anywhere_hardly_moves_a_normalizer(script, seed, steps, envs, exponent, primed):
    torch.manual_seed(seed)
    data, clean, hit = 5 + torch.randn(steps, envs, 3), script.RunningNorm(3), script.RunningNorm(3)
    for norm in (clean, hit) if primed else ():
        norm.update(data)
    clean.update(data)
    data[seed % steps, seed % envs, 1] = (-1) ** seed * 10**exponent
    hit.update(data)
    assert_same((hit.mean[::2], hit.var[::2]), (clean.mean[::2], clean.var[::2]))
    assert abs(hit.mean[1] - clean.mean[1]) < 1 and 0 < hit.var[1] < clean.var[1] + 1


def test_a_large_value_that_keeps_coming_is_no_spike(script):
    norm, data = script.RunningNorm(1), torch.zeros(32, 4, 1)
    norm.update(data)
    data[::4, 0] = 1e5
    norm.update(data)
    assert norm.mean.item() == pytest.approx(1e5 / 32)


def test_a_rare_bonus_counts_in_the_reward_s_scale(script):
    scaler, rewards, done = script.RewardScaler(0.99), 0.01 * torch.randn(128, 4), torch.zeros(128, 4).bool()
    scaler.update(played(rewards, done))
    for _ in range(8):  # the first three might be accidents
        rewards[70, 2], done[70, 2] = 100, True
        scaler.update(played(rewards, done))
    assert scaler.norm.var.sqrt().item() == pytest.approx(100 * math.sqrt(5 / (9 * 512)), rel=0.05)
    assert scaler(rewards).max() > 2 * script.CLIP


def test_a_learner_that_is_not_finite_never_replaces_a_checkpoint(script, monkeypatch):
    script.train()
    before = saved()
    monkeypatch.setattr(script.Agent, "update_normalizers", lambda agent, *_: agent.critic_norm.var.fill_(math.inf))
    assert "The agent holds a NaN or an infinity" in script.refusal(total_timesteps=128)
    assert_same(saved()["agent"], before["agent"])
