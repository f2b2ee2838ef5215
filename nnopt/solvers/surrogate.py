"""Trust-region descent on quadratic models, for simulators and models without second derivatives.

Each output has a model of its own: a measured gradient, and curvature learned by symmetric rank-one
updates (Nocedal and Wright, Numerical Optimization, section 6.2). Calls are the cost here, so every step
solves the models' problem in full, with the interior-point method.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.problem.batches import columns, either, patched, take
from nnopt.problem.gate import Expansion, Gate
from nnopt.problem.limits import FEASIBLE_BELOW, INFEASIBLE, Evaluation, Limits, compressed
from nnopt.problem.slopes import FINE_STEP, linearize
from nnopt.solvers.direction import accuracy
from nnopt.solvers.interior import COLD, Outcome
from nnopt.solvers.loop import Step, Steps
from nnopt.solvers.newton import Structure
from nnopt.solvers.restoration import minimize_or_restore

ITERATIONS = 100


class Model(NamedTuple):
    """Of the objective and residuals, K in all, by steps that are shares of the box."""

    x: Tensor  # (D, n)
    gradients: Tensor  # (K, F, n)
    curvatures: Tensor  # (K, F, F, n)
    radius: Tensor  # (n,)
    penalties: Tensor  # (M, n)

    def change(self, step: Tensor) -> Tensor:
        return ((self.gradients + 0.5 * (self.curvatures * step).sum(2)) * step).sum(1)


def surrogate_descent(
    gate: Gate, x: Tensor, owner: Tensor, distance: float, difference: float, found: Evaluation | None = None
) -> Steps[Outcome]:
    """`difference` is the finite-difference step. Only with a fine one can a descent converge."""
    space, limits, free, count = gate.space, gate.limits, gate.space.free, len(owner)
    width, tolerance = space.width[free], limits.problem.relative
    found, jacobian = linearize(gate, x, owner, found or gate.recall(x, owner), difference)
    curvatures = x.new_zeros(len(jacobian), len(free), len(free), count)
    radius = x.new_full((count,), min(0.25, 8 * distance))
    model = Model(x, jacobian * width, curvatures, radius, torch.zeros_like(found.residuals))
    rows, no = torch.arange(count, device=x.device), torch.zeros_like(owner, dtype=torch.bool)
    outcome = Outcome(x[free], model.penalties.clone(), found.rank.clone(), no, no.clone())

    def merit(functions: Tensor, penalties: Tensor, stuck: Tensor, scale: Tensor) -> Tensor:
        """The ℓ1 merit; or, where the models have no feasible point, the violation."""
        excess = limits.excess(functions[1:]).clamp(min=0)
        worst = torch.cat([excess / scale, 0 * functions[:1]]).amax(0)
        return torch.where(stuck, worst, functions[0] + (penalties * excess).sum(0)).nan_to_num(math.inf, math.inf)

    def moved(start: Tensor, step: Tensor) -> Tensor:
        return start.index_add(0, free, step * width).clamp(space.low, space.high)

    for iteration in range(ITERATIONS):
        going = model.gradients.sum((0, 1)).isfinite() & (model.radius > difference) & gate.can_afford(owner[rows])
        if not len(at := (going & ~outcome.converged[rows] & ~outcome.blocked[rows]).nonzero()[:, 0]):
            break
        model, found, rows = columns(model, at), columns(found, at), rows[at]
        aim = found.functions
        if cautious := iteration == 0 and distance < COLD / 4 and limits.count > 0:
            # From a good start, one step may be all that the budget allows, so it aims a little inside.
            aim[1:] += (0.03 * aim[1:].abs() + model.radius**2 * model.gradients[1:].abs().sum(1)) * ~limits.equality
        step, solved = yield from _best_step(gate, model, aim, found.scale)
        needed, stuck = 1.5 * solved.multipliers.abs(), ~solved.converged & ~(solved.rank < FEASIBLE_BELOW)
        penalties = torch.where(stuck, model.penalties, torch.lerp(needed, model.penalties, 0.5).maximum(needed))
        judge = penalties, stuck, found.scale
        current = merit(found.functions, *judge)
        promised = current - merit(found.functions + model.change(step), *judge)
        trial = gate.evaluate(moved(model.x, step), owner[rows])

        # One more call corrects for the limits' curvature, where a new Jacobian would take F.
        if len(at := ((trial.violation > tolerance) & ~stuck).nonzero()[:, 0]):
            part, error = columns(model, at), (trial.functions - found.functions - model.change(step))[:, at]
            error[1:] += 0.02 * error[1:].abs() * ~limits.equality
            again, _ = yield from _best_step(gate, part, found.functions[:, at] + error, found.scale[:, at])
            second = patched(trial, at, gate.evaluate(moved(part.x, again), owner[rows[at]]))
            better = merit(second.functions, *judge) <= merit(trial.functions, *judge)
            step, trial = (
                torch.where(better, step.index_copy(1, at, again), step),
                either(better, second, trial),
            )

        gained, length = current - merit(trial.functions, *judge), step.abs().amax(0)
        accepted, free_step = gained > 0, length < 0.9 * model.radius
        small = promised <= torch.where(stuck, 1e-6 * current, accuracy(found.objective, limits.spread))
        small &= not cautious
        # A gradient of exactly zero is more likely a plateau of rounding than an optimum.
        trusted = (
            small & (free_step | (model.radius > 1e-3)) & (model.gradients[0] != 0).any(0) & (difference == FINE_STEP)
        )
        rank = torch.minimum(found.rank, trial.rank)
        outcome.rank[rows], outcome.converged[rows] = rank, trusted & ~stuck & (rank < FEASIBLE_BELOW)
        outcome.x[:, rows] = torch.where(trial.rank < found.rank, moved(model.x, step), model.x)[free]
        outcome.multipliers[:, rows] = solved.multipliers
        outcome.blocked[rows] = trusted & stuck & (rank >= FEASIBLE_BELOW)
        radius = torch.where(
            gained > 0.7 * promised,
            model.radius.maximum(torch.where(gained > 0.9 * promised, 4, 2) * length).clamp(max=1),
            model.radius,
        )
        radius = torch.where((gained > 0.1 * promised) | cautious, radius, 0.5 * length) * (
            ~small | (rank >= FEASIBLE_BELOW)
        )

        # A rejected trial still tells the curvature along the step.
        error = (trial.functions - found.functions - model.change(step)).nan_to_num(0, 0, 0) * ~accepted
        unit = step / step.square().sum(0).clamp(min=1e-300)
        curvatures = model.curvatures + 2 * error[:, None, None] * unit[:, None] * unit
        model = Model(
            torch.where(accepted, moved(model.x, step), model.x),
            model.gradients,
            curvatures,
            radius,
            penalties,
        )
        found = either(accepted, trial, found)
        if len(at := (accepted & (radius > 0) & ~outcome.blocked[rows]).nonzero()[:, 0]):
            _, jacobian = linearize(gate, model.x[:, at], owner[rows[at]], columns(found, at), difference)
            model = patched(model, at, _learn(columns(model, at), step[:, at], jacobian * width, difference))
        yield Step(trial, {"trust_radius": radius})
    return outcome


def _learn(model: Model, step: Tensor, gradients: Tensor, difference: float) -> Model:
    surprise = gradients - model.gradients - (model.curvatures * step).sum(2)
    along = (surprise * step).sum(1)
    length = step.square().sum(0).sqrt()
    # Skip an update that is nearly singular, or that would learn only the differences' own error.
    usable = (along.abs() > 1e-3 * surprise.square().sum(1).sqrt() * length) & (length > 10 * difference)
    update = surprise[:, :, None] * surprise[:, None] * torch.where(usable, 1 / along, 0)[:, None, None]
    return model._replace(gradients=gradients, curvatures=model.curvatures + update.nan_to_num(0, 0, 0))


def _best_step(gate: Gate, model: Model, functions: Tensor, scale: Tensor) -> Steps[tuple[Tensor, Outcome]]:
    """The models' optimum within the trust region, which is mapped onto the unit cube."""
    space, limits = gate.space, gate.limits
    position = ((model.x - space.low) / space.width)[space.free]
    low = (-position).maximum(-model.radius)
    span = (1 - position).minimum(model.radius) - low
    order = limits.equality[:, 0].long().argsort(descending=True, stable=True)
    with_objective = torch.cat([order.new_zeros(1), 1 + order])

    def expand(point: Tensor, rows: Tensor, weights: Tensor | None) -> Expansion:
        part, stretch = columns(model, rows), take(span, rows)
        step = take(low, rows) + point * stretch
        found = _judge(limits, take(functions, rows) + part.change(step), take(scale, rows), order)
        curvatures = part.curvatures[with_objective]
        jacobian = (part.gradients[with_objective] + (curvatures * step).sum(2)) * stretch
        if weights is None:
            return Expansion(found, jacobian)
        return Expansion(found, jacobian, (curvatures * weights[:, None, None]).sum(0) * stretch * stretch[:, None])

    zeros = torch.zeros_like(low[:, :1])
    equalities = limits.equalities + limits.linear_equalities
    structure = Structure(zeros, zeros + 1, equalities, limits.count, limits.spread, limits.problem.relative)
    steps = minimize_or_restore(structure, expand, -low / span, COLD)
    while True:
        try:
            next(steps)
        except StopIteration as finished:
            solved: Outcome = finished.value
            return low + solved.x * span, solved._replace(multipliers=solved.multipliers[order.argsort()])
        yield None


def _judge(limits: Limits, functions: Tensor, scale: Tensor, order: Tensor) -> Evaluation:
    violation = torch.cat([limits.excess(functions[1:]) / scale, 0 * functions[:1]]).amax(0)
    rank = torch.where(violation > limits.problem.relative, violation * INFEASIBLE, compressed(functions[0]))
    return Evaluation(functions, functions[0], functions[1 + order], scale[order], violation, rank)
