"""A run on disk: checkpoints, resuming, and signals."""

import errno
import os
import shutil
import signal
import time
import zipfile
import math
from pathlib import Path

import pytest
import torch
from harness import ROOT, Payload, assert_same, curves, finish, saved, summary, wait_for

STEADY = dict(anneal_lr=False, save_interval=1)


def files(folder="run"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.name != ".lock"}


def assert_one_unbroken_curve():
    assert [step for step, _ in curves()["losses/entropy"]] == list(range(32, summary()["global_step"] + 1, 32))


def test_a_resumed_learner_is_exactly_the_saved_one(script, monkeypatch, capsys):
    script.train(learning_rate=1e-5, **STEADY)
    before, seen, enter = saved(), {}, script.Run.__enter__

    def save_at_once(run):
        enter(run).save()
        seen.update(saved())
        return run

    monkeypatch.setattr(script.Run, "__enter__", save_at_once)
    result = script.train(learning_rate=1e-5, total_timesteps=160, gamma=0.5, **STEADY)
    assert before["optimizer"]["param_groups"][0]["lr"] > 2e-5  # it has adapted, so the flag is not the answer
    for checkpoint in (before, seen):
        for optimizer in (checkpoint["optimizer"], checkpoint.get("motion_prior", {}).get("optimizer", {})):
            optimizer["param_groups"] = [group["lr"] for group in optimizer.get("param_groups", [])]
    for key in before.keys() - {"args", "run"}:
        assert_same(seen[key], before[key])
    assert (result["global_step"], result["num_updates"]) == (160, 5)
    assert "is now --gamma 0.5" in capsys.readouterr().out
    assert_one_unbroken_curve()


@pytest.mark.parametrize("save_model", [True, False])
def test_a_finished_run_says_so_and_is_left_alone(script, capsys, save_model):
    script.train(save_model=save_model)
    before = files()
    script.main(script.argv(save_model=save_model))
    assert "is finished" in capsys.readouterr().out and files() == before
    assert ("latest.pt" in before) == save_model


@pytest.mark.parametrize("flags", [{"seed": 2}, {"hidden_sizes": (8,)}, {"env_id": "probes:TwoStates-v0"}])
def test_flags_that_cannot_change_are_refused(script, flags):
    script.train()
    before = files()
    assert script.flag(*flags.copy().popitem()) in script.refusal(**flags)
    assert files() == before


def test_checkpoints_are_kept_as_asked_and_best_is_the_best(script):
    script.train(save_interval=2, keep_checkpoints=True, eval_interval=1, total_timesteps=160, learning_rate=0.3)
    assert {name for name in files() if name.endswith(".pt")} == {"latest.pt", "best.pt", "update_2.pt", "update_4.pt"}
    best_step, _ = max(curves()["eval/episodic_return"], key=lambda point: point[1])
    assert (saved("run/best.pt")["global_step"], saved()["global_step"]) == (best_step, 160)


def test_fine_tuning_takes_saved_flags_as_defaults_and_spares_its_source(script):
    script.train(gamma=0.5, exp_name="first")
    before, source = files(), ["--checkpoint", "run/latest.pt", "--no-cuda"]
    assert "--total-timesteps" in script.refusal(*source)
    assert "holds --checkpoint" in script.refusal(*source, "--total-timesteps", "128", "--run-dir", "run")
    script.main([*source, "--total-timesteps", "128", "--learning-rate", "0.005"])
    (folder,) = Path("runs").iterdir()
    result = summary(folder)
    assert (result["num_updates"], result["args"]["gamma"], result["args"]["exp_name"]) == (4, 0.5, script.path.stem)
    assert result["train"]["charts/learning_rate"] == 0.005 and files() == before


def test_a_fine_tune_resumes_without_its_source(script):
    script.train(gamma=0.5)
    command = ["--checkpoint", "run/latest.pt", "--no-cuda", "--run-dir", "tuned", "--total-timesteps"]
    script.main([*command, "128"])
    Path("run/latest.pt").unlink()
    script.main([*command, "160"])
    assert (summary("tuned")["global_step"], summary("tuned")["args"]["gamma"]) == (160, 0.5)


def test_a_run_that_dies_while_saving_its_best_has_one_after_resuming(script, monkeypatch):
    write, flags = script.write_file, dict(eval_interval=1, learning_rate=0.0, desired_kl=None, norm_obs=False)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(script.module, "write_file", lambda to, x: 1 / 0 if to.name == "best.pt" else write(to, x))
        script.train(**flags)
    script.train(**flags)
    assert saved("run/best.pt")["global_step"] == 64


def test_a_checkpoint_of_format_1_opens_whole(script):
    fixture = str(ROOT / "tests" / "fixtures" / "format_1.pt")
    args = script.parse_args(["--checkpoint", fixture, "--evaluate", "--no-cuda"])
    result = script.evaluate_checkpoint(args)
    assert result == pytest.approx(saved(fixture)["run"]["eval"], rel=1e-4)
    script.train(checkpoint=fixture, activation="tanh", total_timesteps=128)
    assert saved()["optimizer"]["state"][0]["step"] == saved(fixture)["optimizer"]["state"][0]["step"] + 4


def test_a_run_from_before_scaled_rates_goes_on_as_it_was_or_says_what_changed(script, capsys):
    fixture = ROOT / "tests" / "fixtures" / "format_1.pt"
    assert not script.parse_args(["--checkpoint", str(fixture)]).scale_lr
    Path("run").mkdir()
    shutil.copy(fixture, "run/latest.pt")
    assert script.train(activation="tanh", scale_lr=True, total_timesteps=128)["status"] == "finished"
    assert "--no-scale-lr is now --scale-lr" in capsys.readouterr().out


def test_a_finished_run_without_a_checkpoint_outlives_a_new_default_but_cannot_go_on(script, capsys):
    script.train(save_model=False, desired_kl=0.02)
    assert script.train(save_model=False)["status"] == "finished"
    assert "Changed: --desired-kl 0.02" in capsys.readouterr().out
    assert "--seed 1" in script.refusal(save_model=False, seed=2)
    assert "no latest.pt" in script.refusal(save_model=False, total_timesteps=128)


def test_a_run_does_not_resume_on_another_simulator(script):
    script.train()
    checkpoint = saved()
    checkpoint["args"]["env_backend"] = "envpool"
    torch.save(checkpoint, "run/latest.pt")
    assert "--env-backend envpool" in script.refusal(total_timesteps=128)




def test_a_bad_checkpoint_is_named_for_what_it_is(script):
    script.train()
    whole = Path("run/latest.pt").read_bytes()
    weights = saved()["agent"]["actor.0.weight"].numpy().tobytes()
    Path("cut.pt").write_bytes(whole[: len(whole) // 2])
    Path("flipped.pt").write_bytes(whole.replace(weights, weights[::-1]))
    Path("empty.pt").touch()
    Path("text.pt").write_text("hello")
    torch.save(torch.nn.Linear(1, 1).state_dict(), "other.pt")
    torch.save(saved() | {"args": Payload()}, "code.pt")
    torch.save(saved() | {"format_version": 99}, "newer.pt")
    zipfile.ZipFile("zip.pt", "w").close()
    expected = {"cut": "cut off", "empty": "cut off", "flipped": "damaged", "absent": "No such file"}
    expected |= dict.fromkeys(["text", "other", "code", "zip"], "not a checkpoint") | {"newer": "newer format 99"}
    for name, words in expected.items():
        message = script.refusal("--checkpoint", f"{name}.pt", "--evaluate")
        assert f"{name}.pt" in message and words in message
    assert not Path("ran").exists()
    message = script.refusal("--checkpoint", "run/latest.pt", "--evaluate", "--env-kwargs", '{"size": 3}')
    assert "actor observations of size {'policy': 2}" in message and "{'policy': 3}" in message


def test_a_full_disk_is_named_and_leaves_the_last_checkpoint_whole(script, monkeypatch):
    script.train(**STEADY)
    before, fsync = files(), os.fsync

    def full_for_checkpoints(descriptor):
        if Path("run/.latest.pt.partial").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", full_for_checkpoints)
    message = script.refusal(total_timesteps=160, **STEADY)
    assert "latest.pt" in message and "No space left" in message
    assert files()["latest.pt"] == before["latest.pt"] and not list(Path("run").glob("*.partial"))


@pytest.mark.parametrize("flags", [{"run_dir": "file/run"}, {"export": "file/policy.onnx"}])
def test_an_unwritable_place_is_named_before_training(script, flags):
    Path("file").touch()
    assert "Cannot write file" in script.refusal(**flags)
    assert not Path("run").exists()


def test_runs_started_at_once_get_a_folder_each_inside_runs(script):
    folders = {script.Run(script.args(exp_name="../../a b", run_dir=None), {}).folder for _ in range(3)}
    assert len(folders) == 3 and {folder.resolve().parent for folder in folders} == {Path("runs").resolve()}


def test_a_signal_saves_and_exits_from_the_middle_of_a_rollout(script):
    number = signal.SIGINT if "fast" in script.path.stem else signal.SIGTERM
    flags = dict(env_kwargs={"pause": 1000, "at": 27}, total_timesteps=128, **STEADY) | dict(save_interval=0)
    process = script.start(**flags)
    wait_for(Path("paused").exists, process)
    assert "in use by another process" in script.refusal(**flags)
    os.killpg(process.pid, number)
    assert "Traceback" not in finish(process, 128 + number)
    assert (summary()["status"], saved()["num_updates"]) == ("interrupted", 2)
    assert script.train(**flags)["status"] == "finished"
    assert_one_unbroken_curve()




def test_a_run_never_writes_over_a_script_in_its_folder(script):
    Path("run").mkdir()
    Path("run", script.path.name).write_text("# my own")
    script.train()
    assert Path("run", script.path.name).read_text() == "# my own"
    assert Path("run", f"{script.path.stem}_from_step_0.py").read_bytes() == script.path.read_bytes()


def test_other_spacing_in_json_is_no_other_task(script):
    script.train(env_kwargs='{"low": -2}', learning_rate=0.01)
    more = "--run-dir more --total-timesteps 128 --max-grad-norm 1e-12".split()
    script.main(["--checkpoint", "run/latest.pt", "--env-kwargs", '{"low":-2}', *more])
    moved = saved()["agent"]["log_std"] - math.log(script.args().init_std)
    assert (saved("more/latest.pt")["agent"]["log_std"] - math.log(script.args().init_std) - moved).norm() < moved.norm() / 2
