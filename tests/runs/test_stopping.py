"""The one way out of a run. KILLS=100 makes the test of random kills a thorough one."""

import itertools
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




def in_the_second_update(script, monkeypatch, event):
    """`event()` happens between two of its steps."""
    step, count = script.scaled_step, itertools.count(1)
    monkeypatch.setattr(script.module, "scaled_step", lambda *a: (step(*a), next(count) == 6 and event()))


def test_an_error_in_the_env_saves_the_learner_first(script):
    with pytest.raises(ZeroDivisionError):
        script.train(env_kwargs={"fault": "bug", "at": 30})
    assert (summary()["status"], saved()["num_updates"]) == ("failed", 2)


@pytest.mark.parametrize("event", [lambda: 1 / 0, lambda: signal.raise_signal(signal.SIGTERM)], ids=["error", "signal"])
def test_what_ends_a_run_in_the_middle_of_an_update_saves_the_last_whole_one(script, monkeypatch, event):
    script.train(run_dir="one", total_timesteps=32, anneal_lr=False)
    in_the_second_update(script, monkeypatch, event)
    with pytest.raises((ZeroDivisionError, SystemExit)):
        script.train(anneal_lr=False)
    ours, expected = saved(), saved("one/latest.pt")
    for name in ("agent", "reward_scaler", "num_updates"):
        assert_same(ours[name], expected[name])
    assert_same(ours["optimizer"]["state"], expected["optimizer"]["state"])


def test_a_second_signal_does_not_cut_the_last_save_short(script, monkeypatch):
    in_the_second_update(script, monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    save = torch.save
    monkeypatch.setattr(torch, "save", lambda *a: signal.raise_signal(signal.SIGINT) or save(*a))
    with pytest.raises(SystemExit, match="130"):
        script.train()
    assert (summary()["status"], saved()["num_updates"]) == ("interrupted", 1)


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2", "SIGQUIT"])
def test_any_signal_saves_and_gives_a_hint_that_can_be_pasted(script, monkeypatch, capsys, name):
    number = getattr(signal, name)
    before = signal.signal(number, signal.SIG_DFL)
    in_the_second_update(script, monkeypatch, lambda: signal.raise_signal(number))
    with pytest.raises(SystemExit, match=str(128 + number)):
        script.train(run_dir="my run")
    assert signal.signal(number, before) == signal.SIG_DFL
    assert (summary("my run")["status"], saved("my run/latest.pt")["num_updates"]) == ("interrupted", 1)
    assert shlex.split(capsys.readouterr().out.split("add:")[-1]) == ["--run-dir", "my run"]


def test_nohup_keeps_its_meaning(script, monkeypatch):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    in_the_second_update(script, monkeypatch, lambda: signal.raise_signal(signal.SIGHUP))
    assert script.train()["status"] == "finished"
    signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize("ctrl_c", [True, False])
def test_a_closed_pipe_saves_with_the_true_status(script, monkeypatch, ctrl_c):
    def train():
        reader, writer = os.pipe()
        os.dup2(writer, 1), os.dup2(writer, 2)
        sys.stdout, sys.stderr = open(1, "w"), open(2, "w")
        script.module.tqdm = lambda **look: tqdm(**look | {"mininterval": 0})

        def close():
            os.close(reader)
            if ctrl_c:  # the terminal's signal has ended `tee` too
                signal.raise_signal(signal.SIGINT)

        in_the_second_update(script, monkeypatch, close)
        script.main(script.argv(**ENDLESS))

    process = forked(train)
    process.join(60)
    process.kill()
    expected = (130, "interrupted", 1) if ctrl_c else (143, "interrupted", 2)
    assert (process.exitcode, summary()["status"], saved()["num_updates"]) == expected


def test_a_run_folder_alone_goes_on_as_it_was(script, monkeypatch, capsys):
    flags = dict(gamma=0.5, exp_name="mine", max_grad_norm=float("inf"), env_kwargs={"size": 3}, total_timesteps=160)
    for name, save_model in (("run", True), ("unsaved", False)):
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            in_the_second_update(script, patch, lambda: signal.raise_signal(signal.SIGTERM))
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
    monkeypatch.setattr(script.kit.export, "write", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        script.train(export="policy.onnx")
    assert summary()["status"] == "failed"
    monkeypatch.setattr(script.kit.export, "write", lambda agent, path, _: Path(path).touch())
    script.main(["--run-dir", "run"])
    assert (summary()["status"], summary()["num_updates"]) == ("finished", 3) and Path("policy.onnx").exists()


def test_signals_of_every_kind_at_any_moment_lose_no_run(script):
    """Every third waits for a save to be under way. After the first start, the command is the run's folder alone."""
    rng, flags = random.Random(0), dict(save_interval=3, eval_interval=4, env_id="odd_envs:Aim-v0")
    flags |= {"num_workers": 2} if "num_workers" in script.flags else {}
    signals = [signal.SIGKILL, signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM, signal.SIGUSR1]

    def train(argv):
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        script.kit.workers.can_fork = lambda args: True  # whatever threads other tests have left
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
