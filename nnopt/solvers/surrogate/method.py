"""`Surrogate`: fits every output to the calls so far, and calls the model only where that fit points.

It is a trust-region method on Gaussian processes, after SCBO (Eriksson and Poloczek, arXiv 2002.08526) and, in its
steps, COBYQA (Ragonneau and Zhang, 2022). `process` and `fit` have the model, `stepping` and `discrete` search it, and
`campaign` has the rule.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch

from nnopt.engine.loop import Pause, Steps
from nnopt.engine.search import Search
from nnopt.model.interface import Model
from nnopt.problem.batches import columns
from nnopt.problem.checks import check_count, check_positive
from nnopt.problem.definition import Problem
from nnopt.problem.variables import Permutation
from nnopt.solvers.protocol import Habits
from nnopt.solvers.surrogate.campaign import Campaign
from nnopt.solvers.surrogate.evidence import Answered, campaign_for
from nnopt.solvers.surrogate.features import Features

CALLS_PER_VARIABLE = 40  # and as many more, without a budget or a deadline
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Surrogate:
    """For a model whose calls are dear, rounded or noisy. It uses its whole budget, and milliseconds for each call.

    Attributes:
        batch: designs to propose at once for each instance; by default enough for the simulator's workers.
        descents, calls: end after this many local searches, or calls of its own, however much of the budget is left.
        radius: of the first trust region, as a share of the box; small if the start is known to be near an optimum.
    """

    batch: int | None = None
    descents: int | None = None
    calls: int | None = None
    radius: float | None = None

    habits: ClassVar[Habits] = Habits(ends=True, refines=True, autograd=False)

    def __post_init__(self) -> None:
        for name in ("batch", "descents", "calls"):
            if getattr(self, name) is not None:
                check_count(getattr(self, name), name)
        if self.radius is not None:
            check_positive(self.radius, "radius")

    def check(self, problem: Problem) -> None:
        for name in (name for name, kind in problem.variables.items() if isinstance(kind, Permutation)):
            raise ValueError(f"Surrogate cannot search a permutation, such as {name!r}; use Annealing()")

    def population(self, model: Model, budget: float) -> int:
        return 256

    def search(self, search: Search) -> Steps[None]:
        budget, model = search.budget, search.model
        features = Features(model.problem.spaces(CPU)[0])
        if not features.size:
            return
        unbounded = math.isinf(budget.calls) and not budget.timed
        left = dict.fromkeys(range(search.instances), CALLS_PER_VARIABLE * (search.size + 1) if unbounded else math.inf)
        if self.calls is not None:
            left = dict.fromkeys(left, self.calls)
        own = {row: Answered.best_of(search, row) for row in left}
        campaigns: dict[int, Campaign] = {}
        earlier = -1
        while left:
            if earlier != (earlier := model.earlier_count):
                campaigns = {row: campaign_for(search, features, row, own[row], self.radius) for row in left}
            rows, proposed = torch.tensor(list(left), device=search.device), {}
            count = self.batch or -(-model.calls.width // len(left))
            for row in rows[budget.ask(rows)].tolist():
                x = campaigns[row].propose(int(min(count, left[row], max(1, search.remaining))))
                if x.shape[1] and campaigns[row].descents != self.descents:
                    proposed[row] = x.to(search.device)
                yield Pause.PAUSE
            if not proposed:
                return
            owner = torch.tensor([row for row, x in proposed.items() for _ in x.T], device=search.device)
            found = search.evaluate_codes(torch.cat(list(proposed.values()), 1), owner)
            for row, x in proposed.items():
                new = Answered(x, columns(found, (owner == row).nonzero()[:, 0]))
                own[row] = own[row].joined(new)
                campaigns[row].learn(new.calls(campaigns[row].features, search.limits))
            left = {row: left[row] - x.shape[1] for row, x in proposed.items() if left[row] > x.shape[1]}
            yield {"trust_radius": sum(campaigns[row].region.radius for row in proposed) / len(proposed)}
