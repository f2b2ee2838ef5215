"""Records a model that is a plain formula, and compiles its derivatives.

The model is recorded anew in every call to `solve` or `predict`, and compiled programs are looked up by
the recording itself, so they cannot go stale. Values always come from the model; only derivatives come
from here. A model that uses anything else than the operations below is differentiated by autograd.
"""

import math
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nnopt.model.torch.guard import ESCAPES, function_name, tensors_in
from nnopt.model.torch.symbolic import SLOPES, ZERO, Graph, Program, Term, constant
from nnopt.problem.limits import Limits

# Beyond these, operations on whole vectors beat one operation per element.
MAX_VARIABLES = 24
MAX_OPERATIONS = 400

Formula = Term | list[Term]  # of a tensor (n,) or (n, k)


def _power(g: Graph, a: Term, b: Term) -> Term | None:
    if not b.node:
        return g.power(a, b.factor)
    # Through the logarithm, which only a base that is sure to be positive allows.
    return g.call("exp", g.scale(b, math.log(a.factor))) if not a.node and a.factor > 0 else None


def _maximum(g: Graph, a: Term, b: Term) -> Term:
    return g.call("where", g.call("gt", a, b), a, b)


def _minimum(g: Graph, a: Term, b: Term) -> Term:
    return g.call("where", g.call("gt", a, b), b, a)


def _call(name: str) -> Callable[..., Term]:
    return lambda g, *arguments: g.call(name, *arguments)


RULES: dict[str, Callable[..., Term | None]] = {
    **{name: _call(name) for name in [*SLOPES, "gt", "ge", "where"]},
    **dict.fromkeys(["add", "radd"], Graph.add),
    **dict.fromkeys(["mul", "rmul"], Graph.mul),
    **dict.fromkeys(["div", "truediv"], Graph.div),
    **dict.fromkeys(["rdiv", "rtruediv"], lambda g, a, b: g.div(b, a)),
    "sub": Graph.sub,
    "rsub": lambda g, a, b: g.sub(b, a),
    "neg": lambda g, a: g.scale(a, -1),
    "pow": _power,
    "rpow": lambda g, a, b: _power(g, b, a),
    "square": lambda g, a: g.mul(a, a),
    "reciprocal": lambda g, a: g.power(a, -1),
    "log10": lambda g, a: g.scale(g.call("log", a), 1 / math.log(10)),
    "maximum": _maximum,
    "minimum": _minimum,
    "relu": lambda g, a: _maximum(g, a, ZERO),
    "lt": lambda g, a, b: g.call("gt", b, a),
    "le": lambda g, a, b: g.call("ge", b, a),
}


class Recorder(TorchFunctionMode):
    """Follows the model's inputs through its operations. A result that it cannot follow has no formula."""

    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph()
        self.sound = True
        self._inputs = 0
        self._formulas: dict[int, Formula] = {}
        self._versions: list[tuple[Tensor, int]] = []  # which also keeps any id from being reused

    def watch(self, inputs: dict[str, Tensor]) -> None:
        """Declares the inputs, numbered as `input_elements` lists them."""
        for tensor in inputs.values():
            terms = [self.graph.input(self._inputs + i) for i in range(math.prod(tensor.shape[1:]))]
            self._inputs += len(terms)
            if tensor.ndim <= 2 and tensor.is_floating_point():
                self._bind(tensor, terms if tensor.ndim == 2 else terms[0])

    def _bind(self, tensor: Tensor, formula: Formula) -> None:
        self._formulas[id(tensor)] = formula
        self._versions.append((tensor, tensor._version))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = function_name(func)
        # A branch on values could make the formula hold for these rows only. In inference mode, writes go unseen.
        escapes = name in ESCAPES and any(id(tensor) in self._formulas for tensor in tensors_in(args))
        if name == "__bool__" or escapes or torch.is_inference_mode_enabled():
            self.sound = False
        elif self.sound and len(self.graph.nodes) < MAX_OPERATIONS + self._inputs:
            swapped = func is Tensor.where and len(args) == 3
            self._follow(name.strip("_"), (args[1], args[0], args[2]) if swapped else args, kwargs or {}, result)
        return result

    def _follow(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        first = self._formulas.get(id(args[0])) if args else None
        on_last_axis = [*args[1:], *kwargs.values()] in ([1], [-1]) if name in ("unbind", "stack") else False
        if name == "getitem" and isinstance(first, list) and isinstance(args[1], tuple) and len(args[1]) == 2:
            rows, element = args[1]
            if type(element) is int and (rows is ... or (isinstance(rows, slice) and rows == slice(None))):
                self._bind(result, first[element])
        elif name == "unbind" and on_last_axis and isinstance(first, list):
            for tensor, term in zip(result, first):
                self._bind(tensor, term)
        elif name == "stack" and on_last_axis and (terms := self._terms(args[0])):
            self._bind(result, terms)
        elif name == "clone" and first is not None:
            self._bind(result, first)
        elif name in RULES and not kwargs and id(result) not in self._formulas and isinstance(result, Tensor):
            terms = self._terms(args[:1], torch.bool) if name == "where" else []
            rest = self._terms(args[name == "where" :])
            if terms is not None and rest and (formula := RULES[name](self.graph, *terms, *rest)):
                self._bind(result, formula)

    def _terms(self, arguments: Any, dtype: torch.dtype = torch.float64) -> list[Term] | None:
        if any(tensor.dtype != dtype for tensor in tensors_in(arguments)):
            return None
        terms = [constant(a) if isinstance(a, int | float) else self._formulas.get(id(a)) for a in arguments]
        scalars = [term for term in terms if isinstance(term, Term)]
        return scalars if len(scalars) == len(terms) else None

    def compile(self, named: dict[str, Tensor], limits: Limits, free: tuple[int, ...]) -> "Compiled | None":
        """Derivatives with respect to the inputs at `free`, if every function has a formula."""
        terms: dict[int, Term] = {}
        for name, rows in limits.rows.items():
            formula = self._formulas.get(id(named[name]), [])
            terms |= zip(rows, formula if isinstance(formula, list) else [formula])
        sides = limits.sides[: limits.nonlinear]
        needed = {limits.objective_row, *(s.value for s in sides), *(s.end for s in sides)} - {None}
        rewritten = any(tensor._version != version for tensor, version in self._versions)
        if not self.sound or rewritten or not needed <= terms.keys():
            return None
        graph = self.graph
        functions = [graph.scale(terms[limits.objective_row], limits.problem.sign)]
        for side in sides:
            end = ZERO if side.end is None else terms[side.end]
            functions.append(graph.scale(graph.sub(terms[side.value], end), side.sign))
        device = limits.signs.device
        return _compile(tuple(graph.nodes), tuple(functions), free, self._inputs, device)


class Compiled:
    """Programs that take the input elements, then (for the Hessian) one weight for each function."""

    def __init__(
        self,
        nodes: tuple[Any, ...],
        functions: tuple[Term, ...],
        free: tuple[int, ...],
        inputs: int,
        device: torch.device,
    ) -> None:
        self.graph, self.free, self.inputs, self.device = Graph(nodes), free, inputs, device
        self.jacobian = [[self.graph.slope(function, i) for i in free] for function in functions]

    @cached_property
    def first_order(self) -> Program:
        return Program(self.graph, [term for row in self.jacobian for term in row], self.device)

    @cached_property
    def second_order(self) -> Program:
        """The Jacobian's entries, then those of the weighted sum of the Hessians."""
        graph, size = self.graph, len(self.free)
        hessian = [ZERO] * size**2
        for function, row in enumerate(self.jacobian):
            weight = graph.input(self.inputs + function)
            for i in range(size):
                for j in range(i + 1):
                    entry = graph.add(hessian[i * size + j], graph.mul(weight, graph.slope(row[i], self.free[j])))
                    hessian[i * size + j] = hessian[j * size + i] = entry
        return Program(graph, [term for row in self.jacobian for term in row] + hessian, self.device)


_compile = lru_cache(maxsize=32)(Compiled)


def input_elements(inputs: dict[str, Tensor]) -> list[Tensor]:
    """Every scalar in the inputs, each (n,)."""
    return [e for value in inputs.values() for e in (value.flatten(1).unbind(1) if value.ndim > 1 else [value])]
