"""`Fit`: a model of the objective and of each residual, about one design, from the calls that lie nearest to it.

An output that keeps its sign is fitted both as it is and by its logarithm, and the likelier fit is kept. Either way a
limit is met where its function is 0 or less. Where calls have failed, one more limit keeps a search away from them.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.problem.batches import finite, median
from nnopt.problem.limits import Limits
from nnopt.problem.ranking import Evaluation
from nnopt.solvers.surrogate.process import Process, first_settings, fitted

FIRST_STEPS, STEPS, MANY_OUTPUTS = 6, 2, 8  # of the settings, at a function's first fit and later; one step for many
RESOLUTION = 1e-12  # of a value, as the least variation that it is taken to have
TOLERATED = 0.35  # the chance of failing


class Calls(NamedTuple):
    """n designs and what the model made of them."""

    x: Tensor  # (D, n)
    places: Tensor  # (n, F), their features
    functions: Tensor  # (1 + M, n): the objective and the residuals, or NaN for a call that failed
    ends: Tensor  # (M, n)

    @staticmethod
    def of(x: Tensor, places: Tensor, found: Evaluation, limits: Limits) -> Calls:
        functions = found.functions.where(found.objective.isfinite(), math.nan)
        ends = (limits.ends(found.values) * limits.signs).expand_as(found.residuals)
        return Calls(x.cpu(), places, functions.cpu(), ends.cpu())

    def among(self, at: Tensor) -> Calls:
        return Calls(self.x[:, at], self.places[at], self.functions[:, at], self.ends[:, at])

    def joined(self, other: Calls) -> Calls:
        return Calls(*(torch.cat(pair, 0 if place == 1 else 1) for place, pair in enumerate(zip(self, other))))


class Fit(NamedTuple):
    """Its functions are in units of their own variation, and a point is z = (place − center) · metric / scale."""

    process: Process  # of K functions: the objective, the M residuals, and perhaps failure
    center: Tensor  # (F,)
    metric: Tensor  # (F, F), symmetric
    scale: float
    offsets: Tensor  # (K, 1): a function is its process plus this
    units: Tensor  # (K,)
    logarithmic: Tensor  # (K,)
    origin: float  # of the objective, in its units

    def at(self, places: Tensor) -> Tensor:
        return (places - self.center) @ self.metric / self.scale

    def moments(self, places: Tensor) -> tuple[Tensor, Tensor]:
        mean, deviation = self.process.moments(self.at(places))
        return mean + self.offsets, deviation

    def functions_of(self, calls: Calls) -> Tensor:
        """(1 + M, n): what other calls gave, on this fit's scales."""
        count = len(calls.functions)
        functions = torch.where(self.logarithmic[:count, None], _logarithms(calls)[0], calls.functions)
        functions = functions / self.units[:count, None]
        functions[0] -= self.origin
        return functions

    @property
    def smoothed(self) -> Tensor:
        return self.process.smoothed + self.offsets


class Fitter:
    """It keeps each function's settings from one fit to the next."""

    def __init__(self, functions: int, rates: Tensor) -> None:
        self._rates, self._count = rates, functions
        self._settings = first_settings(2 * functions + 1, len(rates))
        self._new = torch.ones(len(self._settings), dtype=torch.bool, device="cpu")

    def __call__(self, calls: Calls, center: Tensor, metric: Tensor, scale: float, steps: int | None = None) -> Fit:
        """The calls are in order of their distance from the center."""
        failed, count = calls.functions[0].isnan(), self._count
        logarithms, slopes = _logarithms(calls)
        values = torch.cat([calls.functions, logarithms, (failed.double() - TOLERATED)[None]])
        usable = (logarithms.isfinite() | ~calls.functions.isfinite()).all(1)
        rows = torch.cat([torch.ones_like(usable), usable, failed.any()[None]]).nonzero()[:, 0]
        values = values[rows].where(values[rows].isfinite(), math.nan)
        origin = finite(values.gather(1, values.isfinite().byte().argmax(1, keepdim=True)))
        spread = (values - origin).abs()
        near = spread[:, : 2 * len(center) + 2]
        units = median(near.where(near > 0, math.nan), 1).nan_to_num(nan=0.0)
        units = units.maximum(1e-4 * finite(spread).mean(1)).maximum(RESOLUTION * origin[:, 0].abs()).clamp(min=1e-150)
        if steps is None:
            steps = FIRST_STEPS if self._new[rows].any() else 1 if len(rows) > MANY_OUTPUTS else STEPS
        y, z = (values - origin) / units[:, None], (calls.places - center) @ metric / scale
        process = fitted(z, self._rates * scale, y, self._settings[rows], steps)
        self._settings[rows], self._new[rows] = process.settings, False

        # Likelihoods compare only in the outputs' own units.
        evidence = y.new_full((2 * count + 1,), -math.inf)
        evidence[rows] = process.evidence - y.isfinite().sum(1) * units.log()
        logarithmic = evidence[count:-1] + slopes > evidence[:count]
        chosen = torch.arange(count, device="cpu") + count * logarithmic
        kept = torch.searchsorted(rows, torch.cat([chosen, rows[rows == 2 * count]]))
        offsets, logarithmic = (origin / units[:, None])[kept], (rows[kept] >= count) & (rows[kept] < 2 * count)
        level, offsets[0] = float(offsets[0]), 0
        return Fit(process.only(kept), center, metric, scale, offsets, units[kept], logarithmic, level)


def _logarithms(calls: Calls) -> tuple[Tensor, Tensor]:
    """Each function by its logarithm, (1 + M, n), and the sum of the logarithms of that change's slopes.

    A limit's is that of the ratio of its value to its end. At an end of 0, the residual is taken for a ratio less 1.
    """
    objective, residuals = calls.functions[0], calls.functions[1:]
    sign = finite(objective).sum().sign()
    side = torch.where(finite(residuals).amin(1, keepdim=True) > -1, 1.0, -1.0)
    ends = torch.where(calls.ends == 0, side, calls.ends)
    logs = torch.cat([(sign * objective).log()[None], (residuals / ends).log1p()])
    slopes = -finite(logs + torch.cat([0 * objective[None], ends.abs().log()])).sum(1)
    return logs * torch.cat([sign.expand(1, len(objective)), ends.sign()]), slopes
