"""Users' arguments: checks whose errors name the thing, what was expected and what came, and settings in words."""

import dataclasses
import difflib
import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]


def as_numbers(value: Any, what: str) -> Array:
    """A number, list, array or tensor as a float64 array."""
    if isinstance(value, torch.Tensor) and not value.is_complex():
        return value.detach().to("cpu", torch.float64).numpy()
    if isinstance(value, np.ma.MaskedArray) and value.dtype.kind in "fiub":
        return np.where(np.ma.getmaskarray(value), np.nan, np.asarray(value, dtype=np.float64))
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{what} must have rows of equal length, got {value!r:.80}") from None
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{what} must be a number or an array of numbers, got {value!r:.80}")
    return array.astype(np.float64, copy=False)


def check_count(value: Any, what: str, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} must be a whole number, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{what} must be at least {least}, got {value}")


def check_positive(value: Any, what: str, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number, got {value!r}")
    if not (0 < float(value) <= most and math.isfinite(value)):
        expected = "positive and finite" if most == math.inf else f"above 0 and at most {most}"
        raise ValueError(f"{what} must be {expected}, got {value}")


def check_option(value: Any, what: str, options: Iterable[str]) -> None:
    if value not in (options := list(options)):
        raise unknown(what, value, options)


def unknown(what: str, name: Any, known: Iterable[str]) -> ValueError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    known = list(known)
    nearest = difflib.get_close_matches(str(name), known, n=1, cutoff=0.5)
    hint = f"; did you mean {nearest[0]!r}?" if nearest else "."
    return ValueError(f"unknown {what} {name!r}{hint} Expected one of: {', '.join(known) or '(none)'}")


def describe(method: Any) -> str:
    """A solver or training method by its name and, for a dataclass, the settings that are not the defaults."""
    if isinstance(description := getattr(method, "description", None), str):
        return description
    changed = []
    for field in dataclasses.fields(method) if dataclasses.is_dataclass(method) else ():
        value = getattr(method, field.name, field.default)
        if field.repr and repr(value) != repr(field.default) and not _same_number(value, field.default):
            changed.append(f"{field.name}={getattr(value, '__name__', None) or repr(value)}")
    return f"{type(method).__name__}({', '.join(changed)})"


def _same_number(value: Any, other: Any) -> bool:
    return isinstance(value, numbers.Real) and value == other
