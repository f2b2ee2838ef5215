"""`Copy`: a torch model's values, sparse derivatives and program, as tapes. Each is built when it is first needed."""

import math
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnopt.model.compiled.derivatives import Derivatives
from nnopt.model.compiled.following import Followed
from nnopt.model.compiled.graph import SEAM, STEPS, UNKNOWN, ZERO, Graph, Node
from nnopt.model.compiled.kinks import Range, Restated, restate
from nnopt.model.compiled.lowering import Trace
from nnopt.model.compiled.pieces import hold
from nnopt.model.compiled.scheduling import schedule
from nnopt.native import tape as op
from nnopt.native.tape import Function
from nnopt.nlp.structure import Structure
from nnopt.problem.checks import Array
from nnopt.problem.limits import Limits, Side
from nnopt.problem.space import Space
from nnopt.problem.verdict import terms_of

# Beyond this many nodes, products of whole tensors are faster than a tape: as in a large network, or a dense Hessian.
# Autograd in turn pays for each variable, and for each step that the model takes.
NODES, NODES_PER_VARIABLE, NODES_PER_STEP, MOST_NODES = 500_000, 600, 200, 8_000_000
VALUES_SHARE = 1 / 4  # of those, that the values alone may take
# Values agree within this share of their own and their typical size, and this share of the design's largest number.
AGREEMENT, ROUNDING = 1e-6, 1e-10
ROUGH = {op.ABS, op.MAX, op.MIN, *STEPS}


def node_limit(variables: int, steps: int) -> int:
    return min(MOST_NODES, NODES + NODES_PER_VARIABLE * variables + NODES_PER_STEP * steps)


class Statement(NamedTuple):
    """All that a copy is made from. *Elements* are the numbers that the model receives: variables, then parameters."""

    nodes: tuple[Node, ...]
    constants: tuple[tuple[int, float], ...]
    limit: int
    values: tuple[int, ...]  # nodes, as `Limits` stacks them
    objective: tuple[int, float]  # its row and sign
    sides: tuple[Side, ...]
    zero_sides: tuple[bool, ...]
    unjudged: tuple[int, ...]  # rows
    absolute: tuple[float, ...]
    ranges: tuple[Range, ...]  # of the variables' elements
    signs: tuple[Range, ...]  # and of the parameters', up to 0 or without end
    real: tuple[tuple[int, int], ...]  # the element and the code of each real variable
    free: tuple[tuple[int, float, float, float], ...]  # the element, bounds and least size of each free one


class Slopes(NamedTuple):
    """The Jacobian of the objective and the residuals, by the real variables."""

    rows: Array
    codes: Array
    entries: Function  # of the elements

    def terms(
        self, limits: Limits, space: Space, x: Tensor, residuals: Tensor, entries: Tensor, looking: bool = True
    ) -> Tensor:
        """As `terms_of`, if it has no row for the objective."""
        rows, codes = torch.from_numpy(self.rows - 1), torch.from_numpy(self.codes)
        return terms_of(limits, space, residuals, entries, x, codes, rows, looking)


class Posed(NamedTuple):
    """The problem as a program. Its first variables are the free ones, and its first limits the problem's own."""

    structure: Structure
    free: Array  # elements
    others: Array  # the elements that its tape takes besides
    kinks: Function | None  # of the elements: the values of any further variables
    pieces: Function | None  # and the truth values that its tape takes last, if it holds designs to their pieces
    signed: bool  # whether it rests on the parameters' signs

    def inputs(self, elements: Array) -> Array:
        return (
            elements[self.others] if self.pieces is None else np.vstack([elements[self.others], self.pieces(elements)])
        )

    def start(self, elements: Array) -> Array:
        return elements[self.free] if self.kinks is None else np.vstack([elements[self.free], self.kinks(elements)])


def copy_of(trace: Trace, limits: Limits, space: Space, parameter_space: Space, limit: int) -> Copy:
    """Equal problems share one, so that stating a problem again costs no new derivatives."""
    elements, first = dict[int, int](), 0
    for name, variable in space.variables.items():
        elements |= dict(enumerate(range(first, first + len(variable.low)), space.slices[name].start))
        first += len(trace.named[name])
    # A parameter may leave its range, but seldom its sign.
    ranges = parameter_space.element_ranges
    signs = [(0.0 if least >= 0 else -math.inf, 0.0 if most <= 0 else math.inf) for least, most in ranges]
    free, values = space.free.tolist(), tuple(node for name in limits.shapes for node in trace.named[name])
    return _copy(
        Statement(
            nodes=tuple(trace.graph.nodes),
            constants=tuple(trace.graph.constants.items()),
            limit=limit,
            values=values,
            objective=(limits.objective_row, limits.problem.sign),
            sides=tuple(limits.sides),
            zero_sides=tuple(limits.zero_sides.tolist()),
            unjudged=tuple(row for row in limits.unjudged.tolist() if values[row] != UNKNOWN),
            absolute=tuple((limits.absolute[:, 0] / limits.tolerance).tolist()),
            ranges=tuple(space.element_ranges),
            signs=tuple(signs),
            real=tuple((elements[code], code) for code in space.real.tolist()),
            free=tuple(zip([elements[code] for code in free], *(part.tolist() for part in space.free_bounds))),
        )
    )


class Copy:
    """Building a part may raise `Untraceable`, if it turns out too large."""

    def __init__(self, statement: Statement) -> None:
        self._statement, self._posed = statement, dict[tuple[bool, bool, bool], Posed]()
        self._followed = dict[bool, Followed]()
        kinds = {kind for kind, _, _, third in statement.nodes if third != SEAM}
        self.smooth, self.stepped = kinds.isdisjoint(ROUGH), not kinds.isdisjoint({op.GT, op.GE})
        self._signs = np.reshape(statement.signs, (-1, 2, 1)).swapaxes(0, 1)
        self._known = np.array(statement.values)[:, None] != UNKNOWN

    def _graph(self) -> tuple[Graph, list[int], list[int]]:
        """A graph to add to, its elements, and its objective and residuals."""
        stated = self._statement
        graph, values = Graph(stated.limit, stated.nodes, stated.constants), stated.values
        functions = [graph.scale(values[stated.objective[0]], stated.objective[1])]
        for side in stated.sides:
            end = graph.constant(side.constant) if side.end is None else values[side.end]
            functions.append(graph.scale(graph.sub(values[side.value], end), side.sign))
        return graph, [graph.input(i) for i in range(len(stated.ranges) + len(stated.signs))], functions

    @cached_property
    def values(self) -> Function:
        graph, elements, _ = self._graph()
        return Function(schedule(graph, elements, [max(node, ZERO) for node in self._statement.values]))

    @property
    def whole(self) -> bool:
        """Whether it gives every value, even those that the solver has no use for."""
        return bool(self._known.all())

    @cached_property
    def followed_values(self) -> Followed:
        graph, elements, _ = self._graph()
        return Followed(graph, elements, self._statement.values)

    def followed_program(self, posed: Posed) -> Followed:
        """Its objective and residuals, of the elements and then the variables that stand for kinks."""
        if posed.signed not in self._followed:
            graph, elements, restated = self._restated(True, posed.signed)
            self._followed[posed.signed] = Followed(graph, elements + restated.variables, restated.functions)
        return self._followed[posed.signed]

    def agrees(self, elements: Array, values: Array, typical: Array) -> Array:
        """For each design, whether the model's own `values` (V, n) are the copy's, wherever they are finite."""
        with np.errstate(invalid="ignore", over="ignore"):
            sizes, finite = np.abs(values), np.isfinite(values) & self._known
            largest = np.maximum(sizes.max(0, initial=0, where=finite), np.abs(elements).max(0))
            close = (
                np.abs(self.values(elements) - values) <= AGREEMENT * (sizes + typical[:, None]) + ROUNDING * largest
            )
        return (close | ~finite).all(0)  # type: ignore[no-any-return]

    @cached_property
    def slopes(self) -> Slopes:
        return self._slopes([True] * (1 + len(self._statement.sides)))

    @cached_property
    def zero_slopes(self) -> Slopes:
        """Of only the limits that may be near zero."""
        return self._slopes([False, *self._statement.zero_sides])

    def _slopes(self, wanted: list[bool]) -> Slopes:
        (graph, elements, functions), real = self._graph(), self._statement.real
        functions = [function if kept else ZERO for function, kept in zip(functions, wanted)]
        pattern, entries = _jacobian(
            Derivatives(graph, functions, [elements[element] for element, _ in real]), functions
        )
        codes = np.array([code for _, code in real], np.int64)[pattern[1]]
        return Slopes(pattern[0], codes, Function(schedule(graph, elements, entries)))

    def posed(self, elements: Array, held: bool = False) -> Posed:
        """With its kinks restated, except those that rest on a parameter's sign if one has left its range."""
        posed = self.pose(True, held)
        if posed.kinks is None:
            return posed
        (low, high), parameters = self._signs, elements[len(self._statement.ranges) :]
        return self.pose(True, held, signed=bool(((parameters >= low) & (parameters <= high)).all()))

    def pose(self, restating: bool, held: bool = False, signed: bool = True) -> Posed:
        """If `held`, each design stays in its own smooth piece."""
        if (kind := (restating, held, signed)) not in self._posed:
            self._posed[kind] = self._program(*kind)
        return self._posed[kind]

    def screened(self, kept: Array) -> Posed:
        """With only these of its program's limits. An optimum of that is the problem's, if it meets the rest."""
        return self._program(True, False, True, kept)

    def _restated(self, restating: bool, signed: bool) -> tuple[Graph, list[int], Restated]:
        stated, (graph, elements, functions) = self._statement, self._graph()
        if not restating:
            return graph, elements, Restated(functions, [], [], [])
        signs = stated.signs if signed else [(-math.inf, math.inf)] * len(stated.signs)
        equality, variables = [side.equality for side in stated.sides], [elements[entry[0]] for entry in stated.free]
        return graph, elements, restate(graph, functions, [False, *equality], [*stated.ranges, *signs], variables)

    def _program(self, restating: bool, held: bool, signed: bool, kept: Array | None = None) -> Posed:
        stated, (graph, elements, restated) = self._statement, self._restated(restating, signed)
        free, low, high, least = np.array(stated.free).T
        variables, equality = [elements[int(element)] for element in free], [side.equality for side in stated.sides]
        variables += restated.variables
        inputs = len(elements) + len(restated.variables)
        functions, comparisons, truths = (
            hold(graph, restated.functions, variables, inputs) if held else (restated.functions, [], [])
        )
        added = len(functions) - 1 - len(equality)
        ends = [graph.constant(side.constant) if side.end is None else stated.values[side.end] for side in stated.sides]
        ends, rows = ends + [ZERO] * added, np.arange(len(functions) - 1) if kept is None else kept
        functions = [functions[0], *(functions[1 + row] for row in rows)]
        weights = [graph.input(inputs + len(truths) + i) for i in range(len(functions))]
        derivatives = Derivatives(graph, functions, variables)
        pattern, slopes = _jacobian(derivatives, functions)
        hessian = derivatives.hessian(weights)

        # An output that no limit looks at makes a design undefined if it is not finite, since 0 times that is NaN.
        objective = graph.sum(
            [functions[0], *(graph.node(op.MUL, ZERO, stated.values[row]) for row in stated.unjudged)]
        )
        outputs = [objective, *functions[1:], *(ends[row] for row in rows), *slopes, *hessian.values()]
        uses, taken = graph.uses(outputs), {*variables, *weights}
        others = [i for i, node in enumerate(elements) if uses[node] and node not in taken]
        new_low, new_high = np.reshape(restated.bounds, (-1, 2)).T
        structure = Structure(
            low=np.append(low, new_low),
            high=np.append(high, new_high),
            least=np.append(least, np.ones(len(new_low))),
            equality=np.array(equality + [False] * added, bool)[rows],
            absolute=np.append(stated.absolute, np.zeros(added))[rows],
            relaxable=rows < len(equality),
            jacobian=pattern,
            hessian=np.array(list(hessian), np.int64).reshape(-1, 2).T,
            tape=schedule(graph, [*variables, *weights, *(elements[i] for i in others), *truths], outputs),
        )
        kinks, pieces = (
            Function(schedule(graph, elements, own)) if own else None for own in (restated.kinks, comparisons)
        )
        return Posed(structure, free.astype(np.int64), np.array(others, np.int64), kinks, pieces, signed)


_copy = lru_cache(maxsize=8)(Copy)


def _jacobian(derivatives: Derivatives, functions: list[int]) -> tuple[Array, list[int]]:
    """Its pattern (2, entries), and its entries."""
    cells = {
        (row, column): node
        for row, f in enumerate(functions)
        for column, node in sorted(derivatives.gradient(f).items())
    }
    return np.array(list(cells), np.int64).reshape(-1, 2).T, list(cells.values())
