"""Envs as people write them: what is refused, what is warned of, and what is carried on."""

import json
import multiprocessing
from pathlib import Path

import mujoco
import pytest
from harness import curves, saved, summary

AIM = "odd_envs:Aim-v0"


@pytest.mark.parametrize("eval_episodes", [0, 2])
@pytest.mark.parametrize(
    ("env_id", "kwargs", "words"),
    [
        (AIM, {"fault": "old reset"}, "must return (obs, info)"),
        ("odd_envs:NoSeed-v0", {}, "reset(*, seed=None, options=None)"),
        (AIM, {"fault": "four values", "max_episode_steps": 20}, "(obs, reward, terminated, truncated, info)"),
        (AIM, {"fault": "short"}, "'command' has size 1, and its space 3"),
        (AIM, {"bound": 0}, "ctrlrange"),
        ("odd_envs:Curriculum-v0", {"fault": "object"}, "state_dict() may hold only"),
    ],
)
def test_a_broken_contract_is_named_before_training(script, env_id, kwargs, words, eval_episodes):
    assert words in script.refusal(env_id=env_id, env_kwargs=kwargs, eval_episodes=eval_episodes)
    assert not Path("run").exists()


def test_an_old_env_in_a_wrapper_that_mends_it_trains(script):
    flags = dict(env_kwargs={"fault": "four values"}, env_wrappers='{"odd_envs:NewStep": {}}', eval_episodes=0)
    assert script.train(env_id=AIM, **flags)["status"] == "finished"


def test_one_reward_for_many_envs_is_refused(script):
    assert "1 rewards for 4 envs" in script.refusal(env_id="odd_envs:OneReward-v0")


def test_an_observation_that_shrinks_later_is_refused_too(script):
    assert "'command' has size 1" in script.refusal(env_id=AIM, env_kwargs={"fault": "short", "at": 20})


def test_a_reward_in_an_array_is_the_same_reward(script):
    plain, boxed = script.train(env_id=AIM), script.train(env_id=AIM, env_kwargs={"fault": "reward array"}, run_dir="b")
    assert boxed["eval"] == plain["eval"]


@pytest.mark.parametrize("kwargs", [{"mode": "SameStep"}, {"mode": "NextStep"}, None])
def test_the_env_s_log_and_numpy_s_booleans_are_averaged(script, kwargs):
    script.train(env_id="odd_envs:VectorAim-v0" if kwargs else AIM, env_kwargs=kwargs or {}, stagger=False)
    logged = curves()
    assert (logged["env/gap"], logged["env/last"]) == ([(32, 2), (64, 2), (96, 2)], [(64, 20)])
    assert logged["charts/success_rate"] == [(64, 1)] and "env/note" not in logged


def test_the_log_covers_the_workers_envs(fast, monkeypatch):
    import odd_envs

    step = odd_envs.Aim.step
    monkeypatch.setattr(fast.kit.workers, "can_fork", lambda args: True)
    worker = lambda: {"log": {"worker": multiprocessing.parent_process() is not None}}  # noqa: E731
    monkeypatch.setattr(odd_envs.Aim, "step", lambda env, action: (*step(env, action)[:4], worker()))
    assert fast.train(env_id=AIM, num_workers=4)["train"]["env/worker"] == 0.75


def test_episodes_that_never_end_still_show_their_reward(script):
    result = script.train(env_id="odd_envs:Curriculum-v0", env_kwargs={"fault": "endless"}, eval_episodes=0)
    assert [reward for _, reward in curves()["charts/reward_per_step"]] == [12.5, 20.5, 28.5]
    assert "charts/episodic_return" not in result["train"]


@pytest.mark.filterwarnings("error")
def test_a_checkpoint_gives_the_same_actions_within_other_bounds(script, capsys):
    expected = script.train(env_id=AIM)["eval"]["episodic_return"]
    script.main(["--checkpoint", "run/latest.pt", "--evaluate", "--env-kwargs", '{"bound": 2}'])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["episodic_return"] == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["NormalizeReward", "NormalizeObservation"])
def test_a_wrapper_that_normalizes_is_refused(reference, kind):
    message = reference.refusal(env_id="Pendulum-v1", env_wrappers=json.dumps({kind: {}}))
    assert kind in message and "--norm-obs" in message


def test_envs_that_share_a_simulator_are_refused_and_the_advice_works(script):
    assert "--num-envs 1 --eval-interval 0" in script.refusal(env_id="odd_envs:Shared-v0")
    flags = dict(num_envs=1, eval_interval=0, num_steps=128, total_timesteps=2560, gamma=0.0)
    assert script.train(env_id="odd_envs:Shared-v0", **flags)["eval"]["episodic_return"] > -0.5


def test_best_pt_is_the_best_at_the_last_level_of_a_curriculum(script):
    """The first level pays a bonus that no policy gets later."""
    flags = dict(env_id="odd_envs:Harder-v0", num_steps=32, total_timesteps=2560, gamma=0.0)
    result = script.train(**flags, eval_interval=2)
    assert curves()["eval/episodic_return"][0][1] > 100 > result["eval"]["episodic_return"]
    assert saved("run/best.pt")["global_step"] > 1280


def test_a_curriculum_goes_on_after_a_resume_and_in_evaluation(script, capsys):
    flags = dict(env_id="odd_envs:Curriculum-v0") | ({"num_workers": 2} if "num_workers" in script.flags else {})
    assert script.train(**flags)["eval"]["episodic_return"] == sum(range(33, 53))
    result = script.train(**flags, total_timesteps=128)
    assert result["train"]["charts/reward_per_step"] == 36.5 and saved()["run"]["env"]["env"]["level"] == 40
    script.main(["--checkpoint", "run/latest.pt", "--evaluate"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["episodic_return"] == sum(range(41, 61))


def test_a_simulator_that_allows_one_instance_is_found_before_training(script):
    assert "--eval-episodes 0" in script.refusal(env_id="odd_envs:Lonely-v0")
    assert not Path("run").exists()
    script.train(env_id="odd_envs:Lonely-v0", eval_episodes=0)
    assert summary()["status"] == "finished"


def test_mujoco_s_instability_is_reported_once(script):
    env = script.make_envs(script.args(env_id="Hopper-v5"), 1).envs[0].unwrapped
    script.kit.registry.warn_once.cache_clear()
    with pytest.warns(UserWarning, match="unstable") as warned:
        for steps in (1, 2, 3):
            env.reset()
            mujoco.mj_step(env.model, env.data, steps)
            env.data.qvel[steps] = 1e30
            mujoco.mj_step(env.model, env.data)
    assert len(warned) == 1 and not Path("MUJOCO_LOG.TXT").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (dict(num_envs=10**7, total_timesteps=10**10), "1,048,576"),
        (dict(num_envs=10**6, total_timesteps=10**10), "16,384"),
        (dict(num_envs=10**6, num_steps=10**4, total_timesteps=10**11), "2^27"),
        (dict(hidden_sizes=(10**6,)), "16,384"),
        (dict(hidden_sizes=(16384,) * 99), "GB of memory"),
        (dict(env_id="probes:Wide-v0", num_envs=10**6, num_steps=128, total_timesteps=10**10), "--num-envs x"),
        (dict(env_id="PushCube-v1"), "--env-backend"),
    ],
)
def test_what_cannot_work_is_refused_at_once(script, flags, words):
    assert words in script.refusal(**flags)
