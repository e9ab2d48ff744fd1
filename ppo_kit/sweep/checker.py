"""The process that check.py starts: imports a script once, and prints `passed` for each case until one fails."""

import importlib.util
import json
import os
import sys
from pathlib import Path


def main(path: Path) -> None:
    cases = json.load(sys.stdin)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the script and its simulator print is no answer
    sys.argv = [path.name]  # for the usage line of its errors
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    script = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    for argv, build_env in cases:
        try:
            args = script.parse_args(argv)
            script.check_args(args)
            if build_env and hasattr(args, "check"):
                script.main([*argv, "--check"])
        except getattr(script, "UserError", ()) as error:
            sys.exit(f"error: {error}")
        except SystemExit as stop:
            if stop.code:
                raise
        print("passed", file=answers, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
