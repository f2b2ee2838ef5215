"""A tape: a function as a list of scalar operations on the slots of a work array, run for all lanes at once.

Operations of one kind that do not depend on one another stand together in a *run*. Each run is a tight loop, so a
tape is nearly as fast as machine code made for it, and takes no time to compile.
"""

import math

import numpy as np

from nnopt.native.compiler import Kernel, routine, threads_for
from nnopt.native.lanes import (
    WIDTH,
    Indices,
    Lanes,
    Numbers,
    Vector,
    floor,
    larger,
    multiply_add,
    numbers_of,
    smaller,
    sqrt,
    where,
)
from nnopt.native.records import Block, Layout, Table, group_of
from nnopt.problem.checks import Array

# Of operands a, b and c. FUSED is a·b + c, and so is MASKED, except that its 0 times anything is 0.
ADD, MUL, FUSED, MASKED, DIV, SQRT, ABS, MAX, MIN, GT, GE, EQ, WHERE, FLOOR = range(14)
# These come from the C library, one lane at a time.
EXP, LOG, SIN, COS, TAN, TANH, SINH, COSH, ASIN, ACOS, ATAN2, ASINH, ERF, ERFC, POW, LOG1P, EXPM1, ROUND = range(14, 32)
LIBRARY_COST = 30  # of one of those for all lanes, in vector operations
BLOCK_ELEMENTS = 2**16  # of the inputs and outputs that are handled in one go


class Tape(Table):
    """The work array holds the inputs, then the constants, then what is calculated."""

    inputs: int
    slots: int
    constant_count: int
    constants: Numbers
    runs: int
    kinds: Indices  # of each run
    starts: Indices  # of each run in `code`, and the end of the last
    code: Indices  # four slots for each operation: its result, a, b and c
    output_count: int
    outputs: Indices  # slots
    cost: int  # in vector operations


NO_TAPE = Tape(
    **dict.fromkeys(["inputs", "slots", "constant_count", "runs", "output_count", "cost"], 0),
    **dict.fromkeys(["constants", "kinds", "starts", "code", "outputs"], ()),
)


@routine
def load_constants(tape: Tape, work: Vector) -> None:
    for i in range(tape.constant_count):
        work[tape.inputs + i] = tape.constants[i]


@routine
def play(tape: Tape, work: Vector) -> None:
    code, numbers = tape.code, numbers_of(work)
    for run in range(tape.runs):
        kind, i, end = tape.kinds[run], tape.starts[run], tape.starts[run + 1]
        if kind == FUSED:
            while i < end:
                work[code[i]] = multiply_add(work[code[i + 1]], work[code[i + 2]], work[code[i + 3]])
                i += 4
        elif kind == MUL:
            while i < end:
                work[code[i]] = work[code[i + 1]] * work[code[i + 2]]
                i += 4
        elif kind == ADD:
            while i < end:
                work[code[i]] = work[code[i + 1]] + work[code[i + 2]]
                i += 4
        elif kind == MASKED:
            while i < end:
                a, b = work[code[i + 1]], work[code[i + 2]]
                work[code[i]] = where((a == 0) | (b == 0), 0.0, a * b) + work[code[i + 3]]
                i += 4
        elif kind < EXP:
            while i < end:
                work[code[i]] = _in_registers(kind, work[code[i + 1]], work[code[i + 2]], work[code[i + 3]])
                i += 4
        else:
            while i < end:
                result, first, second = WIDTH * code[i], WIDTH * code[i + 1], WIDTH * code[i + 2]
                last_a, last_b, value = math.nan, math.nan, 0.0
                for lane in range(WIDTH):
                    # Idle lanes repeat their neighbors. Only a zero's sign could tell equal numbers apart.
                    if numbers[first + lane] != last_a or numbers[second + lane] != last_b or last_a == 0:
                        last_a, last_b = numbers[first + lane], numbers[second + lane]
                        value = _from_library(kind, last_a, last_b)
                    numbers[result + lane] = value
                i += 4


@routine
def apply(tape: Tape, work: Vector, inputs: Vector, outputs: Vector) -> None:
    """With its constants loaded."""
    for i in range(tape.inputs):
        work[i] = inputs[i]
    play(tape, work)
    for i in range(tape.output_count):
        outputs[i] = work[tape.outputs[i]]


@routine
def _in_registers(kind: int, a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    if kind == DIV:
        return a / b
    if kind == SQRT:
        return sqrt(a)
    if kind == ABS:
        return abs(a)
    if kind == MAX:
        return where(a == a, larger(a, b), a)  # NaN if either is
    if kind == MIN:
        return where(a == a, smaller(a, b), a)
    if kind == GT:
        return where(a > b, 1.0, 0.0)
    if kind == GE:
        return where(a >= b, 1.0, 0.0)
    if kind == EQ:
        return where(a == b, 1.0, 0.0)
    if kind == WHERE:
        return where(a == 0, c, b)
    return floor(a)


@routine
def _from_library(kind: int, a: float, b: float) -> float:
    if kind == EXP:
        return math.exp(a)
    if kind == LOG:
        return math.log(a)
    if kind == SIN:
        return math.sin(a)
    if kind == COS:
        return math.cos(a)
    if kind == TAN:
        return math.tan(a)
    if kind == TANH:
        return math.tanh(a)
    if kind == SINH:
        return math.sinh(a)
    if kind == COSH:
        return math.cosh(a)
    if kind == ASIN:
        return math.asin(a)
    if kind == ACOS:
        return math.acos(a)
    if kind == ATAN2:
        return math.atan2(a, b)
    if kind == ASINH:
        return math.asinh(a)
    if kind == ERF:
        return math.erf(a)
    if kind == ERFC:
        return math.erfc(a)
    if kind == POW:
        return math.pow(a, b)
    if kind == LOG1P:
        return math.log1p(a)
    if kind == EXPM1:
        return math.expm1(a)
    return np.rint(a)  # type: ignore[no-any-return]


class _Rows(Block):
    inputs: Vector
    outputs: Vector


class _Work(Block):
    slots: Vector


class _Playing(Table):
    tape: Tape
    rows: _Rows
    work: _Work


@Kernel
def _play_groups(task: _Playing, first: int, last: int, thread: int) -> None:
    if first == last:
        return
    tape, work = task.tape, group_of(task.work, thread).slots
    load_constants(tape, work)
    for group in range(first, last):
        rows = group_of(task.rows, group)
        apply(tape, work, rows.inputs, rows.outputs)


class Function:
    """A tape that Python can call."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self._rows, self._work = (
            Layout(_Rows, inputs=tape.inputs, outputs=tape.output_count),
            Layout(_Work, slots=tape.slots),
        )

    def __call__(self, inputs: Array) -> Array:
        """From (inputs, n) to (outputs, n)."""
        count = inputs.shape[1]
        groups = min(-(-count // WIDTH), max(16, BLOCK_ELEMENTS // self._rows.size))
        threads = threads_for(groups, self.tape.cost)
        task = _Playing(tape=self.tape, rows=_Rows(self._rows, groups), work=_Work(self._work, threads))
        outputs = np.empty((self.tape.output_count, count))
        for first in range(0, count, max(1, groups * WIDTH)):
            part = inputs[:, first : first + groups * WIDTH]
            task.rows.write("inputs", part)
            _play_groups(task, -(-part.shape[1] // WIDTH), threads)
            outputs[:, first : first + groups * WIDTH] = task.rows.read("outputs", part.shape[1])
        return outputs
