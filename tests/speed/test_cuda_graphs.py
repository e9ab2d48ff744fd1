"""What is recorded for a CUDA graph, and how it is fed. A traced graph stands in for one."""

import functools

import pytest
import torch
from harness import assert_same
from torch.fx.experimental.proxy_tensor import make_fx

from ppo_kit.compiler import graphs
from ppo_kit.player import Player


@pytest.fixture
def record_on_a_cpu(monkeypatch):
    """Like a CUDA graph, a traced one replays the operations on the places they had, and none of the Python."""
    monkeypatch.setattr(graphs, "record", lambda function, generators=(): make_fx(function)())
    monkeypatch.setattr(graphs, "warm_up", lambda function: function())


def swing_up(fast):
    _, envs, agent = fast.build(env_id="benchmark.batched_task:SwingUp-v0", env_kwargs={"device": "cpu"})
    envs.env.age += 485  # so that episodes end in the second rollout
    return agent.requires_grad_(False), envs


def test_a_recorded_rollout_goes_on_where_the_last_ended(fast, record_on_a_cpu):
    (agent, envs), (_, twins), noises = swing_up(fast), swing_up(fast), torch.randn(3, 8, 4, 1)
    play = graphs.capture_rollout(functools.partial(fast.collect_rollout, agent, envs), envs, torch.zeros(8, 4, 1))
    for noise in noises:
        torch.testing.assert_close(play(noise), fast.collect_rollout(agent, twins, noise), equal_nan=True)


@pytest.mark.parametrize("hidden", ["a count", "a tensor in a list"])
def test_an_env_with_state_that_a_replay_would_lose_runs_eager(fast, record_on_a_cpu, hidden):
    agent, envs = swing_up(fast)
    env, step = envs.env, envs.env.step
    env.count, env.box = 0, [torch.zeros(())]

    def step_with_state(actions):
        env.count += hidden == "a count"
        env.box[0] = env.box[0] + (hidden != "a count")
        return step(actions + 0.01 * env.box[0])

    env.step = step_with_state
    with pytest.warns(UserWarning, match="--capture-rollout is off"):
        assert (
            graphs.capture_rollout(functools.partial(fast.collect_rollout, agent, envs), envs, torch.zeros(8, 4, 1))
            is None
        )


def test_a_recorded_update_follows_new_batches_and_rates(fast, record_on_a_cpu, capsys):
    def learned(update):
        agent, optimizer, batch, args = fast.learner(num_minibatches=3)
        for scale in (1.0, -2.0, 0.5):
            optimizer.param_groups[0]["lr"] = 0.003 * abs(scale)
            fast.learn(agent, optimizer, batch._replace(advantages=scale * batch.advantages), args, update)
        return agent.state_dict()

    assert_same(learned(fast.compiled_update(compile=False, cudagraphs=True)), learned(None), 1e-5)
    assert not capsys.readouterr().err


def test_a_player_records_its_second_rollout_and_follows_the_weights(fast, record_on_a_cpu):
    (agent, envs), (_, twins) = swing_up(fast), swing_up(fast)
    player = Player(fast.collect_rollout, fast.Agent, capture=True, compile=False)
    for noise in torch.randn(4, 8, 4, 1):
        agent.actor[-1].bias += 0.1
        torch.testing.assert_close(
            player(agent, envs, noise), fast.collect_rollout(agent, twins, noise), equal_nan=True
        )
    assert player.replay
