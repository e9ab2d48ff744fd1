import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import pytest

from ppo_kit import cores
from ppo_kit.cores import share_cores, usable_cores
from ppo_kit.sweep import slurm, sweep
from ppo_kit.sweep.manifest import read_manifest, read_summary
from ppo_kit.sweep.workers import share_machine

TRAINER = str(Path(__file__).with_name("fake_trainer.py"))
SWEEP = [sys.executable, str(Path(__file__).parents[2] / "benchmark" / "sweep.py")]
AWKWARD = "../a b/$(touch made);'%j\"\n#SBATCH"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def flags(*extra):
    return ["--script", TRAINER, "--env-ids", "Task-v0", "--out", "out", *extra]


def folders(out="out"):
    return [Path(out, job.name) for job in read_manifest(Path(out))]


def starts(folder):
    return len((folder / "latest.pt").read_text().split()) if (folder / "latest.pt").exists() else 0


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wait_for_first_start():
    wait_until(lambda: folders() and starts(folders()[0]))


def test_every_combination_runs_once_and_a_variant_overrides_the_common_flags():
    command = flags("--seeds", "1", "2", "--variant", "a=", "--variant", "b=--note 'b 2'", "--", "--note", "common")
    assert sweep.main(command) == 0
    seen = {(args["seed"], args["note"]) for args in (read_summary(folder)["args"] for folder in folders())}
    assert seen == {("1", "common"), ("2", "common"), ("1", "b 2"), ("2", "b 2")}
    assert sweep.main(command) == 0
    assert [starts(folder) for folder in folders()] == [1, 1, 1, 1]


def test_a_later_sweep_adds_to_the_manifest():
    sweep.main(flags("--seeds", "1"))
    sweep.main(flags("--seeds", "2"))
    assert [job.seed for job in read_manifest(Path("out"))] == [1, 2]


def test_a_failed_run_is_listed_and_may_be_retried_with_other_flags(capsys):
    assert sweep.main(flags("--seeds", "1", "2", "--", "--fail-seed", "1")) == 1
    errors = capsys.readouterr().err
    assert "__1/log.txt" in errors and "this seed is unlucky" in errors and "__2" not in errors
    assert read_summary(folders()[1])["status"] == "finished"
    assert sweep.main(flags("--seeds", "1")) == 0


def test_a_run_trained_with_other_flags_is_not_taken_for_finished():
    sweep.main(flags("--seeds", "1", "--", "--note", "old"))
    with pytest.raises(SystemExit, match=r"--note old.*--note new"):
        sweep.main(flags("--seeds", "1", "--", "--note", "new"))
    Path("out/sweep.json").unlink()
    with pytest.raises(SystemExit, match="not on record"):
        sweep.main(flags("--seeds", "1", "--", "--note", "new"))


@pytest.mark.parametrize(
    ("cores", "workers", "shares"),
    [([0, 1, 4, 5, 6], 2, [[0, 1], [4, 5, 6]]), ([0, 1], 1, [[0, 1]]), ([2, 3], 4, [[2], [2], [3], [3]])],
)
def test_cores_are_shared_out(cores, workers, shares):
    assert share_cores(cores, workers) == shares


@pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity") or len(cores.allotted_cores()) < 2, reason="needs affinity, 2 cores"
)
def test_parallel_runs_are_pinned_to_different_cores_and_choose_their_own_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(cores, "cpu_quota", lambda: math.inf)
    before = usable_cores()
    sweep.main(flags("--seeds", "1", "2", "--workers", "2"))
    first, second = (read_summary(folder)["cores"] for folder in folders())
    assert first + second == before == usable_cores()
    assert read_summary(folders()[0])["threads"] is None


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_runs_save_and_the_same_command_resumes(number):
    command = flags("--seeds", "1", "2", "--workers", "1", "--", "--hang-until", "go")
    process = subprocess.Popen([*SWEEP, *command], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    try:
        wait_for_first_start()
        process.send_signal(number)
        assert process.wait(60) == 128 + number
        assert [read_summary(folder).get("status") for folder in folders()] == ["interrupted", None]
    finally:
        Path("go").touch()
    assert sweep.main(command) == 0
    assert [starts(folder) for folder in folders()] == [2, 1]


@pytest.fixture
def busy_sweep():
    """A sweep of two runs in a process of its own, with the first run going."""
    command = flags("--seeds", "1", "2", "--workers", "1", "--", "--hang-until", "go")
    with subprocess.Popen([*SWEEP, *command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            wait_for_first_start()
            yield process
        finally:
            Path("go").touch()
            process.wait(60)


def test_the_runs_of_a_killed_sweep_save_and_stop(busy_sweep):
    busy_sweep.kill()
    wait_until(lambda: read_summary(folders()[0]).get("status") == "interrupted")
    for lock in Path("out").glob("**/.lock"):  # a run writes its summary a moment before it exits
        with filelock.FileLock(lock, timeout=60):
            pass
    assert sweep.main(flags("--seeds", "2")) == 0


def test_the_runs_save_and_stop_when_nobody_reads_the_output(busy_sweep):
    busy_sweep.stdout.close()
    assert busy_sweep.wait(60) == 128 + signal.SIGPIPE
    assert [read_summary(folder).get("status") for folder in folders()] == ["interrupted", None]


def test_a_second_sweep_on_a_folder_in_use_changes_nothing(busy_sweep):
    before = sorted(os.listdir("out")), Path("out/sweep.json").read_text()
    with pytest.raises(SystemExit, match="out is in use"):
        sweep.main(flags("--seeds", "2", "3", "--", "--note", "other"))
    assert (sorted(os.listdir("out")), Path("out/sweep.json").read_text()) == before


def test_a_folder_is_in_use_while_one_of_its_trainers_lives():
    sweep.main(flags("--seeds", "1", "--", "--fail-seed", "1"))
    with filelock.FileLock(folders()[0] / ".lock"), pytest.raises(SystemExit, match="__1 is in use"):
        sweep.main(flags("--seeds", "1"))


def test_a_sweep_runs_without_the_calls_that_windows_lacks():
    missing = "signal.SIGHUP, signal.SIGUSR1, signal.SIGKILL, signal.SIGPIPE, select.poll"
    affinity = "[vars(os).pop(name, None) for name in ('sched_getaffinity', 'sched_setaffinity')]"
    code = f"import os, runpy, select, signal, filelock; del {missing}; {affinity}; "
    code += f"runpy.run_path({SWEEP[1]!r}, run_name='__main__')"
    assert b"finished Task-v0" in subprocess.check_output([sys.executable, "-c", code, *flags("--seeds", "1")])


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/pod/box", {"pod/cpu.max": "150000 100000", "pod/box/cpu.max": "max 100000"}, 1.5),
        (
            "3:cpu,cpuacct:/docker/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "3000", "cpu,cpuacct/cpu.cfs_period_us": "1000"},
            3,
        ),
        ("4:memory:/\n1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_a_containers_quota_is_found(tmp_path, membership, files, quota):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    assert cores.cpu_quota(tmp_path) == quota


def test_a_quota_of_two_on_many_cores_gives_two_workers_of_one_core(monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: list(range(64)))
    monkeypatch.setattr(cores, "cpu_quota", lambda: 2.0)
    assert [len(share) for share, _ in share_machine(None, 100)] == [1, 1]


@pytest.mark.parametrize(
    ("visible", "shares"),
    [
        (None, ["0", "1,2"]),
        ("5,GPU-ab", ["5", "GPU-ab"]),
        ("3,-1,4", ["3", "3"]),
        ("", ["", ""]),
    ],
)
def test_the_visible_gpus_are_shared_out(tmp_path, monkeypatch, visible, shares):
    Path("nvidia-smi").write_text("#!/bin/sh\nprintf '0\\n1\\n2\\n'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    sweep.main(flags("--seeds", "1", "2", "--workers", "2"))
    assert [read_summary(folder)["gpus"] for folder in folders()] == shares


def test_names_stay_inside_the_sweep_folder():
    assert sweep.main(flags("--env-ids", "pkg.mod:ns/Env-v0", "--seeds", "1", "--variant", f"{AWKWARD}=")) == 0
    assert os.listdir() == ["out"]
    assert {folder.resolve().parent for folder in folders()} == {Path("out").resolve()}


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--variant", "nameless"], "NAME="),
        (["--variant", "a='open"], "No closing quotation"),
        (["--variant", "a=", "a=--note 1"], "share the folder"),
        (["--script", "absent.py"], "--script absent.py"),
        (["--workers", "0"], "--workers 0"),
        (["--gamma", "0.9"], "go after `--`"),
        (["--", "--run_dir=x"], "Use --out"),
        (["--sbatch=-c 4"], "needs --slurm"),
        (["--slurm"], "--slurm needs squeue"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(extra, message, capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit) as stop:
        sweep.main(flags(*extra))
    assert message in str(stop.value) + capsys.readouterr().err
    assert os.listdir() == []


@pytest.fixture
def slurm_calls(tmp_path, monkeypatch):
    """Puts Slurm commands on the PATH that only record their arguments, and returns a reader for them."""
    tools = tmp_path / "bin"
    tools.mkdir()
    for name in ("sbatch", "squeue", "scontrol"):
        (tools / name).write_text('#!/bin/sh\nprintf "%s\\n" "$@" > "$0.args"\ncat "$0.reply" 2>/dev/null || true\n')
        (tools / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}{os.pathsep}{os.environ['PATH']}")
    return lambda name: (tools / f"{name}.args").read_text().splitlines()


def array_task(index, out="out"):
    task = {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": str(index)}
    return subprocess.Popen(["bash", "sweep.sbatch"], cwd=out, env=os.environ | task)


def test_slurm_gets_the_unfinished_runs_and_the_users_text_verbatim(slurm_calls):
    out = "it's $HOME %j"
    command = flags("--out", out, "--variant", f"{AWKWARD}=")
    sweep.main([*command, "--seeds", "1", "--", "--note", AWKWARD])
    assert sweep.main([*command, "--slurm", "--workers", "5", "--sbatch=-c 4", "--", "--note", AWKWARD]) == 0
    messages, *rest, _ = slurm_calls("sbatch")[2:]
    assert messages.endswith("$HOME %%j/slurm-%A.log") and rest == ["--array=0-1%5", "-c", "4"]
    assert array_task(1, out).wait(60) == 0
    assert [starts(folder) for folder in folders(out)] == [1, 0, 1]
    assert read_summary(folders(out)[2])["args"]["note"] == AWKWARD
    assert not list(Path().rglob("made"))


@pytest.mark.parametrize(("number", "requeues"), [(signal.SIGUSR1, True), (signal.SIGTERM, False)])
def test_an_array_task_saves_when_signalled_and_requeues_itself_at_the_time_limit(slurm_calls, number, requeues):
    sweep.main(flags("--seeds", "1", "--slurm", "--", "--hang-until", "go"))
    task = array_task(0)
    try:
        wait_for_first_start()
        task.send_signal(number)
        assert task.wait(60) == 143
    finally:
        Path("go").touch()
    assert read_summary(folders()[0])["status"] == "interrupted"
    assert slurm_calls("scontrol") == ["requeue", "7_0"] if requeues else not Path("bin/scontrol.args").exists()


def test_a_sweep_that_is_still_queued_is_not_submitted_twice(slurm_calls):
    Path("bin/squeue.reply").write_text("41\n")
    with pytest.raises(SystemExit, match="scancel 41"):
        sweep.main(flags("--slurm"))
    assert f"--name={slurm.job_name(Path('out'))}" in slurm_calls("squeue")


def test_more_runs_than_an_array_holds_go_into_several_that_take_turns(slurm_calls):
    Path("bin/scontrol.reply").write_text("MaxArraySize            = 60\nMaxJobCount = 10000\n")
    Path("bin/sbatch.reply").write_text("41;cluster\n")
    assert sweep.main(flags("--slurm", "--workers", "5", "--seeds", *map(str, range(130)))) == 0
    assert slurm_calls("sbatch")[3:5] == ["--array=0-9%5", "--dependency=afterany:41"]
    assert sorted(path.read_text().count("--seed") for path in Path("out").glob("*.sbatch")) == [10, 60, 60]
