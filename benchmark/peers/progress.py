"""Log a peer's progress as our scripts log theirs: once an update, after it, under the same tags."""

import time
from collections.abc import Iterable
from statistics import fmean

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.event_file_writer import EventFileWriter


class Progress:
    def __init__(self, num_envs: int, num_steps: int) -> None:
        self.num_envs, self.num_steps = num_envs, num_steps
        self.steps = 0
        self.returns: list[float] = []
        self.writer = EventFileWriter("run")  # not torch's, which rltools cannot be loaded beside

    def step(self, ended_returns: Iterable[float]) -> None:
        """Call at every step of the vector env. The first step of a rollout shows that an update is complete."""
        if self.steps and self.steps % self.num_steps == 0:
            tags: dict[str, float] = {"charts/episodic_return": fmean(self.returns)} if self.returns else {}
            tags["charts/num_updates"] = self.steps // self.num_steps
            summary = {"value": [{"tag": tag, "simple_value": x} for tag, x in tags.items()]}
            self.writer.add_event(Event(wall_time=time.time(), step=self.steps * self.num_envs, summary=summary))
            self.writer.flush()
            self.returns.clear()
        self.steps += 1
        self.returns.extend(ended_returns)
