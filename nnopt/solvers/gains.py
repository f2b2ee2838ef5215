"""What relaxing limits would gain, where the optimum's derivatives can tell.

While the same limits and bounds bind, relaxing them by Δ moves the optimum by dx and the multipliers by dλ
(Fiacco, Introduction to Sensitivity and Stability Analysis in Nonlinear Programming, 1983):

    H dx + Aᵀ dλ = 0,    A dx = Δ,    gain = (λ + dλ/2)·Δ,

for the Lagrangian's Hessian H and the binding limits' Jacobian A. There is no figure if that has no solution, as when
another limit holds the same face, or if the step is long or changes what binds.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.problem.limits import Limits
from nnopt.problem.space import Space

# A limit or bound binds if this share of the reach would get to it.
BINDING = 1e-6
# The longest step, as a share of the reach, and the largest second-order share of the gain, that are trusted.
TRUSTED = 0.1


class Optimum(NamedTuple):
    """What is known at a single instance's confirmed design, by the F free variables."""

    jacobian: Tensor  # (1 + M, F), of the objective and the residuals
    hessian: Tensor  # (F, F), of the Lagrangian
    multipliers: Tensor  # (M,)


def gain(limits: Limits, space: Space, optimum: Optimum, x: Tensor, residuals: Tensor, change: Tensor) -> float | None:
    """For the design `x` (D, 1) with `residuals` (M,), if each limit is relaxed by its `change` (M,)."""
    reach, below, above = (part[space.free, 0] for part in (space.reach(x), x - space.low, space.high - x))
    # Steps are in units of the reach, each limit in units of its slope, and the objective of its own.
    gradient, rows = optimum.jacobian[0] * reach, optimum.jacobian[1:] * reach
    norms, unit = rows.norm(dim=1).clamp(min=1e-300), gradient.norm()
    rows, residuals, change = rows / norms[:, None], residuals / norms, change / norms
    hessian, multipliers = optimum.hessian * reach * reach[:, None] / unit, optimum.multipliers * norms / unit
    binds, loose = limits.equality[:, 0] | (residuals > -BINDING), below.minimum(above) > BINDING * reach
    held, size = rows[binds][:, loose], int(loose.sum())
    matrix = torch.cat(
        [torch.cat([hessian[loose][:, loose], held.T], 1), torch.nn.functional.pad(held, (0, len(held)))]
    )
    wanted = torch.cat([change.new_zeros(size), change[binds]])
    if not size or not matrix.isfinite().all():
        return None
    solution = torch.linalg.pinv(matrix, rtol=1e-9, hermitian=True) @ wanted
    step, shift = torch.zeros_like(reach), torch.zeros_like(multipliers)
    step[loose], shift[binds] = solution[:size], solution[size:]
    first, second = multipliers @ change, shift @ change / 2
    on_bounds = gradient / unit + multipliers @ rows
    trusted = (
        (matrix @ solution - wanted).norm() <= 1e-3 * wanted.norm()
        and second.abs() < TRUSTED * first
        and step.abs().max() <= TRUSTED
        and ((-below <= step * reach) & (step * reach <= above)).all()
        and (residuals + rows @ step <= change)[~binds].all()
        and (multipliers + shift >= -BINDING)[~limits.equality[:, 0]].all()
        and ((on_bounds + hessian @ step + shift @ rows) * (above - below).sign() >= -BINDING)[~loose].all()
    )
    return float(unit * (first + second)) if trusted else None
