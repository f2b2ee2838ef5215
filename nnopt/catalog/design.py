"""Classic engineering design problems."""

import math

import torch
from torch import Tensor

from nnopt.problem.definition import Problem
from nnopt.problem.variables import Choice, Integer, Real

Outputs = dict[str, Tensor]


def ibeam() -> Problem:
    """The stiffest simply supported I-beam within an area and a bending stress. Units: cm and kN."""

    def model(h: Tensor, b: Tensor, tw: Tensor, tf: Tensor, load: Tensor, side_load: Tensor, length: Tensor) -> Outputs:
        web, flanges = h - 2 * tf, 2 * b * tf
        # Twelve times the second moments of area, about the strong and the weak axis.
        strong = tw * web**3 + flanges * (4 * tf**2 + 3 * h * web)
        weak = web * tw**3 + flanges * b**2
        return {
            "deflection": load * length**3 / (4 * 2e4 * strong),
            "area": flanges + tw * web,
            "stress": 1.5 * length * (load * h / strong + side_load * b / weak),
        }

    return Problem(
        model,
        variables={"h": (10, 80), "b": (10, 50), "tw": (0.9, 5), "tf": (0.9, 5)},
        parameters={
            "load": Real(200, 700, nominal=600),
            "side_load": Real(20, 60, nominal=50),
            "length": Real(150, 250, nominal=200),
            "max_area": Real(200, 500, nominal=300),
            "max_stress": Real(6, 16, nominal=6),
        },
        minimize="deflection",
        limits={"area": (None, "max_area"), "stress": (None, "max_stress")},
    )


def four_variable() -> Problem:
    """Our stand-in for the policy paper's second example, whose formulas are not available."""

    def model(x1: Tensor, x2: Tensor, x3: Tensor, x4: Tensor) -> Outputs:
        return {
            "f": (x1 - 2) ** 2 * (x4 - 6) ** 2 + (x2 - 2) ** 2 + (x3 - 4) ** 2,
            "sum": x1 + x2 + x3 + x4,
            "product": x1 * x2 * x3 + x4,
        }

    variables = {"x1": (0, 4), "x2": (0, 5), "x3": (0, 4), "x4": (0, 6)}
    return Problem(model, variables=variables, minimize="f", limits={"sum": (None, 9), "product": (None, 20)})


def spring() -> Problem:
    """The lightest coil spring: wire diameter d, coil diameter D and N coils."""

    def model(d: Tensor, D: Tensor, N: Tensor) -> Outputs:
        return {
            "weight": (N + 2) * D * d**2,
            "deflection": D**3 * N / (71785 * d**4),
            "shear": (4 * D**2 - d * D) / (12566 * (D * d**3 - d**4)) + 1 / (5108 * d**2),
            "surge": 140.45 * d / (D**2 * N),
            "diameter": D + d,
        }

    return Problem(
        model,
        variables={"d": (0.05, 2), "D": (0.25, 1.3), "N": (2, 15)},
        minimize="weight",
        limits={"deflection": (1, None), "shear": (None, 1), "surge": (1, None), "diameter": (None, 1.5)},
    )


def three_bar_truss() -> Problem:
    """The least volume of a symmetric three-bar truss. Stresses are shares of the allowed one."""

    def model(x1: Tensor, x2: Tensor) -> Outputs:
        root = math.sqrt(2)
        q = root * x1**2 + 2 * x1 * x2
        stress = torch.stack([(root * x1 + x2) / q, x2 / q, 1 / (x1 + root * x2)], -1)
        return {"volume": 100 * (2 * root * x1 + x2), "stress": stress}

    return Problem(model, variables={"x1": (0, 1), "x2": (0, 1)}, minimize="volume", limits={"stress": (None, 1)})


def cantilever() -> Problem:
    """The lightest cantilever of five hollow square sections, under a limit on the tip's deflection."""

    def model(x: Tensor) -> Outputs:
        sections = x.unbind(-1)
        terms = [c / section**3 for c, section in zip((61, 37, 19, 7, 1), sections)]
        return {"weight": 0.0624 * sum(sections[1:], sections[0]), "deflection": sum(terms[1:], terms[0])}

    return Problem(model, variables={"x": Real(0.01, 100, size=5)}, minimize="weight", limits={"deflection": (None, 1)})


def welded_beam() -> Problem:
    """The cheapest welded cantilever: weld size h and length l, bar height t and width b. Inches, pounds."""
    young, shear_modulus = 30e6, 12e6

    def model(h: Tensor, l: Tensor, t: Tensor, b: Tensor, load: Tensor, length: Tensor) -> Outputs:
        throat, arm = math.sqrt(2) * h * l, (h + t) ** 2 / 4
        radius = (l**2 / 4 + arm) ** 0.5
        direct = load / throat
        twisting = load * (length + l / 2) * radius / (2 * throat * (l**2 / 12 + arm))
        bar = 0.04811 * t * b * (length + l)
        slender = 1 - t / (2 * length) * math.sqrt(young / (4 * shear_modulus))
        return {
            "cost": 1.10471 * h**2 * l + bar,
            "shear": (direct**2 + direct * twisting * l / radius + twisting**2) ** 0.5,
            "bending": 6 * load * length / (b * t**2),
            "material": 0.10471 * h**2 + bar,
            "deflection": 4 * load * length**3 / (young * t**3 * b),
            "buckling_load": 4.013 * young * t * b**3 / (6 * length**2) * slender,
        }

    return Problem(
        model,
        variables={"h": (0.1, 2), "l": (0.1, 10), "t": (0.1, 10), "b": (0.1, 2)},
        parameters={"load": Real(3000, 9000, nominal=6000), "length": Real(10, 18, nominal=14)},
        minimize="cost",
        limits={
            "shear": (None, 13600),
            "bending": (None, 30000),
            "h": (0.125, "b"),
            "material": (None, 5),
            "deflection": (None, 0.25),
            "buckling_load": ("load", None),
        },
    )


def pressure_vessel(continuous: bool = False) -> Problem:
    """The cheapest vessel of a given volume. Shell s and head t come in sixteenths of an inch."""

    def model(s: Tensor, t: Tensor, R: Tensor, L: Tensor) -> Outputs:
        return {
            "cost": 0.6224 * s * R * L + 1.7781 * t * R**2 + 3.1661 * s**2 * L + 19.84 * s**2 * R,
            "shell_needed": 0.0193 * R,
            "head_needed": 0.00954 * R,
            "volume": math.pi * R**2 * L + 4 * math.pi * R**3 / 3,
        }

    plate = Real(0.0625, 6.1875) if continuous else Choice([0.0625 * n for n in range(1, 100)])
    return Problem(
        model,
        variables={"s": plate, "t": plate, "R": (10, 200), "L": (10, 200)},
        minimize="cost",
        limits={"shell_needed": (None, "s"), "head_needed": (None, "t"), "volume": (1_296_000, None)},
    )


def gear_train() -> Problem:
    """Four tooth counts whose ratio is nearest to 1 / 6.931."""

    def model(x1: Tensor, x2: Tensor, x3: Tensor, x4: Tensor) -> Outputs:
        return {"error": (1 / 6.931 - x2 * x3 / (x1 * x4)) ** 2}

    return Problem(model, variables={f"x{i}": Integer(12, 60) for i in (1, 2, 3, 4)}, minimize="error")


def concrete_beam() -> Problem:
    """The cheapest reinforced concrete beam: steel area A from a catalog, whole b, and h."""

    def model(A: Tensor, b: Tensor, h: Tensor) -> Outputs:
        return {
            "cost": 29.4 * A + 0.6 * b * h,
            "aspect": b / h,
            "demand": 180 + 7.375 * A**2 / h,
            "capacity": A * b,
        }

    areas = Choice([6, 6.16, 6.32, 6.6, 7, 7.11, 7.2, 7.8, 7.9, 8, 8.4])
    return Problem(
        model,
        variables={"A": areas, "b": Integer(28, 40), "h": (5, 10)},
        minimize="cost",
        limits={"aspect": (None, 4), "demand": (None, "capacity")},
    )


def speed_reducer() -> Problem:
    """Golinski's lightest gearbox. Every limited output is a share of what is allowed."""

    def model(b: Tensor, m: Tensor, z: Tensor, l1: Tensor, l2: Tensor, d1: Tensor, d2: Tensor) -> Outputs:
        pinion = m * z
        gears = 0.7854 * b * m**2 * (3.3333 * z**2 + 14.9334 * z - 43.0934) - 1.508 * b * (d1**2 + d2**2)
        return {
            "weight": gears + 7.4777 * (d1**3 + d2**3) + 0.7854 * (l1 * d1**2 + l2 * d2**2),
            "tooth_bending": 27 / (b * m * pinion),
            "tooth_contact": 397.5 / (b * pinion**2),
            "deflection1": 1.93 * l1**3 / (pinion * d1**4),
            "deflection2": 1.93 * l2**3 / (pinion * d2**4),
            "stress1": ((745 * l1 / pinion) ** 2 + 16.9e6) ** 0.5 / (110 * d1**3),
            "stress2": ((745 * l2 / pinion) ** 2 + 157.5e6) ** 0.5 / (85 * d2**3),
            "pinion": pinion / 40,
            "narrowness": 5 * m / b,
            "wideness": b / (12 * m),
            "seat1": (1.5 * d1 + 1.9) / l1,
            "seat2": (1.1 * d2 + 1.9) / l2,
        }

    limited = (
        "tooth_bending tooth_contact deflection1 deflection2 stress1 stress2 pinion narrowness wideness seat1 seat2"
    )
    return Problem(
        model,
        variables={
            "b": (2.6, 3.6),
            "m": (0.7, 0.8),
            "z": Integer(17, 28),
            "l1": (7.3, 8.3),
            "l2": (7.3, 8.3),
            "d1": (2.9, 3.9),
            "d2": (5, 5.5),
        },
        minimize="weight",
        limits=dict.fromkeys(limited.split(), (None, 1)),
    )
