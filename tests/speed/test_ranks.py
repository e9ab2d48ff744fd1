"""torchrun, with two real gloo ranks on loopback. Run as a program, this file is what each rank does."""

import math
import signal
import socket
import sys

import psutil
import torch
from harness import ROOT, Script, assert_same, curves, finish, gone, saved, start, summary, wait_for


def torchrun(*words):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    return start([*launch, *words])


def test_ranks_share_statistics_gradients_the_stop_and_rejections(fast):
    finish(torchrun(__file__))
    first, second = saved("0.pt"), saved("1.pt")
    assert_same(first, second)
    assert first["moments"] == (1, 1)
    assert (first["stopped"]["update/optimizer_steps"], first["stopped"]["update/stop_minibatch"]) == (1, 1)
    assert first["rejected"]["update/rejected_steps"] == 1

    agent, optimizer, batch, args = fast.learner(num_minibatches=1, norm_adv=False)  # both halves in one process
    fast.learn(agent, optimizer, batch, args)
    assert_same(first["weights"], agent.state_dict(), 1e-5)


def test_a_job_stops_together_and_resumes_at_another_world_size(fast):
    flags = dict(anneal_lr=False, save_interval=2, eval_interval=3, compile=True)
    fast.train(**flags)
    process = torchrun(fast.path, *fast.argv(**flags, total_timesteps=10**9))
    wait_for(lambda: summary()["num_updates"] > 6, process)
    process.send_signal(signal.SIGTERM)
    assert finish(process, None).count("Resuming at step 96") == 1
    assert summary()["status"] == "interrupted" and saved()["num_updates"] == summary()["num_updates"]
    assert saved()["agent"]["actor_norm.count"] == summary()["global_step"] + 32  # with the rollout that primed it
    result = fast.train(**flags, total_timesteps=summary()["global_step"] + 64)
    assert [step for step, _ in curves()["losses/entropy"]] == list(range(32, result["global_step"] + 1, 32))


def test_a_dead_rank_ends_the_job(fast):
    process = torchrun(fast.path, *fast.argv(total_timesteps=10**9, env_kwargs={"fault": "last rank dies", "at": 400}))
    wait_for(lambda: "status" in summary(), process)
    ranks = psutil.Process(process.pid).children()
    finish(process, None)
    assert summary()["status"] in ("failed", "interrupted")
    wait_for(lambda: all(map(gone, ranks)))


def test_a_nan_on_another_rank_still_saves_the_learner(fast):
    finish(
        torchrun(fast.path, *fast.argv(total_timesteps=320, env_kwargs={"fault": "NaN on the last rank", "at": 44})),
        None,
    )
    assert saved()["num_updates"] == 4


def test_envs_that_the_ranks_cannot_share_equally_are_refused(fast, monkeypatch):
    monkeypatch.setattr(fast.kit.ranks, "world_size", lambda: 3)
    assert "--num-envs 4 will not do: it must be a multiple of the 3 ranks" in fast.refusal()


def test_nccl_is_joined_without_torchrun_s_other_variables_and_waits_out_a_long_evaluation(fast, monkeypatch):
    calls = {}
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: calls.update(index=index))
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda name, timeout: calls.update({name: timeout}))
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: None)
    with fast.kit.ranks.join(torch.device("cuda")):
        assert calls["index"] == 0 and calls["nccl"].total_seconds() > 12 * 3600


def be_a_rank():
    sys.path.insert(0, str(ROOT))
    import ppo_fast

    fast = Script(ppo_fast, None)
    with fast.kit.ranks.join(torch.device("cpu")):
        rank = fast.kit.ranks.rank()
        norm = fast.RunningNorm(1)
        norm.update(torch.full((5, 1), 2.0 * rank))
        result = {"moments": (norm.mean.item(), norm.var.item())}

        agent, optimizer, batch, args = fast.learner(num_minibatches=1, norm_adv=False)
        fast.learn(agent, optimizer, fast.Batch(*(x[rank::2] for x in batch)), args)
        result["weights"] = agent.state_dict()

        real = fast.ppo_loss
        for name, kls, scales in (("stopped", [0, 0.3], [1, 1]), ("rejected", [0] * 4, [1, math.inf, 1, 1])):

            def only_rank_1_is_in_trouble(*inputs, kls=kls, scales=scales):
                loss, metrics = real(*inputs)
                kl, scale = (kls.pop(0), scales.pop(0)) if rank else (0, 1)
                return loss * scale, metrics | {"approx_kl": torch.tensor(float(kl))}

            ppo_fast.ppo_loss = only_rank_1_is_in_trouble
            result[name] = fast.learn(*fast.learner(target_kl=0.1))
    torch.save(result, f"{rank}.pt")


if __name__ == "__main__":
    be_a_rank()
