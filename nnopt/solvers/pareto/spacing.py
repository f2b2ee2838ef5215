"""Where a front's next points should lie, and which of its points to keep. Every objective is minimized here.

Distances are measured with each objective scaled by its range over the front.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from nnopt.problem.checks import Array

SAME, ROUNDING = 1e-7, 1e-4  # of an objective's range: for two points, and for a point and its target
TIE = 1e-6  # of a value, or near 0 of a hundredth of the range
RIM = 1e-3  # the same, for the tightest bound on a surface
BLOCK = 128  # rows that are compared at once
CANDIDATES = 20  # on a surface, for each target


class Targets(NamedTuple):
    """At each, one objective is minimized while the others must be no worse than they are there."""

    places: Array  # (n, objectives)
    free: Array  # (n,), which one is minimized

    def among(self, rows: Array) -> Targets:
        return Targets(self.places[rows], self.free[rows])


def undominated(values: Array) -> Array:
    """The positions of the rows (n, objectives) that no other dominates, by the first objective. Of equals, one."""
    order = np.lexsort(values.T[::-1])
    kept = [order[:0]]
    while len(order):
        # A row can be dominated only by one before it.
        block, order = order[:BLOCK], order[BLOCK:]
        kept.append(block := block[~np.tril(_no_better(values[block], values[block]), -1).any(1)])
        order = order[~_no_better(values[order], values[block]).any(1)]
    return np.concatenate(kept)


def _no_better(rows: Array, others: Array) -> Array:
    comparisons = (own[:, None] >= theirs for own, theirs in zip(rows.T, others.T))
    return reduce(np.logical_and, comparisons)  # type: ignore[no-any-return]


def leveled(values: Array) -> Array:
    """With each objective's best value for any that is above it only by rounding, so that noise is no trade-off."""
    best = values.min(0, initial=np.inf)
    return np.where(values - best <= SAME * np.abs(best), best, values)


def with_ties(values: Array, spans: Array) -> Array:
    """Bounds that admit the designs which tie with these values."""
    return values + TIE * np.minimum(spans, np.abs(values) + spans / 100)  # type: ignore[no-any-return]


def scaled(places: Array, front: Array) -> Array:
    spans = np.ptp(front, axis=0)
    return (places - front.min(0)) / np.where(spans > 0, spans, 1)  # type: ignore[no-any-return]


def nearest(targets: Targets, front: Array, beyond: bool) -> Array:
    """For each, the nearest point within its bounds, or `beyond` them and so better in the free objective.

    A descent from beyond finds what is new, but may not get back within the bounds. One from within may stay put.
    """
    offsets = scaled(front, front) - scaled(targets.places, front)[:, None]
    other_side = (offsets[np.arange(len(offsets)), :, targets.free] < 0) != beyond
    return (np.square(offsets).sum(2) + front.shape[1] * other_side).argmin(1)  # type: ignore[no-any-return]


def grid(front: Array, count: int) -> Targets:
    """About `count`, over the ranges of the front's ends, before anything is known of its shape."""
    size = front.shape[1]
    levels = max(1, round((count / size) ** (1 / (size - 1))))
    # A curve's ends are known, but a surface's rim is not.
    line = np.linspace(0, 1, levels + 2)[1:-1] if size == 2 else np.linspace(RIM, 1, levels + 1)
    shares = np.stack(np.meshgrid(*[line] * (size - 1)), -1).reshape(-1, size - 1)
    places = np.vstack([np.insert(shares, free, 0.5, axis=1) for free in range(size)])
    return Targets(front.min(0) + np.ptp(front, axis=0) * places, np.arange(size).repeat(len(shares)))


def unmet(targets: Targets, front: Array, within: float = ROUNDING) -> Array:
    """Whether the front has no point at each target's bounds. After a solve for it, that shows a gap."""
    misses = np.abs(scaled(targets.places, front)[:, None] - scaled(front, front))
    misses[np.arange(len(misses)), :, targets.free] = 0
    return misses.max(2).min(1) > within  # type: ignore[no-any-return]


def next_targets(front: Array, gaps: Targets, count: int, random: np.random.Generator) -> Targets:
    """On a curve, where `count` even points would lie. On a surface, as many more where it has the fewest."""
    if front.shape[1] == 3:
        return _on_surface(front, gaps, count, random)
    first, last, along = _open_stretches(front, gaps)
    positions = _even_positions(front, first, last, along, count)
    stretch = np.searchsorted(along, positions).clip(1, len(first)) - 1
    shares = (positions - along[stretch]) / np.diff(along)[stretch].clip(1e-300)
    # The objective that changes more along a stretch is the one to bound.
    free = np.abs(scaled(last, front) - scaled(first, front)).argmin(1)
    return Targets(first[stretch] + shares[:, None] * (last - first)[stretch], free[stretch])


def evenly(front: Array, gaps: Targets, count: int) -> Array:
    """The positions of at most `count` distinct points, with the best in each objective among them."""
    chosen = front.argmin(0)
    if front.shape[1] == 2 and len(front) > count:
        first, last, along = _open_stretches(front, gaps)
        positions = _even_positions(front, first, last, along, count)
        chosen = np.append(chosen, np.interp(positions, along, np.arange(len(along))).round().astype(np.int64))
    places, chosen = scaled(front, front), np.unique(chosen)
    return np.sort(np.append(chosen, _farthest(places, places[chosen], count - len(chosen))))


def _open_stretches(front: Array, gaps: Targets) -> tuple[Array, Array, Array]:
    """Between neighbors on a curve, the corners of the box that may still hold points; and the length up to each point.

    If the best design with f ≤ ε has f < ε, the front has no point between the two.
    """
    first, last = front[:-1].copy(), front[1:].copy()
    for axis, corner, opposite in ((0, first, front[1:]), (1, last, front[:-1])):
        bounds = gaps.places[gaps.free != axis, axis]
        inside = (bounds > corner[:, axis, None]) & (bounds < opposite[:, axis, None])
        corner[:, axis] = np.maximum(corner[:, axis], np.where(inside, bounds, -np.inf).max(1, initial=-np.inf))
    lengths = np.linalg.norm(scaled(last, front) - scaled(first, front), axis=1)
    return first, last, np.append(0, lengths.cumsum())


def _even_positions(front: Array, first: Array, last: Array, along: Array, count: int) -> Array:
    """Along a curve, without its two ends. Where a piece of it ends at a wide gap, the nearest one is moved there."""
    spacing, places = max(along[-1], SAME) / (count - 1), scaled(front, front)
    before_gap = scaled(first, front)[:, 0] - places[:-1, 0] > spacing
    after_gap = scaled(last, front)[:, 1] - places[1:, 1] > spacing
    corners = along[np.append(before_gap, False) | np.append(False, after_gap)]
    pinned = dict(zip((corners / spacing).round().tolist(), corners.tolist())) | {0: 0, count - 1: along[-1]}
    slots = sorted(pinned)
    return np.interp(np.arange(1, count - 1), slots, [pinned[slot] for slot in slots])


def _on_surface(front: Array, gaps: Targets, count: int, random: np.random.Generator) -> Targets:
    from scipy.spatial import Delaunay

    places = scaled(front, front)
    # Seen along (1, 1, 1), no point of a front hides another. Joggling lets the points lie on one line.
    triangles = Delaunay(places @ [[1, 1], [-1, 1], [0, -2]], qhull_options="QJ").simplices if len(front) > 3 else None
    if triangles is None:
        triangles = np.arange(3)[None] % len(front)
    sides = places[triangles[:, 1:]] - places[triangles[:, :1]]
    sizes = np.square(sides).sum((1, 2))
    drawn = random.choice(len(triangles), CANDIDATES * count, p=sizes / sizes.sum())
    # Weights below 1 favor the edges, which the front's rim needs.
    candidates = (random.dirichlet([0.5] * 3, len(drawn))[..., None] * front[triangles[drawn]]).sum(1)
    chosen = _farthest(scaled(candidates, front), scaled(np.vstack([front, gaps.places]), front), count)
    normals = np.cross(sides[:, 0], sides[:, 1])
    return Targets(candidates[chosen], np.abs(normals[drawn[chosen]]).argmax(1))


def _farthest(places: Array, taken: Array, count: int) -> Array:
    """Up to `count` of the places, each the farthest from those taken before it."""
    distances, chosen = reduce(np.minimum, (np.linalg.norm(places - one, axis=1) for one in taken)), list[int]()
    while len(chosen) < count and distances.max() > SAME:
        chosen.append(int(distances.argmax()))
        distances = np.minimum(distances, np.linalg.norm(places - places[chosen[-1]], axis=1))
    return np.array(chosen, dtype=np.int64)
