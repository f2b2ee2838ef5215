"""Whole Jacobians for first-order methods: exact where the model has derivatives, else by differences."""

import math

import torch
from torch import Tensor

from nnopt.problem.gate import Gate
from nnopt.problem.limits import Evaluation

# A finite-difference step, as a share of the variable's range.
FINE_STEP = 1e-7


def linearize(
    gate: Gate, x: Tensor, owner: Tensor | None, found: Evaluation | None = None, step: float = FINE_STEP
) -> tuple[Evaluation, Tensor]:
    """The evaluation at `x`, and the Jacobian (1 + M, F, n) of its objective and residuals.

    Passing what was already `found` at `x` saves a simulator that call.
    """
    if not gate.evaluator.traits.order:
        found = found or gate.evaluate(x, owner)
        owner = gate.everyone(x.shape[1] // gate.size) if owner is None else owner
        return found, _differences(gate, x, owner, found, step)
    found, jacobian, _ = gate.expand(x, owner)
    return found, gate.evaluator.with_linear(jacobian)


def _differences(gate: Gate, x: Tensor, owner: Tensor, found: Evaluation, share: float) -> Tensor:
    space, free, base = gate.space, gate.space.free, found.functions
    size = torch.maximum(share * space.stretch(x), 1e-11 * x.abs()).minimum(space.width / 8)
    step = torch.where(x > (space.low + space.high) / 2, -size, size)[free]
    jacobian = base.new_full((len(base), *step.shape), math.nan)
    missing = ((found.rank < math.inf) & gate.can_afford(owner, len(free) + 1)).expand_as(step)
    # A call that fails is tried again nearby.
    for multiple in (1, 2, -1, 3, -2):
        variable, column = missing.nonzero().T
        if not len(column):
            break
        moved, each = x[:, column], torch.arange(len(column), device=x.device)
        moved[free[variable], each] += multiple * step[variable, column]
        moved = moved.clamp(space.low, space.high)
        change = gate.evaluate(moved, owner[column]).functions - base[:, column]
        jacobian[:, variable, column] = change / (moved - x[:, column])[free[variable], each]
        missing = missing & ~jacobian.sum(0).isfinite()
    return jacobian
