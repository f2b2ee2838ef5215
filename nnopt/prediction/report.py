"""How good a predictor is, measured on parameter sets that it was not trained on."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

CONFIDENCE = 0.95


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
        surrogate_calls, surrogate_error: of a fit that stood in for the model in training; the second is its median
            relative error in the objective, at designs that it had not seen. No other figure comes from it.
        outage: the simulator's error, if it stopped working and so ended training. It is not saved.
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
    surrogate_calls: int = 0
    surrogate_error: float = math.nan
    outage: str | None = None
    details: dict[str, Tensor] = field(default_factory=dict, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        fields = {name: vars(value) if isinstance(value, Quality) else value for name, value in vars(self).items()}
        return {name: value for name, value in fields.items() if name not in ("outage", "details")}

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> Report:
        return replace(Report(**fields), raw=Quality(**fields["raw"]), refined=Quality(**fields["refined"]))

    def __str__(self) -> str:
        if self.outage:
            return f"Not measured: training stopped early, since the simulator began to fail: {self.outage!r}"
        if self.instances and not self.solvable:
            return f"Not measured: no feasible design was found for any of {self.instances:,} held-out instances."
        if not self.instances:
            return (
                "Not measured: training was stopped, or had too little time, budget or samples. Expect weak proposals, "
                "though `predict` verifies its answers as always."
            )
        alone = math.isnan(self.refined.worst_gap) and math.isnan(self.solver_seconds)
        against = "its own refined answers" if alone else "the best designs found"
        lines = [
            f"On {self.instances:,} held-out instances, {self.solvable:,} of them solvable, against {against}:",
            _row("", "feasible", "mean gap", "median gap", "99% gap", "worst gap", "time/query", "evaluations"),
        ]
        for name, quality in (("raw", self.raw), ("refined", self.refined)):
            gaps = (quality.mean_gap, quality.median_gap, quality.p99_gap, quality.worst_gap)
            cells = [f"{quality.feasible_share:.2%}", *("" if math.isnan(gap) else f"{gap:.1e}" for gap in gaps)]
            lines.append(_row(name, *cells, _time(quality.seconds), f"{quality.evaluations:.1f}"))
        if not math.isnan(self.solver_seconds):
            lines.append(_row("solver", *[""] * 5, _time(self.solver_seconds), f"{self.solver_evaluations:.1f}"))
        # Wilks's tolerance limit: n draws all miss a share p of the cases with a chance of (1 − p)ⁿ.
        unseen = 1 - (1 - CONFIDENCE) ** (1 / self.solvable)
        lines.append(
            f"With {CONFIDENCE:.0%} confidence, at most {unseen:.1%} of cases do worse than the worst of these."
        )
        if alone:
            lines.append(
                "The time or budget was too short for the solver to look for better optima: gaps may be larger."
            )
        cost = f"Training took {self.training_seconds:.1f} s and {self.training_evaluations:,} evaluations"
        if self.break_even < math.inf:
            cost += f", and pays for itself after {self.break_even:,.0f} refined queries"
        elif self.break_even == math.inf:
            cost += ", and does not pay for itself"
        if not math.isnan(self.training_seconds):
            lines.append(cost + ".")
        if self.surrogate_calls:
            error = (
                "" if math.isnan(self.surrogate_error) else f", whose objective was off by {self.surrogate_error:.0e}"
            )
            lines.append(
                f"The network learned from a surrogate of {self.surrogate_calls:,} calls{error}. "
                "Every figure above comes from further, real calls."
            )
        if not math.isnan(self.center_share):
            lines.append(f"Center samples: {self.center_share:.1%}.")
        return "\n".join(lines)


def _row(name: str, *cells: str) -> str:
    return f"  {name:8}" + "".join(f"{cell:>12}" for cell in cells)


def _time(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"
