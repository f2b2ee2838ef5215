"""Levenberg–Marquardt on a network's squared error (Hagan and Menhaj, 1994).

For the errors e and their Jacobian J by the weights, a step solves (JᵀJ + μ I) d = −Jᵀe. The damping μ falls after a
step that lowers the error, and rises until one does.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from nnopt.prediction.networks import ACTIVATIONS, Layers, forward

FIRST_DAMPING, LEAST_DAMPING, MOST_DAMPING, DAMPING_FACTOR = 1e-2, 1e-10, 1e8, 4


def iterates(
    layers: Layers, activations: tuple[str, ...], inputs: Tensor, targets: Tensor
) -> Iterator[tuple[Layers, float]]:
    """The weights and their error after each step, until no step lowers it."""
    damping, error = FIRST_DAMPING, mean_squared_error(layers, activations, inputs, targets)
    while damping < MOST_DAMPING:
        curvature, gradient = normal_equations(layers, activations, inputs, targets)
        while damping < MOST_DAMPING:
            matrix = curvature + torch.diag(torch.full_like(gradient, damping))
            trial = _moved(layers, -torch.linalg.solve_ex(matrix, gradient).result.float())
            if (trial_error := mean_squared_error(trial, activations, inputs, targets)) < error:
                layers, error, damping = trial, trial_error, max(damping / DAMPING_FACTOR, LEAST_DAMPING)
                break
            damping *= DAMPING_FACTOR
        yield layers, error


def mean_squared_error(layers: Layers, activations: tuple[str, ...], inputs: Tensor, targets: Tensor) -> float:
    return float((forward(layers, activations, inputs) - targets).square().mean())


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
