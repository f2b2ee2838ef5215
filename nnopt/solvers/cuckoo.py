"""Cuckoo search (Yang and Deb, 2009), as in Yang's reference program.

Nests live in the unit cube. The reference has no constraint handling; designs are compared by the
library's one ranking. Discrete variables take the cell that a nest is in, permutations its order.
"""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from nnopt.problem.checks import check_count, check_positive
from nnopt.problem.evaluator import Evaluator
from nnopt.problem.gate import Gate
from nnopt.solvers.loop import Effort, Step, Steps, best_first
from nnopt.solvers.streams import Streams

ITERATIONS = 500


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

    def width(self, evaluator: Evaluator) -> int:
        return self.nests

    def search(self, gate: Gate, first: Tensor, random: Streams) -> Steps[Tensor]:
        space, shape = gate.space, (gate.space.size, self.nests)
        nests = random.uniform(*shape).double()
        nests[:, 0] = space.to_unit(first)
        rank = gate.evaluate(space.from_unit(nests.flatten(1))).rank.view(self.nests, -1)
        effort = Effort(gate, self.iterations and 2 * self.iterations, 2 * ITERATIONS)
        for phase in itertools.count():
            if effort(phase) >= 1:
                break
            if phase % 2 == 0:
                best = nests.gather(1, rank.argmin(0).expand(space.size, 1, -1))
                move = (nests - best) * levy(self.beta, shape, random).mul_(
                    random.normal(*shape) * self.step_size
                )
            else:
                one, other = (
                    nests.gather(1, order.expand_as(nests))
                    for order in random.uniform(2, self.nests).argsort(1)
                )
                move = (one - other) * (
                    (random.uniform(*shape) + (1 - self.discovery)).floor_() * random.uniform()
                )
            eggs = move.add_(nests).clamp_(0, 1)
            found = gate.evaluate(space.from_unit(eggs.flatten(1)))
            laid = found.rank.view_as(rank)
            nests, rank = torch.where(laid <= rank, eggs, nests), laid.minimum(rank)
            yield Step(found)
        return best_first(space.from_unit(nests.flatten(1)).view_as(nests), rank)


def levy(beta: float, shape: tuple[int, ...], random: Streams) -> Tensor:
    """Mantegna's step u / |v|^(1/β)."""
    ratio = math.gamma(1 + beta) * math.sin(math.pi * beta / 2) / (math.gamma((1 + beta) / 2) * beta)
    sigma = (ratio / 2 ** ((beta - 1) / 2)) ** (1 / beta)
    return random.normal(*shape).abs().log_().mul_(-1 / beta).exp_().mul_(random.normal(*shape)).mul_(sigma)
