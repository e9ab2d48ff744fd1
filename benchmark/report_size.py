"""The time and the memory that the report takes, on made-up sweeps whose runs log as 1 M steps of training do.

python benchmark/report_size.py --runs 125 250 500 1000
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmark.provenance import check_writable, publish
from ppo_kit.sweep.manifest import Job, write_manifest
from ppo_kit.sweep.runs import RETURN
from ppo_kit.sweep.tables import table

UPDATES, BATCH, TASKS, SEEDS = 488, 2048, 5, 5
TAGS = [RETURN, "update/epochs", "losses/mean_kl_divergence", *(f"losses/other_number_{i}" for i in range(27))]


def write_events(path: Path, rng: np.random.Generator) -> None:
    with path.open("wb") as file:
        for update in range(1, UPDATES + 1):
            values = [{"tag": tag, "simple_value": update * rng.uniform(0.5, 1)} for tag in TAGS]
            event = Event(wall_time=update / 10, step=update * BATCH, summary={"value": values})
            RecordWriter(file).write(event.SerializeToString())


def write_sweep(out: Path, count: int, events: Path, rng: np.random.Generator) -> None:
    """Every run gets a copy of one event file, which costs the report as much as a new one."""
    grid = itertools.product(range(count), range(TASKS), range(SEEDS))
    jobs = [Job("ppo_fast.py", f"Task{t}-v0", f"variant-{v}", s, []) for v, t, s in itertools.islice(grid, count)]
    for job in jobs:
        (out / job.name).mkdir(parents=True)
        shutil.copy(events, out / job.name)
        args = {f"flag_{i}": i for i in range(45)} | {"varied": job.variant}
        summary = {"status": "finished", "args": args, "eval": {"episodic_return": rng.normal(400, 50)}}
        (out / job.name / "summary.json").write_text(json.dumps(summary))
    write_manifest(out, jobs)


def measure(out: Path) -> list[str]:
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, Path(__file__).with_name("report.py"), out], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("error: the report failed")
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return [f"{time.perf_counter() - began:.1f}", f"{usage.ru_utime + usage.ru_stime:.1f}", f"{megabytes:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", nargs="+", type=int, default=[125, 250, 500, 1000], help="the sweeps' sizes")
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write the Markdown here")
    args = parser.parse_args()
    check_writable(args.out)
    rows, rng = [], np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        write_events(events := Path(folder, "events.out.tfevents.0"), rng)
        for count in args.runs:
            write_sweep(out := Path(folder, "sweep"), count, events, rng)
            rows.append([f"{count:,}", *measure(out)])
            shutil.rmtree(out)
    caption = (
        f"The report on runs of {UPDATES} updates and {len(TAGS)} tags; a variant is {TASKS} tasks x {SEEDS} seeds."
    )
    results = table(["Runs", "Wall time (s)", "CPU time (s)", "Peak memory (MB)"], rows)
    publish(f"{caption}\n\n{results}", ["benchmark/report_size.py", *sys.argv[1:]], args.out)


if __name__ == "__main__":
    main()
