"""COCO's bbob and bbob-constrained suites (Hansen and others, 2021; Dufossé and others, 2022) as black boxes.

Solvers see the outputs exactly, rounded or with noise. They are scored as COCO does: by the true values of the designs
that they call, on 51 targets from 100 down to 1e-8 above the optimum, with any violations added to the objective.
"""

import contextlib
import tempfile
import time
import warnings

import cocoex
import numpy as np
import torch
from scipy.optimize import NonlinearConstraint, minimize

import nnopt

TARGETS = np.logspace(2, -8, 51)
CALLS_PER_VARIABLE = 30
SETTINGS = ["exact", "five digits", "1% noise"]


class Spent(Exception):
    pass


class Box:
    """One problem under one setting. It keeps each call's true distance from the optimum."""

    def __init__(self, suite, function, size, instance, setting):
        self._suite = cocoex.Suite(suite, f"instances: {instance}", f"dimensions: {size} function_indices: {function}")
        self.problem, self.size, self.setting = self._suite[0], size, setting
        self.limits, self.budget, self.seed = self.problem.number_of_constraints, CALLS_PER_VARIABLE * size, instance
        self.start, self.errors, self._last = self.problem.initial_solution, [], (None, None)
        self._random = np.random.default_rng([function, size, instance])
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            self.problem._best_parameter("print")
            self.optimum = self.problem(np.loadtxt("._bbob_problem_best_parameter.txt"))

    def __call__(self, x):
        """The objective, and then the limits' residuals."""
        if len(self.errors) >= self.budget:
            raise Spent
        values = np.append(self.problem(x), self.problem.constraint(x) if self.limits else [])
        self.errors.append(max(values[0] - self.optimum, 0) + values[1:].clip(0).sum())
        if self.setting == "five digits":
            return np.array([float(f"{value:.5g}") for value in values])
        return values * (1 + 0.01 * self._random.normal(size=len(values)) * (self.setting == "1% noise"))

    def once(self, x):
        """For a peer that asks for the objective and the limits apart."""
        if not np.array_equal(x, self._last[0]):
            self._last = np.array(x), self(np.clip(x, -5, 5))
        return self._last[1]

    def shares(self):
        """Of the targets that are reached after 1, 2, … 30 calls for each variable."""
        best = np.minimum.accumulate(self.errors + [np.inf] * (self.budget - len(self.errors)))
        return (best[self.size - 1 :: self.size, None] <= TARGETS).mean(1)


class Counted:
    """A box without limits, as `peers.evolve` and its like take one. `best` is the least distance from the optimum."""

    def __init__(self, box):
        self.box, self.count, self.best, self.target = box, 0, np.inf, TARGETS[-1]
        self.low, self.high, self.whole = np.full(box.size, -5), np.full(box.size, 5), np.zeros(box.size, bool)

    def __call__(self, x):
        errors = np.array([self.box.problem(row) for row in x.T]) - self.box.optimum
        self.count, self.best = self.count + len(errors), min(self.best, errors.min())
        return errors[None]


def ours(box, solver=None, callback=None):
    def function(x):
        values = box(x)
        return {"f": values[0], "g": values[1:]} if box.limits else values[0]

    limits, variables = {"g": (None, 0)} if box.limits else {}, {"x": nnopt.Real(-5, 5, box.size)}
    problem = nnopt.Problem(nnopt.Simulator(function), variables=variables, minimize="f", limits=limits)
    nnopt.solve(problem, solver, start={"x": box.start}, budget=box.budget, seed=box.seed, callback=callback)


def cobyqa(box):
    """Restarted at random. It stops at a radius that suits the setting, so that it spends no calls on noise."""
    start, random = box.start, np.random.default_rng(box.seed)
    options = {"initial_tr_radius": 2.0, "final_tr_radius": dict(zip(SETTINGS, [1e-8, 1e-4, 1e-2]))[box.setting]}
    limits = [NonlinearConstraint(lambda x: box.once(x)[1:], -np.inf, 0)] * bool(box.limits)
    while True:
        bounds = [(-5, 5)] * box.size
        minimize(lambda x: box.once(x)[0], start, method="COBYQA", bounds=bounds, constraints=limits, options=options)
        start = random.uniform(-4, 4, box.size)


def lq_cma(box):
    """With restarts; and under limits, on pycma's augmented Lagrangian."""
    import cma

    def objective(x):
        return box.once(x)[0]

    options = {"verbose": -9, "seed": 1 + box.seed, "bounds": [-5, 5], "tolstagnation": 0, "tolflatfitness": 10}
    while True:
        if box.limits:
            fitness = cma.ConstrainedFitnessAL(objective, lambda x: list(box.once(x)[1:]), logging=0)
            cma.fmin_lq_surr2(fitness, box.start, 2.0, options, callback=fitness.update, restarts=9)
        else:
            cma.fmin_lq_surr2(objective, box.start, 2.0, options, restarts=9)


def optuna_gp(box):
    import optuna

    def objective(trial):
        values = box([trial.suggest_float(f"x{i}", -5, 5) for i in range(box.size)])
        for i, residual in enumerate(values[1:]):
            trial.set_constraint(f"g{i}", residual)
        return values[0]

    optuna.logging.set_verbosity(optuna.logging.CRITICAL)
    sampler = optuna.samplers.GPSampler(seed=box.seed, deterministic_objective=box.setting == "exact")
    study = optuna.create_study(sampler=sampler)
    study.enqueue_trial({f"x{i}": value for i, value in enumerate(box.start)})
    study.optimize(objective, n_trials=box.budget)


SOLVERS = {"nnopt": ours, "COBYQA": cobyqa, "lq-CMA-ES": lq_cma, "Optuna's GP": optuna_gp}


def run(solver, *case):
    """The shares of targets, and the solver's own seconds for each call."""
    torch.set_num_threads(1)
    box, began = Box(*case), time.perf_counter()
    with contextlib.suppress(Spent), warnings.catch_warnings(action="ignore"):
        solver(box)
    return box.shares(), (time.perf_counter() - began) / len(box.errors)
