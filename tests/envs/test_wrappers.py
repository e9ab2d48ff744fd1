"""--env-wrappers."""

import json
from pathlib import Path

import pytest
from harness import saved

STACK = json.dumps({"odd_envs:Halve": {"by": 4}, "FrameStackObservation": {"stack_size": 3}})


def test_wrappers_apply_in_order_and_stay_with_the_run(script, capsys):
    flags = dict(env_id="odd_envs:Curriculum-v0", env_wrappers=STACK)
    if "motions" in script.flags:
        assert "'amp' key" in script.refusal(**flags)
        return
    result = script.train(**flags)
    assert saved()["spaces"]["actor observations"]["command"] == 9
    assert result["eval"]["episodic_return"] == sum(range(33, 53)) / 4
    script.main(["--checkpoint", "run/latest.pt", "--evaluate"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == result["eval"]
    assert "--env-wrappers" in script.refusal(**flags | {"env_wrappers": "{}"})


@pytest.mark.parametrize(
    ("wrappers", "words"),
    [
        ('{"FrameStak": {}}', "FrameStak"),
        ('{"FrameStackObservation": {"size": 4}}', "'size'"),
        ('{"FrameStackObservation": {"stack_size": 0}}', "FrameStackObservation"),
        ('{"FrameStackObservation": 4}', "FrameStackObservation"),
        ('{"nowhere:Mine": {}}', "no module 'nowhere'"),
        ('{"builtins:print": {}}', "builtins:print"),
        ('["ClipAction"]', "JSON object"),
        ('{"ClipAction": {}, "ClipAction": {}}', "twice"),
    ],
)
def test_a_bad_wrapper_is_named(script, wrappers, words):
    message = script.refusal(env_wrappers=wrappers)
    assert "--env-wrappers" in message and words in message and not Path("run").exists()


def test_a_wrapper_is_not_left_off_a_vector_env(script):
    assert "single form" in script.refusal(env_id="odd_envs:VectorAim-v0", env_wrappers=STACK)


@pytest.mark.parametrize("env_id", ["Hopper-v5", "probes:Both-v0"])
def test_a_wrapper_added_in_the_script_is_never_left_off_for_a_quicker_form(fast, edit, env_id):
    edited = edit(fast, ("if kit else []  #", "+ [lambda env: gym.wrappers.ClipReward(env, 7, 7)]  #"))
    assert edited.train(env_id=env_id)["train"]["charts/reward_per_step"] == 7
