"""A predictor as one ONNX graph: scaling, the network, the model, selection and the verdict."""

import contextlib
import io
import logging
import math
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nnopt.files import replacing
from nnopt.prediction.networks import Networks
from nnopt.prediction.storage import Saved
from nnopt.problem.definition import Problem
from nnopt.problem.evaluator import Evaluator, Traits
from nnopt.problem.gate import Gate
from nnopt.problem.guard import function_name
from nnopt.problem.limits import Limits
from nnopt.problem.slopes import linearize
from nnopt.problem.tracing import RULES
from nnopt.solvers.run import evaluating

# The shares of a head's retreat at which the graph tries a design. If none is feasible, it gives the first.
RETREATS = torch.tensor([1.0, 0.2, 0.0], dtype=torch.float32)[:, None, None]
MAX_EQUALITIES, EQUALITY_ROUNDS = 6, 3
UNFIT = torch.tensor(1e300, dtype=torch.float64)
ARITHMETIC = {*RULES, "clamp", "clamp_min", "clamp_max"}


class _Graph(torch.nn.Module):
    def __init__(self, function: Callable[[Tensor], tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.function = function

    def forward(self, parameters: Tensor) -> tuple[Tensor, ...]:
        return self.function(parameters.T)


def export(problem: Problem, saved: Saved, path: str | os.PathLike[str]) -> str:
    try:
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise ImportError("exporting needs the ONNX extra: pip install '.[onnx]' in nnopt's folder") from error
    device, old = torch.device("cpu"), saved.traits.limits
    networks = saved.networks.to(device)
    with evaluating(problem, device) as evaluator:
        space, domain, limits = evaluator.space, networks.domain, Limits(problem, old.outputs, device)
        limits.calibrate(old.typical.cpu(), old.spread)
        linear = None if saved.traits.slopes is None else saved.traits.slopes.cpu()
        evaluator.traits = Traits(limits, guarded=saved.traits.guarded, slopes=linear)
        shares = torch.rand(len(domain.low), 200, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        example = torch.lerp(domain.low, domain.high, shares).T.contiguous()

        slopes = _equality_slopes(evaluator, networks, example[:8].T)

        def verified(parameters: Tensor) -> tuple[Tensor, Tensor]:
            """The best of every head's design and of points along its retreat, all in one call of the model."""
            outputs = networks.by_head(parameters.clamp(domain.low, domain.high))
            unit = outputs[: space.size]
            if networks.retreats:
                unit = torch.addcmul(unit[:, None], outputs[space.size : 2 * space.size, None], RETREATS).flatten(1, 2)
            count = unit.shape[1]
            tiled = parameters.repeat(1, count)
            x = networks.designs(space, unit.flatten(1), tiled)
            with _DoubleScalars():
                if slopes is not None:
                    for _ in range(EQUALITY_ROUNDS):
                        x = _onto_equalities(evaluator, slopes, x, tiled)
                inputs, found = evaluator.named(x, tiled)
                score = _score(limits, limits.stack(inputs | found))
            lowest, best = score.unflatten(0, (count, -1)).min(0)
            chosen = x.unflatten(1, (count, -1)).gather(1, best.expand(space.size, 1, -1))[:, 0]
            return _as_values(evaluator, chosen), lowest < UNFIT

        def candidates(parameters: Tensor) -> tuple[Tensor]:
            designs = _as_values(evaluator, networks.proposals(space, parameters))
            return (designs.unflatten(0, (networks.heads, -1)).transpose(0, 1),)

        model, obstacle = None, "a simulator"
        if not evaluator.simulation:
            try:
                model = _convert(verified, example, ["x", "feasible"])
            except Exception as error:  # the exporter and the runtime raise many kinds
                obstacle = (
                    f"one that ONNX cannot express ({str(error.__cause__ or error).strip().splitlines()[0][:200]})"
                )
        if model is None:
            model, share = _convert(candidates, example, ["candidates"]), 0.0
            note = f"It gives only the raw, unverified `candidates`, because the model is {obstacle}."
        else:
            share = float(verified(example.T)[1].double().mean())
            note = f"It gives `x`, and the model's verdict `feasible`, true for {share:.0%} of random cases."
        model.doc_string = note
        with replacing(path) as temporary:
            temporary.write_bytes(model.SerializeToString())
        if share < 0.5:
            warnings.warn(f"{path}: {note}", stacklevel=3)
        return note


def _equality_slopes(evaluator: Evaluator, networks: Networks, parameters: Tensor) -> Tensor | None:
    """The equalities' Jacobian (E, D) at typical designs, if there are few enough to repair in the graph."""
    limits, space = evaluator.traits.limits, evaluator.space
    if evaluator.simulation or not len(space.free) or not 0 < limits.equality.sum() <= MAX_EQUALITIES:
        return None
    gate = Gate(evaluator, parameters, torch.zeros(parameters.shape[1], dtype=torch.int64))
    jacobian = linearize(gate, networks.proposals(space, parameters), None)[1][1:][limits.equality[:, 0]]
    return space.widened(jacobian.nanmean(2))


def _onto_equalities(evaluator: Evaluator, slopes: Tensor, x: Tensor, parameters: Tensor) -> Tensor:
    """One step that is exact for linear equalities. Each variable moves in proportion to the room that it has."""
    limits, space = evaluator.traits.limits, evaluator.space
    inputs, outputs = evaluator.named(x, parameters)
    residuals, _ = limits.measure(limits.stack(inputs | outputs))
    room = ((x - space.low) * (space.high - x) / space.width.clamp(min=1e-30) + 1e-9 * space.width).sqrt()
    rows = [
        (slope[:, None] * room, residuals[i])
        for slope, i in zip(slopes, (i for i, side in enumerate(limits.sides) if side.equality))
    ]
    while rows:  # Gram–Schmidt, since ONNX has no linear solve
        (row, residual), *rows = rows
        dual = row / (row * row).sum(0).clamp(min=1e-30)
        x = x - room * dual * residual
        overlaps = [(other * dual).sum(0) for other, _ in rows]
        rows = [(other - overlap * row, left - overlap * residual) for (other, left), overlap in zip(rows, overlaps)]
    return x.clamp(space.low, space.high)


def _score(limits: Limits, values: Tensor) -> Tensor:
    """The objective where feasible. Only comparisons judge, since ONNX's reductions pass over NaN."""
    objective = values[limits.objective_row]
    fit = objective.abs() < UNFIT
    if limits.count:
        residuals, scale = limits.measure(values)
        scale = limits.with_absolute(scale) if limits.problem.absolute else scale
        fit = fit & (limits.excess(residuals) <= scale * limits.problem.relative).all(0)
    return torch.where(fit, objective if limits.problem.sign > 0 else -objective, UNFIT)


class _DoubleScalars(TorchFunctionMode):
    """The exporter would round Python's numbers to float32, which is coarser than the tolerance."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function_name(func).strip("_")
        if name in ARITHMETIC and any(isinstance(a, Tensor) and a.dtype == torch.float64 for a in args):
            args = [
                torch.tensor(a, dtype=torch.float64) if type(a) in (int, float) and float(np.float32(a)) != a else a
                for a in args
            ]
        return func(*args, **(kwargs or {}))


def _as_values(evaluator: Evaluator, codes: Tensor) -> Tensor:
    """(n, D) in declaration order, with each Choice as its number or row of numbers."""
    if not evaluator.space.tables:
        return codes.T
    values = evaluator.space.decode(codes).values()
    return torch.cat([value.double().reshape(codes.shape[1], math.prod(value.shape[1:])) for value in values], 1)


def _convert(function: Callable[[Tensor], tuple[Tensor, ...]], example: Tensor, outputs: list[str]) -> Any:
    """The ONNX model, once ONNX Runtime has reproduced PyTorch's answers with it at another batch size."""
    import onnxruntime

    with _quiet():
        program = torch.onnx.export(
            _Graph(function).eval(),
            (example[:3],),
            input_names=["parameters"],
            output_names=outputs,
            dynamic_shapes=({0: torch.export.Dim("N")},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    # The exporter notes each node's source line, which would put the user's paths into the file.
    for node in model.graph.node:
        del node.metadata_props[:]
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    for got, expected in zip(session.run(None, {"parameters": example.numpy()}), function(example.T)):
        scale = float(expected.double().abs().max())
        if np.isclose(got, expected.numpy(), rtol=0, atol=1e-2 * scale).mean() < 0.7:
            raise RuntimeError("ONNX Runtime computes other values than PyTorch")
    return model


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter talks at length about things that a user cannot act on."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
