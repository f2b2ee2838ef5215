"""The solvers for a front's ends and for its points, which need few starts each since they share their designs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from nnopt.engine.loop import Steps
from nnopt.engine.search import Search
from nnopt.model.interface import Model
from nnopt.nlp.batch import COLD
from nnopt.solvers.annealing.method import Annealing
from nnopt.solvers.defaults import default_solver
from nnopt.solvers.enumeration import Enumeration, can_enumerate
from nnopt.solvers.local.borrowing import borrow, can_borrow
from nnopt.solvers.local.descent import descend, polish
from nnopt.solvers.local.method import DESCENT_CALLS, Local
from nnopt.solvers.local.neighborhood import climb
from nnopt.solvers.local.starts import latin_hypercube
from nnopt.solvers.protocol import Habits, run
from nnopt.solvers.solve import search_and_refine
from nnopt.solvers.surrogate.method import Surrogate

AGREEING = 3  # starts that reach an end's best design, which spare it the default solver
END_DESCENTS = 2  # for a costly model
FRESH_STARTS = 3  # for each point, until the front is roughly known
NEAR = COLD / 10  # how far the front's nearest design is then taken to be from the optimum
# For a costly model then: the first trust region, and the calls for each variable and as many more.
NEAR_RADIUS, NEAR_CALLS = 0.05, 3


@dataclass(frozen=True)
class End:
    """For one objective alone, with a `share` of the budget and the time.

    Given `keep`, it enumerates a small discrete space instead, and tells that the outputs, designs and verdicts.
    """

    share: float = 1.0
    keep: Callable[[dict[str, Tensor], Tensor, Tensor], None] | None = None

    habits: ClassVar[Habits] = Habits(ends=True, refines=True, autograd=False)

    def search(self, search: Search) -> Steps[None]:
        def watch(x: Tensor) -> None:
            if self.keep and (found := search.referee.latest):
                self.keep(search.limits.unstack(found.values) | search.space.decode(x), x, found.feasible)

        budget = search.budget
        if self.keep and can_enumerate(search.model, 1, budget.calls):
            yield from run(Enumeration(watch), search)
            return
        # Without a feasible design there is no front to save anything for, so the share doubles.
        for share in sorted({min(1, self.share * 2**doublings) for doublings in range(5)}):
            calls, deadline = budget.until(share)
            with search.within(stage := budget.stage(budget.used + calls, deadline)):
                yield from self._find(search)
            if search.incumbent.feasible.all() or not (
                stage.late or stage.refused is not None or calls < DESCENT_CALLS
            ):
                return

    def _find(self, search: Search) -> Steps[None]:
        solver = default_solver(search.model, 1)
        if search.costly and not search.space.permutations:
            solver = Surrogate(descents=END_DESCENTS)
        elif (
            isinstance(solver, Local)
            and not len(search.space.stepped)
            and search.remaining > DESCENT_CALLS * solver.starts
        ):
            x = latin_hypercube(search.space, solver.starts, 0, search.random).flatten(1)
            optima = yield from descend(search, x, search.everyone(solver.starts), COLD, rivals=True)
            if search.alike(optima, search.incumbent.key).sum() >= AGREEING:
                return
        yield from search_and_refine(search, solver, refine=True)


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
        elif not self.near and search.remaining > FRESH_STARTS * DESCENT_CALLS:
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
