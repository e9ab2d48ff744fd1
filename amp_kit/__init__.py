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
_G1 = {"description": str(Path(__file__).parent / "legged" / "g1.toml")}
for _name, _kwargs in (("Robot", {}), ("G1", _G1)):
    gym.register(
        f"{_name}-v0",
        entry_point="amp_kit.legged.single:Robot",
        vector_entry_point="amp_kit.legged.task:Robots",
        max_episode_steps=1000,
        kwargs=_kwargs,
    )
for _name, _kwargs in (("Track", {}), ("G1Track", _G1)):
    gym.register(
        f"{_name}-v0",
        entry_point="amp_kit.legged.single:Performer",
        vector_entry_point="amp_kit.legged.track:Performers",
        max_episode_steps=1_000_000,  # the clip ends an episode
        kwargs=_kwargs | {"motions": ()},  # ppo_amp.py passes --motions to an env that has this argument
    )

_WALKING = dict(
    total_timesteps=1_200_000,
    num_envs=128,
    num_steps=32,
    reuse=4,
    update_epochs=2,
    num_minibatches=8,
    hidden_sizes=(128, 128),
    init_std=0.25,
    std_bonus=0.1,
    gamma=0.97,
    gae_lambda=0.9,
    value_lambda=0.0,
    muon=False,
    desired_kl=0.04,
    style_weight=0.15,
    motion_reset_prob=0.4,
    best_by_style=False,
    eval_interval=200,
    eval_episodes=16,
)
_G1_WALKING = _WALKING | dict(
    total_timesteps=8_000_000, init_std=0.13, std_bonus=0.18, desired_kl=0.08, mirror=True, reuse=2
)
_TRACKING = dict(
    total_timesteps=20_000_000,
    stop_early=True,
    stop_success=0.6,
    num_envs=128,
    stagger=False,
    style_weight=0.0,
    disc_steps=0,
    disc_frames=2,
    best_by_style=False,
    motion_reset_prob=0.92,
    hidden_sizes=(256, 128),
    init_std=0.14,
    max_std=0.2,
    std_bonus=0.2,
    smooth_coef=0.002,
    gamma=0.98,
    desired_kl=0.04,
    eval_interval=100,
    eval_episodes=32,
)
# Defaults for the scripts' flags. Typed ones win.
TASK_FLAGS = {"Robot-v0": _WALKING, "G1-v0": _G1_WALKING, "Track-v0": _TRACKING, "G1Track-v0": _TRACKING}
