"""`MultiHead`'s online rule: of the H designs that the network proposes, evaluate those with the highest scores."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nnopt.prediction.domain import Domain
from nnopt.prediction.networks import Network
from nnopt.prediction.proposer import USUAL_PRECISION, Candidates, State
from nnopt.problem.batches import take
from nnopt.problem.space import Space

# The shares of a head's retreat at which an exported graph tries a design. If none is feasible, it gives the first.
EXPORTED_RETREATS = torch.tensor([1.0, 0.2, 0.0], dtype=torch.float32, device="cpu")[:, None, None]


@dataclass(frozen=True)
class Heads:
    """A head's outputs are a design in the unit box, then its retreat if any, then a score.

    The network's last layer has a row for each output of each head, with the heads running fastest.

    Attributes:
        retreats: whether each head also gives a step back to a design well inside the limits.
        plane: (D, D + P + 1), the projection of a design onto the linear equalities.
    """

    network: Network
    heads: int
    shortlist: int
    retreats: bool
    precision: float = USUAL_PRECISION
    plane: Tensor | None = None

    @property
    def domain(self) -> Domain:
        return self.network.domain

    def outputs(self, parameters: Tensor) -> Tensor:
        """(outputs of a head, H, N)."""
        return torch.unflatten(self.network(parameters), 0, (-1, self.heads))

    def ranked(self, parameters: Tensor, count: int) -> Tensor:
        """(outputs of a head, count·N): of the heads with the highest scores, best first."""
        if self.heads == 1:
            return self.network(parameters)
        outputs = self.outputs(parameters)
        return outputs.gather(1, outputs[-1].topk(count, 0).indices.expand(len(outputs), -1, -1)).flatten(1)

    def designs(self, space: Space, unit: Tensor, parameters: Tensor) -> Tensor:
        """Allowed designs (D, n), for points of the unit box (D, n) and their parameters (P, n)."""
        if self.network.body:  # a user's module may have diverged
            unit = unit.nan_to_num(nan=0.5)
        x = space.from_unit(unit)
        if self.plane is None:
            return x
        return (self.plane @ torch.cat([x, parameters, torch.ones_like(x[:1])])).clamp(space.low, space.high)

    def proposals(self, space: Space, parameters: Tensor) -> Tensor:
        unit = self.network(parameters)[: space.size * self.heads]
        unit = unit if self.heads == 1 else unit.unflatten(0, (-1, self.heads)).flatten(1)
        return self.designs(space, unit, parameters if self.plane is None else parameters.repeat(1, self.heads))

    def candidates(self, space: Space, inside: Tensor, parameters: Tensor, count: int) -> Candidates:
        outputs, size = self.ranked(inside, count), space.size

        def retreats(at: Tensor, their_parameters: Tensor) -> Tensor:
            own = take(outputs, at)
            return self.designs(space, own[:size] + own[size : 2 * size], their_parameters)

        x = self.designs(space, outputs[:size], parameters)
        return Candidates(x, outputs[-1] if count > 1 else None, retreats if self.retreats else None)

    def exported(self, space: Space, inside: Tensor, parameters: Tensor) -> tuple[Tensor, int]:
        """Every head's design, and points along its retreat."""
        outputs, size = self.outputs(inside), space.size
        unit = outputs[:size]
        if self.retreats:
            unit = torch.addcmul(unit[:, None], outputs[size : 2 * size, None], EXPORTED_RETREATS).flatten(1, 2)
        return self.designs(space, unit.flatten(1), parameters.repeat(1, unit.shape[1])), unit.shape[1]

    def only(self, heads: Tensor) -> "Heads":
        """With these heads, in this order."""
        *layers, last = self.network.layers
        weight, bias = (part.unflatten(0, (-1, self.heads))[:, heads].flatten(0, 1) for part in last)
        network = replace(self.network, layers=[*layers, (weight, bias)])
        return replace(self, network=network, heads=len(heads), shortlist=len(heads))

    def state(self) -> State:
        settings = {name: getattr(self, name) for name in ("heads", "shortlist", "retreats", "precision")}
        settings |= {"kind": "heads", "activations": self.network.activations}
        return settings, self.network.tensors(0) | ({} if self.plane is None else {"plane": self.plane})

    @staticmethod
    def load(network: Network, settings: dict[str, Any], tensors: dict[str, Tensor]) -> "Heads":
        heads, shortlist, retreats = settings["heads"], settings["shortlist"], settings["retreats"]
        return Heads(network, heads, shortlist, retreats, settings["precision"], tensors.get("plane"))

    def to(self, device: torch.device) -> "Heads":
        plane = None if self.plane is None else self.plane.to(device)
        return replace(self, network=self.network.to(device), plane=plane)
