"""A script that is copied alone is whole, and the packages do not lean on the scripts."""

import ast
import json
import re
import shutil
import signal
import sys
import tomllib
from pathlib import Path

import pytest
from harness import ROOT, assert_same, finish, saved, start, summary, wait_for

OURS = [
    "batched_mujoco",
    "ppo_kit",
    "amp_kit",
    "ppo_continuous",
    "ppo_fast",
    "ppo_amp",
]  # each may import those before it
WITHOUT_US = f"import sys; sys.modules.update(dict.fromkeys({OURS}))"


def alone(script, program):
    shutil.copy(script.path, "mine.py")
    shutil.copy(ROOT / "tests" / "probes.py", ".")
    return start(["-c", f"{WITHOUT_US}\nimport mine\n{program}"], path=".")


def test_a_copy_trains_stops_resumes_and_evaluates_and_learns_what_it_learns_with_the_kit(script):
    flags = dict(anneal_lr=False) | (dict(style_weight=0.5) if "motions" in script.flags else {})
    program = f"""
import json, pathlib
mine.main({script.argv(**flags)})
mine.main(["--run-dir", "run", "--total-timesteps", "128"])
mine.main(["--checkpoint", "run/latest.pt", "--evaluate"])
try:
    mine.main(["--checkpoint", "run/latest.pt", "--evaluate", "--export", "policy.onnx"])
except SystemExit as stop:
    print(stop)
mine.main({script.argv(run_dir="long", total_timesteps=10**9, save_interval=1)})
"""
    process = alone(script, program)
    wait_for(lambda: summary("long")["num_updates"], process)
    process.send_signal(signal.SIGTERM)
    output = finish(process, 143)
    assert "Resuming at step 96" in output and output.count(json.dumps(summary()["eval"])) == 2
    assert re.search("--export policy.onnx needs ppo_kit.*pip install", output)
    assert summary("long")["status"] == "interrupted" and summary()["args"]["exp_name"] == "mine"
    assert Path("run/mine.py").read_bytes() == script.path.read_bytes()

    script.train(**flags, run_dir="with")
    script.train(**flags, run_dir="with", total_timesteps=128)
    assert_same(saved()["agent"], saved("with/latest.pt")["agent"], 1e-6)
    assert script.load_policy("run/latest.pt")({"policy": [0.1, 0.2]}).shape == (2,)


def test_a_copy_of_the_fast_script_compiles_through_torch(fast, reference):
    """The graphs go to a back end that is quick to build them."""
    program = f"""
import functools, torch
graphs = []
torch.compile = functools.partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
mine.main({fast.argv(compile=True, run_dir="fast")})
assert {{sum(str(node.target).count("linear") for node in each.graph.nodes) for each in graphs}} >= {{2, 4}}
"""
    finish(alone(fast, program))
    reference.train()
    assert_same(saved("fast/latest.pt")["agent"], saved()["agent"], 1e-5)


def imports_of(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
    return {name.partition(".")[0] for name in names}


def test_a_script_s_header_names_what_it_imports(script):
    header = script.path.read_text().split("# ///")[1].removeprefix(" script")
    named = {re.match(r"\w+", each)[0] for each in tomllib.loads(header.replace("\n#", "\n"))["dependencies"]}
    assert imports_of(script.path) - sys.stdlib_module_names <= named


@pytest.mark.parametrize("package", OURS[:3])
def test_imports_run_one_way(package):
    for path in (ROOT / package).rglob("*.py"):
        assert not imports_of(path) & set(OURS[OURS.index(package) + 1 :]), path
