"""`Enumeration`: every design of a small discrete space, which proves the optimum."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from nnopt.engine.loop import Steps
from nnopt.engine.search import Search
from nnopt.model.interface import Model
from nnopt.solvers.protocol import Habits

STEP_ELEMENTS = 2**20  # that the model produces in a step: enough to hide the overhead, and soon done
# Annealing evaluates about this many designs of any space. Beyond that, a whole batch may take this many elements.
ALWAYS, MOST_ELEMENTS = 100_000, 2**28
SPARE_CALLS = 32  # for the probe
FEW_CALLS = 64  # of a costly model without a budget
GOLDEN = (math.sqrt(5) - 1) / 2


def can_enumerate(model: Model, instances: float, calls: float) -> bool:
    """Within a budget of these `calls`, less those that a run spends before its solver begins."""
    space = model.space
    if len(space.free) or space.permutations or not len(space.stepped):
        return False
    if model.calls.noisy or model.facts.varies:
        return False
    if model.calls.costly:
        return space.designs <= (FEW_CALLS if math.isinf(calls) else calls - SPARE_CALLS)
    if space.designs > calls - SPARE_CALLS:
        return False
    return space.designs <= max(ALWAYS, MOST_ELEMENTS / (max(1, instances) * (model.facts.footprint + space.size)))


@dataclass(frozen=True)
class Enumeration:
    watch: Callable[[Tensor], None] | None = None  # is told each step's designs, once they are evaluated

    habits: ClassVar[Habits] = Habits(ends=True, refines=True, autograd=False)

    def population(self, model: Model, budget: float) -> int:
        return 1

    def search(self, search: Search) -> Steps[None]:
        space, total = search.space, int(search.space.designs)
        choices = space.width.long() + 1
        places = choices.cumprod(0) // choices
        # A stride with no factor in common visits each design once, and is spread out if a deadline cuts it short.
        stride = next(k for k in range(int(GOLDEN * total), 0, -1) if math.gcd(k, total) == 1)
        each = search.instances * (search.facts.footprint + space.size)
        count = search.model.calls.width if search.costly else max(1, STEP_ELEMENTS // each)
        for first in range(0, total, count):
            numbers = torch.arange(first, min(total, first + count), device=search.device) * stride % total
            x = space.low + numbers // places % choices
            search.evaluate_codes(x := x.repeat_interleave(search.instances, 1))
            if self.watch:
                self.watch(x)
            yield {"done": min(1, (first + count) / total)}
        if search.budget.refused is None and not search.budget.late:
            search.claims.note_exhaustion(search.incumbent.x)
