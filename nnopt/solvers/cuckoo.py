"""Cuckoo search (Yang and Deb, 2009), as in Yang's reference program.

Nests live in the unit cube. The reference has no constraint handling; designs are compared by the
library's one ranking. Discrete variables take the cell that a nest is in, permutations its order.
"""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from nnopt.problem.batches import take
from nnopt.problem.checks import check_count, check_positive
from nnopt.problem.evaluator import Evaluator
from nnopt.problem.gate import Gate
from nnopt.solvers.loop import Effort, Step, Steps, best_first
from nnopt.solvers.streams import Streams

ITERATIONS = 500
FLIGHTS = 2**16


@dataclass(frozen=True)
class Cuckoo:
    """Cuckoo search.

    Attributes:
        nests: the population.
        discovery: pa; in the second phase each coordinate moves with probability 1 − pa.
        beta: the exponent of the Lévy flights' tail.
        step_size: the factor on a flight.
        iterations: of both phases. Without it, the search uses up the budget or the time, else runs 500.
    """

    nests: int = 25
    discovery: float = 0.25
    beta: float = 1.5
    step_size: float = 0.01
    iterations: int | None = None

    def __post_init__(self) -> None:
        check_count(self.nests, "nests", 2)
        check_positive(self.discovery, "discovery", 1)
        check_positive(self.beta, "beta", 1.99)
        check_positive(self.step_size, "step_size")
        if self.iterations is not None:
            check_count(self.iterations, "iterations")

    def width(self, evaluator: Evaluator, budget: float) -> int:
        return self.nests

    def search(self, gate: Gate, first: Tensor, random: Streams) -> Steps[Tensor]:
        space, shape = gate.space, (gate.space.size, self.nests)
        nests = random.uniform(*shape).double()
        nests[:, 0] = space.to_unit(first)
        rank = gate.evaluate(space.from_unit(nests.flatten(1))).rank.view(self.nests, -1)
        # Picking a flight from a large stock costs a fraction of drawing its three normal numbers.
        common = Streams(torch.zeros_like(gate.seeds[:1]))
        flights = (self.step_size * levy(self.beta, (FLIGHTS,), common) * common.normal(FLIGHTS)).double().view(-1)
        effort = Effort(gate, self.iterations and 2 * self.iterations, 2 * ITERATIONS)
        for phase in itertools.count():
            if effort(phase) >= 1:
                break
            if phase % 2 == 0:
                best = _of_nests(nests, rank.min(0, keepdim=True).indices)
                factor = flights.index_select(0, random.below(FLIGHTS, *shape).view(-1)).view_as(nests)
                eggs = torch.addcmul(nests, nests - best, factor)
            else:
                one, other = (_of_nests(nests, random.permutation(self.nests)) for _ in range(2))
                factor = random.uniform(*shape).add_(1 - self.discovery).floor_().mul_(random.uniform())
                eggs = torch.addcmul(nests, one.sub_(other), factor.double())
            eggs.clamp_(0, 1)
            found = gate.evaluate(space.from_unit(eggs.flatten(1)))
            laid = found.rank.view_as(rank)
            nests, rank = nests.lerp_(eggs, (laid <= rank).double()), laid.minimum(rank)
            yield Step(found)
        return best_first(space.from_unit(nests.flatten(1)).view_as(nests), rank)


def _of_nests(nests: Tensor, chosen: Tensor) -> Tensor:
    """(D, K, N): each instance's `chosen` (K, N) nests."""
    at = torch.arange(nests.shape[2], device=nests.device).add(chosen, alpha=nests.shape[2])
    return take(nests.flatten(1), at.flatten()).view(len(nests), *at.shape)


def levy(beta: float, shape: tuple[int, ...], random: Streams) -> Tensor:
    """Mantegna's step u / |v|^(1/β)."""
    ratio = math.gamma(1 + beta) * math.sin(math.pi * beta / 2) / (math.gamma((1 + beta) / 2) * beta)
    sigma = (ratio / 2 ** ((beta - 1) / 2)) ** (1 / beta)
    return random.normal(*shape).abs_().log_().mul_(-1 / beta).exp_().mul_(random.normal(*shape)).mul_(sigma)
