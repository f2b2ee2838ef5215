"""`Local`: descent to the nearest optimum from one or many starts, over continuous and discrete variables."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from nnopt.problem.checks import check_count
from nnopt.problem.evaluator import Evaluator
from nnopt.problem.batches import take
from nnopt.problem.gate import Gate
from nnopt.solvers.descent import descend, polish
from nnopt.solvers.interior import COLD
from nnopt.solvers.loop import Steps
from nnopt.solvers.neighborhood import climb
from nnopt.solvers.streams import Streams

# With several optima in sight, rounds go on until this many starts in a row (or rounds) have found none better.
PATIENCE_STARTS, PATIENCE_ROUNDS = 10, 3
REFINED = 16


@dataclass(frozen=True)
class Local:
    """Newton-type descent for a differentiable model; derivative-free for a simulator.

    Attributes:
        starts: designs to start from at once. The first is `start`, else the nominal design.
        rounds: the most sets of `starts`. Later sets run only where the earlier ones disagree.
    """

    starts: int = 1
    rounds: int = 1

    def __post_init__(self) -> None:
        check_count(self.starts, "starts")
        check_count(self.rounds, "rounds")

    def width(self, evaluator: Evaluator) -> int:
        return self.starts

    def search(self, gate: Gate, first: Tensor, random: Streams) -> Steps[None]:
        space, active = gate.space, gate.everyone()
        optima, worst = torch.zeros_like(active), torch.full_like(gate.best_rank, -math.inf)
        idle = torch.zeros_like(active)
        for turn in range(self.rounds):
            # Under a budget, a few starts that converge are worth more than many that do not.
            starts = int(max(1, min(self.starts, gate.remaining // 30)))
            x = _starts(gate, starts, turn, random)
            x[:, 0] = first if turn == 0 else x[:, 0]
            before, owner = gate.best_rank.clone(), active.repeat(starts)
            rank = yield from descend(
                gate, take(x, active).flatten(1), owner, COLD, rivals=not space.any_discrete
            )
            if len(space.stepped):
                yield from climb(gate, active, random)
            converged = rank < math.inf
            optima.index_add_(0, owner, converged.long())
            worst.scatter_reduce_(0, owner[converged], rank[converged], "amax")
            idle = (idle + 1) * (gate.alike(before, gate.best_rank) | (before == gate.best_rank))
            agreed = (optima >= 3) & gate.alike(worst, gate.best_rank)
            unsure = ~agreed & (idle < max(PATIENCE_ROUNDS, PATIENCE_STARTS / starts))
            active = active[unsure[active]]
            if turn + 1 == self.rounds or not len(active := active[gate.can_afford(active)]):
                break
        yield from polish(gate, gate.everyone(), random)


def _starts(gate: Gate, count: int, turn: int, random: Streams) -> Tensor:
    """(D, count, N): a Latin hypercube. Later, half keep most of the best design, to hop to a nearby basin."""
    space = gate.space
    unit = (random.uniform(space.size, count).argsort(1) + random.uniform(space.size, count)) / count
    if turn and space.size > 2:
        hops = (torch.arange(count, device=unit.device)[:, None] + turn) % 2 == 0
        redrawn = random.uniform(space.size, count)
        kept = hops & (redrawn > redrawn.amin(0) + 1 / space.size)
        unit = torch.where(kept, space.to_unit(gate.best_x)[:, None], unit)
    return space.from_unit(unit.flatten(1)).view(space.size, count, -1)


def refine_designs(gate: Gate, promising: Tensor, random: Streams) -> Steps[None]:
    """Descends from each instance's best design and from the first of the `promising` ones (D, K·N)."""
    space, evaluator = gate.space, gate.evaluator
    if len(space.free):
        cost = len(space.free) * evaluator.traits.footprint
        others = 0 if evaluator.simulation else int(min(REFINED - 1, gate.remaining // 60, 2**22 // cost))
        x = torch.cat([gate.best_x, promising[:, : others * gate.size]], 1)
        yield from descend(gate, x, gate.everyone(x.shape[1] // gate.size), COLD / 3, rivals=False)
    if len(space.stepped):
        yield from climb(gate, gate.everyone(), random)
    yield from polish(gate, gate.everyone(), random)
