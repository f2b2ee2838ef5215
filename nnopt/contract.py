"""The tests that every solver and training method must pass, for authors to run on their own.

They use nothing but the public interface, and watch the model itself. The problems have a different size on every
axis, so that a mistake in broadcasting shows.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnopt.engine.result import Result
from nnopt.engine.status import Status
from nnopt.prediction.train import train
from nnopt.prediction.training import Method
from nnopt.problem.definition import Problem
from nnopt.problem.simulator import Simulator
from nnopt.problem.variables import Choice, Integer, Permutation, Real
from nnopt.solvers.protocol import Solver
from nnopt.solvers.solve import solve

BUDGETS = (1, 17, 100)
# A solver must do as well as the best of this many random designs, with this many times as many evaluations.
SAMPLED, ADVANTAGE = 15, 20
POOR_START = {"a": -1.5, "v": [-0.5, 2, 3]}  # feasible, but easy to beat, so that two searches do not tie at it
INDEPENDENT = 500  # evaluations, in which instances that mix would show it
TRAINING_BUDGETS = (100, 20_000)
CASES = {"p": np.linspace(0, 2, 7), "q": np.linspace(1, 2, 35).reshape(7, 5)}
TOLERANCE = 1.01e-8


class ContractError(AssertionError):
    """A solver or training method breaks a promise."""


def check_solver(solver: Solver | None, *, discrete: bool = True, black_box: bool = True) -> None:
    """Raises an AssertionError that names the first promise broken, or the solver's own error with a note of where.

    Args:
        discrete: also try integers, choices and a permutation.
        black_box: also try a `Simulator`.
    """
    kinds = [_Spy("a smooth problem"), _Spy("a maximized problem that is undefined in part of its box", hostile=True)]
    kinds += [_Spy("a problem with every kind of variable", discrete=True)] if discrete else []
    kinds += [_Spy("a simulator", black_box=True)] if black_box else []
    for spy in kinds:
        answer = partial(solve, spy.problem, solver)
        _check_answers(spy, answer, BUDGETS[:2] if spy.black_box else BUDGETS)
        if not spy.black_box:
            _check_searches(spy, answer)
    _check_independence(kinds[0], partial(solve, kinds[0].problem, solver))
    with _trying("a callback that stops the run at its first step"):
        result = solve(kinds[0].problem, solver, budget=10_000, callback=lambda progress: True)
        _require(result.status is Status.STOPPED, "a solver must yield after each step, so that it can be stopped")


def check_method(method: Method | None) -> None:
    """The same for a training method and the predictor that it gives. Give it settings that train quickly."""
    spy = _Spy("a smooth family")
    for budget in TRAINING_BUDGETS:
        with _trying(f"training on {spy.name} with budget={budget}"), _globals_untouched():
            spy.clear()
            predictor = train(spy.problem, method, budget=budget)
            _require(spy.rows <= budget, f"the model received {spy.rows} rows")
            spy.check_calls()
            again = train(spy.problem, method, budget=budget)
            same = torch.equal(predictor.propose(CASES)["v"], again.propose(CASES)["v"])
            _require(same, "the same seed must give the same predictor; does the method keep anything between runs?")
    _check_answers(spy, predictor.predict, BUDGETS)


def _check_answers(spy: _Spy, answer: Callable[..., Result], budgets: tuple[int, ...]) -> None:
    for budget in budgets:
        for refine, parameters in ((False, CASES), (True, {"p": [0.4]})):
            with _trying(f"{spy.name}, {len(parameters['p'])} instance(s), budget={budget}, refine={refine}"):
                spy.clear()
                result = answer(parameters=parameters, budget=budget, refine=refine)
                spy.check(result)
                _require(result.evaluations.max() <= budget, "an instance has used more than its budget")
    with _trying(f"{spy.name}, twice with one seed"), _globals_untouched():
        first, second = (answer(parameters=CASES, budget=budgets[-1], refine=False, seed=3) for _ in range(2))
        _require(
            torch.equal(first.x["v"], second.x["v"]) and torch.equal(first.evaluations, second.evaluations),
            "the same seed must give the same answer; draw random numbers from what you are given, and keep no state",
        )
    with _trying(f"{spy.name}, from a start"):
        better = answer(parameters=CASES, start=first.x, budget=budgets[-1], refine=False, seed=4)
        kept = better.feasible & (spy.problem.sign * (better.objective - first.objective) <= 0)
        _require((kept | ~first.feasible).all(), "an answer is worse than its start")


def _check_independence(spy: _Spy, answer: Callable[..., Result]) -> None:
    with _trying(f"{spy.name}, with other seeds for the other instances"):
        one, other = (answer(seed=seeds, budget=INDEPENDENT, refine=False) for seeds in ([0, 1, 2], [3, 1, 4]))
        same = torch.allclose(one.x["v"][1], other.x["v"][1], rtol=0, atol=1e-6)
        _require(same, "an instance's answer depends on the others; never index or reduce over the first axis")


def _check_searches(spy: _Spy, answer: Callable[..., Result]) -> None:
    """Most instances must beat a little random sampling, which a solver that has a sign or an axis wrong does not."""
    with _trying(f"{spy.name}, beside {SAMPLED} random designs"):
        ours = answer(parameters=CASES, start=POOR_START, budget=ADVANTAGE * SAMPLED, refine=False, seed=range(7))
        theirs = solve(
            spy.problem,
            _Sampling(),
            parameters=CASES,
            start=POOR_START,
            budget=SAMPLED,
            refine=False,
            seed=range(7, 14),
        )
        ahead = ours.feasible & (~theirs.feasible | (spy.problem.sign * (ours.objective - theirs.objective) < 0))
        _require(ahead.double().mean() > 0.5, f"it did no better with {ADVANTAGE} times as many evaluations")


class _Sampling:
    def search(self, search: Any) -> Any:
        while True:
            search.evaluate(search.uniform(SAMPLED))
            yield


class _Spy:
    """A problem whose model keeps every row that it receives."""

    def __init__(self, name: str, hostile: bool = False, discrete: bool = False, black_box: bool = False) -> None:
        self.name, self.hostile, self.black_box = name, hostile, black_box
        self.calls: list[dict[str, Tensor]] = []
        variables: dict[str, Any] = {"a": (-2, 3), "v": Real([-1, -2, -3], [2, 3, 4])}
        if discrete:
            variables |= {"n": Integer(-1, 4, size=2), "part": Choice([0.1, 0.5, 2]), "order": Permutation(4)}
        self.problem = Problem(
            Simulator(self._simulate, vectorized=True) if black_box else self._call,
            variables=variables,
            parameters={"p": Real(0, 2, nominal=1), "q": Real(1, 2, size=5, nominal=1.5)},
            minimize=None if hostile else "goal",
            maximize="goal" if hostile else None,
            limits={"pair": (None, [1.2, 5.0]), "total": (0.5, 3.5)},
        )

    def outputs(self, a: Tensor, v: Tensor, p: Tensor, q: Tensor, **discrete: Tensor) -> dict[str, Tensor]:
        cost = (a - p) ** 2 + (v - 1).square().sum(-1) + 0.1 * a * v[:, 0]
        if discrete:
            misplaced = discrete["order"][:, 0].double()
            cost = cost + 0.1 * ((discrete["n"] - 2.2).square().sum(-1) + discrete["part"] + misplaced)
        goal = -cost - 1e-3 * (v[:, 2] + 2).sqrt() if self.hostile else cost
        return {"goal": goal, "pair": v[:, :2] * q[:, 1:3], "total": v.sum(-1) + a}

    def _call(self, **inputs: Tensor) -> dict[str, Tensor]:
        self.calls.append({name: value.detach().clone() for name, value in inputs.items()})
        return self.outputs(**inputs)

    def _simulate(self, **inputs: Any) -> dict[str, Any]:
        outputs = self._call(**{name: torch.from_numpy(value) for name, value in inputs.items()})
        return {name: value.numpy() for name, value in outputs.items()}

    @property
    def rows(self) -> int:
        return sum(len(call["a"]) for call in self.calls)

    def clear(self) -> None:
        self.calls.clear()

    def check_calls(self) -> None:
        for name, variable in self.problem.variables.items():
            seen = torch.cat([call[name] for call in self.calls]).numpy()
            try:
                codes = variable.encode(seen, name)
            except ValueError as error:
                raise ContractError(f"the model received a value that is not allowed: {error}") from None
            _require(((codes >= variable.low) & (codes <= variable.high)).all(), f"{name!r} left its bounds")

    def check(self, result: Result) -> None:
        """The answer is the model's own, its verdict is right, and every call was allowed and counted."""
        self.check_calls()
        counted = int(result.evaluations.sum())
        # Rows of a compiled copy count too.
        _require(
            self.rows <= counted if result.path == "compiled" else self.rows == counted,
            f"the model received {self.rows} rows, but {counted} were counted",
        )
        true = self.outputs(**result.x, **result.parameters)
        for name, value in result.outputs.items():
            _require(torch.allclose(value, true[name], 1e-12, 1e-14, equal_nan=True), f"{name!r} is not the model's")
        meets = true["goal"].isfinite().numpy()
        for name, ends in self.problem.limits.items():
            for sign, end in zip((-1, 1), ends):
                if isinstance(end, np.ndarray):
                    within = sign * (true[name].numpy() - end) <= TOLERANCE * np.abs(end)
                    meets &= within.reshape(len(meets), -1).all(1)
        _require(np.array_equal(result.feasible.numpy(), meets), "`feasible` is not what the model's outputs say")


def _require(condition: Any, promise: str) -> None:
    if not condition:
        raise ContractError(promise)


@contextmanager
def _trying(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This was on {what}.")
        raise


@contextmanager
def _globals_untouched() -> Iterator[None]:
    def state() -> list[Any]:
        generators = [torch.get_rng_state().tolist(), repr(np.random.get_state()), random.getstate()]
        return [*generators, torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled()]

    before = state()
    yield
    _require(state() == before, "a global generator or a setting of PyTorch has changed; use search.uniform or .normal")
