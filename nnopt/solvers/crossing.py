"""Grafts parts of other good orders onto the best one, after Nagata's edge assembly (1997) but with no distances.

Taken as closed tours, two orders differ by loops whose links come from each in turn. Trading a loop's links leaves
every element with two, and often one whole tour. Element v has two ends, 2v and 2v + 1, and a tour is a table that
gives each end the end at the other side of its link.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from nnopt.problem.gate import Gate
from nnopt.problem.limits import Evaluation
from nnopt.solvers.streams import Streams

ROUNDS = 12


def cross(gate: Gate, donors: Tensor, designs: int, random: Streams) -> Iterator[Evaluation]:
    """From `donors` (n, C, N), in steps that cost about as much as `designs` moves. The gate keeps any improvement."""
    count = designs // (2 * donors.shape[1])
    for _ in range(ROUNDS):
        if not count or gate.late or gate.remaining <= 0:
            return
        best = gate.best_x[:, None].expand_as(donors)
        children = graft(best.long(), donors.long(), count, random)
        yield gate.evaluate(children.flatten(1).to(donors.dtype))


def graft(order: Tensor, donor: Tensor, count: int, random: Streams) -> Tensor:
    """(n, count, C, N): `order` with a random share of the loops traded, or as it is where that would split it."""
    size, chains, _ = order.shape
    own, plain = _links(2 * order), _links(2 * donor)
    # Each of the donor's ends stands for one of the order's own. A link that both have must stand for itself.
    beside, theirs = (links.unflatten(0, (size, 2)) // 2 for links in (own, plain))
    flipped = ((random.uniform(size, chains) < 0.5) | (beside == theirs.flip(1)).any(1)) > (beside == theirs).any(1)
    other = _links(2 * donor + flipped.gather(0, donor))
    # A loop is named by its lowest end. Each round looks twice as far along it.
    ends = torch.arange(2 * size, device=order.device)[:, None, None]
    loop, ahead = own.minimum(ends), other.gather(0, own)
    for _ in range(size.bit_length()):
        loop, ahead = loop.minimum(loop.gather(0, ahead)), ahead.gather(0, ahead)
    lots = random.uniform(2 * size, count, chains).gather(0, loop[:, None].expand(-1, count, -1, -1))
    traded = lots < 0.03 ** random.uniform(count, chains)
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
