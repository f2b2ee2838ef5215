import csv
import subprocess
import sys

import pytest

from tests.helpers import ROOT

TABLES = {
    "optima": 1,
    "ibeam": 4,
    "test_functions": 3,
    "bbob": 1,
    "decisions": 2,
    "tvp": 6,
    "predictors": 2,
    "simulators": 9,
    "tours": 1,
    "cec2006": 1,
    "verdicts": 1,
    "ablations": 3,
    "benchmark": 6,
    "fields": 1,
    "gpu": 1,
    "real_time": 4,
}


@pytest.mark.parametrize("name", TABLES)
def test_quick_setting_writes_its_tables(name, tmp_path):
    line = [sys.executable, "-m", f"experiments.{name}", "quick=true", f"out={tmp_path}"]
    line += ["device=cpu", "threads=1"] if name == "gpu" else []
    process = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    tables = list(tmp_path.glob("*.csv"))
    assert len(tables) == TABLES[name] == len(list(tmp_path.glob("*.md")))
    assert all(list(csv.DictReader(table.read_text().splitlines())) for table in tables)
    assert name not in ("ibeam", "tvp") or len(list(tmp_path.glob("*.png"))) >= 4
