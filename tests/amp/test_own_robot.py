"""The steps of docs/own-robot.md, on a body that is not the humanoid."""

import json
import runpy
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from harness import ROOT

from amp_kit.__main__ import main as kit


def test_a_hand_written_env_goes_from_a_pickle_to_an_exported_policy(amp, capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "dog")
    runpy.run_module("make_trot", run_name="__main__")
    kit(["convert", "trot.pkl", "trot.npz", "--env-id", "dog:Dog-v0"])
    amp.train(env_id="dog:Dog-v0", motions=("trot.npz",), style_weight=0.5, export="dog.onnx")
    kit(["score", "--checkpoint", "run/latest.pt", "--episodes", "1", "--seconds", "3"])
    score = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert score["fall_rate"] == 0 and score["speed"] < 0.05 and score["pose_error"] > 0.01  # untrained, it stands
    assert score["swing"] < score["clip_swing"] / 4

    (actions,) = onnxruntime.InferenceSession("dog.onnx").run(["actions"], {"obs": np.zeros((1, 27), np.float32)})
    assert actions.shape == (1, 8)


@pytest.fixture
def dog(amp):
    """The flags of a short run on the dog's description, in a copy of its folder."""
    shutil.copytree(ROOT / "examples" / "dog", ".", dirs_exist_ok=True)
    runpy.run_path("make_trot.py", run_name="__main__")
    kwargs = json.dumps({"description": "dog.toml", "history": 3, "randomize": False, "forward": 0.5})
    kit(["convert", "trot.pkl", "trot.npz", "--env-id", "amp_kit:Robot-v0", "--env-kwargs", kwargs])
    return dict(env_id="amp_kit:Robot-v0", env_kwargs=kwargs, motions=("trot.npz",), style_weight=0.5)


def metadata(path):
    texts = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    return {key: json.loads(text) for key, text in texts.items()}


def test_the_exported_file_and_the_mjcf_alone_move_the_dog_as_its_env_does(amp, dog, capsys):
    amp.train(**dog)
    checkpoint = amp.load_checkpoint("run/latest.pt")
    checkpoint["agent"]["actor.2.weight"] *= 0.2 / checkpoint["agent"]["actor.2.weight"].norm()  # it heeds each input
    checkpoint["agent"]["actor.2.bias"][::2] = 0.6
    del checkpoint["run"]["example"]
    torch.save(checkpoint, "lively.pt")
    amp.main(["--checkpoint", "lively.pt", "--evaluate", "--eval-episodes", "0", "--export", "dog.onnx"])
    drive = runpy.run_path(str(ROOT / "examples" / "deploy.py"))["drive"]
    result = drive("dog.onnx", "dog.xml", [0.5, 0, 0], seconds=0.299, physics_step=0.0005)

    with pytest.warns(UserWarning, match="trained only on commands within"):
        drive("dog.onnx", "dog.xml", [3.0, 0, 0], seconds=0.02, physics_step=0.001)

    env, policy = (
        gym.make(dog["env_id"], **json.loads(dog["env_kwargs"]), physics_step=0.001),
        amp.load_policy("lively.pt"),
    )
    (obs, _), speeds = env.reset(seed=0), []
    for _ in range(15):
        obs = env.step(policy(obs))[0]
        speeds.append(env.unwrapped.data.qvel[0])
    assert not result["fell"] and abs(np.mean(speeds)) > 0.1
    assert result["velocity"][0] == pytest.approx(np.mean(speeds), rel=0.1)

    kit(["score", "--checkpoint", "run/latest.pt", "--episodes", "1", "--seconds", "3"])
    score = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert score["fall_rate"] == 0 and score["speed_error"] == pytest.approx(0.5, abs=0.05)  # untrained, it stands


def test_an_export_has_the_gains_of_training_even_after_the_description_is_edited(amp, dog):
    amp.train(**dog, export="then.onnx")
    then = metadata("then.onnx")
    assert then["joint_names"][:2] == ["front_left_hip", "front_left_knee"] and then["stiffness"] == [60] * 8
    assert then["history"] * sum(term["size"] for term in then["observation_terms"]) == then["obs_layout"][0]["size"]
    Path("dog.toml").write_text("stiffness = 30\n" + Path("dog.toml").read_text())
    with pytest.warns(UserWarning, match="trained with another stiffness"):
        amp.main(["--checkpoint", "run/latest.pt", "--evaluate", "--eval-episodes", "0", "--export", "now.onnx"])
    assert metadata("now.onnx") == then
    with pytest.warns(UserWarning, match="trained with another stiffness"):
        kit(["score", "--checkpoint", "run/latest.pt", "--episodes", "1", "--seconds", "1"])
    with pytest.warns(UserWarning, match="trained with another stiffness"):
        amp.train(**dog, total_timesteps=128)
