"""The steps of docs/own-robot.md, on a body that is not the humanoid."""

import json
import runpy

import numpy as np
import onnxruntime
from harness import ROOT

from amp_kit.__main__ import main as kit


def test_the_dog_goes_from_a_pickle_to_an_exported_policy(amp, capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "dog")
    runpy.run_module("make_trot", run_name="__main__")
    kit(["convert", "trot.pkl", "trot.npz", "--env-id", "dog:Dog-v0"])
    amp.train(env_id="dog:Dog-v0", motions=("trot.npz",), style_weight=0.5, export="dog.onnx")
    kit(["score", "--checkpoint", "run/latest.pt", "--episodes", "1", "--seconds", "3"])
    score = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert score["fall_rate"] == 0 and score["speed"] < 0.05 and score["pose_error"] > 0.01  # untrained, it stands

    (actions,) = onnxruntime.InferenceSession("dog.onnx").run(["actions"], {"obs": np.zeros((1, 27), np.float32)})
    assert actions.shape == (1, 8)
