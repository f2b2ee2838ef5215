"""`Found`: evaluated designs as a solver's author sees them, with the instance axis first."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from nnopt.problem.limits import Limits
from nnopt.problem.ranking import Evaluation


def by_instance(columns: Tensor, instances: int) -> Tensor:
    """(…, K·N), for K copies of a batch of N, as a view (N, K, …)."""
    copies = torch.unflatten(columns, -1, (-1, instances))
    return copies.T if copies.ndim == 2 else copies.movedim((-1, -2), (0, 1))


@dataclass(frozen=True)
class Found:
    """K designs for each instance. Unless stated, each field is (instances, K).

    A design that the model could not evaluate, or that the budget refused, is not feasible and has the highest key.
    """

    unit: Tensor  # (instances, K, size): the points that were evaluated, which lie in the unit box
    _evaluation: Evaluation
    _limits: Limits
    _slopes: Tensor | None = None  # (instances, K, 1 + limits, size)

    @cached_property
    def key(self) -> Tensor:
        """A lower key is a better design: feasible before infeasible, then by the objective, else by the violation."""
        return self._by_instance(self._evaluation.key)

    @property
    def feasible(self) -> Tensor:
        return self._by_instance(self._evaluation.feasible)

    @property
    def violation(self) -> Tensor:
        """The worst excess over a limit, as a share of that limit."""
        return self._by_instance(self._evaluation.violation)

    @property
    def objective(self) -> Tensor:
        """In the user's own sign."""
        return self.loss * self._limits.problem.sign

    @property
    def loss(self) -> Tensor:
        """The objective, signed so that less is better."""
        return self._by_instance(self._evaluation.objective)

    @property
    def residuals(self) -> Tensor:
        """(instances, K, limits): each side of each limit in its output's units, met if ≤ 0, or = 0 for an equality."""
        return self._by_instance(self._evaluation.residuals)

    @property
    def gradient(self) -> Tensor:
        """(instances, K, size): of `loss`, by the unit box's coordinates."""
        return self._known_slopes()[:, :, 0]

    @property
    def jacobian(self) -> Tensor:
        """(instances, K, limits, size): of `residuals`."""
        return self._known_slopes()[:, :, 1:]

    def _known_slopes(self) -> Tensor:
        if self._slopes is None:
            raise ValueError("these designs have no derivatives: use search.derivatives, not search.evaluate")
        return self._slopes

    def _by_instance(self, columns: Tensor) -> Tensor:
        return by_instance(columns, self.unit.shape[0])
