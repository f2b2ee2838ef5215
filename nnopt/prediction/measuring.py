"""Measuring a predictor on held-out parameter sets.

The default solver answers them before training begins, so that training cannot use up the report's share of the work.
"""

import math
import time
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.model.budget import Allowance, Budget
from nnopt.model.interface import Model
from nnopt.prediction.labeling import Labeler
from nnopt.prediction.labels import Labels
from nnopt.prediction.proposer import Proposer
from nnopt.prediction.report import Quality, Report
from nnopt.prediction.reporter import Reporter
from nnopt.problem.batches import either

# Instances: as many as make this many elements in their Jacobians, within these ends. If solving is slow, this many.
REPORTED, FEWEST_REPORTED, REPORT_WORK, SLOW_REPORTED = 1000, 30, 2e7, 200
SOLVING_ELEMENTS = 1e9  # that the model may produce for the solver, beyond the fewest instances
# With fewer of the solver's answers than this, it is better to spend on many more instances and do without them.
FEWEST = 10
# Shares of the budget or time: for the solver's answers, for the first FEWEST of them, and at most for the predictor's.
SOLVER_SHARE, FEWEST_SHARE, PREDICTOR_SHARE = 0.1, 0.2, 0.25
# Rough costs of an instance to the solver and to a refined prediction: in calls, or for a costly model in gradients.
SOLVING_CALLS, PREDICTING_CALLS, SOLVING_GRADIENTS, PREDICTING_GRADIENTS = 500, 20, 25, 8
WANTED = 40  # instances that the budget is kept for, without the solver's answers
FIRST_COSTLY_PORTION, NEXT_PORTION = 2, 4  # instances; and after the first FEWEST, as many times those
PERCENTILE_FROM = 100  # gaps, for a 99th percentile
ABOUT_ZERO = 1e-9  # of the objective's spread


class References(NamedTuple):
    parameters: Tensor  # (P, n), all that were held out
    solved: Labels | None  # the default solver's answers to the first so many
    seconds: float  # for each of them
    kept: float  # the share of the budget that the predictor's answers will need


def solve_references(labeler: Labeler, parameters: Tensor) -> References:
    """With a labeler that has the whole training's budget."""
    model, whole, costly = labeler.model, labeler.budget, labeler.model.calls.costly
    gradient = (len(model.space.free) + 1) * model.calls.replications
    solving = SOLVING_GRADIENTS * gradient if costly else SOLVING_CALLS
    predicting = PREDICTING_GRADIENTS * gradient if costly else PREDICTING_CALLS
    solved, seconds = None, math.nan
    if parameters.shape[1] and FEWEST * solving <= FEWEST_SHARE * whole.calls:
        deadline = time.perf_counter() + FEWEST_SHARE * (whole.deadline - whole.began)
        labeler = labeler.within(whole.stage(whole.used + FEWEST_SHARE * whole.calls, deadline))
        fewest = parameters[:, : FEWEST if costly else 2 * FEWEST]
        solved, seconds = _solve(labeler, fewest, 1, solving, _first_portion(labeler))
        if solved.size < min(FEWEST, parameters.shape[1]):
            solved, seconds = None, math.nan
        elif labeler.spent() < (until := SOLVER_SHARE / FEWEST_SHARE) and solved.size == fewest.shape[1]:
            calls = float(solved.evaluations.double().mean())
            passes = max(1, len(model.space.free)) if model.needs_autograd and not costly else 1
            affordable = max(FEWEST_REPORTED, int(SOLVING_ELEMENTS / (calls * passes * model.facts.footprint)))
            rest = parameters[:, solved.size : min(affordable, _reported(labeler))]
            more, each = _solve(labeler, rest, until, calls, NEXT_PORTION * solved.size)
            solved, seconds = solved.joined(more), each if more.size > solved.size else seconds
    needed = predicting * (WANTED if solved is None else solved.size)
    return References(parameters, solved, seconds, min(PREDICTOR_SHARE, needed / whole.calls))


def before_the_report(whole: Budget, references: References) -> Budget:
    """The stage that has all which the rest of the report does not need."""
    return whole.stage((1 - references.kept) * whole.calls, whole.until(1 - SOLVER_SHARE).deadline)


def for_the_report(whole: Budget) -> Budget:
    """On a busy machine the time may be gone, and a report is worth a little more of it."""
    soonest = time.perf_counter() + PREDICTOR_SHARE * (whole.deadline - whole.began)
    return whole.stage(whole.calls, max(whole.deadline, soonest))


def _first_portion(labeler: Labeler) -> int:
    return FIRST_COSTLY_PORTION if labeler.model.calls.costly else 2 * FEWEST


def _solve(labeler: Labeler, parameters: Tensor, until: float, each: float, portion: int) -> tuple[Labels, float]:
    began = time.perf_counter()
    solved = labeler.in_portions(parameters, until, lambda part: labeler.solve(part, 1), each, portion)
    return _before(solved.cut_short, solved), (time.perf_counter() - began) / max(1, solved.size)


def _before(cut_short: Tensor, labels: Labels) -> Labels:
    """Up to the first that was cut short. To pass over those would leave only the easy ones."""
    return labels.part(slice(int((cut_short.cumsum(0) == 0).sum())))


def _reported(labeler: Labeler) -> int:
    """As many instances as the default solver gets through in a few seconds."""
    model, space = labeler.model, labeler.model.problem.spaces(labeler.model.device)[0]
    if model.calls.costly or space.permutations or len(space.stepped):
        return SLOW_REPORTED
    return int(max(FEWEST_REPORTED, min(REPORTED, REPORT_WORK / (model.facts.footprint * len(space.free) + 1))))


def measure(
    labeler: Labeler, proposer: Proposer, references: References, known: Labels | None, began: float
) -> tuple[Report, Labels]:
    """The report, and the best designs that were found for its instances. `known` are the user's for them."""
    solved, budget = references.solved, labeler.budget
    parameters = references.parameters[:, : _reported(labeler) if solved is None else solved.size]
    raw, raw_seconds, refined, refined_seconds = _predict(labeler, proposer, parameters)
    best = _better(_better(_better(refined, raw), solved), known)
    solvable, training_seconds = best.feasible, time.perf_counter() - began
    optima = best.objective[solvable]
    if not len(optima):
        return Report(best.size, training_seconds=training_seconds, training_evaluations=budget.used), best
    negligible = ABOUT_ZERO * min(labeler.model.facts.limits.spread, 1)
    about_zero = optima.min() * optima.max() <= 0 or optima.abs().median() < negligible
    scale = optima.abs().clamp(min=1 if about_zero else 0)

    def gaps(found: Labels) -> Tensor:
        return ((found.objective[solvable] - optima) / scale).where(found.feasible[solvable], math.nan)

    def quality(found: Labels, seconds: float, comparable: bool) -> Quality:
        gap = gaps(found) if comparable else optima * math.nan
        median, p99, worst = gap.nanquantile(gap.new_tensor([0.5, 0.99, 1])).tolist()
        return Quality(
            feasible_share=float(found.feasible[solvable].double().mean()),
            mean_gap=float(gap.nanmean()),
            median_gap=median,
            p99_gap=p99 if gap.isfinite().sum() >= PERCENTILE_FROM else math.nan,
            worst_gap=worst,
            seconds=seconds,
            evaluations=float(found.evaluations.double().mean()),
        )

    report = Report(
        instances=best.size,
        solvable=len(optima),
        raw=quality(raw, raw_seconds, comparable=True),
        refined=quality(refined, refined_seconds, comparable=solved is not None or known is not None),
        solver_seconds=references.seconds,
        solver_evaluations=math.nan if solved is None else float(solved.evaluations.double().mean()),
        training_seconds=training_seconds,
        training_evaluations=budget.used,
        break_even=_break_even(training_seconds, references.seconds - refined_seconds),
        details={
            "parameters": best.parameters[:, solvable],
            "optimal": best.x[:, solvable],
            "predicted": raw.x[:, solvable],
            "gap": gaps(raw),
        },
    )
    return report, best


def on_cases(model: Model, proposer: Proposer, parameters: Tensor, seed: int, trained: Report) -> Report:
    """On all of a user's parameter sets. What the training cost comes from its own report."""
    if not parameters.shape[1]:
        raise ValueError("there are no cases to measure on")
    budget = Budget(Allowance(), 1, torch.device("cpu"))
    labeler = Labeler(model, budget, seed, Reporter(None, budget))
    labeler.predict(parameters[:, :1], 1, proposer, refine=True)  # which finds the compiled copy before any timing
    solved, seconds = _solve(labeler, parameters, 1, SOLVING_CALLS, 0)
    report, _ = measure(labeler, proposer, References(parameters, solved, seconds, 0), None, budget.began)
    return replace(
        report,
        training_seconds=trained.training_seconds,
        training_evaluations=trained.training_evaluations,
        break_even=_break_even(trained.training_seconds, seconds - report.refined.seconds),
    )


def _break_even(training_seconds: float, saving: float) -> float:
    return math.inf if saving <= 0 else training_seconds / saving


def _better(ours: Labels, theirs: Labels | None) -> Labels:
    """For the first so many instances, `theirs` are answers too."""
    if theirs is None:
        return ours
    both = slice(min(ours.size, theirs.size))
    head, theirs = ours.part(both), theirs.part(both)
    return either(theirs.key < head.key, theirs, head).joined(ours.part(slice(both.stop, None)))


def _predict(labeler: Labeler, proposer: Proposer, parameters: Tensor) -> tuple[Labels, float, Labels, float]:
    """The raw answers and the seconds for each, then the refined ones, to as many instances as can be had in full."""
    parts: tuple[list[Labels], list[Labels]] = [], []
    seconds = [0.0, 0.0]

    def answer(part: Tensor) -> Labels:
        for refine in (False, True):
            began = time.perf_counter()
            parts[refine].append(found := labeler.predict(part, 1, proposer, refine))
            seconds[refine] += time.perf_counter() - began
            part = found.parameters
        return found

    count = labeler.in_portions(parameters, 1, answer, PREDICTING_CALLS, _first_portion(labeler)).size
    raw, refined = (reduce(Labels.joined, found) for found in parts)
    cut_short = raw.cut_short[:count] | refined.cut_short
    return _before(cut_short, raw), seconds[0] / max(1, count), _before(cut_short, refined), seconds[1] / max(1, count)
