"""The derivatives of an optimum: by its parameters, for autograd, and by its limits, as gains.

`nlp.sensitivity` states the equations. Nothing is calculated until it is asked for.
"""

import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnopt.engine.programs import Posing, pose, weights_for
from nnopt.engine.search import Search
from nnopt.model.budget import Allowance, Budget
from nnopt.model.interface import Model
from nnopt.nlp.examining import responses
from nnopt.problem.batches import finite, on_host, take, with_rows
from nnopt.problem.definition import Problem
from nnopt.problem.devices import PIECE
from nnopt.problem.limits import Limits

# Two readings agree within this share of themselves, and this share of the terms that may have cancelled in them.
AGREEMENT, OF_TERMS = 1e-4, 1e-7
UNCHANGED = 1e-5  # how closely the model must give the values that it gave before
SHOWN = 8  # rows, in a message


class Optima(NamedTuple):
    """N answers."""

    model: Model | None  # if it has second derivatives
    x: Tensor
    parameters: Tensor
    values: Tensor
    multipliers: Tensor | None
    converged: Tensor


def followed_codes(problem: Problem, parameters: Any, codes: Tensor) -> tuple[Tensor, Tensor] | None:
    """The `codes` (P, N), made anew from the user's tensors that require a gradient; and which rows those are."""
    if not isinstance(parameters, Mapping) or not torch.is_grad_enabled():
        return None
    followed = {name: value for name, value in parameters.items() if isinstance(value, Tensor) and value.requires_grad}
    if not followed or not codes.shape[1]:
        return None
    for name in followed.keys() & problem.spaces(codes.device)[1].tables.keys():
        raise ValueError(f"parameter {name!r} is a Choice, so it can have no gradient; detach it")
    codes, slices = codes.clone(), problem.spaces(codes.device)[1].slices
    wanted = torch.zeros_like(codes[:, 0], dtype=torch.bool)
    for name, value in followed.items():
        wanted[rows := slices[name]] = True
        codes[rows] = value.to(codes).reshape(-1, rows.stop - rows.start).T if value.ndim else value.to(codes)
    return codes, wanted


class Optimum(torch.autograd.Function):
    """From the parameters to the designs and their values."""

    @staticmethod
    def forward(ctx: Any, parameters: Tensor, followed: Tensor, optima: Optima) -> tuple[Tensor, Tensor]:
        ctx.optima, ctx.followed = optima, followed
        return optima.x.clone(), optima.values.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, by_x: Tensor, by_values: Tensor) -> tuple[Tensor, None, None]:
        optima: Optima = ctx.optima
        if optima.model is None:
            raise RuntimeError(
                "the optimum has no gradient, since that takes a model with exact second derivatives, which a "
                "Simulator is not. Detach the parameters, or take differences of answers"
            )
        wanted = (by_x != 0).any(0) | (by_values != 0).any(0)
        gradient = torch.zeros_like(optima.parameters).masked_fill_(wanted, math.nan)
        for at, search in _searches(optima, wanted):
            gradient[:, at] = _gradient(search, _among(optima, at), take(by_x, at), take(by_values, at))
        gradient[~ctx.followed] = 0
        if (lacking := gradient.isnan().any(0)).any():
            message = _why_not(lacking & ~optima.converged, lacking & optima.converged)
            if lacking[wanted].all():
                raise RuntimeError(message)
            warnings.warn(f"{message}. The gradient is NaN there", RuntimeWarning, stacklevel=1)
        return gradient, None, None


def _why_not(unconverged: Tensor, degenerate: Tensor) -> str:
    def rows(mask: Tensor) -> str:
        found = mask.nonzero()[:, 0].tolist()
        listed = ", ".join(map(str, found[:SHOWN])) + ", …" * (len(found) > SHOWN)
        return f" in row{'s' * (len(found) > 1)} {listed}" if len(mask) > 1 else ""

    causes = {
        "the status is not CONVERGED{}, so the design may be no optimum": unconverged,
        "it is degenerate{}: it is not unique, or a limit is just beginning to bind or repeats another": degenerate,
    }
    return "the optimum has no gradient, since " + "; and ".join(
        cause.format(rows(mask)) for cause, mask in causes.items() if mask.any()
    )


def _among(optima: Optima, at: Tensor) -> Optima:
    assert optima.multipliers is not None
    x, parameters, values, multipliers = (take(part, at) for part in (*optima[1:4], optima.multipliers))
    return Optima(optima.model, x, parameters, values, finite(multipliers), optima.converged[at])


def _searches(optima: Optima, wanted: Tensor) -> Iterator[tuple[Tensor, Search]]:
    """Of the `wanted` instances that have converged, in chunks that fit in memory."""
    if optima.model is None or not len(rows := (wanted & optima.converged).nonzero()[:, 0]):
        return
    model, free = optima.model.snapshot() or optima.model, len(optima.model.space.free)
    each = model.facts.footprint + (free * (free + model.facts.limits.count) if model.needs_autograd else 0)
    for at in rows.split(max(1, PIECE[rows.device.type] // each)):
        yield at, Search(model, take(optima.parameters, at), 0 * at, Budget(Allowance(), len(at), at.device))


def _values(search: Search, x: Tensor, parameters: Tensor) -> Tensor:
    request = search.referee.request(search.budget, x, None)
    return search.model.evaluate(request._replace(parameters=parameters)).values


def _has_changed(search: Search, before: Tensor, now: Tensor) -> bool:
    """A model without a compiled copy is called again, and may have changed since."""
    size = before.abs() + search.limits.typical[:, None]
    return bool(((now - before).abs() > UNCHANGED * size).any())


def _readings(search: Search, optima: Optima, given: Tensor | None) -> tuple[Posing, Tensor, Tensor]:
    """The programs, their weights (1 + M, n), and both readings (2, F + M, n) of the response to `given` (D, n)."""
    assert optima.multipliers is not None
    posing = programs, point, _ = pose(search, optima.x, search.everyone())
    weights = weights_for(programs, optima.multipliers)
    fed = programs.feed(point, np.arange(search.instances), weights) if programs.feed else None
    pull = None if given is None else on_host(with_rows(given[search.space.free], len(point)))
    found = responses(programs, point, weights, fed, pull)
    return posing, torch.from_numpy(weights).to(search.device), torch.from_numpy(found).to(search.device)


def _derivatives(output: Tensor, *inputs: Tensor, again: bool = False) -> tuple[Tensor, ...]:
    if not output.requires_grad:
        return tuple(map(torch.zeros_like, inputs))
    return torch.autograd.grad(output, inputs, retain_graph=True, create_graph=again, materialize_grads=True)


def _gradient(search: Search, optima: Optima, by_x: Tensor, by_values: Tensor) -> Tensor:
    """(P, n), with NaN where the two readings differ."""
    with torch.enable_grad():
        x, parameters = optima.x.clone().requires_grad_(), optima.parameters.clone().requires_grad_()
        values = _values(search, x, parameters)
        through_x, direct = _derivatives((values * by_values).where(by_values != 0, 0).sum(), x, parameters)
    if _has_changed(search, optima.values, values):
        raise RuntimeError("the model has changed since it was solved, so the optimum's gradient is lost")
    if not len(search.space.free):
        return direct
    posing, weights, readings = _readings(search, optima, finite(by_x + through_x))
    with torch.enable_grad():
        point = torch.from_numpy(posing.start).to(search.device).requires_grad_()
        functions = _functions(search, posing, optima.x, point, parameters)
        (slopes,) = _derivatives((weights * functions).where(weights != 0, 0).sum(), point, again=True)
        parts = torch.cat([finite(slopes), functions[1:]])
        first, second = (
            _derivatives((parts * part).where(part != 0, 0).sum(), parameters)[0] for part in finite(readings)
        )
    # Each parameter's share is measured over its own size, and against the largest.
    size = search.model.problem.spaces(search.device)[1].reach(optima.parameters).maximum(optima.parameters.abs())
    moved = ((by_x + through_x).abs() * search.space.reach(optima.x)).nan_to_num(posinf=0).sum(0)
    terms = ((direct.abs() + first.abs()) * size).amax(0) + moved
    agree = (first - second).abs() * size <= AGREEMENT * (direct - first).abs() * size + OF_TERMS * terms
    return (direct - first).where(agree & readings.isfinite().all((0, 1)), math.nan)


def _functions(search: Search, posing: Posing, x: Tensor, point: Tensor, parameters: Tensor) -> Tensor:
    """The program's objective and residuals, for autograd to follow twice."""
    if posing.compiled is None:
        return search.limits.judge(_values(search, x.index_copy(0, search.space.free, point), parameters)).functions
    copy, posed, elements = posing.compiled
    parameters = search.model.problem.spaces(search.device)[1].elements(parameters)
    free, own = torch.from_numpy(posed.free), torch.from_numpy(elements[: len(elements) - len(parameters)])
    inputs = [own.index_copy(0, free, point[: len(free)]), parameters, point[len(free) :]]
    return copy.followed_program(posed)(torch.cat(inputs))


def gains_by_limit(limits: Limits, optima: Optima) -> dict[str, Tensor]:
    """With the batch axis first."""
    multipliers = optima.x.new_full((limits.count, optima.x.shape[1]), math.nan)
    with torch.inference_mode(False), torch.no_grad():
        for at, search in _searches(optima, optima.converged) if limits.count else ():
            part = _among(optima, at)
            if len(search.space.free) and not _has_changed(search, part.values, _values(search, *part[1:3])):
                multipliers[:, at] = _unique_multipliers(search, part)
    # At most one side of an element binds, so the order of this sum does not matter.
    changes = torch.zeros_like(optima.values).index_add(0, limits.value_rows, -limits.problem.sign * multipliers) + 0.0
    return {
        name: changes[limits.rows[name].start : limits.rows[name].stop].T.reshape(
            changes.shape[1], *limits.shapes[name]
        )
        for name in limits.problem.limits
    }


def _unique_multipliers(search: Search, optima: Optima) -> Tensor:
    """(M, n). The solver's own are a third reading, which shares a load with bounds too."""
    (_, point, _), weights, readings = _readings(search, optima, None)
    limits, rows = search.limits, slice(len(point), len(point) + search.limits.count)
    found, own = limits.judge(optima.values), weights[1 : 1 + limits.count]
    first, second = readings[:, rows]
    sizes = found.scale + limits.typical[limits.value_rows, None]
    negligible = OF_TERMS * (found.objective.abs() + limits.spread) / sizes
    agree = (first - second).abs() <= AGREEMENT * first.abs() + negligible
    agree &= (first - own).abs() <= 0.1 * first.abs() + 1e3 * negligible
    return torch.where(agree, first, math.nan)
