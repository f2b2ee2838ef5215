"""`train`: from a problem to a measured `Predictor`."""

import numbers
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnopt.prediction.center_boundary import CenterBoundary
from nnopt.prediction.fingerprint import DESIGNS, Fingerprint
from nnopt.prediction.labels import Labeler, Labels
from nnopt.prediction.measuring import REPORTED, measure, solve_references
from nnopt.prediction.multi_head import MultiHead
from nnopt.prediction.networks import Domain, Networks
from nnopt.prediction.predictor import Predictor
from nnopt.prediction.report import Report
from nnopt.prediction.storage import Saved
from nnopt.problem.batches import columns
from nnopt.problem.checks import as_device, check_count
from nnopt.problem.definition import Problem
from nnopt.problem.evaluator import Evaluator
from nnopt.problem.table import by_name
from nnopt.solvers.loop import Callback
from nnopt.solvers.result import Interrupted
from nnopt.solvers.run import Allowance, evaluating
from nnopt.solvers.solve import check_call, describe

SIMULATOR_BUDGET = 20_000
LEAST_BUDGET = 100
# The user's samples stand for a range this much wider, within the declared one.
SAMPLE_SLACK = 0.1


def train(
    problem: Problem,
    method: MultiHead | CenterBoundary | None = None,
    *,
    samples: Any = None,
    optima: Any = None,
    init: Predictor | None = None,
    budget: int | None = None,
    seconds: float | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
    callback: Callback | None = None,
) -> Predictor:
    """Learns the map from a problem's parameters to its optimum.

    Args:
        method: `MultiHead()`, which is the default, or `CenterBoundary()`.
        samples: the user's own parameter sets, as a dict or DataFrame; or how many to draw.
        optima: the known designs for `samples`, which are then not solved again.
        init: a predictor for the same problem to continue from, such as after its ranges have moved.
        budget: the most rows that the model receives in all. For a simulator the default is 20,000 designs.
        seconds: a deadline, over which the work is spread.
        callback: gets a `Progress` now and then, and may return True to stop.
    """
    allowance, device = Allowance.read(budget, seconds), as_device(device)
    check_call(problem, callback)
    check_count(seed, "seed", 0)
    method = _checked_method(problem, method, init, budget)
    if isinstance(samples, numbers.Real):
        method, samples = _drawing(method, samples), None
    with evaluating(problem, device) as evaluator:
        if evaluator.simulation and budget is None and seconds is None:
            allowance.budget = SIMULATOR_BUDGET * evaluator.replications
        own, designs = _read_table(evaluator, samples, optima)
        labeler = Labeler(evaluator, _domain(evaluator, own), allowance, seed, callback)
        labeler.used += 0 if evaluator.simulation else DESIGNS
        if init is not None:
            init.saved.fingerprint.check_declaration(evaluator, "`init`")
            init.saved.fingerprint.check_values(evaluator, init.saved.traits.limits, "`init`")
            labeler.used += init.saved.fingerprint.x.shape[1]
        evaluator.expect(torch.cat([labeler.domain.low, labeler.domain.high], 1))
        given, known, unseen = _hold_out(labeler, own, designs)
        references = solve_references(labeler, unseen)
        networks, interrupted = method.fit(labeler, given, init.saved.networks.to(device) if init else None)
        fingerprint, report = Fingerprint.take(labeler), Report()
        try:
            if not interrupted and not labeler.stopped and unseen.shape[1]:
                report, best = measure(labeler, networks, references, known)
                if own is not None and networks.stored is not None:
                    _store_held_out(labeler, networks, unseen, best)
        except KeyboardInterrupt:
            interrupted = True
        if evaluator.simulation and evaluator.down:
            report = Report(outage=evaluator.simulation.outage)
            warnings.warn(str(report), stacklevel=2)
        predictor = Predictor(problem, Saved(networks, evaluator.traits, fingerprint, describe(method), report))
    if interrupted:
        raise Interrupted(predictor)
    return predictor


def _checked_method(problem: Problem, method: Any, init: Any, budget: int | None) -> MultiHead | CenterBoundary:
    if not problem.parameters:
        raise ValueError("a predictor needs a problem with parameters, and this one has none; use nnopt.solve")
    if not isinstance(method, MultiHead | CenterBoundary | None):
        raise TypeError(f"method must be MultiHead(), CenterBoundary() or None, got {method!r:.80}")
    if not isinstance(init, Predictor | None):
        raise TypeError(f"init must be a Predictor, got {init!r:.80}")
    if budget is not None:
        replications = getattr(problem.model, "replications", 1)
        check_count(budget, "the budget for training", LEAST_BUDGET * replications)
    if init is None:
        return method or MultiHead()
    old = init.saved.networks
    chosen: MultiHead | CenterBoundary = method or (
        MultiHead() if old.stored is None else CenterBoundary(old.widths, old.activations)
    )
    if not init.saved.method.startswith(type(chosen).__name__):
        raise ValueError(f"init was trained by {init.saved.method}, so {type(chosen).__name__} cannot continue it")
    chosen.check_continues(old)
    return chosen


def _drawing(method: MultiHead | CenterBoundary, count: Any) -> MultiHead | CenterBoundary:
    """The method, set to draw and solve `count` parameter sets."""
    check_count(count, "samples")
    name = "labels" if isinstance(method, MultiHead) else "samples"
    if (own := getattr(method, name)) not in (count, getattr(type(method), name)):
        raise ValueError(f"samples={count} contradicts the method's {name}={own}; give one of them")
    return replace(method, labels=int(count)) if isinstance(method, MultiHead) else replace(method, samples=int(count))


def _read_table(evaluator: Evaluator, samples: Any, optima: Any) -> tuple[Tensor | None, Tensor | None]:
    problem = evaluator.problem
    if samples is None:
        if optima is not None:
            raise ValueError("optima need the parameter sets that they belong to: give samples as well")
        return None, None
    own, _ = evaluator.parameter_space.read(by_name(samples, problem.parameters), "parameter")
    if own.shape[1] < 2:
        raise ValueError(f"samples must hold at least 2 parameter sets, got {own.shape[1]}")
    # A case that comes twice must not be both trained on and held out.
    distinct = torch.from_numpy(np.sort(np.unique(own.cpu().numpy(), axis=1, return_index=True)[1])).to(own.device)
    if optima is None:
        return own[:, distinct], None
    named = by_name(optima, problem.variables)
    designs, _ = evaluator.space.read(named, "optimum")
    if missing := problem.variables.keys() - named.keys():
        raise ValueError(f"optima must give every variable, but lack {sorted(missing)}")
    if designs.shape[1] != own.shape[1]:
        raise ValueError(f"optima must have one design for each of the {own.shape[1]} samples, got {designs.shape[1]}")
    # Other solvers' answers may lie a rounding error beyond a bound.
    space, inside = evaluator.space, designs.clamp(evaluator.space.low, evaluator.space.high)
    space.check_inside(designs.where((designs - inside).abs() > 1e-6 * space.width, inside), "optimum")
    return own[:, distinct], inside[:, distinct]


def _domain(evaluator: Evaluator, own: Tensor | None) -> Domain:
    space = evaluator.parameter_space
    if own is None:
        return Domain.between(space.low, space.high)
    low, high = own.aminmax(dim=1, keepdim=True)
    slack = torch.where(space.discrete, 0, SAMPLE_SLACK * (high - low))
    return Domain.between(
        (low - slack).maximum(space.low.minimum(low)), (high + slack).minimum(space.high.maximum(high))
    )


def _hold_out(
    labeler: Labeler, own: Tensor | None, designs: Tensor | None
) -> tuple[Labels | None, Labels | None, Tensor]:
    """The user's labels to train on and to measure on, and the parameter sets to measure on."""
    if own is None:
        return None, None, labeler.draw(REPORTED)
    order = labeler.uniform(own.shape[1]).argsort()
    held = min(REPORTED, len(order) // 10)
    labeler.samples = own[:, order[held:]]
    if designs is None:
        return None, None, own[:, order[:held]]
    table = labeler.verify(own[:, order], designs[:, order], 0.7)
    table = table.where(table.evaluations > 0)
    positions = torch.arange(table.size, device=own.device)
    held = min(held, table.size // 2)
    # A table in print is rounded, so a design in it that just misses a limit is still worth learning.
    found = labeler.evaluator.traits.limits.judge(table.values)
    close = (labeler.evaluator.traits.limits.shortfall(found) < 1e-3) & (found.rank < torch.inf)
    lenient = table._replace(rank=torch.where(close, found.objective, table.rank))
    return columns(lenient, positions[held:]), columns(table, positions[:held]), table.parameters[:, :held]


def _store_held_out(labeler: Labeler, networks: Networks, unseen: Tensor, best: Labels) -> None:
    """Once measured on, the held-out samples join the stored optima."""
    if best.size < unseen.shape[1] and labeler.spent() < 1:
        best = best.joined(labeler.solve(unseen[:, best.size :], 1))
    best = best.where(best.feasible)
    assert networks.stored is not None
    networks.stored = torch.cat([networks.stored, torch.cat([best.parameters, best.x])], 1)
