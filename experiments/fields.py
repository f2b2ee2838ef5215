"""Families from other fields: `Local()` and IPOPT, from the same random starts.

Nothing was tuned on the first five. `parking` led to the second try under a high barrier.
"""

import math

import numpy as np
import torch

import nnopt
from experiments.common import duration, experiment, timed
from experiments.nonlinear_peers import Peer
from experiments.references import as_table, gap, meets_limits, sample
from nnopt import Problem, Real


def _data(seed, *shape):
    return torch.from_numpy(np.random.default_rng(seed).uniform(size=shape))


def growth(years=60):
    """Economics: Ramsey's consumption plan, with a floor on investment and no upper bounds."""
    discount = 0.96 ** torch.arange(years, dtype=torch.float64)

    def model(consumption, capital, first, share, aversion):
        before, power = torch.cat([first[:, None], capital[:, :-1]], 1), 1 - aversion[:, None]
        investment = before ** share[:, None] - consumption
        return {
            "welfare": (discount * consumption**power / power).sum(1),
            "next": 0.92 * before + investment,
            "investment": investment,
            "legacy": capital[:, -1],
        }

    return Problem(
        model,
        variables=dict.fromkeys(["consumption", "capital"], Real(0.01, None, size=years, nominal=1)),
        parameters={"first": (0.5, 6), "share": (0.25, 0.4), "aversion": (1.5, 4)},
        maximize="welfare",
        limits={"next": ("capital", "capital"), "investment": (0.02, None), "legacy": (2, None)},
    )


def portfolio(assets=40, factors=5):
    """Finance: the best Sharpe ratio after market impact, with a cap on each asset's share of the risk."""
    exposure, own, mean = (
        0.3 * (_data(1, assets, factors) - 0.3),
        0.01 + 0.04 * _data(2, assets),
        0.12 * _data(3, assets),
    )

    def model(weights, impact, cap):
        risks = weights * (weights @ exposure @ exposure.T + own * weights)
        gain = weights @ mean - impact * (weights + 1e-3).pow(1.5).sum(1)
        return {
            "sharpe": gain / risks.sum(1).sqrt(),
            "total": weights.sum(1),
            "excess": risks - (cap * risks.sum(1))[:, None],
        }

    return Problem(
        model,
        variables={"weights": Real(0, 0.3, size=assets)},
        parameters={"impact": (0, 0.1), "cap": (0.04, 0.15)},
        maximize="sharpe",
        limits={"total": (1, 1), "excess": (None, 0)},
    )


def water(side=4):
    """Hydraulics: the cheapest pipes for a looped grid, with Hazen and Williams's head loss."""
    nodes = np.arange(side**2).reshape(side, side)
    ends = np.hstack([[nodes[:, :-1].ravel(), nodes[:, 1:].ravel()], [nodes[:-1].ravel(), nodes[1:].ravel()]])
    incidence = torch.from_numpy(np.eye(side**2)[ends[1]] - np.eye(side**2)[ends[0]])[:, 1:]  # node 0 is the reservoir
    fed, lengths = torch.from_numpy(ends[0] == 0), 300 + 700 * _data(4, ends.shape[1])

    def model(diameter, flow, head, demand, source):
        loss = 10.67 * lengths * flow * (flow.square() + 1e-6) ** 0.426 / (130**1.852 * diameter**4.87)
        return {
            "cost": (lengths * diameter**1.5).sum(1),
            "supply": flow @ incidence,
            "friction": loss + head @ incidence.T - fed * source[:, None],
        }

    pipes, users = incidence.shape
    return Problem(
        model,
        variables={"diameter": Real(0.1, 0.8, pipes), "flow": Real(-0.6, 0.6, pipes), "head": Real(30, 80, users)},
        parameters={"demand": Real(0.01, 0.04, users), "source": (50, 70)},
        minimize="cost",
        limits={"supply": ("demand", "demand"), "friction": (0, 0)},
    )


def parking(steps=40):
    """Robotics: a car that drives round a pillar to a pose, with the least effort."""

    def model(state, control, goal, pillar):
        (x, y, heading, speed), (push, steer) = state[:, :-1].unbind(-1), control.unbind(-1)
        rates = torch.stack([speed * heading.cos(), speed * heading.sin(), speed * steer.tan() / 2.5, push], -1)
        return {
            "effort": control.square().sum((1, 2)) + 0.05 * speed.square().sum(1),
            "motion": state[:, 1:] - state[:, :-1] - 0.25 * rates,
            "first": state[:, 0],
            "pose": state[:, -1, :3],
            "rest": state[:, -1, 3],
            "clearance": (x - pillar[:, :1]).square() + (y - pillar[:, 1:]).square(),
        }

    reach = np.array([20, 20, math.pi, 4])
    return Problem(
        model,
        variables={"state": Real(-reach, reach, (steps + 1, 4)), "control": Real([-2, -0.6], [2, 0.6], (steps, 2))},
        parameters={"goal": Real([10, -3, -0.5], [14, 3, 0.5]), "pillar": Real([5, -1], [7, 1])},
        minimize="effort",
        limits={"motion": (0, 0), "first": (0, 0), "pose": ("goal", "goal"), "rest": (0, 0), "clearance": (1.5, None)},
    )


def radio(links=12):
    """Communications: transmit powers for the most bits per joule, with a least rate on each link."""
    crosstalk = 0.05 * _data(5, links, links) ** 4 * (1 - torch.eye(links))

    def model(power, gain, least):
        rate = (1 + gain * power / (1e-3 + power @ crosstalk)).log2()
        return {"efficiency": rate.sum(1) / (1 + power.sum(1)), "rate": rate}

    return Problem(
        model,
        variables={"power": Real(0, 1, size=links)},
        parameters={"gain": Real(0.2, 1.5, size=links), "least": (0.5, 2)},
        maximize="efficiency",
        limits={"rate": ("least", None)},
    )


def predators(seasons=60):
    """Ecology: the rates of Lotka and Volterra's equations from noisy counts, with every season's state unknown too."""
    counts = [torch.tensor([1.5, 0.6], dtype=torch.float64)]
    for _ in range(seasons - 1):
        prey, hunters = counts[-1]
        counts.append(counts[-1] * (0.2 * torch.stack([1.1 - 0.9 * hunters, 0.6 * prey - 0.8])).exp())
    counts = torch.stack(counts)

    def model(animals, rates, noise):
        (prey, hunters), (birth, loss, gain, death) = animals[:, :-1].unbind(-1), rates[..., None].unbind(1)
        change = torch.stack([birth - loss * hunters, gain * prey - death], -1)
        return {
            "misfit": (animals.log() - counts.log() - noise).square().sum((1, 2)),
            "dynamics": animals[:, 1:] - animals[:, :-1] * (0.2 * change).exp(),
        }

    return Problem(
        model,
        variables={"animals": Real(0.01, 10, size=(seasons, 2)), "rates": Real(0, 3, size=4)},
        parameters={"noise": Real(-0.3, 0.3, size=(seasons, 2))},
        minimize="misfit",
        limits={"dynamics": (0, 0)},
    )


FAMILIES = [growth, portfolio, water, radio, predators, parking]


def compare(problem, count):
    space = problem.spaces(torch.device("cpu"))[0]
    parameters = sample(problem, count)
    starts = space.from_unit(torch.from_numpy(np.random.default_rng(2).uniform(0.1, 0.9, (space.size, count))))
    theirs, seconds = Peer(problem, "ipopt", tolerance=1e-9).solve(as_table(parameters), starts.T.numpy())

    def run():
        # A seed for each case keeps it from borrowing its neighbors' designs, which IPOPT cannot do.
        return nnopt.solve(problem, nnopt.Local(), parameters=parameters, start=space.decode(starts), seed=range(count))

    run()
    result, ours = timed(run)
    gaps = gap(result, theirs)[np.isfinite(theirs)]
    return {
        "variables": space.size,
        "IPOPT solves": int(np.isfinite(theirs).sum()),
        "`Local()` solves": int((meets_limits(result) & (result.status == nnopt.Status.CONVERGED)).sum()),
        "better optimum": int((gaps < -1e-5).sum()),
        "worse optimum": int((np.isfinite(gaps) & (gaps > 1e-5)).sum()),
        "IPOPT": duration(seconds),
        "`Local()`": duration(ours / count),
    }


@experiment("fields")
def main(config, size, report):
    families = FAMILIES[: size.families]
    report.table("fields", [{"family": make.__name__} | compare(make(), size.cases) for make in families])


if __name__ == "__main__":
    main()
