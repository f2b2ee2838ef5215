"""`Lanes`: one number for each of WIDTH independent problems, in one vector register.

Compiled code is written as if for a single problem, with `where` in place of `if`. No lane ever reads another, so an
answer does not depend on its neighbors. These definitions say what each function means for one lane, and `extension`
gives the instructions for all of them.
"""

import math
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

WIDTH = 4

Lanes = Annotated[float, "lanes"]
Mask = bool  # a truth value for each lane, combined with & and |
Vector = Annotated[list[float], "vector"]  # of Lanes
# Arrays that all lanes share.
Numbers = Annotated[NDArray[np.float64], "numbers"]
Singles = Annotated[NDArray[np.float32], "singles"]
Indices = Annotated[NDArray[np.int32], "indices"]


def lanes(number: float) -> Lanes:
    return number


def where(mask: Mask, yes: Lanes, no: Lanes) -> Lanes:
    return yes if mask else no


def without(mask: Mask, excluded: Mask) -> Mask:
    return mask and not excluded


def in_any_lane(mask: Mask) -> bool:
    return mask


def larger(a: Lanes, b: Lanes) -> Lanes:
    """`b` if either is NaN."""
    return a if a > b else b


def smaller(a: Lanes, b: Lanes) -> Lanes:
    """`b` if either is NaN."""
    return a if a < b else b


def sqrt(a: Lanes) -> Lanes:
    return math.sqrt(a)


def floor(a: Lanes) -> Lanes:
    return math.floor(a)


def multiply_add(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """With one rounding, where the processor can."""
    return a * b + c


def exponent(a: Lanes) -> Lanes:
    """⌊log₂ a⌋, of a positive number."""
    return math.frexp(a)[1] - 1


def mantissa(a: Lanes) -> Lanes:
    """a / 2^exponent, from 1 to 2."""
    return 2 * math.frexp(a)[0]


def numbers_of(vector: Vector) -> Numbers:
    """The same memory, in which lane l of element i is at WIDTH · i + l."""
    return np.asarray(vector)


def widened(singles: Singles, first: int) -> Lanes:
    """WIDTH of them, one in each lane."""
    return float(singles[first])
