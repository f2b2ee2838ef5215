"""SOAP (Vyas and others, 2024): Adam in the eigenbasis of Shampoo's preconditioner.

Small regression networks are badly conditioned, and fit several times closer with it than with Adam.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from nnopt.prediction.networks import Layers

MOMENTUM, MEMORY = 0.95, 0.99
REFRESH_EVERY = 20


class Soap:
    def __init__(self, layers: Layers) -> None:
        self.layers, self.steps = layers, 0
        self.states = [_State(torch.cat(layer, 1).detach()) for layer in layers]

    def step(self, gradients: Sequence[Tensor], rate: float) -> None:
        """`gradients` are of each layer's weight and bias in turn."""
        self.steps += 1
        rate *= (1 - MEMORY**self.steps) ** 0.5 / (1 - MOMENTUM**self.steps)
        for index, ((weight, bias), state) in enumerate(zip(self.layers, self.states)):
            update = state.update(torch.cat(list(gradients[2 * index : 2 * index + 2]), 1), self.steps)
            weight.sub_(update[:, :-1], alpha=rate)
            bias.sub_(update[:, -1:], alpha=rate)


class _State:
    def __init__(self, like: Tensor) -> None:
        self.mean, self.square = torch.zeros_like(like), torch.zeros_like(like)
        self.bases = [torch.eye(size, dtype=like.dtype, device=like.device) for size in like.shape]
        self.covariances = [0 * basis for basis in self.bases]

    def update(self, gradient: Tensor, step: int) -> Tensor:
        """The running mean is kept in the rotated basis, like the running square."""
        if step % 2 or step < REFRESH_EVERY:
            for covariance, side in zip(self.covariances, (gradient, gradient.T)):
                covariance.addmm_(side, side.T, beta=MEMORY**2, alpha=1 - MEMORY**2)
        if step == 1 or step % (REFRESH_EVERY if step < 2000 else 3 * REFRESH_EVERY) == 0:
            self._refresh()
        left, right = self.bases
        rotated = left.T @ gradient @ right
        self.mean.lerp_(rotated, 1 - MOMENTUM)
        self.square.mul_(MEMORY).addcmul_(rotated, rotated, value=1 - MEMORY)
        return left @ (self.mean / self.square.sqrt().add_(1e-12)) @ right.T

    def _refresh(self) -> None:
        """One step of subspace iteration, which keeps the directions in order."""
        mean = self.bases[0] @ self.mean @ self.bases[1].T
        for axis, (covariance, basis) in enumerate(zip(self.covariances, self.bases)):
            turned = (covariance / (covariance.trace() + 1e-30)) @ basis + 1e-9 * basis
            order = (turned * basis).sum(0).argsort(descending=True)
            self.square = self.square.index_select(axis, order)
            self.bases[axis] = torch.linalg.qr(turned[:, order]).Q
        self.mean = self.bases[0].T @ mean @ self.bases[1]
