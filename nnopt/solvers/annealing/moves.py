"""Random neighbors of designs, for every kind of variable.

The textbook moves change one coordinate by a uniform step, flip one bit, or swap two positions of a
permutation. The rich ones add steps of every scale, joint steps, exchanges of a 0 with a 1, and the
reversal (2-opt) or shift (or-opt) of a segment.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from nnopt.engine.streams import Streams
from nnopt.problem.space import Space
from nnopt.solvers.annealing.permutations import Permuting

# Of rich moves: the chance that a kind of variable moves along with the one that was picked, and that a bit's flip
# is an exchange with one of the other value.
JOINT, EXCHANGE = 0.25, 0.6
SCALES = 12  # a real step is shortened by exp(−SCALES u²), which covers five decades and favors the long ones

Move = Callable[[Tensor, Tensor, tuple[int, int], Streams], Tensor]


class Moves:
    def __init__(self, space: Space, rich: bool, step: float, continuous: bool = True) -> None:
        """`step` is the longest step, as a share of the range. Without `continuous`, real variables stay."""
        self.space, self.rich, self.step = space, rich, step
        whole = space.whole.tolist()
        bits = space.whole[space.width[space.whole, 0] == 1].tolist()
        self.permutations = [
            (rows, Permuting(rows.stop - rows.start, rich, space.device))
            for rows in space.permutations
            if rows.stop > rows.start + 1
        ]
        groups: list[tuple[Move, list[int]]] = [
            (self._real, space.free.tolist() if continuous else []),
            (self._whole, sorted(set(whole) - set(bits))),
            (self._bits, bits),
            *((partial(_permuted, each), list(range(rows.start, rows.stop))) for rows, each in self.permutations),
        ]
        self.groups = [(move, torch.tensor(rows, device=space.device)) for move, rows in groups if rows]
        self.size = sum(len(rows) for _, rows in self.groups)
        self.guided = any(each.learns for _, each in self.permutations)

    def __call__(self, x: Tensor, count: int, random: Streams) -> Tensor:
        """`count` neighbors (D, count, C, N) of each design in x (D, C, N)."""
        shape = (count, x.shape[1])
        if len(self.groups) == 1 and self.size == len(x):
            return self.groups[0][0](x, self.groups[0][1], shape, random)
        neighbors = x[:, None].repeat(1, count, 1, 1)
        # Each group moves in proportion to its size; in a rich move, sometimes together with another.
        lot, first = random.uniform(*shape) * self.size, 0
        for move, rows in self.groups:
            chosen = (lot >= first) & (lot < first + len(rows))
            if self.rich:
                chosen |= random.uniform(*shape) < JOINT
            neighbors[rows] = torch.where(chosen, move(x[rows], rows, shape, random), neighbors[rows])
            first += len(rows)
        return neighbors

    def learn(self, x: Tensor, key: Tensor, before: Tensor, random: Streams) -> None:
        """From the chains' designs (D, C, N), the last neighbors' keys (K, C, N), and the chains' `before` them."""
        for rows, each in self.permutations:
            if each.learns:
                each.learn(x[rows], key < before, random)

    def _real(self, x: Tensor, rows: Tensor, shape: tuple[int, int], random: Streams) -> Tensor:
        space, size = self.space, len(rows)
        steps = (2 * random.uniform(size, *shape) - 1) * self.step
        alone = torch.zeros_like(steps).scatter_(0, random.below(size, 1, *shape), 1.0)
        if self.rich:
            together, scale = random.uniform(2, *shape)
            steps *= alone.add_(together.round()).clamp_(max=1) * (-SCALES * scale.square()).exp()
        else:
            steps *= alone
        low, high = space.low[rows, None, None], space.high[rows, None, None]
        width = space.span[rows, None, None]
        if space.any_open:  # where a step grows with the design
            width = torch.where(space.open[rows, None, None], width + x[:, None].abs(), width)
        if space.any_wide:
            scaled = x[:, None] * (steps * (high / low).log()).exp()
            return scaled.where(space.wide[rows, None, None], x[:, None] + steps * width).clamp_(low, high)
        return torch.addcmul(x[:, None], steps, width).clamp_(low, high)

    def _whole(self, x: Tensor, rows: Tensor, shape: tuple[int, int], random: Streams) -> Tensor:
        low, high = self.space.low[rows, 0], self.space.high[rows, 0]
        neighbors = x[:, None].repeat(1, shape[0], 1, 1)
        for turn in range(2 if self.rich else 1):  # a rich move changes a second variable half of the time
            row, (side, length, skip) = random.below(len(rows), 1, *shape), random.uniform(3, *shape)
            reach = self.step * (high - low)[row]
            step = (reach.clamp(min=1) ** length.square() if self.rich else reach * length + 1).floor()
            step = step * (2 * side.round() - 1) * (skip.round() if turn else 1)
            now = neighbors.gather(0, row)
            blocked = (now + step < low[row]) | (now + step > high[row])
            neighbors.scatter_(0, row, torch.where(blocked, now - step, now + step).clamp(low[row], high[row]))
        return neighbors

    def _bits(self, x: Tensor, rows: Tensor, shape: tuple[int, int], random: Streams) -> Tensor:
        size, low = len(rows), self.space.low[rows, 0]
        flipped = random.below(size, 1, *shape)
        if self.rich:
            # The second bit comes from among those with the other value, however few they are.
            value, order = (x - low[:, None, None]).sort(dim=0, stable=True)
            zeros, (share, exchange) = size - value.sum(0), random.uniform(2, *shape)
            other = torch.where(flipped[0] < zeros, zeros + share * (size - zeros), share * zeros)
            other = torch.where(exchange < EXCHANGE, other.long().clamp(max=size - 1), flipped[0])
            flipped = order[:, None].expand(-1, shape[0], -1, -1).gather(0, torch.stack([flipped[0], other]))
        neighbors = x[:, None].repeat(1, shape[0], 1, 1)
        return neighbors.scatter_(0, flipped, 2 * low[flipped] + 1 - neighbors.gather(0, flipped))


def _permuted(permuting: Permuting, x: Tensor, rows: Tensor, shape: tuple[int, int], random: Streams) -> Tensor:
    return permuting(x, shape, random)
