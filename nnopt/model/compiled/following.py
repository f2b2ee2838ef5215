"""`Followed`: a tape that autograd can follow, to any order. Its backward pass is another such tape."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from nnopt.model.compiled.derivatives import adjoints
from nnopt.model.compiled.graph import Graph
from nnopt.model.compiled.scheduling import schedule
from nnopt.native.tape import Function


class Followed:
    def __init__(self, graph: Graph, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        self._graph, self._inputs, self._outputs = graph, inputs, outputs
        self.function = Function(schedule(graph, inputs, outputs))

    def __call__(self, inputs: Tensor) -> Tensor:
        """From (inputs, n) to (outputs, n)."""
        return _Playing.apply(inputs, self)  # type: ignore[no-any-return, no-untyped-call]

    @cached_property
    def backward(self) -> Followed:
        """From the inputs above the outputs' gradients, to the inputs' gradients."""
        graph, unused = self._graph, len(self._graph.nodes)
        seeds = [graph.input(unused + i) for i in range(len(self._outputs))]
        return Followed(graph, [*self._inputs, *seeds], adjoints(graph, self._outputs, seeds, self._inputs))


class _Playing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, followed: Followed) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.followed = followed
        return torch.from_numpy(followed.function(inputs.numpy(force=True)))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.followed.backward(torch.cat([*ctx.saved_tensors, gradient])), None
