"""What a researcher types and calls: flags in any spelling, wrappers, load_policy, --watch and --eval-sample."""

import json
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

STACK = json.dumps({"odd_envs:Halve": {"by": 4}, "FrameStackObservation": {"stack_size": 3}})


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


def test_wrappers_apply_in_order_and_stay_with_the_run(script, capsys):
    flags = dict(env_id="odd_envs:Curriculum-v0", env_wrappers=STACK)
    if "motions" in script.flags:
        assert "'amp' key" in script.refusal(**flags)
        return
    result = script.train(**flags)
    assert saved()["spaces"]["actor observations"]["command"] == 9
    assert result["eval"]["episodic_return"] == sum(range(33, 53)) / 4
    script.main(["--checkpoint", "run/latest.pt", "--evaluate"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == result["eval"]
    assert "--env-wrappers" in script.refusal(**flags | {"env_wrappers": "{}"})


@pytest.mark.parametrize(
    ("wrappers", "words"),
    [
        ('{"FrameStak": {}}', "FrameStak"),
        ('{"FrameStackObservation": {"size": 4}}', "'size'"),
        ('{"FrameStackObservation": {"stack_size": 0}}', "FrameStackObservation"),
        ('{"FrameStackObservation": 4}', "FrameStackObservation"),
        ('{"nowhere:Mine": {}}', "no module 'nowhere'"),
        ('{"builtins:print": {}}', "builtins:print"),
        ('["ClipAction"]', "JSON object"),
        ('{"ClipAction": {}, "ClipAction": {}}', "twice"),
    ],
)
def test_a_bad_wrapper_is_named(script, wrappers, words):
    message = script.refusal(env_wrappers=wrappers)
    assert "--env-wrappers" in message and words in message and not Path("run").exists()


def test_a_wrapper_is_not_left_off_a_vector_env(script):
    assert "single form" in script.refusal(env_id="odd_envs:VectorAim-v0", env_wrappers=STACK)


def test_check_tries_the_flags_and_writes_nothing(script):
    script.main(script.argv(check=True))
    assert not list(Path().iterdir())
    assert "FrameStak" in script.refusal(check=True, env_wrappers='{"FrameStak": {}}')


def test_a_loaded_policy_plays_as_evaluation_did_and_builds_no_env(script, monkeypatch):
    kwargs = {"low": -0.2, "high": 0.6}
    script.train(env_kwargs=kwargs, actor_obs=("policy", "critic.time"), learning_rate=0.05, eval_episodes=1)
    env, total, before = gym.make("probes:Reach-v0", disable_env_checker=True, **kwargs), 0.0, torch.get_rng_state()
    monkeypatch.setattr(script.module, "make_envs", None)
    policy, (obs, _) = script.load_policy("run/latest.pt"), env.reset(seed=script.derive_seed(1, 2, 0))
    for _ in range(5):
        obs, reward, *_ = env.step(policy(obs))
        total += reward
    assert total == pytest.approx(summary()["eval"]["episodic_return"], abs=1e-5)
    assert torch.equal(torch.get_rng_state(), before)
    batch = {"policy": torch.randn(7, 2), "critic": {"time": torch.ones(7, 1)}}
    assert_same(policy(batch)[3].numpy(), policy({"policy": batch["policy"][3].numpy(), "critic": {"time": [1]}}), 1e-6)
    with pytest.raises(script.UserError, match="'policy' has size 3"):
        policy({"policy": np.zeros(3), "critic": {"time": [1]}})


@pytest.mark.parametrize("kind", ["tuple", "nested", "privileged"])
def test_a_loaded_policy_takes_any_observation_that_training_does(reference, kind):
    flags = dict(env_id="probes:Shaped-v0", env_kwargs={"kind": kind}, eval_episodes=0)
    reference.train(**flags)
    _, envs, agent = reference.build(**flags)
    agent.load_state_dict(saved()["agent"])
    expected = agent(envs.layout.select(envs.obs, "actor"))[0].detach().numpy()
    assert_same(reference.load_policy("run/latest.pt")(envs.env.unwrapped.last), expected, 1e-6)


def test_an_older_checkpoint_loads_as_a_policy_too(script):
    policy = script.load_policy(ROOT / "tests" / "fixtures" / "format_1.pt")
    assert policy({"policy": np.zeros((5, 2))}).shape == (5, 2)


def test_sampled_evaluation_is_noisy_and_repeats(script, capsys):
    mean = script.train(init_std=0.5)["eval"]["episodic_return"]
    for _ in range(2):
        script.main(["--checkpoint", "run/latest.pt", "--evaluate", "--eval-sample", "--eval-episodes", "20"])
    first, again = map(json.loads, capsys.readouterr().out.splitlines()[-2:])
    assert first == again and first["episodic_return"] < mean - 1


def test_watching_shows_one_env_at_its_own_pace(script, monkeypatch):
    script.train(env_id="odd_envs:Aim-v0")
    monkeypatch.setenv("DISPLAY", ":0")
    pauses, made, make = [], [], script.make_envs
    monkeypatch.setattr(time, "sleep", pauses.append)
    monkeypatch.setattr(time, "perf_counter", lambda: 0.0)
    monkeypatch.setattr(script.module, "make_envs", lambda *a, **k: made.append(make(*a, **k)) or made[-1])
    script.main(["--checkpoint", "run/latest.pt", "--evaluate", "--watch"])
    assert (made[-1].num_envs, made[-1].env.render_mode) == (1, "human")
    assert pauses == pytest.approx([0.1] * 38)


def test_watching_what_cannot_be_shown_is_refused(reference, monkeypatch):
    assert "--evaluate" in reference.refusal(watch=True)
    for env_id, words in (("probes:Reach-v0", "render_mode='human'"), ("Hopper-v5", "display")):
        shutil.rmtree("run", ignore_errors=True)
        reference.train(env_id=env_id, eval_episodes=1)
        for name in ("DISPLAY", "WAYLAND_DISPLAY"):
            monkeypatch.delenv(name, raising=False)
        assert words in reference.refusal("--checkpoint", "run/latest.pt", "--evaluate", "--watch")
