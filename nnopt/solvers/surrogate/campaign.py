"""One instance's search: where to call the model next, given every call so far.

A trust region follows the best design, and each step goes to the fit's optimum within it. After a step that fails, the
fit is tilted by a draw from its own uncertainty (Thompson sampling), or the call goes where it knows least. When a region
has nothing left to gain, the search begins again at the most hopeful place that is far from the optima so far.
"""

import math
import os
from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.nlp.projection import project
from nnopt.solvers.surrogate import discrete
from nnopt.solvers.surrogate.features import Features
from nnopt.solvers.surrogate.fit import Calls, Fit, Fitter
from nnopt.solvers.surrogate.process import Mean
from nnopt.solvers.surrogate.stepping import Region, Steps, search_fit

P = dict(first=0.25, shrink=0.7, grow=2.0, near=6, most=120, margin=1.0, tilt=1.0, init=1.0, noisy=0.95, explore=2, least=1e-7, wide=0.5, stall=4, floor=0.3, behind=0.01, hop=2, quiet=0.02) | eval(os.environ.get("P", "{}"))
WIDEST = 0.5  # radius, for each root of the number of coordinates
PENALTY = 2.0  # times the multipliers
RESTART_CANDIDATES = 300


class Setting(NamedTuple):
    """What all of a batch's campaigns share."""

    features: Features
    equality: Tensor  # (M,)
    spread: float  # of the objective


class Campaign:
    def __init__(self, setting: Setting, calls: Calls, own: int, best: int, seed: int, radius: float | None = None) -> None:
        """The first so many `calls` are its `own`. The rest only guide it, and may lie anywhere."""
        self.features, self._equality, self._spread = setting
        self._random, self.calls = torch.Generator().manual_seed(seed), calls
        self._own = torch.arange(len(calls.places), device="cpu") < own
        self._fitter, self._size = Fitter(len(calls.functions), self.features.rates), self.features.size
        self._first_radius = P["first"] * math.sqrt(self.features.own / 5)
        self._optima: list[int] = []
        self._record = math.inf
        self._begin(best, radius or self._first_radius)
        self._local = self._local | self.features.allows(calls.places)

    @property
    def descents(self) -> int:
        """That have ended."""
        return len(self._optima)

    def _begin(self, center: int, radius: float) -> None:
        self._center, self.radius, self._failures, self._idle = center, radius, 0, 0
        self._promised: tuple[int, int, float, float] | None = None
        self._prices: Tensor | None = None
        self._local = torch.arange(len(self._own), device="cpu") == center

    def learn(self, calls: Calls) -> None:
        flags = torch.ones(len(calls.places), dtype=torch.bool, device="cpu")
        self.calls = self.calls.joined(calls)
        self._own, self._local = torch.cat([self._own, flags]), torch.cat([self._local, flags])

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random, dtype=torch.float64, device="cpu")

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._random, dtype=torch.float64, device="cpu")

    def propose(self, count: int) -> Tensor:
        """Designs (D, count)."""
        calls, features = self.calls, self.features
        defined = calls.functions[0].isfinite()
        defined &= self._own | self._local
        if not defined.any():
            return features.space.from_unit(self._uniform(features.space.size, count))
        if not defined[self._center]:
            self._center = int(defined.nonzero()[-1])
            self._local[self._center] = True
        if (lacking := int(P["init"] * min(self._size, 2 * features.space.size)) + 2 - int(calls.functions[0].isfinite().sum())) > 0:
            return self._scattered(count, lacking)
        fit, near = self._fit()
        self._review(fit, near)
        if not features.real:
            return discrete.most_hopeful(fit, features, self.calls, self._own, self._equality, self._center, count, self._random)
        if not self._answered(center := self.calls.x[:, self._center, None]):
            return torch.cat([center, self._explored(fit, count - 1)], 1)
        if self.radius < P["least"] or self._idle > P["stall"] + self._size:
            return self._again(count)
        return self._stepped(fit, count)

    def _answered(self, x: Tensor) -> Tensor:
        return (x[:, :, None] == self.calls.x[:, None, self._own]).all(0).any(1)

    def _scattered(self, count: int, lacking: int) -> Tensor:
        """Steps from the center in the directions that the calls so far span the least."""
        features, center = self.features, self.calls.x[:, self._center, None]
        x = discrete.mutated(features, center.repeat(1, count), 1.0, self._random, every=True)
        if not features.real:
            return x
        apart = (self.calls.places - self.calls.places[self._center])[:, : features.real]
        apart = torch.cat([apart.nan_to_num(), 1e-3 * self._normal(features.real, features.real)])
        directions = torch.linalg.svd(apart, full_matrices=False).Vh.flip(0).repeat(count, 1)[:count]
        directions = directions + self._normal(count, features.real) * (torch.arange(count) >= features.real)[:, None]
        return features.moved(x, self._inside(self.radius * directions / directions.norm(dim=1, keepdim=True)))

    def _inside(self, steps: Tensor) -> Tensor:
        """The center's real coordinates after these steps, each turned back where it would leave the box."""
        center = self.calls.places[self._center, : self.features.real].clamp(0, 1)
        return (center + steps).where((center + steps - 0.5).abs() <= 0.5, center - steps).clamp(0, 1)

    def _fit(self) -> tuple[Fit, Tensor]:
        center = self.calls.places[self._center]
        distances, near = (self.calls.places - center).norm(dim=1).sort(stable=True)
        near = near[: max(2 * self._size + 10, min(P["most"], P["near"] * self._size + 30))]
        if self._promised and not (near == self._promised[0]).any():
            near[-1] = self._promised[0]
        scale = max(self.radius * bool(self.features.real), float(distances[min(self._size, len(near) - 1)]), 1e-12)
        return self._fitter(self.calls.among(near), center, scale), near

    def _merits(self, fit: Fit, functions: Tensor) -> Tensor:
        """An exact penalty function, with prices from the last step's multipliers."""
        excess = self._excess(functions)
        if self._prices is None or len(self._prices) != len(excess):
            return functions[0] + 1e3 * excess.sum(0)
        prices = (self._prices * fit.units[1:] / fit.units[0]).clamp(0.1, 1e8)
        return functions[0] + prices @ excess

    def _excess(self, functions: Tensor) -> Tensor:
        return torch.where(self._equalities(len(functions))[:, None], functions[1:].abs(), functions[1:].relu())

    def _equalities(self, functions: int) -> Tensor:
        return torch.nn.functional.pad(self._equality, (0, functions - 1 - len(self._equality)))

    def _review(self, fit: Fit, near: Tensor) -> None:
        """Moves the center to the best design of this descent, and sets the radius by how the last step has done."""
        usable = (self._local if self.features.real else self._own)[near] & self.calls.functions[0, near].isfinite()
        merits = self._merits(fit, fit.smoothed).where(usable, math.inf)
        before, self._center = merits[0], int(near[merits.argmin()]) if usable.any() else self._center
        if self._promised is None:
            return
        (row, _, promised, length), self._promised = self._promised, None
        gained, noise = float(before - merits[near == row][0]) * float(fit.units[0]), float(fit.process.noise[0] * fit.units[0])
        if gained > 0.1 * promised:
            self._failures = 0
            if gained > 0.6 * promised:
                self.radius = max(self.radius * P["shrink"], min(P["grow"] * length, P["wide"] * math.sqrt(self._size)))
            else:
                self.radius = max(self.radius * P["shrink"], length)
        else:
            self._failures += 1
            if abs(gained - promised) < 2 * noise:
                self.radius *= P["noisy"]
            else:
                self.radius = max(P["floor"] * self.radius, min(P["shrink"] * self.radius, 4 * length))
        tiny = 1e-11 * (1 if fit.logarithmic[0] else abs(float(self.calls.functions[0, self._center])) + 1e-4 * min(self._spread, 1))
        objective = float(self.calls.functions[0, self._center])
        if len(self.features.space.stepped):
            tiny *= 1e5
        behind = objective - self._record
        if behind > 0:
            tiny = max(tiny, P["behind"] * (behind / abs(objective) if fit.logarithmic[0] else behind))
        self._idle = self._idle + (1 + 2 * (promised < tiny)) if not gained > max(tiny, P["quiet"] * noise) else 0

    def _stepped(self, fit: Fit, count: int) -> Tensor:
        features, center = self.features, self.calls.x[:, self._center, None]
        if self._failures and self._failures % P["explore"] == 0 and count == 1:
            self._failures += 1
            return self._explored(fit, 1)
        here, real = self.calls.places[self._center], features.real
        x = center.repeat(1, count)
        if len(features.space.stepped):
            x = torch.cat([x, discrete.rivals(fit, features, center, self._prices, 3, self._random)], 1)
        places = features(x)
        region = Region(places, real, self.radius, self._equalities(len(fit.units)))
        tilts = self._tilts(fit, here, len(places))
        tilts[:, count:] = 0
        if not self._failures:
            tilts[:, 0] = 0
        steps = search_fit(fit, region, places.new_zeros(len(fit.units), len(places)), tilts if tilts.any() else None)
        if steps.met[0]:
            needed = PENALTY * steps.multipliers[:, 0].abs() * fit.units[0] / fit.units[1:]
            same = self._prices is not None and len(self._prices) == len(needed)
            self._prices = needed.maximum((needed + self._prices) / 2) if same else needed
        else:
            self._prices = None
        moved, deviations = self._safer(fit, steps, region)
        x, (mean, _) = features.moved(x, moved[:, :real]), fit.moments(torch.cat([moved, here[None]]))
        merits = self._merits(fit, mean)
        if len(places) > count:
            hopes = merits[:-1] - deviations[0] - self._merits(fit, mean + deviations.new_zeros(1))[:-1] * 0
            rival = count + int(hopes[count:].argmin())
            if hopes[rival] < hopes[0] and not self._answered(x[:, rival, None]):
                x[:, count - 1] = x[:, rival]
                if count == 1:
                    self._idle += 1
                    return x[:, :1]
        x, length = x[:, :count], float((moved[0] - here).norm())
        stale = self._answered(x) | (x[:, :, None] == x[:, None]).all(0).tril(-1).any(1)
        if stale.any():
            x[:, stale] = self._explored(fit, int(stale.sum()))
        if stale[0]:
            self.radius, self._idle = self.radius * P["floor"], self._idle + 2
        else:
            self._promised = len(self._own), 0, max(float((merits[-1] - merits[0]) * fit.units[0]), 0), length
        return x

    def _tilts(self, fit: Fit, here: Tensor, count: int) -> Tensor:
        """(K, count, F): draws of how each function's change across the radius may differ from the fit's."""
        real = self.features.real
        if count == 1 and not self._failures:
            return here.new_zeros(len(fit.units), 1, real)
        inward = torch.where(here[:real] > 0.5, -1.0, 1.0)
        steps = torch.nn.functional.pad((self.radius * inward).diag(), (0, self._size - real, 1, 0))
        both = fit.process.covariance(fit.at(here + 0.5 * steps))
        values, vectors = torch.linalg.eigh(both[:, 1:, 1:] - both[:, :1, 1:] - both[:, 1:, :1] + both[:, :1, :1])
        draws = (vectors * values.relu().sqrt()[:, None]) @ self._normal(len(both), real, count)
        return 2 * P["tilt"] * draws.mT * inward

    def _safer(self, fit: Fit, steps: Steps, region: Region) -> tuple[Tensor, Tensor]:
        """The steps' ends, moved inside each inequality by the fit's doubt there; and those deviations."""
        places, real = steps.places, region.real
        deviations = fit.moments(places)[1]
        if len(deviations) == 1:
            return places, deviations
        doubt = deviations.hypot(fit.process.noise[:, None]).minimum(places.new_tensor(0.3 * self.radius / fit.scale))
        residuals = steps.functions[1:] + (P["margin"] * doubt[1:] + 1e-9) * ~region.equality[:, None]
        gradients = Mean(fit.process)(fit.at(places))[1][1:, :, :real].mT * (self.radius / fit.scale)
        low, high = (((end - places[:, :real].T) / self.radius).clamp(-0.3, 0.3) for end in (0, 1))
        # Variables that the search has put on a bound stay there.
        held = ((places[:, :real] == 0) | (places[:, :real] == 1)).T
        shift = project(0 * low, residuals, gradients * ~held, region.equality[:, None], low, high) * steps.met
        return places + torch.nn.functional.pad(self.radius * shift.T, (0, self._size - real)), deviations

    def _explored(self, fit: Fit, count: int) -> Tensor:
        """Designs at the radius, where the fit knows the least of the merit."""
        features, center = self.features, self.calls.x[:, self._center, None]
        if not count:
            return center[:, :0]
        directions = self._normal(8 * features.real + count, features.real)
        real = self._inside(self.radius * directions / directions.norm(dim=1, keepdim=True))
        x = features.moved(center.repeat(1, len(real)), real)
        deviations = fit.moments(features(x))[1]
        deviations[0] += self._merits(fit, deviations).sub(deviations[0]).clamp(max=1e6)
        return x[:, deviations[0].topk(count).indices]

    def _again(self, count: int) -> Tensor:
        """The first designs of a new descent."""
        features, calls = self.features, self.calls
        self._optima.append(self._center)
        self._record = min(self._record, self._feasible_objective(self._center))
        best = min(self._optima, key=self._feasible_objective)
        self._fitter = Fitter(len(calls.functions), features.rates)
        fit = self._fitter(calls.among(_spread_out(calls.places, best, P["most"])), calls.places[best], self._first_radius * 2)
        radius = self._first_radius * float(0.3 + 0.7 * self._uniform(1))
        if len(features.space.stepped) and len(self._optima) % 4 and (x := self._next_door(fit, best, count)).shape[1]:
            self._begin(len(self._own), 0.3 * radius)
            return x
        x = features.space.from_unit(self._uniform(features.space.size, RESTART_CANDIDATES))
        if len(self._optima) % 2 == P["hop"]:
            x = features.moved(calls.x[:, best, None].repeat(1, RESTART_CANDIDATES), calls.places[best, : features.real] + 0.5 * radius * self._normal(RESTART_CANDIDATES, features.real) / math.sqrt(features.real))
        places = features(x)
        mean, deviations = fit.moments(places)
        hopes = (mean[0] - 2 * deviations[0]).argsort().argsort() + self._excess(mean - deviations).sum(0).argsort(stable=True).argsort() * (len(mean) > 1)
        distances = torch.cdist(places, calls.places[self._optima]).amin(1)
        chosen = (hopes + RESTART_CANDIDATES * (distances < distances.quantile(0.3))).topk(count, largest=False).indices
        self._begin(len(self._own), radius)
        return x[:, chosen]

    def _feasible_objective(self, row: int) -> float:
        functions = self.calls.functions[:, row, None]
        near = self._excess(functions)[:, 0] <= 1e-4 * (self.calls.ends[:, row].abs() + 1e-2)
        return float(functions[0]) if near.all() else math.inf

    def _next_door(self, fit: Fit, best: int, count: int) -> Tensor:
        """Discrete parts near the best design's that no descent has ended in, with the fit's real variables for them."""
        features, rows = self.features, self.features.space.stepped
        x = discrete.mutated(features, self.calls.x[:, best, None].repeat(1, 60), 0.1, self._random).unique(dim=1)
        x = x[:, ~(x[rows, :, None] == self.calls.x[rows][:, None, self._optima]).all(0).any(1)]
        x = x[:, (features(x) - self.calls.places[best]).norm(dim=1).argsort()[:24]]
        if not x.shape[1]:
            return x
        region = Region(features(x), features.real, 2 * self._first_radius, self._equalities(len(fit.units)))
        steps = search_fit(fit, region, x.new_zeros(len(fit.units), x.shape[1]))
        hopes = steps.functions[0] - fit.moments(steps.places)[1][0] + 1e3 * self._excess(steps.functions).sum(0) * ~steps.met
        return features.moved(x, steps.places[:, : features.real])[:, hopes.argsort()[:count]]


def _spread_out(places: Tensor, first: int, count: int) -> Tensor:
    """Each the farthest from those before it; then in order of their distance from the first."""
    chosen, distances = [first], (places - places[first]).norm(dim=1)
    while len(chosen) < count and distances.max() > 0.02:
        chosen.append(int(distances.argmax()))
        distances = distances.minimum((places - places[chosen[-1]]).norm(dim=1))
    rows = torch.tensor(chosen, device="cpu")
    return rows[(places[rows] - places[first]).norm(dim=1).argsort(stable=True)]
