"""Local search in the discrete variables. Each neighbor is judged with its continuous part re-optimized."""

import torch
from torch import Tensor

from nnopt.engine.loop import Steps
from nnopt.engine.search import Search
from nnopt.nlp.batch import COLD
from nnopt.problem.batches import take
from nnopt.problem.devices import PIECE
from nnopt.solvers.annealing.moves import Moves
from nnopt.solvers.local.descent import descend

RANDOM_NEIGHBORS = 96  # besides the unit steps, for changes that pay only together
# A cheap permutation gets about one for each pair of positions, but a step must not overrun a deadline by much.
MOST_NEIGHBORS, MOST_ELEMENTS = 4096, 2**20
PIECE_SHARE = 1 / 8  # that the neighbors in memory may fill


def climb(search: Search, active: Tensor) -> Steps[None]:
    """From the best design of each `active` instance, until no neighbor is better."""
    space, count = search.space, _random_neighbors(search)
    moves = Moves(space, rich=True, step=0.5, continuous=False)
    # Each unit step as the row that it changes, and by how much.
    rows, ones = space.whole.repeat(2), torch.ones_like(space.low[space.whole])
    signs = torch.cat([ones, -ones])
    room = max(1, int(PIECE_SHARE * PIECE[space.device.type]) // (space.size + len(space.free) ** 2))
    while len(active := active[search.budget.ask(active)]):
        before = search.incumbent.x.clone()
        for group in active.split(max(1, room // (len(rows) + count))):
            x = take(before, group)
            drawn = moves(x[:, None], count, search.random.among(group))[:, :, 0]
            for first in range(0, max(1, len(rows)), room):
                stepped = space.each_stepped(x, rows[first : first + room], signs[first : first + room])
                neighbors = stepped if first else torch.cat([stepped, drawn], 1)
                neighbors, owner = _novel(search, neighbors.flatten(1), group.repeat(neighbors.shape[1]), before)
                if len(owner):
                    yield from descend(search, neighbors, owner, COLD, rivals=False)
        moved = (search.incumbent.x != before)[space.stepped].any(0)[active]
        # Only some of a permutation's neighbors are tried, and beyond 2⁵³ a whole number has none.
        tried = active[~moved & (before[space.stepped].abs().amax(0) < 2**53)[active]]
        if not space.permutations:
            search.claims.note_climbs(tried, take(before, tried))
        active = active[moved]


def _random_neighbors(search: Search) -> int:
    space = search.space
    if search.costly:
        return len(space.stepped) - 1
    if space.permutations and not len(space.free):
        return min(MOST_NEIGHBORS, space.size**2, MOST_ELEMENTS // space.size)
    return RANDOM_NEIGHBORS


def _novel(search: Search, x: Tensor, owner: Tensor, centers: Tensor) -> tuple[Tensor, Tensor]:
    """Without the repeats, the designs beyond the bounds, and the design that they are neighbors of."""
    space = search.space
    kept = ((x >= space.low) & (x <= space.high)).all(0) & (x != take(centers, owner)).any(0)
    x, owner = x[:, kept], owner[kept]
    if space.permutations or not len(owner):  # repeats are rare there, and sorting long columns is slow
        return x, owner
    distinct = torch.cat([owner[None], x]).unique(dim=1)
    return distinct[1:], distinct[0].long()
