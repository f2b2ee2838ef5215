"""A user's own truss, from a YAML file."""

import inspect
import os
from pathlib import Path
from typing import Any

from nnopt.catalog.truss_sizing import Truss
from nnopt.problem.checks import unknown
from nnopt.problem.definition import Problem

# Under the first keys, text names nodes or axes. Under the others, what is no number names a parameter, file or column.
NAMES, MIXED = ("members", "supports", "node"), ("load_cases", "limit", "sections", "buckling")


def truss(path: str | os.PathLike[str]) -> Problem:
    """The lightest truss from a YAML file whose keys are the arguments of `Truss` and `Truss.problem`."""
    from yaml import YAMLError

    try:
        settings = _as_typed(Path(path).read_text(encoding="utf-8-sig"))
        if not isinstance(settings, dict):
            raise ValueError("expected keys such as nodes, members and supports")
        geometry, sizing = (inspect.signature(function).parameters for function in (Truss, Truss.problem))
        for key in settings.keys() - geometry.keys() - sizing.keys():
            raise unknown("key", key, [*geometry, *list(sizing)[1:]])
        for key, argument in [*geometry.items(), *list(sizing.items())[1:]]:
            if argument.default is argument.empty and settings.get(key) is None:
                raise ValueError(f"the key {key!r} is missing")
        settings = {key: _numbers(value, key) for key, value in settings.items()}
        if isinstance(table := settings.get("sections"), str):
            settings["sections"] = Path(path).parent / table
        structure = Truss(**{key: value for key, value in settings.items() if key in geometry})
        return structure.problem(**{key: value for key, value in settings.items() if key in sizing})
    except (YAMLError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _as_typed(text: str) -> Any:
    """Every scalar as text. YAML's own rules read the node 010 as 8 and `no` as False, and let a repeated key win."""
    import yaml

    class Loader(yaml.SafeLoader):  # type: ignore[misc]
        def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
            tag = super().resolve(kind, value, implicit)
            # An empty value stays text, so that a check whose number was forgotten is not dropped in silence.
            return (
                tag
                if kind is not yaml.ScalarNode or (value and tag.endswith((":null", ":merge")))
                else self.DEFAULT_SCALAR_TAG
            )

        def compose_mapping_node(self, anchor: Any) -> Any:
            node, seen = super().compose_mapping_node(anchor), set()
            for key, _ in node.value:
                if (name := str(key.value)) in seen:
                    raise ValueError(f"line {key.start_mark.line + 1}: duplicate key {name}")
                seen.add(name)
            return node

    return yaml.load(text, Loader)


def _numbers(value: Any, key: str) -> Any:
    """With its values as decimal numbers. Keys are names, and stay as typed."""
    if key in NAMES:
        return value
    if isinstance(value, dict):
        own = key == "deflections" and "node" in value
        return {name: _numbers(item, name if own else key) for name, item in value.items()}
    if isinstance(value, list):
        return [_numbers(item, key) for item in value]
    if not isinstance(value, str):
        return value
    try:
        return int(value) if key == "groups" else float(value.lower().replace(".inf", "inf"))
    except ValueError:
        if key in MIXED:
            return {"false": False, "true": True}.get(value.lower(), value) if key == "buckling" else value
        raise ValueError(f"{key} must hold {'whole ' if key == 'groups' else ''}numbers, got {value!r}") from None
