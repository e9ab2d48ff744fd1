"""Record what a release does, in tests/fixtures/released/, for the tests beside this file to hold today's code to.

    git worktree add ../release 6cf99cf
    python tests/released/make_fixtures.py ../release

Run it only on a release: a test that fails on today's code is mended in today's code. It replaces the whole folder:

    interface.json        each module's public names (see released_interface.py)
    commands.json         the flags of the tools
    SCRIPT/run/           a run that was killed an update after its last checkpoint
    SCRIPT/outputs.json   that checkpoint's evaluation and actions; the script's flags, tags and summary keys
    SCRIPT/weights.json   where the seeded runs of released_cases.py end, and where run/ ends when it is resumed
    features.npz          the clip of those runs
    walk.npz              a short synthetic walk; walk_loaded.npz is what the trainer makes of it
    sweep/                a finished sweep, with the release's report
"""

import contextlib
import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import typing
from pathlib import Path
from unittest import mock

import numpy as np
import released_cases as cases
import torch
from released_cases import CASES, FIXTURES
from released_interface import describe_module, flags_of

TESTS = Path(__file__).resolve().parents[1]
COMMANDS = [f"-m amp_kit {name}" for name in ("convert", "preview", "score", "record")] + [
    f"benchmark/{name}.py" for name in ("sweep", "report", "throughput", "time_to_policy", "cuda_check", "retargeting")
]
LEFT_OUT = shutil.ignore_patterns("*.py", ".lock", "log.txt", "*.png")


def write(name, groups):
    """JSON with one line for each entry of each group."""
    blocks = []
    for group, entries in groups.items():
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        blocks.append(f"{json.dumps(group)}: {{\n{lines}\n}}")
    (FIXTURES / f"{name}.json").write_text("{\n" + ",\n".join(blocks) + "\n}\n")


def record_interface(release):
    paths = [path for package in ("amp_kit", "benchmark") for path in sorted((release / package).rglob("*.py"))]
    names = [".".join(path.relative_to(release).with_suffix("").parts).removesuffix(".__init__") for path in paths]
    need_peers = ("benchmark.peers.run_", "benchmark.peers.__main__")
    modules = [importlib.import_module(name) for name in [*CASES, *names] if not name.startswith(need_peers)]
    assert all(Path(module.__file__).is_relative_to(release) for module in modules)
    write("interface", {module.__name__: describe_module(module) for module in modules})
    write("commands", {"flags": {command: flags_of(command, release) for command in COMMANDS}})


def record_motions():
    import ppo_amp
    from amp_kit import synthetic_walk
    from amp_kit.clip import save_clip
    from amp_kit.humanoid import build_model

    np.savez("features.npz", fps=10, features=0.4 * np.sin(np.arange(20.0))[:, None])
    walk = synthetic_walk("Humanoid2D-v0")
    save_clip(Path("walk.npz"), build_model(True), walk["qpos"][:24], walk["fps"])
    np.savez("walk_loaded.npz", **cases.walk_as_trained_on(ppo_amp))
    for path in Path().glob("*.npz"):
        shutil.copy(path, FIXTURES)


def record_script(name):
    from harness import curves

    script, weights, tags = importlib.import_module(name), {}, {}
    record = script.Run.record

    def record_and_copy(run, metrics):  # the copy is what a kill at this moment would leave
        record(run, metrics)
        if run.num_updates == cases.KILLED_AFTER:
            shutil.copytree("run", FIXTURES / name / "run", ignore=LEFT_OUT)

    for case, flags in CASES[name].items():
        with mock.patch.object(script.Run, "record", record_and_copy if case == "adaptive" else record):
            summary = script.train(script.Args(**flags))
        weights[case], tags[case] = cases.weights(), sorted(curves())
        shutil.rmtree("run")

    cases.bring(f"{name}/run", "run")
    checkpoint = script.load_checkpoint("run/latest.pt")
    args = script.Args(**checkpoint["args"])
    with script.own_envs(args, 1) as envs:
        agent = script.Agent(envs.layout, envs.action_space, args)
    agent.load_state_dict(checkpoint["agent"])
    hints = typing.get_type_hints(script.Args).items()
    outputs = {
        "checkpoint": {"eval": checkpoint["run"]["eval"], "actions": agent(torch.tensor(cases.OBSERVATIONS)).tolist()},
        "choices": {flag: typing.get_args(x) for flag, x in hints if typing.get_origin(x) is typing.Literal},
        "logged": {"tags": tags["adaptive"], "summary": list(summary)},
    }
    script.main(cases.command_line(cases.resumed(name)))
    weights["resumed"], rates = cases.weights(), [rate for _, rate in curves()["charts/learning_rate"]]
    assert rates[cases.SAVED_AT] < rates[cases.SAVED_AT - 1], "a stop before the checkpoint must lower the next rate"
    shutil.rmtree("run")
    write(f"{name}/outputs", outputs)
    rounded = {case: {key: np.round(x, 6).tolist() for key, x in each.items()} for case, each in weights.items()}
    write(f"{name}/weights", rounded)


def record_sweep(release):
    shutil.copy(release / "ppo_continuous.py", ".")
    for tool, words in (("sweep.py", cases.SWEEP), ("report.py", ["sweep"])):
        command = [sys.executable, release / "benchmark" / tool, *words]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(TESTS)}, check=True)
    for path in Path("sweep").glob("*/summary.json"):  # the sweep gives each run an absolute --run-dir
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    shutil.copytree("sweep", FIXTURES / "sweep", ignore=LEFT_OUT)


def main(release):
    if not (release / "ppo_continuous.py").is_file():
        sys.exit(f"error: {release} is not a checkout of this project")
    sys.path[:0] = [str(release), str(TESTS)]
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        record_interface(release)
        record_motions()
        for name in CASES:
            record_script(name)
        record_sweep(release)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve()) if len(sys.argv) == 2 else sys.exit(__doc__)
