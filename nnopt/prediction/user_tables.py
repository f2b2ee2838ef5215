"""The user's own samples and optima: read, split into those to learn and to measure on, and verified."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnopt.prediction.domain import Domain
from nnopt.prediction.labeling import Labeler
from nnopt.prediction.labels import Labels
from nnopt.prediction.measuring import REPORTED
from nnopt.prediction.sampling import Sampler
from nnopt.problem.definition import Problem
from nnopt.problem.space import Space
from nnopt.problem.table import by_name

SLACK = 0.1  # samples stand for a range this much wider, within the declared one
HELD_SHARE = 1 / 10
BEYOND_BOUND = 1e-6  # of its range, by which another solver's answer may lie outside
VERIFYING_SHARE = 0.7  # of the training, at most
# A table in print is rounded, so a design that misses its limits by less than this share is still worth learning.
ROUNDED = 1e-3


class Table(NamedTuple):
    parameters: Tensor  # (P, n), all distinct
    optima: Tensor | None  # (D, n)

    def rows(self, at: Tensor) -> Table:
        return Table(self.parameters[:, at], None if self.optima is None else self.optima[:, at])


def read(problem: Problem, device: torch.device, samples: Any, optima: Any) -> Table | None:
    space, parameter_space = problem.spaces(device)
    if samples is None:
        if optima is not None:
            raise ValueError("optima need the parameter sets that they belong to: give samples as well")
        return None
    own, _ = parameter_space.read(by_name(samples, problem.parameters), "parameter")
    if own.shape[1] < 2:
        raise ValueError(f"samples must hold at least 2 parameter sets, got {own.shape[1]}")
    # A case that comes twice must not be both trained on and held out.
    distinct = torch.from_numpy(np.sort(np.unique(own.cpu().numpy(), axis=1, return_index=True)[1])).to(device)
    if optima is None:
        return Table(own, None).rows(distinct)
    named = by_name(optima, problem.variables)
    designs, _ = space.read(named, "optimum")
    if missing := problem.variables.keys() - named.keys():
        raise ValueError(f"optima must give every variable, but lack {sorted(missing)}")
    if designs.shape[1] != own.shape[1]:
        raise ValueError(f"optima must have one design for each of the {own.shape[1]} samples, got {designs.shape[1]}")
    inside = designs.clamp(space.low, space.high)
    space.check_inside(designs.where((designs - inside).abs() > BEYOND_BOUND * space.span, inside), "optimum")
    return Table(own, inside).rows(distinct)


def hold_out(space: Space, table: Table | None, generator: torch.Generator) -> tuple[Sampler, Tensor, Table | None]:
    """The sampler of parameter sets to learn on, those to measure on, and the table with the latter first."""
    if table is None:
        sampler = Sampler(space, Domain.between(space.low, space.high), generator, None)
        return sampler, sampler.draw(REPORTED), None
    count = table.parameters.shape[1]
    table = table.rows(torch.rand(count, generator=generator, dtype=torch.float64, device=space.device).argsort())
    unseen, seen = table.parameters.tensor_split([min(REPORTED, int(HELD_SHARE * count))], 1)
    low, high = table.parameters.aminmax(dim=1, keepdim=True)
    slack = torch.where(space.discrete, 0, SLACK * (high - low))
    low, high = (low - slack).maximum(space.low.minimum(low)), (high + slack).minimum(space.high.maximum(high))
    return Sampler(space, Domain.between(low, high), generator, seen), unseen, table


def verified(labeler: Labeler, table: Table | None, unseen: Tensor) -> tuple[Labels | None, Labels | None, Tensor]:
    """The user's labels to learn and to measure on, and the parameter sets to measure on."""
    if table is None or table.optima is None:
        return None, None, unseen
    labels = labeler.verify(table.parameters, table.optima, VERIFYING_SHARE)
    labels = labels.where(labels.evaluations > 0)
    held = min(unseen.shape[1], labels.size // 2)
    known, given = labels.part(slice(held)), labels.part(slice(held, None))
    limits = labeler.model.facts.limits
    found = limits.judge(given.values)
    close = found.defined & (limits.shortfall(found) < ROUNDED)
    return given._replace(feasible=given.feasible | close), known, known.parameters
