"""The nearest step that meets the linearized limits. It slides the policy and repairs predictions."""

import torch
from torch import Tensor

from nnopt.problem.batches import finite

PENALTY = 1e7  # on a broken row, beside 1 on the distance from the wish
FARTHEST = 1e6  # a row's distance, in boxes, which keeps a limit without slope from overflowing


def project(
    wish: Tensor, residuals: Tensor, jacobian: Tensor, equality: Tensor, low: Tensor, high: Tensor, sweeps: int = 4
) -> Tensor:
    """The step d (F, n) nearest to `wish` with residuals + J d ≤ 0 (or = 0) and `low` ≤ d ≤ `high`.

    It is an active-set method with a quadratic penalty: each sweep minimizes |d − wish|² + ρ Σ (broken rows)². The
    number of sweeps is fixed, so the answer is approximate when the set of such rows does not settle.
    """
    norms = jacobian.square().sum(1).sqrt().clamp(min=1e-150)
    rows, residuals, step = jacobian / norms[:, None], (residuals / norms).clamp(-FARTHEST, FARTHEST), wish
    for _ in range(sweeps):
        tied = ((residuals + (rows * step).sum(1) > 0) | equality) * PENALTY
        inside = step.clamp(low, high)
        held = (step != inside) * PENALTY
        matrix = _gram(rows, tied.double())
        matrix.diagonal(0, 1, 2).add_(held.T.double() + 1)
        force = wish + held * inside - (rows * (tied * residuals)[:, None]).sum(0)
        step = _solve_factored(torch.linalg.cholesky_ex(matrix, upper=True)[0], force)
    return finite(step).clamp(low, high)


def _gram(rows: Tensor, weights: Tensor) -> Tensor:
    """Σ w · row rowᵀ, (n, F, F), for rows (M, F, n)."""
    weighted = rows * weights[:, None]
    if rows.shape[0] * rows.shape[1] ** 2 <= 256:  # a batched matrix product is slow on tiny matrices
        return (weighted[:, :, None] * rows[:, None]).sum(0).permute(2, 0, 1)
    return weighted.permute(2, 1, 0).contiguous() @ rows.permute(2, 0, 1).contiguous()


def _solve_factored(factor: Tensor, rhs: Tensor) -> Tensor:
    if len(rhs) <= 16:  # it copies the factor, which only a small one can afford
        return torch.cholesky_solve(rhs.T[..., None], factor, upper=True)[..., 0].T.contiguous()
    half = torch.linalg.solve_triangular(factor.mT, rhs.T[..., None], upper=False)
    return torch.linalg.solve_triangular(factor, half, upper=True)[..., 0].T.contiguous()  # type: ignore[no-any-return]
