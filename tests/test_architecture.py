"""The rules of docs/architecture.md, checked on the source."""

import ast
import graphlib
import re

import pytest

from tests.helpers import ROOT

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in sorted(ROOT.glob("nnopt/**/*.py"))
}
MAY_IMPORT = {
    "files": set(),
    "problem": set(),
    "catalog": {"problem"},
    "native": {"problem"},
    "nlp": {"native", "problem"},
    "model": {"nlp", "native", "problem"},
    "engine": {"model", "nlp", "native", "problem"},
    "solvers": {"engine", "model", "nlp", "native", "problem"},
    "prediction": {"solvers", "engine", "model", "nlp", "native", "problem", "files"},
    "contract": {"prediction", "solvers", "engine", "problem"},
    "app": {"", "prediction", "engine", "problem", "catalog", "files"},
}


def imports(module):
    """Our own modules that it imports, wherever in the file it does so."""
    found = set()
    for node in ast.walk(SOURCES[module]):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            found |= {name if (name := f"{node.module}.{a.name}") in SOURCES else node.module for a in node.names}
    return found & SOURCES.keys()


def layer(module):
    return [*module.split("."), ""][1]


def within(*packages):
    return [module for module in SOURCES if module.startswith(tuple(f"nnopt.{package}" for package in packages))]


def names(module):
    nodes = list(ast.walk(SOURCES[module]))
    return {n.id for n in nodes if isinstance(n, ast.Name)} | {n.attr for n in nodes if isinstance(n, ast.Attribute)}


def test_imports_point_one_way():
    assert "nnopt.solvers.local.descent" in SOURCES
    for module in SOURCES.keys() - {"nnopt"}:
        assert {layer(name) for name in imports(module)} <= {layer(module), *MAY_IMPORT[layer(module)]}, module


def test_imports_form_no_circle():
    # The catalog's package only gathers its modules, which import one another by name.
    graph = {module: imports(module) - {"nnopt.catalog"} - {module} for module in SOURCES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_every_package_is_installed():
    packages = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("nnopt/**/__init__.py")}
    assert packages <= set(re.findall(r'"(nnopt[\w.]*)",', (ROOT / "pyproject.toml").read_text()))


@pytest.mark.parametrize("module", within("engine", "solvers", "prediction"))
def test_no_method_asks_what_kind_of_model_it_has(module):
    assert not {name for name in names(module) if "simulat" in name.lower()}
    # A fingerprint and an exported graph are made of the torch function itself.
    if module not in ("nnopt.prediction.fingerprint", "nnopt.prediction.export"):
        assert not [name for name in imports(module) if name.startswith(("nnopt.model.torch", "nnopt.model.simulator"))]


def test_only_one_file_knows_what_a_key_is_made_of():
    for module, tree in SOURCES.items():
        numbers = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
        assert (module == "nnopt.problem.ranking") == any(number in (1e200, 1e230) for number in numbers)
        private = [a.name for n in ast.walk(tree) if isinstance(n, ast.ImportFrom) for a in n.names if a.name[0] == "_"]
        assert not private, module


def written_fields(tree):
    """Each `a.field` that is assigned to, in whole or in part, or changed in place; unless `a` is `self`."""
    for node in ast.walk(tree):
        target = None
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            target = node
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            target = node.func.value if re.fullmatch(r"[a-z_]*[a-z]_", node.func.attr) else None
        while isinstance(target, ast.Subscript):
            target = target.value
        if isinstance(target, ast.Attribute) and ast.unparse(target.value) != "self":
            yield target


def own_fields(tree):
    declared = {
        line.target.id
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
        for line in node.body
        if isinstance(line, ast.AnnAssign)
    }
    stores = [n for n in ast.walk(tree) if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)]
    return declared | {node.attr for node in stores if ast.unparse(node.value) == "self"}


def test_no_field_is_written_from_another_file():
    ours = set().union(*map(own_fields, SOURCES.values()))
    foreign = [
        f"{module}:{field.lineno} {ast.unparse(field)}"
        for module, tree in SOURCES.items()
        # Compiled routines share records, since they can have no objects.
        if layer(module) != "nlp" and not module.endswith(".kernels")
        for field in written_fields(tree)
        if field.attr in ours - own_fields(tree) and ast.unparse(field.value) != "ctx"  # which is autograd's
    ]
    assert not foreign
