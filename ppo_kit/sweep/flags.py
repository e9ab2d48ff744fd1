"""The text of --variant, --grid and --search, and the training scripts' flags that it stands for."""

import math
import re
import shlex
from argparse import ArgumentTypeError
from typing import NamedTuple

Value = str | int | float


class Range(NamedTuple):
    low: float  # both are ints in a range of whole numbers
    high: float
    log: bool

    def __str__(self) -> str:
        kind = "whole numbers" if isinstance(self.low, int) else "numbers"
        return f"{kind} from {self.low} to {self.high}" + ", on a log scale" * self.log

    def tidy(self, value: float) -> float:
        """`value` with the three or so digits that tell it from its neighbours, so that a person can type it."""
        if isinstance(self.low, int):
            return round(value)
        scale = min(self.high - self.low, value if self.log else math.inf)
        return min(max(round(value, 2 - math.floor(math.log10(scale))), self.low), self.high)


def shell_words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ArgumentTypeError(f"{text!r}: {error}") from None


def variant(text: str) -> tuple[str, list[str]]:
    name, equals, flags = text.partition("=")
    if not name or not equals or name.startswith("-"):
        raise ArgumentTypeError(f'{text!r} is not NAME="FLAGS", as in stop="--target-kl 0.02"')
    return name, shell_words(flags)


def split_at_commas(text: str) -> list[str]:
    """Commas inside brackets, braces or double quotes belong to the value."""
    parts, depth = [""], 0
    for token in re.findall(r'"(?:\\.|[^"\\])*"|.', text, re.DOTALL):
        depth += (token in ("[", "{", "(")) - (token in ("]", "}", ")"))
        if token == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    if depth:
        raise ArgumentTypeError(f"the brackets of {text!r} do not match")
    return [part.strip() for part in parts]


def grid_axis(text: str) -> tuple[str, list[str]]:
    """FLAG=A,B,C as the flag's name and its values."""
    if not (match := re.fullmatch(r"-*([A-Za-z][\w.-]*)=(.*)", text, re.DOTALL)):
        raise ArgumentTypeError(f"{text!r} is not FLAG=VALUES, as in gamma=0.95,0.99")
    name, values = match[1].replace("_", "-"), split_at_commas(match[2])
    if "" in values:
        raise ArgumentTypeError(f"{text!r} has an empty value")
    if len({tuple(flag_words(name, value)) for value in values}) < len(values):
        raise ArgumentTypeError(f"{text!r} gives a value twice")
    return name, values


def search_axis(text: str) -> tuple[str, Range | list[str]]:
    """FLAG=LOW:HIGH, FLAG=LOW:HIGH:log or FLAG=A,B,C as the flag's name and what may be tried."""
    name, values = grid_axis(text)
    if len(values) > 1:
        return name, values
    ends = values[0].removesuffix(":log").split(":")
    try:
        low, high = map(int if all(end.strip().lstrip("+-").isdigit() for end in ends) else float, ends)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not FLAG=LOW:HIGH, FLAG=LOW:HIGH:log or FLAG=A,B,C") from None
    span = Range(low, high, values[0].endswith(":log"))
    if not -math.inf < low < high < math.inf:
        raise ArgumentTypeError(f"{text!r}: the ends must be finite, and the lower comes first")
    if span.log and low <= 0:
        raise ArgumentTypeError(f"{text!r}: a log scale must start above 0")
    if isinstance(low, int) and high - low == 1:
        raise ArgumentTypeError(f"{text!r}: write {low}.0:{high}.0 for the numbers between, or {low},{high} for two")
    return name, span


def flag_words(name: str, value: Value) -> list[str]:
    """One flag as every version of the scripts reads it: --no-x for False, and a word for each item of a list."""
    text = str(value)
    if text.lower() in ("true", "false"):
        return [f"--{name}" if text.lower() == "true" else f"--no-{name}"]
    if text.startswith("{"):
        return [f"--{name}", text]
    items = text[1:-1].replace(",", " ") if text[0] + text[-1] in ("[]", "()") else text
    return [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", *shell_words(items)]


def settings(words: list[str]) -> dict[str, list[str]]:
    """The words of each flag, by its name without `no-`. The last of a name wins, as in the scripts."""
    found: dict[str, list[str]] = {}
    name = ""
    for word in words:
        if word.startswith("--"):
            name = word[2:].partition("=")[0].replace("_", "-").removeprefix("no-")
            found[name] = []
        found.setdefault(name, []).append(word)
    return found
