"""Solvers, networks and training methods that are written outside the package."""

import dataclasses
import random

import numpy as np
import onnxruntime
import pytest
import torch
from scipy.optimize import minimize
from torch import nn

import nnopt
from experiments.references import OPTIMA, gap, sample
from nnopt import MultiHead, Predictor, Problem, Real, Simulator, Status, catalog, solve, train
from tests.helpers import Spy, bowl, limited, mixed_sizes, rebuilt, two_wells


class RandomSearch:
    def search(self, search: nnopt.Search):
        while True:
            unit = search.uniform(64)
            found = search.evaluate(unit)
            yield {"lowest": found.key.min()}


def solver_of(function):
    return type("Custom", (), {"search": lambda self, search: (yield from function(search))})()


@pytest.mark.parametrize(
    ("solver", "kinds"),
    [
        (RandomSearch(), {}),
        (nnopt.Cuckoo(), {}),
        (nnopt.Annealing(), {}),
        (nnopt.Policy(), {"discrete": False}),
        (nnopt.Local(starts=2), {"black_box": False}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_published_contract_passes(solver, kinds):
    assert nnopt.check_solver(solver, **kinds) is None


def unseeded(search):
    while True:
        search.evaluate(torch.rand(search.instances, 8, search.size))
        yield


def pythons_random(search):
    while True:
        random.random()
        search.evaluate(search.uniform(8))
        yield


def uphill(search):
    unit = search.start
    while True:
        unit = unit + 0.01 * search.derivatives(unit).gradient.sign()
        yield


def copying_the_first(search):
    while True:
        search.evaluate(search.best.unit[:1] + 0.2 * (1.01 - search.progress) * search.normal(16))
        yield


def one_instance_only(search):
    search.evaluate(search.uniform(8)[:1])
    yield


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (unseeded, AssertionError, "same seed"),
        (pythons_random, AssertionError, "global generator"),
        (uphill, AssertionError, "no better"),
        (copying_the_first, AssertionError, "depends on the others"),
        (one_instance_only, ValueError, r"\(7, K, 4\), got \(1, 8, 4\)"),
    ],
)
def test_the_published_contract_finds_faults(function, error, message):
    with pytest.raises(error, match=message) as caught:
        nnopt.check_solver(solver_of(function), discrete=False, black_box=False)
    assert "This was on" in caught.value.__notes__[0]


def test_an_endless_solver_gets_budgets_history_metrics_and_refinement():
    seen = []
    raw = solve(catalog.ibeam(), RandomSearch(), budget=3000, refine=False, seed=[0, 1], callback=seen.append)
    assert set(raw.status) == {Status.BUDGET} and raw.evaluations.tolist() == [3000, 3000]
    assert raw.solver == "RandomSearch()" and raw.history.shape[1] > 40 and "lowest" in seen[0].metrics
    refined = solve(catalog.ibeam(), RandomSearch(), budget=3000)
    assert refined.status is Status.CONVERGED and abs(gap(refined, OPTIMA["ibeam"])) <= 1e-6


def test_it_ends_without_a_budget_too(clock):
    assert solve(catalog.ibeam(), RandomSearch(), refine=False).evaluations == 25_000
    assert solve(limited(bowl), RandomSearch(), refine=False).evaluations == 1000
    clock.tick = 1e-4
    assert solve(catalog.ibeam(), RandomSearch(), seconds=0.05, refine=False).status is Status.DEADLINE
    assert solve(catalog.ibeam(), RandomSearch(), seconds=0.3).status is Status.CONVERGED


def never_yields(search):
    while True:
        search.evaluate(search.uniform(8))
    yield


def thrifty(search):
    while True:
        search.evaluate(search.uniform(min(64, search.remaining)))
        yield


@pytest.mark.parametrize("function", [never_yields, thrifty])
def test_evaluating_with_nothing_left_ends_the_solver(function, clock):
    result = solve(catalog.ibeam(), solver_of(function), budget=300, refine=False, seed=[0, 1])
    assert set(result.status) == {Status.BUDGET} and result.evaluations.max() == 300
    clock.tick = 1e-3
    assert solve(catalog.ibeam(), solver_of(function), seconds=0.05, refine=False).status is Status.DEADLINE


def test_a_library_with_its_own_loop_solves_one_instance_at_a_time():
    def simplex(search):
        for instance in range(search.instances):
            with search.only(instance) as one:
                options = {"xatol": 0, "fatol": 0, "maxfev": 10**6, "maxiter": 10**6}
                minimize(
                    lambda u: float(one.evaluate([[u]]).key),
                    one.start[0, 0].numpy(),
                    method="Nelder-Mead",
                    options=options,
                )
            yield

    problem = Problem(
        lambda x, p: (x - p).square().sum(-1), variables={"x": Real(0, 1, size=2)}, parameters={"p": Real(0, 1, size=2)}
    )
    result = solve(problem, solver_of(simplex), parameters={"p": [[0.2, 0.3], [0.7, 0.6]]}, budget=100, refine=False)
    assert result.objective.max() < 1e-6 and result.evaluations.tolist() == [100, 100]


@pytest.mark.parametrize("instances", [[0, 0], 1, -1, []])
def test_only_takes_each_instance_once(instances):
    with pytest.raises(ValueError, match="distinct positions from 0 to 0"):
        solve(catalog.ibeam(), solver_of(lambda search: [search.only(instances).__enter__()]))


def test_a_point_that_has_left_the_box_is_drawn_back():
    unit = torch.tensor([[[1.5]]], requires_grad=True)
    solver = solver_of(lambda search: [search.evaluate(unit).loss.sum().backward()])
    solve(Problem(lambda x: (x - 0.9) ** 2, variables={"x": (0, 1)}), solver, refine=False)
    assert float(unit.grad) == pytest.approx(0.2)


def test_what_is_found_is_the_models_own():
    problem, kept = rebuilt(mixed_sizes(), minimize=None, maximize="cost"), []

    def once(search):
        unit = search.uniform(5)
        unit[0, 0, :2] = torch.tensor([torch.nan, 7.0])
        kept.extend([search.evaluate(unit), search.best, search.progress, search.remaining])
        yield

    result = solve(problem, solver_of(once), parameters={"p": [0.0, 1, 2]}, refine=False, budget=100)
    found, best, progress, remaining = kept
    x = torch.tensor([-2.0, -1, -2, -3]) + found.unit.flatten(0, 1) * torch.tensor([5.0, 3, 5, 7])
    p = torch.tensor([0.0, 1, 2]).repeat_interleave(5)
    true = nnopt.evaluate(problem, {"a": x[:, 0], "v": x[:, 1:]}, parameters={"p": p})
    assert found.unit[0, 0, :2].tolist() == [0.5, 1] and found.residuals.shape == (3, 5, 4)
    torch.testing.assert_close(found.objective.flatten(), true.objective)
    torch.testing.assert_close(found.violation.flatten(), true.violation)
    assert torch.equal(found.feasible.flatten(), true.feasible) and torch.equal(found.loss, -found.objective)
    assert torch.equal(best.objective[:, 0], result.objective) and remaining == 100 - result.evaluations.max()
    assert 0 < progress < 1 and (best.key <= found.key).all()


@pytest.mark.parametrize("kind", [lambda model: model, Simulator], ids=["exact", "differences"])
def test_derivatives_are_by_the_unit_box(kind):
    def model(x, n, y):
        return {"f": x**2 * y + n, "g": x * y}

    variables, kept = {"x": (-2, 2), "n": nnopt.Integer(0, 3), "y": (1, 1e4)}, []

    def once(search):
        kept.append(search.derivatives([[[0.75, 0.0, 0.5]]]))
        yield

    solve(
        Problem(kind(model), variables=variables, maximize="f", limits={"g": (None, 1)}), solver_of(once), refine=False
    )
    stretch = 100 * np.log(1e4)  # y is searched by its logarithm
    assert kept[0].gradient.flatten().tolist() == pytest.approx([-200 * 4, 0, -stretch], rel=1e-5)
    assert kept[0].jacobian.flatten().tolist() == pytest.approx([100 * 4, 0, stretch], rel=1e-5)


@pytest.mark.parametrize("make", [catalog.four_variable, lambda: catalog.sphere(30)], ids=["compiled", "autograd"])
def test_a_solver_may_use_torch_optim(make):
    def adam(search):
        unit = search.uniform(2).requires_grad_()
        optimizer = torch.optim.Adam([unit], 0.03)
        for _ in range(300):
            optimizer.zero_grad()
            search.evaluate(unit).loss.sum().backward()
            optimizer.step()
            yield {"spread": unit.std()}

    problem, seen = rebuilt(make(), limits={}), []
    result = solve(problem, solver_of(adam), refine=False, callback=lambda progress: seen.append(progress.metrics))
    assert result.objective < 1e-3 * seen[0]["objective/current"] and not result.objective.requires_grad


class NoGenerator:
    def search(self, search):
        return None


@pytest.mark.parametrize(
    ("solver", "message"),
    [
        (RandomSearch, "add the parentheses"),
        (NoGenerator(), "must be a generator"),
        (solver_of(lambda search: iter([3.0])), "yield a dict"),
        (solver_of(lambda search: (yield) or search.start[0]), "designs of shape"),
    ],
)
def test_mistakes_in_a_solver_are_named(solver, message):
    with pytest.raises(TypeError, match=message):
        solve(catalog.ibeam(), solver)


def test_a_solvers_own_attributes_are_left_alone():
    @dataclasses.dataclass
    class Swarm(RandomSearch):
        population: int = 30
        check: bool = True
        weights: object = dataclasses.field(default_factory=lambda: np.ones(2), repr=False)

    assert solve(catalog.ibeam(), Swarm(40), budget=100).solver == "Swarm(population=40), refined by Local()"


class Awkward(nn.Module):
    """With what modules are apt to have: randomness, running statistics, lazy, frozen, shared and unused weights."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.turn = torch.randn(inputs, 12)
        self.gain, self.unused = nn.Parameter(torch.tensor(1.0)), nn.Linear(2, 2)
        self.frozen = nn.Linear(16, 16).requires_grad_(False)
        self.mix = self.same_mix = nn.Conv1d(2, 2, 3, padding=1)
        self.first = nn.Sequential(nn.LazyLinear(16), nn.BatchNorm1d(16), nn.SiLU(), nn.Dropout(0.01))
        self.last = nn.Linear(16, outputs)

    def forward(self, x):
        hidden = self.frozen(self.first(x @ self.turn))
        return self.gain * self.last(self.same_mix(hidden.view(-1, 2, 8)).flatten(1).tanh())


def perceptron(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 24), nn.SiLU(), nn.Linear(24, 24), nn.SiLU(), nn.Linear(24, outputs))


@pytest.fixture(scope="module")
def own_network():
    return train(catalog.welded_beam(), MultiHead(network=perceptron, steps=600, labels=500))


def test_a_network_of_ones_own_learns_and_exports(own_network, tmp_path):
    assert own_network.report.raw.median_gap < 0.02 and own_network.report.refined.worst_gap < 1e-6
    assert "network=perceptron" in str(own_network) and "verdict" in own_network.export_onnx(tmp_path / "file")
    x, *_ = onnxruntime.InferenceSession(tmp_path / "file").run(None, {"parameters": np.array([[6000.0, 14.0]])})
    assert x[0] == pytest.approx([float(v) for v in solve(catalog.welded_beam()).x.values()], rel=0.2)


@pytest.mark.parametrize("build", [Awkward, lambda i, o: perceptron(i, o).double()], ids=["awkward", "float64"])
def test_any_module_repeats_and_comes_back_from_its_file(build, tmp_path):
    state, cases = torch.get_rng_state(), sample(two_wells(), 9)
    first, second = (train(two_wells(), MultiHead(network=build, steps=30), budget=3000) for _ in range(2))
    first.save(tmp_path / "file")
    loaded = Predictor.load(tmp_path / "file", two_wells(), network=build)
    for other in (first, second, loaded):
        assert torch.equal(first.propose(cases)["x"], other.propose(cases)["x"])
    assert torch.equal(state, torch.get_rng_state()) and not loaded.propose(cases)["x"].requires_grad


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (None, "Give network="),
        (nn.Linear, "another module"),
        (lambda i, o: nn.Sequential(*perceptron(i, o), nn.Sigmoid()), "computes something else"),
    ],
)
def test_loading_needs_the_same_network(own_network, tmp_path, build, message):
    own_network.save(tmp_path / "file")
    with pytest.raises(ValueError, match=message):
        Predictor.load(tmp_path / "file", catalog.welded_beam(), network=build)


def test_training_goes_on_from_a_network_of_ones_own(own_network):
    problem, cases = catalog.welded_beam(), sample(catalog.welded_beam(), 9)
    moved, before = (
        rebuilt(problem, parameters=problem.parameters | {"load": Real(2000, 11000)}),
        own_network.propose(cases),
    )
    continued = train(moved, MultiHead(steps=1, labels=20), init=own_network).propose(cases)
    for name, value in own_network.propose(cases).items():
        assert torch.equal(value, before[name])
        torch.testing.assert_close(continued[name], value, rtol=0.05, atol=0)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"network": nn.Linear(1, 1)}, TypeError, r"build\(inputs, outputs\)"),
        ({"network": perceptron, "layers": (8,)}, ValueError, "not both"),
        ({"network": lambda i, o: nn.Linear(i, 3)}, ValueError, "outputs, got 3"),
        ({"network": lambda i, o: nn.LSTM(i, o)}, ValueError, "gave tuple"),
        ({"network": lambda i, o: None}, TypeError, "nn.Module"),
    ],
)
def test_mistakes_in_a_network_are_named(settings, error, message):
    with pytest.raises(error, match=message):
        train(two_wells(), MultiHead(**settings), budget=1000)


class Unsupervised:
    """Two heads, without a label."""

    def fit(self, training):
        network = nn.Sequential(perceptron(training.inputs, 2 * training.size), nn.Sigmoid())
        optimizer = torch.optim.Adam(network.parameters(), 0.01)
        with training.interruptible():
            for _ in training.steps(200):
                inputs = training.draw(32)
                loss = training.evaluate(inputs, network(inputs).view(32, 2, -1)).loss.nanmean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                training.log({"loss/training": loss})
        return network


def test_a_method_may_learn_from_the_model_itself(tmp_path):
    spy = Spy(rebuilt(mixed_sizes(), limits={}))
    predictor = train(spy.problem, Unsupervised())
    assert predictor.report.training_evaluations >= spy.rows and predictor.report.raw.median_gap < 0.05
    predictor.save(tmp_path / "file")
    loaded = Predictor.load(
        tmp_path / "file", spy.problem, network=lambda i, o: nn.Sequential(perceptron(i, o), nn.Sigmoid())
    )
    assert loaded.propose({})["v"].shape == (2, 3) and torch.equal(loaded.propose({})["v"], predictor.propose({})["v"])
    with pytest.raises(ValueError, match="cannot continue"):
        train(spy.problem, Unsupervised(), init=predictor)


@pytest.mark.parametrize(
    "method", [Unsupervised(), MultiHead(network=perceptron, steps=20, labels=30)], ids=["own", "heads"]
)
def test_the_published_contract_for_methods_passes(method):
    assert nnopt.check_method(method) is None


def test_a_predictor_keeps_its_own_copy_of_the_module():
    network = nn.Linear(1, 1)
    predictor = train(two_wells(), type("Given", (), {"fit": lambda self, training: network})(), budget=200)
    before = predictor.propose({"p": 0.2})["x"]
    nn.init.constant_(network.bias, 0.5 if before.abs() > 1 else 1)
    assert torch.equal(predictor.propose({"p": 0.2})["x"], before)


def test_ctrl_c_keeps_what_a_method_has_learned():
    def interrupt(progress):
        if "loss/training" in progress.metrics:
            raise KeyboardInterrupt

    with pytest.raises(nnopt.Interrupted) as caught:
        train(two_wells(), Unsupervised(), callback=interrupt, budget=1000)
    assert caught.value.best.predict({"p": 0.2}).feasible
