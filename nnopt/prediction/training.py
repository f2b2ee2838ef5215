"""`Training`: all that a training method is given, and what such a method is."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from nnopt.engine.found import Found
from nnopt.engine.progress import Metrics
from nnopt.engine.search import Search
from nnopt.model.budget import Allowance, Budget
from nnopt.prediction.labeling import Labeler
from nnopt.prediction.labels import Labels
from nnopt.prediction.proposer import Proposer
from nnopt.prediction.sampling import Sampler
from nnopt.problem.checks import check_count

LABELING_TIME = 0.6  # the share of the time that `examples` may take, so that some is left to learn in
LABEL_CALLS = 100  # a first guess at what one takes


class Training:
    """It labels, counts and keeps the time. The report's share of the work has been set aside already.

    A network's *inputs* are the parameters, scaled so that the trained range is [−1, 1].

    Attributes:
        inputs: how many a network takes.
        size: coordinates of a design in the unit box, as for `Search`.
        device: where every tensor lives.
    """

    def __init__(
        self, labeler: Labeler, sampler: Sampler, given: Labels | None, count: int | None, init: Proposer | None
    ) -> None:
        """`given` are the user's own labels, and `count` is how many samples the user has asked for."""
        self.labeler, self.sampler, self.given, self.init, self._count = labeler, sampler, given, init, count
        self.model, self.budget, self.domain = labeler.model, labeler.budget, sampler.domain
        self.device, self.space = self.model.device, self.model.problem.spaces(self.model.device)[0]
        self.inputs, self.size = len(self.domain.low), self.space.size
        self._last_calls = 0.0
        self.stand_in = 0, math.nan  # the calls and the error of a fit that gave the labels, if one did

    def examples(self, count: int) -> tuple[Tensor, Tensor]:
        """Inputs (n, inputs) and their optima (n, size) in the unit box, in float32, for `count` new instances.

        The user's `samples` and `optima` take their place. Instances that cannot be solved or paid for are left out.
        """
        labels = self.labels(count)
        return self.domain.scale(labels.parameters).T.contiguous(), self.space.to_unit(labels.x).T.float().contiguous()

    def draw(self, count: int) -> Tensor:
        """The inputs (count, inputs) of new instances, at no cost."""
        check_count(count, "the count of instances")
        return self.domain.scale(self.sampler.draw(count)).T.contiguous()

    def evaluate(self, inputs: Tensor, unit: Tensor) -> Found:
        """Designs (n, K, size) for the instances with these inputs (n, inputs), as `Search.evaluate` does."""
        if not isinstance(inputs, Tensor) or inputs.ndim != 2 or inputs.shape[1] != self.inputs or not len(inputs):
            raise ValueError(f"inputs must be a tensor of shape (n, {self.inputs}), got {inputs!r:.80}")
        count, (left, deadline) = len(inputs), self.budget.until(1)
        each = Allowance(left if math.isinf(left) else max(0, left // count), deadline)
        budget = Budget(each, count, self.device, self.model.calls.replications)
        parameters = self.sampler.allowed(self.domain.unscale(inputs.detach().T))
        search = Search(self.model, parameters, torch.full_like(budget.evaluations, self.labeler.seed), budget)
        try:
            return search.found(search.points(unit))
        finally:
            self._last_calls = int(budget.evaluations.sum()) if budget.refused is None else math.inf
            self.budget.charge_each(int(budget.evaluations.sum()))

    def steps(self, count: int) -> Iterator[int]:
        """range(count), until the callback or the clock ends it, or the last `evaluate` could not be paid for again."""
        for step in range(count):
            if self.labeler.stopped or self.budget.late or self.budget.until(1).calls < self._last_calls:
                return
            self.labeler.reporter.show(step / count)
            yield step

    @property
    def progress(self) -> float:
        """The share of the method's budget or time that is gone, from 0 to 1, for schedules."""
        return min(1.0, self.labeler.spent())

    def log(self, metrics: Metrics) -> None:
        """Tells the callback, and so TensorBoard."""
        self.labeler.reporter.tell(metrics)

    def note_stand_in(self, calls: int, error: float) -> None:
        self.stand_in = calls, error

    def labels(self, count: int) -> Labels:
        """`examples`, as parameters and codes."""
        check_count(count, "the count of examples")
        labeler, samples = self.labeler, self.sampler.samples
        if self.given is not None:
            return labeler.solvable(self.given)
        parameters = self.sampler.draw(self._count or count) if samples is None else samples
        until = LABELING_TIME if self.budget.timed else 1
        solved = labeler.in_portions(parameters, until, lambda part: labeler.solve(part, until), LABEL_CALLS)
        return labeler.solvable(solved)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Ctrl-C ends only the block, so that what the method returns after it is kept."""
        try:
            yield
        except KeyboardInterrupt:
            self.labeler.reporter.interrupt()


class Method(Protocol):
    """Any object with `fit`. It may also have `prepared(init, samples)`, which gives the method to run in its place."""

    def fit(self, training: Training) -> nn.Module | Proposer:
        """A module maps inputs (n, inputs) to one or more designs in the unit box, (n, heads × size)."""


def prepared(method: Any, init: Proposer | None, samples: int | None) -> Method:
    """Refuses, before any work, a method that cannot continue `init` or draw this many `samples`."""
    if isinstance(method, type):
        raise TypeError(f"method must be an object, got the class {method.__name__}; add the parentheses")
    if not callable(getattr(method, "fit", None)):
        raise TypeError(
            f"method must be MultiHead(), CenterBoundary(), None or an object with a `fit` method, got {method!r:.80}"
        )
    if hasattr(method, "prepared"):
        return method.prepared(init, samples)  # type: ignore[no-any-return]
    if init is not None:
        raise ValueError(f"{type(method).__name__} cannot continue from init")
    return method  # type: ignore[no-any-return]
