"""Exported files, judged on ONNX Runtime's own output by the user's model."""

import json

import numpy as np
import onnxruntime
import pytest
import torch

import nnopt
from experiments.references import as_table, sample
from nnopt import CenterBoundary, MultiHead, Problem, Truss, catalog, train
from nnopt.prediction import export
from tests.helpers import ROOT, circle, rebuilt, two_wells

QUICK = MultiHead(steps=600, labels=1000)


def run_onnx(path, table):
    return onnxruntime.InferenceSession(path).run(None, {"parameters": table})[:2]


def test_verdicts_are_the_models(beam_predictor, tmp_path):
    beam_predictor.export_onnx(tmp_path / "beam.onnx")
    problem = catalog.ibeam()
    parameters = sample(problem, 2000)
    x, feasible = run_onnx(tmp_path / "beam.onnx", as_table(parameters))
    inputs = parameters | dict(zip(problem.variables, x.T))
    outputs = problem.model(**{name: torch.tensor(inputs[name]) for name in problem.arguments})
    met = np.all([outputs[name].numpy() <= (1 + 1e-8) * inputs[f"max_{name}"] for name in ("area", "stress")], 0)
    assert x.dtype == np.float64 and np.array_equal(feasible, met) and 0.95 < feasible.mean() < 1
    assert run_onnx(tmp_path / "beam.onnx", np.full((1, 5), np.nan))[1].tolist() == [False]
    assert str(ROOT).encode() not in (tmp_path / "beam.onnx").read_bytes()

    session, table = onnxruntime.InferenceSession(tmp_path / "beam.onnx"), as_table(parameters)
    table[0, list(parameters).index("max_area")] = 20
    x, feasible, violation, extrapolated = session.run(None, {"parameters": table})
    truth = nnopt.evaluate(problem, dict(zip(problem.variables, x.T)), parameters=dict(zip(parameters, table.T)))
    assert extrapolated.nonzero()[0].tolist() == [0] and violation == pytest.approx(truth.violation.numpy(), abs=1e-8)
    about = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert about["parameters"] == list(problem.parameters) and about["variables"] == list(problem.variables)
    assert about["trained_high"] == [parameter.high[0] for parameter in problem.parameters.values()]


def capacitor(total):
    variables, parameters = {"c": (1e-8, 2e-7)}, {"limit": (5e-8, 1.5e-7)}
    limits = {"total": (None, "limit")}
    return Problem(
        lambda c: {"total": total(c)}, variables=variables, parameters=parameters, maximize="c", limits=limits
    )


@pytest.mark.filterwarnings("ignore:.*true for")
@pytest.mark.parametrize("total", [lambda c: c + 2e-9, lambda c: c * 1.000009], ids=["addend", "factor"])
def test_tiny_addends_and_factors_near_one_are_kept(total, tmp_path):
    train(capacitor(total), MultiHead(steps=300, labels=300, learn_from="labels")).export_onnx(tmp_path / "c.onnx")
    limit = np.linspace(5e-8, 1.5e-7, 200_000)
    x, feasible = run_onnx(tmp_path / "c.onnx", limit[:, None])
    excess = total(x[:, 0]) / limit - 1
    assert feasible.any() and excess[feasible].max() <= 1e-8 and excess[~feasible].min(initial=1) > 0


def test_an_equality_of_zero_in_large_units_keeps_its_verdict(tmp_path):
    def model(w, demand):
        return {"f": (w * w * torch.tensor([1.0, 2, 3])).sum(-1), "balance": w.sum(-1) - demand}

    variables, parameters = {"w": nnopt.Real(0, 9e6, 3)}, {"demand": (1e6, 1e7)}
    problem = Problem(model, variables=variables, parameters=parameters, minimize="f", limits={"balance": (0, 0)})
    train(problem, MultiHead(steps=100, labels=100)).export_onnx(tmp_path / "w.onnx")
    demand = np.linspace(1e6, 1e7, 500)
    x, feasible = run_onnx(tmp_path / "w.onnx", demand[:, None])
    assert feasible.mean() > 0.95 and abs(x.sum(1) / demand - 1)[feasible].max() < 1e-14


def test_a_graph_that_computes_other_values_gives_no_verdicts(tmp_path, monkeypatch):
    stray, convert = [2e-9], export._convert
    predictor = train(capacitor(lambda c: c + stray[0]), MultiHead(steps=20, labels=20))

    def faulty(*arguments):
        stray[0] = 0.0
        model, stray[0] = convert(*arguments), 2e-9
        return model

    monkeypatch.setattr(export, "_convert", faulty)
    with pytest.warns(UserWarning, match="unverified `candidates`.*other values"):
        predictor.export_onnx(tmp_path / "c.onnx")


@pytest.mark.parametrize(
    ("problem", "method"),
    [
        (circle(True), QUICK),
        (rebuilt(circle(True), linear=()), QUICK),
        (two_wells(), QUICK),
        (catalog.tvp_parabola(), CenterBoundary(samples=300, iterations=9)),
    ],
)
def test_vectors_equalities_and_several_heads(problem, method, tmp_path):
    predictor, parameters = train(problem, method), sample(problem, 20)
    predictor.export_onnx(tmp_path / "model.onnx")
    x, feasible = run_onnx(tmp_path / "model.onnx", as_table(parameters))
    assert feasible.all() and x == pytest.approx(
        predictor.predict(parameters, refine=False).x["x"].view(20, -1).numpy(), abs=5e-3
    )


def test_a_linear_solve_gives_candidates_and_says_so(tmp_path):
    predictor = train(catalog.truss10(), MultiHead(steps=20, labels=20), budget=20_000)
    with pytest.warns(UserWarning, match="unverified `candidates`"):
        predictor.export_onnx(tmp_path / "truss.onnx")
    candidates, extrapolated = run_onnx(tmp_path / "truss.onnx", np.array([[100.0, 90]]))
    assert extrapolated.tolist() == [False]
    assert candidates == pytest.approx(predictor.propose({"load2": [100], "load4": 90})["areas"].numpy(), abs=1e-3)


def test_exports_and_trusses_ignore_the_default_device(beam_predictor, tmp_path):
    with torch.device("meta"):
        beam_predictor.export_onnx(tmp_path / "beam.onnx")
        truss = Truss(
            nodes={"A": (0, 0), "B": (8, 0), "C": (4, 3)},
            members=[("A", "C"), ("B", "C")],
            supports=["A", "B"],
            load_cases=[{"C": (0, -60)}],
            modulus=2e4,
            density=0.5,
        )
        assert float(nnopt.solve(truss.problem(stress=10, area=(1, 9))).objective) == pytest.approx(25)
    assert run_onnx(tmp_path / "beam.onnx", as_table(sample(catalog.ibeam(), 9)))[1].any()
