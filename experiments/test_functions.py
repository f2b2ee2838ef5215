"""Every solver at one budget, on the test functions and design problems, beside its peers and without the network."""

import numpy as np

import nnopt
from experiments import peers
from experiments.common import duration, experiment, timed
from experiments.comparison import CONTESTANTS, success
from experiments.references import OPTIMA, gap

PROBLEMS = [
    *["sphere", "rosenbrock", "rastrigin", "ackley", "griewank"],
    *["turned_valley", "turned_rastrigin", "turned_ackley"],
    *["ibeam", "four_variable", "spring", "three_bar_truss", "cantilever", "welded_beam"],
    *["pressure_vessel", "gear_train", "concrete_beam", "speed_reducer", "truss10"],
]
# Gaps below this are ties, and it is where a peer may stop.
FLOOR = 1e-8


def runs(name, size):
    """Each method's gaps, evaluations, derivative passes and seconds over the seeds."""
    problem, optimum, seeds = getattr(nnopt.catalog, name)(), OPTIMA[name], range(size.seeds)
    scale = abs(optimum) or 1
    discrete = any(isinstance(variable, nnopt.Integer) for variable in problem.variables.values())
    for method, (solver, refine) in (CONTESTANTS | {"default": (None, True)}).items():
        if not (discrete and isinstance(solver, nnopt.Policy)):
            result = nnopt.solve(problem, solver, refine=refine, budget=size.budget, seed=seeds)
            yield method, gap(result, optimum), result.evaluations, result.derivatives, result.seconds

    def peer(run, seeds):
        plains, seconds = timed(lambda: [run(peers.Plain(problem, optimum + FLOOR * scale), seed) for seed in seeds])
        return (
            [(p.best - optimum) / scale for p in plains],
            [p.count for p in plains],
            [p.passes for p in plains],
            seconds,
        )

    def evolution(settings):
        return lambda plain, seed: peers.evolve(plain, seed, size.budget, **settings)

    def tuning_score(settings):
        return np.log(np.clip(peer(evolution(settings), range(100, 100 + size.tuning_seeds))[0], FLOOR, 1e9)).mean()

    yield (
        "SciPy differential evolution",
        *peer(evolution(min(peers.EVOLUTION_SETTINGS, key=tuning_score)), seeds),
    )
    if not discrete:
        yield "CMA-ES with restarts", *peer(lambda plain, seed: peers.restarted_cma(plain, seed, size.budget), seeds)
        yield (
            "SciPy SLSQP, multi-start",
            *peer(
                lambda plain, seed: peers.multi_start(plain, seed, size.budget, size.starts, exact=True),
                seeds,
            ),
        )


def verdict(gaps):
    """The network against its control, by the ratio of their median gaps."""
    if "policy" not in gaps:
        return ""
    ratio = max(gaps["policy"], FLOOR) / max(gaps["policy, no network"], FLOOR)
    return "helps" if ratio < 0.5 else "hurts" if ratio > 2 else "no difference"


def valleys(size):
    """The network against a control with twice its evaluations, on valleys of other sizes and rotations."""
    runs = {"policy": (16, 1), "no network": (0, 1), "no network, twice the budget": (0, 2)}
    for dimension in size.valleys:
        problem, row = nnopt.catalog.turned_valley(dimension, seed=dimension), {"`turned_valley`, variables": dimension}
        for method, (hidden, factor) in runs.items():
            settings = {"refine": False, "budget": factor * size.budget, "seed": range(size.seeds)}
            row[method] = f"{np.median(gap(nnopt.solve(problem, nnopt.Policy(hidden=hidden), **settings), 0)):.1g}"
        yield row


@experiment("test_functions")
def main(config, size, report):
    details, summary = [], []
    for name in size.problems or PROBLEMS:
        medians = {}
        for method, gaps, evaluations, passes, seconds in runs(name, size):
            medians[method] = np.median(gaps)
            details.append(
                {
                    "problem": name,
                    "method": method,
                    **{
                        key: float(pick(gaps))
                        for key, pick in (("best gap", np.min), ("median", np.median), ("worst", np.max))
                    },
                    "within 1e-4": success(gaps),
                    "evaluations": f"{np.median(evaluations):,.0f}",
                    "derivative passes": f"{np.median(passes):,.0f}",
                    "time, all seeds": duration(seconds),
                }
            )
        cells = {method: "0" if abs(median) <= FLOOR else f"{median:.1g}" for method, median in medians.items()}
        summary.append({"problem": name, **cells, "the network": verdict(medians)})
    report.table("details", details)
    report.table("median_gaps", summary)
    report.table("valleys", list(valleys(size)))


if __name__ == "__main__":
    main()
