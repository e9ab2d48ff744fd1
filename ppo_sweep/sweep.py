"""Run scripts x envs x seeds x variants. The same command again skips what is finished and resumes the rest.

    python benchmark/sweep.py --env-ids HalfCheetah-v5 Hopper-v5 --seeds 6 7 8 9 10 --out runs/stop \\
        --variant plain="" --variant stop="--target-kl 0.02" -- --total-timesteps 300000

Flags after `--` go to every run; a variant's flags come after them and win.
"""

import argparse
import itertools
import os
import shlex
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from tqdm import tqdm

from ppo_sweep import slurm
from ppo_sweep.cores import share_cores, start_on, usable_cores
from ppo_sweep.manifest import LOG, Job, is_finished, read_manifest, read_summary, write_manifest

DEFAULT_SCRIPT = Path(__file__).resolve().parents[1] / "ppo_fast.py"
SET_BY_THE_SWEEP = {"--env-id": "--env-ids", "--seed": "--seeds", "--run-dir": "--out"}


def shell_words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None


def variant(text: str) -> tuple[str, list[str]]:
    name, equals, flags = text.partition("=")
    if not name or not equals or name.startswith("-"):
        raise argparse.ArgumentTypeError(f'{text!r} is not NAME="FLAGS", as in stop="--target-kl 0.02"')
    return name, shell_words(flags)


def parse_args(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    many: dict = {"nargs": "+", "action": "extend"}
    parser.add_argument("--script", **many, help="training scripts (default: ppo_fast.py)")
    parser.add_argument("--env-ids", **many, required=True, metavar="ENV_ID")
    parser.add_argument("--seeds", **many, type=int, metavar="SEED", help="default: 1 2 3")
    parser.add_argument("--variant", **many, type=variant, metavar='NAME="FLAGS"', help="a named set of flags")
    parser.add_argument("--workers", type=int, help="runs at a time (default: one a core; on Slurm, no limit)")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="holds one folder a run")
    parser.add_argument("--slurm", action="store_true", help="submit the runs as a Slurm job array")
    parser.add_argument("--sbatch", type=shell_words, default=[], help='for --slurm: --sbatch="-c 4 --time 2:00:00"')
    split = argv.index("--") if "--" in argv else len(argv)
    args, unknown = parser.parse_known_args(argv[:split])
    args.flags = argv[split + 1 :]
    if unknown:
        parser.error(f"unknown flags: {shlex.join(unknown)}. Flags for the runs go after `--`.")
    if args.workers is not None and args.workers < 1:
        parser.error(f"--workers {args.workers}: use 1 or more")
    if args.sbatch and not args.slurm:
        parser.error("--sbatch needs --slurm")
    return args


def plan(args: argparse.Namespace) -> list[Job]:
    """Every combination, seed by seed, so that a sweep cut short still has something of each variant."""
    scripts = [os.path.relpath(script) for script in args.script or [DEFAULT_SCRIPT]]
    for script in scripts:
        if not Path(script).is_file():
            raise SystemExit(f"error: --script {script}: no such file")
    grid = itertools.product(args.seeds or [1, 2, 3], args.env_ids, scripts, args.variant or [("default", [])])
    jobs = [Job(script, env_id, name, seed, args.flags + flags) for seed, env_id, script, (name, flags) in grid]
    for word in itertools.chain.from_iterable(job.flags for job in jobs):
        if instead := SET_BY_THE_SWEEP.get(word.partition("=")[0].replace("_", "-")):
            raise SystemExit(f"error: the sweep sets {word} for each run. Use {instead}.")
    [(name, count)] = Counter(job.name for job in jobs).most_common(1)
    if count > 1:
        raise SystemExit(f"error: {count} runs would share the folder {name}. Give each seed, env and name once.")
    return jobs


def record(jobs: list[Job], out: Path) -> None:
    """Add the jobs to the manifest. A folder that holds training done under another command is refused."""
    known = {job.name: job for job in read_manifest(out)}
    for job in jobs:
        before, run_dir = known.get(job.name), out / job.name
        if before != job and (is_finished(run_dir) or (run_dir / "latest.pt").exists()):
            origin = f"`{shlex.join([before.script, *before.flags])}`" if before else "a command that is not on record"
            raise SystemExit(
                f"error: {run_dir} was trained with {origin}, not `{shlex.join([job.script, *job.flags])}`. "
                "Choose another variant name or --out, or delete that folder."
            )
    try:
        for job in jobs:
            (out / job.name).mkdir(parents=True, exist_ok=True)
        write_manifest(out, list((known | {job.name: job for job in jobs}).values()))
    except OSError as error:
        raise SystemExit(f"error: --out {out}: {error}") from None


def fraction_done(run_dir: Path) -> float:
    summary = read_summary(run_dir)
    return min(1.0, summary.get("global_step", 0) / summary.get("args", {}).get("total_timesteps", float("inf")))


def start(job: Job, out: Path, cores: list[int]) -> subprocess.Popen[bytes]:
    with (out / job.name / LOG).open("a") as log:
        print("$", shlex.join(job.command(out)), file=log, flush=True)
        return start_on(cores, job.command(out), stdout=log, stderr=subprocess.STDOUT)


def run_locally(jobs: list[Job], out: Path, workers: int | None) -> int:
    """Run the jobs on disjoint cores, list those that failed, and return the sweep's exit status."""
    cores = usable_cores()
    idle = share_cores(cores, min(workers or len(cores), len(jobs)))
    waiting, failed, signals = list(jobs), [], []
    running: dict[subprocess.Popen[bytes], tuple[Job, list[int]]] = {}

    def pass_on(number: int, _frame: object) -> None:
        signals.append(number)
        for process in running:
            process.send_signal(signal.SIGTERM if len(signals) == 1 else signal.SIGKILL)

    stops = [n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, pass_on) for number in stops}  # under nohup, SIGHUP stays ignored
    layout = "{l_bar}{bar}| {n:.1f}/{total} runs [{elapsed}<{remaining}]"
    with tqdm(total=len(jobs), bar_format=layout, disable=None) as bar:
        while running or (waiting and not signals):
            while waiting and idle and not signals:
                job, share = waiting.pop(0), idle.pop(0)
                running[process := start(job, out, share)] = job, share
                if signals:  # it arrived while this run was starting
                    process.terminate()
            time.sleep(0.1)
            for process in [process for process in running if process.poll() is not None]:
                job, share = running.pop(process)
                idle.append(share)
                outcome = "finished" if is_finished(out / job.name) else "stopped" if signals else "FAILED"
                bar.write(f"{outcome} {job.name}")
                if outcome == "FAILED":
                    failed.append((job, process.returncode))
            ended = len(jobs) - len(waiting) - len(running)
            bar.n = ended + sum(fraction_done(out / job.name) for job, _ in running.values())
            bar.refresh()
    for number, handler in handlers.items():
        signal.signal(number, handler)

    for job, status in failed:
        log = out / job.name / LOG
        last_line = log.read_text(errors="replace").strip().splitlines()[-1]
        print(f"failed with status {status}: {log}\n    {last_line}", file=sys.stderr)
    if signals:
        print("Interrupted. The same command resumes the sweep.", file=sys.stderr)
    return 128 + signals[0] if signals else int(bool(failed))


def main(argv: list[str] | None = None) -> int:
    args = parse_args(sys.argv[1:] if argv is None else argv)
    jobs = plan(args)
    if args.slurm:
        slurm.refuse_if_queued(args.out)
    record(jobs, args.out)
    pending = [job for job in jobs if not is_finished(args.out / job.name)]
    print(f"{len(jobs)} runs in {args.out}: {len(jobs) - len(pending)} finished, {len(pending)} to go", flush=True)
    if not pending:
        return 0
    if args.slurm:
        print("Submitted as Slurm job", slurm.submit(pending, args.out, args.workers, args.sbatch))
        return 0
    return run_locally(pending, args.out, args.workers)


if __name__ == "__main__":
    sys.exit(main())
