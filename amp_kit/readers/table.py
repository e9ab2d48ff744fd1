"""A robot's motion as CSV, as LAFAN1 is published for Unitree's: root position 3, quaternion 4, then the joints."""

import csv
import re
from collections.abc import Iterator

import numpy as np

from amp_kit.motion import MAX_FRAMES, JointMotion, check_length, numbers, rate_of, rotations, strings
from ppo_kit.errors import KitError

ROOT_COLUMNS = 7
SLACK = 0.02  # tight, since the quaternion's length is all that shows whether the columns are in their places
NUMBER = r'"? *[-+−]?(?:\d[\d.,]{0,40}|\.\d{1,40})(?:[eE][-+]?\d{1,3})? *"?'


def find_separator(text: str) -> str | None:
    """What parts the numbers in the first lines, if this is a table of them."""
    lines = [line[:2000] for line in text[:100_000].splitlines()[:50]]
    for separator in ";\t, ":
        if any(
            sum(bool(re.fullmatch(NUMBER, cell)) for cell in line.split(separator)) > ROOT_COLUMNS for line in lines
        ):
            return separator
    return None


def filled_rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with its line and without the empty cells at its end."""
    reader = csv.reader(text.splitlines(), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise KitError(f"line {reader.line_num}: {error}") from None


def read_rows(text: str, separator: str) -> tuple[list[list[str]], np.ndarray, list[int]]:
    """The lines before the numbers, the numbers, and the columns that are left out because they hold only text."""

    def number(cell: str) -> float | None:
        try:
            return float((cell if separator == "," else cell.replace(",", ".")).replace("−", "-"))
        except ValueError:
            return None

    titles: list[list[str]] = []
    rows: list[np.ndarray] = []
    labels: dict[int, str] = {}  # the columns of text, each with what is wrong if it turns out to hold numbers
    for line, cells in filled_rows(text, separator):
        values = [number(cell) for cell in cells]
        if not rows and 2 * values.count(None) >= len(values):  # a title, a comment or the columns' names
            titles.append(cells[cells[0] == "#" :])  # NumPy puts that before a header
            continue
        if not rows and (counted := [x for x in values if x is not None]) == list(np.arange(len(counted)) + counted[0]):
            continue  # the header that pandas gives to unnamed columns
        words = {
            i: f"line {line}, column {i + 1}: {cells[i]!r:.40} is not a number"
            for i, x in enumerate(values)
            if x is None
        }
        labels = labels if rows else words
        for column in (i for i in words.keys() ^ labels.keys() if i < len(cells)):
            raise KitError((words | labels)[column])
        values = [x for x in values if x is not None]
        if len(values) <= ROOT_COLUMNS or (rows and len(values) != len(rows[0])):
            wanted = f"the first row has {len(rows[0])}" if rows else "the root's 7 and the joints' are needed"
            raise KitError(f"line {line}: {len(values)} numbers, where {wanted}; is the file cut off?")
        rows.append(np.array(values))
        if len(rows) > MAX_FRAMES:
            break
    check_length(len(rows))
    return titles, numbers({"the table": rows}, "the table", None, None), list(labels)


def is_index(column: np.ndarray) -> bool:
    """Whether it counts up in whole numbers, with a gap or a new start at most, as no position in metres does."""
    return bool((column % 1 == 0).all() and np.median(np.diff(column)) >= 1)


def read_table(text: str, separator: str, notes: list[str], fps: float | None = None) -> JointMotion:
    titles, table, labels = read_rows(text, separator)
    header = min(titles, key=lambda cells: abs(len(cells) - len(labels) - table.shape[1]), default=[])
    header, width = [cell for i, cell in enumerate(header) if i not in labels], table.shape[1]
    while table.shape[1] > ROOT_COLUMNS + 1 and is_index(table[:, 0]):
        table = table[:, 1:]
    if left_out := len(labels) + width - table.shape[1]:
        notes.append(f"dropped: {left_out} column{'s' * (left_out > 1)} of text or of row numbers")
    names = None
    if len(header) in (width, table.shape[1]):
        names = strings({"the header": header[ROOT_COLUMNS - table.shape[1] :]}, "the header")
    elif len(header) > ROOT_COLUMNS:
        notes.append(f"warning: a header of {len(header)} cells over {width} columns does not name the joints")
    try:
        turn = rotations(table[:, 3:ROOT_COLUMNS], "the root's rotation", scalar_first=False, slack=SLACK).as_matrix()
    except KitError as error:
        raise KitError(f"{error}. Rows start with the root's position and quaternion, with no time before") from None
    fps, pose = rate_of({}, fps), table[:, ROOT_COLUMNS:]
    notes.append(f"format: CSV, {pose.shape[1]} joints, {len(pose)} frames at {fps:g} fps, Z up, metres")
    return JointMotion(fps, table[:, :3], turn, pose, names, quaternions="xyzw", either_order=True, legs="unknown")
