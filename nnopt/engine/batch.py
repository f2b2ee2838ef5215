"""A call's instances, read from the user's arguments."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnopt.engine.result import Result, multipliers_of
from nnopt.problem.definition import Problem
from nnopt.problem.table import by_name, index_of


class Batch(NamedTuple):
    parameters: Tensor  # (P, N)
    start: Tensor | None  # (D, N)
    seeds: Tensor  # (N,)
    batched: bool = True  # else N is 1, and the user gave no instance axis
    index: Any = None  # of the DataFrame that the instances came from
    multipliers: Tensor | None = None  # (M or more, N), of a start that is a Result; NaN where it has none

    def among(self, part: slice) -> Batch:
        start, multipliers = (None if rows is None else rows[:, part] for rows in (self.start, self.multipliers))
        return Batch(self.parameters[:, part], start, self.seeds[part], multipliers=multipliers)


def read_batch(
    problem: Problem, device: torch.device, parameters: Any, start: Any, seed: Any, what: str = "start"
) -> Batch:
    """`what` names the designs in errors."""
    space, parameter_space = problem.spaces(device)
    index, multipliers = index_of(parameters, start), None
    if isinstance(start, Result):
        start, multipliers = start.x | start.labels, multipliers_of(start)
    parts = {"parameters": parameter_space.read(by_name(parameters, problem.parameters), "parameter")}
    if start is not None:
        parts[what] = space.read(by_name(start, problem.variables), what, fill=True)
        space.check_inside(parts[what][0], what)
    if isinstance(seed, int) and seed >= 0 and start is None:
        codes, batched = parts["parameters"]
        return Batch(codes, None, torch.full(codes.shape[1:], seed, device=device), batched, index)
    seeds = np.asarray(seed.cpu() if isinstance(seed, Tensor) else seed)
    if seeds.ndim > 1 or (seeds.size and (seeds.dtype.kind not in "iu" or seeds.min() < 0)):
        raise ValueError(f"seed must be a whole number from 0, or a sequence of them, got {seed!r:.80}")
    parts["seed"] = torch.from_numpy(seeds.astype(np.int64).reshape(1, -1)).to(device), seeds.ndim == 1
    lengths = {name: matrix.shape[1] for name, (matrix, batched) in parts.items() if batched}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"batches must have the same length, got {lengths}")
    size = next(iter(lengths.values()), 1)
    whole = {name: matrix.expand(-1, size) for name, (matrix, _) in parts.items()}
    multipliers = None if multipliers is None else multipliers.to(device).expand(-1, size)
    return Batch(whole["parameters"], whole.get(what), whole["seed"][0], bool(lengths), index, multipliers)
