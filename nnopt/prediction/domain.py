"""The range of parameters that a predictor was trained on, and their scaling as a network's inputs."""

from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.problem.space import WIDE_RATIO


class Domain(NamedTuple):
    """Each field is (P, 1)."""

    low: Tensor
    high: Tensor
    gain: Tensor  # these two map the range onto [−1, 1]
    offset: Tensor
    logarithmic: Tensor | None

    @staticmethod
    def between(low: Tensor, high: Tensor) -> Domain:
        wide = (low > 0) & (high >= WIDE_RATIO * low)
        bottom, top = (torch.where(wide, end.log(), end) for end in (low, high))
        gain = torch.where(top > bottom, 2 / (top - bottom), 0)
        return Domain(low, high, gain, -gain * (bottom + top) / 2, wide if wide.any() else None)

    def to(self, device: torch.device) -> Domain:
        return Domain.between(self.low.to(device), self.high.to(device))

    def scaled_otherwise(self, other: Domain) -> Tensor:
        """(P, 1): whether only one of the two scales a parameter by its logarithm."""
        neither = torch.zeros_like(self.low, dtype=torch.bool)
        ours, theirs = (neither if domain.logarithmic is None else domain.logarithmic for domain in (self, other))
        return ours != theirs

    def scale(self, parameters: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        if self.logarithmic is not None:
            parameters = torch.where(self.logarithmic, parameters.log(), parameters)
        return torch.addcmul(self.offset, parameters, self.gain).to(dtype)

    def unscale(self, inputs: Tensor) -> Tensor:
        share = (inputs.double() + 1) / 2
        parameters = torch.lerp(self.low, self.high, share)
        if self.logarithmic is None:
            return parameters
        return torch.where(self.logarithmic, self.low * (self.high / self.low) ** share, parameters)
