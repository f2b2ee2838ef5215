"""Holds a model to the smooth piece that a design lies in, so that an optimum at the edge of a step can be reached.

Each comparison a > b keeps the truth value σ that it has at that design, under the new limit (1 − 2σ)(a − b) ≤ 0.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nnopt.model.compiled.graph import SEAM, Graph
from nnopt.native import tape as op


class Held(NamedTuple):
    functions: list[int]  # the given ones, and then the new limits
    comparisons: list[int]
    truths: list[int]  # the inputs that take their places


def hold(graph: Graph, functions: Sequence[int], variables: Sequence[int], first_input: int) -> Held:
    used = [v for v, count in enumerate(graph.uses(functions)) if count]
    moving, held = graph.depending_on(variables, used), Held([], [], [])
    new = {v: v for v in used}
    for v in used:
        kind, a, b, c = graph.nodes[v]
        if kind in (op.GT, op.GE) and c != SEAM and v in moving:
            new[v] = graph.input(first_input + len(held.truths))
            held.comparisons.append(v)
            held.truths.append(new[v])
            held.functions.append(graph.mul(graph.shift(graph.scale(new[v], -2), 1), graph.sub(new[a], new[b])))
        elif kind >= 0:
            new[v] = graph.node(kind, new[a], new[b], new[c])
    return held._replace(functions=[new[function] for function in functions] + held.functions)
