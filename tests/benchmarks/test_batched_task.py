import math

import gymnasium as gym
import pytest
import torch

from benchmark.batched_task import HALF_RAIL, SwingUp


def make(num_envs, seed=0, device="cpu"):
    envs = gym.make_vec("benchmark.batched_task:SwingUp-v0", num_envs, device=device)
    return envs, envs.reset(seed=seed)[0]


def test_the_seed_decides_the_first_states():
    first = make(8, seed=1)[1]
    assert torch.equal(first, make(8, seed=1)[1])
    assert len(torch.cat([first, make(8, seed=2)[1]]).unique(dim=0)) == 16


def test_upright_pays_one_and_hanging_nothing():
    envs, _ = make(2)
    envs.state = torch.tensor([[0, 0], [0, math.pi], [0, 0], [0, 0]])
    assert envs.step(torch.zeros(2, 1))[1].tolist() == pytest.approx([1, 0], abs=1e-6)


def test_a_push_accelerates_the_centre_of_mass_as_newton_says():
    envs, _ = make(1)
    envs.state = torch.tensor([[0], [math.pi], [0], [0]])
    for _ in range(20):
        [(_, cos, _, speed, spin)] = envs.step(torch.full((1, 1), 7.0))[0].tolist()  # clipped to 10 N, for 0.4 s
    assert 1.1 * speed + 0.1 * 0.5 * spin * cos == pytest.approx(4.0, rel=0.01)


def test_episodes_end_within_the_step_and_keep_their_final_observation():
    envs, _ = make(2)
    assert envs.metadata["autoreset_mode"] is gym.vector.AutoresetMode.SAME_STEP
    ends = []
    for step in range(1, SwingUp.episode_steps + 1):
        obs, _, terminated, truncated, info = envs.step(torch.tensor([[0.0], [1.0]]))
        if terminated[1]:
            assert info["final_obs"][1, 0] > HALF_RAIL and abs(obs[1, 0]) <= 0.1
        if terminated[0] or truncated.any():
            ends.append((step, terminated[0].item(), truncated.tolist()))
        assert torch.equal(obs[~(terminated | truncated)], info["final_obs"][~(terminated | truncated)])
    assert ends == [(SwingUp.episode_steps, False, [True, False])]


def test_a_step_never_reads_a_value_back_from_the_device():
    envs, _ = make(4)
    envs.device, envs.generator = torch.device("meta"), None  # meta tensors have no values to read
    envs.state, envs.age, envs.hanging = (tensor.to("meta") for tensor in (envs.state, envs.age, envs.hanging))
    *outputs, info = envs.step(torch.zeros(4, 1, device="meta"))
    assert all(tensor.is_meta for tensor in [*outputs, info["final_obs"]])
