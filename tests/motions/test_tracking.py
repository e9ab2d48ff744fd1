"""Track-v0: the routine that is made of a clip, the task, and where its episodes start."""

import runpy

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from dog_clips import DOG, ON_THE_DOG, write_clip
from harness import ROOT
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from amp_kit.__main__ import main as kit
from amp_kit.legged.practice import Practice
from ppo_kit.errors import KitError


def performers(*motions, count=1, **keys):
    envs = gym.make_vec("Track-v0", count, motions=motions, **dict(description=DOG, randomize=False) | keys)
    envs.reset(seed=0)
    return envs


def play(envs, action=0.0):
    """The steps of the first copy's episode."""
    steps = []
    while not (steps and (steps[-1][2] | steps[-1][3])[0]):
        steps.append(envs.step(np.full(envs.action_space.shape, action)))
    return steps


@pytest.fixture
def trot():
    runpy.run_path(str(ROOT / "examples" / "dog" / "make_trot.py"), run_name="__main__")
    kit(["convert", "trot.pkl", "trot.npz", "--loop", *ON_THE_DOG])
    return "trot.npz"


def test_a_performance_goes_smoothly_from_the_default_stand_through_the_clip_and_back(trot):
    envs = performers(trot)
    routine, (_, first, _) = envs.routine, envs.spans[0]
    for end in (0, -1):
        np.testing.assert_allclose(routine.qpos[end, 2:], envs.robot.standing[2:], atol=1e-6)
        np.testing.assert_allclose(routine.qvel[end], 0, atol=1e-9)
    clip = envs.clips[0].qpos
    np.testing.assert_allclose(routine.given[first : first + len(clip), 3:], clip[:, 3:])
    assert np.abs(np.diff(routine.qpos, axis=0)).max() <= 1.05 * np.abs(np.diff(clip, axis=0)).max()


def test_an_episode_that_lasts_is_truncated_at_the_end_as_a_success():
    envs = performers(write_clip())
    *before, (_, _, terminated, truncated, info) = play(envs)
    assert len(before) + 2 == len(envs.routine.time) and truncated[0] and not terminated[0] and info["success"][0]
    assert not any(step[4]["success"][0] for step in before)

    envs.try_clip(0)
    envs.reset(seed=0)
    assert [step[4]["clip_time"][0] for step in play(envs)] == pytest.approx(np.arange(1, 51) / 50)


def test_an_episode_fails_when_the_clip_does_what_the_robot_does_not():
    def fly(qpos):
        qpos[25:, 2] += 0.2

    envs = performers(write_clip(edit=fly))
    _, _, terminated, _, info = play(envs)[-1]
    assert terminated[0] and not info["success"][0] and info["clip_time"][0] == pytest.approx(0.5)


@pytest.mark.parametrize(("turn", "place"), [(np.pi / 2, 3), (-np.pi / 2, -20)])  # the friction's cone is square
def test_nothing_depends_on_where_the_clip_takes_place_or_which_way_it_faces(turn, place):
    here, there = performers(write_clip()), performers(write_clip(turn=turn, place=(place, 1)))
    for _ in range(10):
        (ours, reward, *_), (theirs, same, *_) = (envs.step(np.full((1, 8), 0.5)) for envs in (here, there))
    assert reward == pytest.approx(same, abs=1e-5)
    for key in ours:
        np.testing.assert_allclose(ours[key], theirs[key], atol=1e-4)


def test_the_actor_sees_neither_its_position_nor_its_speed():
    envs = performers(write_clip(), count=2)
    envs.data.qpos[1, :3] += 0.05
    envs.data.qvel[1, :3] += 0.5
    envs.measure()
    np.testing.assert_array_equal(*envs.sense(slice(None)))
    policy, critic = (envs.observe()[key] for key in ("policy", "critic"))
    assert np.array_equal(*policy) and not np.array_equal(*critic)


def test_a_robot_in_the_clip_s_state_has_no_error_and_a_known_one_is_measured():
    envs = performers(write_clip())
    envs.try_clip(0)
    envs.reset(seed=0)
    np.testing.assert_allclose(envs.observe()["amp"], 0, atol=1e-9)

    qpos = envs.data.qpos[0].copy()
    qpos[:2] += 3
    qpos[3:7] = Rotation.from_euler("z", 0.5).as_quat(scalar_first=True)
    envs.put(0, qpos, 0)
    gap = envs.compare()
    assert np.abs(gap.bodies).max() < 1e-9 and gap.angle[0] == pytest.approx(0.5)

    qpos[envs.columns[0]] += np.pi / 3  # the knee, 0.18 m down the thigh, moves by as much
    envs.put(0, qpos, 0)
    assert np.linalg.norm(envs.compare().bodies[0], axis=1).max() >= 0.18 - 1e-9


def test_the_servos_are_aimed_so_that_the_robot_bears_its_weight():
    def sag(aided):
        envs = performers(write_clip(), stiffness=15.0)
        envs.try_clip(0, aided=aided)
        envs.reset(seed=0)
        return np.mean([step[4]["tracking_error"] for step in play(envs)])

    assert sag(aided=True) < sag(aided=False) / 2


def test_a_clip_that_leans_beyond_its_feet_is_moved_back_over_them_and_scored_as_given():
    def lean(qpos):
        qpos[:, 7::2], qpos[:, 8::2] = 1.3, -0.4  # all four feet are far behind the hips
        qpos[:, 2] -= 0.2

    envs = performers(write_clip(seconds=3, edit=lean))
    routine, middle = envs.routine, envs.spans[0, 1] + 75
    assert routine.qpos[middle, 0] < routine.given[middle, 0] - 0.01
    assert routine.moved[middle, envs.marks[1:], 0].min() > 0.005
    envs.frame[:] = middle - 1
    envs.put(0, routine.given[middle], 0)
    envs.judge()
    assert envs.info["tracking_error"][0] < 1e-6


def test_a_jump_that_swerves_in_the_air_is_put_on_its_parabola():
    def jump(qpos):
        times = np.arange(21) / 50
        qpos[15:36, 2] += 9.81 * times * (0.4 - times) / 2
        qpos[22:28, 1] += 0.05

    envs = performers(write_clip(edit=jump))
    centre = envs.routine.centre[envs.spans[0, 1] :][18:33]
    np.testing.assert_allclose(np.diff(centre, 2, axis=0) * 50**2, [[0, 0, -9.81]] * 13, atol=0.3)


def test_targets_stay_within_the_joints_limits():
    envs = performers(write_clip(), action_scale=2.0)
    for action, limit in zip((-4, 4), envs.model.jnt_range[envs.robot.joints].T, strict=True):
        added = envs.routine.torque[0] / envs.robot.stiffness
        np.testing.assert_allclose(envs.targets(np.full((1, 8), action))[0] - added, limit)


def test_a_loop_goes_on_from_where_it_ended_and_each_lap_looks_the_same(trot):
    envs = performers(trot, laps=3)
    routine, first, lap = envs.routine, envs.spans[0, 1], len(envs.clips[0].qpos) - 1
    places = routine.given[first + lap * np.arange(4), 0]
    assert np.diff(places) == pytest.approx([places[1] - places[0]] * 3) and places[1] > places[0] + 2
    half = first + lap // 2 + np.arange(lap)  # across a seam, and far from the transitions
    np.testing.assert_allclose(routine.cue[half], routine.cue[half + lap], atol=0.02)

    kit(["convert", "trot.pkl", "once.npz", *ON_THE_DOG])
    kit(["convert", "trot.pkl", "part.npz", "--loop", "--end", "2", *ON_THE_DOG])  # the part is the cycle
    assert [clip.loops for clip in performers("once.npz", "part.npz", trot).clips] == [False, True, True]


def test_what_the_robot_cannot_do_is_said_with_its_time():
    def overdo(qpos):
        qpos[10, 7] += 0.5
        qpos[20:30, 2] -= 0.05
        qpos[40:, 8] = -0.1

    lines = "\n".join(performers(write_clip(edit=overdo), speed_limit={"front_left_hip": 20}).problems())
    assert "bow.npz: limit: front_left_knee reaches -0.10" in lines and "(at 0.80 s; 11 of 51 frames)" in lines
    assert "speed: front_left_hip reaches 25." in lines and "over 20 (at 0." in lines and "cm below it (at 0." in lines
    assert performers(write_clip()).problems() == ["bow.npz: within the robot's limits"]


def test_no_episode_starts_under_the_floor():
    def sink(qpos):
        qpos[:, 2] -= 0.05

    envs = performers(write_clip(edit=sink))
    data = mujoco.MjData(envs.model)
    for qpos in envs.routine.qpos:
        data.qpos[:] = qpos
        mujoco.mj_forward(envs.model, data)
        assert data.contact.dist.min(initial=0) > -0.002


def test_starts_gather_before_the_failures_and_leave_when_those_do():
    practice, rng = Practice(np.array([[0, 80, 999]]), 0.02, 0.9, np.ones(1)), np.random.default_rng(0)
    frames = np.arange(1000)

    def starts(failing, passes):
        for _ in range(passes):
            practice.count(frames, frames == failing)
        return np.array([practice.draw(rng) for _ in range(2000)])

    drawn = starts(700, 50)
    assert np.mean((drawn > 600) & (drawn <= 700)) > 0.4 and practice.hazard.sum() == pytest.approx(1, abs=0.1)
    assert np.mean(drawn == 80) > 0.05 and np.mean(drawn == 0) > 0.08 and len(np.unique(drawn // 100)) == 10
    drawn = starts(300, 300)
    assert np.mean((drawn > 200) & (drawn <= 300)) > 0.4 > 0.1 > np.mean((drawn > 600) & (drawn <= 700))


@given(st.lists(st.integers(3, 400), min_size=1, max_size=4), st.integers(0, 99))
def test_a_start_always_leaves_a_step_to_take_in_its_own_clip(lengths, seed):
    ends, rng = np.cumsum(lengths), np.random.default_rng(seed)
    spans = np.c_[ends - lengths, ends - lengths + 1, ends - 1]
    practice = Practice(spans, 0.02, 0.9, rng.random(len(lengths)) + 0.1)
    practice.count(np.arange(ends[-1]), rng.random(ends[-1]) < 0.1)
    assert not {practice.draw(rng) for _ in range(200)} & set(spans[:, 2])


def test_confidence_comes_as_failures_go():
    practice, frames = Practice(np.array([[0, 80, 999]]), 0.02, 0.9, np.ones(1)), np.arange(1000)
    for failing, wanted in ((frames % 50 == 0, 0), (frames == 700, 1), (frames % 50 == 0, 0)):
        for _ in range(300):
            practice.count(frames, failing)
        assert practice.confidence == pytest.approx(wanted, abs=0.1)


def test_with_confidence_a_stagger_ends_no_training_episode_and_pushes_come_sooner():
    def stagger(confidence):
        envs = performers(write_clip(), randomize=True, push_interval=100)
        envs.practise(0, ()).confidence = confidence
        envs.reset(seed=0)
        envs.data.qvel[0, 1], envs.data.qpos[0, 2], due = 0.8, envs.data.qpos[0, 2] + 0.01, envs.next_push[0]
        return envs.advance(np.zeros((1, 8)))[1][0], due - envs.next_push[0]

    assert stagger(0) == (True, pytest.approx(0, abs=0.01)) and stagger(1) == (False, pytest.approx(2, abs=0.01))


def test_several_clips_are_practised_by_their_weights():
    envs = performers(write_clip("short.npz"), write_clip("long.npz", seconds=6), count=400)
    envs.practise(0.9, (3, 1))
    envs.reset(seed=0)
    assert np.mean(envs.frame < envs.spans[1, 0]) == pytest.approx(0.75, abs=0.06)
    assert ((envs.frame < envs.spans[1, 0]) == (envs.goal < envs.spans[1, 0])).all()


@pytest.mark.parametrize("env_id", ["Robot-v0", "Track-v0"])
def test_both_tasks_weigh_and_log_reward_terms_and_draw_dynamics(env_id):
    clips = {"motions": [write_clip()]} if env_id == "Track-v0" else {}
    results = []
    for rewards in ({"action_rate": 0}, {"action_rate": -0.5}):
        envs = gym.make_vec(env_id, 2, description=DOG, rewards=rewards, **clips)
        envs.reset(seed=0)
        results.append(envs.step(np.full((2, 8), 2.0)))
    (_, plain, *_), (_, charged, _, _, info) = results
    assert charged - plain == pytest.approx([-2, -2]) and info["log"]["action_rate"] == -2
    assert (envs.dynamics[0] != envs.dynamics[1]).all()


def test_laps_are_refused_where_no_clip_loops(trot):
    with pytest.raises(KitError, match="convert it with --loop"):
        performers(write_clip(), laps=3)
    assert [clip["laps"] for clip in performers(write_clip(), trot, laps=3).deployment["clips"]] == [1, 3]


def test_a_batch_performs_each_clip_equally_often_and_exports_each_under_a_name_of_its_own(trot):
    envs = performers(write_clip(), trot, write_clip(), count=6)
    assert envs.frame.tolist() == envs.spans[:, 0].tolist() * 2
    assert [clip["name"] for clip in envs.deployment["clips"]] == ["bow-1", "trot", "bow-3"]


def test_practice_that_always_starts_from_the_stand_reaches_the_end(trot):
    envs = performers(trot)
    envs.practise(0, ())
    envs.reset(seed=0)
    assert envs.goal[0] == envs.spans[0, 2] > 5 / envs.dt


def test_a_description_may_hold_keys_for_one_task_alone(tmp_path):
    model = str(ROOT / "examples" / "dog" / "dog.xml")
    (tmp_path / "two.toml").write_text(f"model = '{model}'\nstiffness = 30\n[track.stiffness]\n'*_knee' = 50")
    assert gym.make_vec("Robot-v0", 1, description="two.toml").deployment["stiffness"] == [30] * 8
    assert gym.make_vec("Track-v0", 1, description="two.toml").deployment["stiffness"] == [30, 50] * 4
    assert gym.make_vec("Track-v0", 1, description="two.toml", stiffness=9).deployment["stiffness"] == [9] * 8


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"forward": 1}, "the clip says where to go"),
        ({"rewards": {"speed": 1}}, "no term 'speed'"),
        ({"laps": 0}, "1 or more"),
        ({"laps": 10**9}, "may last 200,000"),
        ({"motions": "trot.npz"}, "a list of files"),
        ({"motions": 5}, "a list of files"),
        ({"motions": []}, "--motions"),
        ({"motions": ["gone.npz"]}, "gone.npz"),
    ],
)
def test_a_mistake_is_named(trot, keys, words):
    with pytest.raises(KitError, match=words):
        gym.make_vec("Track-v0", 1, **{"description": DOG, "motions": [trot]} | keys).reset()
