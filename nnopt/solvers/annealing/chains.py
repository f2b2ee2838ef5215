"""A batch of Metropolis chains: a neighbor is accepted if it is no worse, else with probability exp(−Δ/T).

For u ~ U(0, 1), u < exp(−Δ/T) is Δ < −T ln u. The energy is the ranking key, so a feasible chain rejects infeasible
neighbors, and an infeasible one moves only towards the limits.
"""

import torch
from torch import Tensor

from nnopt.engine.search import Search
from nnopt.engine.streams import Streams
from nnopt.problem import ranking
from nnopt.solvers.annealing.moves import Moves


class Chains:
    """C chains for each of N instances, or of the `active` ones, at designs `x` (D, C, N).

    A chain tries K proposals at once. Taking the first that is accepted gives the same chain as trying them in turn.
    An `eager` chain gets further in a step: it takes the one accepted by the widest margin.
    """

    uphill: Tensor  # (K·C, N): how much worse the last proposals were, NaN unless worse and feasible
    accepted: Tensor  # (K·C, N)

    def __init__(
        self, search: Search, x: Tensor, moves: Moves, random: Streams, eager: bool, active: Tensor | None = None
    ) -> None:
        self.search, self.x, self.moves, self.random = search, x, moves, random
        self.count, self.eager, self._active = x.shape[1], eager, active
        self.key = self._keys(x)

    def _keys(self, x: Tensor) -> Tensor:
        designs, active = x.flatten(1), self._active
        owner = None if active is None else active.repeat(designs.shape[1] // len(active))
        return self.search.evaluate_codes(designs, owner).key.view(x.shape[1:])

    def advance(self, temperature: Tensor, proposals: int) -> None:
        x, before = self.x, self.key
        neighbors = self.moves(x, proposals, self.random)  # (D, K, C, N)
        key = self._keys(neighbors)
        allowed = ranking.leeway(-temperature * self.random.uniform(*key.shape[:2]).log())
        accepted = key <= before + allowed
        moved, chosen = accepted.max(0, keepdim=True)
        if self.eager:
            chosen = (key - allowed).min(0, keepdim=True).indices
        self.x = torch.where(moved, neighbors.gather(1, chosen.expand(len(x), 1, -1, -1))[:, 0], x)
        self.key = torch.where(moved, key.gather(0, chosen), before)[0]
        self.moves.learn(self.x, key, before, self.random)
        self.uphill, self.accepted = ranking.uphill(before, key).flatten(0, 1), accepted.flatten(0, 1)
