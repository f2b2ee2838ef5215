"""`Result`: the verified answer of `solve`, `predict` and `evaluate`."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnopt.engine.implicit import Optima, Optimum, followed_codes, gains_by_limit
from nnopt.engine.status import Status
from nnopt.engine.summary import Grounds, summarize
from nnopt.problem.batches import on_host
from nnopt.problem.checks import Array
from nnopt.problem.definition import Problem
from nnopt.problem.space import column_names


@dataclass(repr=False, eq=False)
class Result:
    """Every field down to `unrefined` has a leading instance axis if, and only if, the call was a batch."""

    x: dict[str, Tensor]
    outputs: dict[str, Tensor]
    objective: Tensor
    violation: Tensor
    feasible: Tensor
    status: Any  # a Status, or for a batch a NumPy array of them
    evaluations: Tensor
    derivatives: Tensor
    extrapolated: Tensor
    proven: Tensor  # every design was tried, so that none is better
    standard_errors: dict[str, Tensor]  # of a random simulator's outputs
    history: Tensor  # (T, 2): evaluations, and the best feasible objective by then or NaN
    unrefined: Tensor | None  # if a refinement ran: the solver's own best feasible objective, or NaN
    solver: str
    seconds: float
    failures: int  # simulator calls that failed
    first_failure: str | None
    outage: str | None  # the error of a simulator that stopped working, which ended the run
    replays: int  # simulator calls that a journal answered
    path: str  # how the search reached the model: "compiled", "autograd", or only by "calls"
    obstacle: str | None  # what keeps a torch model from being compiled
    problem: Problem
    _grounds: Grounds
    _index: Any = None  # of the DataFrame that the instances came from

    @property
    def batched(self) -> bool:
        return self.objective.ndim == 1

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The parameter values that were used, nominal ones included."""
        codes = self._grounds.parameters
        values = self.problem.spaces(codes.device)[1].decode(codes)
        return values if self.batched else {name: value[0] for name, value in values.items()}

    @property
    def labels(self) -> dict[str, Any]:
        """The chosen parts, for each `Choice` made from a table."""
        chosen = self.problem.spaces(self._grounds.x.device)[0].labels(self._grounds.x)
        return {name: labels.tolist() if self.batched else labels.tolist()[0] for name, labels in chosen.items()}

    @property
    def governing(self) -> Any:
        """The limit that is broken the most, or else used the most, such as "stress[3]"; for a batch, a list."""
        limits, names = self._grounds.limits, [""] * self._grounds.x.shape[1]
        if limits is not None and limits.count:
            labels = np.array([*(side.label for side in limits.sides), ""], dtype=object)
            names = labels[on_host(limits.governing(_optima(self).values))].tolist()
        return names if self.batched else names[0]

    @cached_property
    def gains(self) -> dict[str, Tensor]:
        """By limit: the objective's change per unit of relaxing it, or of raising an equality. NaN if unknown."""
        if (limits := self._grounds.limits) is None:
            return {}
        gains = gains_by_limit(limits, _optima(self))
        return gains if self.batched else {name: value[0] for name, value in gains.items()}

    def __len__(self) -> int:
        if not self.batched:
            raise TypeError("this result is of a single instance, not a batch, so it has no rows")
        return len(self.objective)

    def __bool__(self) -> bool:
        """Always True, as for any object; whether a design is good is in `feasible`."""
        return True

    def __getitem__(self, rows: Any) -> Result:
        """One instance of a batch by its position; or by a slice, a mask or a list of positions, a smaller batch.

        What concerns the whole call, such as `seconds` and `failures`, stays as it is.
        """
        if isinstance(rows, str | tuple):
            raise TypeError(
                f"a result's rows go by position, got {rows!r}; for a value, use .x[name] or .outputs[name]"
            )
        chosen = np.asarray(np.arange(len(self))[rows.cpu().numpy() if isinstance(rows, Tensor) else rows])
        if chosen.ndim > 1:
            raise IndexError(f"a result has one axis of rows, got an index of shape {chosen.shape}")
        at = torch.from_numpy(chosen).to(self.objective.device)
        return replace(
            self,
            x={name: value[at] for name, value in self.x.items()},
            outputs={name: value[at] for name, value in self.outputs.items()},
            objective=self.objective[at],
            violation=self.violation[at],
            feasible=self.feasible[at],
            status=self.status[chosen],
            evaluations=self.evaluations[at],
            derivatives=self.derivatives[at],
            extrapolated=self.extrapolated[at],
            proven=self.proven[at],
            standard_errors={name: value[at] for name, value in self.standard_errors.items()},
            history=self.history[at],
            unrefined=None if self.unrefined is None else self.unrefined[at],
            _grounds=self._grounds.among(at.view(-1)),
            _index=None if self._index is None else self._index[chosen.reshape(-1)],
        )

    def columns(self, extrapolated: bool = True) -> dict[str, Array]:
        """As a table with a row for each instance: parameters, variables, outputs, `feasible`, `status`, `governing`.

        A vector has a column for each element, and a part goes by its label.
        """
        named: dict[str, Any] = self.parameters | self.x | self.outputs
        named |= {f"{name}_standard_error": error for name, error in self.standard_errors.items()}
        for space, codes in zip(self.problem.spaces(self._grounds.x.device), self._grounds[:2]):
            named |= {name: labels if self.batched else labels[0, ...] for name, labels in space.labels(codes).items()}
        marks: dict[str, Any] = {"extrapolated": self.extrapolated} if extrapolated else {}
        statuses = [status.name for status in self.status] if self.batched else self.status.name
        marks |= {"feasible": self.feasible, "status": np.array(statuses, dtype=str)}
        marks |= {"governing": np.array(self.governing, dtype=object)} if self.problem.limits else {}
        named = {f"{name}_value" if name in marks else name: value for name, value in named.items()}
        count, columns = len(self) if self.batched else 1, dict[str, Array]()
        for name, value in (named | marks).items():
            array = on_host(value) if isinstance(value, Tensor) else value
            titles = column_names(name, array.shape[1:] if self.batched else array.shape)
            columns.update(zip(titles, array.reshape(count, len(titles)).T))
        return columns

    def to_frame(self) -> Any:
        """`columns` as a pandas DataFrame. If the instances came from one, it has the same index."""
        try:
            import pandas
        except ImportError as error:
            raise ImportError("to_frame needs pandas: pip install pandas") from error
        return pandas.DataFrame(self.columns(), index=self._index)

    def fields(self) -> dict[str, Any]:
        names = [name for name in self.__dataclass_fields__ if name != "problem" and name[0] != "_"]
        return {name: getattr(self, name) for name in [*names, "parameters", "labels", "governing"]}

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values."""
        return {name: plain(value) for name, value in self.fields().items()}

    def __repr__(self) -> str:
        with torch.no_grad():
            return summarize(self, self._grounds)


def codes_of(result: Result) -> Tensor:
    """Its designs (D, N)."""
    return result._grounds.x


def multipliers_of(result: Result) -> Tensor | None:
    """(M or more, N), if any instance has them."""
    limits, multipliers = result._grounds.limits, result._grounds.multipliers
    if limits is None or multipliers is None or multipliers.isnan().all(1).any():
        return None
    values = _optima(result).values
    return limits.complementary(values, multipliers, values[limits.objective_row].abs() + 1e-3 * limits.spread)[0]


def carrying_gradients(result: Result, parameters: Any) -> Result:
    """With `x`, `objective` and `outputs` followed by autograd, if any of the user's `parameters` requires that."""
    grounds, limits = result._grounds, result._grounds.limits
    if limits is None or (followed := followed_codes(result.problem, parameters, grounds.parameters)) is None:
        return result
    x, values = Optimum.apply(*followed, _optima(result))  # type: ignore[no-untyped-call]
    x, values = (x, values) if result.batched else (x[:, 0], values[:, 0])
    space = result.problem.spaces(x.device)[0]
    return replace(result, x=space.decode(x), outputs=limits.unstack(values), objective=values[limits.objective_row])


def _optima(result: Result) -> Optima:
    grounds, named = result._grounds, result.outputs | result.x | result.parameters
    assert grounds.limits is not None
    values = grounds.limits.stack(named if result.batched else {name: value[None] for name, value in named.items()})
    converged = torch.from_numpy(np.atleast_1d(result.status) == Status.CONVERGED).to(values.device)
    return Optima(grounds.model, grounds.x, grounds.parameters, values.detach(), grounds.multipliers, converged)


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
        array = on_host(value)
        return np.where(np.isfinite(array), array, None).tolist()  # type: ignore[call-overload]
    if isinstance(value, np.ndarray):
        return [plain(item) for item in value]
    if isinstance(value, Status):
        return value.name
    return None if isinstance(value, float) and not math.isfinite(value) else value
