"""A CSV file of cases, designs or runs, by a problem's names."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from nnopt.problem.checks import Array, unknown
from nnopt.problem.sheet import Sheet, opened, read_cells
from nnopt.problem.space import column_names
from nnopt.problem.table import has_labels, match_columns, read_labels
from nnopt.problem.variables import Real


class Table(NamedTuple):
    values: dict[str, Array]
    extras: list[tuple[str, list[str]]]  # the other columns: title and cells


def read_table(path: Path, variables: Mapping[str, Real], titles: Mapping[str, str] = MappingProxyType({})) -> Table:
    """`titles` gives the column of any name that the file calls otherwise."""
    columns = [column for name, kind in variables.items() for column in column_names(name, kind.shape)]
    with opened(path, [titles.get(column, column) for column in columns]) as sheet:
        if not variables:
            raise ValueError("this problem has no parameters, so a table has nothing to set")
        matched = match_columns(_renamed(sheet, titles), variables)
        used = {position for positions in matched.values() for position in positions}
        numeric = sorted(
            at for name, positions in matched.items() if not has_labels(variables[name]) for at in positions
        )
        header, cells, *_ = sheet = sheet.with_decimal_points(numeric)
        sheet.refuse_total(others := [position for position in range(len(header)) if position not in used])

        def column(at: int) -> Array:
            return read_cells(cells[at], header[at], sheet.locate) if at in numeric else read_labels(cells[at])

        values = {
            name: np.stack([*map(column, at)], -1).reshape(-1, *variables[name].shape) for name, at in matched.items()
        }
    return Table(values, [(header[at], cells[at]) for at in others if header[at] or any(cells[at])])


def _renamed(sheet: Sheet, titles: Mapping[str, str]) -> list[str]:
    header, plain = sheet.header.copy(), ["".join(title.split()).casefold() for title in sheet.header]
    for name, title in titles.items():
        alike = [at for at, each in enumerate(plain) if each == "".join(title.split()).casefold()]
        hits = [at for at in alike if sheet.header[at] == title] or alike
        if not hits:
            raise unknown(f"column for {name}:", title, sheet.header)
        if len(hits) > 1:
            raise ValueError(f"the table has {len(hits)} columns for {title!r}; keep one")
        if header[hits[0]] != sheet.header[hits[0]]:
            raise ValueError(f"the column {title!r} is given for both {header[hits[0]]} and {name}")
        header[hits[0]] = name
    return header
