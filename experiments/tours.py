"""Annealing on TSPLIB and knapsack files in the folder `data=`, beside the simanneal package at equal time."""

import math
import random
import signal
from pathlib import Path

import numpy as np
from simanneal import Annealer

import nnopt
from experiments.common import experiment, timed
from experiments.references import INSTANCE_OPTIMA, gap
from nnopt import catalog


class Tour(Annealer):
    """Our moves in our proportions: reversal, shift of one to three cities, swap. It sees the same black box."""

    copy_strategy, updates = "slice", 0

    def __init__(self, distances):
        self.distances, interrupt = distances.tolist(), signal.getsignal(signal.SIGINT)
        super().__init__(random.sample(range(len(distances)), len(distances)))
        signal.signal(signal.SIGINT, interrupt)

    def move(self):
        tour, kind = self.state, random.random()
        one, two = random.sample(range(len(tour)), 2)
        first, end = min(one, two), max(one, two) + 1
        if kind > 0.5:
            tour[first:end] = tour[first:end][::-1]
        elif kind < 0.05:
            tour[one], tour[two] = tour[two], tour[one]
        else:
            carried = min(1 if kind < 0.25 else random.randint(1, 3), end - first - 1)
            cut = first + carried if one < two else end - carried
            tour[first:end] = tour[cut:end] + tour[first:cut]

    def energy(self):
        distances, tour = self.distances, self.state
        return sum([distances[a][b] for a, b in zip(tour, tour[1:] + tour[:1])])


def peer(distances, seconds, seed):
    """Temperatures come from the lengths of short edges, a better range than the package's own `auto` finds."""
    random.seed(seed)
    annealer = Tour(distances)
    edges = np.sort(distances + np.diag([math.inf] * len(distances)))
    step = np.mean(edges[:, min(5, len(edges) - 2)] - edges[:, 0])
    annealer.Tmax, annealer.Tmin, annealer.steps = step, step / 25, 5000
    annealer.steps = int(5000 * seconds / timed(annealer.anneal)[1])
    return annealer.anneal()[1]


@experiment("tours")
def main(config, size, report):
    files = (
        [path for path in sorted(Path(config.data).rglob("*")) if path.stem in INSTANCE_OPTIMA] if config.data else []
    )
    cases = [
        (p.stem, (catalog.tsp if p.suffix == ".tsp" else catalog.knapsack)(p), INSTANCE_OPTIMA[p.stem]) for p in files
    ]
    rows = []
    for name, problem, optimum in cases or [("six cities", catalog.tsp(), 47)]:
        seeds = range(size.seeds)
        # Some files list their cities in a good order, so both sides start from a random tour.
        starts = [
            {"tour": np.random.default_rng(seed).permutation(kind.size)}
            if (kind := problem.variables.get("tour"))
            else None
            for seed in seeds
        ]
        results = [
            nnopt.solve(problem, nnopt.Annealing(), start=starts[seed], refine=False, seconds=size.seconds, seed=seed)
            for seed in seeds
        ]
        gaps = 100 * np.abs([gap(result, optimum) for result in results])
        rows.append({"instance": name, "median gap, %": np.median(gaps), "mean gap, %": gaps.mean()})
        if "tour" in problem.variables:
            lengths = [peer(problem.model.distances.numpy(), size.seconds, seed) for seed in seeds]
            rows[-1]["simanneal's mean gap, %"] = 100 * (np.mean(lengths) / optimum - 1)
    tours = [row for row in rows if len(row) == 4]
    rows.append({"instance": "all tours"} | {key: np.mean([row[key] for row in tours]) for key in list(tours[0])[2:]})
    report.table("annealing", rows)


if __name__ == "__main__":
    main()
