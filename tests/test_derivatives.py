"""A compiled copy's values and sparse derivatives against PyTorch's own, and what keeps a model from having one."""

import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import nnopt
from nnopt import Problem, Real
from nnopt.native.tape import Function
from tests.helpers import opened

SIZE = 4
MATRIX = torch.tensor([[1.0, 0, 2, 0], [0, -1, 0, 0], [3, 0, 0, 1], [0, 0.5, 0, 0]], dtype=torch.float64)
PLACES = torch.tensor([2, 0, 2, 3])
LAYER = torch.nn.Linear(SIZE, SIZE)
LAYER.load_state_dict({"weight": MATRIX, "bias": MATRIX[0]})


def written(x, y):
    table = torch.zeros(len(x), 2, SIZE)
    table[:, 0, 1:] = x[:, :-1] * y[:, 1:]
    table[:, 1] += y.sin()
    table[:, :, 2].mul_(3)
    return table.sum(1)


def partly_written(x, y):
    table = MATRIX[2].repeat(len(x), 1)
    table[:, 1] = x[:, 0] * y[:, 1]
    return table * x


def masked(x, y):
    z = x * y
    z[x > y] = 0.3
    return z


def looped(x, y):
    state, states = x[:, 0], []
    for step in y.unbind(1):
        states.append(state := state + 0.3 * (state * step).sin())
    return torch.stack(states, -1)


def positive(x):
    return 0.3 + x.square()


def within_one(x):
    return 0.9 * x.sin()


# Each maps two batches (N, SIZE) of any moderate numbers to another.
OPERATIONS = {
    "arithmetic": lambda x, y: (2 - x) * y / positive(x) - 3 / positive(y) + (-x) ** 3 + 0 * x,
    "powers": lambda x, y: positive(x) ** -2 + positive(y) ** 1.7 + 2**x + positive(x) ** y.sin() + positive(y).rsqrt(),
    "functions": lambda x, y: x.exp() * positive(y).log() + (x * y).sin() + x.cos() * within_one(y).tan() + x.atan(),
    "logarithms": lambda x, y: (
        positive(x).sqrt() * positive(y).log10() + positive(x).log2() * y.expm1() + x.square().log1p()
    ),
    "hyperbolic": lambda x, y: (
        (x * y).tanh() + x.sinh() * y.cosh() + (x - y).sigmoid() + x.asinh() * (1 + positive(y)).acosh()
    ),
    "inverses": lambda x, y: within_one(x).asin() * within_one(y).acos() + within_one(x).atanh() + x.atan2(positive(y)),
    "errors": lambda x, y: (x * y).erf() + x.erfc() * x.hypot(positive(y)) + x.logaddexp(y) + x.xlogy(positive(y)),
    "activations": lambda x, y: sum(
        f(x * y - 0.3)
        for f in (functional.softplus, functional.gelu, functional.silu, functional.elu, functional.leaky_relu)
    ),
    "fused": lambda x, y: x.add(y, alpha=2).addcmul(x, y, value=0.5).addcdiv(x, positive(y)).lerp(y, 0.3).mul_(2),
    "branches": lambda x, y: (
        torch.where(x < y, x * y, x**2) + x.maximum(y + 0.1) ** 2 + x.minimum(y - 0.1) * (x - 0.51).abs()
    ),
    "clamps": lambda x, y: (x - 0.6).relu() ** 3 + (x * y).clamp(0.21, 0.52) * y + y.clamp(min=0.43) ** 2,
    "masks": lambda x, y: (
        ((x > 0.5) & ~(y > 0.7)) * y**2 - ((y <= 0.4) | (x >= 0.8)) * x + (x * y).masked_fill(x < 0.4, 2)
    ),
    "steps": lambda x, y: (
        (3.1 * x).floor() * y**2 + (2.3 * y).round() * x + (x * y + 0.013) % 0.37 + (x - 0.5).sign() * y
    ),
    "indexing": lambda x, y: (
        x[:, PLACES] * y.flip(1) + x.roll(1, 1) * y[..., [1, 1, 0, 3]] + x.gather(1, PLACES.expand_as(x))
    ),
    "joining": lambda x, y: torch.cat([x[:, 1:], y[:, :1] ** 2], 1) * functional.pad(y.diff(), (1, 0), value=2.0),
    "index_add": lambda x, y: x.index_add(1, PLACES, x * y, alpha=2) * torch.zeros_like(x).index_add_(1, PLACES, y),
    "scatter": lambda x, y: x.scatter_add(1, PLACES.expand_as(x), y**2).scatter_reduce(
        1, PLACES.expand_as(x), x * y + 0.1, "amax"
    ),
    "sums": lambda x, y: (
        x * y.sum(-1, keepdim=True) + y.mean(1)[:, None] * x.prod(1)[:, None] + (x * y).cumsum(1) + y.cumprod(1)
    ),
    "extremes": lambda x, y: (
        (x + MATRIX[0] / 7).amax(1, keepdim=True) * y + (y + MATRIX[2] / 9).min(1).values[:, None] ** 2
    ),
    "norms": lambda x, y: (
        positive(x).norm(dim=1, keepdim=True) * y.softmax(1) + (x + MATRIX[0]).std(1)[:, None] + y.logsumexp(1)[:, None]
    ),
    "products": lambda x, y: (x @ MATRIX) * (MATRIX @ y.T).T + (x @ MATRIX[0])[:, None] * y,
    "einsum": lambda x, y: (
        torch.einsum("ni,ij,nj->n", x, MATRIX, y)[:, None] + (x[:, :, None] @ y[:, None]).diagonal(0, 1, 2)
    ),
    "matrices": lambda x, y: (x.view(-1, 2, 2) @ y.view(-1, 2, 2).mT).triu().flatten(1) + torch.diag_embed(x).sum(1),
    "cross": lambda x, y: functional.pad(torch.linalg.cross(x[:, :3], y[:, 1:]), (0, 1)),
    "float32_module": lambda x, y: LAYER(x * y).tanh(),
    "more_activations": lambda x, y: functional.celu(y - 0.55, 2) + functional.logsigmoid(x) * y.sigmoid().logit(),
    "losses": lambda x, y: (
        functional.huber_loss(x, y, reduction="none", delta=0.21)
        * functional.smooth_l1_loss(y, x * x, reduction="none")
    ),
    "normalized": lambda x, y: (
        functional.layer_norm(x + MATRIX[0], [SIZE], MATRIX[2]) * functional.batch_norm(y, MATRIX[0], 1 + MATRIX[2])
    ),
    "float32_mask": lambda x, y: (x > 0.45).float() * y**2 + x / 49,
    "constant": lambda x, y: torch.ones_like(x) + (x - x) * y,
    **{function.__name__: function for function in (written, partly_written, masked, looped)},
}


def check_against_autograd(formula):
    def model(x, y):
        value = formula(x, y)
        return {"f": value[:, 0], "g": value[:, 1:]}

    # An equality is never restated.
    problem = Problem(model, variables=dict.fromkeys("xy", Real(0.2, 1, size=SIZE)), minimize="f", limits={"g": (1, 1)})
    random = np.random.default_rng(1)
    x, weights = torch.from_numpy(random.uniform(0.2, 1, (2 * SIZE, 5))), random.normal(size=(SIZE, 5))
    with opened(problem, x) as search:
        compiled = search.model.compiled(x, x[:0])
        assert compiled, search.model.route.obstacle
        _, first_order = search.linearize(x, None)
        found, jacobian, hessian = search.expand(x, None, torch.from_numpy(weights))
    structure = compiled.copy.pose(restating=False).structure
    evaluation = Function(structure.tape)(np.vstack([x, weights]))
    slopes, bends = np.split(evaluation[2 * SIZE - 1 :], [structure.jacobian.shape[1]])
    sparse_jacobian, sparse_hessian = np.zeros(jacobian.shape), np.zeros(hessian.shape)
    sparse_jacobian[*structure.jacobian] = slopes
    sparse_hessian[*structure.hessian] = sparse_hessian[*structure.hessian[::-1]] = bends
    pairs = [
        (evaluation[:SIZE], found.functions),
        (first_order, jacobian),
        (sparse_jacobian, jacobian),
        (sparse_hessian, hessian),
    ]
    for ours, autograds in pairs:
        np.testing.assert_allclose(ours, autograds, rtol=1e-8, atol=1e-10 * float(1 + autograds.abs().max()))


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_is_compiled_and_exact(name):
    check_against_autograd(OPERATIONS[name])


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(st.sampled_from(sorted(OPERATIONS)), st.integers(0, 9), st.integers(0, 9)), min_size=2, max_size=5
    )
)
def test_generated_programs_are_exact(program):
    def formula(x, y):
        values = [x, y]
        for number, (name, first, second) in enumerate(program):
            value = OPERATIONS[name](values[first % len(values)], values[second % len(values)])
            # Offsets keep elements from tying, where a derivative is a matter of choice.
            values.append((0.3 * value + torch.linspace(0.1, 0.9, SIZE).double() * math.sqrt(2 + number)).sin())
        return sum(values[2:])

    check_against_autograd(formula)


def test_autograd_is_exact_with_more_limits_than_variables():
    def functions(v):
        return torch.lgamma(v[:, :1] * v[:, 1:] + torch.arange(4))

    problem = Problem(
        lambda v: {"f": functions(v)[:, 0], "g": functions(v)[:, 1:]},
        variables={"v": Real(0.2, 1, size=2)},
        minimize="f",
        limits={"g": (None, 1)},
    )
    x, weights = torch.tensor([[0.3], [0.8]]).double(), torch.tensor([[1.0], [2], [-1], [3]]).double()
    with opened(problem, x) as search:
        _, jacobian, hessian = search.expand(x, None, weights)
    slopes = torch.func.jacrev(lambda v: functions(v[None])[0])
    torch.testing.assert_close(jacobian[..., 0], slopes(x[:, 0]))
    torch.testing.assert_close(hessian[..., 0], (weights[..., None] * torch.func.jacrev(slopes)(x[:, 0])).sum(0))


def test_linearity_and_sparsity_are_found():
    problem, x = nnopt.catalog.reactor(steps=50), torch.zeros(150, 1).double()
    with opened(Problem(lambda x: x.diff().square().sum(1) + x[:, 0], variables={"x": Real(-1, 1, 150)}), x) as search:
        structure = search.model.compiled(x, x[:0]).posed.structure
    assert structure.hessian.shape[1] == 299 and structure.ordinary.program.elimination.entries == 299
    assert nnopt.solve(problem, nnopt.Local()).path == "compiled"


@pytest.mark.parametrize(
    ("formula", "obstacle"),
    [
        (lambda x: x.lgamma() * 0 + x, "lgamma"),
        (lambda x: torch.linalg.solve(torch.eye(1) + 0 * x[:, None, None], x[:, None])[:, 0], "linalg_solve"),
        (lambda x: x if (x > 0).all() else -x, "bool"),
        (lambda x: x.float().double(), "float32"),
        (lambda x: x - x.detach() + x.detach(), "detach"),
        (lambda x: x + 0 * torch.ones(3)[x.long()], "index"),
    ],
)
def test_anything_else_goes_to_autograd_and_is_named(formula, obstacle):
    result = nnopt.solve(Problem(lambda x: (formula(x) - 1.5) ** 2, variables={"x": (0.5, 2)}), nnopt.Local())
    assert float(result.x["x"]) == pytest.approx(1.5, abs=1e-6)
    assert result.path == "autograd" and obstacle in result.obstacle and result.obstacle in str(result)


def test_what_no_output_needs_is_no_obstacle():
    seen = []
    result = nnopt.solve(Problem(lambda x: seen.append(x.detach().lgamma()) or (x - 1) ** 2, variables={"x": (0.5, 2)}))
    assert (result.path, result.obstacle) == ("compiled", None)


def test_a_large_network_goes_to_autograd():
    weights = torch.from_numpy(np.random.default_rng(0).normal(size=(400, 400))) / 20
    problem = Problem(lambda x: ((x @ weights[:2]).tanh() @ weights).square().sum(1), variables={"x": Real(-1, 2, 2)})
    result = nnopt.solve(problem, nnopt.Local())
    assert (result.path, result.obstacle) == ("autograd", "too many operations") and result.objective < 1e-12


def test_a_formula_deeper_than_the_stack():
    problem = Problem(lambda y: functools.reduce(lambda u, _: u * y + 1, range(1500), y), variables={"y": (0.1, 0.9)})
    assert float(nnopt.solve(problem, nnopt.Local()).objective) == pytest.approx(1 / 0.9)


@pytest.mark.parametrize("slow", [False, True], ids=["compiled", "autograd"])
@pytest.mark.parametrize(
    ("formula", "slope"),
    [
        (lambda x: torch.where(x > 1, (x - 1).sqrt(), 0) + x**2, 1.0),
        (lambda x: (x - 1).relu().sqrt() + x**2, 1.0),
        (lambda x: torch.where(x < 1, x**2, (x - 1).log() * x), 1.0),
        (lambda x: (x - 0.5) ** 2 * (0 * x) / (x - 0.5 + 1e-300) + x**2, 1.0),
    ],
)
def test_a_branch_that_is_not_taken_has_no_say(formula, slope, slow):
    problem = Problem(lambda x: formula(x) + (0 * x.lgamma() if slow else 0), variables={"x": (0.1, 2)})
    with opened(problem, x := torch.full((1, 1), 0.5).double()) as search:
        assert float(search.linearize(x, None)[1]) == pytest.approx(slope)
        assert search.model.route.path == ("autograd" if slow else "compiled")


def test_a_dense_hessian_of_many_variables_goes_to_autograd_from_the_first_call():
    problem = Problem(lambda x: (x.sum(1) - 3) ** 2 + x.square().sum(1), variables={"x": Real(-1, 1, size=2000)})
    with opened(problem, torch.zeros(2000, 1).double()) as search:
        assert search.model.needs_autograd and search.model.route.obstacle == "too many operations"
