"""The nearest step that meets the linearized limits. It slides the policy and repairs predictions."""

import torch
from torch import Tensor

from nnopt.nlp.newton import gram, solve_factored

STIFFNESS = 1e7


def project(
    wish: Tensor, residuals: Tensor, jacobian: Tensor, equality: Tensor, unit: Tensor, sweeps: int = 4
) -> Tensor:
    """The step d (F, n) nearest to `wish` with residuals + J d ≤ 0 (or = 0) and `unit` + d in [0, 1].

    Each sweep ties the rows that the last step broke with stiff springs and solves for the balance. The
    number of sweeps is fixed, so the answer is approximate when the set of such rows does not settle.
    """
    norms = jacobian.square().sum(1).sqrt().clamp(min=1e-150)
    rows, residuals, step = jacobian / norms[:, None], (residuals / norms).clamp(-1e6, 1e6), wish
    for _ in range(sweeps):
        tied = ((residuals + (rows * step).sum(1) > 0) | equality) * STIFFNESS
        inside = (unit + step).clamp(0, 1)
        held = (unit + step != inside) * STIFFNESS
        matrix = gram(rows, tied.double())
        matrix.diagonal(0, 1, 2).add_(held.T.double() + 1)
        force = wish + held * (inside - unit) - (rows * (tied * residuals)[:, None]).sum(0)
        step = solve_factored(torch.linalg.cholesky_ex(matrix, upper=True)[0], force)
    return (unit + step.nan_to_num(0, 0, 0)).clamp(0, 1) - unit
