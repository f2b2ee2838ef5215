"""What a predictor does with a query: propose, select, repair, refine, and solve what is left.

Each stage runs only on the instances that need it.
"""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from nnopt.prediction.networks import Networks
from nnopt.problem.batches import columns, either, patched, take
from nnopt.problem.evaluator import Evaluator
from nnopt.problem.gate import Gate
from nnopt.problem.limits import FEASIBLE_BELOW, Evaluation
from nnopt.problem.probe import open_gate
from nnopt.problem.slopes import linearize
from nnopt.solvers.descent import descend, polish
from nnopt.solvers.interior import WARM
from nnopt.solvers.loop import Loop, Step, Steps
from nnopt.solvers.neighborhood import climb
from nnopt.solvers.projection import project
from nnopt.solvers.run import Allowance, Batch, Finished, chunk_size, run_chunks
from nnopt.solvers.solve import default_solver, search
from nnopt.solvers.streams import Streams

REPAIR_STEPS = 6
# A simulator is not called for a head that is less likely than this to be the right one.
UNLIKELY = 0.02
# Candidates closer than this share of the box may be in one basin; a precise network's must be closer still.
SAME_BASIN = 0.02


def answer_batch(
    evaluator: Evaluator, networks: Networks, batch: Batch, refine: bool, allowance: Allowance
) -> tuple[Finished, Tensor]:
    """The answers, and which instances lie outside the trained range."""
    inside = batch.parameters.clamp(networks.domain.low, networks.domain.high)
    extrapolated = (inside != batch.parameters).any(0)
    whole = len(extrapolated)

    def begin(gate: Gate, part: slice) -> Callable[[Loop], object]:
        if batch.start is not None:
            open_gate(gate, batch.start[:, part])
        query = Query(gate, networks, inside if gate.size == whole else inside[:, part], refine)
        steps = query.finish(extrapolated if gate.size == whole else extrapolated[part], batch.start is not None)
        return lambda loop: loop.run(steps)

    def chunk() -> int:
        return chunk_size(evaluator, networks.shortlist, 2 if refine else 0)

    return run_chunks(evaluator, batch, allowance, None, chunk, begin, history=0), extrapolated


class Query:
    """One chunk of instances. Making it evaluates their candidates, K for each."""

    def __init__(self, gate: Gate, networks: Networks, inside: Tensor, refine: bool) -> None:
        self.gate, self.networks, self.refine = gate, networks, refine
        space = gate.space
        # A tight budget is shared between choosing a head and improving on it.
        affordable = gate.remaining / 3 if refine and len(space.free) else gate.remaining
        self.count = count = int(max(1, min(networks.shortlist, affordable)))
        self.outputs = networks.shortlisted(networks(inside), count)
        self.x = networks.designs(space, self.outputs[: space.size], gate.tiled(count))
        if networks.stored is not None:
            known, optima = networks.recall(gate.parameters)
            self.x = torch.where(known.tile(count), optima.tile(1, count), self.x)
        if gate.evaluator.simulation and count > 1 and len(networks.stacks) == 1:
            self.found = self._evaluate_likely()
        else:
            self.found = gate.evaluate(self.x)

    def _evaluate_likely(self) -> Evaluation:
        gate, size = self.gate, self.gate.size
        likely = self.outputs[-1].view(-1, size).softmax(0)[1:].flatten() > UNLIKELY
        at = torch.cat([gate.everyone(), size + likely.nonzero()[:, 0]])
        parts = [
            gate.evaluate(self.x[:, :size]).values,
            gate.evaluate(self.x[:, at[size:]], at[size:] % size).values,
        ]
        values = self.x.new_full((gate.limits.size, self.x.shape[1]), math.nan)
        return gate.limits.judge(values.index_copy_(1, at, torch.cat(parts, 1)))

    def finish(self, extrapolated: Tensor, started: bool) -> Steps[None]:
        gate = self.gate
        if self.refine:
            yield from self._refine(started)
        elif self.found.rank.max().item() >= FEASIBLE_BELOW:
            yield from self._repair()
        elif not extrapolated.any() and (not gate.near_zero or gate.feasible.all()):
            return
        # Training cannot show that an instance has no feasible design: it may never have met the corner that has one.
        if len(at := (extrapolated | ~gate.feasible).nonzero()[:, 0]) and len(at := at[gate.can_afford(at)]):
            with gate.only(at) as part:
                solver = default_solver(gate.evaluator, 1 if gate.size == 1 else math.inf)
                yield from search(part, solver, part.best_x.clone(), refine=True)
        if self.refine:
            yield from polish(gate, gate.everyone(), Streams(gate.seeds))

    @cached_property
    def _merit(self) -> Tensor:
        return self.gate.limits.merit(self.found).view(self.count, -1)

    @cached_property
    def _most_promising(self) -> Tensor:
        gate = self.gate
        return gate.everyone() if self.count == 1 else self._merit.min(0).indices * gate.size + gate.everyone()

    def _repair(self) -> Steps[None]:
        gate, chosen = self.gate, self._most_promising
        at = chosen[(self.found.rank[chosen] >= FEASIBLE_BELOW) & ~(self.found.objective[chosen] > gate.best_rank)]
        owner, x = at % gate.size, take(self.x, at)
        if len(at) and self.networks.retreats:
            met = self._retreat(at, owner, x)
            owner, x = owner[~met], x[:, ~met]
        if not len(owner) or not len(gate.space.free) or not gate.limits.count:
            return
        known = gate.recall(x, owner)
        for _ in range(REPAIR_STEPS):
            if not len(owner):
                break
            found, x = _newton_repair(gate, x, owner, known)
            at = ((found.rank >= FEASIBLE_BELOW) & (found.rank < math.inf)).nonzero()[:, 0]
            yield Step(found)
            # A design that its last step did not halve the violation of is past repair.
            last = gate.evaluate(take(x, at), owner[at])
            going = ((last.rank >= FEASIBLE_BELOW) & (last.violation < 0.5 * found.violation[at])).nonzero()[:, 0]
            owner, x, known = owner[at[going]], take(x, at[going]), columns(last, going)

    def _retreat(self, at: Tensor, owner: Tensor, x: Tensor) -> Tensor:
        """Goes towards each head's cautious design, just as far as a secant says. Returns which became feasible."""
        gate, size, outputs = self.gate, self.gate.space.size, take(self.outputs, at)
        safe = self.networks.designs(
            gate.space, outputs[:size] + outputs[size : 2 * size], take(gate.parameters, owner)
        )
        here, there = take(self.found.residuals, at), gate.evaluate(safe, owner)
        needed = (here / (here - there.residuals)).where((here > 0) & ~gate.limits.equality, 0)
        share = (1.05 * needed.amax(0) + 1e-3).nan_to_num(1).clamp(0, 1)
        between = torch.lerp(x, safe, share)
        between = between.where(~gate.space.discrete, safe).clamp(gate.space.low, gate.space.high)
        return gate.evaluate(between, owner).rank.minimum(there.rank) < FEASIBLE_BELOW

    def _refine(self, started: bool) -> Steps[None]:
        gate, space, chosen = self.gate, self.gate.space, self._most_promising
        several = self.count > 1 and not gate.evaluator.simulation and gate.remaining >= 12 * self.count
        at = self._distinct() if several else chosen
        x, owner, known = take(self.x, at), at % gate.size, columns(self.found, at)
        if started:
            # The user's start takes the best head's place where it is the better design.
            beaten = (at == chosen[owner]) & (gate.best_rank[owner] < self.gate.limits.merit(known))
            x = torch.where(beaten, take(gate.best_x, owner), x)
            known = either(beaten, gate.limits.judge(take(gate.best_values, owner)), known)
        if len(space.free):
            distance = self.networks.precision / 8 if gate.evaluator.simulation else WARM
            yield from descend(gate, x, owner, distance, False, known)
        if gate.evaluator.simulation and len(space.free) and self.count > 1:
            yield from self._second_opinion(chosen)
        if len(space.stepped):
            yield from climb(gate, gate.everyone(), Streams(gate.seeds))

    def _second_opinion(self, chosen: Tensor) -> Steps[None]:
        """Once the likeliest basin is done: try the heads that were passed over, and descend in the next one."""
        gate, space = self.gate, self.gate.space
        owner = gate.everyone(self.count)
        elsewhere = (space.to_unit(self.x) - space.to_unit(gate.best_x)[:, owner]).abs().amax(0) > 2 * SAME_BASIN
        at = (elsewhere & self.found.objective.isnan()).nonzero()[:, 0]
        found = patched(self.found, at, gate.evaluate(self.x[:, at], owner[at]))
        merit = gate.limits.merit(found).where(elsewhere, math.inf).index_fill_(0, chosen, math.inf)
        merit, head = merit.view(self.count, -1).min(0)
        hopeful = (merit < gate.best_rank + 0.5 * gate.best_rank.abs()).nonzero()[:, 0]
        if len(at := head[hopeful] * gate.size + hopeful):
            yield from descend(gate, self.x[:, at], hopeful, self.networks.precision / 4, False, columns(found, at))

    def _distinct(self) -> Tensor:
        """The positions of the candidates that no better one is close to."""
        space, merit = self.gate.space, self._merit
        unit = space.to_unit(self.x).view(space.size, self.count, -1)
        place = merit.argsort(dim=0, stable=True).argsort(0)
        shadowed = torch.zeros_like(merit, dtype=torch.bool)
        close = min(SAME_BASIN, max(SAME_BASIN / 10, 8 * self.networks.precision))
        for head in range(self.count):
            shadowed |= ((unit - unit[:, head, None]).abs().amax(0) < close) & (place[head] < place)
        return (~shadowed).flatten().nonzero()[:, 0]


def _newton_repair(gate: Gate, x: Tensor, owner: Tensor, known: Evaluation | None) -> tuple[Evaluation, Tensor]:
    """The evaluation at `x`, and the nearest design that the linearized limits allow, aiming slightly inside."""
    space, limits, free = gate.space, gate.limits, gate.space.free
    found, jacobian = linearize(gate, x, owner, known)
    inward = (
        0.02 * found.residuals.abs().minimum(found.scale * found.violation) + 1e-11 * found.scale
    ) * ~limits.equality
    unit, width = ((x - space.low) / space.width)[free], space.width[free]
    step = project(0 * unit, found.residuals + inward, jacobian[1:].nan_to_num(0, 0, 0) * width, limits.equality, unit)
    return found, x.index_add(0, free, step * width).clamp(space.low, space.high)
