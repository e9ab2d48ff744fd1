"""Whole runs on a GPU, for cuda_check.py: each script and each example edit trains, resumes, evaluates and exports."""

import contextlib
import importlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmark.batched_task import SwingUp

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = ["ppo_continuous", "ppo_fast", "ppo_amp"]
PATCHES = {path.name.partition(".")[0]: path for path in sorted(ROOT.glob("examples/edits/*.patch"), reverse=True)}
RUNS = [*SCRIPTS, *sorted(PATCHES)]
FLAGS = "--num-envs 8 --num-steps 16 --num-minibatches 2 --update-epochs 2 --hidden-sizes 16 --eval-episodes 0".split()


class StyledSwingUp(SwingUp):
    """With what ppo_amp.py and the Lagrangian ask of an env, and short episodes."""

    dt, episode_steps = 0.02, 20
    mirror = dict.fromkeys(["amp", "state"], ([0, 1, 2, 3, 4], [-1, 1, -1, -1, -1])) | {"action": ([0], [-1])}

    def __init__(self, num_envs: int = 1, device: str | None = None) -> None:
        super().__init__(num_envs, device)
        self.single_observation_space = gym.spaces.Dict(self.keyed(self.single_observation_space))

    def keyed(self, obs: Any) -> dict[str, Any]:
        return {"amp": obs, "state": obs}

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = super().reset(**options)
        return self.keyed(obs), info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, rewards, terminated, truncated, info = super().step(actions)
        info |= dict(final_obs=self.keyed(info["final_obs"]), cost=obs[:, 0].abs(), log={"speed": obs[:, 3]})
        return self.keyed(obs), rewards, terminated, truncated, info


gym.register("StyledSwingUp-v0", vector_entry_point=f"{__name__}:StyledSwingUp")


def load_script(name: str, stack: contextlib.ExitStack) -> Any:
    """A script, or a copy in the working directory with that edit: of ppo_fast.py, if the patch is for it too."""
    if name in SCRIPTS:
        return importlib.import_module(name)
    patch = PATCHES[name].with_name(f"{name}.fast.patch")
    text = (patch if patch.exists() else PATCHES[name]).read_text()
    original = "ppo_fast.py" if "ppo_fast.py" in text.partition("\n---")[0] else "ppo_continuous.py"
    copy = shutil.copy(ROOT / original, f"with_{name}.py")
    subprocess.run(["patch", "--silent", copy], input=text, text=True, check=True)
    sys.path.insert(0, str(Path.cwd()))
    stack.callback(sys.path.remove, sys.path[0])
    stack.callback(sys.modules.pop, f"with_{name}", None)
    return importlib.import_module(f"with_{name}")


def require(holds: Any, problem: str) -> None:
    if not holds:
        raise RuntimeError(problem)


def run(name: str, device: str, export: bool = True) -> None:
    """Raises what went wrong, if anything does."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.ExitStack() as stack:
        script, flags = load_script(name, stack), [*FLAGS, "--cuda" if device == "cuda" else "--no-cuda"]
        if name != "discrete_actions":  # which brings its own env
            flags += ["--env-id", f"{__name__}:StyledSwingUp-v0", "--env-kwargs", json.dumps({"device": device})]
        if name == "ppo_amp":
            np.savez("clip.npz", fps=50, features=np.random.default_rng(0).normal(size=(50, 5)))
            flags += "--motions clip.npz --disc-hidden-sizes 16 --disc-replay-size 256 --mirror".split()
        script.main([*flags, "--run-dir", "run", "--total-timesteps", "256"])
        more = "--total-timesteps 512 --eval-episodes 2" + " --export policy.onnx" * export
        script.main(["--run-dir", "run", *more.split()])

        saved = torch.load("run/latest.pt", weights_only=True)
        require(saved["run"]["device"].startswith(device), f"it trained on {saved['run']['device']}")
        require(saved["global_step"] == 512 and saved["run"]["eval"]["episodes"] == 2, "it did not resume")
        require(all(x.is_cpu for x in tree_leaves(saved) if isinstance(x, Tensor)), "the checkpoint needs a GPU")
        script.main(["--checkpoint", "run/best.pt", "--evaluate", "--no-cuda"])  # which refuses other actions
        if export:
            compare_export("policy.onnx", *saved["run"]["example"])


def compare_export(path: str, obs: Tensor, actions: Tensor) -> None:
    from onnx.reference import ReferenceEvaluator

    policy = ReferenceEvaluator(path)
    shapes = {
        x.name: [size.dim_value or len(obs) for size in x.type.tensor_type.shape.dim] for x in policy.proto_.graph.input
    }
    inputs = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()} | {"obs": obs.numpy()}
    outputs: Any = policy.run(["actions"], inputs)
    require(np.allclose(outputs[0], actions.numpy(), atol=1e-3), "the export acts otherwise than the GPU did")
