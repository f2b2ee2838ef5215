"""Searching a fit over whole numbers and parts, by trying many of them."""

import math

import torch
from torch import Tensor

from nnopt.problem.batches import take
from nnopt.solvers.surrogate.features import Features
from nnopt.solvers.surrogate.fit import Calls, Fit

CANDIDATES, PARENTS, GENERATIONS = 400, 8, 3
RIVAL_CANDIDATES = 60


def mutated(features: Features, x: Tensor, reach: float, random: torch.Generator, every: bool = False) -> Tensor:
    """Designs (D, n) with some discrete variables changed, by steps of all lengths up to this share of the range."""
    space, x = features.space, x.clone()
    if not len(rows := space.stepped):
        return x
    lots, lengths, signs = torch.rand((3, len(rows), x.shape[1]), generator=random, dtype=x.dtype, device="cpu")
    changed = (lots == lots.amin(0)) | (lots < 1 / len(rows)) | every
    steps = (1 + reach * space.width[rows]) ** (lengths.sqrt() if every else lengths)
    steps = steps.floor() * torch.where(signs < 0.5, -1, 1)
    moved = x[rows] + steps
    moved = moved.where((moved >= space.low[rows]) & (moved <= space.high[rows]), x[rows] - steps)
    x[rows] = moved.clamp(space.low[rows], space.high[rows]).where(changed, x[rows])
    # A part's neighbors by its other properties may lie anywhere in the table.
    for row, count in features.parts:
        anywhere = torch.randint(count, x.shape[1:], generator=random, device="cpu")
        place = int((rows == row).nonzero())
        x[row] = torch.where(changed[place] & (lengths[place] > 0.5), anywhere, x[row])
    return x


def rivals(
    fit: Fit, features: Features, center: Tensor, multipliers: Tensor | None, count: int, random: torch.Generator
) -> Tensor:
    """Other discrete parts for the center, which promise the most once the real variables have followed them."""
    x = mutated(features, center.repeat(1, RIVAL_CANDIDATES), 1.0, random).unique(dim=1)
    x = x[:, (x != center).any(0)]
    mean, deviations = fit.moments(features(x))
    if multipliers is None:
        scores = mean[1:].relu().sum(0) * 1e3 + mean[0] - deviations[0]
    else:
        scores = mean[0] - deviations[0] + multipliers @ mean[1:]
    return take(x, scores.argsort()[:count])


def most_hopeful(
    fit: Fit,
    features: Features,
    calls: Calls,
    own: Tensor,
    equality: Tensor,
    center: int,
    count: int,
    random: torch.Generator,
) -> Tensor:
    """Designs that have not been answered, by expected improvement times the chance of meeting the limits.

    That is Schonlau, Welch and Jones's criterion (1998). With nothing feasible yet, only the chance counts.
    """
    tried = {tuple(design) for design in calls.x[:, own].T.tolist()}
    residuals = calls.functions[1:, center]
    feasible = bool((torch.where(equality, residuals.abs(), residuals) <= 1e-8 * calls.ends[:, center].abs()).all())
    best = float(fit.moments(calls.places[center, None])[0][0])
    parents, scores = calls.x[:, center, None], calls.x.new_empty(0)
    found = parents[:, :0]
    for generation in range(GENERATIONS):
        x = mutated(features, parents.repeat(1, CANDIDATES // parents.shape[1]), 1.0, random)
        if not generation:
            anywhere = torch.rand((len(x), CANDIDATES // 2), generator=random, dtype=x.dtype, device="cpu")
            x = torch.cat([x, features.space.from_unit(anywhere), calls.x[:, ~own][:, :CANDIDATES]], 1)
            x = x.clamp(features.space.low, features.space.high)
        fresh = dict.fromkeys(design for design in map(tuple, x.T.tolist()) if design not in tried)
        if fresh:
            tried |= fresh.keys()
            x = x.new_tensor(list(fresh)).T
            found, scores = (
                torch.cat([found, x], 1),
                torch.cat([scores, _hope(fit, features(x), equality, best, feasible)]),
            )
            parents = torch.cat([calls.x[:, center, None], found[:, scores.argsort(descending=True)[:PARENTS]]], 1)
    return found[:, scores.argsort(descending=True)[:count]]


def _hope(fit: Fit, places: Tensor, equality: Tensor, best: float, feasible: bool) -> Tensor:
    """The criterion's logarithm, with the heavy tails that a fit's errors really have."""
    mean, deviations = fit.moments(places)
    deviations = deviations.hypot(fit.process.noise[:, None])
    scores = torch.cat([best - mean[:1], -mean[1:]]) / deviations
    scores[1 : 1 + len(equality)][equality] = -scores[1 : 1 + len(equality)][equality].abs()
    scores = torch.where(scores < -2, -2 - (-1 - scores).clamp(min=1).log() * 2, scores)
    chances = torch.special.log_ndtr(scores[1:]).sum(0)
    gains = scores[0] * torch.special.ndtr(scores[0]) + (-scores[0].square() / 2).exp() / math.sqrt(2 * math.pi)
    return chances + (deviations[0] * gains).clamp(min=1e-300).log() * feasible  # type: ignore[no-any-return]
