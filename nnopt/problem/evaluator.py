"""Calls a problem's model on matrices of codes, in pieces of bounded memory, with derivatives if asked."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnopt.problem.autodiff import differentiate, row_by_row
from nnopt.problem.batches import columns
from nnopt.problem.definition import Problem
from nnopt.problem.guard import USE_SIMULATOR, Guard
from nnopt.problem.limits import Limits, Shapes
from nnopt.problem.simulation import Simulation
from nnopt.problem.simulator import Simulator
from nnopt.problem.tracing import MAX_VARIABLES, Compiled, Recorder, input_elements
from nnopt.problem.verdict import in_question, terms_of, undecided

# The most tensor elements that one call to the model may produce.
PIECE = {"cpu": 2**24, "cuda": 2**29}


@dataclass
class Traits:
    """What probing found out about a model."""

    limits: Limits
    order: int = 0  # of the exact derivatives that it has: 0, 1 or 2
    guarded: bool = False
    footprint: int = 1  # tensor elements that it produces for one design
    separable: bool = False  # its Hessians are diagonal
    may_cut: bool = False  # it may cut its gradient, and the budget left no calls to check
    hopeless: bool = False  # a simulator that gave nothing but NaN
    slopes: Tensor | None = None  # (linear rows, F), the constant part of the Jacobian


class Evaluator:
    """Lives for one call to `solve`, `train` or `predict`; `close` ends any workers."""

    traits: Traits

    def __init__(self, problem: Problem, device: torch.device) -> None:
        self.problem, self.device = problem, device
        self.space, self.parameter_space = problem.spaces(device)
        model = problem.model
        self.simulation = Simulation(problem, model) if isinstance(model, Simulator) else None
        self.replications = model.replications if isinstance(model, Simulator) else 1
        self.compiled: Compiled | None = None
        self.recorded = len(self.space.free) > MAX_VARIABLES
        self.extremes: Tensor | None = None  # (P, 2), the least and the greatest parameters that are to come

    def expect(self, parameters: Tensor) -> None:
        """Says which parameter sets (P, n) are to come, so that probing can cover their range."""
        if len(parameters) and parameters.shape[1] > 1:
            self.extremes = torch.stack(parameters.aminmax(dim=1), 1)

    def adopt(self, traits: Traits) -> None:
        """Takes a predictor's knowledge of the model, in place of probing it."""
        self.traits = traits
        if self.simulation:
            self.simulation.shapes = traits.limits.outputs

    @property
    def down(self) -> bool:
        """Whether a simulator has stopped working, so that the run must stop too."""
        return self.simulation is not None and self.simulation.outage is not None

    def close(self) -> None:
        if self.simulation:
            self.simulation.close()

    def inputs(self, x: Tensor, parameters: Tensor, strain: Tensor | None = None) -> dict[str, Tensor]:
        """Copies, since a model may write to its arguments."""
        inputs = self.space.decode(x.clone()) | self.parameter_space.decode(parameters.clone())
        if strain is not None:
            for name in self._strained:
                value, rows = inputs[name], strain[self.space.slices[name]].T
                inputs[name] = (value.reshape(*rows.shape, -1) * (1 + rows[..., None])).view_as(value)
        return inputs

    def strain(self, x: Tensor) -> Tensor | None:
        """Zeros like `x`, if a limit of 0 may need them: the derivative by each is a discrete variable's term."""
        return torch.zeros_like(x, requires_grad=True) if self._strained else None

    @cached_property
    def _strained(self) -> list[str]:
        ends = [end for pair in self.problem.limits.values() for end in pair if isinstance(end, np.ndarray)]
        return self.space.numbered if any((end == 0).any() for end in ends) else []

    def call(self, inputs: dict[str, Tensor], shapes: Shapes | None) -> dict[str, Tensor]:
        """The torch model's outputs, checked against the `shapes` that it gave before."""
        problem, rows = self.problem, next(iter(inputs.values())).shape[0]
        assert callable(problem.model)
        # What a limit names must stay as it is, whatever the model writes to its arguments.
        spared = problem.judged_arguments
        result = problem.model(**{n: inputs[n].clone() if n in spared else inputs[n] for n in problem.arguments})
        outputs = dict(result) if isinstance(result, Mapping) else {problem.objective or "objective": result}
        if shapes is not None and outputs.keys() != shapes.keys():
            raise ValueError(f"the model's outputs must stay {list(shapes)}, got {list(outputs)}")
        for name, value in outputs.items():
            if shapes is None or not isinstance(value, Tensor) or value.shape != (rows, *shapes[name]):
                outputs[name] = _checked(name, value, rows, shapes and shapes[name])
        return outputs

    def named(
        self, x: Tensor, parameters: Tensor, strain: Tensor | None = None
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        inputs = self.inputs(x, parameters, strain)
        with self._guard():
            return inputs, self.call(inputs, self.traits.limits.outputs)

    def _guard(self) -> AbstractContextManager[Any]:
        return Guard(self.device) if self.traits.guarded else nullcontext()

    def piece(self, passes: int = 1) -> int:
        """How many designs one call may take."""
        return max(1, PIECE[self.device.type] // (self.traits.footprint * passes))

    def values(self, x: Tensor, parameters: Tensor) -> Tensor:
        if x.shape[1] > (size := self.piece()):
            return torch.cat([self.values(*part) for part in zip(x.split(size, 1), parameters.split(size, 1))], 1)
        inputs, outputs = self.named(x, parameters)
        return self.traits.limits.stack(inputs | outputs)

    def measured(self, x: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """`values`, and from the same call the terms (M, n) that a verdict on limits near zero needs."""
        real = self.space.real
        if x.shape[1] > (size := self.piece(max(1, min(len(real), self.traits.limits.count)))):
            values, terms = zip(*(self.measured(*part) for part in zip(x.split(size, 1), parameters.split(size, 1))))
            return torch.cat(values, 1), torch.cat(terms, 1)
        with torch.inference_mode(False), torch.enable_grad():
            leaf, strain = x[real].requires_grad_(), self.strain(x)
            inputs, outputs = self.named(x.clone().index_copy(0, real, leaf), parameters, strain)
            found = self.traits.limits.stack(inputs | outputs)
            return found.detach(), self.terms(found, x, leaf, strain)

    def terms(self, values: Tensor, x: Tensor, leaf: Tensor, strain: Tensor | None) -> Tensor:
        """Of `values` that autograd has followed from `leaf`, the real variables of `x`. Only what can decide."""
        limits = self.traits.limits
        found = limits.judge(values.detach())
        at = in_question(limits, found).nonzero()[:, 0]
        rows = undecided(limits, columns(found, at)).any(1).nonzero()[:, 0] if len(at) else at
        if not len(rows) or not self.traits.order:
            return x.new_zeros(limits.count, x.shape[1])
        residuals, jacobian = limits.measure(values)[0][rows], x.new_zeros(limits.count, *leaf.shape)
        if len(leaf):
            jacobian[rows] = self.jacobian(residuals, leaf)
        terms = terms_of(limits, self.space, found.residuals, jacobian, x, self.space.real)
        if strain is not None:
            with suppress(RuntimeError):  # such as n // 2, which has no derivative
                terms[rows] += row_by_row(residuals, strain).nan_to_num(0, 0, 0).abs().sum(1)
        return terms

    def jacobian(self, functions: Tensor, leaf: Tensor) -> Tensor:
        return differentiate(functions, leaf)[0] if self.traits.order == 2 else row_by_row(functions, leaf)

    def with_linear(self, jacobian: Tensor) -> Tensor:
        """A Jacobian from `expand`, with the constant rows of the linear limits below it."""
        slopes = self.traits.slopes
        return (
            jacobian if slopes is None else torch.cat([jacobian, slopes[..., None].expand(-1, -1, jacobian.shape[2])])
        )

    def record(self, inputs: dict[str, Tensor], shapes: Shapes | None) -> tuple[Recorder, dict[str, Tensor]]:
        """Calls the model, following its formula if that is yet to be tried."""
        recorder = Recorder()
        if self.recorded:
            return recorder, self.call(inputs, shapes)
        recorder.watch(inputs)
        with recorder:
            return recorder, self.call(inputs, shapes)

    def compile(self, recorder: Recorder, named: dict[str, Tensor]) -> None:
        if not self.recorded:
            # A Choice of rows gives the model more numbers than it has codes.
            codes = [
                code
                for name, rows in self.space.slices.items()
                for code in np.resize(range(rows.start, rows.stop), math.prod(named[name].shape[1:])).tolist()
            ]
            free = tuple(codes.index(code) for code in self.space.free.tolist())
            self.compiled, self.recorded = recorder.compile(named, self.traits.limits, free), True

    def expand(self, x: Tensor, parameters: Tensor, weights: Tensor | None) -> list[Tensor]:
        """`values`, the Jacobian of the objective and nonlinear residuals, and with `weights` their Hessian."""
        traits, limits, free = self.traits, self.traits.limits, self.space.free
        passes = min(len(free), 1 + limits.nonlinear) if weights is None or traits.separable else len(free)
        if x.shape[1] > (size := self.piece(1 if self.compiled else passes)):
            parts = [
                self.expand(x[:, at], parameters[:, at], None if weights is None else weights[:, at])
                for at in (slice(first, first + size) for first in range(0, x.shape[1], size))
            ]
            return [torch.cat(pieces, -1) for pieces in zip(*parts)]
        with torch.set_grad_enabled(not self.compiled):
            leaf = x if self.compiled else x[free].requires_grad_()
            inputs = self.inputs(x if self.compiled else x.index_copy(0, free, leaf), parameters)
            with self._guard():
                recorder, outputs = self.record(inputs, limits.outputs)
            self.compile(recorder, inputs | outputs)
            # The Jacobian of linear outputs is already known.
            values = limits.stack(inputs | outputs | {name: outputs[name].detach() for name in limits.only_linear})
            if not self.compiled:
                functions = limits.nonlinear_functions(values)
                if weights is None:
                    return [values.detach(), self.jacobian(functions, leaf)]
                jacobian, hessian = differentiate(functions, leaf, weights, traits.separable)
                assert hessian is not None
                return [values.detach(), jacobian, hessian]
        elements, shape = input_elements(inputs), (-1, len(free), x.shape[1])
        if weights is None:
            return [values.detach(), self.compiled.first_order(elements).view(shape)]
        both = self.compiled.second_order([*elements, *weights]).view(shape)
        return [values.detach(), both[: len(weights)], both[len(weights) :]]


def _checked(name: str, value: Any, rows: int, shape: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"the model must return a tensor or a dict of tensors, but {name!r} is a {type(value).__name__}. "
            + USE_SIMULATOR
        )
    if shape is not None and rows == 1 and value.numel() == math.prod(shape):
        return value.reshape(1, *shape)  # after squeeze()
    if shape is not None or value.ndim not in (1, 2) or value.shape[0] != rows:
        expected = f"({rows},) or ({rows}, k)" if shape is None else (rows, *shape)
        raise ValueError(
            f"the model's output {name!r} must have shape {expected}, one row for each design, but has shape "
            f"{tuple(value.shape)}. Keep the first axis: write x[:, 0] and x.sum(-1), not x[0] and x.sum()"
        )
    return value
