"""How a run begins: the model is probed once, and then each instance evaluates its start."""

import math

import torch
from torch import Tensor

from nnopt.engine.batch import Batch
from nnopt.engine.noise import reserving
from nnopt.engine.search import Search
from nnopt.model.budget import Allowance
from nnopt.model.connection import Connection
from nnopt.model.probing import Probe, Survey
from nnopt.problem.batches import columns, take
from nnopt.problem.definition import Problem


def probe_batch(
    connection: Connection, problem: Problem, batch: Batch, allowance: Allowance, searching: bool = True
) -> Probe | None:
    """An empty batch is probed on the nominal instance, so that it still names its outputs, unless that is costly."""
    space, parameter_space = problem.spaces(batch.seeds.device)
    if not len(batch.seeds):
        survey = Survey(space.nominal, parameter_space.nominal, batch.seeds.new_zeros(1), Allowance(1))
        return None if connection.calls.costly else connection.probe(survey)
    first = space.nominal.expand(-1, len(batch.seeds)) if batch.start is None else batch.start
    allowance = reserving(connection.calls, allowance)
    return connection.probe(Survey(first, batch.parameters, batch.seeds, allowance, _extremes(batch), searching))


def _extremes(batch: Batch) -> Tensor | None:
    return torch.stack(batch.parameters.aminmax(dim=1), 1) if len(batch.parameters) and len(batch.seeds) > 1 else None


def evaluate_start(search: Search, probe: Probe | None = None) -> None:
    """Gives every instance its first design. What the `probe` has evaluated is not paid for twice, and competes."""
    first, limits, budget, referee = search.first, search.limits, search.budget, search.referee
    if probe is None:
        search.evaluate_codes(first)
        search.incumbent.favor()
        return
    x, owner, values, terms = probe.x, probe.owner, probe.values, probe.terms
    best, found = search.incumbent, limits.judge(values)
    if search.facts.derivatives:  # whose terms cost no calls, so that all can have their verdicts at once
        found = referee.judged(budget, x, owner, found, terms)

    def offer(at: Tensor | None) -> None:
        chosen = (x, owner, found) if at is None else (take(x, at), owner[at], columns(found, at))
        if search.facts.derivatives:
            best.offer(*chosen, search.instances)
        else:
            referee.offer(budget, *chosen)

    # A noisy model's draws came without their safety margins there, and so may not compete.
    known = ((x == take(first, owner)).all(0) & search.reusable).nonzero()[:, 0]
    if search.instances == len(known) == 1:
        offer(known)
    else:
        best.offer(
            first, None, limits.judge(first.new_full((limits.size, search.instances), math.nan)), search.instances
        )
        if len(known):
            offer(known)
        rest = torch.ones_like(search.seeds, dtype=torch.bool).index_fill_(0, owner[known], False).nonzero()[:, 0]
        if len(rest):
            search.evaluate_codes(take(first, rest), rest)
    if not search.facts.derivatives:
        referee.review(budget)  # while the budget still has the calls
    best.favor()
    if search.reusable and len(owner):
        offer(None)
