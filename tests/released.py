"""The problems behind the files in tests/data, which release 0.1.0 wrote."""

import torch

import nnopt
from nnopt import Problem, Real, Simulator


def shares():
    """Its predictor has retreats and a plane of equalities, and its model once summed in float32."""

    def model(x, p):
        cost = torch.zeros(len(x))
        cost += (x - p[:, None] * torch.arange(3)).square().sum(-1)
        return {"cost": cost, "total": x.sum(-1), "spread": x.square().sum(-1)}

    limits = {"total": (1, 1), "spread": (None, 0.5)}
    variables, parameters = {"x": Real(-1, 1, size=3)}, {"p": (0.1, 0.5)}
    return Problem(model, variables=variables, parameters=parameters, minimize="cost", limits=limits, linear=["total"])


def parts():
    def model(part, length, load):
        return {"mass": part[:, 0] * length, "reserve": part[:, 1] * length - load}

    variables = {"part": nnopt.Choice({"light": [1, 1], "heavy": [3, 2]}), "length": (1, 10)}
    return Problem(
        model, variables=variables, parameters={"load": (2, 15)}, minimize="mass", limits={"reserve": (0, None)}
    )


def noisy_fit(function, journal):
    """Its journal has no version, a vector, an integer, seeds and failed calls."""
    variables = {"v": Real(-1, 1, size=2), "n": nnopt.Integer(0, 3)}
    return Problem(Simulator(function, journal=journal, replications=2), variables=variables)


def misfit(v, n, seed):
    return float(((v - 0.25) ** 2).sum()) + (n - 2) ** 2 + seed % 8 / 64
