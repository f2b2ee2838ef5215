"""The coordinates that a surrogate sees designs and parameters in. Each is about 0 to 1 over its range.

A positive quantity goes by its logarithm, in which an engineer's formulas are nearly linear. A part from a table goes
by its properties, so that like parts are neighbors whatever their rows.
"""

import copy

import torch
from torch import Tensor

from nnopt.problem.space import Space

RATIO = 1.9  # of a positive range's ends, from which its logarithm is taken


class Features:
    """The real coordinates come first, then the whole numbers, the parts' properties, and last any that are `fixed`."""

    def __init__(self, space: Space) -> None:
        self.space, parts = space, torch.zeros_like(space.discrete[:, 0])
        self._tables: list[tuple[int, Tensor]] = []
        rates = []
        for name, table in space.tables.items():
            rows, columns = space.slices[name], table.reshape(len(table), -1)
            columns, parts[rows] = columns[:, columns.amax(0) > columns.amin(0)], True
            unit, rate = _scaled(columns.T, columns.amin(0)[:, None], columns.amax(0)[:, None])
            self._tables += [(row, unit) for row in range(rows.start, rows.stop)]
            rates += [rate] * (rows.stop - rows.start)
        self.parts = [
            (row, table.shape[1]) for row, table in self._tables if table.shape[1] > 1
        ]  # rows, and their counts
        self._rows = torch.cat([space.free, space.stepped[~parts[space.stepped]]])
        self._low, self._high, self._open = (part[self._rows] for part in (space.low, space.high, space.open))
        self._own_rates = _scaled(self._low, self._low, self._high)[1].masked_fill(self._open[:, 0], 0)
        self.rates = torch.cat([self._own_rates, *rates])  # log (high / low), or 0 where no logarithm is taken
        self.size, self.real = len(self.rates), len(space.free)
        self.own, self._fixed = self.size, self.rates[:0]

    def beside(self, fixed: Tensor, rates: Tensor) -> Features:
        """With further coordinates that every design has these values in, as it has its instance's parameters."""
        wider = copy.copy(self)
        wider._fixed, wider.rates, wider.size = fixed, torch.cat([self.rates, rates]), self.size + len(fixed)
        return wider

    def __call__(self, codes: Tensor) -> Tensor:
        """(n, size), from (D, n). A number that has no logarithm gives NaN."""
        own = _scaled(codes[self._rows], self._low, self._high)[0]
        if self.space.any_open:
            own = torch.where(self._open, self.space.to_unit(codes)[self._rows], own)
        parts = (table[:, codes[row].long()] for row, table in self._tables)
        return torch.cat([own, *parts, self._fixed[:, None].expand(-1, codes.shape[1])]).T

    def allows(self, places: Tensor) -> Tensor:
        """(n,): whether each is in the box, and has the fixed values."""
        inside = ((places[:, : self.own] - 0.5).abs() <= 0.5 + 1e-12).all(1)
        return inside & (places[:, self.own :] == self._fixed).all(1)

    def moved(self, codes: Tensor, real: Tensor) -> Tensor:
        """The `codes` (D, n), with these real coordinates (n, F)."""
        space, unit, rates = self.space, real.T.clamp(0, 1), self._own_rates[: self.real, None]
        low, high = self._low[: self.real], self._high[: self.real]
        moved = torch.where(rates > 0, low * (rates * unit).exp(), torch.lerp(low, high, unit))
        moved = torch.where(unit == 1, high, moved)
        if space.any_open:
            opened = space.from_unit(torch.zeros_like(codes).index_copy_(0, space.free, unit))[space.free]
            moved = torch.where(self._open[: self.real], opened, moved)
        return codes.index_copy(0, space.free, moved.clamp(low, high))


def _scaled(values: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Rows of values between their ends, and each row's rate."""
    rates = (high / low).log().where((low > 0) & (high >= RATIO * low), 0)
    return torch.where(rates > 0, (values / low).log() / rates, (values - low) / (high - low)), rates[:, 0]
