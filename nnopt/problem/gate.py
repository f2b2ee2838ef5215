"""The one way from a solver to the model. It counts, enforces the budget and keeps the best design."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.problem.batches import patched, place_in_group, take
from nnopt.problem.evaluator import Evaluator
from nnopt.problem.limits import FEASIBLE_BELOW, Evaluation, Limits
from nnopt.problem.simulation import Purpose

# A random simulator's search stays this many standard errors inside its limits, to pass the final check.
NOISE_MARGIN = 3.5


class Expansion(NamedTuple):
    """Derivatives are by the F free variables, of the objective and then the nonlinear residuals."""

    found: Evaluation
    jacobian: Tensor  # (K, F, n)
    hessian: Tensor | None = None  # (F, F, n), or its diagonal (F, n)


class Gate:
    """Evaluates designs for N instances.

    `owner` (n,) gives each design's instance. Without it the designs are K copies of the batch, end to
    end, and nothing waits for the device. A design that the budget refuses comes back undefined.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        parameters: Tensor,
        seeds: Tensor,
        budget: float = math.inf,
        deadline: float = math.inf,
    ) -> None:
        self.evaluator, self.space = evaluator, evaluator.space
        self.parameters, self.seeds = parameters, seeds
        self.budget, self.deadline = budget, deadline
        self.size, self._tiles = parameters.shape[1], parameters
        self.evaluations, self.derivatives = torch.zeros_like(seeds), torch.zeros_like(seeds)
        self.refused: Tensor | None = None  # (N,), whether the budget has turned a design away
        self.certified: Tensor | None = None  # (N,), the best rank shown to be a local optimum
        self.multipliers: Tensor | None = None  # (M,), at that optimum; kept only for a single instance
        self.most = 0  # evaluations of any one instance; kept on the host, and only under a budget
        # Rank, violation, design and values, in one tensor so that an interruption cannot tear them apart.
        self.best: Tensor | None = None

    @property
    def limits(self) -> Limits:
        return self.evaluator.traits.limits

    @property
    def best_rank(self) -> Tensor:
        assert self.best is not None
        return self.best[0]

    @property
    def best_x(self) -> Tensor:
        assert self.best is not None
        return self.best[2 : 2 + self.space.size]

    @property
    def best_values(self) -> Tensor:
        assert self.best is not None
        return self.best[2 + self.space.size :]

    @property
    def feasible(self) -> Tensor:
        return self.best_rank < FEASIBLE_BELOW

    @property
    def remaining(self) -> float:
        """How many more designs every instance can afford."""
        left = (self.budget - self.most) / self.evaluator.replications
        return left if math.isinf(left) else math.floor(left)

    @property
    def late(self) -> bool:
        return time.perf_counter() >= self.deadline

    @property
    def reusable(self) -> bool:
        """Whether values alone give a design's evaluation. A mean of replications has its margins too."""
        return self.evaluator.replications == 1

    def everyone(self, copies: int = 1) -> Tensor:
        return torch.arange(self.size, device=self.seeds.device).repeat(copies)

    def can_afford(self, owner: Tensor, designs: int = 1) -> Tensor:
        """Whether each of these instances can; one that cannot is marked as cut short."""
        able = self.evaluations[owner] <= self.budget - designs * self.evaluator.replications
        self._refuse(owner[~able])
        return able

    def evaluate(self, x: Tensor, owner: Tensor | None = None) -> Evaluation:
        return self._pass(x, owner, None, 0).found

    def recall(self, x: Tensor, owner: Tensor) -> Evaluation | None:
        """The evaluation of designs that are all their instances' best, if it can be had without a call."""
        if not self.reusable or not torch.equal(x, take(self.best_x, owner)):
            return None
        return self.limits.judge(take(self.best_values, owner))

    def expand(self, x: Tensor, owner: Tensor | None = None, weights: Tensor | None = None) -> Expansion:
        """A torch model's first derivatives, and given `weights` (K, n), the Hessian of the weighted sum."""
        return self._pass(x, owner, weights, 1 if weights is None else 2)

    def _pass(self, x: Tensor, owner: Tensor | None, weights: Tensor | None, order: int) -> Expansion:
        """With derivatives up to `order`. At order 0, `x` only fills the Jacobian's place."""
        evaluator, copies = self.evaluator, x.shape[1] // self.size
        if owner is None and not evaluator.simulation and copies <= self.remaining:
            self.most += copies
            self.evaluations.add_(copies)
            if order:
                self.derivatives += copies * order
            parameters = self.tiled(copies)
        else:
            owner = self.everyone(copies) if owner is None else owner
            if (admitted := self._admit(owner)) is not None:
                return self._pass_some(x, owner, weights, order, admitted)
            if evaluator.simulation:
                found = self.limits.judge(*self.simulate(x, owner, evaluator.replications, "search"))
                self.offer(x, owner, found)
                return Expansion(found, x)
            self.count(owner, torch.ones_like(owner), order)
            parameters = take(self.parameters, owner)
        values, *derivatives = (
            evaluator.expand(x, parameters, weights) if order else [evaluator.values(x, parameters), x]
        )
        found = self.limits.judge(values)
        self.offer(x, owner, found)
        return Expansion(found, *derivatives)

    def tiled(self, copies: int) -> Tensor:
        if self._tiles.shape[1] != copies * self.size:
            self._tiles = self.parameters[:, None].expand(-1, copies, -1).flatten(1)
        return self._tiles

    def _pass_some(self, x: Tensor, owner: Tensor, weights: Tensor | None, order: int, admitted: Tensor) -> Expansion:
        """The designs that were not `admitted` come back undefined, with derivatives of zero."""
        free, n, limits = len(self.space.free), x.shape[1], self.limits
        undefined = limits.judge(x.new_full((limits.size, n), math.nan))
        if not len(admitted):
            return Expansion(undefined, x.new_zeros(1 + limits.nonlinear, free, n), x.new_zeros(free, n))
        found, *derivatives = self._pass(
            take(x, admitted), owner[admitted], None if weights is None else take(weights, admitted), order
        )
        padded = [d.new_zeros(*d.shape[:-1], n).index_copy_(-1, admitted, d) for d in derivatives if d is not None]
        return Expansion(patched(undefined, admitted, found), *padded)

    def _admit(self, owner: Tensor) -> Tensor | None:
        """The positions that the budget allows, or None if that is all of them."""
        if math.isinf(self.budget):
            return None if len(owner) else owner
        fits = self.evaluations[owner] + (place_in_group(owner) + 1) * self.evaluator.replications <= self.budget
        self._refuse(owner[~fits])
        return None if len(owner) and fits.all() else fits.nonzero()[:, 0]

    def _refuse(self, owner: Tensor) -> None:
        if len(owner):
            refused = torch.zeros_like(self.seeds, dtype=torch.bool) if self.refused is None else self.refused
            self.refused = refused.index_fill(0, owner, True)

    def count(self, owner: Tensor, calls: Tensor, order: int = 0) -> None:
        self.evaluations.index_add_(0, owner, calls)
        if order:
            self.derivatives.index_add_(0, owner, calls, alpha=order)
        if self.budget < math.inf:
            self.most = int(self.evaluations.max())

    def simulate(self, x: Tensor, owner: Tensor, replications: int, purpose: Purpose) -> tuple[Tensor, Tensor | None]:
        """A simulator's `values`, and the margins that their noise calls for."""
        simulation, inputs = self.evaluator.simulation, self.evaluator.inputs(x, take(self.parameters, owner))
        assert simulation
        # The first and last evaluations are what makes an answer, so the clock does not cut them.
        deadline = self.deadline if self.best is not None and purpose != "verify" else math.inf
        sample = simulation(inputs, self.seeds[owner], replications, purpose, deadline)
        self.count(owner, sample.calls)
        values = self.limits.stack(inputs | sample.outputs)
        if not sample.errors:
            return values, None
        exact = {name: torch.zeros_like(value) for name, value in inputs.items()}
        return values, NOISE_MARGIN * self.limits.stack(exact | sample.errors)

    def offer(self, x: Tensor, owner: Tensor | None, found: Evaluation) -> None:
        """Keeps each instance's best. The first offer must cover every instance, with no `owner`."""
        size, rank = self.size, found.rank
        owner = None if self.best is None else owner
        parts = [torch.stack([rank, found.violation]), x, found.values]
        if owner is None:
            if x.shape[1] > size:
                winner = torch.arange(size, device=rank.device).add_(rank.view(-1, size).min(0).indices, alpha=size)
                parts = [take(part, winner) for part in parts]
            entry = torch.cat(parts)
            self.best = entry if self.best is None else torch.where(entry[0] < self.best[0], entry, self.best)
            return
        assert self.best is not None
        before = self.best[0].gather(0, owner)
        lowest = self.best[0].scatter_reduce(0, owner, rank, "amin").gather(0, owner)
        winner = ((rank == lowest) & (rank < before)).nonzero()[:, 0]
        if len(winner):
            # Of designs that tie, the first is kept.
            owner = owner.gather(0, winner)
            winner = torch.empty_like(self.seeds).scatter_reduce_(0, owner, winner, "amin", include_self=False)
            entry = take(torch.cat(parts), winner.gather(0, owner))
            self.best.scatter_(1, owner.expand_as(entry), entry)

    @contextmanager
    def only(self, instances: Tensor) -> Iterator["Gate"]:
        """A gate for some of the instances. What it finds and spends comes back to this one."""
        assert self.best is not None
        part = Gate(
            self.evaluator,
            take(self.parameters, instances),
            self.seeds[instances],
            self.budget,
            self.deadline,
        )
        part.best, part.certified = (
            take(self.best, instances),
            None if self.certified is None else self.certified[instances],
        )
        part.count(part.everyone(), self.evaluations[instances])
        try:
            yield part
        finally:
            self.best = self.best.index_copy(1, instances, part.best)
            self.count(instances, part.evaluations - self.evaluations[instances])
            self.derivatives.index_add_(0, instances, part.derivatives)
            if part.certified is not None:
                self.certify(instances, part.certified)
                self.multipliers = part.multipliers if self.size == 1 else None
            if part.refused is not None:
                self._refuse(instances[part.refused])

    def certify(self, owner: Tensor, rank: Tensor) -> None:
        """Notes that local optima of these ranks were found."""
        known = torch.full_like(self.best_rank, math.inf) if self.certified is None else self.certified
        self.certified = known.scatter_reduce(0, owner, rank, "amin")

    def settled(self) -> Tensor:
        """Whether each instance's best design is one of the local optima that were found."""
        if self.certified is None:
            return torch.zeros_like(self.feasible)
        return self.feasible & self.alike(self.best_rank, self.certified)

    def alike(self, rank: Tensor, other: Tensor) -> Tensor:
        """Whether two ranks differ by no more than those of one optimum can."""
        return (rank - other).abs() <= 1e-6 * rank.abs().minimum(other.abs()) + 1e-10 * min(self.limits.spread, 1.0)
