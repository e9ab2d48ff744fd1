"""The steps of docs/tracking.md, from the command line."""

import json
import runpy
import sys
from pathlib import Path

import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
import pytest
import torch
from dog_clips import DOG, ON_THE_DOG, write_clip
from harness import ROOT, curves, finish, saved, start, summary

import amp_kit
from amp_kit.__main__ import main as kit

SMALL = ["--num-envs", "4", "--num-steps", "8", "--hidden-sizes", "8", "--eval-episodes", "2", "--no-compile"]
SMALL += ["--num-minibatches", "2", "--run-dir", "run"]
STILL = {"description": DOG, "randomize": False, "history": 2}
drive = runpy.run_path(str(ROOT / "examples" / "deploy.py"))["drive"]


def train(amp, *words, motions=None, steps=64, **keys):
    env = ["--env-id", "amp_kit:Track-v0", "--env-kwargs", json.dumps(STILL | keys)]
    amp.main([*env, "--motions", *(motions or [write_clip()]), "--total-timesteps", str(steps), *SMALL, *words])


def score(capsys, *words):
    kit(["score", "--checkpoint", "run/latest.pt", "--episodes", "3", *words])
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def test_the_task_s_flags_are_printed_and_saved_and_typed_ones_win(amp, capsys):
    own = amp_kit.TASK_FLAGS["Track-v0"]
    assert own.keys() <= vars(amp.Args()).keys() and own.items() <= vars(amp.parse_args(ON_THE_DOG)).items()
    train(amp, "--gamma", "0.5")
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("The task's own flags")]
    assert "--stop-early" in line and "--gamma" not in line
    assert saved()["args"]["stop_early"] and amp.parse_args(["--run-dir", "run"]).gamma == 0.5


def test_a_task_of_one_s_own_may_carry_flags(script, monkeypatch):
    Path("my_task.py").write_text("TASK_FLAGS = {'Mine-v0': {'gamma': 0.5, 'of_another_script': 1}}")
    monkeypatch.delitem(sys.modules, "my_task", raising=False)
    monkeypatch.syspath_prepend(".")
    assert script.parse_args(["--env-id", "my_task:Mine-v0"]).gamma == 0.5
    assert script.parse_args(["--env-id", "my_task:Other-v0"]).gamma == script.Args.gamma


def test_export_by_itself_writes_into_the_run_s_folder(script):
    script.main([*script.argv(), "--export"])
    assert list(Path().rglob("*.onnx")) == [Path("run/policy.onnx")]


def test_training_says_what_cannot_be_done_and_score_says_when_it_fails(amp, capsys):
    def fly(qpos):
        qpos[25:, 2] += 0.2
        qpos[10, 8] = -0.1

    train(amp, motions=[write_clip(), write_clip("flight.npz", edit=fly)])
    assert "flight.npz: limit: front_left_knee reaches -0.10" in capsys.readouterr().out
    assert "env/failures_per_clip" in curves() and "amp/style_reward" not in curves()
    both = score(capsys)
    bow, flight = both["clips"]
    assert both["completion"] == 0.5 and bow["completion"] == bow["whole_completion"] == bow["control_completion"] == 1
    assert 0.002 < bow["tracking_error"] != bow["control_tracking_error"] < 0.02 and 0 < bow["drift"] < 0.05
    assert bow["failure_times"] == [] and flight["failure_times"] == flight["whole_failure_times"] == [0.5] * 3
    assert score(capsys, "--motions", "bow.npz").items() > bow.items()
    with pytest.raises(SystemExit, match="as long as its clip"):
        score(capsys, "--seconds", "3")


def test_the_discriminator_can_judge_the_difference_from_the_clip(amp):
    add = ["--style-weight", "1", "--disc-steps", "6", "--disc-loss", "bce", "--disc-penalty-at", "policy"]
    train(amp, *add, "--disc-grad-penalty", "4", "--disc-hidden-sizes", "16", "--disc-learning-rate", "0.01", steps=640)
    assert curves()["amp/expert_pred"][-1][1] > 0 > curves()["amp/policy_pred"][-1][1]
    assert "--disc-steps 0 needs" in amp.refusal(*ON_THE_DOG, "--motions", "bow.npz", "--style-weight", "1")


def test_a_run_ends_soon_after_it_has_learned_and_stays_ended(amp, capsys):
    train(amp, "--eval-interval", "10", steps=32_000)
    assert summary()["global_step"] == 12 * 32 and summary()["status"] == "finished"
    assert "It has learned the task" in capsys.readouterr().out
    amp.main(["--run-dir", "run"])
    assert "is finished" in capsys.readouterr().out


def test_easy_clips_do_not_end_a_run_that_fails_another(amp, capsys):
    def fly(qpos):
        qpos[25:, 2] += 0.2

    clips = [write_clip(), write_clip("second.npz"), write_clip("flight.npz", edit=fly)]
    train(amp, "--eval-interval", "2", "--eval-episodes", "3", motions=clips, steps=192)
    assert curves()["eval/success_rate"][0][1] == pytest.approx(2 / 3) and summary()["global_step"] == 192
    assert "It has learned" not in capsys.readouterr().out


@pytest.mark.filterwarnings("error:.*trained with another")
def test_one_of_several_weighted_clips_is_evaluated_and_scored_by_its_mean_action(amp, capsys):
    train(amp, "--motion-weights", "2", "1", "--eval-sample", motions=[write_clip(), write_clip("long.npz", seconds=2)])
    amp.main(["--checkpoint", "run/latest.pt", "--evaluate", "--no-eval-sample", "--motions", "long.npz"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["episodic_length"] > 280
    assert score(capsys, "--motions", "long.npz") == score(capsys, "--motions", "long.npz", "--seed", "5")
    with pytest.warns(UserWarning, match="trained with another clip"):
        score(capsys, "--motions", write_clip("new.npz", turn=1.0))


def test_deployment_fails_where_the_robot_stays_under_the_clip(amp):
    def fly(qpos):
        qpos[25:35, 2] += 0.2

    train(amp, "--export", "dog.onnx", motions=[write_clip(edit=fly)])
    assert drive("dog.onnx")["fell"] and 1.6 < drive("dog.onnx")["seconds"] < 2.4


def test_a_run_ends_soon_after_it_stops_improving(amp, capsys):
    def fly(qpos):
        qpos[5:, 2] += 0.2

    frozen = ["--learning-rate", "0", "--desired-kl", "None", "--no-norm-obs"]
    train(amp, "--eval-interval", "1", *frozen, motions=[write_clip(seconds=0.2, edit=fly)], steps=32_000)
    assert summary()["num_updates"] == 14 and "It has stopped improving" in capsys.readouterr().out


@pytest.mark.parametrize("loops", [False, True])
def test_the_exported_file_alone_performs_as_the_env_does(amp, loops):
    clip = write_clip(turn=2.0, place=(3, 1), loops=loops)
    train(amp, motions=[clip], physics_step=0.001)
    checkpoint = saved()
    weight = checkpoint["agent"]["actor.2.weight"]
    weight *= 0.1 / weight.norm()  # it heeds each input
    del checkpoint["run"]["example"]
    torch.save(checkpoint, "lively.pt")
    amp.main(["--checkpoint", "lively.pt", "--evaluate", "--eval-episodes", "0", "--export", "dog.onnx"])

    env, policy = gym.make("Track-v0", motions=[clip], physics_step=0.001, **STILL), amp.load_policy("lively.pt")
    (obs, _), errors, is_over = env.reset(seed=0), [], False
    while not is_over:
        obs, _, fell, is_over, _ = env.step(policy(obs))
        errors.append(np.abs(env.unwrapped.robots.gap.pose).mean())
    Path(clip).unlink()
    result = drive("dog.onnx")
    assert not fell and not result["fell"] and result["seconds"] == pytest.approx(0.02 * (len(errors) + 1))
    assert result["joint_error"] == pytest.approx(np.mean(errors), rel=0.1) and np.mean(errors) > 0.015
    assert str(ROOT).encode() not in Path("dog.onnx").read_bytes()
    if loops:
        longer = drive("dog.onnx", laps=5)
        assert not longer["fell"] and longer["seconds"] == pytest.approx(result["seconds"] + 3)
    for wrong in ({"clip": "other"}, {"command": [1, 0, 0]}, {"laps": 1}):
        with pytest.raises(SystemExit, match=f"--{next(iter(wrong))}"):
            drive("dog.onnx", **wrong)


def test_the_video_shows_the_whole_performance_with_a_ghost(amp):
    train(amp, motions=[write_clip(seconds=7)])
    finish(start([amp.path, "--checkpoint", "run/best.pt", "--evaluate", "--capture-video"]))
    (path,) = Path("run/videos").iterdir()
    frames = imageio.imread(path, plugin="FFMPEG").astype(int)
    is_green = frames[..., 1] > frames[..., [0, 2]].max(-1) + 20
    assert len(frames) / imageio.immeta(path, plugin="FFMPEG")["fps"] > 10.5 and is_green.sum((1, 2)).min() > 200


def test_wrapped_single_envs_train_and_score_too(amp, capsys):
    train(amp, "--env-wrappers", '{"ClipReward": {"max_reward": 0.5}}')
    assert max(x for _, x in curves()["charts/reward_per_step"]) <= 0.5 and score(capsys)["completion"] == 1
