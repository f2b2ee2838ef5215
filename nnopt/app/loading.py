"""From Hydra's configuration to the library's objects."""

import copy
import dataclasses
import inspect
import runpy
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hydra.utils import get_object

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


def build(node: dict[str, Any], group: str) -> Any:
    """Calls a group's `_target_`. Settings that it does not take replace fields of what it returns."""
    settings = {key: value for key, value in node.items() if key != "_target_"}
    if "_target_" not in node:
        for key in settings:
            raise ValueError(f"{group}.{key} is a setting of a particular {group}: name one with {group}=")
        return None
    target = get_object(node["_target_"])
    preset = inspect.ismethod(target)  # such as Policy.published
    arguments = inspect.signature(target.__self__ if preset else target).parameters
    for key in settings.keys() - arguments.keys():
        raise unknown(f"{group} setting", key, arguments)
    for key, argument in arguments.items():
        if argument.default is argument.empty and settings.get(key) is None:
            raise ValueError(f"this {group} needs {group}.{key}=...")
    return dataclasses.replace(target(), **settings) if preset else target(**settings)


def equipped(problem: Problem, config: dict[str, Any], journal: Path, cleanup: ExitStack) -> Problem:
    """A simulator's problem with the run's journal, and with the workers that the command line asks for."""
    changes = {key: config[key] for key in ("workers", "timeout", "executor") if config[key] is not None}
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
    result = copy.copy(problem)
    result.model = dataclasses.replace(problem.model, journal=problem.model.journal or journal, **changes)
    return result
