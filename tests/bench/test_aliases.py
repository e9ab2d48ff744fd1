import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", "cores curves events intervals manifest runs slurm tables".split())
def test_a_module_is_the_same_under_both_paths(name):
    assert import_module(f"benchmark.{name}") is import_module(f"ppo_sweep.{name}")


@pytest.mark.parametrize("command", [["benchmark/sweep.py"], ["-m", "benchmark.report"]])
def test_the_commands_run_from_a_checkout(command):
    assert b"--out" in subprocess.check_output([sys.executable, *command, "--help"], cwd=ROOT)
