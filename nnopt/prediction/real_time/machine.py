"""`Machine`: the tables and the memory that the kernels run on, for one predictor and one snapshot of its model."""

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
from nnopt.prediction.multi_head.heads import Heads
from nnopt.prediction.proposer import Proposer
from nnopt.prediction.real_time import kernels
from nnopt.prediction.real_time.kernels import MARKS, Candidates, Proposing, Query, Scratch
from nnopt.problem.batches import with_rows
from nnopt.problem.verdict import surely_feasible

MOST_CALLS = 60  # of one candidate. A query that needs more is no longer one for a warm start.


class Machine:
    """Write to `parameters`, `terms` and `start`; call `propose` and `settle`; and read the `answer`."""

    def __init__(self, model: Model, copy: Copy, posed: Posed, proposer: Proposer) -> None:
        self._space, self._proposer, limits = model.space, proposer, model.facts.limits
        size, count, rows = model.space.size, proposer.shortlist, len(posed.structure.equality)
        low, high = (end[:, 0].numpy() for end in (proposer.domain.low, proposer.domain.high))
        elements = size + len(low)
        ends = np.cumsum([MARKS, size, len(low), limits.size, rows]).tolist()
        self.x, self.given, self.values, self.multipliers = map(slice, ends, ends[1:])  # of a row
        self.parameters, self.terms, self.start, self.answer = map(np.zeros, (len(low), 2, ends[-1], ends[-1]))

        tapes = _verdict(model, copy, elements) | {"kinks": posed.kinks.tape if posed.kinks else NO_TAPE}
        if isinstance(proposer, Heads) and proposer.prices and proposer.prices.among != rows:
            self._proposer = proposer = proposer.with_prices(None)  # they were learned without the kinks restated
        rule = _rule(model, proposer) if isinstance(proposer, Heads) and proposer.network.body is None else {}
        every = [tape for tape in (tapes | rule).values() if isinstance(tape, Tape)]
        wide = max(
            tapes["kinks"].output_count, *(rule["network"].width, rule["scaling"].output_count) if rule else (0,)
        )
        lengths = {"elements": elements, "values": limits.size, "slopes": tapes["sloping"].output_count}
        layout = Layout(Scratch, work=max(tape.slots for tape in every), signal=wide, spare=wide, marks=3, **lengths)
        self._candidates = Candidates(
            Layout(Candidates, unit=elements, elements=elements, multipliers=rows), 1 + count // WIDTH
        )
        shared = {"count": count, "size": size, "parameters": self.parameters}
        shared |= {"candidates": self._candidates, "scratch": Scratch(layout, 1)}

        self.propose: Callable[[], None] = self._propose_in_torch
        if rule:
            self.propose = kernels.propose.bound(Proposing(limits=rows, **rule, **shared))
        programs = Programs(posed.structure, limits.tolerance, limits.spread)
        corrector, interior = (
            new_task(programs, posed.structure.ordinary, 1, MOST_CALLS, distance, PATIENCE)[0]
            for distance in (PREDICTED, WARM)
        )
        query = Query(
            corrector=corrector,
            interior=interior,
            interior_numbers=interior.descents.memory.size,
            interior_memory=interior.descents.memory,
            free=posed.free,
            free_count=len(posed.free),
            others=posed.others,
            other_count=len(posed.others),
            priced=int(isinstance(proposer, Heads) and proposer.prices is not None),
            low=low,
            high=high,
            terms=self.terms,
            start=self.start,
            answer=self.answer,
            **tapes,
            **shared,
        )
        self.settle = kernels.settle.bound(query)

    def _propose_in_torch(self) -> None:
        """For a network of another kind."""
        proposer, count, parameters = (
            self._proposer,
            self._proposer.shortlist,
            torch.from_numpy(self.parameters)[:, None],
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

    def plain(known: Tensor) -> Tensor:
        return surely_feasible(limits, known[elements:], torch.zeros_like(limits.signs))[None].double()

    def by_terms(known: Tensor) -> Tensor:
        values, entries = known[elements:first_slope], known[first_slope:]
        terms = copy.zero_slopes.terms(limits, space, known[: space.size], limits.measure(values)[0], entries, False)
        return surely_feasible(limits, values, terms)[None].double()

    sloping = copy.zero_slopes.entries.tape if limits.ever_zero else NO_TAPE
    return {
        "valuing": copy.values.tape,
        "sloping": sloping,
        "judging": tape_of(plain, first_slope),
        "judging_terms": tape_of(by_terms, first_slope + sloping.output_count) if sloping.output_count else NO_TAPE,
    }
