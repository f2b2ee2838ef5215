"""The rows of a batch try their neighbors' designs. Like parameters have like optima, and one row may have found a
basin that the next has missed.

Rows with different seeds are independent runs, and never share.
"""

import torch
from torch import Tensor

from nnopt.engine.loop import Steps
from nnopt.engine.search import Search
from nnopt.nlp.batch import COLD
from nnopt.problem.batches import take
from nnopt.solvers.local.descent import descend

NEIGHBORS = 3
PASSES = 32  # a better design spreads by a few rows in each
DISTANCE = COLD / 10  # that a neighbor's design is taken to be from the optimum
SAME_BASIN = 0.02  # of the box
DISTANCES, FEWEST_LENDERS = 2**22, 256  # beyond this many pairs of rows, only a sample of them lends


def borrow(search: Search, everyone: bool) -> Steps[None]:
    """Rows that have reached no optimum borrow, or else `everyone` does."""
    if search.instances == 1 or not len(search.parameters) or search.costly:
        return
    best, claims, space = search.incumbent, search.claims, search.space
    fresh = claims.settled(best)  # the rows whose designs have not been lent yet
    for _ in range(PASSES):
        settled = claims.settled(best)
        borrowers = (~settled | everyone).nonzero()[:, 0]
        if not len(borrowers) or not fresh.any():
            return
        owner, lender = _nearest(search, borrowers, settled.nonzero()[:, 0])
        unit = space.to_unit(best.x)
        elsewhere = (take(unit, lender) - take(unit, owner)).abs().amax(0) > SAME_BASIN
        wanted = fresh[lender] & (elsewhere | ~settled[owner])
        owner, lender, before = owner[wanted], lender[wanted], best.key.clone()
        if not len(owner):
            return
        yield from descend(
            search, take(best.x, lender), owner, DISTANCE, False, multipliers=take(claims.multipliers, lender)
        )
        fresh = claims.settled(best) & (best.key < before) & ~search.alike(best.key, before)


def _nearest(search: Search, borrowers: Tensor, lenders: Tensor) -> tuple[Tensor, Tensor]:
    """Pairs of a borrower and one of its nearest lenders, with each parameter measured by its range in the batch."""
    low, high = search.parameters.aminmax(dim=1, keepdim=True)
    places = ((search.parameters - low) / (high - low).clamp(min=1e-300)).T
    lenders = lenders[:: 1 + len(lenders) // max(FEWEST_LENDERS, DISTANCES // len(borrowers))]
    distances = torch.cdist(places[borrowers], places[lenders])
    barred = (borrowers[:, None] == lenders) | (search.seeds[borrowers, None] != search.seeds[lenders])
    distances, nearest = distances.masked_fill_(barred, torch.inf).topk(min(NEIGHBORS, len(lenders)), 1, largest=False)
    allowed = distances.isfinite()
    return borrowers[:, None].expand_as(nearest)[allowed], lenders[nearest[allowed]]
