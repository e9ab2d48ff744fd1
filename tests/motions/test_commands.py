"""Robot-v0's commands, the clock of its gait, and how clips are matched with commands."""

import collections

import numpy as np
import pytest
from dog_clips import DOG, hold, robots, write_walk
from hypothesis import given
from hypothesis import strategies as st

from amp_kit.legged.commands import KINDS, Coverage, draw_command, kind_of
from amp_kit.legged.description import read_description
from amp_kit.legged.gait import clip_stride, measure_stride, travel_of
from amp_kit.loading import load_motion
from ppo_kit.errors import KitError

JOYSTICK = dict(forward=[-0.5, 1], sideways=[-0.3, 0.3], turn=[-0.8, 0.8])
RANGES = st.lists(st.sampled_from([-1, -0.2, 0, 0.3, 2]), min_size=2, max_size=2).map(sorted)


def drawn(count=2000, **keys):
    description, rng = read_description(DOG, **keys), np.random.default_rng(0)
    return np.array([draw_command(description, rng) for _ in range(count)])


def test_every_kind_of_command_is_drawn_and_standing_as_often_as_is_asked():
    counts = collections.Counter(map(kind_of, drawn(**JOYSTICK, standing=0.3)))
    assert set(counts) == set(KINDS) and min(counts.values()) > 50
    assert counts["stand"] == pytest.approx(600, abs=60)
    assert set(map(kind_of, drawn(**JOYSTICK, standing=0, single_axis=0))) == {"mixed"}


@given(RANGES, RANGES, RANGES)
def test_no_command_leaves_its_ranges_unless_standing_is_asked_for(forward, sideways, turn):
    commands = drawn(50, forward=forward, sideways=sideways, turn=turn)
    low, high = np.transpose([forward, sideways, turn])
    assert ((low <= commands) & (commands <= high)).all()


def test_a_new_command_is_seen_before_it_is_judged():
    envs = robots(1, **JOYSTICK, standing=0, command_interval=0.1, push=0, noise=0)
    seen, judged = [envs.observe()["policy"][0, 6:9]], []
    for obs, *_, info in hold(envs, 30):
        seen.append(obs["policy"][0, 6:9])
        judged.append(info["command"][0])
    np.testing.assert_allclose(judged, seen[:-1], atol=1e-12)
    assert len(np.unique(judged, axis=0)) == 6


@given(st.floats(0.6, 4), st.floats(0.02, 0.2), st.sampled_from([0, 0.25, 0.5, 0.75]))
def test_a_stride_is_measured_from_the_feet_s_heights(cadence, lift, later):
    cycles = cadence * np.arange(400)[:, None] / 50 - [0, later]
    stride = measure_stride(0.3 + lift * np.cos(2 * np.pi * cycles).clip(0) ** 2, dt=0.02)
    assert (stride.cadence, stride.lift) == pytest.approx((cadence, lift), rel=0.06)
    assert np.exp(2j * np.pi * stride.phases[1]) == pytest.approx(np.exp(2j * np.pi * later), abs=0.1)


def clock_rate(envs):
    angles = [np.arctan2(*obs["policy"][0, -3:-1]) for obs, *_ in hold(envs, 11)]
    return np.ptp(np.unwrap(angles)) / (2 * np.pi) / 0.2


def test_the_clock_has_the_clip_s_cadence_and_order_of_feet_unless_the_description_has_its_own():
    trots, paces, hurries = robots(forward=0.6), robots(forward=0.6), robots(cadence=3)
    pace = load_motion(write_walk(cadence=1.2, legs=(0, 0.5, 0, 0.5)), trots.model, trots.dt)
    paces.walk_like([clip_stride(trots.robot, pace, trots.dt)])
    hurries.load_state_dict(paces.state_dict())
    assert trots.gait.phases.tolist() == [0, 0.5, 0.5, 0] and paces.gait.phases.tolist() == [0, 0.5, 0, 0.5]
    assert 1.2 <= clock_rate(paces) < 1.25 * 1.2 < clock_rate(trots)
    assert clock_rate(hurries) == pytest.approx(3) and hurries.gait.phases.tolist() == [0, 0.5, 0, 0.5]
    for swerve in ([0.6, 0.3, 0], [0.6, 0, -0.5]):
        paces.command[:] = swerve
        assert clock_rate(paces) == pytest.approx(clock_rate(trots))


@pytest.mark.parametrize("frame", [10, 17, 25, 33])
def test_a_start_from_a_clip_sets_the_clock_and_the_command_by_its_stride(frame):
    envs, times = robots(1, randomize=False, cadence=1.5), np.array([frame - 1, frame])[:, None] / 50
    qpos = np.tile(envs.robot.standing, (2, 1))
    qpos[:, 7::2] -= 0.3 * np.sin(2 * np.pi * (1.5 * times - envs.gait.phases))  # a foot passes forward at its phase
    envs.draw_start = lambda _: (qpos[1], np.r_[0.55, np.zeros(5), 50 * (qpos[1] - qpos[0])[7:]])
    envs.reset(seed=0)
    assert envs.command[0].tolist() == [0.55, 0, 0] and envs.phase[0] == pytest.approx(1.5 * frame / 50, abs=0.03)


def test_the_feet_are_asked_to_step_only_under_a_command_or_after_a_jolt():
    def steps_asked(jolt=0.0, **keys):
        envs = robots(1, randomize=False, **keys)
        hold(envs, 10)
        envs.data.qvel[0, 0] += jolt
        return np.mean([info["log"]["contacts"] for *_, info in hold(envs, 20)]) < 0.9 * envs.terms["contacts"][0]

    assert steps_asked(forward=0.5) and steps_asked(forward=0, jolt=1.2) and not steps_asked(forward=0)


def told_to_step(envs, steps):
    return [obs["policy"][0, -1] for obs, *_ in hold(envs, steps)]


def test_it_steps_on_the_spot_for_a_while_before_it_stands_and_after_a_jolt():
    envs = robots(1, randomize=False, command_interval=100)
    assert all(told_to_step(envs, 20))
    envs.command[:] = 0
    stopping = told_to_step(envs, 70)
    envs.data.qvel[0, 1] += 0.1
    nudged = told_to_step(envs, 20)
    envs.data.qvel[0, 1] += 0.6
    for told in (stopping, told_to_step(envs, 70)):
        assert told == sorted(told, reverse=True) and sum(told) * envs.dt == pytest.approx(1.2, abs=0.03)
    assert not any(nudged)


@pytest.mark.parametrize("curriculum", [True, False])
def test_in_training_only_a_push_is_a_jolt(curriculum):
    envs = robots(1, forward=0, push=0, push_interval=100, max_episode_steps=100, curriculum=curriculum)
    hold(envs, 130)
    envs.data.qvel[0, 1] += 0.6
    assert told_to_step(envs, 1) == [not curriculum]
    envs.data.qvel[0, 1], envs.next_push[0] = 0.9, 0
    assert all(told_to_step(envs, 5))


def test_a_raised_foot_counts_as_marching_only_while_it_is_told_to_stand():
    def marching(forward):
        envs = robots(1, randomize=False, forward=forward, rewards={"marching": 1}, lift=0.1)
        envs.put(0, envs.robot.standing + np.eye(15)[2] * 0.1, 0)
        return hold(envs, 1)[0][-1]["log"]["marching"]

    assert marching(0) == pytest.approx(4, rel=0.05) and marching(0.5) == 0


@pytest.mark.parametrize(("curriculum", "pushes"), [(True, [2, 7, 2]), (False, [2, 2, 2])])
def test_a_copy_that_has_lasted_is_pushed_more_often_until_it_is_seeded_again(curriculum, pushes):
    envs = robots(1, push=1e-6, push_interval=0.4, max_episode_steps=50, curriculum=curriculum)

    def count():
        due = [envs.next_push[0] for _ in range(49) if hold(envs, 1)]
        hold(envs, 1)
        return np.count_nonzero(np.diff(due) > 0)

    first, second = count(), count()
    envs.reset(seed=0)
    assert [first, second, count()] == pushes


def test_a_gait_s_rewards_are_refused_without_a_clock():
    with pytest.raises(KitError, match="swing and contacts must be 0"):
        robots(cadence=0)
    assert robots(cadence=0, rewards={"swing": 0, "contacts": 0}).observe()["policy"].shape == (2, 33)


def coverage(*walks, mirror=False):
    task = robots(1)
    poses = [load_motion(write_walk(**walk), task.model, task.dt) for walk in walks]
    return Coverage([travel_of(task.robot, qpos, task.dt) for qpos in poses], task.dt, mirror)


def test_the_style_counts_only_near_a_clip_or_its_image():
    commands = np.array([[0.6, 0, 1], [0.6, 0, -1], [0, 0, 0], [-0.6, 0, 1]])
    assert coverage(dict(turning=1)).share(commands).tolist() == [1, 0, 0, 0]
    assert coverage(dict(turning=1), mirror=True).share(commands).tolist() == [1, 1, 0, 0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("forward", "slow_share"), [([0.3, 0.5], 1), ([1.9, 2.1], 0), ([0, 2.4], 0.35)])
def test_clips_are_weighted_by_the_commands_that_are_near_them(forward, slow_share):
    description = read_description(DOG, forward=forward, standing=0)
    slow, fast = coverage(dict(speed=0.4), dict(speed=2)).weights(description, ["slow", "fast"])
    assert (slow.sum(), fast.sum()) == pytest.approx((slow_share, 1 - slow_share), abs=0.1)


@pytest.mark.parametrize("speed", [0.06, 0.2])
@pytest.mark.parametrize("keys", [{}, JOYSTICK])
def test_a_clip_that_goes_nowhere_is_said_to_be_far_from_the_commands(keys, speed):
    with pytest.warns(UserWarning, match="No clip is near the commands.*Track-v0"):
        coverage(dict(speed=speed)).weights(read_description(DOG, **keys), ["dance"])
