import csv
import json
import math
import signal
import sqlite3
import sys
import time
from contextlib import closing

import pytest
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import nnopt
from nnopt.app import main as app
from nnopt.app.loading import build
from nnopt.app.main import main
from tests.helpers import ROOT, command

SIMULATOR = """
import nnopt
def function(x, y):
    with open("calls", "a") as log:
        print(x, file=log)
    return (x - 1) ** 2 + (y - 0.5) ** 2
problem = nnopt.Problem(nnopt.Simulator(function), variables={"x": (-2, 2), "y": (-2, 2)})
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, and gives its exit status and what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(line):
        # Hydra's logging set-up would replace pytest's.
        quiet = ["hydra/job_logging=none", "hydra/hydra_logging=none"]
        monkeypatch.setattr(sys, "argv", ["nnopt", *line.split(), *quiet])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


def result_in(folder):
    return json.loads((folder / "result.json").read_text())


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize("option", sorted(f"{path.parent.name}={path.stem}" for path in ROOT.glob("conf/*/*.yaml")))
def test_every_config_composes_and_builds(option):
    group, name = option.split("=")
    with initialize_config_module("nnopt.conf", version_base="1.3"):
        node = OmegaConf.to_container(compose("config", ["problem=ibeam"] * (group != "problem") + [option])[group])
    if name in ("python", "truss", "power_flow"):
        with pytest.raises(ValueError, match=r"needs problem\.path"):
            build(node, group)
    else:
        kinds = {
            "problem": nnopt.Problem,
            "solver": nnopt.Policy | nnopt.Annealing | nnopt.Cuckoo | nnopt.Local | nnopt.Surrogate | None,
            "method": nnopt.MultiHead | nnopt.CenterBoundary,
        }
        assert isinstance(build(node, group), kinds[group])


def test_the_readme_command_and_its_run_folder(run, tmp_path):
    status, text = run("solve problem=ibeam solver=policy")
    (folder,) = tmp_path.glob("outputs/*/*")
    result, events = result_in(folder), EventAccumulator(str(folder)).Reload()
    assert status == 0 and "0.0130741189" in text and result["feasible"] and result["status"] == "CONVERGED"
    assert result["objective"] == pytest.approx(0.013074118905, rel=1e-8) and result["x"]["h"] == 80
    curves = {
        "objective/best",
        "objective/current",
        "violation/best",
        "feasible_share",
        "limited/area",
        "limited/stress",
    }
    assert curves <= set(events.Tags()["scalars"]) and events.PluginTagToContent("hparams")
    assert events.Scalars("objective/best")[-1].value == pytest.approx(result["objective"])
    assert {"convergence.png", "scatter.png", "config.yaml"} <= {path.name for path in folder.iterdir()}


@pytest.mark.parametrize(("name", "figure"), [("truss10", "truss"), ("truss25", "truss"), ("tsp", "tour")])
def test_pictures_of_structures(run, tmp_path, name, figure):
    assert (
        run(f"solve problem={name} hydra.run.dir=run")[0] == 0
        and (tmp_path / f"run/{figure}.png").stat().st_size > 5000
    )


def test_a_table_with_an_unsolvable_case_exits_with_3(run, tmp_path):
    (tmp_path / "cases.csv").write_text("id;load;max_area\nA;600;300\nB;700;200\n")
    assert run("solve problem=ibeam input=cases.csv output=designs.csv +parameters.length=250")[0] == 3
    assert [(row["id"], row["feasible"], row["length"]) for row in rows_of(tmp_path / "designs.csv")] == [
        ("A", "True", "250.0"),
        ("B", "False", "250.0"),
    ]


def test_train_predict_and_export(run, tmp_path):
    (tmp_path / "cases.csv").write_text("a1,a2,a3,a4,a5\n3,4,4,4,5\n-7,2,-3,-6,-8\n")
    common = "problem=tvp_quadratic predictor=model.safetensors"
    status, text = run(
        f"train {common} method=center_boundary method.samples=2000 method.iterations=30 hydra.run.dir=run"
    )
    tags = EventAccumulator(str(tmp_path / "run")).Reload().Tags()
    assert (
        status == 0
        and "worst gap" in text
        and {"parity", "errors"} == set(tags["images"])
        and "loss/validation/center" in tags["scalars"]
    )
    assert run(f"predict {common} input=cases.csv output=designs.csv")[0] == 0
    answers = [float(row[name]) for row in rows_of(tmp_path / "designs.csv") for name in ("x1", "x2", "y")]
    assert answers == pytest.approx([-0.375, -0.4375, 3.15625, 5, 5, -265], abs=1e-8)
    assert run(f"export {common} output=model.onnx")[0] == 0 and (tmp_path / "model.onnx").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("solv problem=ibeam", "did you mean 'solve'"),
        ("solve problem=mine.py", "problem=python problem.path=mine.py"),
        ("solve problem=ibeam --input a.csv", "as in input=VALUE"),
        ("solve", "must specify 'problem'"),
        ("solve problem=ibeem", "Could not find 'problem/ibeem'"),
        ("solve problem=ibeam budgt=3", "did you mean 'budget'"),
        ("solve problem=ibeam +budgt=3", "did you mean 'budget'"),
        ("solve problem=ibeam solver=cuckoo solver.nest=3", "did you mean 'nests'"),
        ("solve problem=ibeam solver.starts=3", "name one with solver="),
        ("solve problem=ibeam +parameters.lode=3", "did you mean 'load'"),
        ("solve problem=ibeam workers=2", "applies to a Simulator"),
        ("solve problem=ibeam predictor=x", "no use for predictor="),
        ("solve problem=ibeam input=none.csv", "no table at none.csv"),
        ("solve problem=ibeam input=cases.csv output=./cases.csv", "would replace input"),
        ("solve problem=ibeam input=cases.csv output=out.csv", "row 2, column 'load'"),
        ("solve problem=ibeam resume=nowhere", "earlier run's folder"),
        ("predict problem=ibeam", "needs predictor=FILE"),
        ("predict problem=ibeam predictor=cases.csv", "not a predictor file"),
    ],
)
def test_a_mistake_prints_one_message(run, tmp_path, line, message):
    (tmp_path / "cases.csv").write_text("load\nheavy\n")
    status, text = run(line)
    assert status == 1 and message in text and "Traceback" not in text and text.count("Error") == 1
    assert [path.name for path in tmp_path.glob("*.csv")] == ["cases.csv"] and (
        tmp_path / "cases.csv"
    ).read_text() == "load\nheavy\n"


def test_an_error_in_the_users_model_shows_their_line(run, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import nnopt\ndef model(x):\n    return x / lenght\nproblem = nnopt.Problem(model, variables={'x': (0, 1)})"
    )
    status, text = run("solve problem=python problem.path=mine.py")
    assert status == 1 and 'mine.py", line 3' in text and "x / lenght" in text and "evaluator" not in text


def test_help(run):
    status, text = run("--help")
    assert status == 0 and all(
        word in text for word in ("export", "truss200", "center_boundary", "resume", "nnopt solve problem=ibeam")
    )


def test_resume_makes_only_the_two_calls_that_check_the_journal(run, tmp_path):
    (tmp_path / "mine.py").write_text(SIMULATOR)
    run("solve problem=python problem.path=mine.py seed=3 hydra.run.dir=first")
    for earlier, folder in (("first", "second"), ("second", "third")):
        (tmp_path / "calls").write_text("")
        status, text = run(f"solve resume={earlier} hydra.run.dir={folder}")
        assert status == 0 and "were replayed" in text and len((tmp_path / "calls").read_text().split()) == 2
        assert result_in(tmp_path / folder)["x"] == result_in(tmp_path / "first")["x"]


@pytest.mark.filterwarnings("ignore:Not measured")
@pytest.mark.parametrize("line", ["solve solver=cuckoo output=kept", "train budget=2000 predictor=kept"])
def test_an_outage_is_an_error_and_replaces_no_file(run, tmp_path, line):
    (tmp_path / "kept").write_text("earlier work")
    (tmp_path / "mine.py").write_text(
        "import nnopt\nlicences = iter(range(150))\n"
        "simulator = nnopt.Simulator(lambda x, p: 0 * next(licences) + (x - p) ** 2)\n"
        "problem = nnopt.Problem(simulator, variables={'x': (0, 1)}, parameters={'p': nnopt.Real(0, 1, nominal=0.3)})"
    )
    status, text = run(f"{line} problem=python problem.path=mine.py")
    assert (
        status == 1 and "stopped working (StopIteration" in text and (tmp_path / "kept").read_text() == "earlier work"
    )


@pytest.mark.parametrize("name", ["données.csv", "cases(1).csv", "007", "a=b&c.csv"])
@pytest.mark.parametrize("chdir", ["false", "true"])
def test_paths_are_taken_as_typed(run, tmp_path, name, chdir):
    (tmp_path / name).write_text("load\n300\n")
    assert run(f"solve problem=ibeam input={name} output=out-{name} hydra.job.chdir={chdir}")[0] == 0
    assert rows_of(tmp_path / f"out-{name}")[0]["load"] == "300.0"


def test_resume_of_a_run_with_an_interpolation(run, tmp_path):
    (tmp_path / "mine.py").write_text(SIMULATOR)
    run("solve problem=python problem.path=mine.py seed=3 output=seed${seed}.csv hydra.run.dir=first")
    (tmp_path / "seed3.csv").unlink()
    assert run("solve resume=first hydra.run.dir=second")[0] == 0 and (tmp_path / "seed3.csv").exists()


def test_a_sweep_may_name_an_output_for_each_job_but_not_one_for_all(run, tmp_path):
    assert run("solve -m problem=ibeam output=a.csv,b.csv")[0] == 0 and len(list(tmp_path.glob("*.csv"))) == 2
    status, text = run("solve -m problem=ibeam seed=0,1 output=c.csv")
    assert status == 1 and "another job of this sweep writes" in text


def test_a_sweeper_is_given_infinity_for_an_infeasible_trial(run, monkeypatch):
    scores, job = [], app._job
    monkeypatch.setattr(app, "_job", lambda *arguments: scores.append(job(*arguments)))
    assert run("solve -m problem=ibeam parameters.max_area=1,300")[0] == 3
    assert scores == [math.inf, pytest.approx(0.013074118905)]


def test_a_terminal_that_lacks_an_outputs_name(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    (tmp_path / "mine.py").write_text(
        "import nnopt\nproblem = nnopt.Problem(lambda x: {'σ': x}, variables={'x': (0, 1)})", encoding="utf-8"
    )
    process = command("solve", "problem=python", "problem.path=mine.py", "output=designs.csv", cwd=tmp_path)
    assert "\\u03c3 = 0" in process.communicate()[0] and process.returncode == 0
    assert "σ" in (tmp_path / "designs.csv").read_text(encoding="utf-8")


def test_a_sweep_on_joblibs_launcher(tmp_path):
    words = [
        "problem=ibeam",
        "parameters.max_area=300,100",
        "hydra/launcher=joblib",
        "hydra.launcher.n_jobs=2",
        "hydra.sweep.dir=sweep",
    ]
    process = command("solve", "-m", *words, cwd=tmp_path)
    process.communicate()
    jobs = sorted(tmp_path.glob("sweep/[0-9]*"))
    assert process.returncode == 3 and [result_in(job)["feasible"] for job in jobs] == [True, False]
    assert [job.name for job in jobs] == ["0_parameters.max_area=300", "1_parameters.max_area=100"]
    assert len((tmp_path / "sweep/runs.csv").read_text().splitlines()) == 3


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_dask_cluster(tmp_path):
    from distributed import LocalCluster

    (tmp_path / "mine.py").write_text(
        SIMULATOR.replace('"calls"', repr(str(tmp_path / "calls"))).replace(
            "print(x,", "print(__import__('os').getpid(),"
        )
    )
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        words = [
            "problem=python",
            "problem.path=mine.py",
            f"executor={cluster.scheduler_address}",
            "hydra.run.dir=run",
        ]
        process = command("solve", *words, cwd=tmp_path)
        assert "feasible" in process.communicate()[0]
        assert {int(pid) for pid in (tmp_path / "calls").read_text().split()} == {
            worker.pid for worker in cluster.workers.values()
        }
    with closing(sqlite3.connect(tmp_path / "run/journal.sqlite")) as journal:
        assert (
            journal.execute("SELECT count(*) FROM calls").fetchone()[0] > 10
            and result_in(tmp_path / "run")["objective"] < 1e-9
        )


@pytest.mark.parametrize(
    ("words", "kept"),
    [
        ("solve problem=ibeam solver=cuckoo seconds=300", "result.json"),
        ("train problem=ibeam method.steps=1000000 method.labels=100", "predictor.safetensors"),
    ],
)
def test_ctrl_c_saves_the_best_so_far(tmp_path, words, kept):
    process = command(*words.split(), "hydra.run.dir=run", cwd=tmp_path)
    while process.poll() is None and sum(path.stat().st_size for path in tmp_path.glob("run/events*")) < 2000:
        time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    assert (
        "Traceback" not in process.communicate()[1] and process.returncode == 130 and (tmp_path / "run" / kept).exists()
    )


def test_evaluate_checks_a_design_or_a_table_of_them(run, tmp_path):
    beam = "evaluate problem=ibeam design.h=80 design.b=50 design.tw=0.9"
    assert run(f"{beam} design.tf=2.3")[0] == 0 and "BROKEN" in run(f"{beam} design.tf=3")[1]
    assert "lacks 'tf'" in run(beam)[1] and "needs a design" in run("evaluate problem=ibeam")[1]
    assert (
        "unknown variable 'load'" in run(f"{beam} design.load=3")[1]
        and "no use for budget" in run(f"{beam} budget=3")[1]
    )
    (tmp_path / "own.csv").write_text("name;tf;max_area\nA;2,3;300\nB;3;300\nC;3;400\n")
    assert run(f"{beam} input=own.csv output=checked.csv")[0] == 3
    verdicts = [(row["name"], row["feasible"]) for row in rows_of(tmp_path / "checked.csv")]
    assert verdicts == [("A", "True"), ("B", "False"), ("C", "True")]


OWN = """
from torch import nn
class Sampling:
    def __init__(self, count=8):
        self.count = count
    def search(self, search):
        while True:
            yield {"share": search.evaluate(search.uniform(self.count)).feasible}
def build(inputs, outputs):
    return nn.Linear(inputs, outputs)
"""


def test_ones_own_solver_and_network(run, tmp_path):
    (tmp_path / "own_parts.py").write_text(OWN)
    own = "solve problem=spring solver._target_=own_parts.Sampling"
    assert "Sampling()" in run(f"{own} solver.count=50 budget=500 hydra.run.dir=run hydra.job.chdir=true")[1]
    assert "share" in EventAccumulator(str(tmp_path / "run")).Reload().Tags()["scalars"]
    assert "did you mean 'count'" in run(f"{own} solver.cont=5")[1] and "must name an object" in run(f"{own}s")[1]
    common = "problem=tvp_parabola predictor=model.safetensors"
    assert run(f"train {common} method.network=own_parts.build method.steps=20 budget=500")[0] == 0
    assert "Give network=" in run(f"predict {common}")[1] and run(f"predict {common} network=own_parts.build")[0] == 0


def test_a_sweep_names_its_runs_by_what_varied_and_ends_in_a_table(run, tmp_path):
    line = "solve -m problem=ibeam solver=cuckoo,annealing parameters.load=500 budget=700,0 hydra.sweep.dir=sweep"
    status, text = run(line)
    rows = rows_of(tmp_path / "sweep/runs.csv")
    assert status == 1 and "runs.csv" in text and "parameters.load" not in rows[0]
    assert [(row["solver"], row["status"] == "ERROR") for row in rows] == [
        ("cuckoo", False),
        ("cuckoo", True),
        ("annealing", False),
        ("annealing", True),
    ]
    assert rows[2]["folder"] == "2_budget=700,solver=annealing"
    folder = tmp_path / "sweep" / rows[2]["folder"]
    result, events = result_in(folder), EventAccumulator(str(folder)).Reload()
    assert float(rows[2]["objective"]) == result["objective"] == pytest.approx(events.Scalars("Score")[0].value)
    assert all(point.step == point.value for point in events.Scalars("evaluations"))
    # With an experiment's summary, TensorBoard would show only the columns of whichever run it read first.
    contents = events.PluginTagToContent("hparams")
    assert metadata.EXPERIMENT_TAG not in contents and min(events.Tags()["scalars"]) == "Score"
    logged = metadata.parse_session_start_info_plugin_data(contents[metadata.SESSION_START_INFO_TAG]).hparams
    assert (logged["solver"].string_value, logged["budget"].number_value) == ("annealing", 700) and "seed" in logged


def test_a_swept_path_stays_inside_the_sweeps_folder(run, tmp_path):
    (tmp_path / "cases").mkdir()
    for name in ("a.csv", "=b.csv"):
        (tmp_path / "cases" / name).write_text("load\n500\n")
    assert run("solve -m problem=ibeam input=cases/../cases/a.csv,cases/=b.csv hydra.sweep.dir=sweep")[0] == 0
    assert len(list(tmp_path.glob("sweep/*/result.json"))) == 2


def test_a_front_is_written_as_a_table_and_a_plot(run, tmp_path):
    assert run("pareto problem=ibeam minimize=area maximize=[h] points=5 output=front.csv hydra.run.dir=run")[0] == 0
    assert run("pareto problem=ibeam minimize=[area,deflection] points=5 output=front.csv hydra.run.dir=run")[0] == 0
    areas = [float(row["area"]) for row in rows_of(tmp_path / "front.csv")]
    assert len(areas) == 5 and areas == sorted(areas) and (tmp_path / "run/front.png").exists()


def test_a_title_with_a_unit_is_mapped_and_each_case_names_its_governing_check(run, tmp_path):
    (tmp_path / "cases.csv").write_text("Job,Load[kN],max_area\nA,400,300\nB,400,100\n")
    assert run("solve problem=ibeam input=cases.csv columns.load=Load[kN] output=out.csv")[0] == 3
    first, second = rows_of(tmp_path / "out.csv")
    assert (first["load"], first["governing"], second["feasible"]) == ("400.0", "area", "False") and second["governing"]
