"""The standard truss benchmarks. Inches, kips, ksi and pounds."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnopt.catalog.truss_sizing import Truss
from nnopt.problem.definition import Problem

Member = tuple[int, int]


def _members(text: str) -> list[Member]:
    return [(int(a), int(b)) for a, b in (pair.split("-") for pair in text.split())]


def _grouped(groups: list[list[Member]]) -> dict[str, Any]:
    positions = itertools.count()
    return {
        "members": [member for group in groups for member in group],
        "groups": [[next(positions) for _ in group] for group in groups],
    }


def truss10(available_areas: Sequence[float] | None = None) -> Problem:
    """The planar ten-bar cantilever, with the loads at nodes 2 and 4 as parameters."""
    truss = Truss(
        nodes=dict(enumerate([(720, 360), (720, 0), (360, 360), (360, 0), (0, 360), (0, 0)], 1)),
        members=_members("5-3 3-1 6-4 4-2 3-4 1-2 5-4 6-3 3-2 4-1"),
        supports=[5, 6],
        load_cases=[{2: (0, "-load2"), 4: (0, "-load4")}],
        modulus=1e4,
        density=0.1,
    )
    areas: dict[str, Any] = {"area": (0.1, 40)} if available_areas is None else {"available_areas": available_areas}
    return truss.problem(25, displacement=2, parameters=dict.fromkeys(["load2", "load4"], (50, 120, 100)), **areas)


def truss25() -> Problem:
    """The 25-bar transmission tower, in eight groups under two load cases."""
    corners = [(-1, 1), (1, 1), (1, -1), (-1, -1)]
    nodes = [(-37.5, 0.0, 200), (37.5, 0.0, 200)]
    nodes += [(reach * x, reach * y, z) for reach, z in ((37.5, 100), (100, 0)) for x, y in corners]
    groups = (
        "1-2, 1-4 2-3 1-5 2-6, 2-4 2-5 1-3 1-6, 3-6 4-5, 3-4 5-6, 3-10 6-7 4-9 5-8, 4-7 3-8 5-10 6-9, 6-10 3-7 4-8 5-9"
    )
    truss = Truss(
        nodes=dict(enumerate(nodes, 1)),
        supports=[7, 8, 9, 10],
        load_cases=[
            {1: (0, 20, -5), 2: (0, -20, -5)},
            {1: (1, 10, -5), 2: (0, 10, -5), 3: (0.5, 0, 0), 6: (0.5, 0, 0)},
        ],
        modulus=1e4,
        density=0.1,
        **_grouped([_members(group) for group in groups.split(",")]),
    )
    compression = [35.092, 11.59, 17.305, 35.092, 35.092, 6.759, 6.959, 11.082]
    return truss.problem(40, area=(0.01, 3.5), compression=compression, displacement=0.35)


def truss72() -> Problem:
    """The four-story, 72-bar tower, in 16 groups under two load cases."""
    corners = [(0, 0), (120, 0), (120, 120), (0, 120)]
    groups = []
    for story in range(4):
        below, above = ([first + corner % 4 for corner in range(5)] for first in (4 * story + 1, 4 * story + 5))
        groups += [
            [(below[i], above[i]) for i in range(4)],
            [pair for i in range(4) for pair in ((below[i], above[i + 1]), (below[i + 1], above[i]))],
            [(above[i], above[i + 1]) for i in range(4)],
            [(above[0], above[2]), (above[1], above[3])],
        ]
    truss = Truss(
        nodes=dict(enumerate([(x, y, 60 * level) for level in range(5) for x, y in corners], 1)),
        supports=[1, 2, 3, 4],
        load_cases=[{17: (5, 5, -5)}, dict.fromkeys(range(17, 21), (0, 0, -5))],
        modulus=1e4,
        density=0.1,
        **_grouped(groups),
    )
    displacement = np.full((20, 3), math.inf)
    displacement[16:, :2] = 0.25
    return truss.problem(25, area=(0.1, 5), displacement=displacement)


def truss200() -> Problem:
    """The planar 200-bar truss, in 29 groups under three load cases."""
    numbers = itertools.count(1)
    rows = [[next(numbers) for _ in range(9 if row % 2 else 5)] for row in range(11)]
    nodes = {
        node: (960 * place / (len(row) - 1), 1800 - 144 * level)
        for level, row in enumerate(rows)
        for place, node in enumerate(row)
    }
    groups: list[list[Member]] = []
    outer: list[Member] = []
    for top, middle, bottom in zip(rows[0::2], rows[1::2], rows[2::2]):
        bars = list(itertools.pairwise(middle))
        diagonals = [(middle[2 * i + 1], row[i + side]) for i in range(4) for row in (top, bottom) for side in (0, 1)]
        groups += [
            list(itertools.pairwise(top)),
            list(zip(top, middle[::2])),
            bars[1:-1],
            list(zip(middle[::2], bottom)),
        ]
        groups.append(diagonals)
        outer += [bars[0], bars[-1]]
    groups += [
        outer,
        list(itertools.pairwise(rows[-1])),
        _members("71-76 73-76 73-77 75-77"),
        _members("72-76 74-77"),
    ]
    wind = {row[0]: (1, 0) for row in rows}
    gravity = {node: (0, -10) for node, (x, _) in nodes.items() if x % 240 == 0}
    truss = Truss(
        nodes=nodes | {76: (240, 0), 77: (720, 0)},
        supports=[76, 77],
        load_cases=[wind, gravity, gravity | dict.fromkeys(wind, (1, -10))],
        modulus=3e4,
        density=0.283,
        **_grouped(groups),
    )
    return truss.problem(10, area=(0.1, 20))


def truss18() -> Problem:
    """Imai and Schmit's cantilever, whose members may buckle: four areas, and the places of its four lower nodes."""
    top = {node: (1250 - 250 * place, 250) for place, node in enumerate([1, 2, 4, 6, 8, 10])}
    lower = {node: (1000 - 250 * place, 0) for place, node in enumerate([3, 5, 7, 9, 11])}
    groups = "1-2 2-4 4-6 6-8 8-10, 1-3 3-5 5-7 7-9 9-11, 2-3 4-5 6-7 8-9, 3-4 5-6 7-8 9-10"
    truss = Truss(
        nodes=dict(sorted((top | lower).items())),
        supports=[10, 11],
        load_cases=[dict.fromkeys([1, 2, 4, 6, 8], (0, -20))],
        modulus=1e4,
        density=0.1,
        **_grouped([_members(group) for group in groups.split(",")]),
    )
    return truss.problem(
        20,
        area=(2, 40),
        buckling=4,
        moving={node: {"x": (x - 225, x + 225), "y": (-225, 245)} for node, (x, _) in lower.items() if node != 11},
        deflections={"tip": {"node": 1, "direction": (0, -1), "limit": "max_tip"}},
        parameters={"max_tip": (5, 100, 100)},
    )
