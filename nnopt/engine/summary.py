"""A result in words: the design, each output against its limit, what binds, and what conflicts."""

import re
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from nnopt.engine.gains import RELAXED, Later, Sensitivity
from nnopt.engine.status import Status
from nnopt.model.interface import Model
from nnopt.nlp.optimality import BINDING
from nnopt.problem.definition import Problem
from nnopt.problem.limits import Limits
from nnopt.problem.ranking import Evaluation
from nnopt.problem.verdict import verdict

SHOWN = 12  # elements of a vector
WIDEST = 44  # characters of a column


class Grounds(NamedTuple):
    """What a result of N instances knows beyond its fields."""

    x: Tensor  # (D, N), as codes
    parameters: Tensor  # (P, N)
    limits: Limits | None = None  # unknown if the model was never called
    sensitivity: Later | None = None  # of a single instance that has converged
    searched: bool = True  # else the designs were the user's own
    multipliers: Tensor | None = None  # (M or more, N), NaN where no descent has converged
    model: Model | None = None  # if it has second derivatives

    def among(self, rows: Tensor) -> Grounds:
        multipliers = None if self.multipliers is None else self.multipliers[:, rows]
        return self._replace(x=self.x[:, rows], parameters=self.parameters[:, rows], multipliers=multipliers)


class Answer(Protocol):
    """The fields of a `Result` that are put into words."""

    x: dict[str, Tensor]
    outputs: dict[str, Tensor]
    objective: Tensor
    violation: Tensor
    feasible: Tensor
    status: Any
    evaluations: Tensor
    extrapolated: Tensor
    proven: Tensor
    standard_errors: dict[str, Tensor]
    unrefined: Tensor | None
    solver: str
    seconds: float
    failures: int
    first_failure: str | None
    outage: str | None
    replays: int
    path: str
    obstacle: str | None
    problem: Problem

    @property
    def parameters(self) -> dict[str, Tensor]: ...

    @property
    def labels(self) -> dict[str, Any]: ...


def summarize(result: Answer, grounds: Grounds) -> str:
    lines = _batch(result, grounds) if result.objective.ndim else _single(result, grounds)
    if (own := result.unrefined) is not None:
        found = own[~own.isnan()]
        figure = f"a median of {found.median():.9g}, in {len(found):,} instances" if own.ndim else f"{own:.9g}"
        lines.insert(2, f"Before refinement, the solver had {figure if len(found) else 'no feasible design'}")
    if result.proven.any():
        count = f"All {result.problem.spaces(grounds.x.device)[0].designs:,.0f} designs were tried"
        which = "" if result.proven.all() else f" for {int(result.proven.sum()):,} instances"
        outcome = "the answer is proven" if result.feasible.any() else "it is proven that none is feasible"
        lines.append(f"{count}{which}, so {outcome}.")
    if result.path == "autograd" and result.obstacle:
        lines.append(f"Derivatives came from autograd, which is slower. The obstacle to compiling: {result.obstacle}")
    if result.failures:
        lines.append(f"{result.failures:,} simulator calls failed. The first: {result.first_failure}")
    if result.outage:
        lines.append(f"The run stopped early, since calls that had worked began to fail too: {result.outage}")
    if result.replays:
        lines.append(f"{result.replays:,} calls were replayed from the journal")
    return printable("\n".join(lines))


def _batch(result: Answer, grounds: Grounds) -> list[str]:
    count, feasible = len(result.objective), result.objective[result.feasible]
    statuses = [f"{int((result.status == status).sum()):,} {status.name}" for status in sorted(set(result.status))]
    lines = [
        f"{len(feasible):,} of {count:,} instances are feasible ({', '.join(statuses)})",
        f"{result.solver}, {result.evaluations.sum() / max(count, 1):,.1f} evaluations each, {result.seconds:.3g} s",
    ]
    if len(feasible) and grounds.limits:
        ends = f"{feasible.min():.9g} to {feasible.max():.9g}, median {feasible.median():.9g}"
        lines.append(f"{grounds.limits.objective_name}: {ends}")
    if len(failed := (~result.feasible).nonzero()[:, 0]):
        lines.append(f"Not feasible, counting from 0: {_numbers(failed)}")
    if result.extrapolated.any():
        lines.append(f"{int(result.extrapolated.sum()):,} lay outside the trained range, and were solved instead")
    return lines


def _single(result: Answer, grounds: Grounds) -> list[str]:
    problem, limits = result.problem, grounds.limits
    assert limits is not None
    name, errors = limits.objective_name, result.standard_errors
    standing = "feasible" if result.feasible else f"NOT FEASIBLE (violation {result.violation:.3g})"
    if result.status is Status.UNDEFINED:
        standing = f"NOT FEASIBLE: the model gave NaN or infinity for {'every' if grounds.searched else 'this'} design"
    goal = "minimized" if problem.sign > 0 else "maximized"
    lines = [
        f"{name} = {result.objective:.9g} ({goal if grounds.searched else 'as given'}), {standing}",
        f"{result.status.name}: {result.solver}, {result.evaluations:,} evaluations, {result.seconds:.3g} s",
        *(["A parameter lay outside the trained range, so this was solved instead"] if result.extrapolated else []),
    ]
    space, labels = problem.spaces(grounds.x.device)[0], result.labels
    on_bound = ((grounds.x == space.low).int() - (grounds.x == space.high).int())[:, 0]
    design = []
    for variable, value in result.x.items():
        place = on_bound[space.slices[variable]]
        note = {0: "", 1: "at its lower bound", -1: "at its upper bound"}[int(place[0])]
        if len(place) > 1:
            note = f"{int(place.abs().sum())} at a bound" if place.any() and value.is_floating_point() else ""
        design.append((variable, str(labels.get(variable, _numbers(value))), note))

    named = result.outputs | result.x | result.parameters
    found = verdict(limits, limits.judge(limits.stack({key: value[None] for key, value in named.items()})), None)
    outputs, conflicts, known = [], [], grounds.sensitivity() if grounds.sensitivity else None
    for output in dict.fromkeys([*result.outputs, *problem.limits]):
        shown = _numbers(named[output]) + (f" ± {_numbers(errors[output], 2)}" if output in errors else "")
        rows = [row for row, side in enumerate(limits.sides) if side.name == output]
        if not rows:
            outputs.append((output, shown, ""))
            continue
        label, note, broken = _against_limit(result, known, limits, found, rows)
        outputs.append((output, label or shown, note))
        if broken:
            conflicts.append(output)
    lines += ["Design", *_table(design), "Outputs", *_table(outputs)]
    if len(space.stepped) and any("gains" in note for *_, note in outputs):
        lines.append("Gains are for the discrete variables as they are.")
    if conflicts and grounds.searched and not result.feasible:
        together = "together" if len(conflicts) > 1 else "within the variables' bounds"
        lines.append(f"No design was found that meets {' and '.join(conflicts)} {together}; this one comes closest.")
    return lines


def _against_limit(
    result: Answer, known: Sensitivity | None, limits: Limits, found: Evaluation, rows: list[int]
) -> tuple[str, str, bool]:
    """For one limited name: its tightest element if it is a vector, how that stands, and whether it is broken."""
    excess, ends = limits.excess(found.residuals)[rows, 0], limits.ends(found.values)[rows, 0]
    size = ends.abs() if known is None else known.sizes[rows]
    broken = ~(excess <= limits.tolerance * found.scale[rows, 0]) & ~result.feasible
    worst = int(
        (excess / size.where(size > 0, 1)).nan_to_num(torch.inf).where(broken == broken.any(), -torch.inf).argmax()
    )
    side = limits.sides[rows[worst]]
    label = "" if side.label == side.name else f"{side.label} = {found.values[side.value, 0]:.6g} is the tightest"
    note = f"{'=' if side.equality else '<=' if side.sign > 0 else '>='} {ends[worst]:.6g}"
    if broken.any():
        return label, f"{note}, BROKEN by {excess[worst]:.3g}", True
    binding = excess >= -BINDING * size
    if not binding.any():
        return label, f"{note}, {-excess[worst]:.3g} to spare", False
    note += ", binds"
    if label:
        note += f" in {int(binding.sum())} places"
    elif binding.sum() > 1:
        note += " at both ends"
    if known and not side.equality and (figure := known.gains.get(side.name)):
        share = f" ({figure / result.objective.abs():.2%})" if figure < result.objective.abs() else ""
        amount = f"{RELAXED:.0%}" if ends[worst] else f"{RELAXED * size[worst]:.3g}"
        note += f"; relaxing it by {amount} gains about {figure:.3g}{share}"
    return label, note, False


def printable(text: str) -> str:
    """With control characters spelled out, so that a terminal shows them rather than obeys them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def _numbers(value: Tensor, digits: int = 8) -> str:
    if not value.ndim:
        return f"{value:.{digits}g}"
    flat = value.flatten().tolist()
    more = f", … {len(flat):,} in all" if len(flat) > SHOWN else ""
    return (
        "[" + ", ".join(str(n) if isinstance(n, int) else f"{n:.{min(digits, 6)}g}" for n in flat[:SHOWN]) + more + "]"
    )


def _table(rows: list[tuple[str, str, str]]) -> list[str]:
    first, second = (min(WIDEST, max(len(row[column]) for row in rows)) for column in (0, 1))
    return [f"  {name:{first}}  {value:{second}}  {note}".rstrip() for name, value, note in rows]
