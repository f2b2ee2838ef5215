"""How far a search has come, for solvers that have a number of steps of their own."""

import math
import time

from nnopt.engine.search import Search


class Effort:
    """From 0 to 1: by the solver's `steps` if they are set, else by the budget, else by the clock."""

    def __init__(self, search: Search, steps: int | None, default_steps: int) -> None:
        self._budget, self._began, self._designs = search.budget, time.perf_counter(), search.remaining
        unlimited = math.isinf(self._designs) and not search.budget.timed
        self._steps = steps or (default_steps if unlimited else math.inf)

    def __call__(self, step: int) -> float:
        budget = self._budget
        if budget.late or budget.remaining <= 0:
            return 1.0
        if self._designs < math.inf:
            return max(step / self._steps, 1 - budget.remaining / self._designs)
        if self._steps < math.inf:
            return step / self._steps
        return (time.perf_counter() - self._began) / (budget.deadline - self._began)
