"""Whether verdicts are true, on generated problems: steep outputs, poles, limits of 0, equalities, boxes to 1e20."""

from collections import Counter, defaultdict

import numpy as np

import nnopt
from experiments.common import experiment
from experiments.generated import better_nearby, from_seed, meets_limits, verdicts_by_box

WAYS = {
    "default": lambda case, seed: nnopt.solve(case.problem(), seed=seed, budget=5000),
    "Local()": lambda case, seed: nnopt.solve(case.problem(), nnopt.Local(), seed=seed, budget=500),
    "Policy": lambda case, seed: nnopt.solve(case.problem(), nnopt.Policy(steps=30), seed=seed, budget=3000),
    "Annealing": lambda case, seed: nnopt.solve(case.problem(), nnopt.Annealing(steps=30), seed=seed, budget=3000),
    "Cuckoo": lambda case, seed: nnopt.solve(case.problem(), nnopt.Cuckoo(iterations=20), seed=seed, budget=3000),
    "simulator": lambda case, seed: nnopt.solve(case.black_box(), nnopt.Local(), seed=seed, budget=300),
}
FAULTS = ("falsely feasible", "verdict changes with the box", "CONVERGED, but can descend", "raises")


def examine(case, result):
    """What an answer claims, and which of the FAULTS it has."""
    x, converged = result.x["x"].numpy(), result.status is nnopt.Status.CONVERGED
    # The answer and the witness, and neighbors of theirs on either side of the tolerance.
    nudges = 1 + np.outer([0, 1e-15, -1e-13, 1e-11, -1e-9, 1e-8, -1e-7], [-1, 1])
    designs = np.vstack([np.outer(nudges, design) for design in (x, case.witness)]).clip(-1e20, 1e20)
    verdicts = verdicts_by_box(case, designs) if case.limits else np.zeros((1, 0), bool)
    accepted = [*designs[: verdicts.shape[1]][verdicts.any(0)], *[x] * bool(result.feasible)]
    faults = (
        not all(meets_limits(case, design) for design in accepted),
        bool((verdicts != verdicts[0]).any()),
        converged and better_nearby(case, x) is not None,
        False,
    )
    return {"problems": 1, "feasible": bool(result.feasible), "CONVERGED": converged} | dict(zip(FAULTS, faults))


@experiment("verdicts")
def main(config, size, report):
    counts = defaultdict(Counter)
    for seed in range(config.first_seed, config.first_seed + size.problems):
        case, way = from_seed(seed), list(WAYS)[seed % len(WAYS)]
        try:
            found = examine(case, WAYS[way](case, seed))
        except Exception as error:
            print(f"Seed {seed}, {way}: {error!r}", flush=True)
            found = {"problems": 1, "raises": True}
        for row in (way, "all"):
            counts[row].update({name: int(value) for name, value in found.items()})
        for fault in filter(found.get, FAULTS):
            print(f"Seed {seed}, {way}: {fault}", flush=True)
    report.table("verdicts", [{"solver": way} | counts[way] for way in [*WAYS, "all"] if way in counts])


if __name__ == "__main__":
    main()
