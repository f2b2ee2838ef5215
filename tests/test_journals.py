"""A journal is a store of paid-for calls. It belongs to the function, and never outvotes it."""

import resource
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

import nnopt
from nnopt import Problem, Simulator, Status, solve
from tests.helpers import BOX, bowl, limited, rebuilt, recording


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal.sqlite"


def test_a_version_vouches_for_every_call(path):
    calls, first = [], solve(limited(bowl, journal=path, version="a"))
    again = solve(limited(recording(calls), journal=path, version="a"))
    assert not calls and again.objective == first.objective and again.evaluations == first.evaluations == again.replays
    with pytest.raises(ValueError, match="different version"):
        solve(limited(bowl, journal=path, version="b"))


def test_without_one_two_calls_check_it(path):
    calls, first = [], solve(limited(bowl, journal=path))
    again = solve(limited(recording(calls), journal=path))
    assert len(calls) == 2 and again.to_dict()["x"] == first.to_dict()["x"] and not first.replays
    assert f"{int(again.evaluations) - 2:,} calls were replayed" in str(again)


@pytest.mark.parametrize(
    "edit",
    [
        lambda x, y: {"sum": x + 1.001 * y},
        lambda x, y: {"sum": x + y + 0.1 * (abs(x - 0.75) < 0.01)},
        lambda x, y: {"more": x},
    ],
    ids=["everywhere", "only_near_the_answer", "another_output"],
)
def test_an_edited_function_is_noticed_and_the_journal_is_kept(path, edit):
    solve(limited(bowl, journal=path))
    with pytest.raises(ValueError, match="function has changed since the journal"):
        solve(limited(lambda x, y: bowl(x, y) | edit(x, y), journal=path))
    assert float(solve(limited(bowl, journal=path)).objective) == pytest.approx(0.125)


def test_its_calls_serve_other_limits_and_bounds(path):
    calls, first = [], solve(limited(bowl, journal=path, version=1), nnopt.Local())
    problem = limited(recording(calls), journal=path, version=1)
    moved = solve(rebuilt(problem, limits={"sum": (None, 0.5)}), nnopt.Local())
    assert float(moved.objective) == pytest.approx(0.5) and 0 < moved.replays == moved.evaluations - len(calls)
    wider = solve(rebuilt(problem, variables={"y": (-9, 9), "x": (-9, 9)}), start=first.x, budget=1)
    assert wider.objective == first.objective and wider.replays == 1


def test_other_arguments_and_other_files_are_refused(path):
    solve(limited(bowl, journal=path, version=1), budget=5)
    with pytest.raises(ValueError, match="different arguments"):
        solve(Problem(Simulator(lambda x: x, journal=path, version=1), variables={"x": (0, 1)}))
    path.write_text("notes that must not be lost" * 10)
    with pytest.raises(ValueError, match="cannot use"):
        solve(limited(bowl, journal=path))
    assert path.read_text().startswith("notes")


@pytest.mark.parametrize("solver", [None, nnopt.Cuckoo(), nnopt.Annealing(), nnopt.Policy()], ids=repr)
def test_an_outage_stops_the_run_and_a_rerun_tries_again(path, solver):
    calls = []

    def licensed(x, y):
        calls.append(x)
        if len(calls) > 6:
            raise RuntimeError("no licence")
        return bowl(x, y)

    cut = solve(limited(licensed, journal=path), solver, budget=1000)
    assert cut.status is Status.STOPPED and cut.feasible and len(calls) <= cut.evaluations <= 25
    assert "no licence" in cut.outage and "stopped early" in str(cut)
    again, clean = (solve(limited(bowl, journal=journal), solver, budget=1000) for journal in (path, None))
    assert not again.failures and again.replays and again.to_dict()["x"] == clean.to_dict()["x"]


def test_a_large_bad_region_is_no_outage():
    result = solve(limited(lambda x, y: bowl(x, y) if 0 <= x < 0.9 > y >= 0 else 1 / 0), nnopt.Cuckoo(), budget=1500)
    assert result.outage is None and result.failures > 30 and float(result.objective) == pytest.approx(0.125)


def test_a_simulator_that_only_fails_stops_early_and_its_failures_are_not_replayed(path):
    calls = []
    with pytest.raises(nnopt.SimulatorError, match="ZeroDivisionError"):
        solve(limited(lambda x, y: calls.append(x) or 1 / 0, journal=path))
    assert len(calls) <= 40 and solve(limited(bowl, journal=path)).failures == 0


@pytest.mark.parametrize("attempt", range(5))
def test_four_runs_open_one_new_journal_which_needs_no_shared_memory(path, attempt):
    def run(seed):
        return solve(Problem(Simulator(bowl, journal=path), variables=BOX, minimize="f"), budget=12, seed=seed)

    with ThreadPoolExecutor(4) as pool:
        assert [int(result.evaluations) for result in pool.map(run, range(4))] == [12] * 4
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA journal_mode").fetchone() != ("wal",)


def test_a_full_disk_names_the_file_and_keeps_the_calls_so_far(path):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"journal\.sqlite: .*disk"):
            solve(limited(bowl, journal=path), nnopt.Cuckoo(), budget=2000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert solve(limited(bowl, journal=path), nnopt.Cuckoo(), budget=2000).replays > 20


KILLED = """
import os, subprocess, sys, time, nnopt
def function(x, y):
    with open("calls", "a") as log:
        print(x, file=log)
    if os.path.exists("hang") and len(open("calls").readlines()) > 30:
        program = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        with open("hang", "a") as log:
            print(os.getpid(), program.pid, file=log)
        program.wait()
    return (x - 1) ** 2 + 3 * (y - x * x) ** 2
simulator = nnopt.Simulator(function, workers=2, journal="journal")
print(nnopt.solve(nnopt.Problem(simulator, variables={"x": (-2, 2), "y": (-2, 2)}), budget=90).to_dict()["x"])
"""


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_killed_run_resumes_and_leaves_neither_workers_nor_their_programs(tmp_path):
    def start(folder):
        folder.mkdir(exist_ok=True)
        line = [sys.executable, "-c", KILLED]
        return subprocess.Popen(line, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)

    whole, broken, hang = tmp_path / "whole", tmp_path / "broken", tmp_path / "broken/hang"
    broken.mkdir()
    hang.touch()
    with start(broken) as victim:
        while not hang.read_text() and victim.poll() is None:
            time.sleep(0.01)
        victim.kill()
    for _ in range(1200):  # far longer than it takes, and far shorter than the programs would run
        if not (left := [pid for pid in map(int, hang.read_text().split()) if running(pid)]):
            break
        time.sleep(0.1)
    assert hang.read_text() and not left
    hang.unlink()
    assert start(broken).communicate()[0] == start(whole).communicate()[0] != b""
    # Two were in flight, and two check the journal.
    made, needed = (len((folder / "calls").read_text().splitlines()) for folder in (broken, whole))
    assert made <= needed + 4
