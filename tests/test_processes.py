"""The one way out of a run, and workers that cannot hang. KILLS=100 makes the test of random kills a thorough one."""

import os
import random
import shlex
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from harness import ROOT, assert_same, curves, finish, gone, saved, start, summary, wait_for
from tqdm import tqdm

ENDLESS = dict(total_timesteps=10**9, anneal_lr=False)


def forked(function, *inputs):
    """Forked, so that torch is not imported for each."""
    tqdm.set_lock(threading.RLock())  # not the one that processes share, which a killed one might hold
    process = torch.multiprocessing.get_context("fork").Process(target=function, args=inputs)
    process.start()
    return process


def children_are_gone():
    pids = [int(path.name[6:]) for path in Path().glob("child-*")]
    assert pids
    return all(not psutil.pid_exists(pid) or gone(psutil.Process(pid)) for pid in pids)


def test_an_error_in_the_env_saves_the_learner_first(script):
    with pytest.raises(ZeroDivisionError):
        script.train(env_kwargs={"fault": "bug", "at": 30})
    assert (summary()["status"], saved()["num_updates"]) == ("failed", 2)


def test_an_error_in_the_middle_of_an_update_saves_nothing(script, monkeypatch):
    script.train()
    before, update = saved(), script.update
    divisors = iter([1, 0])
    monkeypatch.setattr(script.module, "update", lambda *a: update(*a) | {"mine": 1 / next(divisors)})
    with pytest.raises(ZeroDivisionError):
        script.train(total_timesteps=320)
    assert_same(saved()["agent"], before["agent"])


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2", "SIGQUIT"])
def test_any_signal_saves_and_gives_a_hint_that_can_be_pasted(script, monkeypatch, capsys, name):
    update, number = script.update, getattr(signal, name)
    before = signal.signal(number, signal.SIG_DFL)
    monkeypatch.setattr(script.module, "update", lambda *a: signal.raise_signal(number) or update(*a))
    with pytest.raises(SystemExit, match=str(128 + number)):
        script.train(run_dir="my run")
    assert signal.signal(number, before) == signal.SIG_DFL
    assert (summary("my run")["status"], saved("my run/latest.pt")["num_updates"]) == ("interrupted", 1)
    assert shlex.split(capsys.readouterr().out.split("add:")[-1]) == ["--run-dir", "my run"]


def test_nohup_keeps_its_meaning(script, monkeypatch):
    update, before = script.update, signal.signal(signal.SIGHUP, signal.SIG_IGN)
    monkeypatch.setattr(script.module, "update", lambda *a: signal.raise_signal(signal.SIGHUP) or update(*a))
    assert script.train()["status"] == "finished"
    signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize("ctrl_c", [True, False])
def test_a_closed_pipe_saves_with_the_true_status(script, ctrl_c):
    def train():
        reader, writer = os.pipe()
        os.dup2(writer, 1), os.dup2(writer, 2)
        sys.stdout, sys.stderr, update, log = open(1, "w"), open(2, "w"), script.update, script.Logger.log
        script.Logger.log = lambda logger, *a: setattr(logger.bar, "mininterval", 0) or log(logger, *a)

        def close_and_update(*inputs):
            script.module.update = update
            os.close(reader)
            if ctrl_c:  # the terminal's signal has ended `tee` too
                signal.raise_signal(signal.SIGINT)
            return update(*inputs)

        script.module.update = close_and_update
        script.main(script.argv(**ENDLESS))

    process = forked(train)
    process.join(60)
    process.kill()
    assert (process.exitcode, summary()["status"], saved()["num_updates"]) == (130 if ctrl_c else 143, "interrupted", 1)


def test_a_run_folder_alone_goes_on_as_it_was(script, monkeypatch, capsys):
    flags = dict(gamma=0.5, exp_name="mine", max_grad_norm=float("inf"), env_kwargs={"size": 3}, total_timesteps=160)
    for name, save_model in (("run", True), ("unsaved", False)):
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            update = script.update
            patch.setattr(script.module, "update", lambda *a, f=update: signal.raise_signal(signal.SIGTERM) or f(*a))
            script.train(**flags, run_dir=name, save_model=save_model)
        before = summary(name)["args"]
        script.main(["--run-dir", name])
        assert (summary(name)["status"], summary(name)["args"]) == ("finished", before)
    assert "Changed" not in capsys.readouterr().out


def test_a_run_from_before_a_flag_goes_on_without_it(script):
    Path("run").mkdir()
    shutil.copy(ROOT / "tests" / "fixtures" / "format_1.pt", "run/latest.pt")
    args = script.parse_args(["--run-dir", "run"])
    assert (args.scale_lr, args.activation, args.desired_kl) == (False, "tanh", saved()["args"]["desired_kl"])


def test_the_advice_on_a_damaged_checkpoint_works(script):
    script.train()
    Path("run/latest.pt").write_bytes(Path("run/latest.pt").read_bytes()[:999])
    assert "best.pt" in script.refusal(total_timesteps=128)
    Path("run/latest.pt").unlink()
    assert "best.pt" in script.refusal(total_timesteps=128)
    shutil.copy("run/best.pt", "run/latest.pt")
    assert script.train(total_timesteps=128)["global_step"] == 128


def test_a_run_is_not_finished_until_it_is_exported(script, monkeypatch):
    monkeypatch.setattr(script.module, "export_onnx", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        script.train(export="policy.onnx")
    assert summary()["status"] == "failed"
    monkeypatch.setattr(script.module, "export_onnx", lambda agent, path, _: Path(path).touch())
    script.main(["--run-dir", "run"])
    assert (summary()["status"], summary()["num_updates"]) == ("finished", 3) and Path("policy.onnx").exists()


def test_signals_of_every_kind_at_any_moment_lose_no_run(script):
    """Every third waits for a save to be under way. After the first start, the command is the run's folder alone."""
    rng, flags = random.Random(0), dict(save_interval=3, eval_interval=4, env_id="odd_envs:Aim-v0")
    flags |= {"num_workers": 2} if "num_workers" in script.flags else {}
    signals = [signal.SIGKILL, signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM, signal.SIGUSR1]

    def train(argv):
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        script.module._can_fork = lambda args: True  # whatever threads other tests have left
        script.main(argv)

    reached = 0
    for kill in range(int(os.environ.get("KILLS", 6))):
        number, logs = signals[kill % 6], len(list(Path("run").glob("events*")))
        process = forked(train, ["--run-dir", "run"] if kill else script.argv(**flags, **ENDLESS))
        wait_for(lambda: len(list(Path("run").glob("events*"))) > logs and "status" in summary() or process.exitcode)  # noqa: B023
        time.sleep(rng.uniform(0, 0.4))
        family = psutil.Process(process.pid).children(recursive=True)
        while kill % 3 == 0 and process.is_alive() and not Path("run/.latest.pt.partial").exists():
            pass
        os.kill(process.pid, number)
        process.join(60)
        assert process.exitcode == (-number if number == signal.SIGKILL else 128 + number)
        wait_for(lambda: all(map(gone, family)))  # noqa: B023
        before, reached = reached, saved()["num_updates"] if Path("run/latest.pt").exists() else 0
        assert reached >= before
        if number != signal.SIGKILL:
            assert (summary()["status"], summary()["num_updates"]) == ("interrupted", reached)
    script.main(["--run-dir", "run", "--total-timesteps", str(32 * reached + 320)])
    assert summary()["status"] == "finished"
    assert [step for step, _ in curves()["losses/entropy"]] == list(range(32, 32 * reached + 321, 32))


THREADED = """
import concurrent.futures, gymnasium as gym, odd_envs
pool = concurrent.futures.ThreadPoolExecutor(1)
pool.submit(int).result()
class Threaded(odd_envs.Aim):
    def step(self, action):
        return pool.submit(super().step, action).result()
gym.register("Threaded-v0", Threaded)
"""


def test_an_env_with_a_pool_of_threads_trains_on_workers(fast):
    Path("threaded.py").write_text(THREADED)
    finish(fast.start(env_id="threaded:Threaded-v0", num_workers=2))


def test_so_does_one_that_a_program_has_registered_and_used(fast):
    argv = fast.argv(env_id="Threaded-v0", num_workers=2)
    Path("threaded.py").write_text(THREADED)
    finish(
        start(["-c", f"import ppo_fast, threaded; ppo_fast.main({argv})"], path=f"{ROOT}{os.pathsep}{ROOT / 'tests'}")
    )


def test_unless_workers_are_asked_for_a_program_with_threads_does_without(fast, capsys, monkeypatch):
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.main_thread(), threading.Thread()])
    monkeypatch.setattr(fast.module, "count_cores", lambda: 2)
    monkeypatch.setattr(fast.module, "_Worker", None)
    assert fast.train(num_workers=None)["status"] == "finished" and "--num-workers N" in capsys.readouterr().err


@pytest.mark.parametrize("forks", [True, False])
def test_a_dead_worker_is_noticed_although_its_env_has_a_child(fast, forks):
    flags = dict(env_id="odd_envs:Parent-v0", env_kwargs={"fault": "worker dies", "at": 20, "forks": forks})
    assert "An env worker died" in finish(fast.start(**flags, num_workers=2), 1)
    assert saved()["num_updates"] == 1
    wait_for(children_are_gone)


@pytest.mark.parametrize("interrupt", [False, True])
def test_an_env_s_close_can_end_its_subprocess(fast, interrupt):
    process = fast.start(env_id="odd_envs:Parent-v0", num_workers=2, save_interval=1, **ENDLESS if interrupt else {})
    if interrupt:
        wait_for(lambda: summary()["num_updates"], process)
        os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in finish(process, 130 if interrupt else 0)
    assert children_are_gone() and len(list(Path().glob("closed-*"))) == len(list(Path().glob("child-*")))


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/pod/box", {"pod/cpu.max": "200000 100000", "pod/box/cpu.max": "max 100000"}),
        (
            "3:cpu,cpuacct:/docker/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "150000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
        ),
    ],
)
def test_workers_keep_within_a_container_s_quota(fast, monkeypatch, line, files):
    for name, text in {"proc/self/cgroup": line, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    monkeypatch.setattr(fast._cpu_quota, "__defaults__", (Path(),))
    monkeypatch.setattr(fast.module, "usable_cores", lambda: set(range(64)))
    assert fast.fit_to_machine(fast.args(num_envs=16, num_workers=None), torch.device("cpu")).num_workers == 2


def test_a_cut_off_library_in_the_cache_is_built_again(tmp_path):
    program = """
import os, pathlib, torch, ppo_fast
x = torch.ones(3)
def double(x): return (2 * x,)
ppo_fast.compile_function(double, [x])
(library,) = pathlib.Path("ppo_fast").glob("*.so")
ppo_fast.write_file(library, library.read_bytes()[:9000])
assert ppo_fast.compile_function(double, [x])(x)[0].tolist() == [2, 2, 2] and library.stat().st_size > 9000
"""
    assert finish(start(["-c", program], path=ROOT, XDG_CACHE_HOME=str(tmp_path))).count("Compiling double") == 2
