"""A batch of Metropolis chains: a neighbor is accepted if it is no worse, else with probability exp(−Δ/T)."""

import math

import torch
from torch import Tensor

from nnopt.problem.gate import Gate
from nnopt.problem.limits import FEASIBLE_BELOW, Evaluation
from nnopt.solvers.moves import Moves
from nnopt.solvers.streams import Streams

MOST_COMBINED = 32


class Chains:
    """C chains for each of N instances, or of the `active` ones. An infeasible chain moves only towards the limits.

    A chain tries K proposals at once. Taking the first that is accepted gives the same chain as trying them in turn.
    An `eager` chain gets further in a step: it takes the one accepted by the widest margin, or several at once.
    """

    uphill: Tensor  # (K·C, N): how much worse the last proposals were, NaN unless worse and feasible
    accepted: Tensor  # (K·C, N)

    def __init__(
        self,
        gate: Gate,
        x: Tensor,
        moves: Moves,
        proposals: int,
        random: Streams,
        eager: bool = False,
        active: Tensor | None = None,
    ) -> None:
        self.gate, self.x, self.moves, self.proposals, self.random = gate, x, moves, proposals, random
        self.eager, self.active = eager, active
        self.rank = self._evaluate(x).rank.view(x.shape[1:])

    def _evaluate(self, x: Tensor) -> Evaluation:
        x = x.flatten(1)
        return self.gate.evaluate(
            x, None if self.active is None else self.active.repeat(x.shape[1] // len(self.active))
        )

    def advance(self, temperature: Tensor) -> Evaluation:
        x, before = self.x, self.rank
        neighbors = self.moves(x, self.proposals, self.random)
        found = self._evaluate(neighbors)
        rank = found.rank.view(neighbors.shape[1:])
        rise = rank - before
        # u < exp(−Δ/T) is Δ < −T ln u. No temperature bridges the gap to an infeasible rank.
        allowed = (self.random.uniform(*rank.shape[:2]).log() * -temperature).clamp_(max=FEASIBLE_BELOW)
        accepted = rank <= before + allowed
        moved, chosen = accepted.max(0, keepdim=True)
        if self.eager:
            chosen = (rank - allowed).min(0, keepdim=True).indices
        self.x = torch.where(moved, neighbors.gather(1, chosen.expand(len(x), 1, -1, -1))[:, 0], x)
        self.rank = torch.where(moved, rank.gather(0, chosen), before)[0]
        if self.eager:
            self._combine(x, before, rise, accepted)
        self.moves.learn(self.x, rise, self.random)
        worse = (rise > 1e-12 * rank.abs()) & (rank < FEASIBLE_BELOW)
        self.uphill, self.accepted = rise.where(worse, math.nan).flatten(0, 1), accepted.flatten(0, 1)
        return found

    def _combine(self, x: Tensor, before: Tensor, rise: Tensor, accepted: Tensor) -> None:
        """Makes a lone permutation's accepted moves together, if that does as well as their sum or the best alone."""
        orders, most = self.moves.lone_order, min(MOST_COMBINED, min(len(x), self.proposals) // 8)
        if orders is None or most < 4:
            return
        combined, kept = orders.combine(x, accepted, 2 ** int(math.log2(most)))
        reached = self._evaluate(combined).rank.view_as(before)
        promised = torch.add(before + rise.where(kept, 0).sum(0), before.abs(), alpha=1e-9)
        confirmed = reached <= promised.fmax(self.rank)
        self.x, self.rank = torch.where(confirmed, combined, self.x), torch.where(confirmed, reached, self.rank)
