"""A training's random numbers, and the parameter sets that it draws."""

import torch
from torch import Tensor

from nnopt.prediction.domain import Domain
from nnopt.problem.batches import take
from nnopt.problem.space import Space

# A new set is a sample plus up to this share of the difference of two others, which keeps the samples' correlations.
LIKE_SAMPLES = 0.4
NEARBY = 0.15  # the same, for a set near a given one


class Sampler:
    def __init__(self, space: Space, domain: Domain, generator: torch.Generator, samples: Tensor | None) -> None:
        """The user's `samples` (P, n), if there are any, stand for the whole range."""
        self.space, self.domain, self.generator, self.samples = space, domain, generator, samples

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float64, device=self.space.device)

    def pick(self, among: int, count: int) -> Tensor:
        return torch.randint(among, (count,), generator=self.generator, device=self.space.device)

    def draw(self, count: int) -> Tensor:
        """Fresh parameter sets (P, count): from the declared ranges, or like the user's samples."""
        if self.samples is None:
            return self.space.from_unit(self.uniform(self.space.size, count))
        one, other, third = (take(self.samples, self.pick(self.samples.shape[1], count)) for _ in range(3))
        return self.allowed(one + LIKE_SAMPLES * self.uniform(count) * (other - third))

    def near(self, parameters: Tensor, count: int) -> Tensor:
        centers = take(parameters, self.pick(parameters.shape[1], count))
        return self.allowed(centers + NEARBY * self.uniform(count) * (self.draw(count) - self.draw(count)))

    def allowed(self, parameters: Tensor) -> Tensor:
        whole = torch.where(self.space.discrete, parameters.round(), parameters)
        return whole.clamp(self.domain.low, self.domain.high)
