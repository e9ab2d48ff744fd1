"""Flags in any spelling, --help, and what the command line says to mistakes."""

import json
import math
import re
import shutil
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from harness import ROOT, assert_same, saved, summary
from hypothesis import given
from hypothesis import strategies as st



@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        (["--norm_adv=False"], "norm_adv", False),
        (["--norm-adv", "false", "--seed", "3"], "norm_adv", False),
        (["--track=True"], "track", True),
        (["--clip_vloss", "1"], "clip_vloss", True),
        (["--hidden_sizes=[256, 256]"], "hidden_sizes", (256, 256)),
        (["--hidden_sizes=[256,", "128]"], "hidden_sizes", (256, 128)),
        (["--hidden-sizes", "32,16"], "hidden_sizes", (32, 16)),
        (["--hidden-sizes", "32", "16"], "hidden_sizes", (32, 16)),
        (["--hidden-sizes=[]"], "hidden_sizes", ()),
        (["--actor_obs=['a', 'b.c']"], "actor_obs", ("a", "b.c")),
        (["--actor-obs", "0.1"], "actor_obs", ("0.1",)),
        (["--total-timesteps", "1e6"], "total_timesteps", 10**6),
        (["--total_timesteps=2.5e6"], "total_timesteps", 2_500_000),
        (["--desired_kl=None"], "desired_kl", None),
        (["--desired-kl", "none"], "desired_kl", None),
        (["--ent-coef", "-1e-3"], "ent_coef", -0.001),
        (["--env_kwargs={'g': 9.8, 'x': True}"], "env_kwargs", '{"g": 9.8, "x": true}'),
        (["--env-kwargs", '{"g":9.8}'], "env_kwargs", '{"g":9.8}'),
        (["--exp-name", "1e3"], "exp_name", "1e3"),
        (["--exp-name", "{1: 2}"], "exp_name", "{1: 2}"),
        (["--run-dir", "none"], "run_dir", "none"),
    ],
)
def test_flags_are_read_as_people_and_wandb_write_them(reference, words, name, value):
    assert getattr(reference.parse_args(words), name) == value


@given(st.booleans(), st.lists(st.integers(1, 999), max_size=4), st.none() | st.floats(1e-9, 9), st.integers(0, 10**12))
def test_what_wandb_s_agent_writes_comes_back(script, norm_adv, sizes, target_kl, steps):
    config = dict(norm_adv=norm_adv, hidden_sizes=sizes, target_kl=target_kl, total_timesteps=float(steps))
    args = script.parse_args([f"--{name}={value}" for name, value in config.items()])
    assert vars(args).items() >= (config | {"hidden_sizes": tuple(sizes)}).items()


@pytest.mark.parametrize("words", [["--total-timesteps", "1.5"], ["--norm-adv=maybe"], ["--hidden-sizes=[1, 'a']"]])
def test_what_has_no_meaning_is_still_refused(reference, words):
    with pytest.raises(SystemExit):
        reference.parse_args(words)








def test_check_tries_the_flags_and_writes_nothing(script):
    script.main(script.argv(check=True))
    assert not list(Path().iterdir())
    assert "FrameStak" in script.refusal(check=True, env_wrappers='{"FrameStak": {}}')














@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (dict(env_id="HalfChetah-v5"), ["--env-id HalfChetah-v5", "HalfCheetah"]),
        (dict(env_id="nowhere:Env-v0"), ["--env-id", "no module 'nowhere'"]),
        (dict(env_id="./probes.py:Reach-v0"), ["--env-id", "a module, not a file"]),
        (dict(env_id="HalfCheetah-v3"), ["--env-id HalfCheetah-v3"]),
        (dict(env_id="Hopper-v5", env_kwargs={"xml_file": "./absent.xml"}), ["--env-kwargs", "does not exist"]),
        (dict(env_id="amp_kit:Humanoid2D-v0", env_kwargs={"speed": "fast"}), ["--env-kwargs", "finite number"]),
        (dict(learning_rate=0.0), ["--learning-rate 0.0", "--desired-kl None"]),
        (dict(env_id="probes:Choose-v0"), ["Discrete(2)", "Box actions"]),
        (dict(env_id="probes:Shaped-v0", env_kwargs={"kind": "camera"}), ["'pixels' is an image", "--actor-obs"]),
        (dict(critic_obs=("critic.tim",)), ["'critic.tim'", "critic.target, critic.time"]),
        (dict(num_minibatches=65), ["--num-minibatches 65", "from 1 to 64"]),
        (dict(num_minibatches=32, reuse=1), ["--num-minibatches 32", "to 16"]),
        (dict(gamma=1.5), ["--gamma 1.5", "from 0 to 1"]),
        (dict(learning_rate=math.nan), ["--learning-rate nan"]),
        (dict(total_timesteps=31), ["--total-timesteps 31", "from 32"]),
        (dict(env_kwargs="[1]"), ["--env-kwargs", "JSON object"]),
        (dict(env_kwargs={"sise": 1}), ["--env-kwargs", "'sise'"]),
        (dict(evaluate=True), ["--evaluate", "--checkpoint"]),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(script, flags, words):
    message = script.refusal(**flags)
    assert all(word in message for word in words), message
    assert not Path("run").exists()


def test_cleanrl_s_spelling_of_flags_works(script):
    args = script.parse_args("--no_cuda --track --capture_video --target_kl 0.02 --desired-kl None".split())
    assert (args.cuda, args.track, args.capture_video, args.target_kl, args.desired_kl) == (
        False,
        True,
        True,
        0.02,
        None,
    )


def test_help_is_grouped_with_the_everyday_flags_first(script, capsys):
    with pytest.raises(SystemExit) as stop:
        script.main(["--help"])
    text = capsys.readouterr().out
    assert not stop.value.code and re.findall(r"^(\w.*):$", text, re.M)[0] == "Everyday"
    assert "--target-kl" in text.split("The env:")[0] and "the discount (default: 0.9" in text
    assert set(re.findall(r"^  --([\w-]+)", text, re.M)) == {name.replace("_", "-") for name in vars(script.Args())}
