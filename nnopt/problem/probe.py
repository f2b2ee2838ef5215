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


def open_gate(gate: Gate, first: Tensor) -> None:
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
    x, owner, values = (_probe_simulator if evaluator.simulation else _probe_torch)(gate, x, owner)
    limits = gate.limits
    blank = limits.judge(first.new_full((limits.size, gate.size), math.nan))
    gate.offer(first, None, blank)
    deadline, gate.deadline = gate.deadline, math.inf
    if gate.size > leading:
        gate.evaluate(first[:, leading:], gate.everyone()[leading:])
    gate.deadline = deadline
    # A noisy simulator's draws here come without their safety margins, and so may not compete.
    if evaluator.replications > 1:
        gate.evaluate(first[:, :leading], gate.everyone()[:leading])
        return
    gate.offer(x[:, :leading], owner[:leading], limits.judge(values[:, :leading]))
    _favor(gate)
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


def _probe_simulator(gate: Gate, x: Tensor, owner: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    evaluator, simulation = gate.evaluator, gate.evaluator.simulation
    assert simulation
    while True:
        inputs = evaluator.inputs(x, take(gate.parameters, owner))
        sample = simulation(inputs, gate.seeds[owner], evaluator.replications, "search", math.inf)
        gate.count(owner, sample.calls)
        tried = int(gate.evaluations.sum()) // evaluator.replications
        count = int(min(4, FAILURES - tried, gate.remaining - (gate.size > RECHECKED)))
        if simulation.shapes or count <= 0 or gate.late:
            break
        x, owner = _samples(gate, count, tried), _spread(gate, count)
    if not simulation.shapes:
        return x, owner, _give_up(gate, len(owner))
    limits = Limits(evaluator.problem, simulation.shapes, evaluator.device)
    evaluator.traits = Traits(limits)
    values = limits.stack(inputs | sample.outputs)
    _calibrate(limits, values)
    if not simulation.random and gate.remaining >= 4:
        at = values.isfinite().sum(0).argmax()[None]
        again, _ = gate.simulate(x[:, at], owner[at], 1, "repeat")
        if mismatch := limits.first_mismatch(values[:, at], again, 1e-9):
            raise ValueError(
                f"the simulator gives different values for the same design ({mismatch}). A random simulator "
                "must take a `seed` argument and draw all its random numbers from it"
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


def _probe_torch(gate: Gate, x: Tensor, owner: Tensor) -> tuple[Tensor, Tensor, Tensor]:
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
        if len(free) and limits.nonlinear < limits.count:
            traits.slopes = _linear_slopes(limits, functions[1 + limits.nonlinear :], leaf, traced)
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
    return x, owner, values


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


def _linear_slopes(limits: Limits, residuals: Tensor, leaf: Tensor, parameters: Tensor) -> Tensor:
    """The Jacobian of the rows that are claimed to be linear, once the claim is checked."""
    slopes = differentiate(residuals, leaf)[0].nan_to_num(math.nan, math.nan, math.nan)
    typical = slopes.nanmedian(2).values.nan_to_num()
    varies = ((slopes - typical[..., None]).abs() > 1e-6 * typical.abs()[..., None] + 1e-300).flatten(1).any(1)
    names = {limits.sides[limits.nonlinear + row].name for row in varies.nonzero()[:, 0].tolist()}
    if not names and residuals.requires_grad:
        # Coefficients that depend on a parameter look constant while only one instance is in sight.
        weights = _noise(leaf, residuals.shape, 2)
        (gradient,) = torch.autograd.grad(residuals, leaf, weights, create_graph=True, materialize_grads=True)
        if gradient.requires_grad:
            mixed = (gradient * _noise(leaf, leaf.shape, 3)).sum()
            found = torch.autograd.grad(mixed, [leaf, parameters], retain_graph=True, materialize_grads=True)
            names = set(limits.problem.linear) if any(part.nan_to_num().any() for part in found) else names
    if names:
        raise ValueError(
            f"linear= names {sorted(names)}, but a coefficient there changes with the variables or parameters"
        )
    return typical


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
