"""Two things that MuJoCo's C library can do and its Python bindings cannot, reached through ctypes."""

import ctypes
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from mujoco.batch import Batch


def stop_profiler() -> None:
    """Stop every stage of every step in this process from reading the clock, which only fills `MjData.timer`.

    `mujoco.set_mjcb_time(None)` starts it again. A clock of the user's own is left alone.
    """
    import mujoco

    if mujoco.get_mjcb_time() is None:
        ctypes.c_void_p.in_dll(_library(), "mjcb_time").value = None


class ContactForces:
    """Computes `cfrc_ext`, which a step leaves out, for each copy of a persistent batch.

    The bindings offer only a copy of each MjData, which costs a tenth as much as Ant's physics. A force sensor would
    not do either: it sees the first stage of an RK4 step, and Gymnasium sees the last.
    """

    def __init__(self, batch: "Batch") -> None:
        import mujoco

        self._batch, self._forces = batch, batch.bind("cfrc_ext")
        self._compute = _library().mj_rnePostConstraint
        self._model = ctypes.c_void_p(batch.model._address)

        # A callback is told the address of each copy's MjData, which stays put for as long as the batch lives.
        self._copies: list[ctypes.c_void_p] = []
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
        callback = signature(lambda model, data: self._copies.append(ctypes.c_void_p(data)))
        previous = mujoco.get_mjcb_control()
        mujoco.set_mjcb_control(callback)
        try:
            batch.forward()
        finally:
            mujoco.set_mjcb_control(previous)
        if len(self._copies) != batch.nsim:
            raise RuntimeError(
                "cfrc_ext needs actuation enabled, and no other thread simulating while the env is made."
            )

    def measure(self) -> np.ndarray:
        """The forces of the last step, (N, nbody, 6)."""
        for data in self._copies:
            self._compute(self._model, data)
        self._batch.forward(stage=0)  # computes no stage, and copies the bound fields out
        return self._forces


def _library() -> ctypes.CDLL:
    """The MuJoCo that the bindings have loaded. Outside Windows, it is found through a module that links to it."""
    import mujoco._functions

    linked = Path(mujoco._functions.__file__)
    return ctypes.CDLL(str(linked.with_name("mujoco.dll") if sys.platform == "win32" else linked))
