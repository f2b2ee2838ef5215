"""Predictors and journals that release 0.1.0 wrote open whole."""

import json
import shutil
from contextlib import closing
from sqlite3 import connect

import numpy as np
import pytest

import nnopt
from experiments.references import gap
from nnopt import Predictor, solve
from nnopt.model.simulator.journal import Journal
from tests import released
from tests.helpers import ROOT, limited, recording, two_wells

DATA = ROOT / "tests/data"
RECORDED = json.loads((DATA / "proposals_v1.json").read_text())


def test_a_predictor_with_several_heads():
    predictor = Predictor.load(DATA / "two_wells_v1.safetensors", two_wells())
    x = predictor.predict({"p": [0.3, -0.3]}, refine=False).x["x"]
    assert x.tolist() == pytest.approx([-1.0356, 1.0356], abs=0.02) and predictor.report.instances == 1000


@pytest.mark.parametrize("name", RECORDED)
def test_predictors_propose_and_report_as_they_did(name, tmp_path):
    problem, recorded = getattr(released, name)(), RECORDED[name]
    Predictor.load(DATA / f"{name}_v1.safetensors", problem).save(tmp_path / "again")
    for path in (DATA / f"{name}_v1.safetensors", tmp_path / "again"):
        predictor, parameters = Predictor.load(path, problem), recorded["parameters"]
        for variable, proposed in predictor.propose(parameters).items():
            assert proposed.flatten().tolist() == pytest.approx(recorded["proposals"][variable], abs=1e-4)
        assert (predictor.report.instances, predictor.report.raw.mean_gap) == (
            recorded["instances"],
            recorded["mean_gap"],
        )
        assert abs(gap(predictor.predict(parameters), solve(problem, parameters=parameters).objective)).max() <= 1e-6


def test_one_can_be_continued():
    predictor = Predictor.load(DATA / "shares_v1.safetensors", released.shares())
    assert nnopt.train(released.shares(), nnopt.MultiHead(steps=20, labels=20), init=predictor).report.instances


def test_a_journal_with_a_version(tmp_path):
    calls, path = [], shutil.copy(DATA / "bowl_v1.sqlite", tmp_path)
    result = solve(limited(recording(calls), journal=path, version="1"), start={"x": 0.75, "y": 0.25}, budget=1)
    assert result.objective == 0.125 and not calls


def test_every_answered_call_of_a_journal_without_one_is_replayed(tmp_path):
    path = shutil.copy(DATA / "misfit_v1.sqlite", tmp_path)
    with closing(connect(path)) as database:
        keys = [key for (key,) in database.execute("SELECT arguments FROM calls") if key.endswith("}")]
    calls = [json.loads(key) for key in keys]
    with closing(Journal(path, "None", ["seed", "n", "v"])) as journal:
        stored = journal.get(map(journal.key, calls))
    # The calls with n = 0 had failed, and are due another try.
    assert len(calls) > 100 and stored == [
        {"objective": pytest.approx(released.misfit(np.array(c["v"]), c["n"], c["seed"]))} if c["n"] else None
        for c in calls
    ]
    for solver, replays in ((nnopt.Local(rounds=24), 20), (None, 8)):  # the first is the one that wrote it
        result = solve(released.noisy_fit(released.misfit, path), solver, budget=160)
        assert result.replays >= replays and not result.failures and result.x["n"] == 2
