"""The optimum's derivatives, against closed forms and against solving again."""

import math

import pytest
import torch

import nnopt
from experiments.references import sample
from nnopt import Local, Problem, Real, Simulator, catalog
from tests.helpers import circle, mixed_sizes, rebuilt


def followed(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


def uncompiled(problem):
    def model(**inputs):
        bool(next(iter(inputs.values())).sum() > 0)
        return problem.model(**{name: inputs[name] for name in problem.arguments})

    return rebuilt(problem, model)


def blend(result):
    """A sum of everything that carries a gradient, for each row."""
    parts = [value.reshape(len(result), -1) for value in (result.x | result.outputs).values()]
    every = torch.cat(parts, 1).asinh()
    return every @ torch.linspace(1, 2, every.shape[1], dtype=torch.float64)


def least_deviations():
    def model(a, y):
        return (a[:, :1] + a[:, 1:] * torch.arange(5.0) - y).abs() @ torch.tensor([1.0, 1.1, 1.23, 0.93, 1.37])

    return Problem(model, variables={"a": Real(-9, 9, 2)}, parameters={"y": Real(-1, 1, 5)})


FAMILIES = {
    "ibeam": catalog.ibeam,
    "welded_beam": catalog.welded_beam,
    "mixed": mixed_sizes,
    "circle": lambda: circle(False),
    "plane": lambda: circle(True),
    "reactor": lambda: catalog.reactor(steps=5),
    "kinks": least_deviations,
    "autograd": lambda: uncompiled(mixed_sizes()),
    "truss": catalog.truss10,
}


@pytest.mark.parametrize("name", FAMILIES)
def test_gradients_agree_with_solving_again(name):
    problem, random = FAMILIES[name](), torch.Generator().manual_seed(0)
    cases = sample(problem, 12)
    solvable = (nnopt.solve(problem, Local(), parameters=cases).status == nnopt.Status.CONVERGED).nonzero()[0]
    cases = {key: followed(value[solvable]) for key, value in cases.items()}
    result = nnopt.solve(problem, Local(), parameters=cases)
    steps = {key: 5e-5 * value.detach() * torch.randn(value.shape, generator=random) for key, value in cases.items()}
    gradients = torch.autograd.grad(blend(result).sum(), list(cases.values()))
    changes = torch.cat([(g * step).reshape(len(result), -1) for g, step in zip(gradients, steps.values())], 1)

    def again(multiple):
        moved = {key: value.detach() + multiple * steps[key] for key, value in cases.items()}
        return blend(nnopt.solve(problem, Local(), parameters=moved, start=result))

    # A short step meets the solver's last digits, and a long one the curvature.
    errors = torch.stack([(again(size) - again(-size)) / (2 * size) - changes.sum(1) for size in (1, 20)]).abs().amin(0)
    assert len(solvable) >= 10 and (result.path == "autograd") == (name == "autograd")
    assert (errors <= 1e-4 * changes.abs().sum(1)).all()


def capped(*limits):
    """x = min(p, cap), under each of these limits."""

    def model(x, p):
        return {"f": (x - p) ** 2, "g": x, "twice": 2 * x}

    parameters = {"p": (-3, 3), "cap": Real(-1, 1, nominal=0.5)}
    ends = {"g": (None, "cap"), "twice": (None, 1.0)}
    limits = {name: ends[name] for name in limits}
    return Problem(model, variables={"x": (-2, 2)}, parameters=parameters, minimize="f", limits=limits)


def test_a_free_a_limited_and_a_bounded_optimum_share_one_parameter():
    p, cap = followed([0.1, 2.0, -2.5]), followed(0.5)
    result = nnopt.solve(capped("g"), parameters={"p": p, "cap": cap})
    by_p, by_cap = torch.autograd.grad(result.x["x"].sum(), [p, cap], retain_graph=True)
    assert by_p.tolist() == pytest.approx([1, 0, 0], abs=1e-7) and by_cap.item() == pytest.approx(1)
    assert torch.autograd.grad(result.objective.sum(), p)[0].tolist() == pytest.approx([0, 3, -1], abs=1e-6)
    assert result.gains["g"].tolist() == pytest.approx([0, -3, 0], abs=1e-6)
    assert str(result[1]) and result.to_dict() and len(result.to_frame()) == 3


def test_a_network_learns_through_the_optimum():
    weight, problem = torch.zeros((), requires_grad=True), capped("g")
    for _ in range(12):
        result = nnopt.solve(problem, Local(), parameters={"p": weight * torch.tensor([1.0, -1.0])})
        (gradient,) = torch.autograd.grad((result.x["x"] - torch.tensor([0.3, -0.3])).square().sum(), weight)
        weight = (weight - 0.2 * gradient).detach().requires_grad_()
    assert weight.item() == pytest.approx(0.3, abs=1e-5)


def test_predictions_carry_gradients_too(beam_predictor):
    case = {"max_area": 290.0, "load": 450.0}
    found = []
    for answer in (lambda given: nnopt.solve(catalog.ibeam(), parameters=given), beam_predictor.predict):
        for ask in (answer, beam_predictor.compile().predict):
            given = {name: followed(value) for name, value in case.items()}
            found.append(torch.stack(torch.autograd.grad(ask(given).x["tf"], list(given.values()))))
    assert found[0][0] > 0 and all(torch.allclose(found[0], other, rtol=1e-6, atol=1e-12) for other in found)


def test_no_gradient_is_made_unless_it_is_wanted():
    with torch.no_grad():
        assert not nnopt.solve(capped("g"), parameters={"p": followed(1.0)}).objective.requires_grad
    assert not nnopt.solve(capped("g"), parameters={"p": torch.tensor(1.0)}).objective.requires_grad


@pytest.mark.parametrize(
    ("problem", "value"),
    [
        (capped("g"), 0.5),  # the limit is just beginning to bind
        (capped(), 2.0),  # and so is the bound
        (
            Problem(lambda x, y, p: (x + y - p) ** 2, variables={"x": (-2, 2), "y": (-2, 2)}, parameters={"p": (0, 1)}),
            0.5,
        ),
    ],
    ids=["limit", "bound", "valley"],
)
def test_a_degenerate_optimum_says_that_it_has_no_gradient(problem, value):
    result = nnopt.solve(problem, Local(), parameters={"p": followed(value)})
    with pytest.raises(RuntimeError, match="degenerate"):
        result.x["x"].backward()


def test_limits_that_repeat_one_another_have_no_gain_and_spoil_only_their_own_gradients():
    p, cap = followed(2.0), followed(0.5)
    result = nnopt.solve(capped("g", "twice"), parameters={"p": p, "cap": cap})
    assert math.isnan(result.gains["g"]) and math.isnan(result.gains["twice"])
    with pytest.raises(RuntimeError, match="degenerate"):
        result.objective.backward()
    result = nnopt.solve(capped("g", "twice"), parameters={"p": p, "cap": 0.5})
    assert torch.autograd.grad(result.objective, p)[0].item() == pytest.approx(3)


def test_only_rows_that_are_used_need_a_gradient():
    cap = followed([0.5, -2.5])
    result = nnopt.solve(capped("g"), parameters={"p": 2.0, "cap": cap})
    assert torch.autograd.grad(result.x["x"][result.feasible].sum(), cap, retain_graph=True)[
        0
    ].tolist() == pytest.approx([1, 0])
    with pytest.warns(RuntimeWarning, match="not CONVERGED in row 1"):
        result.x["x"].sum().backward()
    assert cap.grad[1].isnan() and result.gains["g"][1].isnan()


def test_a_simulator_says_that_it_has_no_gradient():
    problem = rebuilt(capped("g"), Simulator(lambda x, p: {"f": (x - p) ** 2, "g": x}))
    result = nnopt.solve(problem, parameters={"p": followed(2.0)})
    assert math.isnan(result.gains["g"])
    with pytest.raises(RuntimeError, match="Simulator"):
        result.objective.backward()


@pytest.mark.parametrize("compiled", [True, False])
def test_a_model_that_changes_before_the_backward_pass_gives_no_stale_gradient(compiled):
    gain, p = torch.tensor(2.0, dtype=torch.float64), followed(0.25)
    problem = Problem(lambda x, p: (x - gain * p) ** 2, variables={"x": (-2, 2)}, parameters={"p": (0, 1)})
    result = nnopt.solve(problem if compiled else uncompiled(problem), parameters={"p": p})
    gain.fill_(3)
    if compiled:
        assert torch.autograd.grad(result.x["x"], p)[0].item() == pytest.approx(2)
    else:
        with pytest.raises(RuntimeError, match="has changed"):
            result.x["x"].backward()


def test_discrete_variables_stay_as_they_are():
    variables = {"x": (-2, 2), "n": nnopt.Integer(0, 3), "part": nnopt.Choice([0.5, 2.0])}
    problem = Problem(
        lambda x, n, part, p: (x - p * part) ** 2 + (n - p) ** 2 + part, variables=variables, parameters={"p": (0, 3)}
    )
    result = nnopt.solve(problem, parameters={"p": (p := followed(1.2))})
    assert torch.autograd.grad(result.x["x"] + result.objective, p)[0].item() == pytest.approx(0.5 + 0.4)


@pytest.mark.parametrize("sense", ["minimize", "maximize"])
@pytest.mark.parametrize("make", [lambda problem: problem, uncompiled], ids=["compiled", "autograd"])
def test_gains_are_the_objectives_changes(sense, make):
    sign, wanted = 1 if sense == "minimize" else -1, torch.tensor([[3.0, -3.0], [0.5, 2.0]])

    def model(x, y):
        return {"f": sign * ((x - wanted).square().sum((1, 2)) + (y - 1) ** 2), "cells": x * 1, "level": y * 1}

    variables, limits = {"x": Real(-5, 5, (2, 2)), "y": (-5, 5)}, {"cells": (-1, 1), "level": (3, 3)}
    gains = nnopt.solve(make(Problem(model, variables=variables, limits=limits, **{sense: "f"}))).gains
    assert (sign * gains["cells"]).flatten().tolist() == pytest.approx([-4, -4, 0, -2], abs=1e-6)
    assert sign * gains["level"].item() == pytest.approx(4)


def test_a_limit_that_a_bound_repeats_has_no_gain():
    problem = Problem(lambda x: {"f": -x, "g": x * 1}, variables={"x": (0, 1)}, minimize="f", limits={"g": (None, 1)})
    gain = nnopt.solve(problem).gains["g"]
    assert gain.isnan() or gain == 0
