"""Buckling, self-weight, moving nodes and loads as parameters, against statics by hand."""

import math
import re

import pytest
import torch

import nnopt
from experiments.references import OPTIMA, gap
from nnopt import Truss, catalog, solve
from nnopt.app import plots
from nnopt.catalog import truss_analysis
from tests.helpers import ROOT
from tests.test_trusses_and_files import TRIANGLE, YAML, written

GROUPED = TRIANGLE | {"groups": [[0, 1], [2]]}  # the rafters, 5 long, carry −50; the tie, 8 long, carries 40


def test_buckling_sizes_the_rafters_but_not_the_tie():
    result = solve(Truss(**GROUPED).problem(10, area=(0.1, 50), buckling=1e-3, buckling_safety=2))
    assert result.x["areas"].tolist() == pytest.approx([math.sqrt(2 * 50 * 25 / 20), 4])
    shares, buckles = result.problem.model.utilization(result.outputs)
    assert shares == pytest.approx(1) and buckles.tolist() == [True, True, False]
    assert [text.get_text() for text in plots.truss(result).axes[0].texts] == ["1.00"] * 3 + [" A", " B", " C"]


def test_sections_from_a_file_beside_the_truss_buckle_by_their_own_inertia(tmp_path):
    needed = 50 * 25 / (math.pi**2 * 2e4)
    rows = f"Name,Area [in2],Inertia\nrod,5.5,{0.99 * needed}\ntube,6,{1.01 * needed}\nwire,4.5,1e-9\n"
    (tmp_path / "sections.csv").write_text(rows)
    text = YAML.replace("available_areas: [1, 4.5, 3, 6]", "sections: sections.csv")
    result = solve(catalog.truss(written(tmp_path, text)))
    assert result.labels == {"sections": ["tube", "wire"]} and result.governing.startswith("buckling")
    assert plots.truss(result)


def test_sections_never_drop_their_buckling_check_in_silence():
    truss, sections = Truss(**GROUPED), {"thin": {"area": 9, "Iz": 1e-9}}
    with pytest.raises(ValueError, match="no column `inertia`"):
        truss.problem(10, sections=sections)
    assert [bool(solve(truss.problem(10, sections=sections, buckling=how)).feasible) for how in ("Iz", False)] == [
        False,
        True,
    ]


def test_a_node_cannot_move_onto_another():
    result = solve(Truss(**GROUPED).problem(10, area=(0.1, 50), moving={"C": {"x": (0, 8), "y": (0, 6)}}))
    assert result.feasible and result.outputs["length"].min() == pytest.approx(0.05)


def test_self_weight_acts_half_at_each_end():
    stress = Truss(**TRIANGLE, self_weight=(0, -1)).analyze(torch.tensor([[2.0, 2, 4]])).stress
    assert stress[0, 0].tolist() == pytest.approx([-25 * 65 / 60, -25 * 65 / 60, 10 * 65 / 60])


def test_loads_as_parameters():
    truss = Truss(**GROUPED | {"load_cases": [{"C": (0, "-2 * snow")}, {"B": ("pull", 0), "C": (0, -6)}]})
    problem = truss.problem(10, area=(0.1, 50), parameters={"snow": (0, 50, 30), "pull": (0, 100)})
    areas = solve(problem, parameters={"pull": [0, 96]}).x["areas"]
    assert areas.flatten().tolist() == pytest.approx([5, 4, 5, 10])


def test_the_apex_moves_to_its_lightest_height():
    result = solve(Truss(**GROUPED).problem(10, area=(0.1, 50), moving={"C": {"y": (1, 20)}}))
    assert result.x["y_C"].item() == pytest.approx(4 * math.sqrt(2)) and result.path == "compiled"


@pytest.mark.parametrize("work", [0, 10**6])
def test_derivatives_by_coordinates_are_exact_on_both_paths(work, monkeypatch):
    monkeypatch.setattr(truss_analysis, "COMPILED_WORK", work)
    truss = Truss(**TRIANGLE | {"supports": ["A", "B"]}, self_weight=(0, -1))
    inputs = torch.tensor([[2.0, 3, 4]]).double(), torch.tensor(truss.coordinates[None])
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda a, c: truss.analyze(a, None, c).stress, [part.requires_grad_() for part in inputs])


def test_the_documented_file_gives_truss18(tmp_path):
    text = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/formats.md").read_text(), re.DOTALL)[1]
    result = solve(catalog.truss(written(tmp_path, text)), seed=[0, 1, 2])
    assert abs(gap(result, OPTIMA["truss18"])).max() < 1e-7


@pytest.mark.parametrize("upper", [False, True])
def test_cholesky_solves_compile(upper):
    def model(x):
        matrix = torch.diag_embed(x) + 0.3 * x[:, :, None] * x[:, None]
        factor, ones = torch.linalg.cholesky(matrix, upper=upper), x.new_ones(3, 1)
        half = torch.linalg.solve_triangular(factor, ones.T, upper=upper, left=False)
        return torch.cholesky_solve(ones, factor, upper=upper).sum((1, 2)) + half.square().sum((1, 2)) + x.sum(-1)

    variables = {"x": nnopt.Real(0.1, 3, size=3)}
    result = solve(nnopt.Problem(model, variables=variables))
    x = result.x["x"].clone().requires_grad_()
    (slopes,) = torch.autograd.grad(model(x[None]), x)
    assert result.path == "compiled" and slopes.abs().max() < 1e-5


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ("buckling:", "buckling must hold numbers"),
        ("buckling: -1", "buckling must be positive"),
        ("buckling_safety: 2", "needs buckling"),
        ("self_weight: true", "self_weight must hold numbers"),
        ("self_weight: [0, 0, -1]", r"such as \[0, -1\]"),
        ("moving: {C: {z: [0, 1]}}", "axis of node C"),
        ("moving: {D: {x: [0, 1]}}", "node in a move"),
        ("moving: {C: [0, 1]}", "must be a dict"),
        ("deflections: {sag: {node: C}}", "needs a node, a direction"),
        ("deflections: {sag: {node: C, direction: [0, -1], limit: most}}", "unknown parameter 'most'"),
        ("parameters: {snow: [1, 2, 3]}", "low, high, nominal"),
    ],
)
def test_mistakes_in_a_file(tmp_path, added, message):
    with pytest.raises(ValueError, match=message):
        catalog.truss(written(tmp_path, YAML + added))
