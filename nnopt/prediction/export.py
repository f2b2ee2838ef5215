"""A predictor as one ONNX graph: scaling, the network, the model, selection and the verdict."""

import contextlib
import io
import json
import logging
import math
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nnopt.engine.search import Search
from nnopt.files import replacing
from nnopt.model.budget import Allowance, Budget
from nnopt.model.connection import connect
from nnopt.model.torch.guard import function_name
from nnopt.model.torch.model import TorchModel
from nnopt.prediction.domain import Domain
from nnopt.prediction.multi_head.heads import Heads
from nnopt.prediction.proposer import Proposer
from nnopt.prediction.storage import Saved
from nnopt.problem.definition import Problem
from nnopt.problem.limits import Limits
from nnopt.problem.space import column_names
from nnopt.problem.verdict import CAUTION, VAST, surely_feasible, verdict

MAX_EQUALITIES, EQUALITY_ROUNDS = 6, 3
OUTPUTS = ["x", "feasible", "violation", "extrapolated"]
ARITHMETIC = {
    *(side + name for name in ("add", "sub", "mul", "div", "truediv", "pow") for side in ("", "r", "i")),
    *("gt", "ge", "lt", "le", "where", "maximum", "minimum", "clamp", "clamp_min", "clamp_max", "clip", "masked_fill"),
}
TYPICAL = 8  # cases at which the limits' slopes are taken
CHECKED = 2000  # random cases on which the runtime is compared with the model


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
    for name in problem.spaces(torch.device("cpu"))[1].tables:
        raise ValueError(f"an ONNX file takes only numbers, but {name!r} is a Choice; make its columns Real parameters")
    device, (proposer, facts, *_) = torch.device("cpu"), saved.on_host(problem)
    proposer = proposer.with_prices(None) if isinstance(proposer, Heads) else proposer
    with device, connect(problem, device) as connection:
        space, domain = problem.spaces(device)[0], proposer.domain
        model = connection.knowing(replace(facts, derivatives=min(facts.derivatives, 1)))
        shares = torch.rand(len(domain.low), CHECKED, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        example = torch.lerp(domain.low, domain.high, shares).T.contiguous()

        def candidates(parameters: Tensor) -> tuple[Tensor, Tensor]:
            designs = space.elements(proposer.proposals(space, parameters)).T
            return designs.unflatten(0, (proposer.heads, -1)).transpose(0, 1), _extrapolated(domain, parameters)

        graph, obstacle = None, "a simulator"
        if isinstance(model, TorchModel):
            verified = _verified(model, proposer, example[:TYPICAL].T)
            try:
                graph, share = _checked(_convert(verified, example, [*OUTPUTS, "codes", "values"]), model, example)
            except Exception as error:  # the exporter and the runtime raise many kinds
                cause = str(error.__cause__ or error).strip().splitlines()[0][:200]
                obstacle = f"one that ONNX cannot express ({cause})"
        if graph is None:
            graph, share = _convert(candidates, example, ["candidates", "extrapolated"]), 0.0
            _check_candidates(graph, example, candidates(example.T)[0])
            note = f"It gives only the raw, unverified `candidates`, because the model is {obstacle}."
        else:
            note = f"It gives `x`, and the model's verdict `feasible`, true for {share:.0%} of random cases."
        graph.doc_string = note
        _describe(graph, problem, domain)
        with replacing(path) as temporary:
            temporary.write_bytes(graph.SerializeToString())
        if share < 0.5:
            warnings.warn(f"{path}: {note}", stacklevel=3)
        return note


def _verified(model: TorchModel, proposer: Proposer, typical: Tensor) -> Callable[[Tensor], tuple[Tensor, ...]]:
    """The graph's function: the best of the proposer's designs, all judged in one call of the model.

    After the OUTPUTS it gives that design's codes and values, which are only for checking the graph.
    """
    space, limits, domain = model.space, model.facts.limits, proposer.domain
    slopes, constant = _equality_slopes(model, proposer, typical)

    def verified(parameters: Tensor) -> tuple[Tensor, ...]:
        x, count = proposer.exported(space, parameters.clamp(domain.low, domain.high), parameters)
        tiled = parameters.repeat(1, count)
        with _DoubleScalars():
            if slopes is not None:
                for _ in range(EQUALITY_ROUNDS):
                    x = _onto_equalities(model, slopes, x, tiled)
            values = model.call(x, tiled)
            # The graph knows the terms of linear limits only, so it holds any other limit near zero exactly.
            fit = surely_feasible(limits, values, constant @ x.abs())
            objective = values[limits.objective_row]
            score = torch.where(fit, objective if limits.problem.sign > 0 else -objective, VAST)
        lowest, best = score.unflatten(0, (count, -1)).min(0)
        codes, values = (
            part.unflatten(1, (count, -1)).gather(1, best.expand(part.shape[0], 1, -1))[:, 0] for part in (x, values)
        )
        with _DoubleScalars():
            violation = _violation(limits, values, lowest < VAST)
        return space.elements(codes).T, lowest < VAST, violation, _extrapolated(domain, parameters), codes, values

    return verified


def _equality_slopes(model: TorchModel, proposer: Proposer, parameters: Tensor) -> tuple[Tensor | None, Tensor]:
    """The equalities' Jacobian (E, D) at typical designs, if there are few enough to repair in the graph.

    Also the magnitudes (M, D) of the slopes of the limits that are linear, and 0 for the rest.
    """
    limits, space = model.facts.limits, model.space
    if not model.facts.derivatives or not len(space.free) or not limits.count:
        return None, parameters.new_zeros(limits.count, space.size)
    budget = Budget(Allowance(), parameters.shape[1], model.device)
    search = Search(model, parameters, torch.zeros_like(budget.evaluations), budget)
    jacobian = search.linearize(proposer.proposals(space, parameters), None)[1][1:]
    linear = torch.isclose(jacobian, jacobian[..., :1], rtol=1e-9, atol=0).all((1, 2))
    constant = space.widened(jacobian[..., 0].abs().where(linear[:, None], 0))
    if not 0 < limits.equality.sum() <= MAX_EQUALITIES:
        return None, constant
    return space.widened(jacobian[limits.equality[:, 0]].nanmean(2)), constant


def _onto_equalities(model: TorchModel, slopes: Tensor, x: Tensor, parameters: Tensor) -> Tensor:
    """One step that is exact for linear equalities. Each variable moves in proportion to the room that it has."""
    limits, space = model.facts.limits, model.space
    residuals, _ = limits.measure(model.call(x, parameters))
    below, above = (x - space.low).minimum(space.span), (space.high - x).minimum(space.span)
    room = (below * above / space.span.clamp(min=1e-30) + 1e-9 * space.span).sqrt()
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


def _violation(limits: Limits, values: Tensor, fit: Tensor) -> Tensor:
    """0 where a design is `fit`. Elsewhere as `Result.violation`, and infinite for an undefined design."""
    violation = torch.zeros_like(values[0])
    if limits.count:
        excess, ends = limits.excess(limits.measure(values)[0]), limits.ends(values).abs()
        # As `verdict` has it, a limit of 0 that is broken counts by its output's own units.
        shares = torch.where(
            (ends > 0) & (limits.absolute == 0), excess / ends, excess + 2 * limits.tolerance * (limits.absolute == 0)
        )
        violation = torch.where(excess > 0, shares, 0.0).amax(0)
    return torch.where(fit, 0.0, torch.where((values.abs() < VAST).all(0), violation, math.inf))


def _extrapolated(domain: Domain, parameters: Tensor) -> Tensor:
    return ~((parameters >= domain.low) & (parameters <= domain.high)).all(0)


def _describe(graph: Any, problem: Problem, domain: Domain) -> None:
    """Each entry is a JSON list, in the order of the columns."""
    space, parameter_space = problem.spaces(torch.device("cpu"))
    shapes = {name: value.shape[1:] for name, value in space.decode(space.nominal).items()}
    entries = {
        "parameters": parameter_space.columns(),
        "variables": [column for name, shape in shapes.items() for column in column_names(name, shape)],
        "trained_low": domain.low[:, 0].tolist(),
        "trained_high": domain.high[:, 0].tolist(),
    }
    for key, value in entries.items():
        graph.metadata_props.add(key=key, value=json.dumps(value))


class _DoubleScalars(TorchFunctionMode):
    """The exporter would round Python's numbers to float32, which is coarser than the tolerance."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function_name(func).strip("_")
        if name in ARITHMETIC and any(isinstance(a, Tensor) and a.dtype == torch.float64 for a in args):
            ends = name in ("clamp", "clip")  # whose two ends must both be numbers, or both tensors
            args = [_as_double(a, ends) for a in args]
            kwargs = {
                key: value if key == "alpha" else _as_double(value, ends) for key, value in (kwargs or {}).items()
            }
        return func(*args, **(kwargs or {}))


def _as_double(value: Any, always: bool) -> Any:
    number = isinstance(value, int | float) and not isinstance(value, bool)
    return (
        torch.tensor(value, dtype=torch.float64) if number and (always or float(np.float32(value)) != value) else value
    )


def _convert(function: Callable[[Tensor], tuple[Tensor, ...]], example: Tensor, outputs: list[str]) -> Any:
    """The ONNX model, with its constants folded and no more.

    The exporter's own optimizer takes an addend up to 1e-8 for 0, and a factor within 1e-5 of 1 for 1.
    """
    from onnxscript import optimizer

    with _quiet():
        program = torch.onnx.export(
            _Graph(function).eval(),
            (example[:3],),
            input_names=["parameters"],
            output_names=outputs,
            dynamic_shapes=({0: torch.export.Dim("N")},),
            dynamo=True,
            optimize=False,
            verbose=False,
        )
        assert program is not None
        optimizer.inline(program.model)
        optimizer.fold_constants(program.model)
        optimizer.remove_unused_nodes(program.model)
    model = program.model_proto
    # The exporter notes each node's source line, which would put the user's paths into the file.
    for node in model.graph.node:
        del node.metadata_props[:]
    return model


def _run(model: Any, parameters: Tensor) -> list[Tensor]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors come as exceptions too
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return [torch.from_numpy(output) for output in session.run(None, {"parameters": parameters.numpy()})]


def _checked(graph: Any, model: TorchModel, parameters: Tensor) -> tuple[Any, float]:
    """The graph without its checking outputs, and its feasible share, once the user's model has confirmed it.

    At the designs that ONNX Runtime itself gives, no verdict may be false, and no limited value off by the tolerance.
    """
    import onnx

    limits, (x, *_, codes, values) = model.facts.limits, _run(graph, parameters)
    true_values, _, terms = model.measured(codes, parameters.T)
    truth = verdict(limits, limits.judge(true_values), terms)
    error = (limits.measure(values)[0] - truth.residuals).abs()
    allowed = (1 - CAUTION) * limits.tolerance * limits.judge(true_values).scale + 1e-13 * truth.residuals.abs()
    other_objective = ~torch.isclose(values, true_values, rtol=1e-6, atol=1e-9 * limits.spread)[limits.objective_row]
    del graph.graph.output[len(OUTPUTS) :]
    graph = onnx.utils.Extractor(graph).extract_model(["parameters"], OUTPUTS)
    final_x, feasible, *_ = _run(graph, parameters)
    wrong = (error > allowed + 1e-14 * limits.typical[limits.value_rows, None]).any(0) | other_objective
    if (feasible & ~truth.feasible).any() or (wrong & truth.defined).any():
        raise RuntimeError("ONNX Runtime computes other values than the model")
    if not torch.allclose(x, final_x, rtol=1e-12, atol=0, equal_nan=True):
        raise RuntimeError("ONNX Runtime does not repeat its own designs")
    return graph, float(feasible.double().mean())


def _check_candidates(model: Any, parameters: Tensor, expected: Tensor) -> None:
    """A discrete variable may round the other way now and then."""
    close = torch.isclose(_run(model, parameters)[0], expected, rtol=0, atol=1e-3 * float(expected.abs().max()))
    if close.double().mean() < 0.99:
        raise RuntimeError("ONNX Runtime computes other designs than PyTorch")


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
