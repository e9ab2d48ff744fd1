"""--capture-video and --watch."""

import importlib
import math
import os
import sys
import time
import warnings
from typing import Any

import numpy as np
import torch

from ppo_kit.env_state import layers
from ppo_kit.errors import KitError

MAX_SECONDS, MAX_FPS = 10, 20


def choose_renderer() -> None:
    """MuJoCo settles on one when it is imported."""
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")


def steps_a_second(env: Any) -> float:
    sim, repeats = env.unwrapped, math.prod(getattr(layer, "num_repeats", 1) for layer in layers([env]))
    return (sim.metadata.get("render_fps") or 1 / getattr(sim, "dt", 1 / MAX_FPS)) / repeats


def film(script: Any, agent: Any, args: Any, env_state: dict[str, Any], seconds: float | None = None) -> bytes:
    """The start of the first evaluation episode as an mp4, small and without effects: software rendering is slow."""
    with script.own_envs(args, 1, render_mode="rgb_array") as envs:
        sim, fps = envs.envs[0].unwrapped, steps_a_second(envs.envs[0])
        if renderer := getattr(sim, "mujoco_renderer", None):
            renderer.width, renderer.height = min(renderer.width, 320), min(renderer.height, 240)
            model = renderer.model
            model.vis.quality.offsamples = model.light_castshadow[:] = model.mat_reflectance[:] = 0
        seconds = seconds or getattr(sim, "video_seconds", MAX_SECONDS)
        stride = math.ceil(fps / MAX_FPS)
        frames: list[np.ndarray] = []
        for t, (step, _) in enumerate(script.play(agent, envs, args, env_state)):
            if frames and (step["terminated"] | step["truncated"] or t >= seconds * fps):
                break
            if t % stride == 0:
                frame = sim.render()  # ManiSkill's is a batch of one, on the GPU if there is one
                frames.append(np.array(frame.squeeze(0).cpu() if isinstance(frame, torch.Tensor) else frame))
    imwrite = importlib.import_module("imageio.v3").imwrite
    return imwrite("<bytes>", frames, extension=".mp4", plugin="FFMPEG", fps=fps / stride, macro_block_size=2)


def check_window(env: Any) -> None:
    if "human" not in getattr(env, "metadata", {}).get("render_modes", ()):
        raise KitError("--watch needs an env that has render_mode='human'.")
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"} & os.environ.keys():
        if hasattr(env.unwrapped, "mujoco_renderer"):  # its window would abort us
            raise KitError("--watch needs a display. Without one, use --capture-video.")
        warnings.warn("There is no display for --watch. Without one, use --capture-video.", stacklevel=1)


def watch(script: Any, agent: Any, args: Any, env_state: dict[str, Any]) -> None:
    """Episodes one by one in a window, at real speed."""
    with script.own_envs(args, 1, render_mode="human") as envs:
        pause, began = 1 / steps_a_second(envs.envs[0]), time.perf_counter()
        for seed in range(args.eval_episodes):
            for _ in script.play(agent, envs, args, env_state, seed):
                time.sleep(max(0, began + pause - time.perf_counter()))
                began = time.perf_counter()
