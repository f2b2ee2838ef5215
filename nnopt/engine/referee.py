"""Between a method and the model: the budget grants each call, and each design gets its verdict before it is kept."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from nnopt.engine import differences
from nnopt.engine.incumbent import Incumbent
from nnopt.model.budget import Allowance, Budget
from nnopt.model.interface import Model, Request
from nnopt.problem.batches import columns, patched, place_in_group, take
from nnopt.problem.ranking import Evaluation
from nnopt.problem.verdict import hopeful, in_question, terms_of, undecided, verdict


class Referee:
    """For N instances with `parameters` (P, N).

    Designs are codes (D, n), and `owner` (n,) gives the instance of each. Without it they are whole copies of the
    batch, end to end. A design that the budget refuses comes back undefined, with derivatives of zero.
    """

    def __init__(self, model: Model, parameters: Tensor, seeds: Tensor, incumbent: Incumbent) -> None:
        self.model, self.parameters, self.seeds, self.incumbent = model, parameters, seeds, incumbent
        self.limits, self.space = model.facts.limits, model.space
        self.instances, self._tiles = parameters.shape[1], parameters
        self.latest: Evaluation | None = None  # of the last call, with its verdicts
        self._reserve: Callable[[], tuple[Tensor, Evaluation]] | None = None

    @cached_property
    def near_zero(self) -> bool:
        """Whether a limit may be near zero, so that a design needs a `verdict` before it is kept."""
        return self.limits.may_be_zero(self.parameters)

    def tiled(self, copies: int) -> Tensor:
        """The parameters of this many copies of the batch."""
        if self._tiles.shape[1] != copies * self.instances:
            self._tiles = self.parameters[:, None].expand(-1, copies, -1).flatten(1)
        return self._tiles

    def request(self, budget: Budget, x: Tensor, owner: Tensor | None) -> Request:
        parameters = self.tiled(x.shape[1] // self.instances) if owner is None else take(self.parameters, owner)
        return Request(x, parameters, owner, self.seeds, budget)

    def call(
        self, budget: Budget, x: Tensor, owner: Tensor | None, derivatives: bool = False, weights: Tensor | None = None
    ) -> tuple[Evaluation, Evaluation, list[Tensor]]:
        """The evaluation on the box's scale, the same with its verdicts, and any derivatives from `Model.expand`."""
        if derivatives:
            self.model.prepare(
                Request(
                    x, self.parameters if owner is None else take(self.parameters, owner[:1]), owner, self.seeds, budget
                )
            )
        if owner is None and x.shape[1] // self.instances > budget.remaining:
            owner = budget.everyone(x.shape[1] // self.instances)
        if owner is not None and (admitted := budget.admit(owner)) is not None:
            return self._call_some(budget, x, owner, derivatives, weights, admitted)
        request, terms, jacobian, found_derivatives = self.request(budget, x, owner), None, None, []
        if derivatives:
            values, *found_derivatives = self.model.expand(request, weights)
            found, jacobian = self.limits.judge(values), found_derivatives[0]
        else:
            reading = self.model.evaluate(request, terms=self.near_zero)
            found, terms = self.limits.judge(reading.values, reading.margins), reading.terms
        self.latest = self.offer(budget, x, owner, found, terms, jacobian)
        return found, self.latest, found_derivatives

    def confirm(self, x: Tensor, owner: Tensor) -> Evaluation:
        """The model's own evaluation of designs that have been paid for, as rows of its compiled copy.

        A design that its verdict finds infeasible keeps the key that it has on the box's scale.
        """
        found, judged, _ = self.call(Budget(Allowance(), self.instances, x.device), x, owner)
        return found if judged is found else found._replace(key=judged.key.where(judged.feasible, found.key))

    def _call_some(
        self, budget: Budget, x: Tensor, owner: Tensor, derivatives: bool, weights: Tensor | None, admitted: Tensor
    ) -> tuple[Evaluation, Evaluation, list[Tensor]]:
        free, count, limits = len(self.space.free), x.shape[1], self.limits
        undefined = limits.judge(x.new_full((limits.size, count), math.nan))
        if not len(admitted):
            return undefined, undefined, [x.new_zeros(1 + limits.nonlinear, free, count), x.new_zeros(free, count)]
        weights = None if weights is None else take(weights, admitted)
        found, judged, parts = self.call(budget, take(x, admitted), owner[admitted], derivatives, weights)
        padded = [part.new_zeros(*part.shape[:-1], count).index_copy_(-1, admitted, part) for part in parts]
        return patched(undefined, admitted, found), patched(undefined, admitted, judged), padded

    def offer(
        self,
        budget: Budget,
        x: Tensor,
        owner: Tensor | None,
        found: Evaluation,
        terms: Tensor | None = None,
        jacobian: Tensor | None = None,
    ) -> Evaluation:
        """Gives evaluated designs their verdicts, offers them to the incumbent, and returns them so judged."""
        found = self.judged(budget, x, owner, found, terms, jacobian)
        self.incumbent.offer(x, owner, found, self.instances)
        return found

    def judged(
        self,
        budget: Budget,
        x: Tensor,
        owner: Tensor | None,
        found: Evaluation,
        terms: Tensor | None = None,
        jacobian: Tensor | None = None,
    ) -> Evaluation:
        """Limits near zero are judged by their `terms`, if those are known, or by the `jacobian` of `Model.expand`."""
        if not self.near_zero or not len(at := in_question(self.limits, found).nonzero()[:, 0]):
            return found
        everyone, whose = len(at) == x.shape[1], at % self.instances if owner is None else owner[at]
        part, designs = (found, x) if everyone else (columns(found, at), take(x, at))
        if terms is not None:
            terms = take(terms, at)
        elif jacobian is not None:
            slopes = self.model.facts.with_linear(take(jacobian, at))[1:]
            terms = terms_of(self.limits, self.space, part.residuals, slopes, designs, self.space.free)
        elif self.model.facts.derivatives:
            terms = self._copied_terms(designs, whose, part)
        else:
            # Terms cost calls here, so only a design that looks feasible and would be kept is measured.
            wanted = part.feasible
            if not self.incumbent.empty:
                wanted &= part.key < self.incumbent.key[whose]
            terms = self._sampled_terms(budget, designs, whose, part, wanted)
        part = verdict(self.limits, part, terms)
        return part if everyone else patched(found, at, part)

    def _copied_terms(self, x: Tensor, owner: Tensor, found: Evaluation) -> Tensor | None:
        if not len(at := hopeful(self.limits, found).nonzero()[:, 0]):
            return None
        if len(at) == len(owner):
            return self.model.terms(x, take(self.parameters, owner), found.residuals)
        terms = self.model.terms(take(x, at), take(self.parameters, owner[at]), take(found.residuals, at))
        return None if terms is None else torch.zeros_like(found.residuals).index_copy_(1, at, terms)

    def keep_in_reserve(self, designs: Callable[[], tuple[Tensor, Evaluation]]) -> None:
        """One for each instance, which is better to act on than whatever else breaks the limits a little less."""
        self._reserve = designs

    def fall_back(self) -> None:
        """On the reserve, where the time has run out before any design was feasible."""
        if self._reserve and not self.incumbent.feasible.all():
            x, found = self._reserve()
            at = (found.defined & ~self.incumbent.feasible).nonzero()[:, 0]
            judged = verdict(self.limits, columns(found, at), None)
            self.incumbent.replace(at, take(x, at), judged)

    def refresh(self, budget: Budget) -> None:
        """Evaluates each best design again, better or not, since the model has changed."""
        owner = budget.everyone()
        if len(owner := owner[budget.ask(owner)]):
            x, values = (
                take(self.incumbent.x, owner),
                self.incumbent.values.new_full((self.limits.size, len(owner)), math.nan),
            )
            self.incumbent.remeasure(owner, self.limits.judge(values))
            self.call(budget, x, owner)

    def review(self, budget: Budget) -> None:
        """Measures the terms of any best design that was judged infeasible without them."""
        # A mean of replications cannot be judged again from its values alone, since it had margins too.
        if not self.near_zero or self.model.calls.replications > 1 or self.incumbent.feasible.all():
            return
        x, found = self.incumbent.x, self.limits.judge(self.incumbent.values)
        wanted = ~self.incumbent.feasible & undecided(self.limits, found).any(0)
        if not self.model.facts.derivatives:
            owner = budget.everyone()
            self.offer(budget, x, owner, found, self._sampled_terms(budget, x, owner, found, wanted))
        elif self.space.size > len(self.space.free) and len(owner := wanted.nonzero()[:, 0]):
            self.call(budget, take(x, owner), owner)  # `expand` leaves fixed and discrete variables out

    def _sampled_terms(self, budget: Budget, x: Tensor, owner: Tensor, found: Evaluation, wanted: Tensor) -> Tensor:
        """For each instance's first `wanted` design whose verdict depends on them; else 0."""
        terms, calls = torch.zeros_like(found.residuals), len(self.space.separate)
        at = (wanted & undecided(self.limits, found).any(0)).nonzero()[:, 0]
        at = at[place_in_group(owner[at]) == 0]
        if not calls or not len(at := at[budget.ask(owner[at], calls)]):
            return terms

        def evaluate(neighbors: Tensor, column: Tensor) -> Evaluation:
            reading = self.model.evaluate(self.request(budget, neighbors, owner[at[column]]))
            return self.limits.judge(reading.values, reading.margins)

        measured = differences.terms(self.limits, self.space, evaluate, take(x, at), take(found.residuals, at))
        return terms.index_copy_(1, at, measured)
