"""Workers that cannot hang, and the cores that they keep to."""

import os
import signal
import threading
from pathlib import Path

import psutil
import pytest
import torch
from harness import ROOT, finish, gone, saved, start, summary, wait_for

ENDLESS = dict(total_timesteps=10**9, anneal_lr=False)


def children_are_gone():
    pids = [int(path.name[6:]) for path in Path().glob("child-*")]
    assert pids
    return all(not psutil.pid_exists(pid) or gone(psutil.Process(pid)) for pid in pids)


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


@pytest.mark.parametrize("obstacle", ["threads", "CUDA"])
def test_unless_workers_are_asked_for_a_program_that_cannot_fork_does_without(fast, capsys, monkeypatch, obstacle):
    if obstacle == "threads":
        monkeypatch.setattr(threading, "enumerate", lambda: [threading.main_thread(), threading.Thread()])
    else:
        answers = iter([True])
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: next(answers, False))
    monkeypatch.setattr(fast.kit.workers, "count_cores", lambda: 2)
    monkeypatch.setattr(fast.kit.workers, "Process", None)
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
    monkeypatch.setattr(fast.kit.cores.cpu_quota, "__defaults__", (Path(),))
    monkeypatch.setattr(fast.kit.cores, "usable_cores", lambda: list(range(64)))
    assert fast.kit.workers.count_workers(fast.args(num_workers=None), torch.device("cpu"), forks=True) == 2


def test_workers_do_not_share_the_global_random_stream(fast, monkeypatch):
    monkeypatch.setattr(fast.kit.workers, "can_fork", lambda args: True)
    args = fast.args(num_workers=4, env_kwargs={"use_global_rng": True})
    with fast.start_envs(args) as (envs, _):
        collect, *_ = fast.speed_up(agent := fast.Agent(envs.layout, envs.action_space, args), args)
        envs.reset(100)
        assert len(collect(agent, envs, fast.draw_noise(agent, 2, 4)).obs[0, :, 0].unique()) == 4


@pytest.mark.parametrize("victim", ["worker", "trainer"])
def test_no_process_outlives_the_other(fast, victim):
    process = fast.start(num_workers=3, total_timesteps=10**9, save_interval=1)
    wait_for(lambda: summary()["num_updates"], process)
    workers = psutil.Process(process.pid).children()
    assert len(workers) == 2
    os.kill(workers[0].pid if victim == "worker" else process.pid, signal.SIGKILL)
    assert ("An env worker died" in finish(process, None)) == (victim == "worker")
    wait_for(lambda: all(map(gone, workers)))


def test_a_bug_in_a_worker_s_env_keeps_its_traceback(fast, capfd):
    assert "An env worker died" in fast.refusal(num_workers=2, env_kwargs={"fault": "worker bug", "at": 3})
    assert "ZeroDivisionError: a bug in the env" in capfd.readouterr().err
