"""Named variables laid out as one matrix.

Throughout the library a batch is the *last* axis: n designs of D codes are a (D, n) matrix. Each
scalar variable is then a contiguous row, and sums over a design's few elements vectorize.
"""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnopt.problem.checks import Array, unknown
from nnopt.problem.variables import Choice, Integer, Permutation, Real

# A positive range wider than this ratio is sampled and searched by its logarithm.
WIDE_RATIO = 1e3
# Any other range that is wider than this says little of how large its variable will turn out to be.
VAST_WIDTH = 1e4
# In units of an open range: what stands in for its width, and how far the ends of the unit box reach.
OPEN_SPAN, FARTHEST = 4.0, 1e12


class Space:
    def __init__(self, variables: Mapping[str, Real], device: torch.device) -> None:
        self.variables, self.device = variables, device
        self.slices: dict[str, slice] = {}
        self.size = 0
        for name, variable in variables.items():
            self.slices[name] = slice(self.size, self.size + len(variable.low))
            self.size += len(variable.low)

        def column(arrays: list[Array]) -> Tensor:
            return torch.tensor(np.concatenate([np.empty(0), *arrays]), device=device)[:, None]

        kinds = list(variables.values())
        self.low, self.high = column([v.low for v in kinds]), column([v.high for v in kinds])
        self.width = self.high - self.low
        self.discrete = column([np.full(len(v.low), isinstance(v, Integer)) for v in kinds]).bool()
        self.nominal, self.open = column([_nominal(v) for v in kinds]), self.width.isinf()
        spans_decades = ~self.discrete & (self.low > 0) & (self.high >= WIDE_RATIO * self.low)
        self.wide = spans_decades & ~self.open
        self.any_wide, self.any_open, self.any_discrete = (
            bool(part.any()) for part in (self.wide, self.open, self.discrete)
        )
        self.vast = ~self.discrete & ~self.wide & ~self.open & (self.width > VAST_WIDTH)
        self.any_vast = bool(self.vast.any())
        # An open range has no width to go by. Its unit is the nominal value's distance from the bound, or from 0.
        self._origin = torch.where(
            self.low.isfinite(), self.low, torch.where(self.high.isfinite(), self.high, self.nominal)
        )
        unit = (self.nominal - self._origin).abs().where(self._origin != self.nominal, self.nominal.abs())
        self._unit = unit.where(unit > 0, 1)
        self._sides = self.low.isinf().double(), self.high.isinf().double()
        self.span = torch.where(self.open, OPEN_SPAN * self._unit, self.width)  # the width, or what stands in for it
        # The least size that a variable is taken to have.
        self.least = torch.where(spans_decades, 0, self._unit.where(self.open, 1))
        # Rows that a continuous method may move, and rows that only a discrete one may.
        self.free = (~self.discrete & (self.width > 0))[:, 0].nonzero()[:, 0]
        self.real = (~self.discrete)[:, 0].nonzero()[:, 0]
        self.stepped = (self.discrete & (self.width > 0))[:, 0].nonzero()[:, 0]
        self.permutations = [self.slices[name] for name, v in variables.items() if isinstance(v, Permutation)]
        # Rows that can take a step by themselves, as those of a permutation cannot.
        alone = self.width[:, 0] > 0
        for rows in self.permutations:
            alone[rows] = False
        self.separate, self.whole = alone.nonzero()[:, 0], (alone & self.discrete[:, 0]).nonzero()[:, 0]
        # The discrete variables whose values are numbers to calculate with.
        self.numbered = [
            name for name, v in variables.items() if isinstance(v, Integer) and not isinstance(v, Permutation)
        ]
        self.tables = {
            name: torch.tensor(v.table, device=device) for name, v in variables.items() if isinstance(v, Choice)
        }
        self.plain = not self.tables and not any(v.shape for v in kinds)

    @cached_property
    def free_bounds(self) -> tuple[Array, Array, Array]:
        """Of the free variables, on the host: both bounds, and the least size that each is taken to have."""
        low, high, least = torch.cat([self.low, self.high, self.least], 1)[self.free].T.cpu().numpy()
        return low, high, least

    @cached_property
    def designs(self) -> float:
        """How many there are."""
        choices = self.width[:, 0] + 1
        for rows in self.permutations:
            choices[rows] = torch.arange(1, rows.stop - rows.start + 1, device=self.device)
        return math.inf if len(self.free) else float(choices.prod())

    def decode(self, codes: Tensor) -> dict[str, Tensor]:
        """Codes (D, n) as the model receives them: (n,) or (n, size) by name. One design (D,) has no n."""
        if self.plain and not codes.requires_grad:  # autograd forbids writing to what `unbind` gives
            return dict(zip(self.variables, codes.unbind()))
        values = {}
        for name, variable in self.variables.items():
            rows = self.slices[name]
            # With a third axis, PyTorch skips a blocked transpose that is slower for such shapes.
            value = codes[rows].t()[None].contiguous()[0] if variable.shape else codes[rows.start]
            if len(variable.shape) > 1:
                value = value.unflatten(-1, variable.shape)
            if name in self.tables:
                value = self.tables[name][value.long()]
            if value.requires_grad and isinstance(variable, Integer):
                value = value.detach()
            values[name] = value.long() if isinstance(variable, Permutation) else value
        return values

    def elements(self, codes: Tensor) -> Tensor:
        """(E, n): the numbers that the model receives for codes (D, n), with each Choice as its number or row."""
        if not self.tables:
            return codes
        values = self.decode(codes).values()
        return torch.cat([value.double().reshape(codes.shape[1], math.prod(value.shape[1:])).T for value in values])

    @cached_property
    def element_ranges(self) -> list[tuple[float, float]]:
        ranges = list[tuple[float, float]]()
        for variable in self.variables.values():
            ends = variable.low, variable.high
            if isinstance(variable, Choice):
                ends = np.tile(variable.table.min(0), len(ends[0])), np.tile(variable.table.max(0), len(ends[0]))
            ranges += zip(ends[0].tolist(), ends[1].tolist())
        return ranges

    def labels(self, codes: Tensor) -> dict[str, Array]:
        """Of the parts in codes (D, n), as (n, …) by name."""
        return {
            name: np.array(variable.labels, dtype=object)[codes[self.slices[name]].T.long().cpu().numpy()].reshape(
                -1, *variable.shape
            )
            for name, variable in self.variables.items()
            if isinstance(variable, Choice) and variable.labels
        }

    def read(self, values: Any, what: str, fill: bool = False) -> tuple[Tensor, bool]:
        """The user's dict as codes (D, n), and whether it was a batch.

        An absent name takes its nominal value; with `fill`, failing that, the middle of its range.
        """
        if not isinstance(values, Mapping):
            raise TypeError(f"each {what} must be given by name in a dict, got {type(values).__name__}")
        for name in values.keys() - self.variables.keys():
            raise unknown(what, name, self.variables)
        blocks, lengths = [], {}
        for name, variable in self.variables.items():
            if name in values:
                codes = variable.encode(values[name], f"{what} {name!r}")
            elif fill or variable.nominal is not None:
                codes = _nominal(variable).reshape(variable.shape)
            else:
                raise ValueError(f"{what} {name!r} is missing: give a value, or declare a nominal one")
            if codes.ndim and codes.shape != variable.shape:
                if codes.shape[1:] != variable.shape and codes.shape != (0,):
                    raise ValueError(
                        f"{what} {name!r} must have shape {variable.shape}, or one more leading axis "
                        f"for a batch; got {codes.shape}"
                    )
                lengths[name] = len(codes)
            blocks.append(codes.reshape(-1, len(variable.low)).T if codes.ndim else codes)
        if len(set(lengths.values())) > 1:
            raise ValueError(f"every {what} in a batch must have the same length, got {lengths}")
        matrix = np.empty((self.size, next(iter(lengths.values()), 1)))
        for rows, block in zip(self.slices.values(), blocks):
            matrix[rows] = block
        return torch.from_numpy(matrix).to(self.device), bool(lengths)

    def check_inside(self, codes: Tensor, what: str) -> None:
        for row, column in ((codes < self.low) | (codes > self.high)).nonzero()[:1].tolist():
            bounds = f"[{self.low[row, 0]:g}, {self.high[row, 0]:g}]"
            raise ValueError(
                f"{what} {self.columns()[row]!r} is outside its bounds: expected a value in {bounds}, "
                f"got {codes[row, column]:g}"
            )

    def off_bounds(self, codes: Tensor) -> Tensor:
        """Whether each design has no variable on a bound. Fixed variables do not count."""
        return ((torch.minimum(codes - self.low, self.high - codes) > 1e-7 * self.span) | (self.width == 0)).all(0)

    def columns(self) -> list[str]:
        return [column for name, v in self.variables.items() for column in column_names(name, v.shape)]

    def from_unit(self, unit: Tensor) -> Tensor:
        """Points of the unit cube (D, n) as allowed designs. Values beyond it land on the bounds."""
        codes = torch.addcmul(self.low, unit, self.span)
        if self.any_open:
            below, above = self._sides
            v = unit.clamp(0, 1) * (below + above) - below
            codes = torch.where(self.open, self._origin + self._unit * _stretched(v), codes)
        if self.any_wide:
            codes = torch.where(self.wide, self.low * (self._log_ratio() * unit).exp(), codes)
        if self.any_discrete:
            codes = torch.where(self.discrete, (codes + unit).floor(), codes)
        for rows in self.permutations:
            codes[rows] = unit[rows].argsort(0).argsort(0)
        return codes.clamp_min(self.low).clamp_max(self.high)  # three times as fast as one clamp between tensors

    def near_nominal(self, unit: Tensor) -> Tensor:
        """Points of the unit cube as designs about the nominal values; without those, as near to 0 as may be."""
        centers = np.concatenate(
            [np.zeros_like(v.low) if v.nominal is None else v.nominal for v in self.variables.values()]
        )
        center = torch.tensor(centers, device=self.device)[:, None].clamp(self.low, self.high)
        away = center.abs().clamp(min=1) * _stretched(2 * unit - 1)
        return torch.where(
            (center + away < self.low) | (center + away > self.high), center - away, center + away
        ).clamp(self.low, self.high)

    def to_unit(self, codes: Tensor) -> Tensor:
        unit = (codes - self.low + 0.5 * self.discrete) / (self.span + self.discrete).clamp(min=1e-300)
        if self.any_open:
            (below, above), away = self._sides, (codes - self._origin) / self._unit
            unit = torch.where(self.open, (away / (1 + away.abs()) + below) / (below + above), unit)
        if self.any_wide:
            unit = torch.where(self.wide, (codes / self.low).log() / self._log_ratio(), unit)
        return unit

    def stretch(self, codes: Tensor) -> Tensor:
        """The derivative of `from_unit` at `codes`, for the continuous rows."""
        slopes = torch.where(self.wide, codes * self._log_ratio(), self.span) if self.any_wide else self.span
        if not self.any_open:
            return slopes
        away = (codes - self._origin).abs() / self._unit
        return torch.where(self.open, (self._sides[0] + self._sides[1]) * self._unit * (1 + away).square(), slopes)

    def extent(self, codes: Tensor) -> Tensor:
        """What differences are a share of: the range as the unit box sees it, or in an open one the design's size."""
        return torch.where(self.open, OPEN_SPAN * self.reach(codes), self.stretch(codes))

    def reach(self, codes: Tensor) -> Tensor:
        """A long step from `codes`: each variable's own size, or 1 if it may be near 0, and at most its range."""
        return codes.abs().maximum(self.least).minimum(self.width)

    def each_stepped(self, codes: Tensor, rows: Tensor, steps: Tensor) -> Tensor:
        """R copies (D, R, n) of designs (D, n), in each of which one of the `rows` (R,) has taken its step (R, n)."""
        moved = codes[:, None].repeat(1, len(rows), 1)
        moved[rows, torch.arange(len(rows), device=self.device)] += steps
        return moved

    def widened(self, slopes: Tensor) -> Tensor:
        """Slopes by the free variables (M, F) as slopes by all of them (M, D)."""
        return slopes.new_zeros(len(slopes), self.size).index_copy_(1, self.free, slopes)

    def _log_ratio(self) -> Tensor:
        return torch.where(self.wide, self.high / self.low, 2.0).log()


def column_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """`y` for a scalar; `y[0]`, `y[1]`, … for a vector."""
    return [name + "".join(f"[{i}]" for i in index) for index in np.ndindex(*shape)]


def _stretched(v: Tensor) -> Tensor:
    """From (−1, 1) onto all numbers, with half of it within ±1."""
    return v / (1 - v.abs()).clamp(min=1 / FARTHEST)


def _nominal(variable: Real) -> Array:
    if variable.nominal is not None:
        return variable.nominal
    if isinstance(variable, Permutation):
        return np.arange(len(variable.low), dtype=np.float64)
    low, high = np.nan_to_num([variable.low, variable.high], posinf=0, neginf=0)
    # Where a range is open: 0, unless that is within 1 of its one bound or beyond it.
    above, below = np.where(low <= -1, 0, low + np.maximum(1, low)), np.where(high >= 1, 0, high - np.maximum(1, -high))
    has_low, has_high = np.isfinite(variable.low), np.isfinite(variable.high)
    middle: Array = np.select([has_low & has_high, has_low, has_high], [low / 2 + high / 2, above, below], 0.0)
    return np.floor(middle) if isinstance(variable, Integer) else middle
