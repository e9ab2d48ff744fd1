"""Motion tools for AMP: `python -m amp_kit COMMAND --help`."""

import ctypes.util
import json
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import gymnasium as gym
import tyro

from ppo_kit.errors import KitError

# The commands import MuJoCo themselves, because it picks its renderer on import and `main` chooses that first.


def convert(
    source: str,
    out: Path,
    /,
    env_id: str = "amp_kit:Humanoid2D-v0",
    env_kwargs: str = "{}",
    mapping: Path | None = None,
    start: float = 0.0,
    end: float | None = None,
    mirror: bool = False,
    up: Literal["x", "y", "z", "neg-x", "neg-y", "neg-z"] | None = None,
    fps: float | None = None,
    quaternions: Literal["xyzw", "wxyz"] | None = None,
    joint_order: Literal["model", "isaac-lab", "right-first"] | None = None,
    features: bool = False,
    as_human: bool = False,
    loop: bool = False,
) -> None:
    """Turn a motion-capture file into a clip for one environment.

    Args:
        source: a BVH file, a robot's npz, npy, pkl or CSV, JSON, or deepmimic:NAME for a clip in pybullet
        out: the .npz to write
        env_id: the MuJoCo environment whose body plays the clip; also module:Env-v0
        env_kwargs: a JSON object of arguments for the environment
        mapping: a JSON file that gives the source's name for each joint that is not recognized
        start: drop what comes before this many seconds
        end: drop what comes after this many seconds
        mirror: exchange left and right
        up: a BVH file's up axis; detected if unset
        fps: the frame rate of a file that does not say it, such as a CSV
        quaternions: the order of a robot's quaternions; detected if unset
        joint_order: the order of a robot's columns, whatever their names; detected if unset and they have none
        features: also write the environment's motion features, to train in a simulator that cannot take qpos
        as_human: take a BVH skeleton that goes on all fours, or has a tail, for a person's
        loop: take a robot's file, or the part that is kept, for a cycle, whose last frame is its first again
    """
    from amp_kit.clip import save_clip
    from amp_kit.convert import convert_motion
    from amp_kit.envs import features_of, make_env
    from amp_kit.joint_names import read_mapping
    from amp_kit.loading import fit_qpos

    if out.suffix != ".npz" or out.resolve() == Path(source).resolve():
        raise KitError(f"the output {out} must end in .npz and differ from the source")
    env = make_env(env_id, env_kwargs)
    names = read_mapping(mapping) if mapping else None
    options = start, end, mirror, up, fps, quaternions, joint_order, as_human, loop
    result = convert_motion(source, env.model, names, *options, getattr(env, "speed_limits", None))
    with warnings.catch_warnings(action="ignore"):  # the report has the warnings, with their times
        qpos = fit_qpos(source, vars(result), env.model, env.dt)  # write only what the trainer will take
    if features:
        save_clip(out, env.model, qpos[1:], 1 / env.dt, **features_of(qpos, env_id, env_kwargs))
    else:
        save_clip(out, env.model, result.qpos, result.fps, **{"loops": True} if result.loops else {})
    print(*result.notes, f"wrote {out}", sep="\n")


def preview(
    clip: Path, /, env_id: str = "amp_kit:Humanoid2D-v0", env_kwargs: str = "{}", video: Path | None = None
) -> None:
    """Film a clip on the body, and list where it breaks joint limits or sinks into the floor.

    Args:
        clip: a motion file with qpos
        env_id: the MuJoCo environment whose body plays the clip; also module:Env-v0
        env_kwargs: a JSON object of arguments for the environment
        video: the .mp4 or .gif to write; unset, an .mp4 beside the clip
    """
    from amp_kit.envs import make_env
    from amp_kit.loading import load_motion
    from amp_kit.preview import find_problems, write_video

    env = make_env(env_id, env_kwargs)
    warnings.filterwarnings("ignore", ".*outside its range")  # listed below, with their times
    qpos = load_motion(str(clip), env.model, env.dt)  # exactly what the trainer will see
    problems = find_problems(env.model, qpos, 1 / env.dt, getattr(env, "speed_limits", None))
    print(*problems or ["no limit violations and no floor penetration"], sep="\n")
    if not hasattr(env, "try_clip") and (feet := getattr(env, "deployment", {}).get("feet")):
        print(f"feet: {', '.join(feet)}. If anything else touches the floor, the episode ends")
    video = video or clip.with_suffix(".mp4")
    write_video(video, getattr(env, "model_for_show", env.model), qpos, 1 / env.dt)
    print(f"wrote {video}")


def score(
    checkpoint: str,
    motions: tuple[str, ...] = (),
    env_kwargs: str | None = None,
    episodes: int = 20,
    seconds: float | None = None,
    seed: int = 0,
    script: Path | None = None,
) -> None:
    """Measure a gait or a performance, and for a described robot what it asks of the hardware, as JSON.

    Args:
        checkpoint: a checkpoint of any of the scripts, for a MuJoCo environment
        motions: the clips to compare with; unset, those it was trained on
        env_kwargs: a JSON object of arguments for the environment; unset, those it was trained with
        episodes: how many episodes to play
        seconds: how long each episode of a gait lasts, unless the body falls; unset, 10
        seed: seeds the episodes
        script: an edited copy of a script, if the policy is its own
    """
    from amp_kit.playback import open_checkpoint, score_checkpoint

    opened = open_checkpoint(checkpoint, script, env_kwargs)
    print(json.dumps(score_checkpoint(*opened, motions, episodes, seconds, seed)))


def record(
    out: Path,
    /,
    checkpoint: str,
    env_kwargs: str | None = None,
    seconds: float = 10.0,
    seed: int = 0,
    script: Path | None = None,
) -> None:
    """Turn one episode of a trained policy into a clip, without the first second, in which it gets going.

    Args:
        out: the .npz to write
        checkpoint: a checkpoint of any of the scripts, for a MuJoCo environment
        env_kwargs: a JSON object of arguments for the environment; unset, those it was trained with
        seconds: how long the episode lasts, unless the body falls
        seed: seeds the episode
        script: an edited copy of a script, if the policy is its own
    """
    from amp_kit.clip import save_clip
    from amp_kit.playback import open_checkpoint, play

    if out.suffix != ".npz":
        raise KitError(f"the output {out} must end in .npz")
    _, model, fps, [episode], _ = play(*open_checkpoint(checkpoint, script, env_kwargs), 1, seconds, seed)
    save_clip(out, model, episode.qpos, fps)
    print(f"wrote {out}: {len(episode.qpos) / fps:.1f} s" + ", ending in a fall" * episode.fell)


def main(argv: list[str] | None = None) -> None:
    if sys.platform == "linux" and not os.environ.get("DISPLAY") and ctypes.util.find_library("EGL"):
        os.environ.setdefault("MUJOCO_GL", "egl")
    commands: dict[str, Callable] = {"convert": convert, "preview": preview, "score": score, "record": record}
    try:
        tyro.extras.subcommand_cli_from_dict(commands, prog="amp_kit", args=argv)
    except gym.error.Error as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
