"""`MultiHead`'s online rule: of the H designs that the network proposes, evaluate those with the highest scores."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnopt.prediction.domain import Domain
from nnopt.prediction.networks import Network
from nnopt.prediction.proposer import USUAL_PRECISION, Candidates, State
from nnopt.problem.batches import take
from nnopt.problem.space import Space

# The shares of a head's retreat at which an exported graph tries a design. If none is feasible, it gives the first.
EXPORTED_RETREATS = torch.tensor([1.0, 0.2, 0.0], dtype=torch.float32, device="cpu")[:, None, None]


class Prices(NamedTuple):
    rows: Tensor  # the limits whose multipliers a network gives. The others never bind.
    among: int  # the limits of the model's program


@dataclass(frozen=True)
class Heads:
    """A head's outputs are a design in the unit box, then its retreat and its multipliers if any, then a score.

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
    prices: Prices | None = None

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

    @staticmethod
    def misses(space: Space, outputs: Tensor, x: Tensor) -> Tensor:
        """(H, n): the share of the box by which `outputs` (outputs of a head, H, n) miss these designs."""
        unit = outputs[: space.size].nan_to_num(nan=0.5).clamp(0, 1)
        return (unit - space.to_unit(x)[:, None]).abs().amax(0)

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

        def multipliers(at: Tensor) -> Tensor:
            assert self.prices
            rows, among = self.prices
            predicted = take(outputs[-1 - len(rows) : -1], at).double()
            return predicted.new_zeros(among, len(at)).index_copy_(0, rows, predicted)

        x, scores = self.designs(space, outputs[:size], parameters), outputs[-1] if count > 1 else None
        return Candidates(x, scores, retreats if self.retreats else None, multipliers if self.prices else None)

    def exported(self, space: Space, inside: Tensor, parameters: Tensor) -> tuple[Tensor, int]:
        """Every head's design, and points along its retreat."""
        outputs, size = self.outputs(inside), space.size
        unit = outputs[:size]
        if self.retreats:
            unit = torch.addcmul(unit[:, None], outputs[size : 2 * size, None], EXPORTED_RETREATS).flatten(1, 2)
        return self.designs(space, unit.flatten(1), parameters.repeat(1, unit.shape[1])), unit.shape[1]

    def only(self, heads: Tensor) -> Heads:
        """With these heads, in this order."""
        *layers, last = self.network.layers
        weight, bias = (part.unflatten(0, (-1, self.heads))[:, heads].flatten(0, 1) for part in last)
        network = replace(self.network, layers=[*layers, (weight, bias)])
        return replace(self, network=network, heads=len(heads), shortlist=len(heads))

    def with_prices(self, prices: Prices | None, fit: Tensor | None = None) -> Heads:
        """In place of any that it has. `fit` (rows, H, features + 1) gives their weights and biases."""
        *layers, last = self.network.layers
        matrix = torch.cat(last, 1).unflatten(0, (-1, self.heads))
        kept = len(matrix) - 1 - (len(self.prices.rows) if self.prices else 0)
        matrix = torch.cat([matrix[:kept], matrix[:0] if fit is None else fit, matrix[-1:]]).flatten(0, 1)
        last = matrix[:, :-1].contiguous(), matrix[:, -1:].contiguous()
        return replace(self, network=replace(self.network, layers=[*layers, last]), prices=prices)

    def state(self) -> State:
        settings = {name: getattr(self, name) for name in ("heads", "shortlist", "retreats", "precision")}
        settings |= {"kind": "heads", "activations": self.network.activations}
        tensors = self.network.tensors(0) | ({} if self.plane is None else {"plane": self.plane})
        if self.prices:
            settings["program_limits"], tensors["priced"] = self.prices.among, self.prices.rows
        return settings, tensors

    @staticmethod
    def load(network: Network, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Heads:
        heads, shortlist, retreats = settings["heads"], settings["shortlist"], settings["retreats"]
        prices = Prices(tensors["priced"], settings["program_limits"]) if "priced" in tensors else None
        return Heads(network, heads, shortlist, retreats, settings["precision"], tensors.get("plane"), prices)

    def to(self, device: torch.device) -> Heads:
        plane = None if self.plane is None else self.plane.to(device)
        prices = self.prices and self.prices._replace(rows=self.prices.rows.to(device))
        return replace(self, network=self.network.to(device), plane=plane, prices=prices)
