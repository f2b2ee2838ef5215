"""The solver that the benchmarks show to be best for each kind of problem and batch."""

from nnopt.model.interface import Model
from nnopt.native.lanes import WIDTH
from nnopt.solvers.annealing.method import Annealing
from nnopt.solvers.local.method import Local
from nnopt.solvers.protocol import Solver

# Rounds end as soon as they agree, so these are reached only on rugged landscapes.
ROUNDS, COSTLY_ROUNDS = 48, 24
# A small batch is bound by overhead, so that more starts come almost free.
SMALL_BATCH, STARTS_IF_SMALL, STARTS_IF_LARGE = 64, 32, 8
# A large model gets as many starts as make this many operations in a Newton step, but two can at least disagree.
STEP_WORK, FEWEST_STARTS = 2**25, 2
# A compiled model's starts in a large batch, and its operations in a Newton step for each element that it produces.
COMPILED_STARTS, COMPILED_WORK = 16, 128


def default_solver(model: Model, instances: float) -> Solver:
    space = model.space
    if space.permutations:
        return Annealing()
    if model.calls.costly:
        return Local(rounds=COSTLY_ROUNDS)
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
