"""The compiled solver's part of the benchmark: cold `Local()` beside IPOPT and Fatrop, and what a first call costs."""

import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import torch

import nnopt
from experiments.common import duration, timed, times
from experiments.nonlinear_peers import Peer, reactor_stages
from experiments.references import GRID_OPTIMA, as_table, gap, sample
from nnopt import catalog

TOLERANCES = [1e-6, 1e-7, 1e-8, 1e-9, 1e-10]
SETTINGS = {"ipopt": [{}, {"mu_strategy": "monotone"}], "fatrop": [{"mu_init": 0.1}, {"mu_init": 1e-3}]}
TUNING_ROWS, SLOW = 24, 0.1  # a peer that takes more seconds than this for a row is tuned on one
HOPELESS = 3  # and beyond this many, it is not tuned or compiled
REFERENCE_STARTS = 4  # more, for a row that IPOPT has failed on


def grids(folder):
    """The PGLib cases in a folder, by their number of buses."""
    paths = (
        {buses: next(Path(folder).glob(f"pglib_opf_case{buses}_*.m"), None) for buses in GRID_OPTIMA} if folder else {}
    )
    return {buses: path for buses, path in paths.items() if path}


def references(problem, table):
    """By IPOPT at a tight tolerance, and the size of a typical optimum."""
    size = float(np.nanmedian(abs(Peer(problem, "ipopt", 1e-8).solve(table[:TUNING_ROWS])[0])))
    peer, space = Peer(problem, "ipopt", 1e-11, size / 100), problem.spaces(torch.device("cpu"))[0]
    optima, random = peer.solve(table)[0], np.random.default_rng(0)
    for _ in range(REFERENCE_STARTS):
        if len(failed := np.flatnonzero(np.isnan(optima))):
            unit = torch.from_numpy(random.uniform(0.25, 0.75, (space.size, len(failed))))
            optima[failed] = peer.solve(table[failed], space.from_unit(unit).T.numpy())[0]
    return optima, size


def tuned(problem, method, table, optima, size, stages):
    """The fastest of its settings, each at the loosest tolerance that gives 1e-6 on the first rows."""
    trials, rows = [], np.flatnonzero(np.isfinite(optima))[:TUNING_ROWS]
    for settings in SETTINGS[method]:
        for tolerance in TOLERANCES:
            peer = Peer(problem, method, tolerance, size, stages, **settings)
            found, seconds = peer.solve_all(table[rows[:1]])
            if seconds > HOPELESS:
                return peer
            if seconds > SLOW:
                rows = rows[:1]
            else:
                found, seconds = peer.solve_all(table[rows])
            within = np.isclose(found, optima[rows], 1e-6, 0)
            trials.append((-within.mean(), seconds, peer))
            if (within | np.isnan(found)).all():
                break
    peer = min(trials, key=lambda trial: trial[:2])[2]
    if method == "fatrop":
        peer.compile()
    return peer


def race(name, problem, count, size, known=None):
    """A row for the batch, and one for a single case. `known` are the references of another form of the problem."""
    parameters = sample(problem, count)
    table = as_table(parameters)
    optima, typical = known or references(problem, table)
    solvable, singles = np.isfinite(optima), np.flatnonzero(np.isfinite(optima))[: size.singles]

    def run():
        return nnopt.solve(problem, nnopt.Local(), parameters=parameters)

    run()
    result, ours = timed(run, size.repeats)
    torch.set_num_threads(2)
    _, doubled = timed(run, size.repeats)
    torch.set_num_threads(1)
    cases = [{key: values[row] for key, values in parameters.items()} for row in singles]
    nnopt.solve(problem, nnopt.Local(), parameters=cases[0])
    one = np.median([timed(lambda: nnopt.solve(problem, nnopt.Local(), parameters=case))[1] for case in cases])
    within = (abs(gap(result, optima)) <= 1e-6)[solvable].mean()
    batch = {"work": f"{count:,} {name}", "ours": duration(ours / count), "within 1e-6": f"{within:.2%}"}
    single = {"work": f"one {name}", "ours": duration(one), "within 1e-6": ""}
    for method, title in (("ipopt", "IPOPT"), ("fatrop", "Fatrop")):
        stages = reactor_stages() if method == "fatrop" and "reactor" in name else None
        peer = tuned(problem, method, table, optima, typical, stages)
        rows = int(min(count, max(1, size.peer_seconds / peer.solve_all(table[:1])[1])))
        found, theirs = peer.solve_all(table[:rows])
        their_one = np.median([peer.solve(table[[row]])[1] for row in singles[:rows]])
        accuracy = np.isclose(found, optima[:rows], 1e-6, 0)[solvable[:rows]].mean()
        batch |= {title: f"{duration(theirs)}, {accuracy:.1%}", f"against {title}": times(theirs * count / ours)}
        single |= {title: duration(their_one), f"against {title}": times(their_one / one)}
    return [batch | {"two threads": times(ours / doubled)}, single], (optima, typical)


def races(size, folder):
    rows, _ = race("`ibeam`", catalog.ibeam(), size.instances, size)
    for buses in sorted({14, 57, 118} & grids(folder).keys()):
        rows += race(f"power flow, {buses} buses", catalog.power_flow(grids(folder)[buses]), size.large, size)[0]
    if size.large:
        sparse, known = race("`reactor`, sparse", catalog.reactor(), size.large, size)
        rows += sparse + race("`reactor`, as a loop", catalog.reactor("loop"), size.large, size, known)[0]
    return rows[::2] + rows[1::2]


def published(folder):
    for buses, path in grids(folder).items():
        result = nnopt.solve(catalog.power_flow(path))
        yield {
            "buses": buses,
            "published": f"{GRID_OPTIMA[buses]:g}",
            "default `solve`": f"{result.objective:.8g}" if result.feasible else "not feasible",
            "status": result.status.name,
            "first call": duration(result.seconds),
        }


def first_calls(size, folder):
    """In a process that has solved something else, and none of these."""
    nnopt.solve(catalog.spring(), nnopt.Local())
    nnopt.solve(catalog.reactor(steps=9), nnopt.Local())
    problems = {"`ibeam`": catalog.ibeam()}
    problems |= {
        f"power flow, {buses} buses": catalog.power_flow(path) for buses, path in grids(folder).items() if buses == 118
    }
    problems |= {f"`reactor`, {steps:,} steps": catalog.reactor(steps=steps) for steps in size.horizons}
    for name, problem in problems.items():
        first, second = (nnopt.solve(problem, nnopt.Local()) for _ in range(2))
        tracemalloc.start()
        nnopt.solve(problem, nnopt.Local())
        memory = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        yield {
            "problem": name,
            "first call": duration(first.seconds),
            "second call": duration(second.seconds),
            "evaluations": int(second.evaluations),
            "its arrays": f"{memory / 1e6:.2g} MB",
            "status": second.status.name,
        }


def installation():
    """The README's command, with an empty cache of compiled code and then again."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", "from nnopt.app.main import main; main()", "solve", "problem=ibeam"]
        command += ["solver=policy", f"hydra.run.dir={folder}/run"]
        for run in ("first", "second"):
            began = time.perf_counter()
            subprocess.run(command, env=os.environ | {"NUMBA_CACHE_DIR": folder}, capture_output=True, check=True)
            yield {"the README's command": run, "time": duration(time.perf_counter() - began)}
