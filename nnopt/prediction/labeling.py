"""Making labels through the driver, within one stage of a training's budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nnopt.engine.batch import Batch
from nnopt.engine.driver import Job, drive
from nnopt.engine.noise import LEAST_DESIGNS
from nnopt.engine.starting import evaluate_start
from nnopt.engine.status import Status
from nnopt.model.budget import Allowance, Budget
from nnopt.model.interface import Model, Request
from nnopt.prediction.labels import Labels
from nnopt.prediction.online import answering
from nnopt.prediction.proposer import Proposer
from nnopt.prediction.reporter import Reporter
from nnopt.problem.batches import with_rows
from nnopt.problem.ranking import Evaluation
from nnopt.solvers.defaults import default_solver
from nnopt.solvers.protocol import Solver
from nnopt.solvers.solve import solving

STREAMS = 64  # instances take different random starts, so that their blind spots differ
# Portions begin small, since a label's cost is not known yet, and grow by this factor.
FIRST_PORTION, FIRST_COSTLY_PORTION, GROWTH, LARGEST_PORTION = 64, 8, 8, 16384
# A portion is sized as if each label took this many times the calls, and the time, that the last ones did.
CALLS_MARGIN, TIME_MARGIN = 3, 1.5
# A last portion is not worth its overhead below this many labels, or this share of those made.
FEWEST, LEAST_SHARE = 4, 1 / 16
# If the clock left no feasible label, this many are tried again with up to this share of the stage.
RETRIED, RETRY_SHARE = 8, 0.8


@dataclass(frozen=True)
class Labeler:
    """`until` is the share of the stage by which a piece of work is to end."""

    model: Model
    budget: Budget  # the stage at hand, with one account
    seed: int
    reporter: Reporter

    def within(self, stage: Budget) -> Labeler:
        return replace(self, budget=stage)

    @property
    def stopped(self) -> bool:
        return self.reporter.stopped or self.model.health.outage is not None

    def spent(self) -> float:
        return 1.0 if self.stopped else self.budget.spent()

    def judge(self, x: Tensor, parameters: Tensor) -> Evaluation:
        """One plain call, which autograd may follow. It is for a model with derivatives, and a budget that has room."""
        request = Request(x, parameters, None, self.budget.evaluations.new_zeros(1), self.budget)
        return self.model.facts.limits.judge(
            (self.model.snapshot(if_faster=True) or self.model).evaluate(request).values
        )

    @torch.no_grad()
    def run(
        self, parameters: Tensor, until: float, job: Callable[[int, float], Job], start: Tensor | None = None
    ) -> Labels:
        """On as many of the instances as can be paid for. `job` is told how many that is, and the calls for each."""
        left, calls = self.budget.until(min(until, 1)), self.model.calls
        least = LEAST_DESIGNS * calls.replications if calls.noisy else 1
        count = int(max(0, min(parameters.shape[1], left.calls / least)))
        each = left.calls // count if count and left.calls < math.inf else math.inf
        seeds = self.seed * STREAMS + torch.arange(count, device=parameters.device) % STREAMS
        batch = Batch(parameters[:, :count], None if start is None else start[:, :count], seeds)
        answers = drive(self.model, batch, Allowance(each, left.deadline), job(count, each)._replace(final=False))
        self.budget.charge_each(int(answers.evaluations.sum()))
        if answers.interrupted:
            raise KeyboardInterrupt
        self.reporter.tell({"labels": count})
        best, status = answers.best, answers.status
        cut_short = (status == Status.BUDGET) | (status == Status.DEADLINE) | (status == Status.STOPPED)
        return Labels(
            batch.parameters,
            x=best.x,
            values=best.values,
            multipliers=with_rows(answers.multipliers, self.model.program_limits),
            objective=best.objective,
            feasible=best.feasible,
            key=best.key,
            evaluations=answers.evaluations,
            cut_short=cut_short,
        )

    def solve(
        self, parameters: Tensor, until: float, solver: Solver | None = None, start: Tensor | None = None
    ) -> Labels:
        def job(count: int, calls: float) -> Job:
            return solving(self.model, solver or default_solver(self.model, count), True, calls)

        return self.run(parameters, until, job, start)

    def predict(self, parameters: Tensor, until: float, proposer: Proposer, refine: bool) -> Labels:
        return self.run(parameters, until, lambda count, calls: answering(self.model, proposer, refine, started=False))

    def verify(self, parameters: Tensor, x: Tensor, until: float, afresh: bool = True) -> Labels:
        """Evaluates designs that are given."""
        return self.run(parameters, until, lambda count, calls: Job(evaluate_start, afresh=afresh), x)

    def in_portions(
        self, parameters: Tensor, until: float, label: Callable[[Tensor], Labels], each: float, portion: int = 0
    ) -> Labels:
        """Labels a growing portion at a time, so that a budget or deadline leaves no half-solved labels.

        `each` is a first guess at the calls that one label takes, and `portion` the first one's size.
        """
        budget, first, rate = self.budget, 0, 0.0
        done: Labels | None = None
        portion = portion or (FIRST_COSTLY_PORTION if self.model.calls.costly else FIRST_PORTION)
        fewest, limited = min(FEWEST, portion // 2), budget.calls < math.inf or budget.timed
        while first < parameters.shape[1] and (done is None or self.spent() < until):
            left = max(1e-9, until - self.spent())
            by_time = left / (TIME_MARGIN * rate) if rate else math.inf
            count = int(
                min(portion if limited else LARGEST_PORTION, left * budget.size / (CALLS_MARGIN * each), by_time)
            )
            if done is not None and count < max(fewest, int(LEAST_SHARE * done.size)):
                break
            used, began, count = budget.used, self.spent(), max(count, 1)
            part = label(parameters[:, first : first + count])
            done = part if done is None else done.joined(part)
            first, portion = first + count, min(GROWTH * portion, LARGEST_PORTION)
            each = max(1, (budget.used - used) / count)
            rate = (self.spent() - began) / count if budget.timed else 0
        return label(parameters) if done is None else done

    def solvable(self, labels: Labels) -> Labels:
        """The feasible labels. If the clock or a stop left none, the nearest to it, lest load alone cause an error."""
        if not labels.feasible.any() and labels.cut_short.any() and (self.budget.timed or self.stopped):
            again = labels if self.stopped else self.solve(labels.parameters[:, :RETRIED], RETRY_SHARE)
            if not again.feasible.any() and (again.cut_short.any() or not again.size):
                unknown = torch.zeros_like(labels.objective)
                return labels._replace(objective=unknown, feasible=torch.ones_like(labels.feasible))
            labels = again
        if not labels.feasible.any():
            raise ValueError(
                f"there is nothing to learn: no feasible design was found for any of {labels.size} parameter sets. "
                "Check the limits with nnopt.solve, or allow a larger budget"
            )
        return labels.where(labels.feasible)
