"""`evaluate`, and the rows and tables of a result."""

import numpy as np
import pandas as pd
import pytest
import torch

import nnopt
from nnopt import Choice, Problem, Simulator, Status, catalog, evaluate, solve
from tests.helpers import Spy, bowl, limited, mixed_sizes, recording

BEAM = {"h": 80, "b": 50, "tw": 0.9, "tf": 2.3}


def test_one_design_costs_one_call_and_is_not_changed():
    spy = Spy(catalog.ibeam())
    result = evaluate(spy.problem, BEAM)
    assert spy.rows == result.evaluations == 1 and {name: float(v) for name, v in result.x.items()} == BEAM
    assert result.feasible and result.status is Status.FINISHED
    assert float(result.outputs["area"]) == pytest.approx(2 * 50 * 2.3 + 0.9 * 75.4)


def test_a_broken_limit_is_named_and_no_search_is_claimed():
    result = evaluate(catalog.ibeam(), BEAM | {"tf": 3})
    assert not result.feasible and float(result.violation) == pytest.approx(66.6 / 300)
    assert "BROKEN by 66.6" in str(result) and "was found" not in str(result) and "minimized" not in str(result)


@pytest.mark.parametrize("name", ["spring", "pressure_vessel", "battery", "tsp", "truss10"])
def test_it_agrees_with_solve(name):
    solved = solve(getattr(catalog, name)(), budget=400)
    checked = evaluate(solved.problem, solved.x)
    assert checked.feasible == solved.feasible and float(checked.objective) == pytest.approx(float(solved.objective))


@pytest.mark.parametrize("count", [2, 50])
def test_every_row_of_a_batch_keeps_its_own_design(count):
    flanges = np.linspace(4, 1, count)
    result = evaluate(catalog.ibeam(), BEAM | {"tf": flanges}, parameters={"max_stress": 100})
    assert result.x["tf"].tolist() == flanges.tolist()
    assert result.feasible.tolist() == (100 * flanges + 0.9 * (80 - 2 * flanges) <= 300).tolist()


def test_a_simulator_is_called_once_for_each_design():
    calls, x = [], np.linspace(-1, 1, 11)
    result = evaluate(limited(recording(calls)), {"x": x, "y": 0.5})
    assert calls == [(value, 0.5) for value in x] and result.feasible.tolist() == (x <= 0.5).tolist()


def test_a_failed_call_is_one_undefined_row():
    result = evaluate(limited(lambda x, y: bowl(x, y / x)), {"x": [0, 1], "y": 0})
    assert list(result.status) == [Status.UNDEFINED, Status.FINISHED] and result.failures == 1


def test_a_random_simulator_gives_standard_errors():
    problem = Problem(Simulator(lambda x, seed: x + np.random.default_rng(seed).normal()), variables={"x": (0, 1)})
    assert 0.05 < evaluate(problem, {"x": 0.5}).standard_errors["objective"] < 1


def test_a_model_that_mixes_rows_is_refused():
    with pytest.raises(ValueError, match="mixes rows"):
        evaluate(Problem(lambda x: x / x.max(), variables={"x": (1, 9)}), {"x": [2, 3]})


@pytest.mark.parametrize(
    ("design", "error", "message"),
    [
        ({"h": 80}, ValueError, "lacks 'b', 'tw', 'tf'"),
        (BEAM | {"h": 81}, ValueError, "design 'h' is outside its bounds"),
        (BEAM | {"height": 8}, ValueError, "unknown design 'height'"),
        ([80, 50, 0.9, 2.3], TypeError, "by name"),
        (None, ValueError, "must give every variable"),
    ],
)
def test_mistakes_are_named(design, error, message):
    with pytest.raises(error, match=message):
        evaluate(catalog.ibeam(), design)


@pytest.fixture(scope="module")
def batch():
    return solve(mixed_sizes(), nnopt.Local(), parameters=pd.DataFrame({"p": [0.0, 1, 2]}, index=list("abc")))


def test_a_row_is_a_result_of_its_own(batch):
    row = batch[-1]
    assert not row.batched and row.status is Status.CONVERGED and row.parameters["p"] == 2
    assert torch.equal(row.x["v"], batch.x["v"][2]) and torch.equal(row.outputs["pair"], batch.outputs["pair"][2])
    assert f"cost = {batch.objective[2]:.9g}" in str(row) and row.to_dict()["feasible"] is True
    assert [float(each.objective) for each in batch] == batch.objective.tolist()
    with pytest.raises(IndexError):
        batch[3]
    with pytest.raises(TypeError, match="single instance"):
        row[0]


@pytest.mark.parametrize("rows", [slice(1, None), [1, 2], torch.tensor([False, True, True])], ids=repr)
def test_several_rows_are_a_batch(batch, rows):
    part = batch[rows]
    assert len(part) == 2 and part.parameters["p"].tolist() == [1, 2] and list(part.to_frame().index) == ["b", "c"]


def test_a_frame_has_a_column_for_each_element_and_can_be_evaluated(batch):
    frame = batch.to_frame()
    assert list(frame.index) == ["a", "b", "c"] and frame["pair[1]"].tolist() == batch.outputs["pair"][:, 1].tolist()
    assert frame["feasible"].dtype == bool and set(frame["status"]) == {"CONVERGED"}
    again = evaluate(batch.problem, frame, parameters=frame).to_frame()
    pd.testing.assert_frame_equal(again.drop(columns="status"), frame.drop(columns="status"))
    frame.loc["a", "cost"] = -1
    assert batch.objective[0] != -1 and len(batch[0].to_frame()) == 1 and len(batch[:0].to_frame()) == 0


def test_parts_go_by_their_labels():
    problem = Problem(lambda part: part[:, 0], variables={"part": Choice({"light": [1, 1], "heavy": [8, 3]})})
    result = evaluate(problem, {"part": ["heavy", "light"]})
    assert result.to_frame()["part"].tolist() == ["heavy", "light"] and result[0].labels == {"part": "heavy"}


def test_a_table_is_judged_under_its_own_parameters():
    table = pd.DataFrame([BEAM, BEAM], index=["wide", "tight"]).assign(max_area=[300, 250])
    assert evaluate(catalog.ibeam(), table).to_frame()["feasible"].to_dict() == {"wide": True, "tight": False}
    assert evaluate(catalog.ibeam(), table, parameters={"max_area": 400}).feasible.all()
