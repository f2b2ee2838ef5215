"""`Reporter`: a training's progress, for the user's callback or else for whoever is watching."""

import sys
import time

from nnopt.engine.progress import Callback, Metrics, Progress
from nnopt.model.budget import Budget

BAR, EVERY = 24, 0.25  # characters, and seconds between two lines


class Reporter:
    """It also remembers whether the training is to stop."""

    def __init__(self, callback: Callback | None, budget: Budget, shown: bool = False) -> None:
        """If it may be `shown` and there is no callback, a terminal or a notebook gets a line that rewrites itself."""
        self.listening, self._callback, self._budget = callback is not None, callback, budget
        self.step, self.stopped, self.interrupted = 0, False, False
        in_notebook = "ipykernel" in sys.modules
        self._stream = sys.stdout if in_notebook else sys.stderr  # since a notebook shows the other as an error
        self._shown = shown and callback is None and (in_notebook or bool(self._stream and self._stream.isatty()))
        self._done, self._labels, self._line, self._last = 0.0, 0, "", -EVERY

    def tell(self, metrics: Metrics) -> None:
        self.step += 1
        if self._callback and not self.stopped:
            self.stopped = bool(self._callback(Progress(self.step, self._budget.used, dict(metrics))))
        self._labels += int(metrics.get("labels", 0)) if self._shown else 0
        self.show()

    def show(self, done: float = 0.0) -> None:
        """`done` is the share of its work that a method knows it has behind it."""
        if not self._shown:
            return
        self._done, seconds = (
            min(1, max(self._done, done, self._budget.spent())),
            time.perf_counter() - self._budget.began,
        )
        if seconds >= self._last + EVERY:
            bar = f" [{'#' * round(BAR * self._done):{BAR}}] {self._done:.0%}," if self._done else ":"
            self._write(f"Training{bar} {self._labels:,} cases solved, {seconds:.0f} s")
            self._last = seconds

    def close(self) -> None:
        if self._line:
            self._write("")
            print(end="\r", file=self._stream, flush=True)

    def _write(self, line: str) -> None:
        print(f"\r{line:{len(self._line)}}", end="", file=self._stream, flush=True)
        self._line = line

    def interrupt(self) -> None:
        self.stopped = self.interrupted = True
