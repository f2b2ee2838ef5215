"""Grafts parts of other good orders onto the best one, after Nagata's edge assembly (1997) but with no distances.

Taken as closed tours, two orders differ by loops whose links come from each in turn. Trading a loop's links leaves
every element with two, and often one whole tour. Element v has two ends, 2v and 2v + 1, and a tour is a table that
gives each end the end at the other side of its link.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from nnopt.engine.search import Search
from nnopt.engine.streams import Streams

ROUNDS = 12
FEWEST_TRADED = 0.03  # a child trades a share of the loops that is log-uniform from this to 1


def cross(search: Search, donors: Tensor, designs: int) -> Iterator[None]:
    """From `donors` (n, C, N), in steps that cost about as much as `designs` moves. The search keeps what is better."""
    count = designs // (2 * donors.shape[1])
    for _ in range(ROUNDS):
        if not count or search.budget.late or search.remaining <= 0:
            return
        best = search.incumbent.x[:, None].expand_as(donors)
        search.evaluate_codes(graft(best.long(), donors.long(), count, search.random).flatten(1).to(donors.dtype))
        yield


def graft(order: Tensor, donor: Tensor, count: int, random: Streams) -> Tensor:
    """(n, count, C, N): `order` with a random share of the loops traded, or as it is where that would split it."""
    size, chains, _ = order.shape
    own, plain = _links(2 * order), _links(2 * donor)
    # Each of the donor's ends stands for one of the order's own. A link that both have must stand for itself.
    beside, theirs = (links.unflatten(0, (size, 2)) // 2 for links in (own, plain))
    matched, crossed = (beside == theirs).any(1), (beside == theirs.flip(1)).any(1)
    flipped = ((random.uniform(size, chains) < 0.5) | crossed) & ~matched
    other = _links(2 * donor + flipped.gather(0, donor))
    # A loop is named by its lowest end. Each round looks twice as far along it.
    ends = torch.arange(2 * size, device=order.device)[:, None, None]
    loop, ahead = own.minimum(ends), other.gather(0, own)
    for _ in range(size.bit_length()):
        loop, ahead = loop.minimum(loop.gather(0, ahead)), ahead.gather(0, ahead)
    lots = random.uniform(2 * size, count, chains).gather(0, loop[:, None].expand(-1, count, -1, -1))
    traded = lots < FEWEST_TRADED ** random.uniform(count, chains)
    ahead = torch.where(traded, other[:, None], own[:, None]) ^ 1
    walk = 2 * order[:1, None].expand(-1, count, -1, -1)
    while len(walk) < size:
        walk, ahead = torch.cat([walk, ahead.gather(0, walk)]), ahead.gather(0, ahead)
    children = walk[:size] // 2
    return torch.where((children[1:] == children[0]).any(0), order[:, None], children)


def _links(leaving: Tensor) -> Tensor:
    """The table (2n, C, N) of a tour that leaves its elements by these ends, in this order."""
    arriving = leaving.roll(-1, 0) ^ 1
    ends = torch.cat([leaving, arriving])
    return torch.empty_like(ends).scatter_(0, ends, torch.cat([arriving, leaving]))
