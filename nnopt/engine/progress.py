"""`Progress`: what a callback is told."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from nnopt.engine.incumbent import Incumbent
from nnopt.problem.checks import as_numbers
from nnopt.problem.ranking import Evaluation

Metrics = Mapping[str, Tensor | float]


@dataclass(frozen=True)
class Progress:
    """Numbers are fetched from the device only when they are read.

    In a batch, `evaluations` is the most that any instance has used, and the rest are means.
    """

    step: int
    _evaluations: Tensor | int
    _metrics: Metrics
    _best: Incumbent | None = None
    _latest: Evaluation | None = None

    @property
    def evaluations(self) -> int:
        return int(self._evaluations)

    @property
    def best_objective(self) -> float:
        """Of the best feasible design so far; NaN while there is none."""
        best = self._best
        return math.nan if best is None else float(best.reported_objective[best.feasible].mean())

    @property
    def outputs(self) -> dict[str, Tensor]:
        """The model's outputs at the designs that this step evaluated last."""
        return self._best.limits.unstack(self._latest.values) if self._best and self._latest else {}

    @property
    def feasible(self) -> Tensor:
        """Whether each of those designs is."""
        return self._latest.feasible if self._latest else torch.zeros(0, dtype=torch.bool, device="cpu")

    @cached_property
    def metrics(self) -> dict[str, float]:
        metrics, best, latest = dict(self._metrics), self._best, self._latest
        if best is not None:
            limits = best.limits
            metrics |= {"objective/best": self.best_objective, "violation/best": best.violation}
            for name in limits.problem.limits.keys() & limits.rows.keys():
                metrics[f"limited/{name}"] = best.values[limits.rows[name]].amax(0)
            if latest is not None:
                metrics["objective/current"] = (latest.objective * limits.problem.sign).nanmedian()
                metrics["violation/current"] = latest.violation.nanmedian()
                metrics["feasible_share"] = latest.feasible
        return {name: _number(name, value) for name, value in metrics.items()}


def _number(name: str, value: Tensor | float) -> float:
    if isinstance(value, Tensor):
        return float(value.detach().double().nanmean())
    return float(as_numbers(value, f"the metric {name!r}").mean())


Callback = Callable[[Progress], bool | None]


def check_callback(callback: Any) -> None:
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function or None, got {callback!r:.80}")
