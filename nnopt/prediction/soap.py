"""SOAP (Vyas and others, 2024, arXiv 2409.11321): Adam in the eigenbasis of Shampoo's preconditioner.

Small regression networks are badly conditioned, and fit several times closer with it than with Adam.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

MOMENTUM, MEMORY = 0.95, 0.99  # Adam's β₁ and β₂
# Steps between refreshes of the basis, which changes more slowly once training has settled.
REFRESH_EVERY, SETTLED_FROM, SETTLED_REFRESH_EVERY = 20, 2000, 60
LONGEST_SIDE = 1024  # a longer side of a layer is not rotated, since a refresh costs its cube


class Soap:
    def __init__(self, blocks: Sequence[tuple[Tensor, ...]]) -> None:
        """A block's tensors, such as a layer's weight and bias, stand side by side as one matrix."""
        self.blocks, self.steps = blocks, 0
        self.states = [_State(_side_by_side(block)) for block in blocks]

    def step(self, gradients: Sequence[Tensor], rate: float) -> None:
        """`gradients` are of each block's tensors in turn."""
        self.steps += 1
        rate *= (1 - MEMORY**self.steps) ** 0.5 / (1 - MOMENTUM**self.steps)
        remaining = iter(gradients)
        for block, state in zip(self.blocks, self.states):
            update = state.update(_side_by_side([next(remaining) for _ in block]), self.steps)
            parts = update.split_with_sizes([tensor.numel() // len(update) for tensor in block], 1)
            for tensor, part in zip(block, parts):
                tensor.sub_(part.view_as(tensor), alpha=rate)


def _side_by_side(tensors: Sequence[Tensor]) -> Tensor:
    """Each with its first axis as the rows."""
    return torch.cat([t if t.ndim == 2 else t.reshape(len(t) if t.ndim else 1, -1) for t in tensors], 1).float()


class _State:
    def __init__(self, like: Tensor) -> None:
        self.mean, self.square = torch.zeros_like(like), torch.zeros_like(like)
        sizes = {axis: size for axis, size in enumerate(like.shape) if size <= LONGEST_SIDE}
        self.bases = {axis: torch.eye(size, dtype=like.dtype, device=like.device) for axis, size in sizes.items()}
        self.covariances = {axis: torch.zeros_like(basis) for axis, basis in self.bases.items()}

    def update(self, gradient: Tensor, step: int) -> Tensor:
        """The running mean is kept in the rotated basis, like the running square."""
        if step % 2 or step < REFRESH_EVERY:
            for axis, covariance in self.covariances.items():
                side = gradient.T if axis else gradient
                covariance.addmm_(side, side.T, beta=MEMORY**2, alpha=1 - MEMORY**2)
        if step == 1 or step % (REFRESH_EVERY if step < SETTLED_FROM else SETTLED_REFRESH_EVERY) == 0:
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
