"""The test of a local optimum, at a given point and with given multipliers λ.

The Karush–Kuhn–Tucker conditions (Nocedal and Wright, Numerical Optimization, theorem 12.1) are

    r = ∇f + Jᵀλ = 0 wherever no bound is in the way,    λ·g = 0,    λ ≥ 0 for inequalities.

What is left of them is measured as the objective that could still be gained: |λ·g|, and for each variable the lesser
of r²/2H and |r| times the distance that it can go; along a narrow valley, Newton's rᵀH⁻¹r/2. Distances are the point's
own size, so a wide box makes nothing pass. Exact derivatives must also show that the point is no saddle point or
maximum along the limits that bind (their theorem 12.5).
"""

from nnopt.native.compiler import Kernel, inlined, routine
from nnopt.native.elementary import finite
from nnopt.native.lanes import Lanes, Mask, in_any_lane, lanes, larger, smaller, sqrt, where, without
from nnopt.native.records import Table, group_of
from nnopt.native.tape import load_constants
from nnopt.nlp.direction import LEAST_SHIFT
from nnopt.nlp.ldl import Factor, solve
from nnopt.nlp.state import CONVERGED, STOPPED, Descent, Point
from nnopt.nlp.structure import Program
from nnopt.nlp.task import FARTHEST, Task, evaluate, evaluation_of, factorize_newton, size_of

BINDING = 1e-6  # a limit or bound binds if it is within this share of a step of the point's own size
# The gain that is too small to matter is this share of the objective.
OF_OBJECTIVE = 1e-7
# For an optimum of 0 it is a share of the variation nearby, with exact derivatives and with differences, up to a cap.
EXACT_FLOOR, SAMPLED_FLOOR, FLOOR_CAP = 1e-14, 1e-10, 1e-9
# An objective that varies by less than this share of itself within reach is on a plateau, where nothing can be told.
PLATEAU = 1e-12
ROUNDING = 1e-14
# The relative error of multipliers that come from exact derivatives, and from differences.
EXACT_ERROR, SAMPLED_ERROR = 1e-5, 1e-3
# Beside the largest curvature: the weight that holds a step to the binding limits, and a curvature that counts as 0.
STIFFNESS, FLAT = 1e10, 1e-5
NO_SHIFT = 1e-17  # which only keeps a pivot from being exactly 0


class Test(Table):
    task: Task
    exact: int  # whether the derivatives are


@Kernel
def examine(test: Test, first: int, last: int, thread: int) -> None:
    """Each `trial` point with its `weights`, (1, λ). Those that pass get the status CONVERGED."""
    if first == last:
        return
    task, program = test.task, test.task.program
    point, factor = group_of(task.points, thread), group_of(task.factors, thread)
    load_constants(program.tape, point.work)
    for group in range(first, last):
        descent = group_of(task.descents, group)
        for k in range(program.limits):
            point.dual[k] = descent.weights[program.function[k]]
        evaluate(task, descent, point, 1.0)
        gain, spare, bend = remaining_gains(task, descent, point, test.exact == 1)
        passed = gain <= spare
        if test.exact and in_any_lane(passed):
            passed &= _curves_up(task, descent, point, factor, spare, bend)
        descent.status = where(passed, CONVERGED, STOPPED)


@routine
def remaining_gains(task: Task, descent: Descent, point: Point, exact: bool) -> tuple[Lanes, Lanes, Lanes]:
    """The gain by each variable alone, the gain that is too small to matter, and the largest curvature.

    Leaves the unexplained part of r in `point.solution`, and each variable's room in `point.room`.
    """
    program, values, reach = task.program, evaluation_of(task.program, descent, point), point.metric
    curvature, pull, slack, bend = point.diagonal, point.solution, lanes(0), lanes(0)
    for i in range(program.size):
        reach[i], curvature[i], pull[i] = size_of(program, i, descent.trial[i], 1.0), 0.0, abs(point.gradient[i])
    for entry in range(program.hessian_entries):
        i, j = program.hessian_rows[entry], program.hessian_columns[entry]
        second = values[program.hessian_at[entry]]
        # An infinite curvature is a cusp, unless it lies on a bound.
        slack += where(
            _is_inside(program, i, descent.trial[i]) & _is_inside(program, j, descent.trial[j]), 0 * second, 0.0
        )
        change = abs(finite(second)) * reach[i] * reach[j]
        curvature[i] += change
        if i != j:
            curvature[j] += change
        bend = larger(bend, change)
    for k in range(program.limits):
        # A residual that was cut off says too little of how far its limit is, but a long step's change does not.
        distance = where(point.residuals[k] > -FARTHEST, point.residuals[k], larger(FARTHEST, point.norms[k]))
        slack += abs(point.dual[k] * distance)
        for entry in range(program.starts[k], program.starts[k + 1]):
            pull[program.columns[entry]] += abs(point.dual[k] * point.jacobian[entry])
    variation, squares = lanes(0), lanes(0)
    for i in range(program.size):
        change = abs(point.gradient[i]) * reach[i]
        variation += change + curvature[i]
        squares += change * change

    gain, x = point.unsound + 0 * point.violation, descent.trial
    for i in range(program.size):
        # Huge multipliers that cancel one another must not hide the objective's pull.
        error = smaller((EXACT_ERROR if exact else SAMPLED_ERROR) * pull[i], SAMPLED_ERROR * variation / reach[i])
        unexplained, downhill = larger(0.0, abs(point.force[i]) - error), point.force[i] > 0
        room = smaller(where(downhill, x[i] - program.low[i], program.high[i] - x[i]), reach[i])
        change = unexplained * reach[i]
        gain += smaller(change * change / (2 * curvature[i]), unexplained * room)
        point.solution[i], point.room[i] = where(downhill, unexplained, -unexplained), room
    size = abs(point.objective)
    floor = smaller((EXACT_FLOOR if exact else SAMPLED_FLOOR) * variation, FLOOR_CAP)
    negligible = OF_OBJECTIVE * smaller(size, variation) + floor + ROUNDING * size
    return gain, where(variation > PLATEAU * size, negligible - slack, -1.0), bend + sqrt(squares)


@inlined
def _is_inside(program: Program, i: int, x: Lanes) -> Mask:
    return (x > program.low[i]) & (x < program.high[i])  # type: ignore[no-any-return]


@routine
def _curves_up(task: Task, descent: Descent, point: Point, factor: Factor, spare: Lanes, bend: Lanes) -> Mask:
    """Whether no step along the binding limits curves down, and Newton's step there gains no more than is `spare`.

    H is damped so that each variable stays about within its room.
    """
    program, values, x = task.program, evaluation_of(task.program, descent, point), descent.trial
    linear = lanes(0)
    for i in range(program.size):
        reach, room, residual = point.metric[i], point.room[i], point.solution[i]
        held = smaller(x[i] - program.low[i], program.high[i] - x[i]) <= BINDING * reach
        point.diagonal[i] = where(held, STIFFNESS * bend / (reach * reach), abs(residual) / room)
        point.force[i] = point.solution[i] = where(held, 0.0, residual)
        linear += abs(residual) * room
    for k in range(program.limits):
        norm = point.norms[k]
        binds = (abs(point.residuals[k]) if k < program.equalities else point.residuals[k]) >= -BINDING * norm
        point.diagonal[program.size + k] = where(binds, -norm * norm / (STIFFNESS * bend), -1e300)
        point.solution[program.size + k] = 0.0
    definite = factorize_newton(
        program, values, point, factor, (LEAST_SHIFT if program.equalities else NO_SHIFT) * bend, True
    )
    solve(program.elimination, factor, point.solution)
    gain = lanes(0)
    for i in range(program.size):
        gain += 0.5 * point.force[i] * point.solution[i]
    passed = definite & (smaller(gain, linear) <= spare)
    if in_any_lane(without(bend > 0, definite)):
        passed |= without(factorize_newton(program, values, point, factor, FLAT * bend, True), definite)
    return passed
