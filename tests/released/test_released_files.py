"""What users stored with the release opens whole."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import released_cases as cases
from harness import ROOT, curves, summary
from released_cases import BATCH, FIXTURES, TOLERANCE, assert_reaches, bring, command_line, name_of, recorded

from benchmark import report, sweep
from ppo_sweep import labels


@pytest.fixture
def name(script):
    """The script's name, once its killed run is in run/."""
    bring(f"{name_of(script)}/run", "run")
    bring("features.npz")
    return name_of(script)


@pytest.mark.parametrize("file", ["latest.pt", "best.pt"])
def test_a_checkpoint_evaluates_to_its_recorded_return(script, name, file, capsys):
    script.main(["--checkpoint", f"run/{file}", "--evaluate", "--no-cuda"])
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    expected = recorded(f"{name}/outputs")["checkpoint"]["eval"]
    assert {key: result[key] for key in expected} == pytest.approx(expected, abs=TOLERANCE)


def test_a_checkpoint_exports_its_recorded_actions(script, name):
    script.main(["--checkpoint", "run/latest.pt", "--evaluate", "--no-cuda", "--export", "policy.onnx"])
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(["actions"], {"obs": np.float32(cases.OBSERVATIONS)})
    np.testing.assert_allclose(actions, recorded(f"{name}/outputs")["checkpoint"]["actions"], atol=TOLERANCE)


def test_a_killed_run_goes_on_as_under_the_release_and_draws_one_curve(script, name):
    before, run_id = curves()["losses/value_loss"], summary()["run_id"]
    assert len(before) == cases.KILLED_AFTER
    script.main(command_line(cases.resumed(name)))
    assert_reaches(name, "resumed")
    assert (summary()["status"], summary()["run_id"]) == ("finished", run_id)
    after = curves()["losses/value_loss"]
    assert [step for step, _ in after] == [BATCH * (i + 1) for i in range(cases.RESUMED_TO)]
    assert after[: cases.SAVED_AT] == before[: cases.SAVED_AT]


def test_a_motion_file_gives_the_same_poses_and_features(amp):
    bring("walk.npz")
    ours = cases.walk_as_trained_on(amp)
    with np.load(FIXTURES / "walk_loaded.npz") as expected:
        np.testing.assert_allclose(ours["qpos"], expected["qpos"], atol=1e-9)
        np.testing.assert_allclose(ours["pairs"], expected["pairs"], atol=TOLERANCE)


def test_a_sweep_is_reported_with_the_same_figures():
    bring("sweep")
    report.main(["sweep", "--out", "report"])
    ours, released = (csv.DictReader(Path(x, "runs.csv").read_text().splitlines()) for x in ("report", "sweep"))
    for row, expected in zip(ours, released, strict=True):
        assert row.items() >= expected.items()
    means = re.findall(r"\S+ ± [\d.]+", Path("sweep/report.md").read_text("utf-8"))
    assert means and [x for x in means if x not in Path("report/report.md").read_text("utf-8")] == []


def test_a_finished_sweep_is_not_run_again(capsys):
    bring("sweep")
    shutil.copy(ROOT / "ppo_continuous.py", ".")
    assert sweep.main(cases.SWEEP) == 0
    assert "4 finished, 0 to go" in capsys.readouterr().out


def test_a_new_seed_under_new_defaults_is_not_pooled_with_a_released_sweep():
    bring("sweep")
    for file in ("ppo_continuous.py", "tests/probes.py"):
        shutil.copy(ROOT / file, ".")
    split = cases.SWEEP.index("--seeds") + 1
    assert sweep.main([*cases.SWEEP[:split], "3", *cases.SWEEP[split + 2 :]]) == 0
    report.main(["sweep", "--out", "report"])
    rows = csv.DictReader(Path("report/runs.csv").read_text().splitlines())
    assert {(row["seed"], float(row["kl_coef"]) > 0) for row in rows} == {("1", False), ("2", False), ("3", True)}


def test_the_report_and_the_scripts_agree_on_what_an_absent_flag_was(amp):
    assert labels.FORMER == amp._FORMER | amp._FORMER_AMP
