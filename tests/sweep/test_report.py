import csv
import json

import numpy as np
import pytest
from matplotlib.figure import Figure
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import SummaryWriter

from ppo_kit.sweep import report
from ppo_kit.sweep.curves import draw_seeds, mean_curve
from ppo_kit.sweep.events import Series, read_events
from ppo_kit.sweep.intervals import difference_interval
from ppo_kit.sweep.manifest import Job, write_manifest
from ppo_kit.sweep.runs import find_runs

RETURN = "charts/episodic_return"


def write_events(folder, opened, purge_step, rows):
    """One process's event file; `rows` are (wall time, step, scalars)."""
    folder.mkdir(exist_ok=True)
    events = [Event(wall_time=opened, step=purge_step, session_log=SessionLog(status=SessionLog.START))]
    for wall_time, step, scalars in rows:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        events.append(Event(wall_time=wall_time, step=step, summary=Summary(value=values)))
    path = folder / f"events.out.tfevents.{opened}"
    with path.open("wb") as file:
        for event in events:
            RecordWriter(file).write(event.SerializeToString())
    return path


def write_run(out, variant, seed, score, status="finished", env_id="Task-v0", **flags):
    out.mkdir(exist_ok=True)
    job = Job("ppo_fast.py", env_id, variant, seed, [])
    first = {RETURN: 0, "update/epochs": 10, "losses/mean_kl_divergence": 0.5}
    last = {RETURN: 10 * score, "update/epochs": 4, "losses/mean_kl_divergence": 0.025}
    write_events(out / job.name, 100, 0, [(101, 50, first), (102, 100, last)])
    args = {"env_id": job.env_id, "exp_name": variant, "seed": seed, "run_dir": str(out / job.name), **flags}
    summary = {"status": status, "elapsed_s": 20, "args": args, "eval": {"episodic_return": score}}
    (out / job.name / "summary.json").write_text(json.dumps(summary))
    return job


def test_the_report_has_intervals_and_shows_missing_runs(tmp_path, capsys):
    jobs = [write_run(tmp_path, "plain", seed, seed) for seed in range(1, 6)]
    jobs += [write_run(tmp_path, "a|$b^$", seed, seed + 2) for seed in range(1, 6)]
    jobs += [write_run(tmp_path, "plain", 6, 1000, "interrupted"), Job("ppo_fast.py", "Task-v0", "plain", 7, [])]
    write_manifest(tmp_path, jobs)
    report.main([str(tmp_path)])

    text = " ".join(capsys.readouterr().out.split())
    assert "| Task-v0 | plain | 5/7 | 3.000 ± 1.963 | 30.00 ± 19.63 | 20.00 ± 0.00 | 7 | 0.025 |" in text
    assert r"| a\|$b^$ - plain | +2.000 ± 2.306 |" in text  # standard error 1, t at 8 degrees of freedom
    assert "plain__6 | interrupted | 100 |" in text and "plain__7 | missing | 0 |" in text
    rows = list(csv.DictReader((tmp_path / "runs.csv").read_text().splitlines()))
    assert [row["eval_return"] for row in rows[:7]] == ["1", "2", "3", "4", "5", "1000", ""]
    assert all((tmp_path / name).stat().st_size for name in ("report.md", "curves_steps.png", "curves_seconds.png"))


def test_a_resume_replaces_purged_steps_and_its_pause_is_left_out(tmp_path):
    write_events(tmp_path, 900, 0, [(901, 10, {RETURN: 1}), (902, 20, {RETURN: 2}), (903, 30, {RETURN: -1})])
    write_events(tmp_path, 5000, 21, [(5001, 30, {RETURN: 3}), (5003, 40, {RETURN: 4})])
    series = read_events(tmp_path)[0][RETURN]
    assert [column.tolist() for column in series] == [[10, 20, 30, 40], [1, 2, 3, 5], [1, 2, 3, 4]]


def test_an_event_file_cut_off_by_a_kill_is_read_up_to_the_cut(tmp_path):
    path = write_events(tmp_path, 0, 0, [(1, 10, {RETURN: 1}), (2, 20, {RETURN: 2})])
    path.write_bytes(path.read_bytes()[:-9])
    assert read_events(tmp_path)[0][RETURN].values.tolist() == [1]


def test_zeros_left_by_a_crash_are_not_read_as_a_return(tmp_path):
    path = write_events(tmp_path, 0, 0, [(1, 10, {RETURN: 1}), (2, 20, {RETURN: 2})])
    path.write_bytes(path.read_bytes()[:-7] + bytes(4096))
    assert read_events(tmp_path)[0][RETURN].values.tolist() == [1]


def test_cleanrl_folders_and_single_runs_are_read(tmp_path):
    for seed, last_step in [(1, 1000), (2, 500)]:
        with SummaryWriter(tmp_path / f"Hopper-v4__ppo_continuous_action__{seed}__1700000000") as writer:
            writer.add_text("hyperparameters", "|param|value|\n|-|-|\n|total_timesteps|1050|\n|batch_size|100|")
            for step, score in [(100, 1), (last_step - 10, 6), (last_step, 8)]:
                writer.add_scalar(RETURN, score, step)
            for episode, score in enumerate([10, 20]):
                writer.add_scalar("eval/episodic_return", score, episode)
    write_run(tmp_path, "mine", 3, 5)
    runs = find_runs(tmp_path)
    assert [(run.env_id, run.variant, run.seed, run.status) for run in runs] == [
        ("Hopper-v4", "ppo_continuous_action", 1, "finished"),
        ("Hopper-v4", "ppo_continuous_action", 2, "unfinished"),
        ("Task-v0", "mine", 3, "finished"),
    ]
    assert (runs[0].metrics["train_return"], runs[0].metrics["eval_return"]) == (7, 15)


def test_two_sweeps_that_use_one_variant_name_are_kept_apart(tmp_path):
    for name in ("new", "old"):
        (tmp_path / name).mkdir()
        write_manifest(tmp_path / name, [write_run(tmp_path / name, "default", 1, 1)])
    assert [run.variant for run in find_runs(tmp_path)] == ["new/default", "old/default"]


def test_a_curve_keeps_the_last_value_of_a_run_that_ended_sooner():
    quick, slow = Series(*np.array([[1, 2], [0, 1], [0, 4.0]])), Series(*np.array([[1, 2], [0, 9], [0, 2.0]]))
    grid, mean, _ = mean_curve([quick, slow], "seconds")
    assert (grid[-1], mean[0], mean[-1]) == (9, 0, 3)


def test_one_seed_gives_a_difference_without_an_interval():
    assert report.format_interval(*difference_interval(np.array([5.0]), np.array([1.0, 2.0])), "+") == "+3.500"


def test_bad_input_is_named(tmp_path):
    with pytest.raises(SystemExit, match="no runs under"):
        report.main([str(tmp_path / "absent")])
    write_run(tmp_path, "plain", 1, 1)
    with pytest.raises(SystemExit, match=r"--baseline plane.*plain"):
        report.main([str(tmp_path), "--baseline", "plane"])
    for flag, value in [("--tags", "losses/kl"), ("--plot", "plane"), ("--scale", "Tusk-v0=0:1")]:
        with pytest.raises(SystemExit, match=f"{flag} .*no such"):
            report.main([str(tmp_path), flag, value])
    (tmp_path / "sweep.json").write_text("{oops")
    with pytest.raises(SystemExit, match=r"sweep\.json is not"):
        report.main([str(tmp_path)])


def read_csv(folder):
    return list(csv.DictReader((folder / "runs.csv").read_text().splitlines()))


def test_runs_by_hand_are_told_apart_by_the_flags_that_differ(tmp_path, capsys):
    for folder, (seed, rate) in enumerate([(1, 0.1), (1, 0.01), (2, 0.01)]):
        write_run(tmp_path / str(folder), "mine", seed, seed, learning_rate=rate, gamma=0.9, track=seed == 2)
    report.main([str(tmp_path)])
    text = " ".join(capsys.readouterr().out.split())
    assert "| mine learning-rate=0.1 | 1/1 |" in text and "| mine learning-rate=0.01 | 2/2 |" in text
    rows = read_csv(tmp_path)
    assert list(rows[0])[-2:] == ["folder", "learning_rate"]
    assert [(row["folder"][0], row["learning_rate"]) for row in rows] == [("0", "0.1"), ("1", "0.01"), ("2", "0.01")]


def test_a_sweep_is_split_by_a_changed_default_but_not_by_a_new_flag(tmp_path):
    jobs = [write_run(tmp_path, "a", 1, 1, gamma=0.9), write_run(tmp_path, "a", 2, 1, gamma=0.9, env_wrappers="{}")]
    jobs += [write_run(tmp_path, "b", 1, 1, gamma=0.9), write_run(tmp_path, "b", 2, 1, gamma=0.8)]
    write_manifest(tmp_path, jobs)
    assert [run.variant for run in find_runs(tmp_path)] == ["a", "a", "b gamma=0.9", "b gamma=0.8"]


def test_variants_are_ranked_across_tasks_whatever_their_scale(tmp_path, capsys):
    jobs = []
    for variant, small, large in [("a", 2, 1000), ("b", 10, 800), ("partial", 1, None)]:
        for env_id, score in [("Small-v0", small), ("Large-v0", large)][: 2 if large else 1]:
            jobs += [write_run(tmp_path, variant, seed, score, env_id=env_id, steps=env_id) for seed in (1, 2)]
    write_manifest(tmp_path, jobs)
    report.main([str(tmp_path)])
    text = " ".join(capsys.readouterr().out.split())
    assert "| 1 | b | 4/4 | 0.900 [0.900, 0.900] | 0.50 [0.50, 0.50] |" in text and "| 2 | a | 4/4 | 0.600 " in text
    assert "partial is not ranked" in text and "a is ranked as one variant, but its tasks differ in steps" in text
    report.main([str(tmp_path), "--scale", "Small-v0=0:1000"])
    assert "| 1 | a | 4/4 | 0.501 " in " ".join(capsys.readouterr().out.split())


def test_names_stay_text_in_the_spreadsheet_and_the_page(tmp_path):
    names = ["+1+1", "@SUM(1,2)", "<b>x</b>", "*a*", "_[a](b)_ $x_$"]
    write_manifest(tmp_path, [write_run(tmp_path, name, 1, 1, note=f"={name}", x=-len(name)) for name in names])
    report.main([str(tmp_path)])
    rows = read_csv(tmp_path)
    assert [row["variant"] for row in rows] == ["'+1+1", "'@SUM(1,2)", *names[2:]]
    assert (rows[0]["note"], rows[0]["x"]) == ("'=+1+1", "-4")
    page = (tmp_path / "report.md").read_text()
    assert all(text in page for text in [r"\<b>x\</b>", r"\*a\*", r"\_[a]\(b)\_ \$x\_\$"])
    assert not any(name in page for name in names[2:])


def test_any_tag_is_plotted_in_any_format(tmp_path):
    write_run(tmp_path, "plain", 1, 1)
    report.main([str(tmp_path), "--tags", "update/epochs", "--formats", "pdf", "svg"])
    assert (tmp_path / "curves_steps.pdf").read_bytes().startswith(b"%PDF")
    assert "update/epochs" in (tmp_path / "curves_update_epochs_seconds.svg").read_text()
    assert find_runs(tmp_path, ["update/epochs"])[0].curve("update/epochs").values.tolist() == [10, 4]


def seeds_drawn(finals):
    panel = Figure().add_subplot()
    curves = [Series(*np.array([[0, 10 + seed], [0, 1], [final, final]])) for seed, final in enumerate(finals)]
    draw_seeds(panel, curves, "steps", "red")
    return panel


def test_few_seeds_are_each_drawn_beside_their_mean():
    panel = seeds_drawn([1, 2, 6])
    assert [line.get_xydata()[-1].tolist() for line in panel.lines] == [[10, 1], [11, 2], [12, 6], [10, 3]]
    assert not panel.collections


def test_a_band_stays_inside_the_data():
    [band] = seeds_drawn([0, 0, 0, 0, 0, -600]).collections
    assert band.get_paths()[0].vertices.max(axis=0).tolist() == [10, 0]
