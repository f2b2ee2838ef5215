"""Carrying a trained network over to another range of parameters."""

import torch

from nnopt.prediction.networks import Network
from nnopt.prediction.soap import Soap
from nnopt.prediction.training import Training

STEPS, BATCH, RATE = 400, 256, 3e-3
TIME_SHARE = 0.7  # of the training, by which imitating must end


def carried_over(training: Training, old: Network) -> Network:
    """A copy that gives the same designs, with the training's range as its own.

    If one range is scaled by its logarithm and the other is not, no change of the first layer does that exactly. The
    copy then learns to imitate the original, which takes no calls to the model.
    """
    network = old.on(training.domain)
    if not old.domain.scaled_otherwise(training.domain).any():
        return network
    optimizer = Soap(network.blocks)
    for step in range(STEPS):
        if training.budget.timed and training.progress > TIME_SHARE:
            break
        parameters = training.sampler.draw(BATCH)
        wanted = old(parameters.clamp(old.domain.low, old.domain.high))
        with torch.enable_grad():
            learning = network.learning()
            gradients = learning.gradients((learning(parameters) - wanted).square().mean())
        optimizer.step(gradients, RATE * (1 - step / STEPS))
    return network
