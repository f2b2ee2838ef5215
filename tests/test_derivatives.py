"""Compiled and autograd derivatives against PyTorch's own, one design at a time."""

import functools

import pytest
import torch

import nnopt
from tests.helpers import opened

FORMULAS = {
    "arithmetic": lambda x, y: (2 - x) * y / (1 + x) - 3 / y + (-x) ** 3 + x**-2 + y**1.7 + 2**x + 0 * x,
    "functions": lambda x, y: (
        x.exp() * y.log() + (x * y).sin() + x.cos() * y.tan() + (x / y).atan() + x.sqrt() * y.log10()
    ),
    "hyperbolic": lambda x, y: (x * y).tanh() + x.sinh() * y.cosh() + (x - y).sigmoid() + x.square() * y.reciprocal(),
    "branches": lambda x, y: (
        torch.where(x < y, x * y, x**2)
        + torch.maximum(x, y) ** 2
        + torch.minimum(x, y) * (x - y).abs()
        + (x - 0.6).relu() ** 3
    ),
    "where_as_a_method": lambda x, y: (x * y).where(x > y, y**2),
    "constant": lambda x, y: (x - x) * y + 1,
}


def expansions(formula, limits):
    def functions(v):
        x, y = v[:, 0], v[..., 1]
        return {"f": formula(x, y), "g": torch.stack([formula(y, x) * (k + x) for k in range(limits)], -1)}

    problem = nnopt.Problem(
        functions, variables={"v": nnopt.Real(0.2, 1, size=2)}, minimize="f", limits={"g": (None, 1)}
    )
    generator = torch.Generator().manual_seed(1)
    x, weights = (0.2 + 0.8 * torch.rand(rows, 5, generator=generator, dtype=torch.float64) for rows in (2, 1 + limits))
    with opened(problem, x) as search:
        _, jacobian, hessian = search.expand(x, None, weights)

    def stacked(v):
        return torch.cat([value.flatten() for value in functions(v[None]).values()])

    for column in range(5):
        torch.testing.assert_close(jacobian[..., column], torch.func.jacrev(stacked)(x[:, column]))
        expected = torch.func.jacrev(torch.func.jacrev(stacked))(x[:, column])
        torch.testing.assert_close(hessian[..., column], (weights[:, column, None, None] * expected).sum(0))
    return not search.model.needs_autograd


@pytest.mark.parametrize("name", FORMULAS)
def test_formulas_are_compiled_and_exact(name):
    assert expansions(FORMULAS[name], 1)


@pytest.mark.parametrize("limits", [1, 3], ids=["reverse", "forward"])
@pytest.mark.parametrize(
    "formula",
    [
        lambda x, y: torch.erf(x * y),
        lambda x, y: (x * y).mul_(x),
        lambda x, y: x * y if (x > 0).all() else x,
        lambda x, y: x.add(y, alpha=2) ** 2,
        lambda x, y: torch.nn.functional.relu(x - 0.6, inplace=True) * y,
        lambda x, y: (x > 0.5) * y**2 - (y > 0.5) * x,
        lambda x, y: x**y,
    ],
    ids=["unknown_function", "in_place", "python_branch", "keyword", "inplace_flag", "masks", "power"],
)
def test_anything_else_goes_to_autograd(formula, limits):
    assert not expansions(formula, limits)


def test_a_formula_deeper_than_the_stack():
    problem = nnopt.Problem(
        lambda y: functools.reduce(lambda u, _: u * y + 1, range(190), y), variables={"y": (0.1, 0.9)}
    )
    assert float(nnopt.solve(problem, nnopt.Local()).objective) == pytest.approx(1 / 0.9)
