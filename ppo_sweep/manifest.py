"""The list of runs that a sweep plans, kept in sweep.json so that a run which never started is still known."""

import json
import os
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

MANIFEST = "sweep.json"
LOG = "log.txt"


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
        return quote(f"{self.env_id}__{Path(self.script).stem}__{self.variant}__{self.seed}", safe="")

    def command(self, out: Path) -> list[str]:
        identity = ["--env-id", self.env_id, "--seed", str(self.seed), "--run-dir", str(out.resolve() / self.name)]
        label = f"--exp-name={Path(self.script).stem}-{quote(self.variant, safe='')}"
        return [sys.executable, os.path.abspath(self.script), *identity, label, *self.flags]


def read_manifest(out: Path) -> list[Job]:
    path = out / MANIFEST
    if not path.exists():
        return []
    try:
        return [Job(**entry) for entry in json.loads(path.read_text())]
    except (ValueError, TypeError) as error:
        raise SystemExit(f"error: {path} is not a sweep's list of runs: {error}") from None


def write_manifest(out: Path, jobs: list[Job]) -> None:
    draft = out / f"{MANIFEST}.{os.getpid()}"
    draft.write_text("[\n" + ",\n".join(json.dumps(asdict(job)) for job in jobs) + "\n]\n")
    draft.replace(out / MANIFEST)


def read_summary(run_dir: Path) -> dict[str, Any]:
    """The run's summary.json; empty if it has not written a readable one."""
    try:
        return dict(json.loads((run_dir / "summary.json").read_text()))
    except (OSError, ValueError, TypeError):
        return {}


def is_finished(run_dir: Path) -> bool:
    return read_summary(run_dir).get("status") == "finished"
