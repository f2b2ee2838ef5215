"""Inputs that break other optimizers, with the right answers, under default settings."""

import math

import pytest
import torch
from torch.overrides import TorchFunctionMode

import nnopt
from experiments.references import gap
from nnopt import Problem, Real, Status, catalog, solve
from tests.helpers import Spy

any_solver = pytest.mark.parametrize(
    "solver", [None, nnopt.Policy(steps=100), nnopt.Annealing(), nnopt.Cuckoo(iterations=100)], ids=repr
)


def design(result):
    return torch.cat([value.flatten() for value in result.x.values()]).tolist()


def square(reach):
    return {"x": (-reach, reach), "y": (-reach, reach)}


@any_solver
def test_no_feasible_design(solver):
    def model(x, y):
        return {"f": (1 - x) ** 2 + 100 * (y - x**2) ** 2, "sum": x + y}

    result = solve(
        Problem(model, variables={"x": (0, 2), "y": (0, 2)}, minimize="f", limits={"sum": (None, -1)}), solver
    )
    assert not result.feasible and design(result) == [0, 0] and result.violation == 1


def test_conflicting_limits_end_at_the_least_worst_violation_and_are_named():
    limits = {"a": (2, None), "b": (None, 1), "c": (None, 9)}
    result = solve(Problem(lambda x: dict.fromkeys("fabc", x), variables={"x": (0, 5)}, minimize="f", limits=limits))
    assert float(result.violation) == pytest.approx(1 / 3, rel=1e-6) and "meets a and b together" in str(result)


@any_solver
def test_undefined_regions(solver):
    result = solve(Problem(lambda x, y: (x.sqrt() - 1) ** 2 + y**2, variables=square(4)), solver)
    assert design(result) == pytest.approx([1, 0], abs=1e-6)


def test_local_from_an_undefined_start():
    result = solve(
        Problem(lambda x, y: (x.sqrt() - 1) ** 2 + y**2, variables=square(4)), nnopt.Local(), start={"x": -3}
    )
    assert design(result) == pytest.approx([1, 0], abs=1e-6)


@any_solver
def test_undefined_everywhere(solver):
    result = solve(Problem(lambda x: x * math.nan, variables={"x": (0, 1)}), solver)
    assert not result.feasible and result.status is Status.UNDEFINED and result.to_dict()["objective"] is None


def test_an_infinite_objective_never_wins():
    result = solve(Problem(lambda x: torch.where(x > 0.5, -math.inf, x), variables={"x": (0, 1)}))
    assert result.objective == 0


@any_solver
@pytest.mark.parametrize("linear", [(), ("sum",)])
def test_equalities(solver, linear):
    def model(x):
        return {"product": x.prod(-1), "sum": x.sum(-1)}

    problem = Problem(
        model, variables={"x": Real(0, 1, size=4)}, maximize="product", limits={"sum": (1, 1)}, linear=linear
    )
    result = solve(problem, solver)
    assert result.feasible and float(result.objective) == pytest.approx(1 / 256, rel=1e-7)


@pytest.mark.parametrize("linear", [(), ("a", "b")])
def test_redundant_limits(linear):
    def model(x):
        return {"f": x.square().sum(-1), "a": x.sum(-1), "b": x.sum(-1)}

    problem = Problem(
        model,
        variables={"x": Real(-1, 1, size=3)},
        minimize="f",
        limits={"a": (1, 1), "b": (1, 1)},
        linear=linear,
    )
    assert float(solve(problem).objective) == pytest.approx(1 / 3, rel=1e-8)


@any_solver
def test_optimum_on_the_bounds(solver):
    spy = Spy(Problem(lambda x, y: x + y, variables={"x": (0, 10), "y": (0, 10)}))
    assert design(solve(spy.problem, solver)) == [0, 0] and spy.seen("x").min() == spy.seen("y").min() == 0


def test_odd_units():
    w = torch.linspace(1, 2, 100, dtype=torch.float64)

    def bell(a, m, s):
        return a * torch.exp(-((w - m) ** 2) / (2 * s**2))

    def model(a, m, s):
        return (bell(a[:, None], m[:, None], s[:, None]) - bell(1.2e-8, 1.4, 0.11)).square().sum(-1)

    result = solve(Problem(model, variables={"a": (0, 1e-7), "m": (1, 2), "s": (0.01, 1)}))
    assert design(result) == pytest.approx([1.2e-8, 1.4, 0.11], rel=1e-6, abs=0)


@pytest.mark.parametrize("solver", [None, nnopt.Local()])
def test_nan_gradient_at_a_finite_value(solver):
    def model(x, y):
        return {"f": (x - 1) ** 2 + (y - 2) ** 2, "r": (x**2 + y**2).sqrt()}

    result = solve(
        Problem(model, variables=square(3), minimize="f", limits={"r": (None, 1)}),
        solver,
        start={"x": 0, "y": 0},
    )
    assert design(result) == pytest.approx([1 / 5**0.5, 2 / 5**0.5], abs=1e-6)


@pytest.mark.parametrize("solver", [None, nnopt.Local()])
def test_kinks(solver):
    result = solve(Problem(lambda x, y: (x - 1).abs() + torch.maximum(y, -2 * y), variables=square(3)), solver)
    assert design(result) == pytest.approx([1, 0], abs=1e-8)


def test_a_ridge_that_follows_no_axis():
    t = torch.linspace(-1, 1, 201, dtype=torch.float64)
    powers = torch.stack([t**k for k in range(4)])
    # The best cubic to t⁴ leaves a Chebyshev polynomial, of height 1/8.
    result = solve(Problem(lambda c: (c @ powers - t**4).abs().amax(-1), variables={"c": Real(-2, 2, size=4)}))
    assert float(result.objective) == pytest.approx(0.125, rel=1e-3)


def test_a_start_on_a_saddle_is_left():
    result = solve(Problem(lambda x, y: (x**2 - 1) ** 2 + y**2, variables=square(2)), nnopt.Local())
    assert result.objective < 1e-10


def test_not_bought_by_cheating():
    result = solve(catalog.pressure_vessel(continuous=True))
    assert result.violation == 0 and float(result.objective) == pytest.approx(5885.332774, abs=2e-6)


@pytest.mark.parametrize("solver", [None, nnopt.Policy()], ids=repr)
def test_tiny_scattered_feasible_set(solver):
    centers = torch.tensor([[1.0, 8], [7, 3], [2, 4]])

    def model(x, y):
        return {"f": x + y, "near": (torch.stack([x, y], -1)[:, None] - centers).square().sum(-1).amin(-1)}

    problem = Problem(model, variables={"x": (0, 10), "y": (0, 10)}, minimize="f", limits={"near": (None, 0.02**2)})
    assert solve(problem, solver, seed=range(5)).objective.tolist() == pytest.approx([6 - 0.02 * 2**0.5] * 5, rel=1e-7)


@any_solver
def test_mixed_batch(solver):
    problem = Problem(lambda x: x**2, variables={"x": (0, 1)}, parameters={"p": (-1, 2)}, limits={"x": ("p", None)})
    result = solve(problem, solver, parameters={"p": [-0.5, 0.5, 1.5, 1.0]})
    assert result.feasible.tolist() == [True, True, False, True]
    assert result.objective.tolist() == pytest.approx([0, 0.25, 1, 1], abs=1e-8)


def test_a_singular_matrix_spoils_only_its_own_instance():
    def model(x, k):
        return (torch.linalg.solve(k[:, None, None] * torch.eye(2), x) - 1).square().sum(-1)

    result = solve(
        Problem(model, variables={"x": Real(-5, 5, size=2)}, parameters={"k": (0, 3)}),
        parameters={"k": [2, 0, 3]},
    )
    assert result.status[1] is Status.UNDEFINED and result.x["x"][[0, 2], 0].tolist() == pytest.approx([2, 3])


@any_solver
def test_fixed_variables(solver):
    def model(x, y):
        return (x - y.sum(-1)) ** 2 + y[:, 1] ** 2

    assert design(solve(Problem(model, variables={"x": (3, 3), "y": Real([1, -5], [1, 5])}), solver)) == pytest.approx(
        [3, 1, 1]
    )
    assert solve(Problem(model, variables={"x": (3, 3), "y": Real(1, 1, size=2)}), solver).objective == 2


@any_solver
def test_constant_objective_and_an_output_that_ignores_the_variables(solver):
    def model(x, p):
        return {"f": torch.ones_like(x), "own": x**2, "other": 2 * p}

    problem = Problem(
        model,
        variables={"x": (0, 9)},
        parameters={"p": (0, 1)},
        minimize="f",
        limits={"own": (1, 1.1), "other": (None, 1)},
    )
    assert solve(problem, solver, parameters={"p": [0.2, 0.9]}).feasible.tolist() == [True, False]


@pytest.mark.parametrize(
    ("model", "bounds", "optimum"),
    [
        (lambda x: (x.log() - math.log(3e-7)) ** 2, (1e-9, 1e6), 3e-7),
        (lambda x: x + 4e-6 / x, (1e-12, 1e12), 2e-3),
        (lambda x: (x - 1.5) ** 2 + (x - 1.5) ** 4, (-1e9, 1e9), 1.5),
        (lambda x: 1e3 + (x - 0.25) ** 2, (0, 1), 0.25),
        (lambda x: (x - 1e9 - 0.25) ** 2, (1e9, 1e9 + 1), 1e9 + 0.25),
    ],
)
def test_bounds_of_many_magnitudes(model, bounds, optimum):
    assert float(solve(Problem(model, variables={"x": bounds})).x["x"]) == pytest.approx(optimum, rel=1e-5)


@pytest.mark.parametrize("cast", [lambda x: x, lambda x: x.float()], ids=["as_is", "cast_by_the_user"])
def test_a_float32_module_works_and_is_not_modified(cast):
    layer = torch.nn.Linear(2, 2)
    layer.load_state_dict({"weight": torch.tensor([[2.0, 1], [0, 1]]), "bias": torch.tensor([-1.0, 1])})
    result = solve(Problem(lambda x: layer(cast(x)).square().sum(-1), variables={"x": Real(-3, 3, size=2)}))
    assert design(result) == pytest.approx([1, -1], abs=1e-5)
    assert layer.weight.dtype == torch.float32 and layer.weight.grad is None


def test_a_model_without_second_derivatives():
    points = torch.tensor([[0.0, 0], [2, 0], [1, 3**0.5]], dtype=torch.float64)
    result = solve(Problem(lambda x: torch.cdist(x, points).sum(-1), variables={"x": Real(-1, 3, size=2)}))
    assert design(result) == pytest.approx([1, 3**-0.5], abs=1e-4)


def test_a_model_that_writes_to_its_arguments():
    def model(x, y):
        x -= 1
        return x**2 + y**2

    assert design(solve(Problem(model, variables=square(3)))) == pytest.approx([1, 0], abs=1e-6)


def test_a_changed_model_is_never_differentiated_as_it_was():
    center = {"x": 1.0}
    problem = Problem(lambda x: (x - center["x"]) ** 2, variables={"x": (-5, 5)})
    for center["x"] in (1.0, -2.0):
        assert float(solve(problem, nnopt.Local()).x["x"]) == pytest.approx(center["x"])


def test_absolute_tolerance():
    def problem(tolerance):
        return Problem(
            lambda n: {"f": n, "g": 0.1 * n},
            variables={"n": nnopt.Integer(0, 9)},
            minimize="f",
            limits={"g": (0.52, 0.52)},
            tolerance=tolerance,
        )

    loose, strict = solve(problem({"g": 0.03})), solve(problem({"g": 0.01}))
    assert loose.feasible and not strict.feasible and float(loose.violation) == pytest.approx(0.02)


def test_limits_see_an_argument_as_it_was_before_the_model_wrote_to_it():
    def model(x):
        x /= 1000
        return -x

    assert float(solve(Problem(model, variables={"x": (0, 10)}, limits={"x": (None, 2)})).x["x"]) == pytest.approx(2)


def test_an_infinite_output_meets_an_open_end():
    def model(x, load):
        return {"f": x, "safety": x / load}

    limits = {"safety": (2, None), "x": ("load", None)}
    problem = Problem(model, variables={"x": (1, 2)}, parameters={"load": (0, 1)}, minimize="f", limits=limits)
    result = solve(problem, parameters={"load": 0})
    assert result.feasible and float(result.objective) == pytest.approx(1)


def test_switches_that_leave_their_variables_no_room():
    """Unit commitment: a unit that is off must give exactly 0."""
    least, most = torch.tensor([[100.0, 80, 50, 30], [400, 300, 200, 120]])
    fixed, price = torch.tensor([[900.0, 700, 400, 300], [10, 11, 13, 15]])

    def model(on, power):
        cost = (on * fixed + price * power).sum(-1)
        return {"cost": cost, "supply": power.sum(-1), "over": power - on * most, "under": on * least - power}

    problem = Problem(
        model,
        variables={"on": nnopt.Integer(0, 1, size=4), "power": Real(0, most)},
        parameters={"demand": (0, 1000)},
        minimize="cost",
        limits={"supply": ("demand", "demand"), "over": (None, 0), "under": (None, 0)},
    )
    result = solve(problem, parameters={"demand": [40, 139.6, 215.87, 450]})
    assert abs(gap(result, [900, 2214.8, 3058.7, 5950])).max() <= 1e-6


def test_haverlys_pooling_problem():
    def model(a, b, px, py, cx, cy, q):
        return {
            "profit": 9 * (px + cx) + 15 * (py + cy) - 6 * a - 16 * b - 10 * (cx + cy),
            "balance": torch.stack([a + b - px - py, q * (px + py) - 3 * a - b], -1),
            "sulfur": torch.stack([q * px + 2 * cx - 2.5 * (px + cx), q * py + 2 * cy - 1.5 * (py + cy)], -1),
            "sold": torch.stack([px + cx, py + cy], -1),
        }

    variables = dict.fromkeys(["a", "b", "px", "py", "cx", "cy"], (0, 800)) | {"q": (1, 3)}
    limits = {"balance": (0, 0), "sulfur": (None, 0), "sold": (None, [600, 200])}
    result = solve(Problem(model, variables=variables, maximize="profit", limits=limits), seed=range(10))
    assert result.objective.tolist() == pytest.approx([600] * 10)


def test_whole_division_of_an_integer_beside_a_real_variable():
    problem = Problem(
        lambda n, x: (n // 2 - 3) ** 2 + n % 2 + (x - 0.5) ** 2, variables={"n": nnopt.Integer(0, 9), "x": (0, 1)}
    )
    assert design(solve(problem)) == pytest.approx([6, 0.5])


def test_distances_with_more_limits_than_variables():
    corners = torch.tensor([[0.0, 0], [2, 0], [0, 2], [2, 2]], dtype=torch.float64)

    def model(x):
        return {"f": x[:, 0], "distances": torch.cdist(x, corners)}

    result = solve(Problem(model, variables={"x": Real(-1, 3, size=2)}, minimize="f", limits={"distances": (None, 2)}))
    assert design(result) == pytest.approx([2 - 3**0.5, 1], abs=1e-6)


class NumpyCube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.x = x.detach().numpy()
        return torch.from_numpy(context.x**3)

    @staticmethod
    def backward(context, gradient):
        return torch.from_numpy(gradient.detach().numpy() * 3 * context.x**2)


@pytest.mark.parametrize("solver", [None, nnopt.Local()])
def test_a_backward_pass_in_numpy_under_a_limit(solver):
    def model(x):
        return {"f": x.sum(-1), "cubes": NumpyCube.apply(x).sum(-1)}

    problem = Problem(model, variables={"x": Real(0, 3, size=2)}, maximize="f", limits={"cubes": (None, 2)})
    assert design(solve(problem, solver)) == pytest.approx([1, 1], abs=1e-4)


def test_a_whole_model_under_inference_mode():
    model = torch.inference_mode()(lambda x, y: (x - 1) ** 2 + (y + 2) ** 2)
    assert design(solve(Problem(model, variables=square(3)))) == pytest.approx([1, -2], abs=1e-5)


@pytest.mark.parametrize(
    "largest",
    [
        lambda k: torch.linalg.lu_factor(k)[0][:, 1, 1],
        lambda k: torch.linalg.eigvalsh(k)[:, 1],
        lambda k: torch.linalg.svd(k).S[:, 0],
        lambda k: torch.linalg.svdvals(k)[:, 0],
    ],
    ids=["lu_factor", "eigvalsh", "svd", "svdvals"],
)
def test_a_bad_matrix_spoils_only_its_own_row(largest):
    def model(x, p):
        return (largest((x * p.sqrt())[:, None, None] * torch.tensor([[1.0, 0], [0, 2]])) - 4) ** 2

    result = solve(Problem(model, variables={"x": (1, 3)}, parameters={"p": (0, 2)}), parameters={"p": [1, -1, 0]})
    assert result.x["x"][0].item() == pytest.approx(2) and result.status[1] is Status.UNDEFINED


def test_a_climb_over_many_bits_and_instances_holds_little_at_once():
    class Largest(TorchFunctionMode):
        elements = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
            return result

    problem = Problem(
        lambda bits, p: p * bits.sum(-1), variables={"bits": nnopt.Integer(0, 1, 500)}, parameters={"p": (1, 2)}
    )
    with Largest() as largest:
        result = solve(problem, nnopt.Local(), parameters={"p": [1] * 60}, start={"bits": [0] * 500})
    assert largest.elements <= 2**23 and set(result.status) == {Status.CONVERGED}


@pytest.mark.parametrize(
    "step", [lambda x: (x > 0.2).where(x < 0.5, 0.1), lambda x: torch.where(x < 0.5, x > 0.2, 0.1)]
)
def test_where_on_masks_as_a_method_or_a_function(step):
    result = nnopt.evaluate(Problem(lambda x: x + step(x), variables={"x": (0, 1)}), {"x": [0.1, 0.3, 0.7]})
    assert result.objective.tolist() == [0.1, 0.3 + 1, 0.7 + 0.1]
