"""`./run`, with stand-ins for Python, pip and the machine, and the versions that it may install."""

import os
import re
import shutil
import subprocess
import tomllib

import pytest

from tests.helpers import ROOT

# It passes the version check unless it is old, and makes a .venv of copies of itself.
PYTHON = """#!/bin/sh
case "$1" in
    -c) exit {old} ;;
    -m) rm -rf "$4"; mkdir -p "$4/bin"; cp "$0" "$4/bin/python"; cp "$0" "$4/bin/pip" ;;
    install) echo "$*" >> "{log}" ;;
esac
"""


@pytest.fixture
def run(tmp_path):
    for name in ("run", "pyproject.toml", ".python-version"):
        shutil.copy2(ROOT / name, tmp_path)

    def program(name, text):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)

    for name in ("old", ".venv/bin/python", ".venv/bin/pip", "new"):
        program(name, PYTHON.format(old=int(name != "new"), log=tmp_path / "log"))
    program("bin/uname", "#!/bin/sh\necho Linux")

    def run(python, gpu=False):
        program("bin/nvidia-smi", f"#!/bin/sh\nexit {int(not gpu)}")
        settings = {"PYTHON": str(tmp_path / python), "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
        return subprocess.run(
            [tmp_path / "run", "echo", "ran"], env=os.environ | settings, capture_output=True, text=True
        )

    return run


def test_an_old_python_is_refused_and_its_venv_replaced(run, tmp_path):
    refused = run("old")
    assert refused.returncode == 1 and "Python 3.14" in refused.stderr and not (tmp_path / "log").exists()
    assert (
        run("new").stdout == "ran\n" and (tmp_path / ".venv/bin/python").read_text() == (tmp_path / "new").read_text()
    )


@pytest.mark.parametrize(("gpu", "message"), [(False, "CPU build"), (True, "several GB")])
def test_it_says_which_pytorch_it_installs(run, tmp_path, gpu, message):
    assert message in run("new", gpu).stderr and ("whl/cpu" in (tmp_path / "log").read_text()) != gpu


def test_it_uses_nothing_that_bash_3_lacks():
    assert not re.search(r"[@?*+!]\(|\[\[|declare -A|mapfile|\^\^|,,|&>>|\|&", (ROOT / "run").read_text())


def test_versions_that_fail_are_not_allowed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert (
        "tensorboard>=2.22" in project["dependencies"] and "onnxscript>=0.7" in project["optional-dependencies"]["onnx"]
    )
