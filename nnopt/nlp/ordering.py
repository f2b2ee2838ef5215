"""The plan for factorizing a symmetric matrix: an order of elimination, and the entries that it fills in.

The matrix is [H Jᵀ; J −D], with its variables first then its equalities, then its other rows.
"""

import numpy as np

from nnopt.native.lanes import Indices
from nnopt.native.records import Table
from nnopt.problem.checks import Array

MAX_ENTRIES = 2**25  # of the factor, which then takes 1 GB
SMALL = 24  # a matrix of this size gains nothing from an order of its own
SHORTEST_TAIL = 12
FULL = 0.6  # a column that has this share of the tail's rows is given all of them


class Elimination(Table):
    """L by columns, each with its diagonal entry first. All numbers are positions in the order of elimination.

    The last columns, the *tail*, are full. A column is *dense* if it is one of them, or has just the tail's rows.
    """

    size: int
    entries: int
    tail: int
    unknowns: Indices  # which is eliminated at each position
    starts: Indices  # of each column, and the end of the last
    rows: Indices  # of each entry
    dense: Indices  # 1 or 0 for each column
    # For each row, its entries in the columns that are not dense.
    update_starts: Indices
    update_entries: Indices
    update_columns: Indices
    cost: int  # multiplications


def plan(variables: int, equalities: int, size: int, first: Array, second: Array) -> tuple[Elimination, Array]:
    """For a matrix with entries at (first, second) and on its diagonal. Also where in L each of those lies."""
    unknowns = _order(variables, equalities, size, first, second)
    position = np.argsort(unknowns)
    column, row = np.minimum(position[first], position[second]), np.maximum(position[first], position[second])
    patterns = _filled(size, column, row)

    lengths = np.array([len(pattern) for pattern in patterns])
    partial = np.flatnonzero(lengths < size - np.arange(size))
    tail = int(partial[-1]) + 1 if len(partial) else 0
    tail = tail if size - tail >= SHORTEST_TAIL else size
    dense = np.arange(size) >= tail
    for j in np.flatnonzero(lengths[:tail] > max(1, FULL * (size - tail))).tolist():
        if patterns[j][1] >= tail:
            patterns[j], dense[j] = np.append(j, np.arange(tail, size)), True

    lengths, rows = np.array([len(pattern) for pattern in patterns]), np.concatenate(patterns)
    columns = np.repeat(np.arange(size), lengths)
    updates = np.flatnonzero((rows != columns) & ~dense[columns])
    updates = updates[np.argsort(rows[updates], kind="stable")]
    elimination = Elimination(
        size=size,
        entries=len(rows),
        tail=tail,
        unknowns=unknowns,
        starts=np.append(0, np.cumsum(lengths)),
        rows=rows,
        dense=dense,
        update_starts=np.searchsorted(rows[updates], np.arange(size + 1)),
        update_entries=updates,
        update_columns=columns[updates],
        cost=int((lengths**2 // np.where(dense, 8, 2)).sum()),
    )
    return elimination, np.searchsorted(columns * size + rows, column * size + row)


def _order(variables: int, equalities: int, size: int, first: Array, second: Array) -> Array:
    """Multiple minimum degree (Liu, 1985), with the nearly full rows and columns set aside for the end."""
    apart = first != second
    first, second = first[apart], second[apart]
    degrees = np.bincount(first, minlength=size) + np.bincount(second, minlength=size)
    rows_first = np.roll(np.arange(size), size - variables)
    if size <= SMALL:
        return rows_first
    crowded = degrees > min(10 * size**0.5, size / 3)
    sparse = ~crowded[first] & ~crowded[second]
    order = rows_first
    if sparse.any():
        from scipy.sparse import coo_array, eye_array
        from scipy.sparse.linalg import spilu

        links = coo_array((np.ones(sparse.sum()), (first[sparse], second[sparse])), shape=(size, size))
        # SciPy offers the order only with a factorization, so it gets one that drops every entry.
        matrix = (links + links.T + size**2 * eye_array(size)).tocsc()
        order = np.argsort(spilu(matrix, 1.0, permc_spec="MMD_AT_PLUS_A", options={"SymmetricMode": True}).perm_c)
        linked = sparse & (first >= variables) & (first < variables + equalities)
        order = _postponed(order, first[linked], second[linked])
    last = rows_first[crowded[rows_first]]
    return np.concatenate([order[~crowded[order]], last[np.argsort(degrees[last], kind="stable")]])


def _postponed(order: Array, rows: Array, variables: Array) -> Array:
    """Each equality comes after a variable of its own, which gives it a pivot. By itself it has next to none."""
    place, taken = np.argsort(order).astype(float), set[int]()
    earliest_first = np.lexsort((place[variables], place[rows]))
    for row, variable in zip(rows[earliest_first].tolist(), variables[earliest_first].tolist()):
        if row not in taken and variable not in taken:
            taken |= {row, variable}
            place[row] = max(place[row], place[variable] + 0.5)
    return np.argsort(place, kind="stable")


def _filled(size: int, column: Array, row: Array) -> list[Array]:
    """The rows of each column of L: its own, and those of its children in the elimination tree."""
    order = np.argsort(column, kind="stable")
    parts = [[own] for own in np.split(row[order], np.searchsorted(column[order], np.arange(1, size)))]
    patterns, entries = [], 0
    for j in range(size):
        pattern = np.unique(np.concatenate([[j], *parts[j]]))
        patterns.append(pattern)
        parts[j].clear()
        if len(pattern) > 1:
            parts[pattern[1]].append(pattern[1:])
        if (entries := entries + len(pattern)) > MAX_ENTRIES:
            raise ValueError(
                f"the problem is too large: its variables and limits are so closely coupled that a Newton step would "
                f"need more than {MAX_ENTRIES:,} numbers"
            )
    return patterns
