"""A perceptron on one input at a time. The lanes hold neighboring units, not problems."""

import math
from collections.abc import Sequence

import numpy as np

from nnopt.native.compiler import routine
from nnopt.native.lanes import WIDTH, Indices, Numbers, Singles, Vector, lanes, numbers_of, widened
from nnopt.native.records import Table
from nnopt.problem.checks import Array

PANEL = 4 * WIDTH  # units that are summed at once, in registers


class Perceptron(Table):
    """Each hidden layer is followed by x / (1 + e⁻ˣ)."""

    layers: int
    sizes: Indices  # of the input and of each layer
    weights: Singles  # for each panel of each layer: its biases, and then its weights on each input

    @staticmethod
    def of(layers: Sequence[Array]) -> Perceptron:
        """From matrices (units, inputs + 1), with the biases last."""
        whole = [np.pad(np.roll(layer, 1, 1), ((0, -len(layer) % PANEL), (0, 0))) for layer in layers]
        panels = [layer.reshape(-1, PANEL, layer.shape[1]).swapaxes(1, 2).ravel() for layer in whole]
        sizes = [layers[0].shape[1] - 1, *map(len, layers)]
        return Perceptron(layers=len(layers), sizes=sizes, weights=np.concatenate(panels))

    @property
    def width(self) -> int:
        """Of the vectors that it works in."""
        return (int(self.sizes.max()) + PANEL) // WIDTH


@routine
def propagate(network: Perceptron, signal: Vector, spare: Vector) -> Numbers:
    """From the first numbers in `signal`, to the outputs. Both vectors are written over."""
    weights, at = network.weights, 0
    for layer in range(network.layers):
        inputs = numbers_of(signal)
        for unit in range(0, (network.sizes[layer + 1] + WIDTH - 1) // WIDTH, PANEL // WIDTH):
            a, b = widened(weights, at), widened(weights, at + WIDTH)
            c, d = widened(weights, at + 2 * WIDTH), widened(weights, at + 3 * WIDTH)
            at += PANEL
            for i in range(network.sizes[layer]):
                value = lanes(inputs[i])
                a, b = a + value * widened(weights, at), b + value * widened(weights, at + WIDTH)
                c, d = c + value * widened(weights, at + 2 * WIDTH), d + value * widened(weights, at + 3 * WIDTH)
                at += PANEL
            spare[unit], spare[unit + 1], spare[unit + 2], spare[unit + 3] = a, b, c, d
        signal, spare, units = spare, signal, numbers_of(spare)
        for i in range(network.sizes[layer + 1] if layer + 1 < network.layers else 0):
            units[i] = units[i] / (1 + math.exp(-units[i]))
    return numbers_of(signal)
