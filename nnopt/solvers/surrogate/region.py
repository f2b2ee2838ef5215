"""`TrustRegion`: the ellipsoid |d · metric| ≤ radius, and when it has nothing left to give.

The radius follows the ratio of a step's gain to its promise (Nocedal and Wright, Numerical Optimization, chapter 4),
but hardly shrinks for a miss that noise explains. Where no limit binds, the metric drifts towards one in which the
objective curves alike in all directions, as an evolution strategy's does.
"""

import math

import torch
from torch import Tensor

from nnopt.solvers.surrogate.fit import Fit
from nnopt.solvers.surrogate.process import Mean

POOR, GOOD = 0.1, 0.6  # ratios
GROWTH, SHRINKING, NOISY_SHRINKING, FASTEST_SHRINKING = 2.0, 0.7, 0.95, 0.3
LEAST_RADIUS, WIDEST = 1e-7, 0.5  # the second for each root of the number of coordinates
PATIENCE = 4  # idle steps, and one more for each coordinate
QUIET = 0.02  # of the noise: a gain that is none
# Ripples and kinks pass for noise from afar. So an idle region shrinks by the first share, for as long as its noise
# falls by the second.
DIVE, FADING = 0.5, 0.7
# The metric takes on this share of the curvatures' logarithms, over the number of coordinates, in each step. Curvature
# below this many times the fit's doubt counts as that much.
LEARNING, DOUBT, STRONGEST, LONGEST = 0.6, 5.0, 3.0, 7.0


class TrustRegion:
    def __init__(self, size: int, real: int, radius: float) -> None:
        self.radius, self.metric = radius, torch.eye(size, dtype=torch.float64, device="cpu")
        self.failures = 0  # calls since the last good step
        self._size, self._real, self._idle, self._noise = size, real, 0, math.inf

    @property
    def spent(self) -> bool:
        return self.radius < LEAST_RADIUS or self._idle > PATIENCE + self._size

    def axes(self) -> Tensor:
        """(real, size): steps to its edge."""
        return self.radius * torch.linalg.inv(self.metric)[: self._real]  # type: ignore[no-any-return]

    def review(
        self, gained: float, promised: float, length: float, noise: float, negligible: float, calls: int
    ) -> None:
        """After a round of this many `calls`, of which the main step had this `length`."""
        if gained > POOR * promised:
            wanted = min(GROWTH * length, WIDEST * math.sqrt(self._size)) if gained > GOOD * promised else length
            self.radius, self.failures = max(SHRINKING ** math.sqrt(calls) * self.radius, wanted), 0
        elif abs(gained - promised) < 2 * noise:
            self.radius, self.failures = NOISY_SHRINKING**calls * self.radius, self.failures + 1
        else:
            shrunk = min(SHRINKING ** math.sqrt(calls) * self.radius, 4 * length)
            self.radius, self.failures = max(FASTEST_SHRINKING * self.radius, shrunk), self.failures + 1
        if gained > max(negligible, QUIET * noise):
            self._idle = 0
        else:
            self._idle += 3 if promised < negligible or calls > 3 else 1
        if self.spent and promised > negligible and noise < FADING * self._noise:
            self.radius, self._idle, self._noise = DIVE * self.radius, 0, noise

    def note_exploration(self) -> None:
        self.failures += 1

    def note_detour(self) -> None:
        """A call for another discrete part."""
        self._idle += 1

    def note_standstill(self) -> None:
        """The fit's optimum has been called already."""
        self.radius, self._idle = FASTEST_SHRINKING * self.radius, self._idle + 2

    def reshape(self, fit: Fit, center: Tensor, steps: int) -> None:
        objective, real, at = fit.process.only(center.new_zeros(1).long()), self._real, fit.at(center[None])
        hessian, reach = Mean(objective)(at, at.new_ones(1, 1))[2], self.radius / fit.scale
        assert hessian is not None
        doubt = objective.moments(at + reach * torch.eye(real, self._size, dtype=at.dtype, device="cpu"))[1].mean()
        values, vectors = torch.linalg.eigh(hessian[0, :real, :real])
        logs = (values.abs() + DOUBT * doubt / reach**2).log()
        logs = min(LEARNING * math.sqrt(steps) / real, 0.5) * (logs - logs.mean()).clamp(-STRONGEST, STRONGEST)
        old = self.metric[:real, :real]
        values, vectors = torch.linalg.eigh(old @ (vectors * logs.exp()) @ vectors.T @ old)
        logs = (values.abs().log() / 2).clamp(-LONGEST, LONGEST)
        self.metric = torch.block_diag((vectors * (logs - logs.mean()).exp()) @ vectors.T, self.metric[real:, real:])
