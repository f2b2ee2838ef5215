"""The lightest truss: its variables, its checks, and the model that gives them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnopt.catalog.truss_analysis import AXES, Analysis
from nnopt.problem.batches import on_host
from nnopt.problem.checks import Array, as_numbers, check_positive, unknown
from nnopt.problem.definition import Problem
from nnopt.problem.variables import Choice, Real

SHORTEST = 0.01  # of its first length, that a member may become. Without a length it has no direction.


class Truss(Analysis):
    __doc__ = Analysis.__doc__

    def problem(
        self,
        stress: Any,
        area: Sequence[float] | None = None,
        available_areas: Sequence[float] | None = None,
        compression: Any = None,
        displacement: Any = None,
        *,
        sections: Any = None,
        buckling: Any = None,
        buckling_safety: float = 1.0,
        moving: Mapping[Any, Mapping[str, Sequence[float]]] | None = None,
        deflections: Mapping[str, Mapping[str, Any]] | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> Problem:
        """The lightest truss.

        Args:
            stress, compression: limits, as one magnitude or one for each group.
            area, available_areas, sections: each group's area is in this range, or among these numbers, or that of a
                part from a table as `Choice` takes it, with a column `area`.
            displacement: a limit, as one magnitude or (nodes, axes).
            buckling: k in Euler's critical stress k E A / L², as one number or one for each group; π/4 for a solid
                round bar. Or the sections' column of least inertia I, by default `inertia`, for π² E I / (A L²).
                False leaves the check out.
            buckling_safety: the factor by which a member must stay below that stress.
            moving: by node and axis, the range in which it may move, as {3: {"y": (-225, 245)}}.
            deflections: outputs by name, each with a `node`, a `direction` and perhaps a `limit`, which may be a
                parameter. Each is the largest movement that way in any load case.
            parameters: the names in the load cases and limits, as `Problem` takes them or as (low, high, nominal).
        """
        model = Sizing(self, _member_variable(self.group_count, area, available_areas, sections))
        limits = model.limit_stresses(stress, compression) | model.limit_buckling(buckling, buckling_safety)
        limits |= model.limit_displacements(displacement) | model.measure_deflections(deflections or {})
        limits |= model.move(moving or {})
        declared = {name: _parameter(name, kind) for name, kind in (parameters or {}).items()}
        for name in {
            *self.named_loads,
            *(high for _, high in limits.values() if isinstance(high, str)),
        } - declared.keys():
            raise unknown("parameter", name, declared)
        return Problem(model, variables=model.variables, parameters=declared, minimize="weight", limits=limits)


class Sizing:
    """The model of `Truss.problem`. A vector of members or of freedoms goes through the load cases in turn."""

    def __init__(self, truss: Analysis, members: Real) -> None:
        self.truss, self._columns = truss, members.columns if isinstance(members, Choice) else None
        self.variables = {"sections" if self._columns else "areas": members}
        self._slenderness: Tensor | None = None  # for each member, the share of its critical stress per σ L² A / I
        self._inertia: str | None = None  # the sections' column
        self._deflections = dict[str, tuple[int, Tensor]]()
        self._moves = dict[str, Tensor]()  # for each variable, 1 at the coordinate that it sets
        self._fixed = torch.tensor(truss.coordinates, device="cpu")

    def limit_stresses(self, tension: Any, compression: Any) -> dict[str, Any]:
        self._pull = self._by_member(tension, "the stress limit")
        self._push = self._pull if compression is None else self._by_member(compression, "compression")
        return {"stress": (-self._in_each_case(self._push), self._in_each_case(self._pull))}

    def limit_buckling(self, how: Any, safety: float) -> dict[str, Any]:
        check_positive(safety, "buckling_safety")
        if how is None and self._columns:
            how = "inertia"
            # Tables call it many things, and a check that is dropped in silence errs on the unsafe side.
            if not self._columns.has(how):
                raise ValueError(
                    "the sections have no column `inertia`: name the one to buckle by as `buckling`, or set that to "
                    f"false. Their columns are: {', '.join(self._columns.titles)}"
                )
        if how is None or how is False:
            if safety != 1:
                raise ValueError("buckling_safety needs buckling")
            return {}
        if isinstance(how, str):
            sections = self.variables.get("sections")
            if not isinstance(sections, Choice) or not sections.columns:
                raise ValueError(f"buckling must hold numbers, or name a column of the sections; got {how!r}")
            if sections.table[:, sections.columns.position(how)].min() <= 0:
                raise ValueError(f"the sections' {how!r} must be positive")
            self._inertia, how = how, math.pi**2
        elif how is True:
            raise ValueError(
                "buckling must be k in k E A / L², such as 0.785 for round bars, or a column of the sections"
            )
        self._slenderness = torch.tensor(safety / (self._by_member(how, "buckling") * self.truss.modulus), device="cpu")
        return {"buckling": (None, 1)}

    def limit_displacements(self, reach: Any) -> dict[str, Any]:
        if reach is None:
            return {}
        each = _spread(reach, "the displacement limit", self.truss.coordinates.shape)[self.truss.free.numpy()]
        return {"displacement": (-self._in_each_case(each), self._in_each_case(each))}

    def measure_deflections(self, deflections: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        for name, entry in _as_dict(deflections, "deflections").items():
            if name in ("weight", "stress", "displacement", "buckling", "length"):
                raise ValueError(f"the name {name!r} is used twice: as a deflection, and as another output")
            if (
                not {"node", "direction"}
                <= _as_dict(entry, f"deflection {name!r}").keys()
                <= {"node", "direction", "limit"}
            ):
                raise ValueError(
                    f"deflection {name!r} needs a node, a direction and perhaps a limit; got {entry!r:.80}"
                )
            direction = self.truss.direction(entry["direction"], f"the direction of {name!r}")
            self._deflections[name] = self.truss.node(entry["node"], "deflection"), direction / direction.norm()
        return {name: (None, entry["limit"]) for name, entry in deflections.items() if entry.get("limit") is not None}

    def move(self, moving: Mapping[Any, Mapping[str, Sequence[float]]]) -> dict[str, Any]:
        """Each coordinate becomes a variable, such as `y_3`. It starts where the node is, if that is in its range."""
        axes = list(AXES[: self._fixed.shape[1]])
        for node, ranges in _as_dict(moving, "moving").items():
            for letter, ends in _as_dict(ranges, f"how node {node} moves").items():
                if letter not in axes:
                    raise unknown(f"axis of node {node}:", letter, axes)
                if np.shape(ends) != (2,):
                    raise ValueError(f"node {node} must move in a range (low, high) of {letter}, got {ends!r:.80}")
                at, name = (self.truss.node(node, "move"), axes.index(letter)), f"{letter}_{node}"
                now, (low, high) = self.truss.coordinates[at], as_numbers(ends, f"the range of {name}")
                self.variables[name] = Real(low, high, nominal=now if low <= now <= high else None)
                self._moves[name] = torch.zeros_like(self._fixed)
                self._moves[name][at], self._fixed[at] = 1, 0
        return {"length": (SHORTEST * self.truss.lengths.numpy(), None)} if self._moves else {}

    def __call__(self, **inputs: Any) -> dict[str, Tensor]:
        truss, areas = self.truss, inputs["sections"]["area"] if self._columns else inputs["areas"]
        loads = truss.loads_at(**{name: inputs[name] for name in truss.named_loads}) if truss.named_loads else None
        coordinates = self.coordinates(inputs) if self._moves else None
        weight, stress, displacement = truss.analyze(areas, loads, coordinates)
        moved = displacement.flatten(2).index_select(2, truss.free.to(areas.device))
        outputs = {"weight": weight, "stress": stress.flatten(1), "displacement": moved.flatten(1)}
        lengths = truss.lengths.to(areas) if coordinates is None else truss.geometry(coordinates)[0]
        outputs |= {"length": lengths} if self._moves else {}
        if self._slenderness is not None:
            radii_squared = inputs["sections"][self._inertia] / areas if self._inertia else areas
            factors = self._slenderness.to(areas) * lengths.square() / radii_squared[:, truss.group_of.to(areas.device)]
            outputs["buckling"] = (-stress * factors[:, None]).flatten(1)
        for name, (node, direction) in self._deflections.items():
            each = displacement[:, :, node] @ direction.to(areas)
            outputs[name] = each.amax(1) if each.shape[1] > 1 else each[:, 0]
        return outputs

    def coordinates(self, design: Mapping[str, Tensor]) -> Tensor:
        """(…, nodes, axes), with the nodes where the design has them."""
        moved = [design[name][..., None, None] * unit.to(design[name]) for name, unit in self._moves.items()]
        return sum(moved, self._fixed.to(moved[0]) if moved else self._fixed)

    def areas(self, design: Mapping[str, Tensor]) -> Array:
        """Of one design's members."""
        areas = design["sections"][:, self._columns.position("area")] if self._columns else design["areas"]
        return on_host(areas[self.truss.group_of])

    def utilization(self, outputs: Mapping[str, Tensor]) -> tuple[Array, Array]:
        """For one design's members: the largest share of a limit in any load case, and whether that is buckling's."""
        stress = on_host(outputs["stress"]).reshape(-1, len(self._pull))
        yielding = np.maximum(stress / self._pull, -stress / self._push).max(0)
        buckling = on_host(outputs.get("buckling", 0 * outputs["stress"])).reshape(stress.shape).max(0)
        return np.maximum(yielding, buckling), buckling > yielding

    def _by_member(self, value: Any, what: str) -> Array:
        return _spread(value, what, (self.truss.group_count,))[self.truss.group_of.tolist()]

    def _in_each_case(self, values: Array) -> Array:
        return np.tile(values, len(self.truss.loads))


def _member_variable(groups: int, area: Any, available_areas: Any, sections: Any) -> Real:
    if sum(given is not None for given in (area, available_areas, sections)) != 1 or (
        area is not None and np.shape(area)[:1] != (2,)
    ):
        raise ValueError("give either area=(low, high), a list of available_areas or a table of sections")
    if area is not None:
        variable = Real(area[0], area[1], groups)
        sizes = variable.low
    else:
        variable = choice = Choice(available_areas if sections is None else sections, groups)
        if (choice.columns is None) != (sections is None):
            raise ValueError("available_areas must be numbers, and sections a table with named columns")
        sizes = choice.table[:, choice.columns.position("area")] if choice.columns else choice.table
    if sizes.min() <= 0:
        raise ValueError(f"areas must be positive, got {sizes.min():g}")
    return variable


def _parameter(name: str, kind: Any) -> Any:
    if not isinstance(kind, tuple | list) or len(kind) != 3:
        return kind
    try:
        return Real(kind[0], kind[1], nominal=kind[2])
    except ValueError as error:
        raise ValueError(f"parameter {name!r}, as (low, high, nominal): {error}") from None


def _spread(value: Any, what: str, shape: tuple[int, ...]) -> Array:
    array = as_numbers(value, what)
    if array.shape not in ((), shape, shape[-1:]) or not (array > 0).all():
        raise ValueError(f"{what} must be positive, and one number or of shape {shape}; got {value!r:.80}")
    return np.broadcast_to(array, shape).flatten()


def _as_dict[Key, Value](value: Mapping[Key, Value], what: str) -> Mapping[Key, Value]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{what} must be a dict, got {value!r:.80}")
    return value
