"""A run's whole life on Gymnasium's own envs. tests/versions.sh repeats it at both ends of the allowed versions."""

import json

import gymnasium as gym
import numpy as np
import onnxruntime
from harness import assert_same, saved, summary


def assert_trains_resumes_evaluates_and_exports(script, capsys, **flags):
    script.main(script.argv(**flags))
    script.main(["--run-dir", "run", "--total-timesteps", "128"])
    out, err = capsys.readouterr()
    assert "eager" not in err and "Resuming at step 96" in out and summary()["global_step"] == 128
    script.main(["--checkpoint", "run/latest.pt", "--evaluate", "--export", "policy.onnx"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == summary()["eval"]
    _, envs, agent = script.build(**flags)
    agent.load_state_dict(saved()["agent"])
    obs = envs.layout.select(envs.obs, "actor")
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": obs.numpy()})
    assert_same(actions, agent(obs).detach().numpy(), 1e-5)


def test_a_run_s_life_on_hopper(script, capsys):
    flags = dict(env_id="Hopper-v5")
    if "motions" in script.flags:
        np.savez("stand.npz", fps=10, qpos=[gym.make("Hopper-v5").unwrapped.init_qpos] * 9)
        flags |= dict(motions=("stand.npz",), style_weight=0.5)
    assert_trains_resumes_evaluates_and_exports(script, capsys, **flags)


def test_a_compiled_run_s_life_on_pendulum_with_two_workers(fast, capsys):
    assert_trains_resumes_evaluates_and_exports(fast, capsys, env_id="Pendulum-v1", compile=True, num_workers=2)
