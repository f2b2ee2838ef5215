"""The policy's sampled actions, and the default solver's use of them."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from experiments.references import gap
from nnopt import Annealing, Cuckoo, Policy, Problem, Real, catalog, solve
from nnopt.solvers.policy.exploration import folded
from nnopt.solvers.policy.spread import Spread

SEEDS = range(9)


def median_gap(problem, solver, budget):
    gaps = gap(solve(problem, solver, refine=False, budget=budget, seed=SEEDS), 0)
    assert gaps.min() >= -1e-12
    return np.median(gaps)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.floats(-1e6, 1e6), st.floats(0.05, 0.95))
def test_actions_are_folded_into_the_box_and_left_alone_inside_it(anywhere, inside):
    outside, same, low, high = folded(torch.tensor([anywhere, inside, -0.05, 1.05], dtype=torch.float64)).tolist()
    assert -1e-9 <= outside <= 1 + 1e-9 and [same, low, high] == pytest.approx([inside, 0, 1], abs=1e-12)


@pytest.mark.parametrize("full", [True, False])
def test_rewards_that_say_nothing_leave_the_width_as_it_is(full):
    random = torch.Generator().manual_seed(0)
    spread = Spread.round(torch.zeros(400, 1, 6, dtype=torch.float64), 1e-3, full)
    for _ in range(30):
        half = torch.randn(400, 6, 6, dtype=torch.float64, generator=random)
        order = torch.rand(400, 12, 1, generator=random).argsort(1)
        spread = spread.rewarded(torch.cat([half, -half], 1).take_along_dim(order, 1))
    assert 0.5e-3 < spread.width.median() < 2e-3


def test_the_noise_layer_learns_a_valley_that_a_vector_of_widths_cannot():
    problem = catalog.turned_valley(4)
    assert median_gap(problem, Policy(), 10_000) < 1e-8 < 1e-4 < median_gap(problem, Policy(hidden=0), 10_000)


def test_sampling_finds_the_funnel_that_gradients_and_the_baselines_miss():
    problem = catalog.turned_ackley(8)
    others = [median_gap(problem, solver, 10_000) for solver in (Policy(explores=False), Cuckoo(), Annealing())]
    assert median_gap(problem, Policy(), 10_000) < min(others) / 100


def test_the_default_solver_surveys_a_rugged_landscape():
    assert median_gap(catalog.turned_ackley(), None, 25_000) < 1e-6


def test_without_a_budget_only_instances_whose_networks_disagree_are_explored():
    def model(x, depth):
        return (x**2 + depth[:, None] * (1 - torch.cos(7 * x))).sum(-1) + 1

    problem = Problem(model, variables={"x": Real(-4, 5, size=3)}, parameters={"depth": (0, 5)})
    result = solve(problem, Policy(steps=150), parameters={"depth": [0, 5]}, refine=False)
    assert result.evaluations[0] < 24 * 150 + 20 < result.evaluations[1]


def test_equalities_leave_the_whole_budget_to_backpropagation():
    def model(x):
        return {"f": x.sum(-1), "radius": x.square().sum(-1)}

    problem = Problem(model, variables={"x": Real(-2, 2, size=2)}, minimize="f", limits={"radius": (2, 2)})
    result = solve(problem, Policy(), budget=4000, refine=False)
    assert abs(gap(result, -2)) < 1e-4 and result.derivatives > 3900


def test_fixed_variables_stay_and_many_variables_get_a_diagonal_layer():
    variables = {"fixed": (3, 3), "x": Real(-1, 2, size=120)}
    problem = Problem(lambda fixed, x: fixed + x.square().sum(-1), variables=variables)
    result = solve(problem, Policy(steps=60), budget=20_000, refine=False)
    assert result.x["fixed"] == 3 and abs(gap(result, 3)) < 1e-2 and result.derivatives < result.evaluations - 1000


def test_the_published_form_spends_a_budget_and_else_takes_2000_steps():
    problem = catalog.sphere(2)
    assert solve(problem, Policy.published(), budget=2300, refine=False).evaluations == 2300
    assert solve(problem, Policy.published(), refine=False).derivatives == pytest.approx(2000, abs=10)


def test_a_result_names_its_refinement_and_gives_the_solvers_own_best():
    problem, solver = catalog.ibeam(), Cuckoo(iterations=30)
    alone, refined = (solve(problem, solver, refine=refine, seed=[0, 1]) for refine in (False, True))
    assert alone.unrefined is None and "refined" not in alone.solver and solve(problem).unrefined is None
    assert refined.solver == f"{alone.solver}, refined by Local()"
    torch.testing.assert_close(refined.unrefined, alone.objective.where(alone.feasible, torch.nan), equal_nan=True)
    assert "Before refinement" in str(refined) and "Before refinement" in str(refined[1])


def test_a_small_defined_region_is_found():
    problem = Problem(lambda x: (x + (x - 0.9).sqrt()).sum(-1), variables={"x": Real(0, 1, size=2)})
    assert solve(problem, Policy(), budget=4000, refine=False, seed=SEEDS).feasible.all()
