"""Black boxes, counted in calls: solving beside SciPy, predicting beside solving, workers, and a drive."""

import time

import numpy as np
import torch
from matplotlib.figure import Figure

import nnopt
from experiments import few_calls, peers
from experiments.common import duration, experiment, timed
from experiments.references import OPTIMA, as_table, gap, quadratic_optimum, sample, wave_optimum
from nnopt import catalog

PROBLEMS = ["ibeam", "welded_beam", "spring", "speed_reducer", "three_bar_truss", "cantilever"]
# Each family's budget for a query, and the share of instances that are to come within the target.
FAMILIES = {
    "tvp_quadratic": (40, 0.99),
    "tvp_wave": (16, 0.9),
    "welded_beam": (40, 0.9),
    "suspension": (20, 0.9),
}
EXACT = {"tvp_quadratic": quadratic_optimum, "tvp_wave": wave_optimum}
TARGET = 1e-4
TICK = 0.05
PEER_ROWS = 150  # COBYQA spends milliseconds of its own on every call


def black_box(problem):
    """The same problem as a function of plain floats."""
    if isinstance(problem.model, nnopt.Simulator):
        return problem

    def function(**values):
        outputs = problem.model(**{name: torch.tensor(values[name], dtype=torch.float64) for name in problem.arguments})
        return (
            {name: value.tolist() for name, value in outputs.items()} if isinstance(outputs, dict) else float(outputs)
        )

    names = ("variables", "parameters", "minimize", "limits")
    return nnopt.Problem(nnopt.Simulator(function), **{name: getattr(problem, name) for name in names})


def calls_to(result, targets):
    evaluations, best = result.history.numpy().transpose(2, 0, 1)
    return np.where(best <= np.reshape(targets, (-1, 1)), evaluations, np.inf).min(1)


def solving(name, size):
    problem, seeds = getattr(catalog, name)(), range(size.seeds)
    target, (space, _) = OPTIMA[name] * (1 + TARGET), problem.spaces(torch.device("cpu"))

    def ours(seed):
        # Every method gets the same first start: the middle for seed 0, else a random design.
        unit = np.random.default_rng(seed).uniform(size=space.size) if seed else np.full(space.size, 0.5)
        start = space.decode(space.from_unit(torch.tensor(unit)[:, None])[:, 0])
        return few_calls.steps_to(black_box(problem), None, target, start=start, budget=size.budget, seed=seed)[0]

    def peer(run):
        return [run(peers.Plain(problem, target), seed).reached for seed in seeds]

    def cell(calls):
        return f"{np.median(calls):,.0f} ({np.sum(np.less_equal(calls, size.budget))} of {len(calls)})"

    evolved = [
        peer(lambda plain, seed, tuned=tuned: peers.evolve(plain, seed, 10 * size.budget, **tuned))
        for tuned in peers.EVOLUTION_SETTINGS
    ]
    return {
        "problem": name,
        "nnopt": cell([ours(seed) for seed in seeds]),
        **{
            m: cell(peer(lambda plain, seed, m=m: peers.multi_start(plain, seed, size.budget, method=m)))
            for m in ("COBYQA", "SLSQP")
        },
        "differential evolution": cell(min(evolved, key=np.median)),
    }


def predicting(name, predictor, size):
    """The least budget at which a predictor, and each solver without one, has enough instances within the target."""
    problem, (budget, share) = getattr(catalog, name)(), FAMILIES[name]
    parameters = sample(problem, size.rows)
    solved = nnopt.solve(predictor.problem, parameters=parameters, budget=size.budget, seed=range(size.rows))
    optima = (
        EXACT[name](**parameters) if name in EXACT else nnopt.solve(problem, parameters=parameters).objective.numpy()
    )
    floor = 1 if name in EXACT else None
    targets = optima + TARGET * np.maximum(np.abs(optima), floor or 0)

    def within(budget):
        return np.mean(abs(gap(predictor.predict(parameters, budget=budget), optima, floor)) <= TARGET)

    def needed(calls):
        return float(np.quantile(calls, share, method="higher"))

    def peer(method):
        plains = [
            peers.Plain(problem, target, dict(zip(parameters, case)))
            for target, case in zip(targets[:PEER_ROWS], as_table(parameters))
        ]
        return needed([peers.multi_start(plain, 0, size.budget // 4, method=method).reached for plain in plains])

    ours = next((calls for calls in range(1, 2 * budget) if within(calls) >= share), np.inf)
    others = {
        "nnopt.solve": needed(calls_to(solved, targets)),
        "SLSQP": peer("SLSQP"),
        "COBYQA": peer("COBYQA"),
    }
    return {
        "family": name,
        "training": f"{predictor.report.training_evaluations:,} calls, {predictor.report.training_seconds:.0f} s",
        "within 1e-4": f"{within(budget):.1%} at budget={budget}",
        "share wanted": f"{share:.0%}",
        "predictor": ours,
        **others,
        "predictor / best": ours / min(others.values()),
    }


def parallel(budget):
    def busy(x):
        until = time.process_time() + 0.02
        while time.process_time() < until:
            pass
        return float(((x - 0.3) ** 2).sum() + (x[1:] * x[:-1]).sum() ** 2)

    for solver in (nnopt.Cuckoo(), nnopt.Local(rounds=24)):
        problems = [
            nnopt.Problem(nnopt.Simulator(busy, workers=n), variables={"x": nnopt.Real(-1, 1, size=10)}) for n in (1, 2)
        ]
        (one, alone), (two, shared) = (
            timed(lambda p=p, s=solver: nnopt.solve(p, s, budget=budget, refine=False)) for p in problems
        )
        yield {
            "solver": one.solver,
            "one worker": duration(alone),
            "two workers": duration(shared),
            "faster": f"{alone / shared:.2f}×",
            "same answer": torch.equal(one.x["x"], two.x["x"]),
        }


def drive(predictor, ticks, report):
    """Payload, speed and road change at every tick, and each answer is due within the tick.

    A step that has begun is finished, so the deadline that `predict` gets leaves room for one.
    """
    t = np.linspace(0, 1, ticks)
    road = {"payload": 40 + 90 * t, "speed": 9 + 4 * np.sin(9 * t), "bump": 0.055 + 0.02 * np.cos(14 * t)}
    results, previous = [], None
    for case in as_table(road):
        results.append(predictor.predict(dict(zip(road, case)), start=previous, seconds=0.9 * TICK))
        previous = results[-1]
    best = nnopt.solve(predictor.problem, parameters=road)
    gaps, seconds = (
        np.array([gap(result, optimum) for result, optimum in zip(results, best.objective)]),
        [r.seconds for r in results],
    )
    figure = Figure(figsize=(7, 6), layout="constrained")
    for axes, name in zip(figure.subplots(2), best.x):
        axes.plot(best.x[name], color="gray", label="solved offline")
        axes.plot([float(result.x[name]) for result in results], ".", label="predicted within the tick")
        axes.set(xlabel="tick", ylabel=name)
    axes.legend()
    report.figure("drive", figure)
    times = {
        "deadline": duration(TICK),
        "median time": duration(np.median(seconds)),
        "longest": duration(max(seconds)),
    }
    report.table(
        "drive",
        [
            {
                "ticks": ticks,
                **times,
                "feasible": int(np.isfinite(gaps).sum()),
                "median gap": np.median(gaps),
                "worst gap": gaps.max(),
            }
        ],
    )


def with_many_calls(size, report):
    predictors = {
        name: nnopt.train(black_box(getattr(catalog, name)()), nnopt.MultiHead(steps=size.steps), budget=size.training)
        for name in size.families or FAMILIES
    }
    report.table("calls_per_query", [predicting(name, predictor, size) for name, predictor in predictors.items()])
    drive(predictors["suspension"], size.rows // 5 + 2, report)


@experiment("simulators")
def main(config, size, report):
    names = size.problems or PROBLEMS
    if "coco" in config.parts:
        report.table("coco", list(few_calls.against_peers(size.coco)))
    if "design" in config.parts:
        report.table("calls_to_target", [solving(name, size) for name in names])
    if "tables" in config.parts:
        report.table("part_tables", list(few_calls.part_tables(size.tables)))
    if "training" in config.parts:
        families = {name: black_box(getattr(catalog, name)()) for name in ("suspension", "welded_beam")}
        families |= {"heat sink": few_calls.heat_sink(), "batch reactor": few_calls.batch_reactor()}
        chosen = list(families.items())[: size.frugal.families]
        report.table("frugal_training", [few_calls.frugal_training(*family, size.frugal) for family in chosen])
    if "workers" in config.parts:
        problems = {name: (black_box(getattr(catalog, name)()), OPTIMA[name]) for name in names}
        report.table("rounds", list(few_calls.rounds(problems, size.rounds)))
        report.table("choosing", list(few_calls.choosing_time(size.coco)))
        report.table("workers", list(parallel(size.budget // 4)))
    if "many_calls" in config.parts:
        with_many_calls(size, report)


if __name__ == "__main__":
    main()
