"""Describes a module's public names, one line each, and says whether today's object still honours such a line.

A line is "value", "fields a b" for a NamedTuple, or "call a b= * c=" for whatever is called: = marks a default.
"""

import ast
import contextlib
import dataclasses
import functools
import inspect
import io
import os
import re
import runpy
import sys
from inspect import Parameter
from unittest import mock

PROTOCOLS = ("__call__", "__enter__", "__exit__")


def defined_in(module):
    """The public names that the module's own text binds, which leaves out what it imports."""
    names = list(getattr(module, "__all__", []))
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names += [x.id for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
    return [name for name in names if not name.startswith("_") and hasattr(module, name)]


def members(cls):
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    fields += getattr(cls, "_fields", [])
    names = [name for base in cls.__mro__ if base.__module__ == cls.__module__ for name in vars(base)]
    return [name for name in names if name not in fields and (name in PROTOCOLS or not name.startswith("_"))]


def parameters(function):
    words = []
    for p in inspect.signature(function).parameters.values():
        if p.kind in (Parameter.VAR_POSITIONAL, Parameter.KEYWORD_ONLY) and not {"*", "*args"} & set(words):
            words.append("*args" if p.kind == Parameter.VAR_POSITIONAL else "*")
        if p.kind == Parameter.VAR_KEYWORD:
            words.append("**kwargs")
        elif p.kind != Parameter.VAR_POSITIONAL:
            words.append(p.name + "=" * (p.default is not Parameter.empty))
    return words


def describe(thing):
    if inspect.isclass(thing) and hasattr(thing, "_fields"):
        return " ".join(["fields", *parameters(thing)])
    if inspect.isclass(thing) or inspect.isroutine(thing):
        with contextlib.suppress(ValueError):  # a built-in, such as an exception's constructor, has no signature
            return " ".join(["call", *parameters(thing)])
    return "value"


def describe_module(module):
    lines = {}
    for name in defined_in(module):
        lines[name] = describe(thing := getattr(module, name))
        if inspect.isclass(thing) and thing.__module__ == module.__name__:
            lines |= {f"{name}.{member}": describe(getattr(thing, member)) for member in members(thing)}
    return lines


def honours(now, released):
    """Whether every use of the released line works on today's."""
    (kind, *old), (kind_now, *new) = released.split(), now.split()
    if kind != "call":
        return kind == "value" or now == released
    by_position = next((i for i, word in enumerate(old) if word.startswith("*")), len(old))
    in_order = [word.rstrip("=") for word in new[:by_position]] == [word.rstrip("=") for word in old[:by_position]]
    kept = all(word in new or f"{word}=" in new for word in old if word != "*")
    added_are_optional = all(word in old or word.endswith("=") or word.startswith("*") for word in new)
    return kind_now != "value" and in_order and kept and added_are_optional


def broken_promises(module, lines):
    broken = []
    for name, released in lines.items():
        try:
            now = describe(functools.reduce(getattr, name.split("."), module))
        except AttributeError:
            broken.append(f"{name} is gone")
        else:
            if not honours(now, released):
                broken.append(f"{name} was `{released}` and is `{now}`")
    return broken


def flags_of(command, root):
    """The flags that `python COMMAND --help` lists, in the checkout at `root`."""
    program, *words = command.removeprefix("-m ").split()
    with (
        mock.patch.object(sys, "argv", [program, *words, "--help"]),
        mock.patch.dict(os.environ, COLUMNS="1000", NO_COLOR="1"),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_path(str(root / program / "__main__.py" if words else root / program), run_name="__main__")
    return sorted(set(re.findall(r"^[ │]+(--[a-z][\w-]*)", output.getvalue(), re.MULTILINE)))
