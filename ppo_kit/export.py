"""--export: the policy as one ONNX file."""

import copy
import inspect
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from ppo_kit.errors import KitError
from ppo_kit.files import write_file


def to_onnx(agent: Any, path: str | Path, deployment: dict[str, Any]) -> None:
    """From raw actor observations to the env's actions. The metadata has their layout, and `deployment`.

    Each further argument of the agent's `forward`, such as `hidden`, is an input too, and `next_hidden` an output.
    """
    policy, sizes = copy.deepcopy(agent).cpu().eval().requires_grad_(False), agent.layout.groups["actor"]
    obs = torch.zeros(2, sum(sizes.values()))
    result = policy(obs)
    memory = tree_map(torch.zeros_like, result[1:]) if isinstance(result, tuple) else ()
    if memory and not all(map(torch.equal, tree_leaves(policy(obs, *memory)), tree_leaves(result))):
        raise KitError("--export: a policy's memory must start as zeros, since the file's user has to give it.")
    names = []
    for name, part in zip(list(inspect.signature(policy.forward).parameters)[1:], memory, strict=False):
        names += [name] if isinstance(part, torch.Tensor) else [f"{name}_{i}" for i in range(len(tree_leaves(part)))]

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            policy,
            (obs, *memory),
            input_names=["obs", *names],
            output_names=["actions", *(f"next_{name}" for name in names)],
            dynamic_shapes=list(tree_map(lambda _: {0: "batch"}, (obs, *memory))),
            dynamo=True,
            verbose=False,
        )
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    metadata = deployment | {"obs_layout": [{"key": key, "size": size} for key, size in sizes.items()]}
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    write_file(Path(path), program.model_proto.SerializeToString())
    print(f"Exported: {path}")
