"""How good a predictor is, measured on parameter sets that it was not trained on."""

import functools
import math
import time
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from nnopt.prediction.labels import Labeler, Labels
from nnopt.prediction.networks import Networks
from nnopt.problem.batches import columns, either


@dataclass(frozen=True)
class Quality:
    """Of one way to predict, over the instances that have a feasible design.

    A gap is (f − f*) / |f*|, or over max(1, |f*|) if the optima reach or cross 0. Gaps are those of the
    feasible answers. Time and evaluations are per query, in a batch.
    """

    feasible_share: float = math.nan
    mean_gap: float = math.nan
    median_gap: float = math.nan
    p99_gap: float = math.nan
    worst_gap: float = math.nan
    seconds: float = math.nan
    evaluations: float = math.nan


@dataclass(frozen=True)
class Report:
    """f* is the best that the default solver, the predictor or the user's table gave. Unmeasured is NaN.

    Attributes:
        instances: how many were measured; `solvable` of them have a feasible design.
        raw, refined: `predict` with `refine=False` and with `refine=True`.
        break_even: the refined queries after which training has cost less time than solving each would.
        center_share: of `CenterBoundary`'s samples, those whose optimum is on no bound.
        details: for plots, and not saved: parameters, true and predicted designs, and raw gaps.
    """

    instances: int = 0
    solvable: int = 0
    raw: Quality = Quality()
    refined: Quality = Quality()
    solver_seconds: float = math.nan
    solver_evaluations: float = math.nan
    training_seconds: float = math.nan
    training_evaluations: int = 0
    break_even: float = math.nan
    center_share: float = math.nan
    details: dict[str, Tensor] = field(default_factory=dict, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        fields = {name: vars(value) if isinstance(value, Quality) else value for name, value in vars(self).items()}
        return {name: value for name, value in fields.items() if name != "details"}

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> "Report":
        return replace(Report(**fields), raw=Quality(**fields["raw"]), refined=Quality(**fields["refined"]))

    def __str__(self) -> str:
        if not self.solvable:
            return (
                "Not measured: training left no time or budget for it, or no held-out instance had a feasible design."
            )
        header = (
            "",
            "feasible",
            "mean gap",
            "median gap",
            "99% gap",
            "worst gap",
            "time/query",
            "evaluations",
        )
        lines = [
            f"On {self.instances:,} new instances, {self.solvable:,} of them solvable, against the best designs found:",
            _row(*header),
        ]
        for name, quality in (("raw", self.raw), ("refined", self.refined)):
            gaps = (f"{gap:.1e}" for gap in (quality.mean_gap, quality.median_gap, quality.p99_gap, quality.worst_gap))
            lines.append(
                _row(
                    name,
                    f"{quality.feasible_share:.2%}",
                    *gaps,
                    _time(quality.seconds),
                    f"{quality.evaluations:.1f}",
                )
            )
        lines.append(_row("solver", *[""] * 5, _time(self.solver_seconds), f"{self.solver_evaluations:.1f}"))
        paid = (
            f"pays for itself after {self.break_even:,.0f} refined queries"
            if self.break_even < math.inf
            else "does not pay for itself"
        )
        lines.append(
            f"Training took {self.training_seconds:.1f} s and {self.training_evaluations:,} evaluations, and {paid}."
        )
        if not math.isnan(self.center_share):
            lines.append(f"Center samples: {self.center_share:.1%}.")
        return "\n".join(lines)


def _row(name: str, *cells: str) -> str:
    return f"  {name:8}" + "".join(f"{cell:>12}" for cell in cells)


def _time(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def measure(labeler: Labeler, networks: Networks, parameters: Tensor, known: Labels | None) -> tuple[Report, Labels]:
    """The report, and the best designs that were found for `parameters`. `known` are the user's for them."""

    space, ways = labeler.evaluator.space, ("solver", "raw", "refined")
    parts: dict[str, list[Labels]] = {way: [] for way in ways}
    seconds = dict.fromkeys(ways, 0.0)

    def answer(part: Tensor) -> Labels:
        """Each way answers the same instances. Those that any could not pay for in full are not reported on."""
        for way in ("raw", "refined", "solver"):
            began = time.perf_counter()
            found = labeler.solve(part, 1) if way == "solver" else labeler.predict(part, 1, networks, way == "refined")
            seconds[way] += time.perf_counter() - began
            parts[way].append(found)
            part = found.parameters
        return found

    count = labeler.in_portions(parameters, 1, answer, 200).size
    first = torch.arange(count, device=space.device)
    solved, raw, refined = (columns(functools.reduce(Labels.joined, parts[way]), first) for way in ways)
    best = solved
    for other in (raw, refined, *([] if known is None else [columns(known, first)])):
        best = either(other.rank < best.rank, other, best)
    everything, whole = best, ~(solved.cut_short | raw.cut_short | refined.cut_short)
    best, solved, raw, refined = (labels.where(whole) for labels in (best, solved, raw, refined))
    solver_seconds, raw_seconds, refined_seconds = (seconds[way] / max(1, count) for way in ways)
    optima = best.rank[best.feasible]
    if not len(optima):
        return Report(instances=best.size), everything
    scale = optima.abs().clamp(
        min=1
        if optima.min() * optima.max() <= 0 or optima.abs().median() < 1e-9 * labeler.evaluator.traits.limits.spread
        else 0
    )

    def gaps(found: Labels) -> Tensor:
        return ((found.rank[best.feasible] - optima) / scale).where(found.feasible[best.feasible], math.nan)

    def quality(found: Labels, seconds: float) -> Quality:
        gap = gaps(found)
        spread = [gap.nanmean(), *gap.nanquantile(gap.new_tensor([0.5, 0.99, 1]))]
        return Quality(
            float(gap.isfinite().double().mean()),
            *map(float, spread),
            seconds=seconds,
            evaluations=float(found.evaluations.double().mean()),
        )  # type: ignore[misc]

    training_seconds, saving = time.perf_counter() - labeler.allowance.began, solver_seconds - refined_seconds
    stored = networks.stored
    report = Report(
        instances=best.size,
        solvable=len(optima),
        raw=quality(raw, raw_seconds),
        refined=quality(refined, refined_seconds),
        solver_seconds=solver_seconds,
        solver_evaluations=float(solved.evaluations.double().mean()),
        training_seconds=training_seconds,
        training_evaluations=labeler.used,
        break_even=training_seconds / saving if saving > 0 else math.inf,
        center_share=math.nan if stored is None else float(space.inside(stored[len(parameters) :]).double().mean()),
        details={
            "parameters": best.parameters[:, best.feasible],
            "optimal": best.x[:, best.feasible],
            "predicted": raw.x[:, best.feasible],
            "gap": gaps(raw),
        },
    )
    return report, everything
