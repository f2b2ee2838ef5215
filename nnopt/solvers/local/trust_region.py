"""Trust-region descent, for models without second derivatives (Nocedal and Wright, Numerical Optimization, 18.5).

Each iteration solves the problem of the `quadratics` in full, since calls are the cost here, and tries that step. It
is accepted if it lowers the ℓ1 merit function f + Σ ν max(0, g). The ratio ρ of that gain to the promised one sets the
next radius.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.engine.differences import FINE_STEP
from nnopt.engine.loop import Steps
from nnopt.engine.search import Search
from nnopt.nlp.batch import COLD
from nnopt.problem.batches import columns, either, finite, patched
from nnopt.problem.limits import Limits
from nnopt.problem.ranking import Evaluation
from nnopt.problem.space import Space
from nnopt.solvers.local.quadratics import Quadratics, best_step, worst_excess

ITERATIONS = 100
ACCURACY = 1e-8  # of the objective
FIRST_RADIUS, WIDEST_FIRST_RADIUS = 8, 0.25  # in distances from the optimum, and as a share of the box
POOR, GOOD, EXCELLENT = 0.1, 0.7, 0.9  # ρ, for a radius of half the step, of twice, and of four times
INTERIOR = 0.9  # a step shorter than this share of the radius was not held back by it
SMALL_RADIUS = 1e-3  # below which a step that was held back proves nothing by gaining little
PENALTY_MARGIN = 1.5  # of ν over the multipliers
LEAST_VIOLATION = 1e-6  # the share of a violation that is too small a gain to go on for
# From a start this near, one step may be all that the budget allows. So it aims inside by this share of each residual.
NEAR, CAUTION = COLD / 4, 0.03
OVERSHOOT = 0.02  # of a second-order correction


class Reached(NamedTuple):
    """Where n descents have ended."""

    x: Tensor  # (F, n)
    multipliers: Tensor  # (M, n)
    key: Tensor  # (n,)
    converged: Tensor
    blocked: Tensor  # at a local minimum of the violation


class _Merit(NamedTuple):
    """The ℓ1 merit function; or where the models have no feasible point, and so are `stuck`, the violation."""

    limits: Limits
    penalties: Tensor
    stuck: Tensor
    scale: Tensor

    def __call__(self, functions: Tensor) -> Tensor:
        penalized = functions[0] + (self.penalties * self.limits.excess(functions[1:]).clamp(min=0)).sum(0)
        merit = torch.where(self.stuck, worst_excess(self.limits, functions, self.scale), penalized)
        return merit.nan_to_num(nan=math.inf, posinf=math.inf)  # so that an undefined design gains nothing


def trust_region(
    search: Search, x: Tensor, owner: Tensor, distance: float, difference: float, found: Evaluation | None = None
) -> Steps[Reached]:
    """`difference` is the finite-difference step. Only with a fine one can a descent converge."""
    space, limits, free, count = search.space, search.limits, search.space.free, len(owner)
    found, jacobian = search.linearize(x, owner, found or search.recall(x, owner), difference)
    curvatures = x.new_zeros(len(jacobian), len(free), len(free), count)
    radius = x.new_full((count,), min(WIDEST_FIRST_RADIUS, FIRST_RADIUS * distance))
    models = Quadratics(x, jacobian * space.span[free], curvatures, radius, torch.zeros_like(found.residuals))
    running, no = torch.arange(count, device=x.device), torch.zeros_like(owner, dtype=torch.bool)
    outcome = Reached(x[free], models.penalties, found.key, converged=no, blocked=no)

    for iteration in range(ITERATIONS):
        going = models.gradients.sum((0, 1)).isfinite() & (models.radius > difference)
        going &= search.budget.ask(owner[running]) & ~(outcome.converged | outcome.blocked)[running]
        if not len(at := going.nonzero()[:, 0]):
            break
        models, found, running = columns(models, at), columns(found, at), running[at]

        aim, cautious = found.functions, iteration == 0 and distance < NEAR and limits.count > 0
        if cautious:
            curving = models.radius**2 * models.gradients[1:].abs().sum(1)
            aim[1:] += (CAUTION * aim[1:].abs() + curving) * ~limits.equality
        step, multipliers, stuck = yield from best_step(space, limits, models, aim, found.scale)
        needed = PENALTY_MARGIN * multipliers.abs()
        penalties = torch.where(stuck, models.penalties, torch.lerp(needed, models.penalties, 0.5).maximum(needed))
        merit = _Merit(limits, penalties, stuck, found.scale)
        current = merit(found.functions)
        promised = current - merit(found.functions + models.change(step))
        step, trial = yield from _try(search, models, found, step, owner[running], merit)
        there, gained, length = _moved(space, models.x, step), current - merit(trial.functions), step.abs().amax(0)

        negligible = torch.where(stuck, LEAST_VIOLATION * current, _accuracy(found.objective, limits.spread))
        small = (promised <= negligible) & (not cautious)
        unhindered = (length < INTERIOR * models.radius) | (models.radius > SMALL_RADIUS)
        # A gradient of exactly zero is more likely a plateau of rounding than an optimum.
        ended = small & unhindered & (models.gradients[0] != 0).any(0) & (difference == FINE_STEP)
        better = trial.key < found.key
        best = either(better, trial, found)
        reached = Reached(
            x=torch.where(better, there, models.x)[free],
            multipliers=multipliers,
            key=best.key,
            converged=ended & ~stuck & best.feasible,
            blocked=ended & stuck & ~best.feasible,
        )
        outcome = patched(outcome, running, reached)

        accepted = gained > 0
        radius = _next_radius(space, models.radius, length, gained, promised, cautious).masked_fill(
            small & best.feasible, 0
        )
        # A rejected trial still tells the curvature along the step.
        error = finite(trial.functions - found.functions - models.change(step)).masked_fill(accepted, 0)
        center, found = torch.where(accepted, there, models.x), either(accepted, trial, found)
        models = Quadratics(center, models.gradients, models.bent(step, error), radius, penalties)
        if len(at := (accepted & (radius > 0) & ~reached.blocked).nonzero()[:, 0]):
            _, jacobian = search.linearize(models.x[:, at], owner[running[at]], columns(found, at), difference)
            learned = columns(models, at).updated(step[:, at], jacobian * space.span[free], difference)
            models = patched(models, at, learned)
        yield {"trust_radius": radius}
    return outcome


def _try(
    search: Search, models: Quadratics, found: Evaluation, step: Tensor, owner: Tensor, merit: _Merit
) -> Steps[tuple[Tensor, Evaluation]]:
    """The step that is taken, and what is found there.

    Where it breaks a limit, a second-order correction is tried too. That takes one call, and a new Jacobian F.
    """
    space, limits = search.space, search.limits
    trial = search.evaluate_codes(_moved(space, models.x, step), owner)
    if not len(at := ((trial.violation > limits.tolerance) & ~merit.stuck).nonzero()[:, 0]):
        return step, trial
    part, error = columns(models, at), (trial.functions - found.functions - models.change(step))[:, at]
    error[1:] += OVERSHOOT * error[1:].abs() * ~limits.equality
    corrected, _, _ = yield from best_step(space, limits, part, found.functions[:, at] + error, found.scale[:, at])
    second = patched(trial, at, search.evaluate_codes(_moved(space, part.x, corrected), owner[at]))
    better = merit(second.functions) <= merit(trial.functions)
    return torch.where(better, step.index_copy(1, at, corrected), step), either(better, second, trial)


def _accuracy(objective: Tensor, spread: float) -> Tensor:
    """The change in the objective that is too small to matter."""
    return ACCURACY * (objective.abs().clamp(max=spread) + 1e-6 * objective.abs()) + 1e-13 * min(spread, 1.0)


def _next_radius(
    space: Space, radius: Tensor, length: Tensor, gained: Tensor, promised: Tensor, cautious: bool
) -> Tensor:
    """A `cautious` step gave up some of its gain on purpose, which is no reason to shrink."""
    grown = radius.maximum(torch.where(gained > EXCELLENT * promised, 4, 2) * length).clamp(
        max=math.inf if space.any_open else 1
    )
    radius = torch.where(gained > GOOD * promised, grown, radius)
    return radius if cautious else torch.where(gained > POOR * promised, radius, length / 2)


def _moved(space: Space, x: Tensor, step: Tensor) -> Tensor:
    return x.index_add(0, space.free, step * space.span[space.free]).clamp(space.low, space.high)
