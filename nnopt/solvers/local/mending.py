"""The last digits of an optimum, where a limit near zero needs them.

A descent meets such a limit on the box's scale, and the verdict is on the design's, which can be far finer.
Gauss–Newton steps close the gap. They are the least *relative* changes, dx = −X (J X)⁺ g with X = diag|x|, so each
limit is met as closely as its own terms allow.
"""

import torch
from torch import Tensor

from nnopt.engine.loop import Steps
from nnopt.engine.search import Search
from nnopt.problem.batches import finite, take
from nnopt.problem.ranking import is_feasible

STEPS = 3
LARGEST = 2**18  # elements of the Jacobian, beyond which its pseudoinverse costs more than a descent
# A variable within this share of its reach from 0 may be meant to be 0, which no relative change can make it.
VANISHING = 1e-6
INWARD = 1e-14  # of an inequality's terms
JUST_MET = 1e-9  # the same
DEPENDENT = 1e-10  # the singular value below which limits repeat one another


def mend(search: Search, x: Tensor, owner: Tensor, key: Tensor) -> Steps[None]:
    """For designs (D, n) at which descents converged with these keys, where the search kept nothing as good."""
    space = search.space
    if len(space.free) * search.limits.count > LARGEST:
        return

    def lost() -> Tensor:
        best = search.incumbent.key[owner]
        lowest = search.incumbent.key.scatter_reduce(0, owner, key, "amin")[owner]
        return is_feasible(key) & (best > key) & ~search.alike(best, key) & search.alike(lowest, key)

    snapped = x.where(space.discrete | (x.abs() > VANISHING * space.reach(x)), 0).clamp(space.low, space.high)
    for designs in [snapped] if torch.equal(snapped, x) else [snapped, x.clone()]:
        for _ in range(STEPS):
            if not len(at := lost().nonzero()[:, 0]):
                return
            designs[:, at] = _step(search, take(designs, at), owner[at])
            search.evaluate_codes(take(designs, at), owner[at])
            yield None


def _step(search: Search, x: Tensor, owner: Tensor) -> Tensor:
    space, equality = search.space, search.limits.equality
    found, jacobian = search.linearize(x, owner)
    sizes = (x.abs() * ((x > space.low) & (x < space.high)))[space.free]
    rows = finite(jacobian[1:]) * sizes
    terms = rows.abs().sum(1).clamp(min=1e-300)
    misses = (found.residuals.nan_to_num(nan=0.0) / terms + INWARD * ~equality).clamp(-1, 1)
    # An inequality that is only just met is held where it is, lest the step break it.
    held = equality | (misses > -JUST_MET)
    inverse = torch.linalg.pinv((rows / terms[:, None] * held[:, None]).permute(2, 0, 1), rtol=DEPENDENT)
    step = (inverse @ misses.where(equality, misses.relu()).T[..., None])[..., 0].T
    return x.index_add(0, space.free, -sizes * step).clamp(space.low, space.high)
