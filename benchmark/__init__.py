"""Timings of our scripts and of other PPO trainers. The sweep and the report are in `ppo_sweep`."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_loader
from types import ModuleType

_ALIASES = {
    f"benchmark.{name}": f"ppo_sweep.{name}"
    for name in ("cores", "curves", "events", "intervals", "manifest", "runs", "slurm", "tables")
}


class _AliasImporter:
    """Imports each alias when it is asked for, so that a timed process does not load matplotlib and SciPy."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return spec_from_loader(name, self) if name in _ALIASES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_ALIASES[module.__name__])


sys.meta_path.append(_AliasImporter())  # type: ignore[arg-type]
