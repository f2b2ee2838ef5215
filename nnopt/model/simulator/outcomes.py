"""What a simulator's call gave: plain numbers by name, or the text of what went wrong."""

import math
import numbers
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from nnopt.model.simulator.journal import Outputs
from nnopt.problem.checks import Array, as_numbers
from nnopt.problem.limits import Shapes

Outcome = Outputs | str


class SimulatorError(RuntimeError):
    """A simulator fails wherever it is called."""


class WrongShape(ValueError):
    """A vectorized function's output has the wrong number of rows."""


def read_outcomes(value: Any, objective: str, rows: int | None) -> list[Outcome]:
    """One for each design, from what the function returned. `rows` is None unless it is vectorized."""
    named = value if isinstance(value, Mapping) else {objective: value}
    try:
        arrays = {name: _numbers(output, name, rows) for name, output in named.items()}
    except TypeError as error:
        return [str(error)] * (rows or 1)
    for name, array in arrays.items():
        if rows is not None and array.shape[:1] != (rows,):
            raise WrongShape(
                f"the simulator's output {name!r} must have shape ({rows},) or ({rows}, …), got {array.shape}"
            )
    if not arrays:
        return ["it returned no outputs"] * (rows or 1)
    if rows is None:
        return [{name: array.tolist() for name, array in arrays.items()}]
    return [dict(zip(arrays, row)) for row in zip(*(array.tolist() for array in arrays.values()))]


def _numbers(output: Any, name: str, rows: int | None) -> Array:
    """In a batch, an element that is no real number spoils only its own row."""
    what = f"the simulator's output {name!r}"
    try:
        if rows is not None and not isinstance(output, Tensor) and np.ndim(output):
            if np.iscomplexobj(output):
                output = np.where(np.imag(output) == 0, np.real(output), math.nan)
            elif np.asarray(output).dtype.kind in "OU":
                real = np.frompyfunc(lambda item: item if isinstance(item, numbers.Real) else math.nan, 1, 1)
                output = real(np.array(output, dtype=object)).astype(float)
        return as_numbers(output, what)
    except ValueError as error:
        raise TypeError(str(error)) from None


def described(error: BaseException) -> str:
    return traceback.format_exception_only(error)[-1].strip()


def fault(outcome: Outcome, objective: str | None) -> str | None:
    """Why the call has failed, if it has. An infinite output may still meet a limit, unless it is all there is."""
    if isinstance(outcome, str):
        return outcome
    flat = [
        number for value in outcome.values() for number in (np.ravel(value) if isinstance(value, list) else [value])
    ]
    if any(map(math.isnan, flat)):
        return "it returned NaN"
    if not any(map(math.isfinite, flat)) or outcome.get(objective or "") in (math.inf, -math.inf):
        return "it returned infinity"
    return None


def shapes_of(outputs: Outputs) -> Shapes:
    return {name: np.shape(value) if isinstance(value, list) else () for name, value in outputs.items()}
