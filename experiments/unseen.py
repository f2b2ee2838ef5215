"""Problems that no setting of nnopt was tuned on, for judging whether a part of a method pays."""

import math

import numpy as np
import torch

from nnopt import Permutation, Problem, Real, Simulator
from nnopt.catalog.combinatorial import Tour


def _tensor(array):
    return torch.tensor(array, dtype=torch.float64)


def _box(model, low, high, size, **settings):
    return Problem(model, variables={"x": Real(low, high, size=size)}, **settings)


def rugged():
    """Landscapes with many local minima, by name. Some are turned or shifted, so that no two variables are alike."""
    random = np.random.default_rng(7)
    turn, shift = _tensor(np.linalg.qr(random.normal(size=(6, 6)))[0]), _tensor(random.uniform(-2, 2, 8))
    centers, depths = _tensor(random.uniform(0, 10, (30, 5))), _tensor(random.uniform(0.1, 1, 30))
    index = torch.arange(1, 9)

    def levy(x):
        w = 1 + (x - shift) / 4
        return torch.sin(math.pi * w[:, 0]) ** 2 + ((w - 1) ** 2 * (1 + 10 * torch.sin(math.pi * w + 1) ** 2)).sum(-1)

    def turned_ripples(x):
        z = (x - shift[:6]) @ turn
        return (z**2 + 4 * (1 - torch.cos(4 * z))).sum(-1)

    def atoms(x):
        first, second = torch.triu_indices(7, 7, 1)
        points = x.view(-1, 7, 3)
        inverse = ((points[:, first] - points[:, second]).square().sum(-1) + 1e-9) ** -3
        return (inverse**2 - 2 * inverse).sum(-1)

    def circles(x):
        first, second = torch.triu_indices(7, 7, 1)
        points = x[:, 1:].view(-1, 7, 2)
        return {"f": -x[:, 0], "room": (points[:, first] - points[:, second]).square().sum(-1) / x[:, :1] ** 2}

    return {
        "schwefel": _box(lambda x: -(x * (x**2 + 1e-9).pow(0.25).sin()).sum(-1), -500, 500, 8),
        "michalewicz": _box(lambda x: -(x.sin() * (index * x**2 / math.pi).sin() ** 20).sum(-1), 0, math.pi, 8),
        "styblinski": _box(lambda x: (x**4 - 16 * x**2 + 5 * x).sum(-1), -5, 5, 16),
        "levy": _box(levy, -10, 10, 8),
        "turned_ripples": _box(turned_ripples, -5, 5, 6),
        "foxholes": _box(lambda x: -(1 / ((x[:, None] - centers).square().sum(-1) + depths)).sum(-1), 0, 10, 5),
        "atoms": _box(atoms, -1.5, 1.5, 21),
        "circles": _box(circles, 0.01, 1.01, 15, minimize="f", limits={"room": (1, None)}),
    }


def permutations():
    random = np.random.default_rng(11)
    uniform = random.uniform(size=(120, 2))
    clustered = random.uniform(size=(10, 2)).repeat(20, 0) + random.normal(0, 0.04, (200, 2))
    flow, distance = (_tensor(random.integers(0, 10, (36, 36))) for _ in range(2))
    durations, weights = _tensor(random.integers(1, 100, 60)), _tensor(random.integers(1, 10, 60))
    due = _tensor(random.uniform(0.2, 0.7, 60)) * durations.sum()

    def tour(cities):
        return Tour(np.linalg.norm(cities[:, None] - cities, axis=-1))

    models = {
        "uniform_tour": (tour(uniform), 120),
        "clustered_tour": (tour(random.permutation(clustered)), 200),
        "assignment": (lambda tour: (flow * distance[tour[:, :, None], tour[:, None]]).sum((1, 2)), 36),
        "tardiness": (lambda tour: (weights[tour] * (durations[tour].cumsum(1) - due[tour]).relu()).sum(1), 60),
    }
    return {name: Problem(model, variables={"tour": Permutation(n)}) for name, (model, n) in models.items()}


def allocation(parameters):
    """Six shares under two curved limits, with one optimum."""
    random = np.random.default_rng(parameters)
    mix = _tensor(random.normal(size=(parameters, 12)) / math.sqrt(parameters))

    def model(x, p):
        worth, load = (0.5 * p @ mix).exp().split(6, 1)
        return {"f": (worth / (0.1 + x)).sum(-1), "use": (load * x).sum(-1), "risk": x.square().sum(-1)}

    limits = {"use": (None, 3), "risk": (None, 1.7)}
    return _box(model, 0, 2, 6, parameters={"p": Real(-1, 1, size=parameters)}, minimize="f", limits=limits)


def column():
    """The lightest tube that neither yields nor buckles, as a whole or in its wall."""

    def model(diameter, wall, load, length):
        stress = load / (math.pi * diameter * wall)
        euler = math.pi**2 * 8.5e5 * (diameter**2 + wall**2) / (8 * length**2)
        cost = 9.8 * diameter * wall * length / 250 + 2 * diameter
        return {"cost": cost, "stress": stress, "buckling": stress / euler, "slenderness": diameter / wall}

    return Problem(
        model,
        variables={"diameter": (2, 14), "wall": (0.1, 0.8)},
        parameters={"load": (1000, 5000), "length": (150, 400)},
        minimize="cost",
        limits={"stress": (None, 500), "buckling": (None, 1), "slenderness": (None, 30)},
    )


def wells(parameters, black_box=False):
    """Five wells in a plane, whose depths and places move with the parameters."""
    random = np.random.default_rng(100 + parameters)
    centers, mix = random.uniform(-2, 2, (5, 2)), random.normal(size=(parameters, 15)) / math.sqrt(parameters)
    library, convert = (np, np.asarray) if black_box else (torch, _tensor)
    centers, mix = convert(centers), convert(mix)

    def model(x, p):
        moved = library.sin(1.5 * p @ mix).reshape(-1, 5, 3)
        distances = ((x[:, None] - centers - 0.4 * moved[..., :2]) ** 2).sum(-1)
        return 3 + 0.02 * (x**2).sum(-1) - ((1 + 0.5 * moved[..., 2]) * library.exp(-3 * distances)).sum(-1)

    function = Simulator(model, vectorized=True) if black_box else model
    return _box(function, -3, 3, 2, parameters={"p": Real(-1, 1, size=parameters)})
