"""`evaluate`: what the model makes of designs that the user has, with no search."""

import time
from collections.abc import Mapping
from typing import Any

import torch

from nnopt.engine.assembly import assemble, empty_result
from nnopt.engine.batch import Batch, read_batch
from nnopt.engine.driver import Job, drive
from nnopt.engine.result import Result
from nnopt.engine.starting import evaluate_start, probe_batch
from nnopt.model.budget import Allowance
from nnopt.model.connection import connect
from nnopt.problem.definition import Problem, check_problem
from nnopt.problem.devices import as_device
from nnopt.problem.sheet import is_frame
from nnopt.problem.table import by_name, index_of


def evaluate(
    problem: Problem, x: Any, *, parameters: Any = None, seed: int = 0, device: str | torch.device = "cpu"
) -> Result:
    """Checks given designs against the limits, by the same verdict that `solve` gives its answers.

    Args:
        x: every variable by name, within its bounds: a dict or a DataFrame. One more leading axis makes a batch.
        parameters: the same; values without that axis are shared. Any that it leaves out come from a DataFrame `x`
            if that has their columns, and else are nominal.
        seed: of a random simulator.
    """
    device = as_device(device)
    check_problem(problem)
    given = by_name(parameters, problem.parameters)
    others = {
        name: kind for name, kind in problem.parameters.items() if isinstance(given, Mapping) and name not in given
    }
    # A design is judged under the parameters that its own table gives it.
    design = by_name(x, problem.variables | others)
    if is_frame(x) and others:
        given = {name: design.pop(name) for name in others if name in design} | dict(given)
    if isinstance(design, Mapping) and design.keys() < problem.variables.keys():
        missing = ", ".join(repr(name) for name in problem.variables if name not in design)
        raise ValueError(f"a design must give every variable, but lacks {missing}")
    batch = read_batch(problem, device, given, design, seed, what="design")._replace(index=index_of(x, parameters))
    return check_designs(problem, batch, Allowance())


def check_designs(problem: Problem, batch: Batch, allowance: Allowance, searched: bool = False) -> Result:
    """The batch's starts. They are the user's own, unless they were `searched` for."""
    began = time.perf_counter()
    with connect(problem, batch.seeds.device) as connection:
        if (probe := probe_batch(connection, problem, batch, allowance, searching=False)) is None:
            return empty_result(problem, batch, "evaluate")
        answers = drive(probe.model, batch, allowance, Job(evaluate_start), probe)
        return assemble(probe.model, batch, answers, "evaluate", began, searched=searched)
