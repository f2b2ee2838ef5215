"""Where descents begin."""

from collections.abc import Callable

import torch
from torch import Tensor

from nnopt.engine.loop import Steps
from nnopt.engine.search import Search
from nnopt.engine.streams import Streams
from nnopt.problem.batches import take
from nnopt.problem.space import Space
from nnopt.solvers.annealing.chains import Chains
from nnopt.solvers.annealing.moves import Moves

# A greedy walk has this many steps of this many proposals, within a share of the budget. A shorter one is not made.
WALK, PROPOSALS, WALK_SHARE, SHORTEST_WALK = 40, 16, 1 / 4, 4
WALK_FOOTPRINT = 2000  # beyond which a walk costs more than the descents that it prepares
RUGGED_FROM = 2  # rounds: two that disagree are the sign of a rugged landscape


def stratified(uniform: Callable[[int, int], Tensor], size: int, count: int) -> Tensor:
    """Points of the unit box (size, count, …), one in each of `count` slices of every axis."""
    return (uniform(size, count).argsort(1) + uniform(size, count)) / count


def latin_hypercube(space: Space, count: int, turn: int, random: Streams) -> Tensor:
    """(D, count, N). Every other point samples a wide range by its logarithm, and a vast one as if it were open."""
    unit = stratified(random.uniform, space.size, count)
    x = space.from_unit(unit.flatten(1)).view(space.size, count, -1)
    if space.any_wide:
        even = torch.addcmul(space.low[..., None], unit, space.span[..., None]).minimum(space.high[..., None])
        x[:, turn % 2 :: 2] = torch.where(space.wide[..., None], even, x)[:, turn % 2 :: 2]
    if space.any_vast:
        x[:, turn % 2 :: 2] = (
            space.near_nominal(unit.flatten(1))
            .view_as(x)[:, turn % 2 :: 2]
            .where(space.vast[..., None], x[:, turn % 2 :: 2])
        )
    return x


def low_discrepancy(space: Space, offset: Tensor, turn: int) -> Tensor:
    """(D, N): a point of Roberts's sequence, offset + turn · φ^−i mod 1 for φ^(D+1) = φ + 1, which fills a box."""
    root = 2.0
    for _ in range(20):
        root = (1 + root) ** (1 / (space.size + 1))
    strides = root ** -torch.arange(1, space.size + 1, dtype=torch.float64, device=space.device)[:, None]
    return space.from_unit((offset + turn * strides) % 1)


def is_cheap(search: Search) -> bool:
    """Whether thousands of plain evaluations cost no more than a round of descents."""
    return not search.costly and search.facts.footprint < WALK_FOOTPRINT


def hop(search: Search, fresh: Tensor, active: Tensor, turn: int, random: Streams) -> Steps[Tensor]:
    """Starts (D, K, N) in basins next to the best one, as in basin hopping (Wales and Doye, 1997).

    Each is the best design with a variable or two changed. Half take those from `fresh`, and in the others one variable
    takes another's place in its range. A greedy random walk may then pick out the deeper basins.
    """
    space, count = search.space, fresh.shape[1]
    lots = random.uniform(space.size, count)
    best = take(search.incumbent.x, active)
    x = torch.where(lots > lots.amin(0) + 1 / space.size, best[:, None], fresh)
    # Like variables, such as a truss's members, tend to have like good values.
    unit = space.to_unit(best)[:, None].repeat(1, count // 2, 1)
    taker, giver = lots[:, : count // 2].topk(2, 0).indices
    unit.scatter_(0, taker[None], unit.gather(0, giver[None]))
    x[:, : count // 2] = space.from_unit(unit.flatten(1)).view_as(unit)
    for rows in space.permutations:
        x[rows] = fresh[rows]
    steps = int(min(WALK, WALK_SHARE * search.remaining / (PROPOSALS * count)))
    if turn < RUGGED_FROM or not is_cheap(search) or steps < SHORTEST_WALK:
        return x
    chains = Chains(search, x, Moves(space, rich=True, step=0.5), random, eager=True, active=active)
    for _ in range(steps):
        chains.advance(x.new_zeros(1), PROPOSALS)
        yield None
    return chains.x
