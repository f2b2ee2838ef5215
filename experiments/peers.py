"""Other people's solvers, set up as their experts would."""

import casadi
import numpy as np
import torch
from scipy.optimize import differential_evolution, minimize

from experiments.common import timed
from nnopt import catalog


class Ipopt:
    """Built once, with exact derivatives, and with the objective and limits scaled to about 1."""

    def __init__(self, problem, x, p, objective, limits, low, high, **options):
        space, _ = problem.spaces(torch.device("cpu"))
        self.low, self.high = space.low[:, 0].numpy(), space.high[:, 0].numpy()
        self.bounds = {"lbx": self.low, "ubx": self.high, "lbg": low, "ubg": high}
        # Unrelaxed limits and a tolerance of 1e-7 give the 1e-6 that we are held to, and no more.
        options = {
            "print_level": 0,
            "sb": "yes",
            "tol": 1e-7,
            "bound_relax_factor": 0,
            "mu_strategy": "adaptive",
        } | options
        size = casadi.SX.sym("size") if isinstance(x, casadi.SX) else casadi.MX.sym("size")
        program = {"x": x, "p": casadi.vertcat(p, size), "f": objective / size, "g": limits}
        self.solver = casadi.nlpsol("ipopt", "ipopt", program, {"print_time": False, "ipopt": options})
        self.size, self.middle = 1.0, (self.low + self.high) / 2
        self.size = abs(self(problem.spaces(torch.device("cpu"))[1].nominal[:, 0].numpy()))

    def __call__(self, parameters, start=None):
        """The optimum, or NaN."""
        found = self.solver(x0=self.middle if start is None else start, p=[*parameters, self.size], **self.bounds)
        return float(found["f"]) * self.size if self.solver.stats()["success"] else np.nan

    def loop(self, table, starts=1):
        """The best of `starts` for each row, and the seconds that each row's first start took."""
        optima, seconds = np.array([timed(lambda: self(row)) for row in table]).T
        for start in np.random.default_rng(0).uniform(self.low, self.high, (starts - 1, len(self.low))):
            optima = np.fmin(optima, [self(row, start) for row in table])
        return optima, seconds


def ipopt(name):
    problem = getattr(catalog, name)()
    if name.startswith("dc3"):
        data, y, x = catalog.dc3_data(), casadi.MX.sym("y", 100), casadi.MX.sym("x", 50)
        cost = casadi.dot(data["q"] / 2, y * y) + casadi.dot(data["p"], y if name == "dc3_convex" else casadi.sin(y))
        limits, low = casadi.vertcat(data["A"] @ y - x, data["G"] @ y - data["h"]), [0] * 50 + [-np.inf] * 50
        constant = dict.fromkeys(
            ["jac_c_constant", "jac_d_constant"] + ["hessian_constant"] * (name == "dc3_convex"), "yes"
        )
        return Ipopt(problem, y, x, cost, limits, low, 0, **constant)
    if name == "battery":
        power, prices = casadi.SX.sym("power", 24), casadi.SX.sym("prices", 24)
        loss, charge = casadi.dot(prices, power) + 0.004 * casadi.sumsqr(power), 5 + casadi.cumsum(power)
        return Ipopt(problem, power, prices, loss, charge, [1] * 23 + [5], [10] * 23 + [5])
    if name == "truss10":
        return _ten_bar(problem)
    symbols = {key: casadi.SX.sym(key) for key in problem.variables | problem.parameters}
    named = symbols | problem.model(**{key: symbols[key] for key in problem.arguments})
    limits = [
        sign * (named[key] / (named[end] if isinstance(end, str) else float(end)) - 1)
        for key, ends in problem.limits.items()
        for sign, end in zip((-1, 1), ends)
        if end is not None
    ]
    x, p = (casadi.vertcat(*(symbols[key] for key in keys)) for keys in (problem.variables, problem.parameters))
    return Ipopt(problem, x, p, named[problem.objective], casadi.vertcat(*limits), -np.inf, 0)


def _ten_bar(problem):
    truss, areas, loads = problem.model.truss, casadi.SX.sym("areas", 10), casadi.SX.sym("loads", 2)
    lengths, strain = truss.lengths.numpy(), np.zeros((10, 6, 2))
    for member, (a, b) in enumerate(truss.members):
        strain[member, b] = (truss.coordinates[b] - truss.coordinates[a]) / lengths[member] ** 2
        strain[member, a] = -strain[member, b]
    strain = casadi.sparsify(casadi.DM(strain[:, :4].reshape(10, 8)))
    stiffness = strain.T @ casadi.diag(truss.modulus * areas * lengths) @ strain
    moves = casadi.solve(stiffness, casadi.vertcat(0, 0, 0, -loads[0], 0, 0, 0, -loads[1]))
    limits = casadi.vertcat(truss.modulus * strain @ moves / 25, moves / 2)
    return Ipopt(problem, areas, loads, truss.density * casadi.dot(areas, lengths), limits, -1, 1)


class Plain:
    """A problem at one set of parameters as functions of NumPy arrays (D, n), counting its designs.

    It keeps the best feasible objective, and after how many designs that first reached `target`.
    """

    def __init__(self, problem, target=-np.inf, values=None, objectives=None):
        self.problem, self.target, self.objectives = problem, target, objectives or [problem.objective]
        self.space, parameters = problem.spaces(torch.device("cpu"))
        self.low, self.high = self.space.low[:, 0].numpy(), self.space.high[:, 0].numpy()
        self.parameters = {name: float(value) for name, value in parameters.decode(parameters.nominal[:, 0]).items()}
        self.parameters |= values or {}
        self.whole = self.space.discrete[:, 0].numpy()
        self.count, self.passes, self.best, self.reached = 0, 0, np.inf, np.inf
        try:  # most formulas run on NumPy as they are, which is faster than through tensors
            self._functions(self.low[:, None] + 0.1, as_tensors=False)
            self.numpy = True
        except TypeError, AttributeError, RuntimeError:
            self.numpy = False

    def _functions(self, x, as_tensors):
        problem = self.problem
        if as_tensors:
            named = self.space.decode(x) | {k: x.new_full(x.shape[1:], v) for k, v in self.parameters.items()}
        elif self.space.plain:
            named = dict(zip(problem.variables, x)) | self.parameters
        else:
            raise TypeError
        arguments = {name: named[name] for name in problem.arguments}
        if callable(problem.model):
            outputs = problem.model(**arguments)
        else:
            rows = [
                problem.model.function(**dict(zip(arguments, map(float, row))))
                for row in np.broadcast(*arguments.values())
            ]
            outputs = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        named |= outputs if isinstance(outputs, dict) else {problem.objective: outputs}
        rows = [named[name][None] for name in self.objectives]
        for name, ends in problem.limits.items():
            for sign, end in zip((-1, 1), ends):
                if end is not None:
                    end = named[end] if isinstance(end, str) else torch.as_tensor(end) if as_tensors else end
                    excess = sign * (named[name] / end - 1)
                    rows.append(excess[None] if excess.ndim == 1 else excess.T * torch.sign(end).reshape(-1, 1))
        return torch.cat(rows) if as_tensors else np.concatenate(rows)

    def __call__(self, x):
        """The objective above each limit's relative excess, (1 + M, n)."""
        x = np.clip(x, self.low[:, None], self.high[:, None])
        with np.errstate(all="ignore"):
            functions = self._functions(x, False) if self.numpy else self._functions(torch.from_numpy(x), True).numpy()
        self.count += x.shape[1]
        self.best = min(self.best, functions[0].min(initial=np.inf, where=(functions[1:] <= 1e-8).all(0)))
        if self.best <= self.target:
            self.reached = min(self.reached, self.count)
        return functions

    def jacobian(self, x):
        self.passes += 1
        x = torch.from_numpy(np.clip(x, self.low, self.high))
        return torch.autograd.functional.jacobian(
            lambda x: self._functions(x[:, None], True)[:, 0], x, vectorize=True
        ).numpy()


# Tuning tries each of these, and keeps the best for each problem.
EVOLUTION_SETTINGS = [
    {"strategy": strategy, "popsize": size, "recombination": crossover}
    for strategy, size, crossover in [
        ("best1bin", 8, 0.9),
        ("best1bin", 15, 0.9),
        ("best1bin", 40, 0.95),
        ("randtobest1bin", 10, 0.9),
        ("rand1bin", 5, 0.1),
    ]
]


def evolve(plain, seed, budget, **settings):
    """SciPy's differential evolution, vectorized, with feasible designs ranked first. It stops at the target."""

    def fitness(x):
        functions = plain(x)
        violation = np.maximum(functions[1:], 0).sum(0)
        return np.nan_to_num(np.where(violation > 0, 1e12 * (1 + violation), functions[0]), nan=1e300)

    differential_evolution(
        fitness,
        list(zip(plain.low, plain.high)),
        maxiter=max(1, budget // (settings["popsize"] * len(plain.low)) - 1),
        integrality=plain.whole,
        callback=lambda intermediate_result: plain.best <= plain.target,
        tol=0,
        polish=False,
        vectorized=True,
        updating="deferred",
        rng=seed,
        **settings,
    )
    return plain


def restarted_cma(plain, seed, budget):
    """pycma on the unit box, with twice the population at each restart (IPOP), and its augmented Lagrangian for limits.

    Each generation is one vectorized call. It stops at the target.
    """
    import cma

    random, size = np.random.default_rng(seed), len(plain.low)
    options = {
        "verbose": -9,
        "bounds": [0, 1],
        "tolfun": 1e-12,
        "tolx": 1e-13,
        "randn": lambda *n: random.normal(size=n),
    }
    population, known = 4 + int(3 * np.log(size)), {}
    while plain.count + population <= budget and plain.best > plain.target:
        strategy = cma.CMAEvolutionStrategy(random.uniform(0.1, 0.9, size), 0.25, options | {"popsize": population})
        merit = cma.ConstrainedFitnessAL(lambda u: known[u.tobytes()][0], lambda u: known[u.tobytes()][1:], logging=0)
        while not strategy.stop() and plain.count + population <= budget and plain.best > plain.target:
            points = strategy.ask()
            found = np.nan_to_num(plain((plain.low + (plain.high - plain.low) * points).T), nan=1e9, posinf=1e9)
            known = {point.tobytes(): column.tolist() for point, column in zip(points, found.T)}
            strategy.tell(points, found[0].tolist() if len(found) == 1 else [merit(point) for point in points])
            if len(found) > 1:
                merit.update(strategy)
        population *= 2
    return plain


def descend(plain, start, method="SLSQP", exact=False, budget=10**6, accuracy=1e-13):
    """One start of SLSQP or COBYQA, on the unit box with a scaled objective. No design is evaluated twice.

    With `exact`, derivatives come from autograd; else SLSQP takes differences. An integer is relaxed.
    """
    width, cache, slopes = plain.high - plain.low, {}, {}

    def functions(unit):
        if (key := unit.tobytes()) not in cache:
            cache[key] = np.nan_to_num(plain((plain.low + width * unit)[:, None])[:, 0], nan=1e9, posinf=1e9)
        if plain.count >= budget or plain.best <= plain.target:
            raise StopIteration
        return cache[key]

    def jacobian(unit):
        if (key := unit.tobytes()) not in slopes:
            slopes[key] = np.nan_to_num(plain.jacobian(plain.low + width * unit)) * width
        return slopes[key]

    try:
        first = functions(start)
        size = abs(first[0]) or 1
        limit = {"type": "ineq", "fun": lambda unit: -functions(unit)[1:]}
        limit |= {"jac": lambda unit: -jacobian(unit)[1:]} if exact else {}
        minimize(
            lambda unit: functions(unit)[0] / size,
            start,
            jac=(lambda unit: jacobian(unit)[0] / size) if exact else None,
            method=method,
            bounds=[(0, 1)] * len(start),
            constraints=[limit] if len(first) > 1 else [],
            options={"ftol": accuracy, "maxiter": 300}
            if method == "SLSQP"
            else {"initial_tr_radius": 0.25, "final_tr_radius": 1e-9},
        )
    except StopIteration:
        pass
    return plain


def multi_start(plain, seed, budget, starts=10**6, **settings):
    """From the middle for seed 0, then from random starts, until the budget is spent or the target reached."""
    random = np.random.default_rng(seed)
    for number in range(starts):
        if plain.count >= budget or plain.best <= plain.target:
            break
        start = random.uniform(size=len(plain.low)) if seed or number else np.full(len(plain.low), 0.5)
        descend(plain, start, budget=budget, **settings)
    return plain
