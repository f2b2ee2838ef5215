"""How often the default solver reaches each design problem's and truss's optimum, one seed a run."""

import numpy as np

import nnopt
from experiments.common import duration, experiment
from experiments.comparison import success
from experiments.references import OPTIMA, gap

PROBLEMS = [
    *["ibeam", "four_variable", "spring", "three_bar_truss", "cantilever", "welded_beam"],
    *["pressure_vessel", "gear_train", "concrete_beam", "speed_reducer"],
    *["truss10", "truss18", "truss25", "truss72", "truss200", "rastrigin", "ackley"],
]


@experiment("optima")
def main(config, size, report):
    rows = []
    for name in size.problems or PROBLEMS:
        results = [nnopt.solve(getattr(nnopt.catalog, name)(), seed=seed) for seed in range(size.seeds)]
        seconds = [result.seconds for result in results]
        rows.append(
            {
                "problem": name,
                "optimum": f"{OPTIMA[name]}",
                "within 1e-6": success([gap(result, OPTIMA[name]) for result in results], 1e-6),
                "median time": duration(np.median(seconds)),
                "longest": duration(max(seconds)),
            }
        )
    report.table("optima", rows)


if __name__ == "__main__":
    main()
