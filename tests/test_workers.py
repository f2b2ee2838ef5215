"""Simulator calls on our own workers and on the user's executors, and the ways in which they go wrong."""

import math
import os
import threading
import time
import zlib
from concurrent.futures import Future, ThreadPoolExecutor

import psutil
import pytest

import nnopt
from nnopt import Local, Problem, Simulator, Status, solve
from tests.helpers import bowl, limited, recording

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")


def workers_alive():
    return [
        child
        for child in psutil.Process().children(recursive=True)
        if child.status() != "zombie" and "popen_loky" in " ".join(child.cmdline())
    ]


@pytest.mark.parametrize("answer", [None, math.inf, "diverged", 1j, {}, {"f": 0.0}, {"f": [0, 0], "sum": 0}], ids=repr)
@pytest.mark.parametrize("position", [1, 9])
def test_one_strange_answer_is_one_failed_call(answer, position):
    calls = []
    result = solve(
        limited(lambda x, y: (found := recording(calls)(x, y)) and (answer if len(calls) == position else found))
    )
    assert result.failures == 1 and float(result.objective) == pytest.approx(0.125)


def test_calls_that_raise_give_nan_or_crash():
    def faulty(x, y):
        match zlib.crc32(repr((x, y)).encode()) % 14:
            case 0:
                raise RuntimeError("no mesh")
            case 1:
                return math.nan
            case 2:
                os._exit(1)
        return {"f": (x - 1) ** 2 + (y - 0.5) ** 2, "sum": x + y}

    result = solve(limited(faulty, workers=2), budget=200)
    assert float(result.objective) == pytest.approx(0.125, rel=1e-4) and "calls failed" in str(result)
    assert result.failures >= 3 and not workers_alive()


def test_a_call_that_hangs_is_killed():
    result = solve(
        Problem(Simulator(lambda x: time.sleep(600 * (x == 0)) or x, timeout=3), variables={"x": (-1, 1)}), budget=9
    )
    assert result.feasible and "timeout" in result.first_failure and not workers_alive()


def test_workers_give_the_same_answer_and_take_lambdas():
    problems = [limited(lambda x, y: {"f": (x - 1) ** 2 + y**2, "sum": x + y}, workers=n) for n in (1, 2)]
    alone, shared = (solve(problem, Local(rounds=4)) for problem in problems)
    assert alone.to_dict()["x"] == shared.to_dict()["x"] and alone.evaluations == shared.evaluations


def test_a_worker_that_loads_a_large_model_is_not_started_anew():
    def function(x):
        import builtins

        import loky.process_executor

        # loky measures its worker after the first call, and from then on at this interval.
        loky.process_executor._MEMORY_LEAK_CHECK_DELAY = 0
        builtins.model = getattr(builtins, "model", None) or b"1" * 350_000_000
        return {"f": x, "worker": os.getpid()}

    problem = Problem(Simulator(function, timeout=300), variables={"x": (0, 1)}, parameters={"p": (0, 1)}, minimize="f")
    assert len(solve(problem, parameters={"p": [0] * 6}, budget=1).outputs["worker"].unique()) == 1


def test_an_executor_abandons_late_calls_and_stays_open():
    release = threading.Event()

    def slow(x, y):
        release.wait(600 * (x == y == 0))
        return bowl(x, y)

    with ThreadPoolExecutor(2) as executor:
        result = solve(limited(slow, executor=executor, timeout=2), nnopt.Local())
        release.set()
        assert float(result.objective) == pytest.approx(0.125) and "timeout" in result.first_failure
        assert executor.submit(int).result() == 0


@pytest.mark.parametrize("threads", [0, 3])
def test_a_deadline_cuts_a_batch_and_counts_and_stores_the_calls_in_flight(clock, threads, tmp_path):
    calls = []

    def function(x, p):
        calls.append(p)
        clock.now += 0.1
        return x + p

    def run(**settings):
        problem = Problem(
            Simulator(function, journal=tmp_path / "journal", version=1, **settings),
            variables={"x": (0, 1)},
            parameters={"p": (0, 99)},
        )
        return solve(problem, parameters={"p": range(100)}, seconds=1)

    with ThreadPoolExecutor(3) as executor:
        result = run(executor=executor if threads else None)
    assert 10 <= len(calls) == result.evaluations.sum() <= 11 + threads and set(result.status) == {Status.DEADLINE}
    assert len(calls) <= run().replays


def test_a_vectorized_batch_is_spread_over_an_executor():
    sizes = []
    with ThreadPoolExecutor(4) as executor:
        problem = limited(lambda x, y: sizes.append(len(x)) or bowl(x, y), vectorized=True, executor=executor)
        solve(problem, nnopt.Cuckoo(nests=40, iterations=2), refine=False)
    assert max(sizes) == 10


def test_a_cancelled_call_has_failed():
    class Cancelling(ThreadPoolExecutor):
        count = 0

        def submit(self, call):
            self.count += 1
            if self.count != 7:
                return super().submit(call)
            (future := Future()).cancel()
            return future

    with Cancelling(2) as executor:
        result = solve(limited(bowl, executor=executor))
    assert (
        result.failures == 1 and "cancelled" in result.first_failure and float(result.objective) == pytest.approx(0.125)
    )


@pytest.fixture(scope="module")
def dask():
    from distributed import Client, LocalCluster

    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**settings, silence_logs=50) as cluster, Client(cluster) as client:
        yield client.get_executor(pure=False)


@pytest.mark.parametrize("name", ["priority", "workers", "key", "fn"])
def test_dask_takes_no_argument_for_its_own(dask, name):
    simulator = Simulator(lambda **given: (given["x"] - given[name]) ** 2, executor=dask)
    problem = Problem(simulator, variables={"x": (0, 5)}, parameters={name: (0, 5)})
    assert float(solve(problem, nnopt.Local(), parameters={name: 4}).x["x"]) == pytest.approx(4)


def test_a_design_that_kills_dask_workers_gets_no_second_round(dask, tmp_path):
    def function(x):
        if x == 0:
            (tmp_path / str(os.getpid())).touch()
            os._exit(1)
        return x

    result = solve(Problem(Simulator(function, executor=dask), variables={"x": (-1, 1)}), budget=8)
    # Dask itself tries a task on four workers.
    assert "KilledWorker" in result.first_failure and len(list(tmp_path.iterdir())) <= 4 and result.feasible
