"""Linear algebra that gives NaN for a bad matrix, where PyTorch would raise for the whole batch."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Functions that have a form which reports a singular matrix instead of raising, as its last result.
REPORTING: dict[str, Callable[..., Any]] = {
    "linalg_solve": torch.linalg.solve_ex,
    "linalg_inv": torch.linalg.inv_ex,
    "inverse": torch.linalg.inv_ex,
    "linalg_cholesky": torch.linalg.cholesky_ex,
    "linalg_lu_factor": torch.linalg.lu_factor_ex,
}
_OTHERS = "cond eig eigh eigvals eigvalsh ldl_factor lstsq matrix_norm matrix_power matrix_rank pinv svd svdvals"
FRAGILE = {*REPORTING, "cholesky", "matrix_power", "pinverse", "svd", *(f"linalg_{name}" for name in _OTHERS.split())}


def forgive(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls one of the FRAGILE functions, whose first argument is a batch of matrices."""
    if not args:
        return function(**kwargs)
    matrices, rest = args[0], args[1:]
    if name in REPORTING:
        *parts, info = REPORTING[name](*args, **kwargs)
        failed = info != 0
        if matrices.requires_grad and failed.any():
            # Second derivatives would solve with the singular matrix again, and raise.
            *parts, _ = REPORTING[name](_replaced(matrices, failed), *rest, **kwargs)
        masked = [_masked(part, failed) for part in parts]
        return masked[0] if len(masked) == 1 else torch.return_types.linalg_lu_factor(masked)  # type: ignore[attr-defined]
    failed = ~matrices.isfinite().flatten(-2).all(-1)
    try:
        result = function(_replaced(matrices, failed), *rest, **kwargs)
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        if any(isinstance(other, Tensor) for other in rest):
            raise
        each = _replaced(matrices, failed).detach().reshape(-1, *matrices.shape[-2:])
        failed |= failed.new_tensor([_fails(function, one, *rest, **kwargs) for one in each]).view_as(failed)
        result = function(_replaced(matrices, failed), *rest, **kwargs)
    return _masked(result, failed) if isinstance(result, Tensor) else type(result)([_masked(r, failed) for r in result])


def _fails(function: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
    try:
        function(*args, **kwargs)
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        return True
    return False


def _replaced(matrices: Tensor, failed: Tensor) -> Tensor:
    """With a harmless matrix for each that failed. Its eigenvalues differ, as their derivatives need."""
    height, width = matrices.shape[-2:]
    eye = torch.eye(height, width, dtype=matrices.dtype, device=matrices.device)
    return torch.where(failed[..., None, None], eye * torch.arange(1, width + 1, device=eye.device), matrices)


def _masked(result: Tensor, failed: Tensor) -> Tensor:
    if not (result.is_floating_point() or result.is_complex()) or not result.numel():
        return result
    return result.masked_fill(failed.reshape((*failed.shape, *[1] * (result.ndim - failed.ndim))), math.nan)
