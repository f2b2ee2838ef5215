"""The nearest step that meets the linearized limits. It slides the policy and repairs predictions."""

import torch
from torch import Tensor

from nnopt.nlp.newton import gram, solve_factored
from nnopt.problem.batches import finite

PENALTY = 1e7  # on a broken row, beside 1 on the distance from the wish
FARTHEST = 1e6  # a row's distance, in boxes, which keeps a limit without slope from overflowing


def project(
    wish: Tensor, residuals: Tensor, jacobian: Tensor, equality: Tensor, unit: Tensor, sweeps: int = 4
) -> Tensor:
    """The step d (F, n) nearest to `wish` with residuals + J d ≤ 0 (or = 0) and `unit` + d in [0, 1].

    It is an active-set method with a quadratic penalty: each sweep minimizes |d − wish|² + ρ Σ (broken rows)². The
    number of sweeps is fixed, so the answer is approximate when the set of such rows does not settle.
    """
    norms = jacobian.square().sum(1).sqrt().clamp(min=1e-150)
    rows, residuals, step = jacobian / norms[:, None], (residuals / norms).clamp(-FARTHEST, FARTHEST), wish
    for _ in range(sweeps):
        tied = ((residuals + (rows * step).sum(1) > 0) | equality) * PENALTY
        inside = (unit + step).clamp(0, 1)
        held = (unit + step != inside) * PENALTY
        matrix = gram(rows, tied.double())
        matrix.diagonal(0, 1, 2).add_(held.T.double() + 1)
        force = wish + held * (inside - unit) - (rows * (tied * residuals)[:, None]).sum(0)
        step = solve_factored(torch.linalg.cholesky_ex(matrix, upper=True)[0], force)
    return (unit + finite(step)).clamp(0, 1) - unit
