"""The one way from a solver to the model. It counts, enforces the budget and keeps the best design."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.problem.batches import columns, patched, place_in_group, take
from nnopt.problem.evaluator import Evaluator
from nnopt.problem.limits import FEASIBLE_BELOW, Evaluation, Limits
from nnopt.problem.simulation import Purpose, Sample
from nnopt.problem.verdict import in_question, terms_of, undecided, verdict

# A random simulator's search stays this many standard errors inside its limits, to pass the final check.
NOISE_MARGIN = 3.5
# Without derivatives, a limit's terms are measured by changing each variable by this share of itself.
TERMS_STEP = 1e-6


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
        self.claims: Tensor | None = None  # (1 + M, N), the best rank at which a descent converged, and its multipliers
        self.climbed: Tensor | None = None  # (D, N), the last design with no better discrete neighbor, or NaN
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

    @cached_property
    def near_zero(self) -> bool:
        """Whether a limit may be near zero, so that a design needs a `verdict` before it is kept."""
        return self.limits.may_be_zero(self.parameters)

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
        derivatives, terms = [x], None
        if order:
            values, *derivatives = evaluator.expand(x, parameters, weights)
        elif self.near_zero and evaluator.traits.order:
            values, terms = evaluator.measured(x, parameters)
        else:
            values = evaluator.values(x, parameters)
        found = self.limits.judge(values)
        self.offer(x, owner, found, terms, derivatives[0] if order else None)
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

    def sample(self, x: Tensor, owner: Tensor, replications: int, purpose: Purpose) -> tuple[dict[str, Tensor], Sample]:
        """A simulator's inputs, and what it gave for them."""
        simulation, inputs = self.evaluator.simulation, self.evaluator.inputs(x, take(self.parameters, owner))
        assert simulation
        spare = self.budget - (self.evaluations + replications * owner.bincount(minlength=self.size))[owner].double()
        sample = simulation(inputs, self.seeds[owner], replications, purpose, self.deadline, spare)
        self.count(owner, sample.calls)
        return inputs, sample

    def simulate(self, x: Tensor, owner: Tensor, replications: int, purpose: Purpose) -> tuple[Tensor, Tensor | None]:
        """A simulator's `values`, and the margins that their noise calls for."""
        inputs, sample = self.sample(x, owner, replications, purpose)
        values = self.limits.stack(inputs | sample.outputs)
        if not sample.errors:
            return values, None
        exact = {name: torch.zeros_like(value) for name, value in inputs.items()}
        return values, NOISE_MARGIN * self.limits.stack(exact | sample.errors)

    def offer(
        self,
        x: Tensor,
        owner: Tensor | None,
        found: Evaluation,
        terms: Tensor | None = None,
        jacobian: Tensor | None = None,
    ) -> None:
        """Keeps each instance's best. The first offer must cover every instance, with no `owner`.

        Limits near zero are judged by their `terms`, if those are known, or by the `jacobian` from `expand`.
        """
        if self.near_zero and len(at := in_question(self.limits, found).nonzero()[:, 0]):
            part, designs = columns(found, at), take(x, at)
            if terms is not None:
                terms = take(terms, at)
            elif jacobian is not None:
                slopes = self.evaluator.with_linear(take(jacobian, at))[1:]
                terms = terms_of(self.limits, self.space, part.residuals, slopes, designs, self.space.free)
            elif not self.evaluator.traits.order:
                # Calls are dear, so only a design that looks feasible and would be kept is measured.
                whose = at % self.size if owner is None else owner[at]
                rival = FEASIBLE_BELOW if self.best is None else self.best_rank[whose].clamp(max=FEASIBLE_BELOW)
                terms = self._sampled_terms(designs, whose, part, part.rank < rival)
            found = patched(found, at, verdict(self.limits, part, terms))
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

    def restore(self, earlier: Tensor, instances: Tensor) -> None:
        """Gives these instances back the best designs that they had in an `earlier` copy of `best`."""
        assert self.best is not None
        self.best = self.best.index_copy(1, instances, take(earlier, instances))

    def _sampled_terms(self, x: Tensor, owner: Tensor, found: Evaluation, wanted: Tensor) -> Tensor:
        """By one call for each variable, for the `wanted` designs whose verdict depends on it; else 0."""
        space, limits = self.space, self.limits
        movable = space.width[:, 0] > 0
        for rows in space.orders:
            movable[rows] = False
        free = movable.nonzero()[:, 0]
        terms = torch.zeros_like(found.residuals)
        at = (wanted & undecided(limits, found).any(0)).nonzero()[:, 0]
        at = at[place_in_group(owner[at]) == 0]
        if not len(free) or not len(at := at[self.can_afford(owner[at], len(free))]):
            return terms
        x, owner = take(x, at), owner[at].repeat(len(free))
        size = (TERMS_STEP * x.abs().where(x != 0, 1)).minimum(space.width / 2).masked_fill_(space.discrete, 1)
        step = torch.where(x + size > space.high, -size, size)[free]
        moved = x[:, None].repeat(1, len(free), 1)
        moved[free, torch.arange(len(free), device=x.device)] += step
        if self.evaluator.simulation:
            values, margins = self.simulate(moved.flatten(1), owner, self.evaluator.replications, "search")
        else:
            self.count(owner, torch.ones_like(owner))
            values, margins = self.evaluator.values(moved.flatten(1), take(self.parameters, owner)), None
        residuals = take(found.residuals, at)
        change = limits.judge(values, margins).residuals.unflatten(1, step.shape) - residuals[:, None]
        # The term of a discrete variable is at least the step to its neighbor.
        sizes = x.where(~space.discrete, x.abs().clamp(min=1))
        return terms.index_copy_(1, at, terms_of(limits, space, residuals, change / step, sizes, free))

    def review(self) -> None:
        """Measures the terms of any best design that was judged infeasible without them."""
        if not self.near_zero or not self.reusable:
            return
        found = self.limits.judge(self.best_values)
        wanted = ~self.feasible & undecided(self.limits, found).any(0)
        if not self.evaluator.traits.order:
            x, owner = self.best_x, self.everyone()
            self.offer(x, owner, found, self._sampled_terms(x, owner, found, wanted))
        elif self.space.size > len(self.space.free) and len(owner := wanted.nonzero()[:, 0]):
            self.evaluate(take(self.best_x, owner), owner)  # `expand` leaves fixed and discrete variables out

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
        part.best, part.claims, part.climbed = (
            None if kept is None else take(kept, instances) for kept in (self.best, self.claims, self.climbed)
        )
        part.count(part.everyone(), self.evaluations[instances])
        try:
            yield part
        finally:
            assert part.best is not None
            self.best = self.best.index_copy(1, instances, part.best)
            self.count(instances, part.evaluations - self.evaluations[instances])
            self.derivatives.index_add_(0, instances, part.derivatives)
            if part.claims is not None:
                self.claim(instances, part.claims[0], part.claims[1:])
            if part.climbed is not None:
                self.mark_climbed(instances, part.climbed)
            if part.refused is not None:
                self._refuse(instances[part.refused])

    def claim(self, owner: Tensor, rank: Tensor, multipliers: Tensor) -> None:
        """Notes that descents converged at these ranks. That steers the search, but is no proof of anything."""
        if not len(owner):
            return
        if self.claims is None:
            self.claims = rank.new_full((1 + self.limits.count, self.size), math.inf)
        lowest = self.claims[0].scatter_reduce(0, owner, rank, "amin")
        positions = torch.arange(len(owner), device=owner.device).where(rank == lowest[owner], -1)
        winner = torch.full_like(self.seeds, -1).scatter_reduce_(0, owner, positions, "amax")
        entries = take(torch.cat([rank[None], multipliers]), winner.clamp(min=0))
        self.claims = torch.where(winner >= 0, entries, self.claims)

    def mark_climbed(self, instances: Tensor, x: Tensor) -> None:
        known = torch.full_like(self.best_x, math.nan) if self.climbed is None else self.climbed
        self.climbed = known.index_copy(1, instances, x)

    def settled(self) -> Tensor:
        """Whether each instance's best design is as good as one at which a descent converged."""
        if self.claims is None:
            return torch.zeros_like(self.feasible)
        return self.feasible & self.alike(self.best_rank, self.claims[0])

    def alike(self, rank: Tensor, other: Tensor) -> Tensor:
        """Whether two ranks differ by no more than those of one optimum can."""
        return (rank - other).abs() <= 1e-6 * rank.abs().minimum(other.abs()) + 1e-10 * min(self.limits.spread, 1.0)
