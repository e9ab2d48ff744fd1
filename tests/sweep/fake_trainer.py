"""Stands in for a training script in the sweep's tests: the same flags, summary.json and signals, in milliseconds."""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
for flag in ("--env-id", "--seed", "--exp-name", "--note", "--fail-seed", "--hang-until"):
    parser.add_argument(flag)
parser.add_argument("--run-dir", type=Path)
args = parser.parse_args()


def end(status, code):
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    summary = {"status": status, "args": vars(args), "cores": cores, "threads": os.environ.get("OMP_NUM_THREADS")}
    summary["gpus"] = os.environ.get("CUDA_VISIBLE_DEVICES")
    (args.run_dir / "summary.json").write_text(json.dumps(summary, default=str))
    sys.exit(code)


if args.seed == args.fail_seed:
    sys.exit("error: this seed is unlucky")
signal.signal(signal.SIGTERM, lambda *_: end("interrupted", 143))
with (args.run_dir / "latest.pt").open("a") as starts:
    starts.write("start\n")
while args.hang_until and not Path(args.hang_until).exists():
    time.sleep(0.01)
end("finished", 0)
