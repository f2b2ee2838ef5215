"""What to do when the interior-point method cannot reach the limits: minimize the worst violation.

That either finds a feasible design, from which the method starts again, or shows that there is none nearby.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from nnopt.nlp.interior import minimize
from nnopt.nlp.program import COLD, Cull, Expand, Expansion, Iterations, Outcome, Structure
from nnopt.problem.batches import columns, take
from nnopt.problem.ranking import Evaluation, is_defined, key_of


def minimize_or_restore(
    structure: Structure,
    expand: Expand,
    x: Tensor,
    distance: float,
    cull: Cull | None = None,
    worth_restoring: Callable[[], Tensor] | None = None,
) -> Iterations[Outcome]:
    """As `minimize`, but an outcome is `blocked` only at a local minimum of the violation."""
    outcome = yield from minimize(structure, expand, x, distance, 3, cull)
    blocked = outcome.blocked & is_defined(outcome.key)
    outcome = outcome._replace(blocked=torch.zeros_like(blocked))
    at = (blocked & worth_restoring() if worth_restoring else blocked).nonzero()[:, 0]
    if not len(at):
        return outcome
    restored, blocked = yield from _least_violation(structure, _subset(expand, at), outcome.x[:, at])
    outcome.record(at, columns(outcome, at)._replace(x=restored, blocked=blocked))
    if len(at := at[~blocked]):
        second = yield from minimize(structure, _subset(expand, at), outcome.x[:, at], COLD / 10, 15)
        outcome.record(at, second._replace(blocked=torch.zeros_like(second.blocked)))
    return outcome


def _subset(expand: Expand, at: Tensor) -> Expand:
    return lambda x, rows, weights: expand(x, at[rows], weights)


def _least_violation(structure: Structure, expand: Expand, x: Tensor) -> Iterations[tuple[Tensor, Tensor]]:
    """Minimizes t subject to residual / scale ≤ t, with t in units of the violation at the start.

    Returns where that ends, and whether a violation is left there.
    """
    size, count = x.shape
    first = expand(x, torch.arange(count, device=x.device), None).found
    limited, nonlinear = len(first.residuals), structure.nonlinear
    # An equality counts from both sides.
    mirrored = [*range(structure.equalities), *range(limited - structure.linear_equalities, limited)]
    sides = torch.tensor([*range(limited), *mirrored], device=x.device)
    signs = x.new_tensor([1.0] * limited + [-1.0] * len(mirrored))[:, None]
    factors = signs / (first.scale * first.violation.clamp(min=1e-30))[sides]

    def expand_worst(point: Tensor, rows: Tensor, weights: Tensor | None) -> Expansion:
        t, factor, n = point[size], take(factors, rows), len(rows)
        if weights is not None:
            weights = point.new_zeros(1 + limited, n).index_add_(0, 1 + sides, weights[1:] * factor)[: 1 + nonlinear]
        found, jacobian, hessian = expand(point[:size], rows, weights)
        if structure.slopes is not None:
            jacobian = torch.cat([jacobian, structure.slopes[..., None].expand(-1, -1, n)])
        jacobian = torch.nn.functional.pad(jacobian[1 + sides] * factor[:, None], (0, 0, 0, 1, 1, 0))
        jacobian[0, size], jacobian[1:, size] = 1, -1
        if hessian is not None:
            hessian = torch.nn.functional.pad(hessian, (0, 0, *(0, 1) * (hessian.ndim - 1)))
        residuals = found.residuals[sides] * factor - t
        objective = t + 1 + 0 * found.objective
        worst = Evaluation(
            found.values,
            objective,
            residuals,
            torch.ones_like(residuals),
            0 * t,
            key_of(objective),
        )
        return Expansion(worst, jacobian, hessian)

    def extended(column: Tensor, value: float) -> Tensor:
        return torch.cat([column, torch.full_like(column[:1], value)])

    least = None if structure.least is None else extended(structure.least, torch.inf)
    worst = Structure(
        extended(structure.low, -0.1),
        extended(structure.high, 10),
        0,
        len(sides),
        1.0,
        1.0,
        least=least,
        enough=1.0,
    )
    outcome = yield from minimize(worst, expand_worst, extended(x, 1.1), COLD / 3, 3)
    left = outcome.x[size].minimum(outcome.objective - 1)
    return outcome.x[:size], outcome.converged & (left > 1e-6) & (left * first.violation > 1e-6)
