"""Scalar expressions as a graph, in which equal expressions are one node. A node is its number."""

import math
from collections.abc import Iterable, Sequence

from nnopt.native import tape as op

INPUT, CONSTANT = -1, -2
UNKNOWN = -1  # in place of a node
ZERO, ONE = 0, 1
STEPS = {op.GT, op.GE, op.EQ, op.FLOOR, op.ROUND}
SEAM = ONE  # as the third operand of a comparison: the function that it serves is smooth there
LONGEST_PRODUCT = 16  # whole powers up to this are multiplied out

# An operation and its operands, with ZERO for those that it lacks. An input has its position instead.
Node = tuple[int, int, int, int]


class Untraceable(Exception):
    """The model has no compiled copy. The message names the cause."""


def _is_binary(number: float) -> bool:
    """Whether it is a power of 2, by which products are exact."""
    return abs(math.frexp(number)[0]) == 0.5


class Graph:
    """Operands come before the nodes that use them."""

    def __init__(self, limit: int, nodes: Iterable[Node] = (), constants: Iterable[tuple[int, float]] = ()) -> None:
        """It refuses to grow beyond `limit` nodes.

        A new one is `exact`: it rounds as the model does, since the last digit can decide a comparison.
        """
        self.limit, self.nodes, self.constants = limit, list(nodes), dict(constants)
        self.exact = not self.nodes
        self._numbers = {self.constants.get(number, node): number for number, node in enumerate(self.nodes)}
        self.constant(0.0), self.constant(1.0)

    def reserve(self, count: int) -> None:
        if len(self.nodes) + count > self.limit:
            raise Untraceable("too many operations")

    def node(self, kind: int, a: int, b: int = ZERO, c: int = ZERO) -> int:
        """As it is, with nothing simplified."""
        node = kind, a, b, c
        number = self._numbers.setdefault(node, len(self.nodes))
        if number == len(self.nodes):
            self.nodes.append(node)
        return number

    def input(self, position: int) -> int:
        return self.node(INPUT, position)

    def constant(self, value: float) -> int:
        value = float(value) if value == value else math.nan
        number = self._numbers.setdefault(value, len(self.nodes))
        if number == len(self.nodes):
            self.nodes.append((CONSTANT, ZERO, ZERO, ZERO))
            self.constants[number] = value
        return number

    def add(self, a: int, b: int) -> int:
        if a > b:
            a, b = b, a
        if a == ZERO:
            return b
        if a in self.constants and b in self.constants:
            return self.constant(self.constants[a] + self.constants[b])
        return self.node(op.ADD, a, b)

    def mul(self, a: int, b: int) -> int:
        """A constant factor comes first."""
        constants = self.constants
        if b in constants:
            a, b = b, a
        elif a not in constants:
            return self.node(op.MUL, a, b) if a < b else self.node(op.MUL, b, a)
        if a == ZERO or b == ONE:
            return a
        if a == ONE or b == ZERO:
            return b
        if b in constants:
            return self.constant(constants[a] * constants[b])
        kind, factor, rest, _ = self.nodes[b]
        if kind == op.MUL and factor in constants and 1e-100 < abs(both := constants[a] * constants[factor]) < 1e100:
            rounds_alike = not self.exact or _is_binary(constants[a]) or _is_binary(constants[factor])
            if rounds_alike:
                return self.mul(self.constant(both), rest)
        return self.node(op.MUL, a, b)

    def masked(self, a: int, b: int) -> int:
        """A product in which 0 times anything is 0."""
        if a in self.constants or b in self.constants:
            return self.mul(a, b)
        return self.node(op.MASKED, min(a, b), max(a, b))

    def scale(self, a: int, factor: float) -> int:
        return self.mul(self.constant(factor), a)

    def shift(self, a: int, amount: float) -> int:
        return self.add(self.constant(amount), a)

    def neg(self, a: int) -> int:
        return self.scale(a, -1)

    def sub(self, a: int, b: int) -> int:
        return self.add(a, self.neg(b))

    def div(self, a: int, b: int) -> int:
        divisor = self.constants.get(b, 0)
        if 1e-100 < abs(divisor) < 1e100 and (not self.exact or _is_binary(divisor)):
            return self.scale(a, 1 / self.constants[b])
        return self.node(op.DIV, a, b)

    def power(self, a: int, b: int) -> int:
        exponent = self.constants.get(b, math.nan)
        if exponent == 0.5:
            return self.node(op.SQRT, a)
        if not (abs(exponent) <= LONGEST_PRODUCT and exponent.is_integer()):
            return self.node(op.POW, a, b)
        if exponent < 0:
            return self.div(ONE, self.raised(a, -exponent))
        if exponent < 2:
            return a if exponent else ONE
        half = self.raised(a, exponent // 2)
        return self.mul(self.mul(half, half), a if exponent % 2 else ONE)

    def raised(self, a: int, exponent: float) -> int:
        return self.power(a, self.constant(exponent))

    def where(self, condition: int, yes: int, no: int) -> int:
        if condition in self.constants:
            return no if condition == ZERO else yes
        return yes if yes == no else self.node(op.WHERE, condition, yes, no)

    def sum(self, terms: Iterable[int]) -> int:
        total = ZERO
        for term in terms:
            total = self.add(total, term)
        return total

    def uses(self, outputs: Sequence[int]) -> list[int]:
        """For each node, how often the outputs need it: 0 if it is of no use to them."""
        uses, nodes = [0] * len(self.nodes), self.nodes
        for output in outputs:
            uses[output] += 1
        for number in range(len(nodes) - 1, -1, -1):
            if uses[number]:
                kind, a, b, c = nodes[number]
                if kind >= 0:
                    uses[a] += 1
                    uses[b] += 1
                    uses[c] += 1
        return uses

    def depending_on(self, variables: Sequence[int], among: Sequence[int]) -> set[int]:
        """The variables, and those of some nodes, in their order, that change with them."""
        moving = set(variables)
        for v in among:
            if self.nodes[v][0] >= 0 and not moving.isdisjoint(self.nodes[v][1:]):
                moving.add(v)
        return moving
