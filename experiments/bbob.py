"""The policy, its baselines and their peers on COCO's 24 bbob functions, as black boxes with a large budget."""

import numpy as np

import nnopt
from experiments import coco, peers
from experiments.common import duration, experiment, timed
from experiments.comparison import CONTESTANTS

GROUPS = {
    "separable": range(1, 6),
    "mildly conditioned": range(6, 10),
    "ill-conditioned": range(10, 15),
    "rugged, with a trend": range(15, 20),
    "rugged, without": range(20, 25),
    "all": range(1, 25),
}
METHODS = ["policy", "policy, no network", "cuckoo search", "annealing"]


def family(boxes):
    """One problem whose parameter picks the function, so that all runs are one batch."""

    def function(x, box):
        return np.array([boxes[which].problem(row) for row, which in zip(x, box.astype(int).tolist())])

    variables = {"x": nnopt.Real(-5, 5, boxes[0].size)}
    parameters = {"box": nnopt.Integer(0, max(1, len(boxes) - 1))}
    return nnopt.Problem(nnopt.Simulator(function, vectorized=True), variables=variables, parameters=parameters)


def ours(solver, boxes, budget):
    rows = list(range(len(boxes)))
    result = nnopt.solve(family(boxes), solver, parameters={"box": rows}, seed=rows, budget=budget, refine=False)
    return result.objective.numpy() - [box.optimum for box in boxes]


def theirs(run, boxes, budget, **settings):
    return np.array([run(coco.Counted(box), seed, budget, **settings).best for seed, box in enumerate(boxes)])


def shares(errors):
    return (errors[:, None] <= coco.TARGETS).mean(1)


@experiment("bbob")
def main(config, size, report):
    def suite(instances):
        cases = [(function, instance) for instance in instances for function in size.functions or GROUPS["all"]]
        return [coco.Box("bbob", function, size.dimension, instance, "exact") for function, instance in cases]

    def tuning_score(settings):
        return shares(theirs(peers.evolve, suite([1]), size.budget, **settings)).mean()

    boxes, settings = suite(range(size.first, size.first + size.seeds)), max(peers.EVOLUTION_SETTINGS, key=tuning_score)
    fewer = boxes[: len(boxes) * size.slow_seeds // size.seeds]
    works = {name: lambda name=name: ours(CONTESTANTS[name][0], boxes, size.budget) for name in METHODS}
    works["SciPy differential evolution"] = lambda: theirs(peers.evolve, boxes, size.budget, **settings)
    works["CMA-ES with restarts"] = lambda: theirs(peers.restarted_cma, fewer, size.budget)
    rows = []
    for name, work in works.items():
        errors, seconds = timed(work)
        functions, reached = np.array([box.problem.id_function for box in boxes[: len(errors)]]), shares(errors)
        groups = {group: reached[np.isin(functions, members)] for group, members in GROUPS.items()}
        cells = {group: f"{part.mean():.1%}" for group, part in groups.items() if len(part)}
        rows.append({"method": name, **cells, "runs": len(errors), "time for each": duration(seconds / len(errors))})
    report.table("targets", rows)


if __name__ == "__main__":
    main()
