"""AC optimal power flow in polar form, as PGLib-OPF states it (Babaeinejadsarookolaee and others, arXiv 1908.02788).

A branch of admittance y, charging b and tap T = τ e^(iφ) takes in, at its two ends,

    S_from = (y + ib/2)* |V_f|²/τ² − y* V_f V_t*/T,        S_to = (y + ib/2)* |V_t|² − y* V_t V_f*/T*.

Everything is per unit, and angles are in radians.
"""

import os

import numpy as np
import torch
from torch import Tensor

from nnopt.catalog.matpower import Case, read_case
from nnopt.problem.checks import Array
from nnopt.problem.definition import Problem
from nnopt.problem.variables import Real


def _constant(values: Array) -> Tensor:
    return torch.tensor(np.ascontiguousarray(values), device="cpu")


class PowerFlow:
    """The model. Each branch counts twice, once from each end."""

    def __init__(self, case: Case) -> None:
        self.case = case
        own, tap = case.admittance + 0.5j * case.charging, case.tap
        own, mutual = (
            np.append(own / abs(tap) ** 2, own).conj(),
            -np.append(1 / tap, 1 / tap.conj()) * np.tile(case.admittance.conj(), 2),
        )
        self.own, self.mutual, self.shunt, self.demand = (
            (_constant(values.real), _constant(values.imag))
            for values in (own, mutual, case.shunt.conj(), case.demand[case.loaded])
        )
        self.first, self.second = map(_constant, case.ends)
        self.near, self.generator_bus, self.loaded = map(
            _constant, (case.ends.ravel(), case.generator_bus, case.loaded)
        )
        self.rated, self.bounded = _constant(np.flatnonzero(np.tile(case.rating, 2))), _constant(case.angle_limited)
        self.costs = _constant(case.costs)

    def __call__(
        self, voltage: Tensor, angle: Tensor, active: Tensor, reactive: Tensor, load: Tensor
    ) -> dict[str, Tensor]:
        difference = angle[:, self.first] - angle[:, self.second]
        both = voltage[:, self.first] * voltage[:, self.second]
        cosine, sine = both * difference.cos(), both * difference.sin()
        cosine, sine, squares = torch.cat([cosine, cosine], 1), torch.cat([sine, -sine], 1), voltage.square()
        near = squares[:, self.near]
        p = self.own[0] * near + self.mutual[0] * cosine - self.mutual[1] * sine
        q = self.own[1] * near + self.mutual[1] * cosine + self.mutual[0] * sine
        balance = [
            (shunt * squares)
            .index_add(1, self.near, flow)
            .index_add(1, self.loaded, demand * load)
            .index_add(1, self.generator_bus, -generated)
            for shunt, flow, demand, generated in zip(self.shunt, (p, q), self.demand, (active, reactive))
        ]
        cost = self.costs[0]
        for coefficients in self.costs[1:]:
            cost = cost * active + coefficients
        return {
            "cost": cost.sum(1),
            "active_balance": balance[0],
            "reactive_balance": balance[1],
            "squared_flow": (p.square() + q.square())[:, self.rated],
            "angle_difference": difference[:, self.bounded],
        }


def power_flow(path: str | os.PathLike[str] | None = None) -> Problem:
    """The cheapest dispatch of the grid in a MATPOWER case file. `load` scales each loaded bus's P and Q."""
    if path is None:
        raise ValueError("power_flow needs problem.path, a MATPOWER case file")
    case = read_case(path)
    turning = np.where(case.reference, 0, np.inf)
    return Problem(
        PowerFlow(case),
        variables={
            "voltage": Real(*case.voltage),
            "angle": Real(-turning, turning),
            "active": Real(*case.active),
            "reactive": Real(*case.reactive),
        },
        parameters={"load": Real(0.9, 1.1, size=len(case.loaded), nominal=1)},
        minimize="cost",
        limits={
            "active_balance": (0, 0),
            "reactive_balance": (0, 0),
            "squared_flow": (None, np.tile(case.rating[case.rating > 0], 2) ** 2),
            "angle_difference": tuple(case.angles[:, case.angle_limited]),
        },
    )
