"""Reference optima, for tests and tables only. No solver reads them."""

import numpy as np

OPTIMA = {
    "ibeam": 0.013074118905,
    "four_variable": 0.0,
    "spring": 0.0126652328,
    "three_bar_truss": 263.8958434,
    "cantilever": 1.33995636,
    "welded_beam": 1.7248523086,
    "pressure_vessel": 6059.714335,
    "gear_train": 2.700857e-12,
    "concrete_beam": 359.208,
    "speed_reducer": 2994.4710661,
    "truss10": 5060.8537,
    "truss18": 4505.9204,
    "truss25": 545.1627,
    "truss72": 379.6148,
    "truss200": 25446.6575,
    "reactor": 1536.487,
    "exp_quadratic": 0.2823023,
    "damped_sine": -185.1242146,
    "knapsack": 3.0,
    "tsp": 47.0,
    **dict.fromkeys(["sphere", "rosenbrock", "rastrigin", "ackley", "griewank"], 0.0),
    **dict.fromkeys(["turned_valley", "turned_rastrigin", "turned_ackley"], 0.0),
}

# The usual catalog for `truss10`, and the lightest truss known from it.
TEN_BAR_AREAS = [
    *[1.62, 1.80, 1.99, 2.13, 2.38, 2.62, 2.63, 2.88, 2.93, 3.09, 3.13, 3.38, 3.47, 3.55, 3.63, 3.84, 3.87, 3.88],
    *[4.18, 4.22, 4.49, 4.59, 4.80, 4.97, 5.12, 5.74, 7.22, 7.97, 11.5, 13.5, 13.9, 14.2, 15.5, 16.0, 16.9, 18.8],
    *[19.9, 22.0, 22.9, 26.5, 30.0, 33.5],
]
TEN_BAR_BEST = 5490.738

# Of PGLib-OPF v23.07, to five digits, by the number of buses.
GRID_OPTIMA = {5: 17552, 14: 2178.1, 30: 8208.5, 57: 37589, 118: 97214, 300: 565220}

# From Reinelt's TSPLIB and Pisinger's knapsack instances, by file name.
INSTANCE_OPTIMA = {
    "burma14": 3323,
    "gr17": 2085,
    "bays29": 2020,
    "att48": 10628,
    "eil51": 426,
    "berlin52": 7542,
    "kroA100": 21282,
    "si175": 21407,
    "a280": 2579,
    "knapPI_1_100_1000_1": 9147,
    "knapPI_2_200_1000_1": 1634,
    "knapPI_3_500_1000_1": 7117,
}


@np.errstate(invalid="ignore")
def meets_limits(result):
    """From the answer's outputs and the problem's limits alone. A limit of 0 gets the most slack that it ever may."""
    problem = result.problem
    named = {name: value.cpu().numpy() for name, value in (result.x | result.parameters | result.outputs).items()}
    met = np.isfinite(result.objective.cpu().numpy())
    for name, ends in problem.limits.items():
        # The instance axis goes last, and any vector's axis first.
        value, low, high = (
            named[end].T
            if isinstance(end, str)
            else np.reshape(np.transpose(end), (*np.shape(end)[::-1], *[1] * met.ndim))
            for end in (name, *(open_end if end is None else end for end, open_end in zip(ends, (-np.inf, np.inf))))
        )
        for excess, end in ((np.where(value < low, low, value) - value, low), (value - np.minimum(value, high), high)):
            size = np.where(end == 0, np.where(low == high, 100, 1), np.abs(end))
            broken = excess > problem.absolute.get(name, problem.relative * size)
            met = met & ~(broken | np.isnan(value)).reshape(-1, *met.shape).any(0)
    return met


def gap(result, optimum, floor=None):
    """(f − f*) / |f*|, or over max(floor, |f*|); inf where infeasible. At f* = 0 the floor is 1.

    A gap below 0 beats the optimum, which is no success: compare its magnitude.
    """
    feasible, optimum = result.feasible.cpu().numpy(), np.asarray(optimum, dtype=float)
    assert meets_limits(result)[feasible].all(), "an answer that breaks a limit was called feasible"
    scale = np.where(optimum == 0, 1, np.abs(optimum)) if floor is None else np.maximum(floor, np.abs(optimum))
    return np.where(feasible, result.problem.sign * (result.objective.cpu().numpy() - optimum) / scale, np.inf)


def sample(problem, count, seed=1):
    """Parameter sets drawn uniformly from the problem's ranges."""
    random = np.random.default_rng(seed)
    return {
        name: random.uniform(kind.low, kind.high, (count, len(kind.low))).reshape(count, *kind.shape)
        for name, kind in problem.parameters.items()
    }


def quadratic_optimum(a1, a2, a3, a4, a5):
    """`tvp_quadratic` in closed form: the best of the corners and the edges' and interior's stationary points."""
    ends = [np.full_like(a1, -5), np.full_like(a1, 5)]
    determinant = 4 * a1 * a2 - a3**2
    points = [(x1, x2) for x1 in ends for x2 in ends]
    points += [(end, -(a3 * end + a5) / (2 * a2)) for end in ends]
    points += [(-(a3 * end + a4) / (2 * a1), end) for end in ends]
    points.append(((a3 * a5 - 2 * a2 * a4) / determinant, (a3 * a4 - 2 * a1 * a5) / determinant))
    x1, x2 = np.clip(np.array(points), -5, 5).transpose(1, 0, 2)
    return (a1 * x1**2 + a2 * x2**2 + a3 * x1 * x2 + a4 * x1 + a5 * x2 + 5).min(0)


def wave_optimum(a1, a2, a3, a4, a5):
    """`tvp_wave` by exhaustion: a grid over the range, then finer ones around its best point."""

    def wave(x):
        return a1 * np.exp(-a2 * x) + a3 * np.exp(-a4 * x) * np.sin(a5 * x)

    x = np.linspace(0, 20, 2001)[:, None] + 0 * a1
    for reach in (1e-2, 2e-4, 4e-6):
        x = np.clip(
            np.take_along_axis(x, wave(x).argmin(0)[None], 0) + np.linspace(-reach, reach, 101)[:, None],
            0,
            20,
        )
    return wave(x).min(0)


def as_table(parameters):
    """A dict of parameter batches as one array (N, P)."""
    return np.column_stack([values.reshape(len(values), -1) for values in parameters.values()])
