"""What the scripts can do without: speed, simulators, check-ups, video and export. It never changes what is learned.

A script says `kit.video`, and that module is imported only then. The kit imports no script: one that needs a script's
`Agent` or `play` is handed its `globals()`, so an edited copy serves as well. See script.py.
"""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.{name}")
