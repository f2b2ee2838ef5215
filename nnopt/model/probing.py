"""What a run's first calls are given, and what they give back. Each kind of model has its own way of making them.

They find the model's outputs and their magnitudes, and catch mistakes in it. They are made anew for every run, and
count against its budget like any others.
"""

import sys
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnopt.model.budget import Allowance
from nnopt.model.interface import Model
from nnopt.problem.batches import on_host, take
from nnopt.problem.checks import Array
from nnopt.problem.limits import Limits
from nnopt.problem.space import Space

LEADING = 3  # instances whose own first designs are among the probe's
SAMPLE_SHARE = 1 / 8  # the most of one instance's budget that goes to random designs
LARGEST = sys.float_info.max
INSET = 0.001  # of the box, which keeps those designs off the bounds, where many models are singular


class Survey(NamedTuple):
    """A batch of N instances to probe the model on."""

    first: Tensor  # (D, N), the design that each will evaluate first
    parameters: Tensor  # (P, N)
    seeds: Tensor  # (N,)
    allowance: Allowance  # for each of them
    extremes: Tensor | None = None  # (P, 2), the least and greatest parameters that are to come
    searching: bool = True  # else only the first designs are of interest, and no others are tried

    def designs(self, space: Space, most: int, affordable: float) -> tuple[Tensor, Tensor]:
        """Some of the first designs and up to `most` others (D, n), and the instance that each is for."""
        instances = len(self.seeds)
        leading = min(instances, LEADING if self.searching else LEADING + most)
        count = int(min(most, affordable * SAMPLE_SHARE + 0.5)) if self.searching else 0
        owner = torch.cat([torch.arange(leading, device=space.device), self.spaced(count)])
        return torch.cat([self.first[:, :leading], samples(space, count, 0)], 1), owner

    def spaced(self, count: int) -> Tensor:
        """Instances from all through the batch."""
        return torch.arange(count, device=self.seeds.device) * len(self.seeds) // max(count, 1)


class Probe(NamedTuple):
    """The model with its facts, and the n designs that were evaluated to find them."""

    model: Model
    calls: Tensor  # (N,), that each instance owes
    x: Tensor  # (D, n)
    owner: Tensor  # (n,)
    values: Tensor  # (V, n)
    terms: Tensor | None = None  # (M, n)
    seconds: float = 0.0  # that the calls took, if they were costly

    def among(self, part: slice) -> Probe:
        """What concerns these instances, numbered from 0."""
        if part.stop - part.start == len(self.calls):
            return self
        at = ((self.owner >= part.start) & (self.owner < part.stop)).nonzero()[:, 0]
        terms = None if self.terms is None else take(self.terms, at)
        calls, x, values = self.calls[part], take(self.x, at), take(self.values, at)
        seconds = self.seconds * float(calls.sum() / self.calls.sum())
        return Probe(self.model, calls, x, self.owner[at] - part.start, values, terms, seconds)


def noise(shape: tuple[int, ...], seed: int, device: torch.device) -> Tensor:
    """Uniform numbers that are the same in every run and on every device."""
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu").to(device)


@lru_cache(maxsize=8)
def samples(space: Space, count: int, seed: int) -> Tensor:
    return space.from_unit(INSET + (1 - 2 * INSET) * noise((space.size, count), seed, space.device))


def calibrated(limits: Limits, values: Tensor) -> Limits:
    """With each value's typical size, and the objective's spread, as medians over the finite `values` (V, n)."""
    finite = np.where(np.isfinite(numbers := on_host(values)), numbers, np.nan)
    objective = finite[limits.objective_row]
    with np.errstate(over="ignore"):
        sizes = np.abs(np.vstack([finite, objective - _medians(objective[None])]))
    typical = _medians(np.where(sizes > 0, sizes, np.nan))
    varies, typical = typical[-1] > 0, np.where(np.isnan(typical), 1.0, np.minimum(typical, LARGEST))
    spread = typical[-1] if varies else typical[limits.objective_row]
    return limits.calibrated(torch.from_numpy(typical[:-1]).to(values.device), float(spread))


def _medians(rows: Array) -> Array:
    """The lower median of each row's numbers that are not NaN. NumPy's own is ten times slower on a few."""
    counts = (rows == rows).sum(1)
    return np.sort(rows)[np.arange(len(rows)), np.maximum(counts - 1, 0) // 2]  # type: ignore[no-any-return]
