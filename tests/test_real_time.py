"""Warm starts, deadlines and compiled predictors. Every answer is judged again by the model itself."""

import copy
import io
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import nnopt
from experiments.references import meets_limits, sample
from nnopt import CenterBoundary, Local, MultiHead, Problem, Real, Simulator, Status, catalog, train
from tests.helpers import Spy, circle, mixed_sizes, rebuilt, two_wells

QUICK = MultiHead(steps=300, labels=600)


def rows_of(cases):
    count = len(next(iter(cases.values())))
    return [{name: value[row] for name, value in cases.items()} for row in range(count)]


@pytest.fixture(scope="module")
def steering():
    return train(catalog.reactor(steps=6), MultiHead(steps=600, labels=1500))


@pytest.fixture(scope="module")
def fast_beam(beam_predictor):
    return beam_predictor.compile()


def parked():
    """A final state of 0, whose terms all vanish; and a variable without bounds."""

    def model(x, u, first):
        before = torch.cat([first[:, None], x[:, :-1]], 1)
        return {"effort": u.square().sum(1), "gap": x - before - 0.3 * before.sin() - u, "last": x[:, -1]}

    variables, limits = {"x": Real(None, None, 4), "u": Real(-2, 2, 4)}, {"gap": (0, 0), "last": (0, 0)}
    return Problem(model, variables=variables, parameters={"first": (0.5, 2)}, minimize="effort", limits=limits)


def kinked():
    def model(x, p):
        return {"f": (x - p).abs().sum(-1) + x.square().sum(-1), "most": x.amax(-1)}

    variables, parameters = {"x": Real(-2, 2, 3)}, {"p": Real(-1, 1, 3)}
    return Problem(model, variables=variables, parameters=parameters, minimize="f", limits={"most": (None, 0.3)})


def widest():
    """Maximized, over decades, with a fixed variable, a matrix and a whole parameter."""

    def model(c, m, fixed, n, p):
        return {"gain": c.log() - (m - p[:, None, None]).square().sum((1, 2)), "use": c * n + fixed}

    variables = {"c": (1e-4, 10), "fixed": (1, 1), "m": Real(0, 1, (2, 2))}
    parameters = {"n": nnopt.Integer(1, 4), "p": (0.5, 1.5)}
    return Problem(model, variables=variables, parameters=parameters, maximize="gain", limits={"use": (None, 3)})


def with_parts():
    variables = {"x": (0, 2), "part": nnopt.Choice({"a": [1.0, 0.1], "b": [2.0, 0.3]})}
    return Problem(
        lambda x, part, p: (x * part[:, 0] - p) ** 2 + part[:, 1], variables=variables, parameters={"p": (1, 4)}
    )


@pytest.mark.parametrize(
    ("make", "method", "native"),
    [
        (mixed_sizes, QUICK, True),
        (lambda: circle(False), QUICK, True),
        (lambda: circle(True), QUICK, True),
        (two_wells, QUICK, True),
        (two_wells, MultiHead(heads=6, steps=200, labels=150), True),
        (parked, QUICK, True),
        (kinked, QUICK, True),
        (widest, QUICK, True),
        (catalog.welded_beam, CenterBoundary(samples=200, iterations=10), True),
        (mixed_sizes, MultiHead(steps=100, labels=300, network=torch.nn.Linear), True),
        (with_parts, MultiHead(steps=100, labels=100), False),
    ],
)
def test_compiled_answers_are_verified_optima_without_a_call_to_the_model(make, method, native):
    spy = Spy(make())
    fast, cases = train(spy.problem, method).compile(), sample(spy.problem, 12)
    if "n" in cases:
        cases["n"] = cases["n"].round()
    best, results, calls = nnopt.solve(make(), parameters=cases), [None], len(spy.calls)
    for case in rows_of(cases):
        results.append(fast.predict(case, start=results[-1]))
    assert all(str(result) and result.to_dict() for result in results[1:]) and len(spy.calls) == calls
    for result, case, optimum in zip(results[1:], rows_of(cases), best.objective):
        truth = nnopt.evaluate(make(), result, parameters=case)
        assert result.status is Status.CONVERGED and result.feasible and truth.feasible and meets_limits(truth)
        assert float(truth.objective) == pytest.approx(float(optimum), rel=1e-6, abs=1e-8)
        torch.testing.assert_close(result.outputs, truth.outputs, rtol=1e-9, atol=1e-12)
        torch.testing.assert_close(result.objective, truth.objective, rtol=1e-9, atol=1e-12)
    assert np.mean([hasattr(result, "row") for result in results[1:]]) >= 0.8 * native


def test_the_native_network_proposes_what_the_torch_one_does(fast_beam):
    machine, case = fast_beam._compiled._machine, {"load": 431.0, "max_area": 333.0}
    fast_beam.predict(case)
    proposed = torch.cat(list(fast_beam.propose(case).values()))
    assert machine._candidates.read("elements", 1)[:4, 0] == pytest.approx(proposed.numpy(), rel=1e-4)


def test_a_compiled_answer_is_a_result_like_any_other(beam_predictor, fast_beam):
    case = {"load": 500, "max_area": 280.0}
    ours, theirs = fast_beam.predict(case), beam_predictor.predict(case)
    fast_beam.predict({"load": 300.0})  # which must not write over it
    assert isinstance(ours, nnopt.Result) and ours.fields().keys() == theirs.fields().keys()
    for name in ("x", "outputs", "objective", "feasible", "violation", "extrapolated", "parameters", "gains"):
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), rtol=1e-6, atol=1e-8)
    assert ours.path == "compiled" and 1 <= ours.evaluations == ours.history[-1, 0] and "gains about" in str(ours)
    assert list(ours.to_frame().columns) == list(theirs.to_frame().columns)
    assert (twin := copy.deepcopy(ours)).to_dict() == ours.to_dict() and twin.gains == ours.gains


def test_results_can_be_sent_to_other_processes(steering):
    for result in (nnopt.solve(steering.problem), steering.compile().predict({})):
        assert result.gains and pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()


def test_batches_hopeless_cases_and_strange_ranges_work_when_compiled(beam_predictor, fast_beam):
    cases = {"load": [450.0, 2000.0, 700.0], "max_area": [300.0, 600.0, 20.0]}
    theirs = beam_predictor.predict(cases)
    assert theirs.feasible.tolist() == [True, True, False]
    for ours, row in [*zip(map(fast_beam.predict, rows_of(cases)), range(3)), (fast_beam.predict(cases), slice(None))]:
        assert torch.equal(ours.feasible, theirs.feasible[row]) and torch.equal(
            ours.extrapolated, theirs.extrapolated[row]
        )
        assert ((ours.objective / theirs.objective[row] - 1).abs() < 1e-6)[ours.feasible].all()


@pytest.mark.parametrize(
    "arguments",
    [
        {"parameters": {"load": float("nan")}},
        {"parameters": {"load": float("inf")}},
        {"parameters": {"lode": 400.0}},
        {"parameters": {"load": "400"}},
        {"parameters": {"load": None}},
        {"parameters": {"load": [[400.0]]}},
        {"parameters": [400.0]},
        {"parameters": {}, "start": {"h": 1000.0}},
        {"parameters": {}, "budget": 0},
        {"parameters": {}, "seed": -1},
    ],
    ids=str,
)
def test_a_compiled_predictor_refuses_what_a_plain_one_does(beam_predictor, fast_beam, arguments):
    with pytest.raises((ValueError, TypeError)) as expected:
        beam_predictor.predict(**arguments)
    with pytest.raises(expected.type) as raised:
        fast_beam.predict(**arguments)
    assert str(raised.value) == str(expected.value)


@pytest.mark.parametrize("budget", [1, 2, 5, 9, 40])
def test_a_compiled_predictor_keeps_its_budget(fast_beam, budget):
    for case in ({"load": 450.0}, {"load": 700.0, "max_area": 20.0}):
        assert 1 <= fast_beam.predict(case, budget=budget).evaluations <= budget


def test_threads_can_share_a_compiled_predictor(fast_beam):
    cases = [{"load": 300.0 + row} for row in range(300)]
    with ThreadPoolExecutor(4) as pool:
        together = [float(result.objective) for result in pool.map(fast_beam.predict, cases)]
    assert together == [float(fast_beam.predict(case).objective) for case in cases]


def test_a_compiled_predictor_is_a_snapshot_of_the_model_as_it_is_then():
    shift = torch.tensor(0.0, dtype=torch.float64)
    problem = Problem(lambda x, p: (x - p - shift) ** 2, variables={"x": (-3, 3)}, parameters={"p": (0, 1)})
    predictor = train(problem, MultiHead(steps=50, labels=50))
    before = predictor.compile()
    shift.fill_(1)
    answers = [
        each.predict(given).x["x"].sum()
        for each in (before, predictor.compile())
        for given in ({"p": 0.5}, {"p": [0.5]})
    ]
    assert answers == pytest.approx([0.5, 0.5, 1.5, 1.5], abs=1e-6)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (Simulator(lambda x, p: (x - p) ** 2), "Simulator"),
        (lambda x, p: torch.linalg.solve((2 + x)[:, None, None], p[:, None])[:, 0], "linalg_solve"),
        (lambda x, p: {"objective": (x - p) ** 2, "note": torch.stack([x, p], 1).sort().values}, "an output"),
    ],
)
def test_a_model_that_cannot_be_compiled_gets_the_cause(model, cause):
    problem = Problem(model, variables={"x": (-1, 1)}, parameters={"p": (0, 1)}, minimize="objective")
    with pytest.raises(ValueError, match=f"cannot be compiled.*{cause}"):
        train(problem, MultiHead(steps=10, labels=10), budget=2000).compile()


def test_multipliers_survive_a_file_and_a_second_training(steering, tmp_path):
    problem, cases = steering.problem, sample(steering.problem, 60)
    steering.save(tmp_path / "file")
    for predictor in (nnopt.Predictor.load(tmp_path / "file", problem), train(problem, QUICK, init=steering)):
        result, cold = predictor.predict(cases), nnopt.solve(problem, Local(), parameters=cases)
        assert result.evaluations.median() <= 6 < cold.evaluations.median() / 1.5


def test_unrefined_answers_meet_nonlinear_equalities_in_a_few_steps(steering):
    cases = sample(steering.problem, 200)
    best, raw = nnopt.solve(steering.problem, parameters=cases), steering.predict(cases, refine=False)
    assert meets_limits(raw)[best.feasible].all() and raw.evaluations.median() <= 6
    assert ((raw.objective / best.objective - 1)[best.feasible].abs() < 1e-4).all()


@pytest.mark.parametrize("compiled", [True, False])
def test_a_result_as_a_start_brings_its_multipliers(compiled):
    problem = catalog.reactor(steps=6)
    if not compiled:
        model = problem.model
        problem = rebuilt(problem, lambda **inputs: bool(inputs["u"].sum()) and model(**inputs))
    first, moved = nnopt.solve(problem, Local(), parameters={"T0": [324.0, 330.0]}), {"T0": [324.1, 329.9]}
    warm, plain = (nnopt.solve(problem, Local(), parameters=moved, start=start) for start in (first, first.x))
    assert (warm.status == Status.CONVERGED).all() and (warm.derivatives <= plain.derivatives / 1.5).all()
    torch.testing.assert_close(warm.objective, plain.objective, rtol=1e-7, atol=0)
    assert nnopt.solve(problem, Local(), parameters=moved, start=first[0]).feasible.all()


def test_the_answer_is_never_worse_than_a_start_in_another_basin():
    predictor = train(two_wells(), MultiHead(heads=1, steps=100), samples={"p": np.linspace(0.1, 0.4, 99)})
    rich = rebuilt(two_wells(), lambda x, p: (x**2 - 1) ** 2 - p * x)  # whose other well is the deeper
    object.__setattr__(predictor, "problem", rich)
    for each in (predictor, predictor.compile()):
        assert each.predict({"p": 0.25}).x["x"] < 0 < each.predict({"p": 0.25}, start={"x": 1.0}).x["x"]


def test_past_a_deadline_the_answer_is_the_proposal_and_not_a_stale_start(steering, clock):
    stale = steering.predict({"T0": [340.0] * 2, "target": 330.0, "c0": 0.6})
    cases, clock.tick = {"T0": [340.0] * 2, "target": 349.0, "c0": 0.6001}, 1.0
    late = steering.predict(cases, start=stale, seconds=0.5)
    assert not late.feasible.any() and (late.status == Status.DEADLINE).all()
    assert torch.equal(late.x["u"], steering.propose(cases)["u"][:, 0])
    assert (nnopt.evaluate(steering.problem, stale, parameters=cases).violation < late.violation).all()


def test_one_query_is_corrected_however_late_it_is(steering, clock):
    case, fast = {"T0": 340.0, "target": 349.0, "c0": 0.6}, steering.compile()
    best, clock.tick = steering.predict(case), 1.0
    for predictor in (steering, fast):
        late = predictor.predict(case, seconds=0.5)
        assert late.feasible and float(late.objective) == pytest.approx(float(best.objective), rel=1e-6)
    hopeless = fast.predict(case | {"T0": 352.0, "c0": 0.95}, seconds=0.5)
    assert not hopeless.feasible and hopeless.status is Status.DEADLINE and hopeless.violation > 0


def test_a_hopeless_case_is_given_up_once_its_starts_agree():
    result = nnopt.solve(catalog.reactor(), parameters={"T0": 352.0, "c0": 0.95})
    assert not result.feasible and result.evaluations < 6000


def test_measuring_on_the_users_cases(beam_predictor):
    cases = {"load": np.linspace(300, 690, 30), "max_area": np.r_[20, [300] * 29]}
    report, raw = beam_predictor.measure(cases), beam_predictor.predict(cases, refine=False)
    gaps = (raw.objective / nnopt.solve(catalog.ibeam(), parameters=cases).objective - 1)[1:]
    assert (report.instances, report.solvable, report.refined.feasible_share) == (30, 29, 1) and "30 " in str(report)
    assert report.raw.mean_gap == pytest.approx(float(gaps.mean()), abs=1e-7) and report.refined.worst_gap < 1e-6
    assert report.training_seconds == beam_predictor.report.training_seconds
    with pytest.raises(ValueError, match="no cases"):
        beam_predictor.measure({"load": []})


@pytest.mark.parametrize(("terminal", "callback"), [(True, None), (False, None), (True, lambda progress: None)])
def test_training_shows_its_progress_only_to_someone_watching(terminal, callback, monkeypatch, clock):
    screen, clock.tick = io.StringIO(), 0.01
    screen.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    train(two_wells(), MultiHead(steps=200, labels=50), callback=callback)
    lines = screen.getvalue().split("\r")
    if terminal and not callback:
        assert any("%" in line and "cases solved" in line for line in lines) and not lines[-2].strip()
    else:
        assert "Training" not in screen.getvalue()
