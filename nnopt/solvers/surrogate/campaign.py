"""One instance's search: where to call the model next, given every call so far.

A trust region follows the best design, and each step goes to the fit's optimum within it. After a step that fails,
calls go in turn to the optimum of a fit that is tilted by a draw from its own doubt (Thompson sampling), and to where
it knows the least. Further workers get other radii, and further such calls. When a region has nothing left to give,
another descent begins.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.solvers.surrogate import discrete, probing
from nnopt.solvers.surrogate.features import Features
from nnopt.solvers.surrogate.fit import Calls, Fit, Fitter
from nnopt.solvers.surrogate.merit import Merit
from nnopt.solvers.surrogate.region import TrustRegion
from nnopt.solvers.surrogate.restarts import next_starts
from nnopt.solvers.surrogate.stepping import Region, search_fit

FIRST_RADIUS = 0.157  # for each root of the number of coordinates
NEAREST, NEAREST_EACH, MOST_NEAREST = 30, 10, 120  # calls in a fit: so many, and so many for each coordinate
# The share of the objective that is too small to gain; and where other discrete parts are still to be tried.
NEGLIGIBLE, MIXED_NEGLIGIBLE = 1e-10, 1e-5
BEHIND = 0.01  # and for a later descent, the share of how far it is behind the best
NEARLY_MET = 1e-4  # of a limit, for comparing descents
RIVALS = 3  # other discrete parts that each step looks at
# A round of several calls has regions of these multiples of the radius in turn, and this share of calls that only
# explore. Those also replace a step that is within this share of the radius from another.
SIZES, EXPLORING, ALIKE = (1.0, 2.5, 0.4), 0.25, 1e-2


class Setting(NamedTuple):
    features: Features
    equality: Tensor  # (M,)
    spread: float  # of the objective


class _Promise(NamedTuple):
    """Of a round's steps."""

    row: int  # of the first one's call, once it has been made
    gains: list[float]
    lengths: list[float]


class Campaign:
    def __init__(self, setting: Setting, calls: Calls, own: int, best: int, seed: int, radius: float | None) -> None:
        """The first so many `calls` are its `own`. The rest only guide it, and may lie anywhere."""
        self.features, self._equality, self._spread = setting
        self._calls, self._random = calls, torch.Generator().manual_seed(seed)
        self._own = torch.arange(len(calls.places), device="cpu") < own
        self._widest, self._optima = FIRST_RADIUS * math.sqrt(self.features.own), list[int]()
        self._begin(best, radius or self._widest)
        self._local = self.features.allows(calls.places) | self._own

    @property
    def descents(self) -> int:
        """That have ended."""
        return len(self._optima)

    def _begin(self, center: int, radius: float) -> None:
        self._center, self._local = center, torch.zeros_like(self._own)  # the calls that may become the center
        self.region, self._merit = TrustRegion(self.features.size, self.features.real, radius), Merit(self._equality)
        self._fitter = Fitter(len(self._calls.functions), self.features.rates)
        self._promise: _Promise | None = None

    def learn(self, calls: Calls) -> None:
        new = torch.ones(len(calls.places), dtype=torch.bool, device="cpu")
        self._calls = self._calls.joined(calls)
        self._own, self._local = torch.cat([self._own, new]), torch.cat([self._local, new])

    def propose(self, count: int) -> Tensor:
        """Up to this many designs (D, n). There are none once every design has been called."""
        calls, features, random = self._calls, self.features, self._random
        defined = calls.functions[0].isfinite()
        if not (defined & self._local).any():
            lots = torch.rand((features.space.size, count), generator=random, dtype=torch.float64, device="cpu")
            return features.space.from_unit(lots)
        if not defined[self._center]:
            self._center = int((defined & self._local).nonzero()[-1])
        if (
            defined.sum() < min(features.size, 2 * features.space.size) + 2
            and features.space.designs > 4 * features.size
        ):
            return probing.first_steps(features, calls, self._center, self.region.radius, count, random)
        fit, near = self._fit()
        self._review(fit, near)
        if not features.real:
            return discrete.most_hopeful(fit, features, calls, self._own, self._equality, self._center, count, random)
        if not self._answered(center := calls.x[:, self._center, None]):
            return torch.cat([center, self._least_known(fit, count - 1)], 1)
        if self.region.spent:
            self._optima = sorted([*self._optima, self._center], key=self._feasible_objective)
            x, radius = next_starts(features, calls, self._optima, self._merit, self._widest, count, random)
            self._begin(len(self._own), radius)
            return x
        if count == 1 and self.region.failures and not self.region.failures % 2:
            self.region.note_exploration()
            return self._least_known(fit, 1)
        return self._steps(fit, count)

    def _answered(self, x: Tensor) -> Tensor:
        return (x[:, :, None] == self._calls.x[:, None, self._own]).all(0).any(1)

    def _least_known(self, fit: Fit, count: int) -> Tensor:
        center = self._calls.x[:, self._center, None]
        return probing.least_known(fit, self.features, self.region, self._merit, center, count, self._random)

    def _feasible_objective(self, row: int) -> float:
        residuals, sizes = self._calls.functions[1:, row], self._calls.ends[:, row].abs() + 0.01
        met = torch.where(self._equality, residuals.abs(), residuals) <= NEARLY_MET * sizes
        return float(self._calls.functions[0, row]) if met.all() else math.inf

    def _fit(self) -> tuple[Fit, Tensor]:
        """With the rows of the calls that it is made of, the center's first."""
        center, size, metric = self._calls.places[self._center], self.features.size, self.region.metric
        distances = ((self._calls.places - center) @ metric).norm(dim=1)
        distances[self._center] = -1
        distances, near = distances.sort(stable=True)
        near = near[: max(2 * size + 10, min(MOST_NEAREST, NEAREST + NEAREST_EACH * size))]
        # The latest call must be judged, however far it went.
        if not (near == len(self._own) - 1).any():
            near[-1] = len(self._own) - 1
        scale = max(self.region.radius * bool(self.features.real), float(distances[min(size, len(near) - 1)]), 1e-12)
        return self._fitter(self._calls.among(near), center, metric, scale), near

    def _review(self, fit: Fit, near: Tensor) -> None:
        """Moves the center to this descent's best design, and tells the region how the last round has done."""
        usable = (self._local if self.features.real else self._own)[near] & self._calls.functions[0, near].isfinite()
        # Prices hold only nearby. So a design that breaks the limits more than the center does must be a new step.
        excess, promise = self._merit.excess(fit, fit.smoothed).sum(0), self._promise or _Promise(0, [], [])
        stepped = (near >= promise.row) & (near < promise.row + len(promise.gains))
        usable &= (excess <= excess[0]) | stepped
        merits, unit = self._merit(fit, fit.smoothed).where(usable, math.inf), float(fit.units[0])
        self._center = int(near[merits.argmin()]) if usable.any() else self._center
        if self._promise is None:
            return
        (row, gains, lengths), self._promise = self._promise, None
        # The step that did best speaks for the round, if any gained.
        outcomes = merits.where(stepped, math.inf)
        best = int(near[outcomes.argmin()]) - row if outcomes.min() < merits[0] else 0
        promised, length = gains[best], lengths[best]
        gained, objective = (
            float(merits[0] - merits[near >= row].min()) * unit,
            float(self._calls.functions[0, self._center]),
        )
        size = abs(objective) + 1e-4 * min(self._spread, 1)
        negligible = (MIXED_NEGLIGIBLE if len(self.features.space.stepped) else NEGLIGIBLE) * size
        if self._optima:
            negligible = max(negligible, BEHIND * (objective - self._feasible_objective(self._optima[0])))
        negligible /= size if fit.logarithmic[0] else 1
        self.region.review(
            gained, promised, length, float(fit.process.noise[0]) * unit, negligible, len(self._own) - row
        )

    def _steps(self, fit: Fit, count: int) -> Tensor:
        features, region, merit, real = self.features, self.region, self._merit, self.features.real
        center, here = self._calls.x[:, self._center, None], self._calls.places[self._center]
        own = count - int(EXPLORING * count)
        x, tilts = center.repeat(1, own), None
        if len(features.space.stepped):
            x = torch.cat([x, discrete.rivals(fit, features, center, merit.multipliers(fit), RIVALS, self._random)], 1)
        sizes = x.new_tensor([SIZES[place % len(SIZES)] if place < own else 1 for place in range(x.shape[1])])
        if own > len(SIZES) or (count == 1 and region.failures):
            tilts = probing.tilts(fit, region, here, x.shape[1], self._random)
            tilts[:, own:], tilts[:, : len(SIZES) * (count > 1)] = 0, 0
        steps = search_fit(fit, Region(features(x), real, region.radius, merit.equalities(fit), sizes), tilts=tilts)
        met = steps.met[:own].nonzero()[:1, 0]
        merit.reprice(fit, steps.multipliers[:, met[0]] if len(met) else None)
        places = probing.inside(fit, steps, merit.equalities(fit), region.radius, real)
        if steps.met[0] and not (steps.multipliers[:, 0].abs() > 1e-6).any():
            region.reshape(fit, here, count)
        x, (mean, deviations) = features.moved(x, places[:, :real]), fit.moments(torch.cat([places, here[None]]))
        merits = merit(fit, mean)
        if x.shape[1] > own:
            hopes = merits[:-1] - deviations[0, :-1]
            rival = own + int(hopes[own:].argmin())
            if hopes[rival] < hopes[0] and not self._answered(x[:, rival, None]):
                x[:, own - 1] = x[:, rival]
                if count == 1:
                    region.note_detour()
                    return x[:, :1]
        x = x[:, :own]
        stale = self._answered(x) | (torch.cdist(features(x), features(x)) < ALIKE * region.radius).tril(-1).any(1)
        if stale[0]:
            region.note_standstill()
        else:
            gains, lengths = (
                (merits[-1] - merits[:own]).relu() * fit.units[0],
                ((places[:own] - here) @ fit.metric).norm(dim=1),
            )
            self._promise = _Promise(len(self._own), gains[~stale].tolist(), lengths[~stale].tolist())
        x = x[:, ~stale]
        if x.shape[1] == count:
            return x
        if stale[0]:
            return torch.cat([x, self._least_known(fit, count - x.shape[1])], 1)
        # The next step is best served by calls around this one, about as far off as it is long.
        share = min(1, max(ALIKE, float(lengths[0]) / region.radius))
        return torch.cat(
            [x, probing.least_known(fit, features, region, merit, x[:, :1], count - x.shape[1], self._random, share)], 1
        )
