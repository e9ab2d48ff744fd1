"""A training script, as the kit sees it."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

from ppo_kit.errors import KitError


class Script:
    """The top-level names of a script, looked up when they are used.

    The kit knows the signatures of `make_envs`, `own_envs`, `play`, `collect_rollout` and the checkpoints' functions,
    and the methods of `Run`. It does not know what an agent computes, nor which further fields a rollout has.
    """

    def __init__(self, names: dict[str, Any]) -> None:
        self.names = names

    def __getattr__(self, name: str) -> Any:
        return self.names[name]


def import_script(path: str | Path) -> Any:
    """Run the top level of a file that the user has named, such as an edited copy of a script."""
    path = Path(path).resolve()
    if not path.is_file() or not (spec := importlib.util.spec_from_file_location(path.stem, path)) or not spec.loader:
        raise KitError(f"--script {path} is no Python file.")
    sys.path.insert(0, str(path.parent))
    script = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    return script
