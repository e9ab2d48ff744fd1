"""ppo_fast.py's translation to C against torch itself, and the recording of a whole rollout."""
# ruff: noqa: B023

import math
import random

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, saved
from torch.fx.experimental.proxy_tensor import make_fx

EDGES = [0.0, -0.0, 1e-9, -1e-9, 1e-4, 1, -1, 20, -20, 80, -80, 100, -100, 1e30, -1e30, math.inf, -math.inf, math.nan]
ONE = "neg abs reciprocal sqrt rsqrt log log1p exp expm1 square nan_to_num relu tanh sigmoid isfinite".split()
ELEMENTWISE = [
    *(lambda a, b, name=name: getattr(torch, name)(a) for name in ONE),
    *(getattr(torch, name) for name in "add sub mul div minimum maximum eq ne lt le gt ge logical_and".split()),
    lambda a, b: F.elu(a),
    lambda a, b: F.silu(a.clamp(-80, 80)),
    lambda a, b: 2 - a.abs() ** 1.5,
    lambda a, b: a.add(b.clamp(max=1e9), alpha=3),
    lambda a, b: a.clamp(min=-0.5),
    lambda a, b: a.clamp(b.nan_to_num(), b.nan_to_num() + 1),
    lambda a, b: torch.where(~(a > 0) & (b < 0), a, b),
    lambda a, b: a.masked_fill(b > 0, -math.inf),
    lambda a, b: (a > 0).float() + (b > 0),
    lambda a, b: (a > 0) + (b > 0),
    lambda a, b: torch.addcmul(a, b, torch.ones_like(b), value=0.5),
    lambda a, b: a.bool(),
]


def agrees(fast, function, *inputs, rtol=1e-5, atol=1e-6, threads=1):
    compiled = fast._compile_to_c(function, [torch.zeros_like(x) for x in inputs], threads)
    ours, theirs = [x.clone() for x in inputs], [x.clone() for x in inputs]
    results = compiled(*ours)
    for i, pair in enumerate(zip([*results, *ours], [*function(*theirs), *theirs], strict=True)):
        torch.testing.assert_close(*pair, rtol=rtol, atol=atol, equal_nan=True, msg=lambda text, i=i: f"{i}: {text}")
    return results


def test_elementwise_operations_agree_with_torch_at_every_edge(fast):
    torch.manual_seed(0)
    values = torch.cat([torch.tensor(EDGES), torch.randn(40), 30 * torch.randn(40)])
    a, b = torch.cartesian_prod(values, values).T.contiguous()
    agrees(fast, lambda a, b: [f(a, b) for f in ELEMENTWISE], a, b, atol=1e-30, rtol=2e-5)


def test_gradients_agree_with_torch(fast):
    def gradients(x, w):
        x, w = x.requires_grad_(), w.requires_grad_()
        functions = [F.elu, F.relu, F.silu, torch.tanh, torch.sigmoid, torch.abs, lambda y: y.clamp(-1, 1)]
        functions += [lambda y: torch.min(y, y.square()), lambda y: F.elu(y).mul_(2)]
        return [g for f in functions for g in torch.autograd.grad(f(F.linear(x, w, w[:, 0].detach())).mean(), [x, w])]

    torch.manual_seed(0)
    agrees(fast, lambda *xs: gradients(*(x.detach() for x in xs)), torch.randn(50, 7), torch.randn(9, 7))


def test_products_of_any_shape_and_layout_agree_with_torch_on_any_number_of_threads(fast):
    rng, sizes = random.Random(0), [1, 2, 5, 6, 7, 16, 17, 33, 64, 65, 129, 300]
    cases = [(*rng.choices(sizes, k=3), rng.random() < 0.5, rng.random() < 0.5) for _ in range(80)]

    def products(a, b):
        left, right = (a, a.T), (b, b.T)
        return [left[i][1 : m + 1, :k] @ right[j][:k, 2 : n + 2] for m, n, k, i, j in cases]

    torch.manual_seed(0)
    a, b = torch.randn(2, 310, 310)
    assert_same(agrees(fast, products, a, b, atol=1e-4), agrees(fast, products, a, b, atol=1e-4, threads=3))


@pytest.mark.parametrize("seed", range(3))
def test_random_programs_of_views_sums_and_writes_agree_with_torch(fast, seed):
    def program(x, rows):
        rng, pool = random.Random(seed), [x, x[rows], x.flatten()[rows].view(-1, 1, 1) * x[:1]]
        for _ in range(70):
            a, dim = rng.choice(pool), rng.randrange(-3, 3)
            b = rng.choice([each for each in pool if each.shape == a.shape])
            steps = [
                lambda: a.transpose(0, dim),
                lambda: a.narrow(dim, a.shape[dim] // 2, (a.shape[dim] + 1) // 2),
                lambda: (a * b).tanh(),
                lambda: a - a.mean(dim, keepdim=True),
                lambda: a + a.sum((0, 2))[:, None] / a.numel(),
                lambda: a / (1 + b.norm()) + torch.stack([a, b]).std(),
                lambda: torch.cat([a, b], dim) if a.numel() < 10**5 else a.clone(),
                lambda: a.mul_(0.5),
                lambda: a.copy_(b.sigmoid() - torch.tensor(0.25)),
            ]
            pool.append(rng.choice(steps)())
        return pool[::3]

    torch.manual_seed(seed)
    agrees(fast, program, torch.randn(40, 9, 50), torch.randint(-40, 40, (40,)), atol=1e-4, rtol=1e-4, threads=2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.cumsum(0),
        lambda x: x * x.sum().item(),
        lambda x: x.double() + 1,
        lambda x: x.div(2, rounding_mode="floor"),
        lambda x: F.elu(x, alpha=2),
        lambda x: x.nan_to_num(1.0),
        lambda x: x + torch.randn_like(x),
        lambda x: x[x > 0],
        lambda x: x[:, torch.tensor([0])],
        lambda x: (x > 0).sum(),
        lambda x: x.addmm_(x.clone(), torch.ones(2, 2)),
        lambda x: torch.cat([x, x], out=torch.ones(6, 2)),
    ],
)
def test_what_it_does_not_know_is_left_to_torch_s_compiler(fast, function):
    assert fast._compile_to_c(lambda x: [function(x)], [torch.ones(3, 2)], 1) is None


def test_wrong_inputs_raise_rather_than_read_wild_memory(fast):
    gather = fast.compile_function(lambda x, rows: [x[rows]], [torch.ones(3, 2), torch.tensor([0])])
    with pytest.raises(IndexError):
        gather(torch.ones(3, 2), torch.tensor([3]))
    with pytest.raises(ValueError, match="compiled for"):
        gather(torch.ones(2, 2), torch.tensor([0]))


@pytest.mark.parametrize("activation", ["tanh", "relu", "elu", "silu"])
def test_the_script_s_own_functions_need_nothing_else(reference, fast, monkeypatch, activation):
    monkeypatch.setattr(fast.module, "Fingerprint", None)
    flags = dict(activation=activation, clip_vloss=True, ent_coef=0.01, actor_obs=("policy", "critic.time"))
    reference.train(**flags)
    with fast.warnings.catch_warnings(action="error"):
        fast.train(**flags, compile=True, run_dir="fast")
    assert_same(saved("fast/latest.pt")["agent"], saved()["agent"], 1e-5)


@pytest.fixture
def record_on_a_cpu(fast, monkeypatch):
    """Like a CUDA graph, a traced one replays the operations on the places they had, and none of the Python."""
    monkeypatch.setattr(fast.module, "_record", lambda function, generators: make_fx(function)())


def swing_up(fast):
    _, envs, agent = fast.build(env_id="benchmark.batched_task:SwingUp-v0", env_kwargs={"device": "cpu"})
    envs.env.age += 485  # so that episodes end in the second rollout
    return agent.requires_grad_(False), envs


def test_a_recorded_rollout_goes_on_where_the_last_ended(fast, record_on_a_cpu):
    (agent, envs), (_, twins), noises = swing_up(fast), swing_up(fast), torch.randn(3, 8, 4, 1)
    play = fast._capture_rollout(agent, envs, torch.zeros(8, 4, 1))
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
        assert fast._capture_rollout(agent, envs, torch.zeros(8, 4, 1)) is None


def test_batched_tasks_train_as_gymnasium_s_do_and_say_so(fast, capsys, monkeypatch):
    flags, played, play = dict(env_id="Hopper-v5", num_steps=32, total_timesteps=384, num_workers=2), [], fast._play
    monkeypatch.setattr(
        fast.module, "_play", lambda agent, envs, *a, **k: played.append(envs) or play(agent, envs, *a, **k)
    )
    fast.train(**flags)
    assert "batched_mujoco" in capsys.readouterr().out and type(played[0]) is fast.SingleEnvs
    fast.train(**flags, batch_envs=False, run_dir="plain")
    assert_same(saved()["agent"], saved("plain/latest.pt")["agent"], 1e-5)
    fast.train(**flags, env_wrappers='{"ClipAction": {}}', run_dir="wrapped")
    fast.train(**flags, env_kwargs={"width": 64}, run_dir="other")
    assert "batched_mujoco" not in capsys.readouterr().out
