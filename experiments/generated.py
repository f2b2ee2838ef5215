"""Problems made to trip a verdict, and judges that use nothing of nnopt's but its answers.

Every formula takes NumPy arrays and tensors alike. The judges differentiate it by the complex step.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize

import nnopt

TOLERANCE = 1e-8
REACHES = (3.0, 1e3, 1e9, 1e20)
UNITS = (1e-9, 1e-3, 1.0, 1e6)


def _exp(value):
    return value.exp() if torch.is_tensor(value) else np.exp(value)


# Of designs x (N, n), with weights w and a center c, each (n,), and a steepness k.
OBJECTIVES = {
    "bowl": lambda x, w, c, k: (w * (x - c) ** 2).sum(-1),
    "raised bowl": lambda x, w, c, k: 1e3 + (w * (x - c) ** 2).sum(-1),
    "slope": lambda x, w, c, k: (w * c * x).sum(-1),
    "power": lambda x, w, c, k: 1 + (w * (x - c) ** (2 * k)).sum(-1),
    "exponentials": lambda x, w, c, k: (_exp(k * w * (x - c)) + _exp(c - x)).sum(-1),
    "poles": lambda x, w, c, k: (w / x**2 + (x - c) ** 2).sum(-1),
    "valley": lambda x, w, c, k: (x[:, 0] - c[0]) ** 2 + 10 * k * ((x[:, 1:] - x[:, :-1] ** 2) ** 2).sum(-1),
}
OUTPUTS = {
    "plane": lambda x, w, c, k: (w * c * x).sum(-1),
    "ball": lambda x, w, c, k: (w * (x - c) ** 2).sum(-1),
    "exponential": lambda x, w, c, k: _exp(k * (w * c * x).sum(-1) / 2),
    "power": lambda x, w, c, k: (w * (x - c) ** (4 * k)).sum(-1),
    "pole": lambda x, w, c, k: (w / (x - c) ** 2).sum(-1),
    "product": lambda x, w, c, k: (w * x).prod(-1),
}


@dataclass(frozen=True)
class Formula:
    kind: str
    weights: tuple[float, ...]
    center: tuple[float, ...]
    steepness: int
    unit: float

    def __call__(self, table, x):
        make = x.new_tensor if torch.is_tensor(x) else np.array
        return self.unit * table[self.kind](x, make(self.weights), make(self.center), self.steepness)


@dataclass(frozen=True)
class Limit:
    formula: Formula
    sense: str  # "<=", ">=" or "="
    level: float
    folded: bool  # the level is subtracted in the model, which leaves a limit of 0

    @property
    def end(self):
        return 0.0 if self.folded else self.level

    def output(self, x):
        return self.formula(OUTPUTS, x) - (self.level - self.end)

    def residual(self, x):
        return (self.output(x) - self.end) * (-1 if self.sense == ">=" else 1)

    def excess(self, x):
        return abs(self.residual(x)) if self.sense == "=" else self.residual(x)


@dataclass(frozen=True)
class Case:
    objective: Formula
    limits: tuple[Limit, ...]
    low: float
    high: float
    witness: tuple[float, ...]  # the design from which the levels were taken

    def outputs(self, x):
        return {"f": self.objective(OBJECTIVES, x)} | {f"g{i}": limit.output(x) for i, limit in enumerate(self.limits)}

    def problem(self, model=None, low=None, high=None):
        limits = {
            f"g{i}": (None if limit.sense == "<=" else limit.end, None if limit.sense == ">=" else limit.end)
            for i, limit in enumerate(self.limits)
        }
        box = nnopt.Real(self.low if low is None else low, self.high if high is None else high, len(self.witness))
        return nnopt.Problem(model or self.outputs, variables={"x": box}, minimize="f", limits=limits)

    def black_box(self):
        return self.problem(nnopt.Simulator(np.errstate(all="ignore")(self.outputs), vectorized=True))


def generate(pick, uniform):
    """`pick(options)` gives one of them, and `uniform(low, high)` a number: from a seed, or from Hypothesis."""
    size = pick((1, 2, 3, 4))

    def numbers(low, high):
        return tuple(uniform(low, high) for _ in range(size))

    def formula(table):
        center = tuple(pick((1, -1)) * value for value in numbers(0.1, 2))
        return Formula(pick(tuple(table)), numbers(0.5, 2), center, pick((1, 2, 5, 10)), pick(UNITS))

    witness, limits = numbers(0.2, 2.5), []
    for _ in range(pick((1, 0, 2, 3, 1, 2))):
        output = formula(OUTPUTS)
        with np.errstate(all="ignore"):
            level = float(output(OUTPUTS, np.array([witness]))[0])
        # The witness meets most limits. A level of the other sign is often out of any design's reach.
        level *= pick((1,) * 9 + (-1,))
        if 1e-100 < abs(level) < 1e100:
            limits.append(Limit(output, pick(("<=", ">=", "<=", "=")), level, pick((False, True))))
    reach = pick(REACHES)
    return Case(formula(OBJECTIVES), tuple(limits), pick((-reach, 0.0, 1e-3)), reach, witness)


def from_seed(seed):
    random = np.random.default_rng(seed)
    return generate(lambda options: options[random.integers(len(options))], random.uniform)


def gradient(function, x):
    step = 1e-30 * np.maximum(np.abs(x), 1e-30)
    return function(x + 1j * np.diag(step)).imag / step


def allowance(limit, x):
    """What docs/problems.md allows: a share of the limit, or for a limit near 0, of its terms, up to a cap."""
    terms = np.abs(np.nan_to_num(gradient(limit.output, x) * x)).sum()
    equality = limit.sense == "="
    if abs(limit.end) >= (1e-4 * min(terms, 1) if equality else TOLERANCE * min(1e-4 * terms, 1)) and limit.end:
        return TOLERANCE * abs(limit.end)
    return min(
        TOLERANCE * max(abs(limit.level), terms * (1 if equality and limit.folded else 1e-4)),
        1e-6 if equality else TOLERANCE,
    )


@np.errstate(all="ignore")
def meets_limits(case, x):
    """By the model's own outputs. It runs on tensors, since NumPy may round a steep output the other way."""
    return all(float(limit.excess(torch.tensor(x)[None])) <= allowance(limit, x) for limit in case.limits)


def verdicts_by_box(case, designs):
    """For boxes from the tightest that holds these designs (N, n) to ±1e20: nnopt's verdict on each design."""

    def model(x, given):
        return case.outputs(x) | {"f": (x - given).abs().sum(-1)}

    verdicts, size = [], designs.shape[1]
    for reach in (0, *REACHES):
        plain = case.problem(
            None, np.minimum(designs.min(0), -reach or np.inf), np.maximum(designs.max(0), reach or -np.inf)
        )
        parameters = {"given": nnopt.Real(-1e20, 1e20, size)}
        problem = nnopt.Problem(
            model, variables=plain.variables, parameters=parameters, minimize="f", limits=plain.limits
        )
        # Nothing beats a feasible start here. The callback ends the run once the box has been probed.
        result = nnopt.solve(problem, nnopt.Local(), parameters={"given": designs}, start={"x": designs}, callback=bool)
        verdicts.append((result.feasible & (result.objective == 0)).numpy())
    return np.array(verdicts)


@np.errstate(all="ignore")
def better_nearby(case, x):
    """A design within 1% of `x` that SLSQP finds to be better, and no less feasible; or None."""
    radius = 0.01 * np.maximum(np.abs(x), 1e-3)

    def scaled(function):
        """About `x`, in units of the radius and of the function's own slope."""
        unit = np.abs(gradient(function, x) * radius).sum() or 1.0
        return {
            "fun": lambda z: function((x + radius * z)[None])[0] / unit,
            "jac": lambda z: gradient(function, x + radius * z) * radius / unit,
        }

    def objective(designs):
        return case.outputs(designs)["f"]

    constraints = [
        {"type": "eq" if limit.sense == "=" else "ineq"}
        | scaled(lambda designs, limit=limit: -limit.residual(designs) + limit.residual(x[None]) * held)
        for limit in case.limits
        for held in [limit.sense == "=" or limit.excess(x[None])[0] > 0]
    ]
    bounds = np.clip([(case.low - x) / radius, (case.high - x) / radius], -1, 1).T
    before = objective(x[None])[0]
    found = minimize(
        **scaled(lambda designs: objective(designs) - before),
        x0=0 * x,
        bounds=bounds,
        constraints=constraints,
        method="SLSQP",
        options={"ftol": 1e-14},
    )
    other = np.clip(x + radius * found.x, case.low, case.high)
    met = all(
        limit.excess(other[None])[0]
        <= max(0, limit.excess(x[None])[0]) + 1e-14 * np.abs(gradient(limit.output, other) * other).sum()
        for limit in case.limits
    )
    return (
        other if met and before - objective(other[None])[0] > 1e-6 * abs(before) + 1e-9 * case.objective.unit else None
    )
