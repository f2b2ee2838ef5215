"""Power flow against the bus admittance matrix, its file reader, and the reactor's two forms."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

import nnopt
from experiments.references import OPTIMA, gap, sample
from nnopt import Local, Status, catalog, solve
from tests.helpers import ROOT

CASE = ROOT / "tests/data/four_buses.m"
TEXT = CASE.read_text()
# From, to, impedance, charging, tap, and rating, as the file gives them.
BRANCHES = [
    (0, 1, 0.01 + 0.06j, 0.03, 1, 40),
    (0, 2, 0.02 + 0.10j, 0.02, 0.98 * np.exp(1j * np.radians(2)), 45),
    (1, 2, 0.015 + 0.08j, 0.02, 1, 1e4),
    (1, 3, 0.02 + 0.09j, 0.01, 1, 60),
]


def by_complex_numbers(design):
    """The cost, each bus's unbalanced power, and the room that each end of a branch has left. In MW and MVAr."""
    voltage, generated = design[:4] * np.exp(1j * np.append(0, design[4:7])), design[7:9] + 1j * design[9:]
    unbalanced = np.array([0, 20 + 5j, 60 + 25j + (2 - 8j) * abs(voltage[2]) ** 2, 35 + 10j]) - [*generated, 0, 0]
    room = []
    for first, second, impedance, charging, tap, rating in BRANCHES:
        own = 1 / impedance + 0.5j * charging
        admittances = np.array([[own / abs(tap) ** 2, -1 / impedance / np.conj(tap)], [-1 / impedance / tap, own]])
        flows = 50 * voltage[[first, second]] * np.conj(admittances @ voltage[[first, second]])
        unbalanced[[first, second]] += flows
        room += list(rating - abs(flows))
    return 0.02 * design[7] ** 2 + 10 * design[7] + 5 + 30 * design[8] + 7, unbalanced.view(float), np.array(room)


def test_the_dispatch_is_that_of_an_independent_statement():
    result = solve(catalog.power_flow(CASE))
    design = np.concatenate(
        [result.x["voltage"], result.x["angle"][1:], 50 * result.x["active"], 50 * result.x["reactive"]]
    )
    cost, unbalanced, room = by_complex_numbers(design)
    assert result.status is Status.CONVERGED and cost == pytest.approx(float(result.objective))
    assert abs(unbalanced).max() < 1e-6 and -1e-6 < room.min() < 1e-4
    reference = minimize(
        lambda x: by_complex_numbers(x)[0] / 1000,
        [1, 1, 1, 1, 0, 0, 0, 60, 60, 0, 0],
        method="SLSQP",
        bounds=[(0.95, 1.05)] * 4 + [(-1, 1)] * 3 + [(0, 150), (10, 90), (-60, 60), (-50, 50)],
        constraints=[
            {"type": kind, "fun": lambda x, i=i: by_complex_numbers(x)[i]} for i, kind in ((1, "eq"), (2, "ineq"))
        ],
        options={"ftol": 1e-13, "maxiter": 500},
    )
    assert abs(gap(result, 1000 * reference.fun)) < 1e-5


def test_a_batch_of_loads():
    problem = catalog.power_flow(CASE)
    result = solve(problem, Local(), parameters=(cases := sample(problem, 50)))
    assert cases["load"].shape == (50, 3) and set(result.status) == {Status.CONVERGED} and result.path == "compiled"
    assert (
        result.outputs["active_balance"].abs().max() < 1e-8
        and nnopt.evaluate(problem, result.to_frame()).feasible.all()
    )


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(),
        lambda text: text.replace("made-up", "inventé").encode("cp1252"),
        lambda text: text.replace(";\n\t", "\n\t").encode(),
        lambda text: text.replace("\t", ", ").replace("\n, ", "\n").encode(),
        lambda text: text.replace("[\n", "[").replace(";\n]", "]").encode(),
        lambda text: text.replace("\t110", " ... % kV\n110").encode(),
        lambda text: (text + "%{\nmpc.bus = [1];\n%}\nmpc.bus_name = {\n'a';\n};\nmpc.areas = [\n1 2;\n];\n").encode(),
    ],
    ids=["windows", "cp1252", "no_semicolons", "commas", "tight_brackets", "continued", "other_fields"],
)
def test_a_case_as_people_save_it(saved, tmp_path):
    (tmp_path / "case.m").write_bytes(saved(TEXT))
    for ours, clean in zip(catalog.power_flow(tmp_path / "case.m").model.case, catalog.power_flow(CASE).model.case):
        np.testing.assert_array_equal(ours, clean)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("mpc.baseMVA = 50;", "", "baseMVA is missing"),
        ("= 50;", "= 0;", "line 4: mpc.baseMVA must be one positive"),
        ("mpc.gencost", "mpc.costs", "gencost is missing"),
        ("\t7\t2\t20", "\t10\t2\t20", "line 9: this bus number is used twice"),
        ("\t10\t3\t0", "\t10\t2\t0", "no reference bus"),
        ("\t20\t5\t", "\t20\t", "line 9: this row of mpc.bus must have 13 columns, got 12"),
        ("\t20\t5\t", "\t20\tfive\t", "line 9: expected only numbers"),
        ("\t20\t5\t", "\t20\tNaN\t", "line 9: expected only numbers"),
        ("1.05", "1,05", "line 8: a comma between digits"),
        ("1.05\t0.95", "0.95\t1.05", "line 8: Vmin is above Vmax"),
        ("\t7\t0\t0\t50", "\t8\t0\t0\t50", "line 19: this generator's bus is not"),
        ("\t7\t41\t", "\t7\t42\t", "line 34: an end of this branch"),
        ("0.015\t0.08", "0\t0", "neither resistance nor reactance"),
        ("\t2\t0\t0\t2\t30", "\t1\t0\t0\t2\t30", "only polynomial costs"),
        ("\t2\t0\t0\t2\t30", "\t2\t0\t0\t4\t30", "lacks coefficients"),
        ("\t2\t0\t0\t2\t30\t7\t0;\n", "", "a row for each of the 3 generators"),
        ("1\t-30\t30;\n];", "1\t-30\t30;", "branch has no closing"),
        ("1\t-30\t30;\n];", "1\t-30\t30;\n];\nmpc.bus(:, 3) = mpc.bus(:, 3) / 1e3;", "code is not run"),
        ("1\t-30\t30;\n];", "1\t-30\t30;\n];\nmpc.dcline = [\n1 2 1;\n];", "DC lines"),
        (TEXT, "", "empty"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_case_is_refused_with_the_cause(old, new, message, tmp_path):
    assert old in TEXT
    (tmp_path / "case.m").write_text(TEXT.replace(old, new))
    with pytest.raises(ValueError, match=message):
        catalog.power_flow(tmp_path / "case.m")


@pytest.mark.parametrize("form", ["sparse", "loop"])
def test_the_reactors_optimum(form):
    result = solve(catalog.reactor(form))
    assert result.status is Status.CONVERGED and abs(gap(result, OPTIMA["reactor"])) < 1e-6


def test_the_reactors_forms_agree_although_the_loop_overflows_from_many_starts():
    cases = sample(catalog.reactor(), 200)
    sparse, loop = (solve(catalog.reactor(form), Local(), parameters=cases) for form in ("sparse", "loop"))
    assert sparse.feasible.sum() > 190
    assert torch.isclose(loop.objective, sparse.objective, 1e-6, 0)[sparse.feasible].double().mean() > 0.98


def test_a_trajectory_with_hundreds_of_equalities_ends_soon():
    result = solve(catalog.reactor(steps=150))
    assert result.status is Status.CONVERGED and result.evaluations < 5000
