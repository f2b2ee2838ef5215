"""PyTorch's operations that combine many elements, by their names in ATen, on arrays of nodes.

Only a batch's first design has nodes. Any other element is negative, and so is whatever is made from it.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from nnopt.model.compiled.elementwise import RULES, Rule, absolute, exp, log, maximum, minimum, sqrt, truth
from nnopt.model.compiled.factoring import cholesky, cholesky_solve, triangular
from nnopt.model.compiled.graph import ONE, SEAM, ZERO, Graph, Untraceable
from nnopt.native import tape as op
from nnopt.problem.checks import Array

Reduction = Callable[[Graph, list[int]], int]
COMBINED: dict[str, Rule] = {"sum": Graph.add, "prod": Graph.mul, "amax": maximum, "amin": minimum}


def each(g: Graph, rule: Rule, *arguments: Any, **keywords: Any) -> Array:
    """Element by element, with broadcasting. Arguments that are not arrays are passed as they are."""
    arrays = np.broadcast_arrays(*(a for a in arguments if isinstance(a, np.ndarray)))
    result = np.array(reduce(np.minimum, arrays))
    known = result >= 0
    g.reserve(count := int(known.sum()))
    elements = iter([array[known].tolist() for array in arrays])
    columns = [next(elements) if isinstance(a, np.ndarray) else [a] * count for a in arguments]
    result[known] = [rule(g, *operands, **keywords) for operands in zip(*columns)]
    return result


def _reduced(
    reduction: Reduction, g: Graph, a: Array, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Array:
    axes = list(range(a.ndim)) if dim is None or dim == [] or not a.ndim else [int(d) % a.ndim for d in np.ravel(dim)]
    kept = [axis for axis in range(a.ndim) if axis not in axes]
    shape = [a.shape[axis] for axis in kept]
    lines = a.transpose(*kept, *axes).reshape(math.prod(shape), math.prod(a.shape[axis] for axis in axes))
    result: Array = lines.min(1, initial=0)
    g.reserve(int((known := result >= 0).sum()) * lines.shape[1])
    result[known] = [reduction(g, line) for line in lines[known].tolist()]
    return np.expand_dims(result.reshape(shape), tuple(axes)) if keepdim else result.reshape(shape)


def _folded(rule: Rule, empty: int = ZERO) -> Reduction:
    return lambda g, line: reduce(partial(rule, g), line) if line else empty


def _mean(g: Graph, line: list[int]) -> int:
    return g.div(g.sum(line), g.constant(len(line)))


def _highest(g: Graph, line: list[int]) -> int:
    """Near the largest element, but with no derivative: what is taken out of exponentials, lest they overflow."""
    return g.node(op.FLOOR, _folded(maximum)(g, line))


def _log_sum_exp(g: Graph, line: list[int]) -> int:
    highest = _highest(g, line)
    return g.add(highest, log(g, g.sum(exp(g, g.sub(a, highest)) for a in line)))


def _log_softmax(g: Graph, a: Array, dim: int, half_to_float: bool = False) -> Array:
    return each(g, Graph.sub, a, _reduced(_log_sum_exp, g, a, dim, keepdim=True))


def _norm(g: Graph, a: Array, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Array:
    def norm(g: Graph, line: list[int]) -> int:
        if math.isinf(ord):
            return _folded(maximum if ord > 0 else minimum)(g, [absolute(g, a) for a in line])
        return g.raised(g.sum(g.raised(a if ord % 2 == 0 else absolute(g, a), ord) for a in line), 1 / ord)

    if ord == 0:
        raise Untraceable("a norm of order 0")
    return _reduced(norm, g, a, dim, keepdim)


def _variance(g: Graph, a: Array, dim: Any = None, correction: float | None = None, keepdim: bool = False) -> Array:
    def variance(g: Graph, line: list[int]) -> int:
        # Σ a² − (Σ a)²/n would be sparser, but loses its digits where the mean is large.
        mean, count = _mean(g, line), len(line) - (1 if correction is None else correction)
        return g.div(g.sum(g.raised(g.sub(a, mean), 2) for a in line), g.constant(count))

    return _reduced(variance, g, a, dim, keepdim)


def _running(rule: Rule, g: Graph, a: Array, dim: int, dtype: Any = None) -> Array:
    lines = np.moveaxis(a, dim, -1).copy()
    lowest = lines.min(-1, initial=0, keepdims=True)
    known = lowest[..., 0] >= 0
    g.reserve(int(known.sum()) * lines.shape[-1])
    results = [list(itertools.accumulate(line, partial(rule, g))) for line in lines[known].tolist()]
    lines[...] = lowest
    lines[known] = np.reshape(results, (len(results), lines.shape[-1]))
    return np.moveaxis(lines, -1, dim)


def _product(g: Graph, a: Array, b: Array) -> Array:
    """Of two matrices, or of two batches of them. Zeros cost nothing."""
    result = np.minimum(a.min(-1, initial=0)[..., None], b.min(-2, initial=0)[..., None, :])
    for *batch, row, column in np.argwhere(result >= 0).tolist():
        left, right = a[(*batch, row)], b.swapaxes(-1, -2)[(*batch, column)]
        both = (left != ZERO) & (right != ZERO)
        g.reserve(2 * int(both.sum()))
        result[(*batch, row, column)] = g.sum(map(g.mul, left[both].tolist(), right[both].tolist()))
    return result  # type: ignore[no-any-return]


def _plus(product: Callable[..., Array]) -> Callable[..., Array]:
    def rule(g: Graph, added: Array, a: Array, b: Array, beta: float = 1, alpha: float = 1) -> Array:
        return each(g, lambda g, c, d: g.add(g.scale(c, beta), g.scale(d, alpha)), added, product(g, a, b))

    return rule


def _by_vector(g: Graph, a: Array, b: Array) -> Array:
    return _product(g, a, b[:, None])[:, 0]


def _cross(g: Graph, a: Array, b: Array, dim: int = -1) -> Array:
    turned = [np.roll(array, shift, dim) for array, shift in ((a, -1), (b, -2), (a, -2), (b, -1))]
    return each(g, lambda g, p, q, r, s: g.sub(g.mul(p, q), g.mul(r, s)), *turned)


def _loss(rule: Rule) -> Callable[..., Array]:
    def loss(g: Graph, a: Array, b: Array, reduction: int = 1, width: float = 1.0) -> Array:
        losses = each(g, rule, each(g, Graph.sub, a, b), width)
        return _reduced([_mean, Graph.sum][reduction - 1], g, losses) if reduction else losses

    return loss


def _huber(g: Graph, error: int, width: float) -> int:
    size = absolute(g, error)
    near, far = g.scale(g.mul(error, error), 0.5), g.scale(g.shift(size, -width / 2), width)
    return g.where(g.node(op.GT, size, g.constant(width), SEAM), far, near)


def _normalized(g: Graph, a: Array, mean: Any, variance: Any, eps: float, weight: Any, bias: Any) -> Array:
    scale = each(g, lambda g, v: g.div(ONE, sqrt(g, g.shift(v, eps))), variance)
    a = each(g, Graph.mul, each(g, Graph.sub, a, mean), scale)
    return each(g, Graph.add, each(g, Graph.mul, a, ONE if weight is None else weight), ZERO if bias is None else bias)


def _layer_norm(g: Graph, a: Array, shape: list[int], weight: Any, bias: Any, eps: float) -> Array:
    axes = list(range(-len(shape), 0))
    return _normalized(g, a, _reduced(_mean, g, a, axes, True), _variance(g, a, axes, 0, True), eps, weight, bias)


def _batch_norm(g: Graph, a: Array, *others: Any) -> Array:
    *by_channel, training, _, eps = others
    if training:
        raise Untraceable("a BatchNorm in training mode, which mixes rows")
    weight, bias, mean, variance = (p if p is None else p.reshape(-1, *[1] * (a.ndim - 2)) for p in by_channel)
    return _normalized(g, a, mean, variance, eps, weight, bias)


def gathered(g: Graph, totals: Array, places: Array, values: Array, how: str = "sum", own: bool = True) -> Array:
    """Combines the `values` at their places in the flattened `totals`, with what is there too if `own`."""
    if how not in COMBINED:
        raise Untraceable(f"a scatter by {how}")
    places, values = (array.ravel() for array in np.broadcast_arrays(places, values))
    result, rule = totals.flatten(), COMBINED[how]
    if not own:
        result[places] = {"sum": ZERO, "prod": ONE}.get(how, g.constant(-math.inf if how == "amax" else math.inf))
    np.minimum.at(result, places[values < 0], values[values < 0])
    g.reserve(int((known := result[places] >= 0).sum()))
    for place, value in zip(places[known].tolist(), values[known].tolist()):
        result[place] = rule(g, int(result[place]), value)
    return result.reshape(totals.shape)


def _both(*rules: Callable[..., Array]) -> Callable[..., Sequence[Array]]:
    return lambda *arguments, **keywords: [rule(*arguments, **keywords) for rule in rules]


_largest, _least = partial(_reduced, _folded(maximum)), partial(_reduced, _folded(minimum))
# A rule gives the first of the operation's results, or a list of them.
ARRAY_RULES: dict[str, Callable[..., Any]] = {
    "sum": partial(_reduced, Graph.sum),
    "mean": partial(_reduced, _mean),
    "prod": partial(_reduced, _folded(Graph.mul, ONE)),
    **dict.fromkeys(["amax", "max"], _largest),
    **dict.fromkeys(["amin", "min"], _least),
    "aminmax": _both(_least, _largest),
    "any": partial(_reduced, lambda g, line: truth(g, g.sum(truth(g, a) for a in line))),
    "all": partial(_reduced, lambda g, line: _folded(Graph.mul, ONE)(g, [truth(g, a) for a in line])),
    "logsumexp": partial(_reduced, _log_sum_exp),
    "_log_softmax": _log_softmax,
    "_softmax": lambda g, *arguments: each(g, RULES["exp"], _log_softmax(g, *arguments)),
    "linalg_vector_norm": _norm,
    "var": _variance,
    "std": lambda g, *arguments, **keywords: each(g, sqrt, _variance(g, *arguments, **keywords)),
    "cumsum": partial(_running, Graph.add),
    "cumprod": partial(_running, Graph.mul),
    "cummax": partial(_running, maximum),
    "cummin": partial(_running, minimum),
    **dict.fromkeys(["mm", "bmm"], _product),
    **dict.fromkeys(["addmm", "baddbmm"], _plus(_product)),
    "mv": _by_vector,
    "addmv": _plus(_by_vector),
    "dot": lambda g, a, b: _by_vector(g, a[None], b).reshape(()),
    "linalg_cholesky_ex": cholesky,
    "linalg_solve_triangular": triangular,
    "cholesky_solve": cholesky_solve,
    "linalg_cross": _cross,
    "mse_loss": _loss(lambda g, error, _: g.mul(error, error)),
    "huber_loss": _loss(_huber),
    "smooth_l1_loss": _loss(
        lambda g, error, beta: g.scale(_huber(g, error, beta), 1 / beta) if beta else absolute(g, error)
    ),
    "native_layer_norm": _layer_norm,
    "native_batch_norm": _batch_norm,
}
