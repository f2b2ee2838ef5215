"""What a predictor says of itself is true, and training obeys its settings."""

import math

import numpy as np
import pytest
import torch

import nnopt
from experiments.references import gap, sample
from nnopt import CenterBoundary, Choice, MultiHead, Predictor, Problem, Real, catalog, train
from tests.helpers import Spy, rebuilt, two_wells
from tests.released import shares

BRIEF = MultiHead(steps=200, labels=200)


def root(high=2, **settings):
    """Its optimum is √p."""
    return Problem(
        lambda x: {"f": x, "square": x**2},
        variables={"x": (0.1, 50)},
        parameters={"p": (1, high)},
        minimize="f",
        limits={"square": ("p", None)},
        **settings,
    )


def test_gaps_are_of_the_objective_under_a_loose_tolerance():
    report = train(root(tolerance=1e-2), BRIEF).report
    p, predicted, optimal = (report.details[name][0] for name in ("parameters", "predicted", "optimal"))
    assert (optimal / p.sqrt() - 1).abs().max() <= 0.0051
    assert report.raw.worst_gap == pytest.approx(float((predicted / optimal - 1).max()))
    assert (
        report.raw.mean_gap == pytest.approx(float((predicted / optimal - 1).mean()))
        and report.refined.worst_gap < 0.0051
    )


def test_repeated_samples_are_not_both_trained_on_and_held_out():
    cases = np.random.default_rng(0).uniform(1, 2, 30)
    spy = Spy(root())
    report = train(spy.problem, CenterBoundary(iterations=3), samples={"p": np.tile(cases, 20)}).report
    assert report.instances == 3 and len(report.details["parameters"].unique()) == 3
    assert report.raw.median_gap > 1e-9  # a stored optimum would be exact


@pytest.mark.parametrize("kind", [lambda model: model, nnopt.Simulator], ids=["torch", "simulator"])
@pytest.mark.parametrize("seed", range(2))
def test_a_small_budget_keeps_a_share_for_the_report(kind, seed):
    problem = rebuilt(root(), kind(root().model))
    report = train(problem, MultiHead(steps=100), budget=1500, seed=seed).report
    unseen = 1 - 0.05 ** (1 / report.solvable)
    assert report.instances >= 10 and report.training_evaluations <= 1500
    assert f"95% confidence, at most {unseen:.1%}" in str(report) and math.isnan(report.raw.p99_gap) == (
        report.solvable < 100
    )


def test_a_deadline_keeps_a_share_for_the_report(clock):
    clock.tick = 2e-3
    report = train(catalog.ibeam(), seconds=4).report
    assert report.instances >= 20 and "confidence" in str(report) and clock.now < 4.5


@pytest.mark.parametrize("method", [None, CenterBoundary()], ids=["multi_head", "center_boundary"])
@pytest.mark.parametrize("tick", [0.02, 0.3, 10])
def test_a_busy_machine_gives_a_weak_predictor_that_says_so(clock, method, tick):
    clock.tick = tick
    predictor = train(catalog.welded_beam(), method, seconds=2)
    assert "Not measured" in str(predictor.report) or "confidence" in str(predictor.report)
    assert abs(gap(predictor.predict({}), 1.7248523086)) <= 1e-6


def test_a_deadline_holds_with_very_many_parameters(clock):
    spy = Spy(
        Problem(lambda x, p: (x - p.mean(-1)) ** 2, variables={"x": (0, 1)}, parameters={"p": Real(0, 1, 10_000)})
    )
    clock.tick = 0.05
    train(spy.problem, seconds=3)
    assert clock.now < 6 and max(call["p"].numel() for call in spy.calls) <= 2**24


def test_a_corner_that_needs_the_other_part_is_solved():
    def model(part, x, a, b):
        return {"mass": part[:, 0] + x, "strength": part[:, 1] * x, "load": a * b}

    problem = Problem(
        model,
        variables={"part": Choice({"light": [1, 0.99], "heavy": [5, 2]}), "x": (0.01, 1)},
        parameters={"a": (0, 1), "b": (0, 1), "least": (0, 1.1)},
        minimize="mass",
        limits={"strength": ("load", None), "x": ("least", None)},
    )
    corner = {"a": 1, "b": 1, "least": 0.2}
    predictor = train(problem, BRIEF)
    raw, refined = (predictor.predict(corner, refine=refine) for refine in (False, True))
    # A head may happen to propose the heavy part, and then the raw answer is feasible without being the best.
    assert raw.labels == {"part": "heavy"} and -1e-7 <= gap(raw, 5.5) < math.inf and abs(gap(refined, 5.5)) <= 1e-6


def test_init_is_a_good_start_when_a_range_becomes_logarithmic():
    first, p = train(root(500), MultiHead(steps=800, labels=400)), np.linspace(50, 500, 40)
    continued = train(root(2000), MultiHead(steps=1, labels=20), init=first)
    before, after = (predictor.propose({"p": p})["x"][:, 0] for predictor in (first, continued))
    assert (after / before - 1).abs().median() < 0.1


@pytest.mark.parametrize("method", [BRIEF, CenterBoundary(samples=40, iterations=2)], ids=repr)
def test_layers_that_init_cannot_have_are_refused(method):
    with pytest.raises(ValueError, match="layers"):
        train(two_wells(), type(method)(layers=(7, 7)), init=train(two_wells(), method))


@pytest.mark.parametrize("method", [MultiHead(steps=20), CenterBoundary(iterations=2)], ids=repr)
def test_a_number_of_samples_is_obeyed(method):
    labels = []
    predictor = train(
        root(), method, samples=50, callback=lambda progress: labels.append(progress.metrics.get("labels"))
    )
    assert "=50" in repr(predictor) and 0 < sum(filter(None, labels)) - predictor.report.instances * 3 <= 60


def test_a_model_that_now_gives_nan_is_refused(tmp_path):
    train(root(), BRIEF).save(tmp_path / "file")
    edited = rebuilt(root(), lambda x: {"f": x, "square": x**2 + (-x).sqrt()})
    with pytest.raises(ValueError, match="formulas have changed"):
        Predictor.load(tmp_path / "file", edited)


@pytest.mark.parametrize("stop", [1, 2, 4])
def test_a_stopped_training_stays_within_its_budget(stop):
    spy = Spy(two_wells())
    train(spy.problem, budget=100, callback=lambda progress: progress.step >= stop)
    assert spy.rows <= 100


def test_raw_answers_on_a_plane_are_feasible_by_the_models_outputs():
    problem = shares()
    parameters = sample(problem, 200)
    result = train(problem, BRIEF).predict(parameters, refine=False)
    gaps = gap(result, nnopt.solve(problem, parameters=parameters).objective)
    assert gaps.min() >= -1e-7 and gaps.max() < math.inf and torch.equal(result.outputs["total"], result.x["x"].sum(-1))
