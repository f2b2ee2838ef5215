"""Moves on a permutation. Each takes a segment that ends at one element, and puts it beside another, the target.

That covers the reversal (2-opt), the shift (or-opt) and the swap. The orders of C chains are (n, C, N), and their K
neighbors are (n, K, C, N).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.engine.streams import Streams
from nnopt.solvers.annealing.guides import LOTS, PARTNERS, Mix, Partners


class Kind(NamedTuple):
    behind: int = 0  # elements that come along, from the side away from the target
    ahead: int = 0  # or from the side towards it
    beyond: bool = False  # the segment lands on the target's far side
    swap: bool = False  # the element whose place it takes goes where it was


SWAP, REVERSAL = Kind(beyond=True, swap=True), Kind(ahead=2**40)
SHIFTS = [Kind(max(0, -reach), max(0, reach), beyond) for reach in range(-2, 3) for beyond in (False, True)]
# Reversals count several times over, since they alone can change the outline of a tour.
RICH = [SWAP, Kind(swap=True), *SHIFTS, *[REVERSAL] * 4]
FEWEST_GUIDED = PARTNERS + 3  # elements; with fewer, all but an element's two neighbors would be its partners
LESSON = 8  # steps from one revision of the guides to the next


class Permuting:
    """Neighbors of one permutation. Kinds and targets are drawn evenly, until `learn` guides them."""

    kind: Tensor  # (K, C, N), of the last moves

    def __init__(self, size: int, rich: bool, device: torch.device) -> None:
        kinds = RICH if rich else [SWAP]
        self.size, self.learns = size, rich and size >= FEWEST_GUIDED
        self.kinds = torch.tensor(
            [[*kind, guided] for guided in (0, 1) for kind in kinds], device=device
        ).T.contiguous()
        self.draws = torch.tensor([size, size - 1, PARTNERS, len(kinds)], dtype=torch.float64, device=device)
        self.places = torch.arange(size, device=device)
        self.guides: tuple[Partners, Mix] | None = None
        self.outcomes: list[tuple[Tensor, Tensor]] = []

    def __call__(self, x: Tensor, shape: tuple[int, int], random: Streams) -> Tensor:
        size = self.size
        one, gap, slot, lot = (random.uniform(4, *shape) * self.draws.view(4, 1, 1, 1)).long().unbind()
        self.kind = self.lots.gather(0, lot) if self.guides else lot
        behind, ahead, beyond, swap, guided = (
            self.kinds.index_select(1, self.kind.flatten()).view(5, *lot.shape).unbind()
        )
        target = (one + gap).add_(1).remainder_(size)
        if self.guides:
            order = x.long()
            partner = self.targets.gather(0, slot.add(order.gather(0, one), alpha=PARTNERS))
            target = self._positions(order).gather(0, partner).where(guided.bool(), target)
        # Worked out as if the target came later in the order, and mirrored where it does not.
        mirrored, ends = target < one, torch.stack([one, target])
        one, target = torch.where(mirrored, size - 1 - ends, ends).unbind()
        after = one + 1
        beyond = beyond.bool() | (target == after)  # else nothing would change
        second, fourth = (after + ahead).minimum(target), target + beyond
        # A move exchanges [first, second) with [third, fourth).
        cuts = torch.stack([(one - behind).clamp_(min=0), second, (fourth - swap).maximum(second), fourth])
        cuts = torch.where(mirrored, size - cuts.flip(0), cuts)
        turned = torch.where(beyond, behind, ahead).bool()
        sources = _sources(size, cuts, turned & ~mirrored, turned & mirrored)
        both_ways = torch.cat([x, x.flip(0)]).permute(1, 2, 0).contiguous()
        return both_ways.expand(shape[0], -1, -1, -1).gather(-1, sources).permute(3, 0, 1, 2)

    def _positions(self, order: Tensor) -> Tensor:
        return torch.empty_like(order).scatter_(0, order, self.places.view(-1, 1, 1).expand_as(order))

    def learn(self, x: Tensor, downhill: Tensor, random: Streams) -> None:
        """From the chains' orders, and from which of the last moves (K, C, N) led downhill."""
        self.outcomes.append((self.kind, downhill))
        if len(self.outcomes) < LESSON:
            return
        if not self.guides:
            self.guides = Partners(self.size, x.shape[1], random), Mix(self.kinds.shape[1], x[0])
            self.draws[3] = LOTS
        order, (partners, mix) = x.long(), self.guides
        self.targets = partners.look(order, self._positions(order), random)
        self.lots, self.outcomes = mix.lots(*map(torch.cat, zip(*self.outcomes))), []


def _sources(size: int, cuts: Tensor, first_turned: Tensor, last_turned: Tensor) -> Tensor:
    """(K, C, N, n): where each element comes from, in the order followed by its mirror image.

    A reversed segment runs forward in the mirror image, so sources rise by one at a time, but for four jumps.
    """
    first, second, third, fourth = cuts.unbind()
    first_at, middle_at = (first + fourth - cuts[1:3]).unbind()
    last_shift = torch.where(last_turned, 2 * size - fourth, third) - first
    middle_shift = second - middle_at
    first_shift = torch.where(first_turned, 2 * size - second, first) - first_at
    jumps = torch.stack([last_shift, middle_shift - last_shift, first_shift - middle_shift, -first_shift], -1)
    advance = cuts.new_ones(*first.shape, size + 1)
    advance[..., 0] = 0
    advance.scatter_add_(-1, torch.stack([first, middle_at, first_at, fourth], -1), jumps)
    return advance.cumsum_(-1)[..., :size]
