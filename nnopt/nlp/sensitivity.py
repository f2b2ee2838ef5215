"""How an optimum responds to a change, by the implicit function theorem (Fiacco, 1983).

While the same rows A bind, the optimum x(p) and its multipliers solve ∇ₓL = 0 and g = 0. So for any v,

    [ H   Aᵀ ] [u]   [v]
    [ A   0  ] [w] = [0]     gives     vᵀ dx/dp = −∂/∂p (uᵀ∇ₓL + wᵀg),      and v = −∇f gives w = the multipliers.

That needs curvature along the rows, or the solution is NaN. It also needs independent rows, and none that binds with a
multiplier of 0. So the equations are solved in two *readings*, which differ in how they share a load between dependent
rows, and in whether such a row binds. A derivative exists where they agree.
"""

import math

from nnopt.native.compiler import Kernel, routine
from nnopt.native.elementary import finite
from nnopt.native.lanes import Lanes, Vector, lanes, where
from nnopt.native.records import Block, Table, group_of
from nnopt.native.tape import load_constants
from nnopt.nlp.active_set import bound_of, factorize_binding, solve_quadratic
from nnopt.nlp.direction import stiffness_of
from nnopt.nlp.ldl import Factor, solve
from nnopt.nlp.optimality import BINDING
from nnopt.nlp.state import Descent, Point
from nnopt.nlp.task import Task, evaluate, evaluation_of

WEAK = 1e-9  # the pressure below which a row may as well bind as not
REFINEMENTS, UNEXPLAINED = 5, 1e-5
GOLDEN = 0.6180339887498949  # whose multiples give each row another stiffness


class Response(Block):
    given: Vector  # v
    readings: Vector  # (u, w), twice


class Question(Table):
    task: Task
    responses: Response
    of_objective: int  # whether v is −∇f


@Kernel
def respond(question: Question, first: int, last: int, thread: int) -> None:
    """At each `trial` point, with its `weights` (1, λ)."""
    if first == last:
        return
    task, program = question.task, question.task.program
    point, factor = group_of(task.points, thread), group_of(task.factors, thread)
    load_constants(program.tape, point.work)
    for group in range(first, last):
        descent, response = group_of(task.descents, group), group_of(question.responses, group)
        _find_rows(task, descent, point, factor)
        for i in range(program.size if question.of_objective else 0):
            response.given[i] = -point.gradient[i]
        for second in range(2):
            for k in range(program.rows):
                binds = lanes(1) > 0 if k < program.equalities else point.pressure[k] > (WEAK if second else -WEAK)
                point.binding[k] = where(binds, 0.2 + (k + 1) * GOLDEN % 1 if second else 1.0, 0.0)
            factorize_binding(task, descent, point, factor)
            _solve(task, descent, point, factor, response, second * (program.size + program.limits))


@routine
def _find_rows(task: Task, descent: Descent, point: Point, factor: Factor) -> None:
    """An interior point only nears its rows. The quadratic program there tells which of them bind."""
    program = task.program
    for k in range(program.limits):
        point.dual[k] = descent.weights[program.function[k]]
    evaluate(task, descent, point, 1.0)
    point.stiffness = stiffness_of(task, descent, point)
    for k in range(program.limits):
        near = point.residuals[k] >= -BINDING * point.norms[k]
        point.misfits[k] = point.residuals[k]
        point.binding[k] = lanes(1) if k < program.equalities else where(near, 1.0, 0.0)
    for k in range(program.limits, program.rows):
        i = program.variable[k]
        point.binding[k] = where(abs(descent.trial[i] - bound_of(program, k)) <= BINDING * point.metric[i], 1.0, 0.0)
    solve_quadratic(task, descent, point, factor, lanes(1) > 0)


@routine
def _solve(task: Task, descent: Descent, point: Point, factor: Factor, response: Response, at: int) -> None:
    """By iterative refinement, which removes the error of the factor's shifts wherever there is a solution."""
    program, values, size = task.program, evaluation_of(task.program, descent, point), task.program.size
    found, left = response.readings, point.solution
    for i in range(size + program.limits):
        found[at + i] = 0.0
    unexplained = lanes(0)
    for _ in range(REFINEMENTS):
        for i in range(size):
            left[i] = response.given[i] - point.diagonal[i] * found[at + i]
        for entry in range(program.hessian_entries):
            i, j = program.hessian_rows[entry], program.hessian_columns[entry]
            second = finite(values[program.hessian_at[entry]])
            left[i] -= second * found[at + j]
            if i != j:
                left[j] -= second * found[at + i]
        for k in range(program.limits):
            change = lanes(0)
            for entry in range(program.starts[k], program.starts[k + 1]):
                change += point.jacobian[entry] * found[at + program.columns[entry]]
                left[program.columns[entry]] -= point.jacobian[entry] * found[at + size + k]
            left[size + k] = -change
        unexplained = _length(point, left, size)
        solve(program.elimination, factor, left)
        for i in range(size):
            found[at + i] += left[i]
        for k in range(program.limits):
            found[at + size + k] += where(point.binding[k] > 0, left[size + k], 0.0)
    # What stays unexplained pulls along a flat direction, in which the optimum is not unique.
    found[at] = where(unexplained <= UNEXPLAINED * _length(point, response.given, size), found[at], math.nan)


@routine
def _length(point: Point, force: Vector, size: int) -> Lanes:
    total = lanes(0)
    for i in range(size):
        total += abs(force[i]) * point.metric[i]
    return total
