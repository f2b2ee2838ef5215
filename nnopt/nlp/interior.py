"""A primal-dual interior-point method with exact second derivatives, for WIDTH programs at a time.

It follows Nocedal and Wright, Numerical Optimization, chapter 19. `direction` finds each step, and a line search
accepts the share α of it at which the merit function

    φ = f − Σ μ log s + Σ ν |g + s|

has fallen by Armijo's rule. The weights ν are Powell's (1978), one for each limit, so nothing depends on the units of
the objective or of a limit. Each *tick* evaluates one trial point. A program whose trial is rejected just shortens
its step, so none waits for another's line search.
"""

from nnopt.native.compiler import Kernel, inlined, routine
from nnopt.native.elementary import clamp, finite, is_finite, log
from nnopt.native.lanes import Lanes, Mask, in_any_lane, lanes, larger, smaller, where, without
from nnopt.native.records import group_of
from nnopt.native.tape import load_constants
from nnopt.nlp.direction import find_direction
from nnopt.nlp.ldl import Factor
from nnopt.nlp.optimality import remaining_gains
from nnopt.nlp.start import begin, move_inside
from nnopt.nlp.state import CONVERGED, FRESH, LANDING, RUNNING, STOPPED, Descent, Point
from nnopt.nlp.task import LONG_STEP, Task, evaluate

TICKS, TICKS_PER_VARIABLE, MOST_TICKS = 300, 2, 3000
ARMIJO = 1e-4
PENALTY_MARGIN = 1.5  # of ν over the multipliers, which makes the step a descent direction
FAR_FROM_LIMITS = 1e-4  # in long steps. Nearer than this, a slope that rises is not the misfits' doing.
SHORTEST = 1e-5  # α
# An iteration is idle unless it removes this share of the infeasibility, or in an elastic program this share of t.
LEAST_PROGRESS, LEAST_FALL = 0.05, 0.01
CLOSE = 1e-4  # of the objective
LANDING_MARGIN = 0.3  # the share of the tolerance that an optimum may use
NEARLY = 10.0  # times the accuracy
TIGHTENING, LAST_DEMAND = 0.1, 2e-4  # of the accuracy, after each last step that has failed
HELD = 0.02  # a bound holds its variable if the last step leaves less than this share of the slack


@Kernel
def advance(task: Task, first: int, last: int, thread: int) -> None:
    """Up to `task.ticks` for each group. Without a tape that is one, or none to get the first trial points."""
    if first == last:
        return
    point, factor = group_of(task.points, thread), group_of(task.factors, thread)
    load_constants(task.program.tape, point.work)
    for group in range(first, last):
        advance_group(task, group_of(task.descents, group), point, factor)


@routine
def advance_group(task: Task, descent: Descent, point: Point, factor: Factor) -> None:
    if in_any_lane(descent.status == FRESH):
        move_inside(task, descent)
    for _ in range(task.ticks):
        active = (descent.status >= FRESH) & (descent.status <= LANDING) & (descent.calls > 0)
        if not in_any_lane(active):
            break
        descent.calls -= where(active, 1.0, 0.0)
        if in_any_lane(descent.status == FRESH):
            defined = active & begin(task, descent, point, factor)
            descent.status = where(descent.status == FRESH, where(defined, RUNNING, STOPPED), descent.status)
        else:
            _tick(task, descent, point, factor, active)
        keep_if_best(task, descent, point, active)
        _propose(task, descent)


@inlined
def _dual_on_trial(descent: Descent, k: int) -> Lanes:
    return where(
        descent.status == LANDING, descent.multipliers[k], descent.dual[k] + descent.length * descent.dual_step[k]
    )


@routine
def _propose(task: Task, descent: Descent) -> None:
    """The next trial point, and the weights of the Hessian there."""
    program, landing = task.program, descent.status == LANDING
    for i in range(program.size):
        descent.trial[i] = clamp(descent.x[i] + descent.length * descent.step[i], program.low[i], program.high[i])
    if in_any_lane(landing):
        # A last step puts variables exactly on the bounds that hold them, unless that has been tried in vain.
        for k in range(program.limits, program.rows):
            i, held = program.variable[k], descent.slack[k] + descent.slack_step[k] < HELD * descent.slack[k]
            bound = program.low[i] if program.sign[k] < 0 else program.high[i]
            descent.trial[i] = where(landing & held & (descent.demand > LAST_DEMAND), bound, descent.trial[i])
    for i in range(program.functions):
        descent.weights[i] = 0.0
    descent.weights[0] = 1.0 - program.elastic
    for k in range(program.limits):
        descent.weights[program.function[k]] += program.sign[k] * _dual_on_trial(descent, k)


@routine
def keep_if_best(task: Task, descent: Descent, point: Point, active: Mask) -> None:
    """Feasible before infeasible, then by the objective, else by the violation. But an optimum comes before all."""
    violation = where(point.violation <= task.tolerance, 0.0, point.violation)
    tied = (violation == descent.best_violation) & (point.objective < descent.best_objective)
    better = active & ((violation < descent.best_violation) | tied | (descent.status == CONVERGED))
    descent.best_violation = where(better, violation, descent.best_violation)
    descent.best_objective = where(better, point.objective, descent.best_objective)
    for i in range(task.program.size):
        descent.best[i] = where(better, descent.trial[i], descent.best[i])


@routine
def _tick(task: Task, descent: Descent, point: Point, factor: Factor, active: Mask) -> None:
    """Tries the present step. Where it is accepted, finds the next; elsewhere, shortens it."""
    program, length, rise = task.program, descent.length, _try(task, descent, point)
    landing, running = active & (descent.status == LANDING), active & (descent.status == RUNNING)
    accepted = running & is_finite(point.violation) & (rise <= ARMIJO * length * descent.slope + descent.allowance)
    if in_any_lane(accepted):
        find_direction(task, descent, point, factor, accepted)
        _accept(task, descent, point, accepted, rise)
    # To the minimum of a parabola through the two merits.
    fall = -length * descent.slope
    shorter = length * where(is_finite(rise + point.violation), clamp(0.5 * fall / (rise + fall), 0.1, 0.5), 0.25)
    descent.length = where(accepted, 1.0, where(running, shorter, length))
    descent.ticks += where(active, 1.0, 0.0)

    # The last step must be able to remove what violation is left. Limits that leave no interior can cut it short.
    near = point.violation * (1.0001 - point.length) <= 0.01 * task.tolerance
    arrived = accepted & near & (descent.error <= 1)
    going = (descent.length >= SHORTEST) & is_finite(descent.slope + descent.objective) & (descent.idle < task.patience)
    going &= descent.ticks < min(MOST_TICKS, TICKS + TICKS_PER_VARIABLE * program.size)
    if program.elastic:  # which has done its work once t is below 0
        going = without(going, (descent.objective < 1) & (descent.violation <= task.tolerance))
    # Rounding in the model can stop the line search just short of full accuracy.
    close = (descent.error * descent.demand < NEARLY) & (descent.violation <= task.tolerance)
    stopped = without(without(running, going), arrived)
    descent.status = where(arrived | (stopped & close), LANDING, where(stopped, STOPPED, descent.status))
    descent.length, descent.demand = where(stopped & close, 0.0, descent.length), where(stopped, 0.0, descent.demand)
    if in_any_lane(landing):
        _land(task, descent, point, landing)


@routine
def _land(task: Task, descent: Descent, point: Point, landing: Mask) -> None:
    """A last step ends the descent if it has reached a feasible, stationary point. Else more accuracy is asked for."""
    gain, spare, _ = remaining_gains(task, descent, point, True)
    last = descent.demand <= LAST_DEMAND
    feasible = point.violation <= where(last, 1.0, LANDING_MARGIN) * task.tolerance
    # Where limits leave no room or a slope is infinite, no accuracy will do, so the last try has only to come close.
    close = without(last, gain > CLOSE * abs(point.objective) + larger(spare, 0.0))
    landed = landing & feasible & ((gain <= 0.5 * spare) | close)
    if task.program.elastic:
        landed = landing & is_finite(point.violation)
    for i in range(task.program.size):
        descent.x[i] = where(landed, descent.trial[i], descent.x[i])
    descent.objective = where(landed, point.objective, descent.objective)
    descent.status = where(landed, CONVERGED, where(landing, where(last, STOPPED, RUNNING), descent.status))
    descent.demand = where(landing, TIGHTENING * descent.demand, descent.demand)


@routine
def _try(task: Task, descent: Descent, point: Point) -> Lanes:
    """Evaluates the trial point, and returns how much the merit has risen there."""
    program, length = task.program, descent.length
    for k in range(program.rows):
        point.slack[k] = descent.slack[k] + length * descent.slack_step[k]
        point.dual[k] = descent.dual[k] + length * descent.dual_step[k]
    if in_any_lane(descent.status == LANDING):
        for k in range(program.limits):
            point.dual[k] = _dual_on_trial(descent, k)
    evaluate(task, descent, point, LONG_STEP)
    penalty, barrier = lanes(0), lanes(0)
    for k in range(program.limits):
        misfit = point.residuals[k]
        if k >= program.equalities:
            # A slack takes the room that its limit really has, unless that would close it up.
            point.slack[k] = where(-2 * misfit > point.slack[k], -misfit, point.slack[k])
            misfit += point.slack[k]
        point.misfits[k] = misfit
        penalty += descent.penalties[k] * abs(misfit)
    for k in range(program.equalities, program.rows):
        barrier += descent.targets[k] * log(point.slack[k] / descent.slack[k])
    return (point.objective - descent.objective) - barrier + (penalty - descent.penalty)


@routine
def _accept(task: Task, descent: Descent, point: Point, accepted: Mask, rise: Lanes) -> None:
    """Moves to the trial point, with the step that was found there."""
    program, length = task.program, point.length
    for i in range(program.size):
        descent.x[i] = where(accepted, descent.trial[i], descent.x[i])
        descent.step[i] = where(accepted, length * point.solution[i], descent.step[i])
    for k in range(program.rows):
        dual_length = length if k < program.equalities else point.dual_length
        descent.dual[k] = where(accepted, point.dual[k], descent.dual[k])
        descent.dual_step[k] = where(accepted, dual_length * point.dual_step[k], descent.dual_step[k])
    for k in range(program.equalities, program.rows):
        descent.slack[k] = where(accepted, point.slack[k], descent.slack[k])
        descent.slack_step[k] = where(accepted, -length * point.closing[k] * point.slack[k], descent.slack_step[k])
        descent.targets[k] = where(accepted, point.targets[k], descent.targets[k])
    for k in range(program.limits):
        descent.multipliers[k] = where(accepted, point.dual[k] + point.dual_step[k], descent.multipliers[k])
    penalty = _weigh_misfits(task, descent, point, accepted)

    # The merit may rise by part of its recent falls, lest curved limits cut good steps short (the Maratos effect).
    credit = larger(larger(finite(-rise), 0.0), 1.5 * descent.allowance)
    idle = (point.violation > task.tolerance) & (point.progress * descent.length < LEAST_PROGRESS)
    if program.elastic:
        idle = point.objective - 1 > (1 - LEAST_FALL) * descent.mark
        descent.mark = where(without(accepted, idle), point.objective - 1, descent.mark)
    descent.allowance = where(accepted, 0.1 * point.accuracy + 0.5 * credit, descent.allowance)
    descent.idle = where(accepted, where(idle, descent.idle + 1, 0.0), descent.idle)
    descent.slope = where(accepted, smaller(0.0, (point.slope - penalty) * length), descent.slope)
    descent.penalty = where(accepted, penalty, descent.penalty)
    descent.objective = where(accepted, point.objective, descent.objective)
    descent.violation = where(accepted, point.violation, descent.violation)
    descent.shift = where(accepted, point.shift, descent.shift)
    descent.damping = where(accepted, point.damping, descent.damping)
    descent.curvature = where(accepted, point.curvature, descent.curvature)
    descent.error = where(accepted, point.error, descent.error)


@routine
def _weigh_misfits(task: Task, descent: Descent, point: Point, accepted: Mask) -> Lanes:
    """Sets ν such that the step is a descent direction of φ, and returns Σ ν |g + s|."""
    program, penalty, distance = task.program, lanes(0), lanes(0)
    for k in range(program.limits):
        needed = PENALTY_MARGIN * abs(descent.multipliers[k])
        weight = larger(0.5 * (needed + descent.penalties[k]), needed)
        penalty += weight * abs(point.misfits[k])
        descent.penalties[k] = where(accepted, weight, descent.penalties[k])
    # Weights above the multipliers suffice unless H curves downwards across the limits.
    lacking = PENALTY_MARGIN * point.slope - penalty
    if not in_any_lane(accepted & (lacking > 0)):
        return penalty
    for k in range(program.limits):
        distance += abs(point.misfits[k]) / point.norms[k]
    raised = accepted & (lacking > 0) & (distance > FAR_FROM_LIMITS)
    for k in range(program.limits):
        descent.penalties[k] += where(raised, lacking / (distance * point.norms[k]), 0.0)
    return penalty + where(raised, lacking, 0.0)
