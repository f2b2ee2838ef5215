"""The best design of each instance so far. It is tracked here, once, whatever the method does."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nnopt.problem.batches import take
from nnopt.problem.limits import Limits
from nnopt.problem.ranking import Evaluation, is_defined, is_feasible, key_of


class Incumbent:
    """Of N instances, with designs of D codes. It is empty until the first offer.

    Key, violation, design and values are rows of one table, so that an interruption cannot tear them apart. What the
    properties give may change with the next offer: clone it to keep it.
    """

    def __init__(self, limits: Limits, size: int, table: Tensor | None = None) -> None:
        self.limits, self._size, self._table = limits, size, table

    @property
    def empty(self) -> bool:
        return self._table is None

    @property
    def _rows(self) -> Tensor:
        assert self._table is not None
        return self._table

    @property
    def key(self) -> Tensor:
        return self._rows[0]

    @property
    def violation(self) -> Tensor:
        return self._rows[1]

    @property
    def x(self) -> Tensor:
        return self._rows[2 : 2 + self._size]

    @property
    def values(self) -> Tensor:
        return self._rows[2 + self._size :]

    @property
    def reported_objective(self) -> Tensor:
        """In the user's own sign."""
        return self._rows[2 + self._size + self.limits.objective_row]

    @property
    def feasible_objective(self) -> Tensor:
        """The same, with NaN where the design is not feasible."""
        return self.reported_objective.where(self.feasible, torch.nan)

    @property
    def objective(self) -> Tensor:
        """Signed so that less is better."""
        return self.reported_objective * self.limits.problem.sign

    @property
    def feasible(self) -> Tensor:
        return is_feasible(self.key)

    @property
    def defined(self) -> Tensor:
        return is_defined(self.key)

    def offer(self, x: Tensor, owner: Tensor | None, found: Evaluation, instances: int) -> None:
        """Keeps any better design; of designs that tie, the first. The first offer must cover every instance.

        Without an `owner`, the designs are whole copies of the batch, and nothing waits for the device.
        """
        parts, key = _parts(x, found), found.key
        if owner is None or self._table is None or (instances == 1 and len(owner)):
            if x.shape[1] > instances:
                copy = key.view(-1, instances).min(0).indices
                winner = torch.arange(instances, device=key.device).add_(copy, alpha=instances)
                parts = [take(part, winner) for part in parts]
            entry = torch.cat(parts)
            self._table = entry if self._table is None else torch.where(entry[0] < self.key, entry, self._table)
            return
        lowest = self.key.scatter_reduce(0, owner, key, "amin").gather(0, owner)
        winner = ((key == lowest) & (key < self.key.gather(0, owner))).nonzero()[:, 0]
        if len(winner):
            owner = owner.gather(0, winner)
            first = owner.new_empty(instances).scatter_reduce_(0, owner, winner, "amin", include_self=False)
            entry = take(torch.cat(parts), first.gather(0, owner))
            with torch.inference_mode():  # which may write to a table that was made in either mode
                self._table.scatter_(1, owner.expand_as(entry), entry)

    def favor(self) -> None:
        """Waives the price of any tolerance that the present designs use, so that no later one is worse than they."""
        key = torch.where(self.feasible, key_of(self.objective), self.key)
        self._table = torch.cat([key[None], self._rows[1:]])

    def remeasure(self, instances: Tensor, found: Evaluation) -> None:
        """Takes new values for these instances' designs, better or not."""
        self.replace(instances, take(self.x, instances), found)

    def replace(self, instances: Tensor, x: Tensor, found: Evaluation) -> None:
        """Takes these designs, better or not."""
        self._table = self._rows.index_copy(1, instances, torch.cat(_parts(x, found)))

    def adopt(self, instances: Tensor, other: Incumbent) -> None:
        """Takes the designs of an incumbent that is `among` these instances, better or not."""
        self._table = self._rows.index_copy(1, instances, other._rows)

    def among(self, instances: Tensor) -> Incumbent:
        return Incumbent(self.limits, self._size, take(self._rows, instances))

    def copy(self) -> Incumbent:
        return Incumbent(self.limits, self._size, self._rows.clone())

    def joined(self, others: Sequence[Incumbent]) -> Incumbent:
        return Incumbent(self.limits, self._size, torch.cat([part._rows for part in (self, *others)], 1))

    @staticmethod
    def of_nobody(limits: Limits, size: int) -> Incumbent:
        return Incumbent(limits, size, limits.typical.new_empty(2 + size + limits.size, 0))


def _parts(x: Tensor, found: Evaluation) -> list[Tensor]:
    return [torch.stack([found.key, found.violation]), x, found.values]
