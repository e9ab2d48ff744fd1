"""Run jobs on this machine, each on its own share of the cores and GPUs, and stop them all when the sweep stops."""

import contextlib
import os
import select
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

from tqdm import tqdm

from ppo_kit.cores import allotted_cores, share_cores, start_on, visible_gpus
from ppo_kit.sweep.manifest import LOG, Job, is_finished, read_summary

LIFELINE = Path(__file__).with_name("lifeline.py")
STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1") if hasattr(signal, name)]
SIGPIPE = 13  # a closed output counts as this signal, which Python turns into an exception and Windows lacks


def fraction_done(run_dir: Path) -> float:
    summary = read_summary(run_dir)
    return min(1.0, summary.get("global_step", 0) / summary.get("args", {}).get("total_timesteps", float("inf")))


def start(job: Job, out: Path, cores: list[int], env: dict[str, str] | None = None) -> subprocess.Popen[bytes]:
    with (out / job.name / LOG).open("a", encoding="utf-8") as log:
        print("$", shlex.join(job.command(out)), file=log, flush=True)
        return start_on(cores, job.command(out), env, stdout=log, stderr=subprocess.STDOUT)


def share_machine(workers: int | None, most: int) -> list[tuple[list[int], dict[str, str]]]:
    """The cores and the environment variables of each worker."""
    cores, gpus = allotted_cores(), visible_gpus()
    count = min(workers or len(cores), most)
    devices = [",".join(gpus[index] for index in share) for share in share_cores(list(range(len(gpus))), count)]
    envs = [{"CUDA_VISIBLE_DEVICES": names} if gpus else {} for names in devices]
    return list(zip(share_cores(cores, count), envs, strict=True))


def closed_outputs() -> list[int]:
    """Those of stdout and stderr that nobody reads any more. Windows cannot tell until a write fails."""
    if not hasattr(select, "poll"):
        return []
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, 0)
    return [descriptor for descriptor, event in outputs.poll(0) if event & (select.POLLERR | select.POLLHUP)]


class Workers:
    """Start jobs while `has_room`, and `wait` for them. No trainer outlives the `with` block, or the process."""

    def __init__(self, out: Path, workers: int | None, total: int) -> None:
        self.out, self.total, self.ended = out, total, 0  # a search lowers the total as it drops trials
        self.idle = share_machine(workers, total)
        self.running: dict[subprocess.Popen[bytes], tuple[Job, tuple[list[int], dict[str, str]]]] = {}
        self.failed: list[tuple[Job, int]] = []
        self.stopped_by = 0  # a signal's number

    def __enter__(self) -> "Workers":
        command = [sys.executable, "-I", str(LIFELINE)]
        quiet = subprocess.DEVNULL
        self.lifeline = subprocess.Popen(
            command, bufsize=0, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
        )
        heeded = [number for number in STOPS if signal.getsignal(number) != signal.SIG_IGN]  # nohup ignores SIGHUP
        self.handlers = {number: signal.signal(number, self.stop) for number in heeded}
        layout = "{l_bar}{bar}| {n:.1f}/{total} runs [{elapsed}<{remaining}]"
        self.bar = tqdm(total=self.total, bar_format=layout, disable=None)
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.running:  # there are some only after an exception
            process.terminate()
        for process in list(self.running):
            process.wait()
        self.running.clear()
        self.tell_lifeline()
        self.lifeline.communicate()
        self.bar.close()
        for number, handler in self.handlers.items():
            signal.signal(number, handler)
        for job, status in self.failed:
            log = self.out / job.name / LOG
            last_line = log.read_text("utf-8", errors="replace").strip().splitlines()[-1]
            print(f"failed with status {status}: {log}\n    {last_line}", file=sys.stderr)
        if self.stopped_by:
            print("Interrupted. The same command resumes the sweep.", file=sys.stderr)

    @property
    def has_room(self) -> bool:
        return bool(self.idle) and not self.stopped_by

    @property
    def exit_status(self) -> int:
        return 128 + self.stopped_by if self.stopped_by else int(bool(self.failed))

    def stop(self, number: int, _frame: object = None) -> None:
        """Only a person's second signal kills: a closing terminal can send two hang-ups and close the output."""
        is_first, self.stopped_by = not self.stopped_by, self.stopped_by or number
        for process in self.running:
            if is_first:
                process.terminate()
            elif number in (signal.SIGINT, signal.SIGTERM):
                process.kill()

    def tell_lifeline(self) -> None:
        assert self.lifeline.stdin
        with contextlib.suppress(OSError):  # a signal to every process of a service ends the lifeline too
            self.lifeline.stdin.write(" ".join(str(process.pid) for process in self.running).encode() + b"\n")

    def say(self, line: str) -> None:
        try:
            self.bar.write(line)
            sys.stdout.flush()
        except OSError:
            self.lose_output(1)

    def lose_output(self, descriptor: int) -> None:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), descriptor)
        self.stop(SIGPIPE)

    def start(self, job: Job) -> None:
        share = self.idle.pop(0)
        self.running[process := start(job, self.out, *share)] = job, share
        self.tell_lifeline()
        if self.stopped_by:  # while this run was starting
            process.terminate()

    def wait(self) -> list[Job]:
        """The jobs that end next, however they do."""
        while True:
            time.sleep(0.1)
            for descriptor in closed_outputs():
                self.lose_output(descriptor)
            ended = [self.collect(process) for process in list(self.running) if process.poll() is not None]
            self.bar.n = self.ended + sum(fraction_done(self.out / job.name) for job, _ in self.running.values())
            self.bar.total = self.total
            self.bar.refresh()
            if ended:
                return ended

    def collect(self, process: subprocess.Popen[bytes]) -> Job:
        job, share = self.running.pop(process)
        self.tell_lifeline()
        self.idle.append(share)
        self.ended += 1
        outcome = "finished" if is_finished(self.out / job.name) else "stopped" if self.stopped_by else "FAILED"
        self.say(f"{outcome} {job.name}")
        if outcome == "FAILED":
            self.failed.append((job, process.returncode))
        return job

    def run(self, jobs: list[Job]) -> None:
        """Start the jobs in order, and wait for them all."""
        waiting = list(jobs)
        while self.running or (waiting and self.has_room):
            if waiting and self.has_room:
                self.start(waiting.pop(0))
            else:
                self.wait()


def run_locally(jobs: list[Job], out: Path, workers: int | None) -> int:
    """Run the jobs, list those that failed, and return the sweep's exit status."""
    with Workers(out, workers, len(jobs)) as pool:
        pool.run(jobs)
    return pool.exit_status
