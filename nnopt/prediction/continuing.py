"""Carrying a trained network over to another range of parameters."""

import torch

from nnopt.prediction.labels import Labeler
from nnopt.prediction.networks import Networks, forward
from nnopt.prediction.soap import Soap

STEPS, BATCH, RATE = 400, 256, 3e-3


def carried_over(labeler: Labeler, init: Networks) -> Networks:
    """A copy that gives the same designs, with the labeler's range as its own.

    If one range is scaled by its logarithm and the other is not, no change of the first layer does that exactly. The
    copy then learns to imitate the original, which takes no calls to the model.
    """
    networks = init.on(labeler.domain)
    if not init.domain.scaled_otherwise(labeler.domain).any():
        return networks
    for layers, original in zip(networks.stacks, init.stacks):
        optimizer = Soap(layers)
        for step in range(STEPS):
            if labeler.allowance.deadline < torch.inf and labeler.spent() > 0.7:
                break
            parameters = labeler.draw(BATCH)
            wanted = forward(
                original, init.activations, init.inputs(parameters.clamp(init.domain.low, init.domain.high))
            )
            with torch.enable_grad():
                trained = [
                    (weight.detach().requires_grad_(), bias.detach().requires_grad_()) for weight, bias in layers
                ]
                loss = (forward(trained, init.activations, networks.inputs(parameters)) - wanted).square().mean()
                gradients = torch.autograd.grad(loss, [tensor for layer in trained for tensor in layer])
            optimizer.step(gradients, RATE * (1 - step / STEPS))
    return networks
