"""Commands of a forward, sideways and turning speed: drawing them, and finding which of them the clips have."""

import warnings
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from amp_kit.legged.description import COMMANDS, Description
from amp_kit.legged.gait import TRAVELLING

UNITS = np.array([1, 1, 0.5])  # in which the three count alike
KINDS = "stand", "forward", "back", "sideways", "turn", "mixed"


def draw_command(description: Description, rng: np.random.Generator) -> np.ndarray:
    """As a joystick gives them: it is often centred, and often pushed along one axis."""
    low, high = np.array([description.span(key) for key in COMMANDS]).T
    command, has_zero = rng.uniform(low, high, 3), (low <= 0) & (high >= 0)
    if description.standing_share and rng.random() < description.standing_share:
        return np.zeros(3)
    if description.single_axis and command.any() and rng.random() < description.single_axis:
        reach = UNITS * (np.abs(low) + np.abs(high))
        axis = rng.choice(3, p=reach / reach.sum())
        return np.where(has_zero & (np.arange(3) != axis), 0, command)
    return command


def kind_of(command: np.ndarray) -> str:
    if np.count_nonzero(command) != 1:
        return "mixed" if command.any() else "stand"
    return "back" if command[0] < 0 else ("forward", "sideways", "turn")[np.flatnonzero(command)[0]]


def nearness(distances: np.ndarray, travel: np.ndarray) -> np.ndarray:
    """1 for a command within 0.1 m/s and a quarter of the clip's speed, and 0 at twice that."""
    return (2 - distances / (0.1 + 0.25 * np.linalg.norm(travel, axis=-1))).clip(0, 1)


class Coverage:
    """`travels` has each clip's (T, 3) speeds, a row for each `dt`. With `mirror`, their images count too."""

    def __init__(self, travels: list[np.ndarray], dt: float, mirror: bool) -> None:
        self.travels, self.signs = [UNITS * travel for travel in travels], [[1, 1, 1], [1, -1, -1]][: 1 + mirror]
        frames = np.concatenate([travel * signs for travel in self.travels for signs in self.signs])
        self.tree, self.count = KDTree(frames), min(round(1 / dt) * len(self.signs), len(frames) // 2 + 1)

    def share(self, commands: np.ndarray) -> np.ndarray:
        """How much the style counts at each command: fully if a second of the clips is near it."""
        distances, frames = self.tree.query(UNITS * commands, [self.count])
        return nearness(distances[..., 0], self.tree.data[frames[..., 0]])

    def weights(self, description: Description, names: list[str], factors: Any = 1) -> list[np.ndarray]:
        """For each clip's frames. Every command spreads its share over the frames near it, so that the discriminator
        sees each kind of motion as often as it is asked for. Says what it finds, with the clips' own `factors`."""
        rng = np.random.default_rng(0)
        commands = np.array([draw_command(description, rng) for _ in range(500)])
        grid = np.concatenate(self.travels).round(1)  # so that the work does not grow with the clips' length
        cells, cell_of, counts = np.unique(grid, axis=0, return_inverse=True, return_counts=True)
        near = sum(
            nearness(np.linalg.norm(UNITS * commands[:, None] - cells * signs, axis=2), cells) for signs in self.signs
        )
        shares = self.share(commands)
        by_cell = (shares / np.maximum(near @ counts, 1e-9)) @ near + 1e-3 / len(grid)
        weights = np.split(by_cell[cell_of] / (by_cell @ counts), np.cumsum([len(x) for x in self.travels])[:-1])

        speeds = [np.median(np.hypot(*travel[:, :2].T)) for travel in self.travels]
        shown = np.multiply([frames.sum() for frames in weights], factors)
        for name, speed, share in zip(names, speeds, shown / shown.sum(), strict=True):
            print(f"{name}: travels at {speed:.2f} m/s, and is {share:.0%} of what the discriminator is shown")
        print(f"The style counts for {shares.mean():.0%} of the commands")
        travelling = shares[np.hypot(*commands[:, :2].T) > 2 * TRAVELLING]
        if shares.mean() < 0.05 or (len(travelling) and (travelling.mean() < 0.05 or max(speeds) < 0.25)):
            asked = ", ".join(f"{key} {list(description.span(key))}" for key in COMMANDS)
            warnings.warn(
                f"No clip is near the commands ({asked}), so the robot will travel in a gait of its own. "
                "Change those ranges, or to perform a clip as it is, use amp_kit:Track-v0 or G1Track-v0.",
                stacklevel=1,
            )
        return weights
