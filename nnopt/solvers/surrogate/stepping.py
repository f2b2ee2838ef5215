"""The optimum of a fit within a trust region, by the interior-point method."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnopt.engine.programs import stacked
from nnopt.nlp.batch import COLD, Outcome, Programs, minimize
from nnopt.nlp.structure import dense
from nnopt.problem.checks import Array
from nnopt.solvers.surrogate.fit import Fit
from nnopt.solvers.surrogate.process import Mean

MOST_ITERATIONS = 40
TOLERANCE = 1e-7  # in each function's own variation


class Region(NamedTuple):
    """For m searches. Only the F real coordinates move, within the unit box."""

    places: Tensor  # (m, all features): where each begins, which is the middle of its region
    real: int
    radius: float
    equality: Tensor  # (K − 1,)
    sizes: Tensor | None = None  # (m,): each region's own multiple of the radius


class Steps(NamedTuple):
    places: Tensor  # (m, all features)
    functions: Tensor  # (K, m), as they were searched
    multipliers: Tensor  # (K − 1, m)
    met: Tensor  # (m,): whether the fitted limits are


def search_fit(fit: Fit, region: Region, margins: Tensor | None = None, tilts: Tensor | None = None) -> Steps:
    """`margins` (K, 1) are added to the functions, and `tilts` (K, m, F) to their slopes across the radius."""
    (places, real, radius, equality, sizes), mean, count = region, Mean(fit.process), len(region.places)
    sizes = places.new_ones(count) if sizes is None else sizes
    ball = fit.metric[:real, :real] @ fit.metric[:real, :real]
    reach = 1.01 * sizes[:, None] * torch.linalg.inv(ball).diagonal().sqrt()
    low, high = (-places[:, :real] / radius).maximum(-reach), ((1 - places[:, :real]) / radius).minimum(reach)
    span, start, stretch = high - low, fit.at(places), fit.metric[:real] * (radius / fit.scale)
    offsets, ones = fit.offsets if margins is None else fit.offsets + margins, places.new_ones(len(equality) + 1, 1)

    def functions(step: Tensor, at: Tensor, shares: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        z = start[at] + step @ stretch
        values, gradients, hessians = mean(z, shares)
        values, gradients = values + offsets, gradients @ stretch.T
        if tilts is not None:
            values, gradients = values + (tilts[:, at] * step).sum(2), gradients + tilts[:, at]
        return values, gradients, None if hessians is None else stretch @ hessians @ stretch.T

    def feed(point: Array, programs: Array, weights: Array) -> Array:
        """The region's ball is the last limit."""
        at, shares = torch.from_numpy(programs), torch.from_numpy(weights)
        step = low[at] + span[at] * torch.from_numpy(point).T
        values, gradients, hessians = functions(step, at, shares[:-1])
        assert hessians is not None
        tight = sizes[at] ** -2
        hessians, outward = hessians + 2 * (shares[-1] * tight)[:, None, None] * ball, tight[:, None] * step @ ball
        residuals = torch.cat([values[1:], (step * outward).sum(1)[None] - 1])
        jacobian = (torch.cat([gradients, 2 * outward[None]]) * span[at]).mT
        return stacked(
            values[0], residuals, ones, jacobian, (hessians * span[at, None] * span[at, :, None]).permute(1, 2, 0)
        )

    box, limits = np.ones(real), len(equality) + 1
    structure = dense(0 * box, box, box, np.append(equality, False), np.ones(limits), diagonal=False)
    solved = Outcome((-low / span).T.numpy().copy(), np.zeros((limits, count)))
    for iteration, _ in enumerate(minimize(Programs(structure, TOLERANCE, 1.0, feed=feed), solved, COLD)):
        if iteration == MOST_ITERATIONS:
            break
    unit = torch.from_numpy(solved.best).T
    step = low + span * unit
    moved = places[:, :real] + radius * step
    # Exactly on the box's own bounds.
    moved = moved.masked_fill((unit == 0) & (low > -reach), 0).masked_fill((unit == 1) & (high < reach), 1)
    values = functions(step, torch.arange(count, device="cpu"), None)[0]
    multipliers = torch.from_numpy(solved.multipliers[:-1] * solved.converged)
    return Steps(torch.cat([moved, places[:, real:]], 1), values, multipliers, torch.from_numpy(solved.violation == 0))
