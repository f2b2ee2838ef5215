"""Reading a CSV file as people and spreadsheets save it."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnopt.problem.checks import Array
from nnopt.problem.space import column_names
from nnopt.problem.table import has_labels, match_columns, read_cells, read_labels
from nnopt.problem.variables import Real

MAX_BYTES = 2**28
HEADER_WITHIN = 50
DELIMITERS = ";\t,|"
# Bytes that are not UTF-8 pass through to the output as they came.
UNDECODED = "surrogateescape"


class Table(NamedTuple):
    values: dict[str, Array]
    extras: list[tuple[str, list[str]]]  # the other columns: title and cells


def read_table(path: Path, variables: Mapping[str, Real]) -> Table:
    if not path.is_file():
        raise FileNotFoundError(f"there is no table at {path}")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES >> 20} MB; split it")
    try:
        with path.open(encoding="utf-8-sig", errors=UNDECODED, newline="") as file:
            return _read(file, variables)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None


def _read(file: io.TextIOBase, variables: Mapping[str, Real]) -> Table:
    if not variables:
        raise ValueError("this problem has no parameters, so a table has nothing to set")
    opening = list(itertools.islice(file, HEADER_WITHIN))
    if any("\0" in line for line in opening):
        raise ValueError("this is not CSV text in UTF-8, but a workbook or UTF-16; save it as 'CSV UTF-8'")
    above, delimiter = _find_header(opening, variables)
    reader = csv.reader(itertools.chain(opening[above:], file), delimiter=delimiter, skipinitialspace=True, strict=True)
    header, lines = [title.strip() for title in next(reader)], []
    matched = match_columns(header, variables)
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
    used = sorted(position for positions in matched.values() for position in positions)
    parts = [name for name in matched if has_labels(variables[name])]
    numeric = [position for position in used if not any(position in matched[name] for name in parts)]
    comma = _has_decimal_commas(
        {header[position]: cells[position] for position in numeric}, lines, delimiter if len(header) > 1 else None
    )

    def numbers(position: int) -> Array:
        if position not in numeric:
            return read_labels(cells[position])
        column = [cell.replace(",", ".") for cell in cells[position]] if comma else cells[position]
        return read_cells(column, header[position], lambda row: f"row {lines[row]}")

    values = {
        name: np.stack([*map(numbers, at)], -1).reshape(-1, *variables[name].shape) for name, at in matched.items()
    }
    extras = [(title, cells[i]) for i, title in enumerate(header) if i not in used and (title or any(cells[i]))]
    if any(column and re.fullmatch(r"(grand )?(totals?|sum):?", column[-1].strip().lower()) for _, column in extras):
        raise ValueError(f"row {lines[-1]} looks like a total rather than a case; remove or rename it")
    return Table(values, extras)


def _find_header(lines: list[str], variables: Mapping[str, Real]) -> tuple[int, str]:
    """The line and delimiter that give the most of the wanted names; of those, the most cells."""
    wanted = {"".join(c.split()).casefold() for name, kind in variables.items() for c in column_names(name, kind.shape)}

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
