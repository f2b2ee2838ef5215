"""Local search in the discrete variables. Each neighbor is judged with its continuous part re-optimized."""

import torch
from torch import Tensor

from nnopt.problem.batches import take
from nnopt.problem.evaluator import PIECE
from nnopt.problem.gate import Gate
from nnopt.solvers.descent import descend
from nnopt.solvers.interior import COLD
from nnopt.solvers.loop import Steps
from nnopt.solvers.moves import Moves
from nnopt.solvers.streams import Streams

RANDOM_NEIGHBORS = 96


def climb(gate: Gate, active: Tensor, random: Streams) -> Steps[None]:
    """From the best design of each `active` instance, until no neighbor is better."""
    space, costly = gate.space, gate.evaluator.simulation is not None
    moves = Moves(space, rich=True, step=0.5, continuous=False)
    plain = [row for row in space.stepped.tolist() if not any(rows.start <= row < rows.stop for rows in space.orders)]
    # Each unit step as the row that it changes, and by how much.
    rows = active.new_tensor(plain + plain)
    signs = space.low.new_tensor([1.0] * len(plain) + [-1.0] * len(plain))
    count = len(space.stepped) - 1 if costly else RANDOM_NEIGHBORS
    if space.orders and not costly and not len(space.free):
        count = min(4096, space.size**2, 2**20 // space.size)  # a step must not overrun a deadline by much
    room = max(1, PIECE[space.device.type] // 8 // (space.size + len(space.free) ** 2))  # designs in memory at once
    while len(active := active[gate.can_afford(active)]):
        before = gate.best_x.clone()
        for group in active.split(max(1, room // (len(rows) + count))):
            x = take(before, group)[:, None]
            drawn = moves(x, count, random.among(group))[:, :, 0]
            for first in range(0, max(1, len(rows)), room):
                part = slice(first, first + room)
                stepped = x.repeat(1, len(rows[part]), 1)
                stepped[rows[part], torch.arange(stepped.shape[1], device=x.device)] += signs[part, None]
                neighbors = stepped if first else torch.cat([stepped, drawn], 1)
                neighbors, owner = _novel(gate, neighbors.flatten(1), group.repeat(neighbors.shape[1]), before)
                if len(owner):
                    yield from descend(gate, neighbors, owner, COLD, rivals=False)
        moved = (gate.best_x != before)[space.stepped].any(0)[active]
        # Only some of an order's neighbors are tried, and beyond 2⁵³ a whole number has none.
        tried = active[~moved & (before[space.stepped].abs().amax(0) < 2**53)[active]]
        if not space.orders:
            gate.mark_climbed(tried, take(before, tried))
        active = active[moved]


def _novel(gate: Gate, x: Tensor, owner: Tensor, centers: Tensor) -> tuple[Tensor, Tensor]:
    """Without the repeats, the designs beyond the bounds, and the design that they are neighbors of."""
    space = gate.space
    kept = ((x >= space.low) & (x <= space.high)).all(0) & (x != take(centers, owner)).any(0)
    x, owner = x[:, kept], owner[kept]
    if space.orders or not len(owner):  # repeats are rare there, and sorting long columns is slow
        return x, owner
    distinct = torch.cat([owner[None], x]).unique(dim=1)
    return distinct[1:], distinct[0].long()
