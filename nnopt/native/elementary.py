"""Small functions of lanes."""

import math

from nnopt.native.compiler import inlined
from nnopt.native.lanes import Lanes, Mask, exponent, larger, mantissa, smaller, where

LOG_TWO, ROOT_TWO = math.log(2), math.sqrt(2)


@inlined
def is_finite(a: Lanes) -> Mask:
    return abs(a) < math.inf


@inlined
def finite(a: Lanes) -> Lanes:
    """0 for NaN and infinity."""
    return where(abs(a) < math.inf, a, 0.0)


@inlined
def clamp(a: Lanes, low: Lanes, high: Lanes) -> Lanes:
    """`low` for NaN."""
    return smaller(larger(a, low), high)


@inlined
def log(a: Lanes) -> Lanes:
    """Of a positive number, to 12 digits: log m = 2 atanh((m − 1)/(m + 1)), for a mantissa m from √½ to √2."""
    m = mantissa(a)
    halved = m > ROOT_TWO
    m = where(halved, 0.5 * m, m)
    z = (m - 1) / (m + 1)
    q = z * z
    series = 2 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9 + q * (2 / 11 + q * (2 / 13))))))
    return z * series + LOG_TWO * (exponent(a) + where(halved, 1.0, 0.0))
