"""Markdown tables that also read well in a terminal, and users' text made safe for a table."""

import re


def table(header: list[str], rows: list[list[str]]) -> str:
    cells = [[" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in [header, *rows]]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def as_text(text: str) -> str:
    """Escape what Markdown would take for markup, and leave alone what it would not: `a_b`, `[64,64]`."""
    return re.sub(r"[\\`*<~&]|(?<=\])\(|(?<!\w)_+|_+(?!\w)", lambda match: "\\" + "\\".join(match[0]), text)


def as_cell(text: str) -> str:
    """For a CSV file: a spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    is_number = re.fullmatch(r"-[\d.]+(e[+-]?\d+)?", text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) and not is_number else text
