"""The kinds of variable. Inside the library each element of a variable is one float64 *code*."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from nnopt.problem.checks import Array, as_numbers, check_count, unknown
from nnopt.problem.parts import plain_label, read_parts

MAX_SIZE = 1_000_000
Size = int | Sequence[int] | None


class Real:
    """A number in [low, high], or a vector or matrix of them, of this `size`.

    Bounds may be given per element. One that is None or infinite is open.
    """

    def __init__(self, low: Any, high: Any, size: Size = None, nominal: Any = None) -> None:
        ends = (
            as_numbers(-math.inf if low is None else low, "the lower bound"),
            as_numbers(math.inf if high is None else high, "the upper bound"),
        )
        if size is None and (shape := max((end.shape for end in ends), key=len)):
            size = shape if len(shape) > 1 else shape[0]
        lengths = () if size is None else tuple(size) if isinstance(size, Sequence) else (size,)
        for length in lengths:
            check_count(length, "size")
        self.shape: tuple[int, ...] = tuple(map(int, lengths))
        if math.prod(self.shape) > MAX_SIZE:
            raise ValueError(f"size must be at most {MAX_SIZE:,}, got {math.prod(self.shape):,}")
        self.size = self.shape if len(self.shape) > 1 else next(iter(self.shape), None)
        self.low, self.high = (self._per_element(end, "bounds") for end in ends)
        if not ((self.low < math.inf) & (self.high > -math.inf)).all():
            raise ValueError(f"bounds must be numbers, or infinite at their own end; got ({low}, {high})")
        if (self.low > self.high).any():
            raise ValueError(f"bounds are reversed: expected low <= high, got ({low}, {high})")
        self.nominal: Array | None = None
        if nominal is not None:
            self.nominal = self._per_element(self.encode(nominal, "nominal"), "nominal")
            if ((self.nominal < self.low) | (self.nominal > self.high)).any():
                raise ValueError(f"nominal must lie within the bounds ({low}, {high}), got {nominal}")

    @property
    def bounded(self) -> bool:
        return bool(np.isfinite([self.low, self.high]).all())

    def _per_element(self, array: Array, what: str) -> Array:
        try:
            if array.shape != (1,) or self.shape[-1:] == (1,):  # which is more likely a slip than one number
                return np.broadcast_to(array, self.shape).flatten()
        except ValueError:
            pass
        raise ValueError(f"{what} must be one number or have shape {self.shape}, got {array.shape}")

    def encode(self, value: Any, what: str) -> Array:
        """The user's value or values as codes."""
        codes = as_numbers(value, what)
        if not (np.isfinite(codes).all() if codes.ndim else math.isfinite(codes)):
            raise ValueError(f"{what} must be finite, got {codes[~np.isfinite(codes)][0]} (NaN or infinite)")
        return codes

    def describe(self) -> dict[str, Any]:
        """What identifies this variable in a saved file."""
        bounds = {"low": self.low.tolist(), "high": self.high.tolist()}
        return {"kind": type(self).__name__, "shape": list(self.shape), **bounds}

    def __repr__(self) -> str:
        low, high = (
            end.reshape(self.shape).tolist() if (end != end[0]).any() else float(end[0])
            for end in (self.low, self.high)
        )
        return f"{type(self).__name__}({low}, {high}{f', size={self.size}' if self.size else ''})"


class Integer(Real):
    """A whole number from low to high, both included. It reaches the model as a float."""

    def __init__(self, low: Any, high: Any, size: Size = None, nominal: Any = None) -> None:
        super().__init__(low, high, size, nominal)
        if not self.bounded or (self.low % 1).any() or (self.high % 1).any():
            raise ValueError(f"an Integer's bounds must be finite whole numbers, got ({low}, {high})")

    def encode(self, value: Any, what: str) -> Array:
        codes = super().encode(value, what)
        if (codes % 1).any():
            raise ValueError(f"{what} must be a whole number, got {codes[codes % 1 != 0][0]}")
        return codes


class Permutation(Integer):
    """An order of 0 … n − 1. It reaches the model as int64, shape (N, n)."""

    def __init__(self, n: int) -> None:
        check_count(n, "a Permutation's length")
        super().__init__(0, n - 1, size=n)

    def encode(self, value: Any, what: str) -> Array:
        codes = super().encode(value, what)
        if codes.shape[-1:] != self.shape or (np.sort(codes) != np.arange(len(self.low))).any():
            raise ValueError(f"{what} must be a permutation of 0 to {len(self.low) - 1}, got {value!r:.80}")
        return codes


class Choice(Integer):
    """One of a list of numbers, or one part from a table.

    A table is a DataFrame, the path of a CSV file or a dict of dicts, whose columns the model takes by name, as in
    `beam["area"]`; or a dict of label → row of numbers. The code is the position in sorted order, so that neighboring
    codes are similar parts.
    """

    def __init__(self, values: Any, size: Size = None, nominal: Any = None) -> None:
        self.columns = None
        if parts := read_parts(values):
            values, self.columns = parts
        labels = list(values) if isinstance(values, Mapping) else None
        table = Real.encode(self, list(values.values()) if labels is not None else values, "a Choice's values")
        if not table.size or table.ndim not in ((1, 2) if labels else (1,)):
            raise ValueError(f"a Choice needs a list of numbers or a dict of rows, got {values!r:.80}")
        order = np.lexsort(table.reshape(len(table), -1).T[::-1])
        self.table = table[order] if labels else np.unique(table)
        self.labels = [labels[position] for position in order] if labels else None
        super().__init__(0, len(self.table) - 1, size, nominal)

    def encode(self, value: Any, what: str) -> Array:
        """From labels, or from the numbers themselves. A tensor, as in a result's `x`, always holds numbers."""
        cells = np.asarray(value.tolist() if isinstance(value, Tensor) else value, dtype=object)
        labeled = None if isinstance(value, Tensor) else self._by_label(cells)
        if self.labels and (words := [cell for cell in cells.flat if isinstance(cell, str)]):
            if labeled is None:
                names = list(map(str, self.labels))
                raise unknown(f"part in {what}:", next((word for word in words if word not in names), value), names)
            return labeled
        valued = self._by_value(as_numbers(cells.tolist(), what))
        if labeled is not None and valued is not None and not np.array_equal(labeled, valued):
            raise ValueError(
                f"{what} is ambiguous: {value!r:.80} is one part's label and another's value. Give a label as text"
            )
        if (codes := valued if labeled is None else labeled) is None:
            raise ValueError(f"{what} must be one of {self.labels or self.table.tolist()}, got {value!r:.80}")
        return codes

    def _by_label(self, cells: Array) -> Array | None:
        codes = {spell(label): code for spell in (plain_label, str) for code, label in enumerate(self.labels or ())}
        if not codes:
            return None
        found = [codes.get(str(cell), codes.get(plain_label(cell))) for cell in cells.flat]
        return None if None in found else np.array(found, dtype=np.float64).reshape(cells.shape)

    def _by_value(self, numbers: Array) -> Array | None:
        table, rows = self.table.reshape(len(self.table), -1), numbers if self.table.ndim == 2 else numbers[..., None]
        if rows.shape[-1:] != table.shape[1:]:
            return None
        matches = np.isclose(rows[..., None, :], table, rtol=1e-7, atol=0).all(-1)
        return np.asarray(np.argmax(matches, axis=-1), dtype=np.float64) if np.any(matches, axis=-1).all() else None

    def describe(self) -> dict[str, Any]:
        titles = {"columns": list(self.columns.titles)} if self.columns else {}
        return super().describe() | {"values": self.table.tolist()} | titles

    def __repr__(self) -> str:
        return f"Choice({self.labels or self.table.tolist()}{f', size={self.size}' if self.size else ''})"
