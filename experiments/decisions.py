"""An engineer's questions: fronts beside NSGA-II, part tables beside exhaustive search, and a truss from a catalog."""

import statistics

import numpy as np
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.core.problem import Problem as TheirProblem
from pymoo.indicators.hv import HV
from pymoo.optimize import minimize

import nnopt
from experiments import fronts, peers
from experiments.common import duration, experiment, timed, times
from experiments.references import TEN_BAR_AREAS, TEN_BAR_BEST, gap, meets_limits, sample

REFERENCE = 1.1  # the hypervolume's corner, with the objectives scaled to the range of both fronts


def nsga2(problem, names, points, evaluations, seed):
    """Vectorized, on the same model; in NumPy where that runs on it."""
    plain = peers.Plain(problem, objectives=names)

    class Theirs(TheirProblem):
        def _evaluate(self, x, out):
            functions = np.nan_to_num(plain(x.T), nan=1e30).T
            out["F"], out["G"] = functions[:, : len(names)], functions[:, len(names) :]

    limits = len(plain(plain.high[:, None])) - len(names)
    theirs = Theirs(n_var=len(plain.low), n_obj=len(names), n_ieq_constr=limits, xl=plain.low, xu=plain.high)
    return minimize(theirs, NSGA2(pop_size=points), ("n_eval", evaluations), seed=seed).F


def front_row(name, make, names, size):
    problem = make()

    def ours(seed):
        return nnopt.pareto(problem, minimize=names, points=size.points, seed=seed)

    first, runs = timed(lambda: ours(0))[1], []
    for seed in range(size.seeds):
        result, seconds = timed(lambda: ours(seed))
        assert meets_limits(result).all()
        mine = np.column_stack([(result.outputs | result.x)[name] for name in names])
        theirs, their_seconds = timed(lambda: nsga2(problem, names, size.points, size.evaluations, seed))
        both = np.vstack([mine, theirs])
        mine, theirs = ((front - both.min(0)) / np.ptp(both, axis=0) for front in (mine, theirs))
        dominated = ((theirs <= mine[:, None]).all(2) & (theirs < mine[:, None]).any(2)).any(1).sum()
        volume = HV(ref_point=np.full(len(names), REFERENCE))
        runs.append((len(mine), dominated, volume(mine) / volume(theirs), seconds, their_seconds))
    counts, dominated, volumes, seconds, their_seconds = zip(*runs)
    return {
        "problem": name,
        "fewest points": min(counts),
        "dominated": f"{sum(dominated)} of {sum(counts)}",
        "least hypervolume / NSGA-II's": f"{min(volumes):.4f}",
        "first call": duration(first),
        "time": duration(statistics.median(seconds)),
        "NSGA-II": duration(statistics.median(their_seconds)),
        "faster": times(statistics.median(their_seconds) / statistics.median(seconds)),
    }


def part_table(cases):
    problem = fronts.portal_frame()
    parameters = sample(problem, cases)
    result, seconds = timed(lambda: nnopt.solve(problem, parameters=parameters))
    best = fronts.lightest_portal(**parameters)
    same = np.where(result.feasible, np.isclose(result.objective, best, rtol=1e-12), np.isinf(best))
    return {
        "work": f"{cases} frames of two parts from 42",
        "best known": f"{same.sum()} of {cases}",
        "longest": duration(seconds),
    }


def catalog_truss(seeds, budget):
    results = [nnopt.solve(nnopt.catalog.truss10(TEN_BAR_AREAS), seed=seed, budget=budget) for seed in range(seeds)]
    return {
        "work": "`truss10` from its 42 areas",
        "best known": f"{sum(abs(gap(result, TEN_BAR_BEST)) <= 1e-6 for result in results)} of {seeds}",
        "longest": duration(max(result.seconds for result in results)),
    }


@experiment("decisions")
def main(config, size, report):
    nnopt.solve(nnopt.catalog.spring())  # loads the solver's machine code
    if "fronts" in config.parts:
        names = size.problems or fronts.FRONTS
        report.table("fronts", [front_row(name, *fronts.FRONTS[name], size) for name in names])
    if "parts" in config.parts:
        report.table("parts", [part_table(size.cases), catalog_truss(size.truss_seeds, size.truss_budget)])


if __name__ == "__main__":
    main()
