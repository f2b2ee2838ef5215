"""The test behind CONVERGED, made at the very design that is returned.

A descent that has converged only makes a claim. It holds if the design meets the Karush–Kuhn–Tucker conditions with
that descent's multipliers λ (Nocedal and Wright, Numerical Optimization, theorem 12.1):

    r = ∇f + Jᵀλ = 0 wherever no bound is in the way,    λ·g = 0,    λ ≥ 0 for inequalities.

What is left of them is measured as the objective that could still be gained: |λ·g|, and for each variable the lesser
of r²/2H and |r| times the distance that it can go; along a narrow valley, Newton's rᵀH⁻¹r/2. Distances are the
design's own (`Space.reach`), so a wide box makes nothing pass. Exact derivatives must also show that the design is no
saddle point or maximum along the limits that bind (their theorem 12.5).
"""

import torch
from torch import Tensor

from nnopt.engine.gains import BINDING, Optimum, Sensitivity, sensitivity
from nnopt.engine.loop import Pause, Steps
from nnopt.engine.search import Search
from nnopt.problem.batches import finite, take

# The gain that is too small to matter is this share of the objective.
OF_OBJECTIVE = 1e-7
# For an optimum of 0 it is a share of the variation nearby, with exact derivatives and with differences, up to a cap.
EXACT_FLOOR, SAMPLED_FLOOR, FLOOR_CAP = 1e-14, 1e-10, 1e-9
# An objective that varies by less than this share of itself within reach is on a plateau, where nothing can be told.
PLATEAU = 1e-12
ROUNDING = 1e-14
# The relative error of multipliers that come from exact derivatives, and from differences.
EXACT_ERROR, SAMPLED_ERROR = 1e-5, 1e-3
# Steps for differences, as shares of the reach. At a kink the short one finds a slope that the long ones average away.
SHORT_STEP, LONG_STEP = 1e-6, 1e-3
# Beside the largest curvature: the weight ρ that holds a step to the binding limits, and a curvature that counts as 0.
STIFFNESS, FLAT = 1e8, 1e-5


def confirm(search: Search) -> Steps[tuple[Tensor, Sensitivity | None]]:
    """Which instances' best designs are local optima, and for a single one, what its limits cost."""
    space, facts, best, claims, budget = search.space, search.facts, search.incumbent, search.claims, search.budget
    passed = best.feasible if budget.refused is None else best.feasible & ~budget.refused
    if len(space.stepped):
        passed &= (claims.climbed == best.x)[space.stepped].all(0)
    if not len(space.free):
        return passed, None
    owner = (passed & claims.settled(best) & (not facts.may_cut)).nonzero()[:, 0]
    owner = owner[budget.ask(owner, 1 if facts.derivatives == 2 else 3 * len(space.free))]
    if not len(owner):
        return torch.zeros_like(passed), None
    yield Pause.PAUSE
    multipliers = take(claims.multipliers, owner)
    multipliers = multipliers.where(search.limits.equality, multipliers.clamp(min=0))
    held, optimum = (_by_derivatives if facts.derivatives == 2 else _by_differences)(search, owner, multipliers)
    known = sensitivity(search, optimum) if optimum and held[0] and search.limits.count else None
    return torch.zeros_like(passed).index_copy_(0, owner, held), known


def _by_derivatives(search: Search, owner: Tensor, multipliers: Tensor) -> tuple[Tensor, Optimum | None]:
    x, nonlinear, slopes = take(search.incumbent.x, owner), search.limits.nonlinear, search.facts.slopes
    weights = torch.cat([torch.ones_like(x[:1]), multipliers[:nonlinear]])
    found, jacobian, hessian = search.expand(x, owner, weights)
    assert hessian is not None
    pulls = (jacobian * weights[:, None]).where(weights[:, None] != 0, 0)
    residual, pull = pulls.sum(0), pulls.abs().sum(0)
    if slopes is not None:
        residual.addmm_(slopes.T, multipliers[nonlinear:])
        pull.addmm_(slopes.T.abs(), multipliers[nonlinear:].abs())
    hessian = finite(hessian)
    slack = (multipliers * found.residuals).abs().sum(0)
    held = _stationary(search, x, found.objective, jacobian[0], residual, EXACT_ERROR * pull, hessian, slack)
    held &= ~_curves_down(search, x, found.residuals, jacobian, hessian)
    if search.instances > 1:
        return held, None
    whole = hessian[..., 0] if hessian.ndim == 3 else hessian[:, 0].diag()
    return held, Optimum(search.facts.with_linear(jacobian)[..., 0], whole, multipliers[:, 0])


def _curves_down(search: Search, x: Tensor, residuals: Tensor, jacobian: Tensor, hessian: Tensor) -> Tensor:
    """Whether H + ρ AᵀA is indefinite for a large ρ, and the Jacobian A of the limits and bounds that bind."""
    space, down = search.space, torch.zeros_like(x[0], dtype=torch.bool)
    at = (hessian.amin(0) < 0).nonzero()[:, 0] if hessian.ndim == 2 else torch.arange(len(down), device=x.device)
    if not len(at):
        return down
    # From here on the batch comes first, as matrix products need.
    x, residuals, hessian = take(x, at), take(residuals, at).T, hessian.movedim(-1, 0)[at]
    reach = space.reach(x)[space.free].T.contiguous()
    rows = search.facts.with_linear(finite(take(jacobian, at))).movedim(-1, 0).contiguous().mul_(reach[:, None])
    norms = torch.linalg.vector_norm(rows, dim=2).clamp(min=1e-300)
    binds = search.limits.equality.T | (residuals > -BINDING * norms[:, 1:])
    rows = rows[:, 1:].mul_((binds * STIFFNESS**0.5 / norms[:, 1:])[..., None])
    hessian = hessian * (reach.square() if hessian.ndim == 2 else reach[:, None] * reach[..., None])
    size = hessian.flatten(1).abs().amax(1) + norms[:, 0]
    matrix = rows.mT @ rows
    diagonal = matrix.diagonal(dim1=1, dim2=2)
    (diagonal if hessian.ndim == 2 else matrix).addcdiv_(hessian, size.view(-1, *[1] * (hessian.ndim - 1)))
    room = (x - space.low).minimum(space.high - x)[space.free].T
    diagonal += STIFFNESS * (room <= BINDING * reach) + FLAT
    return down.index_copy_(0, at, torch.linalg.cholesky_ex(matrix).info != 0)


def _by_differences(search: Search, owner: Tensor, multipliers: Tensor) -> tuple[Tensor, Optimum | None]:
    space, free, x = search.space, search.space.free, take(search.incumbent.x, owner)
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
    weights = torch.cat([torch.ones_like(x[:1]), multipliers])[:, None]
    curvature, error = (weights * second).sum(0), SAMPLED_ERROR * (weights * jacobian).abs().sum(0)
    slack = (multipliers * found.residuals).abs().sum(0)
    held = search.alike(before.key[owner], search.incumbent.key[owner])
    for estimate in (short, jacobian):
        residual = (weights * estimate).sum(0)
        held &= _stationary(search, x, found.objective, jacobian[0], residual, error, curvature, slack)
    # A step that gained next to nothing must not take the place of the design that passed.
    search.incumbent.adopt(owner[held], before.among(owner[held]))
    return held, Optimum(jacobian[..., 0], curvature[:, 0].diag(), multipliers[:, 0]) if search.instances == 1 else None


def _stationary(
    search: Search,
    x: Tensor,
    objective: Tensor,
    gradient: Tensor,
    residual: Tensor,
    error: Tensor,
    hessian: Tensor,
    slack: Tensor,
) -> Tensor:
    """`gradient` is ∇f and `residual` r, each (F, n). `hessian` is H or its diagonal, and `slack` is |λ·g|."""
    space, size = search.space, objective.abs()
    reach = space.reach(x)[space.free]
    curvature = hessian.abs() if hessian.ndim == 2 else (hessian.abs() * reach).sum(1) / reach
    variation = (gradient.abs() * reach + curvature * reach.square()).sum(0)
    # Huge multipliers that cancel one another must not hide the objective's pull.
    unexplained = (residual.abs() - error.minimum(SAMPLED_ERROR * variation / reach)).relu()
    room = torch.where(residual > 0, (x - space.low)[space.free], (space.high - x)[space.free]).minimum(reach)
    gains = (unexplained * room).fmin(unexplained.square() / (2 * curvature)).where(room > 0, 0)
    floor = EXACT_FLOOR if search.facts.derivatives == 2 else SAMPLED_FLOOR
    negligible = OF_OBJECTIVE * size.minimum(variation) + (floor * variation).clamp(max=FLOOR_CAP) + ROUNDING * size
    gain = gains.sum(0)
    if hessian.ndim == 3:
        gain = gain.fmax(_newton_gain(unexplained.copysign(residual), hessian, room))
    return (gain + slack <= negligible) & (variation > PLATEAU * size)


def _newton_gain(residual: Tensor, hessian: Tensor, room: Tensor) -> Tensor:
    """rᵀH⁻¹r/2, with H damped so that each variable stays about within its `room`. NaN where H is indefinite."""
    slopes, matrix = (residual * room).T, (hessian * room * room[:, None]).permute(2, 0, 1)
    diagonal = matrix.diagonal(dim1=1, dim2=2)
    diagonal += slopes.abs() + ROUNDING * diagonal.abs() + 1e-300
    factor, failed = torch.linalg.cholesky_ex(matrix)
    gain: Tensor = torch.linalg.solve_triangular(factor, slopes[..., None], upper=False).square().sum((1, 2)) / 2
    return gain.minimum(slopes.abs().sum(1)).masked_fill(failed != 0, torch.nan)
