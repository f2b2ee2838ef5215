"""Restates abs, max and min smoothly, wherever that leaves the problem the same.

If the objective and every limit only get worse as v = max(a₁, …, aₖ) grows, a new variable t can take its place under
the limits aᵢ ≤ t: the epigraph form (Boyd and Vandenberghe, Convex Optimization, section 4.1.3). |a| is max(a, −a), and
a minimum is the mirror image. A kink in an equality, or one that the problem gains from, stays as it is.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nnopt.model.compiled.graph import CONSTANT, INPUT, ZERO, Graph
from nnopt.native import tape as op

# Sets of signs: those that a node may have, or the ways in which its growth may change the functions.
UP, DOWN, EITHER = 1, 2, 3
INCREASING = {op.SQRT, op.EXP, op.EXPM1, op.LOG, op.LOG1P, op.SINH, op.ASINH, op.TANH, op.ERF}
NEVER_NEGATIVE = {op.SQRT, op.EXP, op.ABS, op.COSH, op.ERFC, op.ACOS, op.GT, op.GE, op.EQ}


Range = tuple[float, float]


class Restated(NamedTuple):
    functions: list[int]  # the given ones, and then the new limits, each ≤ 0
    variables: list[int]  # the new ones, which are inputs
    kinks: list[int]  # the nodes that they stand for
    bounds: list[tuple[float, float]]


def _signs(low: float, high: float) -> int:
    return UP * (not high <= 0) | DOWN * (not low >= 0)


def _times(first: int, second: int) -> int:
    mirrored = UP * bool(second & DOWN) | DOWN * bool(second & UP)
    return (second if first & UP else 0) | (mirrored if first & DOWN else 0)


def restate(
    graph: Graph, functions: Sequence[int], equality: Sequence[bool], ranges: Sequence[Range], variables: Sequence[int]
) -> Restated:
    """`ranges` are those of the graph's inputs, and `equality` tells of each function whether it must be 0."""
    nodes, uses = graph.nodes, graph.uses(functions)
    used = [v for v, count in enumerate(uses) if count]
    restated = Restated(list(functions), [], [], [])
    if not any(nodes[v][0] in (op.ABS, op.MAX, op.MIN) for v in used):
        return restated
    effects = _effects(
        graph, used, functions, equality, {v: _signs(*ends) for v, ends in _ranges(graph, used, ranges).items()}
    )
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
            new[v], side = graph.input(len(ranges) + len(restated.kinks)), 1 if effects[v] == UP else -1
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


def _ranges(graph: Graph, used: list[int], inputs: Sequence[Range]) -> dict[int, Range]:
    """Interval arithmetic, as far as signs need it."""
    ranges: dict[int, Range] = {}
    for v in used:
        kind, a, b, c = graph.nodes[v]
        if kind in (INPUT, CONSTANT):
            ranges[v] = inputs[a] if kind == INPUT else (graph.constants[v], graph.constants[v])
            continue
        (low, high), (least, most) = ranges[a], ranges[b]
        if kind in NEVER_NEGATIVE or (kind == op.MUL and a == b) or (kind == op.POW and low >= 0):
            ranges[v] = 0.0, math.inf
        elif kind == op.ADD:
            ranges[v] = low + least, high + most
        elif kind == op.MUL or (kind == op.DIV and (least >= 0 or most <= 0)):
            factors = [1 / end if end else math.copysign(math.inf, least + most) for end in ranges[b]]
            corners = [
                p * q if p and q else 0.0 for p in (low, high) for q in (factors if kind == op.DIV else ranges[b])
            ]
            ranges[v] = min(corners), max(corners)
        elif kind in (op.MAX, op.MIN):
            extreme = max if kind == op.MAX else min
            ranges[v] = extreme(low, least), extreme(high, most)
        elif kind == op.WHERE:
            ranges[v] = min(least, ranges[c][0]), max(most, ranges[c][1])
        else:
            ranges[v] = -math.inf, math.inf
    return ranges


def _is_ramp(graph: Graph, v: int) -> bool:
    """Whether its kink lies where it is 0, so that its powers are smooth."""
    kind, a, b, _ = graph.nodes[v]
    return kind == op.ABS or (kind in (op.MAX, op.MIN) and ZERO in (a, b))


def _effects(
    graph: Graph, used: list[int], functions: Sequence[int], equality: Sequence[bool], signs: dict[int, int]
) -> dict[int, int]:
    """For each node, UP if the functions all grow with it, and DOWN if they all fall.

    It is EITHER through a step or a kink that stays, where t could come to rest on a flat that the node never reaches;
    and through a power of a ramp, which is smooth already.
    """
    effects = dict.fromkeys(used, 0)
    for function, is_equality in zip(functions, equality):
        effects[function] |= EITHER if is_equality else UP
    for v in reversed(used):
        kind, a, b, c = graph.nodes[v]
        slopes = EITHER, EITHER
        if kind == op.ADD or kind in INCREASING or (kind != op.ABS and effects[v] == _easing(kind)):
            slopes = UP, UP
        elif kind == op.MUL and (a != b or not _is_ramp(graph, a)):
            slopes = signs[b], signs[a]
        elif kind == op.DIV and signs[b] != EITHER:
            slopes = signs[b], _times(DOWN, signs[a])
        elif (
            kind == op.POW
            and signs[a] == UP
            and b in graph.constants
            and (graph.constants[b] < 1 or not _is_ramp(graph, a))
        ):
            slopes = signs[b], EITHER
        if kind >= 0:
            for operand, slope in zip((a, b, c), (*slopes, EITHER)):
                effects[operand] |= _times(effects[v], slope)
    return effects
