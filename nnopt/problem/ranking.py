"""The one rule that ranks designs: feasible before infeasible, then the objective, else the least violation.

A design's place under that rule is one number, its *key*, so that comparing or sorting a batch is one operation:

    key = objective            if it is feasible,
          violation × 1e230    if it is not,
          infinity             if the model could not evaluate it.

Other files only compare keys. Whatever else they need to know of one, they ask here.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

UNDEFINED = math.inf  # the key that every other one beats
WORST_VIOLATION = 1e70  # which still leaves a key finite
LEAST_TOLERANCE = 1e-24  # so that the least violation still ranks below every objective
_PER_VIOLATION, _FEASIBLE_BELOW = 1e230, 1e200
# A design that uses some of the tolerance must gain more than this many times what it uses.
TOLERANCE_PRICE = 100.0
# Descents to one optimum end within this share of its objective, or for an objective of 0, of its spread.
SAME_OPTIMUM, SAME_ZERO = 1e-6, 1e-10
ROUNDING = 1e-12  # of a key
NO_HEADWAY = 1e-3  # of the way to the best key


class Evaluation(NamedTuple):
    """As a search sees designs. The box lends a limit near zero its scale, so `verdict` has the last word."""

    values: Tensor  # (V, n)
    objective: Tensor  # (n,), signed so that less is better
    residuals: Tensor  # (M, n), in the outputs' own units
    scale: Tensor  # (M, n), what each residual is measured against
    violation: Tensor  # (n,)
    key: Tensor  # (n,)

    @property
    def feasible(self) -> Tensor:
        return is_feasible(self.key)

    @property
    def defined(self) -> Tensor:
        return is_defined(self.key)

    @property
    def functions(self) -> Tensor:
        """The objective above the residuals, (1 + M, n)."""
        return torch.cat([self.objective[None], self.residuals])


def key_of(objective: Tensor, violation: Tensor | None = None, tolerance: float = 0.0) -> Tensor:
    """Without a violation, the key of feasible designs."""
    # Beyond 1e80 an objective counts by its square root, so that no finite one is taken for a violation.
    key = objective.fmin(objective.sqrt() * 1e40)
    if violation is not None:
        # The vanishing multiple carries an objective that is NaN or infinite into an infeasible design's key too.
        key = torch.where(violation > tolerance, torch.add(violation * _PER_VIOLATION, key, alpha=1e-300), key)
    return key.nan_to_num(nan=UNDEFINED, posinf=UNDEFINED, neginf=UNDEFINED)


def charged(objective: Tensor, excess: Tensor) -> Tensor:
    """The objective of designs that exceed their limits by this share, plus the price of that."""
    return torch.addcmul(objective, objective.abs(), excess.clamp(max=1e3), value=TOLERANCE_PRICE)


def is_feasible(key: Tensor) -> Tensor:
    return key < _FEASIBLE_BELOW


def is_defined(key: Tensor) -> Tensor:
    return key < UNDEFINED


def alike(key: Tensor, other: Tensor, spread: float) -> Tensor:
    """Whether two keys differ by no more than those of one optimum can. The objective varies by `spread`."""
    return (key - other).abs() <= SAME_OPTIMUM * key.abs().minimum(other.abs()) + SAME_ZERO * min(spread, 1.0)


def alike_broken(key: Tensor, other: Tensor, share: float) -> Tensor:
    """Whether two designs are both infeasible, with violations within this share of the lesser."""
    least = key.minimum(other)
    return ~is_feasible(least) & ((key - other).abs() <= share * least)


def leeway(amount: Tensor) -> Tensor:
    """An amount of the objective as one to add to a key. No leeway lets an infeasible design pass a feasible one."""
    return amount.clamp(max=_FEASIBLE_BELOW)


def uphill(before: Tensor, after: Tensor) -> Tensor:
    """How much worse the objective is `after`; NaN unless it is worse, and the design feasible."""
    rise = after - before
    return rise.where((rise > ROUNDING * after.abs()) & is_feasible(after), math.nan)


def outclassed(key: Tensor, typical: Tensor, best: Tensor) -> Tensor:
    """Whether a population's best `key` is too near its `typical` one to be going anywhere, or to catch the `best`."""
    return typical - key <= NO_HEADWAY * (key - best) + ROUNDING * key.abs()
