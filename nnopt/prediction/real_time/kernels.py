"""A query in two kernels: `propose` makes its candidates, and `settle` refines them, picks one and judges it.

The lanes hold one query's candidates, and then its start if it has one. An idle lane repeats the last candidate.
"""

import math

from nnopt.native.compiler import Kernel, inlined, routine
from nnopt.native.dense import Perceptron, propagate
from nnopt.native.lanes import (
    WIDTH,
    Indices,
    Lanes,
    Mask,
    Numbers,
    Vector,
    in_any_lane,
    lanes,
    larger,
    numbers_of,
    where,
    without,
)
from nnopt.native.records import Block, Table, group_of
from nnopt.native.tape import Tape, apply, load_constants
from nnopt.nlp.corrector import look, move, take_guess
from nnopt.nlp.interior import advance_group
from nnopt.nlp.state import CONVERGED, EMPTY, FRESH, STOPPED, Descent, Point
from nnopt.nlp.task import Task
from nnopt.problem.ranking import SAME_OPTIMUM

# `Query.notes`. Given: evaluations for each lane, and whether there is a start. Then the answer's objective so far, the
# start's if it is feasible, and the likeliest candidate's merit.
CALLS, STARTED, BEST, GIVEN, MERIT, NOTES = range(6)
# A row has these marks, then the design, the parameters, the values and the multipliers.
OPTIMAL, FEASIBLE, EXTRAPOLATED, EVALUATIONS, MARKS = range(5)
PENALTY = 2.0  # times the multipliers, on what a start or a candidate misses its limits by


class Candidates(Block):
    calls: Lanes  # that each may still make
    unit: Vector  # a head's design in the unit box, and then the parameters
    elements: Vector  # its codes, and then the parameters
    multipliers: Vector


class Scratch(Block):
    """A tape that takes `elements` also takes the fields after it, as far as it has inputs."""

    work: Vector
    signal: Vector
    spare: Vector
    marks: Vector
    elements: Vector
    values: Vector
    terms: Vector  # of each limit, or no more than those; and in their place, the slopes that give them in full


class Proposing(Table):
    """`MultiHead`'s online rule."""

    scaling: Tape  # from the parameters to the network's inputs
    network: Perceptron
    heads: int
    outputs: int  # of each head
    designing: Tape  # from `Candidates.unit` to the codes
    priced: int
    rows: Indices  # of the multipliers that a head gives
    count: int  # of candidates
    size: int
    limits: int
    parameters: Numbers
    candidates: Candidates
    scratch: Scratch


class Method(Table):
    task: Task
    rows: Indices  # of its program's limits, among all of them
    others: Indices  # the elements that its tape takes
    other_count: int


class Query(Table):
    corrector: Method  # without the limits that never bound in training, which only the verdict looks at
    interior: Method
    interior_numbers: int
    interior_memory: Numbers  # its descents'
    free: Indices  # elements
    free_count: int
    kinks: Tape
    valuing: Tape  # from the elements
    sloping: Tape  # the same
    judging: Tape  # from those, the values and the terms, to whether the design is feasible
    judging_slopes: Tape  # the same, with the slopes
    count: int
    size: int
    priced: int  # whether the candidates come with multipliers
    parameters: Numbers
    low: Numbers  # of the trained range
    high: Numbers
    notes: Numbers
    start: Numbers  # a row
    answer: Numbers  # a row
    candidates: Candidates
    scratch: Scratch


@routine
def _run(tape: Tape, scratch: Scratch, inputs: Vector, outputs: Vector) -> None:
    load_constants(tape, scratch.work)
    apply(tape, scratch.work, inputs, outputs)


@Kernel
def propose(rule: Proposing, first: int, last: int, thread: int) -> None:
    if first == last:
        return
    scratch, parameters = group_of(rule.scratch, 0), rule.scaling.inputs
    for i in range(parameters):
        scratch.elements[i] = rule.parameters[i]
    _run(rule.scaling, scratch, scratch.elements, scratch.spare)
    for i in range(rule.scaling.output_count):
        numbers_of(scratch.signal)[i] = numbers_of(scratch.spare)[WIDTH * i]
    outputs, head = propagate(rule.network, scratch.signal, scratch.spare), 0
    scores, prices = (rule.outputs - 1) * rule.heads, (rule.outputs - 1 - rule.priced) * rule.heads
    for group in range(rule.count // WIDTH + 1):
        candidates = group_of(rule.candidates, group)
        for i in range(parameters):
            candidates.unit[rule.size + i] = candidates.elements[rule.size + i] = lanes(rule.parameters[i])
        for k in range(rule.limits):
            candidates.multipliers[k] = 0.0
        for lane in range(WIDTH):
            if group * WIDTH + lane < rule.count:
                for other in range(rule.heads):
                    head = other if outputs[scores + other] > outputs[scores + head] else head
                outputs[scores + head] = -math.inf
            for i in range(rule.size):
                numbers_of(candidates.unit)[WIDTH * i + lane] = outputs[i * rule.heads + head]
            for k in range(rule.priced):
                numbers_of(candidates.multipliers)[WIDTH * rule.rows[k] + lane] = outputs[
                    prices + k * rule.heads + head
                ]
        _run(rule.designing, scratch, candidates.unit, candidates.elements)


@Kernel
def settle(query: Query, first: int, last: int, thread: int) -> None:
    if first == last:
        return
    answer = query.answer
    answer[EXTRAPOLATED] = answer[EVALUATIONS] = 0.0
    for i in range(query.valuing.inputs - query.size):
        if not query.low[i] <= query.parameters[i] <= query.high[i]:
            answer[EXTRAPOLATED] += 1.0 + 0 * query.parameters[i]  # NaN for one that is not finite
    if math.isnan(answer[EXTRAPOLATED]):
        return
    # The second pass is for an optimum that breaks a limit which the corrector left out.
    for turn in range(2):
        # Until something feasible is found, the answer is the likeliest candidate as it was proposed.
        for i in range(query.valuing.inputs):
            answer[MARKS + i] = numbers_of(group_of(query.candidates, 0).elements)[WIDTH * i]
        _forget_terms(query)
        answer[OPTIMAL], query.notes[BEST], query.notes[GIVEN] = 0.0, math.inf, math.inf
        for group in range((query.count + int(query.notes[STARTED]) + WIDTH - 1) // WIDTH):
            candidates = group_of(query.candidates, group)
            wanted = candidates.calls > 0 if turn else _by_corrector(query, candidates, group)
            if in_any_lane(wanted):
                _by_interior_point(query, candidates, wanted)
        _judge(query, group_of(query.scratch, 0))
        if answer[FEASIBLE] or not answer[OPTIMAL]:
            break
    if query.notes[BEST] > query.notes[GIVEN]:
        answer[OPTIMAL] = 0.0


@routine
def _by_corrector(query: Query, candidates: Candidates, group: int) -> Mask:
    """Tells where it has failed."""
    task, scratch, started = query.corrector.task, group_of(query.scratch, 0), int(query.notes[STARTED])
    descent, point, factor = group_of(task.descents, 0), group_of(task.points, 0), group_of(task.factors, 0)
    place = query.count - group * WIDTH  # the start's
    for lane in range(WIDTH):
        numbers_of(scratch.marks)[lane] = query.notes[CALLS] if lane < place + started else 0.0
    candidates.calls = scratch.marks[0]
    if started:
        _add_start(query, candidates, place)
    _load(query, query.corrector, candidates)
    take_guess(task, descent)
    going = look(task, descent, point, factor, False)
    if started and not group:
        scratch.marks[0] = _merit(task, point)
        query.notes[MERIT] = numbers_of(scratch.marks)[0]
    if started and place < WIDTH:
        _admit_start(query, descent, point, place)
    while going:
        move(task, descent, point, factor)
        going = look(task, descent, point, factor, True)
    _keep_best(query, query.corrector, candidates, not query.kinks.output_count)
    return (descent.status == STOPPED) & (candidates.calls > 0)


@routine
def _by_interior_point(query: Query, candidates: Candidates, wanted: Mask) -> None:
    task, descent = query.interior.task, group_of(query.interior.task.descents, 0)
    for i in range(query.interior_numbers):
        query.interior_memory[i] = 0.0
    _load(query, query.interior, candidates)
    descent.status = where(wanted, FRESH, EMPTY)
    advance_group(task, descent, group_of(task.points, 0), group_of(task.factors, 0))
    _keep_best(query, query.interior, candidates, False)


@routine
def _add_start(query: Query, candidates: Candidates, lane: int) -> None:
    """Candidates without multipliers of their own take the start's."""
    prices, multipliers = MARKS + query.valuing.inputs + query.valuing.output_count, numbers_of(candidates.multipliers)
    for k in range(query.interior.task.program.limits):
        known = query.start[prices + k]
        if not math.isnan(known) and not query.priced:
            candidates.multipliers[k] = known
        elif not math.isnan(known) and lane < WIDTH:
            multipliers[WIDTH * k + lane] = known
    for i in range(query.size if lane < WIDTH else 0):
        numbers_of(candidates.elements)[WIDTH * i + lane] = query.start[MARKS + i]


@routine
def _admit_start(query: Query, descent: Descent, point: Point, lane: int) -> None:
    """It is refined only if it looks better than the likeliest candidate.

    If it is an optimum already it stays where it is, since a step might leave it a hair worse.
    """
    task, marks = query.corrector.task, group_of(query.scratch, 0).marks
    marks[0] = 0.0
    numbers_of(marks)[lane] = 1.0
    its = marks[0] > 0
    descent.status = where(without(its, _merit(task, point) < query.notes[MERIT]), EMPTY, descent.status)
    descent.demand = where(its, 1.0, descent.demand)
    marks[0] = where(point.violation <= task.tolerance, point.objective, math.inf)
    query.notes[GIVEN] = numbers_of(marks)[lane]


@inlined
def _merit(task: Task, point: Point) -> Lanes:
    """An exact penalty function."""
    merit = point.objective
    for k in range(task.program.limits):
        residual = point.residuals[k]
        merit += PENALTY * abs(point.dual[k] * (residual if k < task.program.equalities else larger(residual, 0.0)))
    return merit


@routine
def _load(query: Query, method: Method, candidates: Candidates) -> None:
    program, descent, scratch = method.task.program, group_of(method.task.descents, 0), group_of(query.scratch, 0)
    load_constants(program.tape, group_of(method.task.points, 0).work)
    for i in range(query.free_count):
        descent.x[i] = candidates.elements[query.free[i]]
    _run(query.kinks, scratch, candidates.elements, scratch.spare)
    for i in range(query.kinks.output_count):
        descent.x[query.free_count + i] = scratch.spare[i]
    for i in range(method.other_count):
        descent.inputs[i] = candidates.elements[method.others[i]]
    for k in range(program.limits):
        descent.multipliers[k] = candidates.multipliers[method.rows[k]]
    descent.calls, descent.status = candidates.calls, where(candidates.calls > 0, FRESH, EMPTY)
    descent.best_objective, descent.best_violation = math.inf, math.inf


@routine
def _keep_best(query: Query, method: Method, candidates: Candidates, with_terms: bool) -> None:
    """Takes the descents' best feasible point into the answer if it beats that, and counts their calls.

    An optimum is not displaced by a point that is only as good as one in its own basin could be. `with_terms`,
    the method's last evaluation was at its optima, and has the terms of the problem's own limits.
    """
    scratch, answer, descent = group_of(query.scratch, 0), query.answer, group_of(method.task.descents, 0)
    scratch.marks[0] = where(descent.best_violation == 0, descent.best_objective, math.inf)
    scratch.marks[1] = where(descent.status == CONVERGED, 1.0, 0.0)
    scratch.marks[2], candidates.calls = candidates.calls - descent.calls, descent.calls
    marks, prices = numbers_of(scratch.marks), MARKS + query.valuing.inputs + query.valuing.output_count
    for lane in range(WIDTH):
        objective, optimal = marks[lane], marks[WIDTH + lane]
        answer[EVALUATIONS] += marks[2 * WIDTH + lane]
        if not objective < query.notes[BEST] + (optimal - answer[OPTIMAL]) * SAME_OPTIMUM * abs(objective):
            continue
        query.notes[BEST], answer[OPTIMAL] = objective, optimal
        for i in range(query.free_count):
            answer[MARKS + query.free[i]] = numbers_of(descent.best)[WIDTH * i + lane]
        for k in range(query.interior.task.program.limits):
            answer[prices + k] = 0.0
        for k in range(method.task.program.limits):
            answer[prices + method.rows[k]] = numbers_of(descent.multipliers)[WIDTH * k + lane]
        _forget_terms(query)
        for k in range(method.task.program.limits if with_terms and optimal else 0):
            scratch.terms[method.rows[k]] = numbers_of(group_of(method.task.points, 0).terms)[WIDTH * k + lane]


@routine
def _forget_terms(query: Query) -> None:
    for k in range(query.interior.task.program.limits):
        group_of(query.scratch, 0).terms[k] = 0.0


@routine
def _judge(query: Query, scratch: Scratch) -> None:
    """By the model's own outputs, as `surely_feasible` does."""
    answer, elements = query.answer, query.valuing.inputs
    for i in range(elements):
        scratch.elements[i] = answer[MARKS + i]
    _run(query.valuing, scratch, scratch.elements, scratch.values)
    for i in range(query.valuing.output_count):
        answer[MARKS + elements + i] = numbers_of(scratch.values)[WIDTH * i]
    _run(query.judging, scratch, scratch.elements, scratch.marks)
    if not numbers_of(scratch.marks)[0] and query.sloping.output_count:
        _run(query.sloping, scratch, scratch.elements, scratch.terms)
        _run(query.judging_slopes, scratch, scratch.elements, scratch.marks)
    answer[FEASIBLE] = numbers_of(scratch.marks)[0]
