"""Temperatures found from the rises that chains meet: the first one, and the adaptive schedule."""

import math

import numpy as np
import torch
from torch import Tensor

from nnopt.problem.batches import median

REHEAT_PHASE = 0.1  # the point of the first descent that later ones start from
FINAL_ACCEPTANCE = 0.015  # over the number of variables
DESCENT_STEPS = 150  # for each variable
# Guided moves on an order are accepted about as often whatever its size. Good orders take shape between the first two.
GUIDED_COURSE = {REHEAT_PHASE: 0.13, 0.92: 0.003, 1.0: 0.0002}
GUIDED_DESCENT_PROPOSALS = 1000  # for each element
LAST_DESCENT_ENDS = 0.98  # of the effort, so that the chains have time to settle
# T ← T exp(gain × (1 − rate / wanted)). The gain is such that a descent's stages could change T by about e^STEER.
STEER, LEAST_GAIN, MOST_GAIN, FASTEST_COOLING = 4, 0.03, 0.3, 8
ITERATIONS = 20  # for the first temperature


class Steering:
    """Steers the share of uphill moves that are accepted down a set course.

    With effort to spare it makes several descents, which do better than one long one.
    """

    def __init__(self, hottest: Tensor, acceptance: float, size: int, proposals: int, guided: bool) -> None:
        self.temperature = self.reheated = hottest
        self.course = {0.0: acceptance} | (GUIDED_COURSE if guided else {1.0: FINAL_ACCEPTANCE / size})
        self.descent_steps = size * (GUIDED_DESCENT_PROPOSALS / proposals if guided else DESCENT_STEPS)
        self.descents, self.descent, self.stages, self.wanted = 0, 0, 0, acceptance

    def _share(self, phase: float) -> float:
        return math.exp(np.interp(phase, list(self.course), np.log(list(self.course.values()))))

    @property
    def cold(self) -> bool:
        return self.wanted < self._share(0.5)

    def steer(self, uphill: Tensor, step: int, done: float) -> None:
        """Sets the temperature from a stage's rises. It is reheated when a descent ends."""
        self.descents = self.descents or max(1, int(step / max(done, 1e-9) / self.descent_steps))
        descent, phase = divmod(done * self.descents / LAST_DESCENT_ENDS, 1)
        if descent > self.descent:
            self.descent = int(descent)
            self.temperature = self.reheated if descent < self.descents else self.temperature
            return
        if descent >= self.descents:
            return
        rate = (-uphill / self.temperature).exp().nanmean(0)
        if not descent:
            self.reheated = torch.where(rate > self._share(REHEAT_PHASE), self.temperature, self.reheated)
        self.wanted = self._share(REHEAT_PHASE + (1 - REHEAT_PHASE) * phase if descent else phase)
        # A descent of few stages needs a firmer hand.
        self.stages += 1
        gain = min(MOST_GAIN, max(LEAST_GAIN, STEER * done * self.descents / self.stages))
        error = (1 - rate / self.wanted).nan_to_num(nan=0.0)  # a stage without rises says nothing
        self.temperature = self.temperature * (gain * error.clamp(min=-FASTEST_COOLING)).exp()


def temperature_for(uphill: Tensor, acceptance: float, fallback: float) -> Tensor:
    """The temperature at which that share of these rises is accepted (Ben-Ameur's iteration, 2004)."""
    temperature = median(uphill, 0) / -math.log(acceptance)
    for _ in range(ITERATIONS):
        temperature = temperature * (-uphill / temperature).exp().nanmean(0).log() / math.log(acceptance)
    return temperature.nan_to_num(nan=fallback)
