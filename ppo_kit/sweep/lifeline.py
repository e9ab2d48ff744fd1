"""Outlives the sweep, however it dies, and tells the trainers that are left to save and stop.

Each line of its input lists the trainers of that moment. The input ends when the sweep does.
"""

import contextlib
import os
import signal
import sys

if __name__ == "__main__":
    trainers: list[str] = []
    for line in sys.stdin:
        trainers = line.split()
    for pid in trainers:
        with contextlib.suppress(OSError):
            os.kill(int(pid), signal.SIGTERM)
