"""One contract for every solver and predictor, checked with a spy on the model."""

import functools
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nnopt
from nnopt import Status
from nnopt.problem import devices
from tests.helpers import SOLVERS, Spy, mixed_sizes, rebuilt

METHODS = {
    "multi_head": nnopt.MultiHead(steps=150, labels=200),
    "center_boundary": nnopt.CenterBoundary(samples=200, iterations=5),
}
BATCH = {"p": np.linspace(0, 2, 7), "q": np.linspace(1, 2, 28).reshape(7, 4)}


def answerer(name, problem):
    if name in SOLVERS:
        return lambda parameters=None, **options: nnopt.solve(problem, SOLVERS[name], parameters=parameters, **options)
    predictor = nnopt.train(problem, METHODS[name])
    return lambda parameters=None, **options: predictor.predict(parameters or {}, **options)


@pytest.fixture(scope="module", params=[*SOLVERS, *METHODS])
def trained(request):
    spy = Spy(mixed_sizes())
    return spy, answerer(request.param, spy.problem)


@pytest.fixture
def spied(trained):
    trained[0].calls.clear()
    return trained


def check_promises(spy, result):
    """The answer is the model's own, its verdict is right, and no call left the bounds."""
    problem, inputs = spy.problem, result.x | result.parameters
    again = spy.model(**{name: inputs[name] for name in spy.arguments})
    for name, value in result.outputs.items():
        assert value.dtype == torch.float64
        torch.testing.assert_close(value, again[name], rtol=1e-12, atol=1e-14)
    assert torch.equal(result.objective, result.outputs[problem.objective])
    assert torch.equal(result.feasible, result.violation <= 1e-8)
    for name, ends in problem.limits.items():
        for sign, end in zip((-1, 1), ends):
            if end is not None:
                assert np.all((sign * (again[name].numpy() - end) <= 1.01e-8 * np.abs(end))[result.feasible.numpy()])
    for name, variable in problem.variables.items():
        seen = spy.seen(name).numpy()
        assert np.all((seen >= variable.low) & (seen <= variable.high))
    assert spy.rows == result.evaluations.sum() or (result.path == "compiled" and spy.rows < result.evaluations.sum())


@pytest.mark.parametrize("refine", [False, True])
def test_answers_are_verified_and_counted(spied, refine):
    spy, answer = spied
    result = answer(BATCH, refine=refine)
    check_promises(spy, result)
    assert result.feasible.all()
    assert result.x["v"].shape == (7, 3) and result.outputs["pair"].shape == (7, 2)
    assert {
        len(getattr(result, name)) for name in ("status", "violation", "derivatives", "extrapolated", "history")
    } == {7}


def test_refined_answers_are_converged_and_do_not_lean_on_the_tolerance(spied):
    result = spied[1](BATCH)
    reference = nnopt.solve(mixed_sizes(), parameters=BATCH)
    assert set(result.status) == {Status.CONVERGED} and result.violation.max() <= 1e-12
    torch.testing.assert_close(result.objective, reference.objective, rtol=1e-6, atol=0)


def test_a_single_call_has_no_instance_axis(spied):
    result = spied[1]({"p": 0.3})
    assert result.x["a"].shape == result.objective.shape == result.feasible.shape == result.evaluations.shape == ()
    assert result.x["v"].shape == (3,) and result.status is Status.CONVERGED and result.history.shape[1] == 2
    assert spied[1]({"p": [0.3]}).objective.shape == (1,)


@pytest.mark.parametrize("budget", [1, 2, 5, 17, 60, 300])
@pytest.mark.parametrize("parameters", [{"p": [0.4]}, BATCH], ids=["one", "seven"])
def test_budget_is_a_hard_limit(spied, budget, parameters):
    spy, answer = spied
    result = answer(parameters, budget=budget)
    check_promises(spy, result)
    assert result.evaluations.max() <= budget
    assert budget > 2 or set(result.status) == {Status.BUDGET}


@pytest.mark.parametrize("budget", [1, 4, 40])
def test_never_worse_than_the_start(spied, budget):
    best = nnopt.solve(mixed_sizes(), parameters=BATCH)
    result = spied[1](BATCH, start=best.x, budget=budget, refine=False)
    assert result.feasible.all() and (result.objective <= best.objective).all()


def test_same_seed_same_answer_and_globals_untouched(spied):
    def state():
        return (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            random.getstate(),
            torch.get_default_dtype(),
            torch.get_num_threads(),
        )

    before = state()
    one, other = (spied[1](BATCH, seed=3, refine=False) for _ in range(2))
    assert torch.equal(one.x["v"], other.x["v"]) and state() == before and torch.is_grad_enabled()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_works_without_gradients_switched_on(spied, mode):
    with mode():
        assert spied[1]().status is Status.CONVERGED


def test_empty_batch(spied):
    result = spied[1]({"p": []})
    assert result.outputs["pair"].shape == (0, 2)
    assert result.x["v"].shape == (0, 3) and result.feasible.shape == (0,) and "0 of 0" in str(result)


def test_chunks_give_the_same_answers(spied, monkeypatch):
    whole = spied[1](BATCH)
    monkeypatch.setitem(devices.PIECE, "cpu", 2000)
    spied[0].calls.clear()
    chunked = spied[1](BATCH)
    check_promises(spied[0], chunked)
    torch.testing.assert_close(chunked.objective, whole.objective, rtol=1e-6, atol=0)


def test_a_passed_deadline_still_gives_an_answer(spied):
    result = spied[1](BATCH, seconds=1e-9)
    check_promises(spied[0], result)
    assert set(result.status) == {Status.DEADLINE}


@pytest.mark.parametrize("name", SOLVERS)
def test_callback_sees_progress_and_can_stop(name):
    seen = []
    result = nnopt.solve(
        mixed_sizes(), SOLVERS[name], callback=lambda progress: seen.append(progress) or progress.step == 3
    )
    assert result.status is Status.STOPPED and [progress.step for progress in seen] == [1, 2, 3]
    assert seen[0].evaluations < seen[-1].evaluations == result.evaluations
    assert seen[-1].best_objective == result.objective and "feasible_share" in seen[-1].metrics


def test_ctrl_c_carries_the_best_so_far():
    def interrupt(progress):
        if progress.step == 5:
            raise KeyboardInterrupt

    with pytest.raises(nnopt.Interrupted) as caught:
        nnopt.solve(mixed_sizes(), nnopt.Cuckoo(), callback=interrupt)
    assert caught.value.best.status is Status.STOPPED and caught.value.best.feasible


@pytest.mark.parametrize("name", ["policy", "annealing", "cuckoo"])
def test_seeds_are_independent_runs(name):
    batch = nnopt.solve(mixed_sizes(), SOLVERS[name], seed=[4, 9, 4], refine=False)
    assert batch.objective[0] == batch.objective[2] != batch.objective[1]


def test_a_deadline_ends_a_long_search(clock):
    clock.tick = 1e-3
    result = nnopt.solve(mixed_sizes(), nnopt.Cuckoo(iterations=10**9), seconds=1, refine=False)
    assert result.status is Status.DEADLINE and len(result.history) <= 257 and 1 <= clock.now < 1.02


def generated(seed, size, scales=(1, 1, 1)):
    """A convex problem with a curved limit and an offset parameter, in the given units."""
    x_unit, f_unit, g_unit = scales
    generator = torch.Generator().manual_seed(seed)
    center, normal = torch.randn(2, size, generator=generator, dtype=torch.float64)
    mix = torch.eye(size) + 0.3 * torch.randn(size, size, generator=generator, dtype=torch.float64)

    def model(first, rest, p):
        x = torch.cat([first[:, None] / x_unit, rest], 1)
        return {
            "f": f_unit * (1 + ((x - center) @ mix).square().sum(-1) + p * x[:, 0]),
            "g": g_unit * (x @ normal + 0.2 * x.square().sum(-1)),
        }

    variables = {"first": (-2 * x_unit, 3 * x_unit), "rest": nnopt.Real(-1, 2, size=size - 1)}
    return nnopt.Problem(
        model,
        variables=variables,
        parameters={"p": nnopt.Real(-0.2, 0.2, nominal=0)},
        minimize="f",
        limits={"g": (None, 0.3 * g_unit)},
    )


@pytest.mark.parametrize("name", SOLVERS)
@given(
    seed=st.integers(0, 10**6),
    size=st.integers(2, 6),
    budget=st.none() | st.integers(1, 400),
    refine=st.booleans(),
)
def test_generated_problems_keep_the_promises(name, seed, size, budget, refine):
    spy = Spy(generated(seed, size))
    result = answerer(name, spy.problem)({"p": [-0.1, 0.2]}, budget=budget, refine=refine, seed=seed)
    check_promises(spy, result)
    assert result.evaluations.max() <= (budget or np.inf)


@functools.cache
def trained_on_generated(name, seed):
    spy = Spy(generated(seed, 2 + seed))
    return spy, answerer(name, spy.problem)


@pytest.mark.parametrize("name", METHODS)
@given(seed=st.integers(0, 2), budget=st.none() | st.integers(1, 30), refine=st.booleans())
def test_generated_families_keep_the_promises(name, seed, budget, refine):
    spy, answer = trained_on_generated(name, seed)
    spy.calls.clear()
    result = answer({"p": [-0.1, 0.2, 0.9]}, budget=budget, refine=refine)
    check_promises(spy, result)
    assert result.extrapolated.tolist() == [False, False, True] and (budget or result.feasible.all())


@pytest.mark.parametrize("name", SOLVERS)
@given(seed=st.integers(0, 10**6), scales=st.tuples(*[st.sampled_from([1e-6, 1, 1e6])] * 3), zero=st.booleans())
def test_units_do_not_change_the_design(name, seed, scales, zero):
    problems = [generated(seed, 3, units) for units in ((1, 1, 1), scales)]
    plain, scaled = (nnopt.solve(rebuilt(p, limits={"g": (None, 0)}) if zero else p, SOLVERS[name]) for p in problems)
    assert scaled.feasible and plain.feasible
    assert float(scaled.x["first"] / scales[0]) == pytest.approx(float(plain.x["first"]), abs=1e-5)
    torch.testing.assert_close(scaled.x["rest"], plain.x["rest"], atol=1e-5, rtol=0)
