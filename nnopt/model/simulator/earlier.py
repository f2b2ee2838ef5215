"""Calls from before this run, which can guide it: a user's table of runs, and a journal's."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnopt.model.simulator.journal import Arguments, Outputs
from nnopt.problem.checks import Array
from nnopt.problem.csv_table import read_table
from nnopt.problem.definition import Problem
from nnopt.problem.limits import Limits
from nnopt.problem.sheet import is_frame
from nnopt.problem.table import by_name
from nnopt.problem.variables import Real

MOST_RUNS = 100_000


class Runs(NamedTuple):
    """n calls."""

    codes: dict[str, Array]  # (n, …), of the function's arguments
    outputs: dict[str, Array]  # at least those that are judged

    @property
    def size(self) -> int:
        return len(next(iter(self.outputs.values())))

    @staticmethod
    def joined(parts: list[Runs]) -> Runs:
        """With the outputs that the first has."""
        return Runs(*({name: np.concatenate([own[name] for own in each]) for name in each[0]} for each in zip(*parts)))

    def stacked(self, limits: Limits, others: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Designs, parameters and values. Parameters that the function does not take are from `others` (P, 1 or n)."""
        (space, parameter_space), count = limits.problem.spaces(others.device), self.size
        x, parameters = space.nominal.repeat(1, count), others.expand(-1, count).clone()
        for codes, slices in ((x, space.slices), (parameters, parameter_space.slices)):
            for name in slices.keys() & self.codes.keys():
                codes[slices[name]] = torch.tensor(self.codes[name].reshape(count, -1).T)
        outputs = {
            name: torch.tensor(self.outputs.get(name, np.zeros((count, *shape))), device=others.device)
            for name, shape in limits.outputs.items()
        }
        return x, parameters, limits.stack(space.decode(x) | parameter_space.decode(parameters) | outputs)


def read_runs(table: Any, problem: Problem, limits: Limits | None) -> Runs:
    """Without `limits` the outputs' shapes are not known yet, but most mistakes show before any call is made."""
    kinds = {name: (problem.variables | problem.parameters)[name] for name in problem.arguments}
    judged = {} if limits is None else _judged(limits)
    wanted = kinds | {name: Real(None, None, shape or None) for name, shape in judged.items()}
    # Until then, an output counts as a number if the table has a column of just its name.
    titles = [] if limits else _titles(table, wanted)
    named = [name for name in titles if name in (problem.objective, *problem.limits)]
    sought = dict.fromkeys(named, Real(None, None)) | wanted
    if isinstance(table, str | os.PathLike):
        given = read_table(Path(table), sought).values
    elif not isinstance(given := by_name(table, sought), Mapping):
        raise TypeError(f"runs must be a DataFrame, a dict of columns or the path of a CSV file, got {table!r:.80}")
    columns = {name: kind.encode(given[name], f"{name!r} in runs") for name, kind in wanted.items() if name in given}
    count = max((len(column) for column in columns.values() if column.ndim), default=0)
    for name, kind in wanted.items():
        if name not in columns and (name not in problem.parameters or kind.nominal is None):
            raise ValueError(f"the table of runs has no column for {name!r}")
        column = columns[name] if name in columns else np.asarray(kind.nominal).reshape(kind.shape)
        if column.shape != (count, *kind.shape) and (column.shape != kind.shape or name not in problem.parameters):
            raise ValueError(f"{name!r} in runs must have shape {(count, *kind.shape)}, got {column.shape}")
        columns[name] = np.broadcast_to(column, (count, *kind.shape))
    if count > MOST_RUNS:
        raise ValueError(f"a table of runs may have {MOST_RUNS:,} rows, got {count:,}")
    return Runs({name: columns[name] for name in kinds}, {name: columns[name] for name in judged})


def _titles(table: Any, inputs: Mapping[str, Real]) -> list[Any]:
    if isinstance(table, str | os.PathLike):
        return [title for title, _ in read_table(Path(table), inputs).extras]
    return list(table.columns) if is_frame(table) else []


def _judged(limits: Limits) -> dict[str, tuple[int, ...]]:
    unjudged = set(limits.unjudged.tolist())
    judged = {name: shape for name, shape in limits.outputs.items() if not unjudged.issuperset(limits.rows[name])}
    return judged or limits.outputs


def journaled(calls: list[tuple[Arguments, Outputs]], problem: Problem, limits: Limits) -> Runs:
    """Without those that this problem has no place for, such as a part that its table no longer has."""
    kinds, rows = {name: (problem.variables | problem.parameters)[name] for name in problem.arguments}, []
    for arguments, outputs in calls:
        with suppress(ValueError):
            codes = {
                name: kind.encode(torch.tensor(arguments[name], dtype=torch.float64, device="cpu"), name)
                for name, kind in kinds.items()
            }
            shapes = {name: np.shape(value) for name, value in outputs.items()}
            if shapes == limits.outputs and all(codes[name].shape == kind.shape for name, kind in kinds.items()):
                rows.append((codes, outputs))

    def column(part: int, name: str, shape: tuple[int, ...]) -> Array:
        return np.array([row[part][name] for row in rows], np.float64).reshape(len(rows), *shape)

    codes = {name: column(0, name, kind.shape) for name, kind in kinds.items()}
    return Runs(codes, {name: column(1, name, shape) for name, shape in limits.outputs.items()})
