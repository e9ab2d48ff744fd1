"""The pose error, the preview and the command line."""

import ctypes.util
import os
import subprocess
import sys
from pathlib import Path

import imageio.v2 as imageio
import kit_samples as kit
import numpy as np
import pytest
from harness import ROOT, finish, start
from kit_samples import MODEL, PLANAR, limp, sample
from scipy.spatial.transform import Rotation

import amp_kit
from amp_kit.__main__ import main
from amp_kit.clip import save_clip
from amp_kit.convert import convert_motion
from amp_kit.preview import find_problems
from amp_kit.scoring import pose_error, swing
from ppo_kit.errors import KitError


def test_pose_error_ignores_place_heading_and_a_pace_within_half_and_double():
    moved = limp().copy()
    moved[:, :3] += 5
    moved[:, 3:7] = Rotation.from_rotvec([0, 0, 2]).as_quat(scalar_first=True)
    for motion in (moved, limp()[7:], limp()[::2], np.repeat(limp(), 2, axis=0), limp()[:1]):
        assert pose_error(MODEL, motion, [limp()], 30) == pytest.approx(0, abs=1e-9)
    for motion in (limp()[::3], np.repeat(limp(), 3, axis=0), limp()[::-1], np.tile(limp()[0], (30, 1))):
        assert pose_error(MODEL, motion, [limp()], 30) > 0.004


def test_pose_error_is_the_mean_distance_to_the_nearest_clip():
    still = np.tile(PLANAR.qpos0, (45, 1))
    bent = still.copy()
    bent[:, PLANAR.joint("left_knee").qposadr[0]] = np.pi / 3  # moves one body of 15 by the shin's length
    assert pose_error(PLANAR, bent, [still[:10]], 30) == pytest.approx(0.40987 / 15)
    assert pose_error(PLANAR, bent, [still, bent], 30) == 0


def test_swing_tells_a_shuffle_from_the_walk_whose_posture_it_has():
    walk, joints = limp(), slice(7, None)
    shuffle = walk.copy()
    shuffle[:, joints] = walk[:, joints].mean(0) + 0.3 * (walk[:, joints] - walk[:, joints].mean(0))
    assert 0.2 < swing(MODEL, shuffle) / swing(MODEL, walk) < 0.4
    gliding = np.tile(walk[0], (30, 1))
    gliding[:, 0] = np.arange(30)
    assert swing(MODEL, gliding) == pytest.approx(0, abs=1e-9)


def test_pose_error_ranks_real_motions():
    walk, run = (convert_motion(sample(f"isaaclab/humanoid_{name}.npz"), MODEL).qpos for name in ("walk", "run"))
    frozen = np.mean([pose_error(MODEL, np.tile(pose, (30, 1)), [walk], 30) for pose in walk])
    later, reverse = pose_error(MODEL, walk[-30:], [walk[:-30]], 30), pose_error(MODEL, walk[::-1], [walk], 30)
    errors = [later, reverse, frozen, pose_error(MODEL, run, [walk], 30)]
    assert errors == pytest.approx([0.013, 0.039, 0.061, 0.089], abs=0.0006)  # as docs/motions.md gives them


def test_limit_violations_and_floor_penetration_are_listed():
    qpos = np.tile(MODEL.qpos0, (30, 1))
    assert find_problems(MODEL, qpos, 30) == []
    qpos[15, MODEL.joint("left_elbow").qposadr[0]] = 0.5
    qpos[6:9, 2] -= 0.04
    limit, right, left = find_problems(MODEL, qpos, 30)
    assert "left_elbow reaches 0.50" in limit and "0.50 s; 1 of 30" in limit
    assert "right_foot is 4.0 cm below" in right and "left_foot" in left and "3 of 30" in left
    qpos[:, 2] += 1
    assert "never comes nearer" in find_problems(MODEL, qpos, 30)[-1]


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(file, **arrays):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    (tmp_path / "clip.npz").write_bytes(b"old")
    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(KitError, match="No space"):
        save_clip(tmp_path / "clip.npz", MODEL, limp(), 30)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    (tmp_path / "walk.bvh").write_text(kit.bvh(limp()[:6]))
    return tmp_path


def test_convert_writes_a_motion_file_and_reports(folder, capsys):
    main(["convert", "walk.bvh", "clips/walk.npz", "--env-id", "amp_kit:Humanoid3D-v0"])
    with np.load("clips/walk.npz", allow_pickle=False) as clip:
        assert (
            clip["fps"] == 30 and clip["qpos"].shape == (6, 35) and list(clip["joint_names"]) == ["root", *kit.HINGES]
        )
    report = capsys.readouterr().out
    assert all(word in report for word in ("BVH", "centimetres", "up axis: y", "limb directions", "stance foot"))


def test_convert_takes_what_a_file_does_not_say_from_its_flags(folder):
    np.savetxt("walk.csv", np.c_[limp()[:, :7], kit.in_isaac_order(limp())], delimiter=",")
    flags = "--env-id amp_kit:Humanoid3D-v0 --fps 50 --quaternions wxyz --joint-order isaac-lab"
    main(["convert", "walk.csv", "walk.npz", *flags.split()])
    assert np.load("walk.npz")["fps"] == 50
    np.testing.assert_allclose(np.load("walk.npz")["qpos"], limp(), atol=1e-9)


def test_convert_finds_an_env_in_the_working_directory(folder):
    (folder / "robot.xml").write_text(kit.ROBOT)
    (folder / "kit_own_robot.py").write_text(
        "import gymnasium as gym\n"
        "from gymnasium.envs.mujoco import MujocoEnv\n"
        "gym.register('KitOwn-v0', lambda xml: MujocoEnv(xml, 1, None))\n"
    )
    (folder / "hop.pkl").write_bytes(kit.gmr())
    (folder / "map.json").write_text('{"a": 1, "b": 2, "tail": null}')
    env = ["--env-id", "kit_own_robot:KitOwn-v0", "--env-kwargs", '{"xml": "./robot.xml"}']
    main(["convert", "hop.pkl", "hop.npz", "--mapping", "map.json", "--quaternions", "xyzw", *env])
    assert list(np.load("hop.npz")["joint_names"]) == ["base", "a", "b", "tail"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.bvh out.npz", "missing.bvh"),
        ("deepmimic:moonwalk out.npz", "pybullet"),
        ("walk.bvh out.txt", "out.txt"),
        ("walk.bvh walk.bvh/out.npz", "cannot write"),
        ("walk.bvh out.npz --env-id Nothing-v0", "--env-id Nothing-v0"),
        ("walk.bvh out.npz --env-id no.where:Env-v0", "no module 'no.where'"),
        ("walk.bvh out.npz --env-id ./env.py:Env-v0", "a module, not a file"),
        ("walk.bvh out.npz --env-id CartPole-v1", "not a MuJoCo"),
        ("walk.bvh out.npz --env-kwargs speed=1", "--env-kwargs"),
        ('walk.bvh out.npz --env-kwargs {"pace":1}', "pace"),
        ('walk.bvh out.npz --env-kwargs {"speed":"x"}', "speed is 'x'"),
        ("walk.bvh out.npz --mapping walk.bvh", "--mapping"),
        ("walk.bvh out.npz --start 1 --end 0", "--start"),
    ],
)
def test_a_mistake_gives_a_message_and_writes_nothing(folder, arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["convert", *arguments.split()])
    assert [path.name for path in folder.iterdir()] == ["walk.bvh"]


needs_opengl = pytest.mark.skipif(
    sys.platform == "linux" and not (os.getenv("DISPLAY") or os.getenv("MUJOCO_GL") or ctypes.util.find_library("EGL")),
    reason="there is neither a display nor libEGL",
)


@needs_opengl
def test_preview_films_the_clip_and_lists_its_problems(tmp_path):
    qpos = limp()[:8].copy()
    qpos[:, 2] -= 0.05
    save_clip(tmp_path / "clip.npz", MODEL, qpos, 30)
    command = [sys.executable, "-m", "amp_kit", "preview", str(tmp_path / "clip.npz"), "--env-id", "Humanoid3D-v0"]
    result = subprocess.run(command, cwd=Path(amp_kit.__file__).parents[1], capture_output=True, text=True)
    assert "floor: right_foot" in result.stdout and result.returncode == 0, result.stderr
    frames = np.array(imageio.mimread(tmp_path / "clip.mp4"), float)
    assert frames.shape == (8, 240, 320, 3) and np.abs(frames[0] - frames[-1]).mean() > 1


@needs_opengl
def test_preview_shows_the_whole_body_though_the_scene_s_extent_is_small(tmp_path):
    (tmp_path / "pole.xml").write_text(
        """<mujoco><statistic extent=".35"/><worldbody><body pos="0 0 1"><freejoint/>
        <geom type="capsule" size="0.1 0.8" rgba="1 0 0 1"/></body></worldbody></mujoco>"""
    )
    np.savez(tmp_path / "clip.npz", fps=30, qpos=[[0, 0, 1, 1, 0, 0, 0]] * 3)
    (tmp_path / "pole.py").write_text(
        "import gymnasium as gym\n"
        "from gymnasium.envs.mujoco import MujocoEnv\n"
        "gym.register('Pole-v0', lambda: MujocoEnv('./pole.xml', 10, None))\n"
    )
    finish(start(["-m", "amp_kit", "preview", "clip.npz", "--env-id", "pole:Pole-v0"], path=ROOT))
    rows = np.flatnonzero((imageio.mimread(tmp_path / "clip.mp4")[0][..., 0] > 40).any(1))
    assert 0 < rows[0] < 60 and 180 < rows[-1] < 239
