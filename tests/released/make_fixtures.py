"""Record what a release stores, for the tests beside this file to open with today's code.

    git worktree add ../release TAG_OR_COMMIT
    python tests/released/make_fixtures.py ../release NAME

Run it only on a release: a test that fails on today's code is mended in today's code. It writes tests/fixtures/NAME/:

    SCRIPT/run/           a run that was killed an update after its last checkpoint
    SCRIPT/outputs.json   that checkpoint's evaluation and actions, and the tags and summary keys of a whole run
    SCRIPT/weights.json   where the seeded runs of releases.py end; worth keeping while today's code is to reach them
    features.npz          the clip of those runs
    walk.npz              a short synthetic walk; walk_loaded.npz is what the trainer makes of it
    g1/, dog/             a described robot's run, and in score.json what `amp_kit score` said of it
    sweep/                a finished sweep, with the release's report

It calls a few of the release's functions by name, so it may need an edit for a new one.
"""

import contextlib
import importlib
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

TESTS = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(TESTS))

import releases  # noqa: E402
from harness import curves, saved  # noqa: E402

LEFT_OUT = shutil.ignore_patterns("*.py", ".lock", "log.txt", "*.png")


def write(path, groups):
    """JSON with one line for each entry of each group."""
    blocks = []
    for group, entries in groups.items():
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        blocks.append(f"{json.dumps(group)}: {{\n{lines}\n}}")
    path.write_text("{\n" + ",\n".join(blocks) + "\n}\n")


def record_motions(folder):
    import ppo_amp
    from amp_kit import synthetic_walk
    from amp_kit.clip import save_clip
    from amp_kit.humanoid import build_model

    np.savez("features.npz", fps=10, features=0.4 * np.sin(np.arange(20.0))[:, None])
    walk = synthetic_walk("Humanoid2D-v0")
    save_clip(Path("walk.npz"), build_model(True), walk["qpos"][:24], walk["fps"])
    args = ppo_amp.Args(motions=("walk.npz",))
    ppo_amp.add_amp_group(envs := ppo_amp.make_envs(args, 1), args)
    qpos = ppo_amp.load_motion("walk.npz", envs.env.model, envs.env.dt)
    np.savez("walk_loaded.npz", qpos=qpos, pairs=ppo_amp.Motions(envs, args).pairs.numpy())
    for path in Path().glob("*.npz"):
        shutil.copy(path, folder)


def record_script(name, release):
    script, folder, weights = importlib.import_module(name), release.folder / name, {}
    save_if_due = script.Run.save_if_due

    def save_and_copy(run):  # the copy is what a kill at this moment would leave
        save_if_due(run)
        if run.num_updates == releases.KILLED_AFTER and not folder.exists():
            shutil.copytree("run", folder / "run", ignore=LEFT_OUT)

    for case in releases.PLAIN:
        with mock.patch.object(script.Run, "save_if_due", save_and_copy):
            summary = script.train(script.Args(**release.flags(name, case)))
        weights[case] = releases.weights()
        if case == "adaptive":
            logged = {"tags": sorted(curves()), "summary": list(summary)}
        shutil.rmtree("run")

    release.bring(f"{name}/run", "run")
    actions = script.load_policy("run/latest.pt")({"policy": np.array(releases.OBSERVATIONS)}).tolist()
    write(
        folder / "outputs.json", {"checkpoint": {"eval": saved()["run"]["eval"], "actions": actions}, "logged": logged}
    )
    shutil.rmtree("run")
    rounded = {case: {key: np.round(x, 6).tolist() for key, x in each.items()} for case, each in weights.items()}
    write(folder / "weights.json", rounded)


def record_robot(robot, folder):
    import ppo_amp
    from amp_kit.__main__ import main as kit

    releases.set_up_robot(robot)
    ppo_amp.main(releases.ROBOTS[robot] + releases.ROBOT_FLAGS)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        kit(releases.ROBOT_SCORE)
    shutil.copytree("run", folder / robot / "run", ignore=shutil.ignore_patterns("*.py", ".lock", "best.pt"))
    (folder / robot / "score.json").write_text(printed.getvalue())
    shutil.rmtree("run")


def record_sweep(checkout, folder):
    shutil.copy(checkout / "ppo_continuous.py", ".")
    for tool, words in (("sweep.py", releases.SWEEP), ("report.py", ["sweep"])):
        command = [sys.executable, checkout / "benchmark" / tool, *words]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(TESTS)}, check=True)
    for path in Path("sweep").glob("*/summary.json"):  # the sweep gives each run an absolute --run-dir
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    shutil.copytree("sweep", folder / "sweep", ignore=LEFT_OUT)


def main(checkout, name):
    if not (checkout / "ppo_continuous.py").is_file():
        sys.exit(f"error: {checkout} is not a checkout of this project")
    sys.path.insert(0, str(checkout))
    release = releases.Release(name)
    release.folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        record_motions(release.folder)
        for script in releases.CASES:
            record_script(script, release)
        for robot in releases.ROBOTS:
            record_robot(robot, release.folder)
        record_sweep(checkout, release.folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2]) if len(sys.argv) == 3 else sys.exit(__doc__)
