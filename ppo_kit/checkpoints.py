"""Says what is wrong with a checkpoint that cannot be used."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ppo_kit.errors import KitError

MAX_BYTES = 2**33


def load(path: Path, version: int) -> dict[str, Any]:
    """Plain data only: nothing in the file can run."""
    foreign = "is not a checkpoint of these scripts. Use a run's latest.pt or best.pt."
    damaged = "is cut off or damaged. Copy it again, or put a copy of that run's best.pt in its place."
    problem = foreign
    try:  # at each step, `problem` is what it would mean if that step failed
        with open(path, "rb") as file:
            problem = damaged if file.read(2) in (b"PK", b"P", b"", b"\0\0") else foreign
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                problem = f"holds more than the {MAX_BYTES >> 30} GB that a checkpoint may."
            elif not archive.testzip():  # torch.load does not look at the checksums
                problem = foreign
                saved = torch.load(path, map_location="cpu", weights_only=True)
                if saved["format_version"] > version:
                    problem = f"has the newer format {saved['format_version']}. This script reads up to {version}."
                elif {"args", "agent", "run"} <= saved.keys():
                    return saved
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise KitError(f"Cannot read the checkpoint {path}: {error.strerror}. Name a run's .pt file.") from None
    except Exception:
        pass
    raise KitError(f"{path} {problem}")


def spaces_of(agent: Any) -> dict[str, Any]:
    sizes = {f"{group} observations": agent.layout.groups[group] for group in ("actor", "critic")}
    return sizes | {"actions": agent.action_space.shape}


def check_fit(saved: dict[str, Any], parts: dict[str, Any], path: Path) -> None:
    """Whether it is for this env's spaces and this script's agent. Without the kit, no spaces are saved."""
    for name, size in spaces_of(parts["agent"]).items():
        if (before := saved.get("spaces", {}).get(name, size)) != size:
            raise KitError(f"{path} is for {name} of size {before}, but the env has {size}.")
    ours, theirs = (
        {(name, x.shape) for name, x in state.items()} for state in (parts["agent"].state_dict(), saved["agent"])
    )
    if ours != theirs:
        copy = path.parent / saved["run"].get("script", "*.py")
        raise KitError(
            f"The agent in {path} does not fit this script's, as in {min(ours ^ theirs)[0]}. "
            f"If the script was edited, use the run's own copy: {copy}"
        )


def check_finite(state: dict[str, Any], names: list[str]) -> None:
    for name in names:
        if not all(x.isfinite().all() for x in tree_leaves(state[name]) if isinstance(x, torch.Tensor)):
            raise KitError(f"The {name} holds a NaN or an infinity, so the checkpoints are left as they were.")
