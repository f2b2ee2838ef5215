"""Local search in the discrete variables. Each neighbor is judged with its continuous part re-optimized."""

import math

import torch
from torch import Tensor

from nnopt.problem.batches import take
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
    every = torch.arange(space.size, device=active.device)
    unit_steps = (every[:, None] == every[plain]).double()[..., None]
    count = len(space.stepped) - 1 if costly else RANDOM_NEIGHBORS
    if space.orders and not costly and not len(space.free):
        count = min(4096, space.size**2, 2**20 // space.size)  # a step must not overrun a deadline by much
    while len(active := active[gate.can_afford(active)]):
        x, before = take(gate.best_x, active)[:, None], gate.best_rank.clone()
        neighbors = torch.cat([x + unit_steps, x - unit_steps, moves(x, count, random.among(active))[:, :, 0]], 1)
        neighbors, owner = _novel(gate, neighbors.flatten(1), active.repeat(neighbors.shape[1]))
        if len(owner):
            yield from descend(gate, neighbors, owner, COLD, rivals=False)
        improved = (gate.best_rank < before) & ~(gate.alike(before, gate.best_rank) & bool(len(space.free)))
        if not len(space.free) and not space.orders:
            gate.certify(active, before.where(~improved, math.inf)[active])
        active = active[improved[active]]


def _novel(gate: Gate, x: Tensor, owner: Tensor) -> tuple[Tensor, Tensor]:
    """Without the repeats, the designs beyond the bounds, and the design that they are neighbors of."""
    space = gate.space
    kept = ((x >= space.low) & (x <= space.high)).all(0) & (x != take(gate.best_x, owner)).any(0)
    x, owner = x[:, kept], owner[kept]
    if space.orders or not len(owner):  # repeats are rare there, and sorting long columns is slow
        return x, owner
    distinct = torch.cat([owner[None], x]).unique(dim=1)
    return distinct[1:], distinct[0].long()
