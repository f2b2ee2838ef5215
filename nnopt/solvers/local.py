"""`Local`: descent to the nearest optimum from one or many starts, over continuous and discrete variables."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from nnopt.problem.batches import take
from nnopt.problem.checks import check_count
from nnopt.problem.evaluator import Evaluator
from nnopt.problem.gate import Gate
from nnopt.problem.space import Space
from nnopt.solvers.chains import Chains
from nnopt.solvers.descent import descend, polish
from nnopt.solvers.interior import COLD
from nnopt.solvers.loop import Step, Steps
from nnopt.solvers.moves import Moves
from nnopt.solvers.neighborhood import climb
from nnopt.solvers.streams import Streams

# With several optima in sight, rounds go on until this many starts in a row (or rounds) have found none better.
PATIENCE_STARTS, PATIENCE_ROUNDS = 3, 2
WALK, PROPOSALS = 40, 16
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

    def width(self, evaluator: Evaluator, budget: float) -> int:
        return self.starts

    def search(self, gate: Gate, first: Tensor, random: Streams) -> Steps[None]:
        space, active = gate.space, gate.everyone()
        optima, hits, idle = (torch.zeros_like(active) for _ in range(3))
        offset, strides = random.uniform(space.size), _strides(space)
        # With few variables a start is cheap, and one more is the best guard against a hidden basin.
        enough = 3 + 6 // space.size
        for turn in range(self.rounds):
            # Under a budget, a few starts that converge are worth more than many that do not.
            starts = int(max(1, min(self.starts, gate.remaining // 30)))
            before, owner = gate.best_rank.clone(), active.repeat(starts)
            theirs = random.among(active)
            if starts > 1:
                x = spread(space, starts, turn, theirs)
            else:  # one at a time, starts follow a sequence that fills the box evenly (Roberts's)
                x = space.from_unit((offset[:, active] + turn * strides) % 1)[:, None]
            if turn == 0:
                x[:, 0] = first
            elif space.size > 2 and starts > 1:
                x[:, starts // 2 :] = yield from _hop(gate, x[:, starts // 2 :], active, turn, theirs)
            rank = yield from descend(gate, x.flatten(1), owner, COLD, not space.any_discrete)
            if len(space.stepped):
                yield from climb(gate, active, random)
            if turn + 1 == self.rounds:
                break
            unchanged = gate.alike(before, gate.best_rank) | (before == gate.best_rank)
            optima.index_add_(0, owner, (rank < math.inf).long())
            hits = (hits * unchanged).index_add_(0, owner, gate.alike(rank, gate.best_rank[owner]).long())
            idle = (idle + 1) * unchanged
            sure = ((hits == optima) & (hits >= enough)) | ((hits >= 0.75 * optima) & (hits >= 12))
            # The rarer the best optimum, the likelier that a better one is still unseen.
            patience = max(PATIENCE_ROUNDS, (PATIENCE_STARTS + enough) / starts) * (
                1 + (hits < 0.4 * optima) + 2 * (hits < 0.15 * optima)
            )
            active = active[(~sure & (idle < patience))[active]]
            if not len(active := active[gate.can_afford(active)]):
                break
        yield from polish(gate, gate.everyone(), random)


def spread(space: Space, count: int, turn: int, random: Streams) -> Tensor:
    """(D, count, N): a Latin hypercube. A wide range is sampled evenly and by its logarithm in turn."""
    unit = (random.uniform(space.size, count).argsort(1) + random.uniform(space.size, count)) / count
    x = space.from_unit(unit.flatten(1)).view(space.size, count, -1)
    if space.any_wide:
        even = torch.addcmul(space.low[..., None], unit, space.width[..., None]).minimum(space.high[..., None])
        x[:, turn % 2 :: 2] = torch.where(space.wide[..., None], even, x)[:, turn % 2 :: 2]
    return x


def _strides(space: Space) -> Tensor:
    root = 2.0
    for _ in range(20):
        root = (1 + root) ** (1 / (space.size + 1))
    return root ** -torch.arange(1, space.size + 1, dtype=torch.float64, device=space.device)[:, None]


def _hop(gate: Gate, fresh: Tensor, active: Tensor, turn: int, random: Streams) -> Steps[Tensor]:
    """Starts (D, K, N) in basins next to the best one: the best design, with a variable or two changed.

    Half take those from `fresh`, and in the others one variable takes another's place in its range.
    If the landscape is rugged and the model cheap, a greedy random walk first picks out the deeper basins.
    """
    space, count = gate.space, fresh.shape[1]
    lots = random.uniform(space.size, count)
    best = take(gate.best_x, active)
    x = torch.where(lots > lots.amin(0) + 1 / space.size, best[:, None], fresh)
    # Like variables, such as a truss's members, tend to have like good values.
    unit = space.to_unit(best)[:, None].repeat(1, count // 2, 1)
    taker, giver = lots[:, : count // 2].topk(2, 0).indices
    unit.scatter_(0, taker[None], unit.gather(0, giver[None]))
    x[:, : count // 2] = space.from_unit(unit.flatten(1)).view_as(unit)
    for rows in space.orders:
        x[rows] = fresh[rows]
    cheap = not gate.evaluator.simulation and gate.evaluator.traits.footprint < 2000
    steps = int(min(WALK, gate.remaining / (4 * PROPOSALS * count)))
    if turn < 2 or not cheap or steps < 4:
        return x
    chains = Chains(gate, x, Moves(space, rich=True, step=0.5), PROPOSALS, random, eager=True, active=active)
    for _ in range(steps):
        yield Step(chains.advance(x.new_zeros(1)))
    return chains.x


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
