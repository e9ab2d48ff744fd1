"""Ask the training scripts whether they accept the jobs' flags, before any run starts."""

import ast
import json
import shlex
import subprocess
import sys
from pathlib import Path

from ppo_kit.sweep.flags import settings
from ppo_kit.sweep.manifest import Job

CHECKER = Path(__file__).with_name("checker.py")


def can_be_asked(script: str) -> bool:
    """Whether it has our scripts' functions. Another kind of script might start to train when it is imported."""
    try:
        body = ast.parse(Path(script).read_bytes(), script).body
    except (SyntaxError, ValueError) as error:
        raise SystemExit(f"error: --script {script}: {error}") from None
    return {"parse_args", "check_args", "main"} <= {node.name for node in body if isinstance(node, ast.FunctionDef)}


def choose_cases(jobs: list[Job], build_envs: bool) -> list[tuple[Job, bool]]:
    """Every set of flags is parsed. Building an env is slow, so each env is built once with each value of a flag."""
    cases = []
    parsed: set[object] = set()
    built: set[object] = set()
    for job in jobs:
        to_parse = {tuple(job.flags), job.seed}
        to_build = {(job.env_id, *words) for words in [[], *settings(job.flags).values()]} if build_envs else set()
        if to_parse - parsed or to_build - built:
            cases.append((job, bool(to_build - built)))
        parsed |= to_parse
        built |= to_build
    return cases


def check_jobs(jobs: list[Job], build_envs: bool = True) -> None:
    """Exit with the script's own complaint about the first job that it refuses."""
    for script in filter(can_be_asked, dict.fromkeys(job.script for job in jobs)):
        cases = choose_cases([job for job in jobs if job.script == script], build_envs)
        while cases:
            lines = [[["--env-id", job.env_id, f"--seed={job.seed}", *job.flags], build] for job, build in cases]
            command = [sys.executable, "-P", str(CHECKER), script]
            answer = subprocess.run(command, input=json.dumps(lines), capture_output=True, text=True, errors="replace")
            passed = answer.stdout.count("passed")
            if not passed:
                job = cases[0][0]
                raise SystemExit(
                    f"error: {Path(script).name} refuses {job.variant!r} on {job.env_id}, so nothing was started.\n"
                    f"Flags: {shlex.join(job.flags)}\n{answer.stderr.strip()}"
                )
            cases = cases[passed:]  # one that failed goes first in a new process: some simulators start only once
