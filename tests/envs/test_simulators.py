"""--env-backend. A test on a real package is skipped without it: see tests/backends.sh."""

import copy
import importlib.util
import json

import fake_backends
import gymnasium as gym
import pytest
import torch
from harness import assert_same, finish, saved


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def fake_and_real(package):
    return pytest.fixture(params=["fake", pytest.param("real", marks=needs(package))])


def assert_real_transitions(fast, length, **flags):
    """Episodes are `length` steps long, with no reset step between them and their own final observations."""
    rollout = fast.rollout(*fast.build(num_envs=2, num_steps=2 * length + 1, **flags))
    assert fast.Episodes().finished(rollout)[:, 1].tolist() == [length] * 4 and not rollout.terminated.any()
    continues = (rollout.final_obs[:-1] == rollout.obs[1:]).all(-1)
    assert torch.equal(continues, ~rollout.done[:-1])
    assert not (rollout.final_obs == rollout.obs).all(-1).any()


def assert_the_check_is_harmless(fast, **flags):
    """The env's contract is tried on a second instance or, where nothing is to be evaluated, on training's own."""
    fast.train(**flags)
    fast.train(**flags, eval_episodes=0, run_dir="alone")
    assert_same(saved("alone/latest.pt")["agent"], saved()["agent"])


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
@pytest.mark.filterwarnings("error:--env-id")
def test_envpool_s_check_leaves_training_as_it_was(fast):
    assert_the_check_is_harmless(fast, env_backend="envpool", env_id="Pendulum-v1")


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
def test_maniskill_s_workers_play_the_episodes_that_one_process_does(fast):
    fast.train(**PUSH_CUBE, run_dir="one")
    fast.train(**PUSH_CUBE, num_workers=2)
    assert_same(saved()["agent"], saved("one/latest.pt")["agent"], 1e-3)


@fake_and_real("mani_skill")
def maniskill_task(request, monkeypatch):
    """The class behind PUSH_CUBE."""
    if request.param == "fake":
        return fake_backends.maniskill(monkeypatch)
    importlib.import_module("no_vulkan")
    return importlib.import_module("mani_skill.envs.tasks.tabletop.push_cube").PushCubeEnv


def report(monkeypatch, task, **steps):
    """Have the task report success or failure at these steps of an episode."""
    monkeypatch.setattr(task, "evaluate", lambda env: {key: env.elapsed_steps == t for key, t in steps.items()})


def build_as_for_a_gpu(fast, monkeypatch, asked, **flags):
    """What a GPU run builds, around the one env that a CPU can hold. `asked` gets the name of the simulator."""
    make = gym.make

    def on_the_cpu(name, num_envs, sim_backend, **kwargs):
        asked.append(sim_backend)
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: False)
            env = make(name, sim_backend="physx_cpu", **kwargs)
        env.unwrapped.num_envs = num_envs
        return env

    args = fast.args(**PUSH_CUBE | flags, cuda=True)
    fast.kit.registry.find_spec(args.env_id)
    with monkeypatch.context() as patch:
        patch.setattr(gym, "make", on_the_cpu)
        patch.setattr(torch.cuda, "is_available", lambda: True)
        return args, fast.make_envs(args, args.num_envs)


ENDINGS = pytest.mark.parametrize("steps, length", [({"success": 3}, 50), ({"success": 3, "fail": 7}, 7)])


@ENDINGS
def test_maniskill_s_failure_ends_an_episode_and_success_does_not(fast, maniskill_task, monkeypatch, steps, length):
    report(monkeypatch, maniskill_task, **steps)
    result = fast.train(**PUSH_CUBE, num_envs=2, num_steps=50, total_timesteps=100)
    assert (result["eval"]["episodic_length"], result["eval"]["success_rate"]) == (length, 1)
    assert (result["train"]["charts/episodic_length"], result["train"]["charts/success_rate"]) == (length, 1)


@ENDINGS
def test_maniskill_s_vector_form_ends_episodes_alike(fast, maniskill_task, monkeypatch, steps, length):
    report(monkeypatch, maniskill_task, **steps)
    args, envs = build_as_for_a_gpu(fast, monkeypatch, [], num_envs=1, num_steps=length + 2)
    envs.reset(0)
    rollout = fast.rollout(args, envs, fast.Agent(envs.layout, envs.action_space, args))
    assert fast.Episodes().finished(rollout)[:, 1:].tolist() == [[length, 1]]
    assert rollout.terminated.sum() == ("fail" in steps)
    assert torch.equal((rollout.final_obs[:-1] == rollout.obs[1:]).all(-1), ~rollout.done[:-1])


def test_maniskill_s_vector_form_may_reconfigure(fast, maniskill_task, monkeypatch):
    kwargs = PUSH_CUBE["env_kwargs"] | {"reconfiguration_freq": 1}
    assert build_as_for_a_gpu(fast, monkeypatch, [], num_envs=2, env_kwargs=kwargs)[1].num_envs == 2


def test_maniskill_cannot_reconfigure_where_one_env_can_fail_and_says_so_at_once(fast, maniskill_task, monkeypatch):
    monkeypatch.setattr(maniskill_task, "evaluate", lambda env: {"fail": torch.tensor([False])})
    kwargs = PUSH_CUBE["env_kwargs"] | {"reconfiguration_freq": 1}
    with pytest.raises(gym.error.Error, match="reconfiguration_freq"):
        build_as_for_a_gpu(fast, monkeypatch, [], num_envs=2, env_kwargs=kwargs)


def test_maniskill_s_vector_form_draws_its_objects_anew_from_the_seed(fast, maniskill_task, monkeypatch):
    (_, envs), asked, reset = build_as_for_a_gpu(fast, monkeypatch, [], num_envs=1), [], maniskill_task.reset
    monkeypatch.setattr(maniskill_task, "reset", lambda env, **given: asked.append(given) or reset(env, **given))
    envs.reset(7)
    assert asked == [{"seed": 7, "options": {"reconfigure": True}}]


def test_maniskill_simulates_on_each_rank_s_own_gpu(fast, maniskill_task, monkeypatch):
    build_as_for_a_gpu(fast, monkeypatch, asked := [], num_envs=1)
    monkeypatch.setattr(fast.kit.ranks, "world_size", lambda: 4)
    monkeypatch.setenv("LOCAL_RANK", "3")
    build_as_for_a_gpu(fast, monkeypatch, asked, num_envs=1)
    assert asked == ["physx_cuda", "physx_cuda:3"]


@pytest.mark.filterwarnings("error:--env-id")
def test_maniskill_s_check_leaves_training_as_it_was(fast, maniskill_task):
    assert_the_check_is_harmless(fast, **PUSH_CUBE, num_envs=2)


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


def clock(env):
    """A reward that follows the step counter, as a curriculum does, and logs at every step, as mjlab's own do."""
    env.extras["log"]["Metrics/clock"] = env.common_step_counter
    return torch.full((env.num_envs,), float(env.common_step_counter))


@fake_and_real("mjlab")
def mjlab_flags(request, monkeypatch):
    """The flags for a cartpole with episodes of five steps and `clock` as its reward."""
    if request.param == "fake":
        fake_backends.mjlab(monkeypatch)
    registry = importlib.import_module("mjlab.tasks.registry")
    config = registry.load_env_cfg("Mjlab-Cartpole-Balance")
    vars(config).update(episode_length_s=0.25, scale_rewards_by_dt=False)
    vars(config.rewards["smooth_reward"]).update(func=clock, params={})
    monkeypatch.setattr(registry, "load_env_cfg", lambda name: copy.deepcopy(config))
    return dict(env_backend="mjlab", env_id="Mjlab-Cartpole-Balance")


def test_mjlab_s_step_counter_goes_on_in_evaluation_and_after_resuming(fast, mjlab_flags, capsys):
    assert fast.train(**mjlab_flags)["eval"]["episodic_return"] == sum(range(33, 38))  # after four rollouts of 8
    resumed = fast.train(**mjlab_flags, total_timesteps=128)
    assert resumed["train"]["charts/reward_per_step"] == sum(range(33, 41)) / 8
    fast.main(["--checkpoint", "run/latest.pt", "--evaluate"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["episodic_return"] == sum(range(41, 46))


@pytest.mark.parametrize(
    "settings",
    [
        {"rewards.smooth_reward.weight": 3, "events.reset_slider.params.position_range": [0.5, 0.5]},
        {
            "rewards": {"smooth_reward": {"weight": 3}},
            "events.reset_slider": {"params": {"position_range": [0.5, 0.5]}},
        },
    ],
    ids=["dots", "objects"],
)
def test_mjlab_s_nested_config_is_set_and_the_rest_is_kept(fast, mjlab_flags, settings):
    args, envs, agent = fast.build(**mjlab_flags, env_kwargs=settings)
    rollout = fast.rollout(args, envs, agent)
    assert rollout.obs[0, :, 0].tolist() == [0.5] * 4 and rollout.rewards[0].tolist() == [3] * 4
    assert envs.env.cfg.events["reset_slider"].params["velocity_range"] == (-0.01, 0.01)


def test_mjlab_s_terms_are_dropped_by_an_empty_object(fast, mjlab_flags):
    assert fast.train(**mjlab_flags, env_kwargs={"rewards": {}})["eval"]["episodic_return"] == 0


def test_mjlab_s_misspelt_setting_is_named_beside_the_real_ones(fast, mjlab_flags):
    message = fast.refusal(**mjlab_flags, env_kwargs={"rewards.smooth.weight": 3})
    assert "'rewards.smooth'" in message and "smooth_reward" in message


def test_mjlab_s_log_is_neither_lost_nor_repeated(fast, mjlab_flags):
    args, envs, agent = fast.build(**mjlab_flags, num_steps=1)
    logs = [fast.rollout_metrics(fast.rollout(args, envs, agent), torch.empty(0, 3), envs) for _ in range(7)]
    assert [log.get("env/Episode_Termination/time_out") for log in logs] == [None] * 4 + [4, None, None]
    assert [log.get("env/Metrics/clock") for log in logs] == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.filterwarnings("error:--env-id")
def test_mjlab_s_check_leaves_training_as_it_was(fast, mjlab_flags):
    assert_the_check_is_harmless(fast, **mjlab_flags)
