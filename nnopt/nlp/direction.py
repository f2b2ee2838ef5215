"""One step of the interior-point method, and an estimate of the error that it leaves.

Each inequality and bound has a slack s > 0 and a multiplier y > 0, and is to reach s·y = μ. Newton's method gives

    [ H + Σ + δ M⁻²   Jᵀ ] [Δx]     [ ∇f + Jᵀy + Σ ±μ/s ]        Σ = y/s over each variable's bounds,
    [ J              −D  ] [Δy] = − [ g + μ/y           ],       D = s/y, or next to 0 for an equality,

for the Lagrangian's Hessian H and the long steps M (Nocedal and Wright, Numerical Optimization, section 19.3). The
shift δ grows until the matrix has one negative eigenvalue for each limit, and no more. It is factorized once and solved
twice: the affine step, with μ = 0, shows how far μ can fall (Mehrotra, 1992), and the second step aims there.
"""

import math

from nnopt.native.compiler import inlined, routine
from nnopt.native.elementary import clamp, finite
from nnopt.native.lanes import Lanes, Mask, in_any_lane, lanes, larger, smaller, sqrt, where, without
from nnopt.nlp.ldl import Factor, solve
from nnopt.nlp.state import Descent, Point
from nnopt.nlp.task import Task, evaluation_of, factorize_newton

ACCURACY = 1e-8  # of the objective, before a last step that gains about two more digits
# Beside the objective's stiffness: D of an equality, which keeps redundant ones harmless; the least δ, which keeps
# pivots from vanishing; and the first δ that is tried against downward curvature.
EQUALITY_GIVE, LEAST_SHIFT, FIRST_SHIFT = 1e-11, 1e-10, 1e-2
LEAST_GIVE = 1e-2  # the share of D that is left once last steps have failed, as they do along long chains of equalities
SHIFT_TRIES = 12
FADING, FADED = 0.25, 0.01  # damping falls by this factor in each iteration, until it is this share of the curvature
FASTEST_RISE = 100.0  # of μ in one iteration
TO_BOUNDARY = 0.98  # the least fraction of the way to the boundary that a step may go


@inlined
def accuracy(objective: Lanes, spread: float) -> Lanes:
    """The change in the objective that is too small to matter."""
    size = abs(objective)
    return ACCURACY * (smaller(size, spread) + 1e-6 * size) + 1e-13 * min(spread, 1.0)


@routine
def find_direction(task: Task, descent: Descent, point: Point, factor: Factor, wanted: Mask) -> None:
    """From the trial point, into `point`. Only the `wanted` lanes' steps need be sound."""
    program, x, step = task.program, descent.trial, point.solution
    first, count = program.equalities, max(1, program.rows - program.equalities)
    _factorize(task, descent, point, factor, wanted)

    for k in range(program.rows):
        point.targets[k] = 0.0
    closing, fading = _solve(task, point, factor)
    primal, dual = 1 / larger(closing, 1.0), 1 / larger(fading, 1.0)
    gain, reach, unresolved = lanes(0), lanes(0), lanes(0)
    for i in range(program.size):
        gain += point.gradient[i] * step[i]
        relative = step[i] / point.metric[i]
        reach += relative * relative
        unresolved = larger(unresolved, abs(step[i]) / (1e-14 * point.metric[i] + 1e-11 * abs(x[i])))
    # `unmet` prices the misfits by the present multipliers, and `due` by those after the step.
    gap, gap_ahead, unmet, due, work, opening = lanes(0), lanes(0), lanes(0), lanes(0), lanes(0), lanes(0)
    for k in range(first):
        unmet += abs(point.dual[k] * point.misfits[k])
        due += abs((point.dual[k] + point.dual_step[k]) * point.misfits[k])
        left = -point.diagonal[program.size + k] * point.dual_step[k]
        work += (point.dual[k] + point.dual_step[k]) * (left - point.misfits[k])
    for k in range(first, program.rows):
        s, y = point.slack[k], point.dual[k]
        misfit = point.misfits[k] if k < program.limits else lanes(0)
        taken, raised = point.closing[k] * s, point.dual_step[k]
        gap += s * y
        gap_ahead += (s - primal * taken) * (y + dual * raised)
        unmet += abs(y * misfit)
        due += abs((y + raised) * misfit)
        work += (y + raised) * (taken - misfit)
        opening = smaller(opening, point.closing[k])
        point.targets[k] = primal * taken * dual * raised  # Mehrotra's second-order term
    bending = abs(gain + work)  # Δxᵀ H Δx
    point.curvature, point.accuracy = (
        bending / larger(reach, 1e-30),
        descent.demand * accuracy(point.objective, task.spread),
    )

    # What would be left after this step: curvature and misfit leave only errors of higher order.
    left = gap_ahead + 0.01 * (abs(gain) + unmet) + 0.1 * (bending + point.shift * sqrt(reach))
    # A step that rounding cannot resolve is the last too, unless it is only the barrier that holds it back.
    error = smaller(unresolved + 0.01 * gap / point.accuracy, left / point.accuracy) + point.unsound
    # A slack that wants to open means a wrong guess at the active set, however small the step.
    point.error = error = where((opening >= -0.5) & (error < math.inf), error, math.inf)
    # μ may not fall far below the error that curvature leaves, or iterates jam at the limits.
    fall = smaller(gap_ahead / gap, 1.0)
    barrier = larger(fall * fall * gap, smaller(0.1 * (bending + unmet), gap))
    # It rises to the price of the misfit that the affine step must leave, which makes room for a longer one.
    barrier = larger(barrier, smaller(due * (1 - primal), FASTEST_RISE * gap))
    barrier = larger(barrier, 0.02 * point.accuracy) / count
    highest = 10 * larger(barrier, gap / count)
    for k in range(first, program.rows):
        target = clamp(barrier + point.targets[k], barrier, highest)
        # A last step goes all the way to the bounds, but stays just inside the limits.
        point.targets[k] = target if k < program.limits else where(error > 1, target, 0.0)

    closing, fading = _solve(task, point, factor)
    boundary = clamp(1 - error * ACCURACY, TO_BOUNDARY, 1 - 1e-9)
    point.length = smaller(boundary / larger(closing, 1e-9), 1.0)
    point.dual_length = smaller(boundary / larger(fading, 1e-9), 1.0)
    slope, before, after = lanes(0), lanes(0), lanes(0)
    for i in range(program.size):
        slope += point.gradient[i] * step[i]
    for k in range(first, program.rows):
        slope += point.targets[k] * point.closing[k]
    for k in range(first):
        before = larger(before, abs(point.misfits[k]) / point.sizes[k])
        after = larger(after, abs(point.diagonal[program.size + k] * point.dual_step[k]) / point.sizes[k])
    point.slope, point.progress = slope, point.length * (1 - after / (before + task.tolerance))


@routine
def stiffness_of(task: Task, descent: Descent, point: Point) -> Lanes:
    """The most that the objective's slope and curvature make of a long step in one variable. Clears the diagonal."""
    program, values, size = task.program, evaluation_of(task.program, descent, point), task.program.size
    stiffness = lanes(0)
    for i in range(size):
        point.diagonal[i] = abs(point.gradient[i])
    for entry in range(program.hessian_entries):
        i = program.hessian_rows[entry]
        if i == program.hessian_columns[entry]:
            point.diagonal[i] += abs(finite(values[program.hessian_at[entry]])) * point.metric[i]
    for i in range(size):
        stiffness = larger(stiffness, point.diagonal[i] * point.metric[i])
        point.diagonal[i] = 0.0
    return stiffness + 1e-12 * min(task.spread, 1.0)


@routine
def _factorize(task: Task, descent: Descent, point: Point, factor: Factor, wanted: Mask) -> None:
    program, values, size = task.program, evaluation_of(task.program, descent, point), task.program.size
    stiffness, tightest = stiffness_of(task, descent, point), lanes(0)
    for k in range(program.equalities, program.rows):
        s, y = point.slack[k], point.dual[k]
        point.inverse_slack[k], point.inverse_dual[k], tightest = 1 / s, 1 / y, larger(tightest, s * y)
        if k < program.limits:
            point.diagonal[size + k] = -s * point.inverse_dual[k]
        else:
            point.diagonal[program.variable[k]] += y * point.inverse_slack[k]
    give = -EQUALITY_GIVE * larger(descent.demand, LEAST_GIVE) / (stiffness + tightest)
    for k in range(program.equalities):
        point.diagonal[size + k] = give * point.norms[k] * point.norms[k]

    # A step that had to be shortened assumed too little curvature.
    damping = descent.curvature * smaller(1 / descent.length - 1, 100.0) / 2
    faded = FADING * descent.damping
    point.damping = damping = larger(damping, where(faded > FADED * descent.curvature, faded, 0.0))
    least = LEAST_SHIFT * stiffness if program.equalities else lanes(0)
    shift, tried = lanes(0), where(descent.shift > 0, descent.shift / 4, FIRST_SHIFT * stiffness)
    for attempt in range(SHIFT_TRIES + 1):
        wrong = without(wanted, factorize_newton(program, values, point, factor, least + damping + shift, True))
        if not in_any_lane(wrong):
            break
        shift, tried = where(wrong, tried, shift), tried * (3 << attempt)
    point.shift = damping + shift


@routine
def _solve(task: Task, point: Point, factor: Factor) -> tuple[Lanes, Lanes]:
    """For `point.targets`. Returns the largest shares of a slack and of a multiplier that the step takes."""
    program, solution, size = task.program, point.solution, task.program.size
    for i in range(size):
        solution[i] = -point.force[i]
    for k in range(program.equalities):
        solution[size + k] = -point.residuals[k]
    for k in range(program.equalities, program.limits):
        solution[size + k] = -point.residuals[k] - point.targets[k] * point.inverse_dual[k]
    for k in range(program.limits, program.rows):
        solution[program.variable[k]] -= program.sign[k] * point.targets[k] * point.inverse_slack[k]
    solve(program.elimination, factor, solution)

    closing, fading = lanes(0), lanes(0)
    for k in range(program.equalities):
        point.dual_step[k] = solution[size + k]
    for k in range(program.equalities, program.rows):
        # From y Δs + s Δy = μ − s y, the share of y that is gained is `centering` plus that of s which is taken.
        centering = point.targets[k] * point.inverse_slack[k] * point.inverse_dual[k] - 1
        if k < program.limits:
            gained = solution[size + k] * point.inverse_dual[k]
            taken = gained - centering
        else:
            taken = program.sign[k] * solution[program.variable[k]] * point.inverse_slack[k]
            gained = taken + centering
        point.closing[k], point.dual_step[k] = taken, gained * point.dual[k]
        closing, fading = larger(closing, taken), larger(fading, -gained)
    return closing, fading
