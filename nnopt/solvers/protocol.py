"""What a solver is, and how one is run. The built-in solvers are run in just the same way as any other."""

import inspect
from collections.abc import Generator, Mapping
from contextlib import closing, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from nnopt.engine.loop import Pause, Steps
from nnopt.engine.search import Search, Spent, clipped
from nnopt.model.interface import Model
from nnopt.problem.checks import check_count
from nnopt.problem.definition import Problem

POPULATION = 64  # designs that an instance is taken to hold at once, if its solver does not say


class Solver(Protocol):
    """Any object with this generator. It may also have `habits`, `check(problem)` and `population(model, budget)`."""

    def search(self, search: Search) -> Generator[Any, None, Tensor | None]:
        """Yields after each step: a dict of numbers to log, or nothing.

        It may return designs (instances, K, size) to refine besides the best one, the most promising first.
        """


class Habits(NamedTuple):
    """The defaults suit any solver."""

    ends: bool = False  # by its own rule, and with its budget or time, so that it need not be ended
    refines: bool = False  # it ends at local optima, so that no refinement need follow
    autograd: bool = True  # it may record gradients of its own; small operations are faster without


def habits_of(solver: Solver) -> Habits:
    habits = getattr(solver, "habits", None)
    return habits if isinstance(habits, Habits) else Habits()


def population_of(solver: Solver, model: Model, budget: float) -> int:
    """For sizing chunks. An attribute that merely has that name, as a setting may, is passed over."""
    population = getattr(solver, "population", None)
    if not callable(population):
        return POPULATION
    designs: int = population(model, budget)
    check_count(designs, f"what {type(solver).__name__}.population returns")
    return designs


def validate(solver: Any, problem: Problem) -> None:
    if isinstance(solver, type):
        raise TypeError(f"solver must be an object, got the class {solver.__name__}; add the parentheses")
    if isinstance(solver, Mapping):
        raise TypeError(
            f"solver must be an object with a `search` method, got {solver!r:.80}; did you mean parameters=?"
        )
    if not callable(getattr(solver, "search", None)):
        raise TypeError(
            "solver must be Policy(), Annealing(), Cuckoo(), Local(), Surrogate(), None or an object with a `search` "
            f"method, got {solver!r:.80}"
        )
    if not inspect.isgeneratorfunction(solver.search):
        raise TypeError(f"{type(solver).__name__}.search must be a generator: `yield` after each step")
    if callable(check := getattr(solver, "check", None)):
        check(problem)


def run(solver: Solver, search: Search) -> Steps[Tensor | None]:
    """The solver's steps, until it returns or takes a step although its budget or time was gone."""
    budget, habits = search.budget, habits_of(solver)
    with closing(solver.search(search)) as steps:
        while True:
            spent = not habits.ends and (budget.exhausted or budget.late)
            try:
                with torch.inference_mode(False) if habits.autograd else nullcontext():  # which turns gradients on
                    metrics = next(steps)
            except StopIteration as finished:
                return _checked_designs(finished.value, solver, search)
            except Spent:
                break
            if metrics is not None and not isinstance(metrics, Mapping | Pause):
                raise TypeError(f"{type(solver).__name__}.search must yield a dict or nothing, got {metrics!r:.80}")
            if spent:
                break
            yield metrics
    budget.refuse(search.everyone())
    return None


def _checked_designs(unit: Any, solver: Solver, search: Search) -> Tensor | None:
    if unit is None:
        return None
    if not isinstance(unit, Tensor) or unit.ndim != 3 or unit.shape[::2] != (search.instances, search.size):
        raise TypeError(
            f"{type(solver).__name__}.search must return None, or designs of shape (instances, K, size) to refine; "
            f"got {getattr(unit, 'shape', unit)!r:.80}. The best design is kept for you"
        )
    return clipped(search.points(unit))
