"""`evaluate`: what the model makes of designs that the user has, with no search."""

import time
from collections.abc import Mapping
from typing import Any

import torch

from nnopt.engine.assembly import assemble, empty_result
from nnopt.engine.batch import read_batch
from nnopt.engine.driver import Job, drive
from nnopt.engine.result import Result
from nnopt.engine.starting import evaluate_start, probe_batch
from nnopt.model.budget import Allowance
from nnopt.model.connection import connect
from nnopt.problem.definition import Problem, check_problem
from nnopt.problem.devices import as_device
from nnopt.problem.table import by_name


def evaluate(
    problem: Problem, x: Any, *, parameters: Any = None, seed: int = 0, device: str | torch.device = "cpu"
) -> Result:
    """Checks given designs against the limits, by the same verdict that `solve` gives its answers.

    Args:
        x: every variable by name, within its bounds: a dict or a DataFrame. One more leading axis makes a batch.
        parameters: the same; values without that axis are shared.
        seed: of a random simulator.
    """
    began, device = time.perf_counter(), as_device(device)
    check_problem(problem)
    named = by_name(x, problem.variables)
    if isinstance(named, Mapping) and named.keys() < problem.variables.keys():
        missing = ", ".join(repr(name) for name in problem.variables if name not in named)
        raise ValueError(f"a design must give every variable, but lacks {missing}")
    with connect(problem, device) as connection:
        batch = read_batch(problem, device, parameters, x, seed, what="design")
        if (probe := probe_batch(connection, problem, batch, Allowance(), searching=False)) is None:
            return empty_result(problem, batch, "evaluate")
        answers = drive(probe.model, batch, Allowance(), Job(evaluate_start), probe)
        return assemble(probe.model, batch, answers, "evaluate", began, searched=False)
