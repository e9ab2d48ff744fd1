"""What is learned does not depend on the env's units."""

import math

import numpy as np
import pytest
import torch
from harness import assert_same, curves, played, saved
from hypothesis import given
from hypothesis import strategies as st

UNITS = dict(env_id="odd_envs:Units-v0", num_steps=64, total_timesteps=3072, gamma=0.5, eval_episodes=0)
UNITS |= dict(update_epochs=4)
LEARNED = 0.1  # the gap: doing nothing leaves 0.25


def gap(script, **kwargs):
    """Of the deployed policy."""
    script.train(**UNITS, env_kwargs=kwargs)
    (unit, offset), (size, middle) = kwargs.get("obs", (1, 0)), kwargs.get("action", (1, 0))
    targets = np.linspace(-0.5, 0.5, 21)[:, None]
    actions = script.load_policy("run/latest.pt")({"target": offset + unit * targets, "amp": 0 * targets})
    return np.abs((actions - middle) / size - targets).mean()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "kwargs",
    [
        *({part: (unit, 0)} for part in ("obs", "reward", "action") for unit in (1e-9, 1e9)),
        {"obs": (0.2, 101_325)},
        {"obs": (1e5, -1e9)},
        {"reward": (1, 1e9)},
        {"reward": (1e-3, -100)},
        {"action": (1, 1e4)},
        {"action": (100, 0)},
        {"bounds": (-100, 100)},
        {"bounds": (-1e9, 1e9)},
        {"bounds": (-1e30, 1e30)},
        {"action": (1, 3), "bounds": (-1, math.inf)},
        {"action": (1e6, -3e6), "bounds": (-math.inf, 1)},
        {"action": (1, 1001), "bounds": (-1, math.inf)},
    ],
    ids=str,
)
def test_a_task_is_learned_in_any_units(reference, kwargs):
    assert gap(reference, **kwargs) < LEARNED


def test_every_script_reads_bounds_that_mean_none_also_on_workers(script, monkeypatch):
    monkeypatch.setitem(UNITS, *("num_workers", 2) if "num_workers" in script.flags else ("seed", 1))
    assert gap(script, bounds=(-100, 100), obs=(1e-9, 0), reward=(1e9, 0)) < LEARNED


@pytest.mark.parametrize(
    ("kwargs", "reading", "unit"),
    [
        ({"fee": 0.1, "action": (100, 0)}, "auto", 100),
        ({"bounds": (-100, 100)}, "real", 100),
        ({"action": (100, 0)}, "none", 1),
    ],
)
def test_a_mere_cost_of_acting_leaves_bounds_real_and_the_flag_has_the_last_word(reference, kwargs, reading, unit):
    reference.train(**UNITS | dict(total_timesteps=256), env_kwargs=kwargs, action_bounds=reading)
    assert saved()["agent"]["to_env.scale"].item() == pytest.approx(unit)


@pytest.mark.parametrize(
    ("kwargs", "words"),
    [
        ({"obs": (1, 4e8)}, "'target' varies"),
        ({"obs": (1e-9, 1)}, "'target' varies"),
        ({"obs": (1e-15, 0)}, "'target' varies"),
        ({"action": (1, 1e9)}, "actions [0]"),
    ],
)
def test_what_float32_cannot_hold_is_refused_by_name(script, kwargs, words):
    message = script.refusal(**UNITS, env_kwargs=kwargs)
    assert words in message and "float32" in message


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_a_rare_prize_is_played_for_in_any_units(reference, unit):
    flags = dict(env_id="odd_envs:Ticket-v0", num_steps=512, total_timesteps=20_480, gamma=0.0, eval_episodes=0)
    reference.train(**flags, env_kwargs={"reward": (unit, 0)})
    assert curves()["env/plays"][-1][1] > 0.6


@given(st.integers(0, 2**31), st.integers(-9, 9))
def test_normalizers_give_the_same_numbers_in_any_units(script, seed, exponent):
    torch.manual_seed(seed)
    data, ends, results = torch.randn(3, 16, 4, 2), torch.rand(3, 16, 4) < 0.1, []
    data[1, 5, 2] = -1e6
    for unit in (1, 10.0**exponent):
        norm, scaler = script.RunningNorm(2), script.RewardScaler(0.9)
        for x, done in zip(unit * data, ends, strict=True):
            norm.update(x)
            scaler.update(played(x[..., 0], done))
        results.append((norm(unit * data), scaler(unit * data[..., 0])))
    assert_same(*results, 1e-4)
    assert results[0][1].min() == -script.CLIP and results[0][1][2].std() > 0.3  # the lone spike has done no harm


def test_style_weighs_as_much_beside_a_task_in_other_units(amp):
    for unit in (1e3, 1e9):
        amp.train(
            **UNITS | dict(total_timesteps=768), env_kwargs={"reward": (unit, 0)}, style_weight=0.5, run_dir=str(unit)
        )
    amp.train(**UNITS | dict(total_timesteps=768), env_kwargs={"reward": (1e3, 0)}, run_dir="plain")
    small, large, plain = (saved(f"{name}/latest.pt")["agent"]["critic.0.weight"] for name in (1e3, 1e9, "plain"))
    assert_same(small, large, 1e-4)
    assert (small - plain).abs().max() > 1e-2
