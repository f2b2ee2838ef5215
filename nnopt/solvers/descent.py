"""Descent in the continuous variables, by the best method that the model's derivatives allow."""

import math

import torch
from torch import Tensor

from nnopt.problem.batches import take
from nnopt.problem.gate import Expansion, Gate
from nnopt.problem.limits import FEASIBLE_BELOW, Evaluation
from nnopt.problem.slopes import FINE_STEP
from nnopt.solvers.interior import COLD, Outcome
from nnopt.solvers.loop import Step, Steps
from nnopt.solvers.mending import mend
from nnopt.solvers.newton import Structure
from nnopt.solvers.pattern import pattern_search
from nnopt.solvers.restoration import minimize_or_restore
from nnopt.solvers.streams import Streams
from nnopt.solvers.surrogate import surrogate_descent

# A finite-difference step that sees past a rough simulator's noise, as a share of the variable's range.
COARSE_STEP = 2e-3


def descend(
    gate: Gate, x: Tensor, owner: Tensor, distance: float, rivals: bool, found: Evaluation | None = None
) -> Steps[Tensor]:
    """From designs `x` (D, n), about `distance` of the box from an optimum. Discrete variables stay put.

    Returns the ranks of the local optima reached, or inf. If an instance's starts are `rivals` for
    one answer, its stragglers are dropped. Passing what was `found` at `x` saves a simulator that call.
    """
    if not len(gate.space.free):
        found = gate.evaluate(x, owner)
        yield Step(found)
        return torch.full_like(found.rank, math.inf)
    if gate.evaluator.traits.order == 2:
        outcome = yield from _newton(gate, x, owner, distance, rivals)
    else:
        outcome = yield from surrogate_descent(gate, x, owner, distance, FINE_STEP, found if gate.reusable else None)
    rank = outcome.rank.where(outcome.converged, math.inf)
    # A local minimum of the violation is noted too: there is nothing more to polish there.
    gate.claim(owner, rank.masked_fill(outcome.blocked, FEASIBLE_BELOW), outcome.multipliers)
    if gate.near_zero:
        yield from mend(gate, x.index_copy(0, gate.space.free, outcome.x), owner, rank)
    return rank


def _newton(gate: Gate, x: Tensor, owner: Tensor, distance: float, rivals: bool) -> Steps[Outcome]:
    space, limits, free = gate.space, gate.limits, gate.space.free
    structure = Structure(
        low=space.low[free],
        high=space.high[free],
        equalities=limits.equalities,
        nonlinear=limits.nonlinear,
        spread=limits.spread,
        tolerance=limits.problem.relative,
        slopes=gate.evaluator.traits.slopes,
        linear_equalities=limits.linear_equalities,
        least=None if space.least is None else space.least[free],
    )

    def whole(moved: Tensor, rows: Tensor) -> Tensor:
        return moved if len(free) == space.size else take(x, rows).index_copy_(0, free, moved)

    def expand(moved: Tensor, rows: Tensor, weights: Tensor | None) -> Expansion:
        return gate.expand(whole(moved, rows), owner.gather(0, rows), weights)

    # Once half of an instance's starts have converged, the rest go on only while they lead.
    half = owner.bincount(minlength=gate.size) / 2
    lacking = half.clone()
    best = torch.full_like(gate.best_rank, math.inf)

    def cull(rows: Tensor, rank: Tensor, converged: Tensor, their_rank: Tensor) -> Tensor:
        lacking.sub_(owner[converged].bincount(minlength=gate.size))
        best.scatter_reduce_(0, owner[converged], their_rank, "amin")
        return (lacking[owner[rows]] > 0) | (rank < best[owner[rows]])

    def worth_restoring() -> Tensor:
        return (lacking > 0.8 * half)[owner]

    # On curved equalities, how soon a start converges says too little about where the others are going.
    several = rivals and len(owner) > gate.size and not limits.equalities
    outcome = yield from minimize_or_restore(
        structure, expand, x[free], distance, *((cull, worth_restoring) if several else ())
    )
    # A descent that stalled has not had its discrete variables' terms measured, which may make it feasible.
    unmeasured = (outcome.rank < FEASIBLE_BELOW) & (gate.near_zero and space.any_discrete)
    if len(at := (outcome.converged | outcome.blocked | unmeasured).nonzero()[:, 0]):
        rank = gate.evaluate(whole(take(outcome.x, at), at), owner[at]).rank.minimum(outcome.rank[at])
        outcome.rank[at] = rank
        outcome.converged.logical_and_(outcome.rank < FEASIBLE_BELOW)
    return outcome


def polish(gate: Gate, instances: Tensor, random: Streams) -> Steps[None]:
    """Carries on from best designs at which descent failed: at a kink, a cliff or in noise."""

    def unsettled() -> Tensor:
        claimed = gate.best_rank + math.inf if gate.claims is None else gate.claims[0]
        done = gate.settled() | (~gate.feasible & (claimed == FEASIBLE_BELOW))
        rows = instances[~done[instances]]
        return rows[gate.can_afford(rows)]

    if not len(gate.space.free) or not len(owner := unsettled()):
        return
    if gate.evaluator.simulation:
        yield from surrogate_descent(gate, take(gate.best_x, owner), owner, COLD, COARSE_STEP)
    else:
        # The best design may be one that descent only passed through, or a sample that it never saw.
        yield from descend(gate, take(gate.best_x, owner), owner, COLD / 100, rivals=False)
    if len(owner := unsettled()):
        yield from pattern_search(gate, owner, random)
