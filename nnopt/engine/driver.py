"""The one driver. `solve`, `evaluate`, `predict` and `train`'s labels differ only in the `Job` that they give it."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.engine import noise
from nnopt.engine.batch import Batch
from nnopt.engine.gains import Later
from nnopt.engine.incumbent import Incumbent
from nnopt.engine.loop import Loop, Steps
from nnopt.engine.optimality import confirm
from nnopt.engine.progress import Callback
from nnopt.engine.search import Search
from nnopt.engine.status import Status
from nnopt.model.budget import Allowance, Budget
from nnopt.model.interface import Model
from nnopt.model.probing import Probe
from nnopt.problem.batches import take, with_rows
from nnopt.problem.devices import PIECE

HISTORY_TOTAL = 2**20  # points in all the histories of a batch
# A chunk's designs may fill this share of a piece. Each is taken to have this many copies alive, and its matrices two.
CHUNK_SHARE, COPIES = 1 / 4, 12


class Job(NamedTuple):
    # Gives each instance of a chunk a first design, so that there is an answer however soon the time ends. Returns the
    # rest of the work, if there is any.
    begin: Callable[[Search, Probe | None], Steps[None] | None]
    designs: int = 1  # that an instance holds at once
    derivatives: bool = False  # whether they may have Jacobians and Hessians
    dense: bool = True  # they may do so even if the model has a compiled copy, which is sparse
    history: int = 0  # points to keep
    final: bool = True  # the answers go to the user, and get every check that a status needs
    afresh: bool = True  # a noisy model's answers are measured again, on seeds that they were not chosen by


class Answers(NamedTuple):
    """Of N instances."""

    best: Incumbent
    status: Tensor
    evaluations: Tensor
    derivatives: Tensor
    history: Tensor  # (N, T, 2)
    multipliers: Tensor  # (M or more, N), NaN where no descent has converged
    errors: Tensor | None = None  # (V, N), of a noisy model's values
    sensitivity: Later | None = None  # of a single instance that has converged
    interrupted: bool = False  # by Ctrl-C
    unrefined: Tensor | None = None  # the solver's own best feasible objective, if a refinement followed
    proven: Tensor | None = None  # whether every design was tried


def drive(
    model: Model,
    batch: Batch,
    allowance: Allowance,
    job: Job,
    probe: Probe | None = None,
    callback: Callback | None = None,
) -> Answers:
    """Works through the batch in chunks that fit in memory, each with its share of the time that is left."""
    total, chunks, loop, part = len(batch.seeds), [], None, slice(0, 0)
    while (first := part.stop) < total:
        # The first chunk may find a compiled copy, with which the rest can be larger.
        part, now = slice(first, min(total, first + _chunk_size(model, job))), time.perf_counter()
        count, own_probe = part.stop - first, probe and probe.among(part)
        share = Allowance(allowance.calls, now + (allowance.deadline - now) * count / (total - first))
        budget = Budget(share, count, model.device, model.calls.replications)
        if own_probe:
            budget.charge(budget.everyone(), own_probe.calls)
        own = batch if count == total else batch.among(part)
        watched = callback is not None
        search = Search(model, own.parameters, own.seeds, budget, own.start, None, watched, own.multipliers)
        loop = Loop(search, callback, min(job.history, HISTORY_TOTAL // total), loop)
        chunks.append(_answer(loop, job, own_probe))
    return chunks[0] if len(chunks) == 1 else _joined(model, chunks)


def _chunk_size(model: Model, job: Job) -> int:
    (space, parameter_space), limits = model.problem.spaces(model.device), model.facts.limits
    free = len(space.free) if job.derivatives and (model.may_need_autograd or job.dense) else 0
    matrices = free * (limits.nonlinear + max(1, free - limits.linear_equalities))
    each = COPIES * (space.size + limits.size + limits.count) + 2 * (matrices + parameter_space.size)
    return max(1, int(CHUNK_SHARE * PIECE[model.device.type]) // (each * job.designs))


def _answer(loop: Loop, job: Job, probe: Probe | None) -> Answers:
    """One chunk, from its first designs to its verified answers."""
    search, model, whole = loop.search, loop.search.model, loop.search.budget
    fresh = noise.fresh_replications(model.calls, whole.calls) if job.afresh else 0
    confirmed, interrupted = None, False
    budget = whole.stage(*noise.reserving(model.calls, Allowance(whole.calls, whole.deadline))) if fresh else whole
    try:
        with search.within(budget):
            steps = job.begin(search, probe)
            if fresh:
                elapsed = time.perf_counter() - whole.began + (probe.seconds if probe else 0)
                budget.reschedule(whole.deadline - noise.time_to_keep(search, fresh, elapsed))
            if steps is not None:
                loop.run(steps, budget.deadline)
            search.referee.review(budget)
            if job.final and search.has_claims:
                confirmed = loop.run(confirm(search), budget.deadline)
    except KeyboardInterrupt:
        if search.incumbent.empty:
            raise
        loop.stop()
        interrupted = True
    if loop.ended is Status.DEADLINE:
        search.referee.fall_back()
    converged, sensitivity = confirmed or (None, None)
    status = _status(loop, budget, converged)
    errors = noise.measure_afresh(search, whole, fresh) if fresh else None
    if job.final and loop.ended is not Status.STOPPED and model.health.replays:
        _have_vouched_for(search, fresh)
    best = search.incumbent.copy()  # out of inference mode, so that the user may do anything with it
    status.masked_fill_(~best.defined, _why_undefined(model, whole))
    return Answers(
        best,
        status,
        whole.evaluations,
        whole.derivatives,
        loop.history(),
        _multipliers(search),
        errors,
        sensitivity,
        interrupted,
        search.unrefined,
        # A call that failed may have hidden a better design.
        proven=search.claims.exhausted.clone() if search.has_claims and not model.health.failures else None,
    )


def _multipliers(search: Search) -> Tensor:
    if search.has_claims:
        return search.claims.multipliers_at(search.incumbent)
    return search.parameters.new_full((), math.nan).expand(search.limits.count, search.instances)


def _status(loop: Loop, budget: Budget, converged: Tensor | None) -> Tensor:
    ended = loop.ended if loop.search.model.health.outage is None else Status.STOPPED
    status = torch.full_like(loop.search.seeds, Status.FINISHED if ended is None else ended)
    if ended is None:
        if converged is not None:
            status.masked_fill_(converged, Status.CONVERGED)
        if budget.refused is not None:
            status.masked_fill_(budget.refused, Status.BUDGET)
    return status


def _why_undefined(model: Model, budget: Budget) -> Status:
    """An instance whose calls were never made says why, rather than that the model failed there."""
    if model.health.outage is not None:
        return Status.STOPPED
    return Status.DEADLINE if model.calls.interruptible and budget.late else Status.UNDEFINED


def _have_vouched_for(search: Search, fresh: int) -> None:
    owner = search.incumbent.defined.nonzero()[:, 0]
    request = search.referee.request(search.budget, take(search.incumbent.x, owner), owner)
    search.model.vouch(request._replace(purpose="verify", replications=fresh) if fresh else request)


def _joined(model: Model, chunks: list[Answers]) -> Answers:
    if not chunks:
        best = Incumbent.of_nobody(model.facts.limits, model.space.size)
        return Answers(best, best.key.long(), best.key.long(), best.key.long(), best.key.new_empty(0, 1, 2), best.x[:0])
    # A chunk with a shorter history repeats its last point.
    points = torch.arange(max(chunk.history.shape[1] for chunk in chunks), device=model.device)
    rows = max(len(chunk.multipliers) for chunk in chunks)
    errors = [chunk.errors for chunk in chunks if chunk.errors is not None]
    unrefined = [chunk.best.feasible_objective if chunk.unrefined is None else chunk.unrefined for chunk in chunks]
    return Answers(
        best=chunks[0].best.joined([chunk.best for chunk in chunks[1:]]),
        status=torch.cat([chunk.status for chunk in chunks]),
        evaluations=torch.cat([chunk.evaluations for chunk in chunks]),
        derivatives=torch.cat([chunk.derivatives for chunk in chunks]),
        history=torch.cat([chunk.history[:, points.clamp(max=chunk.history.shape[1] - 1)] for chunk in chunks]),
        multipliers=torch.cat([with_rows(chunk.multipliers, rows) for chunk in chunks], 1),
        errors=torch.cat(errors, 1) if errors else None,
        interrupted=any(chunk.interrupted for chunk in chunks),
        unrefined=torch.cat(unrefined) if any(chunk.unrefined is not None for chunk in chunks) else None,
        proven=torch.cat([torch.zeros_like(c.best.feasible) if c.proven is None else c.proven for c in chunks]),
    )
