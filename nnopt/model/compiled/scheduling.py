"""From a graph to a tape: products are fused with sums, operations are put into runs, and slots are reused."""

from collections.abc import Sequence

import numpy as np

from nnopt.model.compiled.graph import CONSTANT, SEAM, STEPS, ZERO, Graph, Node
from nnopt.native import tape as op
from nnopt.native.tape import Tape


def schedule(graph: Graph, inputs: Sequence[int], outputs: Sequence[int]) -> Tape:
    """Both are nodes, in the order that the tape is to have them."""
    nodes, uses = _fused(graph, outputs)
    # A node's level is the length of the longest path to it, so that nodes of one level are independent.
    levels = [0] * len(nodes)
    for number, (kind, a, b, c) in enumerate(nodes):
        if kind >= 0 and uses[number]:
            levels[number] = 1 + max(levels[a], levels[b], levels[c])
    table, level = np.array(nodes), np.array(levels)
    order = level.nonzero()[0]
    order = order[np.lexsort((table[order, 0], level[order]))]
    kinds = table[order, 0]
    starts = np.flatnonzero(np.diff(kinds, prepend=-1))

    constants = np.flatnonzero((table[:, 0] == CONSTANT) & (np.array(uses) > 0))
    first_slots = np.zeros(len(nodes), np.int64)
    first_slots[[*inputs, *constants]] = np.arange(len(inputs) + len(constants))
    slots, size, free = first_slots.tolist(), len(inputs) + len(constants), list[int]()
    for number in order.tolist():
        for operand in nodes[number][1:]:
            if levels[operand]:
                uses[operand] -= 1
                if not uses[operand]:
                    free.append(slots[operand])
        if free:
            slots[number] = free.pop()
        else:
            slots[number], size = size, size + 1
    slot = np.array(slots)
    return Tape(
        inputs=len(inputs),
        slots=size,
        constant_count=len(constants),
        constants=[graph.constants[number] for number in constants.tolist()],
        runs=len(starts),
        kinds=kinds[starts],
        starts=4 * np.append(starts, len(order)),
        code=slot[np.column_stack([order, table[order, 1:]])].ravel(),
        output_count=len(outputs),
        outputs=slot[list(outputs)],
        cost=len(order) + op.LIBRARY_COST * int((kinds >= op.EXP).sum()),
    )


def _fused(graph: Graph, outputs: Sequence[int]) -> tuple[list[Node], list[int]]:
    """The nodes and their uses, after each sum has taken in a product that nothing else needs.

    That saves a rounding, so it is not done where the last digit could decide a step otherwise than in the model.
    """
    nodes, uses = graph.nodes.copy(), graph.uses(outputs)
    steps = [number for number, node in enumerate(nodes) if node[0] in STEPS and node[3] != SEAM and uses[number]]
    deciding = graph.uses(steps) if steps else [0] * len(nodes)
    for number, (kind, a, b, _) in enumerate(nodes):
        if kind == op.ADD and uses[number] and not deciding[number]:
            for product, other in ((b, a), (a, b)):
                inner, first, second, addend = nodes[product]
                if uses[product] == 1 and addend == ZERO and inner in (op.MUL, op.MASKED):
                    nodes[number], uses[product] = (op.FUSED if inner == op.MUL else inner, first, second, other), 0
                    break
    return nodes, uses
