"""The TVP paper's Tables 1 to 5 and its figures, with its online comparators: a GRNN and a genetic algorithm."""

import numpy as np
import torch
from matplotlib.figure import Figure
from pymoo.algorithms.soo.nonconvex.ga import GA
from pymoo.core.problem import Problem
from pymoo.optimize import minimize
from scipy.optimize import minimize as polish

import nnopt
from experiments.common import duration, experiment, timed
from experiments.references import as_table, gap, quadratic_optimum, sample, wave_optimum
from nnopt import CenterBoundary, catalog

NAMES = ["a1", "a2", "a3", "a4", "a5"]
# The paper's rows, with a2 and a4 negated to fit its printed formula; then its own x and y.
WAVE_ROWS = [
    ((0.12, 0.213, 0.54, 0.17, 1.23), 3.6232, -0.2267),
    ((0.15, 0.3, 0.6, 0.4, 1.1), 3.4148, -0.0344),
    ((-0.1, -0.2, 0.5, -0.1, 1.3), 18.5564, -6.7977),
    ((-0.2, -0.2, -0.54, -0.17, -1.23), 19.2228, -23.4778),
]
# Each row, the paper's prediction, and its time.
QUADRATIC_ROWS = [((3, 4, 4, 4, 5), (-0.3614, -0.2839), 0.0411), ((-7, 2, -3, -6, -8), (5, 5), 0.0381)]
PUBLISHED_ONLINE = [
    ("GRNN, 101² grid", "10,201", "about 7 s"),
    ("GRNN, 201² grid", "40,401", "about 20 s"),
    ("genetic algorithm", "10,410", "about 0.09 s"),
]


def text(values):
    return ", ".join(f"{float(value):.5g}" for value in values)


def point(result):
    return {"x": text(result.x.values()), "y": f"{float(result.objective):.6g}"}


def wave(size, report):
    problem = catalog.tvp_wave()
    method = CenterBoundary((15, 10), ("tanh", "logistic"), size.samples, size.iterations, split=False)
    predictor, heads = nnopt.train(problem, method), nnopt.train(problem, nnopt.MultiHead(**size.training))
    samples = sample(problem, 5)
    solved = nnopt.solve(problem, parameters=samples)
    rows = zip(as_table(samples), solved.x["x"].tolist(), solved.objective.tolist())
    report.table(
        "table1_training_samples",
        [{"a": text(a), "x*": x, "y*": y, "source": "measured"} for a, x, y in rows],
    )

    rows, figure, x = [], Figure(figsize=(9, 7), layout="constrained"), torch.linspace(0, 20, 500)
    for (a, paper_x, paper_y), axes in zip(WAVE_ROWS, figure.subplots(2, 2).flat):
        case = dict(zip(NAMES, a))
        results = {
            "optimum": nnopt.solve(problem, parameters=case),
            "5-15-10-1 network": predictor.predict(case, refine=False),
            "5-15-10-1 network, refined": predictor.predict(case),
            "MultiHead": heads.predict(case, refine=False),
        }
        rows.append(
            {
                "a": text(a),
                "method": "5-15-10-1 network",
                "source": "published",
                "x": f"{paper_x}",
                "y": f"{paper_y}",
            }
        )
        rows += [
            {"a": text(a), "method": name, "source": "measured", **point(result)} for name, result in results.items()
        ]
        axes.plot(x, problem.model(x, *a), color="gray")
        for (name, result), marker in zip(results.items(), "ox+."):
            axes.plot(result.x["x"], result.objective, marker, label=name, markersize=10, fillstyle="none")
        axes.set(title=f"a = {text(a)}", xlabel="x", ylabel="y")
    axes.legend()
    report.table("table2_wave_predictions", rows)
    report.figure("wave_predictions", figure)
    return {"one network": predictor, "MultiHead": heads}


def grnn(function, points):
    """Gaussian kernel regression on a grid of evaluations, searched from the grid's best point."""
    grid = np.stack(np.meshgrid(*[np.linspace(-5, 5, points)] * 2)).reshape(2, -1)
    values, spread = function(grid), 10 / (points - 1)

    def estimate(x):
        weights = np.exp(-((grid - x[:, None]) ** 2).sum(0) / (2 * spread**2))
        return weights @ values / weights.sum()

    return polish(estimate, grid[:, values.argmin()], bounds=[(-5, 5)] * 2).x, grid.shape[1]


def genetic(function, generations):
    class Square(Problem):
        def _evaluate(self, x, out):
            out["F"] = function(x.T)

    found = minimize(Square(n_var=2, xl=-5, xu=5), GA(pop_size=100), ("n_gen", generations + 1), seed=0)
    return found.X, found.algorithm.evaluator.n_eval


def fits(split, single, size, report):
    """Table 3: each network on new instances of its own set. The paper ranks them in this order, best first."""
    parameters = sample(split.problem, size.tests, seed=7)
    optima = torch.stack(list(nnopt.solve(split.problem, parameters=parameters).x.values()), -1)
    center = (optima.abs() < 5).all(-1)
    both, alone = (torch.stack(list(predictor.propose(parameters).values()), -1) for predictor in (split, single))
    sets = {
        "center": (both[center, 0], optima[center]),
        "boundary": (both[~center, -1], optima[~center]),
        "single": (alone[:, 0], optima),
    }
    rows, figure = [], Figure(figsize=(11, 3.8), layout="constrained")
    for place, ((name, (predicted, optimal)), axes) in enumerate(zip(sets.items(), figure.subplots(1, 3)), 1):
        errors = predicted - optimal
        rows.append(
            {
                "network": name,
                "instances": len(errors),
                "mean squared error": float(errors.square().mean()),
                "median error": float(errors.abs().median()),
                "correlation": float(np.corrcoef(predicted.flatten(), optimal.flatten())[0, 1]),
                "published rank": place,
            }
        )
        axes.axline((0, 0), slope=1, color="gray", linewidth=0.8)
        axes.scatter(optimal, predicted, s=3 + 300 / len(errors))
        axes.set(title=f"{name} network", xlabel="optimal x1, x2", ylabel="predicted")
    report.table("table3_fit", rows)
    report.figure("quadratic_fit", figure)
    figure = Figure(figsize=(5, 5), layout="constrained")
    axes = figure.add_subplot(
        title=f"Optima: {center.double().mean():.1%} center (published: 17.1%)", xlabel="x1", ylabel="x2"
    )
    axes.scatter(*optima.T, c=np.where(center, "tab:blue", "tab:red"), s=4 + 1000 / len(optima))
    report.figure("quadratic_optima", figure)


def quadratic(size, report):
    problem, curves = catalog.tvp_quadratic(), {}

    def watch(progress):
        for name, value in progress.metrics.items():
            if name.startswith("loss"):
                curves.setdefault(name, []).append(value)

    split, single = (
        nnopt.train(
            problem,
            CenterBoundary(samples=size.samples, iterations=size.iterations, split=split),
            callback=watch,
        )
        for split in (True, False)
    )
    figure = Figure(figsize=(7, 5), layout="constrained")
    axes = figure.add_subplot(xlabel="Levenberg–Marquardt iteration", ylabel="mean squared error on the unit box")
    for name, curve in curves.items():
        axes.semilogy(curve, "--" if "validation" in name else "-", label=", ".join(name.split("/")[:0:-1]))
    axes.locator_params("x", integer=True)
    figure.legend(loc="outside lower center", ncols=3)
    report.figure("quadratic_training", figure)
    fits(split, single, size, report)

    predictions, online = [], []
    for a, paper_x, paper_seconds in QUADRATIC_ROWS:
        case, head = dict(zip(NAMES, a)), {"a": text(a)}

        def function(x):
            return problem.model(*x, *a)

        def line(method, x, source="measured"):
            return head | {"method": method, "source": source, "x": text(x), "y": f"{float(function(x)):.6g}"}

        predictions += [
            line("optimum", list(nnopt.solve(problem, parameters=case).x.values())),
            line("the better of two", paper_x, "published"),
        ]
        proposals = [*zip(*split.propose(case).values()), *zip(*single.propose(case).values())]
        predictions += [line(f"{name} network", x) for name, x in zip(("center", "boundary", "single"), proposals)]

        def predicted(refine):
            result = split.predict(case, refine=refine)
            return list(result.x.values()), int(result.evaluations)

        methods = {
            "center and boundary": lambda: predicted(False),
            "center and boundary, refined": lambda: predicted(True),
            **{f"GRNN, {points}² grid": lambda points=points: grnn(function, points) for points in size.grids},
            "genetic algorithm": lambda: genetic(function, size.generations),
        }
        for method, run in methods.items():
            (x, evaluations), seconds = timed(run, 3)
            online.append(line(method, x) | {"evaluations": f"{evaluations:,}", "time": duration(seconds)})
        online.append(line("center and boundary", paper_x, "published") | {"time": duration(paper_seconds)})
    online += [
        {"method": method, "source": "published", "evaluations": count, "time": time}
        for method, count, time in PUBLISHED_ONLINE
    ]
    report.table("table4_quadratic_predictions", predictions)
    report.table("table5_online_methods", online)
    return {"one network": single, "center and boundary": split}


@experiment("tvp")
def main(config, size, report):
    rows = []
    for name, study, exact in (
        ("tvp_wave", wave, wave_optimum),
        ("tvp_quadratic", quadratic, quadratic_optimum),
    ):
        for method, predictor in study(size, report).items():
            parameters = sample(predictor.problem, size.tests, seed=7)
            raw, refined = (
                gap(predictor.predict(parameters, refine=refine), exact(**parameters), 1) for refine in (False, True)
            )
            shares = {
                "gap over 1%": f"{np.mean(abs(raw) > 1e-2):.2%}",
                "refined, over 1e-4": f"{np.mean(abs(refined) > 1e-4):.2%}",
            }
            rows.append(
                {
                    "family": name,
                    "method": method,
                    **shares,
                    "center samples": f"{predictor.report.center_share:.1%}".replace("nan%", ""),
                }
            )
    report.table("misses", rows)


if __name__ == "__main__":
    main()
