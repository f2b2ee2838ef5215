"""What a kernel is given, and how it evaluates a program and factorizes its Newton matrix."""

from nnopt.native.compiler import inlined, routine
from nnopt.native.elementary import finite
from nnopt.native.lanes import Lanes, Mask, Vector, lanes, larger, smaller, sqrt, where
from nnopt.native.records import Table
from nnopt.native.tape import play
from nnopt.nlp.ldl import Factor, factorize
from nnopt.nlp.state import Descent, Point
from nnopt.nlp.structure import Program

LONG_STEP = 10.0  # in a variable's own sizes
# A limit of 0 is held to the tolerance times these shares of its terms, Σ |x ∂g/∂x|, and at most to the tolerance.
INEQUALITY_SHARE, EQUALITY_SHARE = 1e-4, 1e-2
VANISHING = 1e-3  # terms count as at least this share of the change over a long step
ROUNDING = 1e-15
FARTHEST = 1e100  # that a limit is from binding, since an infinite output may meet an open end


class Task(Table):
    program: Program
    descents: Descent
    points: Point  # one for each thread
    factors: Factor  # the same
    tolerance: float
    spread: float  # how much the objective varies
    distance: float  # of the starts from an optimum, in long steps
    patience: float  # idle iterations, after which a program is stopped
    ticks: int  # evaluations of each program in this call


@inlined
def size_of(program: Program, i: int, x: Lanes, multiple: float) -> Lanes:
    """This multiple of a variable's own size, or all the room that it has if that is less."""
    return smaller(multiple * larger(abs(x), program.least[i]), program.high[i] - program.low[i])


@inlined
def evaluation_of(program: Program, descent: Descent, point: Point) -> Vector:
    return point.work if program.taped else descent.fed


@routine
def evaluate(task: Task, descent: Descent, point: Point, multiple: float) -> None:
    """At `descent.trial`, with `point.dual`. Steps of this `multiple` of each variable's size count as long."""
    program, x = task.program, descent.trial
    own = program.size - program.elastic
    if program.taped:
        for i in range(own):
            point.work[i] = x[i]
        for i in range(program.functions):
            point.work[own + i] = descent.weights[i]
        for i in range(program.tape.inputs - own - program.functions):
            point.work[own + program.functions + i] = descent.inputs[i]
        play(program.tape, point.work)
    values, unsound = evaluation_of(program, descent, point), lanes(0)

    for i in range(program.size):
        point.metric[i], point.gradient[i] = size_of(program, i, x[i], multiple), 0.0
    for entry in range(program.gradient_entries):
        slope = values[program.gradient_at[entry]]
        point.gradient[program.gradient_columns[entry]] = finite(slope)
        unsound += 0 * slope
    point.objective = values[program.objective_at]
    undefined, violation = 0 * point.objective, lanes(0)
    if program.elastic:
        point.objective, point.gradient[own] = 1 + x[own], 1.0
    for i in range(program.size):
        point.force[i] = point.gradient[i]

    for k in range(program.limits):
        sign, dual, last = program.sign[k], point.dual[k], program.starts[k + 1] - program.elastic
        squares, terms, gaps = lanes(0), lanes(0), lanes(0)
        for entry in range(program.starts[k], last):
            i, slope = program.columns[entry], sign * values[program.jacobian_at[entry]]
            gaps += 0 * slope
            slope = finite(slope)
            point.jacobian[entry] = slope
            point.force[i] += slope * dual
            change = slope * point.metric[i]
            squares += change * change
            terms += abs(slope * x[i])
        residual, norm = larger(-FARTHEST, sign * values[program.residual_at[k]]), larger(sqrt(squares), 1e-100)
        unsound += where(dual == 0, 0.0, gaps)
        undefined += 0 * residual
        size = _size(task, k, abs(values[program.end_at[k]]), terms + VANISHING * norm)
        if program.elastic:
            unit = descent.units[k]
            point.jacobian[last] = -unit
            point.force[own] -= unit * dual
            residual, norm = residual - unit * x[own], norm + unit * point.metric[own]
            size = where(unit > 0, unit, norm) / task.tolerance
        point.residuals[k], point.norms[k], point.sizes[k], point.terms[k] = residual, norm, size, terms
        violation = larger((abs(residual) if k < program.equalities else residual) / size, violation)
    point.violation, point.unsound = violation + undefined, unsound


@inlined
def _size(task: Task, k: int, end: Lanes, terms: Lanes) -> Lanes:
    """That limit k is held to. It only steers the method: the caller has its own verdict on what is returned."""
    program = task.program
    if k < program.equalities:
        size = larger(end, EQUALITY_SHARE * smaller(terms, 1.0))
    else:
        zero = smaller(INEQUALITY_SHARE * terms, 1.0)
        size = where(end > task.tolerance * zero, end, zero)
    if program.absolute[k]:
        size = smaller(size, program.absolute[k])
    return larger(size, ROUNDING / task.tolerance * (terms + end))


@routine
def factorize_newton(
    program: Program, values: Vector, point: Point, factor: Factor, shift: Lanes, curved: bool
) -> Mask:
    """[H + shift / metric², Jᵀ; J, 0] + diagonal, without H unless `curved`.

    Tells whether its inertia is right, which it is if the steps that the rows allow all curve upwards.
    """
    matrix = factor.values
    for entry in range(program.elimination.entries):
        matrix[entry] = 0.0
    for entry in range(program.starts[program.limits]):
        matrix[program.jacobian_in[entry]] = point.jacobian[entry]
    for entry in range(program.hessian_entries if curved else 0):
        matrix[program.hessian_in[entry]] = finite(values[program.hessian_at[entry]])
    for i in range(program.size):
        entry = program.diagonal_in[i]
        matrix[entry] += point.diagonal[i] + shift / (point.metric[i] * point.metric[i]) + ROUNDING * abs(matrix[entry])
    for i in range(program.size, program.size + program.limits):
        matrix[program.diagonal_in[i]] = point.diagonal[i]
    return factorize(program.elimination, factor) == program.limits
