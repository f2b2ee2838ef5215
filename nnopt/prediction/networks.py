"""The networks that map parameters to candidate designs, whichever method trained them."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.problem.space import WIDE_RATIO, Space

Layers = list[tuple[Tensor, Tensor]]  # weight (out, in) and bias (out, 1), in float32

BLOCK = 1024  # instances whose hidden layers fit in the cache

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "logistic": torch.sigmoid,
    "relu": torch.relu,
    "silu": torch.nn.functional.silu,
}


def fresh_layers(sizes: Sequence[int], generator: torch.Generator) -> Layers:
    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device=generator.device)

    return [
        (normal(wide, narrow) / math.sqrt(narrow), 0.2 * normal(wide, 1)) for narrow, wide in itertools.pairwise(sizes)
    ]


def axis_waves(count: int, frequencies: Sequence[float], device: torch.device) -> Tensor:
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


class Domain(NamedTuple):
    """The range of parameters that was trained on. Each field is (P, 1)."""

    low: Tensor
    high: Tensor
    gain: Tensor  # these two map the range onto [−1, 1]
    offset: Tensor
    logarithmic: Tensor | None

    @staticmethod
    def between(low: Tensor, high: Tensor) -> "Domain":
        wide = (low > 0) & (high >= WIDE_RATIO * low)
        bottom, top = (torch.where(wide, end.log(), end) for end in (low, high))
        gain = torch.where(top > bottom, 2 / (top - bottom), 0)
        return Domain(low, high, gain, -gain * (bottom + top) / 2, wide if wide.any() else None)

    def scaled_otherwise(self, other: "Domain") -> Tensor:
        """(P, 1): whether only one of the two scales a parameter by its logarithm."""
        neither = torch.zeros_like(self.low, dtype=torch.bool)
        ours, theirs = (neither if domain.logarithmic is None else domain.logarithmic for domain in (self, other))
        return ours != theirs

    def scale(self, parameters: Tensor) -> Tensor:
        if self.logarithmic is not None:
            parameters = torch.where(self.logarithmic, parameters.log(), parameters)
        return torch.addcmul(self.offset, parameters, self.gain).float()


@dataclass
class Networks:
    """H heads in all. A head's outputs are a design in the unit cube, then its retreat if any, then a score.

    Attributes:
        stacks: the layers of each network. Heads are numbered through them in turn.
        retreats: whether each head also gives a step back to a design well inside the limits.
        shortlist: how many heads, by score, are worth an evaluation.
        several_optima: whether training saw instances with more than one local optimum.
        precision: the share of the box by which the best head usually misses the optimum.
        waves: see `axis_waves`. They are extra inputs, without which narrow branches are never learned.
        plane: (D, D + P + 1), the projection of a design onto the linear equalities.
        stored: (P + D, S), parameter sets above their known optima.
    """

    domain: Domain
    stacks: list[Layers]
    activations: tuple[str, ...]
    heads: int
    shortlist: int
    retreats: bool = False
    several_optima: bool = True
    precision: float = 0.01
    waves: Tensor | None = None
    plane: Tensor | None = None
    stored: Tensor | None = None

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the hidden layers."""
        return tuple(len(bias) for _, bias in self.stacks[0][:-1])

    def inputs(self, parameters: Tensor) -> Tensor:
        scaled = self.domain.scale(parameters)
        if self.waves is None:
            return scaled
        return torch.cat([scaled, torch.addmm(self.waves[:, -1:], self.waves[:, :-1], scaled).sin()])

    def __call__(self, parameters: Tensor) -> Tensor:
        """(outputs of a head, H·N)."""
        if parameters.is_cpu and isinstance(count := parameters.shape[1], int) and count > BLOCK:
            parts = [self(part).unflatten(1, (self.heads, -1)) for part in parameters.split(BLOCK, 1)]
            return torch.cat(parts, 2).flatten(1)
        inputs = self.inputs(parameters)
        outputs = [forward(layers, self.activations, inputs) for layers in self.stacks]
        if len(outputs) > 1:
            return torch.cat(outputs, 1)
        return outputs[0] if self.heads == 1 else outputs[0].unflatten(0, (-1, self.heads)).flatten(1)

    def by_head(self, parameters: Tensor) -> Tensor:
        """(outputs of a head, H, N)."""
        return torch.unflatten(self(parameters), 1, (self.heads, -1))

    def shortlisted(self, outputs: Tensor, count: int) -> Tensor:
        """Of all heads' `outputs`, those of the `count` with the highest scores, best first."""
        if self.heads == 1:
            return outputs
        outputs = outputs.unflatten(1, (self.heads, -1))
        if len(self.stacks) > 1:
            return outputs[:, :count].flatten(1)
        return outputs.gather(1, outputs[-1].topk(count, 0).indices.expand(len(outputs), -1, -1)).flatten(1)

    def designs(self, space: Space, unit: Tensor, parameters: Tensor) -> Tensor:
        """Allowed designs (D, n), for points of the unit cube (D, n) and their parameters (P, n)."""
        x = space.from_unit(unit)
        if self.plane is None:
            return x
        return (self.plane @ torch.cat([x, parameters, torch.ones_like(x[:1])])).clamp(space.low, space.high)

    def proposals(self, space: Space, parameters: Tensor) -> Tensor:
        """Every head's design, (D, H·N)."""
        unit = self(parameters)[: space.size]
        return self.designs(space, unit, parameters if self.plane is None else parameters.repeat(1, self.heads))

    def to(self, device: torch.device) -> "Networks":
        stacks = [[(weight.to(device), bias.to(device)) for weight, bias in layers] for layers in self.stacks]
        waves, plane, stored = (None if t is None else t.to(device) for t in (self.waves, self.plane, self.stored))
        domain = Domain.between(self.domain.low.to(device), self.domain.high.to(device))
        return replace(self, domain=domain, stacks=stacks, waves=waves, plane=plane, stored=stored)

    def on(self, domain: Domain) -> "Networks":
        """A copy that is the same function of the parameters, written in another range's scaling.

        A parameter that is `scaled_otherwise` there has its old range laid over the new one instead.
        """
        otherwise = self.domain.scaled_otherwise(domain)
        ratio = torch.where(domain.gain > 0, self.domain.gain / domain.gain, 0).masked_fill(otherwise, 1)
        shift = (self.domain.offset - ratio * domain.offset).masked_fill(otherwise, 0).float()

        def rescaled(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
            direct, rest = weight[:, : len(ratio)], weight[:, len(ratio) :]
            return torch.cat([direct * ratio.T.float(), rest], 1), bias + direct @ shift

        stacks = [[rescaled(*first), *((w.clone(), b.clone()) for w, b in rest)] for first, *rest in self.stacks]
        waves = None if self.waves is None else torch.cat(rescaled(self.waves[:, :-1], self.waves[:, -1:]), 1)
        return replace(self, domain=domain, stacks=stacks, waves=waves)

    def recall(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """For each parameter set, whether it is stored, and if so its optimum."""
        assert self.stored is not None
        known, optima = self.stored[: len(parameters)], self.stored[len(parameters) :]

        def key(columns: Tensor) -> Tensor:
            # Summed row by row, so that a column's key cannot depend on the batch around it.
            return sum((row * math.sqrt(2 + i) for i, row in enumerate(columns * self.domain.gain)), columns[0] * 0)

        keys, order = key(known).sort()
        nearest = order[torch.searchsorted(keys, key(parameters)).clamp(max=len(keys) - 1)]
        return (known[:, nearest] == parameters).all(0), optima[:, nearest]
