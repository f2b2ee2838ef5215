"""Solved instances to learn from, made within one budget and one deadline."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.prediction.networks import Domain, Networks
from nnopt.prediction.online import Query, answer_batch
from nnopt.problem.batches import columns, take
from nnopt.problem.evaluator import Evaluator
from nnopt.problem.gate import Gate
from nnopt.problem.limits import FEASIBLE_BELOW
from nnopt.problem.probe import open_gate
from nnopt.solvers.descent import descend
from nnopt.solvers.interior import COLD
from nnopt.solvers.local import Local, spread
from nnopt.solvers.loop import Callback, Loop, Metrics, Progress, Steps
from nnopt.solvers.result import Status
from nnopt.solvers.run import Allowance, Batch, Finished, chunk_size, run_chunks
from nnopt.solvers.solve import Solver, solve_batch
from nnopt.solvers.streams import Streams

STREAMS = 64  # instances take different random starts, so that their blind spots differ
NEIGHBORS = 2


class Labels(NamedTuple):
    parameters: Tensor  # (P, n)
    x: Tensor  # (D, n)
    values: Tensor  # (V, n)
    rank: Tensor  # the objective to minimize, where feasible
    evaluations: Tensor
    cut_short: Tensor  # by the budget or the deadline

    @property
    def size(self) -> int:
        return len(self.rank)

    @property
    def feasible(self) -> Tensor:
        return self.rank < FEASIBLE_BELOW

    def where(self, mask: Tensor) -> "Labels":
        return columns(self, mask.nonzero()[:, 0])

    def joined(self, other: "Labels") -> "Labels":
        return Labels(*(torch.cat(pair, -1) for pair in zip(self, other)))


class Labeler:
    """Draws parameter sets and solves them. All of training's calls to the model are counted here."""

    def __init__(
        self, evaluator: Evaluator, domain: Domain, allowance: Allowance, seed: int, callback: Callback | None
    ) -> None:
        self.evaluator, self.domain, self.total, self.callback = evaluator, domain, allowance, callback
        # Of the stage at hand. Its budget is the most that `used` may come to, from where it stood at the start.
        self.allowance, self._used_before = allowance, 0
        self.generator = torch.Generator(evaluator.device).manual_seed(seed)
        self.seed, self.used, self.step = seed, 0, 0
        self.samples: Tensor | None = None  # the user's, which then stand for the whole range
        self._told_to_stop = False

    @property
    def stopped(self) -> bool:
        return self._told_to_stop or self.evaluator.down

    def allow(self, calls: float, seconds: float) -> None:
        """Begins a stage that may take these shares of the whole budget and time."""
        total = self.total
        self._begin(self.used + calls * total.budget, time.perf_counter() + seconds * (total.deadline - total.began))

    def allow_all_but(self, calls: float, seconds: float, least_time: float = 0) -> None:
        """Begins a stage that leaves these shares for later, but has the share `least_time` however late it is."""
        total, span = self.total, self.total.deadline - self.total.began
        soonest = time.perf_counter() + least_time * span if least_time else 0
        self._begin((1 - calls) * total.budget, max(total.began + (1 - seconds) * span, soonest))

    def _begin(self, budget: float, deadline: float) -> None:
        now, self._used_before = time.perf_counter(), self.used
        self.allowance = Allowance(min(budget, self.total.budget), max(deadline, now + 1e-6), now)

    def tell(self, metrics: Metrics) -> None:
        self.step += 1
        if self.callback and not self.stopped:
            self._told_to_stop = bool(
                self.callback(Progress(self.step, torch.tensor(self.used, device="cpu"), metrics))
            )

    def spent(self) -> float:
        """The larger of the shares of this stage's budget and time that are gone."""
        allowance = self.allowance
        elapsed = (time.perf_counter() - allowance.began) / (allowance.deadline - allowance.began)
        calls = (self.used - self._used_before) / max(1, allowance.budget - self._used_before)
        return 1.0 if self.stopped else max(calls, elapsed)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float64, device=self.evaluator.device)

    def pick(self, among: int, count: int) -> Tensor:
        return torch.randint(among, (count,), generator=self.generator, device=self.evaluator.device)

    def draw(self, count: int) -> Tensor:
        """Fresh parameter sets: from the declared ranges, or like the user's samples."""
        space, samples = self.evaluator.parameter_space, self.samples
        if samples is None:
            return space.from_unit(self.uniform(space.size, count))
        one, other, third = (take(samples, self.pick(samples.shape[1], count)) for _ in range(3))
        return self._allowed(one + 0.4 * self.uniform(count) * (other - third))

    def near(self, parameters: Tensor, count: int) -> Tensor:
        centers = take(parameters, self.pick(parameters.shape[1], count))
        return self._allowed(centers + 0.15 * self.uniform(count) * (self.draw(count) - self.draw(count)))

    def _allowed(self, parameters: Tensor) -> Tensor:
        whole = self.evaluator.parameter_space.discrete
        return torch.where(whole, parameters.round(), parameters).clamp(self.domain.low, self.domain.high)

    def _run(
        self,
        parameters: Tensor,
        until: float,
        work: Callable[[Batch, Allowance], Finished],
        start: Tensor | None = None,
    ) -> Labels:
        """Does `work` on as many of the instances as can be paid for before the share `until` is spent."""
        allowance, floor, until = self.allowance, self.least_calls, min(until, 1)
        left = until * (allowance.budget - self._used_before) - (self.used - self._used_before)
        count = int(max(0, min(parameters.shape[1], left / floor)))
        seeds = self.seed * STREAMS + torch.arange(count, device=parameters.device) % STREAMS
        batch = Batch(parameters[:, :count], start if start is None else start[:, :count], seeds, True, final=False)
        deadline = allowance.began + until * (allowance.deadline - allowance.began)
        each = left // count if count and left < math.inf else math.inf
        answer, interrupted = work(batch, Allowance(each, deadline, allowance.began))
        self.used += int(answer.evaluations.sum())
        if interrupted:
            raise KeyboardInterrupt
        size = self.evaluator.space.size
        self.tell({"labels": count})
        return Labels(
            batch.parameters,
            answer.best[2 : 2 + size],
            answer.best[2 + size :],
            answer.best[0],
            answer.evaluations,
            (answer.status >= Status.BUDGET) & (answer.status <= Status.STOPPED),
        )

    @property
    def least_calls(self) -> int:
        simulation = self.evaluator.simulation
        return 3 * self.evaluator.replications if simulation and simulation.random else 1

    def solve(self, parameters: Tensor, until: float, solver: Solver | None = None) -> Labels:
        """From scratch."""
        return self._run(
            parameters,
            until,
            lambda batch, allowance: solve_batch(self.evaluator, solver, batch, True, allowance, None)[0],
        )

    def predict(self, parameters: Tensor, until: float, networks: Networks, refine: bool) -> Labels:
        return self._run(
            parameters,
            until,
            lambda batch, allowance: answer_batch(self.evaluator, networks, batch, refine, allowance)[0],
        )

    def verify(self, parameters: Tensor, x: Tensor, until: float) -> Labels:
        """Evaluates designs that are given."""

        def work(batch: Batch, allowance: Allowance) -> Finished:
            def begin(gate: Gate, part: slice) -> Callable[[Loop], object]:
                open_gate(gate, x[:, part], samples_compete=False)
                return lambda loop: None

            return run_chunks(self.evaluator, batch, allowance, None, lambda: 4096, begin, history=0)

        return self._run(parameters, until, work)

    def warm(self, parameters: Tensor, until: float, networks: Networks, known: Labels) -> Labels:
        """From the predictor so far. Where optima compete, also from solved neighbors and at random."""

        def steps(gate: Gate, query: Query) -> Steps[None]:
            rivals, random = None, Streams(gate.seeds)
            if networks.several_optima:
                distances = torch.cdist(
                    self.domain.scale(gate.parameters).T, self.domain.scale(known.parameters[:, -4096:]).T
                )
                nearest = distances.topk(min(NEIGHBORS, distances.shape[1]), largest=False).indices
                rivals = torch.cat(
                    [
                        known.x[:, -4096:][:, nearest.T],
                        spread(gate.space, 4 if gate.evaluator.simulation else 8, 0, random),
                    ],
                    1,
                ).flatten(1)
            yield from query.finish(torch.zeros_like(gate.feasible), started=False)
            if rivals is None:
                return
            owner = gate.everyone(rivals.shape[1] // gate.size)
            if gate.evaluator.simulation:
                # Calls are dear: go on only from a rival that already beats the refined prediction.
                before = gate.best_rank.clone()
                gate.evaluate(rivals)
                owner = (gate.best_rank < before).nonzero()[:, 0]
                rivals = take(gate.best_x, owner)
            elif gate.evaluator.traits.footprint > 500:
                rivals, owner = rivals[:, gate.size : 4 * gate.size], owner[: 3 * gate.size]
            if len(owner):
                yield from descend(gate, rivals, owner, COLD, rivals=False)

        def work(batch: Batch, allowance: Allowance) -> Finished:
            def begin(gate: Gate, part: slice) -> Callable[[Loop], object]:
                query = Query(gate, networks, gate.parameters, refine=True)
                return lambda loop: loop.run(steps(gate, query))

            size = min(4096, chunk_size(self.evaluator, networks.shortlist, 2))
            return run_chunks(self.evaluator, batch, allowance, None, lambda: size, begin, history=0)

        return self._run(parameters, until, work)

    def in_portions(
        self, parameters: Tensor, until: float, label: Callable[[Tensor], Labels], each: float, portion: int = 0
    ) -> Labels:
        """Labels a growing portion at a time, so that a budget or deadline leaves no half-solved labels.

        `each` is a first guess at the calls that one label takes, and `portion` the first one's size.
        """
        done: Labels | None = None
        first, portion, rate = 0, portion or (8 if self.evaluator.simulation else 64), 0.0
        fewest = min(4, portion // 2)
        limited = self.allowance.budget < math.inf or self.allowance.deadline < math.inf
        while first < parameters.shape[1] and (done is None or self.spent() < until):
            left = max(1e-9, until - self.spent())
            affordable = min(
                left * (self.allowance.budget - self._used_before) / (2 * each),
                left / (1.5 * rate) if rate else math.inf,
            )
            count = int(min(portion if limited else 16384, affordable))
            if done is not None and count < max(fewest, done.size // 16):
                break
            before, began, count = self.used, self.spent(), max(count, 1)
            part = label(parameters[:, first : first + count])
            done, first, portion = (
                part if done is None else done.joined(part),
                first + count,
                min(8 * portion, 16384),
            )
            each = max(1, (self.used - before) / count)
            rate = (self.spent() - began) / count if self.allowance.deadline < math.inf else 0
        return label(parameters) if done is None else done

    def has_several_optima(self, labels: Labels, until: float) -> bool:
        """Whether single descents from random starts end at worse optima than these."""
        space = self.evaluator.space
        if len(space.stepped):
            return True
        start = space.from_unit(self.uniform(space.size, labels.size))

        def work(batch: Batch, allowance: Allowance) -> Finished:
            return solve_batch(self.evaluator, Local(), batch, True, allowance, None)[0]

        single = self._run(labels.parameters, until, work, start)
        worse = single.feasible & (single.rank > labels.rank[: single.size] + 1e-4 * magnitudes(labels)[: single.size])
        return bool(worse.sum() > 0.01 * single.size)


def magnitudes(labels: Labels) -> Tensor:
    """What a gap is measured against: the optimum's size, but not far below the usual one."""
    size = labels.rank.abs().where(labels.feasible, math.nan)
    optima = labels.rank[labels.feasible]
    crosses_zero = len(optima) and bool(optima.min() * optima.max() <= 0)
    return size.clamp(min=size.nanmedian() * (0.5 if crosses_zero else 0.01) + 1e-300).nan_to_num(1.0)


def solvable(labeler: Labeler, labels: Labels) -> Labels:
    """The feasible labels. If the clock or a stop left none, the nearest to it, so that load alone causes no error."""
    if not labels.feasible.any() and labels.cut_short.any() and (labeler.total.deadline < math.inf or labeler.stopped):
        again = labels if labeler.stopped else labeler.solve(labels.parameters[:, :8], 0.8)
        if not again.feasible.any() and (again.cut_short.any() or not again.size):
            return labels._replace(rank=torch.zeros_like(labels.rank))
        labels = again
    if not labels.feasible.any():
        raise ValueError(
            f"there is nothing to learn: no feasible design was found for any of {labels.size} parameter sets. "
            "Check the limits with nnopt.solve, or allow a larger budget"
        )
    return labels.where(labels.feasible)
