"""`MultiHead`'s labels: a pilot from scratch, and later ones from the network so far."""

import torch
from torch import Tensor

from nnopt.engine.driver import Job
from nnopt.engine.loop import Steps
from nnopt.engine.search import Search
from nnopt.nlp.batch import COLD
from nnopt.prediction.labels import Labels
from nnopt.prediction.multi_head.heads import Heads
from nnopt.prediction.online import Query
from nnopt.prediction.training import Training
from nnopt.problem.batches import take
from nnopt.solvers.local.descent import descend
from nnopt.solvers.local.method import Local
from nnopt.solvers.local.starts import latin_hypercube

# The pilot has about this many variables in all, within these ends; or if solving is slow, this many instances.
PILOT_VARIABLES, SMALLEST_PILOT, LARGEST_PILOT, SLOW_PILOT = 2000, 32, 512, 48
PILOT_SHARE, FEWEST_PILOTED = 1 / 4, 8  # of the labels, where the user has set their number
# No portion of it begins after the first of these shares of the training, and none runs beyond the second.
PILOT_UNTIL, PILOT_AT_MOST, PILOT_CALLS = 0.15, 0.3, 40
# Single descents are tried on this many of its instances, with this share of the training. There are several optima
# if more than this share of them end this much worse.
TRIED, COSTLY_TRIED, TRIAL_SHARE, OFTEN, WORSE = 256, 24, 0.04, 0.01, 1e-4

# Where optima compete, a label also descends from its nearest solved neighbor among the latest, and from random starts.
# A costly model only evaluates its rivals at first, and so has more of them.
LATEST, NEIGHBORS, RANDOM_STARTS, COSTLY_NEIGHBORS, COSTLY_RANDOM_STARTS = 4096, 1, 2, 2, 4


def solve_pilot(training: Training, labels: int | None) -> Labels:
    """A few instances solved thoroughly, which show what kind of family this is."""
    labeler, samples = training.labeler, training.sampler.samples
    if training.model.calls.costly or training.space.permutations:
        count = SLOW_PILOT
    else:
        count = max(SMALLEST_PILOT, min(LARGEST_PILOT, PILOT_VARIABLES // training.size))
    if labels:
        count = min(count, max(FEWEST_PILOTED, int(PILOT_SHARE * labels)), labels)
    parameters = training.sampler.draw(count) if samples is None else samples[:, :count]
    return labeler.in_portions(parameters, PILOT_UNTIL, lambda part: labeler.solve(part, PILOT_AT_MOST), PILOT_CALLS)


def has_several_optima(training: Training, labels: Labels) -> bool:
    """Whether single descents from random starts end at worse optima than these."""
    space, labeler = training.space, training.labeler
    if len(space.stepped):
        return True
    labels = labels.part(slice(COSTLY_TRIED if training.model.calls.costly else TRIED))
    start = space.from_unit(training.sampler.uniform(space.size, labels.size))
    single = labeler.solve(labels.parameters, labeler.spent() + TRIAL_SHARE, Local(), start)
    threshold = (labels.objective + WORSE * labels.magnitudes())[: single.size]
    return bool((single.feasible & (single.objective > threshold)).sum() > OFTEN * single.size)


def solve_warm(training: Training, parameters: Tensor, heads: Heads, known: Labels | None) -> Labels:
    """By a refined prediction. Given `known` labels, optima compete, and rival starts may beat it."""

    def steps(search: Search, query: Query) -> Steps[None]:
        rivals = None if known is None else _rivals(search, heads, known.part(slice(-LATEST, None)))
        yield from query.finish(Local() if known is None and not search.costly else None)
        if rivals is None:
            return
        owner = search.everyone(rivals.shape[1] // search.instances)
        if search.costly:
            # Go on only from a rival that already beats the refined prediction.
            before = search.incumbent.key.clone()
            search.evaluate_codes(rivals)
            owner = (search.incumbent.key < before).nonzero()[:, 0]
            rivals = take(search.incumbent.x, owner)
        if len(owner):
            yield from descend(search, rivals, owner, COLD, rivals=False)

    designs = heads.shortlist if known is None else max(heads.shortlist, NEIGHBORS + RANDOM_STARTS)
    job = Job(lambda search, probe: steps(search, Query(search, heads, refine=True)), designs, True, dense=False)
    return training.labeler.run(parameters, 1, lambda count, calls: job)


def _rivals(search: Search, heads: Heads, known: Labels) -> Tensor:
    """(D, K·N)."""
    distances = torch.cdist(heads.domain.scale(search.parameters).T, heads.domain.scale(known.parameters).T)
    neighbors, count = (COSTLY_NEIGHBORS, COSTLY_RANDOM_STARTS) if search.costly else (NEIGHBORS, RANDOM_STARTS)
    nearest = distances.topk(min(neighbors, known.size), largest=False).indices
    return torch.cat([known.x[:, nearest.T], latin_hypercube(search.space, count, 0, search.random)], 1).flatten(1)
