"""`Proposer`: what a training method gives, and all that answering, saving and exporting know of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from nnopt.prediction.domain import Domain
from nnopt.prediction.networks import Network
from nnopt.problem.space import Space

USUAL_PRECISION = 0.01  # where it has not been measured

State = tuple[dict[str, Any], dict[str, Tensor]]  # JSON values, and tensors


class Candidates(NamedTuple):
    """K designs for each of N instances."""

    x: Tensor  # (D, K·N)
    scores: Tensor | None = None  # (K·N,), the logit that each is the best, in falling order
    # From some candidates' positions and their parameters, designs that are well inside the limits.
    retreats: Callable[[Tensor, Tensor], Tensor] | None = None
    # From some candidates' positions, their limits' multipliers. An inequality binds if its own is positive.
    multipliers: Callable[[Tensor], Tensor] | None = None


class Proposer(Protocol):
    """A method's online rule. `inside` are N instances' parameters (P, N), moved into the trained range."""

    @property
    def domain(self) -> Domain: ...

    @property
    def heads(self) -> int:
        """How many designs it proposes."""

    @property
    def shortlist(self) -> int:
        """How many of them are worth an evaluation."""

    @property
    def precision(self) -> float:
        """The share of the box by which the best of them usually misses the optimum."""

    def proposals(self, space: Space, parameters: Tensor) -> Tensor:
        """Every head's design, (D, H·N)."""

    def candidates(self, space: Space, inside: Tensor, parameters: Tensor, count: int) -> Candidates:
        """The `count` likeliest, for the instances' own `parameters` (P, count·N)."""

    def exported(self, space: Space, inside: Tensor, parameters: Tensor) -> tuple[Tensor, int]:
        """All the designs (D, K·N) for a graph to try, which cannot choose what to do next; and K."""

    def state(self) -> State: ...

    def to(self, device: torch.device) -> Proposer: ...


@dataclass(frozen=True)
class Plain:
    """A module whose outputs are `heads` points of the unit box, one after another. All of them are tried."""

    network: Network
    heads: int
    precision: float = USUAL_PRECISION

    @property
    def domain(self) -> Domain:
        return self.network.domain

    @property
    def shortlist(self) -> int:
        return self.heads

    def proposals(self, space: Space, parameters: Tensor) -> Tensor:
        unit = self.network(parameters).unflatten(0, (self.heads, -1)).transpose(0, 1).flatten(1)
        return space.from_unit(unit.nan_to_num(nan=0.5))  # even a training that diverged leaves designs in the box

    def candidates(self, space: Space, inside: Tensor, parameters: Tensor, count: int) -> Candidates:
        return Candidates(self.proposals(space, inside)[:, : parameters.shape[1]])

    def exported(self, space: Space, inside: Tensor, parameters: Tensor) -> tuple[Tensor, int]:
        return self.proposals(space, inside), self.heads

    def state(self) -> State:
        return {"kind": "plain", "activations": (), "heads": self.heads}, self.network.tensors(0)

    def to(self, device: torch.device) -> Plain:
        return replace(self, network=self.network.to(device))
