"""The rows of a batch try their neighbors' designs. Like parameters have like optima, and one row may have found a
basin that the next has missed.

Rows with different seeds are independent runs, and never share.
"""

import torch
from torch import Tensor

from nnopt.engine.loop import Steps
from nnopt.engine.search import Search
from nnopt.nlp.batch import COLD
from nnopt.problem.batches import place_in_group, take
from nnopt.solvers.local.descent import descend

NEIGHBORS = 3
SCREENED = 32
TRIED = (1, 3)  # of those, in the only passes in which a row without an optimum borrows
PASSES = 32  # a better design spreads by a few rows in each
DISTANCE = COLD / 10  # that a neighbor's design is taken to be from the optimum
SAME_BASIN = 0.02  # of the box
DISTANCES, FEWEST_LENDERS = 2**22, 256  # beyond this many pairs of rows, only a sample of them lends


def can_borrow(search: Search) -> bool:
    if search.instances == 1 or search.costly or not len(search.parameters) or not len(search.space.free):
        return False
    return bool((search.seeds[1:] == search.seeds[:-1]).any())


def borrow(search: Search, everyone: bool) -> Steps[None]:
    """Rows that have reached no optimum borrow, or else `everyone` does."""
    best, claims = search.incumbent, search.claims
    settled = fresh = claims.settled(best)  # fresh are the rows whose designs have not been lent yet
    for turn in range(PASSES if everyone else len(TRIED)):
        if not settled.any() or (settled.all() and not everyone):
            return
        lenders = settled.nonzero()[:, 0]
        pairs = [_for_settled(search, lenders, fresh)] if everyone else []
        if turn < len(TRIED):
            pairs.append(_for_unsettled(search, (~settled).nonzero()[:, 0], lenders, TRIED[turn]))
        (owner, lender), before = torch.cat(pairs, 1), best.key.clone()
        if not len(owner):
            return
        x, multipliers = take(best.x, lender), take(claims.multipliers, lender)
        yield from descend(search, x, owner, DISTANCE, rivals=False, multipliers=multipliers, urgent=False)
        was_settled, settled = settled, claims.settled(best)
        fresh = settled & (~was_settled | ~search.alike(best.key, before))


def _for_settled(search: Search, settled: Tensor, fresh: Tensor) -> Tensor:
    """Pairs (2, n) of a borrower and a lender: the nearest, if their designs lie in another basin."""
    pairs, unit = _nearest(search, settled, settled, NEIGHBORS), search.space.to_unit(search.incumbent.x)
    elsewhere = (take(unit, pairs[0]) - take(unit, pairs[1])).abs().amax(0) > SAME_BASIN
    return pairs[:, elsewhere & fresh[pairs[1]]]


def _for_unsettled(search: Search, borrowers: Tensor, lenders: Tensor, count: int) -> Tensor:
    """Such a row is likely to be near the edge of what is feasible. So it takes the best of many designs."""
    pairs = _nearest(search, borrowers, lenders, SCREENED) if len(borrowers) else borrowers.new_empty(2, 0)
    if not pairs.numel():
        return pairs
    found = search.evaluate_codes(take(search.incumbent.x, pairs[1]), pairs[0])
    order = found.key.argsort(stable=True)
    return pairs[:, order[(place_in_group(pairs[0, order]) < count) & found.defined[order]]]


def _nearest(search: Search, borrowers: Tensor, lenders: Tensor, count: int) -> Tensor:
    """Pairs of a borrower and one of its nearest lenders, with each parameter measured by its range in the batch."""
    low, high = search.parameters.aminmax(dim=1, keepdim=True)
    places = ((search.parameters - low) / (high - low).clamp(min=1e-300)).T
    lenders = lenders[:: 1 + len(lenders) // max(FEWEST_LENDERS, DISTANCES // len(borrowers))]
    distances = torch.cdist(places[borrowers], places[lenders])
    barred = (borrowers[:, None] == lenders) | (search.seeds[borrowers, None] != search.seeds[lenders])
    distances, nearest = distances.masked_fill_(barred, torch.inf).topk(min(count, len(lenders)), 1, largest=False)
    allowed = distances.isfinite()
    return torch.stack([borrowers[:, None].expand_as(nearest)[allowed], lenders[nearest[allowed]]])
