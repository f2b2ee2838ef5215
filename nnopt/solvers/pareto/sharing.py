"""The solver for a batch of a front's points. They are neighbors, so few starts each do if they share their designs."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from nnopt.engine.loop import Steps
from nnopt.engine.search import Search
from nnopt.model.interface import Model
from nnopt.nlp.batch import COLD
from nnopt.solvers.annealing.method import Annealing
from nnopt.solvers.local.borrowing import borrow, can_borrow
from nnopt.solvers.local.descent import descend, polish
from nnopt.solvers.local.neighborhood import climb
from nnopt.solvers.protocol import Habits, run
from nnopt.solvers.surrogate.method import Surrogate

FRESH_STARTS = 3  # for each point, until the front is roughly known
NEAR = COLD / 10  # how far the front's nearest design is then taken to be from the optimum
# For a costly model then: the first trust region, and the calls for each variable and as many more.
NEAR_RADIUS, NEAR_CALLS = 0.05, 3


@dataclass(frozen=True)
class Sharing:
    """If `near`, each point starts at a neighbor's optimum."""

    near: bool

    habits: ClassVar[Habits] = Habits(ends=True, refines=True, autograd=False)

    def population(self, model: Model, budget: float) -> int:
        return 1 if self.near else 1 + FRESH_STARTS

    def search(self, search: Search) -> Steps[None]:
        space, x = search.space, search.first
        if search.costly and not space.permutations:
            # The calls of earlier points guide it, through the journal.
            near = Surrogate(descents=1, calls=NEAR_CALLS * (search.size + 1), radius=NEAR_RADIUS)
            yield from run(near if self.near else Surrogate(descents=1), search)
            return
        if not self.near and (space.permutations or not len(space.free)):
            yield from run(Annealing(), search)
            x = search.incumbent.x.clone()
        elif not self.near:
            # The points have one seed, but each gets starts of its own.
            unit = search.random.among(search.everyone()[:1]).uniform(space.size, FRESH_STARTS * search.instances)
            x = torch.cat([x, space.from_unit(unit[..., 0].double())], 1)
        owner = search.everyone(x.shape[1] // search.instances)
        yield from descend(search, x, owner, NEAR if self.near else COLD, rivals=False, urgent=False)
        if len(space.stepped):
            yield from climb(search, search.everyone())
        if can_borrow(search):
            yield from borrow(search, everyone=True)
        yield from polish(search)
