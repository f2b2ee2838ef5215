"""Newton's method from a predicted optimum, which comes with its multipliers and so tells which rows bind.

Each tick solves the quadratic program at x, in `active_set`, and takes the whole step. That is local sequential
quadratic programming (Nocedal and Wright, Numerical Optimization, algorithm 18.1): it squares the error, so two steps
usually do. A descent that has not arrived after a few, or that meets downward curvature, is stopped, and left to the
interior-point method.
"""

from nnopt.native.compiler import Kernel, routine
from nnopt.native.elementary import clamp, is_finite
from nnopt.native.lanes import in_any_lane, lanes, larger, smaller, where, without
from nnopt.native.records import group_of
from nnopt.native.tape import load_constants
from nnopt.nlp.active_set import NEAR, bound_of, solve_quadratic
from nnopt.nlp.direction import accuracy, stiffness_of
from nnopt.nlp.interior import LANDING_MARGIN, keep_if_best
from nnopt.nlp.ldl import Factor, solve
from nnopt.nlp.optimality import remaining_gains
from nnopt.nlp.state import CONVERGED, FRESH, RUNNING, STOPPED, Descent, Point
from nnopt.nlp.task import Task, evaluate, evaluation_of

TICKS = 7
# The design's error is the root of the objective's. So the first ticks must gain far less than is too small to matter.
FIRST_DEMAND, EASING = 1e-7, 1e4
# A step aims inside an inequality by at most this share of a long step, and for this share of the accuracy in all.
INWARD, INWARD_PRICE = 1e-7, 0.3


@Kernel
def correct(task: Task, first: int, last: int, thread: int) -> None:
    """Takes the place of `advance`."""
    if first == last:
        return
    point, factor = group_of(task.points, thread), group_of(task.factors, thread)
    load_constants(task.program.tape, point.work)
    for group in range(first, last):
        descent = group_of(task.descents, group)
        if in_any_lane(descent.status == FRESH):
            take_guess(task, descent)
        for tick in range(task.ticks):
            if not look(task, descent, point, factor, tick > 0):
                break
            move(task, descent, point, factor)


@routine
def take_guess(task: Task, descent: Descent) -> None:
    """From `x` and `multipliers`. A bound binds if x is on it, and an inequality if its multiplier is positive."""
    program = task.program
    for i in range(program.size):
        descent.trial[i] = clamp(descent.x[i], program.low[i], program.high[i])
    for k in range(program.equalities, program.limits):
        descent.multipliers[k] = larger(descent.multipliers[k], 0.0)
        descent.binding[k] = where(descent.multipliers[k] > 0, 1.0, 0.0)
    for k in range(program.limits, program.rows):
        descent.binding[k] = where(descent.trial[program.variable[k]] == bound_of(program, k), 1.0, 0.0)
    descent.status, descent.ticks, descent.curvature = where(descent.status == FRESH, RUNNING, descent.status), 0.0, 0.0
    descent.demand = FIRST_DEMAND
    _weigh(task, descent)


@routine
def _weigh(task: Task, descent: Descent) -> None:
    descent.weights[0] = 1.0
    for k in range(task.program.limits):
        descent.weights[task.program.function[k]] = descent.multipliers[k]


@routine
def look(task: Task, descent: Descent, point: Point, factor: Factor, factored: bool) -> bool:
    """Evaluates the trial points, and tells whether any descent goes on.

    If the last step's matrix is still `factored`, it is near enough to the present one to show an optimum.
    """
    active = (descent.status == RUNNING) & (descent.calls > 0)
    if not in_any_lane(active):
        return False
    for k in range(task.program.limits):
        point.dual[k] = descent.multipliers[k]
    evaluate(task, descent, point, 1.0)
    descent.calls, descent.ticks = descent.calls - where(active, 1.0, 0.0), descent.ticks + where(active, 1.0, 0.0)
    feasible, point.spare = active & (point.violation <= LANDING_MARGIN * task.tolerance), -1.0
    if in_any_lane(feasible):
        gain, spare, _ = remaining_gains(task, descent, point, True)
        point.spare = where(feasible & (gain <= 0.5 * spare), 0.5 * spare, -1.0)
    if factored:
        _arrive(task, descent, point, factor)
    undefined = without(active & (descent.status == RUNNING), is_finite(point.violation + point.unsound))
    descent.status = where(undefined, STOPPED, descent.status)
    point.seen = where(active & (descent.status == RUNNING), 1.0, 0.0)
    keep_if_best(task, descent, point, active)
    return in_any_lane(point.seen > 0)


@routine
def _arrive(task: Task, descent: Descent, point: Point, factor: Factor) -> None:
    """At a feasible, stationary point, if the steps along its rows curve upwards and Newton's gains next to nothing."""
    program, hopeful = task.program, (descent.status == RUNNING) & (point.spare >= 0) & (descent.curvature > 0)
    if not in_any_lane(hopeful):
        return
    for i in range(program.size + program.limits):
        point.check[i] = point.force[i] if i < program.size else lanes(0)
    solve(program.elimination, factor, point.check)
    gain = lanes(0)
    for i in range(program.size):
        gain += 0.5 * point.force[i] * point.check[i]
    descent.status = where(hopeful & (gain <= descent.demand * point.spare), CONVERGED, descent.status)


@routine
def move(task: Task, descent: Descent, point: Point, factor: Factor) -> None:
    """From the points that were looked at, to the next trial points."""
    program, going = task.program, (point.seen > 0) & (descent.status == RUNNING)
    _aim(task, descent, point)
    descent.curvature = where(solve_quadratic(task, descent, point, factor, going), 1.0, 0.0)
    _arrive(task, descent, point, factor)
    if in_any_lane(going & (descent.status == CONVERGED)):
        keep_if_best(task, descent, point, going & (descent.status == CONVERGED))
    lost = (descent.ticks >= TICKS) | (descent.curvature == 0)
    descent.status = where(going & (descent.status == RUNNING) & lost, STOPPED, descent.status)
    wanted = going & (descent.status == RUNNING)
    for i in range(program.size):
        moved = clamp(descent.trial[i] + point.solution[i], program.low[i], program.high[i])
        descent.trial[i] = where(wanted, moved, descent.trial[i])
    for k in range(program.limits):
        multiplier = point.dual[k] + point.solution[program.size + k]
        if k >= program.equalities:
            multiplier = where(point.binding[k] > 0, larger(multiplier, 0.0), 0.0)
        descent.multipliers[k] = where(wanted, multiplier, descent.multipliers[k])
    for k in range(program.equalities, program.rows):
        descent.binding[k] = where(wanted, point.binding[k], descent.binding[k])
    for k in range(program.limits, program.rows):
        i = program.variable[k]
        descent.trial[i] = where(wanted & (point.binding[k] > 0), bound_of(program, k), descent.trial[i])
    descent.demand = where(wanted, smaller(EASING * descent.demand, 1.0), descent.demand)
    _weigh(task, descent)


@routine
def _aim(task: Task, descent: Descent, point: Point) -> None:
    """Just inside each inequality, so that the last step's own error does not break it."""
    program, count = task.program, lanes(1)
    point.stiffness = stiffness_of(task, descent, point)
    for k in range(program.rows):
        point.binding[k] = lanes(1) if k < program.equalities else descent.binding[k]
    if in_any_lane(descent.ticks == 1):
        _guess_bounds(task, descent, point)
    for k in range(program.equalities):
        point.misfits[k] = point.residuals[k]
    for k in range(program.equalities, program.limits):
        count += point.binding[k]
    price = INWARD_PRICE * accuracy(point.objective, task.spread) / count
    for k in range(program.equalities, program.limits):
        point.misfits[k] = point.residuals[k] + smaller(price / abs(point.dual[k]), INWARD * point.norms[k])


@routine
def _guess_bounds(task: Task, descent: Descent, point: Point) -> None:
    """A bound that is near binds too, if Newton's step in its variable alone would cross it."""
    program, values = task.program, evaluation_of(task.program, descent, point)
    for entry in range(program.hessian_entries):
        if program.hessian_rows[entry] == program.hessian_columns[entry]:
            point.diagonal[program.hessian_rows[entry]] = larger(values[program.hessian_at[entry]], 0.0)
    for k in range(program.limits, program.rows):
        i, sign = program.variable[k], program.sign[k]
        gap = sign * (bound_of(program, k) - descent.trial[i])
        crossed = (
            (descent.ticks == 1) & (gap < NEAR * point.metric[i]) & (gap * point.diagonal[i] < -sign * point.force[i])
        )
        point.binding[k] = where(crossed, 1.0, point.binding[k])
