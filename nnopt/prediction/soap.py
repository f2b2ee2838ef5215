"""SOAP (Vyas and others, 2024): Adam in the eigenbasis of Shampoo's preconditioner.

Small regression networks are badly conditioned, and fit several times closer with it than with Adam.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from nnopt.prediction.networks import Layers

MOMENTUM, MEMORY = 0.95, 0.99
REFRESH_EVERY = 20
LONGEST_SIDE = 1024  # a longer side of a layer is not rotated, since a refresh costs its cube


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
        sizes = {axis: size for axis, size in enumerate(like.shape) if size <= LONGEST_SIDE}
        self.bases = {axis: torch.eye(size, dtype=like.dtype, device=like.device) for axis, size in sizes.items()}
        self.covariances = {axis: 0 * basis for axis, basis in self.bases.items()}

    def update(self, gradient: Tensor, step: int) -> Tensor:
        """The running mean is kept in the rotated basis, like the running square."""
        if step % 2 or step < REFRESH_EVERY:
            for axis, covariance in self.covariances.items():
                side = gradient.T if axis else gradient
                covariance.addmm_(side, side.T, beta=MEMORY**2, alpha=1 - MEMORY**2)
        if step == 1 or step % (REFRESH_EVERY if step < 2000 else 3 * REFRESH_EVERY) == 0:
            self._refresh()
        rotated = self._rotated(gradient)
        self.mean.lerp_(rotated, 1 - MOMENTUM)
        self.square.mul_(MEMORY).addcmul_(rotated, rotated, value=1 - MEMORY)
        return self._rotated(self.mean / self.square.sqrt().add_(1e-12), back=True)

    def _rotated(self, matrix: Tensor, back: bool = False) -> Tensor:
        for axis, basis in self.bases.items():
            turn = basis.T if back else basis
            matrix = matrix @ turn if axis else turn.T @ matrix
        return matrix

    def _refresh(self) -> None:
        """One step of subspace iteration, which keeps the directions in order."""
        mean = self._rotated(self.mean, back=True)
        for axis, covariance in self.covariances.items():
            basis = self.bases[axis]
            turned = (covariance / (covariance.trace() + 1e-30)) @ basis + 1e-9 * basis
            order = (turned * basis).sum(0).argsort(descending=True)
            self.square = self.square.index_select(axis, order)
            self.bases[axis] = torch.linalg.qr(turned[:, order]).Q
        self.mean = self._rotated(mean)
