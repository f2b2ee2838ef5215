"""A network from parameters (P, n) to outputs (O, n), in float32: our own perceptron, or a user's module."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nnopt.prediction.domain import Domain
from nnopt.prediction.modules import Body
from nnopt.problem.devices import BLOCK

Layers = list[tuple[Tensor, Tensor]]  # weight (out, in) and bias (out, 1)

USUAL_WIDTH = 256  # of two layers that are alive at once, for cutting a batch into blocks
BIAS_SIZE = 0.2  # of a new layer

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "logistic": torch.sigmoid,
    "relu": torch.relu,
    "silu": torch.nn.functional.silu,
}


def fresh_layers(sizes: Sequence[int], generator: torch.Generator) -> Layers:
    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device=generator.device)

    return [(normal(out, ins) / math.sqrt(ins), BIAS_SIZE * normal(out, 1)) for ins, out in itertools.pairwise(sizes)]


def fourier_features(count: int, frequencies: Sequence[float], device: torch.device) -> Tensor:
    """Rows of frequencies and a phase, (K, P + 1): a sine and a cosine of each scaled parameter."""
    rows = torch.cat([frequency * torch.eye(count, dtype=torch.float32, device=device) for frequency in frequencies])
    return torch.cat([torch.nn.functional.pad(rows, (0, 1), value=phase) for phase in (0, math.pi / 2)])


def hidden(layers: Layers, activations: Sequence[str], signal: Tensor) -> Tensor:
    """What the last layer, which is linear, receives."""
    for (weight, bias), activation in zip(layers, activations):
        signal = ACTIVATIONS[activation](torch.addmm(bias, weight, signal))
    return signal


def forward(layers: Layers, activations: Sequence[str], signal: Tensor) -> Tensor:
    return torch.addmm(layers[-1][1], layers[-1][0], hidden(layers, activations, signal))


@dataclass(frozen=True)
class Network:
    """Scaled parameters and their Fourier features → the user's body, if any → layers, of which the last is linear.

    Training writes to the tensors in place.
    """

    domain: Domain
    layers: Layers
    activations: tuple[str, ...] = ()  # of the hidden layers
    fourier: Tensor | None = None
    body: Body | None = None

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the hidden layers."""
        return tuple(len(bias) for _, bias in self.layers[:-1])

    def inputs(self, parameters: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        scaled = self.domain.scale(parameters, dtype)
        if self.fourier is None:
            return scaled
        waves = self.fourier.to(dtype)
        return torch.cat([scaled, torch.addmm(waves[:, -1:], waves[:, :-1], scaled).sin()])

    def features(self, inputs: Tensor) -> Tensor:
        """What the last layer receives."""
        return hidden(self.layers, self.activations, inputs if self.body is None else self.body(inputs))

    def __call__(self, parameters: Tensor) -> Tensor:
        # While it is exported, the count is a symbol.
        count, block = parameters.shape[1], BLOCK[parameters.device.type] // USUAL_WIDTH
        if isinstance(count, int) and count > block:
            return torch.cat([self(part) for part in parameters.split(block, 1)], 1)
        features = self.features(self.inputs(parameters))
        return torch.addmm(self.layers[-1][1], self.layers[-1][0], features) if self.layers else features

    @property
    def blocks(self) -> list[tuple[Tensor, ...]]:
        """Its weights, with each layer's weight and bias together."""
        return [*self.layers, *((weight,) for weight in (self.body.weights if self.body else ()))]

    def learning(self) -> Network:
        """The same weights, followed by autograd."""
        layers = [(weight.detach().requires_grad_(), bias.detach().requires_grad_()) for weight, bias in self.layers]
        return replace(self, layers=layers, body=self.body and replace(self.body, learning=True))

    def gradients(self, loss: Tensor) -> Sequence[Tensor]:
        """Of a `learning` network's loss, in the order of its blocks."""
        return torch.autograd.grad(loss, [part for block in self.blocks for part in block], materialize_grads=True)

    def take(self, layers: Layers) -> None:
        """These weights in place of its own, all at once, so that Ctrl-C cannot leave a mix."""
        self.layers[:] = layers

    def to(self, device: torch.device) -> Network:
        return Network(
            self.domain.to(device),
            [(weight.to(device), bias.to(device)) for weight, bias in self.layers],
            self.activations,
            None if self.fourier is None else self.fourier.to(device),
            self.body and self.body.to(device),
        )

    def on(self, domain: Domain) -> Network:
        """A copy that is the same function of the parameters, written in another range's scaling.

        A parameter that is `scaled_otherwise` there has its old range laid over the new one instead.
        """
        otherwise = self.domain.scaled_otherwise(domain)
        ratio = torch.where(domain.gain > 0, self.domain.gain / domain.gain, 0).masked_fill(otherwise, 1)
        ratio, shift = ratio.float(), (self.domain.offset - ratio * domain.offset).masked_fill(otherwise, 0).float()

        def rescaled(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
            direct, rest = weight[:, : len(ratio)], weight[:, len(ratio) :]
            return torch.cat([direct * ratio.T, rest], 1), bias + direct @ shift

        layers, body = [(weight.clone(), bias.clone()) for weight, bias in self.layers], self.body
        fourier = None if self.fourier is None else torch.cat(rescaled(self.fourier[:, :-1], self.fourier[:, -1:]), 1)
        if body is None:
            layers[0] = rescaled(*layers[0])
        else:
            beyond = (0, 0, 0, len(body.gain) - len(ratio))  # the Fourier features stay as they are
            body = body.after(torch.nn.functional.pad(ratio, beyond, value=1), torch.nn.functional.pad(shift, beyond))
        return Network(domain, layers, self.activations, fourier, body)

    def tensors(self, number: int) -> dict[str, Tensor]:
        """As a file names them, for the network with this number."""
        tensors = {f"network{number}.layer{index}": torch.cat(layer, 1) for index, layer in enumerate(self.layers)}
        tensors |= {} if self.fourier is None else {"waves": self.fourier}
        return tensors | (self.body.tensors() if self.body else {})

    @staticmethod
    def load(tensors: dict[str, Tensor], number: int, activations: Sequence[str], body: Body | None) -> Network:
        names = (f"network{number}.layer{index}" for index in range(len(activations) + 1))
        matrices = [tensors[name] for name in names if name in tensors]
        layers = [(matrix[:, :-1].contiguous(), matrix[:, -1:].contiguous()) for matrix in matrices]
        domain = Domain.between(tensors["low"], tensors["high"])
        return Network(domain, layers, tuple(activations), tensors.get("waves"), body)
