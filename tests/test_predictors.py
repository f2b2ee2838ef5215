import json
import os

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

import nnopt
from experiments.references import gap, quadratic_optimum, sample
from nnopt import CenterBoundary, MultiHead, Predictor, Problem, Real, catalog, train
from nnopt.prediction.center_boundary.levenberg_marquardt import normal_equations
from nnopt.prediction.networks import forward, fresh_layers
from nnopt.problem.batches import median
from tests.helpers import Spy, circle, rebuilt, two_wells

QUICK = MultiHead(steps=600, labels=1000)


def test_report_is_true_on_other_instances(beam_predictor):
    parameters = sample(catalog.ibeam(), 3000, seed=5)
    best, report = nnopt.solve(catalog.ibeam(), nnopt.Local(), parameters=parameters), beam_predictor.report
    raw, refined = (
        gap(beam_predictor.predict(parameters, refine=refine), best.objective)[best.feasible]
        for refine in (False, True)
    )
    assert (
        np.isfinite(raw).mean() >= 0.999
        and abs(refined).max() <= 1e-6
        and raw.min() >= -1e-7
        and not best.feasible.all()
    )
    assert np.median(raw) == pytest.approx(report.raw.median_gap, rel=0.5) and report.raw.mean_gap < 5e-3
    assert report.refined.worst_gap <= 1e-6 and "for itself" in str(report)
    assert beam_predictor.predict(parameters, refine=False).evaluations.median() < 4


def test_the_optimum_jumps():
    p = np.concatenate([np.geomspace(1e-3, 0.5, 30), -np.geomspace(1e-3, 0.5, 30)])
    x = train(two_wells(), MultiHead(steps=1500, labels=2000)).predict({"p": p}, refine=False).x["x"].numpy()
    assert np.all(np.sign(x) == -np.sign(p)) and np.all(np.abs(np.abs(x) - 1) < 0.08)


def test_propose_calls_no_model():
    spy = Spy(two_wells())
    predictor = train(spy.problem, MultiHead(heads=3, steps=100, labels=100))
    spy.calls.clear()
    batch, one = predictor.propose({"p": [0.1, -0.2]})["x"], predictor.propose({"p": -0.2})["x"]
    assert batch.shape == (2, 3) and not spy.calls
    torch.testing.assert_close(batch[1], one, atol=1e-5, rtol=0)


def test_extrapolation_is_flagged_and_solved(beam_predictor):
    parameters = {"max_area": [300, 640], "max_stress": 8}
    result = beam_predictor.predict(parameters, refine=False)
    assert result.extrapolated.tolist() == [False, True]
    assert float(result.objective[1]) == pytest.approx(
        float(nnopt.solve(catalog.ibeam(), parameters=parameters).objective[1])
    )


def test_center_boundary_on_the_quadratic():
    problem = catalog.tvp_quadratic()
    samples, fresh = sample(problem, 3000), sample(problem, 1000, seed=2)
    predictor = train(problem, CenterBoundary(iterations=40), samples=samples)
    assert predictor.report.center_share == pytest.approx(0.167, abs=0.025)
    assert np.mean(abs(gap(predictor.predict(fresh), quadratic_optimum(**fresh), 1)) <= 1e-4) >= 0.97
    stored = gap(predictor.predict(samples, refine=False), quadratic_optimum(**samples), 1)
    assert np.mean(abs(stored) <= 1e-9) >= 0.998


def test_center_boundary_uses_one_network_when_a_set_is_empty():
    predictor = train(
        two_wells(),
        CenterBoundary(layers=(5, 4), activations=("tanh", "logistic"), samples=100, iterations=3),
    )
    assert predictor.propose({"p": 0.1})["x"].shape == (1,)


def test_levenberg_marquardt_uses_the_true_jacobian():
    generator = torch.Generator().manual_seed(0)
    layers, inputs, targets = fresh_layers([2, 3, 2], generator), *torch.randn(2, 2, 7, generator=generator)

    def errors(flat):
        first, second = flat[:9].view(3, 3), flat[9:].view(2, 4)
        return (forward([(m[:, :-1], m[:, -1:]) for m in (first, second)], ["tanh"], inputs) - targets).flatten()

    flat = torch.cat([torch.cat(layer, 1).flatten() for layer in layers])
    jacobian = torch.func.jacrev(errors)(flat)
    with torch.no_grad():
        curvature, gradient = normal_equations(layers, ("tanh",), inputs, targets)
    torch.testing.assert_close(curvature.float(), jacobian.T @ jacobian / 7)
    torch.testing.assert_close(gradient.float(), jacobian.T @ errors(flat) / 7)


@pytest.mark.parametrize("linear", [False, True])
def test_equalities(linear):
    parameters = sample(circle(linear), 200)
    result, best = (
        train(circle(linear), QUICK).predict(parameters, refine=False),
        nnopt.solve(circle(linear), parameters=parameters),
    )
    gaps = gap(result, best.objective, 1)
    assert gaps.min() >= -1e-7 and gaps.max() < 0.01
    assert not linear or result.evaluations.max() == 1


def test_discrete_variables_and_integer_parameters():
    def model(n, x, demand):
        return {"cost": 3 * n + x**2, "supply": n * (1 + x)}

    variables, parameters = {"n": nnopt.Integer(1, 8), "x": (0, 2)}, {"demand": nnopt.Integer(2, 16)}
    problem = Problem(
        model,
        variables=variables,
        parameters=parameters,
        minimize="cost",
        limits={"supply": ("demand", None)},
    )
    demand = np.arange(2, 17)
    exact = [min(3 * n + max(0, d / n - 1) ** 2 for n in range(1, 9) if d / n <= 3) for d in demand]
    predictor = train(problem, MultiHead(steps=400, labels=300))
    assert predictor.predict({"demand": demand}).objective.tolist() == pytest.approx(exact)
    assert predictor.predict({"demand": demand}, refine=False).feasible.all()


def test_own_samples_set_the_range():
    predictor = train(catalog.battery(), QUICK, samples={"prices": catalog.battery_prices(600)})
    prices = np.vstack([catalog.battery_prices(50, seed=3), np.full(24, 0.5)])
    raw, refined = (predictor.predict({"prices": prices}, refine=refine) for refine in (False, True))
    best = nnopt.solve(catalog.battery(), parameters={"prices": prices}).objective
    assert raw.feasible.all() and raw.extrapolated[-1] and raw.extrapolated.sum() < 5
    assert gap(raw, best, floor=1e-6).min() >= -1e-6 and np.median(gap(raw, best)[:-1]) < 0.1
    assert np.abs(gap(refined, best)[:-1]).max() <= 1e-6


@pytest.mark.parametrize("method", [MultiHead(steps=600), CenterBoundary(iterations=30)], ids=repr)
def test_own_table_of_optima(method):
    table = pd.DataFrame(sample(catalog.tvp_parabola(), 400))
    table["x"] = np.minimum(-table.a2 / (2 * table.a1), 2)
    predictor = train(catalog.tvp_parabola(), method, samples=table, optima=table)
    assert float(predictor.predict({"a1": 4, "a2": 6}, refine=False).x["x"]) == pytest.approx(-0.75, abs=0.03)
    assert predictor.report.instances == 40


def test_learning_from_the_objective_alone():
    predictor = train(catalog.tvp_parabola(), MultiHead(steps=600, learn_from="objective"))
    assert predictor.report.raw.median_gap < 1e-3


def test_continuing_when_the_range_moves(beam_predictor):
    problem = catalog.ibeam()
    moved = rebuilt(problem, parameters=problem.parameters | {"max_area": Real(250, 560, nominal=300)})
    before = beam_predictor.propose({})["tf"]
    fresh, continued = (train(moved, MultiHead(steps=150, labels=500), init=init) for init in (None, beam_predictor))
    assert continued.report.raw.mean_gap < fresh.report.raw.mean_gap
    assert not continued.predict({"max_area": 550}).extrapolated and torch.equal(
        before, beam_predictor.propose({})["tf"]
    )


@pytest.mark.parametrize(
    "method",
    [MultiHead(steps=200), MultiHead(steps=50, learn_from="objective"), CenterBoundary(iterations=3)],
    ids=repr,
)
@pytest.mark.parametrize("budget", [100, 5000])
def test_training_budget_is_the_total_and_seeds_repeat(method, budget):
    spy = Spy(two_wells())
    first = train(spy.problem, method, budget=budget)
    assert spy.rows <= budget
    assert torch.equal(
        first.propose({"p": 0.1})["x"], train(spy.problem, method, budget=budget).propose({"p": 0.1})["x"]
    )


def test_a_stopped_training_gives_a_predictor_and_an_empty_report():
    predictor = train(two_wells(), callback=lambda progress: "loss/validation" in progress.metrics)
    assert predictor.predict({"p": 0.2}).x["x"] < 0 and "Not measured" in str(predictor.report)


@pytest.fixture
def saved(beam_predictor, tmp_path):
    beam_predictor.save(tmp_path / "beam.safetensors")
    return tmp_path / "beam.safetensors"


def test_round_trip(beam_predictor, saved):
    loaded, parameters = Predictor.load(saved, catalog.ibeam()), sample(catalog.ibeam(), 50)
    assert torch.equal(
        loaded.predict(parameters, refine=False).x["tf"],
        beam_predictor.predict(parameters, refine=False).x["tf"],
    )
    assert str(loaded.report) == str(beam_predictor.report)


def test_damaged_and_newer_files_are_refused(saved):
    whole = saved.read_bytes()
    with safetensors.safe_open(saved, "pt") as file:
        newer = safetensors.torch.save(safetensors.torch.load(whole), file.metadata() | {"format_version": "3"})
        assert json.loads(file.metadata()["nnopt"])["problem"]["objective"] == ["deflection", 1]
    flipped = whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]
    for content, message in [
        (whole[:-50], "cut short"),
        (b"", "cut short"),
        (flipped, "checksum"),
        (newer, "version 3, newer"),
    ]:
        saved.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            Predictor.load(saved, catalog.ibeam())


def test_another_problem_is_refused(saved):
    beam = catalog.ibeam()

    def altered(**inputs):
        outputs = beam.model(**{name: inputs[name] for name in beam.arguments})
        return outputs | {"stress": outputs["stress"] * 1.000001}

    for problem, message in [
        (catalog.welded_beam(), "variables"),
        (rebuilt(beam, limits={"area": (None, "max_area")}), "limits"),
        (rebuilt(beam, altered), "formulas have changed.*stress"),
    ]:
        with pytest.raises(ValueError, match=message):
            Predictor.load(saved, problem)


def test_a_full_disk_leaves_the_old_file_whole(beam_predictor, saved, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    saved.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        beam_predictor.save(saved)
    assert saved.read_bytes() == b"old" and list(saved.parent.iterdir()) == [saved]


def test_rounded_optima_that_just_miss_a_limit_are_still_the_labels():
    problem = Problem(lambda x: x, variables={"x": (0, 10)}, parameters={"p": (1, 2)}, limits={"x": ("p", None)})
    p = np.linspace(1, 2, 40)
    predictor = train(problem, CenterBoundary(iterations=5), samples={"p": p}, optima={"x": p - 1e-5})
    assert predictor.predict({"p": p}, refine=False).x["x"].tolist() == pytest.approx(p, abs=1e-3)


def test_a_costly_equality_is_not_cheated_on():
    def model(x, p):
        return {"f": x.sum(-1) ** 6, "size": x.prod(-1) / p}

    variables = {"x": Real(0.5, 3, size=2)}
    problem = Problem(model, variables=variables, parameters={"p": (1, 2)}, minimize="f", limits={"size": (1, 1)})
    report = train(problem, MultiHead(steps=1000, labels=500, learn_from="both")).report
    assert report.raw.mean_gap < 1e-3 and report.raw.feasible_share == report.refined.feasible_share == 1


def test_the_median_along_an_expanded_axis_and_past_nan():
    """Constant limits have their scales expanded over the batch, and learning from the objective measures those."""
    assert median(torch.tensor([[25.0], [2.0]]).expand(2, 50), 1).tolist() == [25, 2]
    assert median(torch.tensor([[4.0, torch.nan, 1, 3, 2]]), 1).tolist() == [2]


@pytest.mark.parametrize(("make", "directly"), [(two_wells, False), (catalog.tvp_parabola, True)])
def test_the_objective_is_learned_directly_only_where_optima_do_not_compete(make, directly):
    problem, seen = make(), set()
    problem = rebuilt(problem, limits={"x": (None, 1.9)})
    train(problem, MultiHead(steps=100, labels=100), callback=lambda progress: seen.update(progress.metrics))
    assert ("loss/violation" in seen) == directly
