"""Descent in the continuous variables, by the best method that the model's derivatives allow."""

import torch
from torch import Tensor

from nnopt.engine.differences import FINE_STEP
from nnopt.engine.loop import Steps
from nnopt.engine.search import Search
from nnopt.nlp.batch import COLD, PREDICTED
from nnopt.problem.batches import finite, take
from nnopt.problem.ranking import UNDEFINED, Evaluation, is_feasible
from nnopt.solvers.local.mending import mend
from nnopt.solvers.local.newton import newton
from nnopt.solvers.local.pattern import pattern_search
from nnopt.solvers.local.trust_region import trust_region

# A finite-difference step that sees past a rough model's noise, as a share of the variable's range.
COARSE_STEP = 2e-3
# Beyond this many variables, pattern search has no chance where Newton's method has failed; fewer without a kink.
POLLED, SMOOTH_POLLED = 200, 8
DIAGONAL = 9  # designs
POLISHING = COLD / 100  # how far a best design is taken to be from its optimum


def descend(
    search: Search,
    x: Tensor,
    owner: Tensor,
    distance: float,
    rivals: bool,
    found: Evaluation | None = None,
    multipliers: Tensor | None = None,
    urgent: bool = True,
) -> Steps[Tensor]:
    """From designs `x` (D, n), about `distance` of the box from an optimum. Discrete variables stay put.

    Returns the keys of the local optima or least violations reached, or UNDEFINED. If an instance's starts are `rivals`
    for one answer, its stragglers are dropped. Passing what was `found` at `x` saves a model without derivatives that
    call, and the `multipliers` of like designs save one with derivatives a few iterations. Unless it is `urgent`, a
    start that cannot reach the limits is given up if most others have.
    """
    if not len(search.space.free):
        search.evaluate_codes(x, owner)
        yield None
        return torch.full_like(x[0], UNDEFINED)
    if search.facts.derivatives == 2:
        outcome = yield from newton(search, x, owner, distance, rivals, multipliers, urgent)
    else:
        outcome = yield from trust_region(search, x, owner, distance, FINE_STEP, found if search.reusable else None)
    key = outcome.key.where(outcome.converged, UNDEFINED)
    search.claims.note_descents(owner, key, outcome.multipliers, outcome.blocked)
    if distance == PREDICTED:
        reached = x.index_copy(0, search.space.free, outcome.x).where(outcome.converged, torch.nan)
        search.claims.note_tests(owner, reached, search.incumbent)
    if search.referee.near_zero:
        yield from mend(search, x.index_copy(0, search.space.free, outcome.x), owner, key)
    return outcome.key.where(outcome.blocked & ~is_feasible(outcome.key), key)


def correct(search: Search, x: Tensor, owner: Tensor, multipliers: Tensor) -> Steps[Tensor]:
    """A few Newton steps from designs that come with their multipliers. Returns which have reached no optimum."""
    key = yield from descend(search, x, owner, PREDICTED, rivals=False, multipliers=finite(multipliers))
    return ~is_feasible(key)


def polish(search: Search) -> Steps[None]:
    """Carries on from best designs at which descent failed: at a kink, a cliff or in noise."""
    best = search.incumbent

    def unsettled() -> Tensor:
        instances = (~search.claims.settled(best) & ~search.claims.hopeless(best)).nonzero()[:, 0]
        return instances[search.budget.ask(instances)]

    if not len(search.space.free) or search.claims.settled(best).all():
        return
    if search.facts.derivatives:
        yield from _try_diagonal(search, (~best.feasible).nonzero()[:, 0])
        # The best design may be one that descent only passed through, or a sample that it never saw.
        for distance in (POLISHING, COLD) if search.facts.smooth else (POLISHING,):
            if len(owner := unsettled()):
                yield from descend(search, take(best.x, owner), owner, distance, rivals=False)
    elif len(owner := unsettled()):
        yield from trust_region(search, take(best.x, owner), owner, COLD, COARSE_STEP)
    if search.facts.derivatives == 2 and len(search.space.free) > (SMOOTH_POLLED if search.facts.smooth else POLLED):
        return
    owner = unsettled()
    if search.facts.smooth:
        # Polls cannot follow an equality, and find no way to the limits that derivatives have missed.
        owner = owner[~best.defined[owner] | (best.feasible[owner] & ~search.limits.equality.any())]
    if len(owner):
        yield from pattern_search(search, owner)


def _try_diagonal(search: Search, owner: Tensor) -> Steps[None]:
    """Designs along the box's diagonal. With everything high or everything low, a design is often safe, if poor."""
    if len(owner):
        unit = torch.linspace(0, 1, DIAGONAL, dtype=torch.float64, device=owner.device).repeat_interleave(len(owner))
        x = take(search.incumbent.x, owner := owner.repeat(DIAGONAL))
        moved = search.space.from_unit(unit.expand_as(x).contiguous())
        search.evaluate_codes(x.where(search.space.discrete | search.space.open, moved), owner)
        yield None
