"""The solver that the benchmarks show to be best for each kind of problem and batch."""

import math
from dataclasses import dataclass
from typing import ClassVar

from nnopt.engine.loop import Steps
from nnopt.engine.search import Search
from nnopt.model.interface import Model
from nnopt.native.lanes import WIDTH
from nnopt.problem.checks import describe
from nnopt.solvers.annealing.method import Annealing
from nnopt.solvers.enumeration import Enumeration, can_enumerate
from nnopt.solvers.local.method import Local
from nnopt.solvers.protocol import Habits, Solver, run
from nnopt.solvers.surrogate.method import Surrogate

# Rounds end as soon as they agree, so these are reached only on rugged landscapes.
ROUNDS, COSTLY_ROUNDS = 48, 24
# A small batch is bound by overhead, so that more starts come almost free.
SMALL_BATCH, STARTS_IF_SMALL, STARTS_IF_LARGE = 64, 32, 8
# A large model gets as many starts as make this many operations in a Newton step, but two can at least disagree.
STEP_WORK, FEWEST_STARTS = 2**25, 2
# A compiled model's starts in a large batch, and its operations in a Newton step for each element that it produces.
COMPILED_STARTS, COMPILED_WORK = 16, 128
# A budget is tight with no more calls than this for each variable, and as many more.
TIGHT = 50
# A fit takes milliseconds for each call. So it serves at most this many variables and calls, and where differences
# would do, this many instances: under a tight budget, and otherwise.
FITTED_VARIABLES, FITTED_CALLS, TIGHT_INSTANCES, FITTED_INSTANCES = 40, 800, 64, 8


@dataclass(frozen=True)
class InTurn:
    """The second solver goes on from the first one's best designs, if calls are left."""

    first: Solver
    second: Solver

    habits: ClassVar[Habits] = Habits(ends=True, refines=True, autograd=False)

    @property
    def description(self) -> str:
        return f"{describe(self.first)}, then {describe(self.second)}"

    def search(self, search: Search) -> Steps[None]:
        yield from run(self.first, search)
        everyone = search.everyone()
        if len(going := everyone[search.budget.ask(everyone)]):
            with search.only(going) as part:
                yield from run(self.second, part)


def default_solver(model: Model, instances: float, calls: float | None = None) -> Solver:
    """`calls` is the user's budget for each instance; None for a predictor's labels and the queries that it missed."""
    space = model.space
    if space.permutations:
        return Annealing()
    if calls is not None and can_enumerate(model, instances, calls):
        return Enumeration()
    if model.calls.costly:
        return _for_costly(model, instances, calls)
    if len(space.stepped) and not len(space.free):
        return Annealing()
    free = len(space.free)
    if not model.needs_autograd:
        most = STARTS_IF_SMALL if instances <= SMALL_BATCH else COMPILED_STARTS
        starts = min(most, STEP_WORK // (COMPILED_WORK * model.facts.footprint))
        return Local(starts=WIDTH * max(1, starts // WIDTH), rounds=ROUNDS)
    work = free * (model.facts.footprint + free**2 // 8)  # the Hessian, and its Cholesky factor
    starts = min(STARTS_IF_SMALL if instances <= SMALL_BATCH else STARTS_IF_LARGE, STEP_WORK // (1 + work))
    return Local(starts=max(FEWEST_STARTS, starts), rounds=ROUNDS)


def _for_costly(model: Model, instances: float, calls: float | None) -> Solver:
    """A surrogate needs the fewest calls. Differences take less time for each, and can show an optimum to be one."""
    space, descents = model.space, Local(rounds=COSTLY_ROUNDS)
    if len(space.free) + len(space.stepped) > FITTED_VARIABLES:
        return descents
    if calls is None:
        return Surrogate(descents=1) if model.facts.rough and len(space.free) else descents
    designs, tight = calls / model.calls.replications, TIGHT * (space.size + 1)
    if model.facts.rough or not len(space.free):
        if designs <= FITTED_CALLS:
            return Surrogate()
        fitted = Surrogate(calls=tight if math.isinf(designs) else FITTED_CALLS)
        if len(space.free):
            return fitted
        return InTurn(fitted, descents if math.isinf(designs) else Annealing())
    if designs <= tight and (instances <= TIGHT_INSTANCES or len(space.stepped)):
        return Surrogate()
    if instances <= FITTED_INSTANCES:
        return InTurn(Surrogate(descents=1, calls=tight), descents)
    return descents
