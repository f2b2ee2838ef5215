"""Finding a problem's names among the columns of a table: a CSV file or a DataFrame."""

import difflib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnopt.problem.checks import Array
from nnopt.problem.sheet import is_frame, read_cells
from nnopt.problem.space import column_names
from nnopt.problem.variables import Choice, Real


def match_columns(header: Sequence[str], variables: Mapping[str, Real]) -> dict[str, list[int]]:
    """The columns that hold each name. Letter case and spaces count only where they must."""
    wanted = {name: column_names(name, variable.shape) for name, variable in variables.items()}
    exact = {column for columns in wanted.values() for column in columns}
    titles = ["".join(title.split()) for title in header]
    loose: dict[str, list[int]] = {}
    for position, title in enumerate(titles):
        loose.setdefault(title.casefold(), []).append(position)

    def find(column: str) -> int | None:
        column = "".join(column.split())
        hits = [i for i in loose.get(column.casefold(), []) if titles[i] == column or titles[i] not in exact]
        if len(hits) > 1:
            raise ValueError(f"the table has {len(hits)} columns for {column!r}; keep one")
        return hits[0] if hits else None

    found = {name: [find(column) for column in columns] for name, columns in wanted.items()}
    used = {position for positions in found.values() for position in positions}
    spare = [title for position, title in enumerate(header) if position not in used]
    matched = {}
    for name, positions in found.items():
        present = [position for position in positions if position is not None]
        if len(present) == len(positions):
            matched[name] = present
        elif present:
            raise ValueError(f"the table has no column {wanted[name][positions.index(None)]!r}")
        elif (similar := [title for title in spare if _resembles(title.rstrip("0123456789"), name)]) and len(
            positions
        ) > 1:
            first, last = wanted[name][0], wanted[name][-1]
            raise ValueError(f"the table has {similar[0]!r}, but {name!r} needs the columns {first!r} to {last!r}")
        elif similar := [title for title in spare if _resembles(title, name)]:
            raise ValueError(
                f"the table has no column {wanted[name][0]!r}, but has {similar[0]!r}. Rename it to "
                f"{wanted[name][0]!r}, or to something unlike that if it means something else. If its units are the "
                f'model\'s, the command line can take it as it is: "columns.{wanted[name][0]}={similar[0]}"'
            )
    if variables and not matched:
        raise ValueError(f"the table's columns {list(header)} name none of: {', '.join(variables)}")
    return matched


def _resembles(title: str, name: str) -> bool:
    """A misspelling, a shortening, or the name with a unit or another word attached."""
    words, name_words = (re.findall(r"[^\W_]+", text.casefold()) for text in (title, name))
    joined, target = "".join(words), "".join(name_words)
    return (
        set(name_words) <= set(words)
        or (min(len(joined), len(target)) >= 3 and (target in joined or joined in target))
        or sorted(joined) == sorted(target)
        or difflib.SequenceMatcher(None, joined, target).ratio() >= 0.75
    )


def has_labels(variable: Real) -> bool:
    return isinstance(variable, Choice) and variable.labels is not None


def read_labels(cells: Any) -> Array:
    return np.array([cell.strip() if isinstance(cell, str) else cell for cell in cells], dtype=object)


def index_of(*tables: Any) -> Any:
    """Of the first that is a DataFrame, or None."""
    return next((table.index for table in tables if is_frame(table)), None)


def by_name(values: Any, variables: Mapping[str, Real]) -> Any:
    """A DataFrame as a dict of arrays. Anything else is returned as it came, and None as {}."""
    if not is_frame(values):
        return {} if values is None else values
    header, named = [str(title) for title in values.columns], {}
    for name, positions in match_columns(header, variables).items():
        columns = [values.iloc[:, i].tolist() for i in positions]
        if has_labels(variables[name]):
            arrays = [read_labels(cells) for cells in columns]
        else:
            arrays = [
                read_cells(cells, header[i], lambda row: f"row {values.index[row]}")
                for i, cells in zip(positions, columns)
            ]
        named[name] = np.stack(arrays, -1).reshape(-1, *variables[name].shape)
    return named
