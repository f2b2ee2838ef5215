"""A batch of n programs, min f(x) subject to residuals g(x) ≤ 0 or = 0 and bounds, as a method here sees it.

The caller gives their `Structure` and a function `Expand`, and gets an `Outcome`. A method is a generator that yields
its metrics after each iteration, so that the caller decides whether it goes on.
"""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from nnopt.problem.batches import take
from nnopt.problem.ranking import Evaluation
from nnopt.problem.space import VAST_WIDTH

COLD, WARM = 3e-2, 3e-4  # how far a start is taken to be from the optimum, as a share of the box
ACCURACY = 1e-8  # of the objective, before a last step that gains about two more digits


def accuracy(objective: Tensor, spread: float) -> Tensor:
    """The change in the objective that is too small to matter."""
    size = objective.abs()
    return (size.clamp(max=spread) + 1e-6 * size).mul_(ACCURACY).add_(1e-13 * min(spread, 1.0))


class Expansion(NamedTuple):
    """Derivatives are by the F free variables, of the objective and then the nonlinear residuals."""

    found: Evaluation
    jacobian: Tensor  # (K, F, n)
    hessian: Tensor | None = None  # (F, F, n), or its diagonal (F, n)


class Outcome(NamedTuple):
    x: Tensor  # (F, n); where converged, this is one step on and not yet evaluated
    multipliers: Tensor  # (M, n)
    objective: Tensor  # (n,), at the last point that was evaluated
    key: Tensor  # (n,), the same
    converged: Tensor
    blocked: Tensor  # gave up without being feasible

    def record(self, programs: Tensor, part: "Outcome") -> None:
        """In place, how these programs have ended."""
        for whole, ended in zip(self, part):
            whole[..., programs] = ended


# (x (F, n), the programs' positions in the batch, weights for the Hessian or None) → derivatives
Expand = Callable[[Tensor, Tensor, Tensor | None], Expansion]
# (positions still running, their keys, positions that just converged, their keys) → which to keep running
Cull = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
T = TypeVar("T")
Iterations = Generator[dict[str, float], None, T]


@dataclass
class Structure:
    """What all the programs in a batch have in common."""

    low: Tensor  # (F, 1)
    high: Tensor
    equalities: int
    nonlinear: int  # rows with a Jacobian of their own, the equalities included
    spread: float  # how much the objective varies over the box
    tolerance: float
    slopes: Tensor | None = None  # linear inequalities, then linear equalities, (L, F)
    linear_equalities: int = 0
    least: Tensor | None = None  # (F, 1): steps are measured against a variable's own size, but at least this
    enough: float = -math.inf  # a program ends once its objective is below this

    @cached_property
    def width(self) -> Tensor:
        return self.high - self.low

    def metric(self, x: Tensor) -> Tensor:
        """The size of a long step in each variable."""
        return self.width if self.least is None else (10 * x.abs().maximum(self.least)).minimum(self.width)

    @cached_property
    def linear(self) -> Tensor | None:
        if self.slopes is None or len(self.slopes) == self.linear_equalities:
            return None
        return self.slopes[: len(self.slopes) - self.linear_equalities]

    @cached_property
    def elimination(self) -> tuple[Tensor, Tensor] | None:
        """A basis (F, R) of steps that keep the linear equalities, and their pseudoinverse."""
        if self.slopes is None or not self.linear_equalities:
            return None
        width = self.width.clamp(max=VAST_WIDTH)
        scaled = self.slopes[-self.linear_equalities :] * width.T
        norms = scaled.norm(dim=1, keepdim=True).clamp(min=1e-300)
        left, singular, right = torch.linalg.svd(scaled / norms)
        rank = int((singular > 1e-10 * singular[0]).sum())
        inverse = right[:rank].T / singular[:rank] @ left[:, :rank].T / norms.T
        return width * right[rank:].T, width * inverse

    @cached_property
    def constant_rows(self) -> Tensor | None:
        """The linear inequalities, and after elimination the variables too, in the reduced coordinates."""
        if self.elimination is None:
            return self.linear
        basis = self.elimination[0]
        return basis if self.linear is None else torch.cat([self.linear @ basis, basis])

    @cached_property
    def _products(self) -> tuple[Tensor, Tensor]:
        """Each constant row's products of two elements, and where each cell of a symmetric matrix finds its own."""
        rows = self.constant_rows
        assert rows is not None
        first, second = torch.tril_indices(rows.shape[1], rows.shape[1], device=rows.device)
        cells = first.new_empty(rows.shape[1], rows.shape[1])
        cells[first, second] = cells[second, first] = torch.arange(len(first), device=rows.device)
        return take(rows, first) * take(rows, second), cells

    def constant_gram(self, weights: Tensor) -> Tensor:
        """`gram` of the constant rows. For a large batch, a table of products halves the work."""
        rows = self.constant_rows
        assert rows is not None
        if weights.shape[1] < 16 or rows.numel() * rows.shape[1] > 2**23:
            return (rows.T * weights.T[:, None]) @ rows
        products, cells = self._products
        return take(weights.T @ products, cells.flatten()).view(len(weights.T), *cells.shape)
