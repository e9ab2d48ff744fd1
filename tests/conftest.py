"""One fixture runs a test over all three scripts. PPO_SCRIPTS=my_copy.py points the tests at an edited copy."""

import importlib.util
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT, Script
from hypothesis import settings

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "GLOO_SOCKET_IFNAME": "lo"}
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

PATHS = [Path(p).resolve() for p in os.environ.get("PPO_SCRIPTS", "").split(os.pathsep) if p]
PATHS = PATHS or [ROOT / name for name in ("ppo_continuous.py", "ppo_fast.py", "ppo_amp.py")]


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    """path -> Script."""
    clip = tmp_path_factory.mktemp("clip") / "still.npz"
    np.savez(clip, fps=10, features=np.zeros((10, 1)))

    def load(path):
        if path.stem not in sys.modules:
            spec = importlib.util.spec_from_file_location(path.stem, path)
            sys.modules[path.stem] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[path.stem])
        return Script(sys.modules[path.stem], clip)

    return load


@pytest.fixture(scope="session", params=PATHS, ids=lambda path: path.stem)
def script(request, load):
    return load(request.param)


@pytest.fixture(scope="session")
def reference(load):
    return load(ROOT / "ppo_continuous.py")


@pytest.fixture(scope="session")
def fast(load):
    return load(ROOT / "ppo_fast.py")


@pytest.fixture(scope="session")
def amp(load):
    return load(ROOT / "ppo_amp.py")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def edit(load, tmp_path, monkeypatch):
    """(script, names of patches or pairs of old and new text) -> an edited copy of it."""
    monkeypatch.syspath_prepend(tmp_path)  # a spawned worker imports the copy

    def edit(script, *changes):
        path = Path(shutil.copy(script.path, tmp_path / f"my_ppo_{uuid.uuid4().hex[:8]}.py"))
        for change in changes:
            if isinstance(change, str):
                twin = ROOT / "examples" / "edits" / f"{change}.fast.patch"
                patch = twin if twin.exists() and "num_workers" in script.flags else twin.with_name(f"{change}.patch")
                subprocess.run(["patch", "-s", "--fuzz=0", "--force", path], input=patch.read_bytes(), check=True)
            else:
                assert path.read_text().count(change[0]) == 1
                path.write_text(path.read_text().replace(*change))
        return load(path)

    return edit
