"""Rough ground, slopes and steps without end, and their curriculum. Shapes: N copies, K points.

Each copy's ground is a pattern of square tiles that repeats. Only the few tiles around the robot exist, as boxes that
are moved along with it: they cost less than a height field, and a step has a true edge.
"""

from typing import Any

import mujoco
import numpy as np

CLIMB = np.array([0, 0, *[1] * 6, 0, *[-1] * 6, 0])  # along X, where each tile leads. An episode starts on the first.
SOLID, SHOWN = 4, 14  # tiles to a side around the robot: that are simulated, and that are filmed
TILES = 2**30  # the bit of contype by which the robot meets them
FLAT_SHARE = 0.15
SCAN = np.stack(np.meshgrid(np.arange(-3, 6), np.arange(-1, 2) * 1.5, indexing="ij"), -1).reshape(-1, 2) / 3  # in tiles


def add_tiles(spec: mujoco.MjSpec, floor: mujoco.MjsGeom, solids: np.ndarray, tread: float, side: int) -> None:
    """As the world's last geoms. They wait below the floor, as large as they can become."""
    for geom in solids:
        spec.geoms[geom].conaffinity |= TILES
    contact = dict(contype=TILES, conaffinity=0, condim=3, priority=2, friction=floor.friction, solref=floor.solref)
    below = floor.pos - [0, 0, 3 * tread]  # no further: the cameras' near plane goes with the model's extent
    shape = dict(type=mujoco.mjtGeom.mjGEOM_BOX, size=[tread] * 3, pos=below, quat=[1, 0.1, 0, 0])
    for number in range(side**2):
        spec.worldbody.add_geom(name=f"#tile {number}", rgba=[0.72, 0.62, 0.48, 1], **shape, **contact)
    spec.option.disableflags |= mujoco.mjtDisableBit.mjDSBL_MIDPHASE.value  # its tree has them where they first were


def pattern(kind: str, size: float, tread: float, rng: np.random.Generator) -> np.ndarray:
    """(X, Y, 3): each tile's height at its middle, and its gradients. It is flat around the start."""
    tiles = np.zeros((len(CLIMB), len(CLIMB), 3))
    if kind == "steps":
        tiles[..., 0] = size * CLIMB.cumsum()[:, None]
    elif kind == "slope":
        tiles[..., 0], tiles[..., 1] = size * np.array([tread * (CLIMB.cumsum() - CLIMB / 2), CLIMB])[..., None]
    elif kind == "rough":
        tiles = size * rng.uniform(
            [0.25, -0.25 / tread, -0.25 / tread], [0.75, 0.25 / tread, 0.25 / tread], tiles.shape
        )
        tiles[np.ix_([-1, 0, 1], [-1, 0, 1])] = 0
    return tiles


class Terrain:
    def __init__(self, task: Any) -> None:
        self.sizes, self.curriculum = task.description.terrain, task.description.curriculum
        self.tread, self.floor, count = task.robot.tread, task.floor, task.num_envs
        self.patterns, self.origins = np.zeros((count, len(CLIMB), len(CLIMB), 3)), np.zeros((count, 2))
        self.kinds, self.levels = ["flat"] * count, {kind: np.ones(count) for kind in self.sizes}
        self.around = np.zeros((count, 2))  # the tile about which each copy's boxes lie
        self.boxes = [task.batch.expand(f"geom_{name}")[:, tiles_of(task.model)] for name in ("pos", "quat", "size")]

    def restart(self) -> None:
        """At full size."""
        for levels in self.levels.values():
            levels[:] = 1

    def grade(self, copy: int, has_passed: bool) -> None:
        """By how the last episode went, the copy's next of that kind is harder or easier."""
        if self.curriculum and (levels := self.levels.get(self.kinds[copy])) is not None:
            levels[copy] = min(1, levels[copy] + 0.15) if has_passed else 0.7 * levels[copy]

    def draw(self, copy: int, rng: np.random.Generator, origin: np.ndarray) -> None:
        kind = self.kinds[copy] = "flat" if rng.random() < FLAT_SHARE else str(rng.choice(sorted(self.sizes)))
        size = self.sizes[kind] * self.levels[kind][copy] if kind in self.sizes else 0
        self.patterns[copy], self.origins[copy] = pattern(kind, size, self.tread, rng), origin
        self.move(np.array([copy]), np.zeros(2))

    def heights(self, copies: Any, points: np.ndarray) -> np.ndarray:
        """(N, K) of the ground at (N, K, 2)."""
        places = (points - self.origins[copies, None]) / self.tread
        tiles = self.tiles_at(copies, places.round())
        rise = tiles[..., 0] + self.tread * (tiles[..., 1:] * (places - places.round())).sum(-1)
        return self.floor + np.maximum(rise, 0)

    def tiles_at(self, copies: Any, cells: np.ndarray) -> np.ndarray:
        x, y = np.moveaxis(np.nan_to_num(cells).astype(int) % len(CLIMB), -1, 0)
        return self.patterns[np.arange(len(self.patterns))[copies, None], x, y]

    def follow(self, bases: np.ndarray) -> None:
        """Move the boxes under the robots, which are at (N, 2)."""
        around = np.floor((bases - self.origins) / self.tread)
        moved = np.flatnonzero((around != self.around).any(1))
        self.move(moved, around[moved])

    def move(self, copies: np.ndarray, around: np.ndarray) -> None:
        self.around[copies] = around
        for field, values in zip(self.boxes, self.lay(copies, SOLID), strict=True):
            field[copies] = values

    def lay(self, copies: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The positions, quaternions and sizes of a square of boxes."""
        cells = self.around[copies, None] + np.indices((side, side)).reshape(2, -1).T + 1 - side // 2
        tiles = self.tiles_at(copies, cells)
        height, gradients = tiles[..., :1] - 100 * ~tiles.any(-1, keepdims=True), tiles[..., 1:]  # or the floor serves
        tops = np.concatenate([self.origins[copies, None] + self.tread * cells, self.floor + height], -1)
        normals = np.concatenate([-gradients, np.ones_like(height)], -1)
        normals /= np.linalg.norm(normals, axis=-1, keepdims=True)
        turns = normals[..., [2, 1, 0, 0]] * [1, -1, 1, 0] + [1, 0, 0, 0]  # the shortest, from Z to the normal
        sizes = self.tread * np.concatenate([np.hypot(1, gradients) / 2, np.ones_like(height)], -1)
        return tops - self.tread * normals, turns / np.linalg.norm(turns, axis=-1, keepdims=True), sizes


def tiles_of(model: mujoco.MjModel) -> slice:
    return slice(model.geom("#tile 0").id, model.body_geomnum[0])
