"""Readers for TSPLIB files (Reinelt, TSPLIB 95) and for Pisinger's knapsack files."""

import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from nnopt.problem.checks import Array
from nnopt.problem.definition import MAX_DISCRETE

Lines = list[tuple[int, str]]

# The cells that each explicit format lists, in order. A triangle by columns is the other one by rows.
LAYOUTS: dict[str, Callable[[int], Any]] = {
    "FULL_MATRIX": lambda n: tuple(np.indices((n, n)).reshape(2, -1)),
    **dict.fromkeys(["UPPER_ROW", "LOWER_COL"], lambda n: np.triu_indices(n, 1)),
    **dict.fromkeys(["LOWER_ROW", "UPPER_COL"], lambda n: np.tril_indices(n, -1)),
    **dict.fromkeys(["UPPER_DIAG_ROW", "LOWER_DIAG_COL"], np.triu_indices),
    **dict.fromkeys(["LOWER_DIAG_ROW", "UPPER_DIAG_COL"], np.tril_indices),
}


def _offsets(points: Array) -> Array:
    return np.abs(points[:, None] - points)  # type: ignore[no-any-return]


def _geographical(points: Array) -> Array:
    """Coordinates are DDD.MM. The constants are TSPLIB's own."""
    latitude, longitude = (3.141592 * (np.trunc(points) + 5 * (points - np.trunc(points)) / 3) / 180).T
    q1, q2, q3 = np.cos(_offsets(longitude)), np.cos(_offsets(latitude)), np.cos(latitude[:, None] + latitude)
    return np.floor(6378.388 * np.arccos(np.clip(((1 + q1) * q2 - (1 - q1) * q3) / 2, -1, 1)) + 1)  # type: ignore[no-any-return]


METRICS: dict[str, Callable[[Array], Array]] = {
    **dict.fromkeys(["EUC_2D", "EUC_3D"], lambda p: np.floor(np.linalg.norm(_offsets(p), axis=-1) + 0.5)),
    **dict.fromkeys(["MAN_2D", "MAN_3D"], lambda p: np.floor(_offsets(p).sum(-1) + 0.5)),
    **dict.fromkeys(["MAX_2D", "MAX_3D"], lambda p: np.floor(_offsets(p).max(-1) + 0.5)),
    "CEIL_2D": lambda p: np.ceil(np.linalg.norm(_offsets(p), axis=-1)),
    "ATT": lambda p: np.ceil(np.sqrt((_offsets(p) ** 2).sum(-1) / 10)),
    "GEO": _geographical,
}


def read_lines(path: str | os.PathLike[str]) -> Lines:
    # Only comments can hold anything but ASCII.
    text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise ValueError(f"{path}: this is not UTF-8 text; save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{path}: the file is empty")
    return [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip()]


def _numbers(path: Any, number: int, line: str, count: int | None = None) -> list[float]:
    try:
        values = [float(word) for word in line.split()]
    except ValueError:
        values = [math.nan]
    if not all(map(math.isfinite, values)) or len(values) != (count or len(values)):
        raise ValueError(f"{path}, line {number}: expected {count or 'only'} numbers, got {line[:60]!r}")
    return values


def read_tsplib(path: str | os.PathLike[str]) -> tuple[Array, Array | None]:
    """The distances (n, n), and coordinates (n, 2) to draw the cities at if the file has any."""
    header: dict[str, str] = {}
    sections: dict[str, Lines] = {}
    section: Lines | None = None
    for number, line in read_lines(path):
        if line.upper() == "EOF":
            break
        if match := re.fullmatch(r"(\w+_SECTION)\s*:?", line.upper()):
            if match[1] in sections:
                raise ValueError(f"{path}, line {number}: {match[1]} comes a second time")
            section = sections[match[1]] = []
        elif match := re.fullmatch(r"([A-Z_]+)\s*:\s*(\S*).*", line.upper()):
            if header.get(match[1], match[2]) != match[2] and match[1] not in ("NAME", "COMMENT"):
                raise ValueError(f"{path}, line {number}: {match[1]} comes a second time, with another value")
            header[match[1]], section = match[2], None
        elif section is None:
            raise ValueError(f"{path}, line {number}: expected a TSPLIB 'KEY: value' or section, got {line[:60]!r}")
        else:
            section.append((number, line))

    def setting(key: str, supported: list[str]) -> str:
        if header.get(key) not in supported:
            raise ValueError(f"{path}: {key} is {header.get(key, 'missing')}; supported are {', '.join(supported)}")
        return header[key]

    def lines_of(name: str) -> Lines:
        if name not in sections:
            raise ValueError(f"{path}: there is no {name}")
        return sections[name]

    def points(name: str, axes: int) -> Array:
        rows = np.array([_numbers(path, *line, 1 + axes) for line in lines_of(name)]).reshape(-1, 1 + axes)
        if len(rows) != size or len(set(rows[:, 0])) != size:
            raise ValueError(
                f"{path}: DIMENSION is {size}, but {name} has {len(rows)} lines for {len(set(rows[:, 0]))} cities"
            )
        return rows[rows[:, 0].argsort(), 1:]

    header.setdefault("TYPE", "TSP")
    setting("TYPE", ["TSP", "ATSP"])
    if "FIXED_EDGES_SECTION" in sections:
        raise ValueError(f"{path}: FIXED_EDGES_SECTION is not supported")
    size = int(header["DIMENSION"]) if header.get("DIMENSION", "").isdecimal() else 0
    if not 2 <= size <= MAX_DISCRETE:
        raise ValueError(f"{path}: DIMENSION must be from 2 to {MAX_DISCRETE:,}, got {header.get('DIMENSION')}")
    metric = setting("EDGE_WEIGHT_TYPE", [*METRICS, "EXPLICIT"])
    if metric != "EXPLICIT":
        coordinates = points("NODE_COORD_SECTION", 3 if metric.endswith("3D") else 2)
        return METRICS[metric](coordinates), coordinates[:, [1, 0] if metric == "GEO" else [0, 1]]
    rows, columns = LAYOUTS[setting("EDGE_WEIGHT_FORMAT", list(LAYOUTS))](size)
    weights = [value for line in lines_of("EDGE_WEIGHT_SECTION") for value in _numbers(path, *line)]
    if len(weights) != len(rows):
        raise ValueError(
            f"{path}: DIMENSION {size} needs {len(rows)} weights, but EDGE_WEIGHT_SECTION has {len(weights)}"
        )
    distances = np.zeros((size, size))
    distances[columns, rows] = weights
    distances[rows, columns] = weights
    return distances, points("DISPLAY_DATA_SECTION", 2) if "DISPLAY_DATA_SECTION" in sections else None


def read_knapsack(path: str | os.PathLike[str]) -> tuple[Array, float]:
    """Each item's value and weight (n, 2), and the capacity. A last line with a solution is passed over."""
    first, *rest = read_lines(path)
    count, capacity = _numbers(path, *first, 2)
    if count % 1 or not 1 <= count <= MAX_DISCRETE:
        raise ValueError(
            f"{path}, line {first[0]}: the count of items must be from 1 to {MAX_DISCRETE:,}, got {count:g}"
        )
    if len(rest) > count and len(flags := rest[-1][1].split()) == count and set(flags) <= {"0", "1"}:
        rest.pop()
    if len(rest) != count:
        raise ValueError(f"{path}: the first line promises {count:g} items, but {len(rest)} lines follow")
    items = np.array([_numbers(path, *line, 2) for line in rest])
    if capacity < 0 or (items[:, 1] < 0).any():
        raise ValueError(f"{path}: the capacity and the weights must not be negative")
    return items, capacity
