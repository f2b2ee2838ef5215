"""Problems with several objectives, and one with a part table."""

import math
from functools import partial

import numpy as np
import torch

from nnopt import Choice, Problem, Real, catalog


def zdt(number):
    """Zitzler, Deb and Thiele's first three: a convex front, a concave one, and one in five pieces."""

    def model(x):
        f1, g = x[:, 0], 1 + 9 * x[:, 1:].mean(-1)
        ratio = f1 / g
        shape = 1 - ratio**2 if number == 2 else 1 - ratio.sqrt()
        return {"f1": f1, "f2": g * (shape - ratio * torch.sin(10 * math.pi * f1) if number == 3 else shape)}

    return Problem(model, variables={"x": Real(0, 1, size=30)}, minimize="f1")


def osy():
    """Osyczka and Kundu's: five stretches, each on other limits."""

    def model(x1, x2, x3, x4, x5, x6):
        return {
            "f1": -(25 * (x1 - 2) ** 2 + (x2 - 2) ** 2 + (x3 - 1) ** 2 + (x4 - 4) ** 2 + (x5 - 1) ** 2),
            "f2": x1**2 + x2**2 + x3**2 + x4**2 + x5**2 + x6**2,
            "g1": x1 + x2,
            "g2": x2 - x1,
            "g3": x1 - 3 * x2,
            "g4": (x3 - 3) ** 2 + x4,
            "g5": (x5 - 3) ** 2 + x6,
        }

    variables = {"x1": (0, 10), "x2": (0, 10), "x3": (1, 5), "x4": (0, 6), "x5": (1, 5), "x6": (0, 10)}
    limits = {"g1": (2, 6), "g2": (None, 2), "g3": (None, 2), "g4": (None, 4), "g5": (4, None)}
    return Problem(model, variables=variables, minimize="f1", limits=limits)


def kursawe():
    """Kursawe's: a point and three pieces, over many local optima."""

    def model(x):
        distances = (x[:, :-1] ** 2 + x[:, 1:] ** 2).sqrt()
        return {"f1": -10 * torch.exp(-0.2 * distances).sum(-1), "f2": (x.abs() ** 0.8 + 5 * torch.sin(x**3)).sum(-1)}

    return Problem(model, variables={"x": Real(-5, 5, size=3)}, minimize="f1")


def tanaka():
    """Tanaka's: the front is the wavy, broken edge of a limit."""

    def model(x, y):
        wave = x**2 + y**2 - 0.1 * torch.cos(16 * torch.atan2(x, y))
        return {"f1": x, "f2": y, "wave": wave, "disc": (x - 0.5) ** 2 + (y - 0.5) ** 2}

    limits = {"wave": (1, None), "disc": (None, 0.5)}
    return Problem(model, variables={"x": (0, math.pi), "y": (0, math.pi)}, minimize="f1", limits=limits)


def dtlz2():
    """Deb, Thiele, Laumanns and Zitzler's second: an eighth of a sphere."""

    def model(x):
        radius, (a, b) = 1 + (x[:, 2:] - 0.5).square().sum(-1), (math.pi / 2 * x[:, :2]).unbind(-1)
        return {"f1": radius * a.cos() * b.cos(), "f2": radius * a.cos() * b.sin(), "f3": radius * a.sin()}

    return Problem(model, variables={"x": Real(0, 1, size=12)}, minimize="f1")


FRONTS = {
    "ibeam": (catalog.ibeam, ["area", "deflection"]),
    "welded_beam": (catalog.welded_beam, ["cost", "deflection"]),
    "truss18": (catalog.truss18, ["weight", "tip"]),
    **{f"ZDT{number}": (partial(zdt, number), ["f1", "f2"]) for number in (1, 2, 3)},
    "OSY": (osy, ["f1", "f2"]),
    "Kursawe": (kursawe, ["f1", "f2"]),
    "Tanaka": (tanaka, ["f1", "f2"]),
    "DTLZ2": (dtlz2, ["f1", "f2", "f3"]),
}


def made_up_sections():
    """42 I-sections, in kg/m, cm², cm³ and cm⁴."""
    rows = {}
    for depth in range(10, 52, 3):
        for width, flange in ((0.45, 0.035), (0.6, 0.045), (0.9, 0.06)):
            b, tf, tw = width * depth, 0.3 + flange * depth / 2, 0.25 + 0.014 * depth
            area, inertia = 2 * b * tf + tw * (depth - 2 * tf), (b * depth**3 - (b - tw) * (depth - 2 * tf) ** 3) / 12
            properties = {"mass": 0.785 * area, "area": area, "modulus": 2 * inertia / depth, "inertia": inertia}
            rows[f"I {depth}x{b:.0f}"] = properties
    return rows


def portal(beam, column, span, height, load):
    """A pinned portal frame under a uniform load, in m and kN."""
    corner = load * span**2 / (12 + 8 * beam["inertia"] * height / (column["inertia"] * span))
    middle = load * span**2 / 8 - corner
    return {
        "mass": beam["mass"] * span + 2 * column["mass"] * height,
        "beam_stress": 1e3 * middle / beam["modulus"],
        "column_stress": 1e3 * corner / column["modulus"] + 5 * load * span / column["area"],
        "sag": (5 * load * span**2 / 48 - corner) * span / (16.8 * beam["inertia"]),
    }


def portal_frame():
    sections = Choice(made_up_sections())
    return Problem(
        portal,
        variables={"beam": sections, "column": sections},
        parameters={"span": Real(4, 16, nominal=9), "height": Real(3, 7, nominal=4), "load": Real(5, 40, nominal=15)},
        minimize="mass",
        limits={"beam_stress": (None, 160), "column_stress": (None, 160), "sag": (None, 1 / 300)},
    )


def lightest_portal(span, height, load):
    """By exhaustive search in NumPy; infinity where no frame will do."""
    rows = list(made_up_sections().values())
    table = {title: np.array([row[title] for row in rows]) for title in rows[0]}
    beam, column = ({title: cells.reshape(shape) for title, cells in table.items()} for shape in ((-1, 1, 1), (-1, 1)))
    found = portal(beam, column, span, height, load)
    fits = (found["beam_stress"] <= 160) & (found["column_stress"] <= 160) & (found["sag"] <= 1 / 300)
    return np.where(fits, found["mass"], np.inf).min((0, 1))
