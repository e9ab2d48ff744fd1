"""Programs and commands that were written against the release still find what they name."""

import importlib

import pytest
from harness import ROOT, curves, saved
from released_cases import CASES, FIXTURES, bring, command_line, name_of, recorded
from released_interface import broken_promises, describe, flags_of, honours

INTERFACE, COMMANDS = recorded("interface"), recorded("commands")["flags"]


def test_a_script_keeps_its_names_and_signatures(script):
    assert broken_promises(script.module, INTERFACE[name_of(script)]) == []


@pytest.mark.parametrize("name", [name for name in INTERFACE if name not in CASES])
def test_a_module_keeps_its_names_and_signatures(name):
    assert broken_promises(importlib.import_module(name), INTERFACE[name]) == []


def test_every_flag_of_a_script_parses_with_each_of_its_choices(script):
    name = name_of(script)
    flags = saved(FIXTURES / name / "run" / "latest.pt")["args"]
    choices = recorded(f"{name}/outputs")["choices"]
    choices |= {flag: [False, True] for flag, value in flags.items() if isinstance(value, bool)}
    for i in range(max(map(len, choices.values()))):
        flags |= {flag: values[i % len(values)] for flag, values in choices.items()}
        args = script.parse_args(command_line(flags))
        assert {flag: getattr(args, flag) for flag in flags} == flags


@pytest.mark.parametrize("command", COMMANDS)
def test_a_tool_keeps_its_flags(command):
    assert set(COMMANDS[command]) <= set(flags_of(command, ROOT))


def test_a_run_logs_every_tag_and_summary_key(script):
    name = name_of(script)
    bring("features.npz")
    summary = script.module.train(script.Args(**CASES[name]["adaptive"]))
    logged = recorded(f"{name}/outputs")["logged"]
    assert set(logged["tags"]) <= set(curves())
    assert set(logged["summary"]) <= set(summary)


@pytest.mark.parametrize(
    "function, fits",
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a=0, b=1, d=3, *, c=2, e=4: None, True),
        (lambda a, b=1, c=2: None, True),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda x, b=1, *, c=2: None, False),
        (lambda a, b, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=1: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
        (None, False),
    ],
)
def test_only_a_signature_that_takes_every_old_call_passes(function, fits):
    assert honours(describe(function), describe(lambda a, b=1, *, c=2: None)) == fits
