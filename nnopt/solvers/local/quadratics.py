"""A quadratic model of each output, and the models' optimum within a trust region.

    m(d) = g + ∇gᵀd + ½ dᵀB d

Gradients are measured, and B is learned by symmetric rank-one (SR1) updates (Nocedal and Wright, Numerical
Optimization, section 6.2): B ← B + r rᵀ / rᵀd, where r is the change in the gradient that B did not foresee.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.engine.loop import Pause, Steps
from nnopt.nlp.program import COLD, Expansion, Outcome, Structure
from nnopt.nlp.restoration import minimize_or_restore
from nnopt.problem.batches import columns, finite, take
from nnopt.problem.limits import Limits
from nnopt.problem.ranking import Evaluation, key_of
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

    def updated(self, step: Tensor, gradients: Tensor, difference: float) -> "Quadratics":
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
) -> Steps[tuple[Tensor, Outcome]]:
    """For models whose values at the center are `functions` (K, n). The trust region is mapped onto the unit box."""
    position = ((models.x - space.low) / space.width)[space.free]
    low = (-position).maximum(-models.radius)
    span = (1 - position).minimum(models.radius) - low
    sides = limits.equality[:, 0].long().argsort(descending=True, stable=True)  # equalities first
    with_objective = torch.cat([sides.new_zeros(1), 1 + sides])

    def expand(point: Tensor, programs: Tensor, weights: Tensor | None) -> Expansion:
        part, stretch = columns(models, programs), take(span, programs)
        step = take(low, programs) + point * stretch
        there, own_scale = take(functions, programs) + part.change(step), take(scale, programs)
        violation = worst_excess(limits, there, own_scale)
        key = key_of(there[0], violation, limits.tolerance)
        found = Evaluation(there, there[0], there[1 + sides], own_scale[sides], violation, key)
        curvatures = part.curvatures[with_objective]
        jacobian = (part.gradients[with_objective] + (curvatures * step).sum(2)) * stretch
        if weights is None:
            return Expansion(found, jacobian)
        return Expansion(found, jacobian, (curvatures * weights[:, None, None]).sum(0) * stretch * stretch[:, None])

    zeros = torch.zeros_like(low[:, :1])
    equalities = limits.equalities + limits.linear_equalities
    structure = Structure(zeros, zeros + 1, equalities, limits.count, limits.spread, limits.tolerance)
    iterations = minimize_or_restore(structure, expand, -low / span, COLD)
    while True:
        try:
            next(iterations)
        except StopIteration as finished:
            solved: Outcome = finished.value
            return low + solved.x * span, solved._replace(multipliers=solved.multipliers[sides.argsort()])
        yield Pause.PAUSE


def worst_excess(limits: Limits, functions: Tensor, scale: Tensor) -> Tensor:
    """The violation (n,) of an objective and residuals (K, n); NaN if the objective is not finite."""
    return torch.cat([limits.excess(functions[1:]) / scale, 0 * functions[:1]]).amax(0)
