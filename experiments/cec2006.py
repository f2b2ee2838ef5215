"""The 24 constrained problems of CEC 2006 (Liang et al.), solved with default settings.

The formulas are pymoo's own, run on tensors. Every answer is checked again by pymoo on NumPy arrays.
"""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from pymoo.problems import get_problem
from pymoo.problems.single import g

import nnopt
from experiments.common import duration, experiment
from experiments.comparison import success

EQUALITY_TOLERANCE = 1e-4
# Where pymoo's value is not the best known: G18's optimum is −√3/2, and G22 has a better design than its own.
BEST_KNOWN = {18: -(3**0.5) / 2, 22: 236.370313}


def _elementwise(name):
    return lambda value: getattr(torch if torch.is_tensor(value) else np, name)(value)


# What pymoo's formulas use of NumPy.
TORCH_AS_NUMPY = SimpleNamespace(
    **{name: _elementwise(name) for name in ("absolute", "cos", "exp", "log", "sin", "sqrt")},
    **{name: getattr(torch, name) for name in ("column_stack", "inf", "logical_and", "minimum", "prod", "sum")},
    array=lambda values: torch.tensor(values, dtype=torch.float64),
    zeros=lambda size: torch.zeros(size, dtype=torch.float64),
    full=lambda size, value: torch.full((size,), value, dtype=torch.float64),
)


def best_known(number):
    return BEST_KNOWN.get(number) or get_problem(f"g{number}").pareto_front().min()


def g_problem(number):
    """Our problem, and pymoo's."""
    original = get_problem(f"g{number}")

    def model(x):
        outputs = {}
        with mock.patch.object(g, "anp", TORCH_AS_NUMPY):
            original._evaluate(x, outputs)
        return {name: torch.stack(value, -1) if isinstance(value, list) else value for name, value in outputs.items()}

    limits = ({"G": (None, 0)} if original.n_ieq_constr else {}) | ({"H": (0, 0)} if original.n_eq_constr else {})
    tolerance = {"H": EQUALITY_TOLERANCE} if original.n_eq_constr else 1e-8
    variables = {"x": nnopt.Real(original.xl, original.xu)}
    return nnopt.Problem(model, variables=variables, minimize="F", limits=limits, tolerance=tolerance), original


@experiment("cec2006")
def main(config, size, report):
    rows = []
    for number in size.problems or range(1, 25):
        problem, original = g_problem(number)
        results, best = [nnopt.solve(problem, seed=seed) for seed in range(size.seeds)], best_known(number)
        checked = original.evaluate(
            np.array([result.x["x"] for result in results]),
            return_values_of=["F", "G", "H"],
            return_as_dictionary=True,
        )
        feasible = (checked["G"] <= 1e-8).all(1) & (np.abs(checked["H"]) <= EQUALITY_TOLERANCE).all(1)
        gaps = np.where(feasible, (checked["F"][:, 0] - best) / abs(best), np.inf)
        rows.append(
            {
                "problem": f"G{number:02}",
                "best known": f"{best:.9g}",
                "median gap": np.median(gaps),
                "within 1e-4": success(gaps),
                "wrongly called feasible": sum(
                    bool(result.feasible) and not truth for result, truth in zip(results, feasible)
                ),
                "median time": duration(np.median([result.seconds for result in results])),
            }
        )
    report.table("cec2006", rows)


if __name__ == "__main__":
    main()
