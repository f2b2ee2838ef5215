"""How far a search has come, for solvers that have a number of steps of their own."""

import math
import time

from nnopt.engine.search import Search


class Effort:
    """From 0 to 1: by the solver's `steps` if they are set, else by a `share` of the budget, else of the time left."""

    def __init__(
        self, search: Search, steps: int | None, default_steps: int, share: float = 1.0, fewest_steps: int = 0
    ) -> None:
        """A share of the time is overrun, up to the deadline itself, until `fewest_steps` are taken."""
        self._budget, self._began, self._left = search.budget, time.perf_counter(), search.remaining
        self._share, self.designs, self._fewest_steps = share, share * self._left, fewest_steps
        unlimited = math.isinf(self._left) and not search.budget.timed
        self.is_open = unlimited and not steps  # the user has not said how long to search
        self._steps = steps or (default_steps if unlimited else math.inf)

    def __call__(self, step: int) -> float:
        budget = self._budget
        if budget.late or budget.remaining <= 0:
            return 1.0
        if self._left < math.inf:
            return max(step / self._steps, (1 - budget.remaining / self._left) / self._share)
        if self._steps < math.inf:
            return step / self._steps
        if step < self._fewest_steps:
            return 0.0
        return (time.perf_counter() - self._began) / (budget.deadline - self._began) / self._share
