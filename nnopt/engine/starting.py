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
from nnopt.problem.batches import take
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
    referee.offer(budget, first, None, limits.judge(first.new_full((limits.size, search.instances), math.nan)))
    # A noisy model's draws came without their safety margins there, and so may not compete.
    known = ((x == take(first, owner)).all(0) & search.reusable).nonzero()[:, 0]
    found = limits.judge(take(values, known))
    referee.offer(budget, take(x, known), owner[known], found, None if terms is None else take(terms, known))
    rest = torch.ones_like(search.seeds, dtype=torch.bool).index_fill_(0, owner[known], False).nonzero()[:, 0]
    if len(rest):
        search.evaluate_codes(take(first, rest), rest)
    if not search.facts.derivatives:
        referee.review(budget)  # while the budget still has the calls
    search.incumbent.favor()
    if search.reusable:
        referee.offer(budget, x, owner, limits.judge(values), terms)
