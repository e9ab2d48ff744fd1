"""Measures `amp_kit convert`: its errors on real clips, its cost on long files, and the pose error's scale.

python -m benchmark.retargeting --samples FOLDER    # docs/motions.md lists the folder's files; needs pybullet
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tyro

from amp_kit.convert import convert_motion
from amp_kit.humanoid import build_model
from amp_kit.readers import deepmimic_clips
from amp_kit.scoring import pose_error

GAITS = ["deepmimic:walk", "deepmimic:run", "cmu/02_01.bvh", "animated_drawings/zombie.bvh"]
GAITS += ["isaaclab/humanoid_walk.npz", "isaaclab/humanoid_run.npz"]
DANCE = "cmu/05_20-mb.bvh"


def source(samples: Path, name: str) -> str:
    return name if name.startswith("deepmimic:") else str(samples / name)


def print_errors(samples: Path) -> None:
    print("| Clip | Body | Limbs (deg) | With sideways lean | Torso / feet (deg) | Stance foot: mean / worst (cm) |")
    print("|---|---|---|---|---|---|")
    others = [DANCE, *(name for clip in sorted(deepmimic_clips()) if (name := f"deepmimic:{clip}") not in GAITS)]
    summaries = []
    for body, model in (("3D", build_model(planar=False)), ("2D", build_model(planar=True))):
        for name in GAITS:
            e = convert_motion(source(samples, name), model).errors
            lean = f"{e['limb_degrees_3d']:.1f}" if "limb_degrees_3d" in e else "-"
            stance = f"{100 * e['stance_mean']:.1f} / {100 * e['stance_max']:.1f}"
            twist = f"{e['torso_degrees']:.1f} / {e['feet_degrees']:.1f}"
            print(f"| {name} | {body} | {e['limb_degrees']:.1f} | {lean} | {twist} | {stance} |")
        limbs = {name: convert_motion(source(samples, name), model).errors["limb_degrees"] for name in others}
        worst = max(limbs, key=limbs.__getitem__)
        summaries.append(f"{body}: {len(limbs)} other clips convert; the worst is {worst}, {limbs[worst]:.1f} deg")
    print("", *summaries, sep="\n")


def print_costs(samples: Path, minutes: tuple[float, ...]) -> None:
    """The dance, which has a glitch and meets joint limits, played back and forth; the whole command is measured."""
    lines = (samples / DANCE).read_text().splitlines()
    at = next(i for i, line in enumerate(lines) if line.startswith("Frames:"))
    rows = [line + "\n" for line in lines[at + 3 :] if line.strip()]  # without the T-pose
    rows += rows[::-1]
    print("\n| Minutes at 120 fps | File (MB) | Body | CPU time (s) | Peak memory (MB) |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "long.bvh"
        for length in minutes:
            frames = round(length * 60 * 120)
            with path.open("w") as file:
                print(*lines[:at], f"Frames: {frames}", lines[at + 1], sep="\n", file=file)
                file.writelines(rows[i % len(rows)] for i in range(frames))
            for body in ("3D", "2D"):
                command = ["-m", "amp_kit", "convert", str(path), f"{folder}/out.npz", f"--env-id=Humanoid{body}-v0"]
                child = subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL)
                _, status, usage = os.wait4(child.pid, 0)
                if status:
                    sys.exit(f"the conversion of {length} minutes failed")
                cost = f"{usage.ru_utime + usage.ru_stime:.1f} | {usage.ru_maxrss / 1024:.0f}"
                print(f"| {length:g} | {path.stat().st_size / 2**20:.0f} | {body} | {cost} |")


def print_pose_errors(samples: Path) -> None:
    model = build_model(planar=False)
    walk, run = (convert_motion(source(samples, name), model).qpos for name in GAITS[-2:])
    scores = {
        "its last second, against the rest": pose_error(model, walk[-30:], [walk[:-30]], 30),
        "the walk reversed": pose_error(model, walk[::-1], [walk], 30),
        "a frozen pose": np.mean([pose_error(model, np.tile(pose, (30, 1)), [walk], 30) for pose in walk]),
        "the run": pose_error(model, run, [walk], 30),
    }
    print("\n| Against the Isaac Lab walk | Pose error (m) |\n|---|---|")
    print(*(f"| {name} | {score:.3f} |" for name, score in scores.items()), sep="\n")


def main(samples: Path, minutes: tuple[float, ...] = (2.5, 5, 10)) -> None:
    """Print the tables of docs/motions.md.

    Args:
        samples: the folder of real motion files
        minutes: the lengths of the long BVH files to time
    """
    print_errors(samples)
    print_pose_errors(samples)
    print_costs(samples, minutes)


if __name__ == "__main__":
    tyro.cli(main)
