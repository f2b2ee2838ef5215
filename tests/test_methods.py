"""Each method's mechanism against an oracle, and its quality over fixed seeds."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import nnopt
from experiments import peers
from experiments.cec2006 import best_known, g_problem
from experiments.references import OPTIMA, as_table, gap, sample
from nnopt import Annealing, Choice, Cuckoo, Integer, Local, Permutation, Policy, Problem, catalog, solve
from nnopt.engine.streams import Streams
from nnopt.solvers.annealing.chains import Chains
from nnopt.solvers.annealing.moves import Moves
from nnopt.solvers.annealing.steering import temperature_for
from nnopt.solvers.cuckoo import levy
from nnopt.solvers.policy.network import Network
from tests.helpers import Spy, opened

SEEDS = list(range(25))


def streams(count=1):
    return Streams(torch.arange(count))


def test_streams_are_uniform_uncorrelated_and_independent_of_their_batch():
    draws = streams(40).uniform(20_000)
    assert (
        stats.kstest(draws[:, 7], "uniform").pvalue > 1e-3
        and stats.kstest(streams().normal(20_000)[:, 0], "norm").pvalue > 1e-3
    )
    assert (torch.corrcoef(draws.T) - torch.eye(40)).abs().max() < 0.04
    assert torch.equal(Streams(torch.tensor([7])).uniform(20_000)[:, 0], draws[:, 7])


def test_policy_backpropagation_is_autograds():
    generator = torch.Generator().manual_seed(0)
    *weights, state, signal = (
        torch.randn(*shape, 1, generator=generator) for shape in [(5, 3), (5,), (2, 5), (2,), (3,), (2,)]
    )
    network = Network(*(weight.requires_grad_() for weight in weights))
    hidden, output = network(state)
    gradients = torch.autograd.grad((output * signal).sum(), weights)
    for before, after, gradient in zip(network, network.backpropagate(state, hidden, signal), gradients):
        torch.testing.assert_close(before - after, gradient / (1 + hidden.square().sum()))


def test_published_policy_switches_between_the_objective_and_the_violated_limit():
    """Minimizing x under x ≥ 0.5: down a step after a feasible design, up after an infeasible one."""
    spy = Spy(Problem(lambda x: {"f": x, "g": 2 * x}, variables={"x": (0, 1)}, minimize="f", limits={"g": (1, None)}))
    solve(spy.problem, Policy(**vars(Policy.published()) | {"steps": 200}), refine=False)
    path = spy.seen("x")[-200:]
    assert torch.equal(path.diff() < 0, path[:-1] >= 0.5) and 0 < (path < 0.5).sum() < 200


def test_policy_alone_beats_the_published_cuckoo_search():
    result = solve(catalog.ibeam(), Policy(), refine=False, budget=25_000, seed=SEEDS)
    assert gap(result, OPTIMA["ibeam"]).min() >= -1e-7 and (gap(result, 0.0130747) <= 0).sum() >= 23
    assert (result.derivatives <= result.evaluations).all()


@pytest.mark.parametrize("name", ["spring", "three_bar_truss", "cantilever", "welded_beam", "four_variable"])
def test_policy_alone_and_refined(name):
    problem = getattr(catalog, name)()
    alone = gap(solve(problem, Policy(), refine=False, budget=25_000, seed=SEEDS), OPTIMA[name])
    assert np.median(alone) <= 1e-4 and alone.min() >= -1e-7
    assert abs(gap(solve(problem, Policy(), seed=SEEDS), OPTIMA[name])).max() <= 1e-6


def test_the_policy_draws_as_many_designs_as_it_is_told():
    never = Problem(lambda x: x, variables={"x": (0, 1)}, limits={"x": (2, None)})
    few, many = (solve(never, Policy(draws=draws, networks=1, steps=1), refine=False) for draws in (5, 50))
    assert many.evaluations - few.evaluations == 45


def test_levy_steps_have_mantegnas_scale_and_tail():
    steps = levy(1.5, (400_000,), streams()).abs()[:, 0]
    random = np.random.default_rng(0)
    expected = np.abs(random.normal(0, 0.6965745, 400_000)) / np.abs(random.normal(size=400_000)) ** (1 / 1.5)
    assert stats.ks_2samp(steps, expected).pvalue > 1e-3
    assert math.log((steps > 5).sum() / (steps > 50).sum(), 10) == pytest.approx(1.5, abs=0.1)


def naive_cuckoo(function, low, high, size, iterations, seed):
    """Yang's reference program, one nest at a time."""
    random = np.random.default_rng(seed)
    nests = random.uniform(low, high, (25, size))
    fitness = [function(nest) for nest in nests]

    def keep_better(candidates):
        for i, candidate in enumerate(np.clip(candidates, low, high)):
            if (value := function(candidate)) <= fitness[i]:
                nests[i], fitness[i] = candidate, value

    for _ in range(iterations):
        best = nests[np.argmin(fitness)].copy()
        flights = []
        for nest in nests:
            step = random.normal(0, 0.6965745, size) / np.abs(random.normal(size=size)) ** (1 / 1.5)
            flights.append(nest + 0.01 * step * (nest - best) * random.normal(size=size))
        keep_better(flights)
        difference = nests[random.permutation(25)] - nests[random.permutation(25)]
        keep_better(nests + random.uniform() * difference * (random.uniform(size=nests.shape) > 0.25))
    return min(fitness)


def test_cuckoo_matches_its_naive_twin():
    def bowl(x):
        return ((x - 3) ** 2).sum(-1)

    twin = [naive_cuckoo(bowl, -5, 5, 4, 60, seed) for seed in range(80)]
    ours = solve(
        Problem(bowl, variables={"x": nnopt.Real(-5, 5, size=4)}),
        Cuckoo(iterations=60),
        refine=False,
        seed=range(400),
    )
    assert stats.ks_2samp(ours.objective, twin).pvalue > 0.01


def test_cuckoo_reaches_its_published_result():
    result = solve(catalog.ibeam(), Cuckoo(), refine=False, budget=25_000, seed=SEEDS)
    assert np.median(gap(result, 0.0130747)) <= 0 and gap(result, OPTIMA["ibeam"]).min() >= -1e-7


def test_metropolis_acceptance_and_rejection_of_the_infeasible():
    def accepted(limits):
        problem = Problem(lambda bit: 2 * bit, variables={"bit": Integer(0, 1)}, limits=limits)
        x = torch.zeros(1, 20_000, 1).double()
        with opened(problem, x[:, 0]) as search:
            chains = Chains(search, x, Moves(search.space, False, 0.5), streams(), eager=False)
            chains.advance(torch.tensor([1.5]).double(), 1)
            return float(chains.x.mean())

    assert accepted({}) == pytest.approx(math.exp(-2 / 1.5), abs=0.01) and accepted({"bit": (None, 0.5)}) == 0


def test_first_temperature_gives_the_asked_acceptance():
    rises = torch.tensor(np.random.default_rng(0).lognormal(size=(500, 1)))
    assert float((-rises / temperature_for(rises, 0.85, 1)).exp().mean()) == pytest.approx(0.85, abs=0.005)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "geometric", "cooling": 0.5}, [8, 8, 4, 4, 2, 2, 1, 1]),
        ({"schedule": "linear", "cooling": 3}, [8, 8, 5, 5, 2, 2]),
    ],
)
def test_cooling_schedules(settings, expected):
    seen = []
    annealing = Annealing(first_temperature=8, final_temperature=1, stage=2, **settings)
    solve(
        catalog.sphere(2),
        annealing,
        refine=False,
        callback=lambda progress: seen.append(progress.metrics["temperature"]),
    )
    assert seen == expected


@pytest.mark.parametrize("rule", [{"stall": 1}, {"min_acceptance": 0.3}])
def test_stop_rules_end_annealing_early(rule):
    full, early = (solve(catalog.sphere(2), Annealing(**settings), refine=False) for settings in ({}, rule))
    assert early.evaluations < 0.9 * full.evaluations


@pytest.mark.parametrize(
    ("name", "textbook"),
    [("knapsack", 3), ("tsp", 47), ("exp_quadratic", 0.2926415), ("damped_sine", -185.11524)],
)
def test_annealing_alone_matches_or_beats_the_textbook(name, textbook):
    result = solve(getattr(catalog, name)(), Annealing(), refine=False, seed=SEEDS)
    assert gap(result, textbook).max() <= 0 and gap(result, OPTIMA[name]).min() >= -1e-6


@pytest.mark.parametrize("solver", [None, Annealing(), Cuckoo(iterations=150)], ids=repr)
def test_every_kind_of_variable_in_one_problem(solver):
    def model(order, bits, count, part, gauge, x):
        placed = (order - torch.tensor([2, 0, 3, 1])).abs().sum(-1)
        cost = (
            placed
            + (bits - torch.tensor([1, 0, 1])).abs().sum(-1)
            + (count - 3.3) ** 2
            + part[:, 1]
            + (gauge - 0.4).abs()
            + x
        )
        return {"cost": cost, "strength": part[:, 0] * x}

    variables = {
        "order": Permutation(4),
        "bits": Integer(0, 1, size=3),
        "count": Integer(-2, 9),
        "part": Choice({"heavy": [8, 3], "light": [1, 1], "medium": [4, 1.5]}),
        "gauge": Choice([1.0, 0.5, 0.1]),
        "x": (0, 5),
    }
    spy = Spy(Problem(model, variables=variables, minimize="cost", limits={"strength": (4, None)}))
    result = solve(spy.problem, solver, start={"part": "light"})
    assert float(result.objective) == pytest.approx(0.09 + 1.5 + 0.1 + 1) and result.labels == {"part": "medium"}
    assert result.x["order"].dtype == torch.int64 and result.x["part"].tolist() == [4, 1.5]
    assert (spy.seen("order").sort().values == torch.arange(4)).all() and (spy.seen("count") % 1 == 0).all()
    assert set(spy.seen("gauge").tolist()) <= {0.1, 0.5, 1.0} and set(spy.seen("bits").flatten().tolist()) == {0, 1}


@pytest.mark.parametrize("name", ["ibeam", "welded_beam"])
def test_local_agrees_with_ipopt(name):
    problem = getattr(catalog, name)()
    parameters = sample(problem, 400)
    optima, result = (
        peers.ipopt(name).loop(as_table(parameters))[0],
        solve(problem, Local(), parameters=parameters),
    )
    assert np.array_equal(result.feasible, np.isfinite(optima))
    assert np.abs(gap(result, optima)[np.isfinite(optima)]).max() <= 1e-6


@pytest.mark.parametrize("number", [1, 3, 4, 5, 6, 7, 8, 9, 10, 11, 13, 14, 15, 16, 18, 19, 23, 24])
def test_cec2006(number):
    gaps = gap(solve(g_problem(number)[0], seed=range(3)), best_known(number))
    assert abs(np.median(gaps)) <= 1e-4 and gaps.min() >= -1e-4


def test_summary_gives_the_true_gain_of_relaxing_a_limit():
    tight, loose = (solve(catalog.ibeam(), parameters={"max_area": area}) for area in (300, 303))
    stated = float(str(tight).split("gains about ")[1].split()[0])
    assert stated == pytest.approx(float(tight.objective - loose.objective), rel=0.03) and "to spare" in str(tight)
