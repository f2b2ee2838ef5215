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
from nnopt.solvers.annealing.guides import FADING, PARTNERS
from nnopt.solvers.annealing.permutations import REVERSAL, RICH

# About the mix that our chains settle on for tours.
KINDS, GUIDED = [*RICH, *[REVERSAL] * 7], 0.9


class Tour(Annealer):
    """Our moves, with targets among remembered partners as ours are. It sees the same black box."""

    copy_strategy, updates = "slice", 0

    def __init__(self, distances):
        self.distances, interrupt, cities = distances.tolist(), signal.getsignal(signal.SIGINT), range(len(distances))
        super().__init__(random.sample(cities, len(cities)))
        signal.signal(signal.SIGINT, interrupt)
        self.counts, self.moves = np.zeros(distances.shape), 0

    def learn(self):
        tour, size = np.array(self.state), len(self.state)
        self.counts *= FADING
        for side in (1, -1):
            self.counts[tour, np.roll(tour, side)] += 1
        order = self.counts + np.random.default_rng(self.moves).random((size, size)) * 1e-9 - np.eye(size)
        self.partners = np.argpartition(-order, min(PARTNERS, size - 2))[:, : min(PARTNERS, size - 1)].tolist()

    def move(self):
        tour, size = self.state, len(self.state)
        if self.moves % (4 * size) == 0:
            self.learn()
        self.moves += 1
        one = target = int(random.random() * size)
        while abs(target - one) < 2:
            guided = random.random() < GUIDED
            target = tour.index(random.choice(self.partners[tour[one]])) if guided else int(random.random() * size)
        if target < one:
            tour.reverse()
            one, target = size - 1 - one, size - 1 - target
        behind, ahead, beyond, swap = random.choice(KINDS)
        first, second, fourth = max(0, one - behind), min(one + 1 + ahead, target), target + beyond
        third, segment = max(second, fourth - swap), tour[first:second]
        if behind if beyond else ahead:
            segment.reverse()
        tour[first:fourth] = tour[third:fourth] + tour[second:third] + segment

    def energy(self):
        distances, tour = self.distances, self.state
        return sum([distances[a][b] for a, b in zip(tour, tour[1:] + tour[:1])])


def peer(distances, seconds, seed):
    """Temperatures come from the lengths of short edges, a better range than the package's own `auto` finds."""
    random.seed(seed)
    annealer = Tour(distances)
    edges = np.sort(distances + np.diag([math.inf] * len(distances)))
    step = np.mean(edges[:, min(5, len(edges) - 2)] - edges[:, 0])
    annealer.Tmax, annealer.Tmin, annealer.steps = step, step / 12, 20_000
    annealer.steps = int(20_000 * seconds / timed(annealer.anneal)[1])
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
