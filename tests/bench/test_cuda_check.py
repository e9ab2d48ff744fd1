"""The GPU check, tried on the CPU."""

import ppo_fast
from benchmark import cuda_check

QUICK = "--device cpu --modes eager --num-envs 8 --updates 2".split()


def test_the_check_passes_a_sound_trainer_and_fails_one_that_ignores_the_learning_rate(capsys, monkeypatch):
    assert cuda_check.main(QUICK) == 0
    assert "steps/s" in capsys.readouterr().out
    prepare = ppo_fast.FlatAdam.prepare
    monkeypatch.setattr(ppo_fast.FlatAdam, "prepare", lambda self, batch: (prepare(self, batch), self.lr.fill_(1e-3)))
    assert cuda_check.main(QUICK) == 1
    assert [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line and "learning rate" in line]
