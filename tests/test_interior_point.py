"""The compiled method's parts against oracles, and what it promises of a model's copy."""

import copy
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

import nnopt
from experiments.references import gap, sample
from nnopt import Local, Problem, Real, Status, catalog, solve
from nnopt.engine.programs import pose
from nnopt.native import compiler
from nnopt.nlp import batch
from nnopt.nlp.structure import Structure
from tests.helpers import Spy, mixed_sizes, opened, rebuilt


def quadratic_program(seed, size, density):
    """Convex, with equalities and inequalities, and with the optimum x and multipliers y that it was built from."""
    random, count = np.random.default_rng(seed), size // 2
    root = random.normal(size=(size, size)) * (random.uniform(size=(size, size)) < density / 2)
    hessian = root @ root.T + np.eye(size)
    rows = random.normal(size=(count, size)) * (random.uniform(size=(count, size)) < density) + 3 * np.eye(count, size)
    kind, x = np.arange(count) % 3, random.normal(size=size)  # an equality, a limit that binds, one that does not
    y = np.select([kind == 0, kind == 1], [random.normal(size=count), random.uniform(0.5, 2, count)])
    return hessian, -hessian @ x - y @ rows, rows, rows @ x + (kind == 2), kind == 0, x, y


@given(seed=st.integers(0, 999), size=st.sampled_from([2, 7, 30, 90]), density=st.sampled_from([0.02, 0.1, 1]))
def test_sparse_and_dense_programs_reach_their_optimum_and_multipliers(seed, size, density):
    hessian, slope, rows, ends, equality, x, y = quadratic_program(seed, size, density)
    slopes, bends = np.array(np.nonzero(np.vstack([np.ones(size), rows]))), np.array(np.nonzero(np.tril(hessian)))
    far, count = np.full(size, np.inf), len(rows)
    structure = Structure(-far, far, np.ones(size), equality, np.zeros(count), np.ones(count, bool), slopes, bends)

    def feed(points, positions, weights):
        def one(x, weight):
            jacobian, objective = np.vstack([hessian @ x + slope, rows]), x @ hessian @ x / 2 + slope @ x
            return np.concatenate([[objective], rows @ x - ends, ends, jacobian[*slopes], weight * hessian[*bends]])

        return np.array([one(*case) for case in zip(points.T, weights[0])]).T

    outcome = batch.Outcome(np.random.default_rng(0).normal(size=(size, 5)), np.zeros((count, 5)))
    list(batch.minimize(batch.Programs(structure, 1e-8, 1.0, feed=feed), outcome, batch.COLD))
    assert outcome.converged.all()
    assert abs(outcome.best - x[:, None]).max() < 1e-5 and abs(outcome.multipliers - y[:, None]).max() < 1e-4


def test_known_multipliers_shorten_a_descent():
    problem, cpu = catalog.reactor(), torch.device("cpu")
    parameters = problem.spaces(cpu)[1].read(sample(problem, 40), "parameter")[0]
    with opened(problem, problem.spaces(cpu)[0].nominal.expand(-1, 40), parameters) as search:
        programs, start, _ = pose(search, search.first, search.everyone())

    def run(x, multipliers, distance):
        outcome, used = batch.Outcome(x.copy(), multipliers.copy()), []
        list(batch.minimize(programs._replace(charge=lambda at, calls: used.append(calls.sum())), outcome, distance))
        return outcome, sum(used)

    cold, cold_calls = run(start, np.zeros((40, 40)), batch.COLD)
    warm, warm_calls = run(cold.best, cold.multipliers, batch.WARM)
    assert warm_calls < 0.8 * cold_calls and warm.converged[cold.converged].all()
    np.testing.assert_allclose(warm.objective[cold.converged], cold.objective[cold.converged], rtol=1e-6)


def test_an_answer_does_not_depend_on_its_lane_its_wave_or_the_threads(monkeypatch):
    problem, cases = mixed_sizes(), sample(mixed_sizes(), 23)
    whole = solve(problem, Local(), parameters=cases)
    monkeypatch.setattr(batch, "SLICE", 1)
    monkeypatch.setattr(compiler, "THREAD_WORK", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    split = solve(problem, Local(), parameters=cases)
    assert torch.equal(split.x["v"], whole.x["v"]) and torch.equal(split.evaluations, whole.evaluations)


def test_a_first_call_a_second_and_a_watched_one_give_the_same():
    problem, steps = catalog.welded_beam(), []
    first, second, watched = solve(problem), solve(problem), solve(problem, callback=steps.append)
    assert first.to_dict() | {"seconds": 0} == second.to_dict() | {"seconds": 0}
    assert len(steps) > 8 and watched.evaluations == first.evaluations and abs(gap(watched, first.objective)) < 1e-9


def test_the_copy_does_the_iterations_and_the_model_has_the_last_word():
    spy = Spy(catalog.ibeam())
    result = solve(spy.problem, Local())
    assert result.path == "compiled" and len(spy.calls) == 2 and spy.rows < result.evaluations
    assert spy.calls[-1]["tf"] == result.x["tf"]


class Changing:
    """(x − 1)² + (y − 2)², by way of everything that a model can keep between calls."""

    def __init__(self):
        self.number, self.array, self.order, self.squared = 1.0, np.array([0.0, 2.0]), [0, 1], True
        self.tensor, self.layer = torch.from_numpy(self.array), torch.nn.Linear(1, 1, bias=False)
        self.layer.weight.data.fill_(1)
        self.edge = 9.0  # beyond which there is a well, where no sample is likely to fall

    def __call__(self, v):
        x, y = v[:, self.order].unbind(1)
        well = torch.where(
            (x > self.edge) & (x < self.edge + 1e-3), -50 + (x - self.edge - 5e-4) ** 2, (x - self.number) ** 2
        )
        distance = self.layer(y[:, None])[:, 0] - self.tensor[1]
        return well + (distance**2 if self.squared else (distance + 1) ** 2)


CHANGES = {
    "number": (lambda model: setattr(model, "number", -1.0), [-1, 2]),
    "memory_shared_with_numpy": (lambda model: model.array.fill(3), [1, 3]),
    "weights": (lambda model: model.layer.weight.data.fill_(4), [1, 0.5]),
    "index": (lambda model: model.order.reverse(), [2, 1]),
    "python_branch": (lambda model: setattr(model, "squared", False), [1, 1]),
    "only_near_the_optimum": (lambda model: setattr(model, "edge", 0.9999), None),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_model_never_gets_a_stale_answer(name):
    change, optimum = CHANGES[name]
    problem = Problem(model := Changing(), variables={"v": Real(-5, 5, size=2)})
    assert solve(problem, Local()).x["v"].tolist() == pytest.approx([1, 2])
    change(model)
    result = solve(problem, Local())
    assert result.x["v"].tolist() == pytest.approx(optimum or [1.0004, 2], abs=1e-5) and result.path == "compiled"


def test_a_predictor_refines_on_the_model_as_it_is_now():
    shift = [0.0]
    problem = Problem(lambda x, p: (x - p - shift[0]) ** 2, variables={"x": (-3, 3)}, parameters={"p": (0, 1)})
    predictor = nnopt.train(problem, nnopt.MultiHead(steps=20, labels=30))
    for shift[0] in (0.0, 1.0):
        assert float(predictor.predict({"p": 0.5}).x["x"]) == pytest.approx(0.5 + shift[0], abs=1e-6)


def test_a_copy_that_disagrees_in_the_midst_of_a_run_is_dropped():
    center = [1.0]

    def move(progress):
        center[0] = 2.0

    result = solve(Problem(lambda x: (x - center[0]) ** 2 + 1, variables={"x": (-5, 5)}), Local(), callback=move)
    assert (
        float(result.x["x"]) == pytest.approx(2)
        and result.objective == pytest.approx(1)
        and "changed" in result.obstacle
    )


def test_a_changed_limit_is_seen():
    problem = Problem(lambda x: x, variables={"x": (0, 5)}, limits={"x": (1, None)})
    assert float(solve(problem).objective) == pytest.approx(1)
    problem.limits["x"] = np.array(2.0), None
    assert float(solve(problem).objective) == pytest.approx(2)


def test_a_result_can_be_copied_and_still_prints_its_gains():
    result = solve(catalog.ibeam())
    assert "gains" in str(result) == str(copy.deepcopy(result))
    result = solve(catalog.reactor())
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


@pytest.mark.parametrize("ending", ["deadline", "callback", "ctrl_c"])
def test_a_long_descent_can_be_cut_short_and_keeps_what_it_has_reached(ending, clock, monkeypatch):
    def stop(progress):
        if ending == "ctrl_c" and progress.step == 3:
            raise KeyboardInterrupt
        return ending == "callback" and progress.step == 3

    monkeypatch.setattr(batch, "SLICE", 1)
    spy, clock.tick = Spy(catalog.rosenbrock()), 0.25 * (ending == "deadline")
    start = float(
        nnopt.evaluate(spy.problem, {"x": spy.problem.spaces(torch.device("cpu"))[0].nominal[:, 0]}).objective
    )
    try:
        result = solve(spy.problem, Local(), seconds=2.5, callback=None if ending == "deadline" else stop)
    except nnopt.Interrupted as interrupted:
        result = interrupted.best
    assert result.status is (Status.DEADLINE if ending == "deadline" else Status.STOPPED)
    assert 1e-3 < result.objective < start and result.objective == spy.model(result.x["x"][None])


def test_a_long_chain_of_equalities():
    """Bryson and Denham's problem, whose optimum in continuous time is 4 / (9 × 0.1)."""

    def model(x, v, u):
        before = [torch.nn.functional.pad(state[:, :-1], (1, 0), value=first) for state, first in ((x, 0), (v, 1))]
        motion = torch.cat([x - before[0] - (v + before[1]) / 1000, v - before[1] - u / 500], 1)
        return {"effort": u.square().mean(1) / 2, "motion": motion, "end": torch.stack([x[:, -1], v[:, -1]], 1)}

    limits = {"motion": (0, 0), "end": ([0, -1], [0, -1]), "x": (None, 0.1)}
    problem = Problem(model, variables=dict.fromkeys("xvu", Real(None, None, 500)), minimize="effort", limits=limits)
    result = solve(problem, Local())
    assert result.status is Status.CONVERGED and 0 < gap(result, 4 / 0.9) < 1e-4 and result.evaluations < 150


def test_a_model_that_is_large_and_cannot_be_compiled_is_refused_at_once():
    with pytest.raises(ValueError, match=r"5,000 real variables, got 6,000.*lgamma"):
        solve(Problem(lambda x: x.lgamma().sum(1), variables={"x": Real(1, 2, size=6000)}))


TIMES = torch.linspace(0, 1, 201, dtype=torch.float64)
POWERS, WAVE = torch.stack([TIMES**k for k in range(6)]), torch.cos(6 * TIMES.acos())


def least_by_linear_programming(each):
    """The least sum of the polynomial's errors, or the least worst one."""
    bounds = -np.eye(201) if each else -np.ones((201, 1))
    rows = np.block([[POWERS.T.numpy(), bounds], [-POWERS.T.numpy(), bounds]])
    return linprog([0] * 6 + [1] * bounds.shape[1], rows, torch.cat([WAVE, -WAVE]).numpy(), bounds=(None, None)).fun


@pytest.mark.parametrize(
    ("loss", "each"),
    [
        (lambda errors: errors.abs().amax(-1), False),
        (lambda errors: torch.maximum(errors.max(1).values, -errors.amin(1)), False),
        (lambda errors: errors.abs().sum(1), True),
        (lambda errors: errors.norm(p=1, dim=1), True),
        (lambda errors: (errors.relu() - errors.clamp(max=0)).sum(1), True),
    ],
)
def test_kinks_that_meet_off_the_axes_are_solved_exactly(loss, each):
    result = solve(Problem(lambda c: loss(c @ POWERS - WAVE), variables={"c": Real(-1000, 1000, size=6)}), Local())
    assert result.status is Status.CONVERGED and abs(gap(result, least_by_linear_programming(each))) < 1e-6


def test_the_largest_of_many_stresses_as_a_limit():
    loads = torch.tensor([[3.0, 1, 2], [1, 4, 1]])

    def model(area):
        stress = loads / area[:, None] + 0.1 * area.roll(1, 1)[:, None]
        return {"weight": area.sum(1), "stress": stress, "largest": stress.abs().amax((1, 2))}

    problem = Problem(model, variables={"area": Real(0.1, 9, size=3)}, minimize="weight", limits={"stress": (None, 2)})
    kinked = solve(rebuilt(problem, limits={"largest": (None, 2)}), Local())
    assert kinked.status is Status.CONVERGED and abs(gap(kinked, solve(problem).objective)) < 1e-7


def test_a_kink_is_restated_only_where_that_keeps_the_problem():
    def model(x, weight):
        return (x - 0.2) ** 2 + weight * x.abs()

    problem = Problem(model, variables={"x": (-3, 3)}, parameters={"weight": (0, 2)})
    assert solve(problem, parameters={"weight": [0.1, 1]}).x["x"].tolist() == pytest.approx([0.15, 0], abs=1e-7)
    assert float(solve(problem, parameters={"weight": -1}).x["x"]) == pytest.approx(0.7)
    outside = Problem(lambda x: {"f": (x - 0.2) ** 2, "size": x.abs()}, variables={"x": (-3, 3)}, minimize="f")
    for ends in [(1, None), (1, 1)]:
        assert float(solve(rebuilt(outside, limits={"size": ends})).x["x"]) == pytest.approx(1)


def test_a_root_of_a_ramp_in_an_equality():
    order = torch.arange(1.0, 7)

    def model(x):
        return {"f": x @ order, "g": ((8 - order) / x**3).sum(1) + (x[:, 0] - 4.9).relu().sqrt()}

    result = solve(Problem(model, variables={"x": Real(0.5, 5, size=6)}, minimize="f", limits={"g": (1, 1)}), Local())
    assert result.feasible and float(result.objective) == pytest.approx(56.57, abs=0.005)


@pytest.mark.parametrize("reach", [1e6, math.inf])
def test_a_fit_that_is_a_plateau_nearly_everywhere(reach):
    t = torch.arange(5.0)

    def model(a, b, c):
        return (a[:, None] * (b[:, None] * t + c[:, None]).exp() - 2 * (-0.7 * t).exp()).square().sum(1)

    result = solve(Problem(model, variables=dict.fromkeys("abc", (-reach, reach))), seed=range(5))
    assert result.objective.max() < 1e-12


def test_a_looser_limit_never_gives_a_heavier_truss():
    weights = solve(catalog.truss18(), parameters={"max_tip": np.linspace(6, 22, 30)}).objective
    assert (weights.diff() <= 1e-6 * weights[1:]).all() and abs(float(weights[-1]) / 4505.9204 - 1) < 1e-6


def test_rows_borrow_from_their_neighbors_but_independent_runs_do_not():
    def model(x, p):
        return (x - 2) ** 2 + (x - p).sqrt()  # undefined at the start, 0, wherever p is above that

    problem = Problem(model, variables={"x": (-3, 3)}, parameters={"p": (-1, 1)})
    cases = {"p": np.linspace(-1, 1, 40)}
    alike, apart = (solve(problem, Local(), parameters=cases, seed=seed) for seed in (0, range(40)))
    assert set(alike.status) == {Status.CONVERGED} and (alike.x["x"] > 1.5).all()
    assert not torch.equal(alike.evaluations, apart.evaluations)


def test_compiled_code_is_cached_and_says_nothing_then():
    solve(catalog.spring())
    line = [
        sys.executable,
        "-c",
        "import sys, nnopt; assert 'numba' not in sys.modules; nnopt.solve(nnopt.catalog.spring())",
    ]
    process = subprocess.run(line, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")


def test_an_optimum_at_the_edge_of_a_step():
    """A tariff doubles at 100, and the load must be shared exactly."""

    def model(a, b):
        return {"cost": torch.where(a < 100, a, 2 * a) + 0.01 * b**2, "load": a + b + 0.001 * a * b}

    problem = Problem(model, variables=dict.fromkeys("ab", (0, 300)), minimize="cost", limits={"load": (210, 210)})
    assert abs(gap(solve(problem, seed=range(4)), 200)).max() < 1e-7


@pytest.mark.parametrize(
    ("model", "optimum"),
    [
        (lambda x, y, z: 6 * torch.maximum(x, 1 - x) / (y * z**2), 3 / 8),
        (lambda x, y, z: (x - 0.3).abs() * (y + z) + y * z, 1),
        (lambda x, y, z: 1 / torch.minimum(x + 1.5, 2 - x) + y + z, 2 + 1 / 1.75),
        (lambda x, y, z: torch.maximum((x - 1).abs(), x.abs()) ** 1.5 + y + z, 2 + 0.5**1.5),
        (lambda x, y, z: torch.stack([x - y, z + 2 * x], 1).abs().amax(1) ** 2, 1),
    ],
)
def test_kinks_inside_products_and_powers(model, optimum):
    result = solve(Problem(model, variables={"x": (-1, 1), "y": (1, 2), "z": (1, 2)}), Local())
    assert result.objective == pytest.approx(optimum, abs=1e-7) and result.evaluations < 100


def test_a_parameter_outside_its_sign_spoils_only_the_kinks_that_it_weighs():
    def model(c, shift):
        return (c @ POWERS - WAVE - shift[:, None]).abs().sum(1)

    problem = Problem(model, variables={"c": Real(None, None, size=6)}, parameters={"shift": (0, 1)})
    result = solve(problem, Local(), parameters={"shift": [0.5, -0.1]})
    assert abs(gap(result, least_by_linear_programming(each=True))).max() < 1e-6


@pytest.mark.parametrize(
    "step",
    [
        lambda p: (p / 10 <= 0.3) * 1.0,
        lambda p: (p / 49).floor(),
        lambda p: p // 0.1,
        lambda p: (0.1 * p * 3 + 0.1 <= 1) * 1.0,
    ],
)
def test_steps_fall_just_where_the_models_own_do(step):
    problem = Problem(lambda x, p: (x - step(p)) ** 2, variables={"x": (-1, 1000)}, parameters={"p": (0, 99)})
    result = solve(problem, Local(), parameters={"p": (cases := torch.arange(100.0).double())})
    assert result.path == "compiled" and torch.allclose(result.x["x"], step(cases).double(), atol=1e-6)


def test_a_write_through_numpy_is_recorded():
    def model(x):
        center = torch.zeros(1)
        center.numpy()[0] = 1e-7
        return (x - center) ** 2

    assert float(solve(Problem(model, variables={"x": (-2, 2)})).x["x"]) == pytest.approx(1e-7, rel=1e-3)


def test_an_output_that_is_only_reported_need_not_compile():
    def model(x):
        return {"f": (x - torch.arange(3)).square().sum(1), "largest": x.argmax(1)}

    result = solve(Problem(model, variables={"x": Real(-5, 5, size=3)}, minimize="f"))
    assert result.path == "compiled" and result.outputs["largest"] == 2


def test_a_model_that_stops_compiling_between_calls():
    bend = [torch.square]
    problem = Problem(lambda x: bend[0](x), variables={"x": (0.5, 3)})
    assert solve(problem).path == "compiled"
    bend[0] = torch.lgamma
    result = solve(problem)
    assert result.path == "autograd" and float(result.x["x"]) == pytest.approx(1.4616321)
