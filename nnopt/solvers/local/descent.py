"""Descent in the continuous variables, by the best method that the model's derivatives allow."""

import torch
from torch import Tensor

from nnopt.engine.differences import FINE_STEP
from nnopt.engine.loop import Steps
from nnopt.engine.search import Search
from nnopt.nlp.program import COLD, Expansion, Outcome, Structure
from nnopt.nlp.restoration import minimize_or_restore
from nnopt.problem.batches import take
from nnopt.problem.ranking import UNDEFINED, Evaluation, is_feasible
from nnopt.solvers.local.mending import mend
from nnopt.solvers.local.pattern import pattern_search
from nnopt.solvers.local.trust_region import trust_region

# A finite-difference step that sees past a rough model's noise, as a share of the variable's range.
COARSE_STEP = 2e-3
POLISHING = COLD / 100  # how far a best design is taken to be from its optimum
# Once this share of an instance's rival starts have converged, the rest go on only while they lead.
QUORUM = 0.5
# Starts that cannot reach the limits are restored only while more than this share of that quorum is lacking.
RESTORE_WHILE = 0.8


def descend(
    search: Search, x: Tensor, owner: Tensor, distance: float, rivals: bool, found: Evaluation | None = None
) -> Steps[Tensor]:
    """From designs `x` (D, n), about `distance` of the box from an optimum. Discrete variables stay put.

    Returns the keys of the local optima reached, or UNDEFINED. If an instance's starts are `rivals` for one answer,
    its stragglers are dropped. Passing what was `found` at `x` saves a model without derivatives that call.
    """
    if not len(search.space.free):
        search.evaluate_codes(x, owner)
        yield None
        return torch.full_like(x[0], UNDEFINED)
    if search.facts.derivatives == 2:
        outcome = yield from _newton(search, x, owner, distance, rivals)
    else:
        outcome = yield from trust_region(search, x, owner, distance, FINE_STEP, found if search.reusable else None)
    key = outcome.key.where(outcome.converged, UNDEFINED)
    search.claims.note_descents(owner, key, outcome.multipliers, outcome.blocked)
    if search.referee.near_zero:
        yield from mend(search, x.index_copy(0, search.space.free, outcome.x), owner, key)
    return key


def _newton(search: Search, x: Tensor, owner: Tensor, distance: float, rivals: bool) -> Steps[Outcome]:
    """The seam to the interior-point method: the designs as a batch of programs in the free variables."""
    space, limits, free = search.space, search.limits, search.space.free
    structure = Structure(
        low=space.low[free],
        high=space.high[free],
        equalities=limits.equalities,
        nonlinear=limits.nonlinear,
        spread=limits.spread,
        tolerance=limits.tolerance,
        slopes=search.facts.slopes,
        linear_equalities=limits.linear_equalities,
        least=None if space.least is None else space.least[free],
    )

    def whole(moved: Tensor, programs: Tensor) -> Tensor:
        return moved if len(free) == space.size else take(x, programs).index_copy_(0, free, moved)

    def expand(moved: Tensor, programs: Tensor, weights: Tensor | None) -> Expansion:
        return search.expand(whole(moved, programs), owner.gather(0, programs), weights)

    # On curved equalities, how soon a start converges says too little about where the others are going.
    if rivals and len(owner) > search.instances and not limits.equalities:
        race = _Race(owner, search.instances)
        outcome = yield from minimize_or_restore(structure, expand, x[free], distance, race.cull, race.worth_restoring)
    else:
        outcome = yield from minimize_or_restore(structure, expand, x[free], distance)
    # A descent that stalled has not had its discrete variables' terms measured, which may make it feasible.
    unmeasured = is_feasible(outcome.key) & (search.referee.near_zero and space.any_discrete)
    if not len(at := (outcome.converged | outcome.blocked | unmeasured).nonzero()[:, 0]):
        return outcome
    landed = search.evaluate_codes(whole(take(outcome.x, at), at), owner[at])
    key = outcome.key.index_copy(0, at, landed.key.minimum(outcome.key[at]))
    return outcome._replace(key=key, converged=outcome.converged & is_feasible(key))


class _Race:
    """Between the starts of each instance."""

    def __init__(self, owner: Tensor, instances: int) -> None:
        self._owner, self._quorum = owner, QUORUM * owner.bincount(minlength=instances)
        self._lacking = self._quorum.clone()
        self._best = torch.full_like(self._quorum, UNDEFINED, dtype=torch.float64)

    def cull(self, running: Tensor, key: Tensor, converged: Tensor, converged_key: Tensor) -> Tensor:
        winners, runners = self._owner[converged], self._owner[running]
        self._lacking.sub_(winners.bincount(minlength=len(self._lacking)))
        self._best.scatter_reduce_(0, winners, converged_key, "amin")
        return (self._lacking[runners] > 0) | (key < self._best[runners])

    def worth_restoring(self) -> Tensor:
        return (self._lacking > RESTORE_WHILE * self._quorum)[self._owner]


def polish(search: Search) -> Steps[None]:
    """Carries on from best designs at which descent failed: at a kink, a cliff or in noise."""
    best = search.incumbent

    def unsettled() -> Tensor:
        instances = (~search.claims.settled(best) & ~search.claims.hopeless(best)).nonzero()[:, 0]
        return instances[search.budget.ask(instances)]

    if not len(search.space.free) or not len(owner := unsettled()):
        return
    if search.facts.derivatives:
        # The best design may be one that descent only passed through, or a sample that it never saw.
        yield from descend(search, take(best.x, owner), owner, POLISHING, rivals=False)
    else:
        yield from trust_region(search, take(best.x, owner), owner, COLD, COARSE_STEP)
    if len(owner := unsettled()):
        yield from pattern_search(search, owner)
