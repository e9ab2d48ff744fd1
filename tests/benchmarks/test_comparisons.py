import sys
from dataclasses import replace

import pytest
from harness import wait_for

psutil = pytest.importorskip("psutil")

from benchmark import against_sac, side_by_side, throughput, time_to_policy  # noqa: E402
from benchmark.ceilings import env_steps, physics_steps  # noqa: E402
from benchmark.peers import Settings  # noqa: E402
from benchmark.peers.progress import Progress  # noqa: E402
from benchmark.watch import Trace, Trainer, TrainerFailed, in_turns, steady_rate, watch  # noqa: E402
from ppo_kit.cores import usable_cores  # noqa: E402
from ppo_kit.sweep.events import read_events  # noqa: E402


def test_warm_up_is_left_out_of_the_rate():
    assert steady_rate({100: 30.0, 200: 30.1, 300: 35.0, 400: 36.0, 500: 37.0}) == (100, 2)
    assert steady_rate({100: 30.0, 200: 35.0}) == steady_rate({}) == (0, 0)


@pytest.mark.parametrize(("num_envs", "step"), [(64, 2), (16, 2), (8, 5), (1, None)])
def test_the_target_needs_sixteen_episodes(num_envs, step):
    assert time_to_policy.step_reached({1: 0, 2: 12, 3: 0, 4: 9, 5: 11}, num_envs, 10) == step


def test_a_peer_is_logged_once_its_update_is_over(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    progress = Progress(num_envs=4, num_steps=2)
    for ended in [[1], [2, 6], [100], []]:
        progress.step(ended)
    progress.writer.close()
    series = read_events(tmp_path / "run")[0]["charts/episodic_return"]
    assert (series.steps.tolist(), series.values.tolist()) == ([8], [3])


def test_a_peer_keeps_its_fastest_options_and_survives_one_that_fails():
    def run(settings, to_beat):
        if settings.vector_env == "envpool":
            raise TrainerFailed("no such task")
        return {"sync": 100, "subprocess": 300}[settings.vector_env] / settings.threads, 50

    peer = throughput.Row("Task", Settings("sb3", "Task"))
    for _ in range(2):
        throughput.take_reading(peer, run)
    assert (peer.rates, peer.settings.vector_env, peer.settings.threads) == ([300, 300], "subprocess", 1)

    ours = throughput.Row("Task", Settings("ppo_fast", "Task"), [600, 900, 5000])
    absent = throughput.Row("Task", Settings("sbx", "Task"), problem="not installed")
    text = " ".join(throughput.render([ours, peer, absent]).split())
    assert "| ppo_fast | 900 (600 to 5,000) | 3.00x sb3 |" in text and "| sbx | not installed |" in text


def test_the_table_is_written_with_its_command_and_lists_absent_peers(tmp_path, monkeypatch):
    monkeypatch.setitem(throughput.MODULES, "sbx", ["a_module_that_nobody_has"])
    for benchmark in (throughput, time_to_policy):
        assert benchmark.main(["--trainers", "sbx", "--out", str(tmp_path / "table.md")]) == 0
        text = (tmp_path / "table.md").read_text()
        assert all(part in text for part in ("not installed", ".py --trainers sbx", "torch 2.", "Hardware"))


def test_our_script_takes_the_workload_flags_and_is_followed_and_stopped():
    small = replace(throughput.BATCHED, num_envs=8)
    before = psutil.Process().children(recursive=True)
    command = throughput.script_command("ppo_continuous", small)
    trace = watch(command, lambda trace: len(trace.updates) > 1, 120, usable_cores()[:1])
    assert list(trace.updates)[:2] == [128, 256] and trace.peak_mb > 50
    assert psutil.Process().children(recursive=True) == before


def test_a_trainer_that_fails_is_quoted_and_one_that_hangs_is_stopped():
    with pytest.raises(TrainerFailed, match="the cause"):
        watch([sys.executable, "-c", "raise SystemExit('the cause')"], lambda trace: False, 120)
    assert not watch([sys.executable, "-c", "import time; time.sleep(600)"], lambda trace: False, 0.1).updates


def test_the_ceilings_count_env_steps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert next(env_steps("Hopper-v5", 3)) == 3
    assert next(physics_steps("HalfCheetah-v5", 3)) == 1000  # one whole episode


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env-ids Pendulum-v1", "MuJoCo tasks"),
        ("--workload batched --trainers sb3", "choose from ppo_fast, rsl_rl"),
        ("--workload batched --env-ids Ant-v5", "mujoco only"),
        ("--repeats 0", "1 or more"),
        ("--out .", "is a folder"),
    ],
)
def test_bad_input_is_named_before_any_measurement(flags, message, capsys):
    with pytest.raises(SystemExit) as stop:
        throughput.main(flags.split())
    assert message in str(stop.value) + capsys.readouterr().err


def test_trainers_in_turns_never_run_together_and_leave_no_process():
    before, states = psutil.Process().children(recursive=True), []
    command = throughput.script_command("ppo_continuous", replace(throughput.BATCHED, num_envs=8))

    def look():
        ours = set(psutil.Process().children()) - set(before)
        wait_for(lambda: all(each.status() == psutil.STATUS_STOPPED for each in ours))
        states.append(len(ours))

    traces = in_turns([lambda: Trainer(command)] * 2, 0.2, between=look)
    assert set(states) == {2} and all(len(trace.updates) > 1 and min(trace.updates) > 5 * 128 for trace in traces)
    assert psutil.Process().children(recursive=True) == before


def test_the_releases_are_compared_row_by_row(monkeypatch, capsys):
    monkeypatch.setattr(side_by_side, "measures", lambda: {"A rate": lambda seconds: [1000, 2500], "Another": None})
    assert side_by_side.main(["--only", "rate"]) == 0
    assert "| A rate | 1,000 | 2,500 | 2.50x |" in " ".join(capsys.readouterr().out.split())


def test_a_race_s_curve_averages_the_episodes_of_each_slice_of_time(monkeypatch):
    monkeypatch.setattr(against_sac, "SLICES", 4)
    trace = Trace(None, updates={10: 1.0, 20: 2.0, 30: 5.0, 40: 12.0}, returns={10: 3.0, 20: 5.0, 40: 9.0})
    curve = against_sac.in_slices(trace, 12.0)
    assert (curve.steps.tolist(), curve.seconds.tolist(), curve.values.tolist()) == ([15, 40], [1.5, 12], [4, 9])


def test_the_race_against_sac_publishes_every_seed_and_the_curves(tmp_path, monkeypatch):
    def race(env_id, seed, steps, env):
        curve = against_sac.in_slices(Trace(None, {1: 1.0, steps: 9.0}, {1: 0.0, steps: 100.0 * seed}), 9.0)
        return dict.fromkeys([against_sac.OURS, *against_sac.PEERS], curve)

    monkeypatch.setattr(against_sac, "race", race)
    monkeypatch.setattr(against_sac, "warm_up", lambda env_id, env: None)
    monkeypatch.setattr(against_sac, "is_installed", lambda module: True)
    assert against_sac.main(["--seeds", "4", "5", "--out", str(tmp_path / "sac.md")]) == 0
    text = " ".join((tmp_path / "sac.md").read_text().split())
    assert "| Hopper-v5 | ppo_fast | 400; 500 | 1,000,000; 1,000,000 | 9; 9 |" in text and "(sac.png)" in text
    assert (tmp_path / "sac.png").stat().st_size > 1000
