"""Predictive control of an exothermic stirred tank (Seborg, Edgar and Mellichamp, Process Dynamics and Control).

    c′ = 1 − c − r,    T′ = 350 − T + 209.205 r + 2.092 (u − T),    r = 7.2e10 · c · exp(−8750/T),

for the concentration c, the temperature T and the coolant's temperature u, which is held over each Runge–Kutta step.
"""

import torch
from torch import Tensor

from nnopt.problem.checks import check_count, check_option
from nnopt.problem.definition import Problem
from nnopt.problem.variables import Real

STEP, MOVE_COST, HOTTEST = 0.05, 0.05, 355


def _rates(c: Tensor, t: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    reaction = 7.2e10 * c * (-8750 / t).exp()
    return 1 - c - reaction, 350 - t + 209.205 * reaction + 2.092 * (u - t)


def reactor_step(c: Tensor, t: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    """The concentration and the temperature one step on."""
    c1, t1 = _rates(c, t, u)
    c2, t2 = _rates(c + STEP / 2 * c1, t + STEP / 2 * t1, u)
    c3, t3 = _rates(c + STEP / 2 * c2, t + STEP / 2 * t2, u)
    c4, t4 = _rates(c + STEP * c3, t + STEP * t3, u)
    return c + STEP / 6 * (c1 + 2 * c2 + 2 * c3 + c4), t + STEP / 6 * (t1 + 2 * t2 + 2 * t3 + t4)


def _before(first: Tensor, values: Tensor) -> Tensor:
    return torch.cat([first[:, None], values[:, :-1]], 1)


def _cost(temperature: Tensor, u: Tensor, target: Tensor, previous_u: Tensor) -> Tensor:
    return ((temperature - target[:, None]).square() + MOVE_COST * (u - _before(previous_u, u)).square()).sum(1)


def _sparse(
    u: Tensor, c: Tensor, T: Tensor, c0: Tensor, T0: Tensor, target: Tensor, previous_u: Tensor
) -> dict[str, Tensor]:
    next_c, next_t = reactor_step(_before(c0, c), _before(T0, T), u)
    return {"cost": _cost(T, u, target, previous_u), "next_c": next_c, "next_T": next_t}


def _loop(u: Tensor, c0: Tensor, T0: Tensor, target: Tensor, previous_u: Tensor) -> dict[str, Tensor]:
    c, t, temperatures = c0, T0, []
    for coolant in u.unbind(1):
        c, t = reactor_step(c, t, coolant)
        temperatures.append(t)
    temperature = torch.stack(temperatures, 1)
    return {"cost": _cost(temperature, u, target, previous_u), "T": temperature}


def reactor(form: str = "sparse", steps: int = 20) -> Problem:
    """The coolant temperatures that best bring the tank from (c0, T0) to a target temperature.

    In the "sparse" form each step's state is a variable too, under equalities. The "loop" form simulates them.
    """
    check_option(form, "form", ["sparse", "loop"])
    check_count(steps, "steps")
    parameters = {
        "c0": Real(0.4, 0.95, nominal=0.877),
        "T0": Real(318, 352, nominal=324.5),
        "target": Real(325, 350, nominal=350),
        "previous_u": Real(270, 330, nominal=300),
    }
    variables = {"u": Real(270, 330, size=steps)}
    if form == "loop":
        return Problem(
            _loop, variables=variables, parameters=parameters, minimize="cost", limits={"T": (None, HOTTEST)}
        )
    variables |= {"c": Real(0, 1, size=steps), "T": Real(300, HOTTEST, size=steps)}
    limits = {"next_c": ("c", "c"), "next_T": ("T", "T")}
    return Problem(_sparse, variables=variables, parameters=parameters, minimize="cost", limits=limits)
