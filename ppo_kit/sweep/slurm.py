"""Hand a sweep's runs to Slurm as job arrays."""

import hashlib
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from ppo_kit.sweep.manifest import LOG, Job

SCRIPT = "sweep.sbatch"
SURE_ARRAY_SIZE = 100  # the cluster is asked for its limit only above this. Slurm's default is 1,001.

HEADER = """\
#!/bin/bash
#SBATCH --requeue
#SBATCH --signal=B:USR1@60
#SBATCH --open-mode=append
"""

# A requeued task runs the same command, which resumes from the run's last checkpoint.
SUPERVISOR = """\
"${command[@]}" >>"$log" 2>&1 &
trainer=$!
trap 'kill -TERM $trainer' TERM                 # preempted, requeued or cancelled: let the trainer save
trap 'out_of_time=1; kill -TERM $trainer' USR1  # a minute before the time limit
while kill -0 $trainer 2>/dev/null; do wait $trainer; done  # a trapped signal cuts a wait short
wait $trainer
status=$?
if [[ $out_of_time && $status == 143 ]]; then scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"; fi
exit $status
"""


def batch_script(jobs: list[Job], out: Path) -> str:
    """Array task i runs jobs[i]. The user's text appears only in quoted shell words, never in an #SBATCH line."""
    cases = ""
    for index, job in enumerate(jobs):
        log = shlex.quote(str(out.resolve() / job.name / LOG))
        cases += f"  {index}) log={log} command=({shlex.join(job.command(out))}) ;;\n"
    enter = f"cd {shlex.quote(str(Path.cwd()))} || exit\n"
    return f"{HEADER}{enter}case $SLURM_ARRAY_TASK_ID in\n{cases}esac\n{SUPERVISOR}"


def job_name(out: Path) -> str:
    return "sweep-" + hashlib.sha256(bytes(out.resolve())).hexdigest()[:8]


def call(command: list[str]) -> str:
    if not shutil.which(command[0]):
        raise SystemExit(f"error: --slurm needs {command[0]} on the PATH. Run this on a login node, or drop --slurm.")
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"error: {command[0]} failed: {result.stderr.strip()}")
    return result.stdout.strip()


def refuse_if_queued(out: Path) -> None:
    if queued := call(["squeue", "--me", "--noheader", "--format=%F", f"--name={job_name(out)}"]):
        job_id = queued.split()[0]
        raise SystemExit(f"error: {out} is still in the queue as job {job_id}. Wait for it, or `scancel {job_id}`.")


def array_limit() -> int:
    """The most tasks that the cluster allows in one array."""
    config = call(["scontrol", "show", "config"]) if shutil.which("scontrol") else ""
    limits = [int(limit) for limit in re.findall(r"(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", config)]
    return max(1, min(limits, default=SURE_ARRAY_SIZE))


def submit(jobs: list[Job], out: Path, workers: int | None, options: list[str]) -> str:
    """Submit the jobs in as many arrays as it takes, with at most `workers` running at a time. Return their ids."""
    size = array_limit() if len(jobs) > SURE_ARRAY_SIZE else len(jobs)
    folder = str(out.resolve()).replace("%", "%%")  # --output is a pattern, and one that cannot spell a backslash
    messages = "/dev/null" if "\\" in folder else f"{folder}/slurm-%A.log"
    ids: list[str] = []
    for first in range(0, len(jobs), size):
        part, script = jobs[first : first + size], out.resolve() / (f"sweep-{first}.sbatch" if first else SCRIPT)
        script.write_text(batch_script(part, out), encoding="utf-8")
        array = f"0-{len(part) - 1}" + (f"%{workers}" if workers else "")
        ours = [f"--job-name={job_name(out)}", f"--output={messages}", f"--array={array}"]
        if workers and ids:  # the limit is each array's, so they take turns
            ours.append(f"--dependency=afterany:{ids[-1].partition(';')[0]}")
        ids.append(call(["sbatch", "--parsable", *ours, *options, str(script)]))
    return ", ".join(ids)
