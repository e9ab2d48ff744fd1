"""Run scripts x envs x seeds x variants. The same command again skips what is finished and resumes the rest.

    ppo-sweep --env-ids HalfCheetah-v5 Hopper-v5 --seeds 6 7 8 9 10 --out runs/stop \\
        --variant plain="" --variant stop="--target-kl 0.02" -- --total-timesteps 300000
    ppo-sweep --env-ids Pendulum-v1 --out runs/grid --grid gamma=0.9,0.99 --grid norm-adv=True,False
    ppo-sweep --env-ids Pendulum-v1 --out runs/search --search gamma=0.8:0.99 init-std=0.1:1:log --trials 20

Flags after `--` go to every run; those of a variant, a grid or a trial come after them and win.
"""

import argparse
import importlib.util
import itertools
import math
import os
import shlex
import shutil
import sys
from collections import Counter
from pathlib import Path

from ppo_kit.sweep import slurm
from ppo_kit.sweep.check import check_jobs
from ppo_kit.sweep.flags import flag_words, grid_axis, search_axis, settings, shell_words, variant
from ppo_kit.sweep.manifest import Job, has_trained, holding, is_finished, record
from ppo_kit.sweep.workers import run_locally

DEFAULT_SCRIPT = Path(__file__).resolve().parents[2] / "ppo_fast.py"  # in a checkout and in site-packages alike
SET_BY_THE_SWEEP = {"--env-id": "--env-ids", "--seed": "--seeds", "--run-dir": "--out"}
MOST_RUNS = 100_000


def parse_args(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    many: dict = {"nargs": "+", "action": "extend"}
    add("--script", **many, help="training scripts (default: ppo_fast.py)")
    add("--env-ids", **many, required=True, metavar="ENV_ID")
    add("--seeds", **many, type=int, metavar="SEED", help="default: 1 2 3")
    add("--variant", **many, type=variant, metavar='NAME="FLAGS"', help="a named set of flags")
    add("--grid", **many, type=grid_axis, default=[], metavar="FLAG=A,B,C", help="every combination becomes a variant")
    add("--search", **many, type=search_axis, default=[], metavar="FLAG=LOW:HIGH[:log]", help="or FLAG=A,B,C")
    add("--trials", type=int, metavar="N", help="for --search: how many sets of flags to try")
    add("--fresh-seeds", **many, type=int, metavar="SEED", help="for --search: test the best (default: the next five)")
    add("--workers", type=int, help="runs at a time (default: one a core; on Slurm, no limit)")
    add("--out", type=Path, required=True, metavar="DIR", help="holds one folder a run")
    add("--slurm", action="store_true", help="submit the runs as a Slurm job array")
    add("--sbatch", type=shell_words, default=[], help='for --slurm: --sbatch="-c 4 --time 2:00:00"')
    split = argv.index("--") if "--" in argv else len(argv)
    ours = argv[:split]
    for index, (before, word) in enumerate(itertools.pairwise(ours), 1):
        if before in ("--grid", "--search") and "=" in word:  # argparse would take --gamma=0.9,0.99 for an option
            ours[index] = word.lstrip("-")
    args, unknown = parser.parse_known_args(ours)
    args.flags = argv[split + 1 :]
    if unknown:
        parser.error(f"unknown flags: {shlex.join(unknown)}. Flags for the runs go after `--`.")
    for name in ("workers", "trials"):
        if (count := getattr(args, name)) is not None and count < 1:
            parser.error(f"--{name} {count}: use 1 or more")
    if args.sbatch and not args.slurm:
        parser.error("--sbatch needs --slurm")
    if bool(args.search) != bool(args.trials) or (args.fresh_seeds and not args.search):
        parser.error("--search and --trials go together, and --fresh-seeds needs both")
    if args.search and (args.variant or args.grid or args.slurm or len(args.script or []) > 1):
        parser.error("--search takes one --script, and no --variant, --grid or --slurm")
    taken = {name for _, flags in args.variant or [] for name in settings(flags)}
    for name, _ in args.grid + args.search:
        if name.removeprefix("no-") in taken:
            parser.error(f"--{name} is varied twice. Give it in one --grid, --search or set of variants.")
        taken.add(name.removeprefix("no-"))
    return args


def variants(args: argparse.Namespace) -> list[tuple[str, list[str]]]:
    """Each --variant at each point of the grid."""
    axes = [[(f"{name}={value}", flag_words(name, value)) for value in values] for name, values in args.grid]
    axes = [args.variant, *axes] if args.variant else axes or [[("default", [])]]
    points = itertools.product(*axes)
    return [(" ".join(name for name, _ in point), [word for _, words in point for word in words]) for point in points]


def refuse_clashes(jobs: list[Job]) -> None:
    for word in itertools.chain.from_iterable(job.flags for job in jobs):
        if instead := SET_BY_THE_SWEEP.get(word.partition("=")[0].replace("_", "-")):
            raise SystemExit(f"error: the sweep sets {word} for each run. Use {instead}.")
    [(name, count)] = Counter(job.name for job in jobs).most_common(1)
    if count > 1:
        raise SystemExit(f"error: {count} runs would share the folder {name}. Give each seed, env and name once.")


def short_path(path: str | Path) -> str:
    try:
        return os.path.relpath(path)
    except ValueError:  # on another of Windows' drives
        return os.path.abspath(path)


def plan(args: argparse.Namespace) -> list[Job]:
    """Every combination, seed by seed, so that a sweep cut short still has something of each variant."""
    scripts, seeds = [short_path(script) for script in args.script or [DEFAULT_SCRIPT]], args.seeds or [1, 2, 3]
    for script in scripts:
        if not Path(script).is_file():
            raise SystemExit(f"error: --script {script}: no such file")
    sizes = map(len, [seeds, args.env_ids, scripts, args.variant or [None], *(values for _, values in args.grid)])
    if (count := math.prod(sizes) * (args.trials or 1)) > MOST_RUNS:
        raise SystemExit(f"error: that makes {count:,} runs, and a sweep takes at most {MOST_RUNS:,}.")
    grid = itertools.product(seeds, args.env_ids, scripts, variants(args))
    jobs = [Job(script, env_id, name, seed, args.flags + flags) for seed, env_id, script, (name, flags) in grid]
    refuse_clashes(jobs)
    return jobs


def search(args: argparse.Namespace, script: str) -> int:
    if not importlib.util.find_spec("optuna"):
        raise SystemExit("error: --search needs Optuna: pip install optuna")
    from ppo_kit.sweep.search import Search

    seeds = args.seeds or [1, 2, 3]
    fresh = args.fresh_seeds or [max(seeds) + step for step in range(1, 6)]
    if len(set(fresh) - set(seeds)) < len(fresh):
        raise SystemExit(f"error: --fresh-seeds {fresh} must differ from each other and from --seeds {seeds}.")
    job = Search(script, args.env_ids, seeds, args.flags, dict(args.search), args.trials, fresh, args.out)
    refuse_clashes(job.samples())
    check_jobs(job.samples())
    with holding(args.out):
        return job.run(args.workers)


def sweep(args: argparse.Namespace, jobs: list[Job]) -> int:
    new = [job for job in jobs if not has_trained(args.out / job.name)]
    check_jobs(new, build_envs=not args.slurm)  # a login node may lack the GPU that a simulator needs
    with holding(args.out):
        record(jobs, args.out)
        pending = [job for job in jobs if not is_finished(args.out / job.name)]
        print(f"{len(jobs)} runs in {args.out}: {len(jobs) - len(pending)} finished, {len(pending)} to go", flush=True)
        if pending and not args.slurm:
            return run_locally(pending, args.out, args.workers)
        if pending:
            print("Submitted as Slurm job", slurm.submit(pending, args.out, args.workers, args.sbatch))
        return 0


def main(argv: list[str] | None = None) -> int:
    args = parse_args(sys.argv[1:] if argv is None else argv)
    jobs = plan(args)
    if args.slurm or ((args.out / slurm.SCRIPT).exists() and shutil.which("squeue")):
        slurm.refuse_if_queued(args.out)
    try:
        return search(args, jobs[0].script) if args.search else sweep(args, jobs)
    except KeyboardInterrupt:  # no run is going: while they are, Ctrl-C goes to the workers
        return 130
