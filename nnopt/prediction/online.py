"""What a predictor does with a query: evaluate its candidates, repair or refine them, and solve what is left.

Each stage runs only on the instances that need it.
"""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.engine.assembly import assemble
from nnopt.engine.batch import Batch
from nnopt.engine.driver import Job, drive
from nnopt.engine.loop import Steps
from nnopt.engine.result import Result
from nnopt.engine.search import Search
from nnopt.engine.starting import evaluate_start
from nnopt.model.budget import Allowance
from nnopt.model.interface import Model
from nnopt.model.probing import Probe
from nnopt.nlp.batch import WARM
from nnopt.prediction import repair
from nnopt.prediction.proposer import Proposer
from nnopt.problem.batches import columns, either, patched, take, with_rows
from nnopt.problem.ranking import Evaluation
from nnopt.solvers.defaults import default_solver
from nnopt.solvers.local.descent import correct, descend, polish
from nnopt.solvers.local.neighborhood import climb
from nnopt.solvers.protocol import Solver, run
from nnopt.solvers.solve import search_and_refine
from nnopt.solvers.surrogate.method import Surrogate

CHOOSING_SHARE = 1 / 3  # of a tight budget, that may go to choosing a head rather than to improving on it
DESCENT_CALLS = 12  # that the budget must have for each candidate, for all of them to be refined
UNLIKELY = 0.02  # a costly call is not made for a head that is less likely than this to be the right one
# Candidates closer than this share of the box may be in one basin. A precise network's must be closer still: within
# this many of its usual misses, but no closer than a tenth of that share.
SAME_BASIN, MISSES = 0.02, 8
# A trust region's first radius is 8 times the distance that it is told, so these make it one usual miss, and two.
FIRST_DISTANCE, SECOND_DISTANCE = 1 / 8, 1 / 4
# Where differences say nothing, a fit refines: with this many calls for each variable, from this share of the box.
ROUGH_CALLS, ROUGH_RADIUS = 6, 0.02
HOPEFUL = 0.5  # a second basin is tried if its candidate is within this share of the best objective


def predicted(
    model: Model, proposer: Proposer, method: str, batch: Batch, refine: bool, allowance: Allowance, began: float
) -> Result:
    answers = drive(model, batch, allowance, answering(model, proposer, refine, started=batch.start is not None))
    extrapolated = (batch.parameters.clamp(proposer.domain.low, proposer.domain.high) != batch.parameters).any(0)
    return assemble(model, batch, answers, method, began, extrapolated)


def answering(model: Model, proposer: Proposer, refine: bool, started: bool) -> Job:
    """If the instances are `started`, their starts compete with the candidates."""

    def begin(search: Search, probe: Probe | None) -> Steps[None]:
        if started:
            evaluate_start(search)
        query = Query(search, proposer, refine, started)
        if search.budget.timed and search.instances == 1:
            query.correct_at_once()
        return query.finish()

    curved = _is_curved(model)
    return Job(begin, proposer.shortlist, derivatives=refine or curved, dense=False)


def _is_curved(model: Model) -> bool:
    """Whether it takes Newton's method to meet the limits. Its steps then improve the objective at no more cost."""
    return model.facts.limits.equalities > 0 and model.facts.derivatives == 2 and len(model.space.free) > 0


class _Starts(NamedTuple):
    """Of the descents."""

    x: Tensor
    owner: Tensor
    found: Evaluation
    multipliers: Tensor | None


class Query:
    """One chunk of N instances. Making it evaluates their candidates, K for each."""

    def __init__(self, search: Search, proposer: Proposer, refine: bool, started: bool = False) -> None:
        self.search, self.proposer, self.refine, self.started = search, proposer, refine, started
        self.inside = search.parameters.clamp(proposer.domain.low, proposer.domain.high)
        affordable = search.remaining * (
            CHOOSING_SHARE if refine and len(search.space.free) and not search.costly else 1
        )
        self.count = count = int(max(1, min(proposer.shortlist, affordable)))
        self.x, scores, self._retreats, self._multipliers = proposer.candidates(
            search.space, self.inside, search.referee.tiled(count), count
        )
        self._curved = _is_curved(search.model)
        self._multipliers = self._multipliers if search.facts.derivatives == 2 else None
        # With no choice to make and nothing to cut it short, the corrector's first look is all that a candidate needs.
        unlimited = math.isinf(search.remaining) and not search.budget.timed
        if refine and self._multipliers and count == 1 and unlimited and not started:
            self.found = search.limits.judge(self.x.new_full((search.limits.size, search.instances), math.nan))
            search.incumbent.offer(self.x, None, self.found, search.instances)
        elif search.costly and count > 1 and scores is not None:
            self.found = self._evaluate_likely(scores)
        else:
            self.found = search.evaluate_codes(self.x)
        self._failed: Tensor | None = None  # of the `_starts`, once the corrector has had them
        search.referee.keep_in_reserve(self._proposed)

    def _proposed(self) -> tuple[Tensor, Evaluation]:
        return take(self.x, self._most_promising), columns(self.found, self._most_promising)

    def _evaluate_likely(self, scores: Tensor) -> Evaluation:
        """The first candidate, and those others that have a chance. The rest are undefined."""
        search, instances = self.search, self.search.instances
        others = instances + (scores.view(-1, instances).softmax(0)[1:].flatten() > UNLIKELY).nonzero()[:, 0]
        values = self.x.new_full((search.limits.size, self.x.shape[1]), math.nan)
        values[:, :instances] = search.evaluate_codes(self.x[:, :instances]).values
        values[:, others] = search.evaluate_codes(self.x[:, others], others % instances).values
        return search.limits.judge(values)

    def correct_at_once(self) -> None:
        """Whatever the time, if the model is compiled. It costs little, and may beat a stale, feasible start."""
        search, wanted = self.search, self.refine or (self._curved and not self.found.feasible.all())
        if wanted and self._multipliers:
            search.model.prepare(search.referee.request(search.budget, self.x, None))
            for _ in () if search.model.needs_autograd else self._correct():
                pass

    def finish(self, solver: Solver | None = None) -> Steps[None]:
        """Instances that remain unsolved go to the `solver`, or else to the default one."""
        search, best = self.search, self.search.incumbent
        if self.refine and search.costly and search.remaining < math.inf:
            # The calls may run out, so it begins as an unrefined query does.
            if not self.found.feasible.all():
                yield from self._repair()
            self.started = True
        if self.refine:
            yield from self._refine()
        elif self._curved and not self.found.feasible.all():
            yield from self._descend()
        elif not self.found.feasible.all():
            yield from self._repair()
        elif torch.equal(self.inside, search.parameters) and (not search.referee.near_zero or best.feasible.all()):
            return
        # Training cannot show that an instance has no feasible design: it may never have met the corner that has one.
        unsolved = ((self.inside != search.parameters).any(0) | ~best.feasible).nonzero()[:, 0]
        if len(unsolved) and len(unsolved := unsolved[search.budget.ask(unsolved)]):
            # How many others are unsolved must not change an instance's answer.
            solver = solver or default_solver(search.model, 1 if search.instances == 1 else math.inf)
            with search.only(unsolved) as part:
                yield from search_and_refine(part, solver, refine=True)
        if self.refine and not search.facts.rough:
            yield from polish(search)

    @property
    def _for_rough(self) -> Surrogate:
        return Surrogate(descents=1, calls=ROUGH_CALLS * (self.search.size + 1), radius=ROUGH_RADIUS)

    @cached_property
    def _promise(self) -> Tensor:
        """(K, N): roughly each candidate's objective once it is repaired."""
        return self.search.limits.repaired_objective(self.found).view(self.count, -1)

    @cached_property
    def _most_promising(self) -> Tensor:
        """(N,): positions among the candidates."""
        everyone = self.search.everyone()
        return everyone if self.count == 1 else self._promise.min(0).indices * len(everyone) + everyone

    def _repair(self) -> Steps[None]:
        search, best, chosen = self.search, self.search.incumbent, self._most_promising
        beaten = best.feasible & (self.found.objective[chosen] > best.objective)
        at = chosen[~self.found.feasible[chosen] & ~beaten]
        owner, x = at % search.instances, take(self.x, at)
        if len(at) and self._retreats:
            safe = self._retreats(at, take(search.parameters, owner))
            met = repair.retreat(search, x, owner, take(self.found.residuals, at), safe)
            owner, x = owner[~met], x[:, ~met]
        if len(owner) and search.facts.rough and len(search.space.free):
            with search.only(owner) as part:
                for step in run(self._for_rough, part):
                    yield step
                    if part.incumbent.feasible.all():
                        break
        elif len(owner) and len(search.space.free) and search.limits.count:
            yield from repair.gauss_newton(search, x, owner)
        if self._multipliers and not best.feasible.all():
            yield from self._descend()

    @cached_property
    def _starts(self) -> _Starts:
        search, best, chosen = self.search, self.search.incumbent, self._most_promising
        several = self.refine and self.count > 1 and not search.costly
        at = self._distinct() if several and search.remaining >= DESCENT_CALLS * self.count else chosen
        at = at if self.refine else at[~best.feasible]
        x, owner, known = take(self.x, at), at % search.instances, columns(self.found, at)
        given = None if search.first_multipliers is None else take(search.first_multipliers, owner)
        multipliers = self._multipliers(at) if self._multipliers else given
        if self.started:
            # The user's start takes the best head's place where it is the better design.
            lower = best.objective[owner] < search.limits.repaired_objective(known)
            beaten = (at == chosen[owner]) & torch.where(best.feasible[owner], lower, ~known.defined)
            x = torch.where(beaten, take(best.x, owner), x)
            known = either(beaten, search.limits.judge(take(best.values, owner)), known)
            if given is not None and multipliers is not None:
                given = with_rows(given, len(multipliers))
                multipliers = torch.where(beaten & given.isfinite(), given, multipliers)
        return _Starts(x, owner, known, multipliers)

    def _correct(self) -> Steps[None]:
        x, owner, _, multipliers = self._starts
        if multipliers is not None and self._failed is None and len(owner):
            self._failed = (yield from correct(self.search, x, owner, multipliers)).nonzero()[:, 0]

    def _descend(self) -> Steps[None]:
        yield from self._correct()
        search, (x, owner, known, _) = self.search, self._starts
        if self._failed is not None:
            x, owner, known = take(x, self._failed), owner[self._failed], columns(known, self._failed)
        if len(owner):
            distance = WARM if search.facts.derivatives else FIRST_DISTANCE * self.proposer.precision
            yield from descend(search, x, owner, distance, rivals=False, found=known)

    def _refine(self) -> Steps[None]:
        search, space = self.search, self.search.space
        if search.facts.rough and len(space.free):
            yield from run(self._for_rough, search)
            return
        if len(space.free):
            yield from self._descend()
        if search.costly and len(space.free) and self.count > 1:
            yield from self._second_opinion()
        if len(space.stepped):
            yield from climb(search, search.everyone())

    def _second_opinion(self) -> Steps[None]:
        """Once the likeliest basin is done: try the heads that were passed over, and descend in the next one."""
        search, space, best = self.search, self.search.space, self.search.incumbent
        owner = search.everyone(self.count)
        elsewhere = (space.to_unit(self.x) - space.to_unit(best.x)[:, owner]).abs().amax(0) > 2 * SAME_BASIN
        at = (elsewhere & self.found.objective.isnan()).nonzero()[:, 0]
        found = patched(self.found, at, search.evaluate_codes(self.x[:, at], owner[at]))
        promise = search.limits.repaired_objective(found).where(elsewhere, math.inf)
        promise, head = promise.index_fill_(0, self._most_promising, math.inf).view(self.count, -1).min(0)
        to_beat = (best.objective + HOPEFUL * best.objective.abs()).where(best.feasible, math.inf)
        hopeful = (promise < to_beat).nonzero()[:, 0]
        if len(at := head[hopeful] * search.instances + hopeful):
            distance = SECOND_DISTANCE * self.proposer.precision
            yield from descend(search, self.x[:, at], hopeful, distance, rivals=False, found=columns(found, at))

    def _distinct(self) -> Tensor:
        """The positions of the candidates that no better one is close to."""
        unit = self.search.space.to_unit(self.x).view(self.search.size, self.count, -1)
        place = self._promise.argsort(dim=0, stable=True).argsort(0)
        shadowed = torch.zeros_like(place, dtype=torch.bool)
        close = min(SAME_BASIN, max(SAME_BASIN / 10, MISSES * self.proposer.precision))
        for head in range(self.count):
            shadowed |= ((unit - unit[:, head, None]).abs().amax(0) < close) & (place[head] < place)
        return (~shadowed).flatten().nonzero()[:, 0]
