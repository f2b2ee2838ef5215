"""`pareto`: the ε-constraint method (Haimes, Lasdon and Wismer, 1971). A point of the front solves

    minimize fₖ   subject to the problem's limits, and   fⱼ ≤ εⱼ  for every other objective j.

Unlike a weighted sum, that reaches the parts of a front that are not convex. The ε are parameters, so the front is a
family, and each round is one batch for each k.

    1. The ends: each objective's own optimum, and then the best in the others of the designs that tie with it.
    2. A coarse grid of ε, from several starts.
    3. Rounds of ε where `spacing` wants points, each from the nearest design so far. One that is not met marks a gap.
    4. Evenly spread designs that no other dominates are evaluated once more, under the problem's own limits alone.

A small discrete space is enumerated instead, which gives its exact front.
"""

import itertools
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from nnopt.engine.batch import read_batch
from nnopt.engine.result import Interrupted, Result
from nnopt.engine.status import Status
from nnopt.model.budget import Allowance
from nnopt.problem.checks import check_count
from nnopt.problem.definition import Problem, check_problem
from nnopt.problem.devices import as_device
from nnopt.solvers.pareto import spacing
from nnopt.solvers.pareto.front import Front, Points, Spent
from nnopt.solvers.pareto.sharing import Sharing

MOST_POINTS = 1000
ROUNDS = 3
COARSE_SHARE, FEWEST_COARSE = 1 / 5, 8  # targets in the grid, for each point wanted and at least
# Of the budget and the time that are left, what the ends and the grid may take. The rounds share the rest.
ENDS_SHARE, TIES_SHARE, GRID_SHARE = 0.2, 0.1, 0.35
ON_RIM = 1e-5  # of an objective's range, from its best
LOOSE = 1e3  # of an objective's size: a bound this far off holds nothing back


def pareto(
    problem: Problem,
    *,
    minimize: Sequence[str] | str = (),
    maximize: Sequence[str] | str = (),
    points: int = 30,
    parameters: Any = None,
    budget: int | None = None,
    seconds: float | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
) -> Result:
    """The trade-off between two or three outputs: a batch of verified designs, none of which dominates another.

    They are in order of the first objective, the best first. If no design is feasible, it has the closest.

    Args:
        minimize, maximize: the objectives, which are outputs or variables. The problem's own is not added to them.
        points: how many designs to give. A front may have fewer.
        parameters: of one case.
        budget: the most evaluations for the whole front.
        seconds: a deadline for the search.
    """
    began, allowance, device = time.perf_counter(), Allowance.read(budget, seconds), as_device(device)
    check_problem(problem)
    signs = _objectives(minimize, maximize)
    check_count(points, "points", len(signs))
    check_count(seed, "seed", 0)
    if points > MOST_POINTS:
        raise ValueError(f"points must be at most {MOST_POINTS:,}, got {points:,}")
    batch = read_batch(problem, device, parameters, None, seed)
    if len(batch.seeds) != 1:
        raise ValueError(f"a front is for one case, but the parameters give {len(batch.seeds)}")
    with problem.remembering_calls() as shared:
        front = Front(shared, signs, batch, allowance, points)
        with suppress(Spent):
            _trace(front, points, np.random.default_rng(seed))
        result = front.verified(spacing.evenly(front.values, front.gaps, points) if len(front.values) else None)
    name, sign = next(iter(signs.items()))
    result = replace(result, problem=problem.aimed_at(name, sign), seconds=time.perf_counter() - began)
    if front.ended is Status.STOPPED and not result.outage:
        raise Interrupted(result)
    return result


def _objectives(minimize: Sequence[str] | str, maximize: Sequence[str] | str) -> dict[str, float]:
    """Each with the sign that makes less better."""
    lists = [[names] if isinstance(names, str) else list(names) for names in (minimize, maximize)]
    names = [*lists[0], *lists[1]]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"minimize and maximize must be names of outputs, got {names!r:.80}")
    if len(set(names)) < len(names) or len(names) not in (2, 3):
        raise ValueError(f"a front needs two or three different objectives in minimize and maximize, got {names}")
    return dict.fromkeys(lists[0], 1.0) | dict.fromkeys(lists[1], -1.0)


def _trace(front: Front, points: int, random: np.random.Generator) -> None:
    # 1. The ends, for each order of the objectives.
    if (ends := front.find_ends(ENDS_SHARE)) is None:
        return
    orders = np.array(list(itertools.permutations(range(len(front.signs)))))
    spans, ends = np.ptp(ends.values, axis=0), ends.among(orders[:, 0])
    loose = ends.values.max(0) + LOOSE * (spans + np.abs(ends.values).max(0) + 1)
    for turn in range(1, len(front.signs)):
        places = np.where(orders.argsort(1) < turn, spacing.with_ties(ends.values, spans), loose)
        ends = front.improve(ends, spacing.Targets(places, orders[:, turn]), Sharing(near=True), TIES_SHARE)
    front.restart_from(ends)
    if len(front.values) < 2:  # one design is the best in every objective
        return
    # 2. The grid.
    count = front.affordable(max(FEWEST_COARSE, int(COARSE_SHARE * points)), GRID_SHARE)
    front.reach(spacing.grid(front.values, count), Sharing(near=False), GRID_SHARE)
    _settle_rim(front, TIES_SHARE)
    # 3. The rounds.
    for left in range(ROUNDS, 0, -1):
        if len(front.values) > 1 and (count := front.affordable(points, 1 / left)) > 2:
            targets = spacing.next_targets(front.values, front.gaps, count, random)
            missed = front.reach(targets, Sharing(near=True), 1 / left)
            # What looks like a gap may hold a piece of the front that more starts can find.
            if front.has_derivatives and left > 1:
                missed = front.reach(missed, Sharing(near=False), 1 / left)
            front.note_gaps(missed)
    _settle_rim(front, 1)


def _settle_rim(front: Front, share: float) -> None:
    """On a surface's rim one objective is at its best, so that designs tie as they do at the ends."""
    if len(front.signs) < 3:
        return
    points, places = Points(front.values, front.x), spacing.scaled(front.values, front.values)
    rim = points.among(on_rim := places.min(1) < ON_RIM)
    targets = spacing.Targets(spacing.with_ties(rim.values, np.ptp(points.values, axis=0)), places[on_rim].argmax(1))
    front.restart_from(points.among(~on_rim), front.improve(rim, targets, Sharing(near=True), share))
