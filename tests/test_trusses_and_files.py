"""The truss analysis, and the readers of truss, TSPLIB and knapsack files."""

import math

import pytest
import torch

import nnopt
from nnopt import Truss, catalog
from nnopt.catalog.instance_files import read_knapsack, read_tsplib

TRIANGLE = {
    "nodes": {"A": (0, 0), "B": (8, 0), "C": (4, 3)},
    "members": [("A", "C"), ("B", "C"), ("A", "B")],
    "supports": {"A": "xy", "B": "y"},
    "load_cases": [{"C": (0, -60)}],
    "modulus": 2e4,
    "density": 0.5,
}
YAML = """\
nodes: {A: [0, 0], B: [8, 0], C: [4, 3]}
members: [[A, C], [B, C], [A, B]]
supports: {A: xy, B: y}
load_cases: [{C: [0, -60]}]
modulus: 2e4
density: 0.5
groups: [[0, 1], [2]]
stress: 10
available_areas: [1, 4.5, 3, 6]
"""


def test_forces_and_deflection_by_statics():
    response = Truss(**TRIANGLE).analyze(torch.tensor([[2.0, 2, 4]]))
    assert response.stress[0, 0].tolist() == pytest.approx([-25, -25, 10]) and response.weight == 26
    assert float(response.displacement[0, 0, 2, 1]) == pytest.approx(-(2 * 50**2 * 5 / 2 + 40**2 * 8 / 4) / 2e4 / 60)


def test_first_and_second_derivatives_are_exact():
    truss = catalog.truss25().model.truss
    areas = torch.linspace(0.5, 2, 16, dtype=torch.float64).view(2, 8).requires_grad_()
    assert torch.autograd.gradcheck(lambda a: truss.analyze(a).stress, areas)
    assert torch.autograd.gradgradcheck(lambda a: truss.analyze(a).stress[:, 0, :3], areas)


def test_a_design_that_cannot_stand_is_nan_alone():
    stress = Truss(**TRIANGLE).analyze(torch.tensor([[1.0, 0, 0], [1, 1, 1]])).stress
    assert stress[0].isnan().all() and stress[1].isfinite().all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"members": [("A", "C"), ("B", "C")]}, "mechanism: node [BC]"),
        ({"supports": ["A"]}, "mechanism"),
        ({"members": [("A", "D")]}, "node in a member: 'D'"),
        ({"members": [("A", "A")]}, "no length"),
        ({"groups": [[0, 1]]}, "member 2"),
        ({"load_cases": [{"C": (0, 1, 2)}]}, "2 finite components"),
        ({"supports": {"A": "xz"}}, "axes among 'xy'"),
    ],
)
def test_bad_trusses(changes, message):
    with pytest.raises(ValueError, match=message):
        Truss(**TRIANGLE | changes)


def written(tmp_path, text):
    (tmp_path / "file").write_bytes(text.encode())
    return tmp_path / "file"


def test_sizing_from_a_yaml_catalog(tmp_path):
    assert nnopt.solve(catalog.truss(written(tmp_path, "\ufeff" + YAML))).x["areas"].tolist() == [6, 4.5]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("modulus", "modulos", "did you mean 'modulus'"),
        ("stress: 10", "", "'stress' is missing"),
        ("[2]]", "[2]", "line"),
    ],
)
def test_bad_yaml(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=message):
        catalog.truss(written(tmp_path, YAML.replace(old, new)))


NUMBERED = YAML.replace("A", "1").replace("B", "8").replace("C", "010")


def test_node_numbers_are_names_as_typed(tmp_path):
    assert nnopt.solve(catalog.truss(written(tmp_path, NUMBERED))).x["areas"].tolist() == [6, 4.5]


@pytest.mark.parametrize(("text", "node"), [(YAML, "C"), (NUMBERED, "010"), (NUMBERED.replace("010", "3"), "3")])
def test_a_node_twice_in_a_load_case_is_refused(tmp_path, text, node):
    with pytest.raises(ValueError, match=f"line 4: duplicate key {node}"):
        catalog.truss(written(tmp_path, text.replace("[0, -60]}", f"[0, -60], {node}: [1, 0]}}")))


def cities(metric, lines="1 0 0\n2 3 4\n3 10.4 0"):
    return f"NAME : t\nTYPE: TSP (note)\nDIMENSION : 3\nEDGE_WEIGHT_TYPE : {metric}\nNODE_COORD_SECTION\n{lines}\nEOF\n"


def weights(layout, numbers):
    return f"DIMENSION: 3\nEDGE_WEIGHT_TYPE: EXPLICIT\nEDGE_WEIGHT_FORMAT: {layout} \nEDGE_WEIGHT_SECTION\n{numbers}\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (cities("EUC_2D"), [5, 10, 8]),
        ("\ufeff" + cities("EUC_2D", "3 1.04e1 0\n\n1\t0 0\n2 3 4").replace("\n", "\r\n"), [5, 10, 8]),
        (cities("CEIL_2D"), [5, 11, 9]),
        (cities("ATT"), [2, 4, 3]),
        (cities("MAN_2D"), [7, 10, 11]),
        (
            cities("GEO", "1 0 0\n2 0 1.30\n3 0 -1.30"),
            [math.floor(6378.388 * math.radians(d)) + 1 for d in (1.5, 1.5, 3)],
        ),
        (weights("FULL_MATRIX", "0 1 2\n1 0 3 2 3 0"), [1, 2, 3]),
        (weights("UPPER_ROW", "1 2 3"), [1, 2, 3]),
        (weights("LOWER_DIAG_ROW", "0 1 0 2 3 0"), [1, 2, 3]),
        (weights("UPPER_DIAG_ROW", "0 1 2 0 3 0"), [1, 2, 3]),
    ],
)
def test_tsplib_distances(tmp_path, text, expected):
    distances, _ = read_tsplib(written(tmp_path, text))
    assert distances[[0, 0, 1], [1, 2, 2]].tolist() == distances[[1, 2, 2], [0, 0, 1]].tolist() == expected


@pytest.mark.parametrize(
    ("reader", "text", "message"),
    [
        (read_tsplib, cities("XRAY1"), "EDGE_WEIGHT_TYPE is XRAY1"),
        (read_tsplib, cities("EUC_2D").replace("TSP", "CVRP"), "TYPE is CVRP"),
        (read_tsplib, cities("EUC_2D", "1 0 0\n2 3 4"), "DIMENSION is 3, but"),
        (read_tsplib, cities("EUC_2D", "1 0 0\n2 3 x\n3 1 1"), "line 7"),
        (read_tsplib, cities("EUC_2D").replace(": 3", ": 85900"), "from 2 to 5,000"),
        (read_tsplib, weights("UPPER_ROW", "1 2"), "needs 3 weights"),
        (read_knapsack, "3 10\n1 2\n3 4\n", "promises 3 items"),
        (read_knapsack, "2 10\n1 2\n3\n", "line 3"),
        (read_knapsack, "", "empty"),
    ],
)
def test_malformed_files(tmp_path, reader, text, message):
    with pytest.raises(ValueError, match=message):
        reader(written(tmp_path, text))


@pytest.mark.parametrize("solution", ["", "0 1 1\n"])
def test_knapsack_file(tmp_path, solution):
    result = nnopt.solve(catalog.knapsack(written(tmp_path, f"3 10\r\n9 8\r\n5 5\r\n6 5\r\n\r\n{solution}")))
    assert result.objective == 11 and result.x["take"].tolist() == [0, 1, 1]
