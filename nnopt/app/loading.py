"""From Hydra's configuration to the library's objects."""

import dataclasses
import inspect
import pkgutil
import runpy
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from nnopt import Problem, Simulator
from nnopt.problem.checks import unknown


def from_python(path: str, name: str = "problem") -> Problem:
    """The `Problem` that a Python file leaves in the variable `name`."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"problem.path must name a Python file, but there is no {path}")
    sys.path.insert(0, str(Path(path).resolve().parent))
    variables = runpy.run_path(str(path), run_name="nnopt_problem")
    if not isinstance(problem := variables.get(name), Problem):
        found = [key for key, value in variables.items() if isinstance(value, Problem)]
        hint = f"; to use {found[0]!r}, add problem.name={found[0]}" if found else ""
        raise ValueError(f"{path} must set `{name} = nnopt.Problem(...)`{hint}")
    return problem


def imported(name: Any, setting: str, folder: Path) -> Any:
    """The object with this dotted name. A module in `folder` is found too, but hides none that is installed."""
    if not isinstance(name, str):
        raise TypeError(f"{setting} must be a name such as my_module.my_object, got {name!r}")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        if traceback.extract_tb(error.__traceback__)[-1].filename.startswith(str(folder)):
            raise  # from the user's own module
        raise ValueError(f"{setting}={name} must name an object in a module, as my_module.my_object: {error}") from None


def build(node: dict[str, Any], group: str, folder: Path = Path()) -> Any:
    """Calls a group's `_target_`. Settings that it does not take replace fields of what it returns."""
    settings = {key: value for key, value in node.items() if key != "_target_"}
    if "_target_" not in node:
        for key in settings:
            raise ValueError(f"{group}.{key} is a setting of a particular {group}: name one with {group}=")
        return None
    target = imported(node["_target_"], f"{group}._target_", folder)
    if not callable(target):
        raise TypeError(f"{group}._target_ must name a class or a function, got {target!r:.80}")
    if group == "method" and settings.get("network") is not None:
        settings["network"] = imported(settings["network"], "method.network", folder)
    preset = inspect.ismethod(target)  # such as Policy.published
    arguments = inspect.signature(target.__self__ if preset else target).parameters
    named = {key: each for key, each in arguments.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    if not any(each.kind is each.VAR_KEYWORD for each in arguments.values()):
        for key in settings.keys() - named.keys():
            raise unknown(f"{group} setting", key, named)
    for key, argument in named.items():
        if argument.default is argument.empty and settings.get(key) is None:
            raise ValueError(f"this {group} needs {group}.{key}=...")
    return dataclasses.replace(target(), **settings) if preset else target(**settings)


def equipped(problem: Problem, config: dict[str, Any], journal: Path, cleanup: ExitStack) -> Problem:
    """A simulator's problem with the run's journal, and with the workers that the command line asks for."""
    changes = {key: config[key] for key in ("workers", "timeout", "executor", "runs") if config[key] is not None}
    if not isinstance(problem.model, Simulator):
        for key in changes:
            raise ValueError(f"{key}= applies to a Simulator, and this problem's model is a torch function")
        return problem
    if "executor" in changes:
        try:
            from distributed import Client
        except ImportError as error:
            raise ImportError("executor= needs Dask: pip install '.[cluster]' in nnopt's folder") from error
        client = cleanup.enter_context(Client(changes["executor"], timeout=10))
        changes["executor"] = client.get_executor(pure=False)
    return problem.run_by(dataclasses.replace(problem.model, journal=problem.model.journal or journal, **changes))
