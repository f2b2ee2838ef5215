"""Part tables, choices as parameters, enumeration, and the governing check."""

import numpy as np
import pandas
import pytest
import torch

import nnopt
from experiments import fronts
from experiments.references import sample
from nnopt import Choice, Integer, Problem, Real, Simulator, Status, solve
from nnopt.problem.csv_table import read_table

CLEAN = "Section,Area [cm²],Supplier,I (cm4)\nIPE 200,28.5,North,1943\nIPE 100,10.3,South,171.5\n"
GRADES = {"S355": {"fy": 355, "price": 1.1}, "S235": {"fy": 235, "price": 1.0}}


def written(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "parts.csv").write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN.replace(",", ";").replace(".", ",").replace("\n", "\r\n"), "cp1252"),
        (CLEAN.replace("IPE ", "IPE\xa0"), "utf-8"),
        ("Area [cm²],Section,I (cm4)\n28.5,IPE 200,1943\n10.3,IPE 100,171.5\n", "utf-8"),
        ("Our sections\n\n" + CLEAN.replace("\n", ",,\n") + ",,,\n", "utf-8"),
        ("".join(f",{line}\n" for line in CLEAN.splitlines()), "utf-8"),
    ],
)
def test_files_as_people_save_them(tmp_path, text, encoding):
    choice = Choice(written(tmp_path, text, encoding))
    assert choice.labels == ["IPE 100", "IPE 200"] and choice.table.tolist() == [[10.3, 171.5], [28.5, 1943]]
    assert [choice.columns.position(name) for name in ("area", "I", "I (cm4)")] == [0, 1, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "IPE 100,1,West,2\n", "'IPE 100' comes 2 times"),
        (CLEAN + "Total,38.8,,2114.5\n", "looks like a total"),
        (CLEAN.replace("\n", "\n,cm2,,cm4\n", 1), "row 2 has no label"),
        (CLEAN.split("\n", 1)[1], "must have the columns' titles"),
        ('Section,I\nA,"1,943"\nB,"2,772"\n', "ambiguous"),
        (CLEAN.splitlines()[0], "from 1 to"),
    ],
)
def test_doubtful_files_are_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        Choice(written(tmp_path, text))


def test_a_table_without_names_is_labeled_by_its_first_column(tmp_path):
    bars = Choice(written(tmp_path, "diameter,area,note\n12,113,new\n10,78.5,\n16,201,old\n"))
    assert solve(Problem(lambda bar: bar.diameter + bar.area, variables={"bar": bars})).labels == {"bar": "10"}


def test_a_faulty_column_matters_only_if_it_is_used(tmp_path):
    beams = {"beam": Choice(written(tmp_path, CLEAN.replace("1943", "n/a")))}
    assert solve(Problem(lambda beam: beam.area, variables=beams)).labels == {"beam": "IPE 100"}
    for name, message in (
        ("I", "row 2, column 'I \\(cm4\\)'"),
        ("aera", "unknown column"),
        ("Area [m²]", "unknown col"),
    ):
        with pytest.raises(ValueError, match=message):
            solve(Problem(lambda beam, name=name: beam[name], variables=beams))


@pytest.mark.parametrize("index", [None, 0])
@pytest.mark.parametrize("wrap", [lambda f: f, Simulator, lambda f: Simulator(f, vectorized=True)])
def test_a_model_takes_a_frames_columns_by_name(tmp_path, index, wrap):
    frame = pandas.read_csv(written(tmp_path, CLEAN), index_col=index)

    def model(beam, pair):
        return {"area": beam["area"] + pair.area.sum(-1), "inertia": beam.I}

    variables = {"beam": Choice(frame), "pair": Choice(frame, size=2)}
    result = solve(Problem(wrap(model), variables=variables, minimize="area", limits={"inertia": (1000, None)}))
    assert result.labels == {"beam": "IPE 200", "pair": ["IPE 100"] * 2} and result.proven
    assert result.objective == pytest.approx(49.1)


def tie(wrap=lambda function: function, grades=GRADES):
    def model(area, grade, load):
        return {"cost": area * grade.price, "use": load / (area * grade["fy"])}

    parameters = {"grade": Choice(grades, nominal="S235"), "load": Real(500, 2000, nominal=710)}
    return Problem(
        wrap(model), variables={"area": (1, 20)}, parameters=parameters, minimize="cost", limits={"use": (None, 1)}
    )


@pytest.mark.parametrize("wrap", [lambda function: function, Simulator])
def test_a_choice_as_a_parameter(wrap):
    result = solve(tie(wrap), parameters=pandas.DataFrame({"Grade": ["S355", " S235"]}))
    assert result.objective.tolist() == pytest.approx([2.2, 710 / 235]) and result.path != "autograd"
    frame = result.to_frame()
    assert frame["grade"].tolist() == ["S355", "S235"] and nnopt.evaluate(result.problem, frame).feasible.all()
    with pytest.raises(ValueError, match="did you mean 'S355'"):
        solve(tie(wrap), parameters={"grade": "S356"})


def test_gradients_and_gains_beside_a_choice():
    load = torch.tensor(710.0, dtype=torch.float64, requires_grad=True)
    result = solve(tie(), parameters={"grade": "S355", "load": load})
    assert torch.autograd.grad(result.x["area"], load)[0].item() == pytest.approx(1 / 355)
    assert result.gains["use"].item() == pytest.approx(-2.2)


def test_a_choice_as_the_end_of_a_limit_goes_by_its_value():
    parameters = {"least": Choice([0, 2.5, 4])}
    problem = Problem(
        lambda x: {"f": x, "g": x},
        variables={"x": (-1, 9)},
        parameters=parameters,
        minimize="f",
        limits={"g": ("least", None)},
    )
    assert solve(problem, parameters={"least": [4, 0, 2.5]}).objective.tolist() == pytest.approx([4, 0, 2.5], abs=1e-7)


def test_a_predictor_is_tied_to_its_parameters_table(tmp_path):
    predictor = nnopt.train(tie(), nnopt.MultiHead(steps=100, labels=100))
    predictor.save(path := tmp_path / "tie.safetensors")
    for each in (nnopt.Predictor.load(path, tie()), predictor.compile()):
        assert each.predict({"grade": "S355"}).objective.item() == pytest.approx(2.2)
    with pytest.raises(ValueError, match="differs in its parameters"):
        nnopt.Predictor.load(path, tie(grades=GRADES | {"S275": {"fy": 275, "price": 1.05}}))
    with pytest.raises(ValueError, match="'grade' is a Choice"):
        predictor.export_onnx(tmp_path / "tie.onnx")


def test_cases_from_a_table_match_exhaustive_search():
    problem = fronts.portal_frame()
    parameters = sample(problem, 200)
    result, best = solve(problem, parameters=parameters), fronts.lightest_portal(**parameters)
    assert result.objective.where(result.feasible, np.inf).tolist() == pytest.approx(best.tolist(), rel=1e-12)
    assert result.proven.all() and result.evaluations.max() < 42**2 + 32 and "proven" in str(result)
    assert set(result[result.feasible].status) == {Status.CONVERGED}


def test_nothing_is_proven_unless_every_design_was_answered(clock):
    def failing(n):
        return (n - 5) ** 2 / (n != 7)

    variables, problem = {"n": Integer(0, 20)}, fronts.portal_frame()
    assert not solve(problem, budget=500).proven and not solve(problem, nnopt.Annealing(steps=5)).proven
    assert not solve(Problem(Simulator(failing), variables=variables)).proven
    assert not solve(Problem(Simulator(lambda n, seed: (n - 5) ** 2), variables=variables)).proven
    assert not solve(nnopt.catalog.gear_train(), callback=lambda progress: True).proven


def test_the_governing_limit_is_the_worst_broken_or_the_most_used():
    def model(x):
        return {"f": x, "stress": torch.stack([10 * x, 20 * x], -1), "sag": 1 / x, "fixed": 0 * x + 1}

    limits = {"stress": (None, 100), "sag": (None, 1), "fixed": (1, 1)}
    problem = Problem(model, variables={"x": (0, 20)}, minimize="f", limits=limits)
    result = nnopt.evaluate(problem, {"x": [0.5, 1.1, 4.5, 11, 0]})
    assert (
        result.governing == ["sag", "sag", "stress[1]", "stress[1]", "sag"] == result.to_frame()["governing"].tolist()
    )
    assert result[2].governing == "stress[1]" and "governing" not in solve(nnopt.catalog.sphere(2)).columns()


def test_titles_with_units_are_mapped_only_when_asked(tmp_path):
    path, names = written(tmp_path, "Job\nCase;Span [m]\nA;7,5\n"), {"span": Real(1, 9)}
    assert read_table(path, names, {"span": "span [m]"}).values["span"].tolist() == [7.5]
    with pytest.raises(ValueError, match=r"columns.span=Span \[m\]"):
        read_table(path, names)
    with pytest.raises(ValueError, match=r"did you mean 'Span \[m\]'"):
        read_table(path, names, {"span": "Span [mm]"})
