"""A reader for MATPOWER case files of version 2. Their tables are read as text; nothing in them is run."""

import os
import re
from typing import Any, NamedTuple

import numpy as np

from nnopt.catalog.instance_files import read_lines
from nnopt.problem.checks import Array

# The least number of columns in each table.
COLUMNS = {"bus": 13, "gen": 10, "branch": 11, "gencost": 5}
# Fields that change the problem, and that this model lacks.
UNSUPPORTED = {"dcline": "DC lines", "A": "further linear limits", "N": "further costs", "storage": "storage"}
REFERENCE, ISOLATED, POLYNOMIAL = 3, 4, 2


class Case(NamedTuple):
    """What is in service, per unit. Buses are counted from 0, in the file's order. A pair of limits is (2, count)."""

    reference: Array  # for each bus, whether its angle is 0
    demand: Array  # complex, as is the shunt's admittance
    shunt: Array
    voltage: Array
    generator_bus: Array
    active: Array
    reactive: Array
    costs: Array  # (coefficients, generators), from the highest power down
    ends: Array  # (2, branches)
    admittance: Array
    charging: Array
    tap: Array
    rating: Array  # 0 for none
    angles: Array

    @property
    def loaded(self) -> Array:
        return np.flatnonzero(self.demand)

    @property
    def angle_limited(self) -> Array:
        return np.flatnonzero(np.isfinite(self.angles).any(0))


class _Table(NamedTuple):
    """`lines` are those of the rows, for messages."""

    path: str
    values: Array
    lines: Array

    def require(self, holds: Any, otherwise: str) -> None:
        for line in self.lines[~holds][:1]:
            raise ValueError(f"{self.path}, line {line}: {otherwise}")

    def among(self, rows: Array) -> _Table:
        return _Table(self.path, self.values[rows], self.lines[rows])


def read_case(path: str | os.PathLike[str]) -> Case:
    base, (buses, generators, branches, costs) = _read_tables(path)
    numbers = buses.values[:, 0]
    buses.require(
        np.isin(np.arange(len(numbers)), np.unique(numbers, return_index=True)[1]), "this bus number is used twice"
    )
    buses.require(np.isin(buses.values[:, 1], (1, 2, REFERENCE, ISOLATED)), "a bus's type must be 1, 2, 3 or 4")
    generators.require(np.isin(generators.values[:, 0], numbers), "this generator's bus is not in mpc.bus")
    branches.require(np.isin(branches.values[:, :2], numbers).all(1), "an end of this branch is not in mpc.bus")
    if len(costs.values) != len(generators.values):
        raise ValueError(
            f"{path}: mpc.gencost must have a row for each of the {len(generators.values)} generators, got "
            f"{len(costs.values)}. Costs of reactive power are not supported"
        )

    buses = buses.among(buses.values[:, 1] != ISOLATED)
    numbers = buses.values[:, 0]
    running = (generators.values[:, 7] > 0) & np.isin(generators.values[:, 0], numbers)
    generators, costs = generators.among(running), costs.among(running)
    branches = branches.among((branches.values[:, 10] > 0) & np.isin(branches.values[:, :2], numbers).all(1))
    bus, generator, branch = buses.values, generators.values, branches.values
    needed = {"reference bus (type 3)": bus[:, 1] == REFERENCE, "generator": running, "load": bus[:, 2:4]}
    for what, present in needed.items():
        if not present.any():
            raise ValueError(f"{path}: the case has no {what} in service")
    buses.require(np.isfinite(bus[:, 2:6]).all(1), "a bus's load and shunt must be finite")
    buses.require(bus[:, 12] <= bus[:, 11], "Vmin is above Vmax")
    generators.require((generator[:, [9, 4]] <= generator[:, [8, 3]]).all(1), "Pmin is above Pmax, or Qmin above Qmax")
    generators.require(~generator[:, 10:16].any(1), "capability curves (Pc1 to Qc2max) are not supported")
    branches.require(
        np.isfinite(branch[:, [2, 3, 4, 8, 9]]).all(1), "a branch's r, x, b, ratio and angle must be finite"
    )
    branches.require(branch[:, 2:4].any(1), "this branch has neither resistance nor reactance")
    branches.require(branch[:, 5] >= 0, "a branch's rateA must not be negative")

    # Limits of ±360°, or both of 0, stand for none.
    angles = branch[:, 11:13].T if branch.shape[1] >= 13 else np.zeros((2, len(branch)))
    branches.require(angles[0] <= angles[1], "angmin is above angmax")
    angles = np.where((abs(angles) >= 360) | ~angles.any(0), [[-np.inf], [np.inf]], np.radians(angles))
    order = np.argsort(numbers)
    return Case(
        reference=bus[:, 1] == REFERENCE,
        demand=(bus[:, 2] + 1j * bus[:, 3]) / base,
        shunt=(bus[:, 4] + 1j * bus[:, 5]) / base,
        voltage=bus[:, [12, 11]].T,
        generator_bus=order[np.searchsorted(numbers[order], generator[:, 0])],
        active=generator[:, [9, 8]].T / base,
        reactive=generator[:, [4, 3]].T / base,
        costs=_polynomials(costs, base),
        ends=order[np.searchsorted(numbers[order], branch[:, :2].T)],
        admittance=1 / (branch[:, 2] + 1j * branch[:, 3]),
        charging=branch[:, 4],
        tap=np.where(branch[:, 8] == 0, 1, branch[:, 8]) * np.exp(1j * np.radians(branch[:, 9])),
        rating=np.where(np.isfinite(branch[:, 5]), branch[:, 5], 0) / base,
        angles=angles,
    )


def _polynomials(costs: _Table, base: float) -> Array:
    counts = costs.values[:, 3]
    costs.require(costs.values[:, 0] == POLYNOMIAL, "only polynomial costs (model 2) are supported")
    costs.require(np.isin(counts, range(1, costs.values.shape[1] - 3)), "this row lacks coefficients that it declares")
    costs.require(np.isfinite(costs.values).all(1), "costs must be finite")
    coefficients = np.zeros((max(2, int(counts.max())), len(counts)))
    for column, (row, count) in enumerate(zip(costs.values, counts.astype(int))):
        coefficients[-count:, column] = row[4 : 4 + count]
    return coefficients * base ** np.arange(len(coefficients))[::-1, None]  # type: ignore[no-any-return]


def _read_tables(path: str | os.PathLike[str]) -> tuple[float, list[_Table]]:
    """The base power, and the tables in the order of COLUMNS."""
    rows: dict[str, list[tuple[int, list[float]]]] = {}
    name = None  # of the table that is open
    for number, line in _statements(path):
        if name is None:
            if not (start := re.match(r"mpc\.(\w+)\s*(=?)\s*(\[?)", line)):
                continue
            field = start[1]
            if field in UNSUPPORTED and not re.match(r"\s*\]", line[start.end() :]):
                raise ValueError(f"{path}, line {number}: {UNSUPPORTED[field]} (mpc.{field}) are not supported")
            if field not in (*COLUMNS, "baseMVA"):
                continue
            if field in rows or not start[2] or not (start[3] or field == "baseMVA"):
                raise ValueError(
                    f"{path}, line {number}: mpc.{field} must be set once, to plain numbers; code is not run"
                )
            name, line, rows[field] = field, line[start.end() :] + ("" if start[3] else "]"), []
        if line.startswith("mpc."):
            break
        content, closed, rest = line.partition("]")
        rows[name] += [(number, _row(path, number, row)) for row in content.split(";") if row.strip()]
        if rest.strip(" \t;"):
            raise ValueError(f"{path}, line {number}: expected nothing after the table's `];`, got {rest!r:.40}")
        name = None if closed else name
    if name:
        raise ValueError(f"{path}: mpc.{name} has no closing `];`. Is the file cut short?")
    for field in ("baseMVA", *COLUMNS):
        if not rows.get(field):
            raise ValueError(f"{path}: mpc.{field} is missing or empty. Expected a MATPOWER case file of version 2")
    (number, base), *others = rows["baseMVA"]
    if others or len(base) != 1 or not 0 < base[0] < np.inf:
        raise ValueError(f"{path}, line {number}: mpc.baseMVA must be one positive number")
    return base[0], [_table(path, field, rows[field]) for field in COLUMNS]


def _statements(path: str | os.PathLike[str]) -> list[tuple[int, str]]:
    """Lines without their comments. One that ends in ... goes on in the next."""
    statements, begun, depth = [], "", 0
    for number, line in read_lines(path):
        depth = max(0, depth + (line == "%{") - (line == "%}"))
        code, continued, _ = ("" if depth else line.partition("%")[0]).partition("...")
        begun += " " + code
        if not continued:
            statements.append((number, begun.strip()))
            begun = ""
    return statements


def _row(path: str | os.PathLike[str], number: int, text: str) -> list[float]:
    try:
        row = [float(word) for word in text.replace(",", " ").split()]
    except ValueError:
        row = [np.nan]
    if np.isnan(row).any():
        raise ValueError(f"{path}, line {number}: expected only numbers, got {text.strip()!r:.60}")
    if re.search(r"\d,\d", text) and re.search(r"\d\s+[-\d]", text):
        raise ValueError(
            f"{path}, line {number}: a comma between digits is ambiguous here. Write decimals with a point"
        )
    return row


def _table(path: str | os.PathLike[str], field: str, rows: list[tuple[int, list[float]]]) -> _Table:
    width = max(COLUMNS[field], int(np.median([len(row) for _, row in rows])))
    for number, row in rows:
        if len(row) != width:
            raise ValueError(
                f"{path}, line {number}: this row of mpc.{field} must have {width} columns, got {len(row)}"
            )
    return _Table(str(path), np.array([row for _, row in rows]), np.array([number for number, _ in rows]))
