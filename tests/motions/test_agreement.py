"""The kit and the trainer give one answer: the robot's root, an env's module, a clip's limits."""

import subprocess
import sys
from pathlib import Path

import kit_samples as kit
import mujoco
import numpy as np
import pytest
from harness import ROOT, finish, start
from kit_samples import convert, hop, limp

from amp_kit.__main__ import main
from amp_kit.envs import make_env
from amp_kit.features import MujocoFeatures
from amp_kit.loading import fit_qpos, load_motion
from amp_kit.playback import distance_travelled
from amp_kit.preview import find_problems
from amp_kit.scoring import pose_error
from ppo_kit.errors import KitError

ALONE = mujoco.MjModel.from_xml_string(kit.ROBOT)
BALL = '<body pos="2 1 0"><freejoint name="ball"/><geom size="0.1"/></body><body name="base"'
MOTOR = '<actuator><motor joint="a"/></actuator></mujoco>'


@pytest.mark.parametrize("ending", ["</mujoco>", MOTOR], ids=["undriven", "driven"])
@pytest.mark.parametrize("mirror", [False, True])
def test_a_free_object_before_the_robot_changes_nothing(tmp_path, ending, mirror):
    scene = mujoco.MjModel.from_xml_string(kit.ROBOT.replace('<body name="base"', BALL).replace("</mujoco>", ending))
    answers = []
    for model in (ALONE, scene):
        qpos = convert(tmp_path, kit.gmr(hop()), model, mirror=mirror, quaternions="xyzw").qpos
        scores = pose_error(model, qpos, [qpos[:1]], 30), distance_travelled(model, qpos)
        features = MujocoFeatures(model)(qpos[-1], np.ones(model.nv))
        answers.append((qpos[:, -10:].tolist(), scores, features.tolist(), find_problems(model, qpos, 30)))
    assert answers[0] == answers[1] and min(scores) > 0
    assert (qpos[:, :7] == scene.qpos0[:7]).all()


def arm(first_joint):
    return mujoco.MjModel.from_xml_string(
        f"""<mujoco><worldbody><body name="stand"><body name="link"><joint {first_joint}/><geom size="0.1"/>
        <body pos="1 0 0"><joint name="elbow"/><geom size="0.1"/></body></body></body></worldbody>
        <actuator><motor joint="elbow"/></actuator></mujoco>"""
    )


def test_the_root_of_a_fixed_arm_is_its_stand_so_its_first_joint_counts():
    assert pose_error(arm('axis="0 0 1"'), np.array([[np.pi, 0]]), [np.zeros((1, 2))], 30) == pytest.approx(2 / 3)


def test_the_root_of_a_robot_that_slides_in_a_fixed_frame_is_the_body_that_slides():
    model = arm('type="slide" axis="1 0 0"')
    features, qpos = MujocoFeatures(model), np.array([[0.0, 1], [5, 1]])
    np.testing.assert_allclose(features(qpos[0], np.ones(2)), features(qpos[1], np.ones(2)))
    assert distance_travelled(model, qpos) == 5


def test_an_installed_module_wins_over_one_in_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "installed").mkdir()
    for folder, name in ((tmp_path, "Ant"), (tmp_path / "installed", "Hopper")):
        entry = f"gymnasium.envs.mujoco.{name.lower()}_v5:{name}Env"
        (folder / "kit_twice.py").write_text(f"import gymnasium\ngymnasium.register('KitTwice-v0', '{entry}')")
    monkeypatch.setattr(sys, "path", [*filter(None, sys.path), str(tmp_path / "installed")])
    assert type(make_env("kit_twice:KitTwice-v0")).__name__ == "HopperEnv"


@pytest.mark.parametrize("env_id", ["Hopper", "./env.py:Env-v0", "no.where:Env-v0"])
def test_an_id_that_the_trainer_refuses_is_refused_in_its_words(amp, env_id):
    with pytest.raises(KitError) as refusal:
        make_env(env_id)
    assert amp.refusal(env_id=env_id) == f"error: {refusal.value}"


def with_knee(angle):
    qpos = limp().copy()
    qpos[5, kit.MODEL.joint("left_knee").qposadr[0]] = angle
    return qpos


@pytest.mark.parametrize(
    ("qpos", "fps", "refusal"),
    [
        (np.repeat(limp(), 5, axis=0) * np.linspace(1, 1.01, 365)[:, None], 5000, None),
        (limp() * np.r_[1, 1, 1, [1.15] * 4, [1] * 28], 30, None),
        (limp(), 20_000, "1 to 10,000"),
        (limp()[:2], 30, "A clip needs 3"),
        (with_knee(-4), 30, "degrees"),
    ],
    ids=["fast", "long quaternions", "too fast", "too short", "not radians"],
)
def test_convert_takes_the_clips_that_the_trainer_takes(qpos, fps, refusal):
    Path("clip.pkl").write_bytes(kit.gmr(qpos, fps=fps))
    command = ["convert", "clip.pkl", "clip.npz", "--env-id", "amp_kit:Humanoid3D-v0", "--quaternions", "xyzw"]
    if refusal:
        with pytest.raises(KitError, match=refusal):
            fit_qpos("clip", {"fps": fps, "qpos": qpos}, kit.MODEL, 1 / 30)
        with pytest.raises(SystemExit, match=refusal):
            main(command)
        assert not Path("clip.npz").exists()
    else:
        main(command)
        trained = fit_qpos("clip", {"fps": fps, "qpos": qpos}, kit.MODEL, 1 / 30)
        np.testing.assert_allclose(load_motion("clip.npz", kit.MODEL, 1 / 30), trained, atol=1e-9)


def test_the_envs_and_their_clip_need_neither_the_trainer_nor_torch():
    program = (
        "import sys, gymnasium, amp_kit; assert 'mujoco' not in sys.modules;"
        "gymnasium.make('Humanoid2D-v0').unwrapped.default_motion();"
        "assert not {'ppo_amp', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


@pytest.mark.parametrize("flags", [[], ["--features"]])
def test_converting_a_clip_loads_no_torch(flags):
    Path("clip.pkl").write_bytes(kit.gmr(limp(), fps=30))
    command = ["convert", "clip.pkl", "clip.npz", "--env-id", "amp_kit:Humanoid3D-v0", *flags]
    program = f"import sys; from amp_kit.__main__ import main; main({command}); assert 'torch' not in sys.modules"
    finish(start(["-c", program], path=ROOT))
    assert Path("clip.npz").exists()
