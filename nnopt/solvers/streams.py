"""Random numbers that depend on an instance's seed alone, not on the batch around it or on the device."""

import math

import numpy as np
import torch
from torch import Tensor

BUFFER = 2**21


class Streams:
    """One stream for each distinct seed. Draws are float32, with the instance axis last."""

    def __init__(self, seeds: Tensor) -> None:
        distinct, self._stream_of = seeds.unique(return_inverse=True)
        self._generators = [np.random.default_rng(seed) for seed in distinct.tolist()]
        self._buffer = torch.empty(0, len(distinct), dtype=torch.float32, device=seeds.device)
        self._in_order = len(distinct) == 1 or torch.equal(distinct, seeds)
        self._block = 256

    def _draw(self, count: int) -> Tensor:
        if count > len(self._buffer):
            self._block = min(4 * self._block, max(256, BUFFER // len(self._generators)))
            fresh = np.empty((len(self._generators), max(count, self._block)), np.float32)
            for generator, row in zip(self._generators, fresh):
                generator.random(out=row, dtype=np.float32)
            moved = torch.from_numpy(fresh).to(self._buffer.device, non_blocking=True)
            self._buffer = torch.cat([self._buffer, moved.T])
        drawn, self._buffer = self._buffer[:count], self._buffer[count:]
        return drawn

    def _spread(self, drawn: Tensor, shape: tuple[int, ...]) -> Tensor:
        drawn = drawn if self._in_order else drawn.index_select(1, self._stream_of)
        return drawn.view(*shape, drawn.shape[1]).expand(*shape, len(self._stream_of))

    def uniform(self, *shape: int) -> Tensor:
        """(*shape, N) in [0, 1)."""
        return self._spread(self._draw(math.prod(shape)), shape)

    def normal(self, *shape: int) -> Tensor:
        centered = self._draw(math.prod(shape)) * 2 - (1 - 2**-24)
        return self._spread(centered.erfinv_().mul_(math.sqrt(2)), shape)

    def below(self, end: int, *shape: int) -> Tensor:
        """Whole numbers from 0 to end − 1."""
        return (self.uniform(*shape) * end).long().clamp_(max=end - 1)
