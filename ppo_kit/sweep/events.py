"""Read the TensorBoard files of one run, across its resumes."""

import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

EVENT_FILES = "events.out.tfevents.*"


class Series(NamedTuple):
    steps: np.ndarray
    seconds: np.ndarray  # of training: the pause before a resume is left out
    values: np.ndarray


def whole_events(path: Path) -> Iterator[Event]:
    """The events up to where a kill or a crash cut the file.

    A record is a length (8 bytes), its checksum (4), the event, and its checksum (4). TensorBoard's reader spends
    nearly all its time on the checksums, in Python. We test the last, which is the one that a crash can spoil.
    """
    data, start, records = path.read_bytes(), 0, []
    while 0 < (size := int.from_bytes(data[start : start + 8], "little")) <= len(data) - start - 16:
        records.append(data[start + 12 : start + 12 + size])
        start += size + 16
    if records and struct.pack("<I", masked_crc32c(records[-1])) != data[start - 4 : start]:
        records.pop()
    try:
        yield from map(Event.FromString, records)
    except DecodeError:
        return


def read_events(run_dir: Path) -> tuple[dict[str, Series], dict[str, str]]:
    """The scalars and the texts by tag. What a resume has logged again replaces the earlier values."""
    files = [list(whole_events(path)) for path in run_dir.glob(EVENT_FILES)]
    tables: dict[str, np.ndarray] = {}  # by tag, with a row for each field of Series
    texts = {}
    for events in sorted(filter(None, files), key=lambda events: events[0].wall_time):
        purge = next((event.step for event in events if event.session_log.status == SessionLog.START), np.inf)
        tables = {tag: table[:, table[0] < purge] for tag, table in tables.items() if table[0].min() < purge}
        origin = events[0].wall_time - max((table[1, -1] for table in tables.values()), default=0.0)
        points: dict[str, list[float]] = defaultdict(list)
        for event in events:
            step, seconds = float(event.step), event.wall_time - origin
            for value in event.summary.value:
                if (number := value.simple_value) or value.HasField("simple_value"):
                    points[value.tag] += step, seconds, number
                elif value.tensor.string_val:
                    texts[value.tag] = value.tensor.string_val[0].decode(errors="replace")
        for tag, numbers in points.items():
            tables[tag] = np.hstack([tables.get(tag, np.empty((3, 0))), np.array(numbers).reshape(-1, 3).T])
    return {tag: Series(*table) for tag, table in tables.items()}, texts
