"""The translation to C, against torch itself."""
# ruff: noqa: B023

import hashlib
import math
import random
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same

from ppo_kit.compiler import c_backend, cache

EDGES = [
    0.0,
    -0.0,
    1e-9,
    -1e-9,
    1e-4,
    1,
    -1,
    20,
    -20,
    80,
    -80,
    88.5,
    100,
    -110,
    1e30,
    -1e30,
    math.inf,
    -math.inf,
    math.nan,
]
ONE = "neg abs reciprocal sqrt rsqrt log log1p exp expm1 square nan_to_num relu tanh sigmoid isfinite".split()
ELEMENTWISE = [
    *(lambda a, b, name=name: getattr(torch, name)(a) for name in ONE),
    *(getattr(torch, name) for name in "add sub mul div minimum maximum eq ne lt le gt ge logical_and".split()),
    lambda a, b: F.elu(a),
    lambda a, b: F.silu(a.clamp(-80, 80)),
    lambda a, b: 2 - a.abs() ** 1.5,
    lambda a, b: a.add(b.clamp(max=1e9), alpha=3),
    lambda a, b: a.clamp(min=-0.5),
    lambda a, b: a.clamp(max=b),
    lambda a, b: a.clamp(b, torch.ones_like(b)),
    lambda a, b: a.clamp(b.nan_to_num(), b.nan_to_num() + 1),
    lambda a, b: torch.where(~(a > 0) & (b < 0), a, b),
    lambda a, b: a.masked_fill(b > 0, -math.inf),
    lambda a, b: (a > 0).float() + (b > 0),
    lambda a, b: (a > 0) + (b > 0),
    lambda a, b: torch.addcmul(a, b, torch.ones_like(b), value=0.5),
    lambda a, b: a.bool(),
]


def build(function, inputs, threads=1):
    return c_backend.build(lambda: function(*inputs), inputs, "a test", threads)


def agrees(function, *inputs, rtol=1e-5, atol=1e-6, threads=1):
    compiled = build(function, [torch.zeros_like(x) for x in inputs], threads)
    ours, theirs = [x.clone() for x in inputs], [x.clone() for x in inputs]
    results = compiled(*ours)
    for i, pair in enumerate(zip([*results, *ours], [*function(*theirs), *theirs], strict=True)):
        torch.testing.assert_close(*pair, rtol=rtol, atol=atol, equal_nan=True, msg=lambda text, i=i: f"{i}: {text}")
    return results


def test_elementwise_operations_agree_with_torch_at_every_edge():
    torch.manual_seed(0)
    values = torch.cat([torch.tensor(EDGES), torch.randn(40), 30 * torch.randn(40)])
    a, b = torch.cartesian_prod(values, values).T.contiguous()
    agrees(lambda a, b: [f(a, b) for f in ELEMENTWISE], a, b, atol=1e-30, rtol=2e-5)


def test_gradients_agree_with_torch():
    def gradients(x, w):
        x, w = x.requires_grad_(), w.requires_grad_()
        functions = [F.elu, F.relu, F.silu, torch.tanh, torch.sigmoid, torch.abs, lambda y: y.clamp(-1, 1)]
        functions += [lambda y: torch.min(y, y.square()), lambda y: F.elu(y).mul_(2)]
        functions += [lambda y: F.elu(y)[:, :5] * F.elu(y.chunk(2, 1)[0]), lambda y: F.elu(y[:25]).sum() + F.elu(y)]
        functions += [lambda y: y.softmax(1) * y, lambda y: y.log_softmax(1)[:, 0], F.softplus, F.gelu, F.leaky_relu]
        functions += [lambda y: F.layer_norm(y, (9,)) * y, lambda y: F.rms_norm(y, (9,)) * y]
        return [g for f in functions for g in torch.autograd.grad(f(F.linear(x, w, w[:, 0].detach())).mean(), [x, w])]

    torch.manual_seed(0)
    agrees(lambda *xs: gradients(*(x.detach() for x in xs)), torch.randn(50, 7), torch.randn(9, 7))


def test_products_of_any_shape_and_layout_agree_with_torch_on_any_number_of_threads():
    rng, sizes = random.Random(0), [1, 2, 5, 6, 7, 16, 17, 33, 64, 65, 129, 300]
    cases = [(*rng.choices(sizes, k=3), rng.random() < 0.5, rng.random() < 0.5) for _ in range(80)]

    def products(a, b):
        left, right = (a, a.T), (b, b.T)
        return [left[i][1 : m + 1, :k] @ right[j][:k, 2 : n + 2] for m, n, k, i, j in cases]

    torch.manual_seed(0)
    a, b = torch.randn(2, 310, 310)
    assert_same(agrees(products, a, b, atol=1e-4), agrees(products, a, b, atol=1e-4, threads=3))


@pytest.mark.parametrize("seed", range(3))
def test_random_programs_of_views_sums_and_writes_agree_with_torch(seed):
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
    agrees(program, torch.randn(40, 9, 50), torch.randint(-40, 40, (40,)), atol=1e-4, rtol=1e-4, threads=2)


@pytest.mark.parametrize("seed", range(12))
def test_the_gradients_of_random_losses_agree_with_torch(seed):
    """With in-place updates, views and constants, and in every second one huge and non-finite numbers."""
    odd = [1e30, -1e30, math.inf, -math.inf, math.nan] * (seed % 2)

    def gradients(x, w, b):
        rng, weights = random.Random(seed), [each.detach().requires_grad_() for each in (w, b)]
        pool, total = [F.linear(x, *weights)], torch.tensor(0.0)
        for _ in range(20):
            y, z, c = rng.choice(pool), rng.choice(pool), rng.choice([0.0, 0.5, -2.0, 1e-20, 3.0])
            steps = [
                lambda: rng.choice([F.elu, F.relu, F.silu, torch.tanh, torch.sigmoid, torch.abs, torch.cos])(y),
                lambda: rng.choice([torch.add, torch.sub, torch.mul, torch.minimum, torch.maximum])(y, z.tanh()),
                lambda: y.clone().mul_(c).add_(z),
                lambda: (y + z).clamp_(-1, c),
                lambda: torch.cat([F.elu(y[:, :3]), z[:, 3:]], 1) * F.elu(y),
                lambda: torch.cat(y.chunk(2)[::-1]) - z.mean(0),
                lambda: y.T.clone().T * torch.tensor([1.0, 2, 3, 4, 5, c]).div_(6),
                lambda: (y @ weights[0][:, :6]).tanh() / (1 + z.square().sum(1, keepdim=True)),
                lambda: y.masked_fill(z > 1, rng.choice([c, *odd])).clamp(-9, 9).nan_to_num().softmax(1),
                lambda: torch.where(y.detach() * rng.choice([c, *odd]) > 0, y, z),
                lambda: (y.detach() * rng.choice([c, *odd])).clamp(max=2).exp().nan_to_num() * z.sigmoid(),
            ]
            pool.append(rng.choice(steps)())
            total += pool[-1].mean() * rng.random()
        return [total.detach(), *torch.autograd.grad(total, weights)]

    torch.manual_seed(seed)
    agrees(gradients, torch.randn(200, 8), torch.randn(6, 8) / 3, torch.randn(6), rtol=1e-3, atol=1e-5, threads=2)


def test_what_it_has_no_c_for_is_left_to_torch_alone():
    def function(x, rows):
        y = x.tanh()
        results = [y.cumsum(0) * 2, (y.double() + 1).float().exp(), y.div(0.3, rounding_mode="floor"), F.elu(y, 2)]
        results += [y.nan_to_num(1.0), y[:, rows[:2] % 3], (y > 0).sum(), y.sort(1).values - y, y.argmax(1), y[:0] + 1]
        results += [torch.cat([y, y], out=torch.ones(400, 50)), x.bfloat16() @ x.T.bfloat16(), x.view(torch.int32) + 1]
        x.index_add_(0, rows, y[:5]).mul_(2)
        return [*results, x[rows] + 1, (x.abs() + 1).polygamma(2)]

    torch.manual_seed(0)
    x, rows = torch.randn(200, 50).round(), torch.tensor([9, 3, 1, 7, 3, 4])[1:]
    agrees(function, x, rows, threads=2, atol=1e-4)
    assert {"cumsum", "sort", "index_add_"} < set(build(function, [x, rows.clone()]).left_to_torch)


def test_random_numbers_are_drawn_as_torch_draws_them_used_or_not():
    def function(x):
        torch.rand(3)
        return [F.dropout(x.exp(), 0.5) + torch.randn_like(x), torch.distributions.Beta(x, 2 * x, False).sample()]

    compiled, results = build(function, [x := torch.ones(200, 50)]), []
    for each in (compiled, function):
        torch.manual_seed(0)
        results.append([*each(x), torch.rand(1)])
    assert_same(*results, 1e-5)


def test_special_functions_agree_with_torch():
    x = torch.cat([torch.logspace(-3, 4, 200), torch.arange(-5, 0) + 0.3])
    agrees(lambda x: [x.digamma(), x.polygamma(1), x.lgamma(), torch.xlogy(x.relu(), x)], x, atol=1e-5, rtol=2e-5)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(33, 5, 40), (700, 17, 64), (5000, 70, 3), (130, 300, 200)])
def test_sums_over_the_rows_are_the_same_on_any_number_of_threads(rows, inputs, outputs):
    def function(x, w):
        y = F.elu(x @ w)
        return [y.flatten(0, 1).T @ x.flatten(0, 1), y.sum((0, 1)), y.sum(0), y.mean(), y.amax(0), y - y.mean((0, 1))]

    torch.manual_seed(0)
    x, w = torch.randn(rows, 2, inputs), torch.randn(inputs, outputs) / inputs
    assert_same(*(agrees(function, x, w, atol=2e-3, rtol=1e-4, threads=threads) for threads in (1, 3)))


def test_wrong_inputs_raise_rather_than_read_wild_memory():
    gather = build(lambda x, rows: [x[rows]], [torch.ones(3, 2), torch.tensor([0])])
    with pytest.raises(IndexError):
        gather(torch.ones(3, 2), torch.tensor([3]))
    with pytest.raises(ValueError, match="compiled for"):
        gather(torch.ones(2, 2), torch.tensor([0]))


def test_a_masked_logit_has_a_probability_of_exactly_0():
    def entropy(logits):
        log_p = logits.masked_fill(logits > 0.5, torch.finfo(torch.float32).min).log_softmax(-1)
        return [-(log_p.exp() * log_p).sum(-1)]

    assert agrees(entropy, torch.tensor([[0.0, 0.0, 1.0]]))[0].item() == pytest.approx(math.log(2))


def test_rows_are_gathered_by_indices_of_64_bits_and_fast_maths_stays_off(monkeypatch, tmp_path):
    """Such is the compiler of one vendor by default, and `long` has 32 bits on Windows."""
    (odd := tmp_path / "odd-g++").write_text(f'#!/bin/sh\nexec {cache.compiler()} -ffast-math "$@"\n')
    odd.chmod(0o755)
    monkeypatch.setenv("CXX", str(odd))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    sources, load = [], c_backend.load
    monkeypatch.setattr(c_backend, "load", lambda source, name: sources.append(source) or load(source, name))
    agrees(lambda x, rows: [x[rows].exp()], torch.linspace(-5, 5, 80).view(40, 2), torch.arange(40).flip(0))
    assert not re.search(r"\blong\b", "".join(sources))


@pytest.mark.parametrize("is_sealed", [False, True], ids=["cut off", "of another system"])
def test_a_library_in_the_cache_that_cannot_be_loaded_is_built_again(monkeypatch, tmp_path, is_sealed):
    c_backend.load_runtime()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))
    agrees(lambda x: [2 * x], torch.ones(3))
    folder = shutil.copytree(tmp_path / "first", tmp_path / "second")  # at another path, so that it is opened anew
    (library,) = folder.glob("*/*.so")
    library.write_bytes(b"no library" if is_sealed else library.read_bytes()[:9000])
    if is_sealed:
        library.with_suffix(".sum").write_bytes(hashlib.sha256(b"no library").digest())
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    agrees(lambda x: [2 * x], torch.ones(3))
