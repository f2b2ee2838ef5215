"""The quadratic program at a point, by a primal-dual active-set method (Hintermüller, Ito and Kunisch, 2002).

    [ H   Aᵀ ] [Δx]     [ ∇f + Jᵀy ]        A has the rows that are taken to bind, and the others' y goes to 0.
    [ A   0  ] [Δy] = − [ g        ]        A row joins if the step breaks it, and leaves if its y turns negative.

It is the interior-point method's matrix, with a diagonal that makes each row stiff or absent.
"""

from nnopt.native.compiler import inlined, routine
from nnopt.native.lanes import Mask, in_any_lane, lanes, smaller, where, without
from nnopt.nlp.direction import EQUALITY_GIVE, LEAST_SHIFT
from nnopt.nlp.ldl import Factor, solve
from nnopt.nlp.state import Descent, Point
from nnopt.nlp.structure import Program
from nnopt.nlp.task import Task, evaluation_of, factorize_newton

ROUNDS = 6
NEAR = 3e-3  # the share of a long step within which a point may be meant to lie on a bound
# Along a flat direction a step breaks many rows, most of which it would never reach. Those join that it meets within
# this multiple of the way to the first.
SOON = 3.0
# Beside the objective's stiffness: how much an inequality that binds still gives, and how hard a bound holds.
GIVE, HOLD = 1e-9, 1e12
ABSENT = 1e100


@inlined
def bound_of(program: Program, k: int) -> float:
    i = program.variable[k]
    return program.low[i] if program.sign[k] < 0 else program.high[i]  # type: ignore[no-any-return]


@routine
def solve_quadratic(task: Task, descent: Descent, point: Point, factor: Factor, wanted: Mask) -> Mask:
    """For `point.misfits` as g, from the guess in `point.binding`. Tells where the steps along A all curve upwards."""
    program, definite = task.program, wanted
    for k in range(program.limits, program.rows):
        point.slack[k] = program.sign[k] * (bound_of(program, k) - descent.trial[program.variable[k]])
    for _ in range(ROUNDS):
        definite = factorize_binding(task, descent, point, factor)
        _step(program, point, factor)
        if not in_any_lane(wanted & _exchange(program, point, definite)):
            break
    return definite


@routine
def factorize_binding(task: Task, descent: Descent, point: Point, factor: Factor) -> Mask:
    """Each row is as stiff as its `point.binding`, which is 1 as a rule, and 0 if it does not bind."""
    program, size, stiffness = task.program, task.program.size, point.stiffness
    for i in range(size):
        point.diagonal[i] = 0.0
    for k in range(program.limits):
        give = (EQUALITY_GIVE if k < program.equalities else GIVE) * point.norms[k] * point.norms[k]
        point.diagonal[size + k] = where(point.binding[k] > 0, -give / (stiffness * point.binding[k]), -ABSENT)
    for k in range(program.limits, program.rows):
        i = program.variable[k]
        point.diagonal[i] += point.binding[k] * HOLD * stiffness / (point.metric[i] * point.metric[i])
    return factorize_newton(
        program, evaluation_of(program, descent, point), point, factor, LEAST_SHIFT * stiffness, True
    )


@routine
def _step(program: Program, point: Point, factor: Factor) -> None:
    solution, size = point.solution, program.size
    for i in range(size):
        solution[i] = -point.force[i]
    for k in range(program.limits):
        solution[size + k] = where(point.binding[k] > 0, -point.misfits[k], ABSENT * point.dual[k])
    for k in range(program.limits, program.rows):
        i = program.variable[k]
        solution[i] += where(point.binding[k] > 0, program.sign[k] * point.slack[k] * point.diagonal[i], 0.0)
    solve(program.elimination, factor, solution)


@routine
def _exchange(program: Program, point: Point, definite: Mask) -> Mask:
    """Rows join and leave. Tells where any has, and leaves in `point.pressure` how clearly each belongs."""
    solution, first = point.solution, lanes(1)
    for k in range(program.equalities, program.rows):
        binds = point.binding[k] > 0
        if k < program.limits:
            slack, change = -point.residuals[k], lanes(0)
            for entry in range(program.starts[k], program.starts[k + 1]):
                change += point.jacobian[entry] * solution[program.columns[entry]]
            pull = (point.dual[k] + solution[program.size + k]) * point.norms[k]
            pressure = where(binds, pull, change - slack) / where(binds, point.stiffness, point.norms[k])
        else:
            i = program.variable[k]
            slack, change = point.slack[k], program.sign[k] * solution[i]
            pressure = (change - slack) * where(binds, HOLD, 1.0) / point.metric[i]
            # A step that curves downwards leads uphill, and most likely lacks a bound that is near.
            pressure = where(without(slack < NEAR * point.metric[i], definite), 1.0, pressure)
        # The share of the step at which it meets a row that it breaks.
        meets = without((pressure > 0) & (slack > 0) & (change > slack), binds)
        point.pressure[k], point.closing[k] = pressure, where(meets, slack / change, 0.0)
        first = smaller(where(meets, point.closing[k], 1.0), first)
    changes = lanes(0)
    for k in range(program.equalities, program.rows):
        binding = where((point.pressure[k] > 0) & (point.closing[k] <= SOON * first), 1.0, 0.0)
        changes += abs(binding - point.binding[k])
        point.binding[k] = binding
    return changes > 0
