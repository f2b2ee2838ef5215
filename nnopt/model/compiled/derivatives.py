"""Sparse first and second derivatives of a graph, as more nodes of that graph.

Gradients go forward, as sparse vectors. One backward sweep gives each node v its adjoint v̄, the derivative of the
weighted sum of the functions by v. Only nonlinear operations v = φ(a, b) then add to the Hessian of that sum,

    H = Σ v̄ (φ_aa ∇a ∇aᵀ + φ_ab (∇a ∇bᵀ + ∇b ∇aᵀ) + φ_bb ∇b ∇bᵀ)

(Griewank and Walther, Evaluating Derivatives, 2008). What is linear comes out as constants, and what is zero is absent.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from nnopt.model.compiled.graph import ONE, ZERO, Graph
from nnopt.native import tape as op

Sparse = dict[int, int]  # nodes by node
BRANCHES = {op.WHERE, op.MAX, op.MIN}


def _inverse_root(g: Graph, a: int, sign: float) -> int:
    """1 / √(1 ± a²)."""
    return g.div(ONE, g.node(op.SQRT, g.shift(g.scale(g.mul(a, a), sign), 1)))


def _bell(g: Graph, a: int) -> int:
    return g.scale(g.node(op.EXP, g.neg(g.mul(a, a))), 2 / math.sqrt(math.pi))


# For v = φ(a): φ′ from (g, a, v), and φ″ from (g, a, v, φ′).
UNARY: dict[int, tuple[Callable[..., int], Callable[..., int]]] = {
    op.SQRT: (lambda g, a, v: g.div(g.constant(0.5), v), lambda g, a, v, d: g.scale(g.div(d, a), -0.5)),
    op.ABS: (lambda g, a, v: g.sub(g.node(op.GT, a, ZERO), g.node(op.GT, ZERO, a)), lambda g, a, v, d: ZERO),
    op.EXP: (lambda g, a, v: v, lambda g, a, v, d: v),
    op.EXPM1: (lambda g, a, v: g.shift(v, 1), lambda g, a, v, d: d),
    op.LOG: (lambda g, a, v: g.div(ONE, a), lambda g, a, v, d: g.neg(g.mul(d, d))),
    op.LOG1P: (lambda g, a, v: g.div(ONE, g.shift(a, 1)), lambda g, a, v, d: g.neg(g.mul(d, d))),
    op.SIN: (lambda g, a, v: g.node(op.COS, a), lambda g, a, v, d: g.neg(v)),
    op.COS: (lambda g, a, v: g.neg(g.node(op.SIN, a)), lambda g, a, v, d: g.neg(v)),
    op.TAN: (lambda g, a, v: g.shift(g.mul(v, v), 1), lambda g, a, v, d: g.scale(g.mul(v, d), 2)),
    op.TANH: (lambda g, a, v: g.sub(ONE, g.mul(v, v)), lambda g, a, v, d: g.scale(g.mul(v, d), -2)),
    op.SINH: (lambda g, a, v: g.node(op.COSH, a), lambda g, a, v, d: v),
    op.COSH: (lambda g, a, v: g.node(op.SINH, a), lambda g, a, v, d: v),
    op.ASIN: (lambda g, a, v: _inverse_root(g, a, -1), lambda g, a, v, d: g.mul(a, g.raised(d, 3))),
    op.ACOS: (lambda g, a, v: g.neg(_inverse_root(g, a, -1)), lambda g, a, v, d: g.mul(a, g.raised(d, 3))),
    op.ASINH: (lambda g, a, v: _inverse_root(g, a, 1), lambda g, a, v, d: g.neg(g.mul(a, g.raised(d, 3)))),
    op.ERF: (lambda g, a, v: _bell(g, a), lambda g, a, v, d: g.scale(g.mul(a, d), -2)),
    op.ERFC: (lambda g, a, v: g.neg(_bell(g, a)), lambda g, a, v, d: g.scale(g.mul(a, d), -2)),
}


def _partials(g: Graph, v: int) -> Sequence[tuple[int, int]]:
    """Each operand of v, with the derivative of v by it. A step has none."""
    kind, a, b, c = g.nodes[v]
    if kind == op.ADD:
        return (a, ONE), (b, ONE)
    if kind in (op.MUL, op.MASKED):
        return ((a, g.scale(a, 2)),) if a == b else ((a, b), (b, a))
    if kind in UNARY:
        return ((a, UNARY[kind][0](g, a, v)),)
    if kind == op.DIV:
        inverse = g.div(ONE, b)
        return (a, inverse), (b, g.neg(g.mul(v, inverse)))
    if kind == op.POW:
        return (a, g.mul(b, g.power(a, g.shift(b, -1)))), (b, g.masked(v, g.node(op.LOG, a)))
    if kind == op.ATAN2:
        square = g.add(g.mul(a, a), g.mul(b, b))
        return (a, g.div(b, square)), (b, g.neg(g.div(a, square)))
    if kind == op.WHERE:
        return (b, a), (c, g.sub(ONE, a))
    if kind in BRANCHES:
        first = g.node(op.GT, a, b) if kind == op.MAX else g.node(op.GT, b, a)
        return (a, first), (b, g.sub(ONE, first))
    return ()


def _second_partials(g: Graph, v: int, partials: Sequence[tuple[int, int]]) -> Sequence[tuple[int, int, int]]:
    """Operands (p, q) with a factor h, such that the second derivative of v is Σ h (∇p ∇qᵀ + ∇q ∇pᵀ)."""
    kind, a, b, _ = g.nodes[v]
    if kind == op.MUL:
        return ((a, b, ONE),)
    if kind in UNARY:
        return ((a, a, g.scale(UNARY[kind][1](g, a, v, partials[0][1]), 0.5)),)
    if kind not in (op.DIV, op.POW, op.ATAN2):
        return ()
    (_, by_a), (_, by_b) = partials
    if kind == op.DIV:
        return (a, b, g.neg(g.mul(by_a, by_a))), (b, b, g.neg(g.mul(by_b, by_a)))
    if kind == op.ATAN2:
        both = g.mul(by_a, by_b)
        return (a, a, both), (a, b, g.sub(g.mul(by_b, by_b), g.mul(by_a, by_a))), (b, b, g.neg(both))
    less, log = g.shift(b, -1), g.node(op.LOG, a)
    return (
        (a, a, g.masked(g.scale(g.mul(b, less), 0.5), g.power(a, g.shift(b, -2)))),
        (a, b, g.masked(g.power(a, less), g.shift(g.mul(b, log), 1))),
        (b, b, g.scale(g.masked(by_b, log), 0.5)),
    )


def adjoints(g: Graph, outputs: Sequence[int], seeds: Sequence[int], inputs: Sequence[int]) -> list[int]:
    """The gradient of Σ seed · output by the `inputs`, from one backward sweep."""
    uses, found = g.uses(outputs), dict[int, int]()
    for output, seed in zip(outputs, seeds):
        found[output] = g.add(found.get(output, ZERO), seed)
    for v in range(len(uses) - 1, -1, -1):
        if uses[v] and g.nodes[v][0] >= 0 and (adjoint := found.pop(v, ZERO)) != ZERO:
            for operand, slope in _partials(g, v):
                if operand not in g.constants:
                    found[operand] = g.add(found.get(operand, ZERO), g.masked(adjoint, slope))
    return [found.get(node, ZERO) for node in inputs]


class Derivatives:
    """Of `functions`, by the nodes in `variables`.

    A gradient is held as a combination Σ factor · ∇base of a few *bases*, whose gradients are written out. A node
    becomes a base only where that saves repeating a sum, so a chain of functions of one argument costs no vectors.
    """

    def __init__(self, graph: Graph, functions: Sequence[int], variables: Sequence[int]) -> None:
        self._graph, self._functions, self._uses = graph, functions, graph.uses(functions)
        used = [v for v, uses in enumerate(self._uses) if uses and graph.nodes[v][0] >= 0]
        # A branch that is not taken may be infinite or NaN, and must still count for nothing.
        self._times = graph.masked if any(graph.nodes[v][0] in BRANCHES for v in used) else graph.mul
        self._written: dict[int, Sparse] = {node: {node: ONE} for node in variables}  # by variable
        self._made_of: dict[int, Sparse] = {}  # each base's combination of earlier ones
        self._positions = {node: position for position, node in enumerate(variables)}
        self._combined: dict[int, Sparse] = {node: {node: ONE} for node in variables}
        self._partials: dict[int, Sequence[tuple[int, int]]] = {}
        for v in used:
            _, a, b, c = graph.nodes[v]
            if a in self._combined or b in self._combined or c in self._combined:
                self._follow(v)

    def _follow(self, v: int) -> None:
        graph, combined = self._graph, self._combined
        partials = _partials(graph, v)
        moving = [(operand, slope) for operand, slope in partials if operand in combined]
        if not moving:
            return
        self._partials[v] = partials
        kind, a, b, _ = graph.nodes[v]
        linear = kind == op.ADD or (kind == op.MUL and (a not in combined or b not in combined))
        linear |= kind == op.DIV and b not in combined
        for operand, _ in moving:
            if not linear or self._uses[operand] > 1:
                self._base(operand)
        total: Sparse = {}
        for operand, slope in sorted(moving, key=lambda pair: -len(combined[pair[0]])):
            terms = combined[operand]
            if not total and slope == ONE and linear and self._uses[operand] == 1:
                # A running sum takes its predecessor's terms over, or a long one would cost its length squared.
                total, combined[operand] = terms, {}
            else:
                self._accumulate(total, slope, terms)
        combined[v] = total

    def _accumulate(self, total: Sparse, factor: int, terms: Sparse) -> None:
        add, times = self._graph.add, self._times
        self._graph.reserve(len(terms))
        for key, term in terms.items():
            total[key] = add(total.get(key, ZERO), times(factor, term))

    def _base(self, v: int) -> tuple[int, int]:
        """A base and a factor whose product is the gradient of v."""
        if len(self._combined[v]) > 1:
            self._written[v], self._made_of[v] = self._written_out(v), self._combined[v]
            self._combined[v] = {v: ONE}
        return next(iter(self._combined[v].items()))

    def gradient(self, v: int) -> dict[int, int]:
        """By the variables' positions."""
        return {self._positions[variable]: node for variable, node in self._written_out(v).items()}

    def _written_out(self, v: int) -> Sparse:
        total: Sparse = {}
        for base, factor in self._combined.get(v, {}).items():
            self._accumulate(total, factor, self._written[base])
        return {variable: node for variable, node in total.items() if node != ZERO}

    def hessian(self, weights: Sequence[int]) -> dict[tuple[int, int], int]:
        """The lower triangle, for the sum of the functions with these weights.

        From the last base to the first, each passes its curvatures on to what it is made of, until only variables
        have any: edge pushing (Gower and Mello, A new framework for the computation of Hessians, 2012).
        """
        graph, times, edges = self._graph, self._times, self._curvatures(weights)

        for base, terms in sorted(self._made_of.items(), reverse=True):
            own, written = edges.pop(base, {}), self._written[base]
            # Many terms would make as many edges squared, which is worth it only if they spare a long gradient.
            parts = terms if len(terms) ** 2 <= 2 * (len(written) - 2) else written
            graph.reserve(len(parts) * (len(own) + len(parts) * (base in own)))
            for other, weight in own.items():
                for p, factor in parts.items():
                    scaled = times(weight, factor)
                    if other != base:
                        self._join(edges, p, other, graph.scale(scaled, 2) if p == other else scaled)
                    for q, second in parts.items() if other == base else ():
                        if q <= p:
                            self._join(edges, p, q, times(scaled, second))
        cells = {(self._positions[p], self._positions[q]): node for p in edges for q, node in edges[p].items()}
        return {(max(cell), min(cell)): node for cell, node in cells.items() if node != ZERO}

    def _join(self, edges: defaultdict[int, Sparse], p: int, q: int, weight: int) -> None:
        """An edge is kept with the end that will pass it on first: the later base, and any base before a variable."""
        if (p in self._made_of, p) < (q in self._made_of, q):
            p, q = q, p
        edges[p][q] = self._graph.add(edges[p].get(q, ZERO), weight)

    def _curvatures(self, weights: Sequence[int]) -> defaultdict[int, Sparse]:
        """The backward sweep. It gives the lower triangle of a symmetric W over the bases, with H = Σ W_pq ∇p ∇qᵀ."""
        graph, add, times, combined = self._graph, self._graph.add, self._times, self._combined
        adjoints: Sparse = {}
        for function, weight in zip(self._functions, weights):
            adjoints[function] = add(adjoints.get(function, ZERO), weight)
        curvatures = defaultdict[int, Sparse](dict)
        for v, partials in reversed(self._partials.items()):
            adjoint = adjoints.pop(v, ZERO)
            for operand, slope in partials:
                if operand in self._partials:
                    adjoints[operand] = add(adjoints.get(operand, ZERO), times(adjoint, slope))
            for p, q, bend in _second_partials(graph, v, partials):
                if p in combined and q in combined and (factor := times(adjoint, bend)) != ZERO:
                    (first, first_factor), (second, second_factor) = self._base(p), self._base(q)
                    factor = times(graph.scale(factor, 2) if first == second else factor, first_factor)
                    self._join(curvatures, first, second, times(factor, second_factor))
        return curvatures
