"""Where the next descent begins, by a fit to calls from all over the box.

In turn that is near the best optimum, which follows a rippled or noisy slope down, and anywhere. With discrete
variables it is mostly another discrete part next to the best.
"""

import math

import torch
from torch import Tensor

from nnopt.problem.batches import take
from nnopt.solvers.surrogate import discrete
from nnopt.solvers.surrogate.features import Features
from nnopt.solvers.surrogate.fit import Calls, Fit, Fitter
from nnopt.solvers.surrogate.merit import Merit
from nnopt.solvers.surrogate.probing import normal
from nnopt.solvers.surrogate.stepping import Region, search_fit

FITTED, APART = 120, 0.02  # calls, each at least this far from the rest
CANDIDATES, TOO_NEAR = 300, 0.3  # of which this share is passed over for being nearest to an optimum so far
DISCRETE_TURNS, NEXT_DOOR, DISCRETE_REACH = 4, 24, 0.1  # all but one of so many turns try this many discrete parts


def next_starts(
    features: Features,
    calls: Calls,
    optima: list[int],
    merit: Merit,
    widest: float,
    count: int,
    random: torch.Generator,
) -> tuple[Tensor, float]:
    """Designs and a radius, given the rows of the `optima` so far, with the best first."""
    best, turn, space = optima[0], len(optima), features.space
    plain = torch.eye(features.size, dtype=torch.float64, device="cpu")
    fitter = Fitter(len(calls.functions), features.rates)
    fit = fitter(calls.among(_spread_out(calls.places, best)), calls.places[best], plain, 2 * widest)
    lots = torch.rand((space.size, 1 + CANDIDATES), generator=random, dtype=torch.float64, device="cpu")
    radius = widest * float(0.3 + 0.7 * lots[0, 0])
    if len(space.stepped) and turn % DISCRETE_TURNS:
        x = _next_door(fit, features, calls.x[:, optima], merit, 2 * widest, random)
        if x.shape[1]:
            return x[:, :count], 0.3 * radius
    x = space.from_unit(lots[:, 1:])
    if turn % 2:
        steps = 0.5 * radius / math.sqrt(features.real) * normal(random, CANDIDATES, features.real)
        x = features.moved(calls.x[:, best, None].repeat(1, CANDIDATES), calls.places[best, : features.real] + steps)
    mean, deviations = fit.moments(places := features(x))
    ranks = (mean[0] - 2 * deviations[0]).argsort().argsort()
    ranks = ranks + merit.excess(fit, mean - deviations).sum(0).argsort(stable=True).argsort() * (len(mean) > 1)
    distances = torch.cdist(places, calls.places[optima]).amin(1)
    return x[:, (ranks + CANDIDATES * (distances < distances.quantile(TOO_NEAR))).argsort()[:count]], radius


def _next_door(
    fit: Fit, features: Features, optima: Tensor, merit: Merit, radius: float, random: torch.Generator
) -> Tensor:
    """Discrete parts that no descent has ended in, with the fit's real variables for them, the most hopeful first."""
    rows, best = features.space.stepped, optima[:, :1]
    x = discrete.mutated(features, best.repeat(1, 3 * NEXT_DOOR), DISCRETE_REACH, random).unique(dim=1)
    x = x[:, ~(x[rows, :, None] == optima[rows, None]).all(0).any(1)]
    x = take(x, (features(x) - features(best)).norm(dim=1).argsort()[:NEXT_DOOR])
    if not x.shape[1]:
        return x
    steps = search_fit(fit, Region(features(x), features.real, radius, merit.equalities(fit)))
    hopes = steps.functions[0] - fit.moments(steps.places)[1][0]
    hopes = hopes + 1e3 * merit.excess(fit, steps.functions).sum(0) * ~steps.met
    return features.moved(x, steps.places[:, : features.real])[:, hopes.argsort()]


def _spread_out(places: Tensor, first: int) -> Tensor:
    """Each the farthest from those before it; then in order of their distance from the first."""
    chosen, distances = [first], (places - places[first]).norm(dim=1)
    while len(chosen) < FITTED and distances.max() > APART:
        chosen.append(int(distances.argmax()))
        distances = distances.minimum((places - places[chosen[-1]]).norm(dim=1))
    rows = torch.tensor(chosen, device="cpu")
    return rows[(places[rows] - places[first]).norm(dim=1).argsort(stable=True)]
