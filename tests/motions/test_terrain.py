"""Rough ground, slopes and steps: what the feet meet, what the scan sees, and the curriculum."""

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from dog_clips import DOG, hold, robots
from harness import needs_g1

from ppo_kit.errors import KitError

KINDS = [{"rough": 0.08}, {"slope": 0.3}, {"steps": 0.08}]


def on(terrain, **keys):
    """One copy whose episode has that kind of ground."""
    seeded = (robots(1, seed=seed, terrain=terrain, **dict(randomize=False) | keys) for seed in range(9))
    return next(envs for envs in seeded if envs.terrain.kinds[0] in terrain)


def carry(envs, x, y=0.0, above=0.03):
    envs.data.qpos[0, :2] = x, y
    envs.data.qpos[0, 2] = envs.height + above + envs.ground(np.array([[[x + envs.robot.stance[:, 0].max(), y]]]))[0, 0]
    envs.put(0, envs.data.qpos[0].copy(), 0)
    envs.terrain.follow(envs.data.qpos[:, :2])


@pytest.mark.parametrize("terrain", KINDS, ids=str)
def test_the_heights_are_those_of_the_boxes_wherever_the_robot_goes(terrain):
    envs, rng, found = on(terrain), np.random.default_rng(0), []
    for place in rng.uniform(-30, 30, (30, 2)):
        carry(envs, *place)
        model = envs.batch.get_model(0)
        model.geom_group[:] = model.geom_bodyid > 0
        mujoco.mj_kinematics(model, data := mujoco.MjData(model))
        for point in place + rng.uniform(-1.4, 1.4, (10, 2)) * envs.robot.tread:
            drop = mujoco.mj_ray(model, data, [*point, 9], [0, 0, -1], np.uint8([1, 0, 0, 0, 0, 0]), True, -1, None)
            found.append([9 - drop, envs.ground(point[None, None])[0, 0]])
    solid, told = np.transpose(found)
    assert np.mean(np.abs(solid - told) < 1e-6) > 0.93 and told.max() > 0.05  # a tilted box leans over its neighbour


def test_steps_have_the_height_and_slopes_the_gradient_that_is_asked():
    line = np.c_[np.arange(-9, 9, 0.01), np.zeros(1800)][None]
    assert set(np.diff(on({"steps": 0.08}).ground(line)[0]).round(6)) == {-0.08, 0, 0.08}
    assert np.abs(np.diff(on({"slope": 0.3}).ground(line)[0])).max() == pytest.approx(0.003)


@pytest.mark.parametrize("env_id", ["Robot-v0", pytest.param("G1-v0", marks=needs_g1)])
def test_a_robot_stands_on_the_top_step_as_on_the_floor(env_id):
    top, floor = on({"steps": 0.08}, env_id=env_id), robots(1, env_id, randomize=False)
    carry(top, 7.5 * top.robot.tread, above=0)
    assert not any(terminated[0] for envs in (top, floor) for _, _, terminated, *_ in hold(envs, 15))
    assert top.data.qpos[0, 2] - floor.data.qpos[0, 2] == pytest.approx(0.48, abs=0.01) and top.touching.all()
    np.testing.assert_allclose(top.base_height(), floor.base_height(), atol=0.01)
    np.testing.assert_allclose(top.foot_forces[0, :, 2].sum(), 9.81 * top.model.body_subtreemass[1], rtol=0.2)


@pytest.mark.parametrize(("who", "sees"), [("none", []), ("critic", ["critic"]), ("actor", ["policy", "critic"])])
def test_the_scan_shows_the_steps_ahead_to_whom_it_is_given(who, sees):
    steps, flat = on({"steps": 0.08}, height_scan=who), on({"steps": 0.08}, height_scan=who)
    flat.terrain.patterns[:] = 0
    assert [key for key, x in steps.observe().items() if np.ptp(x - flat.observe()[key]) > 0.07] == sees


def test_a_policy_for_terrain_can_be_tried_on_a_flat_floor():
    steps = robots(terrain={"steps": 0.08}, height_scan="actor")
    for flat in (robots(terrain={"steps": 0}, height_scan="actor"), robots(height_scan="actor")):
        assert flat.single_observation_space == steps.single_observation_space and np.ptp(flat.scan(), 1).max() == 0


def test_the_scan_turns_with_the_robot_and_is_mirrored():
    envs = on({"steps": 0.08}, height_scan="actor")
    carry(envs, 4 * envs.robot.tread + 0.01)
    views = []
    for sign in (1, -1):
        envs.put(0, np.r_[envs.data.qpos[0, :3], 0.8, 0, 0, 0.6 * sign, envs.default_pose], 0)
        views.append(envs.observe()["policy"][0])
    order, _ = envs.mirror["policy"]
    np.testing.assert_allclose(views[0][order][-27:], views[1][-27:])
    assert not np.allclose(views[0][-27:], views[1][-27:])


def test_the_ground_gets_easier_after_failures_harder_after_successes_and_is_full_size_for_each_seed():
    envs = on({"steps": 0.08}, max_episode_steps=5)
    hold(envs, 60)  # it stands, where it is told to go
    assert envs.terrain.levels["steps"][0] < 0.2 and envs.terrain.patterns.max() < 0.2
    for _ in range(80):
        envs.data.qvel[0, 0], envs.data.qpos[0, 2] = 0.8, 0.5
        hold(envs, 1)
    assert envs.terrain.levels["steps"][0] == 1

    hold(envs, 60)
    envs.reset(seed=0)
    assert envs.terrain.levels["steps"][0] == 1
    fixed = on({"steps": 0.08}, max_episode_steps=5, curriculum=False)
    assert hold(fixed, 60)[-1][4]["log"]["level_steps"] == 1


def test_the_filmed_ground_is_the_simulated_one():
    env = gym.make("Robot-v0", description=DOG, terrain={"steps": 0.08}).unwrapped
    env.reset(seed=1)
    model, data = env.scene()
    model.geom_group[:] = model.geom_bodyid > 0
    drop = mujoco.mj_ray(model, data, [1.3, 0, 9], [0, 0, -1], np.uint8([1, 0, 0, 0, 0, 0]), True, -1, None)
    assert 0.1 < 9 - drop == pytest.approx(env.robots.ground(np.array([[[1.3, 0]]]))[0, 0])


@pytest.mark.parametrize(
    ("env_id", "terrain", "words"),
    [
        ("Robot-v0", {"stairs": 0.1}, "rough, slope or steps"),
        ("Robot-v0", {"steps": 8}, "up to 1"),
        ("Robot-v0", {"steps": 0.9}, "within a tile's side"),
        ("Track-v0", {"steps": 0.1}, "for walking on command"),
    ],
)
def test_ground_that_cannot_be_had_is_refused(env_id, terrain, words):
    with pytest.raises(KitError, match=words):
        gym.make_vec(env_id, 1, description=DOG, terrain=terrain)
