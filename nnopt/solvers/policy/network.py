"""The policy π: a state (S, n) → a tanh layer (H, n) → an output (F, n), with one network for each of n columns."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.engine.streams import Streams

# The size of the hidden layer's part in a new network's output, so that the bias alone says where it starts.
FIRST_INFLUENCE = 0.02


class Network(NamedTuple):
    inner: Tensor  # (H, S, n)
    inner_bias: Tensor  # (H, n)
    outer: Tensor  # (F, H, n)
    bias: Tensor  # (F, n)

    @staticmethod
    def fresh(inputs: int, hidden: int, bias: Tensor, count: int, random: Streams) -> Network:
        """`count` networks for each instance."""

        def normal(*shape: int) -> Tensor:
            return random.normal(*shape, count).flatten(-2).double()

        outer = normal(len(bias), hidden) * FIRST_INFLUENCE / math.sqrt(max(1, hidden))
        return Network(normal(hidden, inputs) / math.sqrt(inputs), normal(hidden), outer, bias)

    def starting_at(self, state: Tensor, outputs: Tensor) -> Network:
        """With the first so many networks giving these outputs (F, N) in this state."""
        missed = outputs - self(state)[1][:, : outputs.shape[1]]
        return self._replace(bias=self.bias + torch.nn.functional.pad(missed, (0, state.shape[1] - outputs.shape[1])))

    def __call__(self, state: Tensor) -> tuple[Tensor, Tensor]:
        hidden = ((self.inner * state).sum(1) + self.inner_bias).tanh()
        return hidden, (self.outer * hidden).sum(1) + self.bias

    def backpropagate(self, state: Tensor, hidden: Tensor, signal: Tensor) -> Network:
        """One gradient step on a loss whose gradient at the output is `signal`.

        The rate, 1 / (1 + |hidden|²), makes the output move by about −signal, whatever the weights and state are.
        """
        signal = signal / (1 + hidden.square().sum(0))
        inward = (self.outer * signal[:, None]).sum(0) * (1 - hidden.square())
        return Network(
            self.inner - inward[:, None] * state,
            self.inner_bias - inward,
            self.outer - signal[:, None] * hidden,
            self.bias - signal,
        )
