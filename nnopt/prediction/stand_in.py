"""Training on few calls. One fit over variables and parameters stands in for a costly model, and gives the labels.

1. A share of the calls fills the box, less any that earlier runs have made.
2. Each round finds the fit's optima for new parameters, and calls the model at and around them.
3. A network learns those optima, and the model judges its designs. That measures the error of the two together.
4. The labels are found again, with each limit tightened by its error, and the network learns those.
"""

import math
from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from nnopt.prediction.labels import Labels
from nnopt.prediction.multi_head.heads import Heads
from nnopt.prediction.training import Training
from nnopt.problem.batches import finite
from nnopt.solvers.local.starts import stratified
from nnopt.solvers.surrogate.features import Features
from nnopt.solvers.surrogate.fit import Calls, Fit, Fitter
from nnopt.solvers.surrogate.merit import Merit
from nnopt.solvers.surrogate.stepping import Region, Steps, search_fit

MOST_CALLS, TUNING_CALLS = 1500, 400  # in the fit, and in finding its settings
MOST_INPUTS = 30  # of the fit: variables and parameters
FILLING, ROUNDS, MEASURING = 0.35, 3, 0.1  # shares of the calls, and rounds that share the rest
SCATTER = 0.04  # of the box, around an optimum, for half of a round's calls
CALLING_TIME = 0.8  # the share of a deadline that the calls may take
ROOM = 5  # calls that are left for each one of a portion, so that an outage can be told from designs that fail
FEWEST_LABELS, AT_ONCE = 200, 2**22  # otherwise one for each call; and the elements of a search of the fit
# The share of a limit's errors that its margin covers, where it is within this of binding.
COVERED, BINDING = 0.95, 1e-3
SEVERAL, OFTEN = 0.02, 0.05  # of the objective's variation between two starts' optima, in this share of the cases

# From labels, whether optima compete, and the network so far.
Learn = Callable[[Labels, bool, Heads | None], Heads]


def suits(training: Training) -> bool:
    """Whether labels from the model itself would be too few, or too rough."""
    model, space = training.model, training.space
    few = _affordable(training) <= 3 * MOST_CALLS or model.facts.rough
    fits = not len(space.stepped) and 0 < len(space.free) <= MOST_INPUTS - training.inputs
    return model.calls.costly and few and fits and training.given is None and not model.facts.hopeless


def _affordable(training: Training) -> float:
    """Designs, each of which takes a call for every replication."""
    return training.budget.remaining / training.model.calls.replications


class StandIn:
    def __init__(self, training: Training) -> None:
        problem, self._training, self._limits = training.model.problem, training, training.model.facts.limits
        self._designs, self._parameters = map(Features, problem.spaces(torch.device("cpu")))
        self._fitter = Fitter(1 + self._limits.count, torch.cat([self._designs.rates, self._parameters.rates]))
        self._merit, self._calls = Merit(self._limits.equality[:, 0].cpu()), list[Calls]()
        self._optima = torch.empty(0, self._designs.size + self._parameters.size, dtype=torch.float64, device="cpu")
        self.calls, self.error, self._several = 0, math.nan, False

    def train(self, learn: Learn) -> Heads:
        training, sampler = self._training, self._training.sampler
        total = int(min(_affordable(training), MOST_CALLS))
        count, earlier = int(FILLING * total), training.model.earlier_count
        if known := training.model.earlier(sampler.draw(earlier)):
            self._note(*known)
        unit = stratified(sampler.uniform, training.size, count := max(total // 20, count - earlier))
        self._call(training.space.from_unit(unit), sampler.draw(count), FILLING)
        for until in torch.linspace(FILLING, 1 - MEASURING, ROUNDS + 1, device="cpu")[1:].tolist():
            if training.labeler.spent() >= 1:
                break
            parameters = sampler.draw(max(1, int(((1 - MEASURING) * total - count) / ROUNDS)))
            places = self._solved(self._fit(), parameters).places[:, : self._designs.size]
            steps = SCATTER * (2 * sampler.uniform(*places.shape).cpu() - 1)
            places = places + steps * (torch.arange(len(places), device="cpu") % 2)[:, None]
            self._call(self._codes(places), parameters, until)

        labels = FEWEST_LABELS if training.labeler.spent() >= 1 else max(FEWEST_LABELS, total, min(earlier, MOST_CALLS))
        fit, parameters = self._fit(), sampler.draw(labels)
        optima = self._solved(fit, parameters)
        heads = learn(self._labels(optima, parameters), self._several, None)
        if training.labeler.spent() >= 1:
            return heads
        margins = self._measured(fit, heads, max(1, int(MEASURING * total)))
        if margins.any() and not training.labeler.stopped:
            heads = learn(self._labels(self._search(fit, optima.places, margins), parameters), self._several, heads)
        return heads

    def _codes(self, places: Tensor) -> Tensor:
        nominal = self._designs.space.nominal.repeat(1, len(places))
        return self._designs.moved(nominal, places[:, : self._designs.size]).to(self._training.device)

    def _call(self, x: Tensor, parameters: Tensor, until: float | None = None) -> Calls | None:
        """Under a deadline, they end at this share of the time for calls."""
        labeler, parts, done = self._training.labeler, list[Labels](), 0
        share = CALLING_TIME * until if until and labeler.budget.timed else 1
        while not parts or (done < x.shape[1] and labeler.spent() < share):
            portion = slice(done, done := done + int(max(1, min(x.shape[1], _affordable(self._training) / ROOM))))
            parts.append(labeler.verify(parameters[:, portion], x[:, portion], share, afresh=False))
        labels = reduce(Labels.joined, parts)
        made = labels.where(labels.evaluations > 0)
        self.calls += made.size
        return self._note(made.x, made.parameters, made.values) if made.size else None

    def _note(self, x: Tensor, parameters: Tensor, values: Tensor) -> Calls:
        places = torch.cat([self._designs(x.cpu()), self._parameters(parameters.cpu())], 1)
        calls = Calls.of(x, places, self._limits.judge(values), self._limits)
        self._calls.append(calls := calls.among(places.isfinite().all(1).nonzero()[:, 0]))
        return calls

    def _fit(self) -> Fit:
        """About the latest call, which is near an optimum. Its settings come from calls of every round."""
        calls = self._calls[-1]
        for earlier in self._calls[-2::-1]:
            calls = calls.joined(earlier)
        rows = torch.arange(min(len(calls.places), MOST_CALLS), device="cpu")
        if not (defined := calls.functions[0, rows].isfinite()).any():
            raise ValueError(f"there is nothing to learn: all {len(rows)} calls to the simulator failed")
        center, metric = calls.places[defined.nonzero()[0, 0]], torch.eye(calls.places.shape[1], device="cpu").double()
        self._fitter(calls.among(rows[:: -(-len(rows) // TUNING_CALLS)]), center, metric, 0.5, steps=6)
        return self._fitter(calls.among(rows), center, metric, 0.5, steps=0)

    def _search(self, fit: Fit, starts: Tensor, margins: Tensor | None = None) -> Steps:
        real, count = self._designs.size, max(1, AT_ONCE // (fit.process.weights.numel() * starts.shape[1]))
        regions = (Region(part, real, 2 * math.sqrt(real), self._merit.equalities(fit)) for part in starts.split(count))
        parts = [search_fit(fit, region, margins) for region in regions]
        return Steps(*(torch.cat(field, 0 if place == 0 else -1) for place, field in enumerate(zip(*parts))))

    def _solved(self, fit: Fit, parameters: Tensor) -> Steps:
        """From the optimum so far with the nearest parameters, and unless that has always done, from random designs."""
        given, real = self._parameters(parameters.cpu()), self._designs.size
        first = not len(self._optima)
        starts = [self._training.sampler.uniform(len(given), real).cpu() for _ in range(2 * first + self._several)]
        if not first:
            starts.insert(0, self._optima[torch.cdist(given, self._optima[:, real:]).argmin(1), :real])
        found = self._search(fit, torch.cat([torch.cat([start, given], 1) for start in starts]))
        merits = self._merit(fit, found.functions).view(len(starts), -1)
        met = found.met.view_as(merits).all(0)
        self._several |= bool(((merits.amax(0) - merits.amin(0) > SEVERAL) & met).double().mean() > OFTEN)
        best = merits.argmin(0) * len(given) + torch.arange(len(given), device="cpu")
        found = Steps(found.places[best], found.functions[:, best], found.multipliers[:, best], found.met[best])
        self._optima = found.places[found.met] if found.met.any() else found.places
        return found

    def _labels(self, optima: Steps, parameters: Tensor) -> Labels:
        """If the fit has no feasible design for any, the nearest to it, since a query may yet find one."""
        x, met = self._codes(optima.places), (optima.met | ~optima.met.any()).to(parameters.device)
        nothing = torch.zeros_like(x[0])
        return Labels(parameters, x, x[:0], x[:0], nothing, met, nothing, nothing.long(), ~met).where(met)

    def _measured(self, fit: Fit, heads: Heads, count: int) -> Tensor:
        """Margins (K, 1), from what the model makes of the network's designs. Also sets the fit's own `error`."""
        training, margins = self._training, torch.zeros_like(fit.offsets)
        parameters = training.sampler.draw(count)
        if (calls := self._call(heads.candidates(training.space, parameters, parameters, 1).x, parameters)) is None:
            return margins
        optima = self._solved(fit, parameters[:, : len(calls.places)])  # the budget may have cut the last ones
        real, fitted = fit.functions_of(calls), fit.moments(calls.places)[0]
        self.error = float((real[0] - fitted[0]).abs().nanmedian() * fit.units[0])
        self.error /= 1 if fit.logarithmic[0] else float(calls.functions[0].abs().nanmedian())
        binding = (optima.functions[: len(real)] > -BINDING) & optima.met
        excess = (real - optima.functions[: len(real)]).abs().where(binding, math.nan)
        margins[1 : len(real), 0] = finite(excess[1:].nanquantile(COVERED, 1)) if len(real) > 1 else 0
        return margins * ~torch.nn.functional.pad(self._merit.equalities(fit), (1, 0))[:, None]
