"""The objective and limits as rows of a matrix, and the one rule that ranks designs.

`values` (V, n) stacks every output, then the variables and parameters that limits name. Each side of
each limit becomes a residual that must be ≤ 0, or = 0 for an equality.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnopt.problem.checks import unknown
from nnopt.problem.definition import End, Problem
from nnopt.problem.space import column_names

Shapes = dict[str, tuple[int, ...]]

# A limit smaller than this share of its output's typical magnitude counts as "nearly zero".
ZERO_SHARE = 1e-4
# A rank is one number: the objective if feasible, violation × INFEASIBLE if not, inf if undefined.
INFEASIBLE = 1e200
FEASIBLE_BELOW = 1e160
# A design that leans on the tolerance must gain more than this many times what it leans.
LEAN_CHARGE = 100.0


class Evaluation(NamedTuple):
    values: Tensor  # (V, n)
    objective: Tensor  # (n,), signed so that less is better
    residuals: Tensor  # (M, n), in the outputs' own units
    scale: Tensor  # (M, n), what each residual is measured against
    violation: Tensor  # (n,)
    rank: Tensor  # (n,), less is better

    @property
    def functions(self) -> Tensor:
        """The objective above the residuals, (1 + M, n)."""
        return torch.cat([self.objective[None], self.residuals])


class Side(NamedTuple):
    """One residual: sign × (values[value] − values[end] − constant)."""

    name: str
    label: str
    value: int
    end: int | None
    constant: float
    sign: float
    equality: bool
    linear: bool


class Limits:
    """Residual rows are ordered: equalities, inequalities, linear inequalities, linear equalities."""

    def __init__(self, problem: Problem, outputs: Shapes, device: torch.device) -> None:
        self.problem, self.outputs = problem, outputs
        self.objective_name = _objective_name(problem, outputs)
        self.shapes = outputs | _named_inputs(problem, outputs, self.objective_name)
        self.rows: dict[str, range] = {}
        self.size = 0
        for name, shape in self.shapes.items():
            self.rows[name] = range(self.size, self.size + math.prod(shape))
            self.size += math.prod(shape)
        if len(self.rows[self.objective_name]) != 1:
            got = ", ".join(map(str, self.shapes[self.objective_name]))
            raise ValueError(f"the objective {self.objective_name!r} must have shape (N,), got (N, {got})")
        self.objective_row = self.rows[self.objective_name][0]
        sides = [side for name, ends in problem.limits.items() for side in self._sides(name, *ends)]
        self.sides = sides = sorted(sides, key=lambda side: (side.linear, side.equality == side.linear))
        self.count = len(sides)
        self.equalities = sum(side.equality and not side.linear for side in sides)
        self.nonlinear = sum(not side.linear for side in sides)
        self.linear_equalities = sum(side.equality and side.linear for side in sides)
        needed = {
            self.objective_row,
            *(row for side in sides[: self.nonlinear] for row in (side.value, side.end)),
        }
        self.only_linear = [name for name in problem.linear if needed.isdisjoint(self.rows[name])]

        def column(numbers: list[float]) -> Tensor:
            return torch.tensor(numbers, dtype=torch.float64, device=device)[:, None]

        self.value_rows = column([side.value for side in sides])[:, 0].long()
        self.end_rows = column([side.value if side.end is None else side.end for side in sides])[:, 0].long()
        self.named = column([side.end is not None for side in sides]).bool()
        self.any_named = any(side.end is not None for side in sides)
        self.constants = column([side.constant for side in sides])
        self.signs = column([side.sign for side in sides])
        self.equality = column([side.equality for side in sides]).bool()
        self.absolute = column([problem.absolute.get(side.name, 0.0) for side in sides])
        self.calibrate(column([1.0] * self.size)[:, 0], 1.0)

    def calibrate(self, typical: Tensor, spread: float) -> None:
        """Set the typical magnitude of each value (V,), and how much the objective varies."""
        self.typical, self.spread = typical, spread
        self.floor = (ZERO_SHARE * typical[self.value_rows, None]).clamp(min=1e-150)

    def _sides(self, name: str, low: End, high: End) -> list[Side]:
        rows, problem = self.rows[name], self.problem

        def elements(end: End, open_end: float) -> list[tuple[int | None, float]]:
            given = np.asarray(self.rows[end] if isinstance(end, str) else open_end if end is None else end)
            if given.ndim > 1 or given.size not in (1, len(rows)):
                raise ValueError(f"an end of limit {name!r} must have 1 or {len(rows)} elements, got {given.size}")
            each = np.broadcast_to(given, len(rows)).tolist()
            return [(element, 0.0) if isinstance(end, str) else (None, element) for element in each]

        def linear(end: End) -> bool:
            if isinstance(end, str) and end in self.outputs:
                return end in problem.linear and callable(problem.model)
            return bool(problem.linear) and callable(problem.model)

        sides = []
        labels = column_names(name, self.shapes[name])
        for row, label, below, above in zip(rows, labels, elements(low, -math.inf), elements(high, math.inf)):
            equality = below == above
            for sign, given, (end, constant) in [(1.0, high, above), (-1.0, low, below)][: 2 - equality]:
                if math.isfinite(constant):
                    is_linear = linear(name) and linear(given)
                    sides.append(Side(name, label, row, end, constant, sign, equality, is_linear))
        return sides

    def stack(self, named: dict[str, Tensor]) -> Tensor:
        """Outputs and inputs by name as `values`."""
        if not any(self.shapes.values()):
            return torch.stack([named[name] for name in self.shapes]).double()
        blocks = [named[name].flatten(1).T if shape else named[name][None] for name, shape in self.shapes.items()]
        return torch.cat(blocks).double()

    def unstack(self, values: Tensor) -> dict[str, Tensor]:
        """The outputs in `values`, by name, batch axis first."""
        if not any(self.shapes.values()):
            return dict(zip(self.outputs, values.unbind()))
        rows = self.rows
        return {
            name: values[rows[name].start : rows[name].stop].t() if shape else values[rows[name].start]
            for name, shape in self.outputs.items()
        }

    def ends(self, values: Tensor) -> Tensor:
        if not self.any_named:
            return self.constants
        return torch.where(self.named, values.index_select(0, self.end_rows), self.constants)

    def nonlinear_functions(self, values: Tensor) -> Tensor:
        """`Evaluation.functions` without the linear rows or the constants, for differentiation."""
        rows = slice(self.nonlinear)
        residuals = values.index_select(0, self.value_rows[rows])
        if self.any_named:
            residuals = residuals - values.index_select(0, self.end_rows[rows]).where(self.named[rows], 0)
        return torch.cat([values[self.objective_row, None] * self.problem.sign, residuals * self.signs[rows]])

    def excess(self, residuals: Tensor) -> Tensor:
        """How far each limit is exceeded; negative inside an inequality."""
        if self.equalities or self.linear_equalities:
            return torch.maximum(residuals, residuals * (1 - 2 * self.equality))
        return residuals

    def measure(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The residuals, and the scale of each: its limit's magnitude, unless that is nearly zero."""
        ends = self.ends(values)
        return (values.index_select(0, self.value_rows) - ends) * self.signs, torch.maximum(ends.abs(), self.floor)

    def with_absolute(self, scale: Tensor) -> Tensor:
        """Scales such that the one relative tolerance also stands for the absolute ones."""
        return torch.where(self.absolute > 0, self.absolute / self.problem.relative, scale)

    def judge(self, values: Tensor, margins: Tensor | None = None) -> Evaluation:
        """Feasible before infeasible, then the objective, else the least violation. NaN comes last.

        `margins` (V, n) are kept between each value and its inequalities.
        """
        problem = self.problem
        objective = values[self.objective_row] if problem.sign > 0 else -values[self.objective_row]
        if not self.count:
            rank = objective.nan_to_num(math.inf, math.inf, math.inf)
            return Evaluation(values, objective, values[:0], values[:0], rank * 0, rank)
        residuals, scale = self.measure(values)
        if margins is not None:
            residuals = residuals + margins[self.value_rows].hypot(margins[self.end_rows] * self.named) * ~self.equality
        excess = self.excess(residuals)
        violation = lean = _worst(excess / scale)
        if problem.absolute:
            scale = self.with_absolute(scale)
            violation = _worst(excess / scale)
        charged = torch.addcmul(objective, objective.abs(), lean, value=LEAN_CHARGE)
        # Adding `charged` carries an undefined objective into an infeasible design's rank too.
        rank = torch.where(
            violation > problem.relative, torch.add(violation * INFEASIBLE, charged, alpha=1e-300), charged
        )
        rank = rank.nan_to_num(math.inf, math.inf, math.inf)
        return Evaluation(
            values,
            objective,
            residuals,
            scale if self.any_named else scale.expand_as(residuals),
            violation,
            rank,
        )

    def shortfall(self, found: Evaluation) -> Tensor:
        """The sum of the excesses, each as a share of its output's size. Unlike `violation`, it is mild at 0."""
        return (self.excess(found.residuals) / (found.scale + self.typical[self.value_rows, None])).relu().sum(0)

    def merit(self, found: Evaluation) -> Tensor:
        """Roughly the objective that each design will have once it is repaired."""
        merit = torch.addcmul(found.objective, found.objective.abs(), self.shortfall(found), value=4)
        return merit.nan_to_num(math.inf, math.inf, math.inf)

    def first_mismatch(self, values: Tensor, again: Tensor, tolerance: float) -> str | None:
        """In words, where two evaluations of the same designs differ."""
        # An element that is zero but for rounding is measured against the rest of its output.
        parts = self.typical.split([len(rows) for rows in self.rows.values()])
        typical = torch.cat([part.amax().expand(len(part)) for part in parts if len(part)])
        differs = (values - again).abs() > tolerance * (values.abs() + 1e-3 * typical[:, None])
        labels = [label for name, shape in self.shapes.items() for label in column_names(name, shape)]
        for row, column in differs.nonzero()[:1].tolist():
            return f"{labels[row]!r} was {values[row, column]:.10g}, then {again[row, column]:.10g}"
        return None

    def reported_violation(self, found: Evaluation) -> Tensor:
        """The violation as users see it: in the output's own units where its tolerance is absolute."""
        return _worst(self.excess(found.residuals) / torch.where(self.absolute > 0, 1.0, found.scale))


def _worst(excess: Tensor) -> Tensor:
    return excess.amax(0).clamp(0, 1e100)


def _objective_name(problem: Problem, outputs: Shapes) -> str:
    if problem.objective is None and len(outputs) != 1:
        raise ValueError(f"the model returns {list(outputs)}: name the objective with minimize= or maximize=")
    return problem.objective or next(iter(outputs))


def _named_inputs(problem: Problem, outputs: Shapes, objective: str) -> Shapes:
    """Checks every name that the problem uses, and gives the shapes of those that are inputs."""
    inputs: Shapes = {}
    for space in problem.spaces(torch.device("cpu")):
        inputs |= {name: tuple(value.shape[1:]) for name, value in space.decode(space.nominal).items()}
    for name in outputs.keys() & inputs.keys():
        raise ValueError(f"the name {name!r} is used twice: as an output, and as a variable or parameter")
    for name in set(problem.linear) - outputs.keys():
        raise unknown("output in linear:", name, outputs)
    used = {objective: "objective"} | dict.fromkeys(problem.limits, "output or variable in limits:")
    for name, ends in problem.limits.items():
        used |= {end: f"name at an end of limit {name!r}:" for end in ends if isinstance(end, str)}
    for name, what in used.items():
        if name not in outputs and name not in inputs:
            raise unknown(what, name, [*outputs, *inputs])
    return {name: inputs[name] for name in used if name in inputs}
