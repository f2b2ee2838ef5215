"""One call of a torch function, written down with every constant that it read.

Equal recordings are the same program. So a compiled copy is looked up by a fresh recording in every run, and cannot
go stale, whatever has happened to a closure or to a module's weights in between.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnopt.model.torch.guard import Guard, Uploads, function_name, is_ordinary

MAX_STEPS, MAX_CONSTANT = 200_000, 2**22
# Questions about a tensor, whose answers show in the later steps' arguments.
QUESTIONS = {
    "shape",
    "size",
    "dim",
    "ndim",
    "numel",
    "__len__",
    "dtype",
    "device",
    "is_cpu",
    "is_cuda",
    "requires_grad",
}
SINGLE_VALUES = (int, float, bool, complex, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)


class Slot(NamedTuple):
    """A tensor, by its place among all those that the call has met."""

    number: int


class Step(NamedTuple):
    """An argument is a `Slot`, a single value, or a tuple: a function that builds it, and that function's arguments."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...] = ()
    followed: bool = True  # by autograd


class Recording(NamedTuple):
    several: bool  # rows, without which a mixing of rows cannot show
    steps: list[tuple[Any, ...]]  # each a `Step`, or the beginning of one
    outputs: tuple[tuple[str, Slot], ...]


class Recorder(Guard):
    """Runs as a `Guard` does. The `inputs` take the first slots."""

    def __init__(self, uploads: Uploads, inputs: dict[str, Tensor], obstacle: str | None) -> None:
        super().__init__(uploads)
        self.obstacle = obstacle  # which has ended the recording
        self._steps: list[tuple[Any, ...]] = []
        self._kept: list[Tensor] = []  # so that no id is used again
        self._slots: dict[int, Slot] = {}
        self._doubles: dict[int, Slot] = {}
        for tensor in inputs.values():
            self._keep(tensor)

    def recording(self, outputs: dict[str, Tensor]) -> Recording | None:
        slots = tuple((name, self._frozen(output)) for name, output in outputs.items())
        return None if self.obstacle else Recording(len(self._kept[0]) > 1, self._steps, slots)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_arithmetic(func) and not kwargs and torch.is_grad_enabled() and not self.obstacle:
            # Most steps are of this kind, which the guard would leave as they are.
            doubles = self._doubles
            frozen = [a if type(a) is float or type(a) is int else doubles.get(id(a)) for a in args]
            if None not in frozen:
                try:
                    result = func(*args)
                except RuntimeError:  # which the guard explains
                    return super().__torch_function__(func, types, args)
                self._steps.append((func, tuple(frozen)))
                self._slots[id(result)] = doubles[id(result)] = Slot(len(self._kept))
                self._kept.append(result)
                self.elements += result.numel()
                return result
        if function_name(func) in QUESTIONS:
            return func(*args, **(kwargs or {}))
        if not self.obstacle:
            keywords = tuple((name, self._frozen(value)) for name, value in (kwargs or {}).items())
            self._steps.append(Step(func, tuple(map(self._frozen, args)), keywords, torch.is_grad_enabled()))
        result = super().__torch_function__(func, types, args, kwargs)
        if function_name(func) in ("numpy", "__array__"):  # which may write to it unseen, so it is read anew
            self._slots.pop(id(args[0]), None), self._doubles.pop(id(args[0]), None)
        if len(self._steps) > MAX_STEPS:
            self.obstacle = "too many operations"
        for tensor in () if self.obstacle else results_in(result):
            self._keep(tensor)
        return result

    def _keep(self, tensor: Tensor) -> Slot:
        self._slots[id(tensor)] = slot = Slot(len(self._kept))
        self._kept.append(tensor)
        if tensor.dtype is torch.float64:
            self._doubles[id(tensor)] = slot
        return slot

    def _frozen(self, value: Any) -> Any:
        if isinstance(value, SINGLE_VALUES):
            return value
        if isinstance(value, Tensor):
            return self._slots.get(id(value)) or self._constant(value)
        if isinstance(value, list | tuple | range):
            return _list if isinstance(value, list | range) else _tuple, *map(self._frozen, value)
        if isinstance(value, slice):
            return slice, self._frozen(value.start), self._frozen(value.stop), self._frozen(value.step)
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray) and value.dtype.kind in "fiub" and value.size <= MAX_CONSTANT:
            return _array, value.tobytes(), value.dtype.str, value.shape
        self.obstacle = self.obstacle or f"an argument of type {type(value).__name__}"
        return None

    def _constant(self, tensor: Tensor) -> Slot | None:
        if tensor.numel() > MAX_CONSTANT:
            self.obstacle = "a constant that is too large"
        elif tensor.grad_fn is not None:
            self.obstacle = "an operation that PyTorch does not show, as in TorchScript"
        else:
            try:
                array = (tensor if tensor.layout is torch.strided else tensor.to_dense()).numpy(force=True)
            except TypeError, RuntimeError:
                self.obstacle = "a tensor that has no plain values, as in torch.func"
            else:
                self._steps.append((torch.from_numpy, ((_array, array.tobytes(), array.dtype.str, array.shape),)))
                return self._keep(tensor)
        return None


@cache
def _is_arithmetic(function: Any) -> bool:
    return is_ordinary(function_name(function))


def _list(*items: Any) -> list[Any]:
    return list(items)


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _array(content: bytes, dtype: str, shape: tuple[int, ...]) -> Any:
    return np.frombuffer(content, dtype).reshape(shape).copy()


def thawed(argument: Any, tensors: list[Tensor]) -> Any:
    """A step's argument as its function takes it."""
    if isinstance(argument, Slot):
        return tensors[argument.number]
    if not isinstance(argument, tuple):
        return argument
    build, *parts = argument
    return build(*(parts if build is _array else [thawed(part, tensors) for part in parts]))


def results_in(result: Any) -> list[Tensor]:
    return [item for item in (result if isinstance(result, tuple | list) else [result]) if isinstance(item, Tensor)]
