"""The objective and limits as rows of a matrix, and how far designs are from meeting them.

`values` (V, n) stacks every output, then the variables and parameters that limits name. Each side of
each limit becomes a residual that must be ≤ 0, or = 0 for an equality.
"""

import copy
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnopt.problem.batches import with_rows
from nnopt.problem.checks import unknown
from nnopt.problem.definition import End, Problem
from nnopt.problem.ranking import WORST_VIOLATION, Evaluation, charged, key_of
from nnopt.problem.space import column_names
from nnopt.problem.variables import Choice

Shapes = dict[str, tuple[int, ...]]

# A limit near zero is measured against this share of the terms that cancel in its output, but at most against 1.
ZERO_SHARE = 1e-4
# Large terms round more coarsely than that. An equality has to live with it: at the default tolerance, this share
# allows 9 units in the last place, and the cap 1e-6.
ROUNDING_SHARE, ROUNDING_CAP = 2e-7, 100.0
# Repairing a design is taken to cost this many times its shortfall, as a share of the objective.
REPAIR_COST = 4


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
        self.problem, self.outputs, self.tolerance = problem, outputs, problem.relative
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
        self.loosest_zero = self.zero_scale(torch.full_like(self.signs, math.inf))
        self.widest_zero = self.loosest_zero[1] * (self.absolute == 0)
        self._mirror = 1 - 2 * self.equality.double()
        self._find_zeros()
        judged = {self.objective_row, *(row for side in sides for row in (side.value, side.end))}
        self.unjudged = (
            column([row for name in outputs for row in self.rows[name] if row not in judged]).view(-1).long()
        )
        self._calibrate(column([1.0] * self.size)[:, 0], 1.0)

    def calibrated(self, typical: Tensor, spread: float) -> Limits:
        """A copy that knows the typical magnitude of each value (V,), and how much the objective varies."""
        limits = copy.copy(self)
        limits._calibrate(typical, spread)
        return limits

    def _calibrate(self, typical: Tensor, spread: float) -> None:
        self.typical, self.spread = typical, spread
        self._zero_scale = self.zero_scale(typical[self.value_rows, None])

    def zero_scale(self, terms: Tensor) -> tuple[Tensor, Tensor]:
        """For outputs whose terms (M, n) are of this size: the scale of a limit near zero, and how near that is."""
        scale = (ZERO_SHARE * terms).clamp(1e-300, 1)
        rounded = scale.maximum((ROUNDING_SHARE * terms).clamp(max=ROUNDING_CAP))
        # An inequality can be met with room to spare, so even a tiny limit can be held to its own size.
        near = torch.where(self.equality, scale.clamp(max=ZERO_SHARE), scale * min(self.tolerance, ZERO_SHARE))
        return torch.where(self.equality, rounded, scale), near.clamp(min=1e-300)

    @staticmethod
    def scale(ends: Tensor, zero_scale: Tensor, near: Tensor) -> Tensor:
        size = ends.abs()
        return torch.where(size < near, zero_scale, size)

    @property
    def ever_zero(self) -> bool:
        """Whether any limit can be near zero, for some parameters."""
        return bool(self.zero_sides.any())

    def may_be_zero(self, parameters: Tensor) -> bool:
        """Whether any limit can be near zero for these parameter sets (P, n)."""
        if self._fixed_zero or self._parameter_ends is None:
            return self._fixed_zero
        widest, rows = self._parameter_ends
        return bool((parameters.index_select(0, rows).abs() < widest).any())

    def _find_zeros(self) -> None:
        """The limits that can be near zero: whatever the parameters are, or where an end is one of them."""

        def least_size(side: Side) -> float:
            if side.end is None:
                return abs(side.constant)
            name, element = self._place(side.end)
            if isinstance(parameter := self.problem.parameters.get(name), Choice):
                return float(np.abs(parameter.table).min())
            variable = self.problem.variables.get(name)
            if variable is None or isinstance(variable, Choice):
                return 0.0 if parameter is None else math.inf
            return float(max(variable.low[element], -variable.high[element], 0))

        self.zero_sides = np.array([least_size(side) for side in self.sides]) < self.widest_zero[:, 0].tolist()
        self._fixed_zero, self._parameter_ends = bool(self.zero_sides.any()), None
        space = self.problem.spaces(self.signs.device)[1]
        slices = {name: rows for name, rows in space.slices.items() if name not in space.tables}
        places = [(row, *self._place(side.end)) for row, side in enumerate(self.sides) if side.end is not None]
        if pairs := [(row, slices[name].start + element) for row, name, element in places if name in slices]:
            self.zero_sides[[row for row, _ in pairs]] = True
            sides, rows = torch.tensor(pairs, device=self.signs.device).T
            self._parameter_ends = self.widest_zero[sides], rows

    def _place(self, row: int) -> tuple[str, int]:
        return next((name, row - rows.start) for name, rows in self.rows.items() if row in rows)

    def _sides(self, name: str, low: End, high: End) -> list[Side]:
        rows, problem = self.rows[name], self.problem

        def elements(end: End, open_end: float) -> list[tuple[int | None, float]]:
            given = np.asarray(self.rows[end] if isinstance(end, str) else open_end if end is None else end)
            given = given.reshape(self.shapes[end]) if isinstance(end, str) and given.size != len(rows) else given
            if given.ndim > 1 or given.size not in (1, len(rows)):
                try:  # a matrix's limit may also be one row or one column
                    given = np.broadcast_to(given, self.shapes[name]).ravel()
                except ValueError:
                    raise ValueError(
                        f"an end of limit {name!r} must have 1 or {len(rows)} elements, got {given.size}"
                        + (f", of shape {given.shape} for {self.shapes[name]}" if len(self.shapes[name]) > 1 else "")
                    ) from None
            each = np.broadcast_to(given, len(rows)).tolist()
            return [(element, 0.0) if isinstance(end, str) else (None, element) for element in each]

        def linear(end: End) -> bool:
            if isinstance(end, str) and end in self.outputs:
                return end in problem.linear and callable(problem.model)
            return bool(problem.linear) and callable(problem.model)

        sides = []
        labels = column_names(name, self.shapes[name])
        for row, label, below, above in zip(rows, labels, elements(low, -math.inf), elements(high, math.inf)):
            equality, upper, lower = below == above, (1.0, high, above), (-1.0, low, below)
            for sign, given, (end, constant) in [upper] if equality else [upper, lower]:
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
            name: values[rows[name].start : rows[name].stop].t().reshape(*values.shape[1:], *shape)
            if shape
            else values[rows[name].start]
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
            return torch.maximum(residuals, residuals * self._mirror)
        return residuals

    def measure(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The residuals, and the scale of each: its limit's magnitude, unless that is nearly zero."""
        ends = self.ends(values)
        return (values.index_select(0, self.value_rows) - ends) * self.signs, self.scale(ends, *self._zero_scale)

    def with_absolute(self, scale: Tensor) -> Tensor:
        """Scales such that the one relative tolerance also stands for the absolute ones."""
        return torch.where(self.absolute > 0, self.absolute / self.tolerance, scale)

    def judge(self, values: Tensor, margins: Tensor | None = None) -> Evaluation:
        """`margins` (V, n) are kept between each value and its inequalities."""
        if not self.count:
            objective = self._objective(values)
            key = key_of(self._if_defined(objective, values))
            violation = 0 * key  # NaN for an undefined design
            return Evaluation(values, objective, values[:0], values[:0], violation, key)
        residuals, scale = self.measure(values)
        if margins is not None:
            residuals = residuals + margins[self.value_rows].hypot(margins[self.end_rows] * self.named) * ~self.equality
        return self.graded(values, residuals, scale)

    def graded(self, values: Tensor, residuals: Tensor, scale: Tensor) -> Evaluation:
        """`judge`, on the given scales."""
        objective, excess = self._objective(values), self.excess(residuals)
        violation = relative_excess = _worst(excess / scale)
        if self.problem.absolute:
            scale = self.with_absolute(scale)
            violation = _worst(excess / scale)
        key = key_of(self._if_defined(charged(objective, relative_excess), values), violation, self.tolerance)
        scale = scale if self.any_named else scale.expand_as(residuals)
        return Evaluation(values, objective, residuals, scale, violation, key)

    def _objective(self, values: Tensor) -> Tensor:
        return values[self.objective_row] if self.problem.sign > 0 else -values[self.objective_row]

    def _if_defined(self, objective: Tensor, values: Tensor) -> Tensor:
        """NaN where an output that no limit looks at is not finite, since 0 times that is NaN."""
        if not len(self.unjudged):
            return objective
        return objective + (0 * values.index_select(0, self.unjudged)).sum(0)

    def governing(self, values: Tensor) -> Tensor:
        """(n,): the row of the limit that each design breaks the most, or else uses the most; −1 if there is none.

        Each goes by its share of the limit, or for a limit of 0, of its output's usual size. An equality that is met
        says nothing, since it always binds.
        """
        found, ends = self.judge(values), self.ends(values).abs()
        excess = self.excess(found.residuals)
        shares = excess / torch.where(ends > 0, ends, self.typical[self.value_rows, None].clamp(min=1e-300))
        broken = excess > self.tolerance * found.scale
        counted = torch.where(broken.any(0), broken, ~self.equality) & found.defined
        share, row = shares.masked_fill(~counted, -math.inf).max(0)
        return row.masked_fill(share == -math.inf, -1)

    def shortfall(self, found: Evaluation) -> Tensor:
        """The sum of the excesses, each as a share of its output's size. Unlike `violation`, it is mild at 0."""
        return (self.excess(found.residuals) / (found.scale + self.typical[self.value_rows, None])).relu().sum(0)

    def repaired_objective(self, found: Evaluation) -> Tensor:
        """Roughly the objective that each design will have once it is repaired; infinity if it is undefined."""
        objective = torch.addcmul(found.objective, found.objective.abs(), self.shortfall(found), value=REPAIR_COST)
        return objective.nan_to_num(nan=math.inf, posinf=math.inf, neginf=math.inf)

    def complementary(self, values: Tensor, multipliers: Tensor, magnitudes: Tensor) -> tuple[Tensor, Tensor]:
        """An optimum's multipliers and slacks, with the one of each pair set to 0 that an interior point only nears.

        `magnitudes` are the objective's. Rows beyond the problem's own limits count as binding.
        """
        found, rows = self.judge(values), len(multipliers)
        slack = with_rows((-found.residuals).clamp(min=0) * ~self.equality, rows)
        size = with_rows(found.scale + self.typical[self.value_rows, None], rows)
        idle = multipliers.abs() * size.square() < slack * magnitudes
        return multipliers * ~idle, slack * idle

    def first_mismatch(self, values: Tensor, again: Tensor, tolerance: float) -> str | None:
        """In words, where two evaluations of the same designs differ."""
        # An element that is zero but for rounding is measured against the rest of its output.
        parts = self.typical.split([len(rows) for rows in self.rows.values()])
        typical = torch.cat([part.amax().expand(len(part)) for part in parts if len(part)])
        differs = (values - again).abs() > tolerance * (values.abs() + 1e-3 * typical[:, None])
        differs |= values.isnan() != again.isnan()
        labels = [label for name, shape in self.shapes.items() for label in column_names(name, shape)]
        for row, column in differs.nonzero()[:1].tolist():
            return f"{labels[row]!r} was {values[row, column]:.10g}, then {again[row, column]:.10g}"
        return None


def _worst(excess: Tensor) -> Tensor:
    return excess.amax(0).clamp(0, WORST_VIOLATION)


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
