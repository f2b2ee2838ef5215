"""`feasible`, `CONVERGED` and printed gains, judged from the model's own outputs."""

import math
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nnopt
from experiments.generated import generate
from experiments.references import gap, meets_limits
from experiments.verdicts import FAULTS, WAYS, examine
from nnopt import Problem, Real, Simulator, Status, solve
from nnopt.engine.loop import Loop
from nnopt.engine.optimality import confirm
from nnopt.engine.programs import pose
from nnopt.nlp.examining import certify
from tests.helpers import SOLVERS, opened, rebuilt

any_solver = pytest.mark.parametrize("solver", SOLVERS.values(), ids=SOLVERS)


def can(reach):
    def model(r, h):
        return {"area": 2 * math.pi * r * (r + h), "volume": math.pi * r**2 * h}

    return Problem(
        model, variables={"r": (0, reach), "h": (0, reach)}, minimize="area", limits={"volume": (1000, None)}
    )


def interest():
    def model(rate, n):
        return {"growth": (1 + rate) ** n}

    return Problem(model, variables={"rate": (0, 1), "n": (10, 360)}, maximize="rate", limits={"growth": (None, 2)})


def disc(reach, unit=1.0):
    def model(x, y):
        return {"sum": x + y, "outside": unit * (x**2 + y**2 - 1)}

    variables = dict.fromkeys("xy", (-reach, reach))
    return Problem(model, variables=variables, maximize="sum", limits={"outside": (None, 0)})


STEEP = {
    "can": (can(1e9), 553.5810446),
    "can, 1e20": (can(1e20), 553.5810446),
    "interest": (interest(), 2**0.1 - 1),
    "disc": (disc(1e9), 2**0.5),
    "disc, 1e20": (disc(1e20), 2**0.5),
    "disc, in tiny units": (disc(1e9, 1e-15), 2**0.5),
    "disc, in huge units": (disc(1e9, 1e15), 2**0.5),
    "huge objective": (Problem(lambda x: x.exp(), variables={"x": (400, 500)}), math.exp(400)),
}


@pytest.mark.parametrize("name", STEEP)
def test_wide_boxes_and_steep_outputs(name):
    problem, optimum = STEEP[name]
    assert np.abs(gap(solve(problem, seed=range(3)), optimum)).max() <= 1e-6


@any_solver
@pytest.mark.parametrize("name", ["can", "interest", "disc"])
def test_no_solver_beats_their_optima_without_refinement(name, solver):
    problem, optimum = STEEP[name]
    assert gap(solve(problem, solver, refine=False, budget=2000, seed=range(3)), optimum).min() >= -1e-7


@pytest.mark.parametrize("name", ["can", "interest", "disc"])
def test_nor_on_a_simulator(name):
    problem, optimum = STEEP[name]
    assert gap(solve(rebuilt(problem, Simulator(problem.model)), budget=300), optimum) >= -1e-7


def test_a_simulator_with_a_huge_objective():
    result = solve(Problem(Simulator(lambda x: math.exp(x)), variables={"x": (500, 600)}), budget=200)
    assert result.feasible and result.x["x"] < 510 and result.objective == math.exp(result.x["x"])


@any_solver
def test_a_steep_limit_that_nothing_meets(solver):
    problem = Problem(lambda x: {"e": x.exp()}, variables={"x": (0, 100)}, minimize="x", limits={"e": (None, 0.5)})
    result = solve(problem, solver)
    assert not result.feasible and result.status is not Status.CONVERGED and "BROKEN" in str(result)


def test_a_zero_factor_buys_a_product_no_slack():
    problem = Problem(
        lambda x: {"f": x[:, 0], "g": 1e-9 * (x.prod(-1) - 7)},
        variables={"x": Real(0, 1e9, size=3)},
        minimize="f",
        limits={"g": (0, 0)},
    )
    assert not solve(problem, start={"x": [[1e9, 1e7, 0], [1e9, 1e7, 1e-15]]}, budget=1).feasible.any()


@pytest.mark.parametrize("unit", [1e-15, 1, 1e9])
def test_an_equality_of_zero_is_met_in_any_units(unit):
    problem = Problem(
        lambda x: {"f": x.sum(-1), "g": unit * (x.square().sum(-1) - 0.3)},
        variables={"x": Real(-1e3, 1e3, size=3)},
        minimize="f",
        limits={"g": (0, 0)},
    )
    result = solve(problem)
    assert result.feasible and float(result.x["x"].square().sum()) == pytest.approx(0.3, rel=1e-11)
    assert float(result.objective) == pytest.approx(-(0.9**0.5))


@pytest.mark.parametrize("model", ["torch", "simulator"])
def test_a_verdict_owes_nothing_to_the_seed_or_the_other_rows(model):
    def reserve(x, p):
        return {"f": (x - 1.1) ** 2, "g": x**40 - p * 1.1**40}

    problem = Problem(
        reserve if model == "torch" else Simulator(reserve),
        variables={"x": (1.1, 1.1)},
        parameters={"p": (0, 1e30)},
        minimize="f",
        limits={"g": (None, 0)},
    )
    for others, seed in (([], 0), ([1e30] * 9, 1), ([0.0], 2)):
        result = solve(problem, parameters={"p": [1 - 1e-7, 1 + 1e-7, *others]}, seed=seed)
        assert result.feasible[:2].tolist() == [False, True]


@pytest.mark.parametrize("kind", [lambda model: model, Simulator], ids=["torch", "simulator"])
def test_rounding_in_a_scaled_margin_of_discrete_variables_is_forgiven(kind):
    def model(t, n):
        return {"f": n * t, "margin": 100 * (n * t - 2.1) / 2.1}

    variables = {"t": nnopt.Choice([0.7, 1.2, 2.5]), "n": nnopt.Integer(1, 6)}
    problem = Problem(kind(model), variables=variables, minimize="f", limits={"margin": (0, None)})
    assert abs(gap(solve(problem), 2.1)) <= 1e-12
    assert solve(problem, start={"t": 0.7, "n": 3}, budget=1 if problem.model is model else 3).feasible


def test_also_beside_a_real_variable():
    def model(a, b, x):
        return {"f": a + b + (x - 1) ** 2, "balance": (0.1 * a - 0.3 * b) * 9.81}

    variables = {"a": nnopt.Integer(1, 9), "b": nnopt.Integer(1, 9), "x": (0, 3)}
    assert abs(gap(solve(Problem(model, variables=variables, minimize="f", limits={"balance": (0, 0)})), 4)) <= 1e-6


def test_but_not_an_excess_in_tiny_units():
    problem = Problem(
        lambda n: {"excess": (n // 1 + n - 7) * 1.3e-15},
        variables={"n": nnopt.Integer(0, 9)},
        maximize="n",
        limits={"excess": (None, 0)},
    )
    assert solve(problem).objective == 3


def test_digits_that_end_in_zeros_by_chance_are_no_rounding():
    problem = Problem(lambda x: {"g": x - 1}, variables={"x": (0, 2)}, minimize="x", limits={"g": (None, 0)})
    assert not solve(problem, start={"x": [1 + 2.0**-30, 1 + 101 * 2.0**-40]}, budget=1).feasible.any()


def test_an_equality_of_small_changes_to_large_constants():
    def model(dx, dy, shim):
        return {"f": dx**2 + dy**2, "miss": torch.hypot(310 + dx, 430 + dy) - math.hypot(310, 430) - shim}

    variables, shims = {"dx": (-1, 1), "dy": (-1, 1)}, np.geomspace(1e-4, 0.5, 9)
    problem = Problem(model, variables=variables, parameters={"shim": (0, 1)}, minimize="f", limits={"miss": (0, 0)})
    assert abs(gap(solve(problem, parameters={"shim": shims}), shims**2)).max() <= 1e-6


def minimax_polynomial():
    t = torch.linspace(0, 1, 201, dtype=torch.float64)
    powers, target = torch.stack([t**k for k in range(6)]), (6 * t.acos()).cos()
    return Problem(lambda c: (c @ powers - target).abs().amax(-1), variables={"c": Real(-1000, 1000, size=6)})


def square(reach):
    return dict.fromkeys("xy", (-reach, reach))


@pytest.mark.parametrize(
    ("problem", "optimum"),
    [
        (minimax_polynomial(), 0.0156190),
        (Problem(lambda x, y: (1 - x) ** 2 + 100 * (y - x**2) ** 2, variables=square(1e20)), 0),
        (Problem(Simulator(lambda x, y: (x - 3) ** 2 + (y + 2) ** 2), variables=square(1e9)), 0),
        (Problem(Simulator(lambda x, y: abs(x - y) + abs(x + y - 3) / 9), variables=square(5)), 0),
        (Problem(lambda x, y: -(-((x - 700) ** 2) - y**2).exp(), variables=square(1e6)), -1),
    ],
    ids=["kinks", "rosenbrock", "bowl", "ridge", "plateau"],
)
def test_converged_only_at_the_optimum(problem, optimum):
    result = solve(problem, budget=None if callable(problem.model) else 500)
    assert result.status is not Status.CONVERGED or abs(gap(result, optimum)) <= 1e-5


@pytest.mark.parametrize("unit", [1e-9, 1])
def test_nor_part_of_the_way_along_a_narrow_valley(unit):
    def model(x):
        return unit * ((x[:, 0] + 1.312) ** 2 + 50 * (x[:, 1:] - x[:, :-1] ** 2).square().sum(-1))

    result = solve(
        Problem(model, variables={"x": Real(-1e9, 1e9, 4)}), nnopt.Cuckoo(iterations=20), budget=3000, seed=range(8)
    )
    assert (result.objective[result.status == Status.CONVERGED] <= 1e-9 * unit).all()


def test_nor_at_a_maximum_along_an_equality():
    def model(x):
        return {"f": x[:, 1], "radius": x.square().sum(-1)}

    problem = Problem(model, variables={"x": Real(-2, 2, 2)}, minimize="f", limits={"radius": (1, 1)})
    x = torch.tensor([[0.0, 0], [1, -1]], dtype=torch.float64)
    with opened(problem, x) as search:
        search.claims.note_descents(search.everyone(), search.incumbent.key, -x[1:] / 2, x[0].bool())
        assert Loop(search, None, 0).run(confirm(search), math.inf)[0].tolist() == [False, True]


def gains(result):
    return [float(figure) for figure in re.findall(r"gains about (\S+)", str(result))]


def test_no_gain_is_invented_where_the_limits_are_degenerate():
    def model(x, y, t):
        return {"shifted": x + 100, "sum": x + y, "product": x * y}

    limits = {"shifted": (None, "t"), "sum": (None, 1), "product": (0.25, None)}
    result = solve(Problem(model, variables={"x": (0, 1), "y": (0, 1), "t": (0, 200)}, minimize="t", limits=limits))
    assert abs(gap(result, 100.5)) <= 1e-5 and all(gain <= 1.01 for gain in gains(result))


@pytest.mark.parametrize("kind", [lambda model: model, Simulator], ids=["torch", "simulator"])
@pytest.mark.parametrize(("overtime_from", "expected"), [(100.2, []), (150, [5])])
def test_no_gain_is_printed_across_a_kink(kind, overtime_from, expected):
    def model(q):
        return {"profit": 5 * q - 10 * (q - overtime_from + abs(q - overtime_from)), "hours": 2 * q}

    result = solve(Problem(kind(model), variables={"q": (0, 500)}, maximize="profit", limits={"hours": (None, 200)}))
    assert abs(gap(result, 500)) <= 1e-7 and gains(result) == expected


def test_of_two_limits_on_one_face_neither_gains_alone():
    def problem(mass):
        limits = {"volume": (None, 2), "mass": (None, mass)}
        return Problem(
            lambda x, y: {"f": x * y, "volume": x + y, "mass": 7.8 * (x + y)},
            variables={"x": (0, 5), "y": (0, 5)},
            maximize="f",
            limits=limits,
        )

    both, one = solve(problem(15.6)), solve(problem(20))
    assert str(both).count("binds") == 2 and not gains(both) and gains(one) == pytest.approx([0.0201], rel=1e-3)


def accumulated(x):
    total = torch.zeros(len(x))
    total += x / 3
    return total


def assigned(x):
    k = torch.zeros(len(x), 2, 2)
    k[:, 0, 0] = x / 3
    return k.sum((1, 2))


@pytest.mark.parametrize("model", [accumulated, assigned])
def test_a_buffer_that_the_model_makes_is_float64(model):
    assert float(solve(Problem(model, variables={"x": (1, 2)})).objective) == 1 / 3


@pytest.mark.parametrize(
    "model",
    [
        lambda x, p: (x - p / p.max()) ** 2,
        lambda x, p: (x - 1) ** 2 if (p > 5).any() else x**2,
        lambda x, p: (x - p + p.min()) ** 2,
    ],
    ids=["max", "any", "min"],
)
@pytest.mark.parametrize("p", [[1, 6], [2, 1, 3, 4, 9, 2, 1] + [3] * 500], ids=["two", "many"])
def test_a_model_that_mixes_its_parameters_rows_is_refused(model, p):
    problem = Problem(model, variables={"x": (0, 2)}, parameters={"p": (1, 9)})
    with pytest.raises(ValueError, match="mixes rows"):
        solve(problem, parameters={"p": p})
    with pytest.raises(ValueError, match="mixes rows"):
        nnopt.train(problem)


@pytest.mark.parametrize("kind", [lambda model: model, Simulator], ids=["torch", "simulator"])
def test_nan_in_an_output_without_a_limit_makes_a_design_undefined(kind):
    def model(x):
        return {"f": x, "root": (x - 0.5) ** 0.5 if torch.is_tensor(x) or x >= 0.5 else math.nan}

    result = solve(Problem(kind(model), variables={"x": (0, 1)}, minimize="f"))
    assert result.outputs["root"].isfinite() and float(result.objective) == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize("vectorized", [False, True])
def test_a_masked_value_is_a_failed_call(vectorized):
    simulator = Simulator(lambda x: 1 + np.ma.masked_less(x, 0.5), vectorized=vectorized)
    result = solve(Problem(simulator, variables={"x": (0, 1)}))
    assert result.failures and 1.5 <= result.objective <= 1.501


def test_a_summary_and_the_judge_agree_on_what_is_broken():
    result = solve(can(1e9), start={"r": 0, "h": 1}, budget=1)
    assert not result.feasible and not meets_limits(result) and "BROKEN by 1e+03" in str(result)


@st.composite
def cases(draw):
    return generate(lambda options: draw(st.sampled_from(options)), lambda low, high: draw(st.floats(low, high)))


@pytest.mark.parametrize("way", WAYS)
@settings(max_examples=15)
@given(case=cases(), seed=st.integers(0, 10**6))
def test_generated_problems_get_true_verdicts(way, case, seed):
    found = examine(case, WAYS[way](case, seed))
    assert not any(found[fault] for fault in FAULTS), found


def test_a_limit_that_is_too_far_off_to_measure_cannot_hold_an_optimum():
    """Its slack is beyond 1e100, and its slope with a tiny multiplier would cancel the objective's."""

    def model(x):
        return {"f": x, "far": torch.exp(280 + x)}

    problem = Problem(model, variables={"x": (-5, 5)}, minimize="f", limits={"far": (1, None)})
    with opened(problem, x := torch.zeros(1, 1, dtype=torch.float64)) as search:
        programs, point, _ = pose(search, x, search.everyone())
        assert not certify(programs, point, np.array([[1.0], [math.exp(-280)]])).any()
