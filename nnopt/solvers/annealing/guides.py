"""What a chain learns about which moves are worth proposing. Each chain learns for itself: (C, N) are the last axes."""

import math

import torch
from torch import Tensor

from nnopt.engine.streams import Streams

PARTNERS = 12  # remembered for each element
FADING = 0.995  # of a partner's count, at each look
LOTS = 256  # the resolution of the shares in a mix
WINDOW = 50_000  # proposals, over which the record of a kind of move fades
BENEFIT = 0.1  # successes credited in advance, so that no kind of move dies out


class Partners:
    """For each element of an order, those that have most often stood beside it."""

    def __init__(self, size: int, chains: int, random: Streams) -> None:
        self.size, self.partners = size, random.below(size, size, PARTNERS, chains)
        self.counts = torch.zeros_like(self.partners, dtype=torch.float32)

    def look(self, order: Tensor, positions: Tensor, random: Streams) -> Tensor:
        """Counts the pairs in these orders, and gives each element's PARTNERS targets (n·PARTNERS, C, N)."""
        size, chains, partners, slots = self.size, order.shape[1], self.partners, []
        self.counts *= FADING
        for side in (1, -1):
            beside = order.roll(side, 0).gather(0, positions)[:, None]
            known = partners == beside
            # A new partner takes the place of the rarest.
            slots.append(self.counts.masked_fill(known, -1).min(1, keepdim=True).indices)
            self.counts.scatter_(1, slots[-1], (self.counts * known).gather(1, slots[-1]) + 1)
            partners.scatter_(1, slots[-1], beside)
        # The two present partners are no targets. A partner's partner and a stranger stand in for them.
        through, slot = random.below(PARTNERS, 2, size, 1, chains)
        indirect = partners.flatten(0, 1).gather(0, slot.add(partners.gather(1, through), alpha=PARTNERS)[:, 0])
        # One after the other, since the two may have one slot, and a GPU writes in any order.
        targets = partners.scatter(1, slots[0], indirect[:, None])
        return targets.scatter_(1, slots[1], random.below(size, size, 1, chains)).flatten(0, 1)


class Mix:
    """Shares out proposals among kinds of move, in proportion to how often each has led downhill."""

    def __init__(self, kinds: int, like: Tensor) -> None:
        self.tried, self.won = like.new_zeros(2, kinds, *like.shape)
        self.marks = (torch.arange(LOTS, device=like.device) + 0.5).div(LOTS).repeat(*like.shape, 1)

    def lots(self, kind: Tensor, downhill: Tensor) -> Tensor:
        """Records these moves (K, C, N), and gives LOTS kinds (LOTS, C, N) to draw from evenly."""
        fading, won = math.exp(-len(kind) / WINDOW), downhill.to(self.won.dtype)
        self.tried.mul_(fading).scatter_add_(0, kind, torch.ones_like(won))
        self.won.mul_(fading).scatter_add_(0, kind, won)
        tries_per_win = self.tried.sum(0) / (self.won.sum(0) + 1)
        ends = ((self.won + BENEFIT) / (self.tried + BENEFIT * tries_per_win)).cumsum(0)
        return torch.searchsorted((ends / ends[-1]).permute(1, 2, 0).contiguous(), self.marks).permute(2, 0, 1)
