"""A run's first calls: they find the model's outputs and their magnitudes, and catch mistakes in it.

They are made anew for every run, and count against its budget like any others.
"""

import math

import torch
from torch import Tensor

from nnopt.problem.autodiff import differentiate
from nnopt.problem.batches import take
from nnopt.problem.evaluator import Evaluator, Traits
from nnopt.problem.gate import Gate
from nnopt.problem.guard import USE_SIMULATOR, Guard
from nnopt.problem.limits import Limits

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
    if evaluator.simulation:
        x, owner, values = _probe_simulator(gate, x, owner, first)
    else:
        values = _probe_torch(gate, x, owner)
    limits = gate.limits
    gate.offer(first, None, limits.judge(first.new_full((limits.size, gate.size), math.nan)))
    # A noisy simulator's draws here came without their safety margins, and so may not compete.
    is_first = (x == take(first, owner)).all(0) & gate.reusable
    gate.offer(x[:, is_first], owner[is_first], limits.judge(values[:, is_first]))
    rest = torch.ones_like(gate.feasible).index_fill_(0, owner[is_first], False).nonzero()[:, 0]
    if len(rest):
        deadline, gate.deadline = gate.deadline, math.inf
        gate.evaluate(take(first, rest), rest)
        gate.deadline = deadline
    _favor(gate)
    if gate.reusable and samples_compete:
        gate.offer(x, owner, limits.judge(values))


def _favor(gate: Gate) -> None:
    """A feasible start is not charged for leaning on the tolerance, so no answer is worse than it."""
    objective = gate.best_values[gate.limits.objective_row] * gate.limits.problem.sign
    gate.best_rank.copy_(torch.where(gate.feasible, objective, gate.best_rank))


def _spread(gate: Gate, count: int) -> Tensor:
    return torch.arange(count, device=gate.seeds.device) * gate.size // max(count, 1)


def _noise(like: Tensor, shape: tuple[int, ...], seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu").to(like.device)


def _samples(gate: Gate, count: int, seed: int) -> Tensor:
    return gate.space.from_unit(0.001 + 0.998 * _noise(gate.parameters, (gate.space.size, count), seed))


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
        inputs = evaluator.inputs(x, take(gate.parameters, owner))
        sample = simulation(inputs, gate.seeds[owner], evaluator.replications, "search", math.inf)
        gate.count(owner, sample.calls)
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
    if gate.remaining >= 4:
        at = values.isfinite().sum(0).argmax()[None]
        again, _ = gate.simulate(x[:, at], owner[at], evaluator.replications, "repeat")
        if mismatch := limits.first_mismatch(values[:, at], again, 1e-9):
            raise ValueError(
                f"the simulator gives different values for the same design ({mismatch}). A random simulator "
                "must take a `seed` argument and draw all its random numbers from it, as in np.random.default_rng(seed)"
            )
    return x, owner, values


def _give_up(gate: Gate, count: int) -> Tensor:
    """A simulator that only raises ends the run with its error; one that only gives NaN, as undefined."""
    evaluator, simulation = gate.evaluator, gate.evaluator.simulation
    assert simulation
    error, simulation.shapes = simulation.give_up(), simulation.undefined_shapes
    if not simulation.shapes or (len(simulation.shapes) == 1 and evaluator.problem.limits):
        raise error
    evaluator.traits = Traits(Limits(evaluator.problem, simulation.shapes, evaluator.device), hopeless=True)
    return gate.parameters.new_full((gate.limits.size, count), math.nan)


def _probe_torch(gate: Gate, x: Tensor, owner: Tensor) -> Tensor:
    evaluator, free, guard = gate.evaluator, gate.space.free, Guard(gate.evaluator.device)
    parameters = take(gate.parameters, owner)
    gate.count(owner, torch.ones_like(owner))
    with torch.enable_grad():
        leaf = x[free].requires_grad_()
        traced = parameters.clone().requires_grad_(bool(evaluator.problem.linear))
        inputs = evaluator.inputs(x.index_copy(0, free, leaf) if len(free) else x, traced)
        with guard:
            recorder, outputs = evaluator.record(inputs, None)
        shapes = {name: tuple(value.shape[1:]) for name, value in outputs.items()}
        limits, named = Limits(evaluator.problem, shapes, evaluator.device), inputs | outputs
        evaluator.traits = traits = Traits(limits, 2, guard.needed, 1 + guard.elements // len(owner))
        evaluator.compile(recorder, named)
        values = limits.stack(named)
        _calibrate(limits, values.detach())
        functions = limits.judge(values).functions
        for name in evaluator.problem.linear if len(free) else ():
            _check_linear(name, values[limits.rows[name].start : limits.rows[name].stop], leaf, traced)
        if len(free) and limits.nonlinear < limits.count:
            slopes = differentiate(functions[1 + limits.nonlinear :], leaf)[0]
            traits.slopes = slopes.nan_to_num(math.nan, math.nan, math.nan).nanmedian(2).values.nan_to_num()
        if len(free) and not evaluator.compiled:
            _inspect_curvature(traits, functions[: 1 + limits.nonlinear], leaf)
        values = values.detach()
        if gate.remaining >= 4 * RECHECKED and len(owner) > RECHECKED:
            at = torch.arange(len(owner) - 1, len(owner) - 1 - RECHECKED, -1, device=x.device)
            gate.count(owner[at], torch.ones_like(at))
            _check_rows(evaluator, x[:, at], parameters[:, at], values[:, at])
            if guard.may_cut and len(free) and not evaluator.compiled:
                gate.count(owner[at], torch.full_like(at, 2))
                _check_gradients(evaluator, x, parameters, functions, leaf, at)
    return values


def _check_rows(evaluator: Evaluator, x: Tensor, parameters: Tensor, values: Tensor) -> None:
    again = evaluator.values(x, parameters).detach()
    if mismatch := evaluator.traits.limits.first_mismatch(values, again, 1e-4):
        raise ValueError(
            f"the model mixes rows, or is random: for one design in two batches, {mismatch}. Reduce over the "
            "last axis only (x.sum(-1), not x.sum()); a random model belongs in a Simulator with a seed"
        )


def _check_gradients(
    evaluator: Evaluator, x: Tensor, parameters: Tensor, functions: Tensor, leaf: Tensor, at: Tensor
) -> None:
    """Compares derivatives with differences along one direction, where both differences agree."""
    space, limits = evaluator.space, evaluator.traits.limits
    step = torch.zeros_like(x)
    step[space.free] = 1e-4 * (0.5 + _noise(x, leaf.shape, 1)) * space.stretch(x)[space.free]
    ahead, behind = (
        limits.judge(evaluator.values((x + side * step)[:, at], parameters[:, at]).detach()).functions
        for side in (1, -1)
    )
    base = functions.detach()[:, at]
    terms = (differentiate(functions, leaf)[0] * step[space.free])[..., at]
    error = ((ahead - behind) / 2 - terms.sum(1)).abs()
    explained = 1e-3 * terms.abs().sum(1) + 3 * (ahead + behind - 2 * base).abs() + 1e-6 * base.abs()
    for row in ((error > explained).sum(1) >= 2).nonzero()[:1, 0].tolist():
        name = limits.sides[row - 1].label if row else limits.objective_name
        raise ValueError(
            f"the model cuts the gradient of {name!r}, as .detach(), NumPy or torch.no_grad() do. {USE_SIMULATOR}"
        )


def _check_linear(name: str, output: Tensor, leaf: Tensor, parameters: Tensor) -> None:
    """A random mix of its elements must have one gradient everywhere, which nothing changes."""
    if not output.requires_grad:
        return
    mix = _noise(leaf, (len(output), 1), 2).expand_as(output)
    (gradient,) = torch.autograd.grad(output, leaf, mix, create_graph=True, materialize_grads=True)
    typical = gradient.nanmedian(1, keepdim=True).values
    varies = ((gradient - typical).abs() > 1e-6 * typical.abs()).any()
    if gradient.requires_grad:
        # Coefficients that depend on a parameter look constant while only one instance is in sight.
        mixed = (gradient * _noise(leaf, leaf.shape, 3)).sum()
        for part in torch.autograd.grad(mixed, [leaf, parameters], retain_graph=True, materialize_grads=True):
            varies |= part.nan_to_num().any()
    if varies:
        raise ValueError(f"linear= names {name!r}, but a coefficient there changes with the variables or parameters")


def _inspect_curvature(traits: Traits, functions: Tensor, leaf: Tensor) -> None:
    """Whether there are second derivatives, and whether a Hessian acts on a vector as a diagonal would."""
    if not functions.requires_grad:
        return
    weights, direction = _noise(leaf, functions.shape, 2), _noise(leaf, leaf.shape, 3)
    (gradient,) = torch.autograd.grad(functions, leaf, weights, create_graph=True, materialize_grads=True)
    try:
        if gradient.requires_grad:
            diagonal, product = (
                torch.autograd.grad(gradient, leaf, vector, retain_graph=True, materialize_grads=True)[0]
                for vector in (torch.ones_like(leaf), direction)
            )
            traits.separable = len(leaf) > 8 and torch.allclose(diagonal * direction, product, 1e-9, 0)
    except RuntimeError:  # such as torch.cdist, which has a first derivative only
        traits.order = 1
