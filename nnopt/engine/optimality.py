"""The test behind CONVERGED, made at the very design that is returned.

A descent that has converged only makes a claim. It holds if the design passes `nlp.optimality` with that descent's
multipliers: by exact derivatives, or else by differences. The corrector makes that test itself.
"""

from functools import partial

import torch
from torch import Tensor

from nnopt.engine.gains import Later, Optimum, from_copy, sensitivity
from nnopt.engine.loop import Pause, Steps
from nnopt.engine.programs import dense_structure, evaluations, pose, weights_for
from nnopt.engine.search import Search
from nnopt.nlp.batch import Programs
from nnopt.nlp.examining import certify
from nnopt.problem.batches import finite, on_host, take
from nnopt.problem.ranking import Evaluation

# Steps for differences, as shares of the reach. At a kink the short one finds a slope that the long ones average away.
SHORT_STEP, LONG_STEP = 1e-6, 1e-3


def confirm(search: Search) -> Steps[tuple[Tensor, Later | None]]:
    """Which instances' best designs are local optima, and for a single one, what its limits cost."""
    space, facts, best, claims, budget = search.space, search.facts, search.incumbent, search.claims, search.budget
    passed = best.feasible if budget.refused is None else best.feasible & ~budget.refused
    if len(space.stepped):
        passed &= (claims.climbed == best.x)[space.stepped].all(0)
    if not len(space.free):
        return passed, None
    passed, tested = passed & claims.settled(best), torch.zeros_like(passed)
    if claims.tested is not None and search.instances > 1 and not facts.may_cut:  # one instance wants its gains too
        tested = passed & (claims.tested == best.x).all(0)
    owner = (passed & ~tested).nonzero()[:, 0]
    owner = owner[budget.ask(owner, 1 if facts.derivatives == 2 else 3 * len(space.free))]
    if not len(owner) or facts.may_cut:
        return tested, None
    yield Pause.PAUSE
    held, known = (_by_derivatives if facts.derivatives == 2 else _by_differences)(search, owner)
    return tested.index_copy_(0, owner, held), known


def _by_derivatives(search: Search, owner: Tensor) -> tuple[Tensor, Later | None]:
    x, limits = take(search.incumbent.x, owner), search.limits
    programs, point, compiled = pose(search, x, owner)
    weights = weights_for(programs, take(search.claims.multipliers, owner))
    if compiled:
        search.budget.charge(owner, torch.ones_like(owner), passes=2)
        held = torch.from_numpy(certify(programs, point, weights))
        if not _wants_gains(search, held):
            return held, None
        return held, partial(from_copy, search.space, limits, compiled, x, search.incumbent.values.clone(), weights)
    factors = torch.from_numpy(weights).to(x.device)
    found, jacobian, hessian = search.expand(x, owner, factors[: 1 + limits.nonlinear])
    assert hessian is not None
    jacobian = search.facts.with_linear(jacobian)
    held = torch.from_numpy(certify(programs, point, weights, evaluations(limits, found, jacobian, hessian))).to(
        x.device
    )
    if not _wants_gains(search, held):
        return held, None
    whole = finite(hessian[..., 0] if hessian.ndim == 3 else hessian[:, 0].diag())
    return held, _gains(search, Optimum(jacobian[..., 0], whole, factors[1:, 0]))


def _wants_gains(search: Search, held: Tensor) -> bool:
    return search.instances == 1 and search.limits.count > 0 and bool(held)


def _gains(search: Search, optimum: Optimum) -> Later:
    """Each figure costs one evaluation now, if the budget has it."""

    def evaluate(x: Tensor) -> Evaluation | None:
        return search.evaluate_codes(x) if search.budget.remaining >= 1 else None

    best = search.incumbent.copy()
    return sensitivity(search.space, search.limits, best.x, best.values, optimum, evaluate).itself


def _by_differences(search: Search, owner: Tensor) -> tuple[Tensor, Later | None]:
    space, limits, free, x = search.space, search.limits, search.space.free, take(search.incumbent.x, owner)
    found = search.recall(x, owner) or search.evaluate_codes(x, owner)
    before = search.incumbent.copy()

    def slopes(step: Tensor) -> Tensor:
        """(1 + M, F, n), to a step in each variable."""
        moved = space.each_stepped(x, free, step).flatten(1).clamp(space.low, space.high)
        there = search.evaluate_codes(moved, owner.repeat(len(free)))
        return (there.functions.view(-1, *step.shape) - found.functions[:, None]) / step

    reach, below, above = space.reach(x)[free], (x - space.low)[free], (space.high - x)[free]
    ahead = LONG_STEP * torch.where(above >= below, reach, -reach)
    behind = torch.where(below.minimum(above) >= ahead.abs(), -ahead, 2 * ahead)
    short, forward, backward = slopes(ahead * (SHORT_STEP / LONG_STEP)), slopes(ahead), slopes(behind)
    # The parabola through the design and the two long steps.
    second = 2 * (forward - backward) / (ahead - behind)
    jacobian = forward - second * ahead / 2
    programs = Programs(dense_structure(search, diagonal=True), limits.tolerance, limits.spread)
    weights = weights_for(programs, take(search.claims.multipliers, owner))
    factors = torch.from_numpy(weights).to(x.device)
    curvature = (factors[:, None] * second).sum(0)
    held = search.alike(before.key[owner], search.incumbent.key[owner])
    for estimate in (short, jacobian):
        fed = evaluations(limits, found, estimate, curvature)
        held &= torch.from_numpy(certify(programs, on_host(x[free]), weights, fed, exact=False)).to(x.device)
    # A step that gained next to nothing must not take the place of the design that passed.
    search.incumbent.adopt(owner[held], before.among(owner[held]))
    if not _wants_gains(search, held):
        return held, None
    return held, _gains(search, Optimum(jacobian[..., 0], curvature[:, 0].diag(), factors[1:, 0]))
