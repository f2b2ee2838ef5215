"""K = L D Lᵀ in a fixed order and with no pivoting, which a quasi-definite matrix allows (Vanderbei, 1995).

The columns are stored as L D, beside 1/D. By Sylvester's law, D has as many negative elements as K has negative
eigenvalues. Sparse columns update a later column when its turn comes. Dense ones update the tail eight at a time, so
that each element of it is loaded once for eight multiplications.
"""

from nnopt.native.compiler import routine
from nnopt.native.lanes import Lanes, Vector, lanes, where
from nnopt.native.records import Block
from nnopt.nlp.ordering import Elimination

PANEL = 8


class Factor(Block):
    values: Vector  # the matrix, and then its factor
    inverses: Vector  # 1/D
    sums: Vector  # 0 between uses


@routine
def factorize(plan: Elimination, factor: Factor) -> Lanes:
    """In place. Returns the number of negative pivots, or NaN if one is 0 or not finite."""
    values, inverses, sums, starts, rows = factor.values, factor.inverses, factor.sums, plan.starts, plan.rows
    negative, waiting, oldest = lanes(0), 0, 0
    for j in range(plan.size):
        if plan.update_starts[j] < plan.update_starts[j + 1]:
            for update in range(plan.update_starts[j], plan.update_starts[j + 1]):
                entry, k = plan.update_entries[update], plan.update_columns[update]
                multiple = values[entry] * inverses[k]
                for p in range(entry, starts[k + 1]):
                    sums[rows[p]] += multiple * values[p]
            for p in range(starts[j], starts[j + 1]):
                values[p] -= sums[rows[p]]
                sums[rows[p]] = 0.0
        if j >= plan.tail and waiting:
            for k in range(oldest, j):
                if plan.dense[k]:
                    source = starts[k + 1] - (plan.size - j)
                    multiple = values[source] * inverses[k]
                    for i in range(plan.size - j):
                        values[starts[j] + i] -= multiple * values[source + i]
        pivot = values[starts[j]]
        inverses[j] = 1 / pivot
        negative += where(pivot < 0, 1.0, 0.0) + 0 * (pivot * inverses[j])
        if plan.dense[j]:
            oldest, waiting = oldest if waiting else j, waiting + 1
            if waiting == PANEL:
                _update_tail(plan, factor, oldest, max(j + 1, plan.tail))
                waiting = 0
    return negative


@routine
def _next_dense(plan: Elimination, column: int) -> int:
    column += 1
    while not plan.dense[column]:
        column += 1
    return column


@routine
def _update_tail(plan: Elimination, factor: Factor, a: int, first: int) -> None:
    """The tail from column `first` on, by eight dense columns from `a` on. Each is named, to stay in a register."""
    values, inverses, starts, size = factor.values, factor.inverses, plan.starts, plan.size
    b = _next_dense(plan, a)
    c = _next_dense(plan, b)
    d = _next_dense(plan, c)
    e = _next_dense(plan, d)
    f = _next_dense(plan, e)
    g = _next_dense(plan, f)
    h = _next_dense(plan, g)
    # Row i of a dense column lies at its offset plus i.
    at_a, at_b, at_c, at_d = starts[a + 1] - size, starts[b + 1] - size, starts[c + 1] - size, starts[d + 1] - size
    at_e, at_f, at_g, at_h = starts[e + 1] - size, starts[f + 1] - size, starts[g + 1] - size, starts[h + 1] - size
    for j in range(first, size):
        of_a, of_b = values[at_a + j] * inverses[a], values[at_b + j] * inverses[b]
        of_c, of_d = values[at_c + j] * inverses[c], values[at_d + j] * inverses[d]
        of_e, of_f = values[at_e + j] * inverses[e], values[at_f + j] * inverses[f]
        of_g, of_h = values[at_g + j] * inverses[g], values[at_h + j] * inverses[h]
        at = starts[j] - j
        for i in range(j, size):
            rest = values[at + i] - of_a * values[at_a + i] - of_b * values[at_b + i]
            rest = rest - of_c * values[at_c + i] - of_d * values[at_d + i] - of_e * values[at_e + i]
            values[at + i] = rest - of_f * values[at_f + i] - of_g * values[at_g + i] - of_h * values[at_h + i]


@routine
def solve(plan: Elimination, factor: Factor, vector: Vector) -> None:
    """In place: K⁻¹ vector."""
    values, inverses, sums, starts, rows = factor.values, factor.inverses, factor.sums, plan.starts, plan.rows
    for j in range(plan.size):
        sums[j] += vector[plan.unknowns[j]]
        multiple = sums[j] * inverses[j]
        for p in range(starts[j] + 1, starts[j + 1]):
            sums[rows[p]] -= multiple * values[p]
    for j in range(plan.size - 1, -1, -1):
        rest = sums[j]
        for p in range(starts[j + 1] - 1, starts[j], -1):  # so that it waits least for the latest unknown
            rest -= values[p] * sums[rows[p]]
        sums[j] = rest * inverses[j]
    for j in range(plan.size):
        vector[plan.unknowns[j]] = sums[j]
        sums[j] = 0.0
