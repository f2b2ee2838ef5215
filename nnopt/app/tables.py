"""Writing designs, or the runs of a sweep, as a CSV file."""

import csv
import re
from pathlib import Path
from typing import Any

import numpy as np

from nnopt.engine.result import Result
from nnopt.files import replacing
from nnopt.problem.csv_table import Table
from nnopt.problem.sheet import UNDECODED

BLOCK = 2**15


def _as_text(cell: str) -> str:
    """Keeps a spreadsheet from running a cell as a formula."""
    risky = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return "'" + cell if risky and not re.fullmatch(r"\s*[+-]\d*[.,]?\d+([eE][+-]?\d+)?\s*", cell) else cell


def write_rows(path: Path, titles: list[str], rows: list[dict[str, Any]]) -> None:
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", errors=UNDECODED, newline="") as file:
        lines = [titles, *([row.get(title, "") for title in titles] for row in rows)]
        csv.writer(file).writerows([_as_text(c) if isinstance(c, str) else c for c in line] for line in lines)


def write_designs(path: Path, result: Result, table: Table | None, extrapolated: bool) -> None:
    """The table's other columns, then parameters, variables, outputs, `feasible` and `status`."""
    own = result.columns(extrapolated)
    for title, cells in own.items():
        if cells.dtype == object:  # the labels of parts
            own[title] = np.array([_as_text(str(label)) for label in cells], dtype=object)
    columns, count = list(own.items()), len(own["status"])
    extras = [(f"input_{title}" if title in own else title, cells) for title, cells in (table.extras if table else [])]
    with (
        replacing(path) as temporary,
        temporary.open("w", encoding="utf-8", errors=UNDECODED, newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(_as_text(title) for title, _ in extras + columns)
        for block in (slice(first, first + BLOCK) for first in range(0, count, BLOCK)):
            texts = [map(_as_text, cells[block]) for _, cells in extras]
            writer.writerows(zip(*texts, *(cells[block].tolist() for _, cells in columns)))
