"""Calling a torch function by its arguments' names, and checking the form of what it returns."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnopt.model.compiled.copy import Copy
from nnopt.model.torch.guard import USE_SIMULATOR, Guard, Uploads
from nnopt.model.torch.recording import Recorder
from nnopt.problem.checks import Array
from nnopt.problem.definition import Problem
from nnopt.problem.limits import Limits, Shapes


class Caller:
    def __init__(self, problem: Problem, device: torch.device) -> None:
        self.problem, self.device = problem, device
        self.space, self.parameter_space = problem.spaces(device)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_uploads"}

    def guard(self) -> Guard:
        return Guard(self._uploads)

    def recorder(self, inputs: dict[str, Tensor]) -> Recorder:
        return Recorder(self._uploads, inputs, self.obstacle)

    @property
    def obstacle(self) -> str | None:
        """To a compiled copy, whatever the model does."""
        if self.device.type != "cpu":
            return "a device other than the CPU"
        return None if len(self.space.free) else "that no variable is real"

    def elements(self, x: Tensor, parameters: Tensor) -> Array:
        """(E, n): every number that the model receives."""
        return np.concatenate([self.space.elements(x).numpy(), self.parameter_space.elements(parameters).numpy()])

    @cached_property
    def _uploads(self) -> Uploads:
        return Uploads(self.device)

    def inputs(self, x: Tensor, parameters: Tensor, strain: Tensor | None = None) -> dict[str, Tensor]:
        """Copies, since a model may write to its arguments."""
        inputs = self.space.decode(x.clone()) | self.parameter_space.decode(parameters.clone())
        if strain is not None:
            for name in self.strained:
                value, rows = inputs[name], strain[self.space.slices[name]].T
                inputs[name] = (value.reshape(*rows.shape, -1) * (1 + rows[..., None])).view_as(value)
        return inputs

    def strain(self, x: Tensor) -> Tensor | None:
        """Zeros like `x`, if a limit of 0 may need them: the derivative by each is a discrete variable's term."""
        return torch.zeros_like(x, requires_grad=True) if self.strained else None

    @cached_property
    def strained(self) -> list[str]:
        ends = [end for pair in self.problem.limits.values() for end in pair if isinstance(end, np.ndarray)]
        return self.space.numbered if any((end == 0).any() for end in ends) else []

    def __call__(self, inputs: dict[str, Tensor], shapes: Shapes | None) -> dict[str, Tensor]:
        """The outputs, checked against the `shapes` that they had before."""
        problem, rows = self.problem, next(iter(inputs.values())).shape[0]
        assert callable(problem.model)
        # What a limit names must stay as it is, whatever the model writes to its arguments.
        spared = problem.judged_arguments
        arguments = {name: inputs[name].clone() if name in spared else inputs[name] for name in problem.arguments}
        result = problem.model(**problem.with_parts(arguments))
        outputs = dict(result) if isinstance(result, Mapping) else {problem.objective or "objective": result}
        if shapes is not None and outputs.keys() != shapes.keys():
            raise ValueError(f"the model's outputs must stay {list(shapes)}, got {list(outputs)}")
        for name, value in outputs.items():
            if shapes is None or not isinstance(value, Tensor) or value.shape != (rows, *shapes[name]):
                outputs[name] = _checked(name, value, rows, None if shapes is None else shapes[name])
        return outputs


class CopyCaller(Caller):
    """Calls a whole compiled copy in the function's place."""

    def __init__(self, problem: Problem, copy: Copy, limits: Limits) -> None:
        super().__init__(problem, torch.device("cpu"))
        self._copy, self._limits = copy, limits

    def __call__(self, inputs: dict[str, Tensor], shapes: Shapes | None) -> dict[str, Tensor]:
        elements = torch.cat([value.reshape(len(value), -1).T.double() for value in inputs.values()])
        if elements.requires_grad:
            return self._limits.unstack(self._copy.followed_values(elements))
        return self._limits.unstack(torch.from_numpy(self._copy.values(elements.numpy())))


def shapes_of(outputs: dict[str, Tensor]) -> Shapes:
    return {name: tuple(value.shape[1:]) for name, value in outputs.items()}


def _checked(name: str, value: Any, rows: int, shape: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"the model must return a tensor or a dict of tensors, but {name!r} is a {type(value).__name__}. "
            + USE_SIMULATOR
        )
    if shape is not None and rows == 1 and value.numel() == math.prod(shape):
        return value.reshape(1, *shape)  # after squeeze()
    if shape is not None or not value.ndim or value.shape[0] != rows:
        expected = f"({rows},) or ({rows}, …)" if shape is None else (rows, *shape)
        raise ValueError(
            f"the model's output {name!r} must have shape {expected}, one row for each design, but has shape "
            f"{tuple(value.shape)}. Keep the first axis: write x[:, 0] and x.sum(-1), not x[0] and x.sum()"
        )
    return value
