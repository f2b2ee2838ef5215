"""Variables without bounds, and variables that are matrices, through every way in and out."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nnopt
from nnopt import Choice, Integer, Local, Problem, Real, Simulator, Status, solve
from tests.helpers import SOLVERS, Spy, rebuilt

TARGET = torch.arange(6.0, dtype=torch.float64).view(2, 3) / 4


def can(radius, height, volume):
    return {"area": 2 * math.pi * radius * (radius + height), "holds": math.pi * radius**2 * height}


def cans(model=can, high=None):
    return Problem(
        model,
        variables={"radius": (0, high), "height": Real(0, high, nominal=2)},
        parameters={"volume": Real(500, 2000, nominal=1000)},
        minimize="area",
        limits={"holds": ("volume", None)},
    )


@pytest.mark.parametrize("name", SOLVERS)
def test_every_solver_takes_open_ends(name):
    spy = Spy(
        Problem(
            lambda x, y, z: (x - 30) ** 2 + (y + 1) ** 2 + z.exp() - 0.5 * z,
            variables={"x": (None, None), "y": (2, math.inf), "z": (None, 7)},
        )
    )
    result = solve(spy.problem, SOLVERS[name])
    assert [float(value) for value in result.x.values()] == pytest.approx([30, 2, math.log(0.5)], abs=1e-5)
    assert spy.seen("x").isfinite().all() and spy.seen("y").min() >= 2 and spy.seen("z").max() <= 7


@pytest.mark.parametrize("model", [can, Simulator(can)], ids=["torch", "simulator"])
def test_a_can_with_no_natural_bounds(model):
    result = solve(cans(model))
    assert result.status is Status.CONVERGED and float(result.objective) == pytest.approx(553.581045, rel=1e-6)


def test_a_descent_does_not_rest_on_the_width_of_the_box():
    results = [solve(cans(high=high), Local(), start={"radius": 1}) for high in (1e6, 1e12, 1e30, None)]
    assert all(float(result.objective) == pytest.approx(553.581045, rel=1e-8) for result in results)
    counts = [int(result.evaluations) for result in results]
    assert np.ptp(counts[:3]) <= 3 and max(counts) < 70


def test_a_problem_with_no_least_value_ends_and_is_not_called_converged():
    result = solve(Problem(lambda x: -x, variables={"x": (0, None)}))
    assert result.status is Status.FINISHED and -math.inf < result.objective < -1e9


@given(st.floats(-1e9, 1e9), st.sampled_from([(None, None), (-1e9, None), (None, 1e9)]))
def test_the_unit_box_reaches_every_value(value, ends):
    space = Problem(lambda x: x, variables={"x": Real(*ends)}).spaces(torch.device("cpu"))[0]
    x = torch.tensor([[value]], dtype=torch.float64)
    assert 0 <= (unit := space.to_unit(x)) <= 1 and float(space.from_unit(unit)) == pytest.approx(value, 1e-6, 1e-5)


def test_a_predictor_of_open_variables_is_saved_and_refines(tmp_path):
    nnopt.train(cans(), nnopt.MultiHead(steps=300, labels=100)).save(tmp_path / "file")
    predictor = nnopt.Predictor.load(tmp_path / "file", cans())
    assert float(predictor.predict({"volume": 1000}).objective) == pytest.approx(553.581045, rel=1e-7)
    raw = predictor.predict({"volume": 1000}, refine=False)
    assert raw.feasible and 553.58 < raw.objective < 1.05 * 553.58


def transport(flow, price):
    return {"cost": ((flow - TARGET) ** 2 + price * flow).sum((1, 2)), "sent": flow.sum(2), "doubled": 2 * flow}


def matrices(model=transport):
    return Problem(
        model,
        variables={"flow": Real(0, [3, 3, 3], size=(2, 3))},
        parameters={"price": Real(-0.1, 0.1, size=(2, 3), nominal=0)},
        minimize="cost",
        limits={"doubled": (None, [[9], [2.2]]), "sent": (0.9, None)},
    )


OPTIMUM = np.array([[0.05, 0.3, 0.55], [0.75, 1, 1.1]])


@pytest.mark.parametrize("name", SOLVERS)
def test_every_solver_takes_a_matrix(name):
    result = solve(matrices(), SOLVERS[name])
    np.testing.assert_allclose(result.x["flow"], OPTIMUM, atol=1e-5)
    assert result.outputs["doubled"].shape == (2, 3) and "doubled[1][2]" in str(result)


def test_a_batch_of_matrices_goes_through_a_table_and_back():
    prices = np.linspace(-0.1, 0.1, 30).reshape(5, 2, 3)
    result = solve(matrices(), parameters={"price": prices})
    assert result.x["flow"].shape == result.outputs["doubled"].shape == (5, 2, 3) and result[3].x["flow"].shape == (
        2,
        3,
    )
    table = result.to_frame()
    assert table["flow[1][0]"].tolist() == result.x["flow"][:, 1, 0].tolist()
    assert torch.equal(nnopt.evaluate(matrices(), table).objective, result.objective)


def test_a_simulator_gets_and_gives_matrices(tmp_path):
    def model(flow, price):
        return {"cost": ((flow - TARGET.numpy()) ** 2 + price * flow).sum(), "sent": flow.sum(1), "doubled": 2 * flow}

    for replayed in (False, True):
        result = solve(matrices(Simulator(model, journal=tmp_path / "journal")), Local())
        np.testing.assert_allclose(result.x["flow"], OPTIMUM, atol=1e-4)
        assert (result.replays > 0) == replayed


def test_a_limit_may_end_at_a_matrix_or_a_row():
    problem = rebuilt(matrices(), parameters={"price": Real(0, 0, (2, 3), 0), "most": Real(0, 1, 3, [0.5, 0.6, 0.7])})
    result = solve(rebuilt(problem, limits={"flow": (None, "most")}))
    np.testing.assert_allclose(result.x["flow"], [[0, 0.25, 0.5], [0.5, 0.6, 0.7]], atol=1e-4)


def test_matrices_of_whole_numbers_and_of_parts():
    def model(count, part):
        return ((count - 4 * TARGET) ** 2).sum((1, 2)) + ((part[..., 0] - 4 * TARGET[:, :2]) ** 2).sum((1, 2))

    parts = Choice({"small": [0.5, 9], "large": [3.5, 9]}, size=(2, 2))
    result = solve(Problem(model, variables={"count": Integer(0, 7, size=(2, 3)), "part": parts}))
    assert torch.equal(result.x["count"], 4 * TARGET) and result.labels["part"] == [["small"] * 2, ["large"] * 2]


def test_a_predictor_of_matrices_is_saved_and_exported(tmp_path):
    import onnxruntime

    nnopt.train(matrices(), nnopt.MultiHead(steps=300, labels=200, learn_from="labels")).save(tmp_path / "file")
    predictor = nnopt.Predictor.load(tmp_path / "file", matrices())
    np.testing.assert_allclose(predictor.predict({}).x["flow"], OPTIMUM, atol=1e-5)
    with pytest.warns(UserWarning, match="of random cases"):  # without retreats, many lie just outside a limit
        predictor.export_onnx(tmp_path / "file.onnx")
    x, *_ = onnxruntime.InferenceSession(tmp_path / "file.onnx").run(None, {"parameters": np.zeros((1, 6))})
    assert x.shape == (1, 6) and abs(x[0] - OPTIMUM.ravel()).max() < 0.1
