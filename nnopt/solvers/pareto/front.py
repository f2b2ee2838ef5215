"""`Front`: the designs that no other has dominated so far, and the solves that add to them under one budget."""

import math
import time
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from nnopt.engine.batch import Batch
from nnopt.engine.checking import check_designs
from nnopt.engine.loop import Steps
from nnopt.engine.result import Interrupted, Result, codes_of
from nnopt.engine.search import Search
from nnopt.engine.status import Status
from nnopt.model.budget import Allowance
from nnopt.problem.batches import on_host
from nnopt.problem.checks import Array, unknown
from nnopt.problem.definition import Problem
from nnopt.solvers.defaults import default_solver
from nnopt.solvers.enumeration import Enumeration, can_enumerate
from nnopt.solvers.pareto.sharing import Sharing
from nnopt.solvers.pareto.spacing import Targets, nearest, undominated, unmet
from nnopt.solvers.protocol import Habits, Solver, run
from nnopt.solvers.solve import search_and_refine, solve

CHECKING_CALLS, CHECKING_SHARE = 2, 1 / 4  # kept for the last check of each point, and of the budget at most


class Spent(Exception):
    """The time is gone, or the run was stopped."""


class Front:
    """`values` (n, objectives) are signed so that less is better, and `x` (D, n) are their designs."""

    def __init__(
        self, problem: Problem, signs: dict[str, float], case: Batch, allowance: Allowance, points: int
    ) -> None:
        self.signs, self._case, self._allowance, self._device = signs, case, allowance, case.seeds.device
        self._space, parameter_space = problem.spaces(self._device)
        self._parameters = parameter_space.decode(case.parameters[:, 0])
        self._alone = [problem.aimed_at(name, sign) for name, sign in signs.items()]
        self._bounded = [
            problem.aimed_at(name, sign, {j: s for j, s in signs.items() if j != name}) for name, sign in signs.items()
        ]
        self.values, self.x = np.empty((0, len(signs))), self._space.nominal[:, :0]
        self.gaps = Targets(self.values, np.empty(0, np.int64))
        self.costly, self.ended, self._proven = False, Status.FINISHED, False
        self._replications, self._points = problem.replications, points
        self._results: list[Result] = []

    @property
    def _calls_left(self) -> float:
        return self._allowance.calls - sum(int(result.evaluations.sum()) for result in self._results)

    @property
    def _calls_to_search(self) -> float:
        kept = min(CHECKING_CALLS * self._points * self._replications, CHECKING_SHARE * self._allowance.calls)
        return self._calls_left - max(kept, self._replications)

    def find_ends(self, share: float) -> bool:
        """Sets `ends`, each objective's own optimum. Tells whether there is more to find."""
        found = []
        for number, problem in enumerate(self._alone):
            solver = _First(self, share / len(self._alone)) if not number else None
            result = self._solve(problem, solver, {}, None, 1, share / (len(self._alone) - number) if number else 1)
            if self._proven or result is None or not result.feasible.all():
                return False
            found.append(result)
        self.ends = np.vstack([self._values(result.outputs | result.x) for result in found])
        self._end_designs = torch.cat([codes_of(result) for result in found], 1)
        return True

    def break_ties(self, targets: Targets, ends: list[int], share: float) -> None:
        """From these ends. What is found takes their place, since an end may be needlessly bad in the others."""
        found = self._solve_for(targets, self._end_designs[:, ends], Sharing(near=True), share)
        if sum(int(result.feasible.sum()) for result in found) == len(ends):
            self.values, self.x = self.values[:0], self.x[:, :0]
            for result in found:
                self._add_result(result)

    def reach(self, targets: Targets, solver: Solver, share: float) -> None:
        """Solves for those of the targets that the front has no point at."""
        targets = targets.among(unmet(targets, self.values))
        starts = self.x[:, nearest(targets.places, self.values)]
        if sum(map(len, self._solve_for(targets, starts, solver, share))) == len(targets.free):
            gaps = targets.among(unmet(targets, self.values))
            self.gaps = Targets(*(np.concatenate(pair) for pair in zip(self.gaps, gaps)))

    def _solve_for(self, targets: Targets, starts: Tensor, solver: Solver, share: float) -> list[Result]:
        found, left = [], len(targets.free)
        for free, problem in enumerate(self._bounded):
            if not len(rows := np.flatnonzero(targets.free == free)):
                continue
            others = [(axis, name, sign) for axis, (name, sign) in enumerate(self.signs.items()) if axis != free]
            bounds = {Problem.bound_on(name): sign * targets.places[rows, axis] for axis, name, sign in others}
            start, own = self._space.decode(starts[:, rows]), share * len(rows) / len(targets.free)
            # Shares are of what is left, which the earlier batches have lessened.
            own /= 1 - share * (1 - left / len(targets.free))
            if (result := self._solve(problem, solver, bounds, start, len(rows), own)) is not None:
                found.append(result)
            left -= len(rows)
        return found

    def _solve(
        self, problem: Problem, solver: Solver | None, bounds: dict[str, Array], start: Any, rows: int, share: float
    ) -> Result | None:
        """With this share of what is left; or None if that pays for no design. The first solve is always made."""
        calls, seconds = share * self._calls_to_search / rows, share * (self._allowance.deadline - time.perf_counter())
        if self._results and seconds <= 0:
            self.ended = Status.DEADLINE
            raise Spent
        if self._results and calls < self._replications:
            self.ended = Status.BUDGET
            return None
        budget = None if math.isinf(calls) else max(self._replications, int(calls))
        limits: dict[str, Any] = {"budget": budget, "seconds": None if math.isinf(seconds) else max(seconds, 1e-9)}
        parameters, seeds = self._parameters | bounds, [int(self._case.seeds)] * rows
        stopped = False
        try:
            result = solve(
                problem, solver, parameters=parameters, start=start, seed=seeds, device=self._device, **limits
            )
        except Interrupted as interruption:
            result, stopped = interruption.best, True
        self._results.append(result)
        self._add_result(result)
        if stopped or result.outage:
            self.ended = Status.STOPPED
            raise Spent
        for status in {Status.BUDGET, Status.DEADLINE} & set(result.status):
            self.ended = status
        self._proven = self._proven and bool(result.proven.all())
        return result

    def _values(self, named: dict[str, Tensor]) -> Array:
        for name in self.signs:
            if name not in named:
                raise unknown("objective", name, named)
            if named[name].shape[1:].numel() != 1:
                raise ValueError(
                    f"the objective {name!r} must have shape (N,), got (N, {named[name].shape[1:].numel()})"
                )
        return np.column_stack([sign * on_host(named[name]).ravel() for name, sign in self.signs.items()])

    def _add_result(self, result: Result) -> None:
        self.add(result.outputs | result.x, codes_of(result), result.feasible)

    def add(self, named: dict[str, Tensor], x: Tensor, feasible: Tensor) -> None:
        values = np.vstack([self.values, self._values(named)[on_host(feasible)]])
        kept = undominated(values)
        self.values, self.x = values[kept], torch.cat([self.x, x[:, feasible]], 1)[:, kept]

    def begin(self, search: Search, share: float) -> Steps[None]:
        """The first search, which is the first to know what the model is like."""
        self.costly, budget = search.costly, search.budget
        if can_enumerate(search.model, 1, budget.calls):

            def keep(x: Tensor) -> None:
                if found := search.referee.latest:
                    self.add(search.limits.unstack(found.values) | search.space.decode(x), x, found.feasible)

            self._proven = True
            yield from run(Enumeration(keep), search)
            return
        calls, deadline = budget.until(share)
        with search.within(budget.stage(budget.used + calls, deadline)):
            yield from search_and_refine(search, default_solver(search.model, 1, calls), refine=True)

    def verified(self, chosen: Array | None) -> Result:
        """These of its designs, as the model and the user's own limits judge them; or the closest to being feasible."""
        x = codes_of(self._results[0]) if chosen is None else self.x[:, chosen]
        affordable = max(1, self._calls_left / self._replications)
        if x.shape[1] > affordable:
            x = x[:, np.linspace(0, x.shape[1] - 1, int(affordable)).round().astype(np.int64)]
        count, case = x.shape[1], self._case
        batch = Batch(case.parameters.expand(-1, count), x, case.seeds.expand(count))
        calls = self._calls_left if math.isinf(self._calls_left) else max(self._replications, self._calls_left // count)
        self._results.append(result := check_designs(self._alone[0], batch, Allowance(calls), searched=True))
        if result.feasible.any():
            result = result[result.feasible]
            result = result[undominated(self._values(result.outputs | result.x))]
        else:
            result = result[result.violation.nan_to_num(nan=math.inf).argmin()[None]]
        return replace(result, **self._totals(result))

    def _totals(self, result: Result) -> dict[str, Any]:
        """The designs share the work evenly."""
        results, place = self._results, torch.arange(len(result), device=self._device)
        totals: dict[str, Any] = {
            name: (sum(int(getattr(each, name).sum()) for each in results) + place) // len(result)
            for name in ("evaluations", "derivatives")
        }
        totals["failures"] = sum(each.failures for each in results)
        totals |= {
            name: next(filter(None, (getattr(each, name) for each in results)), None)
            for name in ("first_failure", "outage")
        }
        totals |= {name: getattr(results[0], name) for name in ("path", "obstacle", "replays")}
        status = np.where(result.status == Status.UNDEFINED, result.status, np.array([self.ended], dtype=object))
        return totals | {"status": status, "proven": torch.full_like(result.feasible, self._proven), "solver": "pareto"}


@dataclass(frozen=True)
class _First:
    front: Front
    share: float

    habits: ClassVar[Habits] = Habits(ends=True, refines=True, autograd=False)

    def search(self, search: Search) -> Steps[None]:
        yield from self.front.begin(search, self.share)
