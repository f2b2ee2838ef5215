"""Test functions with their optimum, 0, shifted away from the middle; and two annealing exercises."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from nnopt.problem.checks import check_count
from nnopt.problem.definition import Problem
from nnopt.problem.variables import Real


def _shifted(function: Callable[[Tensor], Tensor], reach: float, dimension: int, seed: int) -> Problem:
    check_count(dimension, "dimension")
    optimum = torch.from_numpy(np.random.default_rng(seed).uniform(-0.6 * reach, 0.6 * reach, dimension))
    return Problem(lambda x: function(x - optimum), variables={"x": Real(-reach, reach, size=dimension)}, minimize="f")


def sphere(dimension: int = 10, seed: int = 0) -> Problem:
    """One round bowl."""
    return _shifted(lambda z: z.square().sum(-1), 5.12, dimension, seed)


def rosenbrock(dimension: int = 10, seed: int = 0) -> Problem:
    """A narrow, curved valley."""

    def function(z: Tensor) -> Tensor:
        return (100 * (z[:, 1:] + 1 - (z[:, :-1] + 1) ** 2) ** 2 + z[:, :-1] ** 2).sum(-1)

    check_count(dimension, "dimension", 2)
    return _shifted(function, 5.0, dimension, seed)


def _dented_bowl(z: Tensor) -> Tensor:
    return (z**2 + 10 - 10 * torch.cos(2 * math.pi * z)).sum(-1)


def _rippled_funnel(z: Tensor) -> Tensor:
    funnel = torch.exp(-0.2 * z.square().mean(-1).sqrt())
    return 20 * (1 - funnel) + math.e - torch.cos(2 * math.pi * z).mean(-1).exp()


def rastrigin(dimension: int = 10, seed: int = 0) -> Problem:
    """A bowl with a deep dent at every whole number."""
    return _shifted(_dented_bowl, 5.12, dimension, seed)


def ackley(dimension: int = 10, seed: int = 0) -> Problem:
    """A rippled plain with one funnel."""
    return _shifted(_rippled_funnel, 32.768, dimension, seed)


def griewank(dimension: int = 10, seed: int = 0) -> Problem:
    """A wide bowl with fine, coupled ripples."""
    roots = torch.arange(1, dimension + 1, dtype=torch.float64, device="cpu").sqrt()
    return _shifted(lambda z: 1 + z.square().sum(-1) / 4000 - torch.cos(z / roots).prod(-1), 600, dimension, seed)


def _turned(function: Callable[[Tensor], Tensor], reach: float, dimension: int, seed: int) -> Problem:
    """Rotated, so that no variable can be solved alone, and twice as steep on one side of each new axis."""
    check_count(dimension, "dimension", 2)
    rotation = torch.from_numpy(np.linalg.qr(np.random.default_rng([seed, 1]).normal(size=(dimension, dimension)))[0])

    def lopsided(z: Tensor) -> Tensor:
        turned = z @ rotation
        return function(torch.where(turned > 0, math.sqrt(2) * turned, turned / math.sqrt(2)))

    return _shifted(lopsided, reach, dimension, seed)


def turned_valley(dimension: int = 10, seed: int = 0) -> Problem:
    """A rotated, lopsided bowl that is a thousand times longer than it is wide."""
    check_count(dimension, "dimension", 2)
    curvatures = torch.logspace(0, 6, dimension, dtype=torch.float64, device="cpu")
    return _turned(lambda z: (curvatures * z**2).sum(-1), 5.0, dimension, seed)


def turned_rastrigin(dimension: int = 10, seed: int = 0) -> Problem:
    """`rastrigin`, rotated and lopsided."""
    return _turned(_dented_bowl, 5.12, dimension, seed)


def turned_ackley(dimension: int = 10, seed: int = 0) -> Problem:
    """`ackley`, rotated and lopsided."""
    return _turned(_rippled_funnel, 32.768, dimension, seed)


def exp_quadratic() -> Problem:
    """An exponential times a quadratic, on a feasible set in two pieces."""

    def model(x1: Tensor, x2: Tensor) -> dict[str, Tensor]:
        return {
            "f": torch.exp(x1) * (4 * x1**2 + 2 * x2**2 + 4 * x1 * x2 + 2 * x2 + 1),
            "g1": -x1 * x2,
            "g2": 1.5 + x1 * x2 - x1 - x2,
        }

    variables = {"x1": Real(-6, 6, nominal=0), "x2": Real(-6, 6, nominal=5)}
    return Problem(model, variables=variables, minimize="f", limits={"g1": (None, 10), "g2": (None, 0)})


def damped_sine() -> Problem:
    """−200 e^(−0.05x) sin x."""
    return Problem(lambda x: -200 * torch.exp(-0.05 * x) * torch.sin(x), variables={"x": (-2, 2)}, minimize="f")
