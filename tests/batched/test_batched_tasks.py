"""The batched tasks against the installed Gymnasium's."""

import dataclasses
import functools
import inspect
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import WrapperSpec, load_env_creator

import batched_mujoco
from batched_mujoco.tasks import TASKS

pytest.importorskip("mujoco.batch")
every_task = pytest.mark.parametrize("env_id", TASKS)


def both_forms(env_id, num_envs=2, fixed_contacts=False, **kwargs):
    theirs = gym.vector.SyncVectorEnv(
        [lambda: gym.make(env_id, disable_env_checker=True, **kwargs)] * num_envs,
        autoreset_mode=gym.vector.AutoresetMode.SAME_STEP,
    )
    return batched_mujoco.make(env_id, num_envs, fixed_contacts=fixed_contacts, **kwargs), theirs


def assert_close(ours, theirs):
    assert ours.shape == theirs.shape
    if not np.array_equal(ours, theirs):  # most are equal, and this is the quicker check
        np.testing.assert_allclose(ours, theirs, rtol=1e-11, atol=1e-11)


def step_alike(ours, theirs, actions):
    obs, rewards, terminated, truncated, info = ours.step(actions)
    their_obs, their_rewards, their_terminated, their_truncated, their_info = theirs.step(actions)
    assert_close(obs, their_obs)
    assert_close(rewards, their_rewards)
    assert (terminated.tolist(), truncated.tolist()) == (their_terminated.tolist(), their_truncated.tolist())
    assert info["_final_obs"].tolist() == (their_terminated | their_truncated).tolist()
    for copy, ended in enumerate(info["_final_obs"]):
        led_to = their_info["final_obs"][copy] if ended else their_obs[copy]
        assert_close(info["final_obs"][copy], led_to)
    return obs, rewards, terminated, truncated


def play_alike(ours, theirs, steps):
    """Random actions, a few of them out of bounds. Returns the observations, rewards and endings, each over time."""
    assert ours.observation_space == theirs.observation_space
    assert_close(ours.reset(seed=7)[0], theirs.reset(seed=7)[0])
    space = ours.action_space
    actions = np.random.default_rng(0).uniform(-1.1, 1.1, (steps, *space.shape)).astype(np.float32) * space.high
    return map(np.array, zip(*(step_alike(ours, theirs, action) for action in actions), strict=True))


@every_task
@pytest.mark.parametrize("fixed_contacts", [False, True])
def test_whole_episodes_and_the_starts_after_them_are_gymnasiums(env_id, fixed_contacts):
    ours, theirs = both_forms(env_id, 1, fixed_contacts)
    ending_late = env_id in ("HalfCheetah-v5", "Swimmer-v5", "HumanoidStandup-v5")
    *_, terminated, truncated = play_alike(ours, theirs, steps=1005 if ending_late else 205)
    assert (terminated | truncated).any()


@every_task
def test_copies_end_and_restart_each_by_itself(env_id):
    *_, terminated, truncated = play_alike(*both_forms(env_id, num_envs=3, max_episode_steps=25), steps=60)
    assert (terminated | truncated).sum(axis=0).min() >= 2


@every_task
def test_spaces_and_timing_are_gymnasiums(env_id):
    ours, theirs = both_forms(env_id)
    for name in ("single_observation_space", "single_action_space", "action_space"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert ours.metadata["autoreset_mode"] == theirs.metadata["autoreset_mode"]
    assert ours.dt == theirs.envs[0].unwrapped.dt
    assert ours.max_episode_steps == ours.spec.max_episode_steps == theirs.envs[0].spec.max_episode_steps


@pytest.mark.parametrize("env_id", ["Ant-v5", "Humanoid-v5", "HumanoidStandup-v5"])
def test_contact_forces_are_among_what_is_compared(env_id):
    obs, *_ = play_alike(*both_forms(env_id), steps=30)
    assert np.abs(obs[..., -78:]).max() >= 1


@every_task
def test_kwargs_have_gymnasiums_names_and_defaults(env_id):
    theirs = inspect.signature(load_env_creator(gym.spec(env_id).entry_point)).parameters
    ours = batched_mujoco.make(env_id, 1)
    assert {name: getattr(ours, name) for name in ours.options()} == {n: theirs[n].default for n in ours.options()}


@functools.cache
def played_once(env_id, **kwargs):
    return list(play_alike(*both_forms(env_id, num_envs=1, **kwargs), steps=20))


RANGES = {  # narrow enough to matter within a few steps; lists, as JSON gives them
    "healthy_z_range": [1.3, 1.39],
    "healthy_angle_range": [-0.01, 0.02],
    "healthy_state_range": [-0.5, 1.0],
    "contact_force_range": [0.1, 5.0],
    "contact_cost_range": [0.01, 0.02],
    "impact_cost_range": [0.01, 0.02],
}


@pytest.mark.parametrize(("env_id", "name"), [(env_id, name) for env_id in TASKS for name in TASKS[env_id].options()])
def test_each_kwarg_does_what_it_does_in_gymnasium(env_id, name):
    default = getattr(TASKS[env_id], name)
    value = RANGES.get(name) or (not default if isinstance(default, bool) else 2 * default)
    assert batched_mujoco.supports(env_id, **{name: value})
    always = {"healthy_z_range": (5.0, 6.0)} if name == "terminate_when_unhealthy" else {}
    changed = play_alike(*both_forms(env_id, num_envs=1, **always, **{name: value}), steps=20)
    assert not all(map(np.array_equal, changed, played_once(env_id, **always)))


@every_task
@pytest.mark.parametrize("fault", ["nan action", "huge velocity", "huge force"])
@pytest.mark.filterwarnings("ignore")
def test_an_unstable_copy_behaves_as_in_gymnasium(env_id, fault):
    ours, theirs = both_forms(env_id)
    play_alike(ours, theirs, steps=2)
    actions, their_data = np.full(ours.action_space.shape, 0.3), theirs.envs[0].unwrapped.data
    if fault == "nan action":
        actions[0, 0] = np.nan
    elif fault == "huge velocity":
        ours.data.qvel[0, 0] = their_data.qvel[0] = 1e12
    else:
        ours.data.qfrc_applied[0, 0] = their_data.qfrc_applied[0] = 1e20
    step_alike(ours, theirs, actions)
    step_alike(ours, theirs, np.zeros_like(actions))


def test_reseeding_some_copies_and_resetting_without_a_seed_follow_gymnasium():
    ours, theirs = both_forms("Ant-v5", num_envs=3)
    play_alike(ours, theirs, steps=15)
    for seed, mask in [(None, [True, False, True]), ([1, None, 3], [True, True, False]), (None, [True] * 3)]:
        obs, their_obs = (env.reset(seed=seed, options={"reset_mask": np.array(mask)})[0] for env in (ours, theirs))
        np.testing.assert_array_equal(obs, their_obs)
        step_alike(ours, theirs, np.ones(ours.action_space.shape))


@pytest.mark.parametrize("env_id", ["Hopper-v5", "Humanoid-v5"])
def test_a_copy_given_other_parameters_matches_gymnasium_on_a_model_so_edited(env_id):
    import mujoco

    ours, theirs = both_forms(env_id, num_envs=3)
    model = theirs.envs[1].unwrapped.model
    model.body_mass[1] *= 2
    model.geom_friction[:] *= 0.1
    model.actuator_gear[:] *= 0.5
    mujoco.mj_setConst(model, mujoco.MjData(model))
    edited = {name: getattr(model, name) for name in ("body_mass", "geom_friction", "actuator_gear")}
    ours.set_parameters([1], **edited)
    play_alike(ours, theirs, steps=50)
    ours.set_parameters([1], **edited)  # within an episode, it disturbs nothing
    step_alike(ours, theirs, np.ones(ours.action_space.shape))


@pytest.mark.parametrize(("given", "limit"), [(None, 50), (-1, None), (60, 60)])
def test_the_time_limit_is_read_as_gym_make_reads_it(given, limit):
    ours, theirs = both_forms("Reacher-v5", max_episode_steps=given)
    play_alike(ours, theirs, steps=65)
    assert ours.max_episode_steps == limit


def test_kwargs_and_a_limit_in_the_registry_are_honoured(monkeypatch):
    spec = dataclasses.replace(gym.spec("Hopper-v5"), kwargs={"healthy_reward": 3.0}, max_episode_steps=4)
    monkeypatch.setitem(gym.registry, "Hopper-v5", spec)
    *_, truncated = play_alike(*both_forms("Hopper-v5"), steps=5)
    assert truncated[3].all()


@pytest.mark.parametrize(
    ("env_id", "kwargs", "registered", "cause"),
    [
        ("Hopper-v4", {}, {}, "the batched tasks are"),
        ("Hopper-v5", {"xml_file": "mine.xml"}, {}, "lacks xml_file"),
        ("Hopper-v5", {"render_mode": "rgb_array"}, {}, "lacks render_mode"),
        ("HalfCheetah-v5", {"healthy_reward": 1.0}, {}, "lacks healthy_reward"),
        ("Hopper-v5", {}, {"kwargs": {"xml_file": "mine.xml"}}, "lacks xml_file"),
        ("Hopper-v5", {}, {"entry_point": "mine:HopperEnv"}, "no longer registered"),
        ("Hopper-v5", {}, {"additional_wrappers": (WrapperSpec("Mine", "mine:Mine", {}),)}, "no longer registered"),
    ],
)
def test_what_would_be_another_task_is_refused(env_id, kwargs, registered, cause, monkeypatch):
    if registered:
        monkeypatch.setitem(gym.registry, env_id, dataclasses.replace(gym.spec(env_id), **registered))
    assert not batched_mujoco.supports(env_id, **kwargs)
    with pytest.raises(ValueError, match=cause):
        batched_mujoco.make(env_id, 2, **kwargs)


def test_a_mujoco_without_batch_supports_nothing(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco.batch", None)
    assert not batched_mujoco.supports("Hopper-v5")
    with pytest.raises(ValueError, match="MuJoCo 3.17"):
        batched_mujoco.make("Hopper-v5", 2)


def test_fixed_contacts_refuse_a_friction_that_they_would_ignore():
    with pytest.raises(ValueError, match="pair_friction"):
        batched_mujoco.make("Ant-v5", 1, fixed_contacts=True).set_parameters(geom_friction=0.1)
