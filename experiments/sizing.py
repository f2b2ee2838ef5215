"""Black boxes with parts from a table, small enough to search exhaustively."""

import itertools
import math

import numpy as np

import nnopt

STEEL, STRENGTH = 210e3, 235.0  # in N and mm


def sections(seed=0):
    """40 made-up sections as (area, inertia, modulus, least radius), listed by family: I, box, tube and channel."""
    random, table = np.random.default_rng(seed), {}
    # Each family's area, inertia and least radius, as multiples of the powers of its depth.
    families = {
        "I": (0.075, 0.0125, 0.11),
        "B": (0.17, 0.026, 0.39),
        "T": (0.11, 0.013, 0.34),
        "C": (0.09, 0.0135, 0.10),
    }
    for (name, shape), size in itertools.product(families.items(), range(10)):
        depth, (thick, spread, wide) = 90 * 1.17**size * random.uniform(0.96, 1.04), random.uniform(0.88, 1.12, 3)
        area, inertia = shape[0] * thick * depth**2, shape[1] * thick * spread * depth**4
        table[f"{name}{depth:.0f}"] = [area, inertia, 2 * inertia / depth, shape[2] * wide * depth]
    return table


def _column(section, length, force, moment):
    """Its utilization, with Perry and Robertson's reduction for buckling."""
    area, _, modulus, radius = section
    slender = length / radius / (math.pi * math.sqrt(STEEL / STRENGTH))
    phi = 0.5 * (1 + 0.34 * (slender - 0.2) + slender**2)
    reduction = np.minimum(1, 1 / (phi + np.sqrt(phi**2 - slender**2)))
    return (force / (reduction * area) + moment / modulus) / STRENGTH


def portal(beam, post, span, load):
    """Two pinned posts and a beam, under a line load and wind."""
    height, wind = 4000.0, 8e3
    ratio = beam[1] * height / (post[1] * span)
    corner = load * span**2 / (4 * (2 * ratio + 3))
    return {
        "mass": 7.85e-6 * (beam[0] * span + 2 * post[0] * height),
        "beam_use": np.maximum(load * span**2 / 8 - corner, corner + wind * height / 2) / beam[2] / STRENGTH,
        "post_use": _column(post, height, load * span / 2, corner + wind * height / 2),
        "sag": (5 * load * span**4 / 384 - corner * span**2 / 8) / (STEEL * beam[1]) / (span / 250),
        "sway": wind * height**2 * (2 * height / post[1] + span / beam[1]) / (12 * STEEL) / (height / 150),
    }


def floor(joist, girder, post, span, load):
    """Joists on girders on posts. Their deflections add up, and each carries the weight of those above."""
    spacing, bay, height = 1500.0, 6000.0, 3500.0
    on_joist = load / 4 + 7.7e-5 * joist[0]
    on_girder = on_joist * span / spacing + 7.7e-5 * girder[0]
    sag = 5 / 384 / STEEL * (on_joist * span**4 / joist[1] + on_girder * bay**4 / girder[1])
    return {
        "mass": 7.85e-6 * (joist[0] * span * bay / spacing + girder[0] * bay + post[0] * height),
        "joist_use": on_joist * span**2 / 8 / joist[2] / STRENGTH,
        "girder_use": on_girder * bay**2 / 8 / girder[2] / STRENGTH,
        "post_use": _column(post, height, 2 * on_girder * bay, on_girder * bay * 50),
        "sag": (sag + on_girder * bay * height / (STEEL * post[0])) / 30,
    }


FRAMES = {portal: ["beam", "post"], floor: ["joist", "girder", "post"]}


def sizing(function, seed=0):
    table, names = sections(seed), FRAMES[function]
    outputs = function(*[next(iter(table.values()))] * len(names), 5000.0, 10.0)
    return nnopt.Problem(
        nnopt.Simulator(function),
        variables={name: nnopt.Choice(table) for name in names},
        parameters={"span": (4000, 9000), "load": (6, 22)},
        minimize="mass",
        limits={name: (None, 1) for name in outputs if name != "mass"},
    )


def lightest(problem, span, load):
    """By trying every combination; infinity if none is feasible."""
    tables = [kind.table for kind in problem.variables.values()]
    rows = np.indices([len(table) for table in tables]).reshape(len(tables), -1)
    outputs = problem.model.function(*(table[row].T for table, row in zip(tables, rows)), span, load)
    return outputs["mass"].min(initial=np.inf, where=np.all([outputs[name] <= 1 for name in problem.limits], 0))
