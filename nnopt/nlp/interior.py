"""A batched primal-dual interior-point method with exact second derivatives.

It follows Nocedal and Wright, Numerical Optimization, chapter 19, with Mehrotra's predictor-corrector
choice of the barrier and Powell's per-constraint weights in an ℓ1 merit function. Nothing in it depends
on the units of a variable, the objective or a limit.

Every tick evaluates one trial point for each unfinished program. A program whose trial is rejected
just shortens its step, so no program waits for another's line search. Finished ones leave the batch.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.nlp.direction import find_direction
from nnopt.nlp.newton import Newton
from nnopt.nlp.program import Cull, Expand, Iterations, Outcome, Structure
from nnopt.problem.batches import columns, take
from nnopt.problem.ranking import UNDEFINED, is_feasible

TICKS = 300


class State(NamedTuple):
    """Each field is (rows, n), so that one gather drops or restores whole programs."""

    primal: Tensor  # x, then the slacks of the inequalities and bounds
    dual: Tensor
    primal_step: Tensor
    dual_step: Tensor
    barriers: Tensor  # the merit function's weights on the slacks' logarithms
    penalties: Tensor  # and on the limits' misfits
    multipliers: Tensor  # of all the limits, after a whole step
    scalars: Tensor  # see Scalars


class Scalars(NamedTuple):
    length: Tensor  # the share of the step now on trial
    merit: Tensor
    slope: Tensor
    allowance: Tensor  # by which the merit may rise
    shift: Tensor
    damping: Tensor  # the least shift for the next step, if this one has to be shortened
    idle: Tensor  # iterations in a row with next to no progress towards feasibility
    error: Tensor  # the estimated distance to the optimum, in multiples of what is asked for
    objective: Tensor
    key: Tensor


def minimize(
    structure: Structure, expand: Expand, x: Tensor, distance: float, patience: int, cull: Cull | None = None
) -> Iterations[Outcome]:
    """From starts `x` (F, n). A program is blocked after `patience` idle iterations."""
    size, count = x.shape
    rows = torch.arange(count, device=x.device)
    state = _start(structure, expand, x, rows, distance)
    ended = torch.zeros_like(rows, dtype=torch.bool)
    unknown = x.new_full((count,), UNDEFINED)
    outcome = Outcome(x.clone(), state.multipliers.clone(), unknown, unknown.clone(), ended, ended.clone())
    for tick in range(TICKS + 2 * size):
        state, converged = _tick(structure, expand, state, rows)
        scalars = Scalars(*state.scalars)
        stalled = (scalars.length < 1e-5) | ~(scalars.merit + scalars.slope < math.inf)
        done = converged | stalled | (scalars.idle >= patience) | (tick == TICKS + 2 * size - 1)
        if len(at := done.nonzero()[:, 0]):
            last, where = columns(state, at), rows[at]
            final, settled = Scalars(*last.scalars), converged[at]
            reached, feasible = torch.where(settled, _land(structure, last), last.primal[:size]), is_feasible(final.key)
            # Rounding in the model can stop the line search just short of full accuracy.
            settled |= (final.error < 10) & feasible
            blocked = ~settled & ~feasible
            outcome.record(where, Outcome(reached, last.multipliers, final.objective, final.key, settled, blocked))
            keep = ~done
            if cull:
                keep &= cull(rows, scalars.key, where[settled], final.key[settled])
            at = keep.nonzero()[:, 0]
            state, rows = columns(state, at), rows[at]
        yield {"unfinished": len(rows)}
        if not len(rows):
            break
    return outcome


def _land(structure: Structure, state: State) -> Tensor:
    """The last step, which puts variables exactly on the bounds that hold them."""
    size = len(structure.low)
    ahead = state.primal + state.primal_step
    lower, upper = (ahead < 0.02 * state.primal)[-2 * size :].split(size)
    x = ahead[:size].clamp(structure.low, structure.high)
    return torch.where(lower, structure.low, torch.where(upper, structure.high, x))


def _start(structure: Structure, expand: Expand, x: Tensor, rows: Tensor, distance: float) -> State:
    """Moves inside the bounds, and estimates the multipliers of the limits that are within `distance`."""
    low, high, equalities = structure.low, structure.high, structure.equalities
    push = 0.15 * distance
    margin = push * structure.metric(x)
    # A slight skew keeps a symmetric start from sitting on a saddle point.
    skew = torch.linspace(1e-5, 2e-5, len(x), dtype=x.dtype, device=x.device)[:, None]
    x = torch.addcmul(x, skew, x.abs().where(x != 0, margin).minimum(structure.width)).clamp(
        low + margin, high - margin
    )
    found, jacobian, _ = expand(x, rows, None)
    jacobian, metric = jacobian.nan_to_num(0, 0, 0), structure.metric(x)
    newton = Newton(structure, jacobian[1:], metric)
    norms, gradient = newton.row_norms(), jacobian[0]
    pull = (gradient * metric).square().sum(0).sqrt()
    pull = torch.where(pull > 0, pull, structure.spread)
    residuals = found.residuals[: len(norms) - 2 * len(x)]
    norms[: len(residuals)].clamp_(min=1e-3 * found.scale[: len(residuals)])
    gaps = torch.cat([residuals.abs(), x - low, high - x]).maximum(push * norms)
    gaps[:equalities] = push * norms[:equalities]
    weights = (2 * distance / gaps).square()
    newton.factorize(metric.square().reciprocal().expand_as(x), weights, pull * 0 + 1e-6, pull > 0, 0 * pull)
    estimate = -weights * newton.times(newton.solve(gradient))
    # Many rows' barriers add up, so each is lowered.
    slacks, barrier = gaps[equalities:], distance * pull * min(1, max(0.01, (20 / len(gaps)) ** 2))
    dual = torch.cat([estimate[:equalities], estimate[equalities:].maximum(barrier / slacks)])
    primal, zero = torch.cat([x, slacks]), torch.zeros_like(pull)
    scalars = Scalars(
        zero + 1, zero + math.inf, zero, zero, zero, zero, zero, zero + math.inf, found.objective, found.key
    )
    penalties = torch.zeros_like(found.residuals)
    return State(
        primal,
        dual,
        torch.zeros_like(primal),
        torch.zeros_like(dual),
        0 * slacks,
        penalties,
        penalties.clone(),
        torch.stack(scalars),
    )


def _tick(structure: Structure, expand: Expand, state: State, rows: Tensor) -> tuple[State, Tensor]:
    """Tries the current step, and where it is accepted finds the next. Also says which have converged."""
    size, equalities, old = len(structure.low), structure.equalities, Scalars(*state.scalars)
    limited = len(state.dual) - 2 * size
    primal = torch.addcmul(state.primal, old.length, state.primal_step)
    dual = torch.addcmul(state.dual, old.length, state.dual_step)
    x, slacks = primal[:size].clamp_(structure.low, structure.high), primal[size:]
    weights = torch.cat([torch.ones_like(x[:1]), dual[: structure.nonlinear]])
    expansion = expand(x, rows, weights)
    found = expansion.found

    # A slack takes the room that its limit really has, unless that would close it up.
    room, own = -found.residuals[equalities:limited], slacks[: limited - equalities]
    own.copy_(torch.where(room + room > own, room, own))
    misfit = found.residuals.clone()
    misfit[equalities:limited] += own
    logs, absolute = slacks.log(), misfit.abs()
    merit = found.objective - (state.barriers * logs).sum(0) + (state.penalties * absolute).sum(0)
    expected = torch.addcmul(old.merit, old.length, old.slope, value=1e-4)
    accepted = (merit <= expected + old.allowance) & found.defined

    damping = old.damping * (1 / old.length - 1).clamp(max=100) / 2
    step = find_direction(structure, expansion, x, slacks, dual, misfit, old.shift, damping, accepted)
    # Powell's weights stay above the multipliers, which makes the step a descent direction.
    needed = 1.5 * step.multipliers.abs()
    penalties = torch.lerp(needed, state.penalties, 0.5).maximum(needed)
    penalty = (penalties * absolute).sum(0)
    feasible = found.violation <= structure.tolerance
    # Let the merit rise by part of its recent falls, lest curved limits cut good steps short (Maratos).
    credit = (old.merit - merit).nan_to_num(0, 0, 0).clamp(min=0).maximum(1.5 * old.allowance)
    new = Scalars(
        length=torch.ones_like(merit),
        merit=found.objective - (step.barriers * logs).sum(0) + penalty,
        slope=((step.slope - penalty) * step.length).clamp(max=0),
        allowance=torch.add(0.1 * step.accuracy, credit, alpha=0.5),
        shift=step.shift,
        damping=step.firmness,
        idle=(old.idle + 1) * (~feasible & (step.progress * old.length < 0.05)),
        error=step.error,
        objective=found.objective,
        key=found.key,
    )
    # The last step must be able to remove what violation is left. Limits that leave no interior can cut it short.
    near = found.violation * (1.0001 - step.length) <= 0.01 * structure.tolerance
    converged = accepted & near & ((step.error <= 1) | (found.objective < structure.enough))
    fresh = State(primal, dual, step.primal, step.dual, step.barriers, penalties, step.multipliers, torch.stack(new))
    if len(rejected := (~accepted).nonzero()[:, 0]):
        # Shorten to the minimum of a parabola through the two merits.
        fall = -old.length * old.slope
        old.length.mul_((0.5 * fall / (merit - old.merit + fall)).nan_to_num(0.25).clamp(0.1, 0.5))
        old.length.masked_fill_(old.merit == math.inf, 0)
        for field, before in zip(fresh, state):
            field.scatter_(1, rejected.expand(len(field), -1), take(before, rejected))
    return fresh, converged
