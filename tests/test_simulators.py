import math
import os
import shutil
import signal
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import nnopt
from experiments.references import OPTIMA, gap, quadratic_optimum, sample
from experiments.simulators import black_box
from nnopt import Problem, Simulator, Status, catalog, solve
from tests.helpers import ROOT

BOX = {"x": (-2, 2), "y": (-2, 2)}


def bowl(x, y):
    return {"f": (x - 1) ** 2 + (y - 0.5) ** 2, "sum": x + y}


def limited(function, **settings):
    """Its optimum is 0.125, at (0.75, 0.25)."""
    return Problem(Simulator(function, **settings), variables=BOX, minimize="f", limits={"sum": (None, 1)})


def recording(calls):
    return lambda x, y: calls.append((x, y)) or bowl(x, y)


def workers_alive():
    return [
        child
        for child in psutil.Process().children(recursive=True)
        if child.status() != "zombie" and "popen_loky" in " ".join(child.cmdline())
    ]


@pytest.mark.parametrize("name", ["ibeam", "welded_beam", "spring", "speed_reducer"])
def test_design_problems_in_few_calls(name):
    assert gap(solve(black_box(getattr(catalog, name)()), budget=600), OPTIMA[name]) <= 1e-4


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


def test_calls_that_fail_in_all_four_ways():
    def faulty(x, y):
        match zlib.crc32(repr((x, y)).encode()) % 10:
            case 0:
                raise RuntimeError("no mesh")
            case 1:
                return math.nan
            case 2:
                time.sleep(60)
            case 3:
                os._exit(1)
        return {"f": (x - 1) ** 2 + (y - 0.5) ** 2, "sum": x + y}

    result = solve(limited(faulty, workers=2, timeout=0.3), budget=150)
    assert (
        float(result.objective) == pytest.approx(0.125, rel=1e-4)
        and result.failures >= 4
        and "calls failed" in str(result)
    )
    assert not workers_alive()


def test_workers_give_the_same_answer_and_take_lambdas():
    alone, shared = (solve(limited(lambda x, y: {"f": (x - 1) ** 2 + y**2, "sum": x + y}, workers=n)) for n in (1, 2))
    assert alone.to_dict()["x"] == shared.to_dict()["x"] and alone.evaluations == shared.evaluations


def test_a_simulator_that_only_fails_stops_early_and_its_failures_are_not_replayed(tmp_path):
    calls = []
    with pytest.raises(nnopt.SimulatorError, match="ZeroDivisionError"):
        solve(limited(lambda x, y: calls.append(x) or 1 / 0, journal=tmp_path / "journal"))
    assert len(calls) <= 40 and solve(limited(bowl, journal=tmp_path / "journal")).failures == 0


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


def test_a_users_executor_abandons_late_calls_and_stays_open():
    def slow(x, y):
        time.sleep(2 * (x == y == 0))
        return bowl(x, y)

    with ThreadPoolExecutor(2) as executor:
        result = solve(limited(slow, executor=executor, timeout=0.5))
        assert float(result.objective) == pytest.approx(0.125) and "timeout" in result.first_failure
        assert executor.submit(int).result() == 0


def test_journal_replays_everything_and_refuses_other_problems(tmp_path):
    calls, path = [], tmp_path / "journal.sqlite"
    first, again = (
        solve(limited(bowl, journal=path, version="a")),
        solve(limited(recording(calls), journal=path, version="a")),
    )
    assert not calls and again.objective == first.objective and again.evaluations == first.evaluations
    with pytest.raises(ValueError, match="different version"):
        solve(limited(bowl, journal=path, version="b"))
    path.write_text("notes that must not be lost" * 10)
    with pytest.raises(ValueError, match="cannot use"):
        solve(limited(bowl, journal=path))
    assert path.read_text().startswith("notes")


def test_a_journal_of_format_version_1_opens(tmp_path):
    calls, path = [], shutil.copy(ROOT / "tests/data/bowl_v1.sqlite", tmp_path)
    result = solve(limited(recording(calls), journal=path, version="1"), start={"x": 0.75, "y": 0.25}, budget=1)
    assert result.objective == 0.125 and not calls


KILLED = """
import os, time, nnopt
def function(x, y):
    with open("calls", "a") as log:
        print(os.getpid(), repr(x), repr(y), file=log)
    time.sleep(0.02)
    return (x - 1) ** 2 + 3 * (y - x * x) ** 2
simulator = nnopt.Simulator(function, workers=2, journal="journal")
print(nnopt.solve(nnopt.Problem(simulator, variables={"x": (-2, 2), "y": (-2, 2)}), budget=90).to_dict()["x"])
"""


def test_a_killed_run_resumes_and_leaves_no_worker(tmp_path):
    def start(folder):
        folder.mkdir(exist_ok=True)
        (folder / "calls").touch()
        return subprocess.Popen(
            [sys.executable, "-c", KILLED], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )

    def calls(folder):
        return (folder / "calls").read_text().splitlines()

    whole, broken = tmp_path / "whole", tmp_path / "broken"
    with start(broken) as victim:
        while len(calls(broken)) < 30 and victim.poll() is None:
            time.sleep(0.01)
        workers = [psutil.Process(pid) for pid in {int(call.split()[0]) for call in calls(broken)}]
        victim.send_signal(signal.SIGKILL)
    assert all(worker.status() == "zombie" for worker in psutil.wait_procs(workers, 3)[1])
    assert start(broken).communicate()[0] == start(whole).communicate()[0] != b""
    assert len(calls(broken)) <= len(calls(whole)) + 2


def test_frugal_training_and_a_tight_query_budget():
    problem = black_box(catalog.tvp_quadratic())
    predictor, parameters = (
        nnopt.train(problem, nnopt.MultiHead(steps=1500), budget=40_000),
        sample(problem, 200),
    )
    result = predictor.predict(parameters, budget=40)
    assert predictor.report.training_evaluations <= 40_000 and result.evaluations.max() <= 40
    assert np.mean(gap(result, quadratic_optimum(**parameters), 1) <= 1e-4) >= 0.97


def test_suspension_follows_a_drive():
    predictor, previous = nnopt.train(catalog.suspension(), nnopt.MultiHead(steps=500), budget=6000), None
    for speed in (6, 6.2, 6.4):
        result = predictor.predict({"speed": speed}, start=previous, budget=30)
        assert gap(result, nnopt.solve(catalog.suspension(), parameters={"speed": speed}).objective) <= 1e-4
        previous = result.x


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
