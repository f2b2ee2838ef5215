"""PyTorch's elementwise operations, by their names in ATen, as expressions of one element of each argument.

Numbers among the arguments come as constant nodes too. A truth value is 0 or 1.
"""

import math
from collections.abc import Callable
from typing import Any

from nnopt.model.compiled.graph import ONE, SEAM, ZERO, Graph, Untraceable
from nnopt.native import tape as op

Rule = Callable[..., int]


def _primitive(kind: int) -> Rule:
    return lambda g, *operands: g.node(kind, *operands)


maximum, minimum, exp, log, sqrt, absolute = map(_primitive, (op.MAX, op.MIN, op.EXP, op.LOG, op.SQRT, op.ABS))
greater, at_least, equal, floor = map(_primitive, (op.GT, op.GE, op.EQ, op.FLOOR))


def truth(g: Graph, a: int) -> int:
    return g.sub(ONE, equal(g, a, ZERO))


def _ceil(g: Graph, a: int) -> int:
    return g.neg(floor(g, g.neg(a)))


def truncated(g: Graph, a: int) -> int:
    return g.where(greater(g, ZERO, a), _ceil(g, a), floor(g, a))


def _divided(g: Graph, a: int, b: int, rounding_mode: str | None = None) -> int:
    if rounding_mode is None:
        return g.div(a, b)
    if rounding_mode == "trunc":
        return truncated(g, g.node(op.DIV, a, b))
    # The quotient may have been rounded up to a whole number, as 1 / 0.1 is. The exact remainder shows that.
    whole = floor(g, g.node(op.DIV, a, b))
    return g.sub(whole, greater(g, ZERO, g.mul(g.node(op.FUSED, g.neg(whole), b, a), b)))


def _clamp(g: Graph, a: int, min: int | None = None, max: int | None = None) -> int:
    a = a if min is None else maximum(g, a, min)
    return a if max is None else minimum(g, a, max)


def _sigmoid(g: Graph, a: int) -> int:
    # The exponential never overflows, so a far tail keeps its digits and its derivatives.
    above = g.node(op.GE, a, ZERO, SEAM)
    small = exp(g, g.where(above, g.neg(a), a))
    return g.div(g.where(above, ONE, small), g.shift(small, 1))


def _log_add_exp(g: Graph, a: int, b: int) -> int:
    first = g.node(op.GE, a, b, SEAM)
    high, low = g.where(first, a, b), g.where(first, b, a)
    return g.add(high, g.node(op.LOG1P, exp(g, g.sub(low, high))))


def _softplus(g: Graph, a: int, beta: int = ONE, threshold: int | None = None) -> int:
    scaled = g.mul(a, beta)
    straight = g.node(op.GT, scaled, g.constant(20) if threshold is None else threshold, SEAM)
    return g.where(straight, a, g.div(g.node(op.LOG1P, exp(g, scaled)), beta))


def _gelu(g: Graph, a: int, approximate: str = "none") -> int:
    if approximate == "none":
        bend = g.node(op.ERF, g.scale(a, math.sqrt(0.5)))
    else:
        bend = g.node(op.TANH, g.scale(g.add(a, g.scale(g.raised(a, 3), 0.044715)), math.sqrt(2 / math.pi)))
    return g.mul(g.scale(a, 0.5), g.shift(bend, 1))


def _logit(g: Graph, a: int) -> int:
    return log(g, g.div(a, g.sub(ONE, a)))


def _elu(g: Graph, a: int, alpha: int = ONE, scale: int = ONE, input_scale: int = ONE) -> int:
    return g.mul(scale, g.where(g.node(op.GT, a, ZERO, SEAM), a, g.mul(alpha, g.node(op.EXPM1, g.mul(a, input_scale)))))


def _leaky_relu(g: Graph, a: int, slope: int | None = None) -> int:
    return g.add(maximum(g, a, ZERO), g.mul(minimum(g, a, ZERO), g.constant(0.01) if slope is None else slope))


def _nan_to_num(g: Graph, a: int, nan: Any = None, posinf: Any = None, neginf: Any = None) -> int:
    for given, infinity in ((posinf, math.inf), (neginf, -math.inf)):
        largest = g.constant(math.nextafter(infinity, 0)) if given is None else given
        a = g.where(equal(g, a, g.constant(infinity)), largest, a)
    return g.where(equal(g, a, a), a, nan or ZERO)


def _round(g: Graph, a: int, decimals: int = ZERO) -> int:
    if decimals != ZERO:
        raise Untraceable("round with decimals")
    return g.node(op.ROUND, a)


_NAMED = "sqrt abs exp log sin cos tan tanh sinh cosh asin acos atan2 asinh erf erfc log1p expm1 floor gt ge eq"
RULES: dict[str, Rule] = {
    **{name: _primitive(getattr(op, name.upper())) for name in _NAMED.split()},
    "add": lambda g, a, b, alpha=ONE: g.add(a, g.mul(alpha, b)),
    "sub": lambda g, a, b, alpha=ONE: g.sub(a, g.mul(alpha, b)),
    "rsub": lambda g, a, b, alpha=ONE: g.sub(b, g.mul(alpha, a)),
    "mul": Graph.mul,
    "div": _divided,
    "neg": Graph.neg,
    "pow": Graph.power,
    "reciprocal": lambda g, a: g.div(ONE, a),
    "rsqrt": lambda g, a: g.div(ONE, sqrt(g, a)),
    "addcmul": lambda g, a, b, c, value=ONE: g.add(a, g.mul(value, g.mul(b, c))),
    "addcdiv": lambda g, a, b, c, value=ONE: g.add(a, g.mul(value, g.div(b, c))),
    "lerp": lambda g, a, b, weight: g.add(a, g.mul(weight, g.sub(b, a))),
    "hypot": lambda g, a, b: sqrt(g, g.add(g.mul(a, a), g.mul(b, b))),
    "deg2rad": lambda g, a: g.scale(a, math.pi / 180),
    "rad2deg": lambda g, a: g.scale(a, 180 / math.pi),
    "exp2": lambda g, a: exp(g, g.scale(a, math.log(2))),
    "log2": lambda g, a: g.scale(log(g, a), 1 / math.log(2)),
    "log10": lambda g, a: g.scale(log(g, a), 1 / math.log(10)),
    "xlogy": lambda g, a, b: g.where(equal(g, a, ZERO), ZERO, g.mul(a, log(g, b))),
    "logaddexp": _log_add_exp,
    "atan": lambda g, a: g.node(op.ATAN2, a, ONE),
    "atanh": lambda g, a: g.scale(g.sub(g.node(op.LOG1P, a), g.node(op.LOG1P, g.neg(a))), 0.5),
    "acosh": lambda g, a: log(g, g.add(a, sqrt(g, g.shift(g.mul(a, a), -1)))),
    "sigmoid": _sigmoid,
    "silu": lambda g, a: g.mul(a, _sigmoid(g, a)),
    "softplus": _softplus,
    "gelu": _gelu,
    "elu": _elu,
    "leaky_relu": _leaky_relu,
    "celu": lambda g, a, alpha=ONE: _elu(g, a, alpha, ONE, g.div(ONE, alpha)),
    "mish": lambda g, a: g.mul(a, g.node(op.TANH, _softplus(g, a))),
    "log_sigmoid_forward": lambda g, a: g.neg(_log_add_exp(g, ZERO, g.neg(a))),
    "logit": lambda g, a, eps=None: _logit(g, a if eps is None else _clamp(g, a, eps, g.sub(ONE, eps))),
    "_prelu_kernel": _leaky_relu,
    "relu": lambda g, a: maximum(g, a, ZERO),
    "maximum": maximum,
    "minimum": minimum,
    "clamp": _clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "hardtanh": lambda g, a, low=None, high=ONE: _clamp(g, a, g.constant(-1) if low is None else low, high),
    "where": Graph.where,
    "masked_fill": lambda g, a, mask, value: g.where(mask, value, a),
    "nan_to_num": _nan_to_num,
    "isnan": lambda g, a: g.sub(ONE, equal(g, a, a)),
    "lt": lambda g, a, b: greater(g, b, a),
    "le": lambda g, a, b: at_least(g, b, a),
    "ne": lambda g, a, b: g.sub(ONE, equal(g, a, b)),
    **dict.fromkeys(["sign", "sgn"], lambda g, a: g.sub(greater(g, a, ZERO), greater(g, ZERO, a))),
    "ceil": _ceil,
    "trunc": truncated,
    "round": _round,
    "floor_divide": lambda g, a, b: _divided(g, a, b, "floor"),
    "remainder": lambda g, a, b: g.sub(a, g.mul(b, _divided(g, a, b, "floor"))),
    "fmod": lambda g, a, b: g.sub(a, g.mul(b, _divided(g, a, b, "trunc"))),
}
# Where the result is a truth value.
LOGIC: dict[str, Rule] = {
    **dict.fromkeys(["logical_and", "bitwise_and"], lambda g, a, b: truth(g, g.mul(a, b))),
    **dict.fromkeys(["logical_or", "bitwise_or", "add"], lambda g, a, b: truth(g, g.add(truth(g, a), truth(g, b)))),
    **dict.fromkeys(["logical_xor", "bitwise_xor"], lambda g, a, b: truth(g, g.sub(truth(g, a), truth(g, b)))),
    **dict.fromkeys(["logical_not", "bitwise_not"], lambda g, a: equal(g, a, ZERO)),
}
