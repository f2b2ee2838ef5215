"""Questions about given points (F, n) with their `weights` (1 + M, n). Without a tape, their evaluations are `fed`."""

from collections.abc import Iterator

import numpy as np

from nnopt.native.lanes import WIDTH
from nnopt.native.records import Layout
from nnopt.nlp.batch import Programs, new_task
from nnopt.nlp.optimality import Test, examine
from nnopt.nlp.sensitivity import Question, Response, respond
from nnopt.nlp.state import CONVERGED
from nnopt.nlp.task import Task
from nnopt.problem.checks import Array


def certify(programs: Programs, x: Array, weights: Array, fed: Array | None = None, exact: bool = True) -> Array:
    """Which are local optima."""
    task, groups, threads = new_task(programs, programs.structure.ordinary, x.shape[1])
    test, passed = Test(task=task, exact=int(exact)), np.empty(x.shape[1], bool)
    for wave, size in _waves(programs, task, groups, x, weights, fed):
        examine(test, -(-size // WIDTH), threads)
        passed[wave] = task.descents.read("status", size)[0] == CONVERGED
    return passed


def responses(programs: Programs, x: Array, weights: Array, fed: Array | None, given: Array | None) -> Array:
    """Both readings of (u, w), as (2, F + M, n), to v `given` or else to −∇f. See `sensitivity`."""
    form, unknowns = programs.structure.ordinary, len(x) + len(weights) - 1
    task, groups, threads = new_task(programs, form, x.shape[1])
    block = Response(Layout(Response, given=len(x), readings=2 * unknowns), groups)
    question, found = Question(task=task, responses=block, of_objective=int(given is None)), []
    for wave, size in _waves(programs, task, groups, x, weights, fed):
        if given is not None:
            block.write("given", given[:, wave])
        respond(question, -(-size // WIDTH), threads)
        found.append(block.read("readings", size))
    order = np.append(np.arange(len(x)), len(x) + np.argsort(form.limits))
    return np.hstack(found).reshape(2, unknowns, -1)[:, order]


def _waves(
    programs: Programs, task: Task, groups: int, x: Array, weights: Array, fed: Array | None
) -> Iterator[tuple[slice, int]]:
    """Puts as many points into the task as it holds, and gives their positions and their number."""
    given = {"trial": x, "weights": weights} | ({"inputs": programs.inputs} if fed is None else {"fed": fed})
    for first in range(0, x.shape[1], groups * WIDTH):
        wave = slice(first, first + groups * WIDTH)
        for name, values in given.items():
            assert values is not None
            task.descents.write(name, values[:, wave])
        yield wave, min(x.shape[1] - first, groups * WIDTH)
