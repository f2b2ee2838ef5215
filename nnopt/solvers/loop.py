"""The one loop. A method is a generator that yields after each step; the loop decides whether it goes on."""

import math
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from nnopt.problem.gate import Gate
from nnopt.problem.limits import FEASIBLE_BELOW, Evaluation, Limits
from nnopt.problem.verdict import verdict
from nnopt.solvers.result import Status

Metrics = Mapping[str, Tensor | float]


class Step(NamedTuple):
    found: Evaluation | None  # the designs that this step evaluated
    metrics: Metrics = MappingProxyType({})


T = TypeVar("T")
# A method yields None in the midst of a long step, so that the clock is looked at.
Steps = Generator[Step | None, None, T]


@dataclass(frozen=True)
class Progress:
    """What a callback is told. Numbers are fetched from the device only when they are read.

    In a batch, `evaluations` is the most that any instance has used, and the rest are means.
    """

    step: int
    _evaluations: Tensor
    _metrics: Metrics
    _limits: Limits | None = None
    _best: Tensor | None = None  # rank, violation and values of each instance's best design
    _found: Evaluation | None = None

    @property
    def evaluations(self) -> int:
        return int(self._evaluations.max())

    @property
    def best_objective(self) -> float:
        """Of the best feasible design so far; NaN while there is none."""
        if self._limits is None or self._best is None:
            return math.nan
        return float(self._best[2 + self._limits.objective_row][self._best[0] < FEASIBLE_BELOW].mean())

    @property
    def outputs(self) -> dict[str, Tensor]:
        """The model's outputs at the designs that this step evaluated."""
        return self._limits.unstack(self._found.values) if self._limits and self._found else {}

    @property
    def feasible(self) -> Tensor:
        """Whether each of those designs is."""
        if self._limits is None or self._found is None:
            return torch.zeros(0, dtype=torch.bool, device="cpu")
        return self._current.rank < FEASIBLE_BELOW

    @cached_property
    def _current(self) -> Evaluation:
        """Judged anew, since a step may have been judged by another goal, such as the least violation."""
        assert self._limits is not None and self._found is not None
        return verdict(self._limits, self._limits.judge(self._found.values), None)

    @cached_property
    def metrics(self) -> dict[str, float]:
        metrics, limits = dict(self._metrics), self._limits
        if limits is not None and self._best is not None:
            metrics |= {"objective/best": self.best_objective, "violation/best": self._best[1]}
            for name in limits.problem.limits.keys() & limits.rows.keys():
                metrics[f"limited/{name}"] = self._best[2:][limits.rows[name]].amax(0)
        if limits is not None and self._found is not None:
            current = self._current
            metrics["objective/current"] = (current.objective * limits.problem.sign).nanmedian()
            metrics["violation/current"] = current.violation.nanmedian()
            metrics["feasible_share"] = self.feasible.double()
        return {name: float(v.nanmean() if isinstance(v, Tensor) else v) for name, v in metrics.items()}


Callback = Callable[[Progress], bool | None]


class Loop:
    """Runs methods on one gate, with the clock, the callback and the history."""

    def __init__(self, gate: Gate, callback: Callback | None, history: int, step: int = 0) -> None:
        self.gate, self.callback, self.step = gate, callback, step
        self.deadline = gate.deadline
        self.ended: Status | None = None
        self._room, self._stride = history, 1
        self._history: list[Tensor] = []

    def run(self, steps: Steps[T]) -> T | None:
        """What the method returns; or None, with `ended` set, if it is cut short."""
        while not self.ended:
            if self.gate.evaluator.down:
                self.ended = Status.STOPPED
                break
            if time.perf_counter() >= self.deadline:
                self.ended = Status.DEADLINE
                break
            try:
                # A compiled formula needs no autograd, and small operations are a fifth faster without its records.
                with torch.inference_mode() if self.gate.evaluator.compiled else nullcontext():
                    step = next(steps)
            except StopIteration as finished:
                if time.perf_counter() >= self.deadline:
                    self.ended = Status.DEADLINE
                return finished.value  # type: ignore[no-any-return]
            if step is None:
                continue
            self.step += 1
            self._remember()
            if self.callback and self.callback(self._progress(step)):
                self.ended = Status.STOPPED
        steps.close()
        return None

    def _progress(self, step: Step) -> Progress:
        gate = self.gate
        assert gate.best is not None
        best = torch.cat([gate.best[:2], gate.best_values])
        return Progress(self.step, gate.evaluations.max(), step.metrics, gate.limits, best, step.found)

    def _remember(self) -> None:
        if self._room and self.step % self._stride == 0:
            self._history.append(self._point())
            if len(self._history) >= self._room:
                self._history, self._stride = self._history[1::2], 2 * self._stride

    def history(self) -> Tensor:
        """(N, T, 2): evaluations, and the best feasible objective by then or NaN."""
        points = [*self._history, self._point()]
        return points[0] if len(points) == 1 else torch.cat(points, 1)

    def _point(self) -> Tensor:
        gate = self.gate
        assert gate.best is not None
        objective = gate.best[2 + gate.space.size + gate.limits.objective_row].where(gate.feasible, math.nan)
        return torch.stack([gate.evaluations, objective], 1).unsqueeze_(1)


class Effort:
    """How far a search has come, from 0 to 1: by its own steps if set, else by the budget, else the clock."""

    def __init__(self, gate: Gate, steps: int | None, default_steps: int) -> None:
        self.gate, self.began, self.budget = gate, time.perf_counter(), gate.remaining
        unlimited = math.isinf(self.budget) and math.isinf(gate.deadline)
        self.steps = steps or (default_steps if unlimited else math.inf)

    def __call__(self, step: int) -> float:
        gate = self.gate
        if gate.late or gate.remaining <= 0:
            return 1.0
        if self.budget < math.inf:
            return max(step / self.steps, 1 - gate.remaining / self.budget)
        if self.steps < math.inf:
            return step / self.steps
        return (time.perf_counter() - self.began) / (gate.deadline - self.began)


def best_first(x: Tensor, rank: Tensor) -> Tensor:
    """A population (D, K, N) with ranks (K, N), as designs (D, K·N) in order of merit."""
    return x.gather(1, rank.argsort(0).expand_as(x)).flatten(1)
