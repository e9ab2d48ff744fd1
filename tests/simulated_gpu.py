"""A GPU for a machine without one. Its tensors are the CPU's, marked, and torch's Python functions treat them as CUDA's
would: one that meets a CPU tensor fails, and one that waits for the device obeys `set_sync_debug_mode`.

It runs no CUDA, so it cannot show that a kernel, torch's compiler or a real CUDA graph works.
"""

import contextlib
import types
import warnings
import weakref

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils._pytree import tree_map_only

from ppo_kit.compiler import graphs

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
READS = {
    "item",
    "tolist",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
    "__format__",
    "equal",
    "allclose",
    "nonzero",
}
INDEXES = {"__getitem__", "__setitem__", "index_put", "index_put_"}
ACROSS = {"copy_", "_foreach_copy_", "view_as", "expand_as", "_has_compatible_shallow_copy_type", "__set__"}
MOVES = {"to", "cpu", "cuda", "as_tensor", "tensor"}


def tensors_in(values):
    nested = (tensors_in(x) if isinstance(x, list | tuple) else [x] * isinstance(x, Tensor) for x in values)
    return [x for each in nested for x in each]


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.is_on_gpu = torch.device(device).type == "cuda"
        return generator

    def __init__(self, device="cpu"):
        pass


class SimulatedGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.storages, self.on_wait = weakref.WeakSet(), "default"

    def holds(self, x):
        return isinstance(x, Tensor) and x.untyped_storage() in self.storages

    def wait(self, name):
        if self.on_wait == "error":
            raise RuntimeError(f"called a synchronizing CUDA operation: {name}")
        if self.on_wait == "warn":
            warnings.warn(f"called a synchronizing CUDA operation: {name}", stacklevel=3)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__" and (field := function.__self__.__name__) in ("device", "is_cpu", "is_cuda"):
            return dict(device=GPU, is_cpu=False, is_cuda=True)[field] if self.holds(args[0]) else function(*args)
        if name == "_parse_to":
            return function(*args, **kwargs)
        tensors = tensors_in([*args, *kwargs.values()])
        is_touched = any(map(self.holds, tensors))
        if name in MOVES:
            return self.move(function, name, args, kwargs)
        is_on_gpu = is_touched
        if not isinstance(function, torch._ops.OpOverload):  # a traced graph was looked at as it was traced
            if kwargs.get("device") is not None:
                is_on_gpu, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", CPU
            if (generator := kwargs.get("generator")) and getattr(generator, "is_on_gpu", False) != is_on_gpu:
                raise RuntimeError(f"Expected a generator of the tensor's device, in {name}")
            if is_touched:
                self.check(name, args, kwargs, tensors)
        result = function(*args, **kwargs)
        for x in tensors_in([result]) if is_on_gpu else ():
            if not any(x is given for given in tensors):
                self.storages.add(x.untyped_storage())
        return result

    def check(self, name, args, kwargs, tensors):
        strays = [x for x in tensors if x.ndim and not self.holds(x)]
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in INDEXES:
            indices = tensors_in([args[1]])
            if not self.holds(args[0]) and any(map(self.holds, indices)):
                raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
            is_fill = name == "__setitem__" and not isinstance(args[2], Tensor)
            if strays or any(x.dtype == torch.bool and not is_fill or not x.ndim for x in indices):
                self.wait(name)
        elif strays and name not in ACROSS:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        elif name in (*READS, "numpy") or (strays and "copy" in name):
            self.wait(name)

    def move(self, function, name, args, kwargs):
        source, wanted = args[0], dict(cpu=CPU, cuda=GPU).get(name, kwargs.get("device"))
        for x in args[1:]:
            if isinstance(x, torch.device | str | Tensor):
                wanted = (GPU if self.holds(x) else CPU) if isinstance(x, Tensor) else x
        is_on_gpu = self.holds(source) if wanted is None else torch.device(wanted).type == "cuda"
        rest = [CPU if isinstance(x, torch.device | str) else x for x in args[1:]]
        result = (
            source
            if name == "cuda"
            else function(source, *rest, **kwargs | ({"device": CPU} if "device" in kwargs else {}))
        )
        if is_on_gpu != self.holds(source):
            self.wait(name)
            result = result.clone()
        if is_on_gpu:
            self.storages.add(result.untyped_storage())
        return result


@contextlib.contextmanager
def simulate(monkeypatch):
    gpu, group, export = SimulatedGpu(), torch._C._group_tensors_by_device_and_dtype, torch.onnx.export

    def group_by_device(lists, *rest):
        device = GPU if any(map(gpu.holds, lists[0])) else CPU
        return {(device, dtype): each for (_, dtype), each in group(lists, *rest).items()}

    def record(function, generators=()):
        """Like a CUDA graph, a traced one replays the operations on the places they had, and none of the Python."""
        gpu.on_wait, before = "error", gpu.on_wait
        try:
            graph = make_fx(function)()
        finally:
            gpu.on_wait = before
        return lambda: tree_map_only(Tensor, lambda x: gpu.storages.add(x.untyped_storage()) or x, graph())

    def export_plainly(*args, **kwargs):
        with _pop_mode_temporarily(), monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: False)
            return export(*args, **kwargs)

    cuda = dict(
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_name=lambda: "A simulated GPU",
        get_device_properties=lambda _: types.SimpleNamespace(total_memory=2**33),
        is_current_stream_capturing=lambda: False,
        set_sync_debug_mode=lambda mode: setattr(gpu, "on_wait", mode),
        default_generators=(torch.default_generator,),
    )
    for name, value in cuda.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(Tensor, "get_device", lambda x: 0 if gpu.holds(x) else -1)
    monkeypatch.setattr(torch._C, "_group_tensors_by_device_and_dtype", group_by_device)
    monkeypatch.setattr(torch, "Generator", Generator)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(torch.onnx, "export", export_plainly)
    monkeypatch.setattr(graphs, "record", record)
    monkeypatch.setattr(graphs, "warm_up", lambda function: function())
    with gpu:
        yield
