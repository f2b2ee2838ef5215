"""A noisy model's answer is measured again on seeds that the search never saw, and so could not have fitted."""

import math
import time

import torch
from torch import Tensor

from nnopt.engine.search import Search
from nnopt.model.budget import Allowance, Budget
from nnopt.model.interface import Calls
from nnopt.problem.batches import take
from nnopt.problem.verdict import verdict

FRESH_REPLICATIONS = 8  # at least, if the budget allows, so that a standard error means something
LEAST_DESIGNS = 3  # a budget must cover this many: one to probe the model, one to search and one to verify
TIME_MARGIN = 1.5  # on the time that is kept for the fresh seeds


def fresh_replications(calls: Calls, budget: float) -> int:
    """How many seeds the answer is measured on; 0 if the model is not noisy."""
    if not calls.noisy:
        return 0
    if budget < LEAST_DESIGNS * calls.replications:
        raise ValueError(f"budget must cover three designs at {calls.replications} replications each, got {budget}")
    return int(max(calls.replications, min(FRESH_REPLICATIONS, budget // LEAST_DESIGNS)))


def reserving(calls: Calls, allowance: Allowance) -> Allowance:
    """Without the fresh seeds' calls, and without their share of the time, until it is known what they take."""
    if not (fresh := fresh_replications(calls, allowance.calls)):
        return allowance
    now, share = time.perf_counter(), calls.replications / (calls.replications + fresh)
    return Allowance(allowance.calls - fresh, now + share * (allowance.deadline - now))


def time_to_keep(search: Search, fresh: int, elapsed: float) -> float:
    """For the fresh seeds, if the search's calls so far have taken `elapsed`."""
    return TIME_MARGIN * fresh * search.instances * elapsed / max(1, int(search.budget.evaluations.sum()))


def measure_afresh(search: Search, budget: Budget, fresh: int) -> Tensor:
    """Replaces the best designs' values by those on fresh seeds, and gives their standard errors (V, N)."""
    best, limits = search.incumbent, search.limits
    errors = torch.full_like(best.values, math.nan)
    if search.model.health.outage is not None or not len(owner := budget.evaluations.nonzero()[:, 0]):
        return errors
    request = search.referee.request(budget, take(best.x, owner), owner)
    reading = search.model.evaluate(request._replace(purpose="verify", replications=fresh))
    best.remeasure(owner, verdict(limits, limits.judge(reading.values), None))
    return errors if reading.errors is None else errors.index_copy_(1, owner, reading.errors)
