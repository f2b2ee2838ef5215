"""Few calls: `Surrogate`, earlier runs, and training on a fit. Calls are counted, and nothing is timed."""

import math
import random
from concurrent.futures import Future

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binom

import nnopt
from experiments import sizing
from experiments.few_calls import heat_sink, steps_to
from experiments.references import OPTIMA, meets_limits, sample
from experiments.simulators import black_box
from nnopt import Choice, Integer, MultiHead, Problem, Real, Simulator, Surrogate, catalog
from nnopt.solvers.surrogate import process
from tests.helpers import BOX, bowl, limited, rebuilt, recording

SEEDS = [0, 1, 2]


def test_the_processs_derivatives_are_those_of_its_mean_and_it_finds_the_noise():
    random = torch.Generator().manual_seed(0)
    z, at = (torch.rand(count, 3, generator=random, dtype=torch.float64) * 2 - 1 for count in (90, 2))
    noise = torch.randn(90, generator=random, dtype=torch.float64)
    y = torch.stack([(2 * z[:, 0]).sin() + z[:, 1] * z[:, 2], z[:, 0].exp() + 0.03 * noise])
    fit = process.fitted(z, torch.tensor([0.7, 0, 0]).double(), y, process.first_settings(2, 3), 25)
    shares = torch.tensor([[1.0, 2], [0.5, -1]]).double()
    values, gradients, hessians = process.Mean(fit)(at, shares)
    steps = 1e-4 * torch.eye(3).double()
    ahead, behind = (process.Mean(fit)((at[:, None] + sign * steps).flatten(0, 1)) for sign in (1, -1))
    torch.testing.assert_close(values, fit.moments(at)[0], rtol=1e-6, atol=1e-7)
    torch.testing.assert_close(gradients, (ahead[0] - behind[0]).view(2, 2, 3) / 2e-4, rtol=1e-3, atol=1e-4)
    bends = (shares[..., None, None] * (ahead[1] - behind[1]).view(2, 2, 3, 3) / 2e-4).sum(0)
    torch.testing.assert_close(hessians, bends, rtol=1e-3, atol=1e-3)
    assert fit.noise[0] < 1e-3 and 0.015 < fit.noise[1] < 0.06


def printed(a, b, c):
    outputs = {
        "cost": 1 + 2 * a + 3 * b * b + c + a * c / 2,
        "heat": 25 + 20 / ((0.1 + a) ** 0.6 * (0.1 + b) ** 0.5 * (0.2 + c) ** 0.4),
    }
    return {name: float(f"{value:.6g}") for name, value in outputs.items()}


@pytest.mark.parametrize("budget", [50, None])
def test_outputs_that_are_printed_to_six_digits(budget):
    problem = Problem(
        Simulator(printed), variables=dict.fromkeys("abc", (0, 1)), minimize="cost", limits={"heat": (None, 70)}
    )
    result = nnopt.solve(problem, budget=budget)
    assert meets_limits(result) and float(result.objective) == pytest.approx(3.06949, rel=5e-5)
    assert result.evaluations == budget or (budget is None and result.evaluations < 300)


def test_a_noisy_bowl_and_a_rippled_funnel():
    middle = np.array([0.3, -0.5, 0.8, 0.1, -0.9, 0.4])

    def noisy(x):
        return (1 + (x - middle) ** 2 @ np.arange(1, 7)) * (1 + 0.01 * math.sin(1e5 * x @ np.arange(3, 9)))

    def ackley(x):
        x = x - 10 * middle[:5]
        return 20 + math.e - 20 * math.exp(-0.2 * math.sqrt((x * x).mean())) - math.exp(np.cos(2 * np.pi * x).mean())

    found = nnopt.solve(Problem(Simulator(noisy), variables={"x": Real(-2, 2, 6)}), budget=150, seed=SEEDS).x["x"]
    assert np.median((found.numpy() - middle) ** 2 @ np.arange(1, 7)) < 0.02
    assert (
        nnopt.solve(
            Problem(Simulator(ackley), variables={"x": Real(-32, 32, 5)}), budget=150, seed=SEEDS
        ).objective.min()
        < 0.023
    )


def jittering(x, y, source=random.Random(0)):  # noqa: B008
    return {name: value * (1 + 1e-6 * source.gauss()) for name, value in bowl(x, y).items()}


def test_outputs_that_vary_a_little_from_run_to_run_are_solved_and_their_journal_is_trusted(tmp_path):
    for _ in range(2):
        result = nnopt.solve(limited(jittering, journal=tmp_path / "journal"), budget=40)
        assert result.feasible and float(result.objective) == pytest.approx(0.125, rel=1e-3)
    assert result.replays > 30


@pytest.mark.parametrize("name", ["ibeam", "welded_beam", "speed_reducer"])
def test_design_problems_take_a_few_dozen_calls(name):
    problem, target = black_box(getattr(catalog, name)()), OPTIMA[name] * (1 + 1e-4)
    assert np.median([steps_to(problem, None, target, budget=2000, seed=seed)[0] for seed in SEEDS]) <= 39


@pytest.mark.parametrize("function", sizing.FRAMES)
def test_parts_are_known_by_their_properties(function):
    problem = sizing.sizing(function, seed=3)
    for span, load in [(4500.0, 8.0), (6100.0, 19.0), (8700.0, 12.0)]:
        lightest = sizing.lightest(problem, span, load)
        result = nnopt.solve(problem, parameters={"span": span, "load": load}, budget=70)
        assert (
            meets_limits(result)
            and float(result.objective) == pytest.approx(lightest, rel=1e-12)
            and result.evaluations == 70
        )


def test_whole_numbers_in_a_narrow_valley():
    def plan(n, c):
        return {"miss": (binom.cdf(c, n, 0.015) - 0.95) ** 2 + (binom.cdf(c, n, 0.1) - 0.1) ** 2, "over": c - n}

    variables = {"n": Integer(2, 500), "c": Integer(1, 500)}
    problem = Problem(Simulator(plan), variables=variables, minimize="miss", limits={"over": (None, 0)})
    assert nnopt.solve(problem, budget=80, seed=SEEDS).objective.median() == pytest.approx(5.623e-5, rel=1e-3)


def test_a_small_space_is_called_once_through_and_no_more():
    calls = []
    variables = {"x": Integer(0, 2), "y": Choice([0.0, 0.5, 2.0])}
    result = nnopt.solve(rebuilt(limited(recording(calls)), variables=variables), Surrogate(), budget=100)
    assert len(set(calls)) == 9 and len(calls) <= 14 and (result.x["x"], result.x["y"]) == (1, 0)


def test_an_equality_an_open_range_and_a_maximum():
    def function(x, y):
        return {"f": -((x - 3) ** 2) - y**2, "circle": x * x + (y - 4) ** 2}

    variables = {"x": Real(0, None), "y": (-5, 5)}
    result = nnopt.solve(
        Problem(Simulator(function), variables=variables, maximize="f", limits={"circle": (4, 4)}), budget=80
    )
    assert meets_limits(result) and float(result.objective) == pytest.approx(-9, rel=1e-5)


@pytest.mark.parametrize(("edge", "least"), [(0.5, 0.25), (1.3, 0)])
def test_an_optimum_at_or_near_the_edge_of_a_region_where_calls_fail(edge, least):
    def brittle(x, y):
        return bowl(x, y)["f"] + 0 * math.sqrt(edge - x)

    result = nnopt.solve(Problem(Simulator(brittle), variables=BOX), budget=80, seed=SEEDS)
    assert result.objective.median() == pytest.approx(least, rel=0.05, abs=1e-6) and result.failures


def test_as_many_designs_at_once_as_there_are_workers():
    class Pool:
        def submit(self, function, *arguments):
            (future := Future()).set_result(function(*arguments))
            return future

    rounds = []
    result = nnopt.solve(
        limited(bowl, executor=Pool(), workers=6), budget=60, callback=lambda p: rounds.append(p.evaluations)
    )
    assert set(np.diff(rounds)[:-1]) == {6} and float(result.objective) == pytest.approx(0.125, rel=1e-5)


def test_it_keeps_the_solvers_contract():
    nnopt.check_solver(Surrogate(calls=12), discrete=False)
    with pytest.raises(ValueError, match="permutation"):
        nnopt.solve(catalog.tsp(), Surrogate())


def test_a_cheap_simulator_with_a_large_budget_gets_few_fits_and_a_tested_optimum(monkeypatch):
    fits, fitted = [], process.fitted
    monkeypatch.setattr("nnopt.solvers.surrogate.fit.fitted", lambda *given: fits.append(1) or fitted(*given))
    result = nnopt.solve(limited(bowl), budget=100_000)
    assert result.status is nnopt.Status.CONVERGED and 0 < len(fits) < 100 and "then Local" in result.solver
    fits.clear()
    assert nnopt.solve(limited(bowl), budget=1000, seed=range(20)).feasible.all() and not fits


WEIGHTS = np.array([1.0, 3, 9, 2, 5, 7])


def valley(x, level):
    return {"f": 1 + np.log(np.cosh(x - level)) @ WEIGHTS, "spare": 0.0}


def guided(function=valley, high=3, **settings):
    parameters = {"level": Real(0, 1, nominal=0.7)}
    return Problem(
        Simulator(function, **settings), variables={"x": Real(-3, high, 6)}, parameters=parameters, minimize="f"
    )


def old_runs(levels, count=150):
    random = np.random.default_rng(0)
    x, level = random.normal(0.6, 0.4, (count, 6)), random.choice(levels, count)
    columns = {f"x[{i}]": x[:, i] for i in range(6)} | {"level": level, "note": "checked"}
    return pd.DataFrame(columns | {"f": [valley(*row)["f"] for row in zip(x, level)]})


@pytest.mark.parametrize("kind", ["frame", "dict", "file", "other parameters"])
def test_a_table_of_runs_guides_a_search(kind, tmp_path):
    runs = old_runs([0.2, 0.4, 0.6, 0.8, 1.0] if kind == "other parameters" else [0.7])
    if kind == "dict":
        runs = {"x": runs.iloc[:, :6].to_numpy(), "f": runs["f"]}
    if kind == "file":
        runs.to_csv(runs := tmp_path / "runs.csv", sep=";", decimal=",", encoding="utf-8-sig")
    alone, helped = (nnopt.solve(guided(runs=given), budget=16).objective - 1 for given in (None, runs))
    assert helped < 0.05 < 0.5 < alone


def test_an_answer_never_rests_on_a_table_of_runs():
    runs, calls = {"x": [0.0, 1.0], "y": [0.0, -2.0], "f": [1.25, -99.0], "sum": [0.0, -1.0]}, []
    result = nnopt.solve(limited(recording(calls), runs=runs), budget=40)
    assert (float(result.x["x"]), float(result.x["y"])) in calls and float(result.objective) == pytest.approx(
        0.125, rel=1e-3
    )


@pytest.mark.parametrize(
    ("text", "message", "before_any_call"),
    [
        ("x,y,f,sum\n1,,2,3\n", "row 2, column 'y'.*empty cell", True),
        ("x,f,sum\n1,2,3\n", "no column for 'y'", True),
        ("x,y,f,sum\n1,1,2,3\n1,2,failed,3\n", "row 3, column 'f'.*'failed'", True),
        ("x,y,f\n1,2,3\n", "no column for 'sum'", False),
    ],
)
def test_a_faulty_table_of_runs_is_refused_with_the_cause(text, message, before_any_call, tmp_path):
    (path := tmp_path / "runs.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        nnopt.solve(limited(recording(calls := []), runs=path), budget=40)
    assert not calls or not before_any_call


def test_runs_name_parts_by_their_labels():
    problem = sizing.sizing(sizing.portal)
    case, beam = {"span": 6000.0, "load": 12.0}, problem.variables["beam"]
    pairs = np.random.default_rng(0).integers(40, size=(80, 2))
    rows = [
        {"beam": beam.labels[a], "post": beam.labels[b], **case, **sizing.portal(*beam.table[[a, b]], **case)}
        for a, b in pairs
    ]
    result = nnopt.solve(
        rebuilt(problem, Simulator(sizing.portal, runs=pd.DataFrame(rows))), parameters=case, budget=14
    )
    assert float(result.objective) == pytest.approx(sizing.lightest(problem, **case), rel=1e-12)


def test_a_journal_replays_its_own_run_and_guides_any_other(tmp_path):
    settings = {"journal": tmp_path / "journal", "version": 1}
    whole = nnopt.solve(guided(), budget=70)
    nnopt.solve(guided(**settings), budget=70, callback=lambda progress: progress.evaluations >= 30)
    resumed = nnopt.solve(guided(**settings), budget=70)
    assert resumed.replays >= 30 and torch.equal(resumed.x["x"], whole.x["x"])
    alone, helped = (nnopt.solve(guided(high=2.5, **given), budget=14, seed=5) for given in ({}, settings))
    assert 1 <= helped.objective < 1.001 and alone.objective > 1.1


@pytest.fixture(scope="module")
def frugal():
    return nnopt.train(heat_sink(), MultiHead(steps=1500), budget=600)


def test_a_predictor_from_a_few_hundred_calls(frugal):
    cases = sample(frugal.problem, 20)
    best, raw = nnopt.solve(frugal.problem, parameters=cases), frugal.predict(cases, refine=False)
    assert meets_limits(raw).all() and (raw.objective / best.objective - 1).mean() < 0.02
    assert raw.evaluations.double().mean() <= 2.5 and frugal.report.training_evaluations <= 600
    assert 300 < frugal.report.surrogate_calls < 600 and "real calls" in str(frugal.report)


@pytest.mark.parametrize("budget", [2, 7, 10])
def test_a_query_under_a_budget_is_no_worse_than_an_unrefined_one(frugal, budget):
    cases = sample(frugal.problem, 30)
    raw, refined = (frugal.predict(cases, refine=refine, budget=budget) for refine in (False, True))
    assert (refined.feasible & (refined.objective <= raw.objective * (1 + 1e-9)))[raw.feasible].all()


def test_training_learns_from_earlier_runs():
    def function(x, p):
        return 1 + (x - math.sin(9 * p)) ** 2

    x, p = np.random.default_rng(0).uniform([-2, 0], [2, 2], (500, 2)).T
    runs, errors = {"x": x, "p": p, "objective": [*map(function, x, p)]}, []
    for given in (None, runs):
        problem = Problem(Simulator(function, runs=given), variables={"x": (-2, 2)}, parameters={"p": (0, 2)})
        errors.append(nnopt.train(problem, MultiHead(steps=20), budget=100).report.surrogate_error)
    assert errors[1] < errors[0] / 3


def test_an_outage_is_not_learned_as_a_region_where_calls_fail():
    calls = []
    simulator = Simulator(lambda x, p: calls.append(x) or (x - p) ** 2 + 0 * math.sqrt(100 - len(calls)))
    with pytest.warns(UserWarning, match="began to fail"):
        predictor = nnopt.train(Problem(simulator, variables={"x": (0, 1)}, parameters={"p": (0, 1)}), budget=600)
    assert predictor.report.outage and len(calls) < 130


def test_training_on_a_fit_keeps_a_deadline(clock):
    def slow(x, p):
        clock.now += 1
        return float(f"{1 + (x - p) ** 2:.6g}")

    problem = Problem(Simulator(slow), variables={"x": (0, 1)}, parameters={"p": (0, 1)})
    predictor = nnopt.train(problem, MultiHead(steps=600), seconds=300)
    assert predictor.report.training_seconds < 375 and predictor.report.surrogate_calls > 100
    assert float(predictor.propose({"p": 0.3})["x"].flatten()[0]) == pytest.approx(0.3, abs=0.05)


def test_a_fit_stands_in_for_a_random_simulator_within_its_budget():
    def drawn(x, p, seed):
        calls.append(x)
        return 1 + (x - p) ** 2 + 0.01 * np.random.default_rng(seed).normal()

    calls, problem = [], Problem(Simulator(drawn, replications=4), variables={"x": (0, 1)}, parameters={"p": (0, 1)})
    predictor = nnopt.train(problem, MultiHead(steps=600), budget=1200)
    assert (
        len(calls) <= 1200 and 150 < predictor.report.surrogate_calls < 300 and predictor.report.surrogate_error < 0.02
    )
    assert float(predictor.propose({"p": 0.3})["x"].flatten()[0]) == pytest.approx(0.3, abs=0.05)
