"""`Merit`: the exact penalty f + Σ ν max(0, g) on a fit's functions, with ν from the last step's multipliers."""

import torch
from torch import Tensor

from nnopt.solvers.surrogate.fit import Fit

MARGIN = 2.0  # of ν over the multipliers
LEAST, MOST, UNPRICED = 0.1, 1e8, 1e3  # ν, between functions of unit variation; and before any step has met the limits


class Merit:
    def __init__(self, equality: Tensor) -> None:
        self._equality = equality
        self._prices: Tensor | None = None  # in the functions' own units, which outlast a fit

    def equalities(self, fit: Fit) -> Tensor:
        return torch.nn.functional.pad(self._equality, (0, len(fit.units) - 1 - len(self._equality)))

    def excess(self, fit: Fit, functions: Tensor) -> Tensor:
        return torch.where(self.equalities(fit)[:, None], functions[1:].abs(), functions[1:].relu())

    def multipliers(self, fit: Fit) -> Tensor | None:
        if self._prices is None or len(self._prices) != len(fit.units) - 1:
            return None
        return self._prices * fit.units[1:] / fit.units[0]

    def __call__(self, fit: Fit, functions: Tensor) -> Tensor:
        """(m,), from (K, m)."""
        excess, multipliers = self.excess(fit, functions), self.multipliers(fit)
        if multipliers is None:
            return functions[0] + UNPRICED * excess.sum(0)
        return functions[0] + (MARGIN * multipliers).clamp(LEAST, MOST) @ excess

    def reprice(self, fit: Fit, multipliers: Tensor | None) -> None:
        """A price falls only by half at a time, as Powell's do."""
        if multipliers is None:
            self._prices = None
            return
        needed, before = multipliers.abs(), self.multipliers(fit)
        needed = needed if before is None else needed.maximum((needed + before) / 2)
        self._prices = needed * fit.units[0] / fit.units[1:]
