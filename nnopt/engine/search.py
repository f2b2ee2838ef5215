"""`Search`: all that a solver is given. It counts, enforces the budget and keeps the best design.

It speaks two layouts. An author's methods, which come first, take points of the unit box with the instance axis
first. The rest take codes with the batch last, for methods that need exact designs or only some of the instances.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnopt.engine import differences
from nnopt.engine.claims import Claims
from nnopt.engine.found import Found, by_instance
from nnopt.engine.incumbent import Incumbent
from nnopt.engine.referee import Referee
from nnopt.engine.streams import Streams
from nnopt.model.budget import Budget
from nnopt.model.interface import Model
from nnopt.problem.batches import finite, take
from nnopt.problem.checks import as_numbers, check_count
from nnopt.problem.ranking import Evaluation, alike
from nnopt.problem.verdict import verdict


class Spent(BaseException):
    """Ends a solver that goes on evaluating with nothing left. Like GeneratorExit, it is no error to be caught."""


class Expansion(NamedTuple):
    """Derivatives are by the F free variables, of the objective and then the nonlinear residuals."""

    found: Evaluation
    jacobian: Tensor  # (K, F, n)
    hessian: Tensor | None = None  # (F, F, n), or its diagonal (F, n)


def clipped(points: Tensor) -> Tensor:
    return points.detach().nan_to_num(nan=0.5).clamp_(0, 1)


class Search:
    """A batch of instances of one problem, each to be solved on its own.

    Attributes:
        instances: how many there are.
        size: coordinates of a design. One of an integer or a choice picks the cell that it is in, and those of a
            permutation give it by their order.
        device: where every tensor lives.
        costly: whether a call is worth more than any arithmetic that could save it.
    """

    def __init__(
        self,
        model: Model,
        parameters: Tensor,
        seeds: Tensor,
        budget: Budget,
        first: Tensor | None = None,
        incumbent: Incumbent | None = None,
        watched: bool = False,
        multipliers: Tensor | None = None,
    ) -> None:
        """`parameters` are (P, N), and `first` (D, N) are the designs to start from, if not the nominal one.

        It is `watched` if a callback looks at each step. `multipliers` are those of `first`, or NaN.
        """
        self.watched, self.first_multipliers = watched, multipliers if model.facts.derivatives == 2 else None
        self.model, self.facts, self.limits, self.costly = model, model.facts, model.facts.limits, model.calls.costly
        self.parameters, self.seeds, self.budget, self._first = parameters, seeds, budget, first
        self.space, self.device = model.space, model.device
        self.instances, self.size = parameters.shape[1], self.space.size
        self.incumbent = incumbent or Incumbent(self.limits, self.size)
        self.referee = Referee(model, parameters, seeds, self.incumbent)
        self.unrefined: Tensor | None = None

    def uniform(self, count: int) -> Tensor:
        """(instances, count, size) in [0, 1). An instance's numbers depend on its seed alone."""
        check_count(count, "the count of designs", 0)
        return self.random.uniform(self.size, count).double().permute(2, 1, 0)

    def normal(self, count: int) -> Tensor:
        """(instances, count, size), standard normal."""
        check_count(count, "the count of designs", 0)
        return self.random.normal(self.size, count).double().permute(2, 1, 0)

    def evaluate(self, unit: Any) -> Found:
        """Points (instances, K, size), each clipped to the box first. A coordinate that is NaN counts as 0.5.

        If they require a gradient, `loss`, `objective` and `residuals` carry it, at the cost of `derivatives`.
        Once the budget or the time is gone, this ends the solver.
        """
        return self.found(self._affordable(unit))

    def derivatives(self, unit: Any) -> Found:
        """`evaluate`, with `gradient` and `jacobian`. They are 0 by discrete variables, and where they do not exist.

        A model without exact ones is called once more for each real variable.
        """
        return self._found_with_derivatives(self._affordable(unit))

    @property
    def start(self) -> Tensor:
        """(instances, 1, size): the user's start, else the nominal design. It has been evaluated already."""
        return self.to_unit(self.first)

    @property
    def best(self) -> Found:
        """Each instance's best design so far, with K = 1. It is the answer, whatever the solver returns."""
        best = self.incumbent.copy()
        judged = verdict(self.limits, self.limits.judge(best.values), None)
        return Found(self.to_unit(best.x), judged._replace(violation=best.violation, key=best.key), self.limits)

    @property
    def equalities(self) -> Tensor:
        """(limits,): which of the residuals must be 0."""
        return self.limits.equality[:, 0].clone()

    @property
    def remaining(self) -> float:
        """How many more designs every instance can afford; perhaps infinity."""
        return self.budget.remaining

    @property
    def progress(self) -> float:
        """The share of the solver's budget or time that is gone, from 0 to 1, for schedules."""
        return min(1.0, self.budget.spent())

    @contextmanager
    def only(self, instances: Any) -> Iterator[Search]:
        """A search of the instances at these positions, from their best designs. What it finds and spends comes back.

        The block ends if it evaluates once their budget or the time is gone.
        """
        at = torch.as_tensor(instances, dtype=torch.int64, device=self.device).reshape(-1)
        if not len(at) or len(at.unique()) < len(at) or at.min() < 0 or at.max() >= self.instances:
            raise ValueError(f"only needs distinct positions from 0 to {self.instances - 1}, got {instances!r:.80}")
        best, parameters = self.incumbent.among(at), take(self.parameters, at)
        with self.budget.among(at) as budget:
            part = Search(self.model, parameters, self.seeds[at], budget, best.x.clone(), best, self.watched)
            try:
                yield part
            except Spent:
                budget.refuse(budget.everyone())
            finally:
                self.incumbent.adopt(at, best)
                self.claims.adopt(at, part.claims)

    def to_codes(self, unit: Tensor) -> Tensor:
        """Points (N, K, D) as K copies of the batch (D, K·N)."""
        return self.space.from_unit(unit.permute(2, 1, 0).flatten(1))

    def to_unit(self, x: Tensor) -> Tensor:
        """K copies of the batch (D, K·N) as points (N, K, D)."""
        return by_instance(self.space.to_unit(x), self.instances)

    def points(self, unit: Any) -> Tensor:
        """A user's points, checked, as float64 on the device."""
        points = unit if isinstance(unit, Tensor) else torch.from_numpy(as_numbers(unit, "the designs").copy())
        if points.ndim != 3 or points.shape[::2] != (self.instances, self.size):
            raise ValueError(
                f"designs must have shape (instances, K, size) = ({self.instances}, K, {self.size}), "
                f"got {tuple(points.shape)}"
            )
        return points.to(self.device, torch.float64)

    def _affordable(self, unit: Any) -> Tensor:
        points, budget = self.points(unit), self.budget
        # A solver that asks for as many designs as remain asks for none at the end.
        if budget.exhausted or budget.late or (not points.shape[1] and budget.remaining <= 0):
            raise Spent
        if not points.shape[1]:
            raise ValueError("there are no designs to evaluate: K is 0")
        return points

    def found(self, points: Tensor) -> Found:
        """`evaluate` on `points`, whatever is left of the budget and the time."""
        if points.requires_grad:
            return self._found_with_derivatives(points)
        with torch.no_grad():
            unit = clipped(points)
            return Found(unit, self.referee.call(self.budget, self.to_codes(unit), None)[1], self.limits)

    def _found_with_derivatives(self, points: Tensor) -> Found:
        unit, space = clipped(points), self.space
        with torch.no_grad():
            x = self.to_codes(unit)
            if self.facts.derivatives and len(space.free):
                _, judged, (jacobian, *_) = self.referee.call(self.budget, x, None, derivatives=True)
                jacobian = self.facts.with_linear(jacobian)
            else:
                found, judged, _ = self.referee.call(self.budget, x, None)
                jacobian = self._differences(x, None, found, differences.FINE_STEP)
            slopes = x.new_zeros(len(jacobian), *x.shape)
            slopes.index_copy_(1, space.free, finite(jacobian) * space.stretch(x)[space.free])
        if points.requires_grad:
            # The values, plus a term that is 0 but has their gradient. It passes the clipping by, so that a point
            # which has left the box is drawn back into it.
            linear = (slopes * finite(points - points.detach()).permute(2, 1, 0).flatten(1)).sum(1)
            judged = judged._replace(objective=judged.objective + linear[0], residuals=judged.residuals + linear[1:])
        return Found(unit, judged, self.limits, by_instance(slopes, self.instances))

    @cached_property
    def random(self) -> Streams:
        return Streams(self.seeds)

    @cached_property
    def claims(self) -> Claims:
        return Claims(self.instances, self.limits.count, self.size, self.device)

    @property
    def has_claims(self) -> bool:
        return "claims" in vars(self)

    @property
    def first(self) -> Tensor:
        """(D, N): `start`, as codes."""
        return self.space.nominal.expand(-1, self.instances) if self._first is None else self._first

    @property
    def reusable(self) -> bool:
        """Whether values alone give a design's evaluation. A mean of replications has its margins too."""
        return self.model.calls.replications == 1

    def everyone(self, copies: int = 1) -> Tensor:
        return self.budget.everyone(copies)

    def alike(self, key: Tensor, other: Tensor) -> Tensor:
        return alike(key, other, self.limits.spread)

    def evaluate_codes(self, x: Tensor, owner: Tensor | None = None) -> Evaluation:
        """Designs (D, n), with `owner` as in `Referee`. Limits near zero are on the box's scale, which is smoother."""
        return self.referee.call(self.budget, x, owner)[0]

    def expand(self, x: Tensor, owner: Tensor | None = None, weights: Tensor | None = None) -> Expansion:
        """Exact first derivatives, and given `weights` (K, n), the Hessian of the weighted sum."""
        found, _, derivatives = self.referee.call(self.budget, x, owner, derivatives=True, weights=weights)
        return Expansion(found, *derivatives)

    def linearize(
        self, x: Tensor, owner: Tensor | None, found: Evaluation | None = None, step: float = differences.FINE_STEP
    ) -> tuple[Evaluation, Tensor]:
        """The evaluation at `x`, and the whole Jacobian (1 + M, F, n): exact if it can be, else by differences.

        Passing what was already `found` at `x` saves the differences that call.
        """
        if self.facts.derivatives:
            found, jacobian, _ = self.expand(x, owner)
            return found, self.facts.with_linear(jacobian)
        found = found or self.evaluate_codes(x, owner)
        return found, self._differences(x, owner, found, step)

    def _differences(self, x: Tensor, owner: Tensor | None, found: Evaluation, step: float) -> Tensor:
        whose = self.everyone(x.shape[1] // self.instances) if owner is None else owner
        wanted = found.defined & self.budget.ask(whose, len(self.space.free) + 1)
        return differences.slopes(
            self.space, lambda moved, column: self.evaluate_codes(moved, whose[column]), x, found, wanted, step
        )

    def recall(self, x: Tensor, owner: Tensor) -> Evaluation | None:
        """The evaluation of designs that are all their instances' best, if it can be had without a call."""
        if not self.reusable or not torch.equal(x, take(self.incumbent.x, owner)):
            return None
        return self.limits.judge(take(self.incumbent.values, owner))

    def begin_refinement(self) -> None:
        """Notes what the solver itself has reached."""
        self.unrefined = self.incumbent.feasible_objective

    @contextmanager
    def within(self, stage: Budget) -> Iterator[None]:
        """For the block, calls are granted by a stage of the budget."""
        whole, self.budget = self.budget, stage
        try:
            yield
        finally:
            self.budget = whole
