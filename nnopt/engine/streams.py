"""Random numbers that depend on an instance's seed alone, not on the batch around it or on the device.

One generator gives 32-bit words, and each seed maps them through its own bijection, a·word + b (Dietzfelbinger's
multiply-add hashing). Every stream is then as good as the generator's, at one multiplication a number.
"""

import copy
import math

import numpy as np
import torch
from torch import Tensor

BLOCK = 2**14
PERMUTATIONS = 4096


class Streams:
    """Draws are float32, with the instance axis last."""

    def __init__(self, seeds: Tensor) -> None:
        distinct, stream_of = seeds.unique(return_inverse=True)
        keys = np.array([np.random.SeedSequence(seed).generate_state(2) for seed in distinct.tolist()]).reshape(-1, 2)
        keys[:, 0] |= 1
        self._factor, self._offset = torch.from_numpy(keys.view(np.int32)).to(seeds.device)[stream_of].T.contiguous()
        self._generator = np.random.default_rng(0)
        self._words = self._factor[:0]
        self._permutations: dict[int, Tensor] = {}

    def among(self, instances: Tensor) -> Streams:
        """The streams of only these instances, which go on from the same generator."""
        part = copy.copy(self)
        part._factor, part._offset, part._words = self._factor[instances], self._offset[instances], self._words[:0]
        return part

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        """Whole numbers from −2²³ to 2²³ − 1, which float32 holds exactly."""
        count = math.prod(shape)
        if count > self._words.shape[0]:
            fresh = self._generator.integers(-(2**31), 2**31, max(count, BLOCK), np.int32)
            self._words = torch.from_numpy(fresh).to(self._factor.device, non_blocking=True)
        words, self._words = self._words[:count].view(*shape, 1), self._words[count:]
        return torch.mul(words, self._factor).add_(self._offset).bitwise_right_shift_(8).float()

    def uniform(self, *shape: int) -> Tensor:
        """(*shape, N) in [0, 1)."""
        return self._draw(shape).mul_(2**-24).add_(0.5)

    def normal(self, *shape: int) -> Tensor:
        return self._draw(shape).add_(0.5).mul_(2**-23).erfinv_().mul_(math.sqrt(2))

    def below(self, end: int, *shape: int) -> Tensor:
        """Whole numbers from 0 to end − 1."""
        return self.uniform(*shape).mul_(end).long().clamp_(max=end - 1)

    def permutation(self, size: int) -> Tensor:
        """(size, N). It is picked from a stock, since sorting would cost more than a cheap model does."""
        if size not in self._permutations:
            stock = self._generator.permuted(np.tile(np.arange(size), (PERMUTATIONS, 1)), axis=1)
            self._permutations[size] = torch.from_numpy(stock).to(self._factor.device, non_blocking=True)
        return self._permutations[size].index_select(0, self.below(PERMUTATIONS)).T
