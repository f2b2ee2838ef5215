"""`Problem`: the user's statement of what to optimize, checked as far as it can be without a call."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from nnopt.problem.checks import Array, as_numbers, check_positive, unknown
from nnopt.problem.parts import Part
from nnopt.problem.ranking import LEAST_TOLERANCE
from nnopt.problem.simulator import Simulator
from nnopt.problem.space import Space
from nnopt.problem.variables import Choice, Integer, Permutation, Real

End = str | Array | None
DEFAULT_TOLERANCE = 1e-8
MAX_VARIABLES, MAX_DISCRETE = 50_000, 5_000


class Problem:
    """A family of design problems.

    Args:
        model: a function of batched tensors that returns a dict of outputs, or a `Simulator`.
        variables: what may be chosen: `(low, high)`, `Real`, `Integer`, `Choice` or `Permutation`.
        parameters: what the world chooses, with the range on which a predictor is trained.
        minimize, maximize: the name of the objective.
        limits: `(low, high)` by output or variable. An end is None, a number, an array or a name.
        linear: outputs that are linear in the variables. It only buys speed.
        tolerance: the excess allowed, relative to each limit; or absolute values by output.
    """

    def __init__(
        self,
        model: Callable[..., Any] | Simulator,
        *,
        variables: Mapping[str, Any],
        parameters: Mapping[str, Any] | None = None,
        minimize: str | None = None,
        maximize: str | None = None,
        limits: Mapping[str, Any] | None = None,
        linear: Iterable[str] = (),
        tolerance: float | Mapping[str, float] = DEFAULT_TOLERANCE,
    ) -> None:
        self.model = model
        self.variables = _declare(variables, "variable")
        self.parameters = _declare(parameters or {}, "parameter")
        size = sum(len(variable.low) for variable in self.variables.values())
        if not 0 < size <= MAX_VARIABLES:
            raise ValueError(f"a problem needs from 1 to {MAX_VARIABLES:,} variables, got {size:,}")
        if (size := sum(len(v.low) for v in self.variables.values() if isinstance(v, Integer))) > MAX_DISCRETE:
            raise ValueError(f"a problem may have {MAX_DISCRETE:,} discrete variables, got {size:,}")
        for name, parameter in self.parameters.items():
            if name in self.variables:
                raise ValueError(f"the name {name!r} is used twice: as a variable and as a parameter")
            if isinstance(parameter, Permutation):
                raise TypeError(f"parameter {name!r} must be Real, Integer or Choice, got {parameter}")
            if not parameter.bounded:
                raise ValueError(f"parameter {name!r} must have a finite range, got {parameter}")
        if minimize is not None and maximize is not None:
            raise ValueError(f"give minimize or maximize, not both; got {minimize!r} and {maximize!r}")
        if not isinstance(minimize, str | None) or not isinstance(maximize, str | None):
            raise TypeError(f"minimize or maximize must be an output's name, got {minimize or maximize!r}")
        self.minimize, self.maximize = minimize, maximize
        self.objective, self.sign = (minimize, 1.0) if maximize is None else (maximize, -1.0)
        if not isinstance(limits, Mapping | None):
            raise TypeError(f"limits must be a dict of (low, high) by name, got {limits!r:.80}")
        self.limits = {name: _limit(name, ends) for name, ends in (limits or {}).items()}
        self.linear = (linear,) if isinstance(linear, str) else tuple(linear)
        self.tolerance = tolerance
        self.absolute = dict(tolerance) if isinstance(tolerance, Mapping) else {}
        self.relative = DEFAULT_TOLERANCE if isinstance(tolerance, Mapping) else tolerance
        check_positive(self.relative, "tolerance")
        self.relative = max(self.relative, LEAST_TOLERANCE)  # which is far below rounding already
        for name, value in self.absolute.items():
            if name not in self.limits:
                raise unknown("limit in tolerance:", name, self.limits)
            check_positive(value, f"the tolerance of {name!r}")
        self.arguments = _arguments(model, [*self.variables, *self.parameters])
        kinds = self.variables | self.parameters
        self._columns = {
            name: kind.columns for name, kind in kinds.items() if isinstance(kind, Choice) and kind.columns
        }
        ends = [end for pair in self.limits.values() for end in pair if isinstance(end, str)]
        self.judged_arguments = {self.objective, *self.limits, *ends} & set(self.arguments)
        self._spaces: dict[torch.device, tuple[Space, Space]] = {}
        self._memory: tuple[Any, list[Any]] = None, []
        self._aimed: dict[Any, list[Any]] = {}  # the memories of `aimed_at`'s copies

    def spaces(self, device: torch.device) -> tuple[Space, Space]:
        """The layouts of the variables and of the parameters."""
        if device not in self._spaces:
            with torch.inference_mode(False):
                self._spaces[device] = Space(self.variables, device), Space(self.parameters, device)
        return self._spaces[device]

    def with_parts(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The model's arguments, with each row of a table that has named columns as a `Part`."""
        named = self._columns.keys() & arguments.keys()
        return arguments | {name: Part(arguments[name], self._columns[name]) for name in named}

    def memory(self, device: torch.device) -> list[Any]:
        """Where runs keep what they have learned of the model. It is emptied if the objective or a limit changes."""
        if (key := (device, *self._terms())) != self._memory[0]:
            self._memory = key, []
        return self._memory[1]

    def _terms(self) -> tuple[Any, ...]:
        ends = [end.tobytes() if isinstance(end, np.ndarray) else end for pair in self.limits.values() for end in pair]
        return self.objective, self.sign, self.relative, self.linear, *self.absolute.items(), *self.limits, *ends

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_memory": (None, []), "_aimed": {}}

    def run_by(self, simulator: Simulator) -> Problem:
        """A copy whose simulator has the same function, but other settings, such as its workers."""
        problem = copy.copy(self)
        problem.model = simulator
        return problem

    @property
    def replications(self) -> int:
        """The calls that one design takes."""
        return self.model.replications if isinstance(self.model, Simulator) else 1

    @property
    def is_random(self) -> bool:
        return isinstance(self.model, Simulator) and self.model.random

    @contextmanager
    def remembering_calls(self) -> Iterator[Problem]:
        """For the block, a copy whose solves know one another's calls to a simulator."""
        if not isinstance(self.model, Simulator) or self.model.journal is not None:
            yield self
            return
        with TemporaryDirectory() as folder:
            yield self.run_by(replace(self.model, journal=Path(folder, "journal.sqlite"), version="this block"))

    @staticmethod
    def bound_on(name: str) -> str:
        """The parameter that `aimed_at` adds for an output."""
        return f"bound on {name}"

    def aimed_at(self, objective: str, sign: float, bounded: Mapping[str, float] = MappingProxyType({})) -> Problem:
        """A copy with another objective, which is minimized if its `sign` is positive.

        Each `bounded` name, with a sign of the same meaning, must be no worse than a new parameter.
        """
        limits: dict[str, Any] = dict(self.limits)
        for name, side in bounded.items():
            (low, high), bound = limits.get(name, (None, None)), self.bound_on(name)
            if (low if side < 0 else high) is None:
                limits[name] = (low, bound) if side > 0 else (bound, high)
            else:  # that side is taken, so the limit is stated the other way round
                limits[bound] = (name, None) if side > 0 else (None, name)
        problem = Problem(
            self.model,
            variables=self.variables,
            parameters=self.parameters | {self.bound_on(name): (-1, 1) for name in bounded},
            minimize=objective if sign > 0 else None,
            maximize=None if sign > 0 else objective,
            limits=limits,
            linear=self.linear,
            tolerance=self.tolerance,
        )
        # A model that takes **kwargs is not to see the new parameters.
        problem.arguments = self.arguments
        problem.judged_arguments &= set(self.arguments)
        key = torch.device("cpu"), *problem._terms()
        problem._memory = key, self._aimed.setdefault((key, *bounded), [])
        return problem

    def describe(self) -> dict[str, Any]:
        """What ties a saved predictor to this problem, as JSON values."""
        limits = {
            name: [str(end.tolist()) if isinstance(end, np.ndarray) else end for end in ends]
            for name, ends in self.limits.items()
        }
        return {
            "variables": [[name, variable.describe()] for name, variable in self.variables.items()],
            "parameters": [
                [name, kind.describe() if isinstance(kind, Choice) else list(kind.shape)]
                for name, kind in self.parameters.items()
            ],
            "objective": [self.objective, self.sign],
            "limits": limits,
            "linear": sorted(self.linear),
            "version": str(self.model.version) if isinstance(self.model, Simulator) else None,
        }

    def __repr__(self) -> str:
        goal = f"{'minimize' if self.sign > 0 else 'maximize'}={self.objective!r}"
        return f"Problem(variables={self.variables}, parameters={self.parameters}, {goal})"


def _declare(declared: Mapping[str, Any], what: str) -> dict[str, Real]:
    if not isinstance(declared, Mapping):
        raise TypeError(f"{what}s must be a dict by name, got {declared!r:.80}")
    variables = {}
    for name, kind in declared.items():
        if not isinstance(name, str):
            raise TypeError(f"a {what}'s name must be a string, got {name!r}")
        if not isinstance(kind, Real) and not (isinstance(kind, tuple | list) and len(kind) == 2):
            raise TypeError(f"{what} {name!r} must be (low, high) or a Real, Integer, …; got {kind!r:.80}")
        try:
            variables[name] = kind if isinstance(kind, Real) else Real(*kind)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{what} {name!r}: {error}") from None
    return variables


def _limit(name: str, ends: Any) -> tuple[End, End]:
    if not isinstance(ends, tuple | list) or len(ends) != 2:
        raise TypeError(f"limit {name!r} must be (low, high), with None for an open end; got {ends!r:.80}")
    low, high = (end if isinstance(end, str | None) else as_numbers(end, f"limit {name!r}").copy() for end in ends)
    for end, impossible in ((low, np.inf), (high, -np.inf)):
        if isinstance(end, np.ndarray) and (np.isnan(end) | (end == impossible)).any():
            raise ValueError(f"limit {name!r} must not be NaN or {impossible}, got {ends!r:.80}")
    if isinstance(low, np.ndarray) and isinstance(high, np.ndarray):
        if low.ndim and high.ndim and low.shape != high.shape:
            raise ValueError(f"the ends of limit {name!r} must have one shape, got {low.shape}, {high.shape}")
        if (low > high).any():
            raise ValueError(f"limit {name!r} is reversed: expected low <= high, got {ends!r:.80}")
    return low, high


def _arguments(model: Any, names: list[str]) -> list[str]:
    """The names that the model's signature asks for."""
    function = model.function if isinstance(model, Simulator) else model
    if not callable(function):
        raise TypeError(f"model must be a function or a Simulator, got {model!r:.80}")
    signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    seeded = isinstance(model, Simulator) and model.random
    if seeded and "seed" in names:
        raise ValueError("the name 'seed' is used twice: a simulator's `seed` argument is its random seed")
    for name, argument in signature.parameters.items():
        needed = argument.default is argument.empty and "VAR" not in argument.kind.name
        if needed and name not in names and not (seeded and name == "seed"):
            raise unknown("variable or parameter in the model's signature:", name, names)
    if any(argument.kind is argument.VAR_KEYWORD for argument in signature.parameters.values()):
        return names
    return [name for name in names if name in signature.parameters]


def check_problem(problem: Any) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be an nnopt.Problem, got {problem!r:.80}")
