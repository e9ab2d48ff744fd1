"""Writes motion files: an npz without pickle of `fps`, `qpos` (T, nq) and `joint_names`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from amp_kit.models import robot_root
from ppo_kit.errors import KitError


def joint_names(model: mujoco.MjModel) -> list[str]:
    return [model.joint(joint).name for joint in range(model.njnt)]


def robot_joints(model: mujoco.MjModel) -> list[int]:
    """The robot's joints, without those of other things in the scene."""
    return np.flatnonzero(model.body_rootid[model.jnt_bodyid] == model.body_rootid[robot_root(model)]).tolist()


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A scratch path to write to, which replaces `path` only if the block succeeds."""
    scratch = path.parent / f".{path.stem}.{os.getpid()}{path.suffix}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch.touch()
        yield scratch
        scratch.replace(path)
    except OSError as error:
        raise KitError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            scratch.unlink()


def save_clip(path: Path, model: mujoco.MjModel, qpos: np.ndarray, fps: float, **more: Any) -> None:
    """Writes a whole file or none. The names are left out for a model whose joints they would not tell apart."""
    names = joint_names(model)
    with atomic(path) as scratch, scratch.open("wb") as file:
        if len(set(names)) == len(names):
            np.savez(file, fps=fps, qpos=qpos, joint_names=names, **more)
        else:
            np.savez(file, fps=fps, qpos=qpos, **more)
