"""What the three scripts share has the same text in each.

`python tests/scripts/test_same_text.py --fix` copies the reference's text into the other two.
"""

import ast
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
EVERYWHERE = {"Args": "its own flags", "KIT_FLAGS": "likewise", "train": "its own loop", "update": "compiled steps"}
EXCEPTIONS = {
    "ppo_fast.py": EVERYWHERE | {"RUN_FLAGS": "its simulator", "RunningNorm.merge": "averaged over ranks"},
    "ppo_amp.py": EVERYWHERE | {"Run.take_snapshot": "it does not copy the replay buffer"},
}


def definitions(source):
    """Top-level name -> its source, with decorators and any trailing comment. Some classes' methods count singly."""
    lines, found = source.splitlines(keepends=True), {}

    def add(nodes, prefix=""):
        for node in nodes:
            if getattr(node, "name", "") in ("RunningNorm", "Run"):
                add(node.body, f"{node.name}.")
            elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign):
                first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
                key = getattr(node, "name", None) or ast.unparse(getattr(node, "target", None) or node.targets[0])
                found[prefix + key] = "".join(lines[first - 1 : node.end_lineno])

    add(ast.parse(source).body)
    return found


def text(name="ppo_continuous.py"):
    return (ROOT / name).read_text()


@pytest.mark.parametrize("name", EXCEPTIONS)
def test_shared_definitions_are_identical_and_in_order_and_the_exceptions_are_real(name):
    ours, theirs = definitions(text()), definitions(text(name))
    differing = {key for key, source in ours.items() if theirs.get(key) != source}
    assert differing == set(EXCEPTIONS[name]), "python tests/scripts/test_same_text.py --fix copies from the reference"
    assert [key for key in theirs if key in ours] == list(ours)


def test_the_fast_script_has_the_reference_s_flags_with_the_same_defaults(reference, fast, amp):
    flags = vars(reference.Args(exp_name=""))
    assert flags.items() <= vars(fast.Args(exp_name="")).items()
    assert flags.keys() <= vars(amp.Args()).keys()


def test_the_two_compiled_scripts_take_a_step_alike():
    assert definitions(text("ppo_amp.py"))["take_step"] == definitions(text("ppo_fast.py"))["take_step"]


def fix():
    for name, exceptions in EXCEPTIONS.items():
        source, previous = text(name), ""
        theirs = definitions(source)
        for key, ours in definitions(text()).items():
            if key not in theirs:
                source = source.replace(previous, f"{previous}\n\n{ours}", 1)
            elif key not in exceptions:
                source = source.replace(theirs[key], ours, 1)
            previous = theirs[key] if key in exceptions else ours
        (ROOT / name).write_text(source)


if __name__ == "__main__":
    fix() if sys.argv[1:] == ["--fix"] else sys.exit(__doc__)
