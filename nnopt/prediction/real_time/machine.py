"""`Machine`: the tables and the memory that the kernels run on, for one predictor and one snapshot of its model."""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnopt.model.compiled.copy import Copy, Posed
from nnopt.model.compiled.tracing import tape_of
from nnopt.model.interface import Model
from nnopt.native.dense import Perceptron
from nnopt.native.lanes import WIDTH
from nnopt.native.records import Layout
from nnopt.native.tape import NO_TAPE, Tape
from nnopt.nlp.batch import PATIENCE, PREDICTED, WARM, Programs, new_task
from nnopt.prediction.multi_head.heads import Heads, Prices
from nnopt.prediction.proposer import Proposer
from nnopt.prediction.real_time import kernels
from nnopt.prediction.real_time.kernels import (
    CALLS,
    EXTRAPOLATED,
    MARKS,
    NOTES,
    STARTED,
    Candidates,
    Method,
    Proposing,
    Query,
    Scratch,
)
from nnopt.problem.batches import with_rows
from nnopt.problem.checks import Array
from nnopt.problem.limits import Limits
from nnopt.problem.variables import Real
from nnopt.problem.verdict import surely_feasible

MOST_CALLS = 60  # of one candidate. A query that needs more is no longer one for a warm start.


class Machine:
    """A *row* has the kernels' marks, and then the slices `x`, `given`, `values` and `multipliers`."""

    def __init__(self, model: Model, copy: Copy, posed: Posed, proposer: Proposer) -> None:
        limits, size, rows = model.facts.limits, model.space.size, len(posed.structure.equality)
        if isinstance(proposer, Heads) and proposer.prices and proposer.prices.among != rows:
            proposer = proposer.with_prices(None)  # they were learned without the kinks restated
        self._space, self._proposer, self._lock = model.space, proposer, threading.Lock()
        self._kinds, slices = model.problem.parameters, model.problem.spaces(model.device)[1].slices
        self._scalars = {name: slices[name].start for name, kind in self._kinds.items() if type(kind) is Real}
        self._scalars = {name: place for name, place in self._scalars.items() if not self._kinds[name].shape}
        self._slices, count = slices, len(proposer.domain.low)
        ends = np.cumsum([MARKS, size, count, limits.size, rows]).tolist()
        self.x, self.given, self.values, self.multipliers = map(slice, ends, ends[1:])
        self._parameters, self._notes, self._start, self._answer = map(np.zeros, (count, NOTES, ends[-1], ends[-1]))

        tapes = _verdict(model, copy, size + count) | {"kinks": posed.kinks.tape if posed.kinks else NO_TAPE}
        rule = _rule(model, proposer) if isinstance(proposer, Heads) and proposer.network.body is None else {}
        layout = Layout(Candidates, unit=size + count, elements=size + count, multipliers=rows)
        self._candidates = Candidates(layout, 1 + proposer.shortlist // WIDTH)
        shared = {"count": proposer.shortlist, "size": size, "parameters": self._parameters}
        shared |= {"candidates": self._candidates, "scratch": _scratch(tapes, rule, rows)}
        self._propose: Callable[[], None] = self._propose_in_torch
        if rule:
            self._propose = kernels.propose.bound(Proposing(limits=rows, **rule, **shared))
        prices = proposer.prices if isinstance(proposer, Heads) else None
        query = Query(
            priced=int(prices is not None),
            low=proposer.domain.low[:, 0].numpy(),
            high=proposer.domain.high[:, 0].numpy(),
            notes=self._notes,
            start=self._start,
            answer=self._answer,
            **_methods(limits, copy, posed, prices),
            **tapes,
            **shared,
        )
        self._settle = kernels.settle.bound(query)

    def answer(self, parameters: Any, start: Array | None = None, calls: float = MOST_CALLS) -> Array | None:
        """A row; or None unless the parameters are one case's, and sound. Each candidate may make these `calls`."""
        with self._lock:
            if not self._read(parameters):
                return None
            self._notes[CALLS], self._notes[STARTED] = calls, start is not None
            if start is not None:
                self._start[:] = start
            self._propose()
            self._settle()
            return None if math.isnan(self._answer[EXTRAPOLATED]) else self._answer.copy()

    def row_of(self, x: Tensor, multipliers: Tensor | None) -> Array:
        """For a start."""
        row = np.full_like(self._start, math.nan)
        row[self.x] = x[:, 0]
        if multipliers is not None:
            row[self.multipliers] = with_rows(multipliers, len(row[self.multipliers]))[:, 0]
        return row

    def _read(self, parameters: Any) -> bool:
        if type(parameters) is not dict or not parameters.keys() <= self._kinds.keys():
            return False
        for name, kind in self._kinds.items():
            value = parameters.get(name)
            if isinstance(value, float) and name in self._scalars:
                self._parameters[self._scalars[name]] = value
            elif name not in parameters and kind.nominal is not None:
                self._parameters[self._slices[name]] = kind.nominal
            elif value is None or getattr(value, "requires_grad", False):
                return False
            else:
                codes = kind.encode(value, f"parameter {name!r}")
                if codes.ndim and codes.shape != kind.shape:
                    return False
                self._parameters[self._slices[name]] = codes.ravel()
        return True

    def _propose_in_torch(self) -> None:
        """For a network of another kind."""
        proposer, count, parameters = (
            self._proposer,
            self._proposer.shortlist,
            torch.from_numpy(self._parameters)[:, None],
        )
        lanes = torch.arange(len(self._candidates.memory) * WIDTH, device="cpu").clamp(max=count - 1)
        with torch.no_grad():
            inside, tiled = parameters.clamp(proposer.domain.low, proposer.domain.high), parameters.repeat(1, count)
            x, _, _, multipliers = proposer.candidates(self._space, inside, tiled, count)
            prices = multipliers(lanes) if multipliers else x.new_zeros(0, len(lanes))
        rows = self.multipliers.stop - self.multipliers.start
        self._candidates.write(
            "elements", torch.cat([torch.cat([x, tiled])[:, lanes], with_rows(prices, rows)]).numpy()
        )


def _scratch(tapes: dict[str, Tape], rule: dict[str, Any], rows: int) -> Scratch:
    work = max(part.slots for part in (tapes | rule).values() if isinstance(part, Tape))
    wide = max(rule["network"].width, rule["scaling"].output_count) if rule else 0
    wide, valuing = max(wide, tapes["kinks"].output_count), tapes["valuing"]
    lengths = {
        "elements": valuing.inputs,
        "values": valuing.output_count,
        "terms": max(rows, tapes["sloping"].output_count),
    }
    return Scratch(Layout(Scratch, work=work, signal=wide, spare=wide, marks=3, **lengths), 1)


def _methods(limits: Limits, copy: Copy, posed: Posed, prices: Prices | None) -> dict[str, Any]:
    """The part of a `Query` that refines."""

    def method(own: Posed, rows: Array, distance: float) -> Method:
        programs, form = Programs(own.structure, limits.tolerance, limits.spread), own.structure.ordinary
        task = new_task(programs, form, 1, MOST_CALLS, distance, PATIENCE)[0]
        return Method(task=task, rows=rows[form.limits], others=own.others, other_count=len(own.others))

    # Only the problem's own inequalities may be left out, since the verdict does not see those that stand for kinks.
    every = np.arange(len(posed.structure.equality))
    needed = every[posed.structure.equality | ~posed.structure.relaxable]
    kept, interior = every if prices is None else np.union1d(prices.rows.numpy(), needed), method(posed, every, WARM)
    return {
        "corrector": method(posed if len(kept) == len(every) else copy.screened(kept), kept, PREDICTED),
        "interior": interior,
        "interior_numbers": interior.task.descents.memory.size,
        "interior_memory": interior.task.descents.memory,
        "free": posed.free,
        "free_count": len(posed.free),
    }


def _rule(model: Model, heads: Heads) -> dict[str, Any]:
    """Most of a `Proposing`."""
    network, space, domain = heads.network, model.space, heads.domain

    def inputs(parameters: Tensor) -> Tensor:
        return network.inputs(parameters.clamp(domain.low, domain.high), torch.float64)

    def designs(both: Tensor) -> Tensor:
        return heads.designs(space, both[: space.size], both[space.size :])

    rows = heads.prices.rows.numpy() if heads.prices else np.zeros(0)
    return {
        "scaling": tape_of(inputs, len(domain.low)),
        "network": Perceptron.of([torch.cat(layer, 1).numpy() for layer in network.layers]),
        "heads": heads.heads,
        "outputs": len(network.layers[-1][1]) // heads.heads,
        "designing": tape_of(designs, space.size + len(domain.low)),
        "priced": len(rows),
        "rows": rows,
    }


def _verdict(model: Model, copy: Copy, elements: int) -> dict[str, Tape]:
    limits, space, first_slope = model.facts.limits, model.space, elements + model.facts.limits.size

    def by_terms(known: Tensor) -> Tensor:
        return surely_feasible(limits, known[elements:first_slope], known[first_slope:])[None].double()

    def by_slopes(known: Tensor) -> Tensor:
        values, entries = known[elements:first_slope], known[first_slope:]
        terms = copy.zero_slopes.terms(limits, space, known[: space.size], limits.measure(values)[0], entries, False)
        return surely_feasible(limits, values, terms)[None].double()

    sloping = copy.zero_slopes.entries.tape if limits.ever_zero else NO_TAPE
    return {
        "valuing": copy.values.tape,
        "sloping": sloping,
        "judging": tape_of(by_terms, first_slope + limits.count),
        "judging_slopes": tape_of(by_slopes, first_slope + sloping.output_count) if sloping.output_count else NO_TAPE,
    }
