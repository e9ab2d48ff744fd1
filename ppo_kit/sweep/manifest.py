"""The list of runs that a sweep plans, kept in sweep.json so that a run which never started is still known."""

import contextlib
import hashlib
import json
import os
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import filelock

MANIFEST = "sweep.json"
LOG = "log.txt"
LOCK = ".lock"  # the scripts keep one of this name in a run's folder
LONGEST_NAME = 255  # that file systems allow


@dataclass
class Job:
    script: str
    env_id: str
    variant: str
    seed: int
    flags: list[str]

    @property
    def name(self) -> str:
        """The run's folder. Percent-encoding keeps any env id or variant name inside one path component."""
        name = quote(f"{self.env_id}__{Path(self.script).stem}__{self.variant}__{self.seed}", safe="")
        if len(name) > LONGEST_NAME:
            return f"{name[:150]}-{hashlib.sha256(name.encode()).hexdigest()[:12]}__{self.seed}"
        return name

    def command(self, out: Path) -> list[str]:
        identity = ["--env-id", self.env_id, "--seed", str(self.seed), "--run-dir", str(out.resolve() / self.name)]
        label = f"--exp-name={Path(self.script).stem}-{quote(self.variant, safe='')}"
        return [sys.executable, os.path.abspath(self.script), *identity, label, *self.flags]


def read_manifest(out: Path) -> list[Job]:
    path = out / MANIFEST
    if not path.exists():
        return []
    try:
        return [Job(**entry) for entry in json.loads(path.read_bytes())]
    except (ValueError, TypeError) as error:
        raise SystemExit(f"error: {path} is not a sweep's list of runs: {error}") from None


def write_whole(path: Path, text: str) -> None:
    """A kill leaves the old file or the new one."""
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


def write_manifest(out: Path, jobs: list[Job]) -> None:
    write_whole(out / MANIFEST, "[\n" + ",\n".join(json.dumps(vars(job)) for job in jobs) + "\n]\n")


def read_summary(run_dir: Path) -> dict[str, Any]:
    """The run's summary.json; empty if it has not written a readable one."""
    try:
        return dict(json.loads((run_dir / "summary.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def is_finished(run_dir: Path) -> bool:
    return read_summary(run_dir).get("status") == "finished"


def has_trained(run_dir: Path) -> bool:
    return is_finished(run_dir) or (run_dir / "latest.pt").exists()


def is_same_run(before: Job, job: Job, run_dir: Path) -> bool:
    """The script may be named by another path, as the installed one is, if it has the same text."""
    if before.flags != job.flags or before.script == job.script:
        return before == job
    earlier = [Path(before.script), run_dir / Path(before.script).name]  # a run keeps a copy of its script
    return any(path.is_file() and path.read_bytes() == Path(job.script).read_bytes() for path in earlier)


@contextlib.contextmanager
def holding(out: Path) -> Iterator[None]:
    """Keep other sweeps out. Trainers count too: they may be Slurm's, or still saving after their sweep was killed."""
    with contextlib.ExitStack() as stack:
        try:
            out.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(out / LOCK, timeout=0))
            for path in out.glob(f"*/{LOCK}"):
                with filelock.FileLock(path, timeout=0):
                    pass
        except filelock.Timeout as error:
            busy = Path(error.lock_file).parent
            raise SystemExit(
                f"error: {busy} is in use by another process. Wait for it, or choose another --out."
            ) from None
        except OSError as error:
            raise SystemExit(f"error: --out {out}: {error}") from None
        yield


def record(jobs: list[Job], out: Path) -> None:
    """Add the jobs to the manifest. A folder that holds training done under another command is refused."""
    known = {job.name: job for job in read_manifest(out)}
    for job in jobs:
        before, run_dir = known.get(job.name), out / job.name
        if has_trained(run_dir) and not (before and is_same_run(before, job, run_dir)):
            origin = f"`{shlex.join([before.script, *before.flags])}`" if before else "a command that is not on record"
            raise SystemExit(
                f"error: {run_dir} was trained with {origin}, not `{shlex.join([job.script, *job.flags])}`. "
                "Choose another variant name or --out, or delete that folder."
            )
    try:
        for job in jobs:
            (out / job.name).mkdir(parents=True, exist_ok=True)
            if not has_trained(out / job.name):  # or the flags of an earlier start would be this one's defaults
                (out / job.name / "summary.json").unlink(missing_ok=True)
        write_manifest(out, list((known | {job.name: job for job in jobs}).values()))
    except OSError as error:
        raise SystemExit(f"error: --out {out}: {error}") from None
