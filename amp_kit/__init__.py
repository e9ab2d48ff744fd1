"""Humanoids, robots and motion-capture tools for AMP. Importing the package registers its environments."""

from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym

from amp_kit.synthetic import synthetic_walk

__all__ = ["synthetic_walk"]

# MuJoCo is not imported to find this out, because importing it settles its renderer.
_BATCHED = (_mujoco := find_spec("mujoco")) and any(Path(str(_mujoco.origin)).parent.glob("batch*"))

for _name in ("2D", "3D"):
    gym.register(
        f"Humanoid{_name}-v0",
        entry_point=f"amp_kit.humanoid:Humanoid{_name}",
        vector_entry_point=f"amp_kit.batched_humanoids:Humanoids{_name}" if _BATCHED else None,
        max_episode_steps=300,
    )
for _name, _kwargs in (("Robot", {}), ("G1", {"description": str(Path(__file__).parent / "legged" / "g1.toml")})):
    gym.register(
        f"{_name}-v0",
        entry_point="amp_kit.legged.single:Robot",
        vector_entry_point="amp_kit.legged.task:Robots",
        max_episode_steps=1000,
        kwargs=_kwargs,
    )
