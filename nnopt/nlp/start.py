"""Where the interior-point method begins: just inside the bounds, with slacks and multipliers to suit."""

import math

from nnopt.native.compiler import routine
from nnopt.native.elementary import clamp, finite, is_finite
from nnopt.native.lanes import Mask, lanes, larger, smaller, sqrt, where
from nnopt.nlp.ldl import Factor, solve
from nnopt.nlp.state import Descent, Point
from nnopt.nlp.task import LONG_STEP, Task, evaluate, evaluation_of, factorize_newton, size_of

PUSH = 0.15  # the least slack, as a share of the distance from the optimum
MANY_ROWS, LOWEST_BARRIER = 20, 0.01
SKEW = 1e-5  # which keeps a symmetric start from sitting on a saddle point


@routine
def move_inside(task: Task, descent: Descent) -> None:
    """From `descent.x` to the first trial point."""
    program = task.program
    for i in range(program.size):
        x = descent.x[i]
        margin = PUSH * task.distance * size_of(program, i, x, LONG_STEP)
        skew = SKEW * (1 + i / program.size) * where(x == 0, margin, smaller(abs(x), program.high[i] - program.low[i]))
        descent.trial[i] = clamp(x + skew, program.low[i] + margin, program.high[i] - margin)


@routine
def begin(task: Task, descent: Descent, point: Point, factor: Factor) -> Mask:
    """Evaluates the first trial point, and tells where it is defined.

    Multipliers are those in `descent.multipliers`, corrected by least squares: the rows that are within the distance
    share what is left of ∇f + Jᵀy.
    """
    program, x, size, distance = task.program, descent.trial, task.program.size, task.distance
    for k in range(program.rows):
        point.dual[k] = descent.multipliers[k] if k < program.limits else lanes(0)
    evaluate(task, descent, point, LONG_STEP)
    if program.elastic:
        _set_units(task, descent, point)
        evaluate(task, descent, point, LONG_STEP)
    values, pull = evaluation_of(program, descent, point), lanes(0)
    for i in range(size):
        change = point.gradient[i] * point.metric[i]
        pull += change * change
        descent.x[i], point.diagonal[i], point.solution[i] = x[i], 0.0, -point.force[i]
    pull = where(pull > 0, sqrt(pull), task.spread)

    for k in range(program.rows):
        if k < program.limits:
            least = PUSH * distance * larger(1e-3 * abs(values[program.end_at[k]]), point.norms[k])
            gap = least if k < program.equalities else larger(abs(point.residuals[k]), least)
            point.diagonal[size + k], point.solution[size + k] = -((gap / (2 * distance)) * (gap / (2 * distance))), 0.0
        else:
            i = program.variable[k]
            gap = x[i] - program.low[i] if program.sign[k] < 0 else program.high[i] - x[i]
            gap = larger(gap, 1e-3 * PUSH * distance * point.metric[i])
            point.diagonal[i] += (2 * distance / gap) * (2 * distance / gap)
        descent.slack[k] = gap
    factorize_newton(program, values, point, factor, lanes(1), False)
    solve(program.elimination, factor, point.solution)

    # Many rows' barriers add up, so each is lowered. But equalities need all the room that a high barrier makes.
    crowding = min(1.0, max(LOWEST_BARRIER, (MANY_ROWS / max(1, program.rows)) ** 2))
    barrier = distance * pull * (1.0 if program.equalities else crowding)
    for k in range(program.rows):
        gap = descent.slack[k]
        if k < program.limits:
            estimate = finite(point.dual[k] + point.solution[size + k])
        else:
            estimate = (
                (2 * distance / gap) * (2 * distance / gap) * program.sign[k] * point.solution[program.variable[k]]
            )
        descent.dual[k] = estimate if k < program.equalities else larger(estimate, barrier / gap)
    descent.length, descent.objective, descent.violation, descent.error = 1.0, math.inf, math.inf, math.inf
    descent.mark, descent.demand = math.inf, 1.0
    return is_finite(point.violation)


@routine
def _set_units(task: Task, descent: Descent, point: Point) -> None:
    """Of an elastic program's limits: the size of each one's end or else its slope, times the worst violation."""
    program, values, worst = task.program, evaluation_of(task.program, descent, point), lanes(1e-30)
    for k in range(program.limits):
        end, norm = abs(values[program.end_at[k]]), point.norms[k]
        unit = where(
            end > task.tolerance * 1e-4 * norm, end, larger(norm / LONG_STEP, task.tolerance * point.residuals[k])
        )
        descent.units[k] = program.relaxable[k] * unit
        worst = larger(program.relaxable[k] * point.residuals[k] / unit, worst)
    for k in range(program.limits):
        descent.units[k] *= worst
    descent.first_violation = worst
