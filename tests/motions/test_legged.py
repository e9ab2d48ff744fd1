"""Robot-v0: description files, the model that is built from one, and the task."""

import contextlib
import dataclasses
import shutil
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from dog_clips import DOG, hold, robots
from gymnasium.utils.env_checker import check_env
from harness import ROOT, needs_g1
from hypothesis import given
from hypothesis import strategies as st

from amp_kit.edits import mirror_qpos
from amp_kit.legged.description import KINDS, Description, read_description
from ppo_kit.errors import KitError

DOG_XML = Path(DOG).with_suffix(".xml").read_text()
ANT = str(Path(gym.__file__).parent / "envs" / "mujoco" / "assets" / "ant.xml")
NO_CLOCK = {"swing": 0, "contacts": 0}
G1 = pytest.param("G1-v0", {}, marks=needs_g1)


def edited_dog(*swaps):
    text = DOG_XML
    for old, new in swaps:
        assert old in text
        text = text.replace(old, new)
    Path("edited.xml").write_text(text)
    return "edited.xml"


def test_every_key_of_a_description_is_checked_and_documented():
    page = (ROOT / "docs" / "own-robot.md").read_text()
    assert set(KINDS) == {field.name for field in dataclasses.fields(Description)}
    assert [key for key in KINDS if f"`{key}`" not in page] == []


@pytest.mark.parametrize(
    "save",
    [lambda text: b"\xef\xbb\xbf" + text, lambda text: text.replace(b"\n", b"\r\n"), lambda text: text.strip()],
    ids=["BOM", "CRLF", "no last newline"],
)
def test_a_description_as_editors_save_it_is_read_alike(save):
    Path("plain.toml").write_bytes(Path(DOG).read_bytes())
    Path("saved.toml").write_bytes(save(Path(DOG).read_bytes()))
    assert read_description("saved.toml") == read_description("plain.toml")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("stifness = 3", "no key 'stifness': use stiffness"),
        ("stiffness = -3", "above 0"),
        ("stiffness = nan", "above 0"),
        ("forward = [1, 0]", "low, high"),
        ('forward = "0,5"', "low, high"),
        ("history = 0", "from 1 to 100"),
        ("latency = 10", "within control_period"),
        ('feet = "foot"', "a list of body names"),
        ('feet = ["*_paw"]', "matches none of trunk"),
        ('[damping]\n"*_elbow" = 1', "damping: '*_elbow' matches none of front_left_hip"),
        ("[damping]\nforward = 1.0", "damping: 'forward' matches none"),
        ('[default_pose]\n"*_knee" = -80', "front_left_knee is -80, outside -2.60 to -0.20 (radians)"),
        ('package = "no_such_robot"', "pip install no_such_robot"),
        ('package = "os.path"', "name of a Python package"),
        ("stiffness: 3", "line 2"),
        ("#" * 2**20, "over 1 MB"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_in_a_description_is_named(text, words):
    shutil.copy(Path(DOG).with_suffix(".xml"), "dog.xml")
    Path("bad.toml").write_text(f'model = "dog.xml"\n{text}')
    with pytest.raises(KitError) as error:
        robots(description="bad.toml")
    assert words in str(error.value)


JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["*", "*_hip", "["]), inner),
)


@given(JSON)
@pytest.mark.parametrize("key", KINDS)
def test_any_value_of_any_key_is_read_or_refused(key, value):
    with contextlib.suppress(KitError):
        description = read_description(DOG, **{key: value})
        assert key in ("model", "default_pose") or getattr(description, key) == value


@pytest.mark.parametrize(
    ("swap", "words"),
    [
        (('<freejoint name="root"/>', ""), "needs a <freejoint/>"),
        (('name="trunk" pos', 'name="trunk" euler="1.57 0 0" pos'), "X forward and Z up"),
        (('name="trunk" pos', 'name="trunk" euler="0 0 1.57" pos'), "X forward and Z up"),
        (('type="plane" size="0 0 1"', 'type="box" size="9 9 0.01"'), "must be one plane.*fixed box, floor"),
        (('contype="1"', 'contype="0"'), "no geom of the robot collides"),
        (("</actuator>", '<motor joint="front_left_hip"/></actuator>'), "no more than one actuator"),
        (("</mujoco>", ""), "MuJoCo cannot load"),
    ],
)
def test_a_model_that_cannot_serve_is_refused(swap, words):
    with pytest.raises(KitError, match=words):
        robots(model=edited_dog(swap))


def test_a_model_without_a_floor_or_actuators_gets_both_and_stands():
    floor, actuators = DOG_XML[DOG_XML.index('<geom name="floor"') :].split("\n")[0], DOG_XML.split("</worldbody>")[1]
    envs = robots(model=edited_dog((floor, ""), (actuators, "</mujoco>")), push=0)
    assert envs.model.nu == 8 and [envs.model.body(foot).name[-4:] for foot in envs.robot.feet] == ["foot"] * 4
    assert not any(terminated.any() for _, _, terminated, *_ in hold(envs, 100))
    assert envs.touching.all()


def test_feet_are_the_lowest_bodies_of_the_limbs_even_if_some_are_off_the_floor():
    assert (
        robots(default_pose={"rear_*_hip": 0.95, "rear_*_knee": -1.8}).deployment["feet"] == robots().deployment["feet"]
    )
    humanoid = robots(description=None, model=str(Path(ANT).with_name("humanoid.xml")))
    assert humanoid.deployment["feet"] == ["right_foot", "left_foot"]


def test_a_table_among_the_arguments_is_laid_over_the_file_s():
    assert robots(default_pose={"rear_*_hip": 0.9}).deployment["default_pose"] == [0.7, -1.4] * 2 + [0.9, -1.4] * 2
    Path("stiff.toml").write_text(f"model = '{Path(DOG).with_suffix('.xml')}'\nstiffness = 30")
    assert robots(description="stiff.toml", stiffness={"*_knee": 9}).deployment["stiffness"] == [30, 9] * 4


def test_the_model_s_own_gains_and_limits_hold_unless_the_description_has_others():
    told = robots(stiffness={"*": 30, "rear_*": 40, "rear_left_knee": 50}, torque_limit={"*_hip": 9}).deployment
    assert told["stiffness"] == [30, 30, 30, 30, 40, 50, 40, 40]
    assert told["damping"] == [2] * 8 and told["torque_limit"] == [9, 25] * 4
    assert robots(description=None, model=ANT).deployment["torque_limit"] == [150] * 8  # a motor's gear


def test_an_action_moves_its_joint_to_the_deployed_target():
    envs = robots(model=edited_dog(("<option ", '<option gravity="0 0 0" ')), action_scale=0.1, randomize=False)
    envs.data.qpos[:, 2] = 5
    hold(envs, 30, action=2.0)
    np.testing.assert_allclose(envs.data.qpos[0, 7:], [0.9, -1.2] * 4, atol=1e-3)


@pytest.mark.parametrize(
    "change",
    [{"friction": 0.1}, {"mass": 1.5}, {"gains": 0.5}, {"latency": 0.01}, {"push": 1.0}],
    ids=lambda change: next(iter(change)),
)
def test_each_randomization_changes_the_motion(change):
    calm = dict(friction=1, mass=1, gains=1, latency=0, push=0, noise=0, push_interval=0.1)
    pair = robots(**calm), robots(**calm | change)
    for envs in pair:
        hold(envs, 10, action=1.0)
    assert np.abs(pair[0].state - pair[1].state).max() > 1e-3


def test_a_latency_of_one_period_applies_each_action_a_step_late():
    calm = dict(friction=1, mass=1, gains=1, push=0)
    late, prompt = robots(**calm, latency=0.02), robots(**calm, latency=0)
    for now, before in ((1.0, 0.0), (-1.0, 1.0), (0.5, -1.0)):
        hold(late, 1, now), hold(prompt, 1, before)
    np.testing.assert_array_equal(late.state, prompt.state)


def test_copies_draw_their_own_dynamics_and_do_not_depend_on_each_other():
    many, one = robots(8, seed=10, num_threads=2), robots(1, seed=13)
    assert len(np.unique(many.batch.expand("body_mass")[:, 1])) == 8
    np.testing.assert_array_equal(hold(many, 20, 1.0)[-1][0]["policy"][3], hold(one, 20, 1.0)[-1][0]["policy"][0])


def test_noise_reaches_the_actor_alone():
    noisy, clean = (hold(robots(noise=noise), 3)[-1][0] for noise in (1, 0))
    assert all(np.array_equal(noisy[key], clean[key]) for key in ("critic", "amp"))
    assert 0.1 < np.abs(noisy["policy"] - clean["policy"]).max() <= 1
    np.testing.assert_array_equal(clean["policy"], clean["critic"][:, :36])


def test_the_actor_cannot_see_where_the_robot_is_or_how_fast_it_goes():
    keys = dict(randomize=False, cadence=0, rewards={"swing": 0, "contacts": 0})  # a start sets the clock and command
    moved, still = robots(**keys), robots(**keys)
    state = moved.data.qpos[0].copy(), moved.data.qvel[0].copy()
    state[0][:7], state[1][:3] = (3, 4, 5, 0.6, 0, 0, 0.8), 1.0
    moved.draw_start = lambda _: state
    ours, theirs = moved.reset(seed=0)[0], still.reset(seed=0)[0]
    np.testing.assert_allclose(ours["policy"], theirs["policy"], atol=1e-12)
    assert not np.allclose(ours["critic"], theirs["critic"])


def test_the_history_is_oldest_first_and_starts_afresh_with_each_episode():
    frames = [obs["policy"][0] for obs, *_ in hold(robots(max_episode_steps=4), 4, 1.0)]
    stacks = [obs["policy"][0] for obs, *_ in hold(robots(max_episode_steps=4, history=3), 4, 1.0)]
    np.testing.assert_array_equal(stacks[2], np.concatenate(frames[:3]))
    np.testing.assert_array_equal(stacks[3], np.tile(frames[3], 3))


@pytest.mark.parametrize("wrong", [{"forward": 0.0}, {"sideways": 0.3}, {"turn": -0.8}])
def test_the_reward_is_highest_at_the_command_in_the_robot_s_own_heading(wrong):
    def reward(**command):
        envs = robots(
            1,
            randomize=False,
            averaging=0,
            cadence=0,
            rewards=NO_CLOCK,
            **dict(forward=0.5, sideways=-0.2, turn=0.8) | command,
        )
        envs.draw_start = lambda _: (
            [0, 0, 5, 0.5**0.5, 0, 0, 0.5**0.5, *envs.default_pose],
            [0.2, 0.5, 0, 0, 0, 0.8, *[0] * 8],
        )
        envs.reset()
        log = hold(envs, 1)[0][4]["log"]
        return (log["speed"] + log["turning"]) / (envs.terms["speed"][0] + envs.terms["turning"][0])

    assert reward() > 0.99 and reward(**wrong) < 0.75


def test_a_body_on_the_floor_or_on_its_side_ends_the_episode():
    for keys, root in (({"feet": ["front_*_foot"]}, [0.29, 1, 0]), ({}, [2, 0.7, 0.7]), ({}, [0.1, 1, 0])):
        envs = robots(1, **keys)
        assert not hold(envs, 1)[0][2] or keys
        envs.data.qpos[0, 2:5] = root
        assert hold(envs, 1)[0][2]


@pytest.mark.parametrize(("env_id", "keys"), [("Robot-v0", {"history": 2, "sideways": 0.2, "turn": 0.3}), G1])
def test_the_mirror_image_of_a_step_is_the_step_of_the_mirror_image(env_id, keys):
    envs, rng = robots(2, env_id, randomize=False, **keys), np.random.default_rng(0)
    pose = envs.robot.standing + np.r_[0, 0, -0.002, 0, 0.02, 0, 0.2, rng.uniform(-0.03, 0.03, envs.model.nu)]
    mujoco.mj_normalizeQuat(envs.model, pose)
    starts = [(qpos, 0) for qpos in (pose, mirror_qpos(envs.model, pose[None])[0])]
    envs.draw_start = lambda _: starts.pop(0)
    envs.reset(seed=0)
    envs.command[:], envs.phase[:] = [[0.5, 0.2, 0.3], [0.5, -0.2, -0.3]], [0.1, 0.6]
    envs.frames[:], envs.miss[:] = envs.sense(slice(None))[:, None], 0

    def image(key, x):
        return x[envs.mirror[key][0]] * np.array(envs.mirror[key][1])

    for action in rng.uniform(-0.3, 0.3, (2, envs.model.nu)):
        obs, rewards, *_ = envs.step(np.stack([action, image("action", action)]))
    for key, rows in obs.items():
        np.testing.assert_allclose(image(key, rows[0]), rows[1], atol=0.03, rtol=0.03)  # the G1 is not quite symmetric
    assert rewards[0] == pytest.approx(rewards[1], abs=0.01)


def test_a_lopsided_robot_has_no_mirror_unless_its_sides_are_named():
    model = edited_dog(('name="rear_left_thigh" pos="-0.2 0.11 0"', 'name="rear_left_thigh" pos="-0.2 0.15 0"'))
    with pytest.raises(KitError, match="rear_left_hip has no twin"):
        _ = robots(model=model).mirror
    assert robots(model=model, sides=["left", "right"]).mirror == robots().mirror
    with pytest.raises(KitError, match="symmetric stiffness"):
        _ = robots(stiffness={"*left*": 10}).mirror


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_single_form_is_a_gymnasium_env_that_plays_as_a_copy_does():
    one, envs = gym.make("Robot-v0", description=DOG), robots(seed=3)
    check_env(one.unwrapped, skip_render_check=True)
    one.reset(seed=4)
    for obs, rewards, *_ in hold(envs, 5, 1.0):
        ours, reward, *_ = one.step(np.ones(8))
        assert reward == pytest.approx(rewards[1]) and all(np.array_equal(ours[key], obs[key][1]) for key in obs)
    np.testing.assert_array_equal(one.unwrapped.data.qpos, envs.data.qpos[1])


@pytest.mark.parametrize("env_id", ["Humanoid2D-v0", "Humanoid3D-v0"])
def test_a_batched_humanoid_plays_the_single_one_s_episodes(env_id):
    keys = {"speed": [1, 2], "width": 64} | ({"heading": [-1, 1]} if "3D" in env_id else {})
    envs, one, falls = robots(2, env_id, seed=5, **keys), gym.make(env_id, **keys), 0
    one.reset(seed=6)
    envs.action_space.seed(0)
    for _ in range(80):
        _, rewards, terminated, _, info = envs.step(actions := 0.5 * envs.action_space.sample())
        obs, reward, fell, *_ = one.step(actions[1])
        assert (reward, fell) == (pytest.approx(rewards[1]), terminated[1])
        for key, values in obs.items():
            np.testing.assert_allclose(values, info["final_obs"][key][1], atol=1e-6)
        if fell:
            falls += bool(one.reset())
    assert falls and envs.single_observation_space == one.observation_space


@pytest.mark.parametrize("env_id", ["Humanoid2D-v0", "Humanoid3D-v0"])
def test_a_humanoid_s_mirror_fits_its_physics(env_id):
    envs, rng = robots(2, env_id), np.random.default_rng(0)
    pose = envs.default_motion()["qpos"][7] + rng.uniform(0, 0.1, envs.model.nq)
    mujoco.mj_normalizeQuat(envs.model, pose)
    starts = [(qpos, 0) for qpos in (pose, mirror_qpos(envs.model, pose[None])[0])]
    envs.draw_start = lambda _: starts.pop(0)
    envs.reset(seed=0)
    action, (order, signs) = rng.uniform(-0.3, 0.3, envs.model.nu), envs.mirror["action"]
    for key, rows in envs.step(np.stack([action, action[order] * signs]))[0].items():
        np.testing.assert_allclose(rows[0][envs.mirror[key][0]] * envs.mirror[key][1], rows[1], atol=1e-6)
