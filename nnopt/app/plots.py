"""Figures of results and predictors. Each function returns a matplotlib `Figure`; call its `savefig`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.collections import LineCollection
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from mpl_toolkits.mplot3d.art3d import Line3DCollection
from torch import Tensor

from nnopt.catalog.combinatorial import Tour
from nnopt.catalog.truss_sizing import Sizing
from nnopt.engine.progress import Progress
from nnopt.engine.result import Result
from nnopt.engine.summary import printable
from nnopt.prediction.predictor import Predictor
from nnopt.problem.batches import on_host

POINTS = 3000
PANELS = 6
LABELED = 30  # members at most, for each to show its figure


class Scatter:
    """A callback that keeps an even sample of the designs that a search evaluates."""

    def __init__(self) -> None:
        self.steps: list[tuple[Tensor, dict[str, Tensor]]] = []
        self._calls, self._stride = 0, 1

    def __call__(self, progress: Progress) -> None:
        self._calls += 1
        if self._calls % self._stride == 0 and (outputs := progress.outputs):
            some = slice(None, None, 1 + len(progress.feasible) // 16)
            self.steps.append(
                (progress.feasible[some].cpu(), {name: v[some].cpu().clone() for name, v in outputs.items()})
            )
            if sum(len(feasible) for feasible, _ in self.steps) > POINTS:
                # An odd stride, since some methods alternate between two kinds of step.
                self.steps, self._stride = self.steps[::3], 3 * self._stride


def _text(name: str) -> str:
    """So that matplotlib takes no part of a user's name for mathematics."""
    return printable(name).replace("$", r"\$")


def _figure(title: str, three_dimensional: bool = False) -> tuple[Figure, Any]:
    figure = Figure(figsize=(7, 5))
    axes = figure.add_subplot(projection="3d" if three_dimensional else None)
    figure.subplots_adjust(left=0.02 if three_dimensional else 0.15, right=0.92, top=0.92, bottom=0.1)
    axes.set_title(_text(title))
    return figure, axes


def _objective_name(result: Result) -> str:
    return result.problem.objective or next(iter(result.outputs))


def convergence(result: Result) -> Figure:
    """The best feasible objective against evaluations, for up to 25 instances."""
    figure, axes = _figure(f"Best feasible design: {result.solver}")
    for history in result.history.reshape(-1, *result.history.shape[-2:])[:25].cpu().numpy():
        axes.plot(*history.T, drawstyle="steps-post", marker="o", markevery=[-1])
    axes.set(xlabel="evaluations", ylabel=_text(_objective_name(result)))
    axes.set_xscale("log")
    axes.ticklabel_format(axis="y", useOffset=False)
    return figure


def scatter(result: Result, seen: Scatter) -> Figure:
    """The objective against the first two limited outputs, over the designs that were `seen`."""
    objective = _objective_name(result)
    names = [name for name in result.problem.limits if name in result.outputs and name != objective][:2]
    feasible = torch.cat([feasible for feasible, _ in seen.steps]).numpy()

    def column(name: str) -> Any:
        values = torch.cat([outputs[name] for _, outputs in seen.steps])
        return (values.flatten(1).abs().amax(1) if values.ndim > 1 else values).numpy()

    points = np.array([*(map(column, names) if names else [np.arange(len(feasible))]), column(objective)])
    labels = [f"largest |{name}|" if seen.steps[0][1][name].ndim > 1 else name for name in names] or ["design"]
    # The first designs of a search can be orders of magnitude off, and would hide the rest.
    finite = np.isfinite(points).all(0)
    low, high = np.quantile(points[:, finite], [0.1, 0.9], axis=1)[..., None] if finite.any() else (0, 0)
    shown = finite & (np.abs(points - (low + high) / 2) <= 3 * (high - low) + 0.5 * np.abs(high)).all(0)
    figure, axes = _figure("Designs that the search tried", len(names) == 2)
    for mask, color, label in ((~feasible, "tab:red", "not feasible"), (feasible, "tab:blue", "feasible")):
        axes.scatter(*points[:, mask & shown], s=8, color=color, alpha=0.5, label=label)
    axes.set(**{f"{axis}label": _text(label) for axis, label in zip("xyz", [*labels, objective])})
    axes.locator_params(nbins=5)
    axes.legend(loc="upper right")
    return figure


def truss(result: Result) -> Figure:
    """Each member as wide as its area, colored by its utilization, and dashed where buckling governs it."""
    model = result.problem.model
    assert isinstance(model, Sizing)
    areas, (utilization, buckles) = model.areas(result.x), model.utilization(result.outputs)
    nodes, structure = on_host(model.coordinates(result.x)), model.truss
    spatial, dashes = nodes.shape[1] == 3, "; dashes, that buckling governs" if buckles.any() else ""
    figure, axes = _figure(f"Weight {result.outputs['weight']:.7g}. Width shows area{dashes}", spatial)
    style: dict[str, Any] = {
        "cmap": colormaps["viridis_r"].with_extremes(over="red"),
        "norm": Normalize(0, 1 + 1e-6),
        "linewidths": 0.6 + 6 * areas / areas.max(),
        "linestyles": [(0, (2, 0.6)) if dashed else "solid" for dashed in buckles],
    }
    lines = nodes[structure.members]
    members = (Line3DCollection if spatial else LineCollection)(list(lines), array=utilization, **style)
    axes.add_collection(members)
    # Off the middle, where diagonals cross.
    for (first, second), share in zip(lines, utilization) if len(lines) <= LABELED else ():
        box = {"boxstyle": "round,pad=0.1", "color": "white", "alpha": 0.8}
        axes.text(*(0.62 * first + 0.38 * second), f"{share:.2f}", size=7, ha="center", va="center", bbox=box)
    for name, place in zip(structure.names, nodes) if len(lines) <= LABELED else ():
        axes.text(*place, f" {_text(name)}", size=8, weight="bold", va="bottom", zorder=4)
    axes.scatter(*nodes.T, s=6, color="black", zorder=3)
    axes.scatter(*nodes[structure.held.any(1)].T, s=120, marker="^", color="tab:green", zorder=3)
    axes.set_aspect("equal", adjustable="box" if spatial else "datalim")
    label = "utilization: the largest share of a stress or buckling limit"
    side: dict[str, Any] = {"pad": 0.1, "location": "right" if spatial else "bottom"}
    figure.colorbar(members, ax=axes, label=label, extend="max", **side)
    return figure


def front(result: Result, objectives: Sequence[str]) -> Figure:
    """The designs from `pareto`, by two or three of their outputs."""
    named, spatial = result.outputs | result.x, len(objectives) == 3
    title = f"{len(result):,} designs on the front" if result.feasible.all() else "No feasible design was found"
    figure, axes = _figure(title, spatial)
    axes.scatter(*(on_host(named[name]) for name in objectives), s=16)
    axes.set(**{f"{axis}label": _text(name) for axis, name in zip("xyz", objectives)})
    axes.grid(alpha=0.3)
    return figure


def tour(result: Result) -> Figure:
    """The cities in order; on a circle if their file gave no coordinates."""
    model, order = result.problem.model, result.x["tour"].cpu().numpy()
    assert isinstance(model, Tour)
    angles = np.linspace(0, 2 * np.pi, len(order), endpoint=False)
    cities = np.stack([np.cos(angles), np.sin(angles)], 1) if model.coordinates is None else model.coordinates
    figure, axes = _figure(f"Tour of length {result.objective:.9g}")
    axes.plot(*cities[[*order, order[0]]].T, marker="o", markersize=4)
    axes.set_aspect("equal")
    return figure


def of_result(result: Result, seen: Scatter) -> dict[str, Figure]:
    """Every figure that suits a result, by name."""
    figures = {"convergence": convergence(result)} if result.history.numel() and result.history.shape[-2] > 1 else {}
    if seen.steps:
        figures["scatter"] = scatter(result, seen)
    for kind, draw in ((Sizing, truss), (Tour, tour)):
        if isinstance(result.problem.model, kind) and not result.batched and result.objective.isfinite():
            figures[draw.__name__] = draw(result)
    return figures


def _details(predictor: Predictor) -> dict[str, Any]:
    if not predictor.report.details:
        raise ValueError(
            "this figure needs a predictor fresh from `train`; a saved one keeps only the report's figures"
        )
    return {name: value.cpu().numpy() for name, value in predictor.report.details.items()}


def parity(predictor: Predictor) -> Figure:
    """Unrefined predictions against the optima, on new instances, for the first few variables."""
    details, names = _details(predictor), predictor.problem.spaces(predictor.device)[0].columns()[:PANELS]
    columns = min(3, len(names)) if len(names) != 4 else 2
    rows = math.ceil(len(names) / columns)
    figure = Figure(figsize=(0.5 + 3.2 * columns, 3.2 * rows), layout="constrained")
    for position, (name, optimal, predicted) in enumerate(zip(names, details["optimal"], details["predicted"]), 1):
        axes = figure.add_subplot(rows, columns, position)
        axes.axline((optimal[0], optimal[0]), slope=1, color="gray", linewidth=0.8)
        axes.scatter(optimal, predicted, s=6)
        axes.set(title=_text(name), xlabel="optimal", ylabel="predicted")
    return figure


def errors(predictor: Predictor) -> Figure:
    """The unrefined gap over the two parameters that it depends on most."""
    details, names = _details(predictor), predictor.problem.spaces(predictor.device)[1].columns()
    gap, parameters = np.nan_to_num(details["gap"], nan=np.inf).clip(1e-9, 1), details["parameters"]

    def influence(row: int) -> float:
        parts = np.array_split(np.log(gap)[parameters[row].argsort()], min(5, len(gap)))
        return float(np.var([part.mean() for part in parts]))

    rows = sorted(range(len(names)), key=influence, reverse=True)[:2]
    figure, axes = _figure("Gap before refinement (1 if not feasible)")
    heights = parameters[rows[1]] if len(rows) > 1 else gap
    order = gap.argsort()
    points = axes.scatter(
        parameters[rows[0]][order], heights[order], c=gap[order], s=12, norm=LogNorm(gap.min(), 1.01 * gap.max())
    )
    axes.set(xlabel=_text(names[rows[0]]), ylabel=_text(names[rows[1]]) if len(rows) > 1 else "gap")
    figure.colorbar(points, ax=axes, label="gap")
    return figure
