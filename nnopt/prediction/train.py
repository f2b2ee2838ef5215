"""`train`: from a problem to a measured `Predictor`."""

import numbers
import warnings
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from nnopt.engine.progress import Callback, check_callback
from nnopt.engine.result import Interrupted
from nnopt.model.budget import Allowance, Budget
from nnopt.model.connection import Connection, connect
from nnopt.model.interface import Calls, Model
from nnopt.model.probing import Survey
from nnopt.prediction import measuring, user_tables
from nnopt.prediction.center_boundary.method import CenterAndBoundary, CenterBoundary
from nnopt.prediction.fingerprint import Fingerprint, designs_for
from nnopt.prediction.labeling import Labeler
from nnopt.prediction.labels import Labels
from nnopt.prediction.modules import Body, seeded
from nnopt.prediction.multi_head.heads import Heads
from nnopt.prediction.multi_head.method import MultiHead
from nnopt.prediction.networks import Network
from nnopt.prediction.predictor import Predictor
from nnopt.prediction.proposer import Plain, Proposer
from nnopt.prediction.report import Report
from nnopt.prediction.reporter import Reporter
from nnopt.prediction.sampling import Sampler
from nnopt.prediction.storage import Saved
from nnopt.prediction.training import Method, Training, prepared
from nnopt.problem.checks import check_count, describe
from nnopt.problem.definition import Problem, check_problem
from nnopt.problem.devices import as_device

COSTLY_DESIGNS, LEAST_DESIGNS = 20_000, 100  # the default budget of a costly model, and the least of any
# The probe is spread over this many instances, any of which may take this share of the budget.
PROBED, PROBE_SHARE = 20, 0.2


def train(
    problem: Problem,
    method: Method | None = None,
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
        method: `MultiHead()`, which is the default, `CenterBoundary()`, or your own.
        samples: the user's own parameter sets, as a dict or DataFrame; or how many to draw.
        optima: the known designs for `samples`, which are then not solved again.
        init: a predictor for the same problem to continue from, such as after its ranges have moved.
        budget: the most rows that the model receives in all. For a simulator the default is 20,000 designs.
        seconds: a deadline, over which the work is spread.
        callback: gets a `Progress` now and then, and may return True to stop. Without one, a terminal or a notebook
            shows the progress.
    """
    allowance, device = Allowance.read(budget, seconds), as_device(device)
    check_problem(problem)
    check_callback(callback)
    check_count(seed, "seed", 0)
    if not problem.parameters:
        raise ValueError("a predictor needs a problem with parameters, and this one has none; use nnopt.solve")
    if not isinstance(init, Predictor | None):
        raise TypeError(f"init must be a Predictor, got {init!r:.80}")
    count, samples = (_count(samples), None) if isinstance(samples, numbers.Real) else (None, samples)
    old = None if init is None else init.saved.proposer.to(device)
    method = prepared(_default_method(old) if method is None else method, old, count)
    with connect(problem, device) as connection, ExitStack() as stack:
        whole = Budget(_checked(allowance, connection.calls), 1, torch.device("cpu"))
        # The fingerprint's calls come last, and no stage may spend them.
        working = whole.stage(whole.calls - designs_for(connection.calls), whole.deadline)
        if init is not None:
            init.saved.fingerprint.check_declaration(problem, "`init`")
            init.saved.fingerprint.check_values(problem, device, init.saved.facts, "`init`")
            whole.charge_each(init.saved.fingerprint.x.shape[1])
        table = user_tables.read(problem, device, samples, optima)
        generator = torch.Generator(device).manual_seed(seed)
        sampler, unseen, table = user_tables.hold_out(problem.spaces(device)[1], table, generator)
        model = _probed(connection, problem, working, sampler, unseen, seed)
        labeler = Labeler(model, working, seed, stack.enter_context(closing(Reporter(callback, whole, shown=True))))
        given, known, unseen = user_tables.verified(labeler, table, unseen)

        references = measuring.solve_references(labeler, unseen)
        stage = labeler.within(measuring.before_the_report(working, references))
        training = Training(stage, sampler, given, count, old)
        proposer, report = _fitted(method, training), Report()
        fingerprint = Fingerprint.take(model, sampler, whole)
        if not labeler.stopped and unseen.shape[1]:
            with training.interruptible():
                stage = labeler.within(measuring.for_the_report(whole))
                report, best = measuring.measure(stage, proposer, references, known, whole.began)
                if isinstance(proposer, CenterAndBoundary):
                    report = replace(report, center_share=proposer.center_share(training.space))
                    proposer = proposer if table is None else proposer.storing(_all_solved(stage, unseen, best))
        report = replace(report, surrogate_calls=training.stand_in[0], surrogate_error=training.stand_in[1])
        if (outage := model.health.outage) is not None:
            report = Report(outage=outage)
            warnings.warn(str(report), stacklevel=2)
        predictor = Predictor(problem, Saved(proposer, model.facts, fingerprint, describe(method), report))
    if labeler.reporter.interrupted:
        raise Interrupted(predictor)
    return predictor


def _count(samples: Any) -> int:
    check_count(samples, "samples")
    return int(samples)


def _default_method(init: Proposer | None) -> Method:
    if isinstance(init, CenterAndBoundary):
        return CenterBoundary(init.networks[0].widths, init.networks[0].activations)
    return MultiHead()


def _checked(allowance: Allowance, calls: Calls) -> Allowance:
    if allowance.calls < (least := LEAST_DESIGNS * calls.replications):
        raise ValueError(f"the budget for training must be at least {least}, got {allowance.calls}")
    return Allowance(COSTLY_DESIGNS * calls.replications) if calls.costly and allowance == Allowance() else allowance


def _probed(
    connection: Connection, problem: Problem, budget: Budget, sampler: Sampler, unseen: Tensor, seed: int
) -> Model:
    parameters = (unseen if sampler.samples is None else sampler.samples)[:, :PROBED]
    first = problem.spaces(parameters.device)[0].nominal.expand(-1, parameters.shape[1])
    seeds = torch.full_like(first[0], seed, dtype=torch.int64)
    extremes = torch.cat([sampler.domain.low, sampler.domain.high], 1)
    probe = connection.probe(Survey(first, parameters, seeds, budget.until(PROBE_SHARE), extremes))
    budget.charge_each(int(probe.calls.sum()))
    return probe.model


def _fitted(method: Method, training: Training) -> Proposer:
    """The method runs as a user's script would: with gradients on, and with PyTorch's own generators, but seeded."""
    with seeded(training.labeler.seed, training.device), torch.enable_grad():
        module = method.fit(training)
    if isinstance(module, Heads | CenterAndBoundary):
        return module
    if not isinstance(module, nn.Module):
        raise TypeError(f"{type(method).__name__}.fit must return an nn.Module, got {module!r:.80}")
    body = Body.of(module, training.inputs, training.labeler.seed, training.device)
    if not body.outputs or body.outputs % training.size:
        raise ValueError(f"a network must give {training.size} outputs for each design, got {body.outputs} in all")
    # A copy, since the method may keep its module and train it again.
    return Plain(Network(training.domain, [], body=body.to(training.device)), body.outputs // training.size)


def _all_solved(labeler: Labeler, unseen: Tensor, best: Labels) -> Labels:
    """The user's held-out samples, which join the stored optima once they have been measured on."""
    if best.size < unseen.shape[1] and labeler.spent() < 1:
        best = best.joined(labeler.solve(unseen[:, best.size :], 1))
    return best.where(best.feasible)
