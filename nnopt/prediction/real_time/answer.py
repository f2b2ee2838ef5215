"""`Answer`: a `Result` that makes each tensor only when it is read, since each costs as much as a Newton step."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnopt.engine.result import Result
from nnopt.engine.status import Status
from nnopt.prediction.real_time.kernels import FEASIBLE
from nnopt.problem.checks import Array

Places = dict[str, tuple[slice, tuple[int, ...]]]  # in a row, with their shapes


class Key(NamedTuple):
    """To the rows of one compiled predictor."""

    x: Places
    outputs: Places
    objective: int
    whole: Callable[[Answer], Result]


class Answer(Result):
    def __init__(self, key: Key, row: Array, status: Status, seconds: float) -> None:
        self.key, self.row, self.status, self.seconds = key, row, status, seconds

    def _named(self, places: Places) -> dict[str, Tensor]:
        return {name: torch.from_numpy(self.row[rows].reshape(shape)) for name, (rows, shape) in places.items()}

    @cached_property
    def x(self) -> dict[str, Tensor]:  # type: ignore[override]
        return self._named(self.key.x)

    @cached_property
    def outputs(self) -> dict[str, Tensor]:  # type: ignore[override]
        return self._named(self.key.outputs)

    @cached_property
    def objective(self) -> Tensor:  # type: ignore[override]
        return torch.from_numpy(self.row[self.key.objective, ...])

    @cached_property
    def feasible(self) -> Tensor:  # type: ignore[override]
        """The kernel's verdict errs on the safe side, so its no is not the last word."""
        return torch.from_numpy(self.row[FEASIBLE, ...].astype(bool)) if self.row[FEASIBLE] else self._whole.feasible

    @cached_property
    def _whole(self) -> Result:
        return self.key.whole(self)

    def __getattr__(self, name: str) -> Any:
        if name not in Result.__dataclass_fields__:
            raise AttributeError(f"'Result' object has no attribute {name!r}")
        return getattr(self._whole, name)

    def __reduce__(self) -> Any:
        return copy.copy, (self._whole,)
