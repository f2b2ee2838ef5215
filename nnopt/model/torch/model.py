"""A torch function as a `Model`: called in pieces of bounded memory, with derivatives from its copy or by autograd."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nnopt.model.compiled.copy import Copy, Slopes
from nnopt.model.compiled.graph import Untraceable
from nnopt.model.interface import Calls, Compiled, Facts, Health, Reading, Request, Route
from nnopt.model.torch.autodiff import differentiate, row_by_row
from nnopt.model.torch.caller import Caller, CopyCaller
from nnopt.model.torch.compiling import Known, compile_copy, recall
from nnopt.problem.batches import columns, finite
from nnopt.problem.devices import PIECE
from nnopt.problem.verdict import in_question, terms_of, undecided

PRODUCTS = 8  # operations for each element that a model produces, beyond which most are in products of matrices


class TorchModel:
    calls, health, earlier_count = Calls(), Health(), 0

    def __init__(self, caller: Caller, facts: Facts, known: Known | None = None) -> None:
        """Without what a probe has made `known`, the model is recorded when its derivatives are first needed."""
        self.problem, self.device, self.space = caller.problem, caller.device, caller.space
        self.caller, self.facts, self._known, self._path = caller, facts, known, "calls"
        if known is None and (obstacle := caller.obstacle):
            self._known = Known(None, facts.limits, obstacle=obstacle)

    @property
    def route(self) -> Route:
        return Route(self._path, self._known.obstacle if self._known and len(self.space.free) else None)

    @property
    def needs_autograd(self) -> bool:
        return self._known is not None and self._known.copy is None

    @property
    def may_need_autograd(self) -> bool:
        return self._known is None or self._known.copy is None

    @property
    def program_limits(self) -> int:
        posed = self._from_copy(lambda copy: copy.pose(restating=True))
        return len(posed.structure.equality) if posed else self.facts.limits.count

    def evaluate(self, request: Request, terms: bool = False) -> Reading:
        _charge(request, passes=0)
        if terms and self.facts.derivatives and not self.copies_terms:
            return self.measured(request.x, request.parameters)
        return Reading(self.values(request.x, request.parameters))

    def expand(self, request: Request, weights: Tensor | None) -> list[Tensor]:
        _charge(request, passes=1 if weights is None else 2)
        x, parameters = request.x, request.parameters
        if weights is None and (slopes := self._from_copy(lambda copy: copy.slopes)):
            self._path = "compiled"
            return [self.values(x, parameters), self._dense(slopes, x, parameters)]
        self._path = "autograd"
        with torch.inference_mode(False):
            return self._expand(x, parameters, None if weights is None else weights.clone())

    def prepare(self, request: Request) -> None:
        if self._known is not None or not request.budget.ask(owner := request.owner_of_first).all():
            return
        request.budget.charge(owner, torch.ones_like(owner))
        x, parameters, limits = request.x[:, :1], request.parameters[:, :1], self.facts.limits
        with torch.inference_mode(False):
            inputs = self.caller.inputs(x.clone().requires_grad_(), parameters)
            with self.caller.recorder(inputs) as recorder:
                outputs = self.caller(inputs, limits.outputs)
            known, values = recall(self.caller, recorder, outputs), limits.stack(inputs | outputs).detach()
            compile_copy(known, self.caller, x, parameters, values, limits.typical)
        self._known = known

    def compiled(self, x: Tensor, parameters: Tensor, held: bool = False) -> Compiled | None:
        def pose(copy: Copy) -> Compiled:
            elements = self.caller.elements(x, parameters)
            return Compiled(copy, copy.posed(elements, held), elements)

        compiled = self._from_copy(pose)
        self._path = "compiled" if compiled else self._path
        return compiled

    def earlier(self, others: Tensor) -> None:
        return None

    def snapshot(self, if_faster: bool = False) -> TorchModel | None:
        copy, limits = self._known and self._known.copy, self.facts.limits
        if not copy or not copy.whole or (if_faster and copy.values.tape.cost > PRODUCTS * self.facts.footprint):
            return None
        facts = replace(self.facts, guarded=False)
        return TorchModel(CopyCaller(self.problem, copy, limits), facts, Known(None, limits, copy))

    def distrust(self) -> None:
        self._known = Known(
            None,
            self.facts.limits,
            obstacle="a model that disagreed with its copy, or changed while it was being solved",
        )

    def vouch(self, request: Request) -> None:
        """Every value has come from the function itself."""

    def _from_copy[T](self, part: Callable[[Copy], T]) -> T | None:
        if self._known and self._known.copy:
            try:
                return part(self._known.copy)
            except Untraceable as obstacle:
                self._known.give_up(str(obstacle))
        return None

    def _dense(self, slopes: Slopes, x: Tensor, parameters: Tensor) -> Tensor:
        """The Jacobian that `expand` gives."""
        limits, space = self.facts.limits, self.space
        jacobian = x.new_zeros(1 + limits.count, space.size, x.shape[1])
        jacobian.numpy()[slopes.rows, slopes.codes] = slopes.entries(self.caller.elements(x, parameters))
        return jacobian[: 1 + limits.nonlinear, slice(None) if len(space.free) == space.size else space.free]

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
            parts, _, terms = zip(*(self.measured(*part) for part in zip(x.split(size, 1), parameters.split(size, 1))))
            return Reading(torch.cat(parts, 1), terms=torch.cat(terms, 1))
        with torch.inference_mode(False), torch.enable_grad():
            leaf, strain = x[real].requires_grad_(), self.caller.strain(x)
            found = self.call(x.clone().index_copy(0, real, leaf), parameters, strain)
            return Reading(found.detach(), terms=self.followed_terms(found, x, leaf, strain))

    @property
    def copies_terms(self) -> bool:
        """Whether the copy gives all the terms, as it does unless a discrete variable has one."""
        limits = self.facts.limits
        return limits.ever_zero and not self.caller.strained and bool(self._from_copy(lambda copy: copy.zero_slopes))

    def terms(self, x: Tensor, parameters: Tensor, residuals: Tensor) -> Tensor | None:
        if not self.copies_terms or not (slopes := self._from_copy(lambda copy: copy.zero_slopes)):
            return None
        entries = torch.from_numpy(slopes.entries(self.caller.elements(x, parameters)))
        return slopes.terms(self.facts.limits, self.space, x, residuals, entries)

    def followed_terms(self, values: Tensor, x: Tensor, leaf: Tensor, strain: Tensor | None) -> Tensor:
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
        facts, limits, free = self.facts, self.facts.limits, self.space.free
        passes = min(len(free), 1 + limits.nonlinear) if weights is None or facts.separable else len(free)
        if x.shape[1] > (size := self._piece(passes)):
            parts = [
                self._expand(x[:, at], parameters[:, at], None if weights is None else weights[:, at])
                for at in (slice(first, first + size) for first in range(0, x.shape[1], size))
            ]
            return [torch.cat(pieces, -1) for pieces in zip(*parts)]
        with torch.enable_grad():
            leaf = x[free].requires_grad_()
            inputs = self.caller.inputs(x.clone().index_copy(0, free, leaf), parameters)
            with self._guard():
                outputs = self.caller(inputs, limits.outputs)
            # The Jacobian of linear outputs is already known.
            values = limits.stack(inputs | outputs | {name: outputs[name].detach() for name in limits.only_linear})
            functions = limits.nonlinear_functions(values)
            if weights is None:
                return [values.detach(), self.jacobian(functions, leaf)]
            jacobian, hessian = differentiate(functions, leaf, weights, facts.separable)
            assert hessian is not None
            return [values.detach(), jacobian, hessian]


def _charge(request: Request, passes: int) -> None:
    budget, owner = request.budget, request.owner
    if owner is None:
        budget.charge_each(request.x.shape[1] // budget.accounts, passes)
    else:
        budget.charge(owner, torch.ones_like(owner), passes)
