"""Records: named arrays that compiled code receives as one pointer, which keeps calls and compilation quick.

A subclass lists its fields as annotations. Compiled code reads them as attributes, and checks no index.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, get_type_hints

import numpy as np

from nnopt.native.lanes import WIDTH, Indices, Lanes, Numbers, Singles

ELEMENT = 8 * WIDTH  # bytes
CACHE_LINE = 64
ARRAYS: dict[Any, type] = {Numbers: np.float64, Singles: np.float32, Indices: np.int32}


class Record:
    """Compiled code sees `words`: a block's stride, and then each field's value or address."""

    words: Any
    address: int

    def _point_to(self, words: Any) -> None:
        self.words, self.address = words, words.ctypes.data


@cache
def _fields_of(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind, include_extras=True)
    return {name: hints[name] for name in kind.__annotations__}


fields_of: Callable[[Any], dict[str, Any]] = _fields_of


class Table(Record):
    """What all lanes share: ints and floats, which never change, arrays, and other records."""

    def __init__(self, **values: Any) -> None:
        words = np.zeros(1 + len(values), np.int64)
        for place, (name, kind) in enumerate(fields_of(type(self)).items(), 1):
            value = values[name]
            if kind is float:
                words.view(np.float64)[place] = value
            elif kind is int:
                words[place] = value
            elif kind in ARRAYS:
                value = np.ascontiguousarray(value, ARRAYS[kind])
                words[place] = value.ctypes.data
            else:
                words[place] = value.address
            setattr(self, name, value)
        self._point_to(words)

    def __reduce__(self) -> Any:
        """A copy must point to its own arrays."""
        return partial(type(self), **{name: getattr(self, name) for name in fields_of(type(self))}), ()


class Layout:
    """Where the fields of a kind of `Block` lie, given the length of each `Vector`."""

    def __init__(self, kind: type, **lengths: int) -> None:
        sizes = {name: 1 if field is Lanes else lengths[name] for name, field in fields_of(kind).items()}
        ends = np.cumsum(list(sizes.values())).tolist()
        self.rows = {name: slice(end - size, end) for (name, size), end in zip(sizes.items(), ends)}
        self.size = ends[-1] + ends[-1] % 2  # whole cache lines, so that two threads never write to one
        self.offsets = ELEMENT * np.array([self.size, *(rows.start for rows in self.rows.values())], np.int64)


class Block(Record):
    """What each lane has for itself: `Lanes` and `Vector`s, for several groups of WIDTH problems. It starts as 0."""

    def __init__(self, layout: Layout, groups: int) -> None:
        self.layout, count = layout, groups * layout.size * WIDTH
        memory = np.zeros(count + CACHE_LINE // 8)
        address = memory.ctypes.data
        skipped = -address % CACHE_LINE
        self.memory = memory[skipped // 8 :][:count].reshape(groups, layout.size, WIDTH)
        words = layout.offsets.copy()
        words[1:] += address + skipped
        self._point_to(words)

    def _field(self, name: str, rows: int) -> Any:
        first = self.layout.rows[name].start
        return self.memory[:, first : first + rows]

    def write(self, name: str, values: Any, idle: float | None = None) -> None:
        """From the first row of a field on, for the first n problems, from `values` (rows, n).

        Unless they are given a value, the last group's `idle` lanes repeat a problem: stray numbers can be slow.
        """
        field, (whole, rest) = self._field(name, len(values)), divmod(values.shape[1], WIDTH)
        if whole:
            field[:whole] = values[:, : whole * WIDTH].reshape(len(values), whole, WIDTH).transpose(1, 0, 2)
        if rest:
            field[whole] = values[:, -1:] if idle is None else idle
            field[whole, :, :rest] = values[:, -rest:]

    def write_some(self, name: str, values: Any, at: Any) -> None:
        """For the problems `at`."""
        self._field(name, len(values))[at // WIDTH, :, at % WIDTH] = values.T

    def read(self, name: str, count: int, last: str | None = None) -> Any:
        """A copy (rows, count) of a field, or of all the fields from it to `last`."""
        rows = self.layout.rows
        field = self.memory[: -(-count // WIDTH), rows[name].start : rows[last or name].stop]
        return field.transpose(1, 0, 2).copy().reshape(field.shape[1], len(field) * WIDTH)[:, :count]

    def clear(self) -> None:
        self.memory.fill(0)


def group_of[B: Block](block: B, group: int) -> B:
    """For compiled code, which sees one group of a block at a time."""
    raise TypeError("only compiled code can call this")
