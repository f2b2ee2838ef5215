"""`Front`: the designs that no other has dominated so far, and the solves that add to them under one budget."""

import math
import time
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnopt.engine.batch import Batch
from nnopt.engine.checking import check_designs
from nnopt.engine.result import Interrupted, Result, codes_of
from nnopt.engine.status import Status
from nnopt.model.budget import Allowance
from nnopt.problem.batches import on_host
from nnopt.problem.checks import Array, unknown
from nnopt.problem.definition import Problem
from nnopt.solvers.pareto.sharing import End, Sharing
from nnopt.solvers.pareto.spacing import Targets, leveled, nearest, undominated, unmet
from nnopt.solvers.protocol import Solver
from nnopt.solvers.solve import solve

CHECKING_CALLS, CHECKING_SHARE = 2, 1 / 4  # kept for the last check of each point, and of the budget at most
FEWEST_CALLS = 12  # for a target, or two for each variable
EVEN_ENOUGH = 0.15  # of the points' spacing


class Spent(Exception):
    """The time is gone, or the run was stopped."""


class Points(NamedTuple):
    values: Array  # (n, objectives), signed so that less is better
    x: Tensor  # (D, n)

    def among(self, rows: Array) -> Points:
        return Points(self.values[rows], self.x[:, rows])


class Front:
    """Its `values` and `x` are as in `Points`, in order of the first objective."""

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
        self.ended, self._proven = Status.FINISHED, False
        self._replications, self._points = problem.replications, points
        self._fewest_calls = self._replications * (3 if problem.is_random else 1)  # that `solve` takes
        self._results: list[Result] = []

    @property
    def _calls_left(self) -> float:
        return self._allowance.calls - sum(int(result.evaluations.sum()) for result in self._results)

    @property
    def _calls_to_search(self) -> float:
        kept = min(CHECKING_CALLS * self._points * self._replications, CHECKING_SHARE * self._allowance.calls)
        return self._calls_left - max(kept, self._replications)

    def affordable(self, count: int, share: float) -> int:
        """Of this many targets, with a share of the budget. A few that are solved are worth more than many begun."""
        each = self._replications * max(FEWEST_CALLS, 2 * self._space.size)
        if (most := share * self._calls_to_search / each) < count:
            self.ended = Status.BUDGET
        return int(min(count, most))

    def find_ends(self, share: float) -> Points | None:
        """Each objective's own optimum; or None if there is no more to find."""
        found = list[Result]()
        for number, problem in enumerate(self._alone):
            # The first is offered all that there is, in case that pays for every design.
            own = share / (len(self._alone) - number)
            solver, offered = (End(), own) if number else (End(own, self._keep), 1)
            result = self._solve(problem, solver, {}, found[0].x if found else None, 1, offered)
            if result is None or self._proven or not result.feasible.all():
                return None
            found.append(result)
        values = np.vstack([self._values(result.outputs | result.x) for result in found])
        return Points(leveled(values), torch.cat([codes_of(result) for result in found], 1))

    def restart_from(self, *parts: Points) -> None:
        """Forgets the designs that these have improved on, which a tie may keep from being dominated."""
        self.values, self.x = self.values[:0], self.x[:, :0]
        for points in parts:
            self._add(points)

    def reach(self, targets: Targets, solver: Sharing, share: float) -> Targets:
        """Solves for those of the targets that the front has no point near. Gives the ones that it tried in vain."""
        targets, solves = self._unmet(targets), len(self._results)
        starts = Points(self.values, self.x).among(nearest(targets, self.values, beyond=solver.near))
        self.improve(starts, targets, solver, share)
        paid_for = sum(map(len, self._results[solves:])) == len(targets.free)
        return self._unmet(targets) if paid_for else targets.among(targets.free[:0])

    def note_gaps(self, targets: Targets) -> None:
        self.gaps = Targets(*(np.concatenate(pair) for pair in zip(self.gaps, targets)))

    def _unmet(self, targets: Targets) -> Targets:
        return targets.among(unmet(targets, self.values, EVEN_ENOUGH / self._points))

    @property
    def has_derivatives(self) -> bool:
        return self._results[0].path != "calls"

    def improve(self, starts: Points, targets: Targets, solver: Solver, share: float) -> Points:
        """From a start for each target. Gives what each has reached, or the start if that is nothing feasible."""
        values, x, done = starts.values.copy(), starts.x.clone(), 0.0
        for free, problem in enumerate(self._bounded):
            if not len(rows := np.flatnonzero(targets.free == free)):
                continue
            others = [(axis, name, sign) for axis, (name, sign) in enumerate(self.signs.items()) if axis != free]
            bounds = {Problem.bound_on(name): sign * targets.places[rows, axis] for axis, name, sign in others}
            own, start = share * len(rows) / len(targets.free), self._space.decode(x[:, rows])
            if (result := self._solve(problem, solver, bounds, start, len(rows), own / (1 - done))) is not None:
                reached, rows = result[result.feasible], rows[on_host(result.feasible)]
                values[rows], x[:, rows] = self._values(reached.outputs | reached.x), codes_of(reached)
            done += own
        return Points(values, x)

    def _solve(
        self, problem: Problem, solver: Solver | None, bounds: dict[str, Array], start: Any, rows: int, share: float
    ) -> Result | None:
        """With this share of what is left; or None if that pays for no design. The first solve is always made."""
        calls, seconds = share * self._calls_to_search / rows, share * (self._allowance.deadline - time.perf_counter())
        if self._results and seconds <= 0:
            self.ended = Status.DEADLINE
            raise Spent
        if self._results and calls < self._fewest_calls:
            self.ended = Status.BUDGET
            return None
        budget = None if math.isinf(calls) else int(max(calls, min(self._fewest_calls, self._allowance.calls)))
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
        self._keep(result.outputs | result.x, codes_of(result), result.feasible)
        if stopped or result.outage:
            self.ended = Status.STOPPED
            raise Spent
        for status in {Status.BUDGET, Status.DEADLINE} & set(result.status):
            self.ended = status
        self._proven = bool(result.proven.all())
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

    def _keep(self, named: dict[str, Tensor], x: Tensor, feasible: Tensor) -> None:
        self._add(Points(self._values(named), x).among(on_host(feasible)))

    def _add(self, points: Points) -> None:
        values, x = np.vstack([self.values, points.values]), torch.cat([self.x, points.x], 1)
        values = leveled(values) if len(self._space.free) else values
        self.values, self.x = Points(values, x).among(undominated(values))

    def verified(self, chosen: Array | None) -> Result:
        """These of its designs, as the model and the user's own limits judge them; or the closest to being feasible."""
        if chosen is None or (affordable := self._calls_left / self._replications) < 1:
            return replace(self._results[0], **self._totals(self._results[0]))
        x = self.x[:, chosen]
        if x.shape[1] > affordable:
            x = x[:, np.linspace(0, x.shape[1] - 1, int(affordable)).round().astype(np.int64)]
        count, case = x.shape[1], self._case
        batch = Batch(case.parameters.expand(-1, count), x, case.seeds.expand(count))
        calls = self._calls_left if math.isinf(self._calls_left) else self._calls_left // count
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
        totals |= {name: sum(getattr(each, name) for each in results) for name in ("failures", "replays")}
        totals |= {
            name: next(filter(None, (getattr(each, name) for each in results)), None)
            for name in ("first_failure", "outage")
        }
        totals |= {name: getattr(results[0], name) for name in ("path", "obstacle")}
        status = np.where(result.status == Status.UNDEFINED, result.status, np.array([self.ended], dtype=object))
        return totals | {"status": status, "proven": torch.full_like(result.feasible, self._proven), "solver": "pareto"}
