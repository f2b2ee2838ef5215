"""Cuckoo search: Yang and Deb, "Cuckoo search via Lévy flights", 2009, as in Yang's reference program.

An iteration has two phases. Each lays one egg for every nest x, clips it to the box, and keeps it if it is no worse:

    flight:      egg = x + α s z (x − best),   for each coordinate a Lévy step s and z ~ N(0, 1)
    discovery:   egg = x + r (x′ − x″),        in each coordinate with probability 1 − pa

where x′ and x″ are the nests in two random orders, and r ~ U(0, 1) is one number for the whole population.

Departures:
- The reference has no limits, so designs are compared by the library's one ranking rule.
- Nests live in the unit box. A discrete variable takes the cell that a nest is in, and a permutation its order.
- The first nest is the start.
- Flights and orders are picked from large stocks, since drawing them would cost more than a cheap model does.
"""

import itertools
import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from nnopt.engine.loop import Steps
from nnopt.engine.search import Search
from nnopt.engine.streams import Streams
from nnopt.model.interface import Model
from nnopt.problem.batches import take
from nnopt.problem.checks import check_count, check_positive
from nnopt.solvers.effort import Effort
from nnopt.solvers.protocol import Habits

ITERATIONS = 500  # which with 25 nests is the 25,000 evaluations of the published comparisons
FLIGHTS = 2**16  # in the stock


@dataclass(frozen=True)
class Cuckoo:
    """Cuckoo search.

    Attributes:
        nests: the population.
        discovery: pa; in the second phase each coordinate moves with probability 1 − pa.
        beta: the exponent of the Lévy flights' tail.
        step_size: α, the factor on a flight.
        iterations: of both phases. Without it, the search uses up the budget or the time, else runs 500.
    """

    nests: int = 25
    discovery: float = 0.25
    beta: float = 1.5
    step_size: float = 0.01
    iterations: int | None = None

    habits: ClassVar[Habits] = Habits(ends=True, autograd=False)

    def __post_init__(self) -> None:
        check_count(self.nests, "nests", 2)
        check_positive(self.discovery, "discovery", 1)
        check_positive(self.beta, "beta", 1.99)
        check_positive(self.step_size, "step_size")
        if self.iterations is not None:
            check_count(self.iterations, "iterations")

    def population(self, model: Model, budget: float) -> int:
        return self.nests

    def search(self, search: Search) -> Steps[Tensor]:
        nests = search.uniform(self.nests)  # (instances, nests, size)
        nests[:, :1] = search.start
        key = search.evaluate(nests).key  # (instances, nests)
        common = Streams(torch.zeros_like(search.seeds[:1]))
        flights = (self.step_size * levy(self.beta, (FLIGHTS,), common) * common.normal(FLIGHTS)).double().view(-1)
        effort = Effort(search, None if self.iterations is None else 2 * self.iterations, 2 * ITERATIONS)
        for phase in itertools.count():
            if effort(phase) >= 1:
                break
            eggs = _fly(nests, key, flights, search.random) if phase % 2 == 0 else self._discover(nests, search.random)
            laid = search.evaluate(eggs)
            # An egg that is no worse takes its nest. A weight of 0 or 1 does that faster than `where`.
            hatched = (laid.key <= key).double()[..., None]
            nests, key = nests.lerp_(laid.unit, hatched), laid.key.minimum(key)
            yield None
        return _picked(nests, key.T.argsort(0))

    def _discover(self, nests: Tensor, random: Streams) -> Tensor:
        orders = torch.cat([random.permutation(self.nests), random.permutation(self.nests)])
        one, other = _picked(nests, orders).chunk(2, 1)
        # ⌊u + 1 − pa⌋ is 1 with probability 1 − pa, and much faster to make than a mask.
        moves = random.uniform(nests.shape[2], self.nests).add_(1 - self.discovery).floor_()
        return torch.addcmul(nests, one - other, moves.mul_(random.uniform()).double().permute(2, 1, 0))


def _fly(nests: Tensor, key: Tensor, flights: Tensor, random: Streams) -> Tensor:
    """`flights` is the stock of α s z."""
    best = _picked(nests, key.T.min(0, keepdim=True).indices)
    drawn = random.below(FLIGHTS, nests.shape[2], nests.shape[1])
    return torch.addcmul(nests, nests - best, flights.index_select(0, drawn.view(-1)).view_as(drawn).permute(2, 1, 0))


def _picked(nests: Tensor, chosen: Tensor) -> Tensor:
    """Each instance's `chosen` (K, instances) nests. In memory the instances come last, and are picked that way."""
    instances, _, size = nests.shape
    at = torch.arange(instances, device=nests.device).add(chosen, alpha=instances)
    return take(nests.permute(2, 1, 0).flatten(1), at.flatten()).view(size, *at.shape).permute(2, 1, 0)


def levy(beta: float, shape: tuple[int, ...], random: Streams) -> Tensor:
    """Mantegna's step s = u / |v|^(1/β), with u ~ N(0, σ²) and v ~ N(0, 1)."""
    ratio = math.gamma(1 + beta) * math.sin(math.pi * beta / 2) / (math.gamma((1 + beta) / 2) * beta)
    sigma = (ratio / 2 ** ((beta - 1) / 2)) ** (1 / beta)
    v, u = random.normal(*shape), random.normal(*shape)
    return torch.exp(v.abs().log() * (-1 / beta)) * u * float(sigma)
