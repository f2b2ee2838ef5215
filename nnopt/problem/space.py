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
# Any other range wider than this says little of how large its variable will turn out to be.
VAST_WIDTH = 1e4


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
        self.wide = ~self.discrete & (self.low > 0) & (self.high >= WIDE_RATIO * self.low)
        self.any_wide, self.any_discrete = bool(self.wide.any()), bool(self.discrete.any())
        # The least size that a variable is taken to have, if its range is no guide to the length of a step; else inf.
        vast = ~self.discrete & (self.width > VAST_WIDTH)
        least = torch.full_like(self.low, math.inf).masked_fill_(vast, 1).masked_fill_(self.wide, 0)
        self.least = least if self.any_wide or vast.any() else None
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
        self.nominal = column([_nominal(v) for v in kinds])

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
            if name in self.tables:
                value = self.tables[name][value.long()]
            if value.requires_grad and isinstance(variable, Integer):
                value = value.detach()
            values[name] = value.long() if isinstance(variable, Permutation) else value
        return values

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
        return ((torch.minimum(codes - self.low, self.high - codes) > 1e-7 * self.width) | (self.width == 0)).all(0)

    def columns(self) -> list[str]:
        return [column for name, v in self.variables.items() for column in column_names(name, v.shape)]

    def from_unit(self, unit: Tensor) -> Tensor:
        """Points of the unit cube (D, n) as allowed designs. Values beyond it land on the bounds."""
        codes = torch.addcmul(self.low, unit, self.width)
        if self.any_wide:
            codes = torch.where(self.wide, self.low * (self._log_ratio() * unit).exp(), codes)
        if self.any_discrete:
            codes = torch.where(self.discrete, (codes + unit).floor(), codes)
        for rows in self.permutations:
            codes[rows] = unit[rows].argsort(0).argsort(0)
        return codes.clamp_min(self.low).clamp_max(self.high)  # three times as fast as one clamp between tensors

    def to_unit(self, codes: Tensor) -> Tensor:
        unit = (codes - self.low + 0.5 * self.discrete) / (self.width + self.discrete).clamp(min=1e-300)
        if self.any_wide:
            unit = torch.where(self.wide, (codes / self.low).log() / self._log_ratio(), unit)
        return unit

    def stretch(self, codes: Tensor) -> Tensor:
        """The derivative of `from_unit` at `codes`, for the continuous rows."""
        return torch.where(self.wide, codes * self._log_ratio(), self.width) if self.any_wide else self.width

    def reach(self, codes: Tensor) -> Tensor:
        """A long step from `codes`: each variable's own size, or 1 if it may be near 0, and at most its range."""
        return codes.abs().maximum((~self.wide).double()).minimum(self.width)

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


def _nominal(variable: Real) -> Array:
    if variable.nominal is not None:
        return variable.nominal
    if isinstance(variable, Permutation):
        return np.arange(len(variable.low), dtype=np.float64)
    middle = variable.low / 2 + variable.high / 2
    return np.floor(middle) if isinstance(variable, Integer) else middle
