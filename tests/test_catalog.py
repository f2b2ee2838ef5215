"""The problems' definitions against published values, apart from any solver; then their optima."""

import numpy as np
import pytest
import torch

import nnopt
from experiments.references import OPTIMA, gap, quadratic_optimum, sample, wave_optimum
from nnopt import catalog


def outputs(problem, **design):
    values = {name: kind.nominal.reshape(kind.shape) for name, kind in problem.parameters.items()} | design
    result = problem.model(
        **{name: torch.tensor(np.array([values[name]]), dtype=torch.float64) for name in problem.arguments}
    )
    return {name: value[0].numpy() for name, value in result.items()} if isinstance(result, dict) else float(result)


@pytest.mark.parametrize(
    ("name", "design"),
    [
        ("ibeam", {"h": 80, "b": 50, "tw": 0.9, "tf": 228 / 98.2}),
        ("spring", {"d": 0.05168906, "D": 0.35671774, "N": 11.288966}),
        ("three_bar_truss", {"x1": 0.78867513, "x2": 0.40824829}),
        ("cantilever", {"x": [6.0160159, 5.3091739, 4.4943296, 3.5014750, 2.1526653]}),
        ("welded_beam", {"h": 0.20572964, "l": 3.47048867, "t": 9.03662391, "b": 0.20572964}),
        ("pressure_vessel", {"s": 0.8125, "t": 0.4375, "R": 42.0984456, "L": 176.6365958}),
        ("gear_train", {"x1": 43, "x2": 16, "x3": 19, "x4": 49}),
        ("concrete_beam", {"A": 6.32, "b": 34, "h": 8.5}),
        (
            "speed_reducer",
            {"b": 3.5, "m": 0.7, "z": 17, "l1": 7.3, "l2": 7.7153199, "d1": 3.3502147, "d2": 5.2866545},
        ),
        ("exp_quadratic", {"x1": -6, "x2": 5 / 3}),
    ],
)
def test_published_designs_give_published_objectives_and_are_feasible(name, design):
    problem = getattr(catalog, name)()
    values = outputs(problem, **design) | design | {key: kind.nominal[0] for key, kind in problem.parameters.items()}
    assert values[problem.objective] == pytest.approx(OPTIMA[name], rel=1e-6)
    for key, ends in problem.limits.items():
        for sign, end in zip((-1, 1), ends):
            if end is not None:
                end = values[end] if isinstance(end, str) else end
                assert np.all(sign * (values[key] - end) <= 1e-6 * max(1, abs(end)))


@pytest.mark.parametrize(
    ("a", "x", "y"),
    [
        ((0.12, 0.213, 0.54, 0.17, 1.23), 3.7459, -0.2300),
        ((-0.2, -0.2, -0.54, -0.17, -1.23), 19.3546, -23.6663),
    ],
)
def test_wave_rows_of_the_paper(a, x, y):
    result = nnopt.solve(catalog.tvp_wave(), parameters={f"a{i + 1}": value for i, value in enumerate(a)})
    assert (float(result.x["x"]), float(result.objective)) == pytest.approx((x, y), abs=1e-4)


def test_dc3_data_match_the_benchmark():
    data = catalog.dc3_data()
    firsts = [data[name].flat[0] for name in "qpAXGh"]
    assert firsts == pytest.approx([0.29466500, 0.74497921, 0.95457384, 0.25943364, -0.01658860, 5.74945203], abs=1e-8)


@pytest.mark.parametrize(("name", "mean"), [("dc3_convex", -15.047), ("dc3_nonconvex", -11.592)])
def test_dc3_mean_optimum(name, mean):
    result = nnopt.solve(getattr(catalog, name)(), nnopt.Local(), parameters={"x": catalog.dc3_data()["X"][-833:]})
    assert result.feasible.all()
    assert float(result.objective.mean()) == pytest.approx(mean, abs=6e-4)


@pytest.mark.parametrize("name", [name for name in OPTIMA if name not in ("griewank", "turned_rastrigin")])
def test_default_solver_reaches_the_optimum(name):
    result = nnopt.solve(getattr(catalog, name)(), seed=[0, 1, 2])
    assert np.all(np.abs(gap(result, OPTIMA[name])) <= 1e-6)


@pytest.mark.parametrize(("name", "exact"), [("tvp_quadratic", quadratic_optimum), ("tvp_wave", wave_optimum)])
def test_families_against_exact_optima(name, exact):
    problem = getattr(catalog, name)()
    parameters = sample(problem, 300)
    assert np.mean(np.abs(gap(nnopt.solve(problem, parameters=parameters), exact(**parameters), 1)) <= 1e-6) >= 0.99


def test_parabola_in_closed_form():
    result = nnopt.solve(catalog.tvp_parabola(), parameters={"a1": [1, 1, 4], "a2": [2, -10, 3]})
    assert result.x["x"].tolist() == pytest.approx([-1, 2, -0.375], abs=1e-7)


def test_test_functions_are_shifted_by_their_seed():
    one, other = (nnopt.solve(catalog.sphere(3, seed)).x["x"] for seed in (0, 1))
    assert one.abs().min() > 1e-3 and not torch.allclose(one, other)


def test_battery_gains_from_a_price_spread_and_ends_half_full():
    result = nnopt.solve(
        catalog.battery(), parameters={"prices": np.stack([np.full(24, 0.1), catalog.battery_prices(1)[0]])}
    )
    assert result.objective[0] == pytest.approx(0, abs=1e-9) and result.objective[1] > 0.5
    assert result.outputs["final_charge"].tolist() == pytest.approx([5, 5])
