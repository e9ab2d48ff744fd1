"""Read the TensorBoard files of one run, across its resumes."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import SessionLog

EVENT_FILES = "events.out.tfevents.*"


class Series(NamedTuple):
    steps: np.ndarray
    seconds: np.ndarray  # of training: the pause before a resume is left out
    values: np.ndarray


def read_events(run_dir: Path) -> tuple[dict[str, Series], dict[str, str]]:
    """The scalars and the texts by tag. What a resume has logged again replaces the earlier values."""
    files = [list(LegacyEventFileLoader(str(path)).Load()) for path in run_dir.glob(EVENT_FILES)]
    rows: list[tuple[str, int, float, float]] = []
    texts = {}
    for events in sorted(filter(None, files), key=lambda events: events[0].wall_time):
        purges = [event.step for event in events if event.session_log.status == SessionLog.START]
        rows = [row for row in rows if not purges or row[1] < purges[0]]
        origin = events[0].wall_time - (rows[-1][2] if rows else 0.0)
        for event in events:
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    rows.append((value.tag, event.step, event.wall_time - origin, value.simple_value))
                elif value.tensor.string_val:
                    texts[value.tag] = value.tensor.string_val[0].decode(errors="replace")
    by_tag = defaultdict(list)
    for tag, *point in rows:
        by_tag[tag].append(point)
    return {tag: Series(*np.array(points).T) for tag, points in by_tag.items()}, texts
