"""Log a peer's progress as our scripts log theirs: once an update, after it, under the same tags."""

from collections.abc import Iterable
from statistics import fmean

from torch.utils.tensorboard import SummaryWriter


class Progress:
    def __init__(self, num_envs: int, num_steps: int) -> None:
        self.num_envs, self.num_steps = num_envs, num_steps
        self.steps = 0
        self.returns: list[float] = []
        self.writer = SummaryWriter("run")

    def step(self, ended_returns: Iterable[float]) -> None:
        """Call at every step of the vector env. The first step of a rollout shows that an update is complete."""
        if self.steps and self.steps % self.num_steps == 0:
            global_step = self.steps * self.num_envs
            if self.returns:
                self.writer.add_scalar("charts/episodic_return", fmean(self.returns), global_step)
            self.writer.add_scalar("charts/num_updates", self.steps // self.num_steps, global_step)
            self.writer.flush()
            self.returns.clear()
        self.steps += 1
        self.returns.extend(ended_returns)
