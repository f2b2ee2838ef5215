"""Descent by the interior-point method, for models with second derivatives. The model has the last word on its ends."""

from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from nnopt.engine.loop import Steps
from nnopt.engine.programs import pose
from nnopt.engine.search import Search
from nnopt.model.interface import Compiled
from nnopt.nlp.batch import COLD, PREDICTED, Iterations, Outcome, Programs, minimize
from nnopt.problem.batches import on_host, take
from nnopt.problem.checks import Array
from nnopt.problem.ranking import SAME_OPTIMUM, UNDEFINED, is_feasible, key_of
from nnopt.solvers.local.trust_region import Reached

# Once this share of an instance's rival starts have converged, the rest go on only while they lead.
QUORUM = 0.5
# Starts that cannot reach the limits are restored only while more than this share of that quorum is lacking.
RESTORE_WHILE = 0.8


def newton(
    search: Search,
    x: Tensor,
    owner: Tensor,
    distance: float,
    rivals: bool,
    multipliers: Tensor | None = None,
    urgent: bool = True,
) -> Steps[Reached]:
    """From designs (D, n), and from the `multipliers` of designs like them, if those are known."""
    programs, start, compiled = pose(search, x, owner)
    shape = len(programs.structure.equality), len(owner)
    if multipliers is None or multipliers.shape != shape:
        multipliers = torch.zeros(shape, dtype=torch.float64, device="cpu")
    outcome = Outcome(start.copy(), on_host(multipliers).copy())
    race = _Race(on_host(owner), outcome) if rivals and len(owner) > search.instances else None
    # On curved equalities, how soon a start converges says too little about where the others are going. And with a
    # compiled copy, a straggler costs little.
    going_on = race.going_on if race and not compiled and not search.limits.equalities else None

    def worth_restoring() -> Array:
        if not urgent and outcome.converged.mean() > 0.5:
            return np.zeros_like(outcome.converged)
        return race.worth_restoring() if race else np.ones_like(outcome.converged)

    ends = _Ends(search, x, owner, outcome)
    yield from ends.follow(minimize(programs, outcome, distance, going_on, worth_restoring), programs)
    key = ends.keys(seen=compiled is None)
    if compiled and not ends.agrees(compiled):
        search.model.distrust()
        search.referee.refresh(search.budget)
        return (yield from newton(search, x, owner, distance, rivals))
    if compiled and compiled.copy.stepped and distance != PREDICTED:
        yield from _within_pieces(search, x, owner, outcome, exploring=race is not None)
    fields = outcome.best[: len(search.space.free)], outcome.multipliers, key, outcome.converged, outcome.blocked
    reached = Reached(*(torch.from_numpy(field).to(x.device) for field in fields))
    return reached._replace(converged=reached.converged & is_feasible(reached.key))


def _within_pieces(search: Search, x: Tensor, owner: Tensor, outcome: Outcome, exploring: bool) -> Steps[None]:
    """Descents that keep to one side of each of the model's steps, and so make no claim.

    They go on from those that have stalled, perhaps at a step. If `exploring`, they also begin at the starts `x`.
    """
    free = search.space.free
    at = torch.from_numpy(np.flatnonzero(~outcome.converged & ~outcome.blocked & (outcome.violation < np.inf)))
    stalled = take(x, at).index_copy_(0, free, torch.from_numpy(outcome.x[: len(free)])[:, at])
    x, owner = (torch.cat([stalled, x], 1), torch.cat([owner[at], owner])) if exploring else (stalled, owner[at])
    if not len(owner):
        return
    programs, start, _ = pose(search, x, owner, held=True)
    held = Outcome(start.copy(), np.zeros((len(programs.structure.equality), len(owner))))
    ends = _Ends(search, x, owner, held)
    none = np.zeros_like(held.converged)  # is worth restoring, since many a piece has no feasible design
    yield from ends.follow(minimize(programs, held, COLD / 3, worth_restoring=lambda: none), programs)
    ends.keys(seen=programs.feed is not None)


class _Ends:
    """Has the model itself evaluate the best points that descents reach on its copy."""

    def __init__(self, search: Search, x: Tensor, owner: Tensor, outcome: Outcome) -> None:
        self._search, self._x, self._owner, self._outcome = search, x, owner, outcome
        # Of the points that it has evaluated: the copy's violation and objective, and the model's key and values.
        self._claimed, self._keys = np.full((2, len(owner)), np.inf), np.full(len(owner), UNDEFINED)
        self._values = np.empty((search.limits.size, len(owner)))

    def _designs(self, at: Array) -> tuple[Tensor, Tensor]:
        free, x, owner, points = self._search.space.free, self._x, self._owner, self._outcome.best
        if len(at) < len(owner):
            chosen = torch.from_numpy(at).to(x.device)
            points, x, owner = points[:, at], take(x, chosen), owner[chosen]
        moved = torch.from_numpy(points[: len(free)]).to(x.device)
        return moved if len(free) == len(x) else x.index_copy(0, free, moved), owner

    def follow(self, iterations: Iterations, programs: Programs) -> Steps[None]:
        """What has been reached is kept, however they end."""
        try:
            with closing(iterations):
                for metrics in iterations:
                    if programs.stepwise:
                        self._keep_progress()
                    yield metrics
        except GeneratorExit, KeyboardInterrupt:
            if programs.feed is None:
                self._keep_progress()
            raise

    def _keep_progress(self) -> None:
        claimed = np.array([self._outcome.violation, self._outcome.objective])
        if len(at := (claimed != self._claimed).any(0).nonzero()[0]):
            self._claimed, found = claimed, self._search.referee.confirm(*self._designs(at))
            self._keys[at], self._values[:, at] = found.key.numpy(), found.values.numpy()

    def keys(self, seen: bool) -> Array:
        """Of the best points, which the model has `seen` already if it has no copy."""
        search, outcome = self._search, self._outcome
        if not seen:
            self._keep_progress()
            return self._keys
        # Derivatives leave out the terms of discrete variables, which may make a design feasible.
        if search.referee.near_zero and search.space.any_discrete and len(at := (outcome.violation == 0).nonzero()[0]):
            search.evaluate_codes(*self._designs(at))
        return np.where(outcome.violation == 0, key_of(torch.from_numpy(outcome.objective)).numpy(), UNDEFINED)

    def agrees(self, compiled: Compiled) -> bool:
        """Whether the copy is right at every optimum."""
        if not len(at := self._outcome.converged.nonzero()[0]):
            return True
        elements, free = compiled.elements[:, at], compiled.posed.free
        elements[free] = self._outcome.best[: len(free), at]
        return bool(compiled.copy.agrees(elements, self._values[:, at], self._search.limits.typical.numpy()).all())


class _Race:
    """Between the starts of each instance."""

    def __init__(self, owner: Array, outcome: Outcome) -> None:
        self._owner, self._outcome, self._quorum = owner, outcome, QUORUM * np.bincount(owner)

    def _lacking(self) -> Array:
        return self._quorum - np.bincount(self._owner, self._outcome.converged)

    def going_on(self, running: Array) -> Array:
        outcome, runners, best = self._outcome, self._owner[running], np.full(len(self._quorum), np.inf)
        np.minimum.at(best, self._owner[outcome.converged], outcome.objective[outcome.converged])
        objective = outcome.objective[running]
        leading = (outcome.violation[running] == 0) & (objective + SAME_OPTIMUM * abs(objective) < best[runners])
        return (self._lacking()[runners] > 0) | leading  # type: ignore[no-any-return]

    def worth_restoring(self) -> Array:
        return (self._lacking() > RESTORE_WHILE * self._quorum)[self._owner]  # type: ignore[no-any-return]
