"""What `solve` and `predict` share: reading the call, chunking the batch, and assembling the `Result`."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnopt.problem.batches import take
from nnopt.problem.checks import check_count, check_positive
from nnopt.problem.definition import Problem
from nnopt.problem.evaluator import PIECE, Evaluator
from nnopt.problem.gate import NOISE_MARGIN, Gate
from nnopt.problem.limits import FEASIBLE_BELOW
from nnopt.problem.table import by_name
from nnopt.problem.verdict import reported_violation, verdict
from nnopt.solvers.gains import Sensitivity
from nnopt.solvers.loop import Callback, Loop
from nnopt.solvers.optimality import confirm
from nnopt.solvers.result import STATUSES, Interrupted, Result, Status

HISTORY_POINTS = 256
HISTORY_TOTAL = 2**20
# A random simulator's answer is measured on at least this many fresh seeds, if the budget allows.
FRESH_REPLICATIONS = 8
TIME_MARGIN = 1.5  # on the time that is kept for them


class Batch(NamedTuple):
    parameters: Tensor  # (P, N)
    start: Tensor | None  # (D, N)
    seeds: Tensor  # (N,)
    batched: bool
    final: bool = True  # its answers go to the user, and get every check that a status needs


def read_batch(problem: Problem, device: torch.device, parameters: Any, start: Any, seed: Any) -> Batch:
    space, parameter_space = problem.spaces(device)
    parts = {"parameters": parameter_space.read(by_name(parameters, problem.parameters), "parameter")}
    if start is not None:
        parts["start"] = space.read(by_name(start, problem.variables), "start", fill=True)
        space.check_inside(parts["start"][0], "start")
    if isinstance(seed, int) and seed >= 0 and start is None:
        codes, batched = parts["parameters"]
        return Batch(codes, None, torch.full(codes.shape[1:], seed, device=device), batched)
    seeds = np.asarray(seed.cpu() if isinstance(seed, Tensor) else seed)
    if seeds.ndim > 1 or (seeds.size and (seeds.dtype.kind not in "iu" or seeds.min() < 0)):
        raise ValueError(f"seed must be a whole number from 0, or a sequence of them, got {seed!r:.80}")
    parts["seed"] = torch.from_numpy(seeds.astype(np.int64).reshape(1, -1)).to(device), seeds.ndim == 1
    lengths = {name: matrix.shape[1] for name, (matrix, batched) in parts.items() if batched}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"batches must have the same length, got {lengths}")
    size = next(iter(lengths.values()), 1)
    whole = {name: m if m.shape[1] == size else m.expand(-1, size) for name, (m, _) in parts.items()}
    return Batch(whole["parameters"], whole.get("start"), whole["seed"][0], bool(lengths))


@dataclass
class Allowance:
    """The limits of one call, on a clock that starts when this is made."""

    budget: float
    deadline: float
    began: float

    @staticmethod
    def read(budget: int | None, seconds: float | None) -> "Allowance":
        if budget is not None:
            check_count(budget, "budget")
        if seconds is not None:
            check_positive(seconds, "seconds")
        now = time.perf_counter()
        return Allowance(budget or math.inf, now + (seconds or math.inf), now)


@contextmanager
def evaluating(problem: Problem, device: torch.device) -> Iterator[Evaluator]:
    """Gradients are switched on where they are needed, whatever mode the caller is in."""
    with torch.inference_mode(False), torch.no_grad(), closing(Evaluator(problem, device)) as evaluator:
        yield evaluator


def chunk_size(evaluator: Evaluator, designs: int, order: int) -> int:
    """How many instances fit in memory with `designs` each, and derivatives up to `order`."""
    size, limits = evaluator.space.size, evaluator.traits.limits
    free = len(evaluator.space.free) if order else 0
    each = 12 * (size + limits.size + limits.count) + 2 * free * (
        limits.nonlinear + max(1, free - limits.linear_equalities)
    )
    each += 2 * evaluator.parameter_space.size
    return max(1, PIECE[evaluator.device.type] // 4 // (each * designs))


class Answer(NamedTuple):
    """One chunk's part of the result, instance axis last."""

    best: Tensor
    status: Tensor
    evaluations: Tensor
    derivatives: Tensor
    history: Tensor
    errors: Tensor | None = None
    sensitivity: Sensitivity | None = None


class Finished(NamedTuple):
    answer: Answer
    interrupted: bool  # by Ctrl-C


def run_chunks(
    evaluator: Evaluator,
    batch: Batch,
    allowance: Allowance,
    callback: Callback | None,
    chunk: Callable[[], int],
    begin: Callable[[Gate, slice], Callable[[Loop], object]],
    history: int = HISTORY_POINTS,
) -> Finished:
    """Works through the batch.

    `begin` gives each instance of a chunk its first design, and returns the rest of the work.
    """
    total, done, step = len(batch.seeds), 0, 0
    fresh = _fresh_replications(evaluator, allowance.budget)
    answers, stopped, interrupted = [], False, False
    while done < total:
        part = slice(done, min(total, done + chunk()))
        now = time.perf_counter()
        deadline = now + (allowance.deadline - now) * (part.stop - done) / (total - done)
        whole = part.stop - done == total
        parameters, seeds = (batch.parameters, batch.seeds) if whole else (batch.parameters[:, part], batch.seeds[part])
        # Until it is known what measuring on fresh seeds takes, it has its share of the time.
        share = evaluator.replications / (evaluator.replications + fresh)
        gate = Gate(evaluator, parameters, seeds, allowance.budget - fresh, now + share * (deadline - now))
        loop = Loop(gate, callback, min(history, HISTORY_TOTAL // total), step)
        loop.ended = Status.STOPPED if stopped else None
        confirmed = None
        try:
            work = begin(gate, part)
            if fresh:
                each = (time.perf_counter() - now) / max(1, int(gate.evaluations.sum()))
                gate.deadline = loop.deadline = deadline - TIME_MARGIN * each * fresh * gate.size
            work(loop)
            gate.review()
            if batch.final and (gate.claims is not None or gate.climbed is not None):
                confirmed = loop.run(confirm(gate))
        except KeyboardInterrupt:
            if gate.best is None:
                raise
            loop.ended, interrupted = Status.STOPPED, True
        status = _status(loop, confirmed[0] if confirmed else None)
        gate.deadline = deadline
        errors = _measure_afresh(gate, fresh) if fresh else None
        if evaluator.simulation and batch.final and loop.ended is not Status.STOPPED:
            _check_replayed(gate, fresh)
        answers.append(_answer(loop, status, errors, confirmed[1] if confirmed else None))
        done, step, stopped = part.stop, loop.step, loop.ended is Status.STOPPED
    return Finished(answers[0] if len(answers) == 1 else _join(evaluator, answers), interrupted)


def _fresh_replications(evaluator: Evaluator, budget: float) -> int:
    if not (evaluator.simulation and evaluator.simulation.random):
        return 0
    replications = evaluator.replications
    if budget < 3 * replications:
        raise ValueError(f"budget must cover three designs at {replications} replications each, got {budget}")
    return int(max(replications, min(FRESH_REPLICATIONS, budget // 3)))


def _status(loop: Loop, converged: Tensor | None) -> Tensor:
    gate = loop.gate
    ended = Status.STOPPED if gate.evaluator.down else loop.ended
    status = torch.full_like(gate.seeds, Status.FINISHED if ended is None else ended)
    if ended is None:
        if converged is not None:
            status.masked_fill_(converged, Status.CONVERGED)
        if gate.refused is not None:
            status.masked_fill_(gate.refused, Status.BUDGET)
    return status


def _measure_afresh(gate: Gate, fresh: int) -> Tensor:
    """Replaces a random simulator's values by those on fresh seeds, and gives their standard errors."""
    errors = torch.full_like(gate.best_values, math.nan)
    if gate.evaluator.down or not len(owner := gate.evaluations.nonzero()[:, 0]):
        return errors
    x = take(gate.best_x, owner)
    values, margins = gate.simulate(x, owner, fresh, "verify")
    found = verdict(gate.limits, gate.limits.judge(values), None)
    assert gate.best is not None
    gate.best = gate.best.index_copy(1, owner, torch.cat([found.rank[None], found.violation[None], x, values]))
    return errors if margins is None else errors.index_copy_(1, owner, margins / NOISE_MARGIN)


def _check_replayed(gate: Gate, fresh: int) -> None:
    evaluator, owner = gate.evaluator, gate.best_rank.isfinite().nonzero()[:, 0]
    assert evaluator.simulation
    inputs = evaluator.inputs(take(gate.best_x, owner), take(gate.parameters, owner))
    evaluator.simulation.check_answers(inputs, gate.seeds[owner], fresh or 1, "verify" if fresh else "search")


def _answer(loop: Loop, status: Tensor, errors: Tensor | None, sensitivity: Sensitivity | None) -> Answer:
    gate = loop.gate
    assert gate.best is not None
    undefined = gate.best_rank.isinf()
    # An instance whose calls were never made says why, rather than that the model failed there.
    if gate.evaluator.simulation and (gate.late or gate.evaluator.down):
        cause = Status.STOPPED if gate.evaluator.down else Status.DEADLINE
        status.masked_fill_(undefined, cause)
    else:
        status.masked_fill_(undefined, Status.UNDEFINED)
    best = gate.best.clone() if gate.best.is_inference() else gate.best
    return Answer(best, status, gate.evaluations, gate.derivatives, loop.history(), errors, sensitivity)


def assemble(
    evaluator: Evaluator,
    batch: Batch,
    finished: Finished,
    extrapolated: Tensor,
    solver: str,
    allowance: Allowance,
) -> Result:
    """The `Result`; after Ctrl-C it is raised inside `Interrupted`."""
    answer, interrupted = finished
    space, simulation = evaluator.space, evaluator.simulation
    limits = evaluator.traits.limits if hasattr(evaluator, "traits") else None
    best, violation = answer.best, None
    if limits and evaluator.problem.absolute:
        violation = reported_violation(limits, best[2 + space.size :], best[0] < FEASIBLE_BELOW)

    def shaped(value: Any) -> Any:
        return value if batch.batched else value[0]

    scores, codes, values = (best if batch.batched else best[:, 0]).split_with_sizes(
        [2, space.size, best.shape[0] - 2 - space.size]
    )
    rank, own_violation = scores.unbind()
    errors = answer.errors if batch.batched or answer.errors is None else answer.errors[:, 0]
    result = Result(
        x=space.decode(codes),
        outputs=limits.unstack(values) if limits else {},
        objective=values[limits.objective_row] if limits else rank,
        violation=own_violation.abs() if violation is None else shaped(violation),
        feasible=rank < FEASIBLE_BELOW,
        status=shaped(STATUSES[answer.status.cpu().numpy()]),
        evaluations=shaped(answer.evaluations),
        derivatives=shaped(answer.derivatives),
        extrapolated=shaped(extrapolated),
        standard_errors=limits.unstack(errors) if limits and errors is not None else {},
        history=shaped(answer.history),
        solver=solver,
        seconds=time.perf_counter() - allowance.began,
        failures=simulation.failures if simulation else 0,
        first_failure=simulation.first_failure if simulation else None,
        outage=simulation.outage if simulation else None,
        replays=simulation.replay.count if simulation and simulation.replay else 0,
        problem=evaluator.problem,
        _limits=limits,
        _sensitivity=answer.sensitivity,
        _codes=codes if batch.batched else codes[:, None],
        _parameters=batch.parameters,
    )
    if interrupted:
        raise Interrupted(result)
    return result


def _join(evaluator: Evaluator, answers: list[Answer]) -> Answer:
    if not answers:
        values = evaluator.traits.limits.size if hasattr(evaluator, "traits") else 0
        best = evaluator.space.low.new_empty(2 + evaluator.space.size + values, 0)
        return Answer(best, best[0].long(), best[0].long(), best[0].long(), best.new_empty(0, 1, 2))
    # A chunk with a shorter history repeats its last point.
    points = torch.arange(max(answer.history.shape[1] for answer in answers), device=evaluator.device)
    history = torch.cat([a.history[:, points.clamp(max=a.history.shape[1] - 1)] for a in answers])
    joined = {
        name: torch.cat([getattr(a, name) for a in answers], -1)
        for name in Answer._fields[:-1]
        if name != "history" and getattr(answers[0], name) is not None
    }
    return Answer(history=history, sensitivity=None, **joined)
