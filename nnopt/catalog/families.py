"""Families of problems, for predictors: the TVP paper's examples, the DC3 benchmark, and a battery."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from nnopt.problem.checks import Array
from nnopt.problem.definition import Problem
from nnopt.problem.variables import Real


def tvp_parabola() -> Problem:
    """The TVP paper's illustration, on ranges of our own."""

    def model(x: Tensor, a1: Tensor, a2: Tensor) -> Tensor:
        return a1 * x**2 + a2 * x

    parameters = {"a1": Real(1, 10, nominal=1), "a2": Real(-10, 10, nominal=2)}
    return Problem(model, variables={"x": (-5, 2)}, parameters=parameters, minimize="y")


def tvp_wave() -> Problem:
    """The TVP paper's example 1: a growing or decaying wave, with up to seven minima."""

    def model(x: Tensor, a1: Tensor, a2: Tensor, a3: Tensor, a4: Tensor, a5: Tensor) -> Tensor:
        return a1 * torch.exp(-a2 * x) + a3 * torch.exp(-a4 * x) * torch.sin(a5 * x)

    reach, nominal = (0.2, 0.3, 0.6, 0.5, 2), (0.12, 0.213, 0.54, 0.17, 1.23)
    parameters = {f"a{i + 1}": Real(-reach[i], reach[i], nominal=nominal[i]) for i in range(5)}
    return Problem(model, variables={"x": (0, 20)}, parameters=parameters, minimize="y")


def tvp_quadratic() -> Problem:
    """The TVP paper's example 2: any quadratic on a square, whose optimum jumps between corners."""

    def model(x1: Tensor, x2: Tensor, a1: Tensor, a2: Tensor, a3: Tensor, a4: Tensor, a5: Tensor) -> Tensor:
        return a1 * x1**2 + a2 * x2**2 + a3 * x1 * x2 + a4 * x1 + a5 * x2 + 5

    parameters = {f"a{i + 1}": Real(-10, 10, nominal=value) for i, value in enumerate((3, 4, 4, 4, 5))}
    return Problem(model, variables={"x1": (-5, 5), "x2": (-5, 5)}, parameters=parameters, minimize="y")


def dc3_data() -> dict[str, Array]:
    """The benchmark of Donti, Rolnick and Kolter (ICLR 2021). Its test set is the last 833 rows of X."""
    random = np.random.RandomState(17)
    data = {
        "q": random.random_sample(100),
        "p": random.random_sample(100),
        "A": random.normal(size=(50, 100)),
        "X": random.uniform(-1, 1, size=(10_000, 50)),
        "G": random.normal(size=(50, 100)),
    }
    return data | {"h": np.abs(data["G"] @ np.linalg.pinv(data["A"])).sum(1)}


def _dc3(bend: Callable[[Tensor], Tensor]) -> Problem:
    data = dc3_data()
    q, p, A, G = (torch.from_numpy(data[name]) for name in "qpAG")

    def model(y: Tensor) -> dict[str, Tensor]:
        return {"cost": (y * y) @ (q / 2) + bend(y) @ p, "Ay": y @ A.T, "Gy": y @ G.T}

    return Problem(
        model,
        variables={"y": Real(-10, 10, size=100)},
        parameters={"x": Real(-1, 1, size=50, nominal=0)},
        minimize="cost",
        limits={"Ay": ("x", "x"), "Gy": (None, data["h"])},
        linear=("Ay", "Gy"),
    )


def dc3_convex() -> Problem:
    """½ Σ q y² + p·y, with A y = x and G y ≤ h."""
    return _dc3(lambda y: y)


def dc3_nonconvex() -> Problem:
    """½ Σ q y² + p·sin y, with A y = x and G y ≤ h."""
    return _dc3(torch.sin)


def battery_prices(days: int, seed: int = 0) -> Array:
    """Made-up days (days, 24) of prices per kWh: morning and evening peaks, a solar dip, and drifting noise."""
    random, hours = np.random.default_rng(seed), np.arange(24)

    def bump(height: float, hour: float, width: float) -> Array:
        center = random.normal(hour, 0.7, (days, 1))
        return random.uniform(0.2, 1, (days, 1)) * height * np.exp(-(((hours - center) / width) ** 2))

    noise = random.normal(0, 0.003, (days, 24)).cumsum(1)
    prices = random.uniform(0.06, 0.14, (days, 1)) + bump(0.1, 8, 2) + bump(0.22, 19, 2.5) - bump(0.09, 13, 3)
    return np.clip(prices + noise, -0.1, 0.5)  # type: ignore[no-any-return]


def battery() -> Problem:
    """A day's most profitable dispatch of a 10 kWh, 3 kW battery that starts and ends half full.

    Positive power charges it. Wear and losses cost in proportion to the square of the power.
    """

    def model(power: Tensor, prices: Tensor) -> dict[str, Tensor]:
        charge = 5 + power.cumsum(-1)
        profit = -(prices * power).sum(-1) - 0.004 * power.square().sum(-1)
        return {"profit": profit, "charge": charge[:, :-1], "final_charge": charge[:, -1]}

    return Problem(
        model,
        variables={"power": Real(-3, 3, size=24)},
        parameters={"prices": Real(-0.1, 0.5, size=24, nominal=battery_prices(1)[0])},
        maximize="profit",
        limits={"charge": (1, 10), "final_charge": (5, 5)},
        linear=("charge", "final_charge"),
    )
