"""CSV files as users save them."""

import csv

import pandas as pd
import pytest

import nnopt
from nnopt.app.tables import write_designs
from nnopt.problem.csv_table import read_table
from tests.helpers import mixed_sizes

BEAM = nnopt.catalog.ibeam()


def read(tmp_path, content, problem=BEAM):
    (tmp_path / "cases.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(tmp_path / "cases.csv", problem.parameters)


@pytest.mark.parametrize(
    "text",
    [
        "load,max_area\n310.5,250\n455,300.25",
        "load;max_area\n310,5;250\n455;300,25\n",
        "sep=;\nload;max_area\n310.5;250\n455;300.25\n",
        "load\tmax_area\n310,5\t250\n455\t300,25\n",
        "\ufeffload,max_area\r\n310.5,250\r\n455,300.25\r\n",
        "load,max_area\r310.5,250\r455,300.25\r",
        " Max_Area , LOAD\n250, 310.5\n300.25, 4.55e2\n",
        "Cases; load, in kN\nload\n\nload,max_area,\n\n310.5,250,\n,,\n455,300.25,\n\n",
        '"load","max_area"\n"310,5","250"\n"455","300,25"\n',
        'id,"order\nqty",load,max_area,note\n7,9,310.5,250,\n8,9,455,300.25,\n',
        "note,load,max_area\nStra\xdfe,310.5,250\n,455,300.25\n".encode("cp1252"),
    ],
)
def test_the_same_table_however_it_is_saved(tmp_path, text):
    values = read(tmp_path, text).values
    assert {name: column.tolist() for name, column in values.items()} == {
        "load": [310.5, 455],
        "max_area": [250, 300.25],
    }


def test_a_single_column_with_decimal_commas(tmp_path):
    assert read(tmp_path, "load\n310,5\n455\n").values["load"].tolist() == [310.5, 455]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("load,length\n1,2\n\n3,\n", "row 4, column 'length'.*empty"),
        ("title\nload,length\n1,n/a\n", "row 3, column 'length'.*'n/a'"),
        ("load,length\nnan,2\n", "row 2, column 'load'"),
        ("load,length\n310,5,200\n", "row 2 has 3 cells"),
        ("load;length\n1.200;200\n", "'1.200' is ambiguous"),
        ("name;load\na;1.200\nb;950\n", "row 2.*'1.200' is ambiguous"),
        ("name\tload\na\t1.200\nb\t950\n", "row 2.*'1.200' is ambiguous"),
        ('load,length\n"1,200",200\n', "'1,200' is ambiguous"),
        ("load;length\n1,5;2.5\n", "ambiguous"),
        ("load,lenght\n1,2\n", "but has 'lenght'"),
        ("length,Load (kN)\n1,2\n", "but has 'Load \\(kN\\)'"),
        ("load,LOAD\n1,2\n", "2 columns for 'load'"),
        ("one,two\n1,2\n", "name none of"),
        ('load,note\n1,"open\n2,x\n', "quotation mark"),
        ("", "empty"),
        ("id,load\na,1\nb,2\nTotal,3\n", "row 4 looks like a total"),
        ("load\n1\n".encode("utf-16"), "UTF-16"),
    ],
)
def test_a_bad_table_names_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_too_large_a_table_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("nnopt.problem.sheet.MAX_BYTES", 4)
    with pytest.raises(ValueError, match="larger than"):
        read(tmp_path, "load\n1\n")


def test_vectors_and_extra_columns_pass_through_as_text(tmp_path):
    text = 'id,q[1],q[0],q[2],q[3],note,a\n007,1.1,1,1.2,1.3,=1+1,-3\n8,2,2,2,2,"two\nlines",@x\n'
    table = read(tmp_path, text, mixed_sizes())
    result = nnopt.solve(mixed_sizes(), parameters=table.values)
    write_designs(tmp_path / "out.csv", result, table, extrapolated=False)
    with (tmp_path / "out.csv").open(newline="") as file:
        first, second = csv.DictReader(file)
    assert list(first) == [
        "id",
        "note",
        "input_a",
        "p",
        "q[0]",
        "q[1]",
        "q[2]",
        "q[3]",
        "a",
        "v[0]",
        "v[1]",
        "v[2]",
        "cost",
        "pair[0]",
        "pair[1]",
        "total",
        "feasible",
        "status",
        "governing",
    ]
    assert [first[key] for key in ("id", "note", "input_a", "q[1]", "feasible", "status")] == [
        "007",
        "'=1+1",
        "-3",
        "1.1",
        "True",
        "CONVERGED",
    ]
    assert (second["note"], second["input_a"], float(second["v[1]"])) == (
        "two\nlines",
        "'@x",
        result.x["v"][1, 1],
    )


@pytest.mark.parametrize("labels", [("thin", "thick"), (10, 0)], ids=["words", "numbers"])
def test_parts_are_read_by_their_labels(labels):
    part = nnopt.Choice(dict(zip(labels, [[1, 5], [2, 3]])))
    problem = nnopt.Problem(lambda part: part.sum(-1), variables={"part": part})
    assert nnopt.solve(problem, start={"part": labels[0]}, budget=1).labels == {"part": labels[0]}
    assert nnopt.solve(problem, start=pd.DataFrame({"part": labels}), budget=1).objective.tolist() == [6, 5]


def test_escape_codes_in_a_label_stay_text():
    problem = nnopt.Problem(
        lambda part: part[:, 0], variables={"part": nnopt.Choice({"\x1b[2Jthin": [1], "thick": [2]})}
    )
    assert "\x1b" not in (text := str(nnopt.solve(problem))) and "\\x1b[2Jthin" in text
