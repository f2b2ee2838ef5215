"""What a model without derivatives shows when each variable takes a small step: its slopes, and its limits' terms."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from nnopt.problem.limits import Limits
from nnopt.problem.ranking import Evaluation
from nnopt.problem.space import Space
from nnopt.problem.verdict import terms_of

FINE_STEP = 1e-7  # for slopes, as a share of the variable's range
LEAST_STEP = 1e-11  # as a share of the variable itself, which leaves five digits of the step after rounding
LONGEST_STEP = 1 / 8  # of the range, so that every multiple below stays inside it
MULTIPLES = (1, 2, -1, 3, -2)  # of the step: a call that fails is tried again nearby
TERMS_STEP = 1e-6  # for terms, as a share of the variable itself

# (designs (D, m), which of the n given designs each is a neighbor of) → their evaluation
Neighbors = Callable[[Tensor, Tensor], Evaluation]


def slopes(space: Space, evaluate: Neighbors, x: Tensor, found: Evaluation, wanted: Tensor, share: float) -> Tensor:
    """The Jacobian (1 + M, F, n) by forward differences, for the `wanted` designs; else NaN."""
    free, base = space.free, found.functions
    size = torch.maximum(share * space.extent(x), LEAST_STEP * x.abs()).minimum(LONGEST_STEP * space.width)
    step = torch.where(x - space.low > space.high - x, -size, size)[free]
    jacobian, missing = base.new_full((len(base), *step.shape), math.nan), wanted.expand_as(step)
    for multiple in MULTIPLES:
        variable, column = missing.nonzero().T
        if not len(column):
            break
        moved = space.each_stepped(x, free, multiple * step)[:, variable, column].clamp(space.low, space.high)
        taken = (moved - x[:, column]).gather(0, free[variable][None])
        jacobian[:, variable, column] = (evaluate(moved, column).functions - base[:, column]) / taken
        missing = missing & ~jacobian.sum(0).isfinite()
    return jacobian


def terms(limits: Limits, space: Space, evaluate: Neighbors, x: Tensor, residuals: Tensor) -> Tensor:
    """Of `residuals` (M, n), as `verdict` defines them, by one call for each variable in `space.separate`."""
    rows = space.separate
    size = (TERMS_STEP * x.abs().where(x != 0, 1)).minimum(space.width / 2).masked_fill_(space.discrete, 1)
    step = torch.where(x + size > space.high, -size, size)[rows]
    column = torch.arange(x.shape[1], device=x.device).repeat(len(rows))
    there = evaluate(space.each_stepped(x, rows, step).flatten(1), column)
    change = there.residuals.unflatten(1, step.shape) - residuals[:, None]
    # The term of a discrete variable is at least the step to its neighbor.
    sizes = x.where(~space.discrete, x.abs().clamp(min=1))
    return terms_of(limits, space, residuals, change / step, sizes, rows)
