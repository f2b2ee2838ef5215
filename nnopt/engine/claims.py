"""What local methods say that they have reached. It steers a search, but only `optimality` makes it a status."""

import math

import torch
from torch import Tensor

from nnopt.engine.incumbent import Incumbent
from nnopt.problem.batches import take, with_rows
from nnopt.problem.ranking import UNDEFINED, alike, is_defined


class Claims:
    """For each of N instances."""

    def __init__(self, instances: int, limits: int, size: int, device: torch.device) -> None:
        # The lowest key at which a descent converged, and its multipliers (M, N).
        self.key = torch.full((instances,), UNDEFINED, dtype=torch.float64, device=device)
        self.multipliers = self.key.new_zeros(limits, instances)
        self.blocked = torch.zeros_like(self.key, dtype=torch.bool)  # a descent ended at a least violation
        self.exhausted = self.blocked.clone()  # every design has been evaluated
        self.climbed = self.key.new_full((size, instances), math.nan)  # the last design with no better neighbor
        self.tested: Tensor | None = None  # the last design at which the corrector made the whole test itself

    def note_descents(self, owner: Tensor, key: Tensor, multipliers: Tensor, blocked: Tensor) -> None:
        """`key` is UNDEFINED for those that did not converge."""
        if not len(owner):
            return
        # A program has further limits where kinks are restated.
        self.multipliers = with_rows(self.multipliers, len(multipliers))
        lowest = self.key.scatter_reduce(0, owner, key, "amin")
        positions = torch.arange(len(owner), device=owner.device).where(key == lowest[owner], -1)
        winner = owner.new_full(lowest.shape, -1).scatter_reduce_(0, owner, positions, "amax")
        self.multipliers = torch.where(winner >= 0, take(multipliers, winner.clamp(min=0)), self.multipliers)
        self.key, self.blocked = lowest, self.blocked.index_fill(0, owner[blocked], True)

    def note_climbs(self, instances: Tensor, x: Tensor) -> None:
        self.climbed = self.climbed.index_copy(1, instances, x)

    def note_exhaustion(self, x: Tensor) -> None:
        """Every design of every instance has been evaluated, and these are the best."""
        self.exhausted, self.climbed = torch.ones_like(self.exhausted), x.clone()

    def note_tests(self, owner: Tensor, x: Tensor, incumbent: Incumbent) -> None:
        """Of these designs, only those that were kept matter."""
        kept = torch.zeros_like(self.blocked).index_fill_(0, owner[(x == take(incumbent.x, owner)).all(0)], True)
        self.tested = incumbent.x.where(kept, math.nan if self.tested is None else self.tested)

    def adopt(self, instances: Tensor, other: Claims) -> None:
        """Adds the claims of a search of only these instances."""
        self.note_descents(instances, other.key, other.multipliers, other.blocked)
        self.note_climbs(instances, other.climbed.where(~other.climbed.isnan(), take(self.climbed, instances)))

    def settled(self, incumbent: Incumbent) -> Tensor:
        """Whether each best design is as good as one at which a descent converged."""
        return incumbent.feasible & is_defined(self.key) & alike(incumbent.key, self.key, incumbent.limits.spread)

    def multipliers_at(self, incumbent: Incumbent) -> Tensor:
        """NaN for a best design that is not settled."""
        return self.multipliers.where(self.settled(incumbent), math.nan)

    def hopeless(self, incumbent: Incumbent) -> Tensor:
        """Whether each instance has no feasible design yet, and its descents have ended only at least violations."""
        return ~incumbent.feasible & self.blocked & ~is_defined(self.key)
