"""Writing a file whole or not at all."""

import os
from pathlib import Path

from ppo_kit.errors import KitError


def write_file(path: Path, data: bytes) -> None:
    """Whenever the process dies or the disk fills, `path` is the old file or the new one, whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise KitError(f"Cannot write {path}: {error.strerror}. What was saved before is intact.") from None


def check_writable(path: Path) -> None:
    """Find out, without leaving anything there, whether `path` can be made."""
    folder = next(each for each in path.absolute().parents if each.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise KitError(f"Cannot write {path}: {folder} is no folder that you may write to.")
