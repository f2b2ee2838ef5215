import math

import numpy as np
import pytest

import nnopt
from experiments.references import OPTIMA, gap, quadratic_optimum, sample
from experiments.simulators import black_box
from nnopt import Problem, Simulator, Status, catalog, solve
from tests.helpers import BOX, bowl, limited, recording


@pytest.mark.parametrize("name", ["ibeam", "welded_beam", "spring", "speed_reducer"])
def test_design_problems_in_few_calls(name):
    gaps = gap(solve(black_box(getattr(catalog, name)()), budget=600, seed=range(3)), OPTIMA[name])
    assert abs(np.median(gaps)) <= 1e-4 and gaps.min() >= -1e-7


@pytest.mark.parametrize("solver", [None, nnopt.Policy(), nnopt.Annealing(), nnopt.Cuckoo()], ids=repr)
@pytest.mark.parametrize("budget", [1, 7, 300])
def test_every_call_is_counted_and_within_the_budget(solver, budget):
    calls = []
    result = solve(limited(recording(calls)), solver, budget=budget)
    assert len(calls) == result.evaluations <= budget and result.derivatives == 0 and np.abs(calls).max() <= 2
    assert budget < 300 or float(result.objective) == pytest.approx(0.125)


def test_arguments_are_plain_values():
    kinds = set()

    def function(x, n, v, order, p):
        kinds.add((type(x), type(n), type(v), v.dtype.kind, order.dtype.kind, type(p)))
        return x + n + v.sum() + order[0]

    variables = {
        "x": (0, 1),
        "n": nnopt.Integer(0, 3),
        "v": nnopt.Real(0, 1, size=2),
        "order": nnopt.Permutation(3),
    }
    solve(
        Problem(Simulator(function), variables=variables, parameters={"p": (0, 1)}),
        parameters={"p": 1},
        budget=60,
    )
    assert kinds == {(float, int, np.ndarray, "f", "i", float)}


def test_vectorized_gives_the_same_answer_in_fewer_calls():
    calls = []
    batched, single = solve(limited(recording(calls), vectorized=True)), solve(limited(bowl))
    assert batched.objective == single.objective and len(calls) < batched.evaluations


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: round((x - 1) ** 2 + (y - 0.5) ** 2, 4),
        lambda x, y: abs(x - 1) + abs(x - 2 * y),
        lambda x, y: (x - 1) ** 2 + (y - 0.5) ** 2 + 1e-6 * math.sin(1e7 * x * y),
    ],
    ids=["rounded", "kinked", "rippled"],
)
def test_rough_simulators(function):
    result = solve(Problem(Simulator(function), variables=BOX), budget=3000)
    assert [float(value) for value in result.x.values()] == pytest.approx([1, 0.5], abs=0.01)


def test_a_simulator_that_only_gives_nan_is_undefined():
    result = solve(Problem(Simulator(lambda x, y: math.nan), variables=BOX))
    assert result.status is Status.UNDEFINED and result.evaluations <= 40


def test_randomness_without_a_seed_is_refused():
    noise = np.random.default_rng(0)
    with pytest.raises(ValueError, match=r"different values for the same design.*seed"):
        solve(limited(lambda x, y: {"f": x, "sum": y + noise.normal()}))
    with pytest.raises(ValueError, match="different values for the same design"):
        solve(limited(lambda x, y, seed: {"f": x + noise.normal(), "sum": y}, replications=3))


def queue(rate, seed):
    """M/M/1 with one arrival a unit of time: the mean stay is 1 / (rate − 1)."""
    random = np.random.default_rng(seed)
    service = random.exponential(size=4000) / rate
    walk = np.cumsum(service - random.exponential(size=4000))
    stay = np.mean(walk - np.minimum.accumulate(np.minimum(walk, 0))) + service.mean()
    return {"cost": rate + 4 * stay, "stay": stay}


def test_a_random_queue_is_measured_on_fresh_seeds():
    calls = []
    simulator = Simulator(lambda rate, seed: calls.append((rate, seed)) or queue(rate, seed), replications=10)
    result = solve(Problem(simulator, variables={"rate": (1.5, 6)}, minimize="cost"), budget=1000)
    searched, fresh = {seed for _, seed in calls[:-10]}, {seed for _, seed in calls[-10:]}
    assert len(searched) == len(fresh) == 10 and not searched & fresh and len(calls) == result.evaluations <= 1000
    assert float(result.objective) == pytest.approx(np.mean([queue(*call)["cost"] for call in calls[-10:]]))
    assert float(result.x["rate"]) == pytest.approx(3, abs=0.05)
    assert abs(result.objective - 5) < 4 * result.standard_errors["cost"] < 0.2 and "±" in str(result)


def test_a_random_limit_is_kept_with_a_margin():
    problem = Problem(
        Simulator(queue, replications=10),
        variables={"rate": (1.5, 6)},
        minimize="cost",
        limits={"stay": (None, 0.4)},
    )
    result = solve(problem, nnopt.Local(), seed=range(8))
    assert result.feasible.sum() >= 7 and result.x["rate"].tolist() == pytest.approx([3.55] * 8, abs=0.1)


def test_frugal_training_and_a_tight_query_budget():
    problem = black_box(catalog.tvp_quadratic())
    predictor, parameters = (
        nnopt.train(problem, nnopt.MultiHead(steps=1500), budget=40_000),
        sample(problem, 200),
    )
    result = predictor.predict(parameters, budget=40)
    assert predictor.report.training_evaluations <= 40_000 and result.evaluations.max() <= 40
    assert np.mean(abs(gap(result, quadratic_optimum(**parameters), 1)) <= 1e-4) >= 0.97


def test_suspension_follows_a_drive():
    """Most ticks are within 1e-4 and all are near, over several trainings."""
    speeds, gaps = np.linspace(6, 7.4, 8), []
    best = nnopt.solve(catalog.suspension(), parameters={"speed": speeds}, budget=200).objective
    for seed in range(3):
        predictor, previous = (
            nnopt.train(catalog.suspension(), nnopt.MultiHead(steps=300), budget=700, seed=seed),
            None,
        )
        for speed, optimum in zip(speeds, best):
            result = predictor.predict({"speed": speed}, start=previous, budget=30)
            gaps.append(gap(result, optimum))
            previous = result.x
    assert np.sum(np.abs(gaps) <= 1e-4) >= 21 and min(gaps) >= -1e-5 and max(gaps) <= 1e-2


@pytest.mark.parametrize("failing", [4, 300])
def test_failing_instances_do_not_stop_a_healthy_one(failing):
    problem = Problem(
        Simulator(lambda x, p: (x - math.sqrt(p)) ** 2), variables={"x": (0, 5)}, parameters={"p": (0, 1)}
    )
    result = solve(problem, nnopt.Local(), parameters={"p": [-1] * failing + [1]}, budget=30)
    assert result.feasible.sum() == 1 and float(result.x["x"][-1]) == pytest.approx(1, abs=1e-4)


def test_training_on_a_random_simulator_within_a_small_budget():
    calls = []

    def function(x, p, seed):
        calls.append(seed)
        return (x - p) ** 2 + 0.01 * np.random.default_rng(seed).normal()

    problem = Problem(Simulator(function, replications=4), variables={"x": (0, 1)}, parameters={"p": (0, 1)})
    predictor = nnopt.train(problem, nnopt.MultiHead(steps=50), budget=400)
    assert len(calls) <= 400 and float(predictor.predict({"p": 0.3}).x["x"]) == pytest.approx(0.3, abs=1e-3)
