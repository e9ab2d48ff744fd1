"""The command line: other spellings of flags, --help in groups, and the flags of a task or an unsaved run."""

import argparse
import ast
import contextlib
import dataclasses
import inspect
import itertools
import json
import math
import re
import sys
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ppo_kit import registry
from ppo_kit.errors import KitError
from ppo_kit.upgrade import upgrade

IN_THE_RUN = "RUN/policy.onnx"  # what --export means by itself


def read(kind: type, argv: Sequence[str] | None) -> list[str]:
    """The words for tyro to parse into the dataclass `kind`."""
    argv = sys.argv[1:] if argv is None else argv
    if {"-h", "--help"} & set(argv):
        with contextlib.suppress(OSError, TypeError):  # without the source, tyro gives its own
            print(grouped_help(kind))
            sys.exit()
    return list(respell(kind, argv))


def respell(kind: type, argv: Sequence[str]) -> Iterator[str]:
    """Flags as W&B's agent and people write them (--norm_adv=False, [256, 256], 1e6), in tyro's spelling."""
    types = {field.name: str(field.type) for field in dataclasses.fields(kind)}
    starts = [i for i, word in enumerate(argv) if i == 0 or word.startswith("--")]
    for words in (argv[start:end] for start, end in itertools.pairwise([*starts, len(argv)])):
        option, text = re.split("[= ]", " ".join(words) + " ", maxsplit=1)
        name, text = option[2:].replace("-", "_"), text.strip()
        if words == ["--export"]:
            words = ["--export", IN_THE_RUN]
        with contextlib.suppress(KeyError, ValueError, SyntaxError, TypeError):  # then tyro has the last word
            wanted, value = types[name], ast.literal_eval(text.title() if text.isalpha() else text)
            if "bool" in wanted and value in (True, False):
                words = [option if value else f"--no-{option[2:]}"]
            elif "tuple" in wanted and isinstance(value, list | tuple):
                words = [option, *map(str, value)]
            elif "int" in wanted and isinstance(value, float) and value.is_integer():
                words = [option, str(int(value))]
            elif "None" in wanted and "str" not in wanted and value is None:
                words = [option, "None"]
            elif name in ("env_kwargs", "env_wrappers") and not is_json(text):
                words = [option, json.dumps(value)]
        yield from words


def is_json(text: str) -> bool:
    with contextlib.suppress(ValueError):
        return isinstance(json.loads(text), dict)
    return False


def grouped_help(kind: type) -> str:
    """A comment on a line of its own heads a group, and one after a field is its help."""
    parser = argparse.ArgumentParser(usage="%(prog)s [FLAGS]", description=kind.__doc__, add_help=False)
    group, fields = parser.add_argument_group("Flags"), {field.name: field for field in dataclasses.fields(kind)}
    for line in inspect.getsource(kind).splitlines():
        if heading := re.fullmatch(r"    # (.*)", line):
            group = parser.add_argument_group(heading[1])
        elif (found := re.fullmatch(r"    (\w+): .*?(?:  # (.*))?", line)) and found[1] in fields:
            field, name = fields[found[1]], found[1].replace("_", "-")
            default = " ".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
            if field.type is bool:
                default, options = ["off", "on"][bool(default)], dict(action=argparse.BooleanOptionalAction)
            else:
                options = dict(metavar=placeholder(field.type))  # type: ignore[dict-item]
            text = f"{found[2] or ''} (default: {'none' if default == '' else default})"
            group.add_argument(f"--{name}", help=text.replace("%", "%%"), **options)  # type: ignore[arg-type]
    return parser.format_help()


def placeholder(kind: Any) -> str:
    first, *_ = parts = typing.get_args(kind) or [kind]
    if typing.get_origin(kind) is typing.Literal:
        return "{" + ",".join(parts) + "}"
    return getattr(first, "__name__", "value").upper() + "..." * (typing.get_origin(kind) is tuple)


def read_summary(folder: str | Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
        return upgrade(json.loads(Path(folder, "summary.json").read_bytes()))
    return {}


def of_unsaved_run(args: Any) -> dict[str, Any]:
    """The flags of a run in --run-dir that has no checkpoint, as they were before JSON dropped tuples and infinity."""
    summary = read_summary(args.run_dir) if args.run_dir and not args.evaluate else {}
    floats = [field.name for field in dataclasses.fields(args) if field.type is float]
    return {
        name: tuple(x) if isinstance(x, list) else math.inf if x is None and name in floats else x
        for name, x in (summary["args"] if summary.get("status", "failed") != "failed" else {}).items()
    }


def of_task(args: Any) -> dict[str, Any]:
    """The flags that module:Env-v0 carries, as `TASK_FLAGS["Env-v0"]` in that module, and this script has."""
    module, _, name = args.env_id.rpartition(":")
    try:
        tasks = getattr(registry.import_named(module, "--env-id"), "TASK_FLAGS", {}) if module else {}
    except KitError:  # it is reported where the env is made
        return {}
    return {flag: value for flag, value in tasks.get(name, {}).items() if flag in vars(args)}


def without_checkpoint(args: Any) -> dict[str, Any]:
    """The defaults where no checkpoint gives them."""
    return of_unsaved_run(args) or of_task(args)


def export_path(args: Any, folder: Path) -> Path:
    return folder / Path(IN_THE_RUN).name if args.export == IN_THE_RUN else Path(args.export)
