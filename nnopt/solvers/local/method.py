"""`Local`: descent to the nearest optimum from one or many starts, over continuous and discrete variables.

Each round descends from its starts, then climbs in the discrete variables. `stopping` says when an instance
has had enough rounds, and one that proves `rugged` gets a survey. Then the rows of a batch try one another's
designs, and `polish` carries on where descent failed.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from nnopt.engine.loop import Steps
from nnopt.engine.search import Search
from nnopt.model.interface import Model
from nnopt.nlp.batch import COLD
from nnopt.problem.checks import check_count
from nnopt.solvers.local.borrowing import borrow, can_borrow
from nnopt.solvers.local.descent import correct, descend, polish
from nnopt.solvers.local.neighborhood import climb
from nnopt.solvers.local.rugged import look_past_ripples
from nnopt.solvers.local.starts import RUGGED_FROM, hop, latin_hypercube, low_discrepancy
from nnopt.solvers.local.stopping import Tally
from nnopt.solvers.protocol import Habits

DESCENT_CALLS = 30  # kept for each start, since a few that converge are worth more than many that do not
# Refinement starts from this many designs at most, with these calls for each, and these elements in their Jacobians.
REFINED, REFINEMENT_CALLS, REFINEMENT_WORK = 16, 60, 2**22
REFINING = COLD / 3  # how far another solver's designs are taken to be from an optimum


@dataclass(frozen=True)
class Local:
    """Newton-type descent for a differentiable model; derivative-free for a simulator.

    Attributes:
        starts: designs to start from at once. The first is `start`, else the nominal design.
        rounds: the most sets of `starts`. Later sets run only where the earlier ones disagree.
    """

    starts: int = 1
    rounds: int = 1

    habits: ClassVar[Habits] = Habits(ends=True, refines=True, autograd=False)

    def __post_init__(self) -> None:
        check_count(self.starts, "starts")
        check_count(self.rounds, "rounds")

    def population(self, model: Model, budget: float) -> int:
        return self.starts

    def search(self, search: Search) -> Steps[None]:
        space, active, tally = search.space, search.everyone(), Tally(search)
        offset = search.random.uniform(space.size) if self.rounds > 1 else None
        urgent = self.rounds > 1 or not can_borrow(search)  # a neighbor's design is a quicker way to the limits
        if search.first_multipliers is not None and len(space.free):
            failed = yield from correct(search, search.first, active, search.first_multipliers)
            active = active[failed] if self.starts == self.rounds == 1 and not len(space.stepped) else active
        for turn in range(self.rounds if len(active) else 0):
            starts = int(max(1, min(self.starts, search.remaining // DESCENT_CALLS)))
            before, owner = search.incumbent.key.clone(), active.repeat(starts)
            if turn == RUGGED_FROM and starts > 1:
                yield from look_past_ripples(search, active[tally.rugged], starts)
            if starts > 1:
                random = search.random.among(active)
                x = latin_hypercube(space, starts, turn, random)  # (D, starts, active)
                if turn == 0:
                    x[:, 0] = search.first
                elif space.size > 2:
                    x[:, starts // 2 :] = yield from hop(search, x[:, starts // 2 :], active, turn, random)
            elif turn and offset is not None:
                x = low_discrepancy(space, offset[:, active], turn)
            else:
                x = search.first if len(active) == search.instances else search.first[:, active]
            optima = yield from descend(search, x.flatten(1), owner, COLD, rivals=not space.any_discrete, urgent=urgent)
            if len(space.stepped):
                yield from climb(search, active)
            if turn + 1 == self.rounds or not len(active := tally.undecided(active, before, optima.view(starts, -1))):
                break
        if can_borrow(search):
            yield from borrow(search, everyone=self.rounds > 1)
        yield from polish(search)


def refine_designs(search: Search, promising: Tensor | None) -> Steps[None]:
    """Descends from each instance's best design, and from the first of its `promising` ones (N, K, D)."""
    space = search.space
    if len(space.free):
        x = search.incumbent.x.clone()
        if promising is not None and not search.costly:
            work = len(space.free) * search.facts.footprint
            others = int(min(REFINED - 1, search.remaining // REFINEMENT_CALLS, REFINEMENT_WORK // work))
            x = torch.cat([x, search.to_codes(promising[:, :others])], 1)
        yield from descend(search, x, search.everyone(x.shape[1] // search.instances), REFINING, rivals=False)
    if len(space.stepped):
        yield from climb(search, search.everyone())
    yield from polish(search)
