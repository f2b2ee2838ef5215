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

EQUALITY_TOLERANCE = 1e-4


def _elementwise(name):
    return lambda value: getattr(torch if torch.is_tensor(value) else np, name)(value)


# What pymoo's formulas use of NumPy.
TORCH_AS_NUMPY = SimpleNamespace(
    **{name: _elementwise(name) for name in ("absolute", "cos", "exp", "log", "sin", "sqrt")},
    **{
        name: getattr(torch, name)
        for name in ("column_stack", "inf", "logical_and", "minimum", "prod", "sum")
    },
    array=lambda values: torch.tensor(values, dtype=torch.float64),
    zeros=lambda size: torch.zeros(size, dtype=torch.float64),
    full=lambda size, value: torch.full((size,), value, dtype=torch.float64),
)


def g_problem(number):
    """Our problem, and pymoo's."""
    original = get_problem(f"g{number}")

    def model(x):
        outputs = {}
        with mock.patch.object(g, "anp", TORCH_AS_NUMPY):
            original._evaluate(x, outputs)
        return {
            name: torch.stack(value, -1) if isinstance(value, list) else value
            for name, value in outputs.items()
        }

    limits = ({"G": (None, 0)} if original.n_ieq_constr else {}) | (
        {"H": (0, 0)} if original.n_eq_constr else {}
    )
    tolerance = {"H": EQUALITY_TOLERANCE} if original.n_eq_constr else 1e-8
    variables = {"x": nnopt.Real(original.xl, original.xu)}
    return nnopt.Problem(
        model, variables=variables, minimize="F", limits=limits, tolerance=tolerance
    ), original
