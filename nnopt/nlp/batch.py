"""Runs the compiled method on n programs, a slice of work at a time. Arrays are NumPy's, with the programs last.

A program that cannot reach its limits minimizes its worst violation instead. That either finds a feasible point, from
which it starts again, or shows that there is none nearby. A cold start then has one more try, under a barrier so
high that it smooths such hollows out.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nnopt.native.compiler import Kernel, threads_for
from nnopt.native.lanes import WIDTH
from nnopt.nlp.corrector import correct
from nnopt.nlp.interior import advance
from nnopt.nlp.ldl import Factor
from nnopt.nlp.state import CONVERGED, FRESH, LANDING, Descent, Point
from nnopt.nlp.structure import Form, Structure
from nnopt.nlp.task import Task
from nnopt.problem.checks import Array

COLD, WARM = 3e-2, 3e-4  # how far a start is taken to be from the optimum, in long steps
PREDICTED = 0.0  # a start that comes with its own multipliers, and gets only the corrector
PATIENCE, ELASTIC_PATIENCE, LATER_PATIENCE = 8, 20, 15  # idle iterations: before restoration, in it, and after it
RACING_PATIENCE = 3  # before restoration, where iterations are dear and other starts may do better
FAR = 3.0  # a distance that pushes a start nearly to the middle of its bounds, under a high barrier
ELASTIC_START = 1.1  # t
RESTORED = 0.5  # a program starts again if restoration has left less than this share of its violation
LEAST_VIOLATION = 1e-6  # that shows a program to be infeasible, by itself and as a share of that at the start
SLICE = 2**27  # vector operations between two looks at the clock: about a tenth of a second
USUAL_TICKS = 16
WAVE_ELEMENTS = 2**19  # of the programs that are in memory at once, if they have a tape

Iterations = Generator[dict[str, float]]


class Programs(NamedTuple):
    """Positions in the batch name the programs."""

    structure: Structure
    tolerance: float
    spread: float  # how much the objective varies
    inputs: Array | None = None  # (inputs, n), for a tape
    # Without one: (x, positions, weights) → evaluations. At the starts, weights of 0 say that no Hessian is needed.
    feed: Callable[[Array, Array, Array], Array] | None = None
    # (positions, the most that each could use) → the evaluations that each may make; none ends it. And what they made.
    grant: Callable[[Array, int], Array] | None = None
    charge: Callable[[Array, Array], None] | None = None
    stepwise: bool = False  # all advance together, one evaluation at a time, and the outcome is kept up to date


@dataclass
class Outcome:
    """It is filled in as the programs go, so that it holds what they have reached whenever they are cut short."""

    x: Array  # (F, n): the last point
    multipliers: Array  # (M, n)
    best: Array = field(init=False)  # (F, n): the optimum, or else the best point that was evaluated
    objective: Array = field(init=False)  # there
    violation: Array = field(init=False)  # there: 0 if it is feasible, and infinite if no point was defined
    converged: Array = field(init=False)
    blocked: Array = field(init=False)  # at a local minimum of the violation, which is then `best`
    restored: Array = field(init=False)  # to a point that is worth starting from again

    def __post_init__(self) -> None:
        self.best, (self.objective, self.violation) = self.x.copy(), np.full((2, self.x.shape[1]), np.inf)
        self.converged, self.blocked, self.restored = np.zeros((3, self.x.shape[1]), bool)

    def note(self, form: Form, at: Array, descents: Descent) -> None:
        """How the first descents of these programs stand."""
        size, run = len(self.x), slice(at[0], at[-1] + 1)
        status, self.objective[run], self.violation[run] = descents.read("status", len(at), "best_violation")
        vectors, self.converged[run] = descents.read("x", len(at), "multipliers"), status == CONVERGED
        self.x[:, run], self.best[:, run] = vectors[:size], vectors[size : 2 * size]
        self.multipliers[form.limits, run] = vectors[2 * size :]

    def note_later(self, form: Form, at: Array, descents: Descent) -> None:
        """Later descents count where they have done better. Only an optimum beats a least violation."""
        status, objective, violation = descents.read("status", len(at), "best_violation")
        x, best, multipliers = np.split(descents.read("x", len(at), "multipliers"), [len(self.x), 2 * len(self.x)])
        better = (violation < self.violation[at]) | (
            (violation == self.violation[at]) & (objective < self.objective[at])
        )
        kept = (status == CONVERGED) | (better & ~self.blocked[at])
        self.x[:, at[kept]], self.best[:, at[kept]] = x[:, kept], best[:, kept]
        self.objective[at[kept]], self.violation[at[kept]] = objective[kept], violation[kept]
        self.multipliers[form.limits[:, None], at[kept]] = multipliers[:, kept]
        self.converged[at] = status == CONVERGED
        self.blocked[at] &= status != CONVERGED

    def note_restoration(self, form: Form, at: Array, descents: Descent) -> None:
        status, _, _, objective, _, unit = descents.read("status", len(at), "first_violation")
        self.x[:, at], left = descents.read("x", len(at))[:-1], objective - 1
        self.blocked[at] = (status == CONVERGED) & (left > LEAST_VIOLATION) & (left * unit > LEAST_VIOLATION)
        self.restored[at], least = (left < RESTORED) & ~self.blocked[at], at[self.blocked[at]]
        self.best[:, least], self.objective[least] = self.x[:, least], np.inf


def minimize(
    programs: Programs,
    outcome: Outcome,
    distance: float,
    going_on: Callable[[Array], Array] | None = None,
    worth_restoring: Callable[[], Array] | None = None,
) -> Iterations:
    """From the points and multipliers in `outcome`. `going_on` tells which of some unfinished programs still should."""
    ordinary, everyone = programs.structure.ordinary, np.arange(outcome.x.shape[1])
    multipliers = outcome.multipliers[ordinary.limits]
    patience = RACING_PATIENCE if going_on else PATIENCE
    yield from _run(programs, ordinary, everyone, outcome.x, multipliers, distance, patience, outcome.note, going_on)
    stuck = ~outcome.converged & (outcome.violation < np.inf) & (outcome.violation > 0)
    if distance == PREDICTED or not stuck.any():
        return
    if not len(at := np.flatnonzero(stuck & worth_restoring() if worth_restoring else stuck)):
        return
    x, elastic = np.vstack([outcome.x[:, at], np.full(len(at), ELASTIC_START)]), programs.structure.elastic
    yield from _run(programs, elastic, at, x, None, COLD / 3, ELASTIC_PATIENCE, outcome.note_restoration)
    if len(at := np.flatnonzero(outcome.restored)):
        yield from _run(programs, ordinary, at, outcome.x[:, at], None, COLD / 10, LATER_PATIENCE, outcome.note_later)
    if distance >= COLD and len(at := np.flatnonzero(outcome.blocked)):
        yield from _run(programs, ordinary, at, outcome.x[:, at], None, FAR, PATIENCE, outcome.note_later)


def _run(
    programs: Programs,
    form: Form,
    positions: Array,
    x: Array,
    multipliers: Array | None,
    distance: float,
    patience: int,
    record: Callable[[Form, Array, Descent], None],
    going_on: Callable[[Array], Array] | None = None,
) -> Iterations:
    """In waves of as many programs as make a slice of work."""
    together = programs.stepwise or programs.feed is not None
    task, groups, threads = new_task(programs, form, len(positions), 1 if together else None, distance, patience)
    descents = task.descents
    for first in range(0, len(positions), groups * WIDTH):
        wave = slice(first, first + groups * WIDTH)
        at = positions[wave]
        if first:
            descents.clear()
        descents.write(
            "status", np.array([[FRESH], [np.inf], [np.inf]]).repeat(len(at), 1), idle=0.0
        )  # with no best yet
        descents.write("x", np.vstack([x[:, wave]] * 2))  # and `best`
        if multipliers is not None:
            descents.write("multipliers", multipliers[:, wave])
        if programs.inputs is not None:
            descents.write("inputs", programs.inputs[:, at])
        running = np.arange(len(at))
        if programs.feed:
            _kernel(task)(task, -(-len(at) // WIDTH))  # with no calls, it only finds the first trial points
        try:
            while len(running := _slice(programs, task, threads, at, running)):
                if together:
                    record(form, at, descents)
                if going_on:
                    running = running[going_on(at[running])]
                yield {"unfinished": len(running) + len(positions[wave.stop :])}
        finally:
            record(form, at, descents)
        yield {"unfinished": len(positions[wave.stop :])}


def _kernel(task: Task) -> Kernel:
    return correct if task.distance == PREDICTED else advance


def _slice(programs: Programs, task: Task, threads: int, at: Array, running: Array) -> Array:
    """Advances those of a wave's programs that are `running`, and tells which of them still are."""
    descents, calls = task.descents, np.zeros(len(at))
    if len(running):
        calls[running] = programs.grant(at[running], task.ticks) if programs.grant else task.ticks
    if not len(running := np.flatnonzero(calls)):
        return running
    descents.write("calls", calls[None], idle=0.0)
    if programs.feed:
        x, weights = (descents.read(name, len(at))[:, running] for name in ("trial", "weights"))
        descents.write_some("fed", programs.feed(x[: len(programs.structure.low)], at[running], weights), running)
    _kernel(task)(task, -(-len(at) // WIDTH), threads)
    left, status = descents.read("calls", len(at), "status")
    if programs.charge:
        programs.charge(at, calls - left)
    return running[status[running] <= LANDING]  # type: ignore[no-any-return]


def new_task(
    programs: Programs, form: Form, count: int, ticks: int | None = None, distance: float = 0.0, patience: int = 0
) -> tuple[Task, int, int]:
    """With the number of groups in a wave, and of threads. Given their `ticks`, all the programs make one wave."""
    groups = -(-count // WIDTH)
    threads = threads_for(groups, form.cost * (ticks or USUAL_TICKS))
    if not ticks:
        affordable = min(threads * SLICE // (USUAL_TICKS * form.cost), WAVE_ELEMENTS // form.descent.size)
        waves = -(-groups // max(threads, affordable))
        groups = min(groups, threads * -(-groups // (threads * waves)))
    task = Task(
        program=form.program,
        descents=Descent(form.descent, groups),
        points=Point(form.point, threads),
        factors=Factor(form.factor, threads),
        tolerance=programs.tolerance,
        spread=programs.spread,
        distance=distance,
        patience=patience,
        ticks=ticks or max(2, 4 * threads * SLICE // (groups * form.cost)),
    )
    return task, groups, threads
