"""`solve`, and its choice of a solver."""

import time
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from nnopt.problem.checks import as_device
from nnopt.problem.definition import Problem
from nnopt.problem.evaluator import PIECE, Evaluator
from nnopt.problem.gate import Gate
from nnopt.problem.probe import open_gate
from nnopt.solvers.annealing import Annealing
from nnopt.solvers.cuckoo import Cuckoo
from nnopt.solvers.local import Local, refine_designs
from nnopt.solvers.loop import Callback, Loop, Steps
from nnopt.solvers.policy import Policy
from nnopt.solvers.result import Result
from nnopt.solvers.run import (
    Allowance,
    Batch,
    Finished,
    assemble,
    chunk_size,
    evaluating,
    read_batch,
    run_chunks,
)
from nnopt.solvers.streams import Streams

Solver = Policy | Annealing | Cuckoo | Local

# What a search leaves for refinement: a share of the time, and of the budget up to a number of designs.
REFINE_TIME, REFINE_BUDGET, REFINE_DESIGNS = 0.1, 0.3, 2000


def solve(
    problem: Problem,
    solver: Solver | None = None,
    *,
    parameters: Any = None,
    start: Any = None,
    refine: bool = True,
    budget: int | None = None,
    seconds: float | None = None,
    seed: int | Sequence[int] = 0,
    device: str | torch.device = "cpu",
    callback: Callback | None = None,
) -> Result:
    """Finds the best design for one set of parameters, or for a batch of them.

    Args:
        solver: `Policy()`, `Annealing()`, `Cuckoo()` or `Local()`; None picks one for the problem.
        parameters, start: dicts by name, or DataFrames. One more leading axis makes a batch.
        refine: run `Local` on the best designs of any other solver.
        budget: the most rows that the model receives for each instance.
        seconds: a deadline for the whole call.
        seed: a sequence of seeds makes a batch of independent runs.
        callback: gets a `Progress` after each step, and may return True to stop.
    """
    allowance, device = Allowance.read(budget, seconds), as_device(device)
    check_call(problem, callback)
    if not isinstance(solver, Solver | None):
        hint = "; add the parentheses" * isinstance(solver, type) + "; did you mean parameters=?" * isinstance(
            solver, dict
        )
        raise TypeError(f"solver must be Policy(), Annealing(), Cuckoo(), Local() or None, got {solver!r:.80}{hint}")
    if isinstance(solver, Policy):
        solver.check(problem)
    with evaluating(problem, device) as evaluator:
        batch = read_batch(problem, device, parameters, start, seed)
        evaluator.expect(batch.parameters)
        if not len(batch.seeds) and not evaluator.simulation:  # an empty batch still names its outputs
            nominal = evaluator.parameter_space.nominal
            open_gate(Gate(evaluator, nominal, batch.seeds.new_zeros(1), budget=1), evaluator.space.nominal)
        finished, solver = solve_batch(evaluator, solver, batch, refine, allowance, callback)
        extrapolated = torch.zeros_like(batch.seeds, dtype=torch.bool)
        return assemble(evaluator, batch, finished, extrapolated, describe(solver or Local()), allowance)


def solve_batch(
    evaluator: Evaluator,
    solver: Solver | None,
    batch: Batch,
    refine: bool,
    allowance: Allowance,
    callback: Callback | None,
) -> tuple[Finished, Solver | None]:
    """The answers, and the solver that gave them."""

    def chunk() -> int:
        if solver is None or not hasattr(evaluator, "traits"):
            return _first_chunk(evaluator, solver)
        return chunk_size(
            evaluator,
            solver.width(evaluator, allowance.budget),
            2 if refine or isinstance(solver, Local | Policy) else 0,
        )

    def begin(gate: Gate, part: slice) -> Callable[[Loop], object]:
        nonlocal solver
        first = gate.space.nominal.expand(-1, gate.size) if batch.start is None else batch.start[:, part]
        open_gate(gate, first)
        chosen = solver = solver or default_solver(evaluator, len(batch.seeds))
        return lambda loop: loop.run(search(gate, chosen, first, refine))

    return run_chunks(evaluator, batch, allowance, callback, chunk, begin), solver


def check_call(problem: Any, callback: Any) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be an nnopt.Problem, got {problem!r:.80}")
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function or None, got {callback!r:.80}")


def _first_chunk(evaluator: Evaluator, solver: Solver | None) -> int:
    """Before the model has been seen, only the number of variables says what fits."""
    size = evaluator.space.size
    each = 200 + 40 * size + 2 * len(evaluator.space.free) ** 2 + 2 * evaluator.parameter_space.size
    designs = solver.starts if isinstance(solver, Local) else 8
    return max(
        1,
        PIECE[evaluator.device.type] // 4 // (designs * each),
    )


def default_solver(evaluator: Evaluator, instances: float) -> Solver:
    """The solver that the benchmarks show to be best for this kind of problem and batch."""
    space = evaluator.space
    if evaluator.simulation:
        return Annealing() if space.orders else Local(rounds=24)
    if space.orders or (len(space.stepped) and not len(space.free)):
        return Annealing()
    # A small batch of a small model is bound by overhead, so that more starts come almost free.
    free = len(space.free)
    cost = free * (evaluator.traits.footprint + free**2 // 8)
    return Local(starts=max(2, min(32 if instances <= 64 else 8, 2**25 // (1 + cost))), rounds=48)


def search(gate: Gate, solver: Solver, first: Tensor, refine: bool) -> Steps[None]:
    """Runs the solver, then the refinement, on an open gate."""
    if gate.evaluator.traits.hopeless:
        return
    budget, deadline, random = gate.budget, gate.deadline, Streams(gate.seeds)
    if refine and not isinstance(solver, Local):
        gate.budget -= int(min(REFINE_BUDGET * budget, REFINE_DESIGNS * gate.evaluator.replications))
        gate.deadline = time.perf_counter() * REFINE_TIME + deadline * (1 - REFINE_TIME)
    promising = yield from solver.search(gate, first, random)
    if promising is not None and refine:
        gate.budget, gate.deadline, gate.refused = budget, deadline, None
        yield from refine_designs(gate, promising, random)
    elif promising is not None:
        gate.can_afford(gate.everyone())


def describe(settings: Any) -> str:
    """A dataclass by its name and the settings that are not the defaults."""
    changed = [
        f"{f.name}={getattr(settings, f.name)!r}" for f in fields(settings) if getattr(settings, f.name) != f.default
    ]
    return f"{type(settings).__name__}({', '.join(changed)})"
