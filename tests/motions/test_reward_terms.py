"""A described robot's reward terms, and what a user's own term, wrapper or subclass sees of the simulator."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from dog_clips import DOG, hold, robots

from amp_kit.legged.rewards import WEIGHTS
from amp_kit.legged.task import Robots
from ppo_kit.errors import KitError

TERMS = [term.__name__ for term in WEIGHTS["walk"]]
EVERY_TERM = dict(rewards=dict.fromkeys(TERMS, 1), randomize=False)


def logged(envs, steps=1, action=0.0):
    logs = [info["log"] for *_, info in hold(envs, steps, action)]
    return {name: np.array([log[name] for log in logs]) for name in logs[0]}


def test_the_reward_is_the_sum_of_the_logged_terms_each_with_its_weight():
    once, scaled = (robots(1, **EVERY_TERM | dict(rewards=dict.fromkeys(TERMS, weight))) for weight in (1, -3))
    (_, reward, *_, info), (*_, other) = (hold(envs, 3, 0.5)[-1] for envs in (once, scaled))
    assert list(info["log"]) == TERMS and reward[0] == pytest.approx(sum(info["log"].values()))
    assert other["log"] == pytest.approx({name: -3 * x for name, x in info["log"].items()})


def test_torque_power_and_speed_are_in_their_units():
    envs = robots(1, **EVERY_TERM, stiffness=1000, torque_limit=0.01)
    envs.data.qpos[0, 2], envs.model.opt.gravity[:] = 5, 0
    terms = logged(envs, 1, action=4)
    speeds = np.abs(envs.data.qvel[0, 6:])
    assert terms["torque"] == pytest.approx(8 * 0.01**2) and terms["power"] == pytest.approx(0.01 * speeds.sum())
    assert terms["joint_speed"] == pytest.approx(speeds @ speeds) and terms["action_rate"] == 16


def test_only_a_joint_near_its_limit_counts_against_the_limits():
    envs = robots(1, **EVERY_TERM, action_scale=1.0)
    envs.data.qpos[0, 2] = 50
    assert logged(envs, 5)["joint_limits"].max() == 0 < logged(envs, 20, action=4)["joint_limits"][-1]


def test_a_drop_gives_time_in_the_air_and_an_impact_once():
    envs = robots(1, **EVERY_TERM)
    envs.put(0, envs.robot.standing + np.eye(15)[2] * 9.81 * 0.35**2 / 2, 0)
    terms = logged(envs, 20)
    assert terms["air_time"].sum() == pytest.approx(4 * (0.35 - 0.25), abs=0.1) and not terms["air_time"][:16].any()
    assert terms["impact"].sum() == pytest.approx(4 * (9.81 * 0.35) ** 2, rel=0.2)


def test_feet_slip_on_ice_and_not_in_the_air():
    def slip(height):
        envs = robots(1, rewards={"foot_slip": 1}, friction=0.001, push=0)
        hold(envs, 25)
        envs.data.qvel[0, 0], envs.data.qpos[0, 2] = 1, envs.data.qpos[0, 2] + height
        return logged(envs, 3)["foot_slip"][-1]

    assert slip(0) == pytest.approx(4, rel=0.1) and slip(1) == 0


def test_targets_stay_within_the_limits_that_the_export_states():
    envs = robots(action_scale=2.0)
    for action, limits in zip((-4, 4), np.transpose(envs.deployment["joint_limits"]), strict=True):
        hold(envs, 1, action)
        np.testing.assert_allclose(envs.data.ctrl[0], limits)


@pytest.fixture
def own(monkeypatch):
    def own(expression):
        monkeypatch.delitem(sys.modules, "my_terms", raising=False)
        monkeypatch.syspath_prepend(Path.cwd())
        Path("my_terms.py").write_text(f"from os import getcwd\ndef term(task):\n    return {expression}\n")
        return robots(rewards={"my_terms:term": 2}, randomize=False)

    return own


@pytest.mark.parametrize("field", ["actuator_force", "ctrl", "cvel", "ncon", "qfrc_constraint", "xpos"])
def test_a_user_s_term_reads_live_data_from_its_first_step(own, field):
    values = logged(own(f"abs(task.data.{field}).reshape(2, -1).sum(1)"), 8, action=1)["my_terms:term"]
    assert (values > 0).all() and (field == "ctrl" or np.ptp(values) > 0 or field == "ncon")


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("task.data.cfrc_ext", "not computed"),
        ("task.data.contact", "not computed"),
        ("1.0", "one number for each copy"),
    ],
)
def test_what_a_user_s_term_cannot_have_is_refused(own, expression, words):
    with pytest.raises(KitError, match=words):
        hold(own(expression), 1)


@pytest.mark.parametrize(
    "name", ["os:system", "shutil:rmtree", "my_terms:getcwd", "my_terms:nothing", ":term", "torqe"]
)
def test_a_term_must_be_the_task_s_or_a_function_of_the_user_s_own(own, name):
    own("0")
    with pytest.raises(KitError, match=r"a module of yours|no term 'torqe'"):
        robots(rewards={name: 1})


def single(**keys):
    env = gym.make("Robot-v0", description=DOG, **keys)
    env.reset(seed=0)
    return env


def test_a_wrapper_reads_live_data_and_changes_nothing_by_it():
    watched, alone = single(), single()
    data = watched.unwrapped.data
    for _ in range(10):
        assert watched.step(np.ones(8))[1] == alone.step(np.ones(8))[1]
    assert data.ncon and all(np.abs(getattr(data, x)).max() > 0.01 for x in ("actuator_force", "cvel", "cfrc_ext"))
    np.testing.assert_allclose(data.ctrl, watched.unwrapped.robots.default_pose + 0.25)


def test_a_wrapper_s_push_takes_effect_and_its_change_of_the_model_is_refused():
    env = single(push=0)
    env.unwrapped.data.xfrc_applied[1, 2] = 500
    for _ in range(10):
        env.step(np.zeros(8))
    assert env.unwrapped.data.qpos[2] > 0.5
    env.unwrapped.model.body_mass[1] += 1
    env.reset()
    with pytest.raises(KitError, match="would have no effect"):
        env.step(np.zeros(8))


def test_a_robot_that_a_wrapper_puts_elsewhere_has_not_travelled():
    env = single(push=0, forward=0)
    env.unwrapped.data.qpos[0] += 1
    assert np.abs(env.step(np.zeros(8))[4]["velocity_error"]).max() < 0.5 and env.unwrapped.data.qpos[0] > 0.9


class Paid(Robots):
    def __init__(self, num_envs, bonus, **keys):
        super().__init__(num_envs, **keys)
        self.bonus = bonus

    def advance(self, actions):
        rewards, failed = super().advance(actions)
        return rewards + self.bonus, failed


def test_the_single_form_plays_the_subclass_that_is_registered_with_it(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Paid-v0", "amp_kit.legged.single:Robot", vector_entry_point=Paid)
    monkeypatch.setitem(gym.registry, "Paid-v0", spec)
    env = gym.make("Paid-v0", description=DOG, bonus=100)
    env.reset(seed=0)
    assert env.step(np.zeros(8))[1] > 100
