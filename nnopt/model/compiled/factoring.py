"""Cholesky factors and triangular solves, on arrays of nodes. They need no pivoting, so they unroll like a loop."""

from collections.abc import Callable

import numpy as np

from nnopt.model.compiled.elementwise import sqrt
from nnopt.model.compiled.graph import ONE, ZERO, Graph
from nnopt.problem.checks import Array


def _less_products(g: Graph, total: int, left: Array, right: Array) -> int:
    both = (left != ZERO) & (right != ZERO)
    g.reserve(2 * int(both.sum()) + 3)
    return g.sub(total, g.sum(map(g.mul, left[both].tolist(), right[both].tolist())))


def _by_matrix(rule: Callable[..., Array], *arrays: Array) -> Array:
    """On each matrix of a batch. The result has the shape of the last."""
    batch = np.broadcast_shapes(*(array.shape[:-2] for array in arrays))
    arrays = tuple(np.broadcast_to(array, (*batch, *array.shape[-2:])) for array in arrays)
    result = np.empty_like(arrays[-1])
    for at in np.ndindex(*batch):
        lowest = min(array[at].min(initial=0) for array in arrays)
        result[at] = lowest if lowest < 0 else rule(*(array[at] for array in arrays))
    return result


def cholesky(g: Graph, a: Array, upper: bool = False, check_errors: bool = False) -> list[Array]:
    """The factor, and whether it failed."""

    def factor(matrix: Array) -> Array:
        lower = np.full_like(matrix, ZERO)
        for j in range(len(matrix)):
            lower[j, j] = root = sqrt(g, _less_products(g, int(matrix[j, j]), lower[j, :j], lower[j, :j]))
            for i in range(j + 1, len(matrix)):
                lower[i, j] = _divided(g, _less_products(g, int(matrix[i, j]), lower[i, :j], lower[j, :j]), root)
        return lower

    lower = _by_matrix(factor, a.swapaxes(-1, -2) if upper else a)
    # A failure makes the factor NaN by itself.
    return [lower.swapaxes(-1, -2) if upper else lower, lower.min((-1, -2), initial=ZERO)]


def _divided(g: Graph, a: int, pivot: int) -> int:
    return g.mul(a, g.div(ONE, pivot))


def triangular(g: Graph, a: Array, b: Array, upper: bool, left: bool = True, unitriangular: bool = False) -> Array:
    def substitute(matrix: Array, columns: Array) -> Array:
        solved = np.full_like(columns, ZERO)
        for i in range(len(matrix))[:: -1 if upper else 1]:
            for k in range(columns.shape[1]):
                rest = _less_products(g, int(columns[i, k]), matrix[i], solved[:, k])
                solved[i, k] = rest if unitriangular else _divided(g, rest, int(matrix[i, i]))
        return solved

    if not left:
        return triangular(g, a.swapaxes(-1, -2), b.swapaxes(-1, -2), not upper, True, unitriangular).swapaxes(-1, -2)
    return _by_matrix(substitute, a, b)


def cholesky_solve(g: Graph, b: Array, factor: Array, upper: bool = False) -> Array:
    lower = factor.swapaxes(-1, -2) if upper else factor
    return triangular(g, lower.swapaxes(-1, -2), triangular(g, lower, b, upper=False), upper=True)
