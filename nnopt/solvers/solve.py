"""`solve`: a solver, then the refinement, through the driver."""

import math
import time
from collections.abc import Sequence
from typing import Any

import torch

from nnopt.engine.assembly import assemble, empty_result
from nnopt.engine.batch import read_batch
from nnopt.engine.driver import Job, drive
from nnopt.engine.loop import Steps
from nnopt.engine.progress import Callback, check_callback
from nnopt.engine.result import Result, carrying_gradients
from nnopt.engine.search import Search
from nnopt.engine.starting import evaluate_start, probe_batch
from nnopt.model.budget import Allowance
from nnopt.model.connection import connect
from nnopt.model.interface import Calls, Model
from nnopt.model.probing import Probe
from nnopt.problem.checks import describe
from nnopt.problem.definition import Problem, check_problem
from nnopt.problem.devices import as_device
from nnopt.solvers.defaults import default_solver
from nnopt.solvers.local.method import Local, refine_designs
from nnopt.solvers.protocol import Solver, habits_of, population_of, run, validate

HISTORY_POINTS = 256
# What a search leaves for refinement: a share of the time, and of the budget up to a number of designs.
REFINE_TIME, REFINE_BUDGET, REFINE_DESIGNS = 0.1, 0.3, 2000
# Designs for a solver that may never end, if neither a budget nor a deadline is given: the budget of the published
# comparisons, and far fewer where calls are costly.
DEFAULT_DESIGNS, COSTLY_DESIGNS = 25_000, 1000


def solve(
    problem: Problem,
    solver: Solver | None = None,
    *,
    parameters: Any = None,
    start: Any = None,
    refine: bool = True,
    budget: int | None = None,
    seconds: float | None = None,
    seed: int | Sequence[int] = 0,
    device: str | torch.device = "cpu",
    callback: Callback | None = None,
) -> Result:
    """Finds the best design for one set of parameters, or for a batch of them.

    Args:
        solver: `Policy()`, `Annealing()`, `Cuckoo()`, `Local()`, `Surrogate()` or your own; None picks one to suit.
        parameters: a dict by name, or a DataFrame. One more leading axis makes a batch. If a tensor among them requires
            a gradient, the result's `x`, `objective` and `outputs` carry it.
        start: the same for a design; or an earlier Result, which brings its multipliers along.
        refine: run `Local` on the best designs of any other solver.
        budget: the most designs that the model or its compiled copy evaluates for each instance.
        seconds: a deadline for the whole call.
        seed: a sequence of seeds makes a batch of independent runs.
        callback: gets a `Progress` after each step, and may return True to stop.
    """
    began, allowance, device = time.perf_counter(), Allowance.read(budget, seconds), as_device(device)
    check_problem(problem)
    check_callback(callback)
    if solver is not None:
        validate(solver, problem)
    with connect(problem, device) as connection:
        batch = read_batch(problem, device, parameters, start, seed)
        allowance = _bounded(allowance, solver, connection.calls)
        if (probe := probe_batch(connection, problem, batch, allowance)) is None:
            return empty_result(problem, batch, describe(solver or Local()))
        model = probe.model
        solver = default_solver(model, len(batch.seeds), allowance.calls) if solver is None else solver
        job = solving(model, solver, refine, allowance.calls)._replace(history=HISTORY_POINTS)
        result = assemble(model, batch, drive(model, batch, allowance, job, probe, callback), describe(solver), began)
    return carrying_gradients(result, parameters)


def _bounded(allowance: Allowance, solver: Solver | None, calls: Calls) -> Allowance:
    if solver is None or habits_of(solver).ends or min(allowance) < math.inf:
        return allowance
    return Allowance(calls.replications * (COSTLY_DESIGNS if calls.costly else DEFAULT_DESIGNS))


def solving(model: Model, solver: Solver, refine: bool, budget: float) -> Job:
    def begin(search: Search, probe: Probe | None) -> Steps[None]:
        evaluate_start(search, probe)
        return search_and_refine(search, solver, refine)

    return Job(begin, population_of(solver, model, budget), derivatives=True, dense=not isinstance(solver, Local))


def search_and_refine(search: Search, solver: Solver, refine: bool) -> Steps[None]:
    """On a search whose instances each have a design already."""
    budget = search.budget
    if search.facts.hopeless:
        return
    if habits_of(solver).refines:
        yield from run(solver, search)
    elif not refine:
        yield from run(solver, search)
        budget.ask(search.everyone())  # a search that has used its whole budget was ended by it
    else:
        kept = int(min(REFINE_BUDGET * budget.calls, REFINE_DESIGNS * budget.replications))
        deadline = REFINE_TIME * time.perf_counter() + (1 - REFINE_TIME) * budget.deadline
        with search.within(budget.stage(budget.calls - kept, deadline)):
            promising = yield from run(solver, search)
        search.begin_refinement()
        yield from refine_designs(search, promising)
