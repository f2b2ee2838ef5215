"""The one loop. A method is a generator that yields after each step; the loop decides whether it goes on."""

import enum
import time
from collections.abc import Generator
from contextlib import closing, nullcontext

import torch
from torch import Tensor

from nnopt.engine.progress import Callback, Metrics, Progress
from nnopt.engine.search import Search
from nnopt.engine.status import Status


class Pause(enum.Enum):
    """Yielded in the midst of a long step, so that the clock is looked at."""

    PAUSE = enum.auto()


type Steps[T] = Generator[Metrics | Pause | None, None, T]


class Loop:
    """Runs methods on one search, with the clock, the callback and the history."""

    def __init__(self, search: Search, callback: Callback | None, points: int, before: Loop | None = None) -> None:
        """The history holds at most this many `points`. Steps, and a stop, carry on from the loop `before`."""
        self.search, self.callback = search, callback
        self.step: int = before.step if before else 0
        self.ended: Status | None = Status.STOPPED if before and before.ended is Status.STOPPED else None
        self._points, self._stride = points, 1
        self._history: list[Tensor] = []

    def stop(self) -> None:
        self.ended = Status.STOPPED

    def run[T](self, steps: Steps[T], deadline: float) -> T | None:
        """What the method returns; or None, with `ended` set, if it is cut short."""
        model = self.search.model
        with closing(steps):
            while not self.ended:
                if model.health.outage is not None:
                    self.stop()
                elif time.perf_counter() >= deadline:
                    self.ended = Status.DEADLINE
                else:
                    try:
                        with nullcontext() if model.needs_autograd else torch.inference_mode():
                            metrics = next(steps)
                    except StopIteration as finished:
                        self.ended = Status.DEADLINE if time.perf_counter() >= deadline else None
                        return finished.value  # type: ignore[no-any-return]
                    if not isinstance(metrics, Pause):
                        self._report(metrics or {})
        return None

    def _report(self, metrics: Metrics) -> None:
        search = self.search
        self.step += 1
        if self._points and self.step % self._stride == 0:
            self._history.append(self._point())
            if len(self._history) >= self._points:
                self._history, self._stride = self._history[1::2], 2 * self._stride
        if self.callback:
            evaluations, best = search.budget.evaluations.max(), search.incumbent.copy()
            if self.callback(Progress(self.step, evaluations, dict(metrics), best, search.referee.latest)):
                self.stop()

    def history(self) -> Tensor:
        """(N, T, 2): evaluations, and the best feasible objective by then or NaN."""
        points = [*self._history, self._point()]
        return points[0] if len(points) == 1 else torch.cat(points, 1)

    def _point(self) -> Tensor:
        return torch.stack([self.search.budget.evaluations, self.search.incumbent.feasible_objective], 1).unsqueeze_(1)
