"""What users stored with a release opens whole, and what they copied from one still trains."""

import csv
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import releases
from harness import ROOT, curves, needs_g1, saved, summary
from releases import BATCH, RELEASES, TOLERANCE, name_of

from amp_kit.__main__ import main as kit
from amp_kit.loading import load_motion
from ppo_kit.sweep import report, sweep


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture
def name(script, release):
    """The script's name, once its killed run is in run/."""
    release.bring(f"{name_of(script)}/run", "run")
    release.bring("features.npz")
    return name_of(script)


@pytest.mark.filterwarnings("error:.*other actions")
@pytest.mark.parametrize("file", ["latest.pt", "best.pt"])
def test_a_checkpoint_evaluates_to_its_recorded_return(script, release, name, file, capsys):
    script.main(["--checkpoint", f"run/{file}", "--evaluate", "--no-cuda"])
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    expected = release.recorded(f"{name}/outputs")["checkpoint"]["eval"]
    assert {key: result[key] for key in expected} == pytest.approx(expected, abs=TOLERANCE)


def test_a_checkpoint_gives_its_recorded_actions_in_python_and_in_onnx(script, release, name):
    obs, expected = np.float32(releases.OBSERVATIONS), release.recorded(f"{name}/outputs")["checkpoint"]["actions"]
    np.testing.assert_allclose(script.load_policy("run/latest.pt")({"policy": obs}), expected, atol=TOLERANCE)
    script.main(["--checkpoint", "run/latest.pt", "--evaluate", "--no-cuda", "--export", "policy.onnx"])
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(["actions"], {"obs": obs})
    np.testing.assert_allclose(actions, expected, atol=TOLERANCE)


def test_a_killed_run_goes_on_with_its_own_flags_and_draws_one_curve(script, release, name):
    before, run_id = curves()["losses/value_loss"], summary()["run_id"]
    assert len(before) == releases.KILLED_AFTER
    old = saved()
    script.main(["--run-dir", "run", "--total-timesteps", str(releases.RESUMED_TO * BATCH)])
    assert saved()["args"].items() >= (old["args"] | dict(total_timesteps=releases.RESUMED_TO * BATCH)).items()
    assert (saved()["args"]["muon"], saved()["args"]["value_lambda"]) == (False, 0)  # which it never had
    more = (releases.RESUMED_TO - releases.SAVED_AT) * BATCH
    assert saved()["agent"]["actor_norm.count"] == old["agent"]["actor_norm.count"] + more
    assert saved()["optimizer"]["state"][0]["step"] > old["optimizer"]["state"][0]["step"]
    assert (summary()["status"], summary()["run_id"]) == ("finished", run_id)
    after = curves()["losses/value_loss"]
    assert [step for step, _ in after] == [BATCH * (i + 1) for i in range(releases.RESUMED_TO)]
    assert after[: releases.SAVED_AT] == before[: releases.SAVED_AT]


def test_a_motion_file_gives_the_same_poses_and_features(amp, release):
    release.bring("walk.npz")
    args = amp.Args(motions=("walk.npz",), disc_frames=2)
    amp.add_amp_group(envs := amp.make_envs(args, 1), args)
    with np.load(release.folder / "walk_loaded.npz") as expected:
        np.testing.assert_allclose(load_motion("walk.npz", envs.env.model, envs.env.dt), expected["qpos"], atol=1e-9)
        np.testing.assert_allclose(amp.Motions(envs, args).windows, expected["pairs"], atol=TOLERANCE)


@pytest.mark.filterwarnings("error:.*trained with another")
@pytest.mark.parametrize("robot", ["dog", pytest.param("g1", marks=needs_g1)])
def test_a_robot_s_run_scores_exports_and_resumes_in_the_task_that_it_was_trained_on(amp, robot, capsys):
    release = RELEASES[1]
    release.bring(f"{robot}/run", "run")
    releases.set_up_robot(robot)
    expected = release.recorded(f"{robot}/score")
    for retyped in ([], releases.ROBOTS[robot][2:4]):
        kit(releases.ROBOT_SCORE + retyped)
        score = json.loads(capsys.readouterr().out.splitlines()[-1])
        assert {key: score[key] for key in expected} == pytest.approx(expected, abs=2e-3)

    amp.main(["--checkpoint", "run/latest.pt", "--evaluate", "--no-cuda", "--export", "policy.onnx"])
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert result["episodic_return"] == pytest.approx(summary()["eval"]["episodic_return"], rel=0.02)
    told = onnxruntime.InferenceSession("policy.onnx").get_modelmeta().custom_metadata_map
    assert told["clip_targets"] == "false" and "joint_limits" in told and "cadence" not in told
    assert json.loads(told["command_ranges"])[0] == {"g1": [0.3, 0.8], "dog": [0.4, 0.8]}[robot]

    gamma = saved()["args"]["gamma"]
    amp.main([*releases.ROBOTS[robot], *releases.ROBOT_FLAGS, "--total-timesteps", "256", "--no-compile"])
    assert summary()["global_step"] == 256 and saved()["args"]["gamma"] == gamma
    assert {tag for tag in curves() if tag.startswith("env/")} == {"env/speed", "env/turning"}
    amp.main(["--checkpoint", "run/latest.pt", "--evaluate", "--no-cuda", *releases.ROBOTS[robot][2:4]])


def test_a_sweep_is_reported_with_the_same_figures(release):
    release.bring("sweep")
    report.main(["sweep", "--out", "report"])
    ours, released = (csv.DictReader(Path(x, "runs.csv").read_text().splitlines()) for x in ("report", "sweep"))
    for row, expected in zip(ours, released, strict=True):
        assert row.items() >= expected.items()
    means = re.findall(r"\S+ ± [\d.]+", Path("sweep/report.md").read_text("utf-8"))
    assert means and [x for x in means if x not in Path("report/report.md").read_text("utf-8")] == []


def test_a_finished_sweep_is_not_run_again_nor_is_one_of_its_runs(reference, release, capsys):
    release.bring("sweep")
    shutil.copy(ROOT / "ppo_continuous.py", ".")
    assert sweep.main(releases.SWEEP) == 0
    assert "4 finished, 0 to go" in capsys.readouterr().out
    reference.main(["--run-dir", str(next(Path("sweep").glob("*plain__1")))])
    assert "is finished" in capsys.readouterr().out


def test_a_new_seed_under_new_defaults_is_not_pooled_with_a_released_sweep():
    RELEASES[0].bring("sweep")
    for file in ("ppo_continuous.py", "tests/probes.py"):
        shutil.copy(ROOT / file, ".")
    split = releases.SWEEP.index("--seeds") + 1
    assert sweep.main([*releases.SWEEP[:split], "3", *releases.SWEEP[split + 2 :]]) == 0
    report.main(["sweep", "--out", "report"])
    rows = csv.DictReader(Path("report/runs.csv").read_text().splitlines())
    assert {(row["seed"], float(row["kl_coef"]) > 0) for row in rows} == {("1", False), ("2", False), ("3", True)}


@pytest.mark.parametrize("commit", ["6cf99cf", "c3e5a18"])
def test_a_copy_of_a_released_script_trains_on_today_s_packages(load, commit, capsys):
    np.savez("stand.npz", fps=30, qpos=[[0, 1.25, 0, 0, 0, 0]] * 5)
    body = dict(env_id="amp_kit:Humanoid2D-v0") if commit == "c3e5a18" else dict(motions=("stand.npz",))
    for name, flags in (("ppo_fast", {}), ("ppo_amp", body)):
        shown = subprocess.run(["git", "-C", ROOT, "show", f"{commit}:{name}.py"], capture_output=True)
        if shown.returncode:
            pytest.skip("needs the project's history")
        (copy := Path(f"{name}_{commit}.py").resolve()).write_bytes(shown.stdout)
        old = load(copy)
        old.flags = {key: x for key, x in old.flags.items() if hasattr(old.Args, key) and key != "motions"}
        assert old.train(**dict(env_id="Hopper-v5") | flags, run_dir=name)["status"] == "finished"
    kit(["score", "--checkpoint", "ppo_amp/latest.pt", "--episodes", "1", "--seconds", "1"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["episodes"] == 1
