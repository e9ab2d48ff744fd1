"""Where training episodes start: mostly just before the moments at which the policy fails."""

import numpy as np

BIN, RUN_UP = 0.25, 1.5  # seconds: failures are counted by bins, and practised from up to this long before
LENGTH = 5.0  # seconds of an episode, so that the early frames are seen about as often as the late ones
MEMORY = 40  # passes through a bin, over which its failures are forgotten
FIRST_FRAME, BY_FAILURE = 0.08, 0.5  # shares of the starts within a clip; the rest are anywhere
SHAKY, SURE = 0.6, 0.3  # failures a second, between which `confidence` goes from 0 to 1
PATIENCE = 50_000  # steps of all copies together, over which it follows them


class Practice:
    """`spans` has the first frame of each routine, that of its clip, and its last frame."""

    def __init__(self, spans: np.ndarray, dt: float, share: float, weights: np.ndarray) -> None:
        self.spans, self.share, self.weights = spans, share, weights / weights.sum()
        self.dt, self.confidence = dt, 0.0
        self.width, self.run_up, self.length = (max(1, round(seconds / dt)) for seconds in (BIN, RUN_UP, LENGTH))
        self.owner = np.repeat(np.arange(len(spans)), spans[:, 2] + 1 - spans[:, 0])  # each frame's routine
        self.length = self.length if share else len(self.owner)  # from the stand alone, the end would never be seen
        self.bins = np.arange(len(self.owner)) // self.width
        self.steps, self.failures = np.zeros((2, self.bins[-1] + 1))
        self.chances = (self.weights / np.bincount(self.owner))[self.owner]  # of each frame, were none to fail

    def count(self, frames: np.ndarray, failed: np.ndarray) -> None:
        bins = self.bins[frames]
        visits = np.bincount(bins, minlength=len(self.steps))
        kept = (1 - 1 / (MEMORY * self.width)) ** visits
        self.steps = kept * self.steps + visits
        self.failures = kept * self.failures + np.bincount(bins[failed], minlength=len(self.steps))
        wanted = np.interp(self.chances @ self.hazard / self.dt, [SURE, SHAKY], [1, 0])
        self.confidence += (wanted - self.confidence) * min(1, len(frames) / PATIENCE)

    @property
    def hazard(self) -> np.ndarray:
        """The chance of failing at each frame."""
        return (self.failures / (self.steps + self.width))[self.bins]

    def draw(self, rng: np.random.Generator) -> int:
        start, first, last = self.spans[rng.choice(len(self.spans), p=self.weights)]
        if rng.random() >= self.share:
            return start
        if (kind := rng.random()) < FIRST_FRAME:
            return first
        totals = np.cumsum(self.chances * self.hazard)
        if kind < FIRST_FRAME + BY_FAILURE and totals[-1] > 0:
            frame = np.searchsorted(totals, rng.random() * totals[-1], side="right")
            return max(frame - rng.integers(self.width, self.run_up + 1), self.spans[self.owner[frame], 0])
        return rng.integers(start, last)
