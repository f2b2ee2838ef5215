"""`Model`: all that the rest of the library knows of the user's function.

A method never asks what kind of model it has. It asks for the fact that it needs: whether there are exact
derivatives, whether calls are costly, whether they are noisy.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from nnopt.model.budget import Budget
from nnopt.model.compiled.copy import Copy, Posed
from nnopt.problem.checks import Array
from nnopt.problem.definition import Problem
from nnopt.problem.limits import Limits
from nnopt.problem.space import Space

# A noisy model's search stays this many standard errors inside its limits, to pass the final check.
NOISE_MARGIN = 3.5


class Calls(NamedTuple):
    """What is known of a model's calls before any is made."""

    costly: bool = False  # one is worth more than any arithmetic that could save it
    noisy: bool = False  # values depend on a seed, so that an answer must be measured again on fresh ones
    replications: int = 1  # that are averaged for each design
    interruptible: bool = False  # a deadline or an outage may end a batch of them part-way
    width: int = 1  # how many can be made at once


@dataclass(frozen=True)
class Facts:
    """What probing has found out."""

    limits: Limits  # the outputs' shapes and typical sizes
    derivatives: int = 0  # the order up to which they are exact: 0, 1 or 2
    footprint: int = 1  # tensor elements that the model produces for one design, a measure of its memory and time
    separable: bool = False  # its Hessians are diagonal
    slopes: Tensor | None = None  # (linear limits, F), the constant part of the Jacobian
    guarded: bool = False  # it needs its constants cast or moved, or its linear algebra made forgiving
    may_cut: bool = False  # it may cut its gradient, and the budget left no calls to check
    smooth: bool = False  # it is known to have no kink or step
    rough: bool = False  # its values are rounded or vary a little, so that differences say nothing of its slopes
    varies: bool = False  # it was seen to give one design two values, although it has no seed
    hopeless: bool = False  # it gave nothing but NaN

    def with_linear(self, jacobian: Tensor) -> Tensor:
        """A Jacobian (K, F, n) from `Model.expand`, with the constant rows of the linear limits below it."""
        if self.slopes is None:
            return jacobian
        return torch.cat([jacobian, self.slopes[..., None].expand(-1, -1, jacobian.shape[2])])


# A noisy model uses one set of seeds for the whole "search", and another to "verify". To "repeat" is to search anew.
Purpose = Literal["search", "verify", "repeat"]


class Request(NamedTuple):
    """n designs to evaluate for N instances, which have been granted the calls."""

    x: Tensor  # (D, n)
    parameters: Tensor  # (P, n)
    owner: Tensor | None  # (n,), each design's instance; or None for whole copies of the batch, end to end
    seeds: Tensor  # (N,)
    budget: Budget  # which the model charges
    purpose: Purpose = "search"
    replications: int | None = None  # if not the usual number

    @property
    def owner_of_first(self) -> Tensor:
        return self.budget.everyone()[:1] if self.owner is None else self.owner[:1]


class Reading(NamedTuple):
    values: Tensor  # (V, n), as `Limits` stacks them
    errors: Tensor | None = None  # (V, n), the standard errors of means over replications
    terms: Tensor | None = None  # (M, n), for a verdict on limits near zero

    @property
    def margins(self) -> Tensor | None:
        """What a search keeps between each value and its inequalities."""
        return None if self.errors is None else NOISE_MARGIN * self.errors


class Health(NamedTuple):
    """How the calls have gone so far. See `Result` for each field."""

    failures: int = 0
    first_failure: str | None = None
    outage: str | None = None
    replays: int = 0


class Route(NamedTuple):
    """How the search has reached the model. See `Result` for each field."""

    path: str = "calls"
    obstacle: str | None = None


class Compiled(NamedTuple):
    """Some designs, as a compiled copy of the model takes them."""

    copy: Copy
    posed: Posed
    elements: Array  # (E, n)


class Model(Protocol):
    """It lives for one call to `solve`, `evaluate`, `train` or `predict`."""

    problem: Problem
    device: torch.device
    space: Space  # of the variables
    calls: Calls
    facts: Facts

    @property
    def health(self) -> Health: ...

    @property
    def route(self) -> Route: ...

    @property
    def needs_autograd(self) -> bool:
        """Whether `expand` may use it. Small operations are a fifth faster in inference mode."""

    @property
    def may_need_autograd(self) -> bool:
        """The same, or whether that is not known yet."""

    @property
    def program_limits(self) -> int:
        """How many limits its program has: the problem's own, and then any that stand for kinks."""

    def evaluate(self, request: Request, terms: bool = False) -> Reading:
        """With `terms` too, if they are asked for and come with the same call."""

    def expand(self, request: Request, weights: Tensor | None) -> list[Tensor]:
        """The values, and the exact Jacobian (K, F, n) of the objective and the nonlinear residuals.

        Given `weights` (K, n), also the Hessian of their weighted sum. `facts.derivatives` says what may be asked.
        """

    def terms(self, x: Tensor, parameters: Tensor, residuals: Tensor) -> Tensor | None:
        """Of designs that it has evaluated, if they take no further call. They then do not come with `evaluate`."""

    def prepare(self, request: Request) -> None:
        """Comes before derivatives are asked for at these designs, since finding a compiled copy may take a call."""

    def compiled(self, x: Tensor, parameters: Tensor, held: bool = False) -> Compiled | None:
        """If the model has a copy. Whoever runs it pays for its rows, and has the model confirm what they keep.

        If they are `held`, its program keeps the designs in the smooth pieces that they lie in.
        """

    @property
    def earlier_count(self) -> int:
        """It changes when `earlier` does."""

    def earlier(self, others: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        """Designs, parameters and values that no search of this run has asked for, if calls are costly.

        A parameter that the model does not take comes from `others` (P, 1 or n).
        """

    def snapshot(self, if_faster: bool = False) -> Model | None:
        """The model as its compiled copy has it, if that gives every output. It never calls the user's function.

        On a batch it is not faster than a model that spends its time in products of matrices.
        """

    def distrust(self) -> None:
        """Ends the use of a copy that has disagreed with the model. The next run makes a new one."""

    def vouch(self, request: Request) -> None:
        """Raises unless the user's function itself stands behind the values that were given for these designs."""
