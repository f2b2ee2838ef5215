"""Trade-off fronts, against closed forms and exhaustive search."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import nnopt
from experiments import fronts
from experiments.references import OPTIMA, meets_limits
from nnopt import Integer, Problem, Real, Simulator, Status, catalog, pareto
from nnopt.solvers.pareto.spacing import undominated

BOTH = ["f1", "f2"]


def table(result, names):
    assert meets_limits(result).all() and result.feasible.all()
    return np.column_stack([(result.outputs | result.x)[name] for name in names])


def steps(values):
    return np.linalg.norm(np.diff(values, axis=0) / np.ptp(values, axis=0), axis=1)


def two_bowls(x, y):
    return {"f1": x**2 + y**2, "f2": (x - 2) ** 2 + y**2}


BOWLS = {"variables": {"x": (-3, 3), "y": (-3, 3)}}


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    arrays(np.float64, st.tuples(st.integers(1, 300), st.integers(2, 3)), elements=st.integers(0, 9), fill=st.nothing())
)
def test_undominated_rows_are_those_of_the_definition(values):
    beaten = ((values <= values[:, None]).all(2) & (values < values[:, None]).any(2)).any(1)
    assert values[undominated(values)].tolist() == np.unique(values[~beaten], axis=0).tolist()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("number", "curve"), [(1, lambda f: 1 - np.sqrt(f)), (2, lambda f: 1 - f**2)])
def test_convex_and_concave_fronts_are_exact_and_even(number, curve, seed):
    found = table(pareto(fronts.zdt(number), minimize=BOTH, points=25, seed=seed), BOTH)
    assert len(found) == 25 and found[:, 1] == pytest.approx(curve(found[:, 0]), abs=1e-6)
    assert found[[0, -1], 0] == pytest.approx([0, 1], abs=5e-3) and steps(found).max() < 1.6 * steps(found).min()


@pytest.mark.parametrize("seed", range(3))
def test_a_broken_front_has_all_its_pieces_and_nothing_between(seed):
    pieces = [(0, 0.08301), (0.18222, 0.25777), (0.40931, 0.45389), (0.61839, 0.65252), (0.82333, 0.85184)]
    first = table(pareto(fronts.zdt(3), minimize=BOTH, points=40, seed=seed), BOTH)[:, 0]
    counts = [((first >= low) & (first <= high)).sum() for low, high in pieces]
    assert sum(counts) == len(first) == 40 and min(counts) >= 6


@pytest.mark.parametrize("seed", range(2))
def test_three_objectives_cover_a_sphere(seed):
    names = ["f1", "f2", "f3"]
    found = table(pareto(fronts.dtlz2(), minimize=names, points=40, seed=seed), names)
    anywhere = np.abs(np.random.default_rng(0).normal(size=(500, 3)))
    anywhere /= np.linalg.norm(anywhere, axis=1, keepdims=True)
    assert len(found) == 40 and np.linalg.norm(found, axis=1) == pytest.approx(1, abs=1e-5)
    assert np.linalg.norm(anywhere[:, None] - found, axis=2).min(1).max() < 0.25


def test_the_users_own_limit_on_an_objective_holds_and_each_point_is_an_optimum():
    problem = catalog.ibeam()
    result = pareto(problem, minimize=["area", "deflection"], points=8, parameters={"max_area": 300})
    area, deflection = table(result, ["area", "deflection"]).T
    assert area.max() <= 300 and deflection[-1] == pytest.approx(OPTIMA["ibeam"], rel=1e-5)
    assert result.parameters.keys() == problem.parameters.keys() and torch.equal(
        result.objective, result.outputs["area"]
    )
    assert deflection[1:] == pytest.approx(nnopt.solve(problem, parameters={"max_area": area[1:]}).objective, rel=1e-6)


def test_a_variable_can_be_maximized_and_a_model_with_kwargs_sees_only_its_own_names():
    problem = Problem(lambda **inputs: two_bowls(**inputs), **BOWLS)
    f1, x = table(pareto(problem, minimize="f1", maximize="x", points=6), ["f1", "x"]).T
    assert f1 == pytest.approx(x**2, abs=1e-6) and x[[0, -1]] == pytest.approx([0, 3], abs=1e-2)


def test_objectives_that_agree_give_one_design():
    problem = Problem(lambda x: {"f1": (x - 1) ** 2, "f2": 3 * (x - 1) ** 2}, variables={"x": (-2, 2)})
    assert table(pareto(problem, minimize=BOTH), ["x"]).ravel() == pytest.approx([1], abs=1e-4)


def test_a_small_discrete_space_gives_its_whole_front_with_proof():
    problem = fronts.portal_frame()
    result = pareto(problem, minimize=["mass", "sag"], points=500)
    pairs = np.array(list(itertools.product(fronts.made_up_sections(), repeat=2)))
    every = nnopt.evaluate(problem, {"beam": pairs[:, 0], "column": pairs[:, 1]})
    values = table(every[every.feasible], ["mass", "sag"])
    assert table(result, ["mass", "sag"]).tolist() == values[undominated(values)].tolist() and result.proven.all()


def test_whole_numbers_beside_real_ones():
    problem = Problem(two_bowls, variables={"x": Integer(-3, 3), "y": (-3, 3)})
    assert table(pareto(problem, minimize=BOTH), BOTH).ravel() == pytest.approx([0, 4, 1, 1, 4, 0], abs=1e-5)


def test_a_simulators_points_share_their_calls():
    calls = []
    problem = Problem(Simulator(lambda x, y: calls.append((x, y)) or two_bowls(x, y)), **BOWLS)
    result = pareto(problem, minimize=BOTH, points=6, budget=400)
    assert np.sqrt(table(result, BOTH)).sum(1) == pytest.approx(2, abs=0.05) and len(result) == 6
    assert len(calls) <= result.evaluations.sum() <= 400 and result.problem.model is problem.model


@pytest.mark.parametrize("budget", [1, 2, 10, 60, 300, 1000])
def test_a_budget_is_for_the_whole_front(budget):
    result = pareto(Problem(two_bowls, **BOWLS), minimize=BOTH, budget=budget)
    assert result.evaluations.sum() <= budget and len(table(result, BOTH)) >= (5 if budget >= 300 else 1)
    assert budget > 300 or set(result.status) == {Status.BUDGET}


def test_a_deadline_leaves_a_verified_front(clock):
    clock.tick = 1e-3
    result = pareto(Problem(two_bowls, **BOWLS), minimize=BOTH, seconds=0.05)
    assert len(table(result, BOTH)) and set(result.status) == {Status.DEADLINE}


def test_ctrl_c_carries_the_front_so_far():
    calls = itertools.count()

    def function(x, y):
        if next(calls) == 30:
            raise KeyboardInterrupt
        return two_bowls(x, y)

    with pytest.raises(nnopt.Interrupted) as caught:
        pareto(Problem(Simulator(function), **BOWLS), minimize=BOTH)
    assert len(table(caught.value.best, BOTH)) and set(caught.value.best.status) == {Status.STOPPED}


def test_without_a_feasible_design_the_closest_is_given_as_such():
    result = pareto(Problem(two_bowls, limits={"f1": (100, None)}, **BOWLS), minimize=BOTH)
    assert result.feasible.tolist() == [False] and result.outputs["f1"].item() == pytest.approx(18)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"minimize": "area"}, "two or three different"),
        ({"minimize": "area", "maximize": "area"}, "two or three different"),
        ({"minimize": ["area", "deflexion"]}, "did you mean 'deflection'"),
        ({"minimize": ["area", "stress"], "points": 1}, "at least 2"),
        ({"minimize": ["area", "stress"], "parameters": {"load": [300, 400]}}, "one case"),
    ],
)
def test_mistakes(settings, message):
    with pytest.raises(ValueError, match=message):
        pareto(catalog.ibeam(), **settings)


def test_a_vector_is_no_objective():
    problem = Problem(lambda x: {"f": x.sum(-1), "each": 2 * x}, variables={"x": Real(0, 1, size=2)})
    with pytest.raises(ValueError, match=r"'each' must have shape \(N,\)"):
        pareto(problem, minimize=["f", "each"])


@pytest.mark.parametrize("points", [10, 100])
def test_an_end_is_kept_however_flat_the_front_is_there(points):
    problem = Problem(lambda d: {"mass": d**2, "sag": d**-4}, variables={"d": (5, 100)})
    assert table(pareto(problem, minimize=["mass", "sag"], points=points), ["d"])[[0, -1], 0] == pytest.approx(
        [5, 100], rel=1e-3
    )


def test_an_objective_may_be_limited_by_another_output():
    problem = Problem(lambda x, y: two_bowls(x, y) | {"most": 1 + y**2}, limits={"f1": (None, "most")}, **BOWLS)
    assert table(pareto(problem, minimize=BOTH, points=5), ["x"])[[0, -1], 0] == pytest.approx([0, 1], abs=1e-3)


def test_rounding_in_an_objective_that_an_equality_holds_is_no_trade_off():
    def model(b, h):
        return {"area": b * h, "girth": 2 * (b + h), "inertia": b * h**3 / 12}

    problem = Problem(model, variables={"b": (1, 14), "h": (1, 14)}, limits={"girth": (30, 30)})
    assert len(pareto(problem, minimize="girth", maximize="inertia")) == 1
    inertia = table(pareto(problem, minimize=["area", "girth"], maximize="inertia", points=8), ["inertia"])
    assert len(inertia) == 8 and inertia.max() == pytest.approx(3.75 * 11.25**3 / 12, rel=1e-5)


def test_a_random_simulator_keeps_to_its_budget():
    def noisy(x, y, seed):
        return {name: value + 1e-3 * np.random.default_rng(seed).normal() for name, value in two_bowls(x, y).items()}

    result = pareto(Problem(Simulator(noisy, replications=2), **BOWLS), minimize=BOTH, points=4, budget=150)
    assert len(table(result, BOTH)) and result.evaluations.sum() <= 150 and result.standard_errors.keys() == {*BOTH}
