"""The predictor of Wu, Zhou, Li, Liu and He, "Approach to simulation optimization of time-varying parameters
system based on neural network", Systems Engineering and Electronics 45(2), 2023.

Solve many instances offline. Fit one network to those whose optimum is inside the box (center) and one to
those with a variable on a bound (boundary). Online, evaluate both designs and keep the better.
"""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from nnopt.prediction.continuing import carried_over
from nnopt.prediction.labels import Labeler, Labels, solvable
from nnopt.prediction.networks import ACTIVATIONS, Layers, Networks, forward, fresh_layers
from nnopt.problem.checks import check_count, check_option

# A set with less than this share of the samples is too small for a network of its own.
TINY = 0.02
MAX_WEIGHTS = 6_000
# Beyond this many multiplications for JᵀJ, an iteration uses only part of the samples.
ITERATION_WORK = 1e10
PATIENCE = 25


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

    def check_continues(self, init: Networks) -> None:
        if (self.layers, self._activations) != (init.widths, init.activations):
            raise ValueError(f"to continue init, set layers={init.widths} and activations={init.activations}")

    def fit(self, labeler: Labeler, given: Labels | None, init: Networks | None) -> tuple[Networks, bool]:
        """The networks, and whether Ctrl-C cut the training short. `given` are the user's own labels."""
        space, domain = labeler.evaluator.space, labeler.domain
        sizes = [len(domain.low), *self.layers, space.size]
        if (weights := sum((a + 1) * b for a, b in itertools.pairwise(sizes))) > MAX_WEIGHTS:
            raise ValueError(f"CenterBoundary fits at most {MAX_WEIGHTS:,} weights, got {weights:,}; use MultiHead()")
        if given is None:
            parameters = labeler.draw(self.samples) if labeler.samples is None else labeler.samples
            until = 1 if labeler.allowance.deadline == float("inf") else 0.6
            given = labeler.in_portions(parameters, until, lambda part: labeler.solve(part, until), 100)
        labels = solvable(labeler, given)
        center = space.inside(labels.x)
        divided = self.split and TINY <= center.double().mean() <= 1 - TINY
        sets = {"center": labels.where(center), "boundary": labels.where(~center)} if divided else {"all": labels}
        stacks = [fresh_layers(sizes, labeler.generator) for _ in sets]
        if init is not None:
            old = carried_over(labeler, init).stacks
            stacks = [list(old[0]), list(old[-1])][-len(sets) :]
        networks = Networks(
            domain,
            stacks,
            self._activations,
            len(sets),
            len(sets),
            stored=torch.cat([labels.parameters, labels.x]),
        )
        try:
            for index, (name, part) in enumerate(sets.items()):
                until = labeler.spent() + (1 - labeler.spent()) / (len(sets) - index)
                self._fit(
                    labeler,
                    name,
                    stacks[index],
                    domain.scale(part.parameters),
                    space.to_unit(part.x).float(),
                    until,
                )
        except KeyboardInterrupt:
            return networks, True
        return networks, False

    def _fit(self, labeler: Labeler, name: str, layers: Layers, inputs: Tensor, targets: Tensor, until: float) -> None:
        """Levenberg–Marquardt on the squared error. `layers` ends as the weights that were best on held-out samples."""
        held = torch.arange(inputs.shape[1], device=inputs.device) % 10 == 9
        rows = max(100, int(ITERATION_WORK / (sum(w.numel() for w, _ in layers) ** 2 * len(targets))))
        training = inputs[:, ~held][:, :rows], targets[:, ~held][:, :rows]
        validation = (inputs[:, held], targets[:, held]) if held.sum() >= 10 else training

        def loss(layers: Layers, inputs: Tensor, targets: Tensor) -> float:
            return float((forward(layers, self._activations, inputs) - targets).square().mean())

        current, damping, error, lowest, idle = list(layers), 1e-2, loss(layers, *training), float("inf"), 0
        timed = labeler.allowance.deadline < float("inf")
        for _ in range(self.iterations):
            curvature, gradient = normal_equations(current, self._activations, *training)
            while damping < 1e8:
                matrix = curvature + torch.diag(torch.full_like(gradient, damping))
                trial = _moved(current, -torch.linalg.solve_ex(matrix, gradient).result.float())
                if (trial_error := loss(trial, *training)) < error:
                    current, error, damping = trial, trial_error, max(damping / 4, 1e-10)
                    break
                damping *= 4
            held_error, idle = loss(current, *validation), idle + 1
            if held_error < lowest:
                layers[:], lowest, idle = current, held_error, 0
            labeler.tell({f"loss/training/{name}": error, f"loss/validation/{name}": held_error})
            if damping >= 1e8 or idle >= PATIENCE or labeler.stopped or (timed and labeler.spent() >= until):
                return


def normal_equations(
    layers: Layers, activations: tuple[str, ...], inputs: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """JᵀJ and Jᵀe, each as a mean over the samples, for the Jacobian J of the outputs by the weights."""
    with torch.enable_grad():
        signals, sums = [inputs.detach().requires_grad_()], []
        for index, (weight, bias) in enumerate(layers):
            sums.append(torch.addmm(bias, weight, signals[-1]))
            if index < len(activations):
                signals.append(ACTIVATIONS[activations[index]](sums[-1]))
        totals = [output.sum() for output in sums[-1]]
    extended = [torch.cat([signal, torch.ones_like(signal[:1])]) for signal in signals]
    products = inputs.new_zeros((), dtype=torch.float64)
    for total, error in zip(totals, sums[-1] - targets):
        deltas = torch.autograd.grad(total, sums, retain_graph=True)
        jacobian = torch.cat([(delta[:, None] * signal).flatten(0, 1) for delta, signal in zip(deltas, extended)])
        products = products + (jacobian @ torch.cat([jacobian, error[None]]).T).double() / inputs.shape[1]
    return products[:, :-1], products[:, -1]


def _moved(layers: Layers, step: Tensor) -> Layers:
    parts = step.split([weight.numel() + len(bias) for weight, bias in layers])
    changes = [part.view(len(bias), -1) for part, (_, bias) in zip(parts, layers)]
    return [(weight + change[:, :-1], bias + change[:, -1:]) for change, (weight, bias) in zip(changes, layers)]
