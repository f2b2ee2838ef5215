"""The project as a whole: its documents' examples, and its installed form."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
IN_TURN = """
import shlex, sys
from nnopt.app.main import main
for line in sys.argv[1:]:
    sys.argv = shlex.split(line)
    try:
        main()
    except SystemExit as ended:
        assert not ended.code, line
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def succeed(*line, cwd, **options):
    process = subprocess.run(list(map(str, line)), cwd=cwd, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_importing_the_library_loads_nothing_heavy():
    loaded = set(succeed(sys.executable, "-c", "import nnopt, sys; print(*sys.modules)", cwd=ROOT).split())
    assert not loaded & {"hydra", "omegaconf", "tensorboard", "matplotlib", "onnx", "loky", "scipy", "pandas"}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run(page, tmp_path, monkeypatch, clock):
    clock.tick = 5e-3
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), names := {"__name__": "__main__"})
    assert "nnopt" in names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (linked := page.parent / (target or page.name)).exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in linked.read_text().lower().replace("-", " ")


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_notebooks_run(path, tmp_path):
    notebook = nbformat.read(path, 4)
    steady_clock = "import itertools, time; time.perf_counter = itertools.count(0, 4e-3).__next__"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(steady_clock))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert all(cell.outputs for cell in notebook.cells[1:] if cell.cell_type == "code")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_documented_commands_run_once_installed_elsewhere(source, tmp_path):
    clone, site, work = tmp_path / "clone", tmp_path / "site", tmp_path / "work"
    for name in ("nnopt", "conf"):
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, clone)
    pip, quick = [sys.executable, "-m", "pip"], ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        succeed(*pip, "wheel", *quick, ".", cwd=clone)
    else:
        for words in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            succeed("git", *words.split(), cwd=clone)
    target = next(clone.glob("*.whl")) if source == "wheel" else f"git+{clone.as_uri()}"
    succeed(*pip, "install", *quick, "--target", site, target, cwd=tmp_path)

    work.mkdir()
    (work / "cases.csv").write_text("load,max_area\n400,280\n")
    (work / "my_beam.py").write_text(blocks(ROOT / "docs/problems.md", "python")[0])
    (work / "my_truss.yaml").write_text(blocks(ROOT / "docs/formats.md", "yaml")[0])
    options = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in succeed(sys.executable, "-c", "import nnopt.conf; print(nnopt.conf.__file__)", **options)
    lines = "".join(blocks(ROOT / "docs/command-line.md", "sh")).splitlines()
    for name, code in zip(("my_solver", "my_network"), blocks(ROOT / "docs/extending.md", "python")):
        (work / f"{name}.py").write_text(code)
        assert len(code.splitlines()) <= 40
    lines += blocks(ROOT / "docs/extending.md", "sh")[0].splitlines()
    # Between them, the two installs run every line. All but one share a process, since starting one takes seconds.
    first, *rest = [line for line in lines if ("beam.safetensors" in line or "my_network" in line) == (source == "git")]
    assert succeed(site / "bin/nnopt", *shlex.split(first)[1:], **options)
    assert succeed(sys.executable, "-P", "-c", IN_TURN, *rest, **options).count("Run folder") >= len(rest)
