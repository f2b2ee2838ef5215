"""Scalar expressions, their exact derivatives, and a flat program that evaluates them on batches.

On a formula of a few variables, autograd spends its time dispatching thousands of small operations,
most of which multiply by a constant, add zero or repeat one another. Here those never come to exist.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

ONE = 0  # the node that holds the constant 1


class Term(NamedTuple):
    """factor × node. Keeping the factor apart makes multiplying by a constant free."""

    factor: float
    node: int


def constant(value: float) -> Term:
    return Term(float(value), ONE)


ZERO = constant(0)

# The derivative of each function of one argument, from the graph, the argument and the value.
SLOPES: dict[str, Callable[["Graph", Term, Term], Term]] = {
    "exp": lambda g, a, y: y,
    "log": lambda g, a, y: g.power(a, -1),
    "sin": lambda g, a, y: g.call("cos", a),
    "cos": lambda g, a, y: g.scale(g.call("sin", a), -1),
    "tan": lambda g, a, y: g.add(constant(1), g.mul(y, y)),
    "atan": lambda g, a, y: g.power(g.add(constant(1), g.mul(a, a)), -1),
    "sinh": lambda g, a, y: g.call("cosh", a),
    "cosh": lambda g, a, y: g.call("sinh", a),
    "tanh": lambda g, a, y: g.sub(constant(1), g.mul(y, y)),
    "sigmoid": lambda g, a, y: g.sub(y, g.mul(y, y)),
    "sqrt": lambda g, a, y: g.scale(g.power(y, -1), 0.5),
    "abs": lambda g, a, y: g.call("sign", a),
    "sign": lambda g, a, y: ZERO,
}


class Graph:
    """Expressions with equal subexpressions shared. A node is (operation, setting, *argument nodes)."""

    def __init__(self, nodes: Sequence[tuple[Any, ...]] = (("one", None),)) -> None:
        self.nodes = list(nodes)
        self._positions = {node: position for position, node in enumerate(nodes)}
        self._slopes: dict[tuple[int, int], Term] = {}

    def _node(self, *node: Any) -> int:
        if node not in self._positions:
            self._positions[node] = len(self.nodes)
            self.nodes.append(node)
        return self._positions[node]

    def _plain(self, a: Term) -> int:
        return a.node if a.factor == 1 else self._node("scale", a.factor, a.node)

    def input(self, position: int) -> Term:
        return Term(1.0, self._node("input", position))

    def scale(self, a: Term, factor: float) -> Term:
        return Term(a.factor * factor, a.node) if a.factor * factor else ZERO

    def add(self, a: Term, b: Term) -> Term:
        if not a.factor or not b.factor:
            return a if a.factor else b
        if a.node == b.node:
            return self.scale(Term(1.0, a.node), a.factor + b.factor)
        a, b = (a, b) if a.node < b.node else (b, a)
        return Term(a.factor, self._node("add", b.factor / a.factor, a.node, b.node))

    def sub(self, a: Term, b: Term) -> Term:
        return self.add(a, self.scale(b, -1))

    def mul(self, a: Term, b: Term) -> Term:
        if ONE in (a.node, b.node):
            return self.scale(Term(a.factor, a.node + b.node), b.factor)
        return Term(a.factor * b.factor, self._node("mul", None, *sorted((a.node, b.node))))

    def div(self, a: Term, b: Term) -> Term:
        return self.mul(a, self.power(b, -1))

    def power(self, a: Term, exponent: float) -> Term:
        if exponent == -1 and a.factor:
            return Term(1 / a.factor, a.node and self._node("pow", -1, a.node))
        if exponent in (0, 1):
            return a if exponent else constant(1)
        if exponent % 1 or abs(exponent) > 8 or not a.factor:
            return Term(1.0, self._node("pow", exponent, self._plain(a)))
        if exponent < 0:
            return self.power(self.power(a, -1), -exponent)
        # Products are far faster than `pow`, and their parts are shared with the derivatives.
        return self.mul(self.power(a, exponent // 2), self.power(a, exponent - exponent // 2))

    def call(self, function: str, *arguments: Term) -> Term:
        if function == "where" and arguments[1] == arguments[2]:
            return arguments[1]
        return Term(1.0, self._node(function, None, *map(self._plain, arguments)))

    def slope(self, a: Term, variable: int) -> Term:
        """The derivative with respect to the input at position `variable`."""
        # Arguments first, without recursion, since a formula can be deeper than Python's stack.
        waiting = [a.node]
        while waiting:
            if (waiting[-1], variable) in self._slopes:
                waiting.pop()
            elif missing := [node for node in self.nodes[waiting[-1]][2:] if (node, variable) not in self._slopes]:
                waiting += missing
            else:
                self._slopes[waiting[-1], variable] = self._differentiate(waiting[-1], variable)
        return self.scale(self._slopes[a.node, variable], a.factor)

    def _differentiate(self, node: int, variable: int) -> Term:
        operation, setting, *nodes = self.nodes[node]
        if operation in ("one", "input", "gt", "ge"):
            return constant(operation == "input" and setting == variable)
        arguments = [Term(1.0, argument) for argument in nodes]
        slopes = [self._slopes[argument, variable] for argument in nodes]
        if not any(slope.factor for slope in slopes):
            return ZERO
        match operation:
            case "scale":
                return self.scale(slopes[0], setting)
            case "add":
                return self.add(slopes[0], self.scale(slopes[1], setting))
            case "mul":
                return self.add(self.mul(slopes[0], arguments[1]), self.mul(arguments[0], slopes[1]))
            case "pow":
                return self.mul(self.scale(self.power(arguments[0], setting - 1), setting), slopes[0])
            case "where":
                return self.call("where", arguments[0], *slopes[1:])
        return self.mul(SLOPES[operation](self, arguments[0], Term(1.0, node)), slopes[0])


class Program:
    """Evaluates `terms` on a batch: inputs (I, n) → (len(terms), n)."""

    def __init__(self, graph: Graph, terms: Sequence[Term], device: torch.device) -> None:
        self.factors = torch.tensor([[term.factor] for term in terms], dtype=torch.float64, device=device)
        self.results = [term.node for term in terms]
        uses = Counter(self.results)
        for node in reversed(range(len(graph.nodes))):
            if uses[node]:
                uses.update(graph.nodes[node][2:])
        self.inputs: list[tuple[int, int]] = []
        steps: dict[int, tuple[Any, list[int]]] = {}
        for node in sorted(+uses):
            operation, setting, *arguments = graph.nodes[node]
            if operation == "input":
                self.inputs.append((node, setting))
            elif operation == "add" and uses[arguments[1]] == 1 and graph.nodes[arguments[1]][0] == "mul":
                steps[node] = (
                    partial(torch.addcmul, value=setting),
                    [arguments[0], *steps.pop(arguments[1])[1]],
                )
            elif operation != "one":
                steps[node] = _kernel(operation, setting), arguments
        # Dropping each value after its last use keeps the working set in the cache.
        last = {argument: node for node, (_, arguments) in steps.items() for argument in arguments}
        for node in self.results:
            last[node] = -1
        self.steps = [
            (node, kernel, arguments, [argument for argument in arguments if last[argument] == node])
            for node, (kernel, arguments) in steps.items()
        ]
        self.size = len(graph.nodes)

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        slots: list[Any] = [None] * self.size
        slots[ONE] = torch.ones_like(inputs[0], dtype=torch.float64)
        for node, position in self.inputs:
            slots[node] = inputs[position]
        read = slots.__getitem__
        for node, kernel, arguments, finished in self.steps:
            slots[node] = kernel(*map(read, arguments))
            for argument in finished:
                slots[argument] = None
        return torch.stack([slots[node] for node in self.results]).mul_(self.factors)


def _kernel(operation: str, setting: Any) -> Any:
    match operation:
        case "add":
            return torch.add if setting == 1 else partial(torch.add, alpha=setting)
        case "scale":
            return partial(torch.mul, other=setting)
        case "pow":
            return torch.reciprocal if setting == -1 else partial(torch.pow, exponent=setting)
    return getattr(torch, operation)
