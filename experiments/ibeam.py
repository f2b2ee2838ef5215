"""The policy paper's tables and figures, on the I-beam and on our stand-in for its second example."""

import numpy as np
from matplotlib.figure import Figure

import nnopt
from experiments.common import duration, experiment
from experiments.comparison import CONTESTANTS, success
from experiments.references import OPTIMA, gap
from nnopt.app import plots

# As tabulated by Mirjalili, Knowledge-Based Systems 89, 2015: h, b, tw, tf and the deflection.
PUBLISHED = {
    "ARSM (slightly infeasible as printed)": (80, 37.05, 1.71, 2.31, 0.0157),
    "improved ARSM (the same)": (79.99, 48.42, 0.90, 2.40, 0.0131),
    "cuckoo search (Gandomi, Yang and Alavi, 2013)": (80, 50, 0.9, 2.321675, 0.0130747),
    "symbiotic organisms search": (80, 50, 0.9, 2.32179, 0.0130741),
}


def design(values):
    return ", ".join(f"{float(value):.7g}" for value in values)


def row(method, results, optimum):
    """From one batch of seeds, or from a result for each seed."""
    objectives = np.hstack([result.objective.where(result.feasible, np.inf) for result in results])
    gaps = np.hstack([gap(result, optimum) for result in results])
    designs = np.vstack([np.column_stack([np.ravel(value) for value in result.x.values()]) for result in results])
    return {
        "method": method,
        "source": "measured",
        **{
            name: f"{pick(objectives):.9g}"
            for name, pick in (("best", np.min), ("median", np.median), ("worst", np.max))
        },
        "within 1e-4": success(gaps),
        "evaluations": f"{np.median(np.hstack([result.evaluations for result in results])):,.0f}",
        "time": duration(sum(result.seconds for result in results)),
        "best design": design(designs[objectives.argmin()]),
    }


def draw_gaps(axes, history, optimum, label, budget):
    evaluations, best = history.numpy().T
    axes.loglog(
        evaluations, np.maximum((best - optimum) / (abs(optimum) or 1), 1e-12), "o-", label=label, markevery=[-1]
    )
    axes.set(xlabel="evaluations", ylabel="gap of the best feasible design", xlim=(5, 1.2 * budget))
    axes.tick_params(which="minor", labelbottom=False, labelleft=False)


def study(name, size, report):
    problem, optimum, seeds = getattr(nnopt.catalog, name)(), OPTIMA[name], range(size.seeds)
    runs = {
        method: nnopt.solve(problem, solver, refine=refine, budget=size.budget, seed=seeds)
        for method, (solver, refine) in CONTESTANTS.items()
    }
    published = [
        {"method": method, "source": "published", "best": f"{values[-1]}", "best design": design(values[:-1])}
        for method, values in PUBLISHED.items()
        if name == "ibeam"
    ]
    report.table(f"{name}_equal_evaluations", [row(method, [run], optimum) for method, run in runs.items()] + published)
    # A batch would share the clock, so at equal time each seed runs by itself.
    timed = [
        row(
            method,
            [nnopt.solve(problem, solver, refine=refine, seconds=size.seconds, seed=seed) for seed in seeds],
            optimum,
        )
        for method, (solver, refine) in CONTESTANTS.items()
    ]
    report.table(f"{name}_equal_time", timed)

    figure = Figure(figsize=(7, 5), layout="constrained")
    axes = figure.add_subplot(title=f"{name}: the median of {size.seeds} seeds")
    for method, run in runs.items():
        draw_gaps(axes, run.history.nan_to_num(np.inf).median(0).values, optimum, method, size.budget)
    figure.legend(loc="outside lower center", ncols=3)
    report.figure(f"{name}_convergence", figure)

    figure = Figure(figsize=(9, 7), layout="constrained")
    for seed, axes in enumerate(figure.subplots(2, 2, sharex=True, sharey=True).flat):
        for method in ("policy, published form", "policy"):
            draw_gaps(axes, runs[method].history[seed], optimum, method, size.budget)
        axes.set_title(f"initial weights {seed + 1}")
        axes.label_outer()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    report.figure(f"{name}_four_runs", figure)

    seen = plots.Scatter()
    result = nnopt.solve(problem, nnopt.Policy.published(), refine=False, budget=size.budget, callback=seen)
    report.figure(f"{name}_scatter", plots.scatter(result, seen))


@experiment("ibeam")
def main(config, size, report):
    for name in ("ibeam", "four_variable"):
        study(name, size, report)


if __name__ == "__main__":
    main()
