"""Measuring a predictor on held-out parameter sets.

The default solver answers them before training begins, so that training cannot use up the report's share of the work.
"""

import math
import time
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.prediction.labels import Labeler, Labels
from nnopt.prediction.networks import Networks
from nnopt.prediction.report import Quality, Report
from nnopt.problem.batches import columns, either, patched

REPORTED = 1000
# With fewer of the solver's answers than this, it is better to spend on many more instances and do without them.
FEWEST = 10
# Shares of the budget or time: for the solver's answers, for the first FEWEST of them, and at most for the predictor's.
SOLVER_SHARE, FEWEST_SHARE, PREDICTOR_SHARE = 0.1, 0.2, 0.25
WANTED = 40  # instances that the budget is kept for, without the solver's answers
PERCENTILE_FROM = 100  # gaps, for a 99th percentile


class References(NamedTuple):
    parameters: Tensor  # (P, n), all that were held out
    solved: Labels | None  # the default solver's answers to the first so many
    seconds: float  # for each of them


def solve_references(labeler: Labeler, parameters: Tensor) -> References:
    """Then leaves the labeler with all that the rest of the report does not need."""
    evaluator, total = labeler.evaluator, labeler.total
    # Rough counts of the calls that an instance takes the solver, and a refined prediction.
    gradient = (len(evaluator.space.free) + 1) * evaluator.replications
    solving, predicting = (25 * gradient, 8 * gradient) if evaluator.simulation else (500, 20)
    solved, seconds = None, math.nan
    if parameters.shape[1] and FEWEST * solving <= FEWEST_SHARE * total.budget:
        labeler.allow(FEWEST_SHARE, FEWEST_SHARE)
        fewest = parameters[:, : FEWEST if evaluator.simulation else 2 * FEWEST]
        solved, seconds = _solve(labeler, fewest, 1, solving, 2 if evaluator.simulation else 2 * FEWEST)
        if solved.size < min(FEWEST, parameters.shape[1]):
            solved, seconds = None, math.nan
        elif labeler.spent() < (until := SOLVER_SHARE / FEWEST_SHARE) and solved.size == fewest.shape[1]:
            rest = parameters[:, solved.size : _reported(labeler)]
            more, each = _solve(labeler, rest, until, float(solved.evaluations.double().mean()), 4 * solved.size)
            solved, seconds = solved.joined(more), each if more.size > solved.size else seconds
    needed = predicting * (WANTED if solved is None else solved.size)
    labeler.allow_all_but(min(PREDICTOR_SHARE, needed / total.budget), SOLVER_SHARE)
    return References(parameters, solved, seconds)


def _solve(labeler: Labeler, parameters: Tensor, until: float, each: float, portion: int) -> tuple[Labels, float]:
    began = time.perf_counter()
    solved = labeler.in_portions(parameters, until, lambda part: labeler.solve(part, 1), each, portion)
    return _before(solved.cut_short, solved), (time.perf_counter() - began) / max(1, solved.size)


def _before(cut_short: Tensor, labels: Labels) -> Labels:
    """Up to the first that was cut short. To pass over those would leave only the easy ones."""
    return columns(labels, (cut_short.cumsum(0) == 0).nonzero()[:, 0])


def _reported(labeler: Labeler) -> int:
    """As many instances as the default solver gets through in a few seconds."""
    evaluator = labeler.evaluator
    if evaluator.simulation or evaluator.space.orders or len(evaluator.space.stepped):
        return 200
    return int(max(30, min(REPORTED, 2e7 / (evaluator.traits.footprint * len(evaluator.space.free) + 1))))


def measure(
    labeler: Labeler, networks: Networks, references: References, known: Labels | None
) -> tuple[Report, Labels]:
    """The report, and the best designs that were found for its instances. `known` are the user's for them."""
    solved, evaluator = references.solved, labeler.evaluator
    # On a busy machine the time may be gone, and a report is worth a little more of it.
    labeler.allow_all_but(0, 0, least_time=PREDICTOR_SHARE)
    parameters = references.parameters[:, : _reported(labeler) if solved is None else solved.size]
    raw, raw_seconds, refined, refined_seconds = _predict(labeler, networks, parameters)
    best = either(raw.rank < refined.rank, raw, refined)
    for other in (solved, known):
        if other is not None:
            at = torch.arange(min(best.size, other.size), device=evaluator.device)
            ours, theirs = columns(best, at), columns(other, at)
            best = patched(best, at, either(theirs.rank < ours.rank, theirs, ours))
    limits, solvable = evaluator.traits.limits, best.feasible
    optima = limits.judge(best.values).objective[solvable]
    training_seconds = time.perf_counter() - labeler.total.began
    if not len(optima):
        return Report(best.size, training_seconds=training_seconds, training_evaluations=labeler.used), best
    about_zero = optima.min() * optima.max() <= 0 or optima.abs().median() < 1e-9 * min(limits.spread, 1)
    scale = optima.abs().clamp(min=1 if about_zero else 0)

    def gaps(found: Labels) -> Tensor:
        objective = limits.judge(found.values).objective[solvable]
        return ((objective - optima) / scale).where(found.feasible[solvable], math.nan)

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

    saving, stored = references.seconds - refined_seconds, networks.stored
    centered = None if stored is None else evaluator.space.inside(stored[len(parameters) :])
    report = Report(
        instances=best.size,
        solvable=len(optima),
        raw=quality(raw, raw_seconds, comparable=True),
        refined=quality(refined, refined_seconds, comparable=solved is not None or known is not None),
        solver_seconds=references.seconds,
        solver_evaluations=math.nan if solved is None else float(solved.evaluations.double().mean()),
        training_seconds=training_seconds,
        training_evaluations=labeler.used,
        break_even=math.inf if saving <= 0 else training_seconds / saving,
        center_share=math.nan if centered is None else float(centered.double().mean()),
        details={
            "parameters": best.parameters[:, solvable],
            "optimal": best.x[:, solvable],
            "predicted": raw.x[:, solvable],
            "gap": gaps(raw),
        },
    )
    return report, best


def _predict(labeler: Labeler, networks: Networks, parameters: Tensor) -> tuple[Labels, float, Labels, float]:
    """The raw answers and the seconds for each, then the refined ones, to as many instances as can be had in full."""
    parts: tuple[list[Labels], list[Labels]] = [], []
    seconds = [0.0, 0.0]

    def answer(part: Tensor) -> Labels:
        for refine in (False, True):
            began = time.perf_counter()
            parts[refine].append(found := labeler.predict(part, 1, networks, refine))
            seconds[refine] += time.perf_counter() - began
            part = found.parameters
        return found

    portion = 2 if labeler.evaluator.simulation else 2 * FEWEST
    count = labeler.in_portions(parameters, 1, answer, 20, portion).size
    raw, refined = (reduce(Labels.joined, found) for found in parts)
    cut_short = raw.cut_short[:count] | refined.cut_short
    return _before(cut_short, raw), seconds[0] / max(1, count), _before(cut_short, refined), seconds[1] / max(1, count)
