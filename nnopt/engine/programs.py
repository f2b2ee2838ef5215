"""The seam to `nlp`: designs as a batch of programs in the free variables, paid for from a search's budget."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnopt.engine.search import Search
from nnopt.model.interface import Compiled
from nnopt.nlp.batch import Programs
from nnopt.nlp.structure import Structure, dense
from nnopt.problem.batches import on_host, take, with_rows
from nnopt.problem.checks import Array
from nnopt.problem.limits import Limits
from nnopt.problem.ranking import Evaluation

MAX_DENSE = 5_000  # free variables of a model that has no compiled copy
WATCHED = 64  # a callback sees every iteration of up to this many programs


class Posing(NamedTuple):
    programs: Programs
    start: Array  # (variables, n): the free ones, and any that stand for kinks
    compiled: Compiled | None


def pose(search: Search, x: Tensor, owner: Tensor, held: bool = False) -> Posing:
    """Designs (D, n) of a model with second derivatives. For `held`, see `Model.compiled`."""
    limits, budget, free = search.limits, search.budget, search.space.free
    request = search.referee.request(budget, x, owner)
    search.model.prepare(request)

    def owners(positions: Array) -> Tensor:
        return owner if len(positions) == len(owner) else owner[torch.from_numpy(positions).to(owner.device)]

    def grant(positions: Array, most: int) -> Array:
        return on_host(budget.share(owners(positions), most))

    def charge(positions: Array, calls: Array) -> None:
        budget.charge(owners(positions), torch.from_numpy(calls.astype(np.int64)), passes=2)

    def feed(moved: Array, positions: Array, weights: Array) -> Array:
        at, points, factors = (torch.from_numpy(part).to(x.device) for part in (positions, moved, weights))
        wanted = factors[: 1 + limits.nonlinear] if weights.any() else None
        found, jacobian, hessian = search.expand(take(x, at).index_copy_(0, free, points), owner[at], wanted)
        if hessian is None or not found.defined.any():
            hessian = x.new_zeros(*[len(free)] * (1 if search.facts.separable else 2), len(positions))
        return evaluations(limits, found, search.facts.with_linear(jacobian), hessian)

    limited = grant if budget.calls < np.inf else None
    if compiled := search.model.compiled(x, request.parameters, held):
        _, posed, elements = compiled
        stepwise = search.watched and len(owner) <= WATCHED
        inputs = posed.inputs(elements)
        programs = Programs(posed.structure, limits.tolerance, limits.spread, inputs, None, limited, charge, stepwise)
        return Posing(programs, posed.start(elements), compiled)
    structure = dense_structure(search, search.facts.separable)
    return Posing(Programs(structure, limits.tolerance, limits.spread, None, feed, limited), on_host(x[free]), None)


def weights_for(programs: Programs, multipliers: Tensor) -> Array:
    """(1, λ)."""
    equality = programs.structure.equality[:, None]
    given = on_host(with_rows(multipliers, len(equality)))
    return np.vstack([np.ones(given.shape[1]), np.where(equality, given, given.clip(0))])


def dense_structure(search: Search, diagonal: bool) -> Structure:
    limits, count = search.limits, len(search.space.free)
    if count > MAX_DENSE:
        raise ValueError(
            f"a model that cannot be compiled may have {MAX_DENSE:,} real variables, got {count:,}. "
            f"The obstacle is {search.model.route.obstacle or 'that it has no derivatives'}"
        )
    absolute = on_host(limits.absolute[:, 0]) / limits.tolerance
    return dense(*search.space.free_bounds, on_host(limits.equality[:, 0]), absolute, diagonal)


def evaluations(limits: Limits, found: Evaluation, jacobian: Tensor, hessian: Tensor) -> Array:
    """As a dense structure takes them, from a Jacobian (1 + M, F, n) and a Hessian (F, F, n) or its diagonal."""
    objective = found.objective.where(found.defined, torch.nan)
    return stacked(objective, found.residuals, limits.ends(found.values), jacobian, hessian)


def stacked(objective: Tensor, residuals: Tensor, ends: Tensor, jacobian: Tensor, hessian: Tensor) -> Array:
    if hessian.ndim == 3:
        rows, columns = torch.tril_indices(len(hessian), len(hessian), device=hessian.device)
        hessian = hessian[rows, columns]
    return on_host(torch.cat([objective[None], residuals, ends.expand_as(residuals), jacobian.flatten(0, 1), hessian]))
