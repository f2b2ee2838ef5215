"""Reading a CSV file as people and spreadsheets save it."""

import csv
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnopt.problem.checks import Array

MAX_BYTES = 2**28
HEADER_WITHIN = 50
DELIMITERS = ";\t,|"
# Bytes that are not UTF-8 pass through to the output as they came.
UNDECODED = "surrogateescape"


class Sheet(NamedTuple):
    header: list[str]
    cells: list[list[str]]  # by column
    lines: list[int]  # each row's number in the file
    delimiter: str

    def with_decimal_points(self, numeric: Sequence[int]) -> Sheet:
        """In the columns at these positions."""
        columns = {self.header[position]: self.cells[position] for position in numeric}
        if not _has_decimal_commas(columns, self.lines, self.delimiter if len(self.header) > 1 else None):
            return self
        pointed = {position: [cell.replace(",", ".") for cell in self.cells[position]] for position in numeric}
        return self._replace(cells=[pointed.get(position, column) for position, column in enumerate(self.cells)])

    def locate(self, row: int) -> str:
        return f"row {self.lines[row]}"

    def refuse_total(self, positions: Iterable[int]) -> None:
        """If one of these columns of text calls the last row one."""
        last = [cell.strip().lower() for position in positions for cell in self.cells[position][-1:]]
        if any(re.fullmatch(r"(grand )?(totals?|sum):?", cell) for cell in last):
            raise ValueError(f"row {self.lines[-1]} looks like a total rather than a case; remove or rename it")


@contextmanager
def opened(path: Path, titles_sought: Iterable[str]) -> Iterator[Sheet]:
    """Errors in the block name the file too."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no table at {path}")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES >> 20} MB; split it")
    try:
        with path.open(encoding="utf-8-sig", errors=UNDECODED, newline="") as file:
            yield _read(file, titles_sought)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None


def _read(file: Iterable[str], titles_sought: Iterable[str]) -> Sheet:
    opening = list(itertools.islice(file, HEADER_WITHIN))
    if any("\0" in line for line in opening):
        raise ValueError("this is not CSV text in UTF-8, but a workbook or UTF-16; save it as 'CSV UTF-8'")
    above, delimiter = _find_header(opening, titles_sought)
    reader = csv.reader(itertools.chain(opening[above:], file), delimiter=delimiter, skipinitialspace=True, strict=True)
    header, lines = [title.strip() for title in next(reader)], []
    cells: list[list[str]] = [[] for _ in header]
    try:
        for row in reader:
            if not any(map(str.strip, row)):
                continue
            lines.append(above + reader.line_num)
            if len(row) != len(header):
                if any(map(str.strip, row[len(header) :])):
                    raise ValueError(
                        f"row {lines[-1]} has {len(row)} cells under {len(header)} titles; is there a decimal comma?"
                    )
                row += [""] * len(header)
            for column, cell in zip(cells, row):
                column.append(cell)
    except csv.Error as error:
        raise ValueError(
            f"a quotation mark is astray after row {lines[-1] if lines else above + 1} ({error})"
        ) from None
    return Sheet(header, cells, lines, delimiter)


def _find_header(lines: list[str], titles_sought: Iterable[str]) -> tuple[int, str]:
    """The line and delimiter that give the most of the wanted names; of those, the most cells."""
    wanted = {"".join(title.split()).casefold() for title in titles_sought}

    candidates = []
    for delimiter in DELIMITERS:
        # Whole records, since a quoted title may hold a line break.
        reader, above = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
        for titles in reader:
            if any(map(str.strip, titles)):
                named = len(wanted & {"".join(title.split()).casefold() for title in titles})
                candidates.append(((named, sum(map(bool, titles)), -above), above, delimiter))
            above = reader.line_num
    if not candidates:
        raise ValueError("the file is empty")
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _has_decimal_commas(columns: dict[str, list[str]], lines: Sequence[int], delimiter: str | None) -> bool:
    """Refuses to guess whether 1,234 or 1.234 has a thousands separator."""

    def marked(mark: str) -> Iterable[tuple[str, int, str]]:
        return (
            (title, row, cell.strip())
            for title, cells in columns.items()
            for row, cell in enumerate(cells)
            if mark in cell
        )

    def refuse(example: tuple[str, int, str], cause: str) -> ValueError:
        title, row, cell = example
        return ValueError(
            f"row {lines[row]}, column {title!r}: {cell!r} is ambiguous, since {cause}. Write numbers as 1234.5"
        )

    comma, point = next(iter(marked(",")), None), next(iter(marked(".")), None)
    if comma and point:
        raise refuse(comma, f"the table also has {point[2]!r}")
    mark, doubtful = (".", point) if point else (",", comma)
    if doubtful and all(re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+", cell) for *_, cell in marked(mark)):
        # Semicolons go with decimal commas. Elsewhere a point is a decimal one, unless 1.200 stands beside 950.
        beside_hundreds = any(
            re.fullmatch(r"\s*[+-]?\d{3}\s*", cell)
            for title in {title for title, *_ in marked(mark)}
            for cell in columns[title]
        )
        if (delimiter == ";" or (delimiter != "," and beside_hundreds)) if point else delimiter != ";":
            raise refuse(doubtful, f"{mark!r} may separate thousands or decimals")
    return comma is not None


def as_number(cell: Any) -> float:
    """NaN for anything else."""
    try:
        return float(cell)
    except TypeError, ValueError:
        return math.nan


def read_cells(cells: Any, column: str, locate: Callable[[int], str]) -> Array:
    """A column's cells as finite numbers. `locate` names the row at a position, for the error."""
    numbers = np.fromiter(map(as_number, cells), np.float64, len(cells))
    for position in np.flatnonzero(~np.isfinite(numbers))[:1]:
        got = repr(cells[position]) if str(cells[position]).strip() else "an empty cell"
        raise ValueError(f"{locate(position)}, column {column!r}: expected a number, got {got}")
    return numbers


def is_frame(values: Any) -> bool:
    """Whether it is a DataFrame, without importing pandas."""
    return hasattr(values, "iloc") and hasattr(values, "columns")
