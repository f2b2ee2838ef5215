"""A GPU for machines that have none. The data stay on the CPU, and each tensor only remembers where it is meant to be.

It refuses what CUDA refuses, and keeps count of what is slow or irreproducible there.
"""

from collections import Counter
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from nnopt.model.torch.guard import function_name

HOST = torch.device("cpu")
# These take tensors from anywhere; `grad` hands its work to operations that are checked themselves.
LENIENT = {"copy_", "grad", "view_as", "expand_as", "_has_compatible_shallow_copy_type"}


def place(tensor):
    return getattr(tensor, "_pretend_device", HOST)


def tensors_in(value):
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _put(result, device):
    for tensor in tensors_in(result):
        tensor._pretend_device = device
    return result


def _gpu_in(value):
    if isinstance(value, str | torch.device) and torch.device(value).type == "cuda":
        return torch.device("cuda", torch.device(value).index or 0)
    return None


class PretendGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.uploads, self.unordered = 0, Counter()  # copies that make the host wait; operations with no fixed result

    def __enter__(self):
        real_generator, real_vmap = torch.Generator, torch.vmap

        class Generator(real_generator):
            def __new__(cls, device="cpu"):
                return super().__new__(cls)

            def __init__(self, device="cpu"):
                self._device = _gpu_in(device) or HOST

            device = property(lambda self: self._device)

        def vmap(function):
            def mapped(batch):
                with torch._C.DisableTorchFunction():
                    return _put(real_vmap(function)(batch), place(batch))

            return mapped

        self._patches = [
            mock.patch.multiple(torch, Generator=Generator, vmap=vmap),
            mock.patch("torch.cuda.device_count", lambda: 2),
        ]
        for patch in self._patches:
            patch.start()
        return super().__enter__()

    def __exit__(self, *error):
        for patch in self._patches:
            patch.stop()
        return super().__exit__(*error)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = function_name(func), dict(kwargs or {})
        tensors = tensors_in([*args, *kwargs.values()])
        if name in ("device", "is_cpu", "is_cuda") and place(args[0]) != HOST:
            return {"device": place(args[0]), "is_cpu": False, "is_cuda": True}[name]
        if name == "__set__" and isinstance(args[1], torch.Tensor):  # as when a module is moved
            _put(args[0], place(args[1]))
        if name in ("to", "cpu"):
            return self._move(args[0], [HOST] if name == "cpu" else [*args[1:], *kwargs.values()], kwargs)
        device = next((place(tensor) for tensor in tensors if place(tensor) != HOST), HOST)
        if device != HOST:
            self._check(name, args, tensors, device)
        if "device" in kwargs and kwargs["device"] is not None:
            device, kwargs["device"] = _gpu_in(kwargs["device"]) or HOST, HOST
        if kwargs.get("generator") is not None and kwargs["generator"].device != device:
            raise RuntimeError(f"{name} got a generator of another device")
        self.uploads += device != HOST and name in ("tensor", "as_tensor", "new_tensor")
        result = func(*args, **kwargs)
        return result if device == HOST else _put(result, device)

    def _move(self, tensor, targets, kwargs):
        device, dtype = place(tensor), tensor.dtype
        for target in targets:
            if isinstance(target, torch.Tensor):
                device, dtype = place(target), target.dtype
            elif isinstance(target, torch.dtype):
                dtype = target
            elif isinstance(target, str | torch.device):
                device = _gpu_in(target) or HOST
        self.uploads += device not in (HOST, place(tensor)) and not kwargs.get("non_blocking")
        return _put(tensor.to(dtype, copy=device != place(tensor)), device)

    def _check(self, name, args, tensors, device):
        if name in ("numpy", "__array__"):
            raise TypeError("a GPU's tensor cannot become a NumPy array")
        indices = tensors_in([args[1]]) if name in ("__getitem__", "__setitem__") and place(args[0]) != HOST else []
        for tensor in tensors if name not in LENIENT else ():
            excused = place(tensor) == HOST and (not tensor.ndim or any(tensor is index for index in indices))
            if place(tensor) != device and not excused:
                raise RuntimeError(f"{name} got tensors on {device} and on {place(tensor)}")
        if name in ("median", "nanmedian") and len(args) > 1:
            self.unordered[name] += 1
        elif name.rstrip("_") == "index_add" and args[3].is_floating_point() and len(args[2]):
            self.unordered[name] += int(args[2].bincount().max() > 2)
        elif name.rstrip("_") == "scatter" and isinstance(args[3], torch.Tensor):
            written = args[0].scatter(*args[1:4]).gather(*args[1:3])
            self.unordered[name] += not torch.allclose(written, args[3], 0, 0, equal_nan=True)
