"""Restates abs, max and min smoothly, wherever that leaves the problem the same.

If the objective and every limit only get worse as v = max(a₁, …, aₖ) grows, a new variable t can take its place under
the limits aᵢ ≤ t: the epigraph form (Boyd and Vandenberghe, Convex Optimization, section 4.1.3). |a| is max(a, −a), and
a minimum is the mirror image. A kink in an equality, or one that the problem gains from, stays as it is.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nnopt.model.compiled.graph import CONSTANT, INPUT, Graph
from nnopt.native import tape as op

# Sets of signs: those that a node may have, or the ways in which its growth may change the functions.
UP, DOWN, EITHER = 1, 2, 3
INCREASING = {op.SQRT, op.EXP, op.EXPM1, op.LOG, op.LOG1P, op.SINH, op.ASINH, op.TANH, op.ERF}
NEVER_NEGATIVE = {op.SQRT, op.EXP, op.ABS, op.COSH, op.ERFC, op.ACOS, op.GT, op.GE, op.EQ}


class Restated(NamedTuple):
    functions: list[int]  # the given ones, and then the new limits, each ≤ 0
    variables: list[int]  # the new ones, which are inputs
    kinks: list[int]  # the nodes that they stand for
    bounds: list[tuple[float, float]]


def signs_of(low: float, high: float) -> int:
    return UP * (high > 0) | DOWN * (low < 0)


def _times(first: int, second: int) -> int:
    mirrored = UP * bool(second & DOWN) | DOWN * bool(second & UP)
    return (second if first & UP else 0) | (mirrored if first & DOWN else 0)


def restate(
    graph: Graph, functions: Sequence[int], equality: Sequence[bool], signs: Sequence[int], variables: Sequence[int]
) -> Restated:
    """`signs` are those of the graph's inputs, and `equality` tells of each function whether it must be 0."""
    nodes, uses = graph.nodes, graph.uses(functions)
    used = [v for v, count in enumerate(uses) if count]
    restated = Restated(list(functions), [], [], [])
    if not any(nodes[v][0] in (op.ABS, op.MAX, op.MIN) for v in used):
        return restated
    effects = _effects(graph, used, functions, equality, _signs(graph, used, signs))
    moving = graph.depending_on(variables, used)
    kinks = {v for v in used if v in moving and effects[v] and effects[v] == _easing(nodes[v][0])}

    # A maximum of maxima needs only one variable.
    pieces: dict[int, list[tuple[int, float]]] = {}
    for v in sorted(kinks):
        kind, a, b, _ = nodes[v]
        pieces[v] = [(a, 1.0), (a, -1.0)] if kind == op.ABS else []
        for operand in () if kind == op.ABS else (a, b):
            inner = pieces.pop(operand) if operand in pieces and uses[operand] == 1 else [(operand, 1.0)]
            pieces[v], inner = sorted((pieces[v], inner), key=len, reverse=True)
            pieces[v] += inner

    new = {v: v for v in used}
    for v in used:
        kind, a, b, c = nodes[v]
        if v in pieces:
            new[v], side = graph.input(len(signs) + len(restated.kinks)), 1 if effects[v] == UP else -1
            fixed = [side * sign * graph.constants[piece] for piece, sign in pieces[v] if piece in graph.constants]
            least = max(fixed, default=-math.inf)
            restated.variables.append(new[v])
            restated.kinks.append(v)
            restated.bounds.append((least, math.inf) if side > 0 else (-math.inf, -least))
            for piece, sign in dict.fromkeys(pieces[v]):
                if piece not in graph.constants:
                    restated.functions.append(graph.scale(graph.sub(graph.scale(new[piece], sign), new[v]), side))
        elif kind >= 0:
            new[v] = graph.node(kind, new[a], new[b], new[c])
    restated.functions[: len(functions)] = [new[function] for function in functions]
    return restated


def _easing(kind: int) -> int:
    """The effect with which a kink of this kind can be restated."""
    return {op.ABS: UP, op.MAX: UP, op.MIN: DOWN}.get(kind, 0)


def _signs(graph: Graph, used: list[int], inputs: Sequence[int]) -> dict[int, int]:
    signs: dict[int, int] = {}
    for v in used:
        kind, a, b, c = graph.nodes[v]
        if kind == INPUT:
            signs[v] = inputs[a]
        elif kind == CONSTANT:
            signs[v] = signs_of(graph.constants[v], graph.constants[v])
        elif kind in NEVER_NEGATIVE or (kind == op.MUL and a == b) or (kind == op.POW and signs[a] == UP):
            signs[v] = UP
        elif kind in (op.MUL, op.DIV):
            signs[v] = _times(signs[a], signs[b])
        elif kind in (op.MAX, op.MIN):
            signs[v] = (signs[a] | signs[b]) & _easing(kind) | signs[a] & signs[b]
        else:
            signs[v] = {op.ADD: signs[a] | signs[b], op.WHERE: signs[b] | signs[c]}.get(kind, EITHER)
    return signs


def _effects(
    graph: Graph, used: list[int], functions: Sequence[int], equality: Sequence[bool], signs: dict[int, int]
) -> dict[int, int]:
    """For each node, UP if the functions all grow with it, and DOWN if they all fall.

    It is EITHER through a step or a kink that stays, where t could come to rest on a flat that the node never reaches;
    and through a square, which is smooth already.
    """
    effects = dict.fromkeys(used, 0)
    for function, is_equality in zip(functions, equality):
        effects[function] |= EITHER if is_equality else UP
    for v in reversed(used):
        kind, a, b, c = graph.nodes[v]
        slopes = EITHER, EITHER
        if kind == op.ADD or kind in INCREASING or (kind != op.ABS and effects[v] == _easing(kind)):
            slopes = UP, UP
        elif kind == op.MUL and a != b:
            slopes = signs[b], signs[a]
        elif kind == op.DIV and signs[b] != EITHER:
            slopes = signs[b], _times(DOWN, signs[a])
        elif kind == op.POW and signs[a] == UP and graph.constants.get(b, math.inf) < 1:
            slopes = signs[b], EITHER
        if kind >= 0:
            for operand, slope in zip((a, b, c), (*slopes, EITHER)):
                effects[operand] |= _times(effects[v], slope)
    return effects
