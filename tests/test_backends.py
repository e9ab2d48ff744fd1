"""--env-backend, against the real packages. Each test is skipped without its package: see tests/backends.sh."""

import importlib.util
import json

import pytest
import torch
from harness import assert_same, finish, saved


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def assert_real_transitions(fast, length, **flags):
    """Episodes are `length` steps long, with no reset step between them and their own final observations."""
    rollout = fast.rollout(*fast.build(num_envs=2, num_steps=2 * length + 1, **flags))
    assert fast.Episodes().finished(rollout)[:, 1].tolist() == [length] * 4 and not rollout.terminated.any()
    continues = (rollout.final_obs[:-1] == rollout.obs[1:]).all(-1)
    assert torch.equal(continues, ~rollout.done[:-1])
    assert not (rollout.final_obs == rollout.obs).all(-1).any()


def test_a_missing_package_gives_the_install_command(fast, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "pip install mani_skill" in fast.refusal(env_backend="maniskill", env_id="PushCube-v1")


@needs("envpool")
def test_envpool_has_no_reset_steps(fast):
    assert_real_transitions(fast, 3, env_backend="envpool", env_id="Pendulum-v1", env_kwargs={"max_episode_steps": 3})


@needs("envpool")
def test_envpool_resets_only_the_envs_that_ended(fast):
    rollout = fast.rollout(*fast.build(env_backend="envpool", env_id="Hopper-v5", num_steps=100))
    assert (rollout.done.sum(1) == 1).any()
    assert torch.equal((rollout.final_obs[:-1] == rollout.obs[1:]).all(-1), ~rollout.done[:-1])
    assert_same(rollout.obs[1:][rollout.done[:-1]][:, 0].mean().item(), 1.25, 0.01)


@needs("envpool")
def test_envpool_follows_the_seed(fast):
    first, again, other = (fast.build(seed, env_backend="envpool", env_id="Pendulum-v1")[1].obs for seed in (1, 1, 9))
    assert torch.equal(first, again) and not torch.equal(first, other)


@needs("envpool")
def test_envpool_s_go1_trains_with_a_privileged_critic(fast, capsys):
    result = fast.train(env_backend="envpool", env_id="Go1JoystickFlatTerrain-v1", env_kwargs={"max_episode_steps": 20})
    spaces = saved()["spaces"]
    assert (spaces["actor observations"], spaces["critic observations"]) == ({"state": 48}, {"privileged_state": 123})
    fast.main(["--checkpoint", "run/latest.pt", "--evaluate"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == result["eval"]


@needs("envpool")
def test_envpool_mistakes_are_named(fast):
    assert "Pendulum-v1" in fast.refusal(env_backend="envpool", env_id="Pendulu-v1")
    assert "--env-kwargs" in fast.refusal(env_backend="envpool", env_id="Pendulum-v1", env_kwargs={"nonsense": 1})
    assert "--capture-video" in fast.refusal(env_backend="envpool", env_id="Pendulum-v1", capture_video=True)


PUSH_CUBE = dict(env_backend="maniskill", env_id="no_vulkan:PushCube-v1", env_kwargs={"render_backend": "none"})


@needs("mani_skill")
def test_maniskill_without_vulkan_names_the_fix(fast, monkeypatch):
    monkeypatch.setenv("VK_ICD_FILENAMES", "none.json")
    output = finish(fast.start(env_backend="maniskill", env_id="PushCube-v1"), None)
    assert "mesa-lavapipe" in output and "Traceback" not in output


@needs("mani_skill")
def test_maniskill_has_no_reset_steps(fast):
    assert_real_transitions(fast, 50, **PUSH_CUBE)


@needs("mani_skill")
def test_maniskill_success_is_logged_and_does_not_shorten_evaluation(fast, monkeypatch):
    from importlib import import_module

    import_module("no_vulkan")
    task = import_module("mani_skill.envs.tasks.tabletop.push_cube").PushCubeEnv
    monkeypatch.setattr(task, "evaluate", lambda env: {"success": env.elapsed_steps == 3})
    result = fast.train(**PUSH_CUBE, num_envs=2, num_steps=50, total_timesteps=100)
    assert (result["eval"]["episodic_length"], result["eval"]["success_rate"]) == (50, 1)
    assert (result["train"]["charts/episodic_length"], result["train"]["charts/success_rate"]) == (50, 1)


@needs("mani_skill")
def test_maniskill_steps_in_workers(fast):
    assert fast.train(**PUSH_CUBE, num_workers=2)["eval"]["success_rate"] == 0


@needs("mani_skill")
def test_maniskill_s_vector_wrapper_fits_the_adapter(fast):
    """A GPU run goes through this wrapper. On a CPU it holds one env."""
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    args, singles, agent = fast.build(**PUSH_CUBE, num_envs=1, num_steps=52)
    env = ManiSkillVectorEnv(singles.envs[0].env, ignore_terminations=True)
    envs = fast.VectorEnvs(env, fast.layout_of(env.single_observation_space, env.single_action_space, args))
    envs.reset(0)
    rollout = fast.rollout(args, envs, agent)
    assert fast.Episodes().finished(rollout)[:, 1:].tolist() == [[50, 0]]
    assert torch.equal((rollout.final_obs[:-1] == rollout.obs[1:]).all(-1), ~rollout.done[:-1])


@needs("mjlab")
def test_mjlab_has_no_reset_steps(fast):
    flags = dict(env_backend="mjlab", env_id="Mjlab-Cartpole-Balance", env_kwargs={"episode_length_s": 0.25})
    assert_real_transitions(fast, 5, **flags)
    assert fast.train(**flags)["eval"]["episodic_length"] == 5
    spaces = saved()["spaces"]
    assert [*spaces["actor observations"], *spaces["critic observations"]] == ["actor", "critic"]


@needs("mjlab")
def test_mjlab_mistakes_are_named(fast):
    assert "Mjlab-Cartpole-Balance" in fast.refusal(env_backend="mjlab", env_id="Cartpole")
