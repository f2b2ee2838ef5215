"""A torch function as a `Model`: called in pieces of bounded memory, with derivatives if asked."""

import math
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnopt.model.interface import Calls, Facts, Health, Reading, Request
from nnopt.model.torch.autodiff import differentiate, row_by_row
from nnopt.model.torch.caller import Caller
from nnopt.model.torch.tracing import MAX_VARIABLES, Compiled, Recorder, input_elements
from nnopt.problem.batches import columns, finite
from nnopt.problem.devices import PIECE
from nnopt.problem.limits import Limits, Shapes
from nnopt.problem.verdict import in_question, terms_of, undecided


class Formula:
    """The model's derivatives as a flat program, if one recording of it yields them. That is tried once in a run."""

    def __init__(self, caller: Caller) -> None:
        self.compiled: Compiled | None = None
        self._caller, self._tried = caller, len(caller.space.free) > MAX_VARIABLES

    def record(self, inputs: dict[str, Tensor], shapes: Shapes | None) -> tuple[Recorder | None, dict[str, Tensor]]:
        """Calls the model, following its operations if that is yet to be tried."""
        if self._tried:
            return None, self._caller(inputs, shapes)
        recorder = Recorder()
        recorder.watch(inputs)
        with recorder:
            return recorder, self._caller(inputs, shapes)

    def compile(self, recorder: Recorder | None, named: dict[str, Tensor], limits: Limits) -> None:
        if recorder is None:
            return
        space = self._caller.space
        # A Choice of rows gives the model more numbers than it has codes.
        codes = [
            code
            for name, rows in space.slices.items()
            for code in np.resize(range(rows.start, rows.stop), math.prod(named[name].shape[1:])).tolist()
        ]
        free = tuple(codes.index(code) for code in space.free.tolist())
        self.compiled, self._tried = recorder.compile(named, limits, free), True


class TorchModel:
    calls, health = Calls(), Health()

    def __init__(self, caller: Caller, facts: Facts, formula: Formula | None = None) -> None:
        self.problem, self.device, self.space = caller.problem, caller.device, caller.space
        self.caller, self.facts, self.formula = caller, facts, formula or Formula(caller)

    @property
    def needs_autograd(self) -> bool:
        return self.formula.compiled is None

    def evaluate(self, request: Request, terms: bool = False) -> Reading:
        _charge(request, passes=0)
        if terms and self.facts.derivatives:
            return self.measured(request.x, request.parameters)
        return Reading(self.values(request.x, request.parameters))

    def expand(self, request: Request, weights: Tensor | None) -> list[Tensor]:
        _charge(request, passes=1 if weights is None else 2)
        return self._expand(request.x, request.parameters, weights)

    def vouch(self, request: Request) -> None:
        """Every value has come from the function itself."""

    def values(self, x: Tensor, parameters: Tensor) -> Tensor:
        if x.shape[1] > (size := self._piece()):
            return torch.cat([self.values(*part) for part in zip(x.split(size, 1), parameters.split(size, 1))], 1)
        return self.call(x, parameters)

    def call(self, x: Tensor, parameters: Tensor, strain: Tensor | None = None) -> Tensor:
        """`values` in one piece."""
        inputs, limits = self.caller.inputs(x, parameters, strain), self.facts.limits
        with self._guard():
            outputs = self.caller(inputs, limits.outputs)
        return limits.stack(inputs | outputs)

    def measured(self, x: Tensor, parameters: Tensor) -> Reading:
        """`values`, and from the same call the terms that a verdict on limits near zero needs."""
        real = self.space.real
        if x.shape[1] > (size := self._piece(max(1, min(len(real), self.facts.limits.count)))):
            values, _, terms = zip(*(self.measured(*part) for part in zip(x.split(size, 1), parameters.split(size, 1))))
            return Reading(torch.cat(values, 1), terms=torch.cat(terms, 1))
        with torch.inference_mode(False), torch.enable_grad():
            leaf, strain = x[real].requires_grad_(), self.caller.strain(x)
            found = self.call(x.clone().index_copy(0, real, leaf), parameters, strain)
            return Reading(found.detach(), terms=self.terms(found, x, leaf, strain))

    def terms(self, values: Tensor, x: Tensor, leaf: Tensor, strain: Tensor | None) -> Tensor:
        """Of `values` that autograd has followed from `leaf`, the real variables of `x`. Only what can decide."""
        limits = self.facts.limits
        found = limits.judge(values.detach())
        at = in_question(limits, found).nonzero()[:, 0]
        rows = undecided(limits, columns(found, at)).any(1).nonzero()[:, 0] if len(at) else at
        if not len(rows) or not self.facts.derivatives:
            return x.new_zeros(limits.count, x.shape[1])
        residuals, jacobian = limits.measure(values)[0][rows], x.new_zeros(limits.count, *leaf.shape)
        if len(leaf):
            jacobian[rows] = self.jacobian(residuals, leaf)
        terms = terms_of(limits, self.space, found.residuals, jacobian, x, self.space.real)
        if strain is not None:
            with suppress(RuntimeError):  # such as n // 2, which has no derivative
                terms[rows] += finite(row_by_row(residuals, strain)).abs().sum(1)
        return terms

    def jacobian(self, functions: Tensor, leaf: Tensor) -> Tensor:
        return differentiate(functions, leaf)[0] if self.facts.derivatives == 2 else row_by_row(functions, leaf)

    def _guard(self) -> AbstractContextManager[Any]:
        return self.caller.guard() if self.facts.guarded else nullcontext()

    def _piece(self, passes: int = 1) -> int:
        """How many designs one call may take."""
        return max(1, PIECE[self.device.type] // (self.facts.footprint * passes))

    def _expand(self, x: Tensor, parameters: Tensor, weights: Tensor | None) -> list[Tensor]:
        facts, limits, free, formula = self.facts, self.facts.limits, self.space.free, self.formula
        passes = min(len(free), 1 + limits.nonlinear) if weights is None or facts.separable else len(free)
        if x.shape[1] > (size := self._piece(1 if formula.compiled else passes)):
            parts = [
                self._expand(x[:, at], parameters[:, at], None if weights is None else weights[:, at])
                for at in (slice(first, first + size) for first in range(0, x.shape[1], size))
            ]
            return [torch.cat(pieces, -1) for pieces in zip(*parts)]
        with torch.set_grad_enabled(not formula.compiled):
            leaf = x if formula.compiled else x[free].requires_grad_()
            inputs = self.caller.inputs(x if formula.compiled else x.index_copy(0, free, leaf), parameters)
            with self._guard():
                recorder, outputs = formula.record(inputs, limits.outputs)
            formula.compile(recorder, inputs | outputs, limits)
            # The Jacobian of linear outputs is already known.
            values = limits.stack(inputs | outputs | {name: outputs[name].detach() for name in limits.only_linear})
            if not formula.compiled:
                functions = limits.nonlinear_functions(values)
                if weights is None:
                    return [values.detach(), self.jacobian(functions, leaf)]
                jacobian, hessian = differentiate(functions, leaf, weights, facts.separable)
                assert hessian is not None
                return [values.detach(), jacobian, hessian]
        elements, shape = input_elements(inputs), (-1, len(free), x.shape[1])
        if weights is None:
            return [values.detach(), formula.compiled.first_order(elements).view(shape)]
        both = formula.compiled.second_order([*elements, *weights]).view(shape)
        return [values.detach(), both[: len(weights)], both[len(weights) :]]


def _charge(request: Request, passes: int) -> None:
    budget, owner = request.budget, request.owner
    if owner is None:
        budget.charge_each(request.x.shape[1] // budget.accounts, passes)
    else:
        budget.charge(owner, torch.ones_like(owner), passes)
