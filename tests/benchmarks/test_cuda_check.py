"""The GPU check, tried on the CPU."""

import ppo_fast
from benchmark import cuda_check

QUICK = "--device cpu --modes compiled --num-envs 8 --updates 2 --runs".split()


def test_the_check_passes_a_sound_trainer_and_fails_one_that_ignores_the_learning_rate(capsys, monkeypatch):
    assert cuda_check.main(QUICK) == 0
    assert "steps/s" in capsys.readouterr().out
    step = ppo_fast.scaled_step

    def step_at_a_fixed_rate(agent, optimizer, args):
        optimizer.param_groups[0]["lr"] = 1e-3
        step(agent, optimizer, args)

    monkeypatch.setattr(ppo_fast, "scaled_step", step_at_a_fixed_rate)
    assert cuda_check.main([*QUICK, "--modes", "eager"]) == 1
    assert [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line and "learning rate" in line]
