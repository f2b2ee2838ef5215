"""One interior-point step: Mehrotra's predictor and corrector, and an estimate of the error that is left."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.nlp.newton import Newton, curve
from nnopt.nlp.program import ACCURACY, Expansion, Structure, accuracy


class Direction(NamedTuple):
    primal: Tensor  # already shortened to stay inside
    dual: Tensor
    length: Tensor  # by which `primal` was shortened
    progress: Tensor  # the share of the infeasibility that it should remove
    multipliers: Tensor  # those that the step aims at, for every limit
    slope: Tensor  # of the barrier objective along the whole step
    barriers: Tensor
    shift: Tensor
    firmness: Tensor  # the curvature that the step assumes
    accuracy: Tensor
    error: Tensor


def find_direction(
    structure: Structure,
    expansion: Expansion,
    x: Tensor,
    slacks: Tensor,
    dual: Tensor,
    misfit: Tensor,
    last_shift: Tensor,
    damping: Tensor,
    wanted: Tensor,
) -> Direction:
    """`misfit` is each residual plus its slack. Only the `wanted` programs' steps need be sound."""
    assert expansion.hessian is not None
    size, equalities, count = len(x), structure.equalities, len(slacks)
    limited, metric = len(dual) - 2 * size, structure.metric(x)
    # A NaN derivative at a finite value, as of √x at 0, says nothing; the point cannot be certified.
    sound = expansion.jacobian.sum((0, 1)) * 0
    jacobian, hessian = expansion.jacobian.nan_to_num(0, 0, 0), expansion.hessian.nan_to_num(0, 0, 0)
    gradient, y = jacobian[0], dual[equalities:]
    newton = Newton(structure, jacobian[1:], metric)
    bend = hessian.diagonal().T if hessian.ndim == 3 else hessian
    stiffness = torch.addcmul(gradient.abs(), bend.abs(), metric).mul_(metric).amax(0) + 1e-12 * min(
        structure.spread, 1
    )
    weights = y / slacks
    if equalities:
        # A stiff spring stands for each equality, which keeps redundant ones harmless.
        springs = 1e8 * (stiffness + (y * slacks).amax(0)) / newton.row_norms()[:equalities].square()
        weights = torch.cat([springs, weights])
    first_shift = torch.where(last_shift > 0, last_shift / 4, 1e-2 * stiffness)
    shift = newton.factorize(hessian, weights, first_shift, wanted, damping)

    residual = torch.nn.functional.pad(misfit[:limited], (0, 0, 0, 2 * size))
    force, correction = -gradient, None
    if structure.elimination:
        correction = -(structure.elimination[1] @ misfit[limited:])
        residual, force = residual + newton.times(correction), force - curve(hessian, correction)
    pressure = weights * residual
    pressure[:equalities] += dual[:equalities]

    def solve(pressure: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The step in x, the change in each row's misfit, and the new multipliers."""
        dx = newton.solve(force - newton.transposed(pressure))
        change = newton.times(dx)
        return (
            dx if correction is None else dx + correction,
            residual + change,
            torch.addcmul(pressure, weights, change),
        )

    # Predictor: aim straight at the optimum, and see how far that gets.
    dx, left, aim = solve(pressure)
    closing, fading = left[equalities:] / slacks, 1 - aim[equalities:] / y
    ahead = torch.addcmul(slacks, left[equalities:], closing.amax(0).clamp(min=1).reciprocal(), value=-1)
    dual_ahead = torch.addcmul(y, y * fading, fading.amax(0).clamp(min=1).reciprocal(), value=-1)
    gap = (slacks * y).sum(0)
    unmet = (dual[:limited] * misfit[:limited]).abs().sum(0)
    gain = (gradient * dx).sum(0)
    wanted_accuracy = accuracy(expansion.found.objective, structure.spread)
    bending = (gain + (aim * (left - residual)).sum(0)).abs()  # dxᵀ H dx
    gap_ahead = (ahead * dual_ahead).sum(0)
    # What would be left after this step: curvature and misfit leave only errors of higher order.
    reach = (dx / metric).square().sum(0).sqrt()
    error = gap_ahead.add(gain.abs() + unmet, alpha=0.01).add_(bending + shift * reach, alpha=0.1) / wanted_accuracy
    unresolved = (dx.abs() / torch.add(1e-14 * metric, x.abs(), alpha=1e-11)).amax(0)
    # A slack that wants to open means a wrong guess at the active set, however small the step.
    error = (error.minimum(unresolved) + sound).nan_to_num(math.inf).masked_fill_(closing.amin(0) < -0.5, math.inf)
    # The barrier may not fall far below the error that curvature leaves, or iterates jam at the limits.
    curvature_error = (bending + unmet).mul_(0.1).minimum(gap)
    barrier = ((gap_ahead / gap).clamp(max=1) ** 2 * gap).maximum(curvature_error)
    barrier = barrier.maximum(0.02 * wanted_accuracy) / count

    # Corrector. A last step goes all the way to the bounds, but stays just inside the limits.
    target = torch.addcmul(barrier, slacks - ahead, y - dual_ahead, value=-1).clamp(
        barrier, 10 * barrier.maximum(gap / count)
    )
    target[limited - equalities :] *= error > 1
    pressure[equalities:] += target / slacks
    dx, left, aim = solve(pressure)
    closing = left[equalities:] / slacks
    boundary = (1 - error * ACCURACY).clamp(0.98, 1 - 1e-9)
    length = (boundary / closing.amax(0).clamp(min=1e-9)).clamp(max=1)
    dual_length = (boundary / (1 - aim[equalities:] / y).amax(0).clamp(min=1e-9)).clamp(max=1)
    dual_step = (aim - dual) * dual_length
    multipliers, progress = aim[:limited], length
    if equalities:
        dual_step[:equalities] = (aim - dual)[:equalities] * length
        scale = expansion.found.scale[:equalities]
        before, after = ((part[:equalities] / scale).abs().amax(0) for part in (misfit, left))
        progress = length * (1 - after / (before + structure.tolerance))
    if structure.elimination:
        unbalanced = gradient + curve(hessian, dx) + newton.transposed(aim)
        multipliers = torch.cat([multipliers, -structure.elimination[1].T @ unbalanced])
    slope = (gradient * dx).sum(0) + (target * closing).sum(0)
    primal_step = torch.cat([dx, -left[equalities:]]).mul_(length)
    return Direction(
        primal_step,
        dual_step,
        length,
        progress,
        multipliers,
        slope,
        target,
        shift,
        bending / reach.square().clamp(min=1e-30),
        wanted_accuracy,
        error,
    )
