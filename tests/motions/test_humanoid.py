"""The two environments and the synthetic walk."""

import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from kit_samples import kinematics, sample
from scipy.spatial.transform import Rotation

import amp_kit
from amp_kit.convert import convert_motion
from amp_kit.preview import find_problems


@pytest.fixture(params=["Humanoid2D-v0", "Humanoid3D-v0"])
def env(request):
    env = gym.make(request.param).unwrapped
    env.reset(seed=0)
    return env


def test_importing_the_package_loads_no_heavy_library():
    code = "import sys, amp_kit; sys.exit(any(name in sys.modules for name in ('torch', 'mujoco', 'scipy')))"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(amp_kit.__file__).parents[1]).returncode == 0


@pytest.mark.filterwarnings("ignore")
def test_it_is_a_gymnasium_env_of_ten_seconds_and_45_kg(env):
    check_env(env, skip_render_check=True)
    assert gym.spec(env.spec.id).max_episode_steps * env.dt == pytest.approx(10)
    assert env.model.body_mass.sum() == pytest.approx(45)
    assert env.action_space.shape == ((11,) if env.planar else (28,))


def test_a_step_and_a_clip_of_the_same_two_poses_give_the_same_amp_features(env):
    env.action_space.seed(0)
    for _ in range(5):
        before = env.data.qpos.copy()
        stepped = env.step(env.action_space.sample())[0]
    qvel = np.zeros(env.model.nv)
    mujoco.mj_differentiatePos(env.model, qvel, env.dt, before, env.data.qpos)
    env.set_state(env.data.qpos.copy(), qvel)
    np.testing.assert_allclose(stepped["amp"], env._get_obs()["amp"], atol=1e-9)


def test_amp_features_ignore_position_and_heading():
    env, rng = gym.make("Humanoid3D-v0").unwrapped, np.random.default_rng(0)
    qpos, qvel = rng.normal(0, 0.3, env.model.nq), rng.normal(size=env.model.nv)
    tilt, turn = Rotation.from_rotvec([0.4, -0.3, 0]), Rotation.from_rotvec([0, 0, 2.5])
    qpos[3:7] = tilt.as_quat(scalar_first=True)
    env.set_state(qpos, qvel)
    before = env._get_obs()
    np.testing.assert_allclose(before["amp"][3:9], np.r_[qvel[:3], tilt.apply(qvel[3:6])])
    qpos[:2], qpos[3:7], qvel[:3] = (7, -3), -(turn * tilt).as_quat(scalar_first=True), turn.apply(qvel[:3])
    env.set_state(qpos, qvel)
    np.testing.assert_allclose(env._get_obs()["amp"], before["amp"], atol=1e-12)
    np.testing.assert_allclose(env._get_obs()["command"], [1, np.cos(2.5), -np.sin(2.5)])


def test_the_commanded_velocity_pays_most():
    env = gym.make("Humanoid3D-v0", speed=2, heading=np.pi / 2).unwrapped
    rewards = []
    for velocity in [(0, 2), (0, 1), (2, 0), (0, -2)]:
        env.reset(seed=0)
        env.data.qpos[2], env.data.qvel[:2] = 3, velocity
        rewards.append(env.step(np.zeros(28))[1])
    assert 1 >= rewards[0] > 0.95 and rewards[0] > rewards[1] > rewards[2] > rewards[3] >= 0


def test_a_range_of_speeds_is_drawn_per_episode():
    env = gym.make("Humanoid2D-v0", speed=[1, 3])
    speeds = {env.reset(seed=seed)[0]["command"][0] for seed in range(10)}
    assert len(speeds) == 10 and min(speeds) >= 1 and max(speeds) <= 3


@pytest.mark.parametrize("value", ["fast", [3, 1], [1], [1, 2, 3], float("nan"), None, True])
@pytest.mark.parametrize("name", ["speed", "heading"])
def test_a_bad_command_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        gym.make("Humanoid3D-v0", **{name: value})


def test_wild_actions_end_in_a_fall_and_not_in_a_blow_up(env):
    env.action_space.seed(0)
    falls = 0
    for _ in range(500):
        if env.step(env.action_space.sample())[2]:
            falls += 1
            env.reset()
        assert np.abs(env.data.qvel).max() < 150
    assert falls >= 3 and not env.data.warning.number.any()


@pytest.mark.parametrize("clip", ["synthetic", "deepmimic:walk", "deepmimic:run", "cmu/02_01.bvh"])
def test_no_reference_pose_ends_on_its_first_step(env, clip):
    walk = amp_kit.synthetic_walk(env.spec.id) if clip == "synthetic" else vars(convert_motion(sample(clip), env.model))
    qvel = np.zeros(env.model.nv)
    for pose, following in zip(walk["qpos"][:150], walk["qpos"][1:151], strict=False):
        mujoco.mj_differentiatePos(env.model, qvel, 1 / walk["fps"], pose, following)
        env.set_state(pose, qvel)
        assert not env.step(following[-env.model.nu :])[2]


def test_the_synthetic_walk_goes_at_one_metre_a_second_without_sliding(env):
    walk = amp_kit.synthetic_walk(f"amp_kit:{env.spec.id}")
    qpos, fps = walk["qpos"], walk["fps"]
    assert walk["joint_names"] == [env.model.joint(i).name for i in range(env.model.njnt)]
    assert qpos[-1, 0] / (len(qpos) - 1) * fps == pytest.approx(1, abs=0.01)
    assert find_problems(env.model, qpos, fps) == []
    ankle = kinematics(qpos, env.model)[0]["left_foot"]
    down = ankle[1:, 2] < 0.055
    assert down.mean() > 0.3 and np.abs(np.diff(ankle[:, 0]) * fps)[down].mean() < 0.05


def test_the_synthetic_walk_refuses_another_body():
    with pytest.raises(ValueError, match="Ant-v5"):
        amp_kit.synthetic_walk("Ant-v5")
