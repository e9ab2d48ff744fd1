"""A top-level name that two scripts share has the same text in both.

`python tests/test_same_text.py --fix` copies the reference's text into the other two.
"""

import ast
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
EVERYWHERE = {
    "Args": "its own flags",
    "RUN_FLAGS": "some of which a resumed run cannot change",
    "train": "its own loop",
}
EXCEPTIONS = {
    "ppo_fast.py": EVERYWHERE
    | {
        "make_envs": "other simulators",
        "moments": "averaged over ranks",
        "scaled_step": "not needed: FlatAdam has a rate for each weight",
        "update": "the step is one compiled graph",
    },
    "ppo_amp.py": EVERYWHERE | {"NETWORK_FLAGS": "the discriminator is a network too"},
}


def definitions(name):
    """Top-level name -> its source, with decorators and any trailing comment."""
    source, found = (ROOT / name).read_text(), {}
    lines = source.splitlines(keepends=True)
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            key = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else node.name
            found[key] = "".join(lines[first - 1 : node.end_lineno])
    return found


@pytest.mark.parametrize("name", EXCEPTIONS)
def test_shared_definitions_are_identical_and_the_exceptions_are_real(name):
    theirs = definitions(name)
    differing = {key for key, text in definitions("ppo_continuous.py").items() if theirs.get(key) != text}
    assert differing == set(EXCEPTIONS[name]), "python tests/test_same_text.py --fix copies from the reference"


def test_the_fast_script_has_the_reference_s_flags_with_the_same_defaults(reference, fast, amp):
    flags = vars(reference.Args(exp_name=""))
    assert flags.items() <= vars(fast.Args(exp_name="")).items()
    assert flags.keys() <= vars(amp.Args()).keys()


def fix():
    for name, exceptions in EXCEPTIONS.items():
        source, theirs, previous = (ROOT / name).read_text(), definitions(name), ""
        for key, text in definitions("ppo_continuous.py").items():
            if key in exceptions.keys() - theirs.keys():
                continue
            if key not in theirs:
                source = source.replace(previous, f"{previous}\n\n{text}", 1)
            elif key not in exceptions:
                source = source.replace(theirs[key], text, 1)
            previous = theirs[key] if key in exceptions else text
        (ROOT / name).write_text(source)


if __name__ == "__main__":
    fix() if sys.argv[1:] == ["--fix"] else sys.exit(__doc__)
