"""The parts of `experiments.simulators` in which calls are few: COCO, part tables, training, and many workers."""

import itertools
import math
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import nnopt
from experiments import coco, sizing
from experiments.common import duration
from experiments.references import as_table, gap, sample

WORKERS = 8


def coco_cases(size):
    """Functions are dealt out to the dimensions and settings in turn, so that each kind meets each of them."""
    for suite, functions in (("bbob", size.bbob), ("bbob-constrained", size.constrained)):
        for dimension, setting in itertools.product(size.dimensions, coco.SETTINGS):
            first = size.dimensions.index(dimension) * len(coco.SETTINGS) + coco.SETTINGS.index(setting)
            for function in functions[first % size.stride :: size.stride]:
                yield suite, function, dimension, size.instance, setting


def against_peers(size):
    """The share of targets that each solver reaches, and the share of the best peer's calls that we need for its."""
    cases, shares, seconds = list(coco_cases(size)), {}, {}
    with ProcessPoolExecutor(size.processes) as pool:
        for name in size.solvers or coco.SOLVERS:
            found = list(pool.map(coco.run, itertools.repeat(coco.SOLVERS[name]), *zip(*cases)))
            shares[name], seconds[name] = map(np.array, zip(*found))
    groups = {setting: [case[4] == setting for case in cases] for setting in coco.SETTINGS}
    for suite in ("bbob", "bbob-constrained"):
        groups |= {
            f"{suite}, {setting}": [case[::4] == (suite, setting) for case in cases] for setting in coco.SETTINGS
        }
        groups[suite] = [case[0] == suite for case in cases]
    for title, chosen in (groups | {"all": [True] * len(cases)}).items():
        if any(chosen):
            curves = {name: own[chosen].mean(0) for name, own in shares.items()}
            best = max((curve[-1] for name, curve in curves.items() if name != "nnopt"), default=0)
            enough = np.flatnonzero(curves["nnopt"] >= best)
            row = {"problems": title, "runs": sum(chosen)} | {
                name: f"{curve[-1]:.1%}" for name, curve in curves.items()
            }
            yield row | {
                "our calls for the best peer's share": f"{(enough[0] + 1) / coco.CALLS_PER_VARIABLE:.0%}"
                if len(enough)
                else "more"
            }
    yield {"problems": "time for each call"} | {name: duration(own.mean()) for name, own in seconds.items()}


def steps_to(problem, solver, target, **settings):
    """The calls and the rounds after which the best objective first reaches the target."""
    reached = [math.inf, math.inf]

    def watch(progress):
        if progress.best_objective <= target:
            reached[:] = progress.evaluations, progress.step
        return progress.best_objective <= target

    result = nnopt.solve(problem, solver, callback=watch, **settings)
    return (
        reached
        if math.isfinite(reached[0]) or not (result.feasible and result.objective <= target)
        else [int(result.evaluations), 0]
    )


def part_tables(size):
    for function, parts in sizing.FRAMES.items():
        problem = sizing.sizing(function)
        cases = [dict(zip(problem.parameters, row)) for row in as_table(sample(problem, size.cases))]
        optima = [sizing.lightest(problem, **case) for case in cases]
        calls = [
            steps_to(problem, None, optimum * (1 + 1e-9), parameters=case, budget=size.budget)[0]
            for case, optimum in zip(cases, optima)
            if optimum < math.inf
        ]
        yield {
            "problem": function.__name__,
            "designs": f"{40 ** len(parts):,}",
            "lightest found": f"{np.isfinite(calls).sum()} of {len(calls)}",
            "median calls": f"{np.median(calls):.0f}",
            "most calls": f"{max(calls):.0f}",
        }


def heat_sink():
    """Fins on a base, in a fan's stream: the least mass and fan power that keep a chip cool."""

    def function(height, thickness, gap, speed, power, room):
        fins, transfer = 0.06 / (thickness + gap), 3.9 * math.sqrt(speed / 0.08) * (1 - math.exp(-gap / 1.2e-3))
        reach = height * math.sqrt(2 * transfer / (200 * thickness))
        conductance = transfer * 0.08 * fins * (2 * height * math.tanh(reach) / reach + gap)
        stream = 1200 * speed * fins * gap * height
        drop = 1.7e-5 * speed / gap**2 + 0.9 * speed**2
        return {
            "cost": 2700 * 0.08 * fins * thickness * height + 0.04 + 0.3 * drop * speed * fins * gap * height,
            "rise": room + power / (stream * (1 - math.exp(-conductance / stream))),
        }

    variables = {"height": (0.01, 0.08), "thickness": (3e-4, 3e-3), "gap": (1e-3, 8e-3), "speed": (0.5, 8)}
    parameters = {"power": (20, 70), "room": (15, 35)}
    simulator = nnopt.Simulator(function)
    return nnopt.Problem(
        simulator, variables=variables, parameters=parameters, minimize="cost", limits={"rise": (None, 80)}
    )


def batch_reactor():
    """A → B → C, integrated in time and printed to six digits: the most B for each hour, with little C."""

    def function(first, second, hours, activity, feed):
        a, b, steps = feed, 0.0, 60
        for step in range(steps):
            temperature = first + (second - first) * (step + 0.5) / steps
            making, losing = activity * 4e3 * math.exp(-2500 / temperature), 6.2e5 * math.exp(-5000 / temperature)
            left = a / (1 + making * a * hours / steps)
            a, b = left, (b + a - left) * math.exp(-losing * hours / steps)
        outputs = {"hours_per_mole": (hours + 0.5) / b, "waste": 1 - (a + b) / feed, "unreacted": a / feed}
        return {name: float(f"{value:.6g}") for name, value in outputs.items()}

    return nnopt.Problem(
        nnopt.Simulator(function),
        variables={"first": (300, 400), "second": (300, 400), "hours": (0.1, 3)},
        parameters={"activity": (0.7, 1.3), "feed": (0.8, 1.5)},
        minimize="hours_per_mole",
        limits={"waste": (None, 0.1), "unreacted": (None, 0.4)},
    )


def frugal_training(name, problem, size):
    predictor, cases = (
        nnopt.train(problem, nnopt.MultiHead(steps=size.steps), budget=size.calls),
        sample(problem, size.cases),
    )
    rows = [dict(zip(cases, row)) for row in as_table(cases)]
    solved = [nnopt.solve(problem, parameters=row) for row in rows]
    optima = np.array([float(result.objective) if result.feasible else math.nan for result in solved])
    solvable, solving = np.isfinite(optima), np.mean([int(result.evaluations) for result in solved])
    raw, refined = predictor.predict(cases, refine=False), predictor.predict(cases)
    raw_gaps, refined_gaps = gap(raw, optima)[solvable], gap(refined, optima)[solvable]
    return {
        "family": name,
        "training calls": int(predictor.report.training_evaluations),
        "unrefined: feasible": f"{np.isfinite(raw_gaps).sum()} of {solvable.sum()}",
        "mean gap": f"{raw_gaps.mean():.2%}",
        "calls": f"{raw.evaluations[solvable].double().mean():.2f}",
        "refined: within 1e-4": int((refined_gaps <= 1e-4).sum()),
        "its calls": f"{refined.evaluations[solvable].double().mean():.0f}",
        "`solve`'s": f"{solving:.0f}",
    }


def rounds(problems, size):
    """Median rounds of calls to a target. The batch is what that many workers get."""
    turn = np.linalg.qr(np.random.default_rng(1).normal(size=(10, 10)))[0]

    def valley(x):
        return 1 + np.log(np.cosh(turn @ (x - 0.7))) @ np.arange(1, 11)

    def wall(x):
        return {"f": 1 + ((turn @ x) ** 2 * np.arange(1, 11)).sum(), "g": np.exp(x / 2).mean()}

    variables = {"x": nnopt.Real(-3, 3, 10)}
    walled = nnopt.Problem(nnopt.Simulator(wall), variables=variables, minimize="f", limits={"g": (1.5, None)})
    if size.seeds > 1:
        problems = problems | {
            "a valley in 10 variables": (nnopt.Problem(nnopt.Simulator(valley), variables=variables), 1.0),
            "a limited bowl in 10 variables": (walled, float(nnopt.solve(walled, nnopt.Local(rounds=4)).objective)),
        }
    for name, (problem, optimum) in problems.items():
        one, many = (
            np.median(
                [
                    steps_to(problem, nnopt.Surrogate(batch), optimum * (1 + 1e-4), budget=size.budget, seed=seed)[1]
                    for seed in range(size.seeds)
                ]
            )
            for batch in (1, WORKERS)
        )
        yield {"problem": name, "one worker": f"{one:.0f}", "eight": f"{many:.0f}", "share": f"{many / one:.2f}"}


def choosing_time(size):
    """The slowest choice among the last calls, with no limit and with many."""
    for suite, function in (("bbob", 15), ("bbob-constrained", 42)):
        box, times = coco.Box(suite, function, size.dimensions[-1], size.instance, "exact"), []
        coco.ours(box, callback=lambda progress: times.append(time.perf_counter()))
        last = np.diff(times)[-50:]
        yield {
            "variables": box.size,
            "limits": box.limits,
            "calls": box.budget,
            "median": duration(np.median(last)),
            "slowest": duration(last.max()),
        }
