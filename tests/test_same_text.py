"""The plumbing is one block with the same text in all three scripts, and so is every other name that they share.

`python tests/test_same_text.py --fix` copies the reference's text into the other two.
"""

import ast
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
EVERYWHERE = {"Args": "its own flags", "train": "its own loop"}
EXCEPTIONS = {
    "ppo_fast.py": EVERYWHERE
    | {
        "make_envs": "other simulators",
        "moments": "averaged over ranks",
        "update": "the step is one compiled graph",
    },
    "ppo_amp.py": EVERYWHERE | {"update": "--smooth-coef and --mirror add to the loss"},
}
PLUMBING = re.compile(r"^# -+ Plumbing: flags.*^Agent.act = .*?\n", re.MULTILINE | re.DOTALL)


def definitions(source):
    """Top-level name -> its source, with decorators and any trailing comment."""
    lines, found = source.splitlines(keepends=True), {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            key = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else node.name
            found[key] = "".join(lines[first - 1 : node.end_lineno])
    return found


def text(name="ppo_continuous.py"):
    return (ROOT / name).read_text()


@pytest.mark.parametrize("name", EXCEPTIONS)
def test_shared_definitions_are_identical_and_the_exceptions_are_real(name):
    theirs = definitions(text(name))
    differing = {key for key, source in definitions(text()).items() if theirs.get(key) != source}
    assert differing == set(EXCEPTIONS[name]), "python tests/test_same_text.py --fix copies from the reference"
    assert PLUMBING.search(text(name))[0] == PLUMBING.search(text())[0]


def test_the_fast_script_has_the_reference_s_flags_with_the_same_defaults(reference, fast, amp):
    flags = vars(reference.Args(exp_name=""))
    assert flags.items() <= vars(fast.Args(exp_name="")).items()
    assert flags.keys() <= vars(amp.Args()).keys()


@pytest.mark.parametrize("name", ["ppo_continuous.py", *EXCEPTIONS])
def test_the_algorithm_comes_first_and_the_plumbing_assumes_nothing_of_it(name):
    top, _ = text(name).split("= THE FOLD =")
    names = list(definitions(top))
    assert names[:2] == ["Args", "train"]
    assert {"Agent", "collect_rollout", "compute_gae", "ppo_loss", "update", "set_learning_rates"} <= set(names)
    assert not re.search(r"log_std|gaussian|ppo_\w+\.py", PLUMBING.search(text(name))[0], re.IGNORECASE)


def fix():
    for name, exceptions in EXCEPTIONS.items():
        source = text(name).replace(PLUMBING.search(text(name))[0], PLUMBING.search(text())[0])
        theirs, previous = definitions(source), ""
        for key, ours in definitions(text()).items():
            if key not in theirs:
                source = source.replace(previous, f"{previous}\n\n{ours}", 1)
            elif key not in exceptions:
                source = source.replace(theirs[key], ours, 1)
            previous = theirs[key] if key in exceptions else ours
        (ROOT / name).write_text(source)


if __name__ == "__main__":
    fix() if sys.argv[1:] == ["--fix"] else sys.exit(__doc__)
