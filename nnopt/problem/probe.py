"""A run's first calls: they find the model's outputs and their magnitudes, and catch mistakes in it.

They are made anew for every run, and count against its budget like any others.
"""

import math

import torch
from torch import Tensor

from nnopt.problem.batches import take
from nnopt.problem.diagnosis import check_gradients, check_linear, check_rows, inspect_derivatives, noise
from nnopt.problem.evaluator import Traits
from nnopt.problem.gate import Gate
from nnopt.problem.guard import Guard
from nnopt.problem.limits import Limits, compressed

SAMPLES = 16
SIMULATOR_SAMPLES = 3
RECHECKED = 3
# A simulator that fails on this many designs in a row, spread over the box, is given up.
FAILURES = 32


def open_gate(gate: Gate, first: Tensor, samples_compete: bool = True) -> None:
    """Evaluates each instance's first design (D, N), probing the model if that is yet to be done."""
    evaluator = gate.evaluator
    if hasattr(evaluator, "traits"):
        gate.evaluate(first)
        _favor(gate)
        return
    count = int(min(SIMULATOR_SAMPLES if evaluator.simulation else SAMPLES, gate.remaining / 8 + 0.5))
    leading = min(gate.size, RECHECKED)
    owner = torch.cat([gate.everyone()[:leading], _spread(gate, count)])
    x = torch.cat([first[:, :leading], _samples(gate, count, 0)], 1)
    terms = None
    if evaluator.simulation:
        x, owner, values = _probe_simulator(gate, x, owner, first)
    else:
        values, terms = _probe_torch(gate, x, owner)
    limits = gate.limits
    gate.offer(first, None, limits.judge(first.new_full((limits.size, gate.size), math.nan)))
    # A noisy simulator's draws here came without their safety margins, and so may not compete.
    is_first = (x == take(first, owner)).all(0) & gate.reusable
    gate.offer(
        x[:, is_first],
        owner[is_first],
        limits.judge(values[:, is_first]),
        None if terms is None else terms[:, is_first],
    )
    rest = torch.ones_like(gate.feasible).index_fill_(0, owner[is_first], False).nonzero()[:, 0]
    if len(rest):
        gate.evaluate(take(first, rest), rest)
    if evaluator.simulation:
        gate.review()  # while the budget still has the calls
    _favor(gate)
    if gate.reusable and samples_compete:
        gate.offer(x, owner, limits.judge(values), terms)


def _favor(gate: Gate) -> None:
    """A feasible start is not charged for leaning on the tolerance, so no answer is worse than it."""
    objective = gate.best_values[gate.limits.objective_row] * gate.limits.problem.sign
    gate.best_rank.copy_(torch.where(gate.feasible, compressed(objective), gate.best_rank))


def _spread(gate: Gate, count: int) -> Tensor:
    return torch.arange(count, device=gate.seeds.device) * gate.size // max(count, 1)


def _samples(gate: Gate, count: int, seed: int) -> Tensor:
    return gate.space.from_unit(0.001 + 0.998 * noise(gate.parameters, (gate.space.size, count), seed))


def _calibrate(limits: Limits, values: Tensor) -> None:
    values = values.nan_to_num(math.nan, math.nan, math.nan)
    objective = values[limits.objective_row]
    sizes = torch.cat([values, (objective - objective.nanmedian())[None]]).abs()
    typical = sizes.where(sizes > 0, math.nan).nanmedian(1).values.nan_to_num(1.0)
    spread = typical[-1] if sizes[-1].nansum() else typical[limits.objective_row]
    limits.calibrate(typical[:-1], float(spread))


def _probe_simulator(gate: Gate, x: Tensor, owner: Tensor, first: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Until a call succeeds, it goes on to other instances' first designs, then to other designs."""
    evaluator, simulation = gate.evaluator, gate.evaluator.simulation
    assert simulation
    tried: list[tuple[Tensor, Tensor]] = []
    while True:
        inputs, sample = gate.sample(x, owner, evaluator.replications, "search")
        tried.append((x, owner))
        failed = sum(len(owner) for _, owner in tried)
        untouched = (gate.evaluations == 0).nonzero()[:, 0]
        count = int(min(4, FAILURES - failed, len(untouched) or gate.remaining - (gate.size > 1)))
        if simulation.shapes or count <= 0 or gate.late:
            break
        if len(untouched):
            owner = untouched[(torch.arange(count, device=x.device) + 1) * len(untouched) // count - 1]
            x = take(first, owner)
        else:
            x, owner = _samples(gate, count, failed), (_spread(gate, count) + len(tried)) % gate.size
    x, owner = (torch.cat(parts, -1) for parts in zip(*tried))
    if not simulation.shapes:
        return x, owner, _give_up(gate, len(owner))
    limits = Limits(evaluator.problem, simulation.shapes, evaluator.device)
    evaluator.traits = Traits(limits)
    values = limits.stack(inputs | sample.outputs)
    values = torch.nn.functional.pad(values, (len(owner) - values.shape[1], 0), value=math.nan)
    _calibrate(limits, values)
    if gate.remaining >= 4 and not gate.late:
        at = values.isfinite().sum(0).argmax()[None]
        again, _ = gate.simulate(x[:, at], owner[at], evaluator.replications, "repeat")
        if not again.isnan().any() and (mismatch := limits.first_mismatch(values[:, at], again, 1e-9)):
            raise ValueError(
                f"the simulator gives different values for the same design ({mismatch}). A random simulator "
                "must take a `seed` argument and draw all its random numbers from it, as in np.random.default_rng(seed)"
            )
    return x, owner, values


def _give_up(gate: Gate, count: int) -> Tensor:
    """A simulator that only raises ends the run with its error; one that only gives NaN or infinity, as undefined."""
    evaluator, simulation = gate.evaluator, gate.evaluator.simulation
    assert simulation
    error, simulation.shapes = simulation.give_up(), simulation.undefined_shapes
    if not simulation.shapes or (len(simulation.shapes) == 1 and evaluator.problem.limits):
        raise error
    evaluator.traits = Traits(Limits(evaluator.problem, simulation.shapes, evaluator.device), hopeless=True)
    return gate.parameters.new_full((gate.limits.size, count), math.nan)


def _probe_torch(gate: Gate, x: Tensor, owner: Tensor) -> tuple[Tensor, Tensor | None]:
    """The values, and the terms of any limits near zero."""
    evaluator, space, guard = gate.evaluator, gate.space, Guard(gate.evaluator.device)
    parameters, free = take(gate.parameters, owner), gate.space.free
    gate.count(owner, torch.ones_like(owner))
    with torch.enable_grad():
        real = x[space.real].requires_grad_()
        leaf = real if len(free) == len(real) else real[torch.searchsorted(space.real, free)]
        traced = parameters.clone().requires_grad_(bool(evaluator.problem.linear))
        followed = x.index_copy(0, space.real, real) if len(real) else x
        strain = evaluator.strain(x)
        inputs = evaluator.inputs(followed if leaf is real else followed.index_copy(0, free, leaf), traced, strain)
        with guard:
            recorder, outputs = evaluator.record(inputs, None)
        shapes = {name: tuple(value.shape[1:]) for name, value in outputs.items()}
        limits, named = Limits(evaluator.problem, shapes, evaluator.device), inputs | outputs
        evaluator.traits = traits = Traits(limits, 2, guard.needed, 1 + guard.elements // len(owner))
        evaluator.compile(recorder, named)
        values = limits.stack(named)
        _calibrate(limits, values.detach())
        functions = limits.judge(values).functions
        if any(output.is_inference() for output in outputs.values()):
            traits.order = 0
        elif len(free) and not evaluator.compiled:
            traits.order, traits.separable = inspect_derivatives(functions, leaf)
        differentiable = len(free) > 0 and traits.order > 0
        for name in evaluator.problem.linear if differentiable else ():
            check_linear(name, values[limits.rows[name].start : limits.rows[name].stop], leaf, traced)
        if differentiable and limits.nonlinear < limits.count:
            slopes = evaluator.jacobian(functions[1 + limits.nonlinear :], leaf)
            traits.slopes = slopes.nan_to_num(math.nan, math.nan, math.nan).nanmedian(2).values.nan_to_num()
        terms = evaluator.terms(values, x, real, strain) if gate.near_zero and traits.order else None
        values, traits.may_cut = values.detach(), guard.may_cut and differentiable and not evaluator.compiled
        if gate.remaining >= 3 * RECHECKED + 4 and len(owner) > RECHECKED:
            at = torch.arange(len(owner) - 1, len(owner) - 1 - RECHECKED, -1, device=x.device)
            charged = torch.cat([owner[at], owner[at[:2]], owner[at[:2]]])
            gate.count(charged, torch.ones_like(charged))
            check_rows(evaluator, x, parameters, values, at)
            if traits.may_cut:
                gate.count(owner[at], torch.full_like(at, 2))
                check_gradients(evaluator, x, parameters, functions, leaf, at)
                traits.may_cut = False
    return values, terms
