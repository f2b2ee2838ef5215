"""Batched Jacobians and Hessians by autograd, for models of any form."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class _DeadBranches(TorchDispatchMode):
    """0 times anything is 0, so that a branch which is not taken counts for nothing even where it is NaN."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would spend a second importing it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        factors = args[:2] if name == "mul" else args[:1] if name == "div" or name.endswith("_backward") else ()
        for factor in factors:
            if (
                isinstance(factor, Tensor)
                and isinstance(result, Tensor)
                and (name in ("mul", "div") or factor.shape == result.shape)
            ):
                result = result.masked_fill((factor == 0) & result.isnan(), 0)
        return result


def differentiate(
    functions: Tensor, x: Tensor, weights: Tensor | None = None, separable: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The Jacobian (K, F, n) of `functions` (K, n) by `x` (F, n), and the Hessian of their weighted sum.

    The Hessian is (F, F, n), or its diagonal (F, n) if `separable`, or None without `weights`.
    Columns are independent, so one pass differentiates the whole batch.
    """
    jacobian, hessian = _differentiate(functions, x, weights, separable)
    if weights is None and not x.is_cpu:  # a first-order search must not wait for the device at each step
        return jacobian, hessian
    total = jacobian.sum((0, 1)) + (0 if hessian is None else hessian.flatten(0, -2).sum(0))
    if not (total.isnan() & functions.isfinite().all(0)).any():
        return jacobian, hessian
    with _DeadBranches():  # type: ignore[no-untyped-call]
        return _differentiate(functions, x, weights, separable)


def _differentiate(
    functions: Tensor, x: Tensor, weights: Tensor | None, separable: bool
) -> tuple[Tensor, Tensor | None]:
    if len(functions) == 1 and weights is not None:
        gradient = _gradient(functions, x, torch.ones_like(functions))
        return gradient.detach()[None], _hessian(gradient, x, separable) * weights
    if len(functions) <= len(x):
        (jacobian,) = pull_back(functions, [x], _basis(functions))
        return jacobian, None if weights is None else _hessian(_gradient(functions, x, weights), x, separable)
    # With many functions, differentiate the weighted gradient by its weights: F passes rather than K.
    dual = (torch.ones_like(functions) if weights is None else weights).detach().requires_grad_()
    found = pull_back(_gradient(functions, x, dual), [dual] if weights is None else [dual, x], _basis(x))
    return found[0].transpose(0, 1), None if weights is None else found[1]


def row_by_row(functions: Tensor, x: Tensor) -> Tensor:
    """The Jacobian by one plain backward pass for each function, which is all that some operations support."""
    return torch.cat([pull_back(functions, [x], cotangent[None])[0] for cotangent in _basis(functions)])


def _hessian(gradient: Tensor, x: Tensor, separable: bool) -> Tensor:
    if separable:
        return pull_back(gradient, [x], torch.ones_like(x)[None])[0][0]
    return pull_back(gradient, [x], _basis(x))[0]


def _basis(like: Tensor) -> Tensor:
    eye = torch.eye(len(like), dtype=like.dtype, device=like.device)
    return eye[:, :, None].expand(-1, -1, like.shape[1])


def _gradient(functions: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    if not functions.requires_grad:
        return torch.zeros_like(x)
    return torch.autograd.grad(functions, x, weights, create_graph=True, materialize_grads=True)[0]


def pull_back(outputs: Tensor, inputs: Sequence[Tensor], cotangents: Tensor) -> list[Tensor]:
    """A backward pass for each of the `cotangents`, all at once."""

    def one(cotangent: Tensor) -> list[Tensor]:
        found: Sequence[Tensor | None] = [None] * len(inputs)
        if outputs.requires_grad:
            found = torch.autograd.grad(outputs, inputs, cotangent, retain_graph=True, allow_unused=True)
        return [torch.zeros_like(tensor) if part is None else part for tensor, part in zip(inputs, found)]

    if len(cotangents) == 1:
        return [part[None] for part in one(cotangents[0])]
    return torch.vmap(one)(cotangents)
