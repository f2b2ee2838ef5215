"""Making proposed designs feasible at little cost. Designs are (D, n), and `owner` gives the instance of each."""

import torch
from torch import Tensor

from nnopt.engine.loop import Steps
from nnopt.engine.search import Search
from nnopt.nlp.projection import project
from nnopt.problem.batches import columns, finite, take
from nnopt.problem.ranking import Evaluation

# A retreat goes this much further than its secant says, and this share of the way besides, since limits curve.
RETREAT_MARGIN, LEAST_RETREAT = 1.05, 1e-3
STEPS = 6
# A step aims inside an inequality by these shares of the violation and of the limit's scale.
OVERSHOOT, CLEARANCE = 0.02, 1e-11
PROGRESS = 0.5  # a design whose violation a step does not cut to this share is past repair


def retreat(search: Search, x: Tensor, owner: Tensor, residuals: Tensor, safe: Tensor) -> Tensor:
    """Goes towards `safe` designs, just as far as a secant through the residuals says. Returns which are feasible."""
    space, there = search.space, search.evaluate_codes(safe, owner)
    needed = (residuals / (residuals - there.residuals)).where((residuals > 0) & ~search.limits.equality, 0)
    share = (RETREAT_MARGIN * needed.amax(0) + LEAST_RETREAT).nan_to_num(nan=1.0).clamp(0, 1)
    between = torch.lerp(x, safe, share).where(~space.discrete, safe).clamp(space.low, space.high)
    return search.evaluate_codes(between, owner).feasible | there.feasible


def gauss_newton(search: Search, x: Tensor, owner: Tensor) -> Steps[None]:
    """Steps to the nearest design that the linearized limits allow, until the real ones are met."""
    known = search.recall(x, owner)
    for _ in range(STEPS):
        if not len(owner):
            break
        found, x = _step(search, x, owner, known)
        at = (found.defined & ~found.feasible).nonzero()[:, 0]
        yield None
        last = search.evaluate_codes(take(x, at), owner[at])
        going = (~last.feasible & (last.violation < PROGRESS * found.violation[at])).nonzero()[:, 0]
        owner, x, known = owner[at[going]], take(x, at[going]), columns(last, going)


def _step(search: Search, x: Tensor, owner: Tensor, known: Evaluation | None) -> tuple[Evaluation, Tensor]:
    """The evaluation at `x`, and the next design."""
    space, equality, free = search.space, search.limits.equality, search.space.free
    found, jacobian = search.linearize(x, owner, known)
    inward = OVERSHOOT * found.residuals.abs().minimum(found.scale * found.violation) + CLEARANCE * found.scale
    width, (below, above) = space.span[free], (((end - x) / space.span)[free] for end in (space.low, space.high))
    residuals, slopes = found.residuals + inward * ~equality, finite(jacobian[1:]) * width
    step = project(torch.zeros_like(below), residuals, slopes, equality, below, above)
    return found, x.index_add(0, free, step * width).clamp(space.low, space.high)
