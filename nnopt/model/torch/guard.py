"""Runs a user's torch code in float64 on any device, and notes what that code does."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from nnopt.model.torch.forgiving import FRAGILE, forgive

USE_SIMULATOR = (
    "Use torch functions on whole batches (torch.where for `if`, torch.tensor(array) for a NumPy constant), "
    "or wrap the model in nnopt.Simulator."
)

# Ways for a value to leave PyTorch's sight.
ESCAPES = {"__bool__", "__float__", "__int__", "__index__", "__array__", "item", "numpy", "tolist"}
# Ways to drop a gradient while staying in PyTorch.
CUTS = {"detach", "data", "tensor"}
FACTORIES = {"zeros", "ones", "empty", "full", "eye", "arange", "linspace"}
# Functions whose tensor arguments are meant to differ, or whose first argument is the thing asked about.
VERBATIM = {"to", "type_as", "float", "cpu", "__get__", "__set__", "__setitem__", "copy_", "grad"}
# Functions that leave a constant where it is: they read it on the host, only ask about it, or write to it.
STATIONARY = {*ESCAPES, *VERBATIM, "shape", "size", "dim", "ndim", "__len__", "dtype", "device"} - {"to", "type_as"}

# Functions that give one new float64 tensor from float64 tensors and numbers, and that a guard has nothing to add to.
ORDINARY = "add sub mul div truediv pow neg abs sqrt square exp log sin cos tanh sum matmul maximum minimum clone"


def is_ordinary(name: str) -> bool:
    return any(name in (plain, f"__{plain}__", f"__r{plain}__") for plain in ORDINARY.split())


def function_name(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


class Uploads:
    """A model's constants on the run's device. Each is copied once, and again only if it has been written to."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._copies = device, WeakTensorKeyDictionary()

    def is_elsewhere(self, tensor: Tensor) -> bool:
        """A single number on the host needs no copy, since it mixes with any device."""
        return tensor.device != self.device and (tensor.ndim > 0 or not tensor.is_cpu)

    def __getitem__(self, tensor: Tensor) -> Tensor:
        if tensor.grad_fn is not None or tensor.is_inference():  # no constant, or one whose changes cannot be seen
            return tensor.to(self.device)
        versions, copy = self._copies.get(tensor, (None, tensor))
        if versions != (tensor._version, copy._version):
            with torch.inference_mode(False):
                copy = tensor.detach().to(self.device)
            self._copies[tensor] = (tensor._version, copy._version), copy
        return copy  # type: ignore[no-any-return]


class Guard(TorchFunctionMode):
    """Casts and moves constants and modules as they are used, so that the originals stay untouched.

    It costs microseconds an operation, so it stays on only for models that turn out to have `needed` it.
    """

    def __init__(self, uploads: Uploads) -> None:
        super().__init__()
        self.device, self._uploads = uploads.device, uploads
        self.needed = False
        self.may_cut = False
        self.single_precision = False
        self._wants_single = False  # the model has cast float64 values down, and so means its float32
        self.elements = 0  # produced by all operations: a measure of the model's memory and cost

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function_name(func), kwargs or {}
        self.may_cut |= name in ESCAPES or name in CUTS or not torch.is_grad_enabled()
        if name in FACTORIES and kwargs.get("device") is None:
            self.needed |= self.device.type != "cpu"
            kwargs = kwargs | {"device": self.device}
        tensors = list(tensors_in([*args, *kwargs.values()]))
        # A constant moves as soon as it is touched, so that what is made of it, such as A.T, need not be uploaded.
        moves = name not in STATIONARY and any(map(self._uploads.is_elsewhere, tensors))
        if moves or (len(tensors) > 1 and name not in VERBATIM and _mixed_precision(tensors)):
            self.needed = True
            promote = name not in VERBATIM and any(tensor.dtype == torch.float64 for tensor in tensors)
            in_place = name.endswith("_") and not name.endswith("__")
            args = (*args[:in_place], *self._cast(args[in_place:], promote))
            kwargs = {key: self._cast(value, promote) for key, value in kwargs.items()}
        self.needed |= name in FRAGILE
        if name == "__float__":  # without its gradient, so that no warning comes before the error
            args = (args[0].detach(),)
        try:
            result = forgive(name, func, args, kwargs) if name in FRAGILE else func(*args, **kwargs)
        except (RuntimeError, TypeError, ValueError) as error:
            if name not in ESCAPES:
                if "must match the size" in str(error):
                    error.add_note("Arguments have one row per design: scale a vector by a scalar as v * s[:, None].")
                raise
            message = f"the model uses NumPy, `math`, .item() or `if` on a batch of tensors. {USE_SIMULATOR}"
            raise TypeError(message) from error
        if isinstance(result, Tensor):
            self.elements += result.numel()
            if result.dtype == torch.float32:
                self.single_precision |= result.ndim > 0
                result = self._widen(name, func, args, kwargs, tensors, result)
        return result

    def _widen(self, name: str, func: Any, args: Any, kwargs: Any, tensors: list[Tensor], result: Tensor) -> Tensor:
        """A new tensor that is float32 only by default, in float64. Whatever is written into it would be rounded."""
        kinds = {tensor.dtype for tensor in tensors}
        self._wants_single |= torch.float64 in kinds
        asked = name in VERBATIM or any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
        shared = result._is_view() or any(result is tensor for tensor in tensors)
        if asked or shared or self._wants_single:
            return result
        self.needed = True
        if name in FACTORIES or name in ("tensor", "as_tensor"):
            return func(*args, **kwargs | {"dtype": torch.float64})  # type: ignore[no-any-return]
        if tensors and torch.float32 not in kinds:  # arithmetic on whole numbers and masks, as in order / 3
            condition = (1 if func is Tensor.where else 0) if name == "where" else None
            widened = [value if place == condition else self._as_double(value) for place, value in enumerate(args)]
            return func(*widened, **kwargs).double()  # type: ignore[no-any-return]
        return result.double()

    def _as_double(self, value: Any) -> Any:
        if isinstance(value, Tensor | float):
            return torch.as_tensor(value, dtype=torch.float64, device=self.device)
        return value

    def _cast(self, value: Any, promote: bool) -> Any:
        if isinstance(value, Tensor):
            moved = self._uploads[value] if self._uploads.is_elsewhere(value) else value
            return moved.double() if promote and moved.is_floating_point() else moved
        if type(value) in (list, tuple):
            return type(value)(self._cast(item, promote) for item in value)
        return value


def _mixed_precision(tensors: list[Tensor]) -> bool:
    return len({tensor.dtype for tensor in tensors if tensor.is_floating_point()}) > 1


def tensors_in(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += tensors_in(value)
    return found
