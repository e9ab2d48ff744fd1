"""The vector env itself: threads, forks, bad input, and the subclass that its page of the docs shows."""

import gc
import multiprocessing
import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
import pytest

from batched_mujoco import make

pytest.importorskip("mujoco.batch")
ROOT = Path(__file__).parents[2]


def play(env, seed, steps=40):
    """(steps, N, ...) of everything that the env returns, under actions that depend on a copy's observation alone."""
    obs, seen = env.reset(seed=seed)[0], []
    for _ in range(steps):
        actions = np.sin(100 * obs[:, : env.model.nu])
        obs, rewards, terminated, truncated, info = env.step(actions)
        seen.append(np.column_stack([obs, info["final_obs"], rewards, terminated, truncated]))
    return np.array(seen)


@pytest.fixture
def swing_up():
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/batched-mujoco.md").read_text(), re.DOTALL):
        exec(example, names)
    return names["SwingUp"]


@pytest.mark.parametrize("env_id", ["Hopper-v5", "Humanoid-v5", "Pusher-v5"])
def test_results_depend_neither_on_threads_nor_on_how_copies_are_shared_out(env_id):
    together = play(make(env_id, 3, num_threads=2), seed=5)
    apart = np.concatenate([play(make(env_id, 1), seed=5), play(make(env_id, 2), seed=6)], axis=1)
    np.testing.assert_array_equal(together, apart)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_can_use_an_env_made_before_the_fork():
    env, context = make("Ant-v5", 2), multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(play(env, seed=1)), daemon=True)
    child.start()
    assert ours.poll(60)
    np.testing.assert_array_equal(ours.recv(), play(env, seed=1))
    child.join()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_outlives_a_threaded_env_that_its_parent_threw_away():
    cycle = [make("Hopper-v5", 2, num_threads=2)]
    cycle.append(cycle)
    gc.collect()  # which makes it old, so that only the child's full collection will find it
    del cycle
    child = multiprocessing.get_context("fork").Process(target=gc.collect, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("env_id", ["HalfCheetah-v5", "InvertedPendulum-v5", "Humanoid-v5"])
def test_later_steps_do_not_write_over_what_a_step_returned(env_id):
    env = make(env_id, 2, max_episode_steps=2)
    actions = np.ones(env.action_space.shape)
    first = env.reset(seed=0)[0]
    *results, info = env.step(actions)
    returned = [first, *results, *info.values()]
    kept = [array.copy() for array in returned]
    env.step(actions)
    assert all(map(np.array_equal, returned, kept))


def test_unseeded_copies_differ():
    obs, _ = make("Hopper-v5", 2).reset()
    assert (obs[0] != obs[1]).all()


def test_a_subclass_draws_each_copy_its_own_mass_for_each_episode(swing_up):
    env = swing_up(3)
    assert env.observation_space.shape == (3, 4)
    together = play(env, seed=0, steps=199)
    first = env.batch.expand("body_mass")[:, 1].copy()
    assert env.step(np.zeros((3, 1)))[3].all()
    assert len({*first, *env.batch.expand("body_mass")[:, 1]}) == 6
    np.testing.assert_array_equal(together[:, 2:], play(swing_up(1), seed=2, steps=199))


def test_a_subclass_may_observe_in_groups_and_choose_its_actions(swing_up):
    class Grouped(swing_up):
        def __init__(self):
            super().__init__(2)
            self.single_action_space = gym.spaces.Box(-1, 1, (3,))

        def advance(self, actions):
            return super().advance(actions[:, :1])

        def observe(self):
            return {"actor": self.data.qvel.astype(np.float32), "critic": super().observe()}

    env = Grouped()
    env.reset(seed=0)
    obs, *_, info = env.step(np.ones((2, 3)))
    assert obs in env.observation_space and info["final_obs"] in env.observation_space


def test_gymnasiums_vector_wrappers_accept_it():
    env = gym.wrappers.vector.ClipAction(make("Hopper-v5", 2))
    env.reset(seed=0)
    env.step(np.full((2, 3), 9.0))
    assert (env.unwrapped.data.ctrl == 1).all()


@pytest.mark.parametrize("name", ["num_envs", "num_threads", "frame_skip", "max_episode_steps"])
@pytest.mark.parametrize("value", [0, 2.5])
def test_a_bad_count_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        make("Hopper-v5", **{"num_envs": 2, name: value})


def test_calls_that_would_be_misread_are_refused():
    env = make("Hopper-v5", 2)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(np.zeros((2, 3)))
    with pytest.raises(gym.error.ResetNeeded):
        env.reset(options={"reset_mask": np.array([True, False])})
    env.reset()
    with pytest.raises(ValueError, match=r"shape \(2, 3\)"):
        env.step(np.zeros(3))
    with pytest.raises(ValueError, match="1 seeds for 2"):
        env.reset(seed=[1])
    for options in ({"reset_mask": np.array([0, 1])}, {"reset_mask": np.array([True])}, {"pose": "sitting"}):
        with pytest.raises(ValueError, match="reset_mask"):
            env.reset(options=options)


def test_the_profiler_is_off_until_it_is_asked_for_again():
    model = make("Ant-v5", 1).model
    data = mujoco.MjData(model)
    mujoco.mj_step(model, data)
    assert data.timer[mujoco.mjtTimer.mjTIMER_STEP].duration == 0
    assert mujoco.get_mjcb_control() is None
    mujoco.set_mjcb_time(None)
    mujoco.mj_step(model, data)
    assert data.timer[mujoco.mjtTimer.mjTIMER_STEP].duration > 0


def test_importing_the_package_neither_imports_mujoco_nor_registers_an_env():
    code = """
import sys, gymnasium
before = set(gymnasium.registry)
import batched_mujoco
assert not batched_mujoco.supports("Pendulum-v1")
assert "mujoco" not in sys.modules and set(gymnasium.registry) == before
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
