"""`Compiled`: what stands behind a predictor after `compile()`.

One query goes to the `Machine`. What that cannot settle, and any batch, is answered as `predict` does, on the snapshot.
"""

import math
import time
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from nnopt.engine.assembly import assemble
from nnopt.engine.batch import Batch, read_batch
from nnopt.engine.driver import Job, drive
from nnopt.engine.gains import from_copy
from nnopt.engine.result import Result, carrying_gradients
from nnopt.engine.starting import evaluate_start
from nnopt.engine.status import Status
from nnopt.model.budget import Allowance, Budget
from nnopt.model.connection import connect
from nnopt.model.interface import Model, Request
from nnopt.model.probing import noise
from nnopt.prediction.online import predicted
from nnopt.prediction.real_time.answer import Answer, Key
from nnopt.prediction.real_time.kernels import EVALUATIONS, EXTRAPOLATED, FEASIBLE, OPTIMAL
from nnopt.prediction.real_time.machine import MOST_CALLS, Machine
from nnopt.prediction.storage import Saved
from nnopt.problem.checks import Array
from nnopt.problem.definition import Problem

CPU = torch.device("cpu")
CHECKED = 64  # random cases, at whose answers the model must agree with its snapshot
UNLIMITED = Allowance()


class Compiled:
    def __init__(self, problem: Problem, saved: Saved) -> None:
        """`saved` is on the CPU."""
        self._problem, self._saved = problem, saved
        (space, parameter_space), proposer, limits = problem.spaces(CPU), saved.proposer, saved.facts.limits
        cases = torch.lerp(proposer.domain.low, proposer.domain.high, noise((parameter_space.size, CHECKED), 0, CPU))
        cases = cases.where(~parameter_space.discrete, cases.round())
        with connect(problem, CPU) as connection:
            model, x = connection.knowing(saved.facts), proposer.proposals(space, cases)[:, :CHECKED]
            self._snapshot, self._machine = _snapshot_of(model, x, cases), None
            compiled = model.compiled(x, cases)
            assert compiled
            # The kernels take no steps in discrete variables, and look up no parts.
            if not space.any_discrete and not parameter_space.tables:
                self._machine = machine = Machine(model, compiled.copy, compiled.posed, proposer)
                answers = [machine.answer(parameter_space.decode(case)) for case in cases.T]
                rows = torch.from_numpy(np.array(answers).T.copy())
                x, claimed = rows[machine.x], rows[FEASIBLE] > 0
                self._key = Key(
                    {name: _place(machine.x, space.slices[name], kind.shape) for name, kind in space.variables.items()},
                    {name: _place(machine.values, limits.rows[name], shape) for name, shape in limits.outputs.items()},
                    machine.values.start + limits.objective_row,
                    self._whole,
                )
            self._check(model, x, cases, claimed if self._machine else None)
        # Outside the trained range, another basin may be best, and a kink's factor may change its sign.
        self._extrapolates = proposer.heads == 1 and compiled.posed.kinks is None
        # The least that the slower path takes here. It is not begun with less time left.
        first = dict(parameter_space.decode(cases[:, 0]))
        self._overhead = min(
            self._slowly(first, True, None, UNLIMITED, 0, time.perf_counter()).seconds for _ in range(2)
        )

    def _check(self, model: Model, x: torch.Tensor, cases: torch.Tensor, claimed: torch.Tensor | None) -> None:
        batch = Batch(cases, x, torch.zeros(CHECKED, dtype=torch.int64, device=CPU))
        truth, compiled = drive(model, batch, UNLIMITED, Job(evaluate_start)).best, model.compiled(x, cases)
        assert compiled
        agrees = compiled.copy.agrees(compiled.elements, truth.values.numpy(), model.facts.limits.typical.numpy())
        if not agrees[truth.feasible.numpy()].all() or (claimed is not None and (claimed & ~truth.feasible).any()):
            raise ValueError(
                "this model cannot be compiled: its copy gives other values than it does. It may be random, change "
                "between calls, or magnify rounding. `predict` works without `compile()`"
            )

    def predict(
        self, parameters: Any, refine: bool, start: Any, allowance: Allowance, seed: Any, began: float
    ) -> Result:
        machine, spent, calls = self._machine, 0, float(MOST_CALLS)
        if allowance.calls < math.inf:  # half of which is kept for the slower path
            calls = min(calls, allowance.calls / 2 // (self._saved.proposer.shortlist + 1))
        first = self._start_row(machine, start) if machine and start is not None else None
        plain = calls and type(seed) is int and seed >= 0 and (start is None or first is not None)
        if machine and plain and (row := machine.answer(parameters, first, calls)) is not None:
            now = time.perf_counter()
            if row[OPTIMAL] and row[FEASIBLE] and (self._extrapolates or not row[EXTRAPOLATED]):
                return Answer(self._key, row, Status.CONVERGED, now - began)
            if now + self._overhead > allowance.deadline:
                return Answer(self._key, row, Status.DEADLINE, now - began)
            spent = int(row[EVALUATIONS])
        result = self._slowly(parameters, refine, start, allowance._replace(calls=allowance.calls - spent), seed, began)
        result = replace(result, evaluations=result.evaluations + spent, derivatives=result.derivatives + 2 * spent)
        return carrying_gradients(result, parameters)

    def _slowly(
        self, parameters: Any, refine: bool, start: Any, allowance: Allowance, seed: Any, began: float
    ) -> Result:
        with torch.inference_mode(False), torch.no_grad():
            batch, model = read_batch(self._problem, CPU, parameters, start, seed), self._snapshot.snapshot()
            assert model
            return predicted(model, self._saved.proposer, self._saved.method, batch, refine, allowance, began)

    def _start_row(self, machine: Machine, start: Any) -> Array | None:
        """None for a batch."""
        if isinstance(start, Answer) and start.key is self._key and start.status is Status.CONVERGED:
            return start.row
        anything = self._problem.spaces(CPU)[1].decode(self._saved.proposer.domain.low[:, 0])
        batch = read_batch(self._problem, CPU, anything, start, 0)
        return None if batch.batched or batch.start is None else machine.row_of(batch.start, batch.multipliers)

    def _whole(self, answer: Answer) -> Result:
        """With the fields that few queries read."""
        machine, model, row = self._machine, self._snapshot.snapshot(), torch.tensor(answer.row, device=CPU)[:, None]
        assert machine and model
        x, parameters, converged = row[machine.x], row[machine.given], answer.status is Status.CONVERGED
        batch = Batch(parameters, x, torch.zeros(1, dtype=torch.int64, device=CPU), batched=False)
        with torch.inference_mode(False), torch.no_grad():
            answers, evaluations = drive(model, batch, UNLIMITED, Job(evaluate_start)), row[EVALUATIONS].long()
            compiled, multipliers = model.compiled(x, parameters), row[machine.multipliers]
            assert compiled
            weights, best = np.vstack([[1.0], multipliers.numpy()]), answers.best
            gains = partial(from_copy, model.space, model.facts.limits, compiled, x, best.values, weights)
            answers = answers._replace(
                status=answers.status.masked_fill(best.defined, answer.status),
                evaluations=evaluations,
                derivatives=2 * evaluations,
                history=torch.stack([evaluations, answers.history[:, -1, 1]], 1)[:, None],
                multipliers=multipliers if converged else multipliers * math.nan,
                sensitivity=gains if converged and model.facts.limits.count else None,
            )
            result = assemble(model, batch, answers, self._saved.method, 0, row[EXTRAPOLATED] > 0)
        return replace(result, seconds=answer.seconds)


def _snapshot_of(model: Model, x: torch.Tensor, parameters: torch.Tensor) -> Model:
    model.prepare(Request(x, parameters, None, x.new_zeros(1).long(), Budget(UNLIMITED, 1, CPU)))
    if model.facts.derivatives == 2 and model.compiled(x, parameters) and (snapshot := model.snapshot()):
        return snapshot
    if not model.facts.derivatives:
        obstacle = "that it has no derivatives, as a Simulator has none"
    elif not len(model.space.free):
        obstacle = "that no variable is real"
    else:
        obstacle = model.route.obstacle or "in an output that no limit needs, so leave that out"
    raise ValueError(f"this model cannot be compiled. The obstacle is {obstacle}. `predict` works without `compile()`")


def _place(part: slice, rows: slice | range, shape: tuple[int, ...]) -> tuple[slice, tuple[int, ...]]:
    return slice(part.start + rows.start, part.start + rows.stop), shape
