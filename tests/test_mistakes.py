"""Each mistake gets one clear error that names it."""

import math

import numpy as np
import pandas as pd
import pytest
import torch

import nnopt
from nnopt import Choice, Integer, Permutation, Problem, Real, catalog, solve


def model(x, v):
    return {"cost": x**2 + v.square().sum(-1), "area": x + v[:, 0]}


def problem(function=model, **changes):
    return Problem(function, **{"variables": {"x": (0, 1), "v": Real(0.1, 1, size=3)}, "minimize": "cost"} | changes)


def cut(x, v):
    return x.detach() ** 2 + v.square().sum(-1)


def branch(x, v):
    return x if x > 0.5 else -x


def scaled(x, v, p):
    return {"cost": x, "area": p * x}


BEAM = catalog.ibeam()
MISTAKES = {
    "'x': bounds are reversed": lambda: problem(variables={"x": (1, 0)}),
    "infinite at their own end": lambda: Real(math.inf, math.inf),
    "must be finite whole numbers": lambda: nnopt.Integer(0, None),
    "must have a finite range": lambda: problem(parameters={"p": (0, None)}),
    "size must be at least 1": lambda: Real(0, 1, size=(3, 0)),
    r"have shape \(2, 3\), got \(2,\)": lambda: Real([0, 0], 1, size=(2, 3)),
    "5,000 discrete variables": lambda: problem(variables={"x": nnopt.Integer(0, 1, size=5001)}),
    "must be numbers.* got \\(nan": lambda: Real(math.nan, 1),
    "whole numbers": lambda: Integer(0, 2.5),
    "nominal must lie within": lambda: Real(0, 1, nominal=2),
    "needs a list of numbers": lambda: Choice([]),
    "rows of equal length": lambda: Choice({"a": [1, 2], "b": [1]}),
    "from 1 to 50,000 variables": lambda: problem(variables={"x": Real(0, 1, size=50_001)}),
    "'x' is used twice": lambda: problem(parameters={"x": (0, 1)}),
    "used twice: as an output": lambda: solve(problem(lambda x, v: {"cost": x, "x": x})),
    "not both": lambda: problem(maximize="area"),
    "name the objective": lambda: solve(problem(minimize=None)),
    "'cots'; did you mean 'cost'": lambda: solve(problem(minimize="cots")),
    "'aera'; did you mean 'area'": lambda: solve(problem(limits={"aera": (0, 1)})),
    "end of limit 'area': 'most'": lambda: solve(problem(limits={"area": (0, "most")})),
    "limit 'area' is reversed": lambda: problem(limits={"area": (2, 1)}),
    "limit 'area' must be \\(low, high\\)": lambda: problem(limits={"area": 3}),
    "must have 1 or 3 elements": lambda: solve(problem(limits={"v": (None, [1, 2])})),
    "signature: 'w'": lambda: problem(lambda x, w: x),
    "must have shape .* x.sum\\(\\)": lambda: solve(problem(lambda x, v: v.sum())),
    "objective 'cost' must have shape \\(N,\\)": lambda: solve(problem(lambda x, v: v)),
    "mixes rows": lambda: solve(problem(lambda x, v: x + v.sum())),
    "or is random": lambda: solve(problem(lambda x, v: x + torch.rand_like(x))),
    "NumPy.*Simulator": lambda: solve(problem(lambda x, v: np.sin(x))),
    "`math`.*Simulator": lambda: solve(problem(lambda x, v: math.sin(x))),
    "item.*Simulator": lambda: solve(problem(lambda x, v: x * x.item())),
    "`if`.*Simulator": lambda: solve(problem(branch)),
    "cuts the gradient.*Simulator": lambda: solve(problem(cut)),
    "is a ndarray.*Simulator": lambda: solve(problem(lambda x, v: x.detach().numpy())),
    "linear= names 'cost'": lambda: solve(problem(linear=["cost"])),
    "linear= names 'area'": lambda: solve(
        problem(scaled, parameters={"p": Real(1, 2, nominal=1)}, limits={"area": (0, 1)}, linear=["area"])
    ),
    "'p' is missing": lambda: solve(problem(parameters={"p": (0, 1)})),
    "'lode'; did you mean 'load'": lambda: solve(BEAM, parameters={"lode": 1}),
    "'load' must be finite": lambda: solve(BEAM, parameters={"load": [1, math.nan]}),
    "'load' must be a number": lambda: solve(BEAM, parameters={"load": "heavy"}),
    "same length, got {'load': 2, 'length': 3}": lambda: solve(BEAM, parameters={"load": [1, 2], "length": [1, 2, 3]}),
    "'parameters': 2, 'seed': 3": lambda: solve(BEAM, parameters={"load": [1, 2]}, seed=[1, 2, 3]),
    "row 1, column 'load'": lambda: solve(BEAM, parameters=pd.DataFrame({"load": [1, None]})),
    "but has 'max area'": lambda: solve(BEAM, parameters=pd.DataFrame({"load": [1], "max area": [2]})),
    "start 'h' is outside its bounds": lambda: solve(BEAM, start={"h": 81}),
    "must be a permutation": lambda: solve(catalog.tsp(), start={"tour": [0, 1, 2, 3, 4, 4]}),
    "must be one of": lambda: solve(catalog.concrete_beam(), start={"A": 6.1}),
    "'tour' is Permutation": lambda: solve(
        Problem(lambda tour: tour[:, 0], variables={"tour": Permutation(3)}), nnopt.Policy()
    ),
    "solver must be Policy\\(\\)": lambda: solve(BEAM, "policy"),
    "add the parentheses": lambda: solve(BEAM, nnopt.Cuckoo),
    "parameters=": lambda: solve(BEAM, {"load": 1}),
    "budget must be at least 1": lambda: solve(BEAM, budget=0),
    "seconds must be positive": lambda: solve(BEAM, seconds=-1),
    "seed must be a whole number": lambda: solve(BEAM, seed=1.5),
    "no such CUDA GPU": lambda: solve(BEAM, device="cuda:99"),
    "nest": lambda: nnopt.Cuckoo(nest=3),
    "did you mean 'geometric'": lambda: nnopt.Annealing(schedule="geometrik"),
    "cooling": lambda: nnopt.Annealing(schedule="adaptive", cooling=0.9),
    "size must be at most": lambda: Real(0, 1, 10**8),
    "this one has none": lambda: nnopt.train(catalog.spring()),
    "give samples as well": lambda: nnopt.train(BEAM, optima={"h": [1]}),
    "nothing to learn": lambda: nnopt.train(problem(parameters={"p": (0, 1)}, limits={"area": (5, 6)}), budget=3000),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake(message):
    with pytest.raises((ValueError, TypeError), match=message):
        MISTAKES[message]()


def test_a_bug_in_the_model_is_its_own_exception():
    with pytest.raises(KeyError, match="oops"):
        solve(problem(lambda x, v: {}["oops"]))


def test_a_dataframe_is_read_like_a_table():
    frame = pd.DataFrame({"note": ["a", "b"], " LOAD ": [300, 600]})
    assert solve(BEAM, parameters=frame).parameters["load"].tolist() == [300, 600]
