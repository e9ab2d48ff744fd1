"""Compiled libraries, kept on disk between runs."""

import contextlib
import ctypes
import hashlib
import os
import platform
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import torch

from ppo_kit.files import write_file
from ppo_kit.streams import note


def compiler() -> str:
    return os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")


def is_installed() -> bool:
    if not (found := bool(shutil.which(compiler()))):
        warnings.warn("--compile is off, as there is no C++ compiler (install g++, or set CXX).", stacklevel=1)
    return found


def cpu_features() -> Any:
    if hasattr(torch.cpu, "get_capabilities"):
        return torch.cpu.get_capabilities()
    return {"host": platform.node()}  # an older torch cannot tell


def load(key: Any, name: str, build: Callable[[str], Path]) -> ctypes.CDLL:
    """Open the library for `key`. It is built if it is missing, damaged or of a system that this one cannot load."""
    digest = hashlib.sha256(repr((key, compiler(), cpu_features())).encode()).hexdigest()
    library = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ppo_fast", f"{digest[:32]}.so")
    seal = library.with_suffix(".sum")

    def checksum() -> bytes:
        return hashlib.sha256(library.read_bytes()).digest()

    with filelock.FileLock(library.with_suffix(".lock")):  # of the runs of a sweep, one compiles and the rest wait
        if (
            seal.exists() and library.exists() and seal.read_bytes() == checksum()
        ):  # loading a damaged one would kill the process
            with contextlib.suppress(OSError):
                return ctypes.PyDLL(str(library))
        note(f"Compiling {name}, once (--no-compile skips it)")
        with tempfile.TemporaryDirectory() as folder:
            write_file(library, build(folder).read_bytes())
        write_file(seal, checksum())
        return ctypes.PyDLL(str(library))
