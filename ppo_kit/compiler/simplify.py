"""Spells torch's larger operations in the few that our C back end knows."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ppo_kit.compiler.scan import Mode, named_arguments, tensors_in


class Simplify(Mode):
    """Without `is_known`, only the optimizer's operations are spelled out, which torch's compiler cannot trace."""

    def __init__(self, is_known: Callable[[str], bool] | None = None) -> None:
        super().__init__()
        self.is_known = is_known

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs, result = op.overloadpacket.__name__, kwargs or {}, NotImplemented
        given = named_arguments(op, args, kwargs)
        is_plain = all(x.dtype in (torch.float32, torch.bool) and x.numel() for x in tensors_in(given))
        is_plain &= torch.Tag.nondeterministic_seeded not in op.tags  # other steps would round or draw otherwise
        with self:
            if name in ("_fused_adam_", "_fused_adamw_"):
                result = adam(given, is_decoupled=name == "_fused_adamw_")
            elif name.startswith("_foreach_"):
                result = one_by_one(name.removeprefix("_foreach_"), args, kwargs)
            elif self.is_known and "out" not in given and not op.is_view and is_plain:
                result = NotImplemented if self.is_known(name) else op.decompose(*args, **kwargs)
                result = in_simpler_steps(name, given) if result is NotImplemented else result
                if result is NotImplemented and not self.is_known(name) and op in decompositions():
                    result = decompositions()[op](*args, **kwargs)
        return op(*args, **kwargs) if result is NotImplemented else result


@functools.cache
def decompositions() -> dict[Any, Callable]:
    """torch's own formulas for layer norm, softmax and the like."""
    from torch._decomp import core_aten_decompositions, get_decompositions

    names = ["_softmax", "_log_softmax", "native_layer_norm", "native_layer_norm_backward", "leaky_relu", "gelu"]
    return dict(core_aten_decompositions()) | get_decompositions([getattr(torch.ops.aten, name) for name in names])


def one_by_one(name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
    op = torch.linalg.vector_norm if name == "norm" else getattr(torch.ops.aten, name)
    results = [op(*(x[i] if isinstance(x, list) else x for x in args), **kwargs) for i in range(len(args[0]))]
    return None if name.endswith("_") else results


def adam(given: dict[str, Any], is_decoupled: bool) -> Any:
    """A graph cannot branch, so a step that `found_inf` forbids is computed and not kept."""
    if given["amsgrad"] or given["grad_scale"] is not None:
        return NotImplemented
    lr, beta1, beta2, decay = given["lr"], given["beta1"], given["beta2"], given["weight_decay"]
    lists = (given[name] for name in ("self", "grads", "exp_avgs", "exp_avg_sqs", "state_steps"))
    for weight, gradient, mean, square, step in zip(*lists, strict=True):
        is_taken = (torch.zeros_like(step) if given["found_inf"] is None else given["found_inf"]) == 0
        log_betas = (torch.full_like(step, -(1 - beta)).log1p() for beta in (beta1, beta2))
        bias1, bias2 = (-(step * log_beta).expm1() for log_beta in log_betas)
        size, root2, shrink = lr / bias1, bias2.sqrt(), 1 - lr * decay if is_decoupled and decay else 1
        gradient = -gradient if given["maximize"] else gradient
        gradient = gradient + decay * weight if decay and not is_decoupled else gradient
        mean.copy_(torch.where(is_taken, mean + (1 - beta1) * (gradient - mean), mean))
        square.copy_(torch.where(is_taken, beta2 * square + (1 - beta2) * gradient * gradient, square))
        after = shrink * weight - size * mean / (square.sqrt() / root2 + given["eps"])
        weight.copy_(torch.where(is_taken, after, weight))
    return None


def in_simpler_steps(name: str, given: dict[str, Any]) -> Any:
    x: Any = given.get("self")
    along = {"dim": given.get("dim"), "keepdim": given.get("keepdim", False)}
    if name == "addmm" and given["beta"]:
        product = given["mat1"].mm(given["mat2"])
        return torch.add(x if given["beta"] == 1 else given["beta"] * x, product, alpha=given["alpha"])
    if name == "mean" and given["dtype"] is None:
        return (total := x.sum(**along)) / (x.numel() // total.numel())
    if name in ("std", "var"):
        total = ((x - x.mean(given["dim"], keepdim=True)) ** 2).sum(**along)
        variance = total / (x.numel() // total.numel() - (1 if given["correction"] is None else given["correction"]))
        return variance.sqrt() if name == "std" else variance
    if name == "var_mean":
        return x.var(**along, correction=given["correction"]), x.mean(**along)
    if name == "linalg_vector_norm" and given["ord"] == 2 and given["dtype"] is None:
        return (x * x).sum(**along).sqrt()
    if name == "nan_to_num" and given["nan"] is not None:
        return x.masked_fill(x.isnan(), given["nan"]).nan_to_num(None, given["posinf"], given["neginf"])
    if name in ("clamp", "clamp_") and given["min"] is not None and given["max"] is not None:
        clamped = x.clamp_min(given["min"]).clamp_max(given["max"])
        return x.copy_(clamped) if name == "clamp_" else clamped
    if name in ("clamp", "clamp_"):
        side = "max" if given["min"] is None else "min"
        return getattr(x, name.replace("clamp", f"clamp_{side}"))(given[side])
    if name in ("select_backward", "slice_backward"):
        whole, dim = given["grad_output"].new_zeros(given["input_sizes"]), given["dim"]
        where = [given[key] for key in (["index"] if name == "select_backward" else ["start", "end", "step"])]
        getattr(torch.ops.aten, name.removesuffix("_backward"))(whole, dim, *where).copy_(given["grad_output"])
        return whole
    if name in ("cat", "stack") and len({each.dtype for each in given["tensors"]}) == 1:
        return join(
            [each.unsqueeze(given["dim"]) if name == "stack" else each for each in given["tensors"]], given["dim"]
        )
    return NotImplemented


def join(parts: list[Tensor], dim: int) -> Tensor:
    shape, sizes = list(parts[0].shape), [part.shape[dim] for part in parts]
    shape[dim] = sum(sizes)
    whole = parts[0].new_empty(shape)
    for place, part in zip(whole.split_with_sizes(sizes, dim), parts, strict=True):
        place.copy_(part)
    return whole
