"""What a batch of programs have in common, each being

    minimize f(x)  subject to  g(x) ≤ 0 or = 0  and  low ≤ x ≤ high.

An *evaluation* is one vector: f, g, the magnitudes of the limits' ends, the Jacobian's entries, and those of the
Hessian of weights·(f, g). It comes from a tape of (x, weights, other inputs), or else the caller feeds it in.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from nnopt.native.lanes import Indices, Numbers
from nnopt.native.records import Layout, Table
from nnopt.native.tape import NO_TAPE, Tape
from nnopt.nlp.ldl import Factor
from nnopt.nlp.ordering import Elimination, plan
from nnopt.nlp.state import Descent, Point
from nnopt.problem.checks import Array

# Of t in the elastic program, where 1 is the violation that it starts from.
ELASTIC_LOW, ELASTIC_HIGH = -0.1, 10.0


class Program(Table):
    """A `Structure` as compiled code reads it. Rows are ordered: equalities, inequalities, and then the finite bounds.

    A field that ends in `_at` gives places in the evaluation, or in the tape's work array.
    """

    size: int
    limits: int
    equalities: int
    rows: int
    elastic: int  # 1 if the last variable is the t of `Structure.elastic`
    low: Numbers
    high: Numbers
    least: Numbers
    variable: Indices  # of each row that is a bound
    sign: Numbers  # of each row: of a bound's variable in it, or of the evaluation's residual
    function: Indices  # of each limit, among the evaluation's f and g
    absolute: Numbers
    relaxable: Numbers
    objective_at: int
    residual_at: Indices
    end_at: Indices
    gradient_entries: int
    gradient_columns: Indices
    gradient_at: Indices
    starts: Indices  # of each limit's entries of the Jacobian, and the end of the last
    columns: Indices
    jacobian_at: Indices
    hessian_entries: int
    hessian_rows: Indices
    hessian_columns: Indices
    hessian_at: Indices
    # Where each entry goes in the factor.
    diagonal_in: Indices
    jacobian_in: Indices
    hessian_in: Indices
    elimination: Elimination
    taped: int
    functions: int
    tape: Tape


@dataclass(frozen=True, eq=False)
class Structure:
    """For F variables and M limits."""

    low: Array  # (F,), perhaps infinite
    high: Array
    least: Array  # (F,): steps are measured against a variable's own size, but at least against this
    equality: Array  # (M,)
    absolute: Array  # (M,): the size that the tolerance is a share of, or 0 to take it from the limit
    relaxable: Array  # (M,): whether a limit may stay broken if the program has no feasible point
    jacobian: Array  # (2, entries): the function, with 0 for f, and the variable. Sorted by function.
    hessian: Array  # (2, entries): the lower triangle
    tape: Tape | None = None

    @cached_property
    def ordinary(self) -> Form:
        order = np.argsort(~self.equality, kind="stable")
        return Form(self, order, np.ones(len(order)), elastic=False)

    @cached_property
    def elastic(self) -> Form:
        """The least worst violation: minimize t, subject to ±g ≤ t · unit, where an equality counts from both sides."""
        mirrored, limits = np.flatnonzero(self.equality), np.arange(len(self.equality))
        signs = np.append(np.ones(len(limits)), -np.ones(len(mirrored)))
        return Form(self, np.append(limits, mirrored), signs, elastic=True)


class Form:
    """A program whose rows are these `limits` of a structure, with these signs; and the memory for solving it."""

    def __init__(self, structure: Structure, limits: Array, signs: Array, elastic: bool) -> None:
        self.limits, tape, count = limits, structure.tape or NO_TAPE, len(structure.equality)
        added = [(ELASTIC_LOW, ELASTIC_HIGH, 1.0)] * elastic
        low, high, least = np.vstack([np.column_stack([structure.low, structure.high, structure.least]), *added]).T
        size, lower, upper = len(low), np.flatnonzero(np.isfinite(low)), np.flatnonzero(np.isfinite(high))
        first_entry, first_curvature = 1 + 2 * count, 1 + 2 * count + structure.jacobian.shape[1]
        length = first_curvature + structure.hessian.shape[1]
        place = tape.outputs if structure.tape else np.arange(length)

        # In an elastic program each row ends with one more entry, for t.
        own_starts = np.searchsorted(structure.jacobian[0], np.arange(count + 2))
        lengths = np.diff(own_starts)[1 + limits] + elastic
        starts, row = np.append(0, np.cumsum(lengths)), np.repeat(np.arange(len(limits)), lengths)
        within = np.arange(starts[-1]) - starts[row]
        own = within < (lengths - elastic)[row]
        entries = np.where(own, own_starts[1 + limits][row] + within, -1)
        columns = np.append(structure.jacobian[1], size - 1)[entries]
        gradient = np.arange(0 if elastic else own_starts[1])

        equalities = 0 if elastic else int(structure.equality.sum())
        unknowns = np.arange(size + len(limits))
        first = np.concatenate([unknowns, size + row, structure.hessian[0]])
        elimination, cells = plan(
            size, equalities, len(unknowns), first, np.concatenate([unknowns, columns, structure.hessian[1]])
        )
        diagonal_in, jacobian_in, hessian_in = np.split(cells, [len(unknowns), len(unknowns) + len(columns)])
        self.program = program = Program(
            size=size,
            limits=len(limits),
            equalities=equalities,
            rows=len(limits) + len(lower) + len(upper),
            elastic=int(elastic),
            low=low,
            high=high,
            least=least,
            variable=np.concatenate([0 * limits, lower, upper]),
            sign=np.concatenate([signs, -np.ones(len(lower)), np.ones(len(upper))]),
            function=1 + limits,
            absolute=structure.absolute[limits],
            relaxable=structure.relaxable[limits],
            objective_at=int(place[0]),
            residual_at=place[1 + limits],
            end_at=place[1 + count + limits],
            gradient_entries=len(gradient),
            gradient_columns=structure.jacobian[1, gradient],
            gradient_at=place[first_entry + gradient],
            starts=starts,
            columns=columns,
            jacobian_at=place[first_entry + entries],
            hessian_entries=structure.hessian.shape[1],
            hessian_rows=structure.hessian[0],
            hessian_columns=structure.hessian[1],
            hessian_at=place[first_curvature:],
            diagonal_in=diagonal_in,
            jacobian_in=jacobian_in,
            hessian_in=hessian_in,
            elimination=elimination,
            taped=int(structure.tape is not None),
            functions=1 + count,
            tape=tape,
        )
        inputs, fed = (tape.inputs - len(structure.low) - 1 - count, 0) if structure.tape else (0, length)
        self.descent = Descent.layout_for(size, len(limits), program.rows, 1 + count, inputs, fed)
        self.point = Point.layout_for(size, len(limits), program.rows, len(columns), tape.slots)
        self.factor = Layout(Factor, values=elimination.entries, inverses=len(unknowns), sums=len(unknowns))
        # Vector operations in an iteration, roughly.
        self.cost = tape.cost + elimination.cost + 6 * elimination.entries + 5 * len(columns) + 60 * program.rows + 200


def dense(low: Array, high: Array, least: Array, equality: Array, absolute: Array, diagonal: bool) -> Structure:
    """For evaluations that are fed in with a whole Jacobian, and the Hessian's lower triangle or its `diagonal`."""
    return _dense(
        *(np.asarray(part, np.float64).tobytes() for part in (low, high, least, equality, absolute)), diagonal
    )


@lru_cache(maxsize=8)
def _dense(*parts: bytes | bool) -> Structure:
    low, high, least, equality, absolute = (np.frombuffer(part) for part in parts if isinstance(part, bytes))
    size, diagonal = len(low), parts[-1]
    jacobian = np.indices((1 + len(equality), size)).reshape(2, -1)
    hessian = np.array(np.diag_indices(size) if diagonal else np.tril_indices(size))
    return Structure(low, high, least, equality > 0, absolute, np.ones(len(equality), bool), jacobian, hessian)
