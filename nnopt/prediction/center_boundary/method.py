"""The predictor of Wu Shihui, Zhou Yu, Li Zhengxin, Liu Xiaodong and He Bo, "Approach to simulation optimization of
time-varying parameters system based on neural network", Systems Engineering and Electronics 45(2):472–480, 2023.

Offline, in `CenterBoundary.fit`:
    1. Draw parameter sets, and solve each.
    2. Split them: *boundary* if the optimum has a variable on a bound, else *center*.
    3. Fit one network, parameters → optimum, to each set by Levenberg–Marquardt. If a set is tiny, fit one to all.
Online, where `CenterAndBoundary.candidates` gives the designs, and `prediction.online` evaluates and refines them:
    4. A parameter set that is in the training data returns its stored optimum. Otherwise evaluate both networks'
       designs, and keep the better.
    5. If time allows, refine it locally.

Departures:
- Labels come from the default solver, and answers are repaired, verified and refined like any other predictor's.
- A tenth of each set is held out to stop the fit, lest a small set be overfitted.
"""

import itertools
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nnopt.prediction.center_boundary import levenberg_marquardt
from nnopt.prediction.continuing import carried_over
from nnopt.prediction.domain import Domain
from nnopt.prediction.labels import Labels
from nnopt.prediction.networks import ACTIVATIONS, Network, fresh_layers
from nnopt.prediction.proposer import USUAL_PRECISION, Candidates, Proposer, State
from nnopt.prediction.training import Training
from nnopt.problem.checks import check_count, check_option
from nnopt.problem.space import Space

TINY = 0.02  # a set with less than this share of the samples is too small for a network of its own
MAX_WEIGHTS = 6_000  # since a step factorizes a matrix of this order
# Beyond this many multiplications for JᵀJ, a fit uses only part of the samples, but at least this many.
ITERATION_WORK, FEWEST_SAMPLES = 1e10, 100
# Every tenth sample is held out, if that makes this many. A fit ends after this many steps without a gain on them.
HELD_EVERY, FEWEST_HELD, PATIENCE = 10, 10, 25


@dataclass(frozen=True)
class CenterBoundary:
    """The published method.

    Attributes:
        layers: the widths of the hidden layers. The output layer is linear.
        activations: "tanh", "logistic", "relu" or "silu": one for all hidden layers, or one for each.
        samples: how many parameter sets to draw and solve, if none are given.
        iterations: the most Levenberg–Marquardt steps for a network.
        split: False fits a single network to all the samples.
    """

    layers: tuple[int, ...] = (14, 14)
    activations: str | tuple[str, ...] = "tanh"
    samples: int = 10_000
    iterations: int = 150
    split: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", tuple(self.layers))
        if not isinstance(self.activations, str):
            object.__setattr__(self, "activations", tuple(self.activations))
        for width in self.layers:
            check_count(width, "a layer's width")
        check_count(self.samples, "samples")
        check_count(self.iterations, "iterations")
        if len(self._activations) != len(self.layers):
            raise ValueError(f"activations must be one name or {len(self.layers)}, got {self.activations}")
        for name in self._activations:
            check_option(name, "activation", ACTIVATIONS)

    @property
    def _activations(self) -> tuple[str, ...]:
        return (self.activations,) * len(self.layers) if isinstance(self.activations, str) else self.activations

    def prepared(self, init: Proposer | None, samples: int | None) -> CenterBoundary:
        if init is not None:
            if not isinstance(init, CenterAndBoundary):
                raise ValueError("init was trained by another method, so CenterBoundary cannot continue it")
            old = init.networks[0]
            if (self.layers, self._activations) != (old.widths, old.activations):
                raise ValueError(f"to continue init, set layers={old.widths} and activations={old.activations}")
        if samples and self.samples not in (samples, CenterBoundary.samples):
            raise ValueError(f"samples={samples} contradicts the method's samples={self.samples}; give one of them")
        return replace(self, samples=samples or self.samples)

    @torch.no_grad()
    def fit(self, training: Training) -> CenterAndBoundary:
        sizes = [training.inputs, *self.layers, training.size]
        if (weights := sum((a + 1) * b for a, b in itertools.pairwise(sizes))) > MAX_WEIGHTS:
            raise ValueError(f"CenterBoundary fits at most {MAX_WEIGHTS:,} weights, got {weights:,}; use MultiHead()")
        # 1 and 2.
        labels = training.labels(self.samples)
        center = training.space.off_bounds(labels.x)
        divided = self.split and TINY <= center.double().mean() <= 1 - TINY
        sets = {"center": labels.where(center), "boundary": labels.where(~center)} if divided else {"all": labels}
        # 3.
        if isinstance(training.init, CenterAndBoundary):
            old = training.init.networks
            networks = [carried_over(training, network) for network in ([old[0], old[-1]] if divided else [old[-1]])]
        else:
            generator = training.sampler.generator
            networks = [Network(training.domain, fresh_layers(sizes, generator), self._activations) for _ in sets]
        with training.interruptible():
            for index, (name, part) in enumerate(sets.items()):
                until = training.progress + (1 - training.progress) / (len(sets) - index)
                self._fit(training, name, networks[index], part, until)
        return CenterAndBoundary(networks, torch.cat([labels.parameters, labels.x]))

    def _fit(self, training: Training, name: str, network: Network, labels: Labels, until: float) -> None:
        """Leaves the network with the weights that were best on held-out samples."""
        inputs, targets = training.domain.scale(labels.parameters), training.space.to_unit(labels.x).float()
        held = torch.arange(1, labels.size + 1, device=inputs.device) % HELD_EVERY == 0
        weights = sum(weight.numel() for weight, _ in network.layers)
        used = max(FEWEST_SAMPLES, int(ITERATION_WORK / (weights**2 * len(targets))))
        fitted = inputs[:, ~held][:, :used], targets[:, ~held][:, :used]
        validation = (inputs[:, held], targets[:, held]) if held.sum() >= FEWEST_HELD else fitted
        iterates = levenberg_marquardt.iterates(list(network.layers), network.activations, *fitted)
        lowest, idle = math.inf, 0
        for layers, error in itertools.islice(iterates, self.iterations):
            held_error, idle = (
                levenberg_marquardt.mean_squared_error(layers, network.activations, *validation),
                idle + 1,
            )
            if held_error < lowest:
                network.take(layers)
                lowest, idle = held_error, 0
            training.log({f"loss/training/{name}": error, f"loss/validation/{name}": held_error})
            if idle >= PATIENCE or training.labeler.stopped or (training.budget.timed and training.progress >= until):
                return


@dataclass(frozen=True)
class CenterAndBoundary:
    networks: list[Network]  # for the center and the boundary, or one for all
    stored: Tensor  # (P + D, S), the training data: parameter sets above their optima
    precision: float = USUAL_PRECISION

    @property
    def domain(self) -> Domain:
        return self.networks[0].domain

    @property
    def heads(self) -> int:
        return len(self.networks)

    @property
    def shortlist(self) -> int:
        return len(self.networks)

    def proposals(self, space: Space, parameters: Tensor) -> Tensor:
        return space.from_unit(torch.cat([network(parameters) for network in self.networks], 1))

    def candidates(self, space: Space, inside: Tensor, parameters: Tensor, count: int) -> Candidates:
        # 4.
        known, optima = self._recall(parameters[:, : inside.shape[1]])
        proposed = self.proposals(space, inside)[:, : parameters.shape[1]]
        return Candidates(torch.where(known.tile(count), optima.tile(1, count), proposed))

    def _recall(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """For each parameter set, whether it is stored, and if so its optimum."""
        known, optima = self.stored[: len(parameters)], self.stored[len(parameters) :]

        def digest(columns: Tensor) -> Tensor:
            # Summed row by row, so that a column's digest cannot depend on the batch around it.
            terms = (row * math.sqrt(2 + i) for i, row in enumerate(columns * self.domain.gain))
            return sum(terms, torch.zeros_like(columns[0]))

        digests, order = digest(known).sort()
        nearest = order[torch.searchsorted(digests, digest(parameters)).clamp(max=len(digests) - 1)]
        return (known[:, nearest] == parameters).all(0), optima[:, nearest]

    def exported(self, space: Space, inside: Tensor, parameters: Tensor) -> tuple[Tensor, int]:
        return self.proposals(space, inside), self.heads

    def center_share(self, space: Space) -> float:
        return float(space.off_bounds(self.stored[-space.size :]).double().mean())

    def storing(self, labels: Labels) -> CenterAndBoundary:
        """With these optima too."""
        return replace(self, stored=torch.cat([self.stored, torch.cat([labels.parameters, labels.x])], 1))

    def state(self) -> State:
        tensors = {name: t for number, each in enumerate(self.networks) for name, t in each.tensors(number).items()}
        settings = {"kind": "center_boundary", "activations": self.networks[0].activations, "heads": self.heads}
        return settings, tensors | {"stored": self.stored}

    def to(self, device: torch.device) -> CenterAndBoundary:
        return CenterAndBoundary([network.to(device) for network in self.networks], self.stored.to(device))
