"""`Local`: descent to the nearest optimum from one or many starts, over continuous and discrete variables.

Each round descends from its starts, then climbs in the discrete variables. Rounds end for an instance once its
descents agree on the best optimum, or have long found no better one.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from nnopt.engine.loop import Steps
from nnopt.engine.search import Search
from nnopt.model.interface import Model
from nnopt.nlp.program import COLD
from nnopt.problem.checks import check_count
from nnopt.problem.ranking import is_defined
from nnopt.solvers.local.descent import descend, polish
from nnopt.solvers.local.neighborhood import climb
from nnopt.solvers.local.starts import hop, latin_hypercube, low_discrepancy
from nnopt.solvers.protocol import Habits

DESCENT_CALLS = 30  # kept for each start, since a few that converge are worth more than many that do not
# An optimum is taken to be the best if every descent has ended there, and at least AGREEING + FEW_VARIABLES / D have:
# with few variables a start is cheap, and one more is the best guard against a hidden basin. Or if most of many have.
AGREEING, FEW_VARIABLES = 3, 6
MOST, MANY = 0.75, 12
# Otherwise rounds go on until this many more starts in a row, and this many rounds, have found nothing better.
PATIENCE_STARTS, PATIENCE_ROUNDS = 3, 2
# The rarer the best optimum, the likelier that a better one is unseen: below these shares, patience doubles twice.
RARE, VERY_RARE = 0.4, 0.15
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
        space, active, agreement = search.space, search.everyone(), _Agreement(search)
        offset = search.random.uniform(space.size)
        for turn in range(self.rounds):
            starts = int(max(1, min(self.starts, search.remaining // DESCENT_CALLS)))
            before, owner, random = search.incumbent.key.clone(), active.repeat(starts), search.random.among(active)
            if starts > 1:
                x = latin_hypercube(space, starts, turn, random)  # (D, starts, active)
            else:
                x = low_discrepancy(space, offset[:, active], turn)[:, None]
            if turn == 0:
                x[:, 0] = search.first
            elif space.size > 2 and starts > 1:
                x[:, starts // 2 :] = yield from hop(search, x[:, starts // 2 :], active, turn, random)
            optima = yield from descend(search, x.flatten(1), owner, COLD, rivals=not space.any_discrete)
            if len(space.stepped):
                yield from climb(search, active)
            if turn + 1 == self.rounds:
                break
            active = active[agreement.undecided(before, owner, optima, starts)[active]]
            if not len(active := active[search.budget.ask(active)]):
                break
        yield from polish(search)


class _Agreement:
    """For each instance: how many descents have converged, how many to its best optimum, and its idle rounds."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._converged, self._hits, self._idle = (torch.zeros_like(search.seeds) for _ in range(3))

    def undecided(self, before: Tensor, owner: Tensor, optima: Tensor, starts: int) -> Tensor:
        """Records a round, from the best keys `before` it and the keys of its optima. Tells who needs another."""
        search, best = self._search, self._search.incumbent.key
        unchanged = search.alike(before, best) | (before == best)
        converged = self._converged.index_add_(0, owner, is_defined(optima).long())
        hits = self._hits.where(unchanged, 0).index_add_(0, owner, search.alike(optima, best[owner]).long())
        self._hits, self._idle = hits, torch.where(unchanged, self._idle + 1, 0)
        enough = AGREEING + FEW_VARIABLES // search.size
        sure = ((hits == converged) & (hits >= enough)) | ((hits >= MOST * converged) & (hits >= MANY))
        doublings = (hits < RARE * converged).long() + (hits < VERY_RARE * converged).long()
        patience = max(PATIENCE_ROUNDS, (PATIENCE_STARTS + enough) / starts) * 2**doublings
        return ~sure & (self._idle < patience)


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
