"""--export: the policy as one file, of ONNX or of TorchScript."""

import copy
import inspect
import io
import json
import logging
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from ppo_kit.errors import KitError
from ppo_kit.files import write_file

TORCHSCRIPT = ".pt", ".jit"
METADATA = "metadata.json"  # among TorchScript's extra files


def check_replaceable(path: Path) -> None:
    """TorchScript shares its suffix with checkpoints, and must never take the place of one."""
    is_checkpoint = bool(re.fullmatch(r"(latest|best|update_\d+)\.pt", path.name))
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            is_checkpoint |= not any(name.endswith(METADATA) for name in archive.namelist())
    if is_checkpoint:
        raise KitError(f"--export {path} is the name of a checkpoint. Give another, such as policy.pt.")


def write(agent: Any, path: str | Path, deployment: dict[str, Any]) -> None:
    """From raw actor observations to the env's actions. The metadata has their layout, and `deployment`.

    Each further argument of the agent's `forward`, such as `hidden`, is an input too, and `next_hidden` an output.
    """
    policy, sizes = copy.deepcopy(agent).cpu().eval().requires_grad_(False), agent.layout.groups["actor"]
    obs = torch.zeros(1 if deployment else 2, sum(sizes.values()))
    result = policy(obs)
    memory = tree_map(torch.zeros_like, result[1:]) if isinstance(result, tuple) else ()
    if memory and not all(map(torch.equal, tree_leaves(policy(obs, *memory)), tree_leaves(result))):
        raise KitError("--export: a policy's memory must start as zeros, since the file's user has to give it.")
    metadata = deployment | {"obs_layout": [{"key": key, "size": size} for key, size in sizes.items()]}
    convert = as_torchscript if Path(path).suffix in TORCHSCRIPT else as_onnx
    with warnings.catch_warnings(action="ignore"):
        write_file(Path(path), convert(policy, obs, memory, metadata))
    print(f"Exported: {path}")


def as_torchscript(policy: Any, obs: torch.Tensor, memory: tuple, metadata: dict[str, Any]) -> bytes:
    traced = torch.jit.freeze(torch.jit.trace(policy, (obs, *memory)), optimize_numerics=False)  # without the critic
    torch.jit.save(traced, buffer := io.BytesIO(), _extra_files={METADATA: json.dumps(metadata)})
    return buffer.getvalue()


def as_onnx(policy: Any, obs: torch.Tensor, memory: tuple, metadata: dict[str, Any]) -> bytes:
    """A batch of one stays fixed: a robot's controller may size its input by the file's, and fails at "any"."""
    names = []
    for name, part in zip(list(inspect.signature(policy.forward).parameters)[1:], memory, strict=False):
        names += [name] if isinstance(part, torch.Tensor) else [f"{name}_{i}" for i in range(len(tree_leaves(part)))]

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    program: Any = torch.onnx.export(
        policy,
        (obs, *memory),
        input_names=["obs", *names],
        output_names=["actions", *(f"next_{name}" for name in names)],
        dynamic_shapes=list(tree_map(lambda _: {0: "batch"}, (obs, *memory))) if len(obs) > 1 else None,
        dynamo=True,
        verbose=False,
    )
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    return program.model_proto.SerializeToString()
