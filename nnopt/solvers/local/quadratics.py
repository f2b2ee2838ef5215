"""A quadratic model of each output, and the models' optimum within a trust region.

    m(d) = g + ∇gᵀd + ½ dᵀB d

Gradients are measured, and B is learned by symmetric rank-one (SR1) updates (Nocedal and Wright, Numerical
Optimization, section 6.2): B ← B + r rᵀ / rᵀd, where r is the change in the gradient that B did not foresee.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnopt.engine.loop import Pause, Steps
from nnopt.engine.programs import stacked
from nnopt.nlp.batch import COLD, Outcome, Programs, minimize
from nnopt.nlp.structure import dense
from nnopt.problem.batches import columns, finite, on_host, take
from nnopt.problem.checks import Array
from nnopt.problem.limits import Limits
from nnopt.problem.space import Space

# An update is skipped if rᵀd is below this share of |r| |d|, since it would be nearly singular, or if the step is
# shorter than this many differences, since it would learn only their own error.
SINGULAR, SHORTEST = 1e-3, 10


class Quadratics(NamedTuple):
    """Of the objective and residuals, K in all, by steps that are shares of the box."""

    x: Tensor  # (D, n)
    gradients: Tensor  # (K, F, n)
    curvatures: Tensor  # (K, F, F, n)
    radius: Tensor  # (n,)
    penalties: Tensor  # (M, n), the weights in the ℓ1 merit function

    def change(self, step: Tensor) -> Tensor:
        return ((self.gradients + 0.5 * (self.curvatures * step).sum(2)) * step).sum(1)

    def updated(self, step: Tensor, gradients: Tensor, difference: float) -> Quadratics:
        """With the `gradients` that were measured after this step."""
        surprise = gradients - self.gradients - (self.curvatures * step).sum(2)
        along, length = (surprise * step).sum(1), step.square().sum(0).sqrt()
        usable = (along.abs() > SINGULAR * surprise.square().sum(1).sqrt() * length) & (length > SHORTEST * difference)
        update = surprise[:, :, None] * surprise[:, None] * torch.where(usable, 1 / along, 0)[:, None, None]
        return self._replace(gradients=gradients, curvatures=self.curvatures + finite(update))

    def bent(self, step: Tensor, error: Tensor) -> Tensor:
        """Curvatures that make up for the models' `error` (K, n) along this step."""
        dual = step / step.square().sum(0).clamp(min=1e-300)
        return self.curvatures + 2 * error[:, None, None] * dual[:, None] * dual


def best_step(
    space: Space, limits: Limits, models: Quadratics, functions: Tensor, scale: Tensor
) -> Steps[tuple[Tensor, Tensor, Tensor]]:
    """For models whose values at the center are `functions` (K, n). The trust region is mapped onto the unit box.

    Returns the steps, their multipliers, and where the models have no feasible point.
    """
    position, room = (((models.x - end) / space.span)[space.free] for end in (space.low, space.high))
    low = (-position).maximum(-models.radius)
    span = (-room).minimum(models.radius) - low

    def feed(point: Array, programs: Array, weights: Array) -> Array:
        unit, at, factors = (torch.from_numpy(part).to(low.device) for part in (point, programs, weights))
        part, stretch = columns(models, at), take(span, at)
        step = take(low, at) + unit * stretch
        there = take(functions, at) + part.change(step)
        jacobian = (part.gradients + (part.curvatures * step).sum(2)) * stretch
        hessian = (part.curvatures * factors[:, None, None]).sum(0) * stretch * stretch[:, None]
        return stacked(there[0], there[1:], take(scale, at), jacobian, hessian)

    ones, equality = np.ones(len(low)), on_host(limits.equality[:, 0])
    structure = dense(0 * ones, ones, ones, equality, np.zeros(limits.count), diagonal=False)
    solved = Outcome(on_host(-low / span), np.zeros((limits.count, low.shape[1])))
    for _ in minimize(Programs(structure, limits.tolerance, limits.spread, feed=feed), solved, COLD):
        yield Pause.PAUSE
    stuck = ~solved.converged & (solved.violation > 0)
    reached = np.where(stuck, solved.x, solved.best)
    unit, multipliers, unmet = (torch.from_numpy(part).to(low.device) for part in (reached, solved.multipliers, stuck))
    return low + unit * span, multipliers, unmet


def worst_excess(limits: Limits, functions: Tensor, scale: Tensor) -> Tensor:
    """The violation (n,) of an objective and residuals (K, n); NaN if the objective is not finite."""
    return torch.cat([limits.excess(functions[1:]) / scale, 0 * functions[:1]]).amax(0)
