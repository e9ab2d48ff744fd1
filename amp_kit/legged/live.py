"""A task's `data`: any of MjData's arrays for all copies, which is kept up to date from its first use."""

from types import SimpleNamespace
from typing import Any

import mujoco
import mujoco.batch
import numpy as np

from ppo_kit.errors import KitError

UNCOMPUTED = "cacc", "cfrc_ext", "cfrc_int", "energy", "qfrc_inverse", "subtree_angmom", "subtree_linvel"


class LiveData(SimpleNamespace):
    def __init__(self, batch: Any, **fields: np.ndarray) -> None:
        super().__init__(_batch=batch, **fields)

    def __getattr__(self, name: str) -> np.ndarray:
        if name.startswith("_") or not hasattr(mujoco.MjData, name):
            raise AttributeError(f"MjData has no field {name!r}")
        if name in UNCOMPUTED or name not in mujoco.batch.DATA_FIELDS:
            raise KitError(
                f"data.{name} is not computed for a batch of robots. The task has `touching` and `foot_forces`, and "
                "a wrapper around the single env has all of MjData"
            )
        setattr(self, name, field := self._batch.bind(name))
        self._batch.forward()  # or it would hold zeros until the next step
        return field
