"""Solved instances to learn from and to measure on."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.problem.batches import columns

# An optimum's size counts as at least this share of the usual one; more, if the optima cross 0.
LEAST_SIZE, LEAST_SIZE_ABOUT_ZERO = 0.01, 0.5


class Labels(NamedTuple):
    parameters: Tensor  # (P, n)
    x: Tensor  # (D, n)
    values: Tensor  # (V, n)
    multipliers: Tensor  # of the limits of the model's program, or NaN
    objective: Tensor  # signed so that less is better
    feasible: Tensor
    key: Tensor
    evaluations: Tensor
    cut_short: Tensor  # by the budget or the deadline

    @property
    def size(self) -> int:
        return len(self.key)

    def where(self, mask: Tensor) -> Labels:
        return columns(self, mask.nonzero()[:, 0])

    def part(self, rows: slice) -> Labels:
        return Labels(*(field[..., rows] for field in self))

    def joined(self, other: Labels) -> Labels:
        return Labels(*(torch.cat(pair, -1) for pair in zip(self, other)))

    def magnitudes(self) -> Tensor:
        """What a gap is measured against: the optimum's size, but not far below the usual one; 1 where none is."""
        size, optima = self.objective.abs().where(self.feasible, math.nan), self.objective[self.feasible]
        crosses_zero = len(optima) and bool(optima.min() * optima.max() <= 0)
        least = size.nanmedian() * (LEAST_SIZE_ABOUT_ZERO if crosses_zero else LEAST_SIZE)
        return size.clamp(min=least + 1e-300).nan_to_num(nan=1.0)
