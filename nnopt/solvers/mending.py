"""The last digits of an optimum, where a limit near zero needs them.

A descent meets such a limit on the box's scale, and the verdict is on the design's, which can be far finer.
Gauss–Newton steps close the gap. They are the least *relative* changes, dx = −X (J X)⁺ g with X = diag|x|, so each
limit is met as closely as its own terms allow.
"""

import torch
from torch import Tensor

from nnopt.problem.batches import take
from nnopt.problem.gate import Gate
from nnopt.problem.limits import FEASIBLE_BELOW
from nnopt.problem.slopes import linearize
from nnopt.solvers.loop import Step, Steps

STEPS = 3
# A variable within this share of its reach from 0 may be meant to be 0, which no relative change can make it.
VANISHING = 1e-6
INWARD = 1e-14  # of an inequality's terms


def mend(gate: Gate, x: Tensor, owner: Tensor, rank: Tensor) -> Steps[None]:
    """For designs (D, n) at which descents converged with these ranks, where the gate kept nothing as good."""
    space = gate.space

    def lost() -> Tensor:
        best = gate.best_rank[owner]
        lowest = gate.best_rank.scatter_reduce(0, owner, rank, "amin")[owner]
        return (rank < FEASIBLE_BELOW) & (best > rank) & ~gate.alike(best, rank) & gate.alike(lowest, rank)

    snapped = x.where(space.discrete | (x.abs() > VANISHING * space.reach(x)), 0).clamp(space.low, space.high)
    for designs in (snapped, x.clone())[torch.equal(snapped, x) :]:
        for _ in range(STEPS):
            if not len(at := lost().nonzero()[:, 0]):
                return
            designs[:, at] = _step(gate, take(designs, at), owner[at])
            yield Step(gate.evaluate(take(designs, at), owner[at]))


def _step(gate: Gate, x: Tensor, owner: Tensor) -> Tensor:
    space, equality = gate.space, gate.limits.equality
    found, jacobian = linearize(gate, x, owner)
    sizes = (x.abs() * ((x > space.low) & (x < space.high)))[space.free]
    rows = jacobian[1:].nan_to_num(0, 0, 0) * sizes
    terms = rows.abs().sum(1).clamp(min=1e-300)
    misses = (found.residuals.nan_to_num(0) / terms + INWARD * ~equality).clamp(-1, 1)
    # An inequality that is only just met is held where it is, lest the step break it.
    held = equality | (misses > -1e-9)
    inverse = torch.linalg.pinv((rows / terms[:, None] * held[:, None]).permute(2, 0, 1), rtol=1e-10)
    step = (inverse @ misses.where(equality, misses.relu()).T[..., None])[..., 0].T
    return x.index_add(0, space.free, -sizes * step).clamp(space.low, space.high)
