"""A compiled model's formulas as CasADi expressions, so that a peer gets the very same problem."""

import casadi
import numpy as np
import torch

from nnopt.model.compiled.graph import CONSTANT, INPUT
from nnopt.model.compiled.lowering import lower
from nnopt.model.torch.caller import Caller
from nnopt.native import tape as op

OPERATIONS = {
    **{
        getattr(op, name.upper()): getattr(casadi, name)
        for name in ["sqrt", "exp", "log", "sin", "cos", "tan", "tanh", "cosh", "floor"]
    },
    op.ADD: casadi.plus,
    op.MUL: casadi.times,
    op.DIV: casadi.rdivide,
    op.POW: casadi.power,
    op.ABS: casadi.fabs,
    op.MAX: casadi.fmax,
    op.MIN: casadi.fmin,
    op.GT: casadi.gt,
    op.GE: casadi.ge,
    op.ATAN2: casadi.atan2,
    op.WHERE: casadi.if_else,
}
OPERANDS = {op.WHERE: 3} | dict.fromkeys([op.ADD, op.MUL, op.DIV, op.POW, op.MAX, op.MIN, op.GT, op.GE, op.ATAN2], 2)


def expressions(problem):
    """The variables, the parameters, the objective to minimize, and the limits with their lower and upper ends."""
    caller = Caller(problem, torch.device("cpu"))
    nominal = caller.space.nominal, caller.parameter_space.nominal
    with caller.recorder(inputs := caller.inputs(*nominal)) as recorder:
        outputs = caller(inputs, None)
    graph, named = lower(recorder.recording(outputs), caller.inputs(*nominal), 10**7)
    x, p = casadi.SX.sym("x", caller.space.size), casadi.SX.sym("p", caller.parameter_space.size)
    elements, nodes = [*casadi.vertsplit(x), *casadi.vertsplit(p)], []
    for number, (kind, *operands) in enumerate(graph.nodes):
        if kind in (INPUT, CONSTANT):
            nodes.append(elements[operands[0]] if kind == INPUT else casadi.SX(graph.constants[number]))
        else:
            nodes.append(OPERATIONS[kind](*(nodes[operand] for operand in operands[: OPERANDS.get(kind, 1)])))
    values = {name: casadi.vertcat(*(nodes[node] for node in own)) for name, own in named.items()}
    limits, low, high = [casadi.SX(0, 1)], [], []
    for name, (below, above) in problem.limits.items():
        size, sides = values[name].numel(), [(values[name], below, above)]
        if isinstance(below, str) and isinstance(above, str) and below == above:
            sides = [(values[name] - values[below], 0, 0)]
        elif isinstance(below, str) or isinstance(above, str):
            ends = [(values[end] if isinstance(end, str) else end) for end in (below, above)]
            sides = [
                (values[name] - end, *range_) for end, range_ in zip(ends, [(0, None), (None, 0)]) if end is not None
            ]
        for limit, least, most in sides:
            limits.append(limit)
            low += np.broadcast_to(np.ravel(-np.inf if least is None else least), size).tolist()
            high += np.broadcast_to(np.ravel(np.inf if most is None else most), size).tolist()
    objective = problem.sign * values[problem.objective or "objective"]
    return x, p, objective, casadi.vertcat(*limits), np.array(low), np.array(high)
