"""What a campaign begins with: its instance's own calls, and any from earlier runs, at whatever parameters."""

from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.engine.search import Search
from nnopt.problem.batches import columns
from nnopt.problem.limits import Limits
from nnopt.problem.ranking import UNDEFINED, Evaluation
from nnopt.solvers.surrogate.campaign import Campaign, Setting
from nnopt.solvers.surrogate.features import Features
from nnopt.solvers.surrogate.fit import Calls

# Calls at other parameters are used if at most this many of those differ, and if there are this many for each.
MOST_VARYING, CALLS_PER_VARYING = 20, 8


class Answered(NamedTuple):
    x: Tensor
    found: Evaluation

    @staticmethod
    def best_of(search: Search, row: int) -> Answered:
        best = search.incumbent
        return Answered(best.x[:, row, None].clone(), search.limits.judge(best.values[:, row, None].clone()))

    def joined(self, other: Answered) -> Answered:
        found = Evaluation(*(torch.cat(pair, -1) for pair in zip(self.found, other.found)))
        return Answered(torch.cat([self.x, other.x], 1), found)

    def calls(self, features: Features, limits: Limits) -> Calls:
        return Calls.of(self.x, features(self.x.cpu()), self.found, limits)


def campaign_for(search: Search, features: Features, row: int, own: Answered, radius: float | None) -> Campaign:
    limits, parameters, keys = search.limits, search.parameters[:, row, None], own.found.key.cpu()
    if (earlier := search.model.earlier(parameters)) is None:
        calls = own.calls(features, limits)
    else:
        x, theirs, values = earlier
        features, places = _placed(search, features, x.cpu(), theirs.cpu(), parameters.cpu())
        repeats = (x[:, :, None] == own.x[:, None]).all(0).any(1).cpu() & features.allows(places)
        kept = (places.isfinite().all(1) & ~repeats).nonzero()[:, 0]
        found = columns(limits.judge(values), kept.to(x.device))
        calls = own.calls(features, limits).joined(Calls.of(x.cpu()[:, kept], places[kept], found, limits))
        keys = torch.cat([keys, found.key.cpu().where(features.allows(places[kept]), UNDEFINED)])
    setting = Setting(features, limits.equality[:, 0].cpu(), limits.spread)
    return Campaign(setting, calls, own.x.shape[1], int(keys.argmin()), int(search.seeds[row]), radius)


def _placed(search: Search, features: Features, x: Tensor, theirs: Tensor, ours: Tensor) -> tuple[Features, Tensor]:
    """Features with the parameters that differ, and the earlier calls' places in them: NaN for those of no use."""
    same, scaling = (theirs == ours).all(0), Features(search.model.problem.spaces(x.device)[1])
    there, here = scaling(theirs), scaling(ours)[0]
    varying = (there != here).any(0)
    count = int(varying.sum())
    if count > MOST_VARYING or (~same).sum() < CALLS_PER_VARYING * count or not count:
        return features, features(x).where(same[:, None], torch.nan)
    return features.beside(here[varying], scaling.rates[varying]), torch.cat([features(x), there[:, varying]], 1)
