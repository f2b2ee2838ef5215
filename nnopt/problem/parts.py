"""Part tables as engineers keep them: a label for each row, and columns that a model takes by name."""

import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnopt.problem.checks import Array, unknown
from nnopt.problem.sheet import as_number, is_frame, opened, read_cells

MAX_PARTS = 100_000
DISTINCT = 0.6  # of a column's cells. A column of labels may have a slip, which must be reported and not passed over.


class Columns(NamedTuple):
    titles: tuple[str, ...]  # of those that hold only numbers
    faults: dict[str, str]  # what is wrong with each of the others, which matters only if it is asked for

    def has(self, name: str) -> bool:
        return any(_bare(title).casefold() == name.casefold() for title in (*self.titles, *self.faults))

    def position(self, name: str) -> int:
        """By the title as it is; else without a unit in brackets, and with `_` for spaces; else also in any case."""
        for plain in (str, _bare, lambda title: _bare(title).casefold()):
            hits = [title for title in (*self.titles, *self.faults) if plain(title) == plain(name)]
            if len(hits) > 1:
                raise ValueError(f"{name!r} could mean the column {hits[0]!r} or {hits[1]!r}; write its whole title")
            # A unit that the model names must be the table's.
            if hits and (_bare(name) == "_".join(name.split()) or hits[0] == name):
                if hits[0] in self.faults:
                    raise ValueError(self.faults[hits[0]])
                return self.titles.index(hits[0])
        raise unknown("column of the part table:", name, self.titles)


@lru_cache(4096)  # a model asks at every call
def _bare(title: str) -> str:
    return "_".join(re.sub(r"\[.*\]|\(.*\)", " ", title, flags=re.DOTALL).split())


class Part:
    """What a model receives for a `Choice` with named columns: `part["area"]` or `part.area`.

    Any other index goes to the numbers themselves, whose last axis has the columns.
    """

    def __init__(self, numbers: Any, columns: Columns) -> None:
        self._numbers, self._columns = numbers, columns

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return self._numbers[key]
        column = self._numbers[..., self._columns.position(key)]
        return float(column) if isinstance(column, np.ndarray) and not column.ndim else column

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # as pickle and NumPy ask
            raise AttributeError(name)
        return self[name]

    def __repr__(self) -> str:
        return f"Part(columns={list(self._columns.titles)})"


class PartTable(NamedTuple):
    rows: dict[Any, Array]
    columns: Columns


def read_parts(source: Any) -> PartTable | None:
    """From a CSV file, a DataFrame or a dict of dicts. Anything else gives None."""
    if isinstance(source, str | os.PathLike):
        return _from_file(Path(source))
    if is_frame(source):
        return _from_frame(source)
    if isinstance(source, Mapping) and source and all(isinstance(row, Mapping) for row in source.values()):
        labels, titles = list(source), list(dict.fromkeys(title for row in source.values() for title in row))
        cells = [[row.get(title, "") for row in source.values()] for title in titles]
        return _table(labels, list(map(str, titles)), cells, lambda row: f"part {labels[row]!r}")
    return None


def plain_label(label: Any) -> str:
    """Without what the eye cannot see: the kind of a space, or how an accent is encoded."""
    return " ".join(unicodedata.normalize("NFC", str(label)).split())


def _from_file(path: Path) -> PartTable:
    with opened(path, ()) as sheet:
        filled = [at for at, cells in enumerate(sheet.cells) if sheet.header[at] or any(map(str.strip, cells))]
        numeric = [at for at in filled if _mostly_numbers([cell.replace(",", "") for cell in sheet.cells[at]])]
        if numeric and not any(math.isnan(as_number(sheet.header[at].replace(",", "."))) for at in numeric):
            raise ValueError("the first row must have the columns' titles, but has numbers")
        # Text with empty cells is remarks, unless it comes first.
        texts = {
            at: sheet.cells[at] for at in filled if at not in numeric and (at == filled[0] or all(sheet.cells[at]))
        }
        named = _naming(texts, otherwise=filled[0])
        labels, (header, cells, *_) = list(map(plain_label, sheet.cells[named])), sheet.with_decimal_points(numeric)
        sheet.refuse_total(filled)
        table = _table(labels, [header[at] for at in filled], [cells[at] for at in filled], sheet.locate)
    faults = {title: f"{path}: {fault}" for title, fault in table.columns.faults.items()}
    return table._replace(columns=table.columns._replace(faults=faults))


def _from_frame(frame: Any) -> PartTable:
    """The labels are the index, unless that only counts the rows and a column has text."""
    titles, labels = list(map(str, frame.columns)), frame.index.tolist()
    cells = [frame.iloc[:, at].tolist() for at in range(len(titles))]
    texts = {at: column for at, column in enumerate(cells) if all(isinstance(cell, str) for cell in column)}
    texts = {at: column for at, column in texts.items() if not _mostly_numbers(column)}
    if frame.index.name is None and frame.index.dtype.kind in "iu" and (named := _naming(texts, -1)) >= 0:
        labels = list(map(plain_label, cells[named]))
    return _table(labels, titles, cells, lambda row: f"part {labels[row]!r}")


def _naming(texts: dict[int, list[str]], otherwise: int) -> int:
    """The position of the labels: the first column of text that mostly tells the rows apart."""
    distinct = {at: len({*map(plain_label, cells)} - {""}) for at, cells in texts.items()}
    return next((at for at, cells in texts.items() if distinct[at] > DISTINCT * len(cells)), otherwise)


def _mostly_numbers(cells: Sequence[str]) -> bool:
    return 2 * sum(math.isfinite(as_number(cell)) for cell in cells) > len(cells)


def _table(labels: list[Any], titles: list[str], cells: list[list[Any]], locate: Callable[[int], str]) -> PartTable:
    if not 0 < len(labels) <= MAX_PARTS:
        raise ValueError(f"a part table must have from 1 to {MAX_PARTS:,} rows, got {len(labels):,}")
    if "" in labels:
        raise ValueError(f"{locate(labels.index(''))} has no label; if it holds units, put them in the titles")
    for what, names in (("part", map(str, labels)), ("column", filter(None, titles))):
        for name, count in Counter(names).most_common(1):
            if count > 1:
                raise ValueError(f"the {what} {name!r} comes {count} times; keep one")
    columns, faults = {}, {}
    for title, column in zip(titles, cells):
        try:
            columns[title] = read_cells(column, title, locate)
        except ValueError as fault:
            faults[title] = str(fault)
    if not columns:
        raise ValueError(
            "a part table needs a column of numbers beside its labels"
            + "".join(f": {fault}" for fault in list(faults.values())[-1:])
        )
    return PartTable(dict(zip(labels, np.stack(list(columns.values()), 1))), Columns(tuple(columns), faults))
