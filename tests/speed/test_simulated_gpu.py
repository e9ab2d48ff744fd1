"""The GPU path on a simulated device, where a stray CPU tensor or a wait for the device fails."""

import pytest
import simulated_gpu
from harness import summary

from benchmark import cuda_check, cuda_runs

ON_GPU = dict(cuda=True, env_id="benchmark.cuda_runs:StyledSwingUp-v0")


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    with simulated_gpu.simulate(monkeypatch):
        yield


@pytest.mark.parametrize("mode", ["graphs", "rollout"])
def test_the_fast_script_passes_every_check(mode, capsys):
    assert cuda_check.main(["--modes", mode, *"--num-envs 8 --updates 2 --runs".split()]) == 0, capsys.readouterr().out


@pytest.mark.parametrize("name", cuda_runs.RUNS)
def test_a_run_trains_resumes_and_evaluates(name, capfd):
    cuda_runs.run(name, "cuda", export=name in ("ppo_fast", "gru"))
    eager = [line for line in capfd.readouterr().err.splitlines() if "runs eager" in line]
    assert all("it draws random numbers" in line for line in eager) and bool(eager) == (name == "beta_policy")


def test_envs_on_the_cpu_feed_a_learner_on_the_gpu(script):
    script.train(cuda=True, **dict(num_workers=2, compile=True) if "num_workers" in script.flags else {})
    assert (summary()["status"], summary()["device"]) == ("finished", "cuda:0")


def test_a_humanoid_learns_from_a_clip_of_poses(amp):
    flags = dict(env_id="amp_kit:Humanoid2D-v0", motions=(), style_weight=0.5, smooth_coef=0.01, mirror=True)
    assert amp.train(**flags, cuda=True, compile=True)["device"] == "cuda:0"


def test_a_stray_cpu_tensor_is_found(fast, edit):
    script = edit(fast, ("weights = batch.rho.clamp(max=2)", "weights = batch.rho * torch.ones(len(batch.rho))"))
    with pytest.raises(RuntimeError, match="same device"):
        script.train(**ON_GPU)


def test_a_wait_at_each_step_is_found(fast, monkeypatch):
    step = fast.kit.vector.VectorEnvs.step
    monkeypatch.setattr(fast.kit.vector.VectorEnvs, "step", lambda *args: (args[1].sum().item(), step(*args))[1])
    assert [name for name, holds in cuda_check.check("cuda", "eager").items() if not holds] == [
        "no step of a rollout is waited for"
    ]
