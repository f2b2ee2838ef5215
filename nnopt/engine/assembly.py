"""From the driver's answers to the user's `Result`."""

import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnopt.engine.batch import Batch
from nnopt.engine.driver import Answers
from nnopt.engine.result import Interrupted, Result
from nnopt.engine.status import Status
from nnopt.engine.summary import Grounds
from nnopt.model.interface import Health, Model, Route
from nnopt.problem.definition import Problem
from nnopt.problem.verdict import reported_violation

_STATUSES = np.array(list(Status), dtype=object)


def assemble(
    model: Model,
    batch: Batch,
    answers: Answers,
    solver: str,
    began: float,
    extrapolated: Tensor | None = None,
    searched: bool = True,
) -> Result:
    """After Ctrl-C it is raised inside `Interrupted`. `began` is when the user's call did."""
    problem, limits, best, errors = model.problem, model.facts.limits, answers.best, answers.errors
    feasible, x, values = best.feasible, best.x, best.values
    violation = reported_violation(limits, values, feasible) if problem.absolute else best.violation.abs()

    def shaped(value: Any) -> Any:
        return value if batch.batched else value[0]

    def columns(value: Tensor) -> Tensor:
        return value if batch.batched else value[:, 0]

    values, exact = columns(values), model if model.facts.derivatives == 2 else None
    result = Result(
        x=model.space.decode(columns(x)),
        outputs=limits.unstack(values),
        objective=values[limits.objective_row],
        violation=shaped(violation),
        feasible=shaped(feasible),
        status=shaped(_STATUSES[answers.status.cpu().numpy()]),
        evaluations=shaped(answers.evaluations),
        derivatives=shaped(answers.derivatives),
        extrapolated=shaped(torch.zeros_like(feasible) if extrapolated is None else extrapolated),
        proven=shaped(torch.zeros_like(feasible) if answers.proven is None else answers.proven),
        standard_errors={} if errors is None else limits.unstack(columns(errors)),
        history=shaped(answers.history),
        unrefined=None if answers.unrefined is None else shaped(answers.unrefined.clone()),
        solver=solver if answers.unrefined is None else f"{solver}, refined by Local()",
        seconds=time.perf_counter() - began,
        **model.health._asdict(),
        **model.route._asdict(),
        problem=problem,
        _grounds=Grounds(x, batch.parameters, limits, answers.sensitivity, searched, answers.multipliers, exact),
        _index=batch.index,
    )
    if answers.interrupted:
        raise Interrupted(result)
    return result


def empty_result(problem: Problem, batch: Batch, solver: str) -> Result:
    """For no instances of a model that was never called, and whose outputs are therefore unknown."""
    space = problem.spaces(batch.seeds.device)[0]
    x, counts, flags = space.low[:, :0], batch.seeds, batch.seeds.bool()
    return Result(
        x=space.decode(x),
        outputs={},
        objective=x[0],
        violation=x[0],
        feasible=flags,
        status=_STATUSES[:0],
        evaluations=counts,
        derivatives=counts,
        extrapolated=flags,
        proven=flags,
        standard_errors={},
        history=x.new_empty(0, 1, 2),
        unrefined=None,
        solver=solver,
        seconds=0.0,
        **Health()._asdict(),
        **Route()._asdict(),
        problem=problem,
        _grounds=Grounds(x, batch.parameters),
        _index=batch.index,
    )
