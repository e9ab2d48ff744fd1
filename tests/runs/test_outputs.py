"""Evaluation, video, ONNX and W&B."""

import json
import shlex
import shutil
import time
from pathlib import Path

import gymnasium as gym
import imageio.v3 as iio
import numpy as np
import onnxruntime
import pytest
import torch
from harness import assert_same, finish, saved, start, summary


def test_short_episodes_count_no_more_than_long_ones(script):
    args, _, agent = script.build(env_id="probes:ShortOrLong-v0", num_envs=2, eval_episodes=4)
    assert script.evaluate(agent, args, {}) == {"episodic_return": 55, "episodic_length": 55, "episodes": 4}


def test_evaluation_ends_although_the_env_does_not(script, monkeypatch):
    monkeypatch.setattr(script.module, "MAX_EVAL_STEPS", 20)
    args, _, agent = script.build(env_id="probes:Count-v0", env_kwargs={"length": -1})
    with pytest.warns(UserWarning, match="cut after 20 steps"):
        assert script.evaluate(agent, args, {})["episodic_length"] == 20


def test_evaluation_counts_only_the_episodes_in_its_mean_and_needs_one(script):
    args, _, agent = script.build(env_kwargs={"fault": "NaN", "at": 7}, num_envs=1)
    result = script.evaluate(agent, args, {})
    assert result["episodes"] == 1 and result["episodic_return"] < 0
    with pytest.raises(script.UserError, match="Every evaluation episode"):
        script.evaluate(agent, script.args(env_kwargs={"fault": "NaN", "at": 2}), {})




def test_every_script_evaluates_every_other_s_checkpoint(script, reference, fast, amp, capsys):
    expected = script.train()["eval"]
    for other in (reference, fast, amp):
        other.main(["--checkpoint", "run/latest.pt", "--evaluate"])
        assert json.loads(capsys.readouterr().out.splitlines()[-1]) == expected


def test_onnxruntime_alone_drives_the_env_as_the_trainer_would(script):
    flags = dict(env_kwargs={"low": -0.2, "high": 0.6}, actor_obs=("policy", "critic.time"))
    script.train(**flags, export="out/policy.onnx", learning_rate=0.05, eval_episodes=1)
    assert [path.name for path in Path("out").iterdir()] == ["policy.onnx"]
    session = onnxruntime.InferenceSession("out/policy.onnx")
    assert b".py" not in Path("out/policy.onnx").read_bytes()  # and so no path of this machine
    layout = json.loads(session.get_modelmeta().custom_metadata_map["obs_layout"])
    assert layout == [{"key": "critic.time", "size": 1}, {"key": "policy", "size": 2}]

    env, total = gym.make("probes:Reach-v0", disable_env_checker=True, **flags["env_kwargs"]), 0.0
    obs, _ = env.reset(seed=script.derive_seed(1, 2, 0))
    for _ in range(5):
        (actions,) = session.run(["actions"], {"obs": np.float32([[*obs["critic"]["time"], *obs["policy"]]])})
        obs, reward, *_ = env.step(actions[0])
        total += reward
    assert total == pytest.approx(summary()["eval"]["episodic_return"], abs=1e-5)

    *_, agent = script.build(**flags)
    agent.load_state_dict(saved()["agent"])
    batch = 10 * torch.randn(7, 3)
    assert_same(session.run(None, {"obs": batch.numpy()})[0], agent(batch).detach().numpy(), 1e-5)


def test_video_needs_no_display_and_goes_to_wandb(reference, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    finish(reference.start(env_id="Hopper-v5", capture_video=True, track=True))
    frames = iio.imread("run/videos/step_96.mp4", plugin="FFMPEG")
    assert len(frames) > 2 and frames[0].std() > 10 and (frames[0] != frames[-1]).any()
    assert list(Path("run/wandb").glob("offline-run-*/files/media/videos/*.mp4"))


def test_an_env_that_cannot_be_filmed_is_refused_before_training(script):
    assert "--capture-video" in script.refusal(capture_video=True)
    assert not Path("run").exists()


@pytest.fixture
def wandb():
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


def test_a_resumed_run_is_one_wandb_run_over_env_steps(script, wandb, monkeypatch):
    logged, log = [], wandb.Run.log

    def spy(run, data):
        logged.append((run.id, run.config["gamma"], data))
        log(run, data)

    monkeypatch.setattr(wandb.Run, "log", spy)
    script.train(track=True, gamma=0.5)
    script.train(track=True, gamma=0.5, total_timesteps=128)
    assert {(run_id, gamma) for run_id, gamma, _ in logged} == {(summary()["run_id"], 0.5)}
    assert [data["global_step"] for *_, data in logged if "losses/entropy" in data] == [32, 64, 96, 128]
    assert {path.name for path in Path("run/wandb").glob("offline-*/*.wandb")} == {f"run-{summary()['run_id']}.wandb"}


def test_training_outlives_a_wandb_failure(script, wandb, monkeypatch):
    monkeypatch.setattr(wandb.Run, "log", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="W&B failed"):
        assert script.train(track=True)["status"] == "finished"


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
    assert (1, "human") in [(envs.num_envs, envs.envs[0].render_mode) for envs in made]
    assert pauses == pytest.approx([0.1] * 40)


def test_watching_what_cannot_be_shown_is_refused(reference, monkeypatch):
    assert "--evaluate" in reference.refusal(watch=True)
    for env_id, words in (("probes:Reach-v0", "render_mode='human'"), ("Hopper-v5", "display")):
        shutil.rmtree("run", ignore_errors=True)
        reference.train(env_id=env_id, eval_episodes=1)
        for name in ("DISPLAY", "WAYLAND_DISPLAY"):
            monkeypatch.delenv(name, raising=False)
        assert words in reference.refusal("--checkpoint", "run/latest.pt", "--evaluate", "--watch")


def test_a_run_ends_with_its_result_its_folder_and_a_command_that_plays_it(script, capsys):
    script.main(script.argv(run_dir="my run"))
    *_, result, _, command, last = capsys.readouterr().out.splitlines()
    assert json.loads(last) == summary("my run")["eval"]
    assert "96 steps" in result and "my run" in result and f"{json.loads(last)['episodic_return']:.4g}" in result
    python, path, *flags = shlex.split(command)
    assert Path(path).samefile(script.path)
    script.main(flags)
    assert capsys.readouterr().out.splitlines()[-1] == last
