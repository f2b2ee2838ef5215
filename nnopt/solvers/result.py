"""`Result`: the verified answer of `solve` and `predict`."""

import enum
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from nnopt.problem.checks import Array
from nnopt.problem.definition import Problem
from nnopt.problem.limits import Limits
from nnopt.problem.variables import Choice
from nnopt.solvers.gains import Sensitivity
from nnopt.solvers.summary import summarize


class Status(enum.IntEnum):
    """Why work on an instance ended. Whether its design is feasible is a separate matter."""

    CONVERGED = 0  # tested to be a local optimum; nothing claims a global one
    FINISHED = 1  # the method's own rule
    BUDGET = 2
    DEADLINE = 3
    STOPPED = 4  # by the callback, Ctrl-C or a simulator's outage
    UNDEFINED = 5  # no design could be evaluated

    def __str__(self) -> str:
        return self.name


@dataclass(repr=False, eq=False)
class Result:
    """Every field down to `history` has a leading instance axis if, and only if, the call was a batch."""

    x: dict[str, Tensor]
    outputs: dict[str, Tensor]
    objective: Tensor
    violation: Tensor
    feasible: Tensor
    status: Any  # a Status, or for a batch a NumPy array of them
    evaluations: Tensor
    derivatives: Tensor
    extrapolated: Tensor
    standard_errors: dict[str, Tensor]  # of a random simulator's outputs
    history: Tensor  # (T, 2): evaluations, and the best feasible objective by then or NaN
    solver: str
    seconds: float
    failures: int  # simulator calls that failed
    first_failure: str | None
    outage: str | None  # the error of a simulator that stopped working, which ended the run
    replays: int  # simulator calls that a journal answered
    problem: Problem
    _limits: Limits | None
    _sensitivity: Sensitivity | None  # of a single instance that has converged
    _codes: Tensor  # (D, N)
    _parameters: Tensor  # (P, N)

    @property
    def batched(self) -> bool:
        return self.objective.ndim == 1

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The parameter values that were used, nominal ones included."""
        space = self.problem.spaces(self._parameters.device)[1]
        return {name: v if self.batched else v[0] for name, v in space.decode(self._parameters).items()}

    @property
    def labels(self) -> dict[str, Any]:
        """The chosen parts, for each `Choice` made from a dict."""
        space, labels = self.problem.spaces(self._codes.device)[0], {}
        for name, variable in self.problem.variables.items():
            if isinstance(variable, Choice) and variable.labels:
                codes = self._codes[space.slices[name]].T.long().cpu().numpy().reshape(-1, *variable.shape)
                chosen = np.array(variable.labels, dtype=object)[codes].tolist()
                labels[name] = chosen if self.batched else chosen[0]
        return labels

    def fields(self) -> dict[str, Any]:
        names = [name for name in self.__dataclass_fields__ if name != "problem" and name[0] != "_"]
        return {name: getattr(self, name) for name in [*names, "parameters", "labels"]}

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values."""
        return {name: plain(value) for name, value in self.fields().items()}

    def __repr__(self) -> str:
        return summarize(self)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, carrying the best `Result` or `Predictor` so far."""

    def __init__(self, best: Any) -> None:
        super().__init__("interrupted; the best so far is in this exception's `best`")
        self.best = best


def plain(value: Any) -> Any:
    """As a JSON value. A number that is NaN or infinite becomes None."""
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, Tensor):
        array = value.cpu().numpy()
        return np.where(np.isfinite(array), array, None).tolist()  # type: ignore[call-overload]
    if isinstance(value, np.ndarray):
        return [plain(item) for item in value]
    if isinstance(value, Status):
        return value.name
    return None if isinstance(value, float) and not math.isfinite(value) else value


STATUSES: Array = np.array(list(Status), dtype=object)
