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


def read_table(text: str, separator: str, notes: list[str], fps: float | None = None) -> JointMotion:
    def number(cell: str) -> float | None:
        try:
            return float((cell if separator == "," else cell.replace(",", ".")).replace("−", "-"))
        except ValueError:
            return None

    titles: list[list[str]] = []
    rows: list[np.ndarray] = []
    for line, cells in filled_rows(text, separator):
        values = [number(cell) for cell in cells]
        if not rows and 2 * values.count(None) >= len(values):  # a title, a comment or the columns' names
            titles.append(cells[cells[0] == "#" :])  # NumPy puts that before a header
            continue
        if None in values:
            column = values.index(None)
            raise KitError(f"line {line}, column {column + 1}: {cells[column]!r:.40} is not a number")
        if len(values) <= ROOT_COLUMNS or (rows and len(values) != len(rows[0])):
            wanted = f"the first row has {len(rows[0])}" if rows else "the root's 7 and the joints' are needed"
            raise KitError(f"line {line}: {len(values)} numbers, where {wanted}; is the file cut off?")
        rows.append(np.array(values))
        if len(rows) > MAX_FRAMES:
            break
    check_length(len(rows))
    table = numbers({"the table": rows}, "the table", None, None)
    header = min(titles, key=lambda cells: abs(len(cells) - len(rows[0])), default=[])
    names = strings({"the header": header[ROOT_COLUMNS:]}, "the header") if len(header) == len(rows[0]) else None
    if names is None and len(header) > ROOT_COLUMNS:
        notes.append(f"warning: a header of {len(header)} cells over {len(rows[0])} columns does not name the joints")
    try:
        turn = rotations(table[:, 3:ROOT_COLUMNS], "the root's rotation", scalar_first=False, slack=SLACK).as_matrix()
    except KitError as error:
        raise KitError(f"{error}. Rows start with the root's position and quaternion, with no index or time") from None
    fps, pose = rate_of({}, fps), table[:, ROOT_COLUMNS:]
    notes.append(f"format: CSV, {pose.shape[1]} joints, {len(pose)} frames at {fps:g} fps, Z up, metres")
    return JointMotion(fps, table[:, :3], turn, pose, names, quaternions="xyzw", either_order=True)
