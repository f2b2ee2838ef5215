"""What relaxing limits would gain, where the optimum's derivatives can tell.

While the same limits and bounds bind, relaxing them by Δ moves the optimum by dx and the multipliers by dλ
(Fiacco, Introduction to Sensitivity and Stability Analysis in Nonlinear Programming, 1983):

    H dx + Aᵀ dλ = 0,    A dx = Δ,    gain = (λ + dλ/2)·Δ,

for the Lagrangian's Hessian H and the binding limits' Jacobian A. There is no figure if that has no solution, as when
another limit holds the same face, or if the step is long or changes what binds. Derivatives cannot see a kink ahead,
so the model must confirm each figure at the moved design.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnopt.model.interface import Compiled
from nnopt.native.tape import Function
from nnopt.nlp.optimality import BINDING
from nnopt.problem.batches import finite
from nnopt.problem.checks import Array
from nnopt.problem.limits import Limits
from nnopt.problem.ranking import Evaluation
from nnopt.problem.space import Space

MAX_UNKNOWNS = 3000  # variables and limits together, since the equations are solved as dense ones
# The longest step, as a share of the reach, and the largest second-order share of the gain, that are trusted.
TRUSTED = 0.1
RELAXED = 0.01  # the share by which a limit is relaxed
CONFIRMED = 0.03  # how closely the model must bear a figure out
SHIFT, SOLVED = 1e-10, 1e-3  # on the equations' diagonal; and the share of their right side that a solution may leave


class Optimum(NamedTuple):
    """What is known at a single instance's confirmed design, by the F free variables."""

    jacobian: Tensor  # (1 + M, F), of the objective and the residuals
    hessian: Tensor  # (F, F), of the Lagrangian
    multipliers: Tensor  # (M,)


class Sensitivity(NamedTuple):
    sizes: Tensor  # (M,): each limit's magnitude, or for a limit of 0, that of its terms
    gains: dict[str, float]  # by limited name, from relaxing it by RELAXED of its size

    def itself(self) -> Sensitivity:
        return self


Later = Callable[[], Sensitivity | None]  # since most results are never printed


def from_copy(
    space: Space, limits: Limits, compiled: Compiled, x: Tensor, values: Tensor, weights: Array
) -> Sensitivity | None:
    """By a compiled copy that has agreed with the model at this design (D, 1), for the `weights` (1, λ)."""
    copy, _, elements = compiled
    posed, weights = copy.pose(restating=False), weights[: 1 + limits.count]
    structure, size = posed.structure, len(posed.free)
    if size + limits.count > MAX_UNKNOWNS or not structure.tape:
        return None
    evaluation = Function(structure.tape)(np.vstack([elements[posed.free], weights, elements[posed.others]]))[:, 0]
    slopes, bends = np.split(evaluation[1 + 2 * limits.count :], [structure.jacobian.shape[1]])
    jacobian, hessian = np.zeros((1 + limits.count, size)), np.zeros((size, size))
    jacobian[*structure.jacobian] = slopes
    hessian[*structure.hessian] = hessian.T[*structure.hessian] = bends

    def evaluate(moved: Tensor) -> Evaluation:
        there = elements.copy()
        there[posed.free] = moved[space.free].numpy()
        return limits.judge(torch.from_numpy(copy.values(there)))

    optimum = Optimum(torch.from_numpy(jacobian), finite(torch.from_numpy(hessian)), torch.from_numpy(weights[1:, 0]))
    return sensitivity(space, limits, x, values, optimum, evaluate)


def sensitivity(
    space: Space,
    limits: Limits,
    x: Tensor,
    values: Tensor,
    optimum: Optimum,
    evaluate: Callable[[Tensor], Evaluation | None],
) -> Sensitivity:
    """At a design (D, 1) with these `values`. Each figure takes one evaluation, and is left out if that is refused."""
    here, ends = limits.judge(values), limits.ends(values)[:, 0].abs()
    residuals, sizes = here.residuals[:, 0], ends.where(ends != 0, optimum.jacobian[1:].abs() @ x[space.free, 0].abs())
    relaxable = ~limits.equality[:, 0]
    binding = (relaxable & (residuals >= -BINDING * sizes)).tolist()
    gains = {}
    for name in dict.fromkeys(side.name for side, binds in zip(limits.sides, binding) if binds):
        change = RELAXED * sizes * relaxable * sizes.new_tensor([side.name == name for side in limits.sides])
        if not (expected := _expected(limits, space, optimum, x, residuals, change)):
            continue
        figure, step = expected
        if (there := evaluate(x.index_add(0, space.free, step[:, None]).clamp(space.low, space.high))) is None:
            continue
        # The step is straight, so it misses curved limits a little. The multipliers price that.
        missed = there.residuals[:, 0] - change
        gained = here.objective - there.objective - optimum.multipliers @ missed
        if (gained - figure).abs() <= CONFIRMED * figure and (missed <= TRUSTED * RELAXED * sizes)[relaxable].all():
            gains[name] = figure
    return Sensitivity(sizes, gains)


def _expected(
    limits: Limits, space: Space, optimum: Optimum, x: Tensor, residuals: Tensor, change: Tensor
) -> tuple[float, Tensor] | None:
    """The gain and the step (F,) from `x` (D, 1) with `residuals` (M,), if each limit is relaxed by its `change`."""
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
    # The shift keeps limits that merely repeat one another from making the matrix singular.
    shifts = torch.cat([change.new_full((size,), SHIFT), change.new_full((len(held),), -SHIFT)])
    solution = torch.linalg.solve_ex(matrix + shifts.diag(), wanted).result
    step, shift = torch.zeros_like(reach), torch.zeros_like(multipliers)
    step[loose], shift[binds] = solution[:size], solution[size:]
    first, second = multipliers @ change, shift @ change / 2
    on_bounds = gradient / unit + multipliers @ rows
    trusted = (
        (matrix @ solution - wanted).norm() <= SOLVED * wanted.norm()
        and second.abs() < TRUSTED * first
        and step.abs().max() <= TRUSTED
        and ((-below <= step * reach) & (step * reach <= above)).all()
        and (residuals + rows @ step <= change)[~binds].all()
        and (multipliers + shift >= -BINDING)[~limits.equality[:, 0]].all()
        and ((on_bounds + hessian @ step + shift @ rows) * (above - below).sign() >= -BINDING)[~loose].all()
    )
    return (float(unit * (first + second)), step * reach) if trusted else None
