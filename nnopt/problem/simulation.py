"""A `Simulator` at work: batches of tensors in, batches of tensors out, and faults as NaN."""

import json
import math
import traceback
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnopt.problem.checks import as_numbers
from nnopt.problem.definition import Problem
from nnopt.problem.journal import Journal, Outcome
from nnopt.problem.limits import Shapes
from nnopt.problem.simulator import Simulator
from nnopt.problem.variables import Choice, Integer
from nnopt.problem.workers import Arguments, Workers

# "search" uses the same seeds for every design, "verify" others; "repeat" is "search" asked anew.
Purpose = Literal["search", "verify", "repeat"]


class SimulatorError(RuntimeError):
    """Every call to a simulator failed."""


class Sample(NamedTuple):
    outputs: dict[str, Tensor]  # means over the replications
    errors: dict[str, Tensor]  # their standard errors, if there are several
    calls: Tensor  # (n,), fewer than asked for once the deadline has passed


class Simulation:
    def __init__(self, problem: Problem, simulator: Simulator) -> None:
        self.problem, self.simulator, self.random = problem, simulator, simulator.random
        self.shapes: Shapes = {}
        self.undefined_shapes: Shapes = {}  # of an all-NaN answer, so perhaps not the real ones
        self.failures = 0
        self.first_failure: str | None = None
        self._first_error: BaseException | None = None
        self._failed_keys: list[str] = []
        self.workers = Workers(simulator)
        self.journal = None if simulator.journal is None else Journal(simulator.journal, problem.describe())

    def close(self) -> None:
        self.workers.close()
        if self.journal:
            self.journal.close()

    def give_up(self) -> SimulatorError:
        """The error for a simulator that has only failed. Once mended, it must not replay those failures."""
        if self.journal:
            self.journal.forget(self._failed_keys)
        error = SimulatorError(f"all {self.failures} calls to the simulator failed. The first: {self.first_failure}")
        error.__cause__ = self._first_error
        return error

    def __call__(
        self, inputs: dict[str, Tensor], seeds: Tensor, replications: int, purpose: Purpose, deadline: float
    ) -> Sample:
        kinds, device = self.problem.variables | self.problem.parameters, seeds.device
        columns = {}
        for name in self.problem.arguments:
            whole = isinstance(kinds[name], Integer) and not isinstance(kinds[name], Choice)
            columns[name] = (inputs[name].long() if whole else inputs[name]).tolist()
        calls = []
        for row, seed in enumerate(seeds.tolist()):
            design = {name: column[row] for name, column in columns.items()}
            if self.random:
                calls += [design | {"seed": each} for each in _seeds(seed, replications, purpose)]
            else:
                calls.append(design)
        outcomes = self._outcomes(calls, purpose, deadline)
        outcomes = [self._review(outcome) for outcome in outcomes]
        outputs, errors = {}, {}
        for name, shape in self.shapes.items():
            undefined = np.full(shape, np.nan)
            draws = np.array([o[name] if isinstance(o, dict) else undefined for o in outcomes])
            grouped = torch.tensor(draws, device=device).reshape(len(seeds), replications, *shape)
            outputs[name] = grouped.mean(1)
            if replications > 1:
                errors[name] = grouped.std(1) / math.sqrt(replications)
        made = torch.tensor([outcome is not None for outcome in outcomes], device=device)
        return Sample(outputs, errors, made.view(len(seeds), replications).sum(1))

    def _outcomes(self, calls: list[Arguments], purpose: Purpose, deadline: float) -> list[Outcome | None]:
        """Replays what the journal has, and runs the rest."""
        journal, vectorized = self.journal, self.simulator.vectorized
        keys = [json.dumps(call) + " again" * (purpose == "repeat") for call in calls] if journal else []
        outcomes: list[Outcome | None] = [journal.get(key) for key in keys] if journal else [None for _ in calls]
        missing = [position for position, outcome in enumerate(outcomes) if outcome is None]
        groups = self._batches(calls, missing) if vectorized else [[position] for position in missing]

        def finish(group: int, value: Any) -> None:
            positions = groups[group]
            found: list[Outcome]
            if isinstance(value, BaseException):
                self._first_error = self._first_error or value
                found = [traceback.format_exception_only(value)[-1].strip()] * len(positions)
            else:
                found = [*self._split(value, len(positions) if vectorized else None)]
            if journal:
                journal.put(zip([keys[position] for position in positions], found))
            for position, outcome in zip(positions, found):
                outcomes[position] = outcome

        self.workers.run([self._arguments([calls[i] for i in group]) for group in groups], finish, deadline)
        if not self.shapes:
            self._failed_keys += [key for key, outcome in zip(keys, outcomes) if isinstance(outcome, str)]
        return outcomes

    def _batches(self, calls: list[Arguments], positions: list[int]) -> list[list[int]]:
        """One batch for each seed and worker."""
        by_seed: dict[int | None, list[int]] = {}
        for position in positions:
            by_seed.setdefault(calls[position]["seed"] if self.random else None, []).append(position)
        parts = (part for same in by_seed.values() for part in np.array_split(same, self.simulator.workers))
        return [part.tolist() for part in parts if len(part)]

    def _arguments(self, calls: list[Arguments]) -> Arguments:
        if self.simulator.vectorized:
            return calls[0] | {name: np.array([call[name] for call in calls]) for name in self.problem.arguments}
        return {name: np.array(value) if isinstance(value, list) else value for name, value in calls[0].items()}

    def _split(self, value: Any, rows: int | None) -> list[dict[str, Any]]:
        """What the function returned, as one dict of plain numbers for each design."""
        named = value if isinstance(value, Mapping) else {self.problem.objective or "objective": value}
        arrays = {name: as_numbers(output, f"the simulator's output {name!r}") for name, output in named.items()}
        for name, array in arrays.items():
            if array.ndim > 1 + (rows is not None) or (rows is not None and array.shape[:1] != (rows,)):
                expected = "() or (k,)" if rows is None else f"({rows},) or ({rows}, k)"
                raise ValueError(f"the simulator's output {name!r} must have shape {expected}, got {array.shape}")
        if rows is None:
            return [{name: array.tolist() for name, array in arrays.items()}]
        return [dict(zip(arrays, row)) for row in zip(*(array.tolist() for array in arrays.values()))]

    def _review(self, outcome: Outcome | None) -> Outcome | None:
        """Counts a failure, and refuses outputs that change their names or sizes."""
        failure = outcome if isinstance(outcome, str) else None
        if isinstance(outcome, dict):
            undefined = [math.isnan(sum(v) if isinstance(v, list) else v) for v in outcome.values()]
            failure = "it returned NaN" if any(undefined) else None
            if not all(undefined):
                self.shapes = self.shapes or _shapes(outcome)
            if _shapes(outcome) != self.shapes:
                if failure is None:
                    raise ValueError(f"the simulator's outputs must stay {self.shapes}, got {_shapes(outcome)}")
                self.undefined_shapes = _shapes(outcome)
                outcome = failure  # such as a bare NaN in place of the usual dict
        if failure:
            self.failures += 1
            self.first_failure = self.first_failure or failure
        return outcome


def _shapes(outputs: dict[str, Any]) -> Shapes:
    return {name: (len(value),) if isinstance(value, list) else () for name, value in outputs.items()}


def _seeds(seed: int, count: int, purpose: Purpose) -> list[int]:
    """Even seeds for the search and odd ones for verifying, so that the two never share a draw."""
    fresh = purpose == "verify"
    states = np.random.SeedSequence([seed, fresh]).generate_state(count)
    return [int(state) // 4 * 2 + fresh for state in states]
