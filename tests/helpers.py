import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

import nnopt
from nnopt import Problem, Real, Search, Simulator
from nnopt.catalog.combinatorial import Tour
from nnopt.engine.starting import evaluate_start
from nnopt.model.budget import Allowance, Budget
from nnopt.model.connection import connect
from nnopt.model.probing import Survey

ROOT = Path(__file__).parent.parent
BOX = {"x": (-2, 2), "y": (-2, 2)}
SOLVERS = {
    "default": None,
    "local": nnopt.Local(starts=3),
    "policy": nnopt.Policy(networks=5, steps=40),
    "annealing": nnopt.Annealing(steps=40),
    "cuckoo": nnopt.Cuckoo(iterations=20),
}


class Spy:
    """Wraps a problem's model, and keeps every row that it receives."""

    def __init__(self, problem):
        self.model, self.arguments, self.calls = problem.model, problem.arguments, []
        self.problem = rebuilt(problem, self)

    def __call__(self, **inputs):
        self.calls.append({name: value.detach().clone() for name, value in inputs.items()})
        return self.model(**{name: inputs[name] for name in self.arguments})

    @property
    def rows(self):
        return sum(len(next(iter(call.values()))) for call in self.calls)

    def seen(self, name):
        return torch.cat([call[name] for call in self.calls])


def rebuilt(problem, model=None, **changes):
    names = ("variables", "parameters", "minimize", "maximize", "limits", "linear", "tolerance")
    return nnopt.Problem(model or problem.model, **{name: getattr(problem, name) for name in names} | changes)


def command(*words, cwd):
    """Runs the command line in a process of its own."""
    # Under a background job, a process inherits an ignored Ctrl-C.
    heed = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    line = [sys.executable, "-c", f"{heed}; from nnopt.app.main import main; main()", *map(str, words)]
    return subprocess.Popen(line, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def mixed_sizes():
    """Every axis has its own size, so that a broadcasting mistake shows."""

    def model(a, v, p, q):
        return {
            "cost": (a - p) ** 2 + (v - 1).square().sum(-1) + 0.1 * a * v[:, 0],
            "pair": v[:, :2] * q[:, 1:3],
            "total": v.sum(-1) + a,
        }

    return nnopt.Problem(
        model,
        variables={"a": (-2, 3), "v": nnopt.Real([-1, -2, -3], [2, 3, 4])},
        parameters={"p": nnopt.Real(0, 2, nominal=1), "q": nnopt.Real(1, 2, size=4, nominal=1.5)},
        minimize="cost",
        limits={"pair": (None, [1.2, 5.0]), "total": (0.5, 3.5)},
    )


def grid_tour(side=6):
    """Cities on a square grid, in a shuffled order. With an even side, the shortest tour is side²."""
    cities = np.random.default_rng(0).permutation(np.indices((side, side)).reshape(2, -1).T)
    model = Tour(np.linalg.norm(cities[:, None] - cities, axis=-1))
    return nnopt.Problem(model, variables={"tour": nnopt.Permutation(side**2)})


def two_wells():
    return nnopt.Problem(lambda x, p: (x**2 - 1) ** 2 + p * x, variables={"x": (-2, 2)}, parameters={"p": (-0.5, 0.5)})


def bowl(x, y):
    return {"f": (x - 1) ** 2 + (y - 0.5) ** 2, "sum": x + y}


def limited(function, **settings):
    """Its optimum is 0.125, at (0.75, 0.25)."""
    return Problem(Simulator(function, **settings), variables=BOX, minimize="f", limits={"sum": (None, 1)})


def recording(calls):
    return lambda x, y: calls.append((x, y)) or bowl(x, y)


def circle(linear):
    def model(x, p):
        return {"f": (x - p).square().sum(-1), "level": x.sum(-1) if linear else x.square().sum(-1)}

    variables, parameters = {"x": Real(-3, 3, size=3)}, {"p": Real(0.5, 1.5, size=3), "size": (0.8, 1.2)}
    return Problem(
        model,
        variables=variables,
        parameters=parameters,
        minimize="f",
        limits={"level": ("size", "size")},
        linear=["level"] * linear,
    )


@contextmanager
def opened(problem, first, parameters=None):
    """A search whose instances have evaluated these designs (D, N), for testing a mechanism by itself."""
    cpu, count = torch.device("cpu"), first.shape[1]
    with connect(problem, cpu) as connection:
        seeds, parameters = torch.zeros(count, dtype=torch.int64), first[:0] if parameters is None else parameters
        model = connection.probe(Survey(first, parameters, seeds, Allowance())).model
        evaluate_start(search := Search(model, parameters, seeds, Budget(Allowance(), count, cpu), first))
        yield search
