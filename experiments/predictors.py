"""The training methods on each family, against IPOPT or a closed form, and against a control with no network."""

import math

import numpy as np

import nnopt
from experiments import fields, peers
from experiments.common import duration, experiment, timed, times
from experiments.races import grids
from experiments.references import as_table, gap, quadratic_optimum, sample, wave_optimum
from nnopt import catalog

FAMILIES = [
    "ibeam",
    "welded_beam",
    "truss10",
    "dc3_nonconvex",
    "dc3_convex",
    "tvp_quadratic",
    "tvp_wave",
    "battery",
]
EXACT = {"tvp_quadratic": quadratic_optimum, "tvp_wave": wave_optimum}


def instances(name, problem, size):
    """New parameter sets, their optima, and IPOPT's seconds for one start on one of them."""
    if name.startswith("dc3"):
        parameters = {"x": catalog.dc3_data()["X"][-min(833, size.rows) :]}
    else:
        parameters = (
            {"prices": catalog.battery_prices(size.rows // 10, seed=1)}
            if name == "battery"
            else sample(problem, size.rows // (10 if name == "truss10" else 1))  # whose references are slow
        )
    if name in EXACT:
        return parameters, EXACT[name](**parameters), math.nan
    optima, seconds = peers.ipopt(name).loop(as_table(parameters), starts=4 if name == "truss10" else 1)
    return parameters, problem.sign * optima, seconds.mean()


def control(problem, parameters, count, refine):
    """The best of `count` fixed designs, chosen greedily among the optima of other instances."""
    battery = "prices" in parameters
    others = {"prices": catalog.battery_prices(200)} if battery else sample(problem, 200, seed=9)
    pool = nnopt.solve(problem, nnopt.Local(starts=4), parameters=others)

    def answer(index, parameters, **options):
        start = {name: value[index] for name, value in pool.x.items()}
        return nnopt.solve(problem, nnopt.Local(), parameters=parameters, start=start, **options)

    regrets = np.array([gap(answer(index, others, budget=1), pool.objective, 1e-3) for index in range(100)]).clip(max=1)
    chosen, least = [], np.ones(200)
    for _ in range(count):
        chosen.append(np.minimum(regrets, least).mean(1).argmin())
        least = np.minimum(least, regrets[chosen[-1]])
    return [answer(index, parameters, budget=None if refine else 1) for index in chosen]


def against_solving(predictor, parameters):
    """On the solvable rows: one cold start for each, and the default solver, which also looks for other optima."""
    ours = timed(lambda: predictor.predict(parameters), 3)[1]
    solvers = {"× `Local()`": nnopt.Local(), "× default `solve`": None}
    return {
        title: times(
            timed(lambda: nnopt.solve(predictor.problem, solver, parameters=parameters), 3 if solver else 1)[1] / ours
        )
        for title, solver in solvers.items()
    }


def other_families(size, folder):
    """The rest of the catalog, and two families that no training was tuned on. Our default solver is the reference."""
    problems = {name: getattr(catalog, name)() for name in ("tvp_parabola", "suspension", "truss18")}
    problems |= {f"power flow, {n} buses": catalog.power_flow(path) for n, path in grids(folder).items() if n == 14}
    problems |= {"radio (untuned)": fields.radio(), "portfolio (untuned)": fields.portfolio()}
    for name, problem in list(problems.items())[: size.others]:
        predictor, training = timed(lambda: nnopt.train(problem, nnopt.MultiHead(**size.training)))
        parameters = sample(problem, size.rows // (10 if callable(problem.model) else 500))
        best = nnopt.solve(problem, parameters=parameters)
        parameters = {key: value[best.feasible.numpy()] for key, value in parameters.items()}
        optima, floor = best.objective[best.feasible], 1 if name.startswith("tvp") else None
        raw, refined = (gap(predictor.predict(parameters, refine=refine), optima, floor) for refine in (False, True))
        yield {
            "family": name,
            "cases": len(optima),
            "training": duration(training),
            "feasible": f"{np.isfinite(raw).mean():.2%}",
            "mean gap": f"{raw[np.isfinite(raw)].mean():.1e}",
            "refined, missed": f"{np.mean(refined > 1e-6):.2%}",
        } | against_solving(predictor, parameters)


@experiment("predictors")
def main(config, size, report):
    rows = []
    for name in size.families or FAMILIES:
        problem = getattr(catalog, name)()
        parameters, optima, ipopt_seconds = instances(name, problem, size)
        solvable = np.isfinite(optima)

        def row(method, refine, results, seconds):
            gaps = np.min([gap(result, optima, 1 if name in EXACT else None) for result in results], 0)[solvable]
            feasible, missed = np.isfinite(gaps), 1e-2 if not refine else 1e-4 if name in EXACT else 1e-6
            return {
                "family": name,
                "method": method,
                "refine": refine,
                "feasible": f"{feasible.mean():.2%}",
                "mean gap": f"{gaps[feasible].mean():.1e}" if feasible.any() else "",
                "missed": f"{np.mean(gaps > missed):.2%}",
                "beats the reference": f"{np.mean(gaps < -1e-6):.2%}",
                "evaluations": f"{sum(result.evaluations.double().mean() for result in results):.1f}",
                "per query": duration(seconds / len(optima)),
                "× IPOPT": "" if math.isnan(ipopt_seconds) else f"{ipopt_seconds * len(optima) / seconds:,.0f}",
            }

        samples = {"prices": catalog.battery_prices(size.samples)} if name == "battery" else None
        methods = [nnopt.MultiHead(**size.training)] + [nnopt.CenterBoundary(samples=size.samples)] * (
            name in (*EXACT, "ibeam", "welded_beam")
        )
        for method in methods:
            predictor, training = timed(lambda: nnopt.train(problem, method, samples=samples))
            for refine in (False, True):
                result, seconds = timed(lambda: predictor.predict(parameters, refine=refine), 3)
                rows.append(row(type(method).__name__, refine, [result], seconds) | {"training": duration(training)})
                if isinstance(method, nnopt.MultiHead) and refine:
                    rows[-1] |= against_solving(predictor, {key: value[solvable] for key, value in parameters.items()})
                if isinstance(method, nnopt.MultiHead) and not refine:
                    count = math.ceil(result.evaluations.double()[solvable].mean())
        for refine in (False, True):
            results = control(problem, parameters, count, refine)
            rows.append(row(f"{count} fixed starts", refine, results, sum(result.seconds for result in results)))
    report.table("predictors", rows)
    report.table("other_families", list(other_families(size, config.grids)))


if __name__ == "__main__":
    main()
